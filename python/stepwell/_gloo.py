"""Chooses the network for gloo, and for what stepwell adds to a job of torch.distributed."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator

from . import _core
from ._errors import InvalidError

_LOOPBACK = re.compile(r"localhost$|127\.|::1$")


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


def interface_for_links() -> str:
    """Empty leaves the choice to STEPWELL_INTERFACE, or to what works."""
    if os.environ.get("STEPWELL_INTERFACE"):
        return ""
    return _set_in("GLOO_SOCKET_IFNAME") or _set_in("NCCL_SOCKET_IFNAME") or ""


def own_address() -> str:
    """Where gloo listens in a job of several hosts. The others may not know this host's name."""
    interface = _set_in("GLOO_SOCKET_IFNAME") or _interface()
    found = (address for name, address in _core.interfaces() if name == interface)
    return next(found, None) or _address_of_name() or socket.gethostname()


def _names() -> list[str]:
    return list(dict.fromkeys(name for name, _ in _core.interfaces()))


def _set_in(variable: str) -> str | None:
    if not (wanted := os.environ.get(variable)):
        return None
    if found := (_as_nccl if variable == "NCCL_SOCKET_IFNAME" else _named)(wanted, _names()):
        return found[0]
    raise InvalidError(
        f"{variable} is '{wanted}', but {socket.gethostname()} has no such interface that "
        f"is up and has an address; unset it, or name one of: {', '.join(_names())}"
    )


def _address_of_name() -> str | None:
    with contextlib.suppress(OSError):
        own = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
        if any(address == own and name != "lo" for name, address in _core.interfaces()):
            return str(own)
    return None


def _interface() -> str | None:
    """None leaves gloo to use the address of the host's name."""
    if chosen := _set_in("STEPWELL_INTERFACE") or _set_in("NCCL_SOCKET_IFNAME"):
        return chosen
    if _address_of_name():
        return None
    if _LOOPBACK.match(os.environ.get("MASTER_ADDR", "")):
        return "lo"
    # No other host could reach what the name stands for, such as Debian's 127.0.1.1.
    return next(iter(_as_nccl("^lo,docker", _names())), None)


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
