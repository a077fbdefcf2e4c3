"""One call of Trainer.fit: when it saves, stops and ends."""

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from lightning.pytorch.strategies import ModelParallelStrategy

from . import _core, _tree
from ._errors import Error, InvalidError, Stopped
from ._lightning_hooks import Hooks, require
from ._lightning_import import FirstCheckpoint
from ._lightning_place import BATCH, EPOCH, VALIDATION, Place
from ._lightning_run import NOT_RESUMED, PATHS, RESUME, LightningRun
from ._lightning_signals import Signals
from ._lightning_state import Loaded, Snapshot, TrainerState
from ._lightning_streams import StreamsPlace
from ._objects import GlobalGenerators
from ._options import Keep, Location, dotted, plain_config
from ._reading import Reader
from ._run import LoneRun, Run
from ._step_metrics import StepMetrics
from ._torch_objects import _state_of


class Fit:
    """Callbacks ask for a save in the middle of Lightning's bookkeeping, with hooks and schedulers
    still to run. It is made at the next point between batches, which a resume can go on from."""

    def __init__(self, trainer: Any, plugin: LightningRun, hooks: Hooks) -> None:
        self._trainer, self._plugin = trainer, plugin
        self._run: Run | None = None
        self._loaded: Loaded | None = None
        self._signals = Signals(trainer, hooks, self._open_run)
        self._place = Place(trainer, hooks, self._end_batch)
        self._streams = StreamsPlace(trainer, hooks, bool(plugin.options.get("allow_change")))
        self._import = FirstCheckpoint(trainer, hooks, plugin.source) if plugin.source else None
        self._metrics = StepMetrics()
        self._asked: dict[str, dict[str, Any]] = {}  # paths, each with its scores
        self._last_path = "last.ckpt"
        self._saved_step: int | None = None  # without the saves that the run makes by itself
        self._saved_scores: set[str] = set()
        self._taken_step: int | None = None  # for any save, or only into memory
        self._following: str | None = None  # at a point between batches
        self._is_saving = self._accumulates = False
        self._given: list[dict[str, Any]] | None = None  # by the plug-in, during a snapshot
        self._step_before_batch = self._epoch = 0
        self._cut_short: tuple[dict[str, Any], Any] | None = None  # loops and place
        self._tuners_file: Location | None = None
        self._load_again: Callable[[], None] = lambda: None
        loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
        require(epochs, "_num_ready_batches_reached", "_on_before_fetch", "_on_after_fetch")
        hooks.wrap(trainer._signal_connector, "register_signal_handlers", self._start)
        if plugin.options.get("in_memory") is not None:
            connector = trainer._checkpoint_connector
            hooks.wrap(connector, "_restore_modules_and_callbacks", self._look_in_memory)
            hooks.wrap(loop, "run", functools.partial(self._unless_tuning, self._train_from_memory))
        hooks.wrap(trainer.strategy, "validation_step", self._validate)
        hooks.wrap(trainer.strategy, "remove_checkpoint", self._remove)
        for owner, name, hook in (
            (loop, "reset", self._before_training),
            (loop, "on_advance_start", self._before_epoch),
            (epochs, "on_run_start", self._begin_epoch),
            (epochs, "on_advance_end", self._after_batch),
            (loop, "on_advance_end", self._after_epoch),
            (loop, "on_run_end", self._after_training),
        ):
            hooks.wrap(owner, name, functools.partial(self._unless_tuning, hook))
        hooks.callback(self._close)

    def pause_until_removed(self, path: Location) -> None:
        """The Tuner's callbacks train for a while, and then go back to this file."""
        self._tuners_file = path

    def _remove(self, remove: Callable[[Location], None], path: Location) -> None:
        if path == self._tuners_file:
            self._tuners_file = None
        if self._asked.pop(str(path), None) is None:
            remove(path)
        self._plugin.forget(str(path))

    def _unless_tuning(self, hook: Callable[..., None], method: Any, *arguments: Any) -> None:
        if self._tuners_file:
            method(*arguments)
        else:
            hook(functools.partial(method, *arguments))

    def _open_run(self) -> Run | None:
        return self._run if self._run and self._run._core else None

    def _open(self) -> Loaded | None:
        trainer, plugin = self._trainer, self._plugin
        self._signals.register()
        options: dict[str, Any] = plugin.options | {
            "keep": _with_best(plugin.options.get("keep"), trainer),
            "stop_signals": self._signals.for_run(plugin.options),
        }
        run = (Run if trainer.world_size > 1 else LoneRun)(plugin.location, every=None, **options)
        state = run._tracker.objects["model"] = TrainerState(
            trainer, run._allow_nan, self._snapshot, self._streams
        )
        self._run = run
        run.restore()
        plugin.steps = json.loads(run.metadata(PATHS) or "{}") | plugin.steps
        self._saved_step = self._taken_step = run.published_step
        loaded, state.restored = state.restored, None
        return loaded

    def restore(self) -> Loaded:
        if self._loaded is None:
            if self._run or not (loaded := self._open()):
                raise InvalidError(
                    "there is nothing to resume; pass checkpoint_io.resume() to fit()"
                )
            return self._resume(loaded)
        return self._loaded

    def _resume(self, loaded: Loaded) -> Loaded:
        self._loaded = loaded
        self._place.resume(loaded.place(), loaded.ranks, self._plugin.options.get("rng", True))
        if self._trainer.is_global_zero:
            _warn_of_changes(self._trainer, loaded.checkpoint())
        return loaded

    def _look_in_memory(
        self, load: Callable[..., None], path: Location | None = None, *more: Any, **named: Any
    ) -> None:
        """A run with no checkpoint may have a snapshot, which shows only once it is claimed."""
        is_new = path != RESUME and not self._plugin.checkpoints()
        if self._trainer.strategy.broadcast(is_new) and (loaded := self._open()):
            self._resume(loaded)
            path = RESUME
        load(path, *more, **named)

    def _train_from_memory(self, train: Callable[[], None]) -> None:
        """Makes up for a save that was cut short at the snapshot's own step."""
        trainer, run = self._trainer, self._run
        if not (run and self._loaded and run.step > (run.published_step or 0)):
            return train()
        for path, step in self._plugin.steps.items():
            if step == trainer.global_step and (scores := _scores(trainer, path)):
                self._asked[path] = scores
        train()
        # With nothing left to train, Lightning has run no hook.
        if (loaded := self._loaded) and _saving_callbacks(trainer):
            saved = loaded.checkpoint()
            place = loaded.place() if loaded.ranks == trainer.world_size else None
            self._cut_short, self._epoch = (saved["loops"]["fit_loop"], place), saved["epoch"]
            self._between_batches(EPOCH, save=True)

    def _start(self, _register: object) -> None:
        """Lightning has loaded what it was given, and is about to train."""
        trainer, plugin = self._trainer, self._plugin
        _check_callbacks(trainer)
        self._signals.register()
        if plugin.step is None:  # a script that calls fit again means to train on
            self._place.keep_early_stop()
        if self._run:
            return
        # Where it shows without a claim, the run is left as it is.
        if trainer.strategy.broadcast(plugin.step is None and bool(plugin.checkpoints())):
            if trainer.checkpoint_callbacks:
                raise InvalidError(NOT_RESUMED)
            return
        generators = GlobalGenerators().get_state()
        self._open()
        GlobalGenerators().set_state(generators)
        if self._saved_step != plugin.step:
            raise InvalidError(NOT_RESUMED)

    def _before_training(self, reset: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._run and trainer.global_step < self._run.step:
            raise InvalidError(
                f"the run is at step {self._run.step}, but the Trainer at {trainer.global_step}; "
                "a callback such as LearningRateFinder undoes a resume, so leave it out then"
            )
        if self._import and self._run and self._run.published_step is None and not self._loaded:
            self._import.publish(self._run, lambda: self._between_batches(None, save=True))
        self._streams.before_training()
        self._place.before_training()
        reset()

    def _before_epoch(self, start: Callable[[], None]) -> None:
        self._place.note_first_flags()
        self._epoch = self._trainer.current_epoch
        self._step_before_batch = self._trainer.global_step
        if self._place.is_in_mid_epoch():
            load = functools.partial(self._trainer._checkpoint_connector.restore, RESUME)
            self._load_again = self._place.undoing_hooks(load)
        else:
            self._loaded = None
            self._place.before_epoch()
            self._between_batches(EPOCH)
        start()

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        validates = self._place.begin_epoch(begin, self._load_again)
        self._loaded, self._load_again = None, lambda: None
        self._between_batches(VALIDATION if validates else BATCH)
        if validates:
            loop = self._trainer.fit_loop
            loop.epoch_loop.on_advance_end(loop._data_fetcher)

    def _after_batch(self, validate: Callable[[], None]) -> None:
        trainer, epochs = self._trainer, self._trainer.fit_loop.epoch_loop
        self._accumulates = trainer.global_step == self._step_before_batch
        self._step_before_batch = trainer.global_step
        self._place.add_earlier_sums()
        if self._accumulates:
            self._end_batch()
        # After an epoch's last batch, the save waits for the hooks at the epoch's end.
        if self._asked and not epochs.done:
            self._between_batches(VALIDATION)
        validate()
        if not epochs.done:
            self._between_batches(BATCH)
        elif not epochs._num_ready_batches_reached():
            # Lightning now counts the epoch as done, but a longer job should go on inside it.
            loops = trainer.fit_loop.state_dict()
            self._cut_short = loops, self._place.state(BATCH, self._accumulates)

    def _after_epoch(self, end: Callable[[], None]) -> None:
        self._place.give_remaining_sums()
        end()
        self._between_batches(EPOCH)

    def _after_training(self, end: Callable[[], None]) -> None:
        if _saving_callbacks(self._trainer):
            self._between_batches(EPOCH, save=True)
        versions = [(one, one._version) for one in self._trainer.lightning_module.parameters()]
        end()
        if self._trainer.is_global_zero and any(one._version != was for one, was in versions):
            _core.warn(
                "on_train_end has changed the weights after the last checkpoint, as "
                "StochasticWeightAveraging does; trainer.save_checkpoint after fit() keeps them"
            )
        self._between_batches(EPOCH)

    def _validate(self, step: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._end_batch()
        return step(*arguments, **named)

    def _end_batch(self) -> None:
        if self._run:
            self._run._end_batch()

    def wait(self) -> None:
        if self._run:
            self._run.wait()

    def ask_for_save(self, path: str) -> None:
        trainer = self._trainer
        if self._run and not self._open_run():  # it has stopped, with a save, or failed
            return
        if not self._run and self._plugin.step is None and self._plugin.checkpoints():
            raise InvalidError(NOT_RESUMED)
        self._asked[path] = _scores(trainer, path)
        if self._plugin.steps.get(path, trainer.global_step) != trainer.global_step:
            _warn_of_one_name(trainer, path)
        trainer.strategy.barrier()
        if trainer.interrupted:
            self._between_batches(None)

    def _between_batches(self, following: str | None, save: bool = False) -> None:
        """Counts the steps that are done, and saves if that is asked for or the job is to stop."""
        if (run := self._open_run()) is None:
            return
        step = self._trainer.global_step
        scores = {name: one for own in self._asked.values() for name, one in own.items()}
        # Gradients take room, so only a score is worth a save in the middle of a step.
        may_wait = self._accumulates and following in (BATCH, VALIDATION) and not scores
        save |= bool(self._asked) and (not may_wait or step == self._saved_step)
        self._following, self._is_saving = following, True
        try:
            if save:
                self._save(run, step, scores)
            elif step > run.step:
                self._metrics.set(run, {})
                self._saved_scores = set()
                # With several optimizers, a batch is several steps.
                while run.step + 1 < step:
                    run._started().end_step()
                run.end_step()
        finally:
            self._is_saving = False

    def _save(self, run: Run, step: int, scores: dict[str, Any]) -> None:
        # One rank's hooks may take longer than the others would wait in a save.
        if self._following:
            self._trainer.strategy.barrier()
        self._plugin.steps = self._with_last(step) | dict.fromkeys(self._asked, step)
        self._last_path = next(reversed(self._asked), self._last_path)
        self._asked = {}
        if step != self._taken_step or not self._add_scores(run, step, scores):
            self._metrics.set(run, scores)
            self._saved_step, self._saved_scores = step, set(scores)
            run.save(step)

    def _add_scores(self, run: Run, step: int, scores: dict[str, Any]) -> bool:
        """To a step that is saved already. False if that failed, or was only into memory."""
        if step == self._saved_step and scores.keys() <= self._saved_scores:
            return True
        with contextlib.suppress(Error):
            run.wait()
        if run.published_step != step:
            return False
        if scores and run.rank == 0:
            with Reader(self._plugin.location, name="lightning").checkpoint(step) as checkpoint:
                checkpoint.report(scores)
        self._saved_step, self._saved_scores = step, self._saved_scores | scores.keys()
        return True

    def takes(self, checkpoint: dict[str, Any]) -> bool:
        """From the plug-in's save_checkpoint, in which a subclass may have changed it."""
        if self._given is not None:
            self._given.append(checkpoint)
        return self._given is not None

    def _snapshot(self) -> Snapshot | None:
        """The run asks for it, also to stop, to try a failed save again, and for `in_memory`."""
        if not self._is_saving or not self._run:
            return None
        trainer = self._trainer
        self._taken_step = step = trainer.global_step
        self._run.set_metadata(PATHS, json.dumps(self._with_last(step)))
        checkpoint, place = _dump(trainer), None
        if self._following:
            accumulates = self._accumulates and self._following != EPOCH
            loop, place = self._cut_short or (
                checkpoint["loops"]["fit_loop"],
                self._place.state(self._following, accumulates),
            )
            loop["state_dict"].pop("combined_loader", None)  # the place has it
            checkpoint["loops"]["fit_loop"], checkpoint["epoch"] = loop, self._epoch
        given: list[dict[str, Any]] = []
        self._given = given
        try:
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, self._last_path)
        finally:
            self._given = None
        return Snapshot(given[-1] if given else checkpoint, place)

    def _with_last(self, step: int) -> dict[str, int]:
        """The steps by their paths, once `step` is the newest."""
        steps, callbacks = self._plugin.steps, self._trainer.checkpoint_callbacks
        lasts = (getattr(one, "last_model_path", "") for one in callbacks)
        return steps | {last: step for last in lasts if last in steps}

    def _close(self) -> None:
        if (run := self._run) is None:
            return
        error = sys.exception() if self._trainer.interrupted else None
        try:
            if isinstance(error, Stopped):
                self._signals.after_stop()
            if error is None:
                # Rank 0's hooks may take longer than the others would wait in finish().
                self._trainer.strategy.barrier()
                run._finish(save=False)
            elif self._open_run():
                with contextlib.suppress(Error):
                    run.wait()
                run.fail(error)
        finally:
            self._plugin.step = step = run.published_step
            if step is not None:
                self._plugin.steps = self._with_last(step)


def _dump(trainer: Any) -> dict[str, Any]:
    """Lightning's checkpoint, with nothing gathered or copied."""
    strategy = trainer.strategy
    with Hooks() as hooks:
        hooks.replace(strategy, "optimizer_state", _own_state)
        if isinstance(strategy, ModelParallelStrategy):
            weights = functools.partial(_state_of, trainer.lightning_module)
            hooks.replace(strategy, "lightning_module_state_dict", weights)
        checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
    return checkpoint


def _own_state(optimizer: Any) -> Any:
    return {} if hasattr(optimizer, "consolidate_state_dict") else optimizer.state_dict()


def _saving_callbacks(trainer: Any) -> list[Any]:
    callbacks = trainer.checkpoint_callbacks
    return [one for one in callbacks if not getattr(one, "save_weights_only", False)]


def _with_best(keep: Any, trainer: Any) -> Any:
    """A stop and the end of training save too, which must not retire ModelCheckpoint's best."""
    keep = Keep() if keep is None else keep
    for callback in _saving_callbacks(trainer) if isinstance(keep, Keep) else ():
        if isinstance(callback, ModelCheckpoint) and callback.monitor and not keep.best:
            return dataclasses.replace(keep, best=callback.monitor, mode=callback.mode)
    return keep


def _scores(trainer: Any, path: str) -> dict[str, Any]:
    """What ModelCheckpoint has monitored for this file."""
    return {
        callback.monitor: callback.best_k_models[path]
        for callback in trainer.checkpoint_callbacks
        if path in getattr(callback, "best_k_models", ())
    }


def _check_callbacks(trainer: Any) -> None:
    """For what the first save would fail on, or a resume would lose."""
    if any(getattr(one, "save_last", None) == "link" for one in trainer.checkpoint_callbacks):
        raise InvalidError("save_last='link' needs a file to link to; io.resume() replaces it")
    if trainer.is_global_zero and any(isinstance(one, ModelPruning) for one in trainer.callbacks):
        _core.warn(
            "Lightning cannot restore ModelPruning's masks, so a resumed job would train pruned "
            "weights again, or fail to load; prune in configure_model, or after the training"
        )
    # The user's code may yet take them out of the checkpoint.
    hooks = [one.on_save_checkpoint for one in (trainer.lightning_module, *trainer.callbacks)]
    hooks.append(trainer.strategy.checkpoint_io.save_checkpoint)
    stock = all(one.__module__.startswith(("lightning.", "stepwell.")) for one in hooks)
    for holder in (trainer.lightning_module, trainer.datamodule):
        if holder is not None and stock and _saving_callbacks(trainer):
            name = holder.CHECKPOINT_HYPER_PARAMS_KEY
            _tree.Split(dict(holder.hparams), name, f"{name}.")


def _warn_of_one_name(trainer: Any, path: str) -> None:
    for callback in trainer.checkpoint_callbacks if trainer.is_global_zero else ():
        if path in getattr(callback, "best_k_models", ()) and callback.save_top_k != 1:
            _core.warn(
                f"ModelCheckpoint calls two checkpoints {path}, so ckpt_path='best' may load the "
                "wrong one; put {step} in its filename, or use io.best()"
            )


def _warn_of_changes(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Not refused, since hyperparameters also hold paths, lengths and numbers of workers."""
    changes = []
    for holder in (trainer.lightning_module, trainer.datamodule):
        if holder is None:
            continue
        saved = checkpoint.get(holder.CHECKPOINT_HYPER_PARAMS_KEY, {})
        here, before = (dotted(plain_config(dict(values))) for values in (holder.hparams, saved))
        changes += [
            f"{key} is {value:.200} here and was {before[key]:.200}"
            for key, value in here.items()
            if before.get(key, value) != value
        ]
    if changes:
        _core.warn(
            f"going on with other hyperparameters: {'; '.join(changes)}. The weights, and the "
            "optimizer's settings such as its learning rate, are the checkpoint's all the same"
        )
