"""stepwell.Streams as the data of Hugging Face's Trainer, of Accelerate and of Lightning."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
from support.forks import kill_this_process
from support.processes import wait_until
from support.python import ENVIRONMENT, SCRIPTS
from support.runs import steps_of
from support.torch_ranks import on_ranks, statuses_of_ranks
from support.torch_state import assert_same_bits

os.environ.update(ENVIRONMENT, MASTER_ADDR="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.insert(0, str(SCRIPTS))

import accelerate  # noqa: E402
import accelerate_on_cpus as cpus  # noqa: E402
import datasets  # noqa: E402
import lightning  # noqa: E402
import stepwell as sw  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.strategies import ModelParallelStrategy  # noqa: E402
from stepwell.lightning import CheckpointIO  # noqa: E402
from stepwell.transformers import Trainer as RunTrainer  # noqa: E402
from test_lightning import in_own_folder, new_trainer  # noqa: E402, F401
from torch.distributed.fsdp import fully_shard  # noqa: E402
from trainer_job import pretrained  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long
SHARDS, STEPS = 4, 6
QUIET = {"disable_tqdm": True, "report_to": "none", "output_dir": "output"}


def shard(index):
    for number in range(100):
        yield {"x": torch.tensor([index, number, random.random()]), "unused": 0}


class Model(torch.nn.Module):
    def __init__(self, notes):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.notes = torch.nn.Linear(3, 4), notes

    def forward(self, x):
        self.notes.see(x)
        return {"loss": torch.nn.functional.dropout(self.layer(x / 9), 0.3).square().mean()}


class Notes:
    """What each rank's steps are given. A step that is done again replaces the lost one."""

    def __init__(self, location, kill_at=None):
        self.location, self.kill_at, self.seen = location, kill_at, {}
        self.step, self.is_copy = lambda: 0, False

    def see(self, x):
        step, rank = self.step(), dist.get_rank()
        if step == self.kill_at:
            wait_until(lambda: step in steps_of(self.location))
            kill_this_process()
        self.seen.setdefault(step, []).extend([] if self.is_copy else x[:, :2].int().tolist())
        Path(f"{self.location}-seen-{step}-{rank}").write_text(json.dumps(self.seen[step]))


def with_trainer(notes, mode="ddp", accumulation=2, **changes):
    cpus.allow(mode)
    changes |= {"fsdp": True} if mode == "fsdp2" else {}
    changes |= {"deepspeed": cpus.zero_config(mode)} if "zero" in mode else {"use_cpu": True}
    arguments = transformers.TrainingArguments(
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        save_steps=1,
        learning_rate=0.05,
        **QUIET | changes,
    )
    streams = sw.Streams(shard, SHARDS, epochs=None)
    trainer = RunTrainer(Model(notes), arguments, train_dataset=streams, location=notes.location)
    notes.step = lambda: trainer.state.global_step
    trainer.train()


def with_accelerate(notes, accumulation=2):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, streams = Model(notes), sw.Streams(shard, SHARDS, epochs=None)
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, streams.loader(2))
    with sw.Run(notes.location, every=1) as run:
        run.track(model=model, optimizer=optimizer, accelerator=accelerator, data=streams)
        notes.step = lambda: run.step
        for _ in run.steps(STEPS):
            for _ in range(accumulation):
                with accelerator.accumulate(model):
                    batch = accelerate.utils.send_to_device(next(loader), accelerator.device)
                    accelerator.backward(model(batch["x"])["loss"])
                    optimizer.step()
                    optimizer.zero_grad()


class Module(lightning.LightningModule):
    def __init__(self, notes, workers=0, **streams):
        super().__init__()
        self.model, self.workers = Model(notes), workers
        self.streams = {"count": SHARDS, "epochs": None} | streams
        notes.step = lambda: self.global_step

    def configure_model(self):
        if self.device_mesh is not None:
            self.model.notes.is_copy = self.device_mesh["tensor_parallel"].get_local_rank() > 0
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return sw.Streams(shard, **self.streams).loader(2, num_workers=self.workers)

    def training_step(self, batch):
        return self.model(batch["x"])["loss"]

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which asks for the loader early
        return torch.optim.Adam(self.parameters())


def with_lightning(notes, tensor=0, accumulation=2, workers=0, **options):
    ranks, io = dist.get_world_size(), CheckpointIO(notes.location)
    trainer = new_trainer(
        io,
        None,
        max_steps=STEPS,
        devices=ranks,
        strategy=ModelParallelStrategy(ranks // tensor, tensor) if tensor else "ddp",
        accumulate_grad_batches=accumulation,
        callbacks=[ModelCheckpoint(every_n_train_steps=1)],
        **options,
    )
    trainer.fit(Module(notes, workers), ckpt_path=io.resume())


JOBS = {
    "trainer": (with_trainer, {}),
    "lightning": (with_lightning, {}),
    "accelerate": (with_accelerate, {}),
    "trainer with workers": (with_trainer, {"dataloader_num_workers": 2}),
    "trainer with FSDP2": (with_trainer, {"mode": "fsdp2"}),
    "trainer with ZeRO": (with_trainer, {"mode": "zero2"}),
    "lightning with workers": (with_lightning, {"workers": 2}),
    "lightning with FSDP2": (with_lightning, {"tensor": 1}),
    "lightning with one share": (with_lightning, {"tensor": 2}),
    "lightning in epochs": (
        with_lightning,
        {"limit_train_batches": 4, "reload_dataloaders_every_n_epochs": 1},
    ),
}


def assert_each_sample_once(location):
    files = Path(location).parent.glob(f"{Path(location).name}-seen-*")
    seen = sorted(sample for file in files for sample in json.loads(file.read_text()))
    counts = [sum(sample[0] == index for sample in seen) for index in range(SHARDS)]
    assert min(counts) > 0
    assert seen == [[index, number] for index in range(SHARDS) for number in range(counts[index])]


@long
@pytest.mark.parametrize("case", JOBS)
def test_kills_keep_the_bits_and_a_resize_keeps_the_samples(tmp_path, capfd, case):
    train, options = JOBS[case]
    if "ZeRO" in case:
        cpus.import_deepspeed()

    def job(name, kill_at=None, **more):
        return lambda: train(Notes(tmp_path / name, kill_at), **options | more)

    on_ranks(2, job("unbroken"))
    for name, step in ("killed", 2), ("killed", 3), ("resized", 3):
        assert -9 in statuses_of_ranks(2, job(name, step))
    on_ranks(2, job("killed"))
    on_ranks(4 if "one share" in case else 1, job("resized", accumulation=1))
    killed, unbroken = (sw.open(tmp_path / name).latest() for name in ("killed", "unbroken"))
    assert_same_bits(dict(killed.read()), dict(unbroken.read()))
    assert steps_of(tmp_path / "resized")[-1] == STEPS
    for name in "killed", "resized":
        assert_each_sample_once(tmp_path / name)
    assert " warning: " not in capfd.readouterr().err


@pytest.mark.parametrize("train", [with_trainer, with_lightning])
def test_one_rank_goes_on_after_a_kill(tmp_path, train):
    assert statuses_of_ranks(1, train, Notes(tmp_path / "run", 3)) == [-9]
    on_ranks(1, train, Notes(tmp_path / "run"))
    assert_each_sample_once(tmp_path / "run")


@long
def test_lightning_says_when_it_would_never_save(tmp_path, capfd):
    notes = Notes(None)
    notes.see = lambda _: None
    for limit in None, 2:
        io = CheckpointIO(tmp_path / f"run-{limit}")
        new_trainer(io, max_steps=1, limit_train_batches=limit).fit(Module(notes))
        assert ("never ends" in capfd.readouterr().err) == (limit is None)


@long
def test_trl_prepares_the_dataset_that_the_streams_reads(location):
    class Trainer(RunTrainer, trl.SFTTrainer):
        def compute_loss(self, model, inputs, *arguments, **keywords):
            seen.extend(map(tuple, inputs["input_ids"].tolist()))
            return super().compute_loss(model, inputs, *arguments, **keywords)

    pretrained("base")
    texts = [f"{first} {second}" for first in "abcdefgh" for second in "abcd"]
    dataset, seen = datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(SHARDS), []
    for steps in 1, 4:
        arguments = trl.SFTConfig(max_steps=steps, use_cpu=True, bf16=False, **QUIET)
        trainer = Trainer("base", arguments, train_dataset=dataset, location=location)
        prepared = trainer.train_dataset
        trainer.train_dataset = sw.Streams(
            lambda index, data=prepared: data.shard(SHARDS, index), SHARDS, epochs=None
        )
        trainer.train()
    assert len(seen) == len(set(seen)) == len(texts)


@long
def test_what_would_save_a_wrong_place_is_refused(tmp_path):
    class OwnLoader(RunTrainer):
        def get_train_dataloader(self):
            return sw.Streams(shard, 1, epochs=None).loader(2)

    notes, streams = Notes(None), sw.Streams(shard, 1, epochs=None)
    notes.see = lambda _: None
    arguments = transformers.TrainingArguments(max_steps=1, use_cpu=True, **QUIET)
    for kind, data, words in [
        (RunTrainer, sw.Streams(shard, 1), "epochs=None"),
        (RunTrainer, streams.loader(2), "the Streams itself"),
        (OwnLoader, streams, "only if that is its train_dataset"),
        (transformers.Trainer, streams, "stepwell.transformers.Trainer"),
    ]:
        run = {} if kind is transformers.Trainer else {"location": tmp_path / "trainer"}
        with pytest.raises(sw.InvalidError, match=words):
            kind(Model(notes), arguments, train_dataset=data, **run).train()

    def fit(io, *loaders, **streams):
        trainer = new_trainer(io, max_steps=1)
        trainer.fit(Module(notes, **streams), *loaders, ckpt_path=io and io.resume())

    io = CheckpointIO(tmp_path / "lightning")
    for arguments in (None,), (io, {"first": streams.loader(2), "second": streams.loader(2)}):
        with pytest.raises(sw.UnsupportedError, match="the only training loader"):
            fit(*arguments)
    for words, options in ("epochs=None", {"epochs": 2}), ("`share`", {"share": (1, 2)}):
        with pytest.raises(sw.InvalidError, match=words):
            fit(io, **options)
    fit(io)
    with pytest.raises(sw.MismatchError, match="count=2, seed=0 here and had count=4"):
        fit(io, count=2)
