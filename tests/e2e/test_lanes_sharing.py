"""A shared optimizer gives the bits and the checkpoints of one that is not shared."""

import functools

import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from stepwell.torch import Lanes
from support.lanes import STEPS, Job, assert_bits, by_hand, job_by_hand, run_job, train
from support.torch_ranks import on_ranks
from torch import nn, optim

OPTIMIZERS = [
    functools.partial(optim.SGD, lr=0.1),
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    functools.partial(optim.Adam, amsgrad=True, foreach=True),
    functools.partial(optim.Adagrad, fused=True),
    functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    *(optim.AdamW, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop),
]


def check_optimizers(folder):
    for number, make in enumerate(OPTIMIZERS):
        for steps in (2, STEPS):
            options = {"make_optimizer": make, "steps": steps, "shared": True}
            found = train(folder / str(number), "plain", 4, **options)
        assert_bits(found, by_hand("plain", 4, make_optimizer=make), make)
    assert_bits(train(folder / "scaled", "scaler", 4, shared=True), by_hand("scaler", 4))


def test_every_stock_optimizer_keeps_its_bits_through_a_resume(tmp_path, capfd):
    on_ranks(2, check_optimizers, tmp_path)
    assert "warning" not in capfd.readouterr().err


def go_on(location, steps, shared, **run_options):
    job = Job("plain")
    run_job(job, location, "plain", 5, steps, shared, run_options)
    if not shared:
        return
    states = job.optimizer.state
    held = torch.tensor([state["exp_avg"].numel() for state in states.values()]).sum()
    whole = sum(parameter.numel() for parameter in states)
    assert held < whole / dist.get_world_size() + 100
    dist.all_reduce(held)
    assert held == whole + dist.get_world_size() - 1  # all have the scalar


@pytest.mark.parametrize(
    "jobs",
    [
        [(2, True), (3, True), (2, False), (3, True)],
        [(1, False), (2, True), (1, True), (2, True)],
    ],
)
def test_checkpoints_go_on_at_any_rank_count_with_the_option_or_without(location, jobs):
    for step, (ranks, shared) in enumerate(jobs, 1):
        options = {"overlap": step == 2, "shards": 1 if step == 4 else "all"}
        on_ranks(ranks, functools.partial(go_on, **options), location, step, shared)
    loaded, expected = Job("plain"), job_by_hand("plain", 5)
    with sw.open(location).latest() as checkpoint:
        checkpoint.load(model=loaded.model, optimizer=loaded.optimizer)
    assert_bits(loaded.model.state_dict(), expected.model.state_dict())
    assert_bits(loaded.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])


def misuse_afterwards(folder):
    job, seen = Job("plain"), []
    job.optimizer.register_step_post_hook(lambda *_: seen.append(job.model.up.weight.clone()))
    run_job(job, folder / "first", "plain", 2, 2, shared=True)
    assert_bits(seen[-1], job.model.up.weight)
    job.optimizer.state_dict()
    with pytest.raises(sw.InvalidError, match="only one rank's share"):
        job.optimizer.step()
    assert_bits(
        run_job(job, folder / "second", "plain", 2, 2, shared=True)[0], by_hand("plain", 2)[0]
    )


def test_an_optimizer_that_lacks_state_says_so_and_can_be_shared_again(tmp_path, capfd):
    on_ranks(2, misuse_afterwards, tmp_path)
    assert capfd.readouterr().err.count("only this rank's share") == 2


def two_optimizers_and_one_storage(location):
    def trained(location, shares):
        torch.manual_seed(0)
        model, batches = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), sw.Batches(8, 8)
        model[1].weight.data = model[0].weight.data
        first, second = optim.Adam(model[:3].parameters()), optim.SGD(model[2:].parameters(), 0.1)
        with sw.Run(location) as run:
            lanes = Lanes(run, model, batches, 2, shared_optimizer=first if shares else None)
            run.track(model=model, first=first, second=second, data=batches)
            for _ in run.steps(3):
                for lane in lanes:
                    lane.backward(model(torch.randn(4)).square().mean())
                first.step()
                second.step()
        return model.state_dict()

    assert_bits(trained(location / "shared", True), trained(location / "whole", False))


def test_parameters_that_two_updates_change_get_both(tmp_path):
    on_ranks(2, two_optimizers_and_one_storage, tmp_path)


class Own(optim.Adam):
    pass


@pytest.mark.parametrize(
    ("kind", "elastic", "error"),
    [
        (optim.LBFGS, False, "cannot be a .*LBFGS"),
        (optim.Adafactor, False, "cannot be a .*Adafactor"),
        (Own, False, "cannot be a .*Own"),
        (optim.Adam, True, "does not go with elastic"),
        (optim.Adam, False, "track the shared_optimizer"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_the_first_step(location, kind, elastic, error):
    model, batches = nn.Linear(2, 2), sw.Batches(8, 8)
    optimizer = kind(model.parameters())
    with pytest.raises(sw.InvalidError, match=error), sw.Run(location, elastic=elastic) as run:
        Lanes(run, model, batches, shared_optimizer=optimizer)
        run.track(model=model, data=batches, inside={"optimizer": optimizer.state_dict()})
        run.restore()


@pytest.mark.parametrize("error", ["takes no closure", "after the loop over the lanes"])
def test_a_step_at_the_wrong_time_is_refused(location, error):
    model, batches = nn.Linear(2, 2), sw.Batches(8, 8)
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(sw.InvalidError, match=error), sw.Run(location) as run:
        lanes = Lanes(run, model, batches, shared_optimizer=optimizer)
        run.track(model=model, data=batches, optimizer=optimizer)
        run.restore()
        for lane in lanes:
            lane.backward(model.weight.sum())
            optimizer.step((lambda: 0) if "closure" in error else None)
