"""Restarts by launchers that do not count them as `launch` and Slurm do."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
from support.cluster import skip_without_rights
from support.program import PROGRAM
from support.python import ENVIRONMENT, SCRIPTS, free_port, python_under

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
NO_SAVES = ("train.steps=100000000", "checkpoint.every=1h")


def test_two_agents_with_different_counts_meet_and_roll_back_once(processes, location):
    with sw.Run(location, every=2, keep=sw.Keep(last="all")) as run:
        run.track(model=np.zeros(4))
        list(run.steps(10))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    torchrun += ["--local-addr=127.0.0.1", SCRIPTS / "restarted_job.py", "rolls_back", location]
    agents = [processes.start(*torchrun, env=ENVIRONMENT) for _ in range(2)]
    starts = [re.findall(r"count (\d) begins at (\d+)", a.wait(timeout=600).stdout) for a in agents]
    assert sorted(starts) == [[("0", "2"), ("0", "6")], [("0", "2"), ("1", "6")]]


def test_torchrun_restarts_a_job_that_had_no_run_but_not_one_that_lost_it(processes, location):
    command = [*python_under("torchrun", 1), "--max-restarts=2", SCRIPTS / "restarted_job.py"]
    job = processes.run(*command, "loses_its_storage", location, env=ENVIRONMENT, expect=1)
    assert re.findall("count .*", job.stdout) == ["count 1 begins at 0"]
    assert "finds no run" in job.stderr and not Path(location).exists()


@pytest.fixture
def resumes_at(stepwell, config):
    """Runs a job that stops soon, after one that has trained 40 steps; returns where it began."""
    stepwell.run("train", config)

    def run(*arguments, **options):
        words = ("train", config, *NO_SAVES, "train.max_time=100ms", *arguments)
        job = stepwell.run(*words, expect=75, **options)
        return int(re.search(r"resumed from step (\d+)", job.stderr)[1])

    return run


def test_a_pod_rolls_back_once_and_a_person_can_do_so_again(resumes_at, stepwell, location):
    assert resumes_at("--from", 20, env=KUBERNETES) == 20
    for _ in range(2):
        newest = stepwell.steps(location)[-1]
        assert resumes_at("--from", 20, env=KUBERNETES) == newest > 20
    # In a shell; with a changed config; after a job that asked for none; by its other name.
    assert resumes_at("--from", 20) == 20
    changed = ("optimizer.lr=0.001", "--allow-change")
    assert resumes_at("--from", 20, *changed, env=KUBERNETES) == 20
    assert resumes_at(*changed, env=KUBERNETES) > 20
    assert resumes_at("--from", 20, *changed, env=KUBERNETES) == 20
    assert resumes_at("--from", stepwell.ls(location)[1]["id"], *changed, env=KUBERNETES) == 20


def test_a_killed_rollback_resumes_whatever_starts_it(resumes_at, stepwell, config, location):
    job = stepwell.start("train", config, *NO_SAVES, "checkpoint.every=100", "--from", 20)
    stepwell.wait_for_step(location, 100)
    job.kill()
    assert resumes_at("--from", 20) >= 100


def test_a_pod_is_warned_of_a_run_on_its_own_disk(processes, stepwell, config, tmp_path):
    skip_without_rights()
    (tmp_path / "layers").mkdir()
    mount = "mount -t tmpfs tmpfs layers; cd layers; mkdir a b c pod; "
    mount += "mount -t overlay -o lowerdir=a,upperdir=b,workdir=c overlay pod || exit 77; "
    mount += '"$@" run=pod/run; echo volume >&2; "$@" run=volume'
    command = ["unshare", "--mount", "sh", "-ec", mount, "sh", PROGRAM, "train", config]
    job = processes.run(*command, env=KUBERNETES, expect=None)
    if job.status == 77:
        pytest.skip("cannot mount an overlay")
    on_own_disk, _, on_volume = job.wait().stderr.partition("volume\n")
    assert "container's own disk" in on_own_disk and "container's own disk" not in on_volume
