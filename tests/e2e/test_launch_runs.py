"""`stepwell launch` with scripts that have several runs, and outlive them."""

import signal
import sys

import pytest
import stepwell as sw
from support.python import ENVIRONMENT, SCRIPTS


@pytest.fixture
def launched(stepwell):
    def start(case, *options, ranks=1):
        script = [sys.executable, SCRIPTS / "several_runs.py", case]
        return stepwell.start("launch", "-n", ranks, *options, "--", *script, env=ENVIRONMENT)

    return start


def test_a_job_goes_on_after_failures_that_it_caught(launched, tmp_path):
    job = launched("caught", "--max-restarts", 0, ranks=2).wait()
    assert job.stdout.count("all done") == 2
    assert job.stderr.count("error: ") >= 4 and "the job failed" not in job.stderr
    assert sw.Reader(tmp_path / "slow").latest().step == 3


def test_a_job_goes_on_after_it_has_stopped_a_run(launched):
    job = launched("stops_early", "--stop-timeout", "1s").wait()
    assert "stopped at step" in job.stderr and "all done" in job.stdout


def test_a_job_that_ran_out_of_time_has_stopped_whatever_it_exits_with(launched):
    assert "all done" in launched("out_of_time").wait(75).stdout


def test_a_job_that_hangs_after_an_uncaught_failure_is_ended(launched):
    job = launched("hangs", "--max-restarts", 0).wait(1)
    assert "NaN" in job.stderr.partition("the job failed: ")[2]
    assert not job.family()


def test_checkpoints_of_a_later_run_are_progress(launched):
    job = launched("crashes_in_the_second").wait()
    assert "restart 5 now" in job.stderr


@pytest.mark.parametrize(
    ("case", "said"), [("between_runs", "no run under way"), ("misses_a_signal", "stopped at step")]
)
def test_a_stop_between_two_runs_stops_the_job(launched, case, said):
    job = launched(case).wait_for("the first is over")
    job.send(signal.SIGTERM)
    assert said in job.wait(75).stderr
