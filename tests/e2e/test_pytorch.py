"""The Python package with real PyTorch. Starting it is slow, so each process does several jobs."""

import json
import re
import shutil
import socket
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import stepwell as sw
import torch
from safetensors.torch import load_file
from stepwell.torch import Lanes
from support.cluster import Cluster, Slurm
from support.processes import Processes, clean_environment
from support.program import ROOT
from support.python import ENVIRONMENT, SCRIPTS, start_script
from support.runs import STORED, restore, save_one, steps_of, stored_run
from torch import nn

from scripts import torch_job


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def take_results(folder):
    """By run and "saved" or "end", each rank's digest."""
    found = {}
    for file in sorted(folder.glob("results-*")):
        for line in file.read_text().splitlines():
            run, what, digest = line.split()
            found.setdefault((run, what), []).append(digest)
        file.unlink()
    return found


def by_lanes_alone(location):
    noted = {}
    torch_job.train("lanes", location, noted.__setitem__)
    return noted["end"]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Two ranks under mpirun train some runs to the end, and are killed in the middle of others."""
    folder = tmp_path_factory.mktemp("killed")
    jobs = [f"train:{kind}:whole-{kind}" for kind in ("ddp", "fsdp", "zero")]
    jobs += [f"kill:{kind}:{kind}" for kind in ("ddp", "fsdp", "hsdp", "lanes", "zero")]
    with Processes(folder, clean_environment(folder)) as processes:
        start_script(processes, "torch_job.py", *jobs, launcher="mpirun", ranks=2).wait(137)
    return folder, take_results(folder) | {"alone": by_lanes_alone(folder / "alone")}


@pytest.fixture
def before(killed, tmp_path):
    """Copies the killed runs here, and is what their processes noted."""
    for kind in ("ddp", "fsdp", "hsdp", "lanes", "zero"):
        shutil.copytree(killed[0] / kind, tmp_path / kind)
        assert steps_of(tmp_path / kind) == [torch_job.SAVED]
    return killed[1]


def test_killed_jobs_end_with_the_same_bits_under_torchrun(before, processes, tmp_path):
    jobs = ["--own-setup", *(f"train:{kind}:{kind}" for kind in ("ddp", "fsdp", "lanes", "zero"))]
    job = start_script(processes, "torch_job.py", *jobs, launcher="torchrun", ranks=2).wait()
    assert job.stderr.count("resumed from step 6") == 4
    assert job.stdout.count("False") == 2, "MPI was loaded"
    after = take_results(tmp_path)
    for kind in ("ddp", "fsdp", "zero"):
        assert after[kind, "end"] == before[f"whole-{kind}", "end"]
        assert len(set(after[kind, "end"])) == 2, "each rank has BatchNorm statistics of its own"
    assert after["lanes", "end"] == [before["alone"]] * 2


def test_resuming_on_three_ranks_and_an_exception_on_one(before, processes, tmp_path):
    jobs = [*(f"train:{kind}:{kind}" for kind in ("lanes", "fsdp", "hsdp", "zero"))]
    for kind in ("steady-ddp", "fsdp"):
        jobs += [f"{action}:{kind}:twice-{kind}" for action in ("train", "repeat")]
    jobs.append("fail:ddp:ddp")
    job = start_script(processes, "torch_job.py", *jobs, launcher="mpirun", ranks=3).wait(1)
    after = take_results(tmp_path)
    assert after["lanes", "end"] == [before["alone"]] * 3
    for kind in ("fsdp", "hsdp", "ddp", "zero"):
        assert after[kind, "saved"] == before[kind, "saved"][:1] * 3
    for kind in ("steady-ddp", "fsdp"):
        unbroken, resumed = (after[f"twice-{kind}", "end"][which::2] for which in (0, 1))
        assert resumed == unbroken, kind
    assert re.search(r"rank 1 \(.*\) failed at step 8: KeyError: 'lost'", job.stderr)
    assert steps_of(tmp_path / "ddp") == [torch_job.SAVED]


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hsdp"])
def test_distributed_checkpoints_load_into_a_plain_model(before, tmp_path, kind):
    model = torch_job.make_model("plain")
    optimizer = torch.optim.AdamW(model.parameters())
    with sw.open(tmp_path / kind).latest() as checkpoint:
        checkpoint.load(model=model, optimizer=optimizer)
        checkpoint.export(tmp_path / "out")
    assert torch_job.digest(model, optimizer, buffers=False) == before[kind, "saved"][0]
    assert model.norm.num_batches_tracked == torch_job.SAVED
    untied = {name: value for name, value in model.state_dict().items() if name != "head.weight"}
    assert_same(load_file(tmp_path / "out/model.safetensors"), untied)


@pytest.mark.long
def test_srun_and_torchrun_across_hosts(processes, environment, tmp_path):
    environment |= ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "eth0"}
    cluster = Slurm(Cluster(processes)).cluster
    script = SCRIPTS / "torch_job.py"
    jobs = ["train:lanes:a", "train:ddp:b"]
    cluster.run("srun", "-N2", "--mpi=pmix", sys.executable, script, *jobs)
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --nproc-per-node=2"
    torchrun += f" --node-rank=$SLURM_NODEID --master-addr=n1 {script} train:lanes:c"
    cluster.run("srun", "-w", "n1,n2", "sh", "-c", torchrun)
    found, alone = take_results(tmp_path), by_lanes_alone(tmp_path / "alone")
    assert (found["a", "end"], found["c", "end"]) == ([alone] * 2, [alone] * 4)
    assert len(found["b", "end"]) == 2


def test_lanes_give_the_mean_gradient_of_the_batch(location):
    model = nn.ModuleDict(
        {"a": nn.Embedding(10, 3, sparse=True), "b": nn.Linear(3, 1), "unused": nn.Linear(1, 1)}
    )

    def loss(indices):
        return model["b"](model["a"](torch.as_tensor(indices))).square().mean()

    with sw.Run(location) as run:
        batches, twin = sw.Batches(10, 7), sw.Batches(10, 7)
        lanes = Lanes(run, model, batches, count=4)
        run.track(model=model, data=batches)
        for _ in run.steps(2):
            for lane in lanes:
                lane.backward(loss(lane.indices))
            whole = loss(next(twin))
            used = [*model["a"].parameters(), *model["b"].parameters()]
            for parameter, expected in zip(used, torch.autograd.grad(whole, used), strict=True):
                torch.testing.assert_close(parameter.grad, expected.to_dense())
            assert lanes.loss == pytest.approx(whole.item(), rel=1e-5)
            assert model["unused"].weight.grad is None
    with pytest.raises(sw.InvalidError, match="track the Batches"), sw.Run(location) as run:
        Lanes(run, model, batches)
        run.track(model=model)
        run.restore()


def test_lanes_that_are_taken_ahead_are_refused(location):
    model, batches = nn.Linear(1, 1), sw.Batches(10, 4)
    with pytest.raises(sw.InvalidError, match="before taking the next"), sw.Run(location) as run:
        lanes = Lanes(run, model, batches, count=2)
        run.track(model=model, data=batches)
        run.restore()
        for lane in list(lanes):
            lane.backward(model(torch.ones(1)).sum())


class Odd(nn.Module):
    """Tensors of awkward kinds, and state that is no parameter."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.module = nn.Linear(4, 3).bfloat16()
        self.turned = nn.Parameter(torch.randn(3, 5).t())
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("expanded", torch.randn(1, 3).expand(4, 3))
        self.register_buffer("conjugate", torch.randn(2, dtype=torch.complex64).conj())
        self.register_buffer("replaced", torch.zeros(2))
        self.calls = 0

    def forward(self, images):
        self.calls += 1
        self.replaced = self.replaced + 1
        values = self.module(self.conv(images).mean((2, 3)).bfloat16()).float()
        return (values @ self.turned.t()).square().mean() + self.empty.sum()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "SGD", "Adafactor"])
def test_awkward_state_resumes_to_the_same_bits(tmp_path, kind):
    def train(location, total, seed):
        torch.manual_seed(seed)
        model, noise = Odd(), torch.Generator().manual_seed(seed)
        trained = [one for one in model.parameters() if one.numel() or kind != "Adafactor"]
        options = {"SGD": {"momentum": 0.9}, "AdamW": {"fused": True}}.get(kind, {})
        optimizer = getattr(torch.optim, kind)(trained, lr=0.01, **options)
        schedules = torch.optim.lr_scheduler
        parts = [schedules.LinearLR(optimizer), schedules.CosineAnnealingLR(optimizer, 9)]
        scheduler = schedules.SequentialLR(optimizer, parts, [2])
        with sw.Run(location, every=1) as run:
            run.track(model=model, optimizer=optimizer, lr=scheduler, noise=noise)
            for _ in run.steps(total):
                optimizer.zero_grad()
                model(torch.randn(2, 3, 3, 3, generator=noise) + torch.rand(1)).backward()
                optimizer.step()
                scheduler.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    train(tmp_path / "a", 3, seed=0)
    assert_same(train(tmp_path / "a", 6, seed=1), train(tmp_path / "b", 6, seed=0))


def test_a_gradient_scaler_goes_on_where_it_was(location):
    def make():
        model = nn.Linear(1, 1)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "scaler": scaler}

    def step(model, optimizer, scaler):
        scaler.scale(model(torch.ones(1))).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    first, second = make(), make()
    assert [step(**first) for _ in range(3)] == [2**16, 2**17, 2**17]
    first["optimizer"].state["own counter"] = 3
    save_one(location, **first)
    restore(location, **second)
    assert step(**second) == 2**18
    assert second["optimizer"].state["own counter"] == 3


def test_a_state_dict_that_would_go_stale_is_refused(location):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    for source in (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)):
        with pytest.raises(sw.InvalidError, match="scheduler itself"):
            save_one(location, copied=source.state_dict())


def test_compiled_wrappers_leave_no_trace_in_the_names(location):
    plain, other = nn.Sequential(Odd()), nn.Sequential(Odd())
    plain[0].calls = 5
    save_one(location, model=torch.compile(nn.Sequential(torch.compile(plain[0]))))
    assert_same(sw.open(location).latest().read(), plain.state_dict())
    restore(location, model=nn.Sequential(torch.compile(other[0])))
    assert_same(other.state_dict(), plain.state_dict())


def test_a_changed_model_and_optimizer_are_listed_or_allowed(location):
    def make(optimizer=torch.optim.Adam, **widths):
        model = nn.ModuleDict({name: nn.Linear(2, n, bias=False) for name, n in widths.items()})
        return {"model": model, "optimizer": optimizer(model.parameters())}

    def step(model, optimizer):
        sum(layer(torch.ones(2)).sum() for layer in model.values()).backward()
        optimizer.step()

    old, new = make(same=2, wider=2, gone=2), make(added=2, wider=3, same=2)
    step(**old)
    save_one(location, **old)
    with pytest.raises(sw.MismatchError, match="is SGD here and Adam in the checkpoint"):
        restore(location, **make(torch.optim.SGD, same=2, wider=2, gone=2))
    with pytest.raises(sw.MismatchError) as caught:
        restore(location, **new)
    for words in [
        "'added.weight' is not in the checkpoint",
        "'gone.weight' is only in the checkpoint",
        "'wider.weight' is F32 [3, 2] here and F32 [2, 2]",
        "'optimizer' has 'added.weight' in group 0 here and in no group",
    ]:
        assert words in str(caught.value)
    restore(location, {"allow_change": True}, **new)
    assert_same(new["model"]["same"].weight, old["model"]["same"].weight)
    assert_same(
        new["optimizer"].state_dict()["state"], {2: old["optimizer"].state_dict()["state"][0]}
    )
    step(**new)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.zeros(2, dtype=torch.complex128),
        lambda: nn.LazyLinear(2),
    ],
)
def test_tensors_that_cannot_be_held_are_refused(location, make):
    with pytest.raises(sw.InvalidError, match="which a checkpoint cannot hold"):
        restore(location, model=make())


def test_a_data_loader_cannot_run_ahead_of_the_position():
    with pytest.raises(sw.InvalidError, match=r"batches\.loader"):
        next(iter(torch.utils.data.DataLoader(range(9), batch_sampler=sw.Batches(9, 2))))
    with pytest.raises(sw.InvalidError, match="leave in_order out"):
        next(sw.Batches(9, 2).loader(range(9), in_order=False))


class Noise:
    def __getitem__(self, _index):
        return torch.rand(()).item()


def test_the_workers_of_two_ranks_draw_different_numbers():
    def drawn(rank):
        return next(
            sw.Batches(8, 4, share=(rank, 2)).loader(Noise(), num_workers=1, collate_fn=list)
        )

    assert drawn(0) == drawn(0) != drawn(1)


def test_a_rank_that_meets_no_other_says_so(location, monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # As torchrun's agent holds it.
    _store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    variables = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    variables |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("stepwell._group.START_TIMEOUT", timedelta(seconds=0.3))
    with pytest.raises(sw.RankFailedError, match="Every rank must make"):
        sw.Run(location)


def test_data_loader_workers_survive_stop_signals(processes, location):
    # Workers make sockets in TMPDIR, whose paths must be short.
    with tempfile.TemporaryDirectory() as short:
        job = start_script(processes, "loader_job.py", location, env={"TMPDIR": short})
        assert job.wait().stdout == "survived\n"


SAMPLE_SETUP = """
import stepwell, torch
cfg = {"lr": 0.1}
inputs = torch.randn(1000, 2)
dataset = torch.utils.data.TensorDataset(inputs, (inputs.sum(1) > 0).long())
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), **cfg)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5000)

def train_step(batch):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    scheduler.step()

def evaluate(model):
    return (model(inputs).argmax(1) == dataset.tensors[1]).float().mean()
"""


def test_the_manuals_first_sample_runs_as_written(s3, processes, stepwell, tmp_path):
    where = {"LocationConstraint": s3.server.client.meta.region_name}
    s3.server.client.create_bucket(Bucket="bucket", CreateBucketConfiguration=where)
    sample = (ROOT / "docs/python.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "sample.py").write_text(SAMPLE_SETUP + sample)
    start_script(processes, tmp_path / "sample.py").wait()
    last = stepwell.ls("s3://bucket/run")[-1]
    assert last["step"] == 10_000
    assert last["metrics"]["accuracy"] > 0.95


def test_the_convolutional_example_and_its_evaluator(processes, location):
    folder = ROOT / "examples/fashion_cnn"
    evaluator = start_script(processes, folder / "evaluate.py", location)
    arguments = [location, "--steps=100", "--every=50"]
    start_script(processes, folder / "train.py", *arguments, launcher="launch", ranks=2).wait()
    assert re.findall(r"step (\d+): accuracy", evaluator.wait().stdout) == ["50", "100"]
    best = sw.open(location).best()
    assert best.metrics["accuracy"] > 0.75
    assert json.loads(best.metadata["config"])["batch"] == 128
    assert Path(best.path, "model.safetensors.index.json").exists()


def test_an_overlapped_copy_holds_the_optimizer_back(location):
    model = nn.ParameterList(torch.zeros(2**20) for _ in range(8))
    optimizer = torch.optim.SGD(list(model)[::-1], lr=1)
    for parameter in model:
        parameter.grad = torch.full_like(parameter, -1)
    with sw.Run(location, every=1, overlap=True) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(4):
            optimizer.step()
    optimizer.step()  # the finished run has taken its hook away
    for step in range(1, 5):
        sw.open(location).checkpoint(step).load(model=model)
        assert all(bool((parameter == step).all()) for parameter in model)
    with pytest.raises(sw.InvalidError, match="track one"):
        save_one(f"{location}-plain", options={"overlap": True}, model=model)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "lanes"])
def test_a_run_that_two_ranks_stored_in_format_1_resumes(location, kind):
    noted = {}
    alone = kind if kind == "lanes" else "plain"
    torch_job.train(alone, stored_run(kind, location), noted.__setitem__, start_from=6)
    assert f"{kind} saved {noted['saved']}" in (STORED / "digests").read_text()
