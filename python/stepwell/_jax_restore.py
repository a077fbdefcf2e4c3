"""Plans to give a tree the saved values, in the structure and the shardings that it has now."""

import dataclasses
import enum
import functools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any, TypeAlias

from . import _jax_arrays, _tree
from ._boxes import Arrays, How
from ._jax_trees import (
    WRAPPED,
    Plain,
    children,
    is_graph,
    is_named_tuple,
    is_nnx,
    is_ref,
    rebuilt,
    updated,
)
from ._memory import LIBRARIES, TAGS, is_array
from ._plain_objects import assign
from ._stored import Plan

Build: TypeAlias = Callable[[], Any]  # gives a restored value, once the arrays have been read

_ABSENT: Any = object()


class _InPlace(enum.IntEnum):
    """What is updated where it is, so that the script's variables see it. The rest is made anew."""

    NOTHING = 0
    NNX = 1  # its objects
    CONTAINERS = 2  # and dicts and lists
    GRAPH = 3  # inside an NNX object


@dataclasses.dataclass
class Restore:
    plan: Plan
    owner: str
    prefix: str
    rank: int | None
    resumes: bool  # and is not a reader's load
    changed: Collection[str]  # arrays that training has added, removed or reshaped
    # By id, how often each node occurs in the trees of this restore. Writing to one that occurs
    # twice, as after `ema = params`, would give both the values of one.
    uses: Counter[int]

    def __post_init__(self) -> None:
        self._stored = self.plan.stored.named(self.rank)
        self._notes = self.plan.stored.notes(self.owner, self.rank)
        self._targets: dict[str, Any] = {}
        self._new: dict[str, str] = {}  # with their libraries' tags
        self._like: dict[str, Any] = {}
        self._filled: Callable[[], Arrays]
        self._joiner = _tree.Joiner(lambda name, _: self._filled()[name], self._notes.get("types"))
        self._in_place: set[int] = set()
        self._names: Mapping[str, str] | None = None
        self._is_old = False

    def by_structure(self, tree: Any, saved: Any, how: How) -> Build:
        # Before JAX had a row of its own, nothing was noted of what training had changed.
        self._is_old = "forms" not in self._notes
        return self._finish(self._plan(tree, saved, self.owner, self.prefix, None), how)

    def by_names(self, tree: Any, names: Mapping[str, str], how: How) -> Build:
        """Loads only these arrays, each from the tensor that its name is mapped to."""
        self._names = names
        return self._finish(self._plan(tree, _ABSENT, self.owner, self.prefix, None), how)

    def _finish(self, build: Build, how: How) -> Build:
        forms = self._notes.get("forms", {})
        for name in self._new:
            if (twin := forms.get(name, {}).get("like")) in self._like:
                self._like.setdefault(name, self._like[twin])
        writable = {n: one for n, one in self._targets.items() if TAGS[type(one)] != "jax"}
        targets = self._targets | self.plan.stored.allocate(
            self.owner, self.rank, self._new, self._like, kept=writable
        )
        self._filled = functools.cache(self.plan.memory.fill(targets, how, self.owner == "model"))
        return build

    def _plan(self, own: Any, saved: Any, name: str, prefix: str, mode: _InPlace | None) -> Build:
        """`mode` is None at the root."""
        if mode is not None and mode == _InPlace.NOTHING and is_graph(own):
            own = sys.modules["flax.nnx"].clone(own)
        here = None if own is _ABSENT else children(own)
        if here is not None and WRAPPED in here:
            inner = self._plan(here[WRAPPED], saved, name, prefix, _InPlace.NOTHING)
            return self._node(own, {WRAPPED: inner}, mode)
        if self._names is not None:
            if here is None:
                stored = self._names.get(name) if is_array(own) else None
                return (lambda: own) if stored is None else self._array(own, stored, "numpy")
            there: dict[Any, Any] | None = {}
        elif is_array(own) and _is_array(saved):
            return self._array(own, name, saved[0])
        else:
            there = self._items(saved, prefix)
        if here is None or there is None or (mode is not None and _is_data(own)):
            return self._other(own, saved, name, prefix, mode)
        if self._names is None and is_named_tuple(own):
            kind = self._notes.get("types", {}).get(f"{prefix}dict", ["", ""])[1:2]
            if kind and kind[0].rpartition(".")[2] not in ("", type(own).__name__):
                return self._differ(own, saved, name, prefix, f"the type {kind[0]}")
        # A named tuple was saved by position before, and may be a plain one on either side.
        by_position = isinstance(own, tuple) and is_named_tuple(own) != isinstance(saved, dict)
        if by_position and self._names is None and len(here) == len(there):
            here = dict(zip(there, here.values(), strict=True))
        return self._node(own, self._children(own, here, there, prefix, mode), mode)

    def _children(
        self,
        own: Any,
        here: dict[Any, Any],
        there: dict[Any, Any],
        prefix: str,
        mode: _InPlace | None,
    ) -> dict[Any, Build]:
        in_graph = is_graph(own) or mode == _InPlace.GRAPH
        may_grow = isinstance(own, Mapping | list) and not in_graph
        below = _InPlace.CONTAINERS if mode is None else mode
        if in_graph:
            below = _InPlace.GRAPH
        elif not isinstance(own, MutableMapping):
            below = min(below, _InPlace.NNX)
        builds = {}
        for key in here | there:
            child, saved = here.get(key, _ABSENT), there.get(key, _ABSENT)
            name, how = f"{prefix}{key}", below
            # A dict that has no entry yet, or only a placeholder, takes what was saved.
            takes = mode is None and may_grow and self.owner != "model"
            if child is _ABSENT:
                takes = takes and not self.resumes
            else:
                takes = takes and saved is not _ABSENT and _is_data(child)
            if mode is None and name in self._notes.get("replaced", ()):
                is_shared = sum(child is other for other in here.values()) > 1
                how = _InPlace.NOTHING if self.resumes or is_shared else below
            if self._names is not None or (key in here and key in there and not takes):
                builds[key] = self._plan(child, saved, name, f"{name}.", how)
                continue
            build = self._other(
                child, saved, name, f"{name}.", how, may_grow, isinstance(own, list), takes
            )
            if build is not _gone:
                builds[key] = build
        return builds

    def _node(self, own: Any, builds: dict[Any, Build], mode: _InPlace | None) -> Build:
        self.uses[id(own)] += 1

        def build() -> Any:
            items = {key: child() for key, child in builds.items()}
            if mode is None or is_graph(own) or is_ref(own):
                in_place = True
            elif is_nnx(own, "Variable"):
                alone = self.uses[id(own)] == 1
                in_place = mode == _InPlace.GRAPH or (mode >= _InPlace.NNX and alone)
            else:
                in_place = self._may_update(own, mode)
            return updated(own, items) if in_place else rebuilt(own, items)

        return build

    def _may_update(self, own: Any, mode: _InPlace | None) -> bool:
        is_mutable = isinstance(own, MutableMapping | list)
        return is_mutable and mode == _InPlace.CONTAINERS and self.uses[id(own)] == 1

    def _items(self, saved: Any, prefix: str) -> dict[Any, Any] | None:
        """The skeletons of a container's children."""
        if isinstance(saved, dict):
            return saved
        tag = saved[0] if isinstance(saved, list) else None
        if tag == "dict":
            return {self._joiner.join(key, prefix, prefix): item for key, item in saved[1:]}
        return dict(enumerate(saved[1:])) if tag in ("list", "tuple") else None

    def _array(self, own: Any, name: str, tag: str) -> Build:
        is_jax = TAGS[type(own)] == "jax"
        self._like[name] = own
        # Two names of one NumPy array may have parted, and an empty one is taken to grow.
        is_taken = not is_jax and id(own) in self._in_place and self.owner != "model"
        grows = 0 in own.shape and self.owner != "model"
        if self._names is None and (name in self.changed or is_taken or grows):
            self._new[name] = tag
            return lambda: self._filled()[name]
        if is_jax and (difference := self._misfit(own, name)):
            self.plan.differences.append(f"'{name}' {difference}")
            self.plan.unwanted.append(name)
            return lambda: own
        self._in_place.add(id(own))
        self._targets[name] = own
        if not is_jax or tag != "jax":
            return lambda: self._filled()[name]
        weak = "weak" in self._notes.get("forms", {}).get(name, {})
        return lambda: _jax_arrays.with_weak_type(self._filled()[name], weak)

    def _misfit(self, own: Any, name: str) -> str:
        if name not in self._stored:
            return "is not in the checkpoint"
        here, there = _jax_arrays.stored_as(own), self._stored[name][1:3]
        if here != there:
            return (
                f"is {here[0]} {list(here[1])} here and {there[0]} {list(there[1])} in the "
                "checkpoint"
            )
        saved = self._notes.get("forms", {}).get(name, {}).get("key")
        if saved and (kind := _jax_arrays.key_kind(own)) not in ("", saved):
            return f"is a key of {kind} here and of {saved} in the checkpoint"
        return ""

    def _other(
        self,
        own: Any,
        saved: Any,
        name: str,
        prefix: str,
        mode: _InPlace | None,
        may_grow: bool = True,
        in_list: bool = False,
        takes: bool = False,
    ) -> Build:
        """Where the structures part, or there is none to follow."""
        there = {} if saved is _ABSENT else _tree.arrays_in(saved, name, prefix)
        plain = Plain(own, name, prefix)
        if own is _ABSENT and self._is_optional(there):
            return _gone
        is_missing, is_data = own is _ABSENT or saved is _ABSENT, _is_data(own)
        if plain.arrays or there:
            may_change = all(one in self.changed for one in (*plain.arrays, *there))
        elif is_missing:
            may_change = in_list or self._is_old or name in self.changed
        else:
            may_change = is_data
        may_change |= takes or (self._is_old and self.owner != "model" and is_data)
        # A counter is a Python number until it has been through jit.
        may_change |= _is_number(own) and _is_array(saved) and self._stored[name][2] == ()
        may_change |= is_array(own) and own.shape == () and _is_number(saved)
        if not may_change or (is_missing and not may_grow) or (mode is None and not is_array(own)):
            return self._differ(own, saved, name, prefix)
        if saved is _ABSENT:
            return (lambda: own) if self.plan.allow_change else _gone
        late = self._notes.get("late", {}) if self.resumes else {}
        if node := next((one for one in late if one == name or one.startswith(prefix)), None):
            self.plan.differences.append(
                f"'{node}' was saved as a {late[node]}, which only the script can make; put one "
                "there before the restore"
            )
            self.plan.unwanted += there
            return _gone if own is _ABSENT else lambda: own
        self._new |= there
        self.uses[id(own)] += 1

        def build() -> Any:
            value = self._joiner.join(saved, name, prefix)
            in_place = self._may_update(own, mode)
            return assign(own, value, self.plan.allow_change) if in_place else value

        return build

    def _is_optional(self, names: Collection[str]) -> bool:
        """A reader of a model need not take its optimizer's state, or its random keys."""
        if self.resumes or self.owner != "model" or self._is_old:
            return False
        return not any(self._stored[name][3] for name in names)

    def _differ(self, own: Any, saved: Any, name: str, prefix: str, what: str = "") -> Build:
        if own is _ABSENT:
            text = "is only in the checkpoint"
        elif saved is _ABSENT:
            text = "is not in the checkpoint"
        else:
            kind = "array" if is_array(own) else type(own).__name__
            text = f"has the type {kind} here and {what or _described(saved)} in the checkpoint"
        self.plan.differences.append(f"'{name}' {text}")
        if saved is not _ABSENT:
            self.plan.unwanted += _tree.arrays_in(saved, name, prefix)
        return _gone if own is _ABSENT else lambda: own


def _gone() -> None:
    """In place of the Build of an entry that the restored tree lacks."""


def _is_array(skeleton: Any) -> bool:
    return isinstance(skeleton, list) and skeleton[0] in LIBRARIES


def _is_number(value: object) -> bool:
    return type(value) in (bool, int, float)


def _is_data(value: object) -> bool:
    """Whether it has neither arrays nor nodes that give a structure to restore into."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_data, (children(value) or {}).values()))
    return not is_array(value) and children(value) is None


def _described(skeleton: Any) -> str:
    if _is_array(skeleton):
        return "an array"
    if isinstance(skeleton, dict):
        return f"the keys {list(skeleton)!r:.120}"
    return f"the type {skeleton[0] if isinstance(skeleton, list) else type(skeleton).__name__}"
