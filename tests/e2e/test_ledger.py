"""Where a run's time went, its stalls and slow ranks, and a live job's stacks."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from support.copies import cp
from support.job import FOREVER
from support.page import report
from support.processes import wait_until
from support.program import BUILD, mpirun
from support.python import start_script

HOST = socket.gethostname()


def status_when(stepwell, location, holds):
    def found():
        status = stepwell.status(location)
        return status if holds(status) else None

    return wait_until(found, "the status")


def seconds_by_cause(status):
    ledger = status["ledger"]
    seconds = {name: cause["seconds"] for name, cause in ledger["causes"].items()}
    assert sum(seconds.values()) == pytest.approx(ledger["seconds"])
    return seconds


def test_faults_of_known_length_come_out_under_their_causes(job, stepwell, location, tmp_path):
    began = time.time()
    # 2 s of work that is never saved, then a hang until the kill.
    unsaved = ("declare=6", "limit=1min", "pause=2s")
    process = job.start(1, *unsaved, "stick=8", "timeouts.rank=2s")
    stalled = status_when(stepwell, location, lambda it: it["stall"] and it["stall"]["seconds"] > 6)
    assert (stalled["state"], stalled["seconds_left"]) == ("stalled", None)
    assert began + 2 < stalled["stall"]["since"] < time.time() - 5.5
    assert "no step has ended" in stalled["explanation"]
    process.kill()
    stood_still = time.time() - stalled["stall"]["since"]
    killed = seconds_by_cause(stepwell.status(location))
    assert 3 < killed["stalls"] < stood_still + 0.5 and killed["steps_redone"] > 1.8

    time.sleep(2)
    job.run(1)
    status = stepwell.status(location)
    seconds = seconds_by_cause(status)
    assert all(seconds[cause] == killed[cause] for cause in ("stalls", "steps_redone"))
    assert seconds["between_jobs"] > 1.9 and seconds["restoring"] + seconds["start_up"] > 0
    assert status["ledger"]["useful_share"] < 0.3
    assert status["ledger"]["seconds"] < time.time() - began
    assert status["ledger"]["seconds"] == pytest.approx(status["time"]["seconds"], abs=0.1)
    assert "too little to go on" in status["ledger"]["save_advice"]

    cp(stepwell, location, tmp_path / "copy")
    for run in (location, tmp_path / "copy"):
        assert [stall["step"] for stall in stepwell.status(run)["past_stalls"]] == [8]
        text, page = stepwell.run("status", run).stdout, report(stepwell, run)
        assert "steps done again" in text and "the last stall:" in text
        assert "steps done again" in page.text and "at step 8" in page.tooltip("stalled for")


def test_a_stall_clears_when_steps_go_on(job, stepwell, location):
    process = job.start(1, FOREVER, "hang=3", "pause=8s", "lane_time=1ms", "timeouts.rank=2s")
    stepwell.wait_for_state(location, "stalled")
    status = status_when(stepwell, location, lambda it: it["past_stalls"] and not it["stall"])
    assert status["state"] != "stalled"
    job.stop(process)
    assert 7 < seconds_by_cause(stepwell.status(location))["stalls"] < 16


@pytest.mark.parametrize("fault", ["hang", "freeze"])
def test_a_rank_that_ends_the_job_by_standing_still_costs_its_host(job, stepwell, location, fault):
    hang = ["hang@1=7"] if fault == "hang" else []
    process = job.start(2, FOREVER, "every=0", "timeouts.rank=4s", *hang)
    if fault == "freeze":
        status_when(stepwell, location, lambda it: it["step"])
        os.kill(process.rank_pid(1), signal.SIGSTOP)
    status = status_when(
        stepwell, location, lambda it: it["state"] == "failed" and it["ledger"]["hosts"]
    )
    (host,) = status["ledger"]["hosts"]
    assert (host["host"], host["failures"], host["stalls"]) == (HOST, 1, 1)
    assert 2.5 < seconds_by_cause(status)["stalls"] <= host["seconds"]
    assert status["past_stalls"][-1]["culprits"] == [1]


def assert_rank_1_is_named(stepwell, location):
    def counted(status):
        return status["slow"] and seconds_by_cause(status)["slow_ranks"] > 3

    status = status_when(stepwell, location, counted)
    (slow,) = status["slow"]
    assert (slow["host"], slow["ranks"], slow["whole_host"]) == (HOST, [1], False)
    assert status["ranks"][0]["waiting"] > status["ranks"][1]["waiting"]
    assert status["ledger"]["hosts"][0]["slow_seconds"] > 3
    assert f"rank 1 ({HOST}) takes" in stepwell.run("status", location).stdout
    assert f"rank 1 ({HOST}) takes" in report(stepwell, location).text


def test_a_slow_rank_is_named_in_a_job_by_lanes(job, stepwell, location):
    job.start(2, FOREVER, "every=50", "lanes=2", "lane_time=30ms", "lane_time@1=90ms")
    assert_rank_1_is_named(stepwell, location)


@pytest.mark.long
def test_a_slow_rank_is_named_under_ddp(processes, stepwell, location):
    start_script(processes, "slow_rank_job.py", location, launcher="torchrun", ranks=2)
    stepwell.wait_for_state(location, "training")
    assert_rank_1_is_named(stepwell, location)


@pytest.mark.long
def test_a_slow_rank_is_named_in_a_c_program_with_its_own_sums(processes, stepwell, location):
    processes.start(*mpirun(3), BUILD / "own_sums", location, "slow", 0)
    stepwell.wait_for_state(location, "training")
    assert_rank_1_is_named(stepwell, location)


@pytest.mark.every_store
def test_a_live_job_gives_its_stacks(job, stepwell, location):
    assert "no run" in stepwell.run("status", location, "--stacks", expect=3).stderr
    process = job.start(2, FOREVER, "every=0", "declare@1=3", "limit=1h")
    status_when(stepwell, location, lambda it: it["step"] == 3)
    answer = json.loads(stepwell.run("status", location, "--stacks", "--json").stdout)
    assert answer["diagnosis"].startswith("the job is not stalled")
    assert (answer["culprits"], answer["hosts"]) == ([1], [HOST])
    assert [stack["ranks"] for stack in answer["stacks"]] == [[1], [0]]
    assert "sleep" in answer["stacks"][0]["lines"][0]
    if "://" not in location:
        assert "\nrank 1:\n" in stepwell.run("status", location, "--stacks").stdout
        assert not list(Path(location, "live").glob("*stacks*"))
    process.kill()
    assert "no live job" in stepwell.run("status", location, "--stacks", expect=3).stderr
