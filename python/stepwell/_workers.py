"""Keeps the worker processes of PyTorch's DataLoader alive through a stop signal."""

import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import _core

# Runs add their own.
stop_signals: set[int] = {signal.SIGUSR1, signal.SIGTERM, signal.SIGINT}


def protect_this_worker(signals: Iterable[int]) -> None:
    parent = multiprocessing.parent_process()
    _core.obey_only(parent.pid if parent and parent.pid else os.getppid(), list(signals))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def start_worker(signals: Iterable[int], then: Callable[[int], None] | None, worker: int) -> None:
    protect_this_worker(signals)
    if then is not None:
        then(worker)


def started(loader: Iterable[Any]) -> Iterator[Any]:
    # Workers inherit the mask, which covers the time until they can protect themselves.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork() -> None:
    # Only a DataLoader's worker calls this function, so other children are left as they are.
    handling: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    original = getattr(handling, "_set_worker_signal_handlers", None)
    if original is None:
        return

    @functools.wraps(original)
    def set_handlers() -> None:
        original()
        protect_this_worker(stop_signals)

    handling._set_worker_signal_handlers = set_handlers


def protect_forked_workers() -> None:
    os.register_at_fork(after_in_child=_after_fork)
