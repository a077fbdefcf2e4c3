"""Lets ranks meet through the store of torch.distributed. Their traffic has links of its own."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from . import _core, _gloo
from ._errors import InvalidError, RankFailedError
from ._options import nanoseconds

_KEY = "stepwell/invitation"


def open_group(timeout: timedelta) -> _core.Group:
    import torch

    distributed: Any = torch.distributed
    if distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
        rank, size = distributed.get_rank(), distributed.get_world_size()
    else:
        store, rank, size = of_launcher(distributed, timeout)

    def post(invitation: bytes) -> None:
        with _reaching_store(rank):
            store.set(_KEY, invitation)

    def read() -> bytes:
        with _reaching_store(rank):
            return bytes(store.get(_KEY)) if store.check([_KEY]) else b""

    one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    interface = "" if one_host else _gloo.interface_for_links()
    limit = nanoseconds("timeout", timeout)
    return _core.Group.from_store(rank, size, one_host, interface, post, read, limit)


def of_launcher(distributed: Any, timeout: timedelta) -> tuple[Any, int, int]:
    """The store at MASTER_ADDR, which keeps what dead workers left; this rank; and their number."""
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank >= size:
        raise InvalidError(f"RANK is {rank} and WORLD_SIZE is {size}, but ranks count from 0")
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], _number("MASTER_PORT", "29500")
    with _reaching_store(rank):
        return _connect(distributed, address, serves, timeout), rank, size


# Kept for good: the script's own init_process_group may be using the same server.
@functools.cache
def _connect(distributed: Any, address: tuple[str, int], serves: bool, timeout: timedelta) -> Any:
    # The store could not say which ranks it waits for.
    return distributed.TCPStore(
        *address, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True
    )


def _number(name: str, default: str = "") -> int:
    text = os.environ.get(name, default)
    if not text.strip().isdecimal():
        raise InvalidError(f"{name} is {text!r}, which no launcher would set; correct or unset it")
    return int(text)


@contextlib.contextmanager
def _reaching_store(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankFailedError(
            f"rank {rank}, on {socket.gethostname()}, cannot use the store of torch.distributed: "
            f"{error}. Check that rank 0 runs and makes the stepwell.Run, that MASTER_ADDR names "
            "its host, and that no other job has MASTER_PORT"
        ) from error
