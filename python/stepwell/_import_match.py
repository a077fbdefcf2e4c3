"""Finds each tracked object's part of a folder: by its name, or else by what it holds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from ._import_files import Pickled, Tree
from ._import_torch import is_optimizer

Place: TypeAlias = tuple[str, ...]


def dotted(place: Place) -> str:
    return ".".join(map(str, place)) or "the top"


class Parts:
    """The nodes of a folder's tree, and which of them have found a use."""

    def __init__(self, tree: Tree) -> None:
        self.nodes: dict[Place, Any] = dict(self._walk((), tree))
        self.used: set[Place] = set()

    def _walk(self, place: Place, node: Any) -> Iterator[tuple[Place, Any]]:
        yield place, node
        if isinstance(node, dict) and not is_optimizer(node):
            for key, item in node.items():
                yield from self._walk((*place, key), item)
        elif isinstance(node, list):  # such as several optimizers
            for index, item in enumerate(node):
                yield from self._walk((*place, str(index)), item)

    def is_free(self, place: Place) -> bool:
        return not any(place[:end] in self.used for end in range(len(place) + 1))

    def named(self, *names: str) -> Place | None:
        """The outermost that has one of these names, if only one is."""
        found = [p for p in self.nodes if p and p[-1] in names and self.is_free(p)]
        outer = [place for place in found if len(place) == min(map(len, found))]
        return outer[0] if len(outer) == 1 else None

    def best(self, name: str, others: set[str], score: Callable[[Tree], float]) -> list[Place]:
        """The free dicts that score highest. A name counts for more than that: one that is in
        `name` belongs to this object, and one in `others` does not."""
        scores = {
            place: score(node)
            for place, node in self.nodes.items()
            if isinstance(node, dict) and self.is_free(place)
        }
        found = [place for place, points in scores.items() if points]
        own = [place for place in found if name in place]
        found = own or [place for place in found if others.isdisjoint(place[-1:])]
        top = max((scores[place] for place in found), default=0)
        found = [place for place in found if scores[place] == top]
        outer = [place for place in found if not any(p == place[: len(p)] != place for p in found)]
        alike = [place for place in outer if place and name in str(place[-1])]
        return alike if len(alike) == 1 and "ema" not in str(alike[0][-1]) else outer

    def unused(self) -> list[str]:
        above = {place[:end] for place in self.used for end in range(len(place))}
        return [
            dotted(place)
            for place in self.nodes
            if place and place[:-1] in above | {()} and place not in above and self.is_free(place)
        ]


def shaped_like(own: Any, saved: Any, name: str, lacking: list[str]) -> Any:
    """DCP turns keys into text and drops empty dicts, as it expects to fill a dict like `own`."""
    if isinstance(saved, Pickled):
        return saved.read()
    if isinstance(own, list) and isinstance(saved, list):
        padded = saved + list(filter(_is_hollow, own[len(saved) :]))
        return [
            shaped_like(own[index] if index < len(own) else None, item, f"{name}.{index}", lacking)
            for index, item in enumerate(padded)
        ]
    if not isinstance(own, Mapping) or not isinstance(saved, dict):
        return saved
    keys, numbered = {str(key): key for key in own}, {type(key) for key in own} == {int}
    state = own.copy() if isinstance(own, dict) else {}
    state.clear()
    for text, item in saved.items():
        key = keys.get(text, int(text) if numbered and str(text).isdigit() else text)
        state[key] = shaped_like(own.get(key), item, f"{name}.{text}", lacking)
    for key in (key for key in own if key not in state and not numbered):
        state[key] = own[key]
        if not _is_hollow(own[key]):
            lacking.append(f"{name}.{key}")
    return state


def _is_hollow(value: Any) -> bool:
    if isinstance(value, list) and value:
        return all(map(_is_hollow, value))
    return isinstance(value, Mapping) and all(map(_is_hollow, value.values()))
