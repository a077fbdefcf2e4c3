"""What Accelerate adds to PyTorch's objects."""

import functools
import math
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR

from . import _core, _tree
from ._accelerate_data import has_own_state
from ._accelerate_loader import Loader, StatefulLoader
from ._boxes import Row
from ._deepspeed_checks import not_alone
from ._deepspeed_partitions import is_a
from ._errors import InvalidError, UnsupportedError
from ._memory import Rows
from ._objects import Context, Tracked
from ._stored import Plan
from ._torch_groups import Scheduler, optimizer_of

_STEPS_SAMPLED = [2**power for power in range(24)]


class State(Tracked):
    """The Accelerator's own: the scaler, and what register_for_checkpointing was given."""

    needs_same_class = True

    def check(self, rows: Rows, context: Context) -> None:
        accelerator = self.value
        kind = accelerator.distributed_type
        if kind in ("MEGATRON_LM", "XLA") or (kind == "FSDP" and not accelerator.is_fsdp2):
            mode = {"FSDP": "FSDP1", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}[kind]
            raise UnsupportedError(
                f"'{self.name}' trains with {mode}, whose state stepwell cannot save; use DDP, "
                "DeepSpeed's ZeRO, or FSDP with fsdp_version=2"
            )
        if accelerator.num_processes != context.ranks:
            raise InvalidError(
                f"the job has {context.ranks} ranks, but '{self.name}' sees "
                f"{accelerator.num_processes}; call stepwell.torch.init_process_group() before "
                "making the Accelerator"
            )
        tracked = set(map(id, context.tracked.values()))
        schedulers = [one for one in accelerator._schedulers if type(one) is AcceleratedScheduler]
        # DeepSpeed's engine brings its optimizer.
        trained = accelerator._models if kind == "DEEPSPEED" else accelerator._optimizers
        for one in *trained, *schedulers:
            if id(one) not in tracked:
                raise InvalidError(
                    f"'{self.name}' has prepared an {type(one).__name__} that is not tracked, and "
                    "does not save it; track what prepare() returned, as in run.track(model=model, "
                    "optimizer=optimizer, scheduler=scheduler, loader=loader, accelerator=...)"
                )

    def state(self, context: Context) -> Any:
        scaler = self.value.scaler
        return {
            "step": self.value.step % self.value.gradient_accumulation_steps,
            "scaler": scaler and scaler.state_dict(),
            "registered": [one.state_dict() for one in self.value._custom_objects],
        }

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        here, there = len(self.value._custom_objects), len(saved["registered"]) - 1
        if here != there:
            plan.differences.append(
                f"'{self.name}' has {here} objects registered for checkpointing here and {there} "
                "in the checkpoint"
            )
        super().plan(plan, saved, rank, context)

    def load(self, state: Any) -> None:
        self.value.step = state["step"]
        if self.value.scaler and state["scaler"]:
            self.value.scaler.load_state_dict(state["scaler"])
        for one, saved in zip(self.value._custom_objects, state["registered"], strict=False):
            one.load_state_dict(saved)


class EnginesOptimizer(Tracked):
    """What `prepare` returns under DeepSpeed. The engine saves it, so that one loop serves all."""

    def members(self) -> list[Tracked]:
        return []

    def describe(self, rows: Rows, context: Context) -> None:
        pass

    def check(self, rows: Rows, context: Context) -> None:
        engines = (one for one in context.tracked.values() if is_a(one, "DeepSpeedEngine"))
        if not any(engine.optimizer is self.value.optimizer for engine in engines):
            raise not_alone(self.name, "is the optimizer of a DeepSpeed engine")


class PacedScheduler(Scheduler):
    """Accelerate steps a scheduler once for each rank, so a resize would change its pace.

    It keeps the pace that it had. But a LambdaLR's schedule is the script's and not the
    checkpoint's, and if the script has stretched that to the new rank count, its count follows.
    """

    _pace: int | None = None  # its steps for each of the optimizer's, if they are not the usual

    @functools.cached_property
    def _usual_pace(self) -> int:
        by_rank = self.value.step_with_optimizer and not self.value.split_batches
        return int(PartialState().num_processes) if by_rank else 1

    @functools.cached_property
    def _factors(self) -> list[float] | None:
        return _factors(self.value.scheduler, self._pace or self._usual_pace)

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        paces = {"pace": self._pace or self._usual_pace, "usual_pace": self._usual_pace}
        return super().notes(split, rows) | paces | {"factors": self._factors}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        super().plan(plan, saved, rank, context)
        notes, usual = plan.stored.notes(self.name, rank), self._usual_pace
        if "pace" not in notes:
            if context.rank == 0 and plan.stored.ranks != context.ranks and usual > 1:
                _core.warn(f"Accelerate steps '{self.name}' once a rank, so its pace changes")
            return
        pace, stretched = notes["pace"], False
        if notes["factors"] and notes["usual_pace"] != usual:
            kept, anew = (
                _distance(_factors(self.value.scheduler, one), notes["factors"])
                for one in (pace, usual)
            )
            stretched = anew < kept and isinstance(self.value.scheduler, LambdaLR)
            if (anew if stretched else kept) > 1e-6:
                plan.differences.append(
                    f"Accelerate stepped '{self.name}' {pace} times a step and would step it "
                    f"{usual} times here, and its schedule is the saved one at neither pace; make "
                    "its lengths as they were, or in proportion to the number of ranks"
                )
        plan.loads.append(lambda: self._stretch(pace) if stretched else self._keep(pace))

    def _stretch(self, pace: int) -> None:
        inner = self.value.scheduler
        inner.last_epoch = inner.last_epoch * self._usual_pace // pace
        inner._step_count = inner.last_epoch + 1

    def _keep(self, pace: int) -> None:
        wrapper, inner = self.value, self.value.scheduler
        if pace == self._usual_pace:
            return

        def step(*arguments: Any, **keywords: Any) -> None:
            for _ in range(pace if wrapper.gradient_state.sync_gradients else 1):
                # OneCycleLR raises past its end.
                if getattr(inner, "_step_count", 0) <= getattr(inner, "total_steps", math.inf):
                    type(wrapper).step(wrapper, *arguments, **keywords)

        self._split_batches = wrapper.split_batches
        wrapper.step, wrapper.split_batches, self._pace = step, True, pace
        vars(self).pop("_factors", None)

    def close(self) -> None:
        if self._pace and vars(self.value).pop("step", None):
            self.value.split_batches = self._split_batches


def _factors(scheduler: Any, pace: int) -> list[float] | None:
    """Of the learning rate at some of the optimizer's steps, if the script's functions give it."""
    if inner := getattr(scheduler, "_schedulers", None):
        return [factor for one in inner for factor in _factors(one, pace) or ()]
    if not isinstance(scheduler, LambdaLR):
        return None

    def factor(function: Any, step: int) -> float:
        try:
            return float(function(step * pace))
        except (ArithmeticError, LookupError, TypeError, ValueError, AssertionError):
            return -1  # past the schedule's end

    return [factor(function, step) for function in scheduler.lr_lambdas for step in _STEPS_SAMPLED]


def _distance(here: list[float] | None, saved: list[float]) -> float:
    return math.dist(here, saved) if here and len(here) == len(saved) else math.inf


def class_for(name: str, value: Any) -> type[Tracked] | None:
    if isinstance(value, DataLoaderShard | DataLoaderDispatcher):
        return StatefulLoader if has_own_state(value) else Loader
    if isinstance(value, AcceleratedOptimizer) and is_a(value.optimizer, "DeepSpeedOptimizer"):
        return EnginesOptimizer
    # DeepSpeed's engine steps the one that its subclass wraps.
    if type(value) is AcceleratedScheduler and optimizer_of(value) is not None:
        return PacedScheduler
    return State if isinstance(value, Accelerator) else None
