"""PyTorch's modules and optimizers."""

from collections import OrderedDict
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from . import _tree
from ._memory import Rows
from ._objects import RESIZE_RULES, Context, Generator, Tracked
from ._stored import Plan

_COMPILED = "_orig_mod"


def _inner_name(module: torch.nn.Module) -> str | None:
    """Of the module that `module` merely wraps."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return "module"
    return _COMPILED if _COMPILED in module._modules else None


def _without_wrappers(root: torch.nn.Module, key: str) -> str:
    kept = []
    module: torch.nn.Module | None = root
    for word in key.split("."):
        if module is None or word != _inner_name(module):
            kept.append(word)
        module = None if module is None else module._modules.get(word)
    return ".".join(kept)


class Module(Tracked):
    """Saved under the names that it has without DDP and torch.compile."""

    order = 0
    holds_weights = True

    def has_fixed_keys(self) -> bool:
        return True

    def state(self, context: Context) -> Any:
        state = self._renamed(self.value.state_dict(keep_vars=True))
        names = [self.prefix + key for key in state] if self.prefix else list(state)
        # Backwards, so that a tied tensor ends up with its first name.
        context.tensor_names.update(
            zip(map(id, reversed(state.values())), reversed(names), strict=True)
        )
        return state

    def _renamed(self, state: dict[str, Any]) -> dict[str, Any]:
        root: torch.nn.Module = self.value
        outer = ""
        while inner := _inner_name(root):
            root, outer = getattr(root, inner), f"{outer}{inner}."
        if outer:
            state = {key.removeprefix(outer): value for key, value in state.items()}
        keys = "\n".join(state)
        if "module." in keys or _COMPILED in keys:
            state = {_without_wrappers(root, key): value for key, value in state.items()}
        return state

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        begin = len(rows.rows)
        rows.add(arrays, self.how, tie=True)
        if context.ranks == 1 or self.how.on_resize is not None:
            return
        if set(map(type, arrays.values())) <= {torch.nn.Parameter}:
            return
        # Ranks update buffers, such as BatchNorm's, from their own samples. The model has rank 0's.
        buffers = set(map(id, self.value.buffers()))
        own = self.how._replace(in_model=False, on_resize=RESIZE_RULES.index("keep_own"))
        names = {name for name, array in arrays.items() if id(array) in buffers}
        changed = rows.let_first_rank_save(begin, names, context.rank)
        if not self._broadcasts_buffers():
            rows.rows += [(self._own_name(row[0]), *row[1:5], own) for row in changed]

    def _own_name(self, name: str) -> str:
        return f"{self.name}/@own/{name.removeprefix(self.prefix)}"

    def _broadcasts_buffers(self) -> bool:
        module = self.value
        while inner := _inner_name(module):
            if isinstance(module, DistributedDataParallel):
                return bool(module.broadcast_buffers)
            module = getattr(module, inner)
        return False

    def plan_in_place(self, plan: Plan, saved: Any, context: Context) -> None:
        rows = plan.memory.rows
        begin = len(rows)
        super().plan_in_place(plan, saved, context)
        if context.rank == 0 or context.ranks != plan.stored.ranks or saved is None:
            return
        stored = plan.stored.named(context.rank)
        own = self.how._replace(in_model=False, on_resize=RESIZE_RULES.index("keep_own"))
        for index in range(begin, len(rows)):
            name, address, dtype, shape, gpu, _ = rows[index]
            if self._own_name(name) in stored:
                rows[index] = (self._own_name(name), address, dtype, shape, gpu, own)
                plan.unwanted.append(name)

    def load(self, state: Any) -> None:
        # load_state_dict takes time in the square of a wide model's size, and plain parameters and
        # buffers are filled already.
        live: set[int] = set()
        hooked = False
        for module in self.value.modules():
            live.update(map(id, module._parameters.values()), map(id, module._buffers.values()))
            hooked = (
                hooked or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
            )
        if not hooked and live.issuperset(map(id, state.values())):
            return
        wrapped = self.value.state_dict(keep_vars=True)
        loaded: Any = OrderedDict(zip(wrapped, map(state.get, self._renamed(wrapped)), strict=True))
        loaded._metadata = getattr(wrapped, "_metadata", None)
        self.value.load_state_dict(loaded)


class Optimizer(Tracked):
    """Saved by the names of its parameters. A new one gets its state without a dummy step."""

    needs_same_class = True

    def kind(self) -> str:
        # Accelerate and Lightning wrap the real one.
        return type(getattr(self.value, "optimizer", self.value)).__name__

    def has_fixed_keys(self) -> bool:
        return False

    def _parameters(self, context: Context) -> dict[str, torch.Tensor]:
        """In the order of the numbers that state_dict gives them."""
        every = (tensor for group in self.value.param_groups for tensor in group["params"])
        return {
            context.tensor_names.get(id(tensor)) or str(number): tensor
            for number, tensor in enumerate(every)
        }

    def state(self, context: Context) -> Any:
        state = self.value.state_dict()
        names = dict(enumerate(self._parameters(context)))
        return state | {
            "state": {names.get(key, key): item for key, item in state["state"].items()},
            "param_groups": [
                group | {"params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        parameters = self._parameters(context)
        targets = {}
        like = None

        def supply(name: str, tag: str) -> Any:
            targets[name] = plan.stored.allocate(name, rank, tag, like)
            return targets[name]

        rest = {key: item for key, item in saved.items() if key != "state"}
        state = _tree.join(rest, self.name, self.prefix, supply)
        numbers = {name: number for number, name in enumerate(parameters)}
        saved_names = {name for group in state["param_groups"] for name in group["params"]}
        state["param_groups"] = self._fit_groups(plan, state["param_groups"], list(parameters))
        state["state"] = {}
        stored, prefix = plan.stored.named(rank), f"{self.prefix}state."
        entries = saved["state"].items() if isinstance(saved["state"], dict) else saved["state"][1:]
        for key, item in entries:
            like = parameters.get(key)
            if key not in saved_names:  # some optimizers keep their own counters here
                state["state"][key] = _tree.join_item(key, item, prefix, supply)
            # The state of a parameter that is gone or reshaped shows as only in the checkpoint.
            elif like is not None and (key not in stored or stored[key][2] == like.shape):
                state["state"][numbers[key]] = _tree.join_item(key, item, prefix, supply)
        plan.loads.append(plan.memory.fill(targets, self.how))
        plan.loads.append(lambda: self._load(state, list(parameters.values())))

    def _fit_groups(
        self, plan: Plan, saved: list[dict[str, Any]], names: list[str]
    ) -> list[dict[str, Any]]:
        groups = []
        here: dict[str, int] = {}
        for index, group in enumerate(self.value.param_groups):
            numbers = range(len(here), len(here) + len(group["params"]))
            here.update((names[number], index) for number in numbers)
            settings = saved[index] if len(saved) == len(self.value.param_groups) else group
            groups.append(settings | {"params": list(numbers)})
        there = {name: index for index, group in enumerate(saved) for name in group["params"]}
        for name in {} if here == there else here | there:
            if here.get(name) != there.get(name):
                plan.differences.append(
                    f"'{self.name}' has '{name}' in {_group_name(here.get(name))} here and in "
                    f"{_group_name(there.get(name))} in the checkpoint"
                )
        return groups

    def _load(self, state: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        self.value.load_state_dict(state)
        # It casts state to its parameter's type, which would round fp32 moments of bf16 weights.
        for number, saved in state["state"].items():
            loaded = self.value.state[parameters[number] if isinstance(number, int) else number]
            for key, tensor in saved.items() if isinstance(saved, dict) else ():
                cast = loaded.get(key)
                if torch.is_tensor(cast) and torch.is_tensor(tensor) and cast.dtype != tensor.dtype:
                    loaded[key] = tensor.to(cast.device)


def class_for(name: str, value: object) -> type[Tracked] | None:
    kinds = {torch.nn.Module: Module, torch.optim.Optimizer: Optimizer, torch.Generator: Generator}
    return next((kind for base, kind in kinds.items() if isinstance(value, base)), None)


def _group_name(index: int | None) -> str:
    return "no group" if index is None else f"group {index}"
