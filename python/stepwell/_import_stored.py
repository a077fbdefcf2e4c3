"""Shows imported state as a checkpoint, so that objects of any layout load it as they do those."""

import ctypes
from collections.abc import Container, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import _core
from ._boxes import DTYPE_NAMES, DTYPES, How, Row, size_of
from ._import_files import Lazy, Pickled, lazy
from ._memory import Rows
from ._objects import Tracked
from ._stored import Stored


def mapped(node: Any, change: Any) -> Any:
    """With each leaf changed, and DCP's pickled values read."""
    if isinstance(node, Pickled):
        node = node.read()
    if type(node) in (list, tuple):
        return type(node)(mapped(item, change) for item in node)
    if not isinstance(node, dict):
        return change(node)
    copy = node.copy()
    for key, item in node.items():
        copy[key] = mapped(item, change)
    return copy


def values_of(node: Any) -> Any:
    return mapped(node, lambda leaf: leaf.whole() if isinstance(leaf, Lazy) else leaf)


class Foreign(Stored):
    """One object's `state`. Its items under the `kept` keys are the object's own, and stay."""

    def __init__(self, tracked: Tracked, state: Any, kept: Container[str] = ()) -> None:
        self._sources: dict[int, Lazy] = {}
        if isinstance(state, Mapping) and kept:
            state = {k: v if k in kept else mapped(v, self._stand_in) for k, v in state.items()}
        else:
            state = mapped(state, self._stand_in)
        self._split = tracked.split(state)
        self._kind = tracked.kind()
        self.holder = None if tracked.how.on_resize is None else 0
        tensors = [
            (name, DTYPES.get(_type_name(one), ""), tuple(one.shape), False, (), self.holder)
            for name, one in self._split.arrays.items()
        ]
        super().__init__(list(tensors), 1, self._read)

    def _stand_in(self, leaf: Any) -> Any:
        source = lazy(leaf) if isinstance(leaf, torch.Tensor) else leaf
        if not isinstance(source, Lazy):
            return leaf
        stand_in = torch.empty(source.shape, dtype=source.dtype, device="meta")
        self._sources[id(stand_in)] = source
        return stand_in

    def document(self, name: str, rank: int | None) -> dict[str, Any]:
        return {"kind": self._kind, "state": self._split.skeleton}

    def notes(self, name: str, rank: int | None) -> dict[str, Any]:
        return {"types": self._split.types}

    def _read(self, rows: "_core.Rows", rank: int) -> None:
        for row in rows:
            array, part = self._split.arrays[row[0]], row[5].part
            if not size_of(row):
                continue
            if source := self._sources.get(id(array)):
                out = _bytes_at(row).view(getattr(torch, DTYPE_NAMES[row[2]])).view(row[3])
                source.read(part[1] if part else (0,) * len(row[3]), out)
                continue
            own = Rows()
            own.add({row[0]: array}, How())
            same = next(one for one in own.rows if one[5].part == part)
            if same[1] != row[1]:
                _bytes_at(row).copy_(_bytes_at(same))


def _type_name(array: Any) -> str:
    return array.dtype.name if isinstance(array, np.ndarray) else str(array.dtype)[len("torch.") :]


def _bytes_at(row: Row) -> torch.Tensor:
    address, size, gpu = row[1], size_of(row), row[4]
    if gpu < 0:
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=f"cuda:{gpu}")
