"""What a Python job does to its process: signals, threads, forks, files and the exit."""

import gc
import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
from support.processes import wait_until
from support.python import ENVIRONMENT, free_port, start_script
from support.runs import count_to, steps_of


def test_runs_back_to_back_leave_no_threads_files_or_handlers(tmp_path):
    def held():
        gc.collect()
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    def one(number):
        count_to(tmp_path / str(number), 2)
        sw.open(tmp_path / str(number)).latest().read()

    one(0)
    before, handler = held(), signal.getsignal(signal.SIGINT)
    for number in range(1, 6):
        one(number)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_ends_waits_and_saves_training(processes, location):
    def interrupt(process):
        process.send(signal.SIGINT)
        assert "KeyboardInterrupt" in process.wait(-signal.SIGINT).stderr
        return process

    interrupt(start_script(processes, "numpy_job.py", "follow", location).wait_for("waiting for"))
    owner = start_script(processes, "numpy_job.py", "endless", location).wait_for("training")
    owner.send(signal.SIGSTOP)
    interrupt(start_script(processes, "numpy_job.py", "endless", location).wait_for("watching"))
    owner.send(signal.SIGCONT)
    interrupt(owner)
    latest = sw.open(location).latest()
    assert latest.read()[0] == latest.step > 0

    stuck = start_script(processes, "numpy_job.py", "stuck", location).wait_for("training")
    stuck.send(signal.SIGINT)
    interrupt(stuck.wait_for("Ctrl-C again"))
    assert steps_of(location) == [latest.step]


def test_a_run_that_is_never_finished_keeps_its_last_save(processes, location):
    code = (
        "import sys, numpy, stepwell; run = stepwell.Run(); run.track(model=numpy.ones(9**7));"
        "run.save(4); assert 'torch' not in sys.modules"
    )
    processes.run(sys.executable, "-c", code, env=ENVIRONMENT | {"STEPWELL_RUN": location})
    assert steps_of(location) == [4]


def run_case(processes, case, location, expect=0):
    return start_script(processes, "process_job.py", case, location).wait(expect)


def open_pins(location):
    log = "".join(entry.read_text() for entry in Path(location, "log").glob("*.json"))
    pins, unpins = (len(re.findall(rf'"kind": ?"{kind}"', log)) for kind in ("pin", "unpin"))
    assert pins > 0
    return pins - unpins


def test_daemon_threads_inside_stepwell_do_not_disturb_the_exit(processes, location):
    assert "Traceback" not in run_case(processes, "daemon_threads", location).stderr


def test_forked_children_leave_the_run_to_their_parent(processes, stepwell, location):
    job = run_case(processes, "children_that_leave", location)
    assert job.stderr.count("forked from the one that owns the run") == 2
    assert steps_of(location) == [1, 2, 3, 4]
    assert stepwell.status(location)["state"] == "completed"


def test_a_forked_child_reads_with_pins_of_its_own_and_leaves_its_parents(processes, location):
    run_case(processes, "children_that_read", location)
    assert open_pins(location) == 1


def test_forked_children_get_their_own_signals_and_outlive_the_parents_ctrl_c(processes, location):
    job = run_case(processes, "children_and_signals", location, -signal.SIGINT)
    assert "the pool has outlived Ctrl-C" in job.stdout
    assert job.stderr.count("press Ctrl-C again") == 1
    assert len(steps_of(location)) == 1


def test_what_is_left_open_is_closed_at_the_exit(processes, location):
    run_case(processes, "child_that_leaves_its_run_open", location)
    assert steps_of(location) == [4]
    run_case(processes, "checkpoint_left_open", f"{location}2")
    assert open_pins(f"{location}2") == 0


@pytest.mark.long
def test_a_forked_child_does_not_hide_its_ranks_death(processes, location):
    """With no launcher to notice it, and a timeout of an hour."""
    where = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    script = ("process_job.py", "rank_that_dies_with_a_child", location)
    first, second = (start_script(processes, *script, env=where | {"RANK": r}) for r in "01")
    second.wait_for("forked from a rank of a job").send(signal.SIGKILL)
    assert re.search(r"rank 1 .* died", first.wait(1).stderr)


def test_a_cell_can_be_run_again_while_its_earlier_run_is_open(location, stepwell):
    def cell(location, last):
        run = sw.Run(location, every=1, timeouts=sw.Timeouts(owner="1 h"))
        run.track(model=(weights := np.zeros(9)))
        for step in run.steps(9):
            if step == last:
                break
            weights += 1
        return run

    runs = [cell(location, 2), cell(f"{location}/../a/", 4)]
    (thread := threading.Thread(target=lambda: runs.append(cell(f"{location}2", 1)))).start()
    thread.join()
    assert cell(f"{location}2", None).step == cell(location, None).step == 9
    assert steps_of(location) == list(range(1, 10))
    assert sw.open(location).latest().read()[0] == 9
    for run in runs:
        with pytest.raises(sw.NotOwnerError, match=r"a later stepwell\.Run"):
            run.save(10)


def test_a_run_that_another_thread_trains_is_not_taken_from_it(location):
    def restore():
        with pytest.raises(sw.NotOwnerError) as refused, sw.Run(location) as other:
            other.track(model=np.zeros(9))
            other.restore()
        refusals.append(refused)

    run, refusals = sw.Run(location), []
    run.track(model=np.zeros(9))
    run.restore()
    (thread := threading.Thread(target=restore)).start()
    thread.join()
    run.save(1)
    run.finish()
    assert len(refusals) == 1
