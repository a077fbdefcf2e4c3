"""Which boxes of a DTensor this rank holds, as its full_tensor() would put them together."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.distributed.tensor import Replicate, Shard

from ._boxes import How, Shape, unsupported

# The indices of one dimension that a rank holds, in the order of its local tensor.
Runs: TypeAlias = list[range]


class _Cut(NamedTuple):
    dim: int
    chunks: int
    place: int
    split_factor: int  # it cuts each of so many chunks, and takes a piece of each


class Places:
    """Works out the box once for all DTensors that are cut alike, as most of a model's are. It
    serves one description and holds no address, so it cannot go out of date."""

    def __init__(self, how: How) -> None:
        self._how = how
        self._known: dict[object, How | None] = {}

    def of(self, name: str, tensor: Any) -> How | None:
        """None unless the local tensor is one box."""
        spec, shape = tensor._spec, tensor._local_tensor.shape
        order = (
            getattr(spec, "shard_order", None),
            getattr(spec, "use_strided_shard_as_shard_order", None),
        )
        key = id(spec.mesh), spec.placements, order, tensor.shape, shape
        try:
            return self._known[key]
        except KeyError:
            boxes = list(local_boxes(name, tensor, self._how))
            is_one = len(boxes) == 1 and boxes[0][0].shape == shape
            return self._known.setdefault(key, boxes[0][1] if is_one else None)


def local_boxes(name: str, tensor: Any, how: How) -> Iterator[tuple[torch.Tensor, How]]:
    """Views of the local tensor. A rank outside the mesh has an empty one or none."""
    mesh, whole, local = tensor.device_mesh, tuple(tensor.shape), tensor._local_tensor.detach()
    place = mesh.get_coordinate()
    cuts = _cuts(name, tensor, place or [0] * mesh.ndim)
    if how.on_resize is not None:
        yield local, how
        return
    if not cuts:
        # Of a slice of a mesh of all ranks, every rank has its own.
        if (getattr(mesh, "_root_mesh", None) or mesh).size() < torch.distributed.get_world_size():
            how = how._replace(subset=True)
        if place is not None:
            yield local, how
        return
    extent, boxes = _boxes(whole, cuts) if place is not None else ((0,) * len(whole), [])
    if local.shape != extent and (local.numel() or math.prod(extent)):
        raise unsupported(
            name,
            f"a DTensor whose local shape is {list(local.shape)} where its placements give "
            f"{list(extent)}",
            "cut it as torch.chunk does, and give from_local the whole's shape and stride",
        )
    if not boxes:
        yield local.reshape(extent), how._replace(part=(whole, (0,) * len(whole), True))
    for start, within in boxes:
        yield local if len(boxes) == 1 else local[within], how._replace(part=(whole, start, True))


def empty(shape: Shape, dtype: torch.dtype, mesh: Any, shards: list[int | None]) -> torch.Tensor:
    """Cut along the dimensions `shards` if the mesh still has so many axes, and else replicated."""
    dims = shards if len(shards) == mesh.ndim else [None] * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return torch.distributed.tensor.empty(
        shape, dtype=dtype, device_mesh=mesh, placements=placements
    )


def _cuts(name: str, tensor: Any, place: list[int]) -> tuple[_Cut, ...]:
    """In the order in which they are made."""
    cuts = {}
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard or type(placement).__name__ == "_StridedShard":
            dim, factor = placement.dim % tensor.ndim, int(getattr(placement, "split_factor", 1))
            cuts[axis] = _Cut(dim, tensor.device_mesh.size(axis), place[axis], factor)
        elif type(placement) is not Replicate:
            advice = "redistribute() it to Shard or Replicate"
            raise unsupported(name, f"a DTensor placed as {placement!r}", advice)
    spec, in_turn = tensor._spec, tuple(cuts.values())
    if any(cut.split_factor > 1 for cut in in_turn):
        as_order = getattr(spec, "use_strided_shard_as_shard_order", True)
        return (_as_order(in_turn) if as_order else None) or in_turn
    order = [axis for entry in getattr(spec, "shard_order", None) or () for axis in entry.mesh_dims]
    return tuple(map(cuts.__getitem__, order)) if sorted(order) == list(cuts) else in_turn


@functools.lru_cache(maxsize=256)
def _as_order(cuts: tuple[_Cut, ...]) -> tuple[_Cut, ...] | None:
    """FSDP over tensor parallelism says by a split factor that later axes of the mesh cut first.
    Where chunks are uneven, that is not the same as taking a piece of each."""
    orders: dict[int, list[_Cut]] = {}
    for cut in reversed(cuts):
        order = orders.setdefault(cut.dim, [])
        factors = [math.prod(one.chunks for one in order[:end]) for end in range(len(order) + 1)]
        if cut.split_factor not in factors:
            return None
        order.insert(factors.index(cut.split_factor), cut._replace(split_factor=1))
    return tuple(itertools.chain(*orders.values()))


@functools.lru_cache(maxsize=4096)
def _boxes(
    whole: Shape, cuts: tuple[_Cut, ...]
) -> tuple[Shape, list[tuple[Shape, tuple[slice, ...]]]]:
    """The local shape, and each box's start in the whole and place in the local tensor."""
    held = [[range(length)] if length else [] for length in whole]
    for dim, count, place, factor in cuts:
        chunks = (_chunk(held[dim], factor, index) for index in range(factor))
        held[dim] = _joined([run for chunk in chunks for run in _chunk(chunk, count, place)])
    sides = [
        [
            (run.start, slice(end - len(run), end))
            for run, end in zip(runs, itertools.accumulate(map(len, runs)), strict=True)
        ]
        for runs in held
    ]
    boxes = [
        (tuple(start for start, _ in box), tuple(within for _, within in box))
        for box in itertools.product(*sides)
    ]
    return tuple(sum(map(len, runs)) for runs in held), boxes


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As torch.chunk cuts: the last chunks may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    begin, chunk = size * index, []
    for run in runs:
        if piece := run[max(begin, 0) : max(begin + size, 0)]:
            chunk.append(piece)
        begin -= len(run)
    return chunk


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in runs:
        touches = joined and joined[-1].stop == run.start
        joined.append(range(joined.pop().start, run.stop) if touches else run)
    return joined
