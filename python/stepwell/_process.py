"""What a run has to do with its process: Ctrl-C, forks, and being left open."""

import contextlib
import mmap
import multiprocessing.util
import os
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any

from . import _core
from ._errors import Error, InvalidError

_CHILD_WAITS_SECONDS = 2

_tenures: "weakref.WeakValueDictionary[tuple[int, bytes], Tenure]" = weakref.WeakValueDictionary()
_rank_process: int | None = None


def check_ranks_are_own(group: _core.Group) -> None:
    """A forked child would talk to the other ranks through its parent's connections."""
    global _rank_process
    if group.size == 1:
        return
    if _rank_process not in (None, os.getpid()):
        raise InvalidError(
            "this process was forked from a rank of a job, and cannot make a stepwell.Run; make "
            "it in the rank itself. Reading with stepwell.open works here"
        )
    _rank_process = os.getpid()


class Tenure:
    """From a Run's restore to its end. If nobody ends it, its last save still lands."""

    def __init__(self, run: object, core: _core.Run, location: bytes) -> None:
        self.process = os.getpid()
        self.run: Any = weakref.ref(run)
        self.thread = threading.current_thread()
        self._core = core
        self._training = False
        # Unlike weakref.finalize, it also runs as a multiprocessing.Process ends.
        self._finalizer = multiprocessing.util.Finalize(run, self._abandon, exitpriority=0)
        self._key = self.process, canonical(location)

    def begin_training(self) -> None:
        self._training = True
        _tenures[self._key] = self

    def end(self) -> None:
        self._finalizer.cancel()
        if _tenures.get(self._key) is self:
            del _tenures[self._key]

    def is_used_elsewhere(self) -> bool:
        return self.thread is not threading.current_thread() and self.thread.is_alive()

    def _abandon(self) -> None:
        # Waiting for a daemon thread might never end, and its traceback could abort the exit.
        if multiprocessing.util.is_exiting() and self.is_used_elsewhere():
            return
        if self._training:
            with contextlib.suppress(Error):
                self._core.wait()
        self._core.close()


def left_open(location: bytes) -> Any:
    """The Run that has `location` in this process, unless another thread may be using it."""
    tenure = _tenures.get((os.getpid(), canonical(location)))
    return None if tenure is None or tenure.is_used_elsewhere() else tenure.run()


def canonical(location: bytes) -> bytes:
    return location.rstrip(b"/") if b"://" in location else os.path.realpath(location)


class CtrlC:
    """Turns the first Ctrl-C into a save and a stop."""

    def __init__(self) -> None:
        self._core: _core.Run | None = None
        self._process = 0
        self._shared = mmap.mmap(-1, 1)  # so that forked children see it

    @property
    def pressed(self) -> bool:
        return bool(self._shared[0])

    def catch(self, core: _core.Run) -> None:
        handler = signal.getsignal(signal.SIGINT)
        # Another Run's stays while its loop, in this process, is around this one.
        if isinstance(handler, CtrlC):
            free = handler._core is None or handler._process != os.getpid()
        else:
            free = handler is signal.default_int_handler
        if free and _on_main_thread():
            self._core, self._process = core, os.getpid()
            signal.signal(signal.SIGINT, self)

    def leave(self) -> None:
        self._core = None
        if signal.getsignal(signal.SIGINT) is self and _on_main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def __call__(self, _signal: int, _frame: FrameType | None) -> None:
        core, self._core = self._core, None
        if core is None:
            raise KeyboardInterrupt
        if self._process != os.getpid():
            self._follow_parent()
            return
        self._shared[0] = 1
        _core.warn("saving and stopping after this step; press Ctrl-C again to stop at once")
        core.request_stop()

    def _follow_parent(self) -> None:
        """A terminal signals the whole process group, and the last step may need this child."""
        deadline = time.monotonic() + _CHILD_WAITS_SECONDS
        while not self.pressed:
            if time.monotonic() > deadline:
                raise KeyboardInterrupt
            time.sleep(0.01)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
