"""A Lightning job that is killed, stopped or resized goes on as the unbroken one does."""

import copy
import json
import os
import random
import shutil
import signal
from collections import UserList
from pathlib import Path

import pytest
from support.forks import in_fork, kill_this_process
from support.processes import wait_until
from support.program import ROOT
from support.python import ENVIRONMENT, start_script
from support.runs import steps_of, stored_run
from support.torch_ranks import on_ranks, statuses_of_ranks
from support.torch_state import assert_same_bits

os.environ.update(ENVIRONMENT, MASTER_ADDR="127.0.0.1")

import lightning  # noqa: E402
import stepwell as sw  # noqa: E402
import test_lightning  # noqa: E402
import torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from lightning.pytorch import callbacks as stock  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins.environments import SLURMEnvironment  # noqa: E402
from lightning.pytorch.strategies import ModelParallelStrategy  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from stepwell.lightning import CheckpointIO  # noqa: E402
from test_lightning import in_own_folder, new_trainer  # noqa: E402, F401
from torch import nn  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.optim import ZeroRedundancyOptimizer  # noqa: E402
from torch.distributed.tensor import parallel  # noqa: E402
from torch.utils import data  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long


class Samples(data.Dataset):
    """A sample's first value is its number."""

    def __init__(self, count=20, noise=False):
        self.count, self.noise, self.loads = count, noise, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loads += 1
        noise = torch.rand(4) + random.random() if self.noise else torch.arange(4.0) / (1 + index)
        return torch.cat([torch.tensor([float(index)]), noise])


class Stream(data.IterableDataset):
    epoch = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(20), 20)
        return map(Samples(noise=True).__getitem__, order)


class StatefulStream(data.IterableDataset):
    taken = 0

    def __iter__(self):
        while self.taken < 20:
            self.taken += 1
            yield Samples()[self.taken - 1]
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def shuffled(count=20, noise=False, batch_size=4, **options):
    return data.DataLoader(Samples(count, noise), batch_size, shuffle=True, **options)


class Net(lightning.LightningModule):
    """All that a resume could lose has a say in its weights."""

    def __init__(self, loader=shuffled, at_step=None, optimizer=torch.optim.AdamW):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)
        self.norm, self.frozen = nn.BatchNorm1d(5), nn.Linear(5, 5).requires_grad_(False)
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.loader, self.at_step, self.optimizer = loader, at_step or {}, optimizer
        self.seen, self.epochs_begun, self.batches_ended, self.weight = [], 0, 0, None

    def configure_model(self):
        if (mesh := self.device_mesh) is None or hasattr(self, "reshard"):
            return
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        if mesh["tensor_parallel"].size() > 1:
            parallel.parallelize_module(self, mesh["tensor_parallel"], plan)
        for part in (self.up, self.down, self):
            fully_shard(part, mesh=mesh["data_parallel"])

    def forward(self, batch):
        hidden = self.down(self.up(self.frozen(batch / 10)).tanh())
        hidden = nn.functional.dropout(self.norm(hidden), 0.3, self.training)
        return (self.last(self.first(hidden)) - batch / 10).square().mean()

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return data.DataLoader(Samples(8, noise=True), 4)

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.weight = 1 + self.current_epoch / 7  # which no checkpoint holds
        if isinstance(stream := getattr(self.trainer.train_dataloader, "dataset", None), Stream):
            stream.epoch = self.current_epoch
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] *= 0.9

    def on_train_batch_start(self, _batch, _index):
        self.at_step.pop(self.global_step, lambda: None)()

    def training_step(self, batch, _index):
        batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
        self.seen += batch[:, 0].int().tolist()
        loss = self(batch) * self.weight * (1 + self.epochs_begun + self.batches_ended / 9)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_):
        self.batches_ended += 1

    def validation_step(self, batch, _index):
        self.log("val_loss", self(batch), sync_dist=True)

    test_step = validation_step

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        with torch.no_grad():
            self.norm.running_var += metrics["loss"] + metrics.get("val_loss", 0)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["counts"] = self.epochs_begun, self.batches_ended

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun, self.batches_ended = checkpoint.pop("counts")

    def configure_optimizers(self):
        trained = [one for one in self.parameters() if one.requires_grad]
        groups = [{"params": [one for one in trained if one.ndim == ndim]} for ndim in (1, 2)]
        optimizer = self.optimizer(groups, lr=0.05)
        schedules = torch.optim.lr_scheduler
        plateau = schedules.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": plateau, "monitor": "loss"},
        ]


def each_step():
    return [ModelCheckpoint(every_n_train_steps=1)]


def fit(location, net=Net, seed=0, callbacks=each_step, run=None, epochs=3, **options):
    """With no `location`, it is Lightning alone that trains."""
    lightning.seed_everything(0, verbose=False)
    net, io = net(), location and CheckpointIO(location, **(run or {}))
    # A resume must not depend on it.
    torch.manual_seed(seed + int(os.environ.get("RANK", 0)) * (options.get("strategy") == "ddp"))
    chosen = [one for one in callbacks() if io or not isinstance(one, ModelCheckpoint)]
    trainer = new_trainer(io, epochs, callbacks=chosen, **options)
    trainer.fit(net, ckpt_path=io and io.resume())
    return net


def weights(net):
    state = net.state_dict()
    return {name: getattr(one, "full_tensor", one.clone)() for name, one in state.items()}


def resume_from_each(location, steps=None, **options):
    """Each checkpoint of a job leads to the weights that Lightning alone ends with."""
    expected = weights(fit(None, **options))
    assert_same_bits(weights(fit(location, **options)), expected)
    assert len(saved := steps_of(location)) > 2
    for step in steps or saved[:-1]:
        other = f"{location}-{step}"
        if os.environ.get("RANK", "0") == "0":
            shutil.copytree(location, other)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        resumed = fit(other, seed=step, run={"start_from": step}, **options)
        assert resumed.seen
        assert_same_bits({step: weights(resumed)}, {step: expected})


def die_once_saved(location, step):
    def die():
        wait_until(lambda: step in steps_of(location))
        kill_this_process()

    return lambda **more: Net(at_step={step: die}, **more)


def test_killed_twice_in_mid_epoch_it_ends_with_the_same_bits(location):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 2, "gradient_clip_val": 0.5}
    for step in (4, 5):
        net = die_once_saved(location, step)
        assert in_fork(lambda: fit(location, net, **options)) == -9  # noqa: B023
    resumed, unbroken = fit(location, seed=1, **options), fit(None, **options)
    assert_same_bits(weights(resumed), weights(unbroken))
    assert resumed.seen == unbroken.seen[36:]


def on_validation():
    return [ModelCheckpoint(monitor="val_loss", save_top_k=-1)]


def averaging():
    return [stock.WeightAveraging(), stock.EarlyStopping("loss", patience=9), *each_step()]


def own_generator():
    return shuffled(generator=torch.Generator().manual_seed(torch.initial_seed()))


def weighted():
    return data.DataLoader(Samples(), 4, sampler=data.WeightedRandomSampler(range(1, 21), 20))


def loading(loader, **options):
    return {"net": lambda: Net(loader), **options}


class ByEpoch(Net):
    def train_dataloader(self):
        return shuffled(12 + 4 * self.current_epoch)


class Unfreezing(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.up, module.norm], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.up, module.norm], optimizer)
            module.norm.eval()


class WithoutSchedulers(Net):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


CASES = {
    "unfrozen": {"net": WithoutSchedulers, "callbacks": lambda: [Unfreezing(), *each_step()]},
    "made by the epoch": {"net": ByEpoch, "reload_dataloaders_every_n_epochs": 2},
    "each step": {},
    "each epoch": {"callbacks": lambda: [ModelCheckpoint()], "epochs": 4},
    "validation in mid-step": {
        "callbacks": on_validation,
        "accumulate_grad_batches": 3,
        "val_check_interval": 2,
    },
    "validation after a save": {
        "callbacks": lambda: [*each_step(), *on_validation()],
        "val_check_interval": 3,
        "check_val_every_n_epoch": None,
    },
    "by steps": {"max_steps": 12, "epochs": None, "precision": "bf16-mixed"},
    "no validation": {"limit_val_batches": 0, "limit_train_batches": 3},
    "averaged weights": {"callbacks": averaging},
    "growing accumulation": {
        "callbacks": lambda: [stock.GradientAccumulationScheduler({1: 2}), *each_step()]
    },
    "augmented": loading(lambda: shuffled(18, noise=True)),
    "own generator": loading(own_generator),
    "weighted": loading(weighted),
    "workers": loading(lambda: shuffled(num_workers=1), epochs=2),
    "workers that draw": loading(lambda: shuffled(noise=True, num_workers=2), epochs=2),
    "persistent workers": loading(
        lambda: shuffled(num_workers=1, persistent_workers=True), epochs=2
    ),
    "made anew": loading(
        lambda: shuffled(random.choice([12, 16, 20])), reload_dataloaders_every_n_epochs=1
    ),
    "two loaders": loading(lambda: {"long": shuffled(), "short": shuffled(8, noise=True)}),
    "stream": loading(lambda: data.DataLoader(Stream(), 4)),
    "stateful": loading(lambda: StatefulDataLoader(Samples(), 4, shuffle=True)),
    "stateful stream": loading(lambda: StatefulDataLoader(StatefulStream(), 4)),
    "no DataLoader": loading(lambda: UserList(data.DataLoader(Samples(), 4))),
}


@long
@pytest.mark.parametrize("case", CASES)
def test_every_checkpoint_leads_to_the_same_bits(location, capfd, case):
    resume_from_each(location, **CASES[case])
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("interval", [1.0, pytest.param(2, marks=long)])
def test_a_job_that_stopped_early_does_not_train_on_when_started_again(location, capfd, interval):
    def train(epochs):
        callbacks = [stock.EarlyStopping("val_loss", min_delta=99, patience=1), *each_step()]
        return fit(
            location, callbacks=lambda: callbacks, epochs=epochs, val_check_interval=interval
        )

    stopped, again = train(9), train(9)
    assert stopped.trainer.global_step < 45 and not again.seen
    assert_same_bits(weights(again), weights(stopped))
    if interval == 1.0:  # the other was saved before its validation, which stops it once more
        assert "EarlyStopping has asked to end" in capfd.readouterr().err
        assert train(10).seen


@long
@pytest.mark.parametrize("steps", [5, 7])
def test_a_resume_from_an_import_has_the_bits_of_the_job_that_imported(location, steps):
    fit(None, max_steps=steps).trainer.save_checkpoint("old.ckpt")
    expected = weights(fit(location, run={"start_from": sw.Import("old.ckpt")}))
    for step in steps, steps + 1:
        shutil.copytree(location, other := f"{location}-{step}")
        assert_same_bits(weights(fit(other, seed=step, run={"start_from": step})), expected)


@long
def test_callbacks_whose_work_no_checkpoint_holds_are_warned_of(tmp_path, capfd):
    for callback, words in [
        (stock.StochasticWeightAveraging(0.01, 1, device="cpu"), "on_train_end has changed"),
        (stock.ModelPruning("l1_unstructured", parameter_names=["bias"]), "ModelPruning's masks"),
    ]:
        net = test_lightning.Net()
        test_lightning.fit(CheckpointIO(tmp_path / words), net, epochs=2, callbacks=[callback])
        assert words in capfd.readouterr().err


@long
@pytest.mark.parametrize("name", ["ddp", "2x1"])
def test_an_import_of_lightnings_own_checkpoint_is_needed_only_once(location, name):
    def train():
        earlier = fit_in(name, None, epochs=1)
        earlier.trainer.save_checkpoint("old.ckpt")
        options = {"run": {"start_from": sw.Import("old.ckpt")}, "epochs": 2}
        expected = weights(fit_in(name, location, **options))
        assert steps_of(location) == [3, 4, 5, 6]
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            os.rename("old.ckpt", "gone")
        torch.distributed.barrier()
        assert not fit_in(name, location, **options).seen
        resumed = fit_in(name, location, run={"start_from": 3}, epochs=2)
        assert_same_bits(weights(resumed), expected)
        saved = sw.open(location).checkpoint(3).read()
        assert_same_bits(saved["up.weight"], weights(earlier)["up.weight"])

    on_ranks(2, train)


@pytest.mark.parametrize("steps", [6, pytest.param(8, marks=long)])
def test_a_dcp_folder_is_imported_with_its_optimizer_scheduler_and_step(location, steps):
    def new(hooks=None):
        net = test_lightning.Net(steps, hooks)
        (optimizer,), (scheduler,) = net.configure_optimizers()
        return net, optimizer, scheduler

    def fit_from_folder(net):
        io = CheckpointIO(location, start_from=sw.Import("old"))
        return test_lightning.fit(io, net)

    old, optimizer, scheduler = new()
    for _ in range(steps):
        old.layers(test_lightning.DATA).square().mean().backward()
        optimizer.step()
    scheduler.step()
    model, moments = get_state_dict(old.layers, optimizer)
    state = {"model": model, "optimizer": moments, "scheduler": scheduler.state_dict()}
    dcp.save(state | {"step": steps}, checkpoint_id="old", no_dist=True)

    with pytest.raises(ZeroDivisionError):
        fit_from_folder(new({steps // 4: lambda: 1 / 0})[0])
    with sw.open(location).latest() as first:
        assert first.step == steps
        assert_same_bits(dict(first.read()), dict(old.state_dict()))
        saved = first.read("optimizer")
    assert torch.equal(
        saved["state"]["layers.0.bias"]["exp_avg"], moments["state"]["0.bias"]["exp_avg"]
    )
    assert saved["param_groups"][0]["lr"] == scheduler.get_last_lr()[0]
    shutil.rmtree("old")
    fit_from_folder(net := new()[0])
    assert (net.trainer.global_step, net.trainer.current_epoch) == (16, 4)
    assert net.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 1 + 4 - steps // 4


@long
def test_a_job_that_reached_max_steps_in_mid_epoch_goes_on_inside_that_epoch(location):
    class Plain(Net):
        on_train_epoch_end = lightning.LightningModule.on_train_epoch_end

    fit(location, Plain, callbacks=list, max_steps=7)
    assert steps_of(location) == [5, 7]
    resumed = fit(location, Plain, seed=1, callbacks=list)
    assert_same_bits(weights(resumed), weights(fit(None, Plain)))


@long
def test_a_save_before_the_first_step_and_several_optimizers(location):
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def on_train_start(self):
            if self.trainer.checkpoint_callbacks:
                self.trainer.save_checkpoint("start.ckpt")

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            for optimizer in self.optimizers() if index % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.up, self.down)]

    def callbacks():
        return [ModelCheckpoint(every_n_train_steps=2)]

    resume_from_each(location, net=Manual, callbacks=callbacks, limit_train_batches=4)
    assert steps_of(location) == [0, 2, 4, 6, 8, 10, 12]


def test_batches_that_are_done_are_not_loaded_again(location):
    fit(location, max_steps=4)
    resumed = fit(location, epochs=1)
    assert len(resumed.seen) == 4
    assert resumed.trainer.train_dataloader.dataset.loads == 8


@long
def test_a_sampler_that_finds_its_own_place_is_not_moved_again(location, capfd):
    class Resuming(Net):
        def train_dataloader(self):
            return data.DataLoader(Samples(), 4, sampler=range(4 * self.batches_ended, 40)[:20])

    fit(location, Resuming, max_steps=1)
    assert fit(location, Resuming, max_steps=3).seen == list(range(4, 12))
    assert "find its place by itself" in capfd.readouterr().err


@long
def test_a_learning_rate_that_is_set_as_training_starts_holds(location):
    class Slower(Net):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 1e-9

    fit(location, max_steps=2)
    assert fit(location, Slower, max_steps=3).trainer.optimizers[0].param_groups[0]["lr"] < 1e-9


@long
def test_the_tuners_callback_takes_no_steps_of_the_run(location):
    def callbacks():
        return [stock.LearningRateFinder(num_training_steps=12, update_attr=False)]

    fit(location, small_net, callbacks=callbacks, epochs=1)
    assert steps_of(location) == [4]
    with pytest.raises(sw.InvalidError, match="undoes a resume"):
        fit(location, small_net, callbacks=callbacks)


def small_net():
    net = test_lightning.Net()
    net.train_dataloader = test_lightning.loader
    return net


def signalled(number, rank=0, step=2):
    def send():
        if int(os.environ.get("LOCAL_RANK", 0)) == rank:
            os.kill(os.getpid(), number)

    return lambda: Net(at_step={step: send})


def until_stopped(location, net, **options):
    """It has more steps than it could take before the stop is agreed on."""
    fit(
        location,
        net,
        callbacks=lambda: [ModelCheckpoint(every_n_epochs=999)],
        epochs=999,
        **options,
    )


def assert_goes_on(location, **options):
    length = {"max_steps": steps_of(location)[-1] + 4, "epochs": None}
    resumed = fit(location, seed=1, **length, **options)
    assert_same_bits(weights(resumed), weights(fit(None, **length, **options)))


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=long)])
def test_a_stop_signal_gives_a_save_also_after_a_resume(location, stepwell, number):
    for stops in (1, 2):
        step = steps_of(location)[-1] + 1 if stops > 1 else 2
        assert in_fork(until_stopped, location, signalled(number, step=step)) == 75
        assert len(steps_of(location)) == stops
    assert stepwell.status(location)["state"] == "stopped"
    assert_goes_on(location)


@long
def test_slurms_warning_gives_a_save_and_then_a_requeue(location, monkeypatch):
    Path("scontrol").write_text(f'#!/bin/sh\necho "$@" $(ls {location}/steps) >asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "17")

    def train():
        plugins = [CheckpointIO(location), SLURMEnvironment()]
        new_trainer(plugins, 999).fit(signalled(signal.SIGUSR1)())

    assert in_fork(train) == 75
    words = Path("asked").read_text().split()
    assert words[:2] == ["requeue", "17"] and words[-1] == sw.open(location).latest().id


@long
def test_the_process_that_forks_the_ranks_passes_a_stop_on(location):
    def tell_parent():
        if torch.distributed.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGTERM)

    with pytest.raises(sw.Stopped):
        until_stopped(
            location, lambda: Net(at_step={2: tell_parent}), devices=2, strategy="ddp_fork"
        )

    assert sw.open(location).latest().ranks == 2


def layout(name):
    """The Trainer's options. "2x1" is the sizes of data and tensor parallelism."""
    options = {"devices": torch.distributed.get_world_size(), "accumulate_grad_batches": 2}
    if "x" in name:
        return options | {"strategy": ModelParallelStrategy(*map(int, name.split("x")))}
    return options | {"strategy": name}


def fit_in(name, location, net=Net, **options):
    def larger():
        made = net()
        made.loader = lambda: shuffled(48, batch_size=8 // data_ranks(name))
        return made

    return fit(location, larger, **layout(name), **options)


def data_ranks(name):
    return int(name[0]) if "x" in name else torch.distributed.get_world_size()


LAYOUTS = [
    pytest.param("ddp", 2, marks=long),
    ("2x1", 2),
    pytest.param("1x2", 2, marks=long),
    pytest.param("2x2", 4, marks=long),
    pytest.param("ddp_find_unused_parameters_true", 4, marks=long),
]


@pytest.mark.parametrize(("name", "ranks"), LAYOUTS)
def test_ranks_are_killed_and_resume_and_the_result_is_exported(location, name, ranks):
    options = {"epochs": 2, "val_check_interval": 4}

    def finish():
        resumed = weights(fit_in(name, location, seed=1, **options))
        assert_same_bits(resumed, weights(fit_in(name, None, **options)))
        if torch.distributed.get_rank() == 0:
            torch.save(resumed, "expected.pt")

    dying = die_once_saved(location, 5)
    assert -9 in statuses_of_ranks(ranks, lambda: fit_in(name, location, dying, **options))
    on_ranks(ranks, finish)

    expected, net = torch.load("expected.pt"), Net()
    optimizer = net.configure_optimizers()[0][0]
    with sw.open(location).latest() as latest:
        assert len(list(Path(latest.path).glob("model*.safetensors"))) == ranks
        latest.load(model=net, optimizer=optimizer)
        latest.export("exported")
    assert_same_bits(weights(net), expected)
    assert optimizer.state[net.up.weight]["step"] == 6
    assert torch.equal(load_file("exported/model.safetensors")["up.weight"], expected["up.weight"])


@long
@pytest.mark.parametrize("name", ["ddp", "2x1", "1x2"])
def test_ranks_resume_from_a_validation_in_mid_step_and_test_the_best(location, name):
    def train():
        options = {"callbacks": on_validation, "val_check_interval": 3, "epochs": 2}
        expected = weights(fit_in(name, None, **options))
        trainer = fit_in(name, location, **options).trainer
        best = sw.open(location).best()
        trainer.test(net := Net(), net.val_dataloader(), ckpt_path="best", verbose=False)
        assert_same_bits(weights(net)["up.weight"], best.read()["up.weight"])
        assert steps_of(location) == [1, 3, 4, 6]
        for step in (4, 1):
            resumed = fit_in(name, location, seed=1, run={"start_from": step}, **options)
            assert_same_bits(weights(resumed), expected)

    on_ranks(2, train)


@long
def test_a_resize_in_mid_epoch_keeps_the_state_and_trains_on_each_sample_once(location, capfd):
    def train(name, steps):
        def compare():
            if steps > 1:
                saved = sw.open(location).latest()
                moments = made.trainer.optimizers[0].state[made.down.weight]["exp_avg"]
                moments = getattr(moments, "full_tensor", moments.clone)()
                assert torch.equal(
                    moments, saved.read("optimizer")["state"]["down.weight"]["exp_avg"]
                )
                assert torch.equal(weights(made)["up.weight"], saved.read()["up.weight"])

        made = Net(at_step={steps - 1: compare})
        fit_in(name, location, lambda: made, max_steps=steps, limit_val_batches=0)
        assert not made.at_step
        rank = torch.distributed.get_rank()
        if rank % (torch.distributed.get_world_size() // data_ranks(name)) == 0:
            Path(f"seen-{steps}-{rank}").write_text(json.dumps(made.seen))

    for steps, (name, ranks) in enumerate([("ddp", 2), ("2x2", 4), ("4x1", 4), ("ddp", 1)], 1):
        on_ranks(ranks, train, name, steps)
    seen = [n for file in Path().glob("seen-[123]-*") for n in json.loads(file.read_text())]
    assert sorted(seen) == list(range(48))
    assert "repeated" not in capfd.readouterr().err
    # One device shuffles in its own way.
    fit(location, lambda: Net(lambda: shuffled(48)), max_steps=5)
    assert "some samples are repeated" in capfd.readouterr().err


@long
@pytest.mark.parametrize("name", ["ddp", "2x1"])
def test_a_signal_to_one_rank_stops_all_with_a_save(location, name):
    def train():
        with pytest.raises(sw.Stopped):
            until_stopped(location, signalled(signal.SIGTERM, rank=1), **layout(name))
        length = {"max_steps": steps_of(location)[-1] + 2, "epochs": None}
        resumed = fit(location, seed=1, **length, **layout(name))
        assert_same_bits(weights(resumed), weights(fit(None, **length, **layout(name))))

    on_ranks(2, train)


@long
def test_ranks_whose_weights_have_drifted_are_refused(location):
    def train():
        net = Net()
        net.at_step[1] = lambda: net.up.bias.data.add_(torch.distributed.get_rank())
        with pytest.raises(sw.MismatchError, match=r"up\.bias"):
            fit_in("ddp", location, lambda: net)

    on_ranks(2, train)
    assert steps_of(location) == [1]


@long
def test_each_rank_saves_its_part_of_a_zero_redundancy_optimizer(location):
    def net():
        return Net(
            optimizer=lambda groups, lr: ZeroRedundancyOptimizer(groups, torch.optim.Adam, lr=lr)
        )

    on_ranks(2, lambda: resume_from_each(location, [2, 3], net=net, epochs=2, **layout("ddp")))
    on_ranks(1, lambda: fit(location, net, **layout("ddp")))
    assert sw.open(location).latest().read("optimizer")["state"]["up.weight"]["step"] == 7


class Average(lightning.Callback):
    def __init__(self):
        self.state = {}

    def on_train_batch_end(self, trainer, net, *_):
        self.state["sum"] = self.state.get("sum", 0) + net.up.weight.detach()
        net.up.weight.data += self.state["sum"] / 100

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = copy.copy(state)


class Count(Average):
    def on_train_batch_end(self, trainer, *_):
        self.state["sum"] = self.state.get("sum", 0) + trainer.global_rank


@long
def test_callbacks_get_back_their_shards_and_each_ranks_own_values(location):
    def train():
        options = {"callbacks": lambda: [Average(), Count(), *each_step()], "epochs": 1}
        expected = fit_in("2x1", location, **options)
        resumed = fit_in("2x1", location, seed=1, run={"start_from": 1}, **options)
        assert_same_bits(weights(resumed), weights(expected))
        assert resumed.trainer.callbacks[1].state == {"sum": 6 * torch.distributed.get_rank()}

    on_ranks(2, train)


@long
def test_a_run_of_format_1_resumes_sharded(location):
    class Sharded(test_lightning.Net):
        def configure_model(self):
            if self.device_mesh:
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def train(name):
        io = CheckpointIO(f"{location}-{name}")
        options = layout(name) | {"accumulate_grad_batches": 1}
        new_trainer(io, **options).fit(Sharded(1), test_lightning.loader(), ckpt_path=io.resume())

    for name in ("ddp", "2x1"):
        stored_run("lightning", f"{location}-{name}")
        on_ranks(2, train, name)
    one, other = (sw.open(f"{location}-{name}").latest() for name in ("ddp", "2x1"))
    assert one.step == other.step == 12
    states = (each.read("optimizer")["state"]["layers.0.weight"] for each in (one, other))
    torch.testing.assert_close(*states)


@long
def test_the_example_stops_under_lightnings_launcher_and_resumes_under_torchrun(
    processes, location
):
    example = ROOT / "examples/lightning_fsdp.py"
    words = location, ROOT / "README.md"
    job = start_script(processes, example, *words, "--devices=2", "--steps=100000")
    wait_until(lambda: Path(location, "steps").exists())
    os.kill(job.pid, signal.SIGTERM)
    job.wait(75)
    steps = steps_of(location)[-1] + 3
    more = "--devices=4", "--tensor=2", f"--steps={steps}"
    start_script(processes, example, *words, *more, launcher="torchrun", ranks=4).wait()
    assert [(one.step, one.ranks) for one in sw.open(location).checkpoints()][-1] == (steps, 4)
