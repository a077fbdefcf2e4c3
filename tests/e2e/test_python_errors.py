"""The Python package's exceptions."""

import os
import pickle

import numpy as np
import pytest
import stepwell as sw
from support.runs import Holder, restore, save_one, steps_of


def test_errors_are_typed_and_worded_as_the_commands(location, stepwell):
    with pytest.raises(sw.NotFoundError) as caught:
        sw.open(location).latest()
    assert str(caught.value) in stepwell.run("ls", location, expect=caught.value.exit_status).stderr
    assert repr(pickle.loads(pickle.dumps(caught.value))) == repr(caught.value)
    with pytest.raises(LookupError, match="no new checkpoint after waiting"):
        next(sw.follow(location, timeout=0.05))
    with sw.Run(location) as run:
        run.track(model=np.ones(1))
        run.restore()
        with pytest.raises(sw.NotOwnerError, match="belongs to another job"):
            restore(location, model=np.ones(1))
    with pytest.raises(sw.Error, match="'model' has turned NaN"):
        save_one(location, model=np.array([np.nan]))
    save_one(location, 1, {"allow_nan": True}, model=np.array([np.nan]))


def test_an_objects_own_exception_comes_out_as_it_was_raised(location):
    class Failing(Holder):
        def state_dict(self):
            return 1 / self.state

    thing = Failing(1)
    with pytest.raises(ZeroDivisionError), sw.Run(location) as run:
        run.track(thing=thing)
        for _ in run.steps(1):
            thing.state = 0
    assert steps_of(location) == []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sw.Keep(evaluators=[1]), "take names"),
        (lambda: sw.Batches(9, 2, share=2), "a pair"),
    ],
)
def test_bad_options_are_refused_where_they_are_written(make, words):
    with pytest.raises(sw.InvalidError, match=words):
        make()


def circle():
    looped = []
    looped.append(looped)
    return looped


@pytest.mark.parametrize(
    ("options", "objects", "words"),
    [
        ({"every": 0}, {}, "every must be a whole number of 1 or more"),
        ({"every": "soon"}, {}, "every: "),
        ({"every": "0 epochs"}, {}, "every must be above 0"),
        ({"every": "2 epochs"}, {"model": np.ones(1)}, "track one stepwell.Batches"),
        ({"keep": 3}, {}, "stepwell.Keep"),
        ({"max_time": -1}, {}, "max_time must be a time"),
        ({"stop_signals": ["KILL"]}, {}, "not a signal that can ask for a stop"),
        ({"config": [1]}, {}, "config must be a dict"),
        ({"config": {"a": circle()}}, {}, "in a circle"),
        ({}, {}, "nothing is tracked"),
        ({}, {"count": 3}, "'count' is a int, which cannot be restored in place"),
        ({}, {"a/b": {}}, "cannot name an object"),
        ({}, {"x": {"f": print}}, "'x/f' is a builtin_function_or_method, and nothing is pickled"),
        ({}, {"x": np.array(["text"])}, "'x' is an array of <U4"),
        ({}, {"x": circle()}, "in a circle"),
        ({}, {"x": {"a.b": np.ones(1), "a": {"b": np.ones(1)}}}, "two arrays would be saved as"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(location, options, objects, words):
    with pytest.raises(sw.InvalidError) as caught:
        restore(location, options, **objects)
    assert words in str(caught.value)
    assert not os.path.exists(location)
