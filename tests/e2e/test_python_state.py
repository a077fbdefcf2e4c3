"""What the Python package can track, and how it comes back. PyTorch is in test_pytorch.py."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
from safetensors.numpy import load_file
from support.runs import Holder, restore, save_one


def test_plain_state_comes_back_as_it_was(location):
    state = {
        "numbers": [1, 2**70, -0.0, float("inf"), 1e-320, True, None, 1 + 2j, np.float32(0.1)],
        "text": ("é\n\0\udc80", b"\xff", Path("a/b"), range(1, 9, 2), ["torch"], "numpy"),
        "keys": {1: "a", (2, "b"): {3.5: []}, None: {}},
        "bags": [{3, 1}, frozenset("a"), collections.Counter({4: 2}), collections.deque([1], 5)],
        "arrays": [np.array(3, np.int8), np.zeros((0, 2), np.uint16), np.array([True, False])],
    }
    save_one(location, thing=Holder(state))
    fresh = Holder()
    assert restore(location, thing=fresh) == 1
    assert repr(fresh.state) == repr(state)
    assert repr(sw.open(location).latest().read("thing")) == repr(state)


def test_arrays_of_any_layout_are_filled_in_place(location, tmp_path):
    def make(values):
        frozen = values[:4].copy()
        frozen.flags.writeable = False
        tied = values.astype(np.float16)
        return {
            "fortran": np.asfortranarray(values.reshape(4, 6)),
            "stepped": values.copy()[::-3],
            "big_endian": values.astype(">i4"),
            "frozen": frozen,
            "tied": tied,
            "same": tied,
            "view": tied[:],
        }

    saved, fresh = make(np.arange(24.0)), make(np.zeros(24))
    before = dict(fresh)
    save_one(location, model=saved)
    restore(location, model=fresh)
    for name, array in saved.items():
        np.testing.assert_array_equal(fresh[name], array)
        assert (fresh[name] is before[name]) == (name != "frozen")
    sw.open(location).export(tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert set(exported) == set(saved) - {"same", "view"}
    np.testing.assert_array_equal(exported["fortran"], saved["fortran"])


def test_arrays_of_other_libraries_are_read_through_dlpack(location):
    class Foreign:
        def __init__(self, array):
            self.array, self.shape = array, array.shape

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    save_one(location, model=Holder({"w": Foreign(np.arange(3.0))}))
    own = np.zeros(3)
    fresh = Holder({"w": Foreign(own)})
    restore(location, model=fresh)
    assert fresh.state["w"].tolist() == [0, 1, 2]
    assert not own.any()


def test_state_may_grow_move_and_shrink_between_saves(location):
    stats = {"history": np.zeros(0), "gone": 1}
    with sw.Run(location, every=1) as run:
        run.track(stats=stats)
        for step in run.steps(3):
            stats["history"] = np.append(stats["history"], step)
            stats[f"late{step}"] = np.full(100_000 // (step + 1), step)
            stats.pop(f"late{step - 1}", None)
            stats.pop("gone", None)
    assert sw.open(location).checkpoint(2).read("stats")["history"].tolist() == [0, 1]
    fresh = {"history": np.zeros(0), "gone": 1}
    restore(location, stats=fresh)
    assert repr(fresh) == repr(stats)


def test_changes_right_after_a_save_stay_out_of_it(location):
    weights = np.ones(4_000_000)
    with sw.Run(location) as run:
        run.track(model=weights)
        for step in (1, 2):
            run.save(step)
            weights += 1
    for step in (1, 2):
        assert (sw.open(location).checkpoint(step).read() == step).all()


def test_keys_that_do_not_fit_are_listed_unless_allowed(location, capfd):
    save_one(location, model={"same": np.ones(2), "extra": np.ones(2), "shape": np.ones(2)})

    def by_resume(model, allow):
        restore(location, {"allow_change": allow}, model=model)

    def by_reader(model, allow):
        sw.open(location).latest().load(model=model, allow_change=allow)

    for load in (by_resume, by_reader):
        model = {"same": np.zeros(2), "missing": np.zeros(2), "shape": np.zeros(3)}
        with pytest.raises(sw.MismatchError) as caught:
            load(model, False)
        assert not model["same"].any()
        capfd.readouterr()
        load(model, True)
        for text in (str(caught.value), capfd.readouterr().err):
            assert "'missing' is not in the checkpoint" in text
            assert "'extra' is only in the checkpoint" in text
            assert "'shape' is F64 [3] here and F64 [2] in the checkpoint" in text
        assert {name: array.sum() for name, array in model.items()} == {
            "same": 2,
            "missing": 0,
            "shape": 0,
        }


def test_objects_that_come_or_go_are_named(location):
    save_one(location, model=np.ones(1), old=Holder(1), data=sw.Batches(10, 2, seed=1))
    with pytest.raises(sw.MismatchError) as caught:
        restore(location, model=np.ones(1), new=Holder(1), data=sw.Batches(10, 2, seed=2))
    assert "'new' is not in the checkpoint" in str(caught.value)
    assert "'old/@json' is only in the checkpoint" in str(caught.value)
    assert "'data' has seed=2 here and 1 in the checkpoint" in str(caught.value)


def test_random_generators_resume(location):
    def draw(own):
        return [random.random(), np.random.normal(), *(one.random() for one in own.values())]

    def generators():
        return {"a": random.Random(), "b": np.random.default_rng(), "c": np.random.RandomState()}

    first, second = generators(), generators()
    draw(first)
    save_one(location, **first)
    expected = draw(first)
    restore(location, **second)
    assert draw(second) == expected
    restore(location, {"rng": False}, **second)
    assert [a == b for a, b in zip(draw(second), expected, strict=True)] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("name", ["model", "stats"])
def test_arrays_that_training_has_reshaped_resume(location, name):
    def make():
        return {
            "history": np.zeros(1),
            "count": np.array(0),
            "fixed": np.zeros(2),
            "gone": np.ones(1),
        }

    state, single = make(), np.zeros(1)
    with sw.Run(location) as run:
        run.track(**{name: state}, single=single)
        for _ in run.steps(1):
            state |= {
                "history": np.ones(3),
                "count": np.array(0.5),
                "best": 3,
                "late": [np.ones(1)],
            }
            del state["gone"]
            single.resize(2, refcheck=False)
    fresh, single = make(), np.ones(1)
    restore(location, **{name: fresh}, single=single)
    assert (repr(fresh), single.tolist()) == (repr(state), [0, 0])
    with pytest.raises(sw.MismatchError, match=r"fixed' is F64 \[3\] here"):
        restore(location, **{name: make() | {"fixed": np.zeros(3)}}, single=single)


def test_views_orders_and_containers_come_back_as_they_were(location):
    pair, flat = collections.namedtuple("Pair", "left right"), np.arange(6.0)
    state = collections.OrderedDict(
        arrays=pair(flat, flat[2:4]),
        turned=np.ones((2, 3), order="F"),
        lists=collections.defaultdict(list, a=[1]),
    )
    save_one(location, thing=Holder(state))
    restore(location, thing=(fresh := Holder()))
    assert repr(fresh.state) == repr(state)
    assert np.shares_memory(*fresh.state["arrays"])
    assert fresh.state["turned"].flags.f_contiguous


def test_generators_are_restored_after_objects_that_draw_from_them(location):
    class Drawing(Holder):
        def load_state_dict(self, _state):
            random.random()

    save_one(location, thing=Drawing())
    expected = random.random()
    restore(location, thing=Drawing())
    assert random.random() == expected


def test_an_array_on_a_device_that_numpy_cannot_read_is_refused(location):
    class OnDevice:
        """As CuPy's arrays answer."""

        def __dlpack__(self, **_options):
            raise BufferError("not on the CPU")

        def __array__(self, *_, **__):
            raise TypeError("no implicit conversion")

    with pytest.raises(sw.InvalidError, match=r"'w' is a .*OnDevice.*torch\.from_dlpack"):
        restore(location, model={"w": OnDevice()})


@pytest.mark.parametrize("size", [2, 5_000_000])
@pytest.mark.parametrize("trained", [0, 3, 30])
def test_weights_that_stop_changing_are_warned_of(location, capfd, size, trained):
    model = {"frozen": np.zeros(size), "w": np.zeros(size)}
    with sw.Run(location, every=3, keep=sw.Keep(last=1)) as run:
        run.track(model=model)
        for step in run.steps(21):
            if step >= trained:
                model = dict(model, w=model["w"] + 1)
            elif step % 2:
                model["w"][-1] += 1
            else:
                model["w"] = model["w"].copy()
    assert capfd.readouterr().err.count("no byte of the model has changed") == (trained < 30)
    assert sw.open(location).latest().read()["w"][-1] == min(trained, 21) // 2
