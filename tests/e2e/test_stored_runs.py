"""What format 1 wrote, which every later stepwell must open as it is.

In the root, `seed=1` was copied, swept, resized, rolled back and scored, and keeps a dead reader's
pin. `own` has split, tied and per-rank tensors; its jobs failed, stopped and were killed. The
trials `n=1`, `n=2` and `n=3` are of a command that completed, failed and lost its sweep.
"""

import json
import re
import shutil

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from support.page import report
from support.program import ROOT

COMMAND = r'test $0 != 2 || { echo broke >&2; exit 7; }; echo "{\"loss\": 3}"'


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored_runs/format-1", tmp_path / "stored")


@pytest.fixture
def run(stored):
    return stored / "root/seed=1"


def tensors_in(folder):
    return {name: value.tolist() for name, value in load_file(folder / "model.safetensors").items()}


def job_ends(page):
    return re.findall(r"steps (\d+) to (\d+): (\w+)", "\n".join(dict.fromkeys(page.tooltips)))


def steps_of(page, source):
    points = re.findall(rf"^{source}: .* at step (\d+)$", "\n".join(page.tooltips), re.MULTILINE)
    return sorted(set(map(int, points)))


def test_it_has_every_kind_of_entry_and_file_that_the_format_names(stored):
    text = (ROOT / "docs/storage-format.md").read_text()
    tables = text[text.index("### The job's entries") : text.index("### What is legal")]
    entries = [json.loads(file.read_text()) for file in stored.glob("root/*/log/*.json")]
    assert {entry["kind"] for entry in entries} == set(re.findall(r"\n\| `(\w+)` \|", tables))
    assert {"state", "entries"} < {key for entry in entries for key in entry.get("summary", ())}
    for pattern in (
        *("live/owner-*", "live/pin-*", "jobs/*", "curves/train/*", "curves/eval-*/*"),
        *("trial/0*.json", "trial/counter.json", "trial/output.txt"),
        *("steps/*/model.safetensors", "steps/*/*.index.json", "steps/*/config.json"),
    ):
        assert list(stored.glob(f"root/*/{pattern}")), pattern


def test_it_lists_and_verifies(stepwell, stored, run):
    expected = json.loads((stored / "checkpoints.json").read_text())
    for item, fields in zip(stepwell.ls(run, "--all"), expected, strict=True):
        assert {key: item[key] for key in fields} == fields
    assert "4 checkpoints" in stepwell.run("verify", run).stdout
    assert "1 checkpoint " in stepwell.run("verify", stored / "root/own").stdout


def test_it_exports_the_same_weights(stepwell, stored, run, tmp_path):
    stepwell.run("export", run, "first")
    assert tensors_in(tmp_path / "first") == tensors_in(stored)
    stepwell.run("export", stored / "root/own", "own")
    assert tensors_in(tmp_path / "own") == {"embed": [[1, 2], [3, 4]], "split": [[0, 10], [1, 11]]}
    with safe_open(tmp_path / "own/model.safetensors", "np") as file:
        assert file.metadata()["head"] == "embed"
    assert json.loads((tmp_path / "own/config.json").read_text()) == {"width": 2}


def test_status_reads_its_evaluators_heartbeat_and_jobs(stepwell, stored, run):
    status = stepwell.status(run)
    assert (status["state"], status["best"]["step"]) == ("completed", 15)
    unscored = {evaluator["name"]: evaluator["unscored"] for evaluator in status["evaluators"]}
    assert unscored == {"validation": 0, "validation2": 1}
    killed = stepwell.status(stored / "root/own")
    assert (killed["state"], killed["step"], killed["steps"]) == ("owner_silent", 150, 200)
    assert killed["time"]["restarts"] == 2 and "turned NaN" in killed["last_error"]


def test_the_report_reads_its_whole_log_and_curves(stepwell, stored, run):
    page = report(stepwell, run)
    assert [end[:2] for end in job_ends(page)] == [
        ("0", "5"),
        ("5", "10"),
        ("10", "20"),
        ("15", "35"),
        ("35", "40"),
    ]
    assert steps_of(page, "training") == list(range(1, 41))
    assert steps_of(page, "validation") == [10, 15, 30, 35, 40]
    assert "validation: 1.09153 at step 10" in page.tooltips
    assert steps_of(page, "gone/é") == [40]
    own = report(stepwell, stored / "root/own")
    assert [end[2] for end in job_ends(own)] == ["failed", "stopped", "vanished"]
    assert "turned NaN" in own.tooltip("the save of step 1 failed")


def test_its_trials_are_ranked_and_swept_on(stepwell, stored):
    root = stored / "root"
    ranked = json.loads(stepwell.run("best", root, "--top", 9, "--json").stdout)
    assert [(trial["params"], trial["step"]) for trial in ranked] == [
        ({"seed": 1}, 15),
        ({"model": "own"}, 150),
        ({"n": 1}, None),
    ]
    assert "exit status 7: broke" in stepwell.run("best", root).stdout
    words = (f"run={root}", "sweep.n=[1, 3]", "--json", "--", "sh", "-c", COMMAND, "{n}")
    sweep = stepwell.run("sweep", *words)
    counts = json.loads(sweep.stdout)
    assert (counts["skipped"], counts["completed"]) == (1, 1)
    assert "another command" not in sweep.stderr


def test_it_resumes_and_its_curves_go_on(stepwell, stored, run):
    again = ("train", stored / "config.yaml", f"run={run}", "train.steps=45")
    assert "resumed from step 40" in stepwell.run(*again, ranks=2).stderr
    assert stepwell.steps(run)[-1] == 45
    stepwell.run("verify", run)
    assert steps_of(report(stepwell, run), "training")[-2:] == [40, 45]


def test_its_time_is_accounted_for(stepwell, stored):
    status = stepwell.status(stored / "root/own")
    ledger = status["ledger"]
    assert ledger["seconds"] >= status["time"]["seconds"] - 0.01
    assert ledger["causes"]["training"]["seconds"] > 0 and ledger["failures"] >= 2
    assert ledger["causes"]["between_jobs"]["seconds"] > 0
