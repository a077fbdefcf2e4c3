"""Shares an optimizer's work and state among the ranks of a job that trains by lanes."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _core, _tree
from ._boxes import Row
from ._errors import InvalidError
from ._lanes_buffers import Layout, Slot
from ._memory import Rows
from ._objects import Context, Tracked
from ._run import Run
from ._stored import Plan
from ._torch_groups import Regrouped

_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905

# By optimizer. They outlive a run, until another one shares it.
_hooks: weakref.WeakKeyDictionary[object, list[Any]] = weakref.WeakKeyDictionary()


class SharedOptimizer:
    """Each parameter has an owner, which alone updates it and holds its state.

    Parameters are not cut, so the optimizer's kernels see the tensors that they would see anyway,
    and give the same bits. The other ranks step an empty tensor in the parameter's place, which
    keeps its counters, and the form of its state, the same on all.
    """

    def __init__(self, run: Run, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        kind = type(optimizer)
        if kind not in [getattr(torch.optim, name) for name in _ELEMENTWISE]:
            raise InvalidError(
                f"shared_optimizer cannot be a {kind.__module__}.{kind.__name__}; leave the option "
                f"out, or use one of torch.optim's {', '.join(_ELEMENTWISE)}"
            )
        if run._options["elastic"]:
            raise InvalidError(
                "shared_optimizer does not go with elastic=True, as a lost rank would take its "
                "share of the state along; leave one out, or use `in_memory` in place of `elastic`"
            )
        if layout.gpu >= 0:
            raise InvalidError(
                "shared_optimizer is for a model on CPUs; on GPUs, leave it out or use FSDP2"
            )
        self._run, self._optimizer, self._layout = run, optimizer, layout
        self.rank = run.rank
        self.owners: dict[torch.Tensor, int] = {}
        self.is_tracker_reading = False
        self._slots: list[Slot] = []
        self._swaps: list[tuple[list[torch.Tensor], int, torch.Tensor]] = []
        self._spreads = self._has_warned = False

    def start(self) -> None:
        """Once the run has all its objects."""
        objects = self._run._tracker.objects
        optimizer: Any = self._optimizer
        uncompiled: Any = torch.compiler.disable
        own = [tracked for tracked in objects.values() if tracked.value is optimizer]
        if [(type(one), one.how.on_resize) for one in own] != [(Regrouped, None)]:
            raise InvalidError(
                "track the shared_optimizer once, by itself, as in run.track(optimizer=optimizer)"
            )
        others = [
            one.value for one in objects.values() if one.is_torch_optimizer and one not in own
        ]
        self._deal(_parameters_of(optimizer).difference(*map(_parameters_of, others)))
        self.trim()
        objects[own[0].name] = _SharedState(own[0], self)
        for hook in _hooks.pop(optimizer, ()):
            hook.remove()
        _hooks[optimizer] = [
            optimizer.register_step_pre_hook(uncompiled(self._before_step)),
            after := optimizer.register_step_post_hook(uncompiled(self._after_step)),
            optimizer.register_state_dict_pre_hook(self._before_state_dict),
        ]
        # The program's hooks are to see the real parameters, and all new weights.
        optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)

    def _deal(self, parameters: set[torch.Tensor]) -> None:
        """Largest first, each to the rank with the least. All ranks update what is left out."""
        slots = self._layout.slots
        apart = parameters - _overlapping([slot.parameter for slot in slots])
        self._slots = [
            slot
            for slot in sorted(slots, key=lambda slot: -slot.size)
            if slot.parameter in apart and slot.size > 1 and slot.fits(slot.parameter)
        ]
        loads = [0] * self._run.ranks
        for slot in self._slots:
            self.owners[slot.parameter] = owner = loads.index(min(loads))
            loads[owner] += slot.size

    def trim(self) -> None:
        """Drops what a new or loaded optimizer holds for other ranks."""
        for parameter, owner in self.owners.items():
            state = self._optimizer.state.get(parameter, {})
            for key, value in state.items() if owner != self.rank else ():
                if torch.is_tensor(value) and value.shape == parameter.shape:
                    state[key] = value.new_empty(0)

    def _require_state(self, rank: int | None) -> None:
        """That of the parameters of `rank`, or else of all."""
        for parameter, owner in self.owners.items():
            values = self._optimizer.state.get(parameter, {}).values()
            if rank in (owner, None) and any(getattr(one, "shape", 0) == (0,) for one in values):
                raise InvalidError(
                    "this optimizer has only one rank's share of its state, as it was a "
                    "shared_optimizer; load all of it from a checkpoint of that run"
                )

    def _before_step(self, optimizer: Any, arguments: Any, keywords: Any) -> None:
        self._swap_back()
        self._spreads = False
        if self._run._finished:
            self._require_state(None)
            return
        if any(one is not None for one in (*arguments[1:], *keywords.values())):
            raise InvalidError("a shared_optimizer takes no closure; step it after the lanes")
        if not all(slot.fits(slot.parameter) for slot in self._slots):
            raise InvalidError("with shared_optimizer, set the memory format before making Lanes")
        self.trim()
        self._require_state(self.rank)
        self._spreads = any(parameter.grad is not None for parameter in self.owners)
        for members in (group["params"] for group in optimizer.param_groups):
            for index, parameter in enumerate(members):
                if self.owners.get(parameter, self.rank) != self.rank:
                    empty = parameter.detach().new_empty(0)
                    empty.grad = None if parameter.grad is None else empty.clone()
                    self._swaps.append((members, index, parameter))
                    self._put(members, index, empty)

    def _put(self, members: list[torch.Tensor], index: int, tensor: torch.Tensor) -> None:
        state = self._optimizer.state
        if members[index] in state:
            state[tensor] = state.pop(members[index])
        members[index] = tensor

    def _swap_back(self) -> None:
        while self._swaps:
            self._put(*self._swaps.pop())

    def _after_step(self, *_: object) -> None:
        self._swap_back()
        if not self._spreads:
            return
        # The new weights travel through the gradients' memory.
        for parameter in self.owners:
            parameter.grad = None
        pieces = [
            (owner, slot.begin, parameter.data_ptr(), parameter.nbytes)
            for slot, (parameter, owner) in zip(self._slots, self.owners.items(), strict=True)
        ]
        self._run._started().spread(pieces if self._run.ranks > 1 else [])
        others = [parameter for parameter, owner in self.owners.items() if owner != self.rank]
        torch.autograd.graph.increment_version(others)

    def _before_state_dict(self, _: object) -> None:
        if not (self.is_tracker_reading or self._has_warned) and any(self.owners.values()):
            self._has_warned = True
            _core.warn(
                "the state_dict() of a shared_optimizer has only this rank's share of the state; "
                "the run's checkpoints have all of it"
            )


class _SharedState(Regrouped):
    """Saved as any optimizer is: a tensor is one box, which only its parameter's owner holds."""

    def __init__(self, tracked: Tracked, shared: SharedOptimizer) -> None:
        super().__init__(tracked.name, tracked.value, tracked.how)
        self._shared = shared

    def state(self, context: Context) -> Any:
        self._shared.is_tracker_reading = True
        state = super().state(context)
        self._shared.is_tracker_reading = False
        # Ranks compare the order too, which stepping the empty tensors has changed.
        entries = state["state"]
        ordered = {name: entries[name] for name in self._parameters(context) if name in entries}
        return state | {"state": ordered | entries}

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        begin = len(rows.rows)
        super().add_arrays(rows, arrays, context)
        self._make_parts(rows.rows, begin, self._parameters(context))

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        # A rank's notes may serve any other's restore. Without forms, state follows its parameter.
        return {key: note for key, note in super().notes(split, rows).items() if key != "forms"}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        super().plan(plan, saved, rank, context)
        plan.loads.append(self._shared.trim)

    def _plan_state(
        self, plan: Plan, memory: Rows, saved: Any, rank: int | None, wanted: Mapping[str, Any]
    ) -> Callable[[], dict[str, Any]]:
        # What is not read into takes no memory.
        begin = len(memory.rows)
        state = super()._plan_state(plan, memory, saved, rank, wanted)
        self._make_parts(memory.rows, begin, wanted)
        return state

    def _make_parts(self, rows: list[Row], begin: int, parameters: Mapping[str, Any]) -> None:
        for index, (name, address, dtype, shape, gpu, how) in enumerate(rows[begin:], begin):
            key = name.removeprefix(f"{self.prefix}state.").rpartition(".")[0]
            parameter: Any = parameters.get(key)
            owner = self._shared.owners.get(parameter)
            if owner is None or shape not in (parameter.shape, (0,)):
                continue
            origin = (0,) * parameter.dim()
            part = how._replace(part=(parameter.shape, origin, True))
            if owner != self._shared.rank:
                address, shape = 0, origin
            rows[index] = name, address, dtype, shape, gpu, part


def _parameters_of(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _overlapping(tensors: list[torch.Tensor]) -> set[torch.Tensor]:
    """Those in one storage with another, unless they lie side by side there."""
    found: set[torch.Tensor] = set()
    in_order = sorted(tensors, key=torch.Tensor.data_ptr)
    for _, group in itertools.groupby(in_order, lambda one: one.untyped_storage().data_ptr()):
        members = list(group)
        if any(a.data_ptr() + a.nbytes > b.data_ptr() for a, b in itertools.pairwise(members)):
            found.update(members)
    return found
