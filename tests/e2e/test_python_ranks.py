"""Python jobs of several ranks, most with NumPy alone."""

import re
import signal

import stepwell as sw
from support.python import start_script
from support.runs import steps_of


def ranks(processes, count, mode, location, launcher="mpirun"):
    return start_script(processes, "numpy_job.py", mode, location, launcher=launcher, ranks=count)


def test_launch_turns_a_signal_into_a_save(processes, location):
    job = ranks(processes, 2, "endless", location, "launch").wait_for("training", 2)
    job.send(signal.SIGTERM)
    job.wait(75)
    latest = sw.open(location).latest()
    assert (latest.read()[0], latest.ranks) == (latest.step, 2)


def test_an_exception_on_one_rank_ends_all(processes, location):
    job = ranks(processes, 3, "raise", location).wait(1)
    assert "failed at step 3: KeyError: 'lost'" in job.stderr
    assert "rank 1 (" in job.stderr
    assert steps_of(location) == [1, 2, 3]


def test_a_rank_that_leaves_the_loop_is_named_and_the_saves_before_land(processes, location):
    job = ranks(processes, 2, "break", location).wait(1)
    assert re.search(r"rank 1 \(.*\) has finished at step 12, but rank 0 went on", job.stderr)
    assert steps_of(location) == [5, 10]


def test_it_is_named_also_where_the_others_wait_in_ddp(processes, stepwell, location):
    explanations = {
        "break": "has finished at step 7, but rank 0 went on",
        "exit": "failed at step 7: SystemExit",
        "short_loader": "has finished at step 7, and rank 0 ",
        "break_to_barrier": "left its loop at step 7, and rank 0 ",
    }
    start_script(processes, "leaving_job.py", location, *explanations).wait()
    for how, words in explanations.items():
        status = stepwell.status(f"{location}-{how}")
        assert re.search(rf"rank 1 \(\S*\) {words}", status["explanation"])


def test_per_rank_values_follow_their_rules(processes, location):
    ranks(processes, 2, "per_rank_save", location).wait()
    assert sw.open(location).latest().read("keep_own", rank=1)["saved"].tolist() == [1, 1]
    sw.open(location).latest().load(keep_own=(first := {}))
    assert list(first) == ["first0", "saved", "only0"]
    for count, expected, warned in [
        (2, ["0 0 0", "1 1 1"], []),
        (1, ["0 0 -"], ["rank 0's", "rank 1 is dropped", "back at its start"]),
        (3, ["0 0 -", "1 0 -", "- 0 -"], ["rank 0's", "rank 2 is left at", "back at its start"]),
    ]:
        log = ranks(processes, count, "per_rank_load", location).wait().stderr
        warnings = [line for line in log.splitlines() if "was saved by each of 2 ranks" in line]
        assert all(words in line for words, line in zip(warned, warnings, strict=True))
        assert [(processes.folder / f"rank{r}").read_text() for r in range(count)] == expected
    refusal = ranks(processes, 3, "per_rank_refuse", location).wait(1)
    assert "was saved by each of 2 ranks, and may not be resized" in refusal.stderr


def test_ranks_resume_from_a_bucket(processes, s3):
    ranks(processes, 2, "bucket", s3.location).wait()


def test_ranks_that_differ_are_named(processes, location):
    output = ranks(processes, 3, "differ", location).wait().stdout
    for words in [
        "has toolkit 2; ranks 0-1 have 1",
        "has numpy 0.1; ranks 0-1 have",
        "has lr 2; ranks 0-1 have 1",
        "hold different values of 'stats/@json', 'stats/@values'",
        "hold different values of 'the list of tracked tensors'",
        "hold different values of 'stats/late'",
    ]:
        assert words in output
    assert output.count("rank 2 (") == 6


def test_long_work_is_waited_for_only_if_declared(processes, location):
    ranks(processes, 2, "declared", location).wait()
    assert "alive but never reached" in ranks(processes, 2, "undeclared", location).wait(1).stderr
