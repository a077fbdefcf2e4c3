"""Optimizers' settings and schedulers' values follow parameters into another layout's groups."""

import copy
import json
from typing import Any

import torch

from . import _tree
from ._boxes import How
from ._errors import InvalidError
from ._memory import Rows
from ._objects import Context, Source, Tracked
from ._shares import Merged, View, key_of
from ._stored import Plan
from ._torch_arrays import is_sharded
from ._torch_optimizers import Optimizer, _entries, _is_usual, unwrapped

_MEMBERS = ("params", "param_names")  # what a group has for each parameter
# The lists of PyTorch's schedulers that have an item for each group, and those that never do.
_BY_GROUP = frozenset(
    {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
)
_OWN_LISTS = frozenset({"_schedulers", "_milestones"})


def _groups_of(tracked: Tracked, optimizer: Any, context: Context) -> list[list[str]]:
    groups = [
        [context.tensor_names.get(id(tensor), "") for tensor in group["params"]]
        for group in optimizer.param_groups
    ]
    if tracked.how.subset and not all(map(all, groups)):
        raise InvalidError(
            f"'{tracked.name}' is a Subset, which is saved by the names of its parameters, and "
            "some are in no tracked module; give the modules that hold them too, as in "
            "model=stepwell.Subset(*stages)"
        )
    return groups


def _have_ranks_compare(tracked: Tracked, rows: Rows, context: Context, fact: str) -> None:
    """Before the first step they compare names, and would miss a forgotten Subset until a save."""
    if context.ranks > 1 and not tracked.how.subset and tracked.how.on_resize is None:
        rows.add({f"{tracked.name}/@{fact}": torch.zeros(1, device="cpu")}, How())


def _same(one: Any, other: Any) -> bool:
    first, second = (_tree.Split(value, "", "") for value in (one, other))
    texts = {json.dumps(split.skeleton, sort_keys=True) for split in (first, second)}
    return len(texts) == 1 and all(
        array.tolist() == second.arrays[name].tolist() for name, array in first.arrays.items()
    )


def _differing(one: dict[Any, Any], other: dict[Any, Any]) -> str:
    return ", ".join(str(key) for key in one | other if not _same(one.get(key), other.get(key)))


def _state_in(share: View, name: str) -> Any:
    return (share.document(name, None) or {})["state"]


class Regrouped(Optimizer):
    """An optimizer, also where it or the checkpoint's is a Subset. Then the groups need not be the
    saved ones: each takes the settings that its parameters had."""

    def parameter_groups(self, context: Context) -> list[list[str]]:
        return _groups_of(self, self.value, context)

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        super().add_arrays(rows, arrays, context)
        if not rows.distributed or self.how.on_resize is not None:
            return
        # State is placed as its parameter is, which factored moments cannot be.
        odd = {
            id(one)
            for parameter, state in getattr(self.value, "state", {}).items()
            if is_sharded(parameter) and isinstance(state, dict)
            for one in state.values()
            if is_sharded(one) and one.shape != parameter.shape
        }
        for name, one in arrays.items() if odd else ():
            if id(one) in odd:
                rows.forms[name] = {"shards": [getattr(p, "dim", None) for p in one.placements]}

    def check(self, rows: Rows, context: Context) -> None:
        super().check(rows, context)
        key = key_of(self, None, self.parameter_groups(context))
        _have_ranks_compare(self, rows, context, f"parameters={key}")

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not isinstance(plan.stored, Merged):
            super().plan(plan, saved, rank, context)
            return
        shares, parameters = plan.stored.shares, self._parameters(context)
        if not _is_usual(saved):
            self._plan_opaque(plan, shares, context)
            return
        found = self._find(plan, shares, list(parameters))
        names = iter(parameters)
        groups = [[next(names) for _ in group["params"]] for group in self.value.param_groups]
        used = [source.share for source, _ in found.values()] or list(shares)[:1]
        rests = {key: self._read_rest(plan, shares[key]) for key in dict.fromkeys(used)}
        settings = {key: rest.pop("param_groups") for key, rest in rests.items()}
        rest, *others = rests.values()
        if keys := next(filter(None, (_differing(rest, other) for other in others)), ""):
            plan.differences.append(f"'{self.name}' joins saved optimizers that differ in {keys}")
        sources = [
            self._source(plan, {name: found[name][0] for name in group if name in found}, settings)
            for group in groups
        ]
        for index, group in enumerate(groups):
            if not group and index < len(settings[used[0]]):
                sources[index] = Source(used[0], index, len(settings[used[0]]))
        context.sources[id(unwrapped(self.value))] = sources
        states = self._plan_states(plan, shares, found, parameters)
        converted = plan.stored.notes(self.name, None).get("converted", ())

        def load() -> None:
            own = [
                group
                if source is None
                else copy.deepcopy(settings[source.share][source.group])
                | {key: group[key] for key in _MEMBERS if key in group}
                for group, source in zip(self.value.param_groups, sources, strict=True)
            ]
            state = rest["state"] | {name: item for get in states for name, item in get().items()}
            self._load(rest | {"state": state, "param_groups": own}, parameters, converted)

        plan.loads.append(load)

    def _plan_opaque(self, plan: Plan, shares: dict[str, View], context: Context) -> None:
        if list(shares) != [self.share_key]:
            plan.differences.append(
                f"'{self.name}' does not keep its state by parameter, so it needs the saved layout"
            )
            return
        state = _read_all(self, plan, shares[self.share_key], context)
        plan.loads.append(lambda: self.load(state))

    def _find(
        self, plan: Plan, shares: dict[str, View], names: list[str]
    ) -> dict[str, tuple[Source, str]]:
        """Each parameter's saved group and saved name, which differs if it is tied to another."""
        saved: dict[str, Source] = {}
        for key, share in shares.items():
            groups = self._saved_groups(_state_in(share, self.name))
            for index, group in enumerate(groups):
                for name in group["params"]:
                    saved.setdefault(name, Source(key, index, len(groups)))
        found, tensors = {}, plan.stored.named(None)
        for name in names:
            tied = (tensors[name][0], *tensors[name][4]) if name in tensors else ()
            if there := next((one for one in (name, *tied) if one in saved), None):
                found[name] = saved[there], there
            else:
                plan.differences.append(
                    f"'{self.name}' has '{name}' here, but not in the checkpoint"
                )
        return found

    def _read_rest(self, plan: Plan, share: View) -> dict[str, Any]:
        """All of a share but its parameters' state and names."""
        memory = Rows()
        state = self._plan_state(
            _seeing(plan, share), memory, _state_in(share, self.name), None, {}
        )
        share.read_now(memory, plan)
        rest = state()
        for group in rest["param_groups"]:
            for key in _MEMBERS:
                group.pop(key, None)
        return rest

    def _source(
        self, plan: Plan, members: dict[str, Source], settings: dict[str, Any]
    ) -> Source | None:
        """Of a group, whose members must have had the same settings."""
        names = {source: name for name, source in members.items()}
        first = next(iter(names), None)
        for source, name in names.items():
            assert first is not None
            pair = (settings[one.share][one.group] for one in (first, source))
            if keys := _differing(*pair):
                plan.differences.append(
                    f"'{self.name}' has '{names[first]}' and '{name}' in one group here, but they "
                    f"were saved with different {keys}; put them into separate groups"
                )
        return first

    def _plan_states(
        self,
        plan: Plan,
        shares: dict[str, View],
        found: dict[str, tuple[Source, str]],
        parameters: dict[str, Any],
    ) -> list[Any]:
        """Functions that give the state of some parameters each, by their names here."""
        batches: dict[tuple[str, str], dict[str, str]] = {}
        for name, (source, there) in found.items():
            # Two copies of a tied weight may have one saved name.
            batches.setdefault((source.share, "" if name == there else name), {})[there] = name

        def plan_batch(share: View, names: dict[str, str]) -> Any:
            entries = _entries(_state_in(share, self.name)["state"])
            saved = {
                "state": {key: item for key, item in entries if key in names},
                "param_groups": ["list", {"params": ["list", *names]}],
            }
            wanted = {there: parameters[name] for there, name in names.items()}
            state = self._plan_state(_seeing(plan, share), plan.memory, saved, None, wanted)
            return lambda: {names[key]: item for key, item in state()["state"].items()}

        return [plan_batch(shares[key], names) for (key, _), names in batches.items()]


def _seeing(plan: Plan, share: View) -> Plan:
    plan = copy.copy(plan)
    plan.stored = share
    return plan


def _read_all(tracked: Tracked, plan: Plan, share: View, context: Context) -> Any:
    name, saved, memory = tracked.name, _state_in(share, tracked.name), Rows()
    like = tracked.split(tracked.state(context)).arrays
    arrays = share.allocate(name, None, _tree.arrays_in(saved, name, tracked.prefix), like)
    joiner = share.joiner(name, None, memory.fill(arrays, tracked.how))
    share.read_now(memory, plan)
    return joiner.join(saved, name, tracked.prefix)


def optimizer_of(scheduler: object) -> Any:
    """None unless it is a scheduler: PyTorch's, or one that is named and built like them."""
    if not any("schedul" in base.__name__.lower() for base in type(scheduler).__mro__):
        return None
    inner = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps it
    optimizer = getattr(inner, "optimizer", None)
    usual = isinstance(optimizer, torch.optim.Optimizer) and hasattr(scheduler, "load_state_dict")
    return unwrapped(optimizer) if usual else None


class Scheduler(Tracked):
    """Its values for each parameter group go where the optimizer's settings have gone."""

    order = 2

    def parameter_groups(self, context: Context) -> list[list[str]]:
        return _groups_of(self, optimizer_of(self.value), context)

    def check(self, rows: Rows, context: Context) -> None:
        _have_ranks_compare(self, rows, context, f"groups={len(self.parameter_groups(context))}")

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        sources = context.sources.get(id(optimizer_of(self.value)))
        if rank is not None or not (sources or isinstance(plan.stored, Merged)):
            super().plan(plan, saved, rank, context)
            return
        shares = plan.stored.shares if isinstance(plan.stored, Merged) else {}
        shares = shares or {"": View(plan.stored, {})}
        # It may have been saved whole beside an optimizer in shares, and the other way round.
        keys = {one.share: one.share for one in sources or () if one and one.share in shares}
        states = {key: _read_all(self, plan, shares[key], context) for key in keys or shares}
        first, own = next(iter(states.values())), self.state(context)
        try:
            if sources:
                saved_states = [states.get(one.share, first) if one else first for one in sources]
                state = _regrouped(own, saved_states, sources, "state")
            else:
                state = _common(list(states.values()), "state")
        except _Differs as error:
            plan.differences.append(
                f"'{self.name}' joins saved schedulers that differ in {error}; give each optimizer "
                "and scheduler the parameters of only one of them"
            )
        else:
            plan.loads.append(lambda: self.load(state))


class _Differs(Exception):
    pass


def _common(values: list[Any], key: str) -> Any:
    if not all(_same(values[0], value) for value in values[1:]):
        raise _Differs(key)
    return values[0]


def for_groups(own: Any, saved: Any, sources: list[Source | None]) -> Any:
    """A scheduler's `saved` state, for groups that go on from `sources`."""
    return _regrouped(own, [saved] * len(sources), sources, "state") if sources else saved


def _regrouped(own: Any, saved: list[Any], sources: list[Source | None], key: str) -> Any:
    """`saved` has, for each group here, this value in the scheduler that its parameters had."""
    first = saved[0]
    if isinstance(first, dict) and all(
        isinstance(v, dict) and v.keys() == first.keys() for v in saved
    ):
        inner = own if isinstance(own, dict) else {}
        merged = copy.copy(first)
        for name in first:
            merged[name] = _regrouped(inner.get(name), [v[name] for v in saved], sources, str(name))
        return merged
    if not all(isinstance(value, list) for value in saved):
        return _common(saved, key)
    pairs = list(zip(saved, sources, strict=True))
    fits = all(one is None or len(value) == one.groups for value, one in pairs)
    has_own = isinstance(own, list) and len(own) == len(sources)
    # Another list of the right length is taken for one by group, unless it is as it was built.
    if fits and key not in _OWN_LISTS and (key in _BY_GROUP or (has_own and not _same(own, first))):
        rest = own if has_own else first[:1] * len(sources)
        return [
            copy.deepcopy(value[one.group]) if one else rest[index]
            for index, (value, one) in enumerate(pairs)
        ]
    if isinstance(own, list) and {len(value) for value in saved} == {len(own)}:
        items = enumerate(zip(*saved, strict=True))
        return [_regrouped(own[index], list(item), sources, key) for index, item in items]
    return _common(saved, key)
