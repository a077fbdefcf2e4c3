"""For KerasTuner: tuners that give each trial a stepwell run."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import keras_tuner
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch

from . import _core
from ._errors import Error, InvalidError, NotFoundError
from ._keras_oracle import check_version, reload_oracle, write_files_atomically
from ._keras_trials import TrialCheckpoints, Trials
from ._options import Location

__all__ = ["BayesianOptimization", "GridSearch", "Hyperband", "RandomSearch", "Tuner"]

_PARENT = "tuner/trial_id"  # of a trial of Hyperband


class Tuner(keras_tuner.Tuner):  # type: ignore[misc]
    """Saves each epoch of each trial, and a search that is started again goes on from there.

    The runs lie under `location`, by default `runs` in the project's folder. `run_options` are
    those of stepwell.Run. For another tuner, derive from both, with this one first.
    """

    def __init__(
        self,
        *arguments: Any,
        location: Location | None = None,
        run_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if location is not None and keywords.get("overwrite"):
            raise InvalidError(
                "overwrite=True would leave the runs under `location`, and the new search would go "
                "on from them; give it a location and a project_name of its own"
            )
        if keywords.get("overwrite"):
            _core.warn("with overwrite=True, a killed search does not go on, but starts anew")
        check_version()
        write_files_atomically()
        super().__init__(*arguments, **keywords)
        root = os.path.join(self.project_dir, "runs") if location is None else location
        self.__stepwell = Trials(self, os.fspath(root), dict(run_options or {}))
        # KerasTuner looks only for the file of this process's own tuner.
        if not os.path.exists(self._get_tuner_fname()):
            reload_oracle(self)

    def reload(self) -> None:
        reload_oracle(self, super().reload)

    def on_search_begin(self) -> None:
        self.save()  # or a search that is killed in its first trial would not be found again
        super().on_search_begin()

    def run_trial(self, trial: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            with self.__stepwell.training(trial):
                return super().run_trial(trial, *arguments, **keywords)
        except Error as error:
            # Any other error would use up this trial and the next, and none of them is at fault.
            raise keras_tuner.errors.FatalError(f"trial {trial.trial_id}: {error}") from error

    def _build_and_fit_model(self, trial: Any, *arguments: Any, **keywords: Any) -> Any:
        others = [one for one in keywords.get("callbacks", ()) if type(one) is not SaveBestEpoch]
        with TrialCheckpoints(self.__stepwell, trial, others) as checkpoints:
            keywords["callbacks"] = [*others, checkpoints]
            return super()._build_and_fit_model(trial, *arguments, **keywords)

    def _build_hypermodel(self, hp: Any) -> Any:
        trials, parent = self.__stepwell, hp.values.get(_PARENT)
        if parent is None or not trials.runs_of(parent):
            return super()._build_hypermodel(hp)
        del hp.values[_PARENT]  # Hyperband would look for its own file
        try:
            model = super()._build_hypermodel(hp)
        finally:
            hp.values[_PARENT] = parent
        if trials.is_training:
            trials.load_best(parent, model)
        return model

    def load_model(self, trial: Any) -> Any:
        """With the weights of the trial's best epoch, in any of its executions."""
        trials = self.__stepwell
        if not trials.runs_of(trial.trial_id) and trial.status == "COMPLETED":
            return super().load_model(trial)  # KerasTuner alone has trained it
        model = self._try_build(trial.hyperparameters)
        trials.load_best(trial.trial_id, model)
        return model

    def get_best_models(self, num_models: int = 1) -> list[Any]:
        """KerasTuner fills the list up with unfinished trials. Those with no epoch are left out."""
        models = []
        for trial in self.oracle.get_best_trials(num_models):
            unsaved = () if trial.status == "COMPLETED" else (NotFoundError,)
            with contextlib.suppress(*unsaved):
                models.append(self.load_model(trial))
        return models


class BayesianOptimization(Tuner, keras_tuner.BayesianOptimization):  # type: ignore[misc]
    pass


class GridSearch(Tuner, keras_tuner.GridSearch):  # type: ignore[misc]
    pass


class Hyperband(Tuner, keras_tuner.Hyperband):  # type: ignore[misc]
    pass


class RandomSearch(Tuner, keras_tuner.RandomSearch):  # type: ignore[misc]
    pass
