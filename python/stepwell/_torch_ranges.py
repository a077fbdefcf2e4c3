"""A tensor of which this rank holds a stretch of the elements, as flat optimizers cut it."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch

from ._boxes import How, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class FlatRange:
    """`values` are the elements from number `begin` on, in row-major order. There may be none."""

    shape: Shape
    begin: int
    values: torch.Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def boxes(self, how: How) -> Iterator[tuple[torch.Tensor, How]]:
        whole, values = self.shape, self.values
        if not values.numel():
            # A scalar has no empty box, so there is one that is never saved.
            yield (
                values.new_zeros((0,) * len(whole)),
                how._replace(part=(whole, (0,) * len(whole), bool(whole))),
            )
        done = 0
        for start, extent in _boxes(whole, self.begin, self.begin + values.numel()):
            count = math.prod(extent)
            yield values[done : done + count].view(extent), how._replace(part=(whole, start, True))
            done += count


@functools.lru_cache(maxsize=4096)
def _boxes(whole: Shape, begin: int, end: int) -> list[tuple[Shape, Shape]]:
    """Starts and extents: the rest of a row, whole rows, and the beginning of another."""
    if begin >= end or not whole:
        return [((), ())] * (end - begin)
    row, boxes = math.prod(whole[1:]), []
    while begin < end:
        index, within = divmod(begin, row)
        if rows := 0 if within else (end - begin) // row:
            boxes.append(((index,) + (0,) * len(whole[1:]), (rows, *whole[1:])))
            begin += rows * row
        else:
            stop = min(row, within + end - begin)
            boxes += [((index, *at), (1, *size)) for at, size in _boxes(whole[1:], within, stop)]
            begin += stop - within
    return boxes
