"""Connects ranks through the key-value store of jax.distributed."""

import contextlib
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from . import _core, _jax_roll_call
from ._errors import InvalidError, RankFailedError, UnsupportedError

_POLL_MILLISECONDS = 2000  # Ctrl-C gets through between two waits

_alone = False


def _state() -> Any:
    """JAX has no public way to its store."""
    return getattr(sys.modules.get("jax._src.distributed"), "global_state", None)


def is_initialized() -> bool:
    is_set_up = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    return bool(is_set_up() if is_set_up else getattr(_state(), "client", None))


def processes() -> int:
    """0 without jax.distributed. Unlike jax.process_count(), it leaves the back end unstarted."""
    if not is_initialized():
        return 0
    if not all(hasattr(_state(), name) for name in ("client", "process_id", "num_processes")):
        raise UnsupportedError(
            f"stepwell cannot find the other processes of JAX {sys.modules['jax'].__version__}; "
            "it has been run with 0.10"
        )
    return int(_state().num_processes)


def is_alone() -> bool:
    """Whether this process, as one of several, has its runs to itself."""
    return _alone


def announce(location: bytes) -> None:
    with _connection(own := int(_state().process_id)):
        _jax_roll_call.announce(_state().client, own, location)


def goes_alone(location: bytes, timeout: timedelta, needs_all: bool = False) -> bool:
    """The first run that a process uses decides that."""
    global _alone
    store, own = _state().client, int(_state().process_id)
    with _connection(own):
        if _alone:
            _jax_roll_call.keep_alone(store, own, location)
        else:
            count = processes()
            _alone = not _jax_roll_call.joins_all(store, own, count, location, timeout, needs_all)
    return _alone


def check_order(group: _core.Group) -> None:
    """For a run that was made before jax.distributed.initialize(), if there is one."""
    check_has_all(group.size, processes())
    if is_initialized() and group.rank == 0:
        _core.warn(
            "jax.distributed.initialize() came after stepwell.Run, and has taken over SIGTERM, "
            "which therefore will not save and stop the job; call it first"
        )


def check_has_all(ranks: int, count: int) -> None:
    if ranks < count and not _alone:
        raise InvalidError(
            f"JAX runs {count} processes, but this run has only {ranks} of them as ranks; call "
            "jax.distributed.initialize() before making the stepwell.Run, in every process"
        )


@contextlib.contextmanager
def _connection(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankFailedError(
            f"rank {rank} lost its connection to JAX's coordinator: {error}"
        ) from error


def open_group(timeout: timedelta) -> _core.Group:
    """Little goes through it: only what ranks need to reach the master."""
    rank = int(_state().process_id)
    sent: Counter[tuple[int, int]] = Counter()

    def next_key(source: int, target: int) -> str:
        sent[source, target] += 1
        return f"stepwell/{source}/{target}/{sent[source, target]}"

    def receive(peer: int) -> bytes:
        key, deadline = next_key(peer, rank), time.monotonic() + timeout.total_seconds()
        while time.monotonic() < deadline:
            try:
                message: bytes = _state().client.blocking_key_value_get_bytes(
                    key, _POLL_MILLISECONDS
                )
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            else:
                _state().client.key_value_delete(key)
                return message
        raise RankFailedError(
            f"JAX's process {rank}, on {socket.gethostname()}, has waited "
            f"{timeout.total_seconds():g} s for process {peer}. Every process must make the "
            "stepwell.Run; never guard it with `if jax.process_index() == 0`"
        )

    def exchange(sends: "_core.Transfers", receives: "_core.Transfers") -> None:
        if not is_initialized():
            raise InvalidError("jax.distributed has been shut down, and the ranks met through it")
        with _connection(rank):
            for peer, view in sends:
                _state().client.key_value_set_bytes(next_key(rank, peer), bytes(view))
            for peer, view in receives:
                view[:] = receive(peer)

    return _core.Group.from_exchange(rank, processes(), exchange)
