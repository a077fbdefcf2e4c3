"""Restarts from snapshots in memory, and standbys, on one host."""

import os
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from support.curves import read_curves
from support.job import FOREVER, require_mount_namespaces
from support.processes import wait_until
from support.program import BUILD, PROGRAM
from support.python import ENVIRONMENT, SCRIPTS
from support.snapshots import (
    buffers,
    damage_buffers,
    keepers,
    ranks_of,
    resumed_steps,
    waiting_standby,
)

# Adds the arguments in $ON_N to restart N, and holds it back while the file hold-N exists.
BY_RESTART = """
while [ -e hold-$STEPWELL_RESTART_COUNT ]; do sleep 0.01; done
eval "more=\\$ON_$STEPWELL_RESTART_COUNT"
exec "$0" "$@" $more
"""


@pytest.fixture
def launch(processes, location, tmp_path):
    def start(*arguments, on=(), options=(), wrapper=(), ranks=2):
        command = ["sh", "-c", BY_RESTART, BUILD / "test_job", f"run={location}", "until=until"]
        variables = {f"ON_{restart}": more for restart, more in enumerate(on)}
        return processes.start(
            *(*wrapper, PROGRAM, "launch", "-n", ranks, *options, "--", *command),
            *("in_memory=1", "every=0", *arguments),
            env=variables | {"FAULT_FILE": str(tmp_path / "fault")},
        )

    return start


@pytest.fixture
def between_jobs(launch, tmp_path):
    """Kills a rank at step 12, calls `act` before the restart, and waits for the end."""

    def run(act, *arguments, second=""):
        (tmp_path / "hold-1").touch()
        launched = launch(*arguments, on=["die_saved@1=12", second]).wait_for("restart 1")
        act(launched)
        (tmp_path / "hold-1").unlink()
        return launched.wait()

    return run


def stop(launched):
    launched.send(signal.SIGTERM)
    return launched.wait(75)


def test_a_metric_that_was_set_before_a_snapshot_reaches_the_checkpoint(launch, stepwell, location):
    assert resumed_steps(launch("steps=20", on=["score@0=5 die@0=12", ""]).wait())[0] > 5
    assert stepwell.status(location)["latest"]["metrics"] == {"loss": 0.25}


def test_restarts_go_on_from_memory_and_publish_nothing(launch, job, stepwell, location, tmp_path):
    deaths = [f"die@{n % 2}={10 * (n + 1)} mark={n}" for n in range(5)]
    launched = launch("steps=60", on=[*deaths, "mark=5"]).wait()
    steps = resumed_steps(launched)
    assert len(steps) == 5 and all(10 * n + 9 <= at <= 10 * n + 10 for n, at in enumerate(steps))
    assert "restart 5 now" in launched.stderr
    assert re.search(r"snapshots in memory take \S+ KiB on \S+, and go if", launched.stderr)
    assert stepwell.steps(location) == [60]
    job.assert_undisturbed(launched)
    assert not launched.family()

    curve = read_curves(Path(location) / "curves")["train", "each"]
    assert [step for step, _ in curve] == list(range(60))
    assert f"went on from memory at step {steps[-1]}" in stepwell.status(location)["explanation"]
    stepwell.run("report", location, "-o", tmp_path / "report.html")
    assert f"{steps[-1]}–60, from memory" in (tmp_path / "report.html").read_text()
    stepwell.run("verify", location)


def test_snapshots_by_time(launch, job):
    launched = launch("in_memory=0", "in_memory_time=10ms", "lane_time=10ms", on=["die@1=18"])
    assert len(resumed_steps(launched.wait())) == 1
    job.assert_undisturbed(launched)


def test_a_save_that_hangs_holds_no_snapshot_back_and_is_made_up_for(
    launch, job, stepwell, location, tmp_path
):
    job.break_storage("stall 1 safetensors")
    (tmp_path / "hold-1").touch()
    launched = launch("every=10", on=["die@1=15"]).wait_for("restart 1")
    job.mend_storage()
    (tmp_path / "hold-1").unlink()
    (step,) = resumed_steps(launched.wait())
    assert step >= 14 and stepwell.steps(location) == [step + 1, 20]
    job.assert_undisturbed(launched)


@pytest.mark.parametrize("every", [0, 5])
def test_a_damaged_snapshot_is_not_used(between_jobs, job, every):
    launched = between_jobs(lambda it: damage_buffers(*keepers(it)), f"every={every}")
    assert "in memory is not used: no host has a good copy" in launched.stderr
    assert ("resumed from step 10 (" if every else "starting from step 0") in (
        launched.stderr.partition("restart 1")[2]
    )
    job.assert_undisturbed(launched)


def test_a_snapshot_is_not_used_after_another_jobs_claim(between_jobs, job):
    launched = between_jobs(lambda _: job.run(1, "steps=3", "every=0"))
    assert "is not used: another job has claimed the run since" in launched.stderr
    assert "resumed from step 3 (" in launched.stderr


def test_a_snapshot_is_not_used_for_another_run_in_its_place(between_jobs, job, location):
    def replace(_):
        shutil.rmtree(location)
        job.run(1, "steps=3", "every=0")

    assert "is not used: it is of another run" in between_jobs(replace).stderr


def test_a_rollback_wins_over_a_snapshot(between_jobs):
    launched = between_jobs(lambda _: None, "every=5", second="from=5")
    assert "is not used: the job was asked to start elsewhere" in launched.stderr
    assert "resumed from step 5 (" in launched.stderr


def test_a_restart_does_not_repeat_a_rollback(launch, job):
    job.run(1)
    launched = launch("from=5", on=["die@1=12"]).wait()
    assert resumed_steps(launched) in ([11], [12])
    job.assert_undisturbed(launched)


def test_nan_is_never_kept(launch, job):
    launched = launch(on=["nan@1=7"]).wait()
    assert re.search("step 8 was not kept in memory: .* 'back' has turned NaN", launched.stderr)
    assert resumed_steps(launched) == [7]
    job.assert_undisturbed(launched)


def test_drift_ends_the_job(launch):
    launched = launch("drift@1=7").wait(2)
    assert re.search("step 8 .* drifted apart: .* 'back'", launched.stderr)


def test_snapshots_that_do_not_fit_are_refused(launch, location, tmp_path):
    require_mount_namespaces()
    (tmp_path / "meminfo").write_text("MemAvailable: 40960 kB\n")
    small = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind meminfo /proc/meminfo && exec "$@"',
        "",
    ]
    launched = launch("size=4194304", wrapper=small).wait(2)
    assert re.search(r"in_memory needs 32.* MiB on .* only 40.* MiB is free", launched.stderr)
    assert not os.path.exists(location)


def test_without_launch_it_warns(stepwell, config):
    done = stepwell.run("train", config, "checkpoint.in_memory=2 steps")
    assert "checkpoint.in_memory has no effect" in done.stderr


def test_a_lost_keeper_is_replaced_and_all_goes_with_a_killed_launch(launch):
    launched = launch(FOREVER, "lane_time=1ms", options=["--standby"])
    (first,) = wait_until(lambda: keepers(launched))
    wait_until(lambda: len(buffers(first)) == 4)
    os.kill(first, signal.SIGKILL)
    launched.wait_for("was not kept in memory")
    (second,) = wait_until(lambda: set(keepers(launched)) - {first})
    wait_until(lambda: len(buffers(second)) == 4)
    os.kill(ranks_of(launched, 0)[0], signal.SIGKILL)
    launched.wait_for("(from memory)")

    waiting_standby(launched, 2, ranks=2)
    assert len(buffers(second)) <= 4
    launched.send(signal.SIGKILL)
    wait_until(lambda: not launched.family(), "the keeper and the standby to end")


def test_a_standby_takes_over_and_a_dead_one_is_replaced(launch, job, location):
    launched = launch(FOREVER, "lane_time=1ms", options=["--standby"])
    os.kill(waiting_standby(launched, 1, ranks=2)[0], signal.SIGKILL)
    launched.wait_for("the standby has ended or frozen, and is replaced")
    standby = waiting_standby(launched, 1, ranks=2)
    assert len(list(Path(location).glob("jobs/*"))) == 1
    os.kill(ranks_of(launched, 0)[0], signal.SIGKILL)
    launched.wait_for("the standby takes over").wait_for("(from memory)")
    assert sorted(ranks_of(launched, 1)) == sorted(standby)
    waiting_standby(launched, 2, ranks=2)
    job.assert_undisturbed(stop(launched))
    assert not launched.family()


def test_an_elastic_job_regroups_and_then_falls_to_memory(launch, job):
    deaths = "die_in_lane@2=10 die=20"
    launched = launch(
        *("elastic=1", "steps=40", "lane_time=5ms"), on=[deaths], options=["--elastic"], ranks=3
    )
    assert resumed_steps(launched.wait()) in ([19], [20])
    assert " with 2 ranks" in launched.stderr
    job.assert_undisturbed(launched)


def test_a_loop_that_is_over_in_memory_still_publishes_its_end(processes, stepwell, location):
    script = f"""
import os, signal, numpy, stepwell
weight = numpy.zeros(1)
with stepwell.Run({location!r}, every=None, in_memory=1) as run:
    run.track(model={{"weight": weight}})
    for step in range(run.restore(), 5):
        weight += 1
        run.end_step()
    if os.environ["STEPWELL_RESTART_COUNT"] == "0":
        run.end_step()  # which waits for the snapshot of step 5
        os.kill(os.getpid(), signal.SIGKILL)
"""
    command = ["launch", "-n", 1, "--", sys.executable, "-c", script]
    assert resumed_steps(stepwell.run(*command, env=ENVIRONMENT)) == stepwell.steps(location) != []


@pytest.mark.long
def test_random_kills_end_with_the_undisturbed_weights(launch, job):
    size, draw = "size=20000", random.Random(0)
    launched = launch(FOREVER, size, "every=25")
    for restart in range(30):
        (keeper,) = wait_until(lambda: keepers(launched))
        launched.wait_for("snapshots in memory take", restart + 1)
        saves = launched.stderr.count("published step")
        launched.wait_for("published step", saves + 1)
        time.sleep(draw.random() / 5)
        os.kill(draw.choice(ranks_of(launched, restart)), signal.SIGKILL)
        launched.wait_for(f"restart {restart + 1} now").wait_for("resumed from", restart + 1)
    assert len(resumed_steps(launched)) >= 15 and len(buffers(keeper)) <= 6
    job.assert_undisturbed(stop(launched), size)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "lanes", "shared-lanes", "trainer"])
def test_pytorch_jobs(stepwell, processes, kind):
    def train(name, killed):
        script = [sys.executable, SCRIPTS / "memory_job.py", kind, name, killed]
        return stepwell.run("launch", "-n", 2, "--", *script, env=ENVIRONMENT, timeout=600)

    launched = train("killed", 5)
    assert resumed_steps(launched) in ([4], [5])
    digests = [re.findall("digest (.*)", one.stdout) for one in (launched, train("alone", -1))]
    assert digests[0] == digests[1] != []


@pytest.mark.long
@pytest.mark.parametrize(("strategy", "options"), [("ddp", ["--standby"]), ("2x1", [])])
def test_lightning(stepwell, strategy, options):
    script = [sys.executable, SCRIPTS / "lightning_memory_job.py", strategy, "run"]
    launch = ["launch", "-n", 2, *options, "--", *script]
    first, second = resumed_steps(stepwell.run(*launch, env=ENVIRONMENT, timeout=600))
    assert first in (1, 2) and second in (7, 8)
    assert stepwell.steps("run") == [5, second, 10, 12]
