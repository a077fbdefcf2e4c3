"""PyTorch's modules."""

import functools
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parallel import DistributedDataParallel

from . import _core, _torch_arrays
from ._errors import MismatchError
from ._memory import Rows
from ._objects import RANKS_OWN, Context, Generator, Tracked
from ._stored import Plan
from ._torch_groups import Regrouped, Scheduler, optimizer_of
from ._torch_optimizers import Partitioned, unwrapped
from ._torch_wrappers import inner_name, locate, plain_keys, with_plain_prefixes

_EXTRA_STATE = "_extra_state"
_FSDP2 = "torch.distributed.fsdp._fully_shard."
# These differ only for the checkpoints of PyTorch 0.4.
_USUAL_LOADS = {one._load_from_state_dict for one in (torch.nn.Module, _NormBase, _InstanceNorm)}


class Module(Tracked):
    """Saved under the names that it has without wrappers.

    Parameters and buffers are read straight into their memory, unless the user's code gets to see
    them on their way in. That code is given new tensors, of the shapes that were saved.
    """

    order = 0
    holds_weights = True

    def has_fixed_keys(self) -> bool:
        return True

    def is_frozen(self) -> bool:
        trained = (parameter.requires_grad for parameter in self.value.parameters())
        return next(trained, True) is False and not any(trained)

    def is_built(self, array: Any) -> bool:
        return isinstance(array, torch.nn.Parameter)

    def check(self, rows: Rows, context: Context) -> None:
        for module in self.value.modules():  # parameters() would hash each tensor in Python
            context.parameters.update(map(id, module._parameters.values()))

    def _root(self) -> torch.nn.Module:
        """The outermost module that has a say, since a wrapper skips its load_state_dict."""
        module: torch.nn.Module = self.value
        while (inner := inner_name(module)) and not _has_a_say(module):
            module = getattr(module, inner)
        return module

    def state(self, context: Context) -> Any:
        return self._renamed(_state_of(self._root()), context, ())

    def _renamed(self, wrapped: dict[str, Any], context: Context, stored: Container[str]) -> Any:
        keys = plain_keys(self._root(), list(wrapped), stored)
        names = [self.prefix + key for key in keys] if self.prefix else keys
        # Backwards, so that a tied tensor ends up with its first name.
        ids = map(id, reversed(wrapped.values()))
        context.tensor_names.update(zip(ids, reversed(names), strict=True))
        return dict(zip(keys, wrapped.values(), strict=True))

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        begin = len(rows.rows)
        rows.add(arrays, self.how, tie=True)
        if context.ranks == 1 or self.how.on_resize is not None:
            return
        if set(map(type, arrays.values())) <= {torch.nn.Parameter}:
            return
        # Ranks update buffers, such as BatchNorm's, from their own samples. The model has rank 0's.
        buffers = {_identity(buffer) for buffer in self.value.buffers()}
        names = {name for name, array in arrays.items() if _identity(array) in buffers}
        changed = rows.let_first_rank_save(begin, names, context.rank)
        if not self._broadcasts_buffers():
            own = RANKS_OWN._replace(allow_nan=self.how.allow_nan)
            rows.rows += [
                (self._own_name(row[0]), *row[1:5], own._replace(subset=row[5].subset))
                for row in changed
            ]

    def _own_name(self, name: str) -> str:
        return f"{self.name}/@own/{name.removeprefix(self.prefix)}"

    def _broadcasts_buffers(self) -> bool:
        module = self.value
        while inner := inner_name(module):
            if isinstance(module, DistributedDataParallel):
                return bool(module.broadcast_buffers)
            module = getattr(module, inner)
        return False

    def plan_start(self, plan: Plan, context: Context) -> None:
        document = plan.stored.document(self.name, None)
        self.plan_in_place(plan, document and document["state"], None, context)

    def plan_in_place(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        root, stored = self._root(), plan.stored.named(rank)
        wrapped = _state_of(root)
        own = self._renamed(wrapped, context, saved if isinstance(saved, dict) else ())
        now, changed = self.split(own), self.changed(plan, rank)
        custom = _custom_prefixes(root, self.prefix)

        def is_new(name: str) -> bool:
            if name in changed or (_EXTRA_STATE in name and _EXTRA_STATE in re.split("[./]", name)):
                return True
            if not (custom and name.startswith(custom)):
                return False
            # load_state_dict would round it without a word.
            array = now.arrays.get(name)
            typed = self.is_built(array) and name in stored
            return not typed or _torch_arrays.stored_type(array) == stored[name][1]

        # A GPU need not have room for the weights twice.
        like = now.arrays
        if custom:
            like = {n: one for n, one in like.items() if not _fits_on_gpu(one, stored.get(n))}
        begin = len(plan.memory.rows)
        state = self.plan_keys(plan, now, saved, rank, is_new, like)
        if saved is not None and not plan.model_only:
            self._take_own_buffers(plan, begin, context)
        loading = _Loading(self, root, wrapped, own, plan.allow_change)
        plan.loads.append(lambda: loading.load(state(), custom, changed))

    def _take_own_buffers(self, plan: Plan, begin: int, context: Context) -> None:
        if context.rank == 0 or context.ranks != plan.stored.ranks:
            return
        rows, stored = plan.memory.rows, plan.stored.named(context.rank)
        for index, row in enumerate(rows[begin:], begin):
            if self._own_name(row[0]) in stored:
                rows[index] = (self._own_name(row[0]), *row[1:5], RANKS_OWN)
                plan.unwanted.append(row[0])


class _Loading:
    """Hands a module its state. `wrapped` and `own` are what it had, with and without wrappers."""

    def __init__(
        self, tracked: Module, root: torch.nn.Module, wrapped: Any, own: Any, allow_change: bool
    ) -> None:
        self._name, self._prefix = tracked.name, tracked.prefix
        self._root, self._wrapped, self._own = root, wrapped, own
        self._allow_change = allow_change

    def load(self, state: dict[str, Any], custom: tuple[str, ...], changed: set[str]) -> None:
        own = self._own
        moved = [key for key in own | state if state.get(key) is not own.get(key)]
        self._replace(state, (key for key in moved if not (self._prefix + key).startswith(custom)))
        # load_state_dict takes time in the square of a wide model's size.
        if not custom and _is_filled(self._root, state, in_place=not moved):
            return
        unfit = [key for key in moved if _shape(state, key) != _shape(own, key)]
        try:
            self._hand_over(state)
        except RuntimeError as error:
            if not unfit:
                raise
            # The module does not resize these by itself.
            self._replace(state, (key for key in unfit if self._prefix + key in changed))
            unfit = [key for key in unfit if self._prefix + key not in changed]
            self._leave_out(state, unfit, error)
            self._hand_over(state)

    def _leave_out(self, state: dict[str, Any], keys: list[str], error: RuntimeError) -> None:
        names = ", ".join(f"'{self._prefix}{key}'" for key in keys[:30])
        if keys and not self._allow_change:
            raise MismatchError(
                f"'{self._name}' differs from the checkpoint in {names}, and its own loading does "
                f"not make up for it: {error}\nPass allow_change=True to load what does fit."
            ) from None
        if keys:
            _core.warn(f"not loaded, as the change is allowed: {names}")
        for key in keys:
            state.pop(key, None)
            state.update({key: self._own[key]} if key in self._own else {})

    def _replace(self, state: dict[str, Any], keys: Iterable[str]) -> None:
        """Parameters and buffers that training has reshaped, and buffers that came or went."""
        for key in keys:
            module, name, new = locate(self._root, key)[0], key.rpartition(".")[2], state.get(key)
            if module is None or name == _EXTRA_STATE or not isinstance(new, torch.Tensor | None):
                continue
            old = module._parameters.get(name, module._buffers.get(name))
            if old is None and new is not None and key not in self._own:
                device = next((one.device for one in self._root.parameters()), new.device)
                state[key] = new = new.to(device)
            elif old is None:
                continue
            elif new is not None and self._own.get(key) is not old:
                new = old.new_empty(new.shape)  # what state_dict gave is not the tensor itself
            if name not in module._parameters:
                vars(module).pop(name, None)
                module._non_persistent_buffers_set.discard(name)
                module._buffers[name] = new
            elif old is not None and new is not None:
                _torch_arrays.replace(old, new)
                state[key] = old if new is state[key] else state[key]

    def _hand_over(self, state: dict[str, Any]) -> None:
        root, keys = self._root, dict(zip(self._own, self._wrapped, strict=True))
        loaded: Any = OrderedDict(
            (keys.get(key) or locate(root, key)[1], value) for key, value in state.items()
        )
        loaded._metadata = getattr(self._wrapped, "_metadata", None)
        if _overrides(root, "load_state_dict") or state.keys() != keys.keys():
            root.load_state_dict(loaded)
            return
        # Its state_dict may leave out what is frozen, or add what is only for show.
        result = root.load_state_dict(loaded, strict=False)
        if result.missing_keys and result.unexpected_keys:
            raise MismatchError(
                f"'{self._name}' does not take back what its state_dict gives: it has no use for "
                f"'{result.unexpected_keys[0]}' and misses '{result.missing_keys[0]}'; give it a "
                "load_state_dict that undoes the renaming"
            )


def _state_of(module: torch.nn.Module) -> dict[str, Any]:
    if _overrides(module, "state_dict"):
        try:
            inspect.signature(module.state_dict).bind(keep_vars=True)
        except TypeError:
            return module.state_dict()
    return module.state_dict(keep_vars=True)


def _shape(state: dict[str, Any], key: str) -> object:
    return key in state and getattr(state[key], "shape", None)


def _identity(array: Any) -> object:
    """The same for a tensor and its detach()."""
    plain = type(array) is torch.Tensor and array.layout is torch.strided and array.numel()
    return (array.data_ptr(), array.shape) if plain else id(array)


def _fits_on_gpu(array: Any, stored: Any) -> bool:
    return (
        type(array) is torch.nn.Parameter and array.is_cuda and stored and stored[2] == array.shape
    )


def _overrides(module: torch.nn.Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(
        torch.nn.Module, method
    )


def _any_but(package: str, *hooks: dict[int, Any]) -> bool:
    modules = (getattr(hook, "__module__", None) or "" for one in hooks for hook in one.values())
    return any(not name.startswith(package) for name in modules)


def _has_a_say(wrapper: torch.nn.Module) -> bool:
    methods = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
    return (
        len(wrapper._parameters) + len(wrapper._buffers) + len(wrapper._modules) > 1
        or any(map(functools.partial(_overrides, wrapper), methods))
        or _any_but(
            "torch.distributed.algorithms._checkpoint.",
            wrapper._state_dict_pre_hooks,
            wrapper._state_dict_hooks,
            wrapper._load_state_dict_pre_hooks,
            wrapper._load_state_dict_post_hooks,
        )
    )


def _sees_values(module: torch.nn.Module) -> bool:
    """Whether code of the user's is given the state of this module and of those in it."""
    hooks = module._load_state_dict_pre_hooks
    return (
        type(module)._load_from_state_dict not in _USUAL_LOADS
        or "_load_from_state_dict" in vars(module)
        # Those of FSDP and activation checkpointing look at no value.
        or bool(hooks and _any_but("torch.distributed.", hooks))
    )


def _custom_prefixes(root: torch.nn.Module, prefix: str) -> tuple[str, ...]:
    if _overrides(root, "load_state_dict"):
        return (prefix,)
    if not any(map(_sees_values, root.modules())):
        return ()
    return tuple({own for own, module in with_plain_prefixes(root, prefix) if _sees_values(module)})


def _is_filled(root: torch.nn.Module, state: dict[str, Any], in_place: bool) -> bool:
    """Whether load_state_dict would only copy each tensor onto itself."""
    live: set[int] = set()
    for module in root.modules():
        hooks = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
        # FSDP2's reshard, as state_dict has done already, and take note of replaced tensors.
        if any(hooks) and (not in_place or _any_but(_FSDP2, *hooks)):
            return False
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
            return False
        live.update(map(id, module._parameters.values()), map(id, module._buffers.values()))
    return live.issuperset(map(id, state.values()))


def class_for(name: str, value: object) -> type[Tracked] | None:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if isinstance(value, torch.optim.Optimizer):
        return Partitioned if isinstance(unwrapped(value), zero) else Regrouped
    if isinstance(value, torch.nn.Module):
        return Module
    if optimizer_of(value) is not None:
        return Scheduler
    return Generator if isinstance(value, torch.Generator) else None
