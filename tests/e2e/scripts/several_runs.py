"""several_runs.py CASE: scripts that go on after a run has ended, for test_launch_runs.py."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import stepwell

# Longer than `launch` lets a job live that cannot go on.
A_WHILE = 3


def opened(name, **options):
    run, weights = stepwell.Run(name, may_be_new_after_restart=True, **options), np.zeros(4)
    run.track(model=weights)
    run.restore()
    return run, weights


def train(run, weights, steps=3, in_step=lambda run, step: 1):
    with run:
        for step in run.steps(steps):
            weights += in_step(run, step)


def diverge(_run, _step):
    return np.nan


def caught():
    def raise_on_one(run, _step):
        return 1 / (run.rank - 1)

    for name, in_step in ("nan", diverge), ("raises", raise_on_one):
        with contextlib.suppress(stepwell.Error, ZeroDivisionError):
            train(*opened(name), in_step=in_step)
            sys.exit(f"{name} did not fail")

    slow = opened("slow")
    beside = threading.Thread(target=train, args=(*slow, 3, lambda *_: time.sleep(1) or 1))
    other = opened("beside")
    beside.start()
    with contextlib.suppress(stepwell.Error):
        train(*other, in_step=diverge)
    beside.join()

    with contextlib.suppress(stepwell.MismatchError):
        opened("slow", config={"another": 1})
        sys.exit("the change was not refused")
    time.sleep(A_WHILE)


def stops_early():
    with contextlib.suppress(stepwell.Stopped):
        train(*opened("early"), 10**9, lambda run, _step: run.request_stop() or 1)
    time.sleep(A_WHILE)


def out_of_time():
    with contextlib.suppress(stepwell.Stopped):
        train(*opened("timed", max_time="100ms"), 10**9)


def hangs():
    threading.Thread(target=threading.Event().wait).start()
    train(*opened("nan"), in_step=diverge)


def crashes_in_the_second():
    def crash_after_a_save(run, step):
        run.wait()
        if step > first:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1

    train(*opened("long"), 1000)
    run, weights = opened("short", every=1)
    first = run.step
    train(run, weights, 6, crash_after_a_save)


def between_runs():
    train(*opened("first"))
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    print("the first is over", flush=True)
    time.sleep(1000)


def misses_a_signal():
    asked = threading.Event()
    train(*opened("first"))
    signal.signal(signal.SIGUSR1, lambda *_: asked.set())
    print("the first is over", flush=True)
    asked.wait()
    train(*opened("second"), 10**12)


globals()[sys.argv[1]]()
print("all done")
