"""PyTorch as an array library."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from ._boxes import DTYPES, Arrays, Boxes, How, Shape, unsupported

_STORED = {getattr(torch, name): stored for name, stored in DTYPES.items() if hasattr(torch, name)}
_DTYPES = {stored: dtype for dtype, stored in _STORED.items()}
# A complex tensor may be conjugated lazily.
_REAL = {dtype: stored for dtype, stored in _STORED.items() if not dtype.is_complex}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def owns(kind: type) -> bool:
    return issubclass(kind, torch.Tensor)


def is_writable(tensor: torch.Tensor) -> bool:
    return True


def allocate(name: str, dtype: str, shape: Shape, like: Any) -> torch.Tensor:
    if not isinstance(like, torch.Tensor):
        return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
    if like.shape == shape:
        return torch.empty_like(like, dtype=_DTYPES[dtype])
    return torch.empty(shape, dtype=_DTYPES[dtype], device=like.device if shape else "cpu")


def fill(boxes: Boxes, arrays: Arrays, how: How) -> Callable[[], Arrays]:
    copies = describe(boxes, arrays, how)

    def filled() -> Arrays:
        for dense, tensor in copies:
            _copy(dense, tensor)
        return arrays

    return filled


def describe(boxes: Boxes, arrays: Arrays, how: How) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns the copies that it had to make, each with its original."""
    copies: list[Any] = []
    append, strided = boxes.rows.append, torch.strided
    gpu = -1
    for name, tensor in arrays.items():
        if (
            type(tensor) in _PLAIN
            and ((on_cpu := tensor.is_cpu) or tensor.is_cuda)
            and tensor.layout is strided
            and tensor.is_contiguous()
            and (stored := _REAL.get(tensor.dtype))
        ):
            where = -1 if on_cpu else (gpu := tensor.get_device())
            append((name, tensor.data_ptr(), stored, tensor.shape, where, how))
        else:
            _add_any(boxes, name, tensor, how, copies)
    if gpu >= 0:
        boxes.stream = torch.cuda.current_stream(gpu).cuda_stream
    return copies


def _add_any(boxes: Boxes, name: str, tensor: torch.Tensor, how: How, copies: list[Any]) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise unsupported(name, "a lazy module's parameter before its first forward pass")
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor, how = _local_part(name, tensor, how)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise unsupported(name, f"a {type(tensor).__name__}")
    if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
        kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else tensor.layout
        raise unsupported(name, f"a {kind} tensor")
    if tensor.dtype not in _STORED:
        raise unsupported(name, f"a tensor of {tensor.dtype}")

    dense = (tensor if tensor.is_cuda else tensor.cpu()).resolve_conj().resolve_neg().contiguous()
    if dense.is_cuda:
        boxes.stream = torch.cuda.current_stream(dense.device).cuda_stream
    boxes.held.append(dense)
    gpu = dense.device.index if dense.is_cuda else -1
    boxes.rows.append((name, dense.data_ptr(), _STORED[dense.dtype], dense.shape, gpu, how))
    if dense is not tensor:
        copies.append((dense, tensor))


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    # copy_ refuses an expanded target.
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    with torch.inference_mode(target.is_inference()):
        target[once].copy_(source[once])


def _local_part(name: str, tensor: Any, how: How) -> tuple[torch.Tensor, How]:
    from torch.distributed.tensor import Replicate, Shard

    mesh, whole = tensor.device_mesh, tuple(tensor.shape)
    place = mesh.get_coordinate()
    if place is None:
        raise unsupported(name, "a DTensor whose mesh leaves this rank out")
    start, extent = [0] * len(whole), list(whole)
    sharded = False
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            # As torch.chunk cuts: the last parts may be short or empty.
            length = extent[placement.dim]
            chunk = -(-length // mesh.size(axis))
            skipped = min(chunk * place[axis], length)
            start[placement.dim] += skipped
            extent[placement.dim] = min(chunk, length - skipped)
            sharded = True
        elif type(placement) is not Replicate:
            raise unsupported(name, f"a DTensor placed as {placement!r}")
    local = tensor.to_local()
    if local.numel() == 0 == math.prod(extent):
        local = local.reshape(extent)
    if list(local.shape) != extent:
        raise unsupported(name, "a DTensor that is not cut as torch.chunk cuts")
    if not sharded or how.on_resize is not None:
        return local, how
    return local, how._replace(part=(whole, tuple(start), True))
