"""Real processes that need not import a framework again."""

import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

from support.processes import DEADLINE


def in_fork(function, *arguments):
    """The exit status of a process that calls `function`, or minus the signal that ends it."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    try:
        process.join(DEADLINE)
        return process.exitcode
    finally:
        process.kill()


def wait_for_exits(processes, deadline, patient=False):
    """Waits for all, or unless `patient` for the first to fail. Those still running get None."""
    try:
        while time.monotonic() < deadline:
            alive = [one.sentinel for one in processes if one.exitcode is None]
            if not alive or (not patient and any(one.exitcode for one in processes)):
                break
            wait(alive, 1)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)
