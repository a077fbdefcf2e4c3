"""Connects ranks through torch.distributed's store and gloo."""

import contextlib
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from . import _core
from ._errors import InvalidError, RankFailedError, UnsupportedError

_LOOPBACK = re.compile(r"localhost$|127\.|::1$")


def open_group(timeout: timedelta) -> _core.Group:
    """A gloo group of stepwell's own, which leaves the default one to the script."""
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError(
            "RANK, WORLD_SIZE and MASTER_ADDR are set as torchrun sets them, but torch is not "
            "installed; install it, or unset them and start the job with mpirun or srun"
        ) from error
    distributed: Any = torch.distributed
    store, rank, size = meet(distributed, timeout)

    from ._gloo_transfers import Transfers

    try:
        # Otherwise every rank connects to every other, with a descriptor for each.
        with chosen_interface(), _set_by_default("TORCH_GLOO_LAZY_INIT", "1"):
            gloo = distributed.ProcessGroupGloo(store, rank, size, timeout)
        moves = Transfers(gloo)
        return _core.Group.from_early_exchange(
            rank, size, moves.finish, moves.start, moves.has_come
        )
    except (RuntimeError, RankFailedError) as error:
        raise RankFailedError(
            f"rank {rank}, on {socket.gethostname()}, met the others but could not connect to them "
            f"through gloo: {error}. Set STEPWELL_INTERFACE to a network that all hosts share"
        ) from error


def meet(distributed: Any, timeout: timedelta) -> tuple[Any, int, int]:
    """Returns an empty store that the ranks share, this one's number, and how many there are."""
    try:
        if distributed.is_initialized():
            store = distributed.distributed_c10d._get_default_store()
            rank, size = distributed.get_rank(), distributed.get_world_size()
        else:
            store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
        prefix = _new_prefix(distributed.PrefixStore("stepwell", store), rank, size, timeout)
    except (RuntimeError, ValueError) as error:
        raise RankFailedError(
            f"this rank, on {socket.gethostname()}, could not meet the others through "
            f"torch.distributed: {error}. Every rank must make the stepwell.Run; never guard it "
            "with `if rank == 0`"
        ) from error
    return distributed.PrefixStore(f"stepwell/{prefix}", store), rank, size


def _new_prefix(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """torchrun's store keeps what dead workers left, and its nodes count restarts differently.

    So each rank draws a ticket, which is new whatever came before, and rank 0 answers the tickets.
    """
    if rank != 0:
        answer = f"answer/{store.add('tickets', 1)}"
        store.wait([answer], timeout)
        prefix: str = store.get(answer).decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix = secrets.token_hex(8)
    deadline = time.monotonic() + timeout.total_seconds()
    answered = max(store.add("tickets", 0) - (size - 1), 0)
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"only {joined} of {size} ranks came in {timeout.total_seconds():g} s"
            )
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer/{ticket}", prefix)
        answered = drawn
        time.sleep(0.005)
    return prefix


@contextlib.contextmanager
def _set_by_default(name: str, value: str | None) -> Iterator[None]:
    if name in os.environ or value is None:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


def chosen_interface(one_host: bool | None = None) -> contextlib.AbstractContextManager[None]:
    """Inside this, gloo listens where the job's other traffic goes."""
    if one_host is None:
        one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or ("lo" if one_host else _interface())
    return _set_by_default("GLOO_SOCKET_IFNAME", chosen)


def _interface() -> str | None:
    """None leaves gloo to use the address of the host's name."""
    addresses = _core.interfaces()
    names = list(dict.fromkeys(name for name, _ in addresses))
    for variable, match in ("STEPWELL_INTERFACE", _named), ("NCCL_SOCKET_IFNAME", _as_nccl):
        if wanted := os.environ.get(variable):
            if found := match(wanted, names):
                return found[0]
            raise InvalidError(
                f"{variable} is '{wanted}', but {socket.gethostname()} has no such interface that "
                f"is up and has an address; unset it, or name one of: {', '.join(names)}"
            )
    with contextlib.suppress(OSError):
        own = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
        if any(address == own and name != "lo" for name, address in addresses):
            return None
    if _LOOPBACK.match(os.environ.get("MASTER_ADDR", "")):
        return "lo"
    # No other host could reach what the name stands for, such as Debian's 127.0.1.1.
    return next(iter(_as_nccl("^lo,docker", names)), None)


def _named(wanted: str, names: list[str]) -> list[str]:
    words = re.split(r"[,;\s]+", wanted.lower())
    return [name for word in words for name in names if name.lower() == word]


def _as_nccl(wanted: str, names: list[str]) -> list[str]:
    """A list of beginnings, or after `=` of whole names; after `^`, of those to leave out."""
    excluding = wanted.startswith("^")
    exact = wanted.removeprefix("^").startswith("=")
    words = tuple(filter(None, wanted.lstrip("^=").split(",")))
    found = [
        name for name in names if (name in words if exact else name.startswith(words)) != excluding
    ]
    return sorted(found, key=lambda name: name == "lo")
