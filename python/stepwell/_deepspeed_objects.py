"""A DeepSpeed engine, which is saved as its module and as three more objects."""

from collections.abc import Container
from typing import Any

import torch

from . import _core, _torch_arrays, _tree
from ._boxes import How, Row
from ._deepspeed_checks import check_engine, not_alone, refuse_parts_of_engines, warn_of_other_bits
from ._deepspeed_optimizers import FlatOptimizer, WholeOptimizer
from ._deepspeed_partitions import (
    Master,
    held_of,
    inner_optimizer,
    is_a,
    is_accumulating,
    is_flat,
    is_wrapped,
    masters_of,
    shape_of,
)
from ._errors import InvalidError, UnsupportedError
from ._memory import Rows
from ._objects import Context, Tracked
from ._stored import OWN_NAMES, SKELETON, Plan
from ._torch_groups import Scheduler, optimizer_of
from ._torch_objects import Module, _Loading, _state_of
from ._torch_ranges import FlatRange
from ._torch_wrappers import plain_keys

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_ACCUMULATING = (
    "has gradients that no update has used yet, which a checkpoint cannot hold; make each step of "
    "the run a whole update, with an inner loop over engine.gradient_accumulation_steps()"
)


class Engine(Module):
    """The weights have their module's names. For a `model`, the parts "optimizer", "scheduler" and
    "engine" are stored as if they had been tracked so, and other layouts can go on from them."""

    def __init__(self, name: str, value: Any, how: How) -> None:
        super().__init__(name, value, how)
        check_engine(name, value)
        self._parts: dict[tuple[str, int], Tracked] = {}
        self._has_warned = False

    def kind(self) -> str:
        return type(self._root()).__name__

    def _root(self) -> torch.nn.Module:
        return Module(self.name, self.value.module, self.how)._root()

    def is_built(self, array: Any) -> bool:
        return isinstance(array, torch.nn.Parameter | FlatRange)

    def is_frozen(self) -> bool:
        # In fp16, the first steps only find the loss scale.
        return super().is_frozen() or 0 < self.value.skipped_steps == self.value.global_steps

    def has_begun(self) -> bool:
        """Saves in mid-update are refused. A loop that invites them is refused at its first step,
        but in fp32 without ZeRO, where earlier releases took such a loop."""
        if not is_accumulating(self.value):
            return bool(getattr(inner_optimizer(self.value), "state", True))
        if not is_wrapped(self.value) and not self._has_warned:
            self._has_warned = True
            _core.warn(f"a save or stop at such a step will fail: '{self.name}' {_ACCUMULATING}")
        return is_wrapped(self.value)

    def _renamed(self, wrapped: dict[str, Any], context: Context, stored: Container[str]) -> Any:
        root, names = self._root(), context.tensor_names
        parameters = dict(root.named_parameters(remove_duplicate=False))
        # A state_dict of the user's may give detached tensors.
        keys = plain_keys(root, list(parameters), stored)
        for key, parameter in zip(keys, parameters.values(), strict=True):
            names.setdefault(id(parameter), self.prefix + key)
        state = super()._renamed(wrapped, context, stored)
        if is_wrapped(self.value) and not is_flat(self.value):
            names.update(
                {id(one.array): names[id(one.parameter)] for one in masters_of(self.value)}
            )
        held = {id(one): held_of(one) for one in parameters.values() if hasattr(one, "ds_id")}
        if not held:
            return state
        buffers = dict(root.named_buffers(remove_duplicate=False))
        for (key, item), own in zip(list(state.items()), wrapped, strict=True):
            if (found := held.get(id(parameters.get(own, item)))) is not None:
                state[key] = found
            elif torch.is_tensor(item) and item.shape == (0,) and own not in buffers:
                raise UnsupportedError(
                    f"the state_dict of '{self.name}' gives '{key}' as a copy, which is empty "
                    "under ZeRO-3; let it give the parameter itself when keep_vars is set"
                )
        return state

    def _name_of(self, part: str, context: Context) -> str:
        is_free = self.name == "model" and part not in context.tracked
        return part if is_free else self._own_name_of(part)

    def _own_name_of(self, part: str) -> str:
        return f"{self.name}{OWN_NAMES}deepspeed/{part}"

    def _kinds(self, context: Context) -> dict[str, tuple[type[Tracked], Any]]:
        """Of its parts, but for those that are tracked by themselves."""
        engine, scheduler = self.value, self.value.lr_scheduler
        kinds: dict[str, tuple[type[Tracked], Any]] = {"engine": (Progress, engine)}
        tracked = set(map(id, context.tracked.values()))
        if (optimizer := inner_optimizer(engine)) is not None and id(optimizer) not in tracked:
            kinds["optimizer"] = FlatOptimizer if is_flat(engine) else WholeOptimizer, engine
        if scheduler is not None and id(scheduler) not in tracked:
            kinds["scheduler"] = Scheduler if optimizer_of(scheduler) else Tracked, scheduler
        return kinds

    def check(self, rows: Rows, context: Context) -> None:
        super().check(rows, context)
        if self.how.subset or self.how.on_resize is not None:
            raise InvalidError(f"track the engine '{self.name}' without Subset or PerRank")
        check_engine(self.name, self.value)
        if context.rank == 0:
            warn_of_other_bits(self.name, self.value)
        for name, value in context.tracked.items() if is_wrapped(self.value) else ():
            if value is inner_optimizer(self.value) or value is self.value.basic_optimizer:
                raise not_alone(name, "is the optimizer of a DeepSpeed engine")

    def _require_at_rest(self) -> None:
        if is_accumulating(self.value):
            raise InvalidError(f"'{self.name}' {_ACCUMULATING}")
        if getattr(self.value.optimizer, "offloaded_states", None):
            raise InvalidError(
                f"'{self.name}' has offloaded its states; call engine.reload_states() before the "
                "end of each step"
            )

    def describe(self, rows: Rows, context: Context) -> None:
        self._require_at_rest()
        self.describe_state(rows, context)
        for part, (kind, value) in self._kinds(context).items():
            key = self._name_of(part, context), id(value)
            if key not in self._parts:
                self._parts[key] = kind(key[0], value, How(allow_nan=self.how.allow_nan))
            self._parts[key].describe(rows, context)

    def plan_in_place(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        self._require_at_rest()
        if _kind_in(plan, self.name) == type(self.value).__name__:
            # Earlier releases saved an engine as any module, with "module." before each name.
            Module(self.name, self.value, self.how).plan_in_place(plan, saved, rank, context)
            plan.loads.append(lambda: _copy_weights(list(masters_of(self.value))))
            return
        self._plan_weights(plan, saved, rank, context)
        names = self._saved_parts(plan, context)
        if plan.model_only or "engine" not in names:
            plan.loads.append(lambda: _copy_weights(list(masters_of(self.value))))
        # A reader takes only the weights from a run without DeepSpeed.
        if not plan.model_only and (context.tracked or "engine" in names):
            self._plan_parts(plan, names, context)

    def _plan_weights(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not self.value.zero_optimization_partition_weights():
            super().plan_in_place(plan, saved, rank, context)
            return
        root = self._root()
        wrapped = _state_of(root)
        own = self._renamed(wrapped, context, saved if isinstance(saved, dict) else ())
        now, changed, begin = self.split(own), self.changed(plan, rank), len(plan.memory.rows)

        def is_new(name: str) -> bool:
            is_cut = isinstance(now.arrays.get(name), FlatRange)
            return not is_cut and (name in changed or "_extra_state" in name)

        def whole(state: dict[str, Any]) -> dict[str, Any]:
            return {key: item for key, item in state.items() if not isinstance(item, FlatRange)}

        state = self.plan_keys(plan, now, saved, rank, is_new, whole(now.arrays))
        if saved is not None and not plan.model_only:
            self._take_own_buffers(plan, begin, context)
        # Its load_state_dict would fail on the empty parameters.
        rest = whole(own)
        keys = [key for key, plain in zip(wrapped, own, strict=True) if plain in rest]
        loading = _Loading(self, root, {key: wrapped[key] for key in keys}, rest, plan.allow_change)
        plan.loads.append(lambda: loading.load(whole(state()), (), changed))
        # Small parameters stay gathered, with the values that they had.
        plan.loads.append(self.value.empty_partition_cache)

    def _saved_parts(self, plan: Plan, context: Context) -> dict[str, str]:
        """The names under which the checkpoint has them."""
        found = {}
        for part in "engine", "optimizer", "scheduler":
            for name in self._name_of(part, context), self._own_name_of(part):
                if name + SKELETON in plan.stored.named(None):
                    found[part] = name
        if "engine" in found and _kind_in(plan, found["engine"]) != Progress.KIND:
            del found["engine"]
        return found

    def _plan_parts(self, plan: Plan, names: dict[str, str], context: Context) -> None:
        for part, (kind, value) in self._kinds(context).items():
            if part not in names:
                if context.tracked and part != "engine":
                    plan.differences.append(f"the {part} of '{self.name}' is not in the checkpoint")
                continue
            tracked = kind(name := names[part], value, How(allow_nan=self.how.allow_nan))
            document = plan.stored.document(name, None) or {}
            plan.unwanted += (one for one in plan.stored.names_of(name) if OWN_NAMES in one)
            if part == "optimizer" and document["kind"] != tracked.kind():
                plan.differences.append(
                    f"'{name}' is {tracked.kind()} here and {document['kind']} in the checkpoint"
                )
            else:
                tracked.plan(plan, document["state"], None, context)


class Progress(Tracked):
    """An engine's counters, loss scale and master weights."""

    KIND = "DeepSpeedEngine's progress"

    def kind(self) -> str:
        return self.KIND

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        return {}

    def _loss_scaler(self) -> Any:
        """None unless the scale is dynamic."""
        wrapper = self.value.optimizer
        if config := getattr(wrapper, "loss_scale_config", None):
            return config if config.dynamic_loss_scale else None
        is_dynamic = getattr(wrapper, "dynamic_loss_scale", False)
        return getattr(wrapper, "loss_scaler", wrapper) if is_dynamic else None

    def _autocast_scaler(self) -> Any:
        own = getattr(self.value, "torch_autocast_z0_gradscaler", None)
        return own or getattr(self.value.optimizer, "torch_autocast_gradscaler", None)

    def state(self, context: Context) -> Any:
        engine, names = self.value, context.tensor_names
        state = {key: getattr(engine, key) for key in _COUNTERS}
        if scaler := self._loss_scaler():
            state["loss_scale"] = {key: getattr(scaler, key) for key in _LOSS_SCALE}
        if scaler := self._autocast_scaler():
            state["autocast_scaler"] = scaler.state_dict()
        return state | {"master": {names[id(m.parameter)]: m.array for m in masters_of(engine)}}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        stored, targets, others = plan.stored.named(None), {}, []
        plan.unwanted += plan.stored.names_of(self.name)
        for master in masters_of(self.value):
            name = context.tensor_names[id(master.parameter)]
            own, shape = f"{self.prefix}master.{name}", shape_of(master.parameter)
            types = (
                _torch_arrays.stored_type(master.values),
                _torch_arrays.stored_type(master.weight),
            )
            # A master goes with its weight, which may be left out as a change.
            if own not in stored or name not in stored or stored[name][1:3] != (types[1], shape):
                others.append(master)
                continue
            targets[own] = master.array
            if stored[own][1] != types[0]:  # the library reports that
                others.append(master)
        plan.loads.append(plan.memory.fill(targets, self.how))
        plan.loads.append(lambda: _copy_weights(others))
        plan.loads.append(lambda: self.load(saved))

    def load(self, state: Any) -> None:
        engine = self.value
        for key in _COUNTERS:
            setattr(engine, key, state[key])
        # It tells the end of an update by this count, and updates may now be of another length.
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        if scaler := self._loss_scaler():
            for key, value in state.get("loss_scale", {}).items():
                setattr(scaler, key, value)
        if (scaler := self._autocast_scaler()) and state.get("autocast_scaler"):
            scaler.load_state_dict(state["autocast_scaler"])


def _kind_in(plan: Plan, name: str) -> object:
    return (plan.stored.document(name, None) or {}).get("kind")


def _copy_weights(masters: list[Master]) -> None:
    """Into their masters, from which the next step makes the weights anew."""
    for master in masters:
        master.values.copy_(master.weight)


def class_for(name: str, value: object) -> type[Tracked] | None:
    if is_a(value, "DeepSpeedEngine"):
        return Engine
    refuse_parts_of_engines(name, value)
    return None
