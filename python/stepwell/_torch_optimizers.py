"""PyTorch's optimizers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch

from . import _core, _tree
from ._boxes import How, Row
from ._errors import UnsupportedError
from ._memory import Rows
from ._objects import RESIZE_RULES, Context, Source, Tracked
from ._stored import Plan


def unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the real one."""
    return getattr(optimizer, "optimizer", optimizer)


class Optimizer(Tracked):
    """Saved by the names of its parameters. A new one gets its state without a dummy step."""

    needs_same_class = True
    _converted: list[str] | None = None  # keys whose tensors state_dict gives in another type
    is_torch_optimizer = True
    _in_any_group: Container[str] = ()  # parameters whose groups are not compared

    def kind(self) -> str:
        return type(unwrapped(self.value)).__name__

    def has_fixed_keys(self) -> bool:
        return False

    def has_begun(self) -> bool:
        return bool(getattr(self._holder(), "state", True))

    def _holder(self) -> Any:
        """The optimizer that has this rank's state."""
        return self.value

    def _parameters(self, context: Context) -> dict[str, torch.Tensor]:
        """In the order of the numbers that state_dict gives them."""
        return {
            context.tensor_names.get(id(tensor)) or str(number): tensor
            for number, tensor in enumerate(_parameters_of(self.value))
        }

    def check(self, rows: Rows, context: Context) -> None:
        known = context.tensor_names.keys() | context.parameters
        loose = [
            one for one in _parameters_of(self.value) if id(one) not in known and one.requires_grad
        ]
        if not loose or context.rank != 0:
            return
        held = {id(one) for arrays in rows.held if type(arrays) is dict for one in arrays.values()}
        addresses = {row[1] for row in rows.rows}
        dense = (one for one in loose if id(one) not in held and not one.is_sparse)
        lost = sum(getattr(one, "_local_tensor", one).data_ptr() not in addresses for one in dense)
        if lost:
            _core.warn(
                f"'{self.name}' updates tensors that no tracked object is seen to hold ({lost} of "
                "them), so a resume would put them back at their start; track them or their module"
            )

    def state(self, context: Context) -> Any:
        state, parameters = self.value.state_dict(), self._parameters(context)
        if not _is_usual(state):
            return state
        self._converted = self._converted_keys(state["state"], list(parameters.values()))
        names = dict(enumerate(parameters))
        return dict(state) | {
            "state": {names.get(key, key): item for key, item in state["state"].items()},
            "param_groups": [
                group | {"params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def _converted_keys(self, given: dict[Any, Any], parameters: list[torch.Tensor]) -> list[str]:
        live = getattr(self.value, "state", {})
        own = set(map(id, live.values()))
        made = {number: item for number, item in given.items() if id(item) not in own}
        pairs = [(live.get(one), made[n]) for n, one in enumerate(parameters) if n in made]
        return sorted(
            {
                key
                for held, item in pairs
                if isinstance(held, dict) and isinstance(item, dict)
                for key in held.keys() & item.keys()
                if getattr(held[key], "dtype", None) != getattr(item[key], "dtype", None)
            }
        )

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        notes = super().notes(split, rows)
        if self._converted:
            notes["converted"] = self._converted
        # Without any forms, state is laid out as its parameter is.
        if not all(one.is_contiguous() for one in _parameters_of(self.value)):
            notes["forms"] = {}
        return notes

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not _is_usual(saved):
            super().plan(plan, saved, rank, context)
            return
        parameters = self._parameters(context)
        self._compare_groups(plan, saved, context)
        state = self._plan_state(plan, plan.memory, saved, rank, parameters)
        converted = plan.stored.notes(self.name, rank).get("converted", ())
        plan.loads.append(lambda: self._load(state(), parameters, converted))

    def _saved_groups(self, saved: Any) -> Any:
        return _tree.outline(saved["param_groups"], "", "")[0]

    def _compare_groups(self, plan: Plan, saved: Any, context: Context) -> None:
        remaining = iter(self._parameters(context))
        own = [[next(remaining) for _ in group["params"]] for group in self.value.param_groups]
        compare_groups(plan, self, own, self._saved_groups(saved), self._in_any_group, context)

    def _plan_state(
        self, plan: Plan, memory: Rows, saved: Any, rank: int | None, wanted: Mapping[str, Any]
    ) -> Callable[[], dict[str, Any]]:
        """The result gives what `state` gave, for the `wanted` parameters."""
        stored, prefix = plan.stored.named(rank), f"{self.prefix}state."
        rest = {key: item for key, item in saved.items() if key != "state"}
        tags = _tree.arrays_in(rest, self.name, self.prefix)
        groups = [group | {"params": []} for group in self.value.param_groups]
        like = self.split({"param_groups": groups}).arrays
        saved_names = {name for group in self._saved_groups(saved) for name in group["params"]}
        entries, shapes = {}, {}
        for key, item in _entries(saved["state"]):
            parameter = wanted.get(key)
            # Some optimizers keep their own counters under other keys.
            if key in saved_names:
                # The state of a parameter that is gone or reshaped shows as only in the checkpoint.
                if parameter is None:
                    continue
                if key in stored and stored[key][2] != parameter.shape:
                    if key not in plan.reshaped:
                        continue
                    shapes[key] = stored[key][2]
            entries[key] = item
            own = _tree.arrays_in(item, f"{prefix}{key}", f"{prefix}{key}.")
            tags |= own
            like |= dict.fromkeys(own, parameter)
            if parameter is not None and parameter.is_cuda:
                scalars = (n for n in own if n in stored and not stored[n][2] and n[-5:] != ".step")
                like |= {name: torch.empty((), device=parameter.device) for name in scalars}
        filled = memory.fill(plan.stored.allocate(self.name, rank, tags, like), self.how)
        joiner = plan.stored.joiner(self.name, rank, filled)

        def state() -> dict[str, Any]:
            unfit = {key for key, shape in shapes.items() if wanted[key].shape != shape}
            own = {
                key: joiner.item(key, item, prefix)
                for key, item in entries.items()
                if key not in unfit
            }
            return {"state": own, **joiner.join(rest, self.name, self.prefix)}

        return state

    def _load(self, state: Any, parameters: Mapping[str, Any], converted: Container[str]) -> None:
        holder = self._holder()
        number_of = {id(tensor): number for number, tensor in enumerate(_parameters_of(holder))}
        groups = self.value.param_groups
        saved = settings_for(groups, [group["params"] for group in groups], state["param_groups"])
        state["param_groups"] = [
            settings | {"params": [number_of[id(tensor)] for tensor in group["params"]]}
            for group, settings in zip(holder.param_groups, saved, strict=True)
        ]
        state["state"] = {
            number_of[id(parameters[key])] if key in parameters else key: item
            for key, item in state["state"].items()
        }
        with contextlib.ExitStack() as stack:
            for optimizer in _with_those_inside(holder):
                stack.enter_context(_without_casts(optimizer, converted))
            holder.load_state_dict(state)


class Partitioned(Optimizer):
    """ZeroRedundancyOptimizer. Each rank saves the state of its own parameters, and finds it again
    by their names in any rank's. Nothing is gathered."""

    warns_of_resize = False

    def __init__(self, name: str, value: Any, how: How) -> None:
        how = how._replace(on_resize=RESIZE_RULES.index("copy_first"))
        super().__init__(name, unwrapped(value), how)
        if self.value._overlap_with_ddp:
            raise UnsupportedError(
                f"'{name}' is a ZeroRedundancyOptimizer with overlap_with_ddp=True, which cannot "
                "take its state back before its first steps; leave that option out"
            )

    def kind(self) -> str:
        return f"ZeroRedundancyOptimizer({type(self.value.optim).__name__})"

    def _holder(self) -> Any:
        return self.value.optim

    def state(self, context: Context) -> Any:
        names = {id(tensor): name for name, tensor in self._parameters(context).items()}
        local = dict(enumerate(names[id(tensor)] for tensor in _parameters_of(self._holder())))
        state = self._holder().state_dict()
        return state | {
            "state": {local.get(key, key): item for key, item in state["state"].items()},
            "param_groups": [
                group | {"params": [names[id(tensor)] for tensor in group["params"]]}
                for group in self.value.param_groups
            ],
        }

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        parameters, stored = self._parameters(context), plan.stored
        self._compare_groups(plan, saved, context)
        own = set(map(id, _parameters_of(self._holder())))
        wanted = {name: tensor for name, tensor in parameters.items() if id(tensor) in own}
        plan.unwanted += stored.names_of(self.name)
        missing = dict(wanted)
        states: list[Callable[[], Any]] = []
        for source in dict.fromkeys([rank or 0, *range(stored.ranks)]):
            if states and not missing:
                break
            if (document := stored.document(self.name, source)) is None:
                plan.differences.append(f"'{self.name}' of rank {source} is not in the checkpoint")
                break
            memory = Rows()
            states.append(self._plan_state(plan, memory, document["state"], source, missing.copy()))
            stored.read(memory.rows, source)
            for name in stored.notes(self.name, source).get("holds", ()):
                missing.pop(name, None)

        def load() -> None:
            first, *others = (state() for state in states)
            for other in others:
                first["state"] |= {k: item for k, item in other["state"].items() if k in wanted}
            self._load(first, wanted, ())
            self.value._sync_param_groups(self._holder().param_groups, self.value.param_groups)

        plan.loads.append(load)

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        own = set(map(id, _parameters_of(self._holder())))
        groups = self._saved_groups(split.skeleton)
        names = zip(
            (n for g in groups for n in g["params"]), _parameters_of(self.value), strict=True
        )
        return super().notes(split, rows) | {"holds": [n for n, one in names if id(one) in own]}


def _sources(own: list[Any], saved: Any) -> list[Source | None]:
    """The saved group of each list of parameters, if only empty groups have come or gone:
    DeepSpeed drops them."""
    filled = [index for index, group in enumerate(saved) if group["params"]]
    if len(own) == len(saved) or len(filled) != sum(map(bool, own)):
        return []
    return [Source("", filled.pop(0), len(saved)) if group else None for group in own]


def settings_for(groups: list[Any], members: list[Any], saved: list[Any]) -> list[Any]:
    """For each of an optimizer's groups: the saved one, or else itself."""
    if sources := _sources(members, saved):
        return [saved[one.group] if one else own for one, own in zip(sources, groups, strict=True)]
    return saved if len(saved) == len(groups) else groups


def compare_groups(
    plan: Plan,
    optimizer: Tracked,
    own: list[list[str]],
    saved: Any,
    ignored: Container[str],
    context: Context,
) -> None:
    owner = optimizer.name
    if sources := _sources(own, saved):
        context.sources[id(unwrapped(optimizer.value))] = sources
        saved = [saved[one.group] if one else {"params": []} for one in sources]
    if len(own) < len(saved):
        plan.differences.append(
            f"'{owner}' has {len(saved)} parameter groups in the checkpoint and {len(own)} "
            "here; if training added some, call add_param_group as it did, before the restore"
        )
    here = {name: index for index, group in enumerate(own) for name in group}
    there = {name: index for index, group in enumerate(saved) for name in group["params"]}
    for name in {} if here == there else here | there:
        if here.get(name) != there.get(name) and name not in ignored:
            plan.differences.append(
                f"'{owner}' has '{name}' in {_group_name(here.get(name))} here and in "
                f"{_group_name(there.get(name))} in the checkpoint"
            )


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def _is_usual(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= {"state", "param_groups"}


def _entries(skeleton: Any) -> Any:
    """Of a dict, whose keys are not always text."""
    if isinstance(skeleton, dict):
        return skeleton.items()
    return [(_tree.outline(key, "", "")[0], item) for key, item in skeleton[1:]]


def _group_name(index: int | None) -> str:
    return "no group" if index is None else f"group {index}"


def _with_those_inside(optimizer: Any) -> list[Any]:
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for one in value if type(value) in (list, tuple) else [value]:
                if isinstance(one, torch.optim.Optimizer) and one not in found:
                    found.append(one)
    return found


@dataclasses.dataclass
class _Hidden:
    value: Any


@contextlib.contextmanager
def _without_casts(optimizer: Any, converted: Container[str]) -> Iterator[None]:
    """Optimizer.load_state_dict casts all tensors to their parameter's type, which would round fp32
    moments of bf16 weights, and takes text for a sequence. So between its last hook and
    __setstate__ the values are hidden from it."""

    def hide_item(item: Any) -> Any:
        if type(item) is not dict:
            return _Hidden(item)
        return {
            key: value
            if (key == "step" or key in converted) and torch.is_tensor(value)
            else _Hidden(value)
            for key, value in item.items()
        }

    def hide(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
        return loaded | {"state": {key: hide_item(item) for key, item in loaded["state"].items()}}

    def show(values: dict[Any, Any], depth: int = 1) -> None:
        for key, value in values.items():
            if depth and type(value) is dict:
                show(value, 0)
            while isinstance(value, _Hidden):
                value = values[key] = value.value

    def set_state(original: Any, state: dict[str, Any]) -> None:
        show(state.get("state", {}))
        original(state)

    # A wrapper may have no hooks of its own.
    if "_optimizer_load_state_dict_pre_hooks" not in vars(optimizer):
        yield
        return
    vars(optimizer)["__setstate__"] = functools.partial(set_state, optimizer.__setstate__)
    try:
        with optimizer.register_load_state_dict_pre_hook(hide):
            yield
    finally:
        del vars(optimizer)["__setstate__"]
        show(optimizer.state)
