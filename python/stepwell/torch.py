"""For PyTorch: setting up torch.distributed, and gradients that stepwell sums."""

import dataclasses
import hashlib
import os
import random
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from . import _core, _gloo, _group, _workers
from ._batches import Batches, Indices, cut
from ._errors import InvalidError
from ._options import interval, whole
from ._run import Run
from ._torch_arrays import is_sharded

__all__ = ["Lane", "Lanes", "init_process_group", "protect_worker"]


def init_process_group(backend: str | None = None) -> torch.device:
    """Sets up torch.distributed under any launcher, or alone, and returns this rank's device."""
    _group.stand_by()
    torchrun = _group.started_by_torchrun()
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
        store, rank, size = _gloo.meet(dist, _group.START_TIMEOUT)
    else:
        store, rank, size = _store(group), group.rank, group.size
    with _gloo.chosen_interface(group.one_host if group else None):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    if group is not None:
        _set_torchruns_variables(group, store)
    return device


def _set_torchruns_variables(group: _core.Group, store: Any) -> None:
    """Accelerate, Transformers and DeepSpeed know of other ranks only by these."""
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
    host = "127.0.0.1" if group.one_host else socket.gethostname()
    # Left to itself, the store listens on every interface.
    listener = socket.create_server((host if group.one_host else "", 0), backlog=group.size)
    number = listener.getsockname()[1]
    group.broadcast(f"{host}:{number}")
    return stores.TCPStore(
        host, number, is_master=True, master_listen_fd=listener.detach(), **options
    )


def protect_worker(_worker: int = 0) -> None:
    """A DataLoader's worker_init_fn, for workers that are not forked, to outlive a stop signal."""
    _workers.protect_this_worker(_workers.stop_signals)


@dataclasses.dataclass
class Lane:
    """One micro-batch for this rank to compute."""

    index: int
    indices: Indices  # its samples
    _loss: torch.Tensor | None = None
    _summed: bool = False

    def backward(self, loss: torch.Tensor) -> None:
        """`loss.backward()` for the mean over the lane's samples, which also feeds Lanes.loss."""
        if self._summed:
            raise InvalidError("this lane is over; compute each lane before taking the next")
        torch.autograd.backward(loss)
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()


class Lanes:
    """Cuts each batch into `count` micro-batches, and sums their gradients in one fixed order.

    A pass over this object takes the next batch and gives this rank's lanes. Afterwards, each
    parameter's `grad` is the mean over the whole batch, with the same bits at any rank count.
    It sets PyTorch's number of threads, on which the bits depend too. A pass can give a lane
    twice, or another rank's: after a regroup, and for an `audit`.
    """

    def __init__(
        self,
        run: Run,
        model: torch.nn.Module,
        batches: Batches,
        count: int = 8,
        *,
        threads: int = 1,
        audit: int | str | None = None,
    ) -> None:
        if run._core is not None or "lanes" in run._options:
            raise InvalidError("make one Lanes for a run, before its restore() or steps()")
        if not isinstance(batches, Batches):
            raise InvalidError(f"Lanes needs a stepwell.Batches, not a {type(batches).__name__}")
        self.count = whole("the number of lanes", count, 1)
        audit_length, audit_time = interval("audit", audit)
        if audit_time:
            raise InvalidError("audit takes steps or epochs, such as 100 or '1 epoch', and no time")
        self._run, self._batches = run, batches
        self._parameters = _trainable(model)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._gradients = [torch.empty_like(parameter) for parameter in self._parameters]
        device = self._parameters[0].device
        self._gpu = device.index if device.type == "cuda" else -1
        self._loss = torch.tensor(float("nan"))
        self._buffers: dict[int, _Buffer] = {}
        # The gradients, whether each one has been used, and the loss.
        self._floats = sum(self._sizes) + len(self._sizes) + 1
        torch.set_num_threads(whole("threads", threads, 1))
        run._must_track.append(batches)
        run._options |= {
            "lanes": self.count,
            "gradient_count": self._floats,
            "audit_steps": audit_length.in_steps(batches.per_epoch) if audit_length else 0,
            "gradient_gpu": self._gpu,
        }
        if run.rank == 0 and any(getattr(m, "track_running_stats", False) for m in model.modules()):
            _core.warn(
                "the model has running statistics, such as BatchNorm's, which follow each rank's "
                "own lanes and so depend on the rank count; GroupNorm and LayerNorm have none"
            )

    @property
    def loss(self) -> float:
        """The last batch's mean of what went to Lane.backward. It is the same on every rank."""
        return float(self._loss)

    def __iter__(self) -> Iterator[Lane]:
        position = self._batches.position
        batch = self._batches._whole_at(position)
        while taken := self._core().next_lane():
            lane = Lane(taken[0], cut(batch, taken[0], self.count))
            for parameter in self._parameters:
                parameter.grad = None
            if len(lane.indices):
                self._seed(position, lane.index)
                yield lane
            self._core()  # the buffer is gone if the run is
            self._collect(lane, self._buffer(taken[1]), len(lane.indices) / len(batch))
        self._spread(self._buffer(self._core().reduce()))
        # What the optimizer draws must not depend on which lane this rank did last.
        self._seed(position, self.count)
        self._batches.position = position + 1

    def _core(self) -> _core.Run:
        core = self._run._started()
        if self._gpu >= 0:
            core.set_stream(torch.cuda.current_stream(self._gpu).cuda_stream)
        return core

    def _seed(self, position: int, lane: int) -> None:
        key = f"{self._batches.seed} {position} {lane}".encode()
        seed = int.from_bytes(hashlib.sha256(key).digest()[:8])
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self._gpu >= 0:
            torch.cuda.default_generators[self._gpu].manual_seed(seed)

    def _buffer(self, address: int) -> "_Buffer":
        if address not in self._buffers:
            floats = _core.floats_at(address, self._floats, self._gpu)
            *flat, used, loss = floats.split([*self._sizes, len(self._sizes), 1])
            views = [one.view(p.shape) for one, p in zip(flat, self._parameters, strict=True)]
            self._buffers[address] = _Buffer(floats, views, used, loss)
        return self._buffers[address]

    @torch.no_grad()
    def _collect(self, lane: Lane, buffer: "_Buffer", weight: float) -> None:
        lane._summed = True
        gradients = [parameter.grad for parameter in self._parameters]
        for view, gradient in zip(buffer.gradients, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        buffer.used.copy_(torch.tensor([gradient is not None for gradient in gradients]))
        if lane._loss is None:
            buffer.loss.fill_(float("nan") if weight else 0)
        else:
            buffer.loss.copy_(lane._loss.reshape(1))
        buffer.floats.mul_(weight)

    @torch.no_grad()
    def _spread(self, total: "_Buffer") -> None:
        # A host's ranks share the sum, and clipping would write to it.
        used = total.used.tolist()
        for index, parameter in enumerate(self._parameters):
            parameter.grad = (
                self._gradients[index].copy_(total.gradients[index]) if used[index] else None
            )
        self._loss = total.loss.clone()


@dataclasses.dataclass
class _Buffer:
    floats: torch.Tensor
    gradients: list[torch.Tensor]
    used: torch.Tensor
    loss: torch.Tensor


def _trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    wrapped = any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules())
    if wrapped or any(map(is_sharded, parameters)):
        raise InvalidError("DDP and FSDP sum gradients themselves; give Lanes the plain model")
    if len({parameter.device for parameter in parameters}) != 1:
        raise InvalidError("Lanes needs parameters to train, all of them on one device")
    for parameter in parameters:
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise InvalidError(f"lanes are summed in float32, which cannot hold {parameter.dtype}")
    return parameters
