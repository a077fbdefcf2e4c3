"""For PyTorch: setting up torch.distributed, and gradients that stepwell sums."""

import os
import secrets
import socket
from typing import Any

import torch
import torch.distributed as dist

from . import _core, _gloo, _group, _torch_store, _workers
from ._errors import InvalidError
from ._lanes import Lane, Lanes

__all__ = ["Lane", "Lanes", "init_process_group", "protect_worker"]

_has_set_variables = False


def init_process_group(backend: str | None = None) -> torch.device:
    """Sets up torch.distributed under any launcher, or alone, and returns this rank's device."""
    _group.stand_by()
    torchrun = _group.started_by_torchrun() and not _has_set_variables
    group = None if torchrun else _group.world()
    local_rank = group.local_rank if group else int(os.environ.get("LOCAL_RANK", "0"))
    device = torch.device("cpu")
    if backend != "gloo" and torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return device
    backend = backend or ("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if group is None:
        store, rank, size = _torch_store.of_launcher(dist, _group.START_TIMEOUT)
        # Keys of its own, apart from those that dead workers have left.
        prefix = _group.world().broadcast(f"stepwell/{secrets.token_hex(8)}")
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined,unused-ignore]
    else:
        try:
            store, rank, size = _store(group), group.rank, group.size
        except InvalidError as error:  # as in an elastic job
            _core.tell_launch_of_refusal(str(error))
            raise
    with _gloo.chosen_interface(group.one_host if group else None):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    if group is not None:
        _set_torchruns_variables(group, store)
    return device


def _set_torchruns_variables(group: _core.Group, store: Any) -> None:
    """Accelerate, Transformers and DeepSpeed know of other ranks only by these."""
    global _has_set_variables
    _has_set_variables = True
    variables = {"RANK": group.rank, "WORLD_SIZE": group.size, "LOCAL_RANK": group.local_rank}
    if group.one_host:
        variables["LOCAL_WORLD_SIZE"] = group.size
    os.environ.update({name: str(number) for name, number in variables.items()})
    if group.size > 1:
        os.environ.setdefault("MASTER_ADDR", store.host)
        os.environ.setdefault("MASTER_PORT", str(store.port))


def _store(group: _core.Group) -> Any:
    stores: Any = dist  # which declares no types for them
    if group.size == 1:
        return stores.HashStore()
    options: dict[str, Any] = {"world_size": group.size, "timeout": _group.START_TIMEOUT}
    if group.rank != 0:
        host, _, port = group.broadcast("").rpartition(":")
        return stores.TCPStore(host, int(port), **options)
    host = "127.0.0.1" if group.one_host else _gloo.own_address()
    # Left to itself, the store listens on every interface.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=group.size)
    number = listener.getsockname()[1]
    group.broadcast(f"{host}:{number}")
    return stores.TCPStore(
        host, number, is_master=True, master_listen_fd=listener.detach(), **options
    )


def protect_worker(_worker: int = 0) -> None:
    """A DataLoader's worker_init_fn, for workers that are not forked, to outlive a stop signal."""
    _workers.protect_this_worker(_workers.stop_signals)
