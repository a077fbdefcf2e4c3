"""The table of array libraries, and what is the same for all of them."""

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ._boxes import ArrayLibrary, Arrays, Boxes, How, Row, size_of

# By the package's name, which is also its arrays' tag in a checkpoint. The first owner counts.
LIBRARIES = {"torch": "._torch_arrays", "jax": "._jax_arrays", "numpy": "._numpy_arrays"}


@functools.cache
def library(tag: str) -> ArrayLibrary:
    return importlib.import_module(LIBRARIES[tag], __package__)


class _Tags(dict[type, str]):
    def __missing__(self, kind: type) -> str:
        owners = (tag for tag in LIBRARIES if sys.modules.get(tag) and library(tag).owns(kind))
        return self.setdefault(kind, next(owners, ""))


TAGS = _Tags()  # by type; empty for what is no array


def is_array(value: object) -> bool:
    return bool(TAGS[type(value)])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and making many would set off one full collection after another."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def views_among(arrays: Arrays, rows: list[Row]) -> dict[str, tuple[str, int | None]]:
    """For each array that lies in another: its name, and the offset or None if they are one."""
    firsts = {id(array): name for name, array in reversed([*arrays.items()])}
    views: dict[str, tuple[str, int | None]] = {}
    spans = [
        (row[1], -size_of(row), row[0]) for row in rows if row[0] in arrays and not row[5].part
    ]
    base, begin, end = "", 0, 0
    for address, minus_size, name in sorted(spans):
        if not minus_size or firsts[id(arrays[name])] != name:
            continue
        if address - minus_size > end:
            base, begin, end = name, address, address - minus_size
        elif type(arrays[name]) is type(arrays[base]):
            views[name] = base, address - begin
    return views | {n: (firsts[id(a)], None) for n, a in arrays.items() if firsts[id(a)] != n}


class Rows(Boxes):
    def add(self, arrays: Arrays, how: How, tie: bool = False) -> None:
        """With `tie`, arrays that are one and the same get one row, named after the first."""
        self._each(arrays, tie, lambda owner, own: owner.describe(self, own, how))

    def fill(self, arrays: Arrays, how: How, tie: bool = False) -> Callable[[], Arrays]:
        """As ArrayLibrary.fill."""
        fills: list[Callable[[], Arrays]] = []

        def add(owner: ArrayLibrary, own: Arrays) -> None:
            fills.append(owner.fill(self, own, how))

        # Names that share a read-only array may have parted since.
        kinds = {type(array): array for array in arrays.values()} if tie else {}
        is_fixed = any(not library(TAGS[kind]).is_writable(one) for kind, one in kinds.items())
        same = self._each(arrays, tie and not is_fixed, add)

        def filled() -> Arrays:
            done = {name: array for fill in fills for name, array in fill().items()}
            return done | {name: done[first] for name, first in same.items()}

        return filled

    def let_first_rank_save(self, begin: int, names: Collection[str], rank: int) -> list[Row]:
        """For whole arrays that differ between ranks. Returns their rows as they were."""
        changed = []
        for index, row in enumerate(self.rows[begin:], begin):
            if row[0] in names and not row[5].part:
                part = (tuple(row[3]), (0,) * len(row[3]), rank == 0)
                how = (
                    row[5]._replace(may_differ=True)
                    if row[5].subset
                    else row[5]._replace(part=part)
                )
                self.rows[index] = (*row[:5], how)
                changed.append(row)
        return changed

    def _each(
        self, arrays: Arrays, tie: bool, add: Callable[[ArrayLibrary, Arrays], Any]
    ) -> dict[str, str]:
        """Returns the names that were left out, each with the first name of its array."""
        same = {}
        if tie and len(set(map(id, arrays.values()))) < len(arrays):
            firsts = {id(array): name for name, array in reversed([*arrays.items()])}
            same = {name: firsts[id(a)] for name, a in arrays.items() if firsts[id(a)] != name}
            arrays = {name: array for name, array in arrays.items() if name not in same}
        self.held.append(arrays)
        begin = len(self.rows)
        tags = {TAGS[kind] for kind in set(map(type, arrays.values()))}
        for tag in filter(tags.__contains__, LIBRARIES):
            own = (pair for pair in arrays.items() if TAGS[type(pair[1])] == tag)
            add(library(tag), arrays if len(tags) == 1 else dict(own))
        if tie:
            self._tie(begin, same)
        return same

    def _tie(self, begin: int, same: dict[str, str]) -> None:
        rows = self.rows[begin:]
        if not same and len({row[1] for row in rows}) == len(rows):
            return
        aliases: dict[str, list[str]] = {}
        for name, first in same.items():
            aliases.setdefault(first, []).append(name)
        kept: dict[object, Row] = {}
        for row in rows:
            # The address of an empty part says nothing, and all ranks must find the same ties.
            key = (row[0], row[5].part) if row[5].part or 0 in row[3] else row[1:5]
            if (first := kept.setdefault(key, row)[0]) != row[0]:
                aliases.setdefault(first, []).extend([row[0], *aliases.pop(row[0], [])])
        self.rows[begin:] = [
            (*row[:5], row[5]._replace(aliases=tuple(aliases[row[0]])))
            if row[0] in aliases
            else row
            for row in kept.values()
        ]
