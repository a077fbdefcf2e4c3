"""Lets the library read this process's Python stacks, to show where a rank hangs."""

import _thread
import ctypes
import faulthandler
import functools
import os
import signal
import socket
import sys
import traceback

from . import _core

_MOST_FRAMES = 64
_MOST_BYTES = 200_000  # what one message on a socket can hold


@functools.cache
def offer(_process: int) -> None:
    """Once in each process, since a forked child has no thread that answers."""
    ours, theirs = (end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
    file = _file_in_memory()
    free = range(signal.SIGRTMAX - 4, signal.SIGRTMIN, -1)
    number = next(number for number in free if signal.getsignal(number) == signal.SIG_DFL)
    faulthandler.register(number, file, all_threads=True)
    _thread.start_new_thread(_answer, (ours, _thread.get_ident()))
    _core.offer_python_stacks(theirs, number, file)


def _file_in_memory() -> int:
    """A Python built for an old glibc, such as conda's, has no os.memfd_create."""
    close_on_exec = 1
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"stepwell-stacks", close_on_exec)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _answer(channel: int, first: int) -> None:
    # Signals are for the program's own threads.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.set_blocking(channel, True)
    while os.read(channel, 1):
        os.write(channel, _stacks(first).encode(errors="backslashreplace")[:_MOST_BYTES])


def _stacks(first: int) -> str:
    """In faulthandler's words, with the thread `first` ahead of any that may be cut off."""
    lines = []
    for thread, top in sorted(sys._current_frames().items(), key=lambda item: item[0] != first):
        lines.append(f"Thread {thread:#x}")
        for frame, line in list(traceback.walk_stack(top))[:_MOST_FRAMES]:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {line} in {code.co_name}')
    return "\n".join(line.replace("\n", " ") for line in lines)
