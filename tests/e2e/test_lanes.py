"""`Lanes` on the models and loops that people have. The reference is plain PyTorch."""

import contextlib
import gc
import math
import sys
import time
import weakref

import pytest
import stepwell as sw
import torch
import torch.nn.functional as F
from stepwell.torch import Lanes
from support.cluster import Cluster
from support.forks import in_fork
from support.lanes import LOOPS, assert_bits, by_hand, train
from support.program import PROGRAM
from support.python import ENVIRONMENT, SCRIPTS
from support.torch_ranks import on_ranks
from torch import nn

MORE_ON_HOSTS = ["plain+audit", "two_losses", "checkpointed", "hooked", "plain+direct+audit"]


def check_loops(folder, names, count):
    for name in names:
        expected = by_hand(name, count)
        for direct in {False, name in ("plain", "autocast", "tokens", "scaler")}:
            found = train(folder / f"{name}-{direct}", name, count, direct=direct)
            assert_bits(found, expected, (name, direct))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long), 3])
def test_every_loop_has_the_bits_of_the_tree(tmp_path, ranks):
    on_ranks(ranks, check_loops, tmp_path, LOOPS, 7)


@pytest.mark.parametrize(
    "name", ["checkpointed", "two_losses", "own_backward", "clipped", "hooked", "changed_late"]
)
def test_direct_refuses_a_loop_that_needs_a_lanes_gradients(location, name):
    with pytest.raises(sw.InvalidError, match="with direct=True"):
        train(location, name, 2, direct=True)


def test_ranks_without_a_lane(tmp_path):
    on_ranks(3, check_loops, tmp_path, ["plain", "scaler", "tokens"], 2)


def check_threads(folder):
    options = {"width": 300, "threads": 2}
    assert_bits(train(folder, "plain", 4, **options), by_hand("plain", 4, **options))
    assert torch.get_num_threads() == 2


@pytest.mark.long
def test_several_threads(tmp_path):
    on_ranks(2, check_threads, tmp_path)


@pytest.fixture
def on_hosts(processes, environment):
    environment |= ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "eth0"}
    cluster, script = Cluster(processes), [sys.executable, SCRIPTS / "lanes_on_hosts.py", "runs"]
    return lambda launcher, *arguments: cluster.run(*launcher, *script, *arguments)


@pytest.mark.parametrize(
    ("network", "hosts", "more"),
    [
        ("links", "n1:1,n2:1", []),
        pytest.param("links", "n1:2,n2:1", MORE_ON_HOSTS, marks=pytest.mark.long),
        pytest.param("mpi", "n1:2,n2:1", MORE_ON_HOSTS, marks=pytest.mark.long),
    ],
)
def test_between_hosts_the_sum_overlaps_and_keeps_its_bits(on_hosts, network, hosts, more):
    loops = ["plain+shared", "tokens+direct", "changed_late", "clipped", *more]
    mpirun = ["mpirun", "--bind-to", "none", "--mca", "plm_rsh_no_tree_spawn", 1, "-H", hosts]
    job = on_hosts(mpirun, network, *loops)
    assert job.stdout.splitlines() == [
        f"{loop} {'waits' if loop in ('clipped', 'hooked') else 'overlaps'}" for loop in loops
    ]
    assert job.stderr.count("handed out again") == 1
    assert ("through stepwell's TCP links" in job.stderr) == (network == "links")


@pytest.mark.long
def test_a_host_that_is_lost_with_gradients_on_their_way_costs_no_bit(on_hosts):
    job = on_hosts([PROGRAM, "launch", "--elastic", "--hosts", "n1:1,n2:1", "--"], "elastic")
    assert "going on from step 2 with 1 rank" in job.stderr
    assert "same bits" in job.stdout


@contextlib.contextmanager
def started(location, model, batches, count=4, **options):
    with sw.Run(location) as run:
        lanes = Lanes(run, model, batches, count, **options)
        run.track(model=model, data=batches)
        run.restore()
        yield lanes


def check_flushed_sum(location):
    torch.set_flush_denormal(True)
    model, least = nn.Linear(1, 1, bias=False), torch.finfo().tiny
    with started(location, model, sw.Batches(2, 2), 2) as lanes:
        for lane in lanes:
            lane.backward(model.weight.sum() * least * (3, -2)[lane.index])
    assert model.weight.grad.view(torch.int32) == 1 << 22  # half of the least


@pytest.mark.parametrize("ranks", [1, 2])
def test_lanes_are_added_alike_in_any_floating_point_mode(location, ranks):
    on_ranks(ranks, check_flushed_sum, location)


def test_tokens_give_the_mean_over_the_batchs_tokens(location):
    torch.manual_seed(0)
    model, inputs, labels = nn.Linear(3, 5), torch.randn(8, 6, 3), torch.randint(5, (8, 6))
    labels[torch.arange(6) >= torch.tensor([[0], [0], [0], [0], [0], [1], [6], [3]])] = -100

    def loss(indices):
        return F.cross_entropy(model(inputs[indices]).flatten(0, 1), labels[indices].flatten())

    expected = torch.autograd.grad(loss(slice(None)), model.weight)[0]
    with started(location, model, sw.Batches(8, 8), 8) as lanes:
        for skips in (False, True):
            for lane in lanes:
                tokens = (labels[lane.indices] >= 0).sum()
                if tokens or not skips:
                    lane.backward(loss(lane.indices), tokens=tokens)
            torch.testing.assert_close(model.weight.grad, expected)
            assert lanes.loss == pytest.approx(loss(slice(None)).item())
        for lane in lanes:
            lane.backward(loss(slice(1)), tokens=0)
        assert math.isnan(lanes.loss) and not model.weight.grad.any()


@pytest.mark.parametrize(
    ("tokens", "error"),
    [
        (lambda lane: [lane.index or None], "3 of this step's lanes count tokens and 1 do not"),
        (lambda lane: [3, None], "the same tokens="),
        (lambda lane: [-1], "a count of 0 or more"),
        (lambda lane: [math.nan], "a count of 0 or more"),
    ],
)
def test_weights_that_do_not_compare_are_refused(location, tokens, error):
    model = nn.Linear(1, 1)
    with (
        pytest.raises(sw.InvalidError, match=error),
        started(location, model, sw.Batches(8, 8)) as lanes,
    ):
        for lane in lanes:
            for count in tokens(lane):
                lane.backward(model.weight.sum(), tokens=count)


def test_direct_frees_each_gradient_before_the_next_is_made(location):
    model, alive = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3))), []
    made = weakref.WeakSet()

    def count(parameter):
        made.add(parameter.grad)
        alive.append(len(made))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(count)
    with started(location, model, sw.Batches(8, 8), direct=True) as lanes:
        for lane in lanes:
            lane.backward(model(torch.ones(2)).sum())
    assert alive == [1] * 12


@pytest.mark.parametrize("change", ["zero_grad", "weight"])
def test_direct_refuses_what_comes_too_late(location, change):
    model = nn.Linear(1, 1)
    with (
        pytest.raises(sw.InvalidError, match="with direct=True"),
        started(location, model, sw.Batches(8, 8), direct=True) as lanes,
    ):
        for lane in lanes:
            model.weight.sum().backward()
            if change == "zero_grad":
                model.zero_grad()
            else:
                lane.backward(model.bias.sum(), tokens=3)


def one_pass(lanes, model):
    for lane in lanes:
        lane.backward(model.weight.sum() * 3)


def test_gradients_outlive_the_run_and_are_ordinary_tensors(location):
    model = nn.Linear(300, 300)
    with started(location, model, sw.Batches(8, 8)) as lanes:
        one_pass(lanes, model)
        model.weight.grad.data = torch.zeros(300, 300)
        one_pass(lanes, model)
        model.share_memory()
        one_pass(lanes, model)
        row = model.weight.grad[5].numpy()
        assert model.weight.grad.detach_().untyped_storage().nbytes() == model.weight.nbytes
        assert in_fork(model.zero_grad, False) == 0
    del lanes, model
    gc.collect()
    assert (row == 3).all()


def test_a_model_that_is_converted_later_gets_gradients_that_fit(location):
    model = nn.Conv2d(4, 4, 3)
    pattern = torch.arange(144.0).view(4, 4, 3, 3)
    with started(location, model, sw.Batches(8, 8)) as lanes:
        for change in ({"memory_format": torch.channels_last}, {"dtype": torch.bfloat16}):
            model.to(**change)
            for lane in lanes:
                lane.backward((model.weight * pattern).sum())
            assert model.weight.grad.stride() == model.weight.stride()
            assert_bits(model.weight.grad, pattern.to(model.weight.dtype))


def check_lanes_of_a_slow_rank(location, rebalance):
    model, batches = nn.Linear(1, 1), sw.Batches(8, batch=8, seed=0)
    with sw.Run(location, every=None) as run:
        lanes = Lanes(run, model, batches, rebalance=rebalance)
        run.track(data=batches)
        moved = False
        for _ in run.steps(80):
            own = 0
            for lane in lanes:
                own += 1
                time.sleep(0.02 * run.rank)
                lane.backward(model(torch.ones(1)).sum())
            moved |= own != 4
    assert moved == rebalance


@pytest.mark.long
@pytest.mark.parametrize("rebalance", [True, False])
def test_lanes_move_off_a_slow_rank_unless_told_not_to(location, rebalance):
    on_ranks(2, check_lanes_of_a_slow_rank, location, rebalance)


def train_linear(location, update, others=(), frozen=False):
    model, batches = nn.Linear(2, 2), sw.Batches(8, 8)
    model.weight.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW([*model.parameters(), *others], fused=True)
    with sw.Run(location) as run:
        lanes = Lanes(run, model, batches, 2)
        run.track(model=model, optimizer=optimizer, data=batches, others=list(others))
        for step in run.steps(4):
            for lane in lanes:
                lane.backward(model(torch.ones(2)).sum() + sum(others))
            update(step, model, optimizer)


def test_a_parameter_that_is_unfrozen_later_is_refused(location):
    with pytest.raises(sw.InvalidError, match="'weight' was unfrozen"):
        train_linear(location, lambda _, model, __: model.requires_grad_(), frozen=True)


@pytest.mark.parametrize(
    ("update", "others", "warning"),
    [
        (lambda _, __, optimizer: optimizer.step(), 0, None),
        (lambda _, model, __: [p.data.sub_(p.grad) for p in model.parameters()], 0, None),
        (lambda step, _, optimizer: step % 2 and optimizer.step(), 0, "which no update has used"),
        (lambda _, __, optimizer: optimizer.step(), 1, "neither averaged nor cleared"),
    ],
)
def test_gradients_that_lanes_lose_are_warned_of(location, capfd, update, others, warning):
    train_linear(location, update, [nn.Parameter(torch.ones(())) for _ in range(others)])
    warnings = [line for line in capfd.readouterr().err.splitlines() if "warning" in line]
    assert [warning in line for line in warnings] == [True] * bool(warning), warnings
