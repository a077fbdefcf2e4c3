"""What a checkpoint holds, and the plan for loading it into objects."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _core, _tree
from ._boxes import DTYPE_NAMES, How
from ._errors import DamagedError, InvalidError
from ._memory import Rows, library

# After an object's name. The first holds all of its state that is no array.
SKELETON = "/@json"
OWN_NAMES = "/@"


def prefix_of(name: str) -> str:
    """Of an object's arrays. Other tools expect a model's own names."""
    return "" if name == "model" else f"{name}/"


class Stored:
    def __init__(self, tensors: "list[_core.TensorInfo]", ranks: int, read: "_core.Read") -> None:
        self.ranks = ranks
        self.tensors = tensors
        self._read = read
        # By rank, where None is for what ranks share, and then by name or alias.
        self._named: dict[int | None, dict[str, _core.TensorInfo]] = {}
        for tensor in tensors:
            named = self._named.setdefault(tensor[5], {})
            named[tensor[0]] = tensor
            for alias in tensor[4]:
                named[alias] = tensor

    def named(self, rank: int | None) -> "dict[str, _core.TensorInfo]":
        return self._named.get(rank, {})

    def names_of(self, name: str) -> list[str]:
        """Of the object that was tracked under `name`."""
        prefix = f"{name}/"
        return [
            tensor[0]
            for tensor in self.tensors
            if tensor[0].startswith(prefix) or tensor[0] == name or (name == "model" and tensor[3])
        ]

    def document(self, name: str, rank: int | None) -> dict[str, Any] | None:
        """The object's "kind", and the skeleton of its "state"."""
        tensor = self.named(rank).get(name + SKELETON)
        if tensor is None:
            return None
        text = np.empty(tensor[2], np.uint8)
        rows = Rows()
        rows.add({tensor[0]: text}, How(on_resize=None if rank is None else 0))
        self._read(rows.rows, rank or 0)
        try:
            document: dict[str, Any] = json.loads(text.tobytes())
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"'{tensor[0]}' of the checkpoint is not JSON: {error}") from None
        return document

    def allocate(self, name: str, rank: int | None, tag: str, like: Any = None) -> Any:
        tensor = self.named(rank).get(name)
        if tensor is None:
            raise DamagedError(f"the checkpoint refers to '{name}', but has no such tensor")
        if tensor[1] not in DTYPE_NAMES:
            raise InvalidError(f"'{name}' has the type {tensor[1]}, which Python's arrays lack")
        return library(tag).allocate(name, tensor[1], tensor[2], like)

    def anew(
        self, memory: Rows, saved: Any, name: str, rank: int | None, how: How
    ) -> Callable[[], Any]:
        """Once `memory` is read into, the result gives an object's state in new arrays."""
        named, prefix = self.named(rank), prefix_of(name)
        tags = _tree.arrays_in(saved, name, prefix)
        first = {key: named.get(key, (key,))[0] for key in tags}
        arrays = {first[key]: self.allocate(key, rank, tag) for key, tag in tags.items()}
        filled = functools.cache(memory.fill(arrays, how))
        return lambda: _tree.join(saved, name, prefix, lambda key, _: filled()[first[key]])


class Plan:
    """Nothing changes until `memory` is read into and `finish` is called."""

    def __init__(self, stored: Stored, allow_change: bool) -> None:
        self.stored = stored
        self.allow_change = allow_change
        self.memory = Rows()
        self.unwanted: list[str] = []
        self.differences: list[str] = []
        self.loads: list[Callable[[], object]] = []

    def finish(self) -> None:
        for load in self.loads:
            load()
