"""Dicts and lists that hold pytrees, and the objects of Flax NNX."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, MutableMapping
from typing import Any

import jax

from . import _core, _jax_arrays, _jax_group, _tree
from ._boxes import Form, How, Row
from ._errors import InvalidError
from ._jax_restore import Build, Restore
from ._jax_trees import Plain, children, is_graph, is_nnx, is_registered
from ._jax_watch import FirstSteps, is_live, samples_of
from ._memory import TAGS, Rows
from ._objects import Context, Tracked, Watch
from ._plain_objects import Container
from ._stored import Plan


class Tree(Container):
    """Saved as plain containers. A restore takes the classes and shardings from the tree itself."""

    packages = ("jax",)

    def __init__(self, name: str, value: Any, how: How) -> None:
        super().__init__(name, value, how)
        self._plain: Plain  # of the latest snapshot, without its arrays
        self._forms: dict[str, Form] = {}
        self._started = False
        # Before any restore: the nodes, what each entry was and held, and the names in mappings.
        self._nodes: dict[str, tuple[str, object]] = {}
        self._entries: dict[Any, tuple[int, list[weakref.ref[Any]]]] = {}
        self._names: set[str] = set()
        self._warned: set[str] = set()
        self._first_steps = FirstSteps(self.name, self._flatten)

    def _flatten(self) -> Plain:
        return Plain(self.value, self.name, self.prefix)

    def state(self, context: Context) -> Any:
        self._plain = plain = self._flatten()
        state, plain.state, plain.arrays = plain.state, None, {}
        return state

    def split(self, state: Any) -> _tree.Split:
        split = super().split(state)
        split.types |= self._plain.types
        return split

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        groups: dict[tuple[bool, bool, bool], dict[str, Any]] = {}
        for name, array in arrays.items():
            # A script may give shapes only, and make the arrays if there is nothing to restore.
            is_shape = not self._started and _jax_arrays.is_abstract(array)
            key = is_shape, name not in self._plain.roles, TAGS[type(array)] == "jax"
            groups.setdefault(key, {})[name] = array
        for (is_shape, is_weight, is_jax), group in groups.items():
            how = self.how._replace(in_model=self.how.in_model and is_weight)
            # That two names have one JAX array is an accident, which the next step ends.
            (rows.fill if is_shape else rows.add)(group, how, self.has_fixed_keys() and not is_jax)
        self._forms = rows.forms
        if self._started and context.rank == 0:
            self._warn_of_nodes()

    def needs_other_processes(self) -> bool:
        return not all(map(_jax_arrays.is_whole, self._flatten().arrays.values()))

    def check(self, rows: Rows, context: Context) -> None:
        self._started = True
        plain = self._flatten()
        self._nodes, self._names = plain.nodes, plain.entries
        for key, entry in _entries_of(self.value).items():
            arrays = filter(is_live, Plain(entry, "", "").arrays.values())
            self._entries[key] = (
                id(entry),
                [*map(weakref.ref, [entry] if is_graph(entry) else arrays)],
            )
        _check_graphs(self.value, self.name)
        for name, array in plain.arrays.items() if _jax_group.is_alone() else ():
            _jax_arrays.require_whole(name, array)
        if not self.how.subset and self.how.on_resize is None:  # a pod needs no jax.distributed
            _jax_group.check_has_all(context.ranks, jax.process_count())

    def _warn_of_nodes(self) -> None:
        problems: dict[str, str] = {}
        for name, (kind, static) in self._plain.nodes.items():
            if name not in self._nodes:
                problems.setdefault(
                    "late",
                    f"'{name}' is a {kind} that was not there at the start. It is saved, but a job "
                    "resumes only if the script puts one there before the restore",
                )
            elif static != self._nodes[name][1]:
                problems.setdefault(
                    "static",
                    f"the static fields of '{name}', a {kind}, have changed. A checkpoint holds "
                    "only a pytree's leaves, so a resumed job has those fields as the script makes "
                    "them; make a leaf of what must be saved",
                )
        for problem in problems.keys() - self._warned:
            self._warned.add(problem)
            _core.warn(problems[problem])

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        notes = super().notes(split, rows)
        nodes = self._plain.nodes if self._started else {}
        came_or_went = self._names ^ self._plain.entries if self._started else set()
        more = {
            "changed": sorted(came_or_went.union(notes.get("changed", ()))),
            "late": {name: kind for name, (kind, _) in nodes.items() if name not in self._nodes},
            "replaced": self._replaced(split),
            "train_states": self._plain.train_states,
        }
        self._forms |= self._twins(split, notes.get("changed", ()))
        return notes | {key: note for key, note in more.items() if note} | {"forms": self._forms}

    def _replaced(self, split: _tree.Split) -> list[str]:
        """Entries whose first value the script keeps for itself, as after `reference = params`. A
        restore must not write to that."""
        own, entries = set(map(id, split.arrays.values())), _entries_of(self.value)
        firsts = Counter(first for first, _ in self._entries.values())

        def is_kept(one: object) -> bool:
            return is_graph(one) or (is_live(one) and id(one) not in own)

        return [
            f"{self.prefix}{key}"
            for key, (first, parts) in self._entries.items()
            if parts
            and id(entries.get(key)) != first
            and (firsts[first] > 1 or any(is_kept(part()) for part in parts))
        ]

    def _twins(self, split: _tree.Split, changed: Iterable[str]) -> dict[str, Form]:
        """An array that training added is restored to the sharding of one that is cut as it is."""
        late, forms = set(changed), {}
        firsts: dict[object, str] = {}
        for name, array in sorted(split.arrays.items(), key=lambda pair: pair[0] in late):
            if late and is_live(array) and not array.sharding.is_fully_replicated:
                first = firsts.setdefault((array.shape, array.sharding), name)
                if name in late and first not in late:
                    forms[name] = self._forms.get(name, {}) | {"like": first}
        return forms

    def watch(self, step: int) -> Watch:
        self._first_steps.begin(step)
        return self._first_steps

    def is_frozen(self) -> bool:
        return self._first_steps.has_warned  # no need to say it twice

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not self._started and rank is None:  # a reader may want only the weights
            names = self._weights_in(plan, self._flatten())
            if any(own != stored for own, stored in names.items()):
                self.plan_start(plan, context)
                return
        restore = self._restore(plan, rank, context)
        self._load_with(plan, restore.by_structure(self.value, saved, self.how))

    def plan_in_place(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        """Takes only weights, by their names."""
        plain = self._flatten()
        # They were counted as weights before JAX had a row of its own.
        aside = tuple(f"{name}." for name in plain.roles if name not in plain.arrays)
        plan.unwanted += (
            n for n in plan.stored.named(rank) if n in plain.roles or n.startswith(aside)
        )
        restore = self._restore(plan, rank, context)
        self._load_with(plan, restore.by_names(self.value, self._weights_in(plan, plain), self.how))

    def _weights_in(self, plan: Plan, plain: Plain) -> dict[str, str]:
        """The stored names of the weights. One side may have them in a TrainState, or under
        "params", and the other not."""
        own = [name for name in plain.arrays if name not in plain.roles]
        stored = plan.stored.named(None)
        if self.name != "model" or any(name in stored for name in own):
            return {name: name for name in own}
        around = plan.stored.notes(self.name, None).get("train_states", [])
        short = {_shortened(name, around): name for name, one in stored.items() if one[3]}
        return {name: short.get(_shortened(name, plain.train_states), name) for name in own}

    def _restore(self, plan: Plan, rank: int | None, context: Context) -> Restore:
        changed = self.changed(plan, rank)
        if rank not in (None, context.rank):  # another rank's need not be like this one's
            changed |= {*plan.stored.named(rank), *self._flatten().arrays}
        return Restore(plan, self.name, self.prefix, rank, self._started, changed, context.uses)

    def _load_with(self, plan: Plan, build: Build) -> None:
        def load() -> None:
            before = samples_of(self._flatten()) if self._started else {}
            build()
            self._first_steps.restored(before, plan.allow_change)

        plan.loads.append(load)


def _shortened(name: str, train_states: list[str]) -> str:
    return name.removeprefix(train_states[0] if len(train_states) == 1 else "").removeprefix(
        "params."
    )


def _entries_of(tree: Any) -> dict[Any, Any]:
    return {} if is_graph(tree) else children(tree) or {}


def _check_graphs(value: Any, name: str) -> None:
    """NNX cannot update every object that it can read, and a restore is too late to learn that."""
    found = children(value) or {}
    if not is_graph(value):
        for child in found.values():
            _check_graphs(child, name)
        return
    try:
        sys.modules["flax.nnx"].update(value, found)
    except ValueError as error:
        raise InvalidError(
            f"'{name}' has a {type(value).__name__} that NNX cannot update: {error}. Wrap its "
            "arrays in nnx.Variable"
        ) from None


def _holds_jax(value: Any, depth: int = 0) -> bool:
    if TAGS[type(value)] == "jax" or is_graph(value) or is_registered(value):
        return True
    found = children(value) if depth < _tree.MAX_DEPTH else None
    return any(_holds_jax(child, depth + 1) for child in (found or {}).values())


def class_for(name: str, value: object) -> type[Tracked] | None:
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return None
    if is_nnx(value, "Pytree", "Variable"):
        return Tree
    if isinstance(value, MutableMapping | list):
        return Tree if _holds_jax(value) else None
    if is_registered(value):
        raise InvalidError(
            f"'{name}' is a {type(value).__name__}, which each step replaces; track a dict that "
            "holds it, as tracked = {'state': state}, and put each step's result back there"
        )
    return None
