"""A Python job's steps: where they start, what is saved with them, and which samples they get."""

import argparse
import collections
import dataclasses
import json
import signal
import types
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
from support.curves import read_curves
from support.processes import wait_until
from support.runs import Holder, count_to, damage_step, restore, steps_of


def test_saving_without_restoring_cannot_undo_training(location):
    count_to(location, 1)
    model = {"w": np.full(2000, 7.0)}
    with pytest.raises(sw.InvalidError, match=r"call run.restore\(\)"), sw.Run(location) as run:
        run.track(model=model)
        run.save(5)
    assert model["w"][0] == 7


@pytest.mark.parametrize("pattern", ["model*.safetensors", "state/*.safetensors"])
def test_a_damaged_checkpoint_is_passed_over(location, pattern):
    count_to(location, 2)
    damage_step(location, 2, pattern)
    model = {"w": np.zeros(2000)}
    assert restore(location, model=model) == 1
    assert (model["w"] == 1).all()


def test_rolling_back_and_starting_from_another_run(location, tmp_path):
    count_to(location, 3)
    model, other = {"w": np.zeros(2000)}, Holder("untouched")
    assert restore(tmp_path / "b", {"start_from": location}, model=model, other=other) == 0
    assert (model["w"][0], other.state) == (3, "untouched")
    assert restore(location, {"start_from": 2}, model=model) == 2
    assert model["w"][0] == 2


@pytest.mark.parametrize(
    ("every", "saved"),
    [("0.5 epoch", [3, 6, 9]), ("epoch", [6, 9]), (" 4 Steps", [4, 8, 9]), ("1 h", [9])],
)
def test_intervals_are_written_as_for_the_command(location, every, saved):
    model = np.zeros(1)
    with sw.Run(location, every=every) as run:
        run.track(model=model, data=sw.Batches(12, 2))
        for _ in run.steps(9):
            model += 1
    assert [checkpoint.step for checkpoint in sw.open(location).checkpoints()] == saved


def test_the_run_remembers_its_config(location):
    @dataclasses.dataclass
    class Config:
        optimizer: object
        epochs: int = 1
        workers: int = 1
        activation: object = np.tanh

    def config(lr, **more):
        return Config(argparse.Namespace(lr=lr), **more)

    count_to(location, 1, config=config(0.1), may_change=["workers"])
    count_to(location, 2, config=config(0.1, epochs=2, workers=4), may_change=["workers"])
    assert json.loads(sw.open(location).latest().metadata["config"])["epochs"] == 2
    with pytest.raises(sw.MismatchError, match=r"optimizer\.lr.*0\.[12].*0\.[12]"):
        count_to(location, 3, config=config(0.2), may_change=["workers"])
    count_to(location, 3, config=config(0.2), allow_change=True)
    assert steps_of(location) == [1, 2, 3]


class DotDict(dict):
    __getattr__ = dict.get


def in_a_class(lr):
    return type("Config", (), {"lr": lr, "method": lambda self: 0})


@pytest.mark.parametrize(
    "make",
    [
        in_a_class,
        lambda lr: in_a_class(lr)(),
        lambda lr: DotDict(lr=lr),
        lambda lr: {"optimizer": DotDict(lr=lr)},
        lambda lr: {"optimizer": types.SimpleNamespace(lr=lr)},
        collections.namedtuple("Config", "lr"),
    ],
)
def test_a_change_shows_in_any_kind_of_config(location, make):
    count_to(location, 1, config=make(0.1))
    count_to(location, 2, config=make(0.1))
    with pytest.raises(sw.MismatchError, match=r"lr\b.*0\.[12].*0\.[12]"):
        count_to(location, 3, config=make(0.2))


@pytest.mark.parametrize(
    ("metric", "best"),
    [("loss/val", 1), ("val_loss_epoch", 1), ("Perplexity", 1), ("lossless", 3), ("answer", 3)],
)
def test_a_metrics_name_says_which_way_is_better(location, metric, best):
    with sw.Run(location, every=1, keep=sw.Keep(best=metric)) as run:
        run.track(model=np.ones(1))
        for step in run.steps(3):
            run.set_metrics({metric: step})
    assert sw.open(location).best().step == best


def test_a_step_that_was_left_is_not_saved(location, stepwell, capfd):
    model = {"w": np.zeros(2000)}
    with pytest.raises(ZeroDivisionError), sw.Run(location, every=2) as run:
        run.track(model=model)
        for step in run.steps(9):
            model["w"] += 1
            run.wait()
            _ = 1 / (3 - step)
    assert steps_of(location) == [2]
    status = stepwell.status(location)
    assert status["state"] == "failed"
    assert "ZeroDivisionError: division by zero" in status["explanation"]

    for keep_it in (False, True):
        with sw.Run(location) as run:
            run.track(model=model)
            for step in run.steps(9):
                model["w"] += 1
                with pytest.raises(sw.InvalidError, match=r"save\(step \+ 1\)"):
                    run.save(step)
                if step == 4:
                    if keep_it:
                        run.save(step + 1)
                    break
        assert steps_of(location) == [2, 5][: 1 + keep_it]
        assert ("which is not saved" in capfd.readouterr().err) != keep_it
    assert sw.open(location).latest().read()["w"][0] == 5


def test_a_loop_of_ones_own_saves_by_epoch_and_stops(location, monkeypatch):
    monkeypatch.setenv("STEPWELL_RUN", location)
    batches = sw.Batches(10, 4)
    with sw.Run(every="1 epoch") as run:
        run.track(data=batches)
        for _ in range(run.restore(), 7):
            next(batches)
            run.end_step()
    assert steps_of(location) == [3, 6, 7]
    with pytest.raises(sw.Stopped) as stopped, sw.Run() as run:
        run.track(data=batches)
        run.restore()
        signal.raise_signal(signal.SIGUSR1)
        wait_until(lambda: (next(batches), run.end_step()) is None)
    assert stopped.value.code == 75
    assert sw.open().latest().read("data")["position"] == stopped.value.step > 7


def test_metrics_metadata_and_side_files(location, tmp_path, stepwell):
    with sw.Run(location, keep=sw.Keep(last=1, best="loss")) as run:
        run.track(model=np.ones(2))
        run.set_side_file("config.json", "{}")
        run.set_metadata("note", "kept")
        for step, loss in enumerate([3, 1, 2], 1):
            run.set_metrics(loss=np.float32(loss))
            run.save(step)
    reader = sw.open(location)
    assert [dataclasses.asdict(one) for one in reader.checkpoints()] == stepwell.ls(location)
    assert (reader.best().step, reader.latest().step, reader.best().metrics) == (2, 3, {"loss": 1})
    reader.best().export(tmp_path / "out")
    with reader.latest() as checkpoint:
        for folder in (tmp_path / "out", checkpoint.folder()):
            assert (folder / "config.json").read_text() == "{}"
    with sw.Run(location) as run:
        run.track(model=np.ones(2))
        run.restore()
        assert run.metadata("note") == "kept"


def test_logged_values_become_curves(location):
    with sw.Run(location) as run:
        run.track(model=np.ones(1))
        for step in run.steps(3):
            run.log({"a/b": np.float32(step)}, loss=1 / 2**step)
        with pytest.raises(sw.InvalidError, match="finished"):
            run.log(loss=0)
    assert read_curves(Path(location, "curves")) == {
        ("train", "a/b"): [(1, 0), (2, 1), (3, 2)],
        ("train", "loss"): [(1, 1), (2, 0.5), (3, 0.25)],
    }


def test_batches_cover_each_epoch_at_any_rank_count():
    alone = sw.Batches(23, 5, seed=3)
    epochs = [np.concatenate([next(alone) for _ in range(alone.per_epoch)]) for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23))
    assert epochs[0].tolist() != epochs[1].tolist()
    shares = [sw.Batches(23, 5, seed=3, share=(rank, 3)) for rank in range(3)]
    together = np.concatenate([next(share) for _ in range(10) for share in shares])
    assert together.tolist() == np.concatenate(epochs).tolist()
    dropping = sw.Batches(23, 5, seed=3, drop_last=True)
    kept = np.concatenate([next(dropping) for _ in range(8)])
    assert kept.tolist() == [*epochs[0][:20], *epochs[1][:20]]
    assert len(next(sw.Batches(1, 4, share=(0, 4)))) == 1
