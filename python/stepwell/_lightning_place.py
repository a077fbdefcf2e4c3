"""Where a Trainer is in its loop, and how a resumed one gets there.

Lightning's own way to resume passes over validations and hooks. So the loop is told that it has
never stopped, and is given all that it had between two batches.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from . import _core
from ._lightning_data import DataPlace
from ._lightning_hooks import Hooks, require
from ._objects import GlobalGenerators
from ._torch_arrays import is_sharded

# What comes next.
EPOCH, BATCH, VALIDATION = "epoch", "batch", "validation"
# What freezing sets on parameters and modules, and no state_dict holds.
_FLAGS = ("requires_grad", "training", "track_running_stats")


class Place:
    def __init__(self, trainer: Any, hooks: Hooks, end_batch: Callable[[], None]) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._data = DataPlace(trainer, hooks, end_batch)
        self._saved: dict[str, Any] | None = None
        self._other_ranks = False
        self._own_generators: dict[str, Any] | None = None  # in place of the saved ones
        self._sums: dict[str, Any] = {}  # that were logged in this epoch before the resume
        self._first_flags: dict[str, bool] = {}  # as this job's script has set them
        require(self._loop, "on_iteration_done")
        require(self._loop.epoch_loop, "_results")

    def state(self, following: str, accumulating: bool) -> dict[str, Any]:
        trainer = self._trainer
        metrics = trainer._logger_connector._callback_metrics
        return {
            "following": following,
            "strategy": type(trainer.strategy).__name__,
            "summed": self._summed_batches() if accumulating else 0,
            "generators": GlobalGenerators().get_state(),
            "loader_generators": self._data.generators(),
            "data": self._data.state(),
            # As numbers, since each tensor of each rank takes room in the manifest.
            "metrics": {name: _packed(one) for name, one in metrics.items() if _is_score(one)},
            "sums": {} if following == EPOCH else self._sums | self._logged(),
            "gradients": _gradients(trainer.lightning_module) if accumulating else {},
            "stopped_early": _limits(trainer) if _has_stopped_early(trainer) else None,
            "flags": {
                k: on for k, on in self._flags().items() if self._first_flags.get(k, on) != on
            },
        }

    def _flags(self) -> dict[str, bool]:
        holders = _flag_holders(self._trainer.lightning_module)
        return {key: bool(getattr(*holder)) for key, holder in holders.items()}

    def note_first_flags(self) -> None:
        """Before each epoch. A layer that training has unfrozen must not freeze at a resume."""
        self._first_flags = self._first_flags or self._flags()

    def _summed_batches(self) -> int:
        done = self._loop.epoch_loop.batch_progress.current.completed
        return int(done % self._trainer.accumulate_grad_batches)

    def _logged(self) -> dict[str, Any]:
        return {
            key: [
                _packed(one.value),
                int(getattr(one, "cumulated_batch_size", 0)),
                [one.meta.name, one.meta.forked_name(on_step=False)],
                one.meta.sync.should and not one.meta.sync.rank_zero_only and one.meta.sync.op,
            ]
            for key, one in self._loop.epoch_loop._results.items()
            if one.is_tensor and one.meta.on_epoch and not one.has_reset
        }

    def add_earlier_sums(self) -> None:
        """After a batch. An epoch's mean may steer a scheduler."""
        results = self._loop.epoch_loop._results
        for key in results.keys() & self._sums.keys():
            one, (packed, count, *_) = results[key], self._sums.pop(key)
            value = _unpacked(packed, one.value.device)
            extreme = one.meta.is_max_reduction or one.meta.is_min_reduction
            one.value = one.meta.reduce_fx(value, one.value) if extreme else value + one.value
            if one.meta.is_mean_reduction:
                one.cumulated_batch_size = one.cumulated_batch_size + count

    def give_remaining_sums(self) -> None:
        """To the hooks at an epoch's end, for what no batch has logged since the resume."""
        strategy = self._trainer.strategy
        metrics = self._trainer._logger_connector._callback_metrics
        for key in sorted(self._sums):
            packed, count, *more = self._sums[key]
            names, operation = more or ((), None)  # an earlier stepwell saved no names
            value = _unpacked(packed, strategy.root_device)
            parts = [value, value.new_tensor(count)]
            if operation:
                parts = [strategy.reduce(one, reduce_op=operation) for one in parts]
            metrics.update(dict.fromkeys(names, parts[0] / parts[1] if count else parts[0]))

    def resume(self, saved: dict[str, Any] | None, ranks: int, generators: bool) -> None:
        """Right after the run's restore. `ranks` have saved it."""
        self._saved, self._data.saved = saved, saved and saved["data"]
        self._other_ranks = ranks != self._trainer.world_size
        if self._other_ranks or not generators:
            self._own_generators = GlobalGenerators().get_state()
        options = getattr(self._trainer.strategy, "_ddp_kwargs", None)
        regroups = options is not None and not options.get("find_unused_parameters")
        if regroups and ranks > 2 and not self._other_ranks and self._trainer.is_global_zero:
            _core.warn(
                "from three ranks on, DDP orders its sums differently in a job's first step, so "
                "the last bits will differ from an unbroken job's; to keep them, use "
                "strategy='ddp_find_unused_parameters_true'"
            )

    def keep_early_stop(self) -> None:
        """Lightning forgets it, and would train on for an epoch or more at each restart."""
        trainer, saved = self._trainer, self._saved or {}
        if saved.get("stopped_early") == _limits(trainer) and trainer.early_stopping_callbacks:
            trainer.should_stop = True
            if trainer.is_global_zero:
                _core.warn(
                    "EarlyStopping has asked to end this training, and that holds; to train on, "
                    "leave it out, or change max_epochs or max_steps"
                )

    def before_training(self) -> None:
        if self._saved:
            epochs = self._loop.epoch_loop
            for loop in (self._loop, epochs, epochs.val_loop):
                loop.on_iteration_done()

    def before_epoch(self) -> None:
        if not (saved := self._saved) or saved["following"] != EPOCH:
            return
        # The first epoch's iterator is made before that epoch begins.
        if self._trainer.current_epoch == 0:
            self._data.catch_up(0, self._is_resized())
        else:
            self._data.go_to_next_epoch(self._is_resized())
        self._finish(saved)

    def begin_epoch(self, begin: Callable[[], None], load_again: Callable[[], None]) -> bool:
        """After the hooks at an epoch's start. True if a validation may be due at once."""
        self._sums = {}
        if not (saved := self._saved):
            with self._data.standing_in():
                begin()
            return False
        load_again()
        self.before_training()
        trainer, progress = self._trainer, self._loop.epoch_loop.batch_progress.current
        resized, done = self._is_resized(), progress.completed
        # The gradients of a step that was under way belong to the earlier layout.
        if saved["gradients"] and saved["strategy"] != type(trainer.strategy).__name__:
            resized = True
        now = self._data.catch_up(done - saved["summed"] if resized else done, resized)
        progress.increment_by(now - done)
        fetcher, epochs = self._loop._data_fetcher, self._loop.epoch_loop
        fetcher._start_profiler = epochs._on_before_fetch
        fetcher._stop_profiler = epochs._on_after_fetch
        if not resized:
            _set_gradients(trainer.lightning_module, saved["gradients"])
        elif saved["summed"] and self._data.is_streamed() and trainer.is_global_zero:
            _core.warn(
                "the checkpoint is from the middle of a step, whose gradients do not fit this "
                f"layout, so {saved['summed']} batches of each rank's Streams are left out"
            )
        self._sums = saved["sums"]
        self._finish(saved)
        return bool(saved["following"] == VALIDATION)

    def _is_resized(self) -> bool:
        return self._other_ranks or self._data.has_other_share()

    def _finish(self, saved: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        metrics = {name: _unpacked(one, device) for name, one in saved["metrics"].items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)
        holders = _flag_holders(self._trainer.lightning_module)
        for key in holders.keys() & saved.get("flags", ()):
            setattr(*holders[key], saved["flags"][key])
        self._data.set_generators(saved["loader_generators"])
        GlobalGenerators().set_state(self._own_generators or saved["generators"])
        self._saved = None

    def undoing_hooks(self, load: Callable[[], None]) -> Callable[[], None]:
        """The hooks at an epoch's start run again in mid-epoch, for what they set up and no
        checkpoint holds. The result takes back the rest, but not what on_train_start has set."""
        trainer = self._trainer
        groups = [group for one in trainer.optimizers for group in one.param_groups]
        settings = [{k: copy.deepcopy(v) for k, v in g.items() if k != "params"} for g in groups]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]

        def undo() -> None:
            load()
            groups = [group for one in trainer.optimizers for group in one.param_groups]
            for group, setting in zip(groups, settings, strict=False):
                group.update(setting)
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)

        return undo

    def is_in_mid_epoch(self) -> bool:
        """Whether that is where it has yet to resume."""
        return self._saved is not None and self._saved["following"] != EPOCH


def _limits(trainer: Any) -> list[int]:
    return [trainer.max_epochs, trainer.max_steps]


def _has_stopped_early(trainer: Any) -> bool:
    callbacks = trainer.early_stopping_callbacks
    reasons = (getattr(one, "stopping_reason_message", one.stopped_epoch) for one in callbacks)
    return trainer.should_stop and any(reasons)


def _flag_holders(module: Any) -> dict[str, tuple[Any, str]]:
    _parameters(module)
    return {
        f"{name}.{flag}": (one, flag)
        for name, one in (*module.named_parameters(), *module.named_modules())
        for flag in _FLAGS
        if isinstance(getattr(one, flag, None), bool)
    }


def _is_score(value: object) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def _packed(tensor: torch.Tensor) -> list[Any]:
    return [tensor.item(), tensor.dtype]


def _unpacked(packed: list[Any], device: torch.device) -> torch.Tensor:
    return torch.tensor(packed[0], dtype=packed[1], device=device)


def _gradients(module: Any) -> dict[str, torch.Tensor]:
    """This rank's, by the parameter's position."""
    found = {}
    for index, one in enumerate(_parameters(module)):
        if (gradient := one.grad) is not None and is_sharded(gradient):
            found[str(index)] = gradient.redistribute(placements=one.placements).to_local()
        elif gradient is not None:
            found[str(index)] = gradient.to_dense()
    return found


def _set_gradients(module: Any, saved: dict[str, torch.Tensor]) -> None:
    for index, one in enumerate(_parameters(module) if saved else ()):
        if str(index) in saved:
            one.grad = torch.empty_like(one)
            (one.grad.to_local() if is_sharded(one) else one.grad).copy_(saved[str(index)])


def _parameters(module: Any) -> list[Any]:
    module.state_dict()  # after a validation, FSDP2 has left some gathered
    return list(module.parameters())
