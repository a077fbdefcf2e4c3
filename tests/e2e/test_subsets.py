"""stepwell.Subset, on two ranks. tests/e2e/test_resharding.py draws the layouts."""

import copy
import itertools

import numpy as np
import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from support.torch_ranks import on_ranks
from support.torch_state import assert_same_bits
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.optim import lr_scheduler
from transformers import LlamaConfig, LlamaForCausalLM

TIED = {"head.weight": "embed.weight"}


def on_two_ranks(case):
    """Makes a test of a function that each rank calls with a run's location and its number."""

    def test(tmp_path):
        on_ranks(2, lambda: case(tmp_path / "run", dist.get_rank()))

    return test


class Counting(torch.nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def stage(*names, seed=0):
    torch.manual_seed(seed)
    layers = {
        "embed": torch.nn.Embedding(5, 3),
        "norm": torch.nn.BatchNorm1d(3),
        "block": Counting(3, 3),
        "head": torch.nn.Linear(3, 5, bias=False),
    }
    layers["head"].weight = layers["embed"].weight
    return torch.nn.ModuleDict({name: layers[name] for name in names or layers})


def step(optimizer):
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = weight.detach().sin()
    optimizer.step()


def save(location, before=lambda: None, **objects):
    with sw.Run(location) as run:
        run.track(**objects)
        for _ in run.steps(run.restore() + 1):
            before()


def restore(location, options=None, **objects):
    with sw.Run(location, **(options or {})) as run:
        run.track(**objects)
        return run.restore()


def training(*stages, tied=TIED):
    """The objects to track, a step, and the state by name. Without `tied`, they are whole."""
    optimizers = [torch.optim.Adam(one.parameters(), lr=0.1) for one in stages]
    objects = {"model": sw.Subset(*stages, tied=tied), "optimizer": sw.Subset(*optimizers)}

    def state():
        return {
            name: (weight.detach(), optimizer.state[weight])
            for one, optimizer in zip(stages, optimizers, strict=True)
            for name, weight in one.named_parameters(remove_duplicate=False)
        }

    if tied is None:
        objects = {"model": stages[0], "optimizer": optimizers[0]}
    return objects, lambda: list(map(step, optimizers)), state


@on_two_ranks
def test_tied_weights_are_stored_once_and_follow_any_cut(location, rank):
    cuts = [
        lambda seed: training(stage(*[("embed", "norm"), ("block", "head")][rank], seed=seed)),
        lambda seed: training(stage(seed=seed), tied=None),
        lambda seed: training(stage(*[("head", "norm"), ("block", "embed")][rank], seed=seed)),
        # The first and the last stage on one rank, each with its own copy
        lambda seed: training(
            *(stage(name, seed=seed) for name in [("embed", "head"), ("norm", "block")][rank])
        ),
        lambda seed: training(stage(seed=seed), tied=None),
    ]
    _, reference_step, reference = training(stage(), tied=None)
    for number, cut in enumerate(cuts):
        objects, own_step, state = cut(seed=number)
        save(location, own_step, **objects)
        reference_step()
        assert_same_bits(state(), {name: reference()[name] for name in state()})
        stored = sw.open(location).latest()._core.tensors()
        assert [one[4] for one in stored if one[0] in (*TIED, *TIED.values())] == [(*TIED,)]


@on_two_ranks
def test_a_hugging_face_models_ties_need_no_declaration(location, rank):

    def llama(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        config = LlamaConfig(vocab_size=7, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
        return LlamaForCausalLM(config)

    own, whole = llama(0), llama(1)
    delattr(own, ["lm_head", "model"][rank])
    save(location, model=sw.Subset(own))
    sw.open(location).latest().load(model=whole)
    assert_same_bits(whole.state_dict(), llama(0).state_dict())
    with pytest.raises(
        sw.MismatchError, match=r"different values of 'model\.embed_tokens\.weight'"
    ):
        save(location, lambda: next(own.parameters()).data.add_(rank), model=sw.Subset(own))


@on_two_ranks
def test_a_tie_needs_names_that_are_held_and_all_ranks(location, rank):
    own = stage(["embed", "head"][rank])
    for tied, name in [
        ({"head.weight": "emb.weight"}, "emb"),
        ({"had.weight": "embed.weight"}, "had"),
    ]:
        with pytest.raises(sw.InvalidError, match=f"'{name}.weight', which no rank holds"):
            save(location, pytest.fail, model=sw.Subset(own, tied=tied))
    with pytest.raises(sw.MismatchError, match=r"tied=head\.weight:embed\.weight"):
        save(location, pytest.fail, model=sw.Subset(own, tied=TIED if rank else None))


def small_llama(says_tied, is_tied):
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 7}
    model = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=1, tie_word_embeddings=says_tied, **sizes)
    )
    own = torch.nn.Parameter(torch.randn(7, 4))
    model.lm_head.weight = model.model.embed_tokens.weight if is_tied else own
    return model


@on_two_ranks
def test_the_config_says_whether_the_head_is_tied(location, rank):
    for says, is_tied, in_stages in itertools.product([False, True], repeat=3):
        own, run = small_llama(says, is_tied), f"{location}{says}{is_tied}{in_stages}"
        tied = {"lm_head.weight": "model.embed_tokens.weight"} if is_tied else {}
        if in_stages:
            delattr(own, ["lm_head", "model"][rank])
        save(run, model=sw.Subset(own, tied=tied) if in_stages else own)
        with sw.open(run).latest() as checkpoint:
            loaded = LlamaForCausalLM.from_pretrained(checkpoint.folder())
        assert (loaded.config.tie_word_embeddings, own.config.tie_word_embeddings) == (
            is_tied,
            says,
        )
        assert_same_bits(loaded.state_dict(), small_llama(says, is_tied).state_dict())


def test_a_tie_that_from_pretrained_cannot_make_is_warned_of(tmp_path, capfd):
    model = small_llama(True, True)
    save(tmp_path / "usual", model=model)
    assert "no such tie" not in capfd.readouterr().err
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    save(tmp_path / "odd", model=model)
    assert "up_proj.weight' are one weight" in capfd.readouterr().err


def test_empty_groups_may_come_and_go(location):
    def job(*rates):
        model = stage("embed", "block")
        members = {0.1: model["embed"].parameters(), 0.2: model["block"].parameters()}
        optimizer = torch.optim.Adam({"params": members.get(lr, []), "lr": lr} for lr in rates)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 5)
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        return objects, lambda: (step(optimizer), scheduler.step())

    reference, reference_step = job(0.1, 0.2)
    for rates in [(0.3, 0.1, 0.2), (0.1, 0.2), (0.1, 0.3, 0.4, 0.2)]:
        objects, own_step = job(*rates)
        save(location, own_step, **objects)
        reference_step()
        assert_same_bits(objects["model"].state_dict(), reference["model"].state_dict())
    with pytest.raises(sw.MismatchError, match="in group 0 here and in group 1"):
        restore(location, **job(0.2, 0.1)[0])


@on_two_ranks
def test_mistakes_in_names_are_refused(location, rank):
    own = stage(["embed", "block"][rank])
    with pytest.raises(sw.MismatchError, match=r"(?s)ranks disagree.*stepwell\.Subset"):
        save(location, model=own)
    optimizer = torch.optim.Adam({"params": one} for one in own.parameters())
    for forgotten in (optimizer, lr_scheduler.LinearLR(optimizer)):
        with pytest.raises(sw.MismatchError, match=r"(?s)ranks disagree.*stepwell\.Subset"):
            restore(location, model=sw.Subset(own), forgotten=forgotten)
    with pytest.raises(sw.MismatchError, match=r"different values of 'embed\.weight'"):
        save(location, model=sw.Subset(stage("embed", seed=rank)))
    with pytest.raises(sw.MismatchError, match=r"holds 'embed\.weight' twice"):
        save(location, model=sw.Subset(stage("embed"), stage("embed", seed=1)))
    with pytest.raises(sw.MismatchError, match="different values of 'counts/all'"):
        save(location, counts=sw.Subset({"all": rank, f"own{rank}": 0}))
    with pytest.raises(sw.InvalidError, match="some are in no tracked module"):
        save(location, optimizer=sw.Subset(torch.optim.Adam(own.parameters())))
    assert sw.open(location).checkpoints() == []


@on_two_ranks
def test_what_no_rank_holds_is_a_mismatch(location, rank):
    names = [("embed", "norm"), ("block",)][rank]
    save(location, model=sw.Subset(stage(*names)), counts=sw.Subset({rank: 5}))
    with pytest.raises(sw.MismatchError, match=r"'norm\.weight' is only in the checkpoint"):
        restore(location, model=sw.Subset(stage(names[0])), counts=sw.Subset({rank: 0}))
    with pytest.raises(sw.MismatchError, match="'counts/1' is only in the checkpoint"):
        restore(location, model=sw.Subset(stage(*names)), counts=sw.Subset({0: 0}))
    with pytest.raises(sw.MismatchError, match=r"'head\.weight' is not in the checkpoint"):
        more = stage(*names, *["head"] * rank)
        restore(location, model=sw.Subset(more), counts=sw.Subset({rank: 0}))
    fewer = stage(names[0], seed=1)
    assert restore(location, {"allow_change": True}, model=sw.Subset(fewer)) == 1
    assert_same_bits(fewer.state_dict(), stage(names[0]).state_dict())


@on_two_ranks
def test_buffers_extra_state_and_arrays_move_with_their_names(location, rank):
    def experts(*numbers, value=0):
        return {"experts": {number: np.full(2, value * number) for number in numbers}}

    own = stage("norm", ["embed", "block"][rank])
    own["norm"].running_mean += rank + 1
    if rank == 1:
        own["block"].calls = 7
    batches = sw.Batches(10, 2, share=(0, 1))
    objects = {
        "params": sw.Subset(experts(rank + 1, value=3)),
        "data": sw.Subset(batches if rank else None),
    }
    save(location, lambda: next(batches), model=sw.Subset(own), **objects)

    again = stage("norm", ["block", "embed"][rank], seed=1)
    moved, batches = experts(2 - rank), sw.Batches(10, 2, share=(0, 1))
    restore(location, model=sw.Subset(again), params=sw.Subset(moved), data=batches)
    assert again["norm"].running_mean.tolist() == [rank + 1] * 3
    assert rank == 1 or again["block"].calls == 7
    assert (moved["experts"][2 - rank].tolist(), batches.position) == ([6 - 3 * rank] * 2, 1)
    assert list(moved["experts"]) == [2 - rank]

    checkpoint, part = sw.open(location).latest(), stage("block", seed=2)
    assert sorted(checkpoint.read("params")["experts"]) == [1, 2]
    assert checkpoint.read()["norm.running_mean"].tolist() == [1] * 3
    checkpoint.load(model=sw.Subset(part))
    assert part["block"].calls == 7 and torch.equal(part["block"].bias, stage()["block"].bias)

    fresh = stage(*[("block",), ("embed", "norm")][rank], seed=3)
    restore(location.with_name("other"), {"start_from": location}, model=sw.Subset(fresh))
    assert all(torch.equal(one, stage().get_parameter(n)) for n, one in fresh.named_parameters())


@on_two_ranks
def test_settings_and_schedules_follow_parameters_into_other_groups(location, rank):
    rates = {"embed": 0.5, "norm": 0.25, "block": 0.125}

    def job(*groups, whole=False):
        model = stage(*(name for group in groups for name in group))
        optimizer = torch.optim.AdamW(
            {
                "params": [
                    (f"{name}.{key}", one)
                    for name in group
                    for key, one in model[name].named_parameters()
                ],
                "lr": torch.tensor(rates[group[0]]),
            }
            for group in groups
        )
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [2])
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        tracked = objects if whole else {name: sw.Subset(one) for name, one in objects.items()}
        return tracked, lambda: (step(optimizer), scheduler.step()), optimizer

    def settings(optimizer):
        return {
            group["param_names"][0]: copy.copy(group)
            | {"params": [*map(torch.detach, group["params"])]}
            for group in optimizer.param_groups
        }

    _, reference_step, reference = job(*([name] for name in rates))
    for groups, whole in [
        ([[["embed"], ["norm"]], [["block"]]][rank], False),
        ([["block"], ["embed"], ["norm"]], True),
        ([[["norm"]], [["embed"], ["block"]]][rank], False),
        ([[["block"], ["norm"]], [["embed"]]][rank], False),
    ]:
        tracked, own_step, optimizer = job(*groups, whole=whole)
        save(location, own_step, **tracked)
        reference_step()
        own = settings(optimizer)
        assert_same_bits(own, {name: settings(reference)[name] for name in own})

    read = sw.open(location).latest().read("optimizer")["param_groups"]
    assert {group["params"][0]: group["lr"] for group in read} == {
        name: group["lr"] for name, group in settings(reference).items()
    }
    with pytest.raises(sw.MismatchError, match=r"in one group here.*different lr"):
        restore(location, **job(*[[["embed", "norm"]], [["block"]]][rank])[0])


@on_two_ranks
def test_fsdp_on_some_ranks_and_experts_on_each(location, rank):
    meshes = [DeviceMesh("cpu", [number]) for number in range(2)]

    def job(seed, expert):
        model = stage("block", seed=seed)
        own = torch.nn.ModuleDict({str(expert): stage("embed", seed=seed + expert)})
        model["experts"] = own
        fully_shard(own[str(expert)]["embed"], mesh=meshes[rank])
        fully_shard(model["block"])
        return training(model, tied={})

    objects, own_step, state = job(0, rank)
    save(location, own_step, **objects)
    objects, _, moved = job(5, 1 - rank)
    restore(location, **objects)
    _, reference_step, reference = job(0, 1 - rank)
    reference_step()
    assert_same_bits(moved(), reference())


@on_two_ranks
def test_optimizers_of_several_classes_move_between_ranks(location, rank):
    def job(name, seed):
        model = stage(name, seed=seed)
        kind = {"embed": torch.optim.Adam, "norm": torch.optim.RMSprop}[name]
        return model, kind(model.parameters())

    stages = [job(name, 0) for name in ["embed", "norm"]]
    objects = dict(zip(["model", "optimizer"], map(sw.Subset, *stages), strict=True))
    with sw.Run(location, overlap=True) as run:
        run.track(**objects)
        for _ in run.steps(1):
            for _, optimizer in stages:
                step(optimizer)
    model, optimizer = job(["embed", "norm"][rank], 1)
    # One group for each parameter, so that it is no share of the checkpoint
    optimizer = type(optimizer)({"params": one} for one in model.parameters())
    restore(location, model=sw.Subset(model), optimizer=sw.Subset(optimizer))
    assert_same_bits(optimizer.state_dict()["state"], stages[rank][1].state_dict()["state"])


@on_two_ranks
def test_sharded_state_of_another_shape_than_its_weight_comes_back_sharded(location, rank):
    model = fully_shard(torch.nn.Linear(3, 5, bias=False))
    saved, restored = (torch.optim.SGD(model.parameters()) for _ in range(2))
    saved.state[model.weight]["rows"] = rows = model.weight.detach().sum(1)
    save(location, model=model, optimizer=saved)
    restore(location, model=model, optimizer=restored)
    again = restored.state[model.weight]["rows"]
    assert again.placements == (Shard(0),) and torch.equal(again.to_local(), rows.to_local())


@on_two_ranks
def test_a_dtensor_whose_values_no_boxes_tell_is_refused(location, rank):
    mesh = DeviceMesh("cpu", [0, 1])
    with pytest.raises(
        sw.InvalidError, match=r"'sums' is a DTensor placed as Partial.*redistribute"
    ):
        save(location, sums=DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    odd = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    with pytest.raises(sw.InvalidError, match=r"where its placements give \[2\]"):
        save(location, odd=odd)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(sw.InvalidError, match="tied maps names to names"):
        sw.Subset(tied=["head.weight"])
    for value in (sw.Subset(sw.PerRank({})), sw.PerRank(sw.Subset({}))):
        with pytest.raises(sw.InvalidError, match="track it without Subset"):
            save(tmp_path, counts=value)
