"""Loops as people write them resume to the same values, or are warned of, and only then."""

import copy

import numpy as np
import pytest
import stepwell as sw
import torch


def train(location, build, *totals, every=3):
    """`build` gives the objects to track, and a step that returns what to compare."""
    seen = []
    for total in totals:
        torch.manual_seed(0)
        objects, step = build()
        with sw.Run(location, every=every) as run:
            run.track(**objects)
            seen += [repr(step(number)) for number in run.steps(total)]
    return seen


def backward(model):
    model(torch.randn(3, 2)).pow(2).mean().backward()


def best_starts_as_the_model():
    model = torch.nn.Linear(2, 2)
    optimizer, best = torch.optim.SGD(model.parameters(), 0.1), {"weights": model.state_dict()}

    def step(number):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()
        if number == 0:
            best["weights"] = copy.deepcopy(model.state_dict())
        return model.weight, best

    return {"model": model, "optimizer": optimizer, "best": best}, step


def the_model_leaves_its_start():
    model = {"w": np.zeros(2)}
    start = dict(model)

    def step(_):
        model["w"] = model["w"] + 1
        return model, start

    return {"model": model, "start": start}, step


def state_is_reset_to_a_constant():
    zeros = torch.zeros(2)
    state = {"hidden": zeros}

    def step(number):
        state["hidden"] = zeros if number % 4 == 3 else state["hidden"] + 1
        return state

    return {"state": state}, step


def two_names_for_one_array():
    first = np.zeros(2)
    state = {"first": first, "same": first, "joins": np.ones(2)}

    def step(_):
        state["joins"] = first
        first[0] += 1
        return state

    return {"state": state}, step


def a_generator_spawns_others():
    generator = np.random.default_rng(0)
    return {"generator": generator}, lambda _: generator.spawn(1)[0].random()


@pytest.mark.parametrize(
    "build",
    [
        best_starts_as_the_model,
        the_model_leaves_its_start,
        state_is_reset_to_a_constant,
        two_names_for_one_array,
        a_generator_spawns_others,
    ],
)
def test_a_resumed_loop_equals_an_unbroken_one(tmp_path, build):
    assert train(tmp_path / "a", build, 2, 5, 9) == train(tmp_path / "b", build, 9)


def test_a_rebound_entry_must_still_fit(location):
    train(location, the_model_leaves_its_start, 2)
    with pytest.raises(sw.MismatchError, match="'w'"):
        train(location, lambda: ({"model": {"w": np.zeros(3)}, "start": {"w": np.zeros(2)}}, id), 3)


def loop(update_every=1, accumulate=False, replace_at=None, frozen=False):
    def build():
        base, head = torch.nn.Linear(2, 2).requires_grad_(not frozen), torch.nn.Linear(2, 1)
        model = torch.nn.Sequential(base, head)
        optimizer = torch.optim.Adam(model.parameters())

        def step(number):
            nonlocal optimizer
            if number == replace_at:
                optimizer = torch.optim.Adam(model.parameters())
            if not accumulate or number % update_every == 0:
                optimizer.zero_grad()
            backward(model)
            if (number + 1) % update_every == 0:
                optimizer.step()

        return {"model": base, "head": head, "optimizer": optimizer}, step

    return build


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({}, None),
        ({"frozen": True}, None),
        ({"update_every": 2}, None),
        ({"update_every": 3, "accumulate": True}, None),
        ({"update_every": 2, "accumulate": True}, "step 3 was saved while gradients"),
        ({"update_every": 4, "accumulate": True}, "step 3 was saved while gradients"),
        ({"replace_at": 2}, "another optimizer has taken its place"),
    ],
)
def test_only_a_loop_that_loses_state_is_warned_of(location, capfd, options, warning):
    train(location, loop(**options), 12)
    warnings = [line for line in capfd.readouterr().err.splitlines() if "warning:" in line]
    assert [warning in line for line in warnings] == [True] if warning else not warnings
