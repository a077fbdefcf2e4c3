"""A restore gives PyTorch's modules and optimizers what their own loading would, and no less."""

import collections
import dataclasses
import enum

import pytest
import stepwell as sw
import torch
from safetensors.torch import load_file
from support.runs import Holder, restore, save_one, steps_of
from support.torch_state import assert_same_bits
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def by_resume(location, model, **options):
    restore(location, options, model=model)


def by_start(location, model, **options):
    restore(f"{location}-next", {"start_from": location, **options}, model=model)


def by_reader(location, model, **options):
    sw.open(location).latest().load(model=model, **options)


every_way = pytest.mark.parametrize("load", [by_resume, by_start, by_reader])


class Watching(nn.Linear):
    """Notes what it had, and what it is given."""

    def __init__(self, value):
        super().__init__(1, 1, bias=False)
        nn.init.constant_(self.weight, value)
        self.seen = []

    def note(self, state, prefix):
        self.seen.append((self.weight.item(), state[f"{prefix}weight"].item()))


class InnerOverride(Watching):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.note(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


class OuterOverride(Watching):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        self.note(state, "")
        super().load_state_dict(state)


def hooked(value):
    module = Watching(value)
    module.register_load_state_dict_pre_hook(lambda own, state, prefix, *_: own.note(state, prefix))
    return module


def patched(value):
    module = Watching(value)
    module.load_state_dict = lambda state: (
        module.note(state, ""),
        nn.Module.load_state_dict(module, state),
    )
    return module


def deep(module):
    return nn.Sequential(nn.ModuleDict({"a": checkpoint_wrapper(torch.compile(module))}))


@every_way
@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (InnerOverride, deep),
        (hooked, deep),
        (OuterOverride, lambda module: module),
        (OuterOverride, lambda module: checkpoint_wrapper(torch.compile(module))),
        (patched, nn.DataParallel),
    ],
)
def test_a_modules_own_loading_sees_the_old_and_the_new(location, load, make, wrap):
    save_one(location, model=wrap(make(2)))
    module = make(1)
    load(location, wrap(module))
    assert (module.seen, module.weight.item()) == ([(1, 2)], 2)


class Cache(nn.Module):
    """Takes a table of any size, under its present name or an earlier one."""

    def __init__(self, size, name="table"):
        super().__init__()
        self.register_buffer(name, torch.arange(size) if size else None)
        self.label = str(size)

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}old" in state:
            state[f"{prefix}table"] = state.pop(f"{prefix}old")
        self.table = torch.empty_like(state[f"{prefix}table"])
        super()._load_from_state_dict(state, prefix, *rest)

    def get_extra_state(self):
        return {"label": self.label, "marks": [torch.ones(2)] * len(self.label)}

    def set_extra_state(self, state):
        self.label = state["label"]


@every_way
@pytest.mark.parametrize(("size", "name"), [(3, "table"), (0, "table"), (3, "old")])
def test_a_module_may_resize_and_rename_as_it_loads(location, load, size, name):
    save_one(location, model=deep(Cache(12, name)))
    cache = Cache(size)
    load(location, deep(cache))
    assert (cache.table.tolist(), cache.label) == (list(range(12)), "12")


def test_what_a_modules_own_loading_does_not_mend_is_a_mismatch(location, capfd):
    def make(width):
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, width))
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    saved, wider = make(2), make(3)
    save_one(location, model=saved)
    with pytest.raises(sw.MismatchError, match=r"'1\.weight', '1\.bias'"):
        by_resume(location, make(3))
    with pytest.raises(sw.MismatchError, match="is BF16 .* here and F32"):
        by_resume(location, make(2).bfloat16())
    by_resume(location, wider, allow_change=True)
    assert "not loaded, as the change is allowed: '1.weight'" in capfd.readouterr().err
    assert_same_bits(wider[0].state_dict(), saved[0].state_dict())


def test_only_what_training_has_reshaped_may_have_another_shape(location):
    def make(width=2):
        model = nn.Module()
        model.register_buffer("log", torch.zeros(1))
        model.register_buffer("mask", torch.zeros(width))
        model.register_buffer("spent", torch.zeros(1))
        model.layer = nn.Linear(1, 1)
        return model

    model = make()
    with sw.Run(location) as run:
        run.track(model=model)
        for step in run.steps(2):
            model.log, model.spent = torch.ones(5), None
            model.register_buffer("late", torch.tensor(step))
    fresh = make()
    by_resume(location, fresh)
    assert_same_bits(fresh.state_dict(), model.state_dict())
    with pytest.raises(sw.MismatchError, match=r"'mask' is F32 \[3\] here"):
        by_resume(location, make(3))
    with sw.Run(location) as run:
        run.track(model=(model := make()))
        for _ in run.steps(3):
            del model.layer
    with pytest.raises(sw.MismatchError, match=r"'layer\.weight' is not in the checkpoint"):
        by_resume(location, make())


def test_a_state_dict_may_leave_frozen_weights_out_but_not_rename_for_good(location):
    def make(change):
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        model.register_state_dict_post_hook(lambda _, state, *__: change(state))
        return model

    def leave_out(state):
        state["1.weight"] = state["1.weight"].clone()
        del state["0.weight"]

    def rename(state):
        state["other"] = state.pop("0.weight").clone()

    saved, fresh = make(leave_out), make(leave_out)
    save_one(location, model=saved)
    by_resume(location, fresh)
    assert_same_bits(fresh.state_dict(), saved.state_dict())
    save_one(f"{location}2", model=make(rename))
    with pytest.raises(sw.MismatchError, match="no use for 'other'"):
        by_resume(f"{location}2", make(rename))


def test_wrappers_inside_a_checkpointing_one_may_be_in_the_stored_names(location):
    def make():
        model = nn.Sequential(checkpoint_wrapper(torch.compile(nn.Linear(1, 1, bias=False))))
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=1)}

    save_one(f"{location}2", **make())
    assert list(sw.open(f"{location}2").latest().read()) == ["0.weight"]
    named = nn.Linear(1, 1, bias=False)
    named.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"0._orig_mod.weight": state.pop("weight")})
    )
    save_one(location, model=named, optimizer=torch.optim.SGD(named.parameters(), momentum=1))
    fresh = make()
    restore(location, **fresh)
    assert fresh["model"][0].weight.item() == named.weight.item()


def test_filling_in_place_counts_as_a_change(location):
    model = nn.Linear(1, 1)
    save_one(location, model=model)
    before = model.weight._version
    by_resume(location, model)
    assert model.weight._version > before


def test_lazy_flags_and_shared_elements_keep_their_values(location):
    def make(start):
        values = torch.arange(start, start + 6.0)
        pair = torch.complex(values, values + 1)
        return {
            "negated": torch._neg_view(values.clone()),
            "one_imaginary": pair[:1].clone().conj().imag,
            "conjugate": pair.conj(),
            "windows": values.clone().unfold(0, 3, 1),
            "expanded": values[:1].clone().expand(3),
        }

    saved, fresh = make(1), make(10)
    saved["expanded"] = torch.arange(3.0)
    before = dict(fresh)
    save_one(location, model=saved)
    by_resume(location, fresh)
    for state in fresh, sw.open(location).latest().read():
        assert {k: v.tolist() for k, v in state.items()} == {
            k: v.tolist() for k, v in saved.items()
        }
    assert [name for name in fresh if fresh[name] is not before[name]] == ["expanded"]


def test_fp4_is_stored_as_safetensors_has_it(location, tmp_path):
    def make(values):
        packed = values.to(torch.uint8).reshape(3, 4)
        return {
            "dense": packed.view(torch.float4_e2m1fn_x2),
            "turned": packed.clone().view(torch.float4_e2m1fn_x2).t(),
        }

    saved, fresh, holder = make(torch.arange(12)), make(torch.zeros(12)), Holder()
    save_one(location, model=saved, other=Holder(saved["dense"]))
    restore(location, model=fresh, other=holder)
    sw.open(location).export(tmp_path / "out")
    for state in fresh, load_file(tmp_path / "out/model.safetensors"), {"dense": holder.state}:
        for name, tensor in state.items():
            assert tensor.dtype == torch.float4_e2m1fn_x2
            assert tensor.view(torch.uint8).tolist() == saved[name].view(torch.uint8).tolist()


class Rounding(enum.Enum):
    DOWN = 0
    UP = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    rounding: Rounding
    scale: float


class Packed(torch.Tensor):
    def __new__(cls, codes, settings):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, settings):
        self.codes, self.settings = codes, settings

    @classmethod
    def __torch_dispatch__(cls, function, _types, arguments, _keywords=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(arguments[0].codes, arguments[0].settings)


class Flattened(Packed):
    def __tensor_flatten__(self):
        return ["codes"], self.settings

    @staticmethod
    def __tensor_unflatten__(parts, settings, _shape, _strides):
        return Flattened(parts["codes"], settings)


def test_tensors_made_of_tensors_come_back_whole(location):
    def make(value, scale):
        def tensor(scale):
            return Flattened(torch.full([2], value, dtype=torch.int8), Settings(Rounding.UP, scale))

        model = nn.Module()
        model.same, model.scaled = (nn.Parameter(tensor(one), False) for one in (1.0, scale))
        return {"model": model, "other": Holder([tensor(scale)] if value else [])}

    save_one(location, **make(7, 0.5))
    fresh = make(0, 2.0)
    before = list(fresh["model"].parameters())
    restore(location, **fresh)
    tensors = [*before, *fresh["other"].state]
    assert [(type(one), one.codes.tolist()) for one in tensors] == [(Flattened, [7, 7])] * 3
    assert [one.settings for one in tensors] == [Settings(Rounding.UP, s) for s in (1, 0.5, 0.5)]


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_optimizers_resume_to_the_same_bits(tmp_path, kind):
    import torchao.optim

    def train(location, total):
        torch.manual_seed(0)
        model = nn.Linear(64, 64).bfloat16()
        optimizer = getattr(torchao.optim, kind)(model.parameters())
        with sw.Run(location) as run, torch.compiler.set_stance("force_eager"):
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(total):
                optimizer.zero_grad()
                model(torch.randn(2, 64).bfloat16()).square().sum().backward()
                optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    train(tmp_path / "a", 2)
    resumed = train(tmp_path / "a", 4)
    assert type(resumed[1]["state"][0]["exp_avg"]).__name__.startswith("OptimState")
    assert_same_bits(resumed, train(tmp_path / "b", 4))


class Compact(torch.optim.SGD):
    """Saves its momentum in half the bytes, and leaves the way back to PyTorch."""

    def state_dict(self):
        state = super().state_dict()
        halved = {
            n: {"momentum_buffer": s["momentum_buffer"].half()} for n, s in state["state"].items()
        }
        return state | {"state": halved}


class Pair(torch.optim.Optimizer):
    """Has a state_dict of its own design, around another optimizer."""

    def __init__(self, parameters, **options):
        self.inner = torch.optim.SGD(parameters, **options)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()

    def state_dict(self):
        return collections.OrderedDict(inner=self.inner.state_dict())

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.popitem(last=False)[1])


@pytest.mark.parametrize("kind", [Compact, Pair])
def test_an_optimizers_own_way_of_saving_is_followed(location, kind):
    def make():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": kind(model.parameters(), momentum=0.9)}

    saved, fresh, own = make(), make(), make()
    saved["model"](torch.rand(2)).sum().backward()
    saved["optimizer"].step()
    save_one(location, **saved)
    restore(location, **fresh)
    own["optimizer"].load_state_dict(saved["optimizer"].state_dict())
    states = [getattr(one["optimizer"], "inner", one["optimizer"]).state for one in (fresh, own)]
    assert_same_bits(*([*state.values()] for state in states))
    assert len(states[0]) == 2


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: nn.LazyLinear(2), "run one batch through the model"),
        (lambda: nn.Linear(1, 1, device="meta"), "to_empty"),
        (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
        (lambda: torch.zeros(2, dtype=torch.complex128), "view_as_real"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
        (lambda: torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8), "before it is quant"),
        (lambda: Packed(torch.ones(1), None), "__tensor_flatten__"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_refusals_say_what_to_do(location, make, advice):
    with pytest.raises(sw.InvalidError, match=advice):
        restore(location, model=make())


@pytest.mark.parametrize("first_update", [0, 4])
def test_state_that_a_step_brings_is_refused_right_after_it(location, first_update):
    model = nn.Embedding(3, 1, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with (
        pytest.raises(sw.InvalidError, match="weight.momentum_buffer.*SparseAdam"),
        sw.Run(location) as run,
    ):
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(100):
            model(torch.tensor(0)).backward()
            if step >= first_update:
                optimizer.step()
    assert (step, steps_of(location)) == (first_update, [])


def test_a_parameter_that_zero_3_has_emptied_is_refused(location):
    model = nn.Linear(1, 1)
    model.weight.data, model.weight.ds_id = torch.empty(0), 0
    with pytest.raises(sw.InvalidError, match="'weight' is partitioned by DeepSpeed's ZeRO-3"):
        restore(location, model=model)


def test_a_group_that_training_added_is_explained(location):
    model = nn.Linear(1, 1)
    groups = [{"params": [one]} for one in model.parameters()]
    save_one(location, model=model, optimizer=torch.optim.SGD(groups))
    with pytest.raises(sw.MismatchError, match="call add_param_group"):
        restore(location, model=model, optimizer=torch.optim.SGD([model.weight]))


def test_weights_that_only_the_optimizer_holds_are_warned_of(location, capfd):
    model, extra = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([*model.parameters(), extra])
    restore(location, model=model, optimizer=optimizer, temperature={"value": extra})
    assert "no tracked object" not in capfd.readouterr().err
    restore(location, model=model, optimizer=optimizer)
    assert "'optimizer' updates tensors that no tracked object" in capfd.readouterr().err
