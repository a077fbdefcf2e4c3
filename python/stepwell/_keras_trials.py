"""The runs of KerasTuner's trials."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import keras
from keras_tuner.src.distribute.utils import has_chief_oracle

from . import _core
from ._errors import Error, InvalidError, NotFoundError, Stopped, UnsupportedError
from ._keras_fit import Fit
from ._keras_oracle import write_json
from ._options import Keep, plain_config
from ._reading import Checkpoint, Reader
from ._run import LoneRun, Run, _listed

_PROGRESS = "keras_tuner.progress"
_PATIENT = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau)
_COUNTERS = ("wait", "best", "cooldown_counter")  # which those begin anew with each fit


class Trials:
    """Each `fit` of a trial has a run, whose name holds a hash of the hyperparameters. A file in
    the trial's folder lists them, since a trial may gain hyperparameters after its first fit."""

    def __init__(self, tuner: Any, root: str, options: dict[str, Any]) -> None:
        if "://" in tuner.project_dir:
            raise UnsupportedError(
                "the tuner's `directory` must be a folder; for a bucket, give it as `location`"
            )
        if "every" in options:
            raise InvalidError("a trial saves every epoch; leave `every` out, and set `keep`")
        self.is_training = False
        self.objective = objective = tuner.oracle.objective
        self._folder, self._root = tuner.project_dir, root.rstrip("/")
        keep = options.pop("keep", None) or Keep(last=1)
        if keep.best not in (None, objective.name):
            raise InvalidError(
                f"a trial keeps its best epoch by {objective.name}; leave `best` out"
            )
        self._keep = dataclasses.replace(keep, best=objective.name, mode=objective.direction)
        self._signals = _listed(options.pop("stop_signals", ("USR1", "TERM")))
        # A trial may diverge, and its best epoch still counts.
        self._options = {"allow_nan": True, "may_be_new_after_restart": True, **options}
        self._names: list[str] = []  # of the trial in hand
        self._fit: Fit | None = None
        self._must_stop = False

    def _list_file(self, trial_id: str) -> str:
        return os.path.join(self._folder, f"trial_{trial_id}", "runs.json")

    def runs_of(self, trial_id: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), open(self._list_file(trial_id)) as file:
            return [f"{self._root}/{name}" for name in json.load(file)]
        return []

    @contextlib.contextmanager
    def training(self, trial: Any) -> Iterator[None]:
        """A run forgets a stop signal that comes in its last epoch, so they are caught here."""
        self._names, self._fit, self._must_stop, self.is_training = [], None, False, True
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [_core.parse_signal(str(one)) for one in self._signals] if on_main_thread else []
        earlier = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            self.is_training = False
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)
        self._stop_if_asked()
        if not self._names:
            _core.warn(
                f"trial {trial.trial_id} has saved nothing; HyperModel.fit must pass its "
                "`callbacks` on to model.fit"
            )

    def _on_signal(self, *_: object) -> None:
        self._must_stop = True
        if run := getattr(self._fit, "run", None):
            with contextlib.suppress(Error):  # it is not open
                run.request_stop()

    def _stop_if_asked(self) -> None:
        if self._must_stop:
            raise Stopped(self._fit.run.step if self._fit else 0)

    def begin_fit(self, trial: Any, model: Any, epochs: int, may_resume: bool) -> Fit:
        self._stop_if_asked()
        values = plain_config(trial.hyperparameters.values)
        mark = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
        number = len(self._names)
        while True:
            name = f"trial_{trial.trial_id}-{mark}-{number}"
            if name not in self._names and (may_resume or not _exists(f"{self._root}/{name}")):
                break
            number += 1
        config = {**plain_config(self._options.get("config") or {}), **values}
        options = self._options | {"config": config, "stop_signals": ()}
        # The workers of a parallel search may be the ranks of one launcher.
        run_class = LoneRun if has_chief_oracle() else Run
        self._fit = fit = Fit(f"{self._root}/{name}", self._keep, options, run_class=run_class)
        fit.begin(model, epochs)
        if self._must_stop:
            fit.run.request_stop()
        self._names.append(name)
        # The runs of a killed job's later fits stay listed.
        listed = [run.rpartition("/")[2] for run in self.runs_of(trial.trial_id)]
        if listed[: len(self._names)] != self._names:
            write_json(self._list_file(trial.trial_id), self._names)
        return fit

    def load_best(self, trial_id: str, model: Any) -> None:
        with contextlib.ExitStack() as pins:
            found = (self._best_of(run) for run in self.runs_of(trial_id))
            pinned = [pins.enter_context(one) for one in found if one]
            if not pinned:
                raise NotFoundError(f"trial {trial_id} has no checkpoint under {self._root}")
            best = max(reversed(pinned), key=self._merit)
            if not model.built:
                model.build_from_config(json.loads(best.metadata[_PROGRESS])["build"])
            best.load(model=model)

    def _best_of(self, location: str) -> Checkpoint | None:
        """As in KerasTuner, the last epoch if the objective is none of the epochs' metrics."""
        with contextlib.suppress(NotFoundError):
            reader = Reader(location)
            scored = any(self._merit(one) > -math.inf for one in reader.checkpoints())
            return reader.best() if scored else reader.latest()
        return None

    def _merit(self, checkpoint: Any) -> float:
        score = checkpoint.metrics.get(self.objective.name, math.nan)
        sign = 1 if self.objective.direction == "max" else -1
        return -math.inf if math.isnan(score) else float(sign * score)


def _exists(location: str) -> bool:
    with contextlib.suppress(NotFoundError):
        return bool(Reader(location).checkpoints())
    return False


def _plain(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value).tolist() if hasattr(value, "shape") else value


def _label(callback: Any) -> str:
    return f"{type(callback).__name__} {callback.monitor}"


def _counters(callback: Any) -> dict[str, Any]:
    return {name: _plain(value) for name, value in vars(callback).items() if name in _COUNTERS}


class TrialCheckpoints(keras.callbacks.Callback):  # type: ignore[misc]
    """Takes the place of KerasTuner's own callback in one execution of a trial."""

    def __init__(self, trials: Trials, trial: Any, others: list[Any]) -> None:
        super().__init__()
        self._trials, self._trial = trials, trial
        self._patient = [one for one in others if isinstance(one, _PATIENT)]
        self._fit: Fit | None = None
        self._earlier: list[Any] = []  # the epochs before the resume, each with its metrics
        self._epochs: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Keras tells no callback of an exception."""
        if self._fit and error:
            with contextlib.suppress(Error):
                self._fit.run.wait()
            self._fit.run.fail(error)
        elif self._fit:
            self._fit.run.finish()

    def on_train_begin(self, logs: object = None) -> None:
        # A loop of the user's own has no params, and begins at its first epoch whatever it is told.
        epochs = (self.params or {}).get("epochs") or 0
        self._fit = self._trials.begin_fit(self._trial, self.model, epochs, may_resume=epochs > 0)
        progress = json.loads(self._fit.run.metadata(_PROGRESS) or "{}")
        self._earlier = progress.get("epochs", [])
        self._epochs = list(self._earlier)
        for one, counters in zip(self._patient, progress.get("counters", ()), strict=False):
            vars(one).update(counters.get(_label(one), {}))
        if progress.get("stopped_early"):
            self.model._initial_epoch = epochs

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.model._initial_epoch = None

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self._fit:
            self._fit.end_batch()

    on_test_batch_begin = on_train_batch_begin

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        model, objective = self.model, self._trials.objective
        if self._fit is None or epoch < self._fit.run.step:  # the user's loop, perhaps its next
            self.on_train_end()
            self._fit = self._trials.begin_fit(self._trial, model, 0, may_resume=False)
        logs = {name: _plain(value) for name, value in (logs or {}).items()}
        self._epochs.append([epoch, logs])
        progress = {
            "epochs": self._epochs,
            "stopped_early": bool(getattr(model, "stop_training", False)),
            "counters": [{_label(one): _counters(one)} for one in self._patient],
            "build": model.get_build_config(),
        }
        self._fit.run.set_metadata(_PROGRESS, json.dumps(progress, default=str))
        score = {objective.name: objective.get_value(logs)} if objective.has_value(logs) else {}
        self._fit.save(epoch + 1, logs | score)

    def on_train_end(self, logs: object = None) -> None:
        self.model._initial_epoch = None
        # The tuner takes the trial's score from the history.
        for epoch, metrics in reversed(self._earlier):
            self.model.history.epoch.insert(0, epoch)
            for name, value in metrics.items():
                self.model.history.history.setdefault(name, []).insert(0, value)
        fit, self._fit, self._earlier, self._epochs = self._fit, None, [], []
        if fit:
            fit.run.finish()
