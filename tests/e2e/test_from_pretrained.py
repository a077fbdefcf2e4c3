"""A model that was saved in pieces loads from its checkpoint's folder, and from an export."""

import json
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
import torch
from safetensors import safe_open
from support.cluster import skip_without_rights
from support.processes import Processes, clean_environment, wait_until
from support.program import PROGRAM
from support.python import start_script
from support.runs import damage_step, save_one
from transformers import AutoModelForCausalLM

INDEX = "model.safetensors.index.json"
MIB = 2**20


def saved_llama(tmp_path_factory, kind):
    folder = tmp_path_factory.mktemp(kind)
    with Processes(folder, clean_environment(folder)) as processes:
        start_script(processes, "sharded_models.py", folder / "run", kind).wait(0, 300)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_llama(tmp_path_factory, "tied")


@pytest.fixture
def run(llama, tmp_path):
    return shutil.copytree(llama / "run", tmp_path / "run")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def assert_loads(folder, llama, tied=True):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    tokens, logits = torch.load(llama / "logits.pt")
    assert torch.equal(model(tokens).logits, logits)
    assert Path(folder, "notes.txt").read_text() == "mine"


def test_a_folder_is_joined_and_goes_with_its_checkpoint(run, llama, scratch):
    with sw.open(run).latest() as checkpoint:
        assert INDEX not in names_in(checkpoint.path)
        assert_loads(checkpoint.folder(), llama)
        assert checkpoint.folder(state=True) == checkpoint.folder()
        assert len(names_in(scratch)) == 1
    assert names_in(scratch) == []
    assert INDEX not in names_in(checkpoint.path)


@pytest.mark.long
def test_untied_weights_stay_apart(tmp_path_factory):
    llama = saved_llama(tmp_path_factory, "untied")
    with sw.open(llama / "run").latest() as checkpoint:
        assert_loads(checkpoint.folder(), llama, tied=False)


def test_a_folder_that_loads_as_it_is_is_not_copied(location, scratch):
    save_one(location, model={"w": np.ones(3)})
    with sw.open(location).latest() as checkpoint:
        assert checkpoint.folder() == Path(checkpoint.path)
        assert names_in(scratch) == []


def test_a_damaged_shard_is_not_joined(run, scratch):
    damage_step(run, 1)
    with sw.open(run).latest() as checkpoint:
        for _ in range(2):
            with pytest.raises(sw.DamagedError, match="model-0000"):
                checkpoint.folder()


def test_watch_joins_a_buckets_model_and_fetches_it_once(stepwell, run, llama, bucket, tmp_path):
    stepwell.run("cp", run, bucket.location)
    bucket.proxy.requests.clear()
    stepwell.run("watch", bucket.location, "--", "sh", "-c", 'cp -r "$STEPWELL_CHECKPOINT" kept')
    assert_loads(tmp_path / "kept", llama)
    shards = sorted(path.name for path in (tmp_path / "kept").glob("model-*"))
    probe = "bytes=0-0"  # asks only for the size
    fetched = [r.path for r in bucket.proxy.requests if r.headers.get("range", probe) != probe]
    assert [sum(name in path for path in fetched) for name in shards] == [1, 1]


@pytest.mark.long
def test_format_2_is_joined_from_disk_and_bucket(processes, stepwell, location, s3, tmp_path):
    start_script(processes, "sharded_models.py", location, "fine").wait(0, 600)
    stepwell.run("cp", location, s3.location)
    for source in (location, s3.location):
        stepwell.run("watch", source, "--", "sh", "-c", 'cp -rL "$STEPWELL_CHECKPOINT" kept')
        assert json.loads((tmp_path / "kept/manifest.json").read_text())["format"] == 2
        with safe_open(tmp_path / "kept/joined.safetensors", "np") as opened:
            values = [opened.get_tensor(f"w{number}") for number in range(8200)]
        assert np.array_equal(np.concatenate(values), np.arange(16400))
        shutil.rmtree(tmp_path / "kept")


def test_an_evaluator_of_shards_finds_them_and_keeps_what_it_writes(stepwell, run):
    (own,) = run.glob("steps/*")
    script = """import json, os, pathlib
folder = pathlib.Path(os.environ["STEPWELL_CHECKPOINT"])
own = pathlib.Path(os.environ["STEPWELL_RUN"], "steps", folder.name)
files = json.loads((folder / "manifest.json").read_text())["files"]
assert all((folder.parent.parent / one["path"]).stat().st_size == one["size"] for one in files)
shards = lambda at: {one.name: one.read_bytes() for one in at.glob("model*.safetensors")}
assert shards(folder) == shards(own) and (folder / "model.safetensors.index.json").exists()
with open(folder / "results.csv", "a") as results:
    results.write("x")"""
    before = names_in(own)
    for written in ("x", "xx"):
        stepwell.run("watch", run, "--", sys.executable, "-c", script)
        assert (own / "results.csv").read_text() == written
    assert names_in(own) == sorted([*before, "results.csv"])
    stepwell.run("verify", run)


def test_a_killed_watchs_folder_goes_with_the_next(stepwell, run, scratch):
    watch, env = ("watch", run, "--", "sh", "-c"), {"TMPDIR": str(scratch)}
    killed = stepwell.start(*watch, "echo holding; sleep 1000", env=env)
    killed.wait_for("holding")
    killed.kill()
    assert len(names_in(scratch)) == 1
    stepwell.run(*watch, "true", env=env)
    assert names_in(scratch) == []
    stepwell.run("verify", run)


def test_a_small_temporary_disk_is_named_with_the_fix(processes, run, scratch):
    skip_without_rights()
    script = 'mount -t tmpfs -o size=64k tmpfs "$TMPDIR" && exec "$0" watch "$1" -- echo scored'
    command = ("unshare", "--mount", "sh", "-c", script, PROGRAM, run)
    watch = processes.run(*command, env={"TMPDIR": str(scratch)}, expect=None)
    assert watch.status != 0 and "scored" not in watch.stdout
    assert "KiB is free; set TMPDIR to a folder with room" in watch.stderr


def test_an_export_in_shards_loads_and_replaces_any_earlier_one(stepwell, run, llama, tmp_path):
    out = tmp_path / "out"
    sides = ["config.json", "generation_config.json", "notes.txt"]
    counts = []
    for limit in (None, 10_000, 40_000, 10**9, 20_000):
        sw.open(run).export(out, overwrite=True, max_shard_size=limit)
        assert_loads(out, llama)
        files = list(out.glob("*.safetensors"))
        counts.append(len(files))
        if len(files) == 1:
            assert names_in(out) == sorted([*sides, "model.safetensors"])
            continue
        weight_map = json.loads((out / INDEX).read_text())["weight_map"]
        assert names_in(out) == sorted([*sides, INDEX, *set(weight_map.values())])
        assert max(file.stat().st_size for file in files) <= limit
    assert counts[1] > counts[4] > counts[2] > counts[0] == counts[3] == 1

    for name in sides:
        (out / name).unlink()
    before = names_in(out)
    assert "exists already" in stepwell.run("export", run, out, expect=2).stderr
    for bad in ("0", "-1", "big"):
        stepwell.run("export", run, out, "--overwrite", f"--max-shard-size={bad}", expect=2)
    damage_step(run, 1)
    stepwell.run("export", run, out, "--overwrite", "--max-shard-size", "30kB", expect=4)
    assert names_in(out) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_the_earlier_one(stepwell, location, tmp_path, number):
    save_one(location, model={f"w{n}": np.zeros(2**20, np.float32) for n in range(16)})
    out = tmp_path / "out"
    export = ("export", location, out, "--overwrite", "--max-shard-size", "5MB")

    def cut_short():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        (out / "model.safetensors").write_text("earlier")
        process = stepwell.start(*export)
        while process.status is None and len(names_in(out)) < 4:
            time.sleep(0.001)
        process.send(number)
        return process.wait(None).status

    wait_until(cut_short, "an export that is cut short")
    left = [name for name in names_in(out) if number == signal.SIGTERM or name[0] != "."]
    assert left == ["model.safetensors"]
    assert (out / "model.safetensors").read_text() == "earlier"
    stepwell.run(*export)
    assert len(names_in(out)) == 16 + 1


@pytest.mark.long
def test_a_model_larger_than_memory_is_joined(processes, stepwell, location, tmp_path):
    """1 GiB, half of it one tensor, by processes that can have 192 MiB."""
    rows = 2**15
    start_script(processes, "sharded_models.py", location, f"large:{rows}").wait(0, 600)

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (192 * MIB, 192 * MIB))

    out = tmp_path / "out"
    keep = 'mkdir kept && cd "$STEPWELL_CHECKPOINT" && mv joined* *.index.json "$OLDPWD/kept"'
    bounded = {"preexec_fn": limit, "timeout": 600}
    stepwell.run("export", location, out, "--max-shard-size", "200MiB", **bounded)
    stepwell.run("watch", location, "--", "sh", "-c", keep, **bounded)
    for folder, count in ((out, 4), (tmp_path / "kept", 1)):
        index = json.loads((folder / INDEX).read_text())
        assert index["metadata"]["total_size"] == 1024 * MIB
        assert (len(index["weight_map"]), len(set(index["weight_map"].values()))) == (9, count)
        for name, file in index["weight_map"].items():
            with safe_open(folder / file, "np") as opened:
                values = opened.get_tensor(name)
            assert values.shape == (rows if name == "huge" else rows // 8, 4096)
            assert np.array_equal(values.ravel(), np.arange(values.size, dtype=np.int32))
        shutil.rmtree(folder)
    shutil.rmtree(location)
