"""What a checkpoint holds, and the plan for loading it into objects."""

import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import _core, _tree
from ._boxes import Arrays, How
from ._errors import DamagedError
from ._memory import Rows, library

# After an object's name. The first holds all of its state that is no array.
SKELETON = "/@json"
NOTES = "/@notes"  # per rank, and only if there are any: see Tracked.notes
OWN_NAMES = "/@"


def prefix_of(name: str) -> str:
    """Of an object's arrays. Other tools expect a model's own names."""
    return "" if name == "model" else f"{name}/"


def _without_jax(tags: Mapping[str, str]) -> dict[str, str]:
    """Its arrays are read as NumPy's where there is no device to put them on."""
    return {name: "numpy" if tag == "jax" else tag for name, tag in tags.items()}


class Stored:
    def __init__(
        self, tensors: "list[_core.TensorInfo]", ranks: int, read: "_core.Read", rank: int = 0
    ) -> None:
        self.ranks = ranks
        self.tensors = tensors
        self.read = read
        self._rank = rank if rank < ranks else 0
        self._notes: dict[tuple[str, int], dict[str, Any]] = {}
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
        prefix, own = f"{name}/", self.named(0)
        return [
            one
            for one, _, _, in_model, _, rank in self.tensors
            if one.startswith(prefix)
            or one == name
            or (name == "model" and in_model)
            or (
                name == "model"
                and rank is not None
                and "/" not in one
                and one + SKELETON not in own
            )
        ]

    def document(self, name: str, rank: int | None) -> dict[str, Any] | None:
        """The object's "kind", and the skeleton of its "state"."""
        return self._json(name + SKELETON, rank)

    def notes(self, name: str, rank: int | None) -> dict[str, Any]:
        key = name + NOTES, self._rank if rank is None else rank
        if key not in self._notes:
            self._notes[key] = self._json(*key) or {}
        return self._notes[key]

    def _json(self, name: str, rank: int | None) -> dict[str, Any] | None:
        tensor = self.named(rank).get(name)
        if tensor is None:
            return None
        text = np.empty(tensor[2], np.uint8)
        rows = Rows()
        rows.add({tensor[0]: text}, How(on_resize=None if rank is None else 0))
        self.read(rows.rows, rank or 0)
        try:
            document: dict[str, Any] = json.loads(text.tobytes())
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"'{tensor[0]}' of the checkpoint is not JSON: {error}") from None
        return document

    def allocate(
        self,
        owner: str,
        rank: int | None,
        tags: Mapping[str, str],
        like: Arrays,
        kept: Arrays | None = None,
    ) -> dict[str, Any]:
        """New arrays for those of the object `owner` that `tags` names, laid out as they were.
        Another name for one of the `kept` arrays gets that one."""
        named, notes = self.named(rank), self.notes(owner, rank)
        if missing := [name for name in tags if name not in named]:
            raise DamagedError(f"the checkpoint refers to '{missing[0]}', but has no such tensor")
        forms, kept = notes.get("forms"), kept or {}
        if "jax" not in sys.modules:
            tags = _without_jax(tags)
        views = {
            name: view
            for name, view in notes.get("views", {}).items()
            if name in tags and (view[0] in tags or (view[0] in kept and view[1] is None))
        }

        def new(name: str) -> Any:
            form = None if forms is None else forms.get(name, {})
            return library(tags[name]).allocate(name, *named[name][1:3], like.get(name), form)

        arrays = {name: new(name) for name in tags if name not in views}
        for name, (base, offset) in views.items():
            view = arrays[base] if base in arrays else kept[base]
            if offset is not None:
                view = library(tags[name]).view(view, offset, *named[name][1:3])
            arrays[name] = new(name) if view is None else view
        return arrays

    def joiner(
        self,
        owner: str,
        rank: int | None,
        filled: Callable[[], Arrays],
        now: _tree.Split | None = None,
    ) -> _tree.Joiner:
        """For use once the arrays have been read into."""
        arrays = functools.cache(filled)
        return _tree.Joiner(
            lambda name, _: arrays()[name], self.notes(owner, rank).get("types"), now
        )

    def anew(
        self,
        memory: Rows,
        saved: Any,
        name: str,
        rank: int | None,
        how: How,
        like: Arrays | None = None,
    ) -> Callable[[], Any]:
        """Once `memory` is read into, the result gives an object's state in new arrays."""
        named, prefix = self.named(rank), prefix_of(name)
        tags = _without_jax(_tree.arrays_in(saved, name, prefix))
        first = {key: named.get(key, (key,))[0] for key in tags}
        filled = memory.fill(
            self.allocate(name, rank, {first[k]: tags[k] for k in tags}, like or {}), how
        )

        def by_every_name() -> Arrays:
            arrays = filled()
            return {key: arrays[first[key]] for key in tags}

        joiner = self.joiner(name, rank, by_every_name)
        return lambda: joiner.join(saved, name, prefix)


class Plan:
    """Nothing changes until `memory` is read into and `finish` is called."""

    def __init__(self, stored: Stored, allow_change: bool, model_only: bool = False) -> None:
        self.stored = stored
        self.allow_change = allow_change
        self.model_only = model_only  # the checkpoint is another run's
        self.memory = Rows()
        self.memory.may_stay_unread = allow_change
        self.unwanted: list[str] = []
        self.differences: list[str] = []
        self.reshaped: set[str] = set()  # arrays whose objects may take the stored shape
        self.loads: list[Callable[[], object]] = []

    def finish(self) -> None:
        for load in self.loads:
            load()
