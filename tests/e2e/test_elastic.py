"""A job on one host that goes on without a lost rank, and ends with the undisturbed weights."""

import contextlib
import json
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from support.elastic import entries, launch, members, wait_for_ranks
from support.job import FOREVER
from support.page import report
from support.processes import is_alive, wait_until
from support.program import PROGRAM
from support.python import ENVIRONMENT, PACKAGES, SCRIPTS, start_script
from support.workload import ENDLESS

needs_python = pytest.mark.skipif(not PACKAGES.exists(), reason="this build has no Python package")


@pytest.fixture
def start(job, tmp_path):
    def started(ranks, *arguments, options=()):
        wrapper = launch(ranks, *options)
        return job.start(1, "elastic=1", f"once={tmp_path}/once", *arguments, wrapper=wrapper)

    return started


def assert_never_restarted(process, location):
    assert "restart " not in process.stderr, process.describe()
    assert not entries(location, "resume")
    assert len(entries(location, "finish")) == 1


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("fault", ["die", "die_in_lane", "die_after_sum", "freeze", "stick"])
def test_a_lost_rank_is_replaced_and_costs_no_bit(start, job, stepwell, location, fault, rank):
    patience = "2 s" if fault in ("freeze", "stick") else "60 s"
    process = start(3, FOREVER, "every=10", f"{fault}@{rank}=10", f"timeouts.rank={patience}")
    wait_for_ranks(process, 3)
    job.assert_undisturbed(job.stop(process))
    assert_never_restarted(process, location)
    assert entries(location, "claim")[-1]["ranks"] == 3
    stepwell.run("verify", location)


def test_status_and_report_show_each_loss_and_return(start, job, stepwell, location):
    process = start(2, FOREVER, "every=0", "die@0=300", "lane_time=1ms")
    wait_for_ranks(process, 2)
    job.stop(process)
    status = stepwell.status(location)
    loss, back = status["regroups"]
    assert (loss["step"], loss["ranks"], back["ranks"]) == (300, 1, 2)
    assert loss["change"].startswith("rank 0 (")
    assert (status["regroup_count"], status["time"]["restarts"]) == (2, 0)
    assert status["ledger"]["causes"]["steps_redone"]["seconds"] == 0
    assert [host["failures"] for host in status["ledger"]["hosts"]] == [1]
    for text in stepwell.run("status", location).stdout, report(stepwell, location).text:
        assert loss["change"] in text
        assert "1 rank joined" in text


def test_launch_finds_out_that_a_job_is_elastic(job, tmp_path, location):
    wrapper = [PROGRAM, "launch", "-n", 2, "--"]
    process = job.run(1, "elastic=1", f"once={tmp_path}/once", "die@1=7", wrapper=wrapper)
    job.assert_undisturbed(process)
    assert_never_restarted(process, location)


@pytest.mark.every_store
def test_the_built_in_model_goes_on_without_rank_0(
    processes, stepwell, config, location, undisturbed
):
    command = [PROGRAM, "train", config, *ENDLESS, "train.elastic=true", "--json"]
    process = processes.start(*launch(3), *command)
    stepwell.wait_for_step(location, 100)
    os.kill(members(process)[0], signal.SIGKILL)
    wait_for_ranks(process, 3)
    process.send(signal.SIGUSR1)
    step = json.loads(process.wait(75).stdout)["step"]
    assert "restart " not in process.stderr
    assert stepwell.weights_digest(location) == undisturbed(f"train.steps={step}")


def test_a_rank_on_notice_leaves_at_the_end_of_a_step(start, job, stepwell, location):
    process = start(3, FOREVER, "every=100")
    stepwell.wait_for_state(location, "training")
    leaver = members(process)[0]
    os.kill(leaver, signal.SIGTERM)
    wait_until(lambda: not is_alive(leaver), "it to leave")
    wait_for_ranks(process, 3)
    job.assert_undisturbed(job.stop(process))
    assert "warning: rank" not in process.stderr
    assert_never_restarted(process, location)


def test_notice_to_all_ranks_is_a_stop(start, job, stepwell, location):
    process = start(2, FOREVER, "every=0", options=["--min-ranks", 2])
    stepwell.wait_for_state(location, "training")
    for pid in members(process):
        os.kill(pid, signal.SIGTERM)
    job.assert_undisturbed(process.wait(75))
    assert stepwell.steps(location) == [int(process.stdout.split()[0])]


def test_below_min_ranks_the_job_restarts_from_storage(start, job, location):
    process = start(2, "die_saved@1=10", options=["--min-ranks", 2]).wait()
    assert "--min-ranks" in process.stderr
    assert len(entries(location, "resume")) == 1
    job.assert_undisturbed(process)


def test_an_exception_or_nan_is_no_reason_to_regroup(start, location):
    process = start(2, "throw@1=7", options=["--max-restarts", 0]).wait(1)
    assert "the data loader broke" in process.stderr
    process = start(2, "nan=9", options=["--max-restarts", 0]).wait(1)
    assert "NaN" in process.stderr
    assert len(entries(location, "claim")) == 2


def test_a_save_that_is_lost_with_a_rank_is_made_up_for(start, job, stepwell, location):
    process = start(2, FOREVER, "every=0", "save=10", "die@1=10")
    assert stepwell.wait_for_step(location, 10) in (10, 11)
    job.assert_undisturbed(job.stop(process))


def test_a_save_after_the_end_of_a_step_puts_a_join_off(start, job, stepwell, location):
    process = start(2, FOREVER, "every=0", "die@1=5", "at_join=save", "lane_time=1ms")
    wait_for_ranks(process, 2)
    job.assert_undisturbed(job.stop(process))
    put_off = re.search(r"from step (\d+) with 1 rank: a join was put off", process.stderr)
    assert stepwell.steps(location)[0] == int(put_off[1])
    assert_never_restarted(process, location)


@pytest.mark.parametrize("saves", ["saves_a_step=1", "saves_after_step=1"])
def test_a_program_that_saves_at_each_step_is_joined(start, job, location, saves):
    process = start(2, FOREVER, "every=0", "last=2", "die@1=5", saves)
    wait_for_ranks(process, 2)
    job.assert_undisturbed(job.stop(process))
    assert_never_restarted(process, location)


def test_a_loop_can_be_left_at_the_step_of_a_join(start, job, location):
    process = start(2, FOREVER, "every=0", "die@1=5", "at_join=leave", "lane_time=1ms").wait()
    job.assert_undisturbed(process)
    assert_never_restarted(process, location)


def test_what_only_rank_0_has_set_outlives_it(start, stepwell, location):
    start(2, "note@0=3", "score@0=4", "die@0=7", "every=0").wait()
    (manifest,) = Path(location).glob("steps/*/manifest.json")
    assert json.loads(manifest.read_text())["metadata"] == {"note": "rank 0's"}
    assert stepwell.status(location)["latest"]["metrics"] == {"loss": 0.25}


def test_the_silence_of_a_frozen_rank_0_is_a_stall(start, job, stepwell, location):
    start(2, "every=0", "freeze@0=5", "timeouts.rank=4 s").wait()
    causes = stepwell.status(location)["ledger"]["causes"]
    assert causes["stalls"]["seconds"] > 2.5


@needs_python
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("run = stepwell.Run('run')", "this run is not elastic"),
        ("run = stepwell.Run('run', elastic=True)", "must train by lanes"),
        (
            "run = stepwell.Run('run', elastic=True); "
            "run.track(data=stepwell.Streams(lambda shard: iter([shard]), count=2))",
            "Streams cannot be elastic",
        ),
    ],
)
def test_a_python_program_that_is_refused_is_not_restarted(processes, setting, words):
    script = f"import numpy, stepwell; {setting}; run.track(model=numpy.ones(1)); run.restore()"
    process = processes.start(*launch(2), sys.executable, "-c", script, env=ENVIRONMENT).wait(2)
    assert words in process.stderr
    assert "restart 1" not in process.stderr


def kill_members(process, kills, seed):
    """Of three, one at a time, or a second while the rest regroup. Ends early with the job."""
    draw, done = random.Random(seed), 0

    def whole_again():
        *before, after = re.split(r"warning: rank \d \S+ died\n", process.stderr)
        return process.status is not None or (len(before) >= done and " with 3 ranks" in after)

    while done < kills and process.status is None:
        victims = members(process)
        draw.shuffle(victims)
        for pid in victims[: draw.choice([1, 1, 2])]:
            time.sleep(draw.uniform(0, 0.06))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            done += 1
        wait_until(whole_again, "three ranks")


def test_regroups_put_off_neither_saves_by_time_nor_the_time_limit(start, stepwell, location):
    process = start(3, FOREVER, "every=0", "every_time=2 s", "max_time=6 s", "lane_time=1ms")
    stepwell.wait_for_state(location, "training")
    while "the time limit is near" not in process.stderr:
        size = process.stderr.count(" with 3 ranks")
        with contextlib.suppress(IndexError, ProcessLookupError):  # it has just stopped
            os.kill(members(process)[0], signal.SIGKILL)
        wait_until(
            lambda size=size: (
                process.stderr.count(" with 3 ranks") > size or "time limit" in process.stderr
            )
        )
    process.wait(None)
    assert len(stepwell.steps(location)) >= 2


@pytest.mark.parametrize("kills", [15, pytest.param(1000, marks=pytest.mark.long)])
def test_kills_at_random_moments(start, job, stepwell, location, kills):
    process = start(3, FOREVER, "every=20", "size=4096", "last=2")
    stepwell.wait_for_step(location, 20)
    kill_members(process, kills, seed=kills)
    job.assert_undisturbed(job.stop(process), "size=4096")
    assert_never_restarted(process, location)
    stepwell.run("verify", location)


@pytest.mark.parametrize(
    ("ranks", "wrapper", "arguments", "words"),
    [
        (2, [], ["elastic=1"], "only `stepwell launch` can replace"),
        (1, launch(2), [], "this run is not elastic"),
        (1, launch(2), ["elastic=1", "reduce=fast"], "needs the exact sum"),
        (1, launch(2), ["elastic=1", "size=0"], "must train by lanes"),
        (1, launch(2), ["elastic=1", "other=in_turns", "other.run=b"], "has one run"),
    ],
)
def test_what_cannot_regroup_is_refused(job, location, ranks, wrapper, arguments, words):
    assert words in job.run(ranks, *arguments, wrapper=wrapper, expect=2).stderr
    assert not Path(location).exists()


def test_alone_it_trains_and_warns(job):
    assert "does nothing without `stepwell launch`" in job.run(1, "elastic=1").stderr


@needs_python
def test_pytorch_by_lanes(processes, stepwell, location, tmp_path):
    until, script = tmp_path / "until", SCRIPTS / "elastic_job.py"
    process = processes.start(*launch(2), sys.executable, script, location, until, env=ENVIRONMENT)
    stepwell.wait_for_step(location, 5)
    os.kill(members(process)[0], signal.SIGKILL)
    wait_for_ranks(process, 2)
    stepwell.wait_for_step(location, stepwell.steps(location)[-1] + 1)
    until.touch()
    first, joiner = process.wait(75).stdout.splitlines()
    until.unlink()
    alone = start_script(processes, script, tmp_path / "alone", until, first.split()[0]).wait()
    assert first == joiner == alone.stdout.strip()
    assert_never_restarted(process, location)
    assert Path(location, "steps", stepwell.ls(location)[-1]["id"], "notes.txt").exists()


@needs_python
@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--elastic"]])
def test_a_script_with_collectives_of_its_own_is_refused(processes, location, options):
    command = [sys.executable, SCRIPTS / "elastic_job.py", location, "never", "collectives"]
    wrapper = [PROGRAM, "launch", "-n", 2, *options, "--"]
    process = processes.run(*wrapper, *command, env=ENVIRONMENT, expect=2)
    assert "cannot have collectives of its own" in process.stderr
