"""Runs that come from DCP folders and leave as such, held against the stock tools' bits."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.forks import in_fork, kill_this_process
from support.program import ROOT
from support.python import start_script
from support.runs import Holder, count_to, restore, save_one, steps_of
from support.stock import uninstall_stepwell
from support.torch_ranks import on_ranks
from support.torch_state import assert_same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


class Net(nn.Module):
    """With tied, frozen and unevenly cut weights."""

    def __init__(self, width=5):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head.weight = self.embed.weight
        self.layers[0].bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(1))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden * self.scale)


class Job:
    def __init__(self, layout="plain", seed=0, width=5):
        torch.manual_seed(seed)
        self.net = self.model = Net(width)
        if layout == "fsdp":
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for module in [*self.net.layers, self.net]:
                fully_shard(module, mesh=mesh)
        elif layout != "plain":
            self.model = nn.parallel.DistributedDataParallel(self.net)
        trained = [one for one in self.net.parameters() if one.requires_grad]
        groups = [
            {"params": [one for one in trained if one.ndim > 1]},
            {"params": [one for one in trained if one.ndim == 1], "lr": 0.03, "weight_decay": 0},
        ]
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.1)
        else:
            self.optimizer = torch.optim.AdamW(groups, lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4], 0.5)

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        for step in steps:
            seed = 10 * step + (dist.get_rank() if dist.is_initialized() else 0)
            tokens = torch.randint(7, (4,), generator=torch.Generator().manual_seed(seed))
            nn.functional.cross_entropy(self.model(tokens), tokens.flip(0)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def weights(self):
        return whole(dict(self.net.state_dict()))

    def state(self):
        return self.weights(), whole(self.optimizer.state_dict()), self.scheduler.state_dict()


def whole(state):
    if isinstance(state, dict):
        return {key: whole(state[key]) for key in sorted(state)}
    return state.full_tensor() if hasattr(state, "full_tensor") else state


def usual(job):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": job.scheduler, "step": 3}


def in_app_state(job):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    state = {"model": model, "optim": optimizer, "sched": job.scheduler.state_dict()}
    return {"app": Holder(state | {"global_step": torch.tensor(3)})}


def as_torchtitan(job):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(job.model, job.optimizer, options=options)
    others = {"lr_scheduler": job.scheduler, "train_state": {"step": 3, "ntokens_seen": 12}}
    return {**model, "optimizer": optimizer, **others, "dataloader": {"dp_rank_0": b"place"}}


def plain_state_dicts(job):
    return {"net": job.model, "opt": job.optimizer, "schedule": job.scheduler, "step": 3}


KEYS = [usual, in_app_state, as_torchtitan, plain_state_dicts]


def stock_start(keys=usual, layout="plain"):
    """Saves step 3, and leaves the state of then and of the unbroken job's end."""
    job = Job(layout).train(range(3))
    dcp.save(keys(job), checkpoint_id="stock")
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.save(job.state(), f"at-3-{rank}.pt")
    torch.save(job.train(range(3, 6)).weights(), f"at-6-{rank}.pt")


def expected(step):
    return torch.load(f"at-{step}-0.pt", weights_only=False)


def go_on(location, layout="plain", to_the_bits=True):
    job = Job(layout, seed=1)
    with sw.Run(location, start_from=sw.Import("stock")) as run:
        run.track(**job.objects())
        assert run.restore(6) == 3
        if layout != "zero":
            assert_same_bits(job.state()[:2], expected(3)[:2])
        job.train(run.steps(6))
    if to_the_bits:
        assert_same_bits(job.weights(), expected(6))


def imported(location, options=None, step=None, **objects):
    return restore(
        location, {"start_from": sw.Import("stock", step=step), **(options or {})}, **objects
    )


@pytest.mark.parametrize("keys", KEYS)
def test_it_goes_on_from_a_dcp_folder_to_the_stock_jobs_bits(location, keys, capfd):
    stock_start(keys)
    go_on(location)
    assert steps_of(location) == [3, 6]
    assert "unpickles .metadata" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("keys", "saved", "here"),
    [
        (in_app_state, ("fsdp", 2), ("fsdp", 2)),
        pytest.param(as_torchtitan, ("fsdp", 3), ("fsdp", 3), marks=long),
        pytest.param(usual, ("fsdp", 2), ("fsdp", 4), marks=long),
        pytest.param(usual, ("fsdp", 3), ("plain", 1), marks=long),
        pytest.param(plain_state_dicts, ("ddp", 2), ("ddp", 2), marks=long),
        pytest.param(plain_state_dicts, ("ddp", 2), ("fsdp", 3), marks=long),
        pytest.param(usual, ("ddp", 2), ("zero", 2), marks=long),
    ],
)
def test_any_layout_imports_any_other(location, keys, saved, here):
    on_ranks(saved[1], stock_start, keys, saved[0])
    on_ranks(here[1], go_on, location, here[0], saved == here or here[0] == "zero")


@long
@pytest.mark.parametrize("launcher", ["launch", "torchrun"])
def test_it_imports_under_a_launcher(processes, location, launcher):
    Path("job.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "import stepwell.torch, test_moving_dcp\n"
        "stepwell.torch.init_process_group()\n"
        "test_moving_dcp.go_on(sys.argv[1], 'fsdp')\n"
    )
    on_ranks(2, stock_start, usual, "fsdp")
    start_script(processes, Path("job.py").resolve(), location, launcher=launcher, ranks=2).wait()
    assert steps_of(location) == [3, 6]


@long
def test_a_rank_reads_only_its_share(location):
    def note_files_and_go_on():
        read = dcp.FileSystemReader.read_data

        def noting(reader, plan, planner):
            for item in plan.items:
                if item.storage_index.fqn == "model.layers.1.weight":
                    files.add(reader.storage_data[item.storage_index].relative_path)
            return read(reader, plan, planner)

        files, dcp.FileSystemReader.read_data = set(), noting
        go_on(location, "fsdp")
        assert files == {f"__{dist.get_rank()}_0.distcp"}

    on_ranks(2, stock_start, usual, "fsdp")
    on_ranks(2, note_files_and_go_on)


@long
def test_pipeline_stages_take_their_own_names(location, capfd):
    def stage():
        layers = nn.ModuleDict({str(dist.get_rank()): nn.Linear(5, 5)})
        part = nn.ModuleDict({"layers": layers})
        optimizer = torch.optim.AdamW([layers[str(dist.get_rank())].weight])
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
        objects = {"model": part, "optimizer": optimizer, "scheduler": scheduler}
        imported(location, **{name: sw.Subset(one) for name, one in objects.items()})
        weights, saved, _ = expected(3)
        assert all(torch.equal(one, weights[key]) for key, one in part.state_dict().items())
        assert_same_bits(
            whole(optimizer.state_dict()["state"][0]), saved["state"][1 + dist.get_rank()]
        )
        assert (scheduler.base_lrs, scheduler.last_epoch) == ([0.1], 3)

    stock_start(as_torchtitan)
    on_ranks(2, stage)
    assert "no rank holds them: 'embed.weight'" in capfd.readouterr().err


def test_it_imports_again_until_there_is_a_checkpoint_and_then_never(location, capfd):
    class Deadly(Holder):
        def load_state_dict(self, state):
            kill_this_process()

    stock_start(lambda job: usual(job) | {"last": {"count": 1}})
    assert in_fork(lambda: imported(location, **Job().objects(), last=Deadly({"count": 0}))) == -9
    assert steps_of(location) == []
    assert imported(location, **Job().objects()) == 3
    shutil.rmtree("stock")
    capfd.readouterr()
    go_on(location)
    assert "import" not in capfd.readouterr().err.replace(location, "")
    assert restore(location, {"start_from": sw.Import("other")}, **Job().objects()) == 6
    assert "other is not imported" in capfd.readouterr().err


def test_extras_come_by_name_or_by_their_keys_and_the_rest_is_named(location, capfd):
    ema, generator = Net(), torch.Generator().manual_seed(5)
    extras = {
        "ema": ema.state_dict(),
        "noise": generator.get_state(),
        "stats": {"counts": np.arange(3), "by_class": {1: 0.5}, "none": {}},
        "epoch": 2,
        "forgotten": {"a": 1},
    }
    stock_start(lambda job: usual(job) | extras)
    own = {
        "ema": Net(),
        "noise": torch.Generator(),
        "stats": {"counts": np.zeros(3, int), "by_class": {1: 0.0}, "none": {}},
        "progress": {"epoch": 0},
    }
    imported(location, **(job := Job(seed=1)).objects(), **own, data=sw.Batches(10, 2))
    assert_same_bits(job.weights(), expected(3)[0])
    assert_same_bits(own["ema"].state_dict(), ema.state_dict())
    assert torch.equal(own["noise"].get_state(), generator.get_state())
    assert own["stats"].pop("counts").tolist() == [0, 1, 2]
    assert (own["stats"], own["progress"]) == ({"by_class": {1: 0.5}, "none": {}}, {"epoch": 2})
    log = capfd.readouterr().err
    assert "tracked takes them: 'forgotten'\n" in log and "'data' stays as it is" in log
    assert "no global random generators" in log


def test_a_model_that_is_a_dict_must_fit_too(location):
    dcp.save({"model": {"a": torch.ones(2), "b": torch.ones(2)}}, checkpoint_id="stock")
    for keys, message in {"a": "'b' is only in", "abc": "nothing for 'model.c'"}.items():
        with pytest.raises(sw.MismatchError, match=message):
            imported(location, step=1, model={key: torch.zeros(2) for key in keys})
    imported(location, step=1, model=(model := {key: torch.zeros(2) for key in "ab"}))
    assert sum(model.values()).tolist() == [2, 2]


def test_two_models_and_their_optimizers_are_told_apart(location):
    def pair(seed):
        torch.manual_seed(seed)
        models = nn.Linear(2, 2), nn.Linear(2, 2)
        return *models, *(torch.optim.SGD(m.parameters(), 0.1 + seed, 0.9) for m in models)

    names, saved, own = ("maker", "critic", "maker_opt", "critic_opt"), pair(0), pair(1)
    for model, optimizer in zip(saved[:2], saved[2:], strict=True):
        model(torch.rand(2)).sum().backward()
        optimizer.step()
    dcp.save(dict(zip(names, saved, strict=True)), checkpoint_id="stock")
    with pytest.raises(sw.InvalidError, match="'model' may be any of 'maker', 'critic'"):
        imported(location, step=1, model=own[0])
    imported(location, step=1, **dict(zip(names, own, strict=True)))
    assert_same_bits(*([whole(one.state_dict()) for one in side] for side in (own, saved)))


def test_what_does_not_fit_is_refused_by_name_and_nothing_is_loaded(location):
    def without(key):
        return lambda job: {k: v for k, v in usual(job).items() if k != key}

    def with_weights(change):
        return lambda job: (state := usual(job)) | {"model": change(state["model"])}

    def as_they_are(job):
        return job.objects()

    def sgd(job):
        groups = [{"params": group["params"]} for group in job.optimizer.param_groups]
        return {"model": job.model, "optimizer": torch.optim.SGD(groups, 0.1)}

    def regrouped(change):
        def objects(job):
            groups = change([group["params"] for group in job.optimizer.param_groups])
            optimizer = torch.optim.AdamW([{"params": group} for group in groups])
            scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
            return {"model": job.model, "optimizer": optimizer, "scheduler": scheduler}

        return objects

    def wider(job):
        return Job(width=6).objects()

    fewer = with_weights(lambda state: {k: v for k, v in state.items() if k != "head.bias"})
    more = with_weights(lambda state: state | {"extra.bias": torch.ones(1)})
    untied = with_weights(lambda state: state | {"head.weight": torch.ones(7, 5)})
    cases = {
        "'optimizer' is tracked, and the folder has nothing": (without("optimizer"), as_they_are),
        "'scheduler' is tracked": (without("scheduler"), as_they_are),
        "'head.bias' only here": (fewer, as_they_are),
        "'extra.bias' only there": (more, as_they_are),
        "'head.weight' and 'embed.weight' are tied only here": (untied, as_they_are),
        r"'embed.weight' is F32 ?\[7, 6\]": (usual, wider),
        "were no SGD": (usual, sgd),
        "that had different settings": (usual, regrouped(lambda g: [g[0] + g[1]])),
        "state of 'head.bias' only there": (usual, regrouped(lambda g: [g[0], g[1][1:]])),
        r"groups of \[2, 3\]": (plain_state_dicts, regrouped(lambda g: g[::-1])),
        "of shape": (plain_state_dicts, regrouped(lambda g: [g[0][::-1], g[1]])),
    }
    for message, (keys, objects) in cases.items():
        stock_start(keys)
        job = Job(seed=1)
        with pytest.raises(sw.MismatchError, match=message):
            imported(location, **objects(job))
        assert_same_bits(job.weights(), Job(seed=1).weights())
    assert steps_of(location) == []
    stock_start(fewer)
    assert imported(location, {"allow_change": True}, **job.objects()) == 3
    assert torch.equal(job.net.embed.weight, expected(3)[0]["embed.weight"])


@pytest.mark.parametrize("keys", [usual, as_torchtitan])
def test_settings_follow_their_parameters_into_groups_of_another_order(location, keys):
    stock_start(keys)
    job = Job(seed=1)
    groups = [{"params": group["params"]} for group in job.optimizer.param_groups[::-1]]
    job.optimizer = torch.optim.AdamW(groups)
    job.scheduler = torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [2, 4])
    imported(location, **job.objects())
    assert job.scheduler.base_lrs == [0.03, 0.1]
    assert_same_bits(job.train(range(3, 6)).weights(), expected(6))


def test_other_types_are_converted_and_frozen_weights_may_be_left_out(location, capfd):
    def trained_only(job):
        state = usual(job)
        del state["model"]["layers.0.bias"]
        return state

    stock_start(trained_only)
    job = Job(seed=1)
    frozen = job.net.double().layers[0].bias.clone()
    imported(location, **job.objects())
    assert torch.equal(job.net.layers[0].bias, frozen)
    assert torch.equal(job.net.head.bias, expected(3)[0]["head.bias"].double())
    job.train([3])
    log = capfd.readouterr().err
    assert "keeps its own 'layers.0.bias'" in log and "torch.float32 to torch.float64" in log


def test_the_step_is_given_or_found_and_checked(location, capfd):
    stock_start(lambda job: {k: v for k, v in usual(job).items() if k != "step"})
    with pytest.raises(sw.InvalidError, match=r"Import\(path, step="):
        imported(location, **Job().objects())
    assert imported(location, step=30, **Job().objects()) == 30
    stock_start(lambda job: usual(job) | {"step": 2})
    assert imported(f"{location}2", **Job().objects()) == 2
    assert "says step 2, and 'optimizer' has done 3" in capfd.readouterr().err
    with pytest.raises(sw.InvalidError, match="whole number"):
        sw.Import("stock", step=-1)
    (late := sw.Run(f"{location}3", start_from=sw.Import("stock"))).track(**Job().objects())
    with pytest.raises(sw.InvalidError, match="undo the training"):
        late.save(5)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_folders_that_it_cannot_read_are_named_and_no_code_of_theirs_runs(location):
    def refused(kind, message, **more):
        with pytest.raises(kind, match=message):
            imported(location, **Job().objects(), **more)

    refused(sw.NotFoundError, "stock is no folder")
    Path("stock/global_step3").mkdir(parents=True)
    refused(sw.NotFoundError, "cut short")
    Path("stock/global_step3/mp_rank_00_model_states.pt").touch()
    refused(sw.UnsupportedError, "DeepSpeed")
    shutil.rmtree("stock")
    stock_start(lambda job: usual(job) | {"odd": {"value": Payload()}})
    refused(sw.UnsupportedError, "'odd.value' .*mkdir", odd={"value": 0})
    os.truncate("stock/__0_0.distcp", 5000)
    refused(sw.DamagedError, "cannot import")
    Path("stock/.metadata").write_bytes(pickle.dumps(Payload()))
    refused(sw.UnsupportedError, "mkdir, which is not DCP's own")
    assert not Path("ran").exists() and steps_of(location) == []


def start_in_stepwell(location, layout="plain"):
    job = Job(layout)
    with sw.Run(location) as run:
        run.track(**job.objects())
        job.train(run.steps(3))


def stock_end(layout="plain", to_the_bits=True):
    uninstall_stepwell()
    job = Job(layout, seed=1)
    state = usual(job) | {"step": 0}
    dcp.load(state, checkpoint_id="out")
    set_state_dict(
        job.model,
        job.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    assert_same_bits(job.state()[:2], expected(3)[:2])
    job.train(range(state["step"], 6))
    if to_the_bits:
        assert_same_bits(job.weights(), expected(6))


def test_the_stock_tools_go_on_from_an_export(location, monkeypatch):
    monkeypatch.setattr("stepwell._export.MOST_IN_MEMORY", 100)
    stock_start()
    start_in_stepwell(location)
    sw.open(location).export("out", format="dcp")
    assert in_fork(stock_end) == 0


@long
@pytest.mark.parametrize(
    ("saved", "here"),
    [(("fsdp", 2), ("fsdp", 2)), (("fsdp", 3), ("ddp", 2)), (("zero", 2), ("fsdp", 3))],
)
def test_any_layout_exports_to_any_other(location, saved, here):
    on_ranks(saved[1], stock_start, usual, saved[0].replace("zero", "ddp"))
    on_ranks(saved[1], start_in_stepwell, location, saved[0])
    sw.open(location).export("out", format="dcp")
    on_ranks(here[1], stock_end, here[0], saved == here)


def test_an_export_comes_back_with_its_generators_and_per_rank_values(location):
    def objects(count):
        return {**Job().objects(), "own": sw.PerRank({"count": count}), "data": sw.Batches(9, 2)}

    next((saved := objects(4))["data"])
    torch.rand(3)
    save_one(location, 7, **saved)
    drawn = torch.rand(2).tolist(), np.random.rand()
    sw.open(location).export("stock", format="dcp")
    assert imported(f"{location}2", **(own := objects(0))) == 7
    assert (torch.rand(2).tolist(), np.random.rand()) == drawn
    assert (own["own"].value, own["data"].position) == ({"count": 4}, 1)


def test_an_export_is_whole_or_absent(location, monkeypatch):
    def export(**options):
        sw.open(location).export("exports/out", format="dcp", **options)

    def killed(**options):
        dcp.FileSystemWriter.finish = lambda *_, **__: kill_this_process()
        export(**options)

    def contents():
        return {f.name: f.read_bytes() for f in Path("exports/out").iterdir() if f.is_file()}

    start_in_stepwell(location)
    assert in_fork(killed) == -9 and not Path("exports/out").exists()
    export()
    assert os.listdir("exports") == ["out"]
    for name in ("notes.txt", "__1_0.distcp"):
        Path("exports/out", name).touch()
    before = contents()
    with pytest.raises(sw.InvalidError, match="exists already"):
        export()
    assert in_fork(lambda: killed(overwrite=True)) == -9 and contents() == before
    export(overwrite=True)
    assert sorted(os.listdir("exports/out")) == [".metadata", "__0_0.distcp", "notes.txt"]
    monkeypatch.setattr(dcp.FileSystemWriter, "finish", lambda *_, **__: os.mkdir("no/such"))
    with pytest.raises(sw.StorageError, match="cannot write"):
        sw.open(location).export("exports/other", format="dcp")
    assert os.listdir("exports") == ["out"]


def test_a_wrong_format_says_why(location):
    start_in_stepwell(location)
    count_to("numpy", 1)
    checkpoint = sw.open(location).latest()
    for message, options in {
        "format must be one of": {"format": "onnx"},
        "had no adapter": {"format": "peft"},
        "no TrainerState": {"format": "trainer"},
        "max_shard_size": {"format": "dcp", "max_shard_size": 100},
        "fsdp goes with": {"format": "dcp", "fsdp": "FULL_STATE_DICT"},
    }.items():
        with pytest.raises(sw.InvalidError, match=message):
            checkpoint.export("out", **options)
    with pytest.raises(sw.InvalidError, match="no PyTorch state"):
        sw.open("numpy").export("out", format="dcp")
    with pytest.raises(sw.InvalidError, match="checkpoint's own folder"):
        checkpoint.export(checkpoint.path, format="dcp")
    assert sorted(os.listdir()) == ["numpy", "runs"]


@long
def test_the_example(processes, tmp_path):
    example = start_script(processes, ROOT / "examples/move_in_and_out.py", tmp_path / "example")
    assert "the same bits: True" in example.wait().stdout
