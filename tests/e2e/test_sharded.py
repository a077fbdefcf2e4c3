"""Finely sharded runs, which have format 2, through every command and store."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.job import require_mount_namespaces
from support.program import BUILD, mpirun
from support.stored import unpack_stored_run

# Tensors, rows and columns: on 16 ranks they have more pieces than a manifest lists.
FINE = (1040, 32, 4)


@pytest.fixture
def train(processes):
    """Runs tests/worker/sharded_job.cpp, and returns the step whose values it found again."""

    def run(location, ranks, step, sizes=FINE, replicas=1, wrapper=()):
        words = (BUILD / "sharded_job", location, step, *sizes, replicas)
        run.last = processes.start(*mpirun(ranks), *wrapper, *words).wait()
        return json.loads(run.last.stdout)["resumed"]

    return run


@pytest.fixture
def stored(tmp_path):
    """Steps 1 and 2 of a job of 16 ranks."""
    return unpack_stored_run("format-2", tmp_path)


def manifests(run):
    return [json.loads(file.read_text()) for file in sorted(run.glob("steps/*/manifest.json"))]


def assert_exports(stepwell, location, step, folder):
    stepwell.run("export", location, folder)
    weights = load_file(folder / "model.safetensors")
    assert weights.pop("step") == step
    expected = np.arange(np.prod(FINE)).reshape(FINE) + step
    assert weights.keys() == {f"layers.{i}.weight" for i in range(0, FINE[0], 2)}
    assert all((weights[f"layers.{i}.weight"] == expected[i]).all() for i in range(0, FINE[0], 2))


def test_the_stored_run_reads_and_trains_on_in_other_layouts(stepwell, train, stored, tmp_path):
    assert [manifest["format"] for manifest in manifests(stored)] == [2, 2]
    assert stepwell.steps(stored) == [1, 2]
    assert "2 checkpoints" in stepwell.run("verify", stored).stdout
    assert_exports(stepwell, stored, 2, tmp_path / "model")
    assert train(stored, 6, 3, replicas=2) == 2
    assert manifests(stored)[-1]["format"] == 1
    assert train(stored, 1, 4) == 3
    stepwell.run("gc", stored)
    assert [folder.name[:9] for folder in sorted(stored.glob("steps/*"))] == [
        "000000003",
        "000000004",
    ]


def test_a_stored_run_with_piece_tables_trains_on_in_place(stepwell, train, tmp_path):
    run = unpack_stored_run("format-1-piece-tables", tmp_path)
    stepwell.run("verify", run)
    assert_exports(stepwell, run, 1, tmp_path / "model")
    assert train(run, 16, 2) == 1
    formats = [(manifest["format"], manifest["requires"]) for manifest in manifests(run)]
    assert formats == [(1, ["piece-tables"]), (2, [])]
    assert "2 checkpoints" in stepwell.run("verify", run).stdout


def test_it_is_copied_and_salvaged(stepwell, stored, tmp_path):
    stepwell.run("cp", stored, tmp_path / "copy")
    listed = [(item["id"], item["bytes"]) for item in stepwell.ls(stored)]
    shutil.rmtree(stored / "log")
    stepwell.run("cp", stored, tmp_path / "salvaged", "--salvage")
    for name in ("copy", "salvaged"):
        assert [(item["id"], item["bytes"]) for item in stepwell.ls(tmp_path / name)] == listed
        assert "2 checkpoints" in stepwell.run("verify", tmp_path / name).stdout


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize("name", ["tables/shards-00007-*", "state/state-00016-*"])
def test_damage_is_named_and_the_checkpoint_before_resumed(stepwell, train, stored, name):
    (file,) = stored.glob(f"steps/000000002-*/{name}")
    file.write_bytes(flip_last_bit(file.read_bytes()))
    found = stepwell.run("verify", stored, expect=None)
    assert found.status != 0 and file.name in found.stdout + found.stderr
    assert train(stored, 3, 3) == 1
    assert file.name in train.last.stderr


def fetched_to_resume(bucket, resume):
    """How many times the newest checkpoint's bytes `resume` fetches."""
    sizes = []

    def count(proxy, request):
        response = proxy.forward(request)
        sizes.append(len(response.body))
        return response

    bucket.proxy.inject(count, lambda r: r.method == "GET" and "/steps/0" in r.path, times=None)
    resume()
    bucket.proxy.heal()
    return sum(sizes)


def test_ranks_fetch_each_byte_from_a_bucket_once(stepwell, train, s3, tmp_path):
    train(s3.location, 16, 1)
    (checkpoint,) = stepwell.ls(s3.location)
    for ranks, replicas in ((16, 1), (6, 2), (1, 1)):
        fetched = fetched_to_resume(s3, lambda: train(s3.location, ranks, 1, replicas=replicas))  # noqa: B023
        assert 1 <= fetched / checkpoint["bytes"] < 1.2, (ranks, replicas)
    assert_exports(stepwell, s3.location, 1, tmp_path / "model")


@pytest.mark.long
def test_replicas_larger_than_what_ranks_keep_are_fetched_once(stepwell, train, s3):
    large = (3, 6000, 8192)  # 590 MB
    train(s3.location, 3, 1, large, replicas=3)
    fetched = fetched_to_resume(s3, lambda: train(s3.location, 4, 1, large, replicas=4))
    assert 1 <= fetched / stepwell.ls(s3.location)[0]["bytes"] < 1.2


def test_damage_in_a_bucket_reaches_all_ranks(train, s3):
    small = (8, 32, 4)
    for step in (1, 2):
        train(s3.location, 4, step, small, replicas=2)
    key = next(key for key in s3.objects() if re.match(r"steps/000000002-.*/state-00003", key))
    s3.put(key, flip_last_bit(s3.get(key)))
    assert train(s3.location, 5, 3, small) == 1


def test_ranks_with_disks_of_their_own_are_spread_over_the_rest(stepwell, train, location):
    require_mount_namespaces()
    disk = Path(location).parent
    disk.mkdir()
    script = '[ "$OMPI_COMM_WORLD_RANK" -lt 3 ] || mount -t tmpfs tmpfs "$0" && exec "$@"'
    wrapper = ("unshare", "--mount", "sh", "-c", script, disk)
    assert train(location, 8, 1, (2100, 8, 1), wrapper=wrapper) == 0
    assert re.search(r"ranks 3-7 .* so shards go through ranks 0-2 ", train.last.stderr)
    assert train(location, 5, 2, (2100, 8, 1), wrapper=wrapper) == 1
    assert "2 checkpoints" in stepwell.run("verify", location).stdout
