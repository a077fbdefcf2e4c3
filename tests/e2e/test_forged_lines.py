"""No name, path or message of a user's can add a line to any command's output, or reorder one."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
from support.cluster import skip_without_rights
from support.program import PROGRAM, mpirun
from support.workload import damage

BREAKS = "\n\r\v\f\x1b\x1c\x85\u2028\u2029"
REORDERING = "\u061c\u200e\u200f\u202a\u202e\u2066\u2069"
EVIL = "a" + "".join(f"{character}FORGED" for character in BREAKS + REORDERING)
# What is left for names that may hold no ASCII control character.
SLY = "a\u2028FORGED\u202e"


@pytest.fixture
def shows(stepwell):
    """Runs a command, which must print the text and keep it harmless; and likewise with --json."""

    def check(*arguments, json_too=True, **options):
        job = stepwell.run(*arguments, **{"expect": 0} | options)
        assert "FORGED" in job.output, job.describe()
        assert_harmless(job.stdout, job.stderr)
        if json_too:
            job = stepwell.run(arguments[0], "--json", *arguments[1:], expect=None)
            assert_harmless(job.stdout, job.stderr)

    return check


def assert_harmless(results, log):
    assert not set(results + log) & set(BREAKS[1:] + REORDERING)
    assert not re.search(r"^\W*FORGED", results, re.MULTILINE), results
    # A message may have several lines, each of which is marked as its own.
    assert not re.search(r"^ *FORGED", log, re.MULTILINE), log


@pytest.fixture
def evil_run(tmp_path):
    location = tmp_path / f"root{SLY}" / SLY
    options = {"every": 1, "keep": sw.Keep(last="all", evaluators=[SLY]), "config": {EVIL: EVIL}}
    with pytest.raises(RuntimeError), sw.Run(location, **options) as run:
        run.track(model={EVIL: np.zeros(100)})
        run.set_metadata(EVIL, EVIL)
        run.set_metrics({EVIL: 1, "loss": 1})
        for step in run.steps(10):
            run.log({EVIL: 1})
            run.wait()
            if step == 2:
                raise RuntimeError(EVIL)
    return location


def test_the_reading_commands(shows, evil_run, tmp_path):
    shows("ls", evil_run)
    shows("status", evil_run, expect=None)
    shows("status", evil_run.parent, expect=None)
    shows("ls", evil_run.parent, expect=None)
    shows("best", evil_run.parent, "--metric", EVIL, "--mode", "max")
    shows("best", evil_run.parent, "--metric", "loss", "--path", json_too=False)
    shows("best", evil_run.parent, "--metric", "absent", expect=3)
    shows("report", evil_run, json_too=False)
    shows("export", evil_run, tmp_path / f"out{SLY}")
    shows("cp", evil_run, tmp_path / f"copy{SLY}")
    shows("doctor", evil_run.parent, "--size", "1 MiB")
    shows("gc", evil_run, "--forget", EVIL, expect=None)
    shows("eval", evil_run.parent, expect=3)
    shows("watch", evil_run, "--timeout", "100ms", expect=None)
    score = [sys.executable, "-c", f"print({json.dumps({EVIL: 1, SLY: 'text'})!r})"]
    shows("watch", evil_run, "--name", SLY, "--timeout", "100ms", "--", *score, expect=None)

    shows("ls", tmp_path / EVIL, expect=2)

    damage(min(evil_run.rglob("*.safetensors")))
    shows("verify", evil_run, expect=4)
    shows("cp", evil_run, tmp_path / "rest", "--salvage", expect=None)


def test_the_commands_that_train(shows, config, tmp_path):
    run = f"run={json.dumps(str(tmp_path / SLY))}"
    shows("train", config, run, "--from", tmp_path / f"other{SLY}", expect=3)
    shows("train", tmp_path / EVIL, expect=2)
    shows("train", config, f"--{EVIL}", expect=2)
    shows(EVIL, expect=2)
    shows("launch", "--hosts", EVIL, "--", "true", expect=2, json_too=False)
    shows("launch", "-n", 1, "--", EVIL, expect=2, json_too=False)
    fails = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", "{x}"]
    trials = ("sweep", run, f"sweep.x=[{json.dumps(EVIL)}]")
    shows(*trials, "--dry-run", "--", *fails, json_too=False)
    shows(*trials, "--", *fails, expect=1)


def test_a_jobs_own_log_and_a_list_of_differences(evil_run, capfd):
    other = {"config": {EVIL: EVIL}}
    with pytest.raises(sw.MismatchError) as refusal, sw.Run(evil_run, **other) as run:
        run.track(model={EVIL: np.zeros(7)})
        run.restore()
    assert not re.search("^FORGED", str(refusal.value).partition("\n")[2], re.MULTILINE)
    log = capfd.readouterr().err
    assert "FORGED" in log
    assert_harmless("", log)


def test_a_hosts_name(processes, shows, config, location):
    skip_without_rights()
    rename = "import os, socket, sys; socket.sethostname(sys.argv[1])"
    rename += "; os.execv(sys.argv[2], sys.argv[2:])"
    renamed = ["unshare", "--uts", sys.executable, "-c", rename, f"n\nFORGED{SLY}", PROGRAM]
    doctor = processes.run(
        *renamed[:2], *mpirun(2), *renamed[2:], "doctor", Path(location).parent, "--size", "1 MiB"
    )
    assert "FORGED" in doctor.stdout
    assert_harmless(doctor.stdout, doctor.stderr)
    job = processes.start(*renamed, "train", config, "train.steps=100000000").wait_for("an epoch")
    shows("train", config, "train.steps=100000000", expect=5, json_too=False)
    shows("status", location, expect=None)
    assert_harmless(job.stdout, job.stderr)
