"""process_job.py CASE RUN: threads and forks around a run."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import stepwell

case, location = sys.argv[1:]
weights = np.zeros(1000)
fork = multiprocessing.get_context("fork")
# A test runner in the background hands down an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)


class SlowExit:
    """Keeps the interpreter in its last phase until every thread has asked for the GIL."""

    def __del__(self, sleep=time.sleep):
        sleep(0.5)


def opened(where=location, **options):
    run = stepwell.Run(where, **options)
    run.track(model=weights)
    return run


def daemon_threads():
    busy = threading.Semaphore(0)

    def follow():
        busy.release()
        next(stepwell.follow(f"{location}-absent"))

    def read():
        while True:
            stepwell.open(location).latest().read()
            busy.release()

    def fail_to_read():
        busy.release()
        while True:
            with contextlib.suppress(stepwell.NotFoundError):
                stepwell.open(f"{location}-absent").latest()

    def train():
        with opened(f"{location}-train", every=1, keep=stepwell.Keep(last=1)) as run:
            for step in run.steps(10**9):
                if step == 2:
                    busy.release()

    class Endless:
        def state_dict(self):
            if self.saving:
                busy.release()
            while self.saving:
                time.sleep(0.01)
            return {}

        def load_state_dict(self, state):
            pass

    def stay_in_a_callback():
        run = opened(f"{location}-callback")
        run.track(endless=(endless := Endless()))
        endless.saving = False
        run.restore()
        with run.long_work("for ever", "1 h"):
            endless.saving = True
            run.save(1)

    with opened() as run:
        run.save(1)
    for work in (follow, fail_to_read, train, stay_in_a_callback, read):
        threading.Thread(target=work, daemon=True).start()
        busy.acquire()
    sys.slow_exit = SlowExit()


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def children_that_leave():
    with opened(every=1, timeouts=stepwell.Timeouts(rank="1 h")) as run:
        for step in run.steps(4):
            weights[:] += 1
            if (child := os.fork()) == 0:
                assert (run.step, run.rank) == (step, 0)
                if step == 0:
                    sys.exit(0)
                if step == 1:
                    return
                if step == 2:
                    run.log(loss=1)
                continue
            assert status_of(child) == (step >= 2)


def read_in_child(reader, checkpoint):
    assert checkpoint.read()[0] == 0
    checkpoint.close()
    with reader.latest():
        assert len(os.listdir("/proc/self/task")) > 1, "no thread renews the child's pin"


def children_that_read():
    with opened() as run:
        run.save(1)
    reader = stepwell.open(location)
    checkpoint = reader.latest()
    (child := fork.Process(target=read_in_child, args=(reader, checkpoint))).start()
    child.join()
    os._exit(child.exitcode)


def own_run_in_child():
    with opened(f"{location}-child") as run:
        run.save(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def wait_for_signal(ready):
    with contextlib.suppress(KeyboardInterrupt):
        ready.set()
        time.sleep(60)
        sys.exit(3)


def children_and_signals():
    with opened() as run:
        for step in run.steps(10**9):
            if step > 0:
                continue
            (child := fork.Process(target=own_run_in_child)).start()
            child.join()
            assert child.exitcode == -signal.SIGTERM
            (child := fork.Process(target=wait_for_signal, args=[ready := fork.Event()])).start()
            ready.wait()
            os.kill(child.pid, signal.SIGINT)
            child.join()
            assert child.exitcode == 0
            with fork.Pool(1) as pool:
                pool.apply(abs, [0])
                os.killpg(0, signal.SIGINT)
                pool.apply(time.sleep, [2.5])
            print("the pool has outlived Ctrl-C")


def leave_open():
    global left_open
    left_open = stepwell.Run(location)
    left_open.track(model=np.ones(9**7))
    left_open.save(4)


def child_that_leaves_its_run_open():
    (child := fork.Process(target=leave_open)).start()
    child.join()


def rank_that_dies_with_a_child():
    with opened(timeouts=stepwell.Timeouts(rank="1 h")) as run:
        for step in run.steps(10**9):
            if (run.rank, step) == (1, 0):
                if os.fork() == 0:
                    try:
                        stepwell.Run(location)
                    except stepwell.InvalidError as error:
                        print(error, flush=True)
                    time.sleep(1000)
                time.sleep(1000)
            time.sleep(0.01)


def checkpoint_left_open():
    global checkpoint
    with opened() as run:
        run.save(1)
    checkpoint = stepwell.open(location).latest()


globals()[case]()
