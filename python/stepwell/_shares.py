"""Reads objects that were saved in shares, or are held in shares, whatever the other side's cut.

"NAME/@KEY/REST" is the "NAME/REST" of one share: its skeleton, its notes, and those arrays of an
optimizer or scheduler that belong to no parameter. An object saved whole is the one share "".
"""

import copy
import hashlib
import json
import re
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, cast

from . import _core, _tree
from ._memory import Rows
from ._objects import Context, Tracked
from ._stored import NOTES, SKELETON, Plan, Stored


def name_in_share(owner: str, key: str, name: str) -> str:
    return f"{owner}/@{key}{name.removeprefix(owner)}"


def mark_of(owner: str, path: str) -> str:
    return f"{owner}/{path}"


def key_of(tracked: Tracked, skeleton: Any, groups: list[list[str]] | None) -> str:
    """By its parameters, or by the keys that it began with, which it has again at a resume."""
    if groups is not None or not tracked.share_key:
        names = [path for path, _ in leaves(skeleton)] if groups is None else groups
        tracked.share_key = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
    return tracked.share_key


def _items(skeleton: Any, key: object = "") -> dict[Any, Any] | None:
    """Of a dict whose items can be dealt to shares. A module's extra state is one value."""
    if str(key).endswith("_extra_state"):
        return None
    if isinstance(skeleton, list) and skeleton[0] == "dict":
        return dict(skeleton[1:]) if all(type(k) in (int, str) for k, _ in skeleton[1:]) else None
    return skeleton if isinstance(skeleton, dict) else None


def _packed(items: dict[Any, Any]) -> Any:
    return items if set(map(type, items)) <= {str} else ["dict", *map(list, items.items())]


def leaves(skeleton: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in (_items(skeleton) or {}).items():
        if _items(item, key) is None:
            yield f"{prefix}{key}", item
        else:
            yield from leaves(item, f"{prefix}{key}.")


def _union(first: Any, second: Any, key: object = "") -> Any:
    if key == "param_groups" and isinstance(first, list) and isinstance(second, list):
        return first + second[1:]
    one, other = _items(first, key), _items(second, key)
    if one is None or other is None:
        return first
    return _packed(one | {k: _union(one[k], v, k) if k in one else v for k, v in other.items()})


def _part_of(saved: Any, own: Any, key: object = "") -> Any:
    there, here = _items(saved, key), _items(own, key)
    if there is None or here is None:
        return saved
    return _packed({k: _part_of(v, here[k], k) for k, v in there.items() if k in here})


class View(Stored):
    """The checkpoint, with `own` in place of an object's tensors of those names."""

    def __init__(self, whole: Stored, own: "dict[str, _core.TensorInfo]") -> None:
        vars(self).update(vars(whole))
        self._named = whole._named | {None: cast(Any, ChainMap(own, whole.named(None)))}
        self.own = own
        self._documents: dict[str, dict[str, Any] | None] = {}

    def _json(self, name: str, rank: int | None) -> dict[str, Any] | None:
        if name not in self._documents:
            self._documents[name] = super()._json(name, rank)
        return self._documents[name]

    def notes(self, name: str, rank: int | None) -> dict[str, Any]:
        return (self._json(name + NOTES, None) or {}) if self.own else super().notes(name, rank)

    def read_now(self, memory: Rows, plan: Plan) -> None:
        rows = [(self.named(None)[row[0]][0], *row[1:]) for row in memory.rows]
        self.read(cast(Any, rows), 0)
        plan.unwanted += (row[0] for row in rows)


class Merged(View):
    """The object `name` as if one rank had saved all of `shares`."""

    def __init__(self, whole: Stored, name: str, shares: dict[str, View]) -> None:
        super().__init__(whole, {})
        self.shares = shares
        self.merged: Any = None
        self._all_notes: dict[str, Any] = {}
        for share in shares.values():
            document = cast(Any, share.document(name, None))
            self.own.update({self._shifted(k): v for k, v in share.own.items()} | self.own)
            self.merged = _union(self.merged or document, document if self.merged else None)
            for key, note in share.notes(name, None).items():
                known = self._all_notes.get(key, type(note)())
                self._all_notes[key] = known | note if isinstance(note, dict) else known + note

    def _shifted(self, name: str) -> str:
        """A share's parameter groups come after those merged so far."""
        state = _items(self.merged["state"]) if self.merged else None
        if not state or not isinstance(groups := state.get("param_groups"), list):
            return name
        return re.sub(
            r"(?<=/param_groups\.)\d+", lambda at: str(int(at[0]) + len(groups) - 1), name
        )

    def document(self, name: str, rank: int | None) -> dict[str, Any] | None:
        return cast("dict[str, Any] | None", self.merged)

    def notes(self, name: str, rank: int | None) -> dict[str, Any]:
        return self._all_notes


def _shares_of(stored: Stored, name: str) -> dict[str, View]:
    own: dict[str, dict[str, _core.TensorInfo]] = {}
    begin = f"{name}/@"
    for one, tensor in stored.named(None).items():
        if one.startswith(begin):
            key, slash, rest = one.removeprefix(begin).partition("/")
            if slash:
                own.setdefault(key, {})[f"{name}/{rest}"] = tensor
    return {key: View(stored, own[key]) for key in sorted(own) if name + SKELETON in own[key]}


def whole(stored: Stored, name: str) -> Stored:
    shares = _shares_of(stored, name)
    return Merged(stored, name, shares) if shares else stored


def plan_for(plan: Plan, tracked: Tracked, context: Context) -> Plan:
    """The same plan, where the checkpoint seems to have just this object's share."""
    name, stored = tracked.name, plan.stored
    shares = _shares_of(stored, name) if tracked.how.on_resize is None else {}
    if not shares and not (tracked.how.subset and name + SKELETON in stored.named(None)):
        return plan
    groups = tracked.parameter_groups(context)
    own = tracked.split(tracked.state(context)).skeleton if groups is None else None
    key = key_of(tracked, own, groups)
    # In the layout that saved it, a rank reads only its own.
    if tracked.how.subset and key in shares:
        shares = {key: shares[key]}
    if tracked.needs_same_class:  # a Subset may have optimizers of several classes
        kinds = {k: (share.document(name, None) or {})["kind"] for k, share in shares.items()}
        shares = {k: shares[k] for k in shares if kinds[k] == tracked.kind()} or shares
    plan = copy.copy(plan)
    plan.stored = merged = Merged(stored, name, shares or {"": View(stored, {})})
    if groups is None:
        if tracked.how.subset and key not in shares:
            merged.merged = merged.merged | {"state": _part_of(merged.merged["state"], own)}
        marks = (path for path, _ in leaves(merged.merged["state"]))
        arrays = set(_tree.arrays_in(merged.merged["state"], name, tracked.prefix))
        plan.unwanted += (mark_of(name, p) for p in marks if tracked.prefix + p not in arrays)
    return plan
