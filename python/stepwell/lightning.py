"""For Lightning: a CheckpointIO whose checkpoints are a stepwell run."""

import contextlib
import functools
import os
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch import __version__ as lightning_version
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
)
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from . import _core
from ._errors import InvalidError, UnsupportedError
from ._lightning_run import BEST, LightningRun, calling_trainer
from ._options import Location

__all__ = ["CheckpointIO"]

# Lightning's scratch files: of the strategies that spawn their ranks, and of the Tuner.
_SCRATCH = (".temp.ckpt", ".lr_find_", ".scale_batch_size_")
_WITHOUT_PLUGIN = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """Publishes what Lightning saves in the run at `location`, under its global step.

    The options are those of stepwell.Run. Its `keep` says what is deleted, and Lightning does not.
    """

    def __init__(self, location: Location | None = None, **options: Any) -> None:
        super().__init__()
        if "every" in options:
            raise InvalidError("ModelCheckpoint says when Lightning saves; leave `every` out")
        if options.get("in_memory") is not None:
            raise UnsupportedError(
                "Lightning hands its state over only when it saves, so leave `in_memory` out, and "
                "let ModelCheckpoint save more often"
            )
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
        if _is_ordinary_file(checkpoint, path):
            self.__stepwell.forget(str(path))
            super().save_checkpoint(checkpoint, path, storage_options)
        elif storage_options is not None:
            raise InvalidError("stepwell takes no storage_options; its location says where to save")
        else:
            self.__stepwell.save(checkpoint, str(path))

    def load_checkpoint(self, path: Location, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        found = None if _is_scratch(path) else self.__stepwell.load(str(path))
        return dict(found or super().load_checkpoint(path, *arguments, **keywords))

    def remove_checkpoint(self, path: Location) -> None:
        if not self.__stepwell.forget(str(path)):
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        self.__stepwell.close()


@functools.cache
def _watch_trainers() -> None:
    """Lightning calls no CheckpointIO before the first save, and some strategies never do."""
    select = getattr(_CheckpointConnector, "_select_ckpt_path", None)
    if select is None:
        raise UnsupportedError(
            f"Lightning {lightning_version} has no _select_ckpt_path, which stepwell relies on; "
            "install Lightning 2.6"
        )

    @functools.wraps(select)
    def select_and_check(
        self: Any, state_fn: Any, ckpt_path: Any, *more: Any, **keywords: Any
    ) -> Any:
        trainer = self.trainer
        if (run := _run_of(trainer.strategy)) is None:
            return select(self, state_fn, ckpt_path, *more, **keywords)
        if ckpt_path == "last" and run.checkpoints():
            ckpt_path = run.resume()
        path = select(self, state_fn, ckpt_path, *more, **keywords)
        if state_fn == "fit" or str(path).startswith("stepwell:"):
            _check_strategy(trainer.strategy)
        # The Tuner and a trial run save nothing.
        tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if state_fn != "fit" or tuning or trainer.fast_dev_run:
            return path
        if not any(isinstance(callback, _Watch) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _Watch())
        stock = type(trainer.strategy).save_checkpoint is Strategy.save_checkpoint
        return run.start_of_fit(trainer, path, together=stock and trainer.world_size > 1)

    save = Strategy.save_checkpoint

    @functools.wraps(save)
    def save_on_all_ranks(self: Any, *arguments: Any, **keywords: Any) -> None:
        run = _run_of(self)
        with run.saving(self.is_global_zero) if run else contextlib.nullcontext():
            save(self, *arguments, **keywords)

    _CheckpointConnector._select_ckpt_path = select_and_check
    Strategy.save_checkpoint = save_on_all_ranks  # type: ignore[method-assign, unused-ignore]


def _run_of(strategy: Any) -> LightningRun | None:
    # The getter would make a default one.
    plugin = strategy._checkpoint_io
    while hasattr(plugin, "checkpoint_io"):
        plugin = plugin.checkpoint_io
    return vars(plugin)["_CheckpointIO__stepwell"] if isinstance(plugin, CheckpointIO) else None


class _Watch(Callback):  # type: ignore[misc]
    """Opens the run as training starts, and tells it of each batch, so that it sees a hang."""

    def on_train_start(self, trainer: Any, _module: object) -> None:
        if trainer.checkpoint_callbacks and (run := _run_of(trainer.strategy)):
            run.start_of_training()

    def on_train_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if run := _run_of(trainer.strategy):
            run.end_batch()

    on_validation_batch_end = on_train_batch_end


def _check_strategy(strategy: Any) -> None:
    name, plugin = type(strategy).__name__, strategy._checkpoint_io
    if isinstance(strategy, _WITHOUT_PLUGIN):
        raise UnsupportedError(
            f"Lightning's {name} saves and loads without a CheckpointIO, so nothing would reach "
            "the run; use DDP, or write the loop with stepwell.Run, which takes FSDP2"
        )
    if not isinstance(plugin, CheckpointIO):
        raise UnsupportedError(
            f"{type(plugin).__name__} would hide the end of fit(), and a failed last save, from "
            "stepwell, which saves in the background by itself; give Trainer the plug-in directly"
        )
    for method in ("save_checkpoint", "load_checkpoint"):
        if getattr(type(strategy), method) is not getattr(Strategy, method):
            _core.warn(
                f"{name} has its own {method}, which passes the run by unless it calls the "
                "strategy's checkpoint_io"
            )


def _is_scratch(path: Location) -> bool:
    return os.path.basename(path).startswith(_SCRATCH)


def _is_ordinary_file(checkpoint: dict[str, Any], path: Location) -> bool:
    """The run holds only what a fit() under way can be resumed from."""
    if _is_scratch(path) or ((trainer := calling_trainer()) and trainer.state.finished):
        return True
    if not {"global_step", "state_dict"} <= checkpoint.keys():
        raise InvalidError("CheckpointIO serves Lightning's Trainer; with Fabric, use stepwell.Run")
    if "optimizer_states" in checkpoint:
        return False
    _core.warn(f"weights alone cannot be resumed from, so {path} is a file and not in the run")
    return True
