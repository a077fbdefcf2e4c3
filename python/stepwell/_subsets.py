"""Objects of which a rank holds only some names, and how they are saved.

Arrays have the names that they would have in the whole object, so any layout finds them. The rest
is saved once for each *share*, a distinct set of names, under "NAME/@KEY/": see _shares.py.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _core, _pretrained, _tree
from ._boxes import How, Row
from ._errors import InvalidError, MismatchError
from ._memory import Rows
from ._objects import Context, Tracked
from ._shares import key_of, leaves, mark_of, name_in_share
from ._stored import NOTES, SKELETON, Plan
from ._unchanged import sample_of


class Subset:
    """Marks objects that hold only some of the job's names: pipeline stages, a rank's own experts.

    `tied` maps a name to the one whose weight it shares, as {"head.weight": "embed.weight"}. Left
    out, it is what a Hugging Face model declares.
    """

    def __init__(self, *objects: object, tied: Mapping[str, str] | None = None) -> None:
        if tied is not None and not (
            isinstance(tied, Mapping) and all(type(one) is str for one in [*tied, *tied.values()])
        ):
            raise InvalidError(
                f"tied maps names to names, as in {{'head.weight': 'embed.weight'}}: {tied!r:.80}"
            )
        self.objects = tuple(one for one in objects if one is not None)
        self.tied = None if tied is None else dict(tied)


class Held(Tracked):
    """A Subset."""

    def __init__(self, name: str, value: Subset, how: How, members: list[Tracked]) -> None:
        super().__init__(name, value, how)
        self._members = members
        self._marks: dict[tuple[int, str], Any] = {}
        self.order = max((member.order for member in members), default=self.order)
        self.holds_weights = any(member.holds_weights for member in members)
        for member in members:
            if member.how.on_resize is not None:
                raise InvalidError(f"'{name}' is saved by each rank; track it without Subset")
            member.how = member.how._replace(subset=True)
        # Each name of a tied tensor, with all of them. The first is the one that it is saved under.
        self._ties: dict[str, tuple[str, ...]] = {}
        tied = value.tied
        if tied is None:
            tied = dict(pair for one in value.objects for pair in _pretrained.ties(one).items())
        for alias, first in tied.items():
            self._tie(self.prefix + first, self.prefix + alias)
        self._declared = dict(self._ties)
        self._names: set[str] = set()  # that this rank holds, before any is tied

    def _tie(self, first: str, alias: str) -> None:
        names = self._ties.get(first, (first,))
        others = {*names, *self._ties.get(alias, (alias,))} - {names[0]}
        self._ties |= dict.fromkeys([names[0], *others], (names[0], *sorted(others)))

    def members(self) -> list[Tracked]:
        for member in self._members:
            member.how = member.how._replace(in_model=self.how.in_model)
        return self._members

    def check(self, rows: Rows, context: Context) -> None:
        for member in self._members:
            member.check(rows, context)
        # Ranks compare names, so all of them go on to ask about the same ties.
        if context.ranks > 1:
            pairs = (self.value.tied or {}).items()
            marks = (f"{self.name}/@tied={alias}:{first}" for alias, first in pairs)
            rows.add({mark: np.zeros(1, np.uint8) for mark in marks}, How())

    def check_ties(self, group: _core.Group) -> None:
        """On all ranks, once they have compared their names."""
        tied = self.value.tied or {}
        for name in sorted({*tied, *tied.values()}):
            if not group.any(self.prefix + name in self._names):
                raise InvalidError(
                    f"tied= of '{self.name}' has '{name}', which no rank holds; give the name "
                    "that the tensor has in a stage's state_dict"
                )

    def has_begun(self) -> bool:
        return all(member.has_begun() for member in self._members)

    def close(self) -> None:
        for member in self._members:
            member.close()

    def describe(self, rows: Rows, context: Context) -> None:
        begin, firsts = len(rows.rows), dict[int, str]()
        self._ties = dict(self._declared)
        for number, member in enumerate(self.members()):
            start = len(rows.rows)
            split = member.describe_state(rows, context)
            self._names.update(split.arrays)
            groups = member.parameter_groups(context)
            key = key_of(member, split.skeleton, groups)
            own = {self.name + SKELETON, f"{self.name}/@values"}
            if groups is not None:
                own |= self._place_state(rows, start, split.arrays, groups, context)
            else:
                self._mark_values(rows, number, split)
            if member.has_fixed_keys():  # stages on one rank may share a tensor
                for name, array in split.arrays.items():
                    if firsts.setdefault(id(array), name) != name:
                        self._tie(firsts[id(array)], name)
            for index, row in enumerate(rows.rows[start:], start):
                if row[0] in own or row[0] == self.name + NOTES:
                    how = row[5] if row[0] in own else How(subset=True, may_differ=True)
                    rows.rows[index] = (name_in_share(self.name, key, row[0]), *row[1:5], how)
        context.ties |= self._ties
        rows.rows[begin:], copies = _without_copies(map(self.tied, rows.rows[begin:]))
        for first, copy in copies:
            if first[2:4] != copy[2:4] or sample_of(first) != sample_of(copy):
                raise MismatchError(
                    f"this rank holds '{first[0]}' twice, with different values. A name stands "
                    "for one tensor in the whole job: keep the names that layers have in the whole "
                    "model, as a ModuleDict does, and keep tied weights equal"
                )

    def tied(self, row: Row) -> Row:
        """As every holder of a tied tensor must name it."""
        return _named(row, self._ties[row[0]]) if row[0] in self._ties else row

    def _place_state(
        self, rows: Rows, start: int, arrays: Iterable[str], groups: Any, context: Context
    ) -> set[str]:
        """Ties the state of tied parameters. Returns the arrays that belong to no parameter."""
        parameters, prefix = {name for group in groups for name in group}, f"{self.prefix}state."
        own, ties = set(), {}
        for name in arrays:
            owner = name.removeprefix(prefix) if name.startswith(prefix) else ""
            while owner and owner not in parameters:
                owner = owner.rpartition(".")[0]
            if not owner:
                own.add(name)
            elif owner in context.ties:
                rest = name.removeprefix(prefix + owner)
                ties[name] = tuple(prefix + one + rest for one in context.ties[owner])
        for index, row in enumerate(rows.rows[start:] if ties else (), start):
            if row[0] in ties:
                rows.rows[index] = _named(row, ties[row[0]])
        return own

    def _mark_values(self, rows: Rows, number: int, split: _tree.Split) -> None:
        """A hash for each value that is no array, so that the library compares its holders, and
        misses it if no rank has it."""
        marks = {}
        for path, leaf in leaves(split.skeleton):
            if self.prefix + path not in split.arrays:
                mark = self._marks.setdefault((number, path), np.empty(16, np.uint8))
                mark.data[:] = hashlib.sha256(json.dumps(leaf).encode()).digest()[:16]
                marks[mark_of(self.name, path)] = mark
        rows.add(marks, How(subset=True))


def _named(row: Row, names: tuple[str, ...]) -> Row:
    return (names[0], *row[1:5], row[5]._replace(aliases=names[1:]))


def _without_copies(rows: Iterable[Row]) -> tuple[list[Row], list[tuple[Row, Row]]]:
    """The library takes a box once. Also returns each further copy, after the first."""
    kept: dict[object, Row] = {}
    copies = []
    for row in rows:
        first = kept.setdefault((row[0], row[5].part), row)
        if first[1:5] != row[1:5]:
            copies.append((first, row))
    return list(kept.values()), copies


def settle_restore(plan: Plan, objects: Iterable[Tracked], rank: int) -> None:
    """Names tied tensors alike on all ranks, and fills the copies that the library will not."""
    rows: Iterable[Row] = plan.memory.rows
    for tracked in objects:
        if isinstance(tracked, Held):
            rows = map(tracked.tied, rows)
    plan.memory.rows, copies = _without_copies(rows)
    for _, row in copies:
        stored = plan.stored.named(None if row[5].on_resize is None else rank).get(row[0])
        if stored and stored[1:3] == (row[2], row[5].part[0] if row[5].part else row[3]):
            plan.stored.read([row], rank)
