"""The kinds of objects that need no framework."""

import random
import weakref
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from . import _tree
from ._batches import Batches
from ._boxes import Row
from ._errors import InvalidError
from ._memory import TAGS, is_array, library
from ._objects import Context, Generator, GlobalGenerators, Tracked
from ._stored import Plan
from ._streams import Batched, Streams
from ._streams_objects import ShardPlaces


class Array(Tracked):
    holds_weights = True

    def state(self, context: Context) -> Any:
        return self.value

    def load(self, state: Any) -> None:
        if state is not self.value:
            library(TAGS[type(self.value)]).replace(self.value, state)

    def has_fixed_keys(self) -> bool:
        return True


class Container(Tracked):
    """A dict or a list, which is updated where it is.

    An entry that training has rebound is rebound by a restore too. Its first array may be someone
    else's, as after `best = model.state_dict()`, and filling that would overwrite theirs.
    """

    holds_weights = True
    _keep_new = False
    # By name, before any restore: the array, and its type and shape.
    _first: dict[str, tuple["weakref.ref[Any]", object]] | None = None

    def state(self, context: Context) -> Any:
        return self.value

    def load(self, state: Any) -> None:
        if assign(self.value, state, self._keep_new) is not self.value:
            raise InvalidError(f"'{self.name}' was saved as a {type(state).__name__}; track one")

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        self._keep_new = plan.allow_change
        super().plan(plan, saved, rank, context)

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        arrays = split.arrays
        if self._first is None:
            layouts = {row[0]: (row[2], tuple(row[3])) for row in rows}
            self._first = {
                name: (weakref.ref(array), layouts[name])
                for name, array in arrays.items()
                if name in layouts and _may_be_rebound(array)
            }
        rebound = [name for name, (one, _) in self._first.items() if arrays.get(name) is not one()]
        return super().notes(split, rows) | ({"rebound": rebound} if rebound else {})

    def changed(self, plan: Plan, rank: int | None) -> set[str]:
        changed, stored = super().changed(plan, rank), plan.stored.named(rank)
        if self._first is None or plan.model_only:  # not this script's own checkpoint
            return changed
        # One that does not fit is left to be reported.
        return changed | {
            name
            for name in plan.stored.notes(self.name, rank).get("rebound", ())
            if name in self._first
            and name in stored
            and self._first[name][1] == (stored[name][1], tuple(stored[name][2]))
        }

    def fills_in_place(self) -> bool:
        return True

    def reusable(self, current: dict[str, Any]) -> dict[str, Any]:
        # An empty array is taken for one that grows, and two names of one array may have parted.
        first_names = {id(array): name for name, array in reversed(current.items())}
        return {
            name: array
            for name, array in current.items()
            if 0 not in array.shape and first_names[id(array)] == name
        }


def _may_be_rebound(array: Any) -> bool:
    # An optimizer may hold one that requires a gradient, and a read-only one is never filled.
    is_writable = library(TAGS[type(array)]).is_writable(array)
    return is_writable and not getattr(array, "requires_grad", False)


def assign(current: Any, saved: Any, keep_new: bool) -> Any:
    if isinstance(current, MutableMapping) and isinstance(saved, dict):
        merged = {key: assign(current.get(key), item, keep_new) for key, item in saved.items()}
        if not keep_new:
            current.clear()
        for key, item in merged.items():
            current[key] = item
        return current
    if isinstance(current, list) and isinstance(saved, list):
        current[:] = saved
        return current
    return saved


class Position(Tracked):
    """Batches, whose position means nothing in another order of samples."""

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not isinstance(saved, dict) or "position" not in saved:
            plan.differences.append(f"'{self.name}' is a Batches here, but not in the checkpoint")
            return
        for key, value in self.state(context).items():
            if key != "position" and saved.get(key) != value:
                plan.differences.append(
                    f"'{self.name}' has {key}={value} here and {saved.get(key)} in the checkpoint"
                )
        super().plan(plan, saved, rank, context)


def class_for(name: str, value: Any) -> type[Tracked]:
    if isinstance(value, Batches):
        return Position
    if isinstance(value, Streams | Batched):
        return ShardPlaces
    if isinstance(
        value, random.Random | np.random.Generator | np.random.RandomState | GlobalGenerators
    ):
        return Generator
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Tracked
    if isinstance(value, dict) and value.keys() & {"param_groups", "_last_lr"}:
        raise InvalidError(
            f"'{name}' is a copy that state_dict() made; give the optimizer or scheduler itself"
        )
    if isinstance(value, MutableMapping | list):
        return Container
    if is_array(value) and library(TAGS[type(value)]).is_writable(value):
        return Array
    kind = "read-only array" if is_array(value) else type(value).__name__
    raise InvalidError(
        f"'{name}' is a {kind}, which cannot be restored in place; track a dict that holds it, or "
        "an object with state_dict and load_state_dict"
    )
