"""For Lightning: a CheckpointIO whose checkpoints are a stepwell run."""

import functools
import os
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
    XLAStrategy,
)
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from . import _core, _group
from ._errors import InvalidError, UnsupportedError
from ._lightning_fit import Fit
from ._lightning_hooks import Hooks, wrap_class
from ._lightning_run import BEST, LightningRun
from ._lightning_signals import passing_signals_on
from ._options import Location

__all__ = ["CheckpointIO"]

# Lightning's scratch files: of the strategies that spawn their ranks, and of the Tuner.
_SCRATCH = (".temp.ckpt", ".lr_find_", ".scale_batch_size_")
_NOT_COVERED = (DeepSpeedStrategy, FSDPStrategy, XLAStrategy)


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """Publishes what Lightning saves in the run at `location`, under its global step.

    The options are those of stepwell.Run. Its `keep` says what is deleted, and Lightning does not.
    """

    def __init__(self, location: Location | None = None, **options: Any) -> None:
        super().__init__()
        if "every" in options:
            raise InvalidError("ModelCheckpoint says when Lightning saves; leave `every` out")
        _group.stand_by()  # before Lightning starts ranks or opens a port
        _watch_trainers()
        self.__stepwell = LightningRun(location, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _watch_trainers()  # in a spawned rank
        self.__dict__.update(state)

    def resume(self) -> str | None:
        """The `ckpt_path` for `fit`: the newest checkpoint that verifies, or None in a new run."""
        return self.__stepwell.resume()

    def best(self) -> str:
        """The `ckpt_path` of the best checkpoint by `keep.best`."""
        return BEST

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: object = None
    ) -> None:
        own = self.__stepwell
        if own.fit and own.fit.takes(checkpoint):
            return
        if "optimizer_states" in checkpoint and own.fit and not _is_scratch(path):
            _core.warn(f"{path} is a file and not in the run; save with trainer.save_checkpoint")
        own.forget(str(path))
        super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Location, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        found = None if _is_scratch(path) else self.__stepwell.load(str(path))
        return dict(found or super().load_checkpoint(path, *arguments, **keywords))

    def remove_checkpoint(self, path: Location) -> None:
        if not self.__stepwell.forget(str(path)):
            super().remove_checkpoint(path)


@functools.cache
def _watch_trainers() -> None:
    """Lightning tells a CheckpointIO nothing of its Trainer, and calls it on rank 0 alone."""
    wrap_class(_CheckpointConnector, "_select_ckpt_path", _begin)
    wrap_class(Trainer, "save_checkpoint", _save)
    wrap_class(_MultiProcessingLauncher, "launch", _launch)
    wrap_class(Fabric, "__init__", _refuse_fabric)


def _begin(
    select: Any, connector: Any, state_fn: Any, ckpt_path: Any, *more: Any, **named: Any
) -> Any:
    """Each rank comes here as it starts to fit, validate, test or predict."""
    trainer = connector.trainer
    if (run := _run_of(trainer.strategy)) is None:
        return select(connector, state_fn, ckpt_path, *more, **named)
    if ckpt_path == "last" and run.checkpoints():
        ckpt_path = run.resume()
    path = select(connector, state_fn, ckpt_path, *more, **named)
    if state_fn == "fit" or str(path).startswith("stepwell:"):
        _check_strategy(trainer.strategy)
    # The Tuner and a trial run save nothing.
    tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
    trains = state_fn == "fit" and not tuning and not trainer.fast_dev_run
    if trains:
        path = run.start_of_fit(trainer, path)
    with Hooks() as hooks:
        run.attach(trainer, hooks)
        if trains:
            run.fit = Fit(trainer, run, hooks)
        hooks.keep_until(trainer, "_teardown")
    return path


def _save(
    save: Any,
    trainer: Any,
    filepath: Location,
    weights_only: bool | None = None,
    storage_options: object = None,
) -> None:
    """The run holds only what a fit() under way can be resumed from."""
    run = _run_of(trainer.strategy)
    if run and run.fit:
        if _is_scratch(filepath):
            run.fit.pause_until_removed(filepath)
        elif weights_only:
            if trainer.is_global_zero:
                _core.warn(
                    f"weights alone cannot be resumed from, so {filepath} is a file and not in "
                    "the run"
                )
        elif storage_options is not None:
            raise InvalidError("stepwell takes no storage_options; its location says where to save")
        else:
            run.fit.ask_for_save(str(filepath))
            return
    if run:
        run.forget(str(filepath))
    save(trainer, filepath, weights_only, storage_options)


def _launch(launch: Any, launcher: Any, *arguments: Any, **named: Any) -> Any:
    trainer = named.get("trainer")
    if not (trainer and trainer.state.fn == "fit" and (run := _run_of(trainer.strategy))):
        return launch(launcher, *arguments, **named)
    with passing_signals_on(launcher, run):
        return launch(launcher, *arguments, **named)


def _refuse_fabric(construct: Any, fabric: Any, *arguments: Any, **named: Any) -> None:
    construct(fabric, *arguments, **named)
    if _run_of(fabric.strategy):
        raise UnsupportedError(
            "CheckpointIO serves Lightning's Trainer, and not Fabric; in Fabric's loop, track the "
            "model and the optimizer with stepwell.Run"
        )


def _run_of(strategy: Any) -> LightningRun | None:
    # The getter would make a default one.
    plugin = strategy._checkpoint_io
    while hasattr(plugin, "checkpoint_io"):
        plugin = plugin.checkpoint_io
    return vars(plugin)["_CheckpointIO__stepwell"] if isinstance(plugin, CheckpointIO) else None


def _check_strategy(strategy: Any) -> None:
    name, plugin = type(strategy).__name__, strategy._checkpoint_io
    if isinstance(strategy, _NOT_COVERED):
        raise UnsupportedError(
            f"stepwell does not cover Lightning's {name}, so nothing would reach the run; use "
            "DDP, or shard the model with ModelParallelStrategy"
        )
    if not isinstance(plugin, CheckpointIO):
        raise UnsupportedError(
            f"{type(plugin).__name__} would hide the end of fit(), and a failed last save, from "
            "stepwell, which saves in the background by itself; give Trainer the plug-in directly"
        )
    stock = ModelParallelStrategy if isinstance(strategy, ModelParallelStrategy) else Strategy
    for method, effect in (
        ("save_checkpoint", "is called only for files, and not for the run's checkpoints"),
        ("load_checkpoint", "passes the run by unless it calls the strategy's checkpoint_io"),
    ):
        if getattr(type(strategy), method) is not getattr(stock, method):
            _core.warn(f"{name} has its own {method}, which {effect}")


def _is_scratch(path: Location) -> bool:
    return os.path.basename(path).startswith(_SCRATCH)
