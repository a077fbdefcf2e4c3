"""The Keras callback, on PyTorch unless KERAS_BACKEND names another back end."""

import gc
import math
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support.forks import in_fork, kill_this_process
from support.processes import wait_until
from support.program import ROOT, mpirun
from support.python import ENVIRONMENT, SCRIPTS, python_under, start_script
from support.runs import steps_of, stored_run

os.environ.update(OMP_NUM_THREADS="1", KERAS_BACKEND=os.environ.get("KERAS_BACKEND", "torch"))

import keras  # noqa: E402
import stepwell as sw  # noqa: E402
from stepwell.keras import Checkpoints  # noqa: E402

OTHER_KERAS = ROOT / ".tools/other-keras"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 4)).astype(np.float32)
Y = X[:, :1] + RANDOM.normal(size=(48, 1)).astype(np.float32)


class Net(keras.Model):
    """Two of its layers have one name, and the others get a new one each time."""

    def __init__(self, width):
        super().__init__()
        self.first = keras.layers.Dense(width, name="same")
        self.normalize = keras.layers.BatchNormalization()
        self.dropouts = [keras.layers.Dropout(0.2), keras.layers.Dropout(0.2, seed=1)]
        self.second = keras.layers.Dense(width, name="same")
        self.last = keras.layers.Dense(1)

    def call(self, x, training=False):
        x = self.first(x)
        for layer in (self.normalize, *self.dropouts):
            x = layer(x, training=training)
        return self.last(self.second(x))


def new_model(seed=0, width=4):
    keras.utils.set_random_seed(seed)
    model = Net(width)
    model(X)
    # Keras would show PyTorch only one of two namesakes, and never clear the other's gradients.
    getattr(model.first, "torch_params", None)
    model.compile(keras.optimizers.Adam(0.2), "mse", metrics=["hinge"])
    return model


def fit(model, *callbacks, epochs=4, **options):
    # Keras begins its order of samples anew with each fit().
    options = {"validation_split": 1 / 3, "batch_size": 16, "shuffle": False, **options}
    return model.fit(X, Y, epochs=epochs, callbacks=list(callbacks), verbose=0, **options)


def bits(model):
    return [weight.tobytes() for weight in model.get_weights()]


def at_epoch(number, action):
    def on_epoch_begin(epoch, _logs):
        if epoch == number:
            action()

    return keras.callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin)


@pytest.fixture(scope="module")
def unbroken():
    model = new_model()
    fit(model)
    return bits(model)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="this back end cannot fork")
def test_killed_and_resumed_it_ends_with_the_same_bits(location, unbroken):
    def die_once_saved():
        wait_until(lambda: steps_of(location) == [1, 2])
        kill_this_process()

    assert in_fork(fit, new_model(), Checkpoints(location), at_epoch(2, die_once_saved)) == -9
    model = new_model(seed=1)
    assert fit(model, Checkpoints(location)).epoch == [2, 3]
    assert bits(model) == unbroken
    assert fit(model, Checkpoints(location)).epoch == []
    assert fit(model, epochs=1).epoch == [0]


def test_a_stop_signal_ends_fit_after_a_save(location):
    preempt = at_epoch(1, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(sw.Stopped) as stopped:
        fit(new_model(), Checkpoints(location), preempt, epochs=100_000)
    assert steps_of(location)[-1] == stopped.value.step >= 2


def test_fit_can_be_called_again_after_an_exception(location, unbroken):
    def interrupt():
        wait_until(lambda: steps_of(location) == [1, 2])
        raise KeyboardInterrupt

    first = Checkpoints(location)
    with pytest.raises(KeyboardInterrupt):
        fit(new_model(), first, at_epoch(2, interrupt))
    model = new_model(seed=1)
    assert fit(model, Checkpoints(location)).epoch == [2, 3]
    assert bits(model) == unbroken


def test_it_remembers_what_it_trains(location):
    fit(new_model(), callback := Checkpoints(location), epochs=1)
    assert set(dir(callback)) - set(dir(keras.callbacks.Callback())) == {"_Checkpoints__stepwell"}
    changes = {
        r"layers.\d.rate is 0.5 here and was 0.2": lambda m: setattr(m.dropouts[0], "rate", 0.5),
        "optimizer.learning_rate is 0.5 here": lambda m: m.compile(
            keras.optimizers.Adam(0.5), "mse"
        ),
        'loss is "huber" here': lambda m: m.compile(keras.optimizers.Adam(0.2), "huber"),
    }
    for words, change in changes.items():
        change(model := new_model())
        with pytest.raises(sw.MismatchError, match=words):
            fit(model, Checkpoints(location))

    model.compile(keras.optimizers.Adam(0.2), keras.losses.MeanSquaredError())
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    for epochs, trained in [(2, model), (3, model), (4, new_model(seed=1))]:
        assert fit(trained, halve, Checkpoints(location), epochs=epochs).epoch == [epochs - 1]


def test_twenty_models_save_every_epoch_and_load_their_best(tmp_path):
    held, best_epochs, kept = [], set(), []
    gc.collect()
    for number in range(20):
        model, by_epoch = new_model(seed=number), []
        remember = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, model=model, by_epoch=by_epoch: by_epoch.append(bits(model))
        )
        location = tmp_path / str(number)
        kept.append(Checkpoints(location))  # so that nothing is left to the garbage collector
        losses = fit(model, kept[-1], remember, epochs=3).history["val_loss"]
        assert steps_of(location) == [1, 2, 3]
        with sw.open(location).best() as best:
            best.load(model=model)
        assert best.step == np.argmin(losses) + 1
        assert bits(model) == by_epoch[best.step - 1]
        best_epochs.add(best.step)
        held.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])
    assert len(best_epochs) > 1
    assert (np.array(held[-1]) <= held[0]).all(), held


@pytest.mark.parametrize("make_metric", [lambda: "hinge", keras.metrics.Hinge])
def test_the_best_is_among_the_epochs_that_were_validated(location, make_metric):
    model = new_model()
    model.compile(model.optimizer, "mse", metrics=["acc", make_metric()])
    checkpoints = Checkpoints(location, keep=sw.Keep(best="val_hinge"))
    errors = fit(model, checkpoints, epochs=5, validation_freq=2).history["val_hinge"]
    assert sw.open(location).best().step == 2 * (np.argmin(errors) + 1)
    assert math.isnan(sw.open(location).latest().metrics["val_hinge"])


def test_mistakes_are_named(location, capfd):
    fit(new_model(), Checkpoints(location, keep=sw.Keep(best="val_acc")), epochs=1)
    assert re.search("'val_acc'.* only .*val_hinge", capfd.readouterr().err)
    with pytest.raises(sw.MismatchError, match=r"0\.kernel.*\[4, 5\]"):
        fit(new_model(width=5), Checkpoints(location))
    with pytest.raises(sw.InvalidError, match="build"):
        sw.open(location).latest().load(model=Net(4))
    with pytest.raises(sw.InvalidError, match="saves every epoch"):
        Checkpoints(location, every="10 min")


def normalizing():
    # In another type than its weights', the layer cannot compute with views of them.
    return keras.layers.Normalization(dtype="mixed_float16")


def wrapped_module():
    if keras.backend.backend() != "torch":
        pytest.skip("only on PyTorch can a model hold a torch module")
    import torch

    return keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4), output_shape=(None, 4))


@pytest.mark.parametrize("make_layer", [normalizing, wrapped_module])
def test_a_loaded_model_predicts_as_the_saved_one(location, make_layer):
    trained, fresh = (
        keras.Sequential([keras.Input((4,)), make_layer(), keras.layers.Dense(1)]) for _ in range(2)
    )
    if make_layer is normalizing:
        trained.layers[0].adapt(X + 5)
    trained.compile("adam", "mse")
    fit(trained, Checkpoints(location), epochs=1)
    sw.open(location).latest().load(model=fresh)
    np.testing.assert_array_equal(fresh.predict(X, verbose=0), trained.predict(X, verbose=0))


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        self(X)
        self.compile(loss="mse")
        self.critic_optimizer, self.others = keras.optimizers.Adam(), [keras.optimizers.Adam()]

    def call(self, x):
        return self.dense(x)


def test_all_of_a_models_optimizers_are_saved(location):
    with pytest.raises(sw.InvalidError, match=r"'critic_optimizer' .* build\(\)"):
        fit(TwoOptimizers(), Checkpoints(location), epochs=1)
    for iterations in (7, 0):
        model = TwoOptimizers()
        optimizers = [model.critic_optimizer, *model.others]
        for optimizer in optimizers:
            optimizer.build(model.trainable_variables)
            optimizer.iterations.assign(iterations)
        fit(model, Checkpoints(location), epochs=1)
    assert [int(optimizer.iterations.numpy()) for optimizer in optimizers] == [7, 7]


def test_two_ranks_save_and_resume(processes, stepwell, location):
    job = start_script(processes, "keras_job.py", location, launcher="mpirun", ranks=2).wait()
    assert job.stdout.count("resumed to the same bits") == 2
    assert [(one["step"], one["ranks"]) for one in stepwell.ls(location)] == [(1, 2), (2, 2)]


@pytest.mark.skipif(not OTHER_KERAS.exists(), reason="scripts/test installs another Keras")
def test_a_rank_with_another_keras_is_named_before_the_first_step(processes, location):
    script = [*python_under("alone", 1), SCRIPTS / "keras_job.py", location]
    other = ["env", f"PYTHONPATH={OTHER_KERAS}:{ENVIRONMENT['PYTHONPATH']}"]
    command = [*mpirun(1), *script, ":", "-n", "1", *other, *script]
    job = processes.run(*command, env=ENVIRONMENT, expect=None)
    version = (ROOT / "requirements/other-keras.txt").read_text().strip().partition("==")[2]
    assert job.status != 0
    assert re.search(rf"MismatchError.*rank 1 .*has keras {version}", job.stderr, re.DOTALL)
    assert "a step begins" not in job.stdout
    assert not Path(location).exists()


def test_the_example(processes, location):
    example, back_end = ROOT / "examples/keras_mlp.py", {"KERAS_BACKEND": "torch"}
    job = start_script(processes, example, location, "--epochs=1", env=back_end).wait()
    assert float(job.stdout.split()[-1]) > 0.78
    assert steps_of(location) == [1]


def test_a_run_of_format_1_resumes(location):
    if keras.backend.backend() != "torch":
        pytest.skip("it was trained on PyTorch, and other back ends draw other numbers")
    resumed, stock = new_model(), new_model()
    fit(stock)
    assert fit(resumed, Checkpoints(stored_run("keras", location))).epoch[-2:] == [2, 3]
    assert steps_of(location) == [2, 3, 4]
    np.testing.assert_allclose(
        resumed.last.get_weights()[0], stock.last.get_weights()[0], atol=0.01
    )


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="this back end cannot fork")
def test_a_stall_is_judged_by_batches_and_not_by_epochs(location, capfd):
    def read_a_batch(batch, logs):
        time.sleep(600 if batch == 12 else 0.5)

    def train():
        slow = keras.callbacks.LambdaCallback(on_train_batch_begin=read_a_batch)
        fit(new_model(), Checkpoints(location, timeouts=sw.Timeouts(step=4)), slow, batch_size=2)

    began = time.monotonic()
    assert in_fork(train) == 1
    assert time.monotonic() - began > 12 * 0.5 + 4
    assert "rank 0 is in `read_a_batch`" in capfd.readouterr().err
