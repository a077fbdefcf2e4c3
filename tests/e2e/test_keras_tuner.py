"""KerasTuner's searches, with a run for each trial."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support.forks import in_fork, kill_this_process
from support.processes import DEADLINE, wait_until
from support.program import ROOT
from support.python import free_port, start_script
from support.runs import steps_of

os.environ.update(OMP_NUM_THREADS="1", KERAS_BACKEND=os.environ.get("KERAS_BACKEND", "torch"))

import keras  # noqa: E402
import keras_tuner  # noqa: E402
import stepwell as sw  # noqa: E402
from stepwell import keras_tuner as tuners  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 4)).astype(np.float32)
Y = X[:, :1] + RANDOM.normal(size=(24, 1)).astype(np.float32)
EPOCHS = []  # that this process has begun


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With PyTorch loaded, KerasTuner's collections take longer than these trials.
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    EPOCHS.clear()


def build(hp):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(hp.Choice("width", [2, 3, 5])), keras.layers.Dropout(0.2)]
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(hp.Choice("rate", [0.5, 0.3, 0.1, 0.03])), "mse")
    return model


class Actions(keras.callbacks.Callback):
    """By the number of epochs that this process has begun before."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def on_epoch_begin(self, epoch, logs=None):
        self.actions.get(len(EPOCHS), lambda: None)()
        EPOCHS.append(epoch)


def new_tuner(name="own", kind="RandomSearch", model=build, objective="val_loss", **options):
    """The one called "stock" is KerasTuner's own."""
    length = {"max_epochs": 3} if kind == "Hyperband" else {"max_trials": 2}
    tuner = getattr(keras_tuner if name == "stock" else tuners, kind)
    return tuner(model, objective, project_name=name, **{"seed": 1, **length, **options})


def search(tuner, actions=None, *callbacks, epochs=3):
    data = {"validation_data": (X[16:], Y[16:]), "batch_size": 8, "shuffle": False}
    callbacks = [Actions(actions or {}), *callbacks]
    tuner.search(X[:16], Y[:16], epochs=epochs, callbacks=callbacks, verbose=0, **data)
    return tuner


def outcome(tuner):
    trials = tuner.oracle.trials.values()
    assert {trial.status for trial in trials} == {"COMPLETED"}
    scores = {
        one.trial_id: (one.hyperparameters.values, one.score, one.best_step) for one in trials
    }
    models = tuner.get_best_models(3)
    return scores, [[weight.tobytes() for weight in model.get_weights()] for model in models]


def runs(name="own"):
    return sorted(Path(name, "runs").iterdir())


def die_once_saved():
    def newest_has_landed():
        newest = max(runs(), key=lambda run: (run / "log").stat().st_mtime)
        return EPOCHS[-1] + 1 in steps_of(newest)

    wait_until(newest_has_landed)
    kill_this_process()


def test_a_killed_search_goes_on_inside_its_trial_and_ends_as_an_unbroken_one():
    assert in_fork(lambda: search(new_tuner(), {2: die_once_saved})) == -9
    resumed = search(new_tuner(seed=2))
    assert EPOCHS == [2, 0, 1, 2]
    assert outcome(resumed) == outcome(search(new_tuner("stock")))
    assert len(runs()) == 2 and not list(Path("own").rglob("*.h5"))
    best, trial = sw.best("own/runs"), resumed.oracle.get_best_trials()[0]
    assert best.params["rate"] == trial.hyperparameters["rate"]
    assert best.metrics["val_loss"] == trial.score


@long
@pytest.mark.parametrize(
    ("kind", "options", "kills"),
    [
        ("RandomSearch", {"executions_per_trial": 2}, (4, 4)),
        ("GridSearch", {"max_trials": 5}, (4, 6)),
        ("Hyperband", {}, (7, 3)),
        ("RandomSearch", {"objective": ["val_loss", "loss"]}, (4,)),
    ],
)
def test_each_kind_of_search_goes_on_and_no_epoch_is_trained_twice(kind, options, kills):
    expected = outcome(search(new_tuner("stock", kind, **options)))
    unbroken = EPOCHS.copy()
    EPOCHS.clear()

    def die():
        if EPOCHS and unbroken[done + len(EPOCHS)] == EPOCHS[-1] + 1:
            die_once_saved()
        kill_this_process()

    done = 0
    for kill in kills:
        assert in_fork(lambda: search(new_tuner("own", kind, **options), {kill: die})) == -9  # noqa: B023
        done += kill
    assert outcome(search(new_tuner("own", kind, **options))) == expected
    assert unbroken[done:] == EPOCHS


@long
def test_callbacks_keep_their_patience_across_a_kill():
    def train(name, actions=None):
        stopping = keras.callbacks.EarlyStopping("loss", min_delta=99, patience=5)
        slowing = keras.callbacks.ReduceLROnPlateau("loss", min_delta=99, patience=3)
        return search(new_tuner(name, max_trials=1), actions, stopping, slowing, epochs=9)

    assert in_fork(train, "own", {2: die_once_saved}) == -9
    resumed = train("own")
    assert EPOCHS == [2, 3, 4, 5]
    assert outcome(resumed) == outcome(train("stock"))


@long
def test_an_execution_that_stopped_early_is_not_trained_on():
    def train(name, actions=None):
        stopping = keras.callbacks.EarlyStopping("loss", min_delta=99)
        tuner = new_tuner(name, max_trials=1, executions_per_trial=2)
        return search(tuner, actions, stopping, epochs=9)

    assert in_fork(train, "own", {2: kill_this_process}) == -9
    resumed = train("own")
    assert EPOCHS == [0, 1]
    assert outcome(resumed) == outcome(train("stock"))


@long
@pytest.mark.parametrize("epoch", [0, 2])
def test_a_stop_signal_ends_the_search_with_a_save_also_in_a_trials_last_epoch(epoch):
    assert in_fork(lambda: search(new_tuner(), {epoch: lambda: signal.raise_signal(15)})) == 75
    (run,) = runs()
    saved = steps_of(run)[-1]
    resumed = search(new_tuner())
    assert saved > epoch and len(EPOCHS) == 6 - saved
    assert outcome(resumed) == outcome(search(new_tuner("stock")))


@long
def test_a_trial_never_resumes_a_run_of_other_hyperparameters(location):
    first = search(new_tuner(location=location, max_trials=1)).get_best_hyperparameters()[0]
    shutil.rmtree("own")
    EPOCHS.clear()
    second = search(new_tuner(location=location, max_trials=1, seed=5))
    assert second.get_best_hyperparameters()[0].values != first.values
    assert EPOCHS == [0, 1, 2]
    assert outcome(second) == outcome(search(new_tuner("stock", max_trials=1, seed=5)))
    with pytest.raises(sw.InvalidError, match="overwrite=True would leave"):
        new_tuner(location=location, overwrite=True)


@long
@pytest.mark.parametrize("write", range(1, 12))
def test_a_kill_in_the_middle_of_any_of_the_tuners_own_files_loses_no_trial(write):
    def dying():
        writes, replace = itertools.count(1), os.replace
        os.replace = lambda *both: kill_this_process() if next(writes) == write else replace(*both)
        search(new_tuner(), epochs=1)

    assert in_fork(dying) == -9
    scores, models = outcome(search(new_tuner(), epochs=1))
    assert len(scores) == len(models) == 2
    assert len({json.dumps(values) for values, *_ in scores.values()}) == 2


class TwoFits(keras_tuner.HyperModel):
    def build(self, hp):
        return build(hp)

    def fit(self, hp, model, *arguments, **options):
        options["batch_size"] = hp.Choice("batch", [4, 16])
        model.fit(*arguments, **options)
        return model.fit(*arguments, **options)


class OwnLoop(TwoFits):
    def fit(self, hp, model, x, y, callbacks, **_):
        for epoch in range(3):
            for callback in callbacks:
                callback.set_model(model)
                callback.on_epoch_begin(epoch)
            loss = float(model.train_on_batch(x, y))
            for callback in callbacks:
                callback.on_epoch_end(epoch, {"other": loss})
        return loss


@long
@pytest.mark.parametrize(("model", "left"), [(TwoFits(), 8), (OwnLoop(), 3)])
def test_a_hypermodel_with_its_own_fit(model, left):
    assert in_fork(lambda: search(new_tuner(model=model), {4: die_once_saved})) == -9
    resumed = search(new_tuner(model=model))
    assert len(EPOCHS) == left
    assert outcome(resumed) == outcome(search(new_tuner("stock", model=model)))


@long
def test_a_search_that_keras_tuner_began_alone_goes_on():
    expected = outcome(search(new_tuner("stock", "Hyperband")))
    shutil.rmtree("stock")
    EPOCHS.clear()
    assert in_fork(lambda: search(new_tuner("stock", "Hyperband"), {4: kill_this_process})) == -9
    os.rename("stock", "own")
    assert outcome(search(new_tuner("own", "Hyperband"))) == expected


@long
def test_a_failed_trial_is_left_out_and_trouble_with_storage_fails_none(stepwell):
    tuner = search(new_tuner(), {0: lambda: EPOCHS.append(0) or 1 / 0})
    assert len(tuner.get_best_models(2)) == 1
    assert stepwell.status(runs()[0])["state"] == "failed"
    Path("file").touch()
    with pytest.raises(keras_tuner.errors.FatalError, match="trial 0"):
        search(new_tuner("other", location="file"))
    assert len(outcome(search(new_tuner("other")))[0]) == 2


@long
def test_100_trials_in_parallel_workers_with_a_kill_and_a_reader():
    def model(hp):
        hp.Int("more", 1, 10**6)
        return build(hp)

    def take_part(name, actions=None):
        os.environ.update(KERASTUNER_ORACLE_IP="127.0.0.1", KERASTUNER_ORACLE_PORT=str(port))
        os.environ.update(KERASTUNER_TUNER_ID=name, no_proxy="127.0.0.1")
        search(new_tuner(model=model, max_trials=100), actions)

    def start(*arguments):
        started.append(
            multiprocessing.get_context("fork").Process(target=take_part, args=arguments)
        )
        started[-1].start()
        return started[-1]

    def read():
        tuner = new_tuner(model=model, max_trials=100)
        trials = [one for one in tuner.oracle.get_best_trials(2) if one.status == "COMPLETED"]
        for trial, loaded in zip(trials, tuner.get_best_models(2)[: len(trials)], strict=True):
            loss = np.mean(np.square(keras.ops.convert_to_numpy(loaded(X[16:])) - Y[16:]))
            assert loss == pytest.approx(trial.score, rel=1e-4)
        # Those under way retire their epochs as it reads.
        for name in tuner.oracle._retry_queue:
            if found := sorted(Path("own/runs").glob(f"trial_{name}-*/steps/*/manifest.json")):
                wait_until(lambda: steps_of(found[0].parents[2]))  # noqa: B023
                assert tuner.load_model(tuner.oracle.trials[name]).built

    port, started = free_port(), []
    try:
        chief, killed = start("chief"), start("a", {7: kill_this_process})
        start("b"), start("c")
        killed.join(DEADLINE)
        assert killed.exitcode == -9
        start("a")
        deadline = time.monotonic() + 10 * DEADLINE
        while any(one.is_alive() for one in started[2:]) and time.monotonic() < deadline:
            assert in_fork(read) == 0
            started[-1].join(1)
        chief.join(DEADLINE)
        assert [one.exitcode for one in started] == [0, -9, 0, 0, 0]
    finally:
        for one in started:
            one.kill()
    scores, _ = outcome(new_tuner(model=model, max_trials=100))
    assert len(scores) == len(runs()) == 100
    assert {steps_of(run)[-1] for run in runs()} == {3}
    read()


@long
def test_the_example(processes, tmp_path):
    example, back_end = ROOT / "examples/keras_search.py", {"KERAS_BACKEND": "torch"}
    job = start_script(processes, example, tmp_path, "--epochs=3", env=back_end).wait()
    assert float(job.stdout.split()[-1]) < 0.3
    assert sw.best(tmp_path / "sine/runs").metrics["val_loss"] < 0.3
