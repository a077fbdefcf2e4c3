"""DeepSpeed's engine at each stage of ZeRO: killed, resized, read and refused."""

import itertools
import math
import shutil
import signal

import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from stepwell._boxes import How
from stepwell._torch_ranges import FlatRange
from support.engines import (
    DTYPES,
    Net,
    adamw,
    build,
    deepspeed,
    groups_of,
    masters_of,
    micro_step,
    moments_of,
    update,
    weights_of,
)
from support.forks import kill_this_process
from support.program import BUILD
from support.runs import restore, save_one, steps_of
from support.torch_ranks import on_ranks, statuses_of_ranks
from support.torch_state import assert_same_bits
from torch import nn

long = pytest.mark.long
CPU = {"device": "cpu"}
SETUPS = {
    f"{stage}-{dtype}": {"stage": stage, "dtype": dtype} for stage in range(4) for dtype in DTYPES
} | {
    "1-fp32-gradients": {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}},
    "2-shuffled": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "2-aligned": {"stage": 2, "zero": {"parameter_alignment": True}},
    "2-offload": {"stage": 2, "zero": {"offload_optimizer": CPU}},
    "2-sgd": {"stage": 2, "optimizer": lambda groups: torch.optim.SGD(groups, momentum=0.9)},
    "2-adagrad": {"stage": 2, "optimizer": torch.optim.Adagrad},
    "3-nadam": {"stage": 3, "optimizer": torch.optim.NAdam},
    "3-init": {"stage": 3, "init": True},
    "3-offload": {"stage": 3, "zero": {"offload_optimizer": CPU, "offload_param": CPU}},
    "3-autocast": {
        "stage": 3,
        "dtype": "fp32",
        "zero": {"stage3_param_persistence_threshold": 0},
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
    },
}


def train(location, setup, steps=8, dies_at=None, seed=0, **options):
    engine = build(**setup, seed=seed)
    with sw.Run(location, every=2, **options) as run:
        run.track(model=engine)
        for step in run.steps(steps):
            if step == dies_at:
                run.wait()
                if run.rank == run.ranks - 1:
                    kill_this_process()
            update(engine)
    return engine


def saved_state(location):
    with sw.open(location).latest() as checkpoint:
        return {one: checkpoint.read(one) for one in ("model", "optimizer", "scheduler", "engine")}


def assert_engine_has(engine, saved):
    """By what DeepSpeed itself gathers, which it can only under ZeRO."""
    weights = weights_of(engine)
    assert_same_bits(weights, {name: saved["model"][name] for name in weights})
    assert engine.global_steps == saved["engine"]["global_steps"]
    if engine.zero_optimization():
        masters = masters_of(engine)
        assert_same_bits(masters, saved["engine"]["master"] or {n: weights[n] for n in masters})
        for key in "exp_avg", "exp_avg_sq":
            moments = {name: own[key] for name, own in saved["optimizer"]["state"].items()}
            assert_same_bits(moments_of(engine, key), moments)


def train_whole_and_die(folder, setup):
    train(folder / "whole", setup)
    train(folder / "killed", setup, dies_at=3)


def kill_twice_and_resume(folder, setup, ranks=2):
    assert statuses_of_ranks(ranks, train_whole_and_die, folder, setup)[-1] == -signal.SIGKILL
    # Other seeds, so that all that counts must come from the checkpoint.
    assert statuses_of_ranks(ranks, train, folder / "killed", setup, 8, 7, 1)[-1] == -signal.SIGKILL
    assert steps_of(folder / "killed") == [2, 4, 6]
    on_ranks(ranks, train, folder / "killed", setup, 8, None, 2)
    whole = saved_state(folder / "whole")
    assert whole["engine"]["skipped_steps"] == (3 if setup.get("dtype") == "fp16" else 0)
    assert_same_bits(saved_state(folder / "killed"), whole)


def save_again_and_train(location, setups):
    """Each engine saves as the next step just what it has restored."""
    for setup in setups:
        engine, before = build(**setup, seed=3), saved_state(location)
        with sw.Run(location) as run:
            run.track(model=engine)
            step = run.restore()
            assert_engine_has(engine, before)
            run.save(step + 1)
            run.wait()
            dist.barrier()
            after = saved_state(location)
            for state in before, after:  # fp32 weights may be their own masters
                state["engine"]["master"] = state["engine"]["master"] or {
                    name: state["model"][name] for name in state["optimizer"]["state"]
                }
                for group in state["optimizer"]["param_groups"]:
                    group["params"] = sorted(set(group["params"]) & {*state["optimizer"]["state"]})
            assert_same_bits(after, before)
            update(engine)
            run.save(step + 2)
        dist.barrier()
        assert_engine_has(engine, saved_state(location))


def test_zero_3_resumes_to_the_same_bits_and_in_another_stage_on_other_ranks(tmp_path):
    kill_twice_and_resume(tmp_path, SETUPS["3-init"])
    on_ranks(3, save_again_and_train, tmp_path / "killed", [SETUPS["2-bf16"]])


@long
@pytest.mark.parametrize("setup", SETUPS)
def test_a_killed_job_resumes_to_the_same_bits(tmp_path, setup):
    kill_twice_and_resume(tmp_path, SETUPS[setup], 3 if setup[0] == "2" else 2)


def test_a_resume_keeps_the_order_of_the_optimizers_state(location):
    """Ranks compare it. These are forked and hash text alike, so they would agree on any order."""
    keys = list("abcdefghij")

    class Many(torch.optim.SGD):
        def step(self):
            for one in (one for group in self.param_groups for one in group["params"]):
                self.state[one] = self.state[one] or {key: torch.ones_like(one) for key in keys}

    def job(steps):
        engine = build(2, optimizer=Many)
        with sw.Run(location) as run:
            run.track(model=engine)
            for _ in run.steps(steps):
                update(engine)

    for steps in 1, 2:
        on_ranks(1, job, steps)
    state = sw.open(location).latest().read("optimizer")["state"]
    assert {tuple(own) for own in state.values()} == {tuple(keys)}


def load_cpu_adam():
    deepspeed.ops.op_builder.CPUAdamBuilder().load(verbose=False)


@long
@pytest.mark.skipif(not shutil.which("ninja"), reason="DeepSpeed compiles its CPU Adam with ninja")
def test_deepspeeds_own_cpu_adam_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(BUILD / "torch-extensions"))
    on_ranks(1, load_cpu_adam)
    for stage in 2, 3:
        setup = SETUPS[f"{stage}-offload"] | {"optimizer": deepspeed.ops.adam.DeepSpeedCPUAdam}
        kill_twice_and_resume(tmp_path / str(stage), setup)


@long
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_run_goes_through_all_stages_at_changing_rank_counts(location, dtype):
    setups = [SETUPS[f"{stage}-{dtype}"] for stage in (3, 0, 2, 1, 0, 3)]
    if dtype == "bf16":
        setups += [SETUPS[one] for one in ("1-fp32-gradients", "2-aligned", "3-offload")]
    on_ranks(2, train, location, SETUPS[f"2-{dtype}"])
    for ranks, own in (3, setups), (1, setups[:3]), (4, setups[-2:]):
        on_ranks(ranks, save_again_and_train, location, own)


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2), (2, 1, 3, 2)])
def test_the_boxes_of_a_flat_range_hold_just_its_elements(shape):
    whole = torch.arange(math.prod(shape))
    for begin, end in itertools.combinations(range(len(whole) + 1), 2):
        found = []
        for box, how in FlatRange(shape, begin, whole[begin:end]).boxes(How()):
            within = (slice(at, at + n) for at, n in zip(how.part[1], box.shape, strict=True))
            assert torch.equal(box, whole.view(shape)[tuple(within)])
            found += box.flatten().tolist()
        assert found == list(range(begin, end))


def read_in_every_way(folder, setup):
    trained = train(folder / "a", setup, 4)
    dist.barrier()
    saved = saved_state(folder / "a")
    assert_engine_has(trained, saved)

    with sw.open(folder / "a").latest() as checkpoint:
        plain = Net().to(torch.bfloat16)
        plain.mean = plain.mean.float()
        optimizer = adamw(
            [{"params": [p for p in g["params"] if p.requires_grad]} for g in groups_of(plain)]
        )
        checkpoint.load(model=plain, optimizer=optimizer)
        assert_same_bits(dict(plain.state_dict()), dict(saved["model"]))
        state = optimizer.state[plain.conv.weight]
        assert_same_bits(state, saved["optimizer"]["state"]["conv.weight"])
        assert state["step"].data_ptr() != optimizer.state[plain.embed.weight]["step"].data_ptr()

        used = build(**setup, seed=1)
        update(used)
        checkpoint.load(model=used)
        assert_engine_has(used, saved)
        evaluator = build(3, optimizer=None, seed=1)
        checkpoint.load(model=evaluator)
        tokens = torch.randint(11, (3, 4))
        with torch.no_grad():
            evaluator.eval()
            assert torch.equal(evaluator(tokens), plain.eval()(tokens))

    # With only weights to take, the masters are made of them.
    save_one(folder / "plain", model=plain)
    dist.barrier()
    loaded, started = build(**setup, seed=1), build(**setup, seed=1)
    update(loaded)
    sw.open(folder / "plain").latest().load(model=loaded)
    restore(folder / "b", {"start_from": folder / "a"}, model=started)
    assert started.global_steps == 0
    assert not any(state["exp_avg"].any() for state in started.optimizer.state.values())
    for engine in loaded, started:
        for group in engine.optimizer.param_groups:
            group["lr"] = 0
        update(engine)
        weights = weights_of(engine)
        assert_same_bits(weights, {name: saved["model"][name] for name in weights})


@long
@pytest.mark.parametrize("setup", ["0-bf16", "1-fp32-gradients", "2-bf16", "3-init", "3-offload"])
def test_weights_load_into_plain_models_and_into_engines_with_their_masters(tmp_path, setup):
    on_ranks(2, read_in_every_way, tmp_path, SETUPS[setup])


def go_from_a_plain_run_and_back(location):
    module = Net()
    module.frozen.requires_grad_(True)
    optimizer = adamw(groups_of(module))
    module(torch.zeros(3, 4, dtype=torch.long)).backward()
    for parameter in module.parameters():
        dist.all_reduce(parameter.grad)
    for parameter in module.parameters():
        dist.broadcast(parameter.data, 0)
    optimizer.step()
    save_one(location, model=module, optimizer=optimizer)
    engine = build(3, "fp32", net=lambda: Net().requires_grad_(True), seed=1, scheduler={})
    assert restore(location, model=engine) == 1
    moments = {name: optimizer.state[one]["exp_avg"] for name, one in module.named_parameters()}
    assert_same_bits(moments_of(engine, "exp_avg"), moments)

    save_one(f"{location}-weights", model=module)
    with pytest.raises(sw.MismatchError, match="the optimizer of 'model' is not in the checkpoint"):
        restore(f"{location}-weights", model=engine)


@long
def test_an_engine_goes_on_from_a_run_without_deepspeed(location):
    on_ranks(2, go_from_a_plain_run_and_back, location)


def change_the_job(folder):
    train(folder / "a", SETUPS["2-bf16"], 2)
    changes = {
        "is Adam here and AdamW in the checkpoint": torch.optim.Adam,
        "has 'scale' in group 0 here and in group 1": lambda groups: adamw(groups[::-1]),
    }
    for message, optimizer in changes.items():
        with pytest.raises(sw.MismatchError, match=message):
            restore(folder / "a", model=build(3, optimizer=optimizer))

    def wider():
        module = Net()
        module.conv = nn.Conv1d(7, 5, 5, padding=2)
        return module

    engine, saved = build(3, net=wider, seed=1), saved_state(folder / "a")
    expected = saved["engine"]["master"] | {"conv.weight": masters_of(engine)["conv.weight"]}
    restore(folder / "a", {"allow_change": True}, model=engine)
    assert_same_bits(masters_of(engine), expected)
    update(engine)

    # 4 batches have been counted, which would be in the middle of an update of 3.
    engine = build(2, gradient_accumulation_steps=3)
    restore(folder / "a", model=engine)
    for steps in 2, 2, 3:
        micro_step(engine)
        assert engine.global_steps == steps


@long
def test_a_changed_job_is_refused_or_takes_what_fits(tmp_path):
    on_ranks(2, change_the_job, tmp_path)


def train_two_engines(location, steps, seed):
    actor, critic = build(3, seed=seed), build(2, seed=seed + 1, scheduler={})
    scheduler = torch.optim.lr_scheduler.StepLR(critic.basic_optimizer, 1, 0.5)
    with sw.Run(location, every=2, overlap=True) as run:
        run.track(model=actor, critic=critic, scheduler=scheduler, again=actor.lr_scheduler)
        for _ in run.steps(steps):
            update(actor)
            update(critic)
            scheduler.step()
    return [(masters_of(one), moments_of(one, "exp_avg")) for one in (actor, critic)]


def resume_two_engines(folder):
    train_two_engines(folder / "stopped", 2, 0)
    resumed = train_two_engines(folder / "stopped", 5, 7)
    assert_same_bits(resumed, train_two_engines(folder / "whole", 5, 0))


@long
def test_two_engines_and_schedulers_that_are_tracked_by_themselves(tmp_path):
    on_ranks(2, resume_two_engines, tmp_path)


def stop_in_mid_update(folder, setup):
    def as_accelerate(engine):
        engine.set_gradient_accumulation_boundary(False)
        engine.backward(engine(torch.randint(11, (3, 4))))

    for half in micro_step, as_accelerate:
        engine, location = build(**setup), folder / half.__name__
        with (
            pytest.raises(sw.InvalidError, match="gradients that no update"),
            sw.Run(location) as run,
        ):
            run.track(model=engine)
            for _ in run.steps(3):
                half(engine)
        # Plain data parallelism is refused only at the save.
        assert (run.step, steps_of(location)) == (3 if setup == SETUPS["0-fp32"] else 1, [])


@long
@pytest.mark.parametrize("setup", ["0-fp32", "0-bf16", "1-bf16", "1-fp32-gradients", "3-bf16"])
def test_steps_that_are_not_whole_updates_are_refused(tmp_path, setup):
    on_ranks(1, stop_in_mid_update, tmp_path, SETUPS[setup])


def track_what_is_not_covered(folder):
    places = (folder / str(number) for number in itertools.count())
    for stage in range(4):
        engine = build(stage)
        parts = [engine.module, engine.optimizer, nn.ModuleList([engine])]
        for objects in [{"part": one} for one in parts] + [
            {"model": engine, "optimizer": engine.basic_optimizer}
        ]:
            with pytest.raises(sw.InvalidError, match=r"run.track\(model=engine\)"):
                restore(next(places), **objects)
    for wrap in sw.Subset, sw.PerRank:
        with pytest.raises(sw.InvalidError, match="without Subset or PerRank"):
            restore(next(places), model=wrap(engine))
    with pytest.raises(sw.UnsupportedError, match="Adafactor, whose state is not element-wise"):
        restore(next(places), model=build(2, optimizer=torch.optim.Adafactor))

    class Factored(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                for flat in group["params"]:
                    self.state[flat]["norms"] = flat.detach()[:2].abs()

    engine = build(2, optimizer=Factored)
    with pytest.raises(sw.UnsupportedError, match="keeps 'norms'"), sw.Run(next(places)) as run:
        run.track(model=engine)
        for _ in run.steps(2):
            update(engine)
    assert run.step == 1

    del engine.optimizer.bit16_groups_flat
    with pytest.raises(sw.UnsupportedError, match="bit16_groups_flat.*install DeepSpeed 0.20"):
        restore(next(places), model=engine)


def test_parts_of_an_engine_and_state_that_cannot_be_cut_are_refused(tmp_path):
    on_ranks(1, track_what_is_not_covered, tmp_path)


def restore_under_autocast(location):
    restore(location, model=build(**SETUPS["3-autocast"] | {"zero": {}}))


@long
def test_a_setup_whose_bits_depend_on_the_age_of_the_process_is_warned_of(location, capfd):
    on_ranks(1, restore_under_autocast, location)
    assert "set stage3_param_persistence_threshold to 0" in capfd.readouterr().err


def track_an_uncovered_mode(location, mode):
    def with_experts():
        return nn.Sequential(deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2))

    def stages():
        return deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2)

    if mode == "NVMe offload":  # which needs a compiled library
        engine = build(3, zero={"offload_optimizer": CPU})
        engine.zero_offload_optimizer().device = "nvme"
    elif mode == "hpZ":
        engine = build(3, zero={"zero_hpz_partition_size": 2})
    else:
        engine = build(0, "fp32", net=with_experts if mode == "MoE" else stages)
    with pytest.raises(sw.UnsupportedError, match=mode):
        restore(location, model=engine)


@long
@pytest.mark.parametrize("mode", ["NVMe offload", "hpZ", "MoE", "pipeline parallelism"])
def test_modes_that_are_not_covered_are_refused_by_name(location, mode):
    on_ranks(2, track_an_uncovered_mode, location, mode)


def resume_as_an_earlier_release_saved(location):
    """It took an engine without ZeRO for any module."""
    first, second = build(0, "fp32"), build(0, "fp32", seed=1)
    update(first)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sw._kinds.KINDS, "deepspeed")
        save_one(location, model=first, optimizer=first.optimizer)
    assert "module.scale" in sw.open(location).latest().read()
    assert restore(location, model=second, optimizer=second.optimizer) == 1
    for engine in first, second:
        torch.manual_seed(0)
        update(engine)
    assert_same_bits(second.module.state_dict(), first.module.state_dict())


@long
def test_a_run_with_the_engines_own_names_still_resumes(location):
    on_ranks(1, resume_as_an_earlier_release_saved, location)
