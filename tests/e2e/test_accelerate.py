"""Loops over what Accelerate has prepared."""

import contextlib
import dataclasses
import functools
import json
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from support.forks import kill_this_process
from support.processes import wait_until
from support.program import ROOT
from support.python import SCRIPTS, start_script
from support.runs import steps_of

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(SCRIPTS))

import accelerate  # noqa: E402
import accelerate_on_cpus as cpus  # noqa: E402
import datasets  # noqa: E402
import stepwell as sw  # noqa: E402
import torch  # noqa: E402
from support.torch_ranks import on_ranks, statuses_of_ranks  # noqa: E402
from support.torch_state import assert_same_bits  # noqa: E402
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
long = functools.partial(pytest.param, marks=pytest.mark.long)
SAMPLES, EPOCHS, PER_EPOCH = 46, 3, 4  # a step takes 12 samples, and an epoch's last fewer
STEPS = EPOCHS * PER_EPOCH


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reset_accelerate()
    yield
    reset_accelerate()


def reset_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Noisy(torch.utils.data.Dataset):
    loaded = 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        Noisy.loaded += 1
        return index, torch.randn(5) + index / SAMPLES + random.random()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(SAMPLES))


def new_model():
    layers = torch.nn.Linear(5, 7), torch.nn.Dropout(0.2), torch.nn.Linear(7, 3)
    layers[0].bias.requires_grad_(False)
    return torch.nn.Sequential(*layers)


def linear(optimizer, length):
    return LambdaLR(optimizer, lambda count: max(0, 1 - count / length))


SCHEDULES = {
    "by_ranks": lambda optimizer, ranks: linear(optimizer, STEPS * ranks),
    "fixed": lambda optimizer, ranks: linear(optimizer, 40),
    "cosine": lambda optimizer, ranks: CosineAnnealingLR(optimizer, STEPS * ranks),
    "unrelated": lambda optimizer, ranks: linear(optimizer, 40 + ranks),
}


@dataclasses.dataclass
class Job:
    mode: str = "ddp"
    data: type = Noisy
    loading: dict = dataclasses.field(default_factory=lambda: {"shuffle": True})
    config: dict = dataclasses.field(default_factory=dict)  # Accelerate's, for loaders
    schedule: str = "by_ranks"
    precision: str = "no"
    batch: int = 2
    total_batch: int = 12
    early: bool = False  # whether its first iterator is made before the loader is tracked

    def prepare(self):
        reset_accelerate()
        cpus.allow(self.mode)
        self.rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        accelerate.utils.set_seed(0)
        plugin = {"cpu": True}
        if self.mode.startswith("fsdp"):
            version = int(self.mode[-1])
            plugin["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=version)
        elif self.mode.startswith("zero"):
            config = cpus.zero_config(self.mode)
            plugin = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=config)}
        accelerator = accelerate.Accelerator(
            gradient_accumulation_steps=self.total_batch // self.batch // ranks,
            dataloader_config=accelerate.DataLoaderConfiguration(**self.config),
            mixed_precision=self.precision,
            **plugin,
        )
        model = new_model()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
        loading = dict(self.loading)
        if loading.get("generator"):
            loading["generator"] = torch.Generator().manual_seed(5)
        loader = DataLoader(self.data(), self.batch, **loading)
        scheduler = SCHEDULES[self.schedule](optimizer, ranks)
        prepared = accelerator.prepare(model, optimizer, loader, scheduler)
        torch.manual_seed(1 + self.rank)
        names = "model", "optimizer", "loader", "scheduler"
        return dict(zip(names, prepared, strict=True), accelerator=accelerator)

    def train(self, name, location=None, at_step=lambda run: None, **options):
        """Without a location, stepwell has no part in it. Each rank notes what it sees."""
        objects = self.prepare()
        model, optimizer, loader, scheduler, accelerator = objects.values()
        made = [iter(loader)] * self.early
        with (
            sw.Run(location, **{"every": 1} | options)
            if location
            else contextlib.nullcontext() as run
        ):
            step = 0
            if run:
                run.track(**objects)
                step = run.restore()
            for _ in range(loader.iteration, EPOCHS):
                for indices, inputs in made.pop() if made else loader:
                    self.note(name, step, indices.tolist(), scheduler.get_last_lr()[0])
                    with accelerator.accumulate(model):
                        outputs = model(inputs.to(next(model.parameters()).dtype))
                        accelerator.backward(outputs.float().square().mean())
                        if accelerator.sync_gradients:
                            accelerator.clip_grad_norm_(model.parameters(), 1)
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
                    step += accelerator.sync_gradients
                    if run and accelerator.sync_gradients:
                        run.end_step()
                        at_step(run)
                torch.rand(1)  # as a validation loader does
        weights = cpus.whole(model)
        if self.rank == 0:
            torch.save(weights, f"{name}.pt")

    def note(self, name, *entry):
        with open(f"{name}-{self.rank}.jsonl", "a") as file:
            print(json.dumps(entry), file=file)


def seen(name):
    """By step: the samples of all ranks, and the learning rate."""
    steps = {}
    for file in Path().glob(f"{name}-*.jsonl"):
        for step, indices, rate in map(json.loads, file.read_text().splitlines()):
            steps[step] = sorted(steps.get(step, [[]])[0] + indices), pytest.approx(rate)
    return steps


def after_saving(step, action):
    def at_step(run):
        if run.step == step:
            run.wait()
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            action()

    return at_step


def crash_at(step, job, location, name="broken"):
    with pytest.raises(ZeroDivisionError):
        job.train(name, location, after_saving(step, lambda: 1 / 0))
    assert steps_of(location)[-1] == step


def kill_at(step, ranks, job, location, name="broken"):
    def die():
        if torch.distributed.get_rank() == 0:
            wait_until(lambda: step in steps_of(location))
            kill_this_process()
        signal.pause()

    if job.mode.startswith("zero"):
        cpus.import_deepspeed()
    assert -9 in statuses_of_ranks(ranks, job.train, name, location, after_saving(step, die))


def assert_as_unbroken(name="broken"):
    assert seen(name) == seen("stock")
    assert_same_bits(torch.load(f"{name}.pt"), torch.load("stock.pt"))


WORKERS = {"shuffle": True, "num_workers": 1}
LOADERS = {
    "shuffled": Job(),
    "seedable": Job(config={"use_seedable_sampler": True}),
    "own_generator": Job(loading={"shuffle": True, "generator": True}),
    "drop_last": Job(loading={"shuffle": True, "drop_last": True}, batch=3),
    "stream": Job(data=Stream, loading={}),
    "stream_on_each_rank": Job(data=Stream, loading={}, config={"dispatch_batches": False}),
    "dispatched": Job(config={"dispatch_batches": True}),
    "workers": Job(loading=WORKERS),
}


@pytest.mark.parametrize("case", [*list(LOADERS)[:2], *map(long, list(LOADERS)[2:])])
def test_a_loader_goes_on_anywhere_as_the_unbroken_one_does(location, case, capfd):
    job = LOADERS[case]
    job.train("stock")
    for step in 1, 4, 6, 7, 8:
        crash_at(step, job, location)
    job.train("broken", location)
    assert_as_unbroken()
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("case", ["stateful", *map(long, LOADERS)])
def test_an_iterator_that_was_made_before_tracking_goes_on_too(location, case):
    job = LOADERS.get(case) or Job(config={"use_stateful_dataloader": True})
    job.train("stock", f"{location}2")
    for step, early in (1, True), (2, True), (3, False), (4, True), (6, True), (7, True):
        crash_at(step, dataclasses.replace(job, early=early), location)
    dataclasses.replace(job, early=True).train("broken", location)
    assert_as_unbroken()


def test_it_loads_only_two_of_the_batches_that_are_done(location):
    crash_at(11, Job(), location)
    Noisy.loaded = 0
    Job().train("broken", location)
    assert Noisy.loaded == 2 * 2 + SAMPLES - 3 * 12


class Plain(Noisy):
    def __getitem__(self, index):
        return index, torch.arange(5.0) + index / SAMPLES


@pytest.mark.long
def test_persistent_workers_keep_the_bits_unless_they_draw(location, capfd):
    loading = WORKERS | {"persistent_workers": True}
    (job := Job(data=Plain, loading=loading)).train("stock")
    for step in 1, 4, 6, 8:
        crash_at(step, job, location)
    job.train("broken", location)
    assert_as_unbroken()
    assert "warning" not in capfd.readouterr().err
    crash_at(5, Job(loading=loading), f"{location}2", "other")
    Job(loading=loading).train("other", f"{location}2")
    assert "persistent workers of 'loader' draw other" in capfd.readouterr().err


@pytest.mark.parametrize("loading", [{"shuffle": True}, long(WORKERS)], ids=["alone", "workers"])
def test_a_stateful_loader_goes_on_as_an_unbroken_one(location, loading):
    job = Job(config={"use_stateful_dataloader": True}, loading=loading)
    job.train("stock", f"{location}2")
    for step in 1, 4, 6:
        crash_at(step, job, location)
    job.train("broken", location)
    assert_as_unbroken()


def small_loader(samples=range(6), stateful=False, **options):
    reset_accelerate()
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(DataLoader(samples, 2, **options))


@contextlib.contextmanager
def restored(location, loader):
    with sw.Run(location) as run:
        run.track(loader=loader)
        run.restore()
        yield run


def saved_after(batches, location, loader, tracked=None):
    with restored(location, tracked or loader) as run:
        for step, _ in zip(range(batches), loader, strict=False):
            run.save(step + 1)


def rest_of(loader):
    return [sample for batch in loader for sample in batch.tolist()]


def test_a_script_that_counts_epochs_by_itself_loses_none(location, capfd):
    saved_after(3, location, small_loader())
    with restored(location, loader := small_loader()):
        assert rest_of(loader) == [0, 1, 2, 3, 4, 5]
        assert loader.iteration == 2
    assert "saved at the last batch of epoch 0" in capfd.readouterr().err
    for epoch, rest in (0, []), (1, [0, 1, 2, 3, 4, 5]):
        with restored(location, loader := small_loader()):
            loader.set_epoch(epoch)
            assert rest_of(loader) == rest
    assert "last batch" not in capfd.readouterr().err
    assert type(loader) is accelerate.data_loader.DataLoaderShard


def test_what_would_lose_the_place_is_refused_or_warned_of(location, capfd):
    saved_after(1, location, small_loader())
    with restored(location, loader := small_loader()):
        with pytest.raises(sw.InvalidError, match="leave skip_first_batches out"):
            accelerate.skip_first_batches(loader, 1)
        loader.set_epoch(1)
        with pytest.raises(sw.InvalidError, match="saved in epoch 0, but is now set to 1"):
            rest_of(loader)
    next(early := iter(loader := small_loader()))
    with restored(location, loader), pytest.raises(sw.InvalidError, match="before the restore"):
        next(early)
    saved_after(3, f"{location}2", small_loader())
    early = iter(loader := small_loader())
    with restored(f"{location}2", loader):
        assert (rest_of(early), loader.iteration) == ([0, 1, 2, 3, 4, 5], 2)
    with restored(location, loader := small_loader()):
        next(iter(loader))
        rest_of(loader)
    assert "left after one batch" in capfd.readouterr().err
    with pytest.raises(sw.MismatchError, match="8 samples here and had 6"):
        saved_after(0, location, small_loader(range(8)))


def test_an_iterator_that_was_begun_before_the_restore_goes_on_from_the_saved_place(location):
    saved_after(2, location, small_loader())
    with sw.Run(location) as run:
        run.track(loader=(loader := small_loader()))
        next(batches := iter(loader))
        run.restore()
        assert rest_of(batches) == [4, 5]


def test_a_sampler_whose_order_cannot_be_had_again_is_warned_of(location, capfd):
    saved_after(1, location, small_loader(sampler=[0, 1, 2, 3, 4, 5]))
    with restored(location, loader := small_loader(sampler=[5, 4, 3, 2, 1, 0])):
        rest_of(loader)
    assert "gives this epoch another order" in capfd.readouterr().err


def test_a_loader_that_was_saved_by_its_state_dict_goes_on(location):
    class AsBefore:
        def __init__(self, loader):
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    saved_after(1, location, loader := small_loader(stateful=True), AsBefore(loader))
    with restored(location, loader := small_loader(stateful=True)):
        assert rest_of(loader) == [2, 3, 4, 5]


def test_data_with_a_state_of_its_own_is_not_read_again(location):
    class Counting(torch.utils.data.IterableDataset):
        def __init__(self):
            self.place, self.read = 0, []

        def __iter__(self):
            while self.place < 8:
                self.read.append(self.place)
                self.place += 1
                yield self.place - 1

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    (loader := small_loader(Counting(), stateful=True)).set_epoch(3)
    saved_after(2, location, loader)
    with restored(location, loader := small_loader(data := Counting(), stateful=True)):
        assert loader.iteration == 3
        assert rest_of(loader) == data.read == [4, 5, 6, 7]


def test_the_accelerator_brings_its_scaler_and_what_is_registered(location):
    def made():
        objects = Job().prepare()
        accelerator, counter = objects["accelerator"], sw.Batches(9, 1)
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.register_for_checkpointing(counter)
        return objects, accelerator.scaler, counter

    objects, scaler, counter = made()
    scaler.set_growth_interval(7)
    counter.position = 5
    with sw.Run(location) as run:
        run.track(**objects)
        run.save(1)
    objects, scaler, counter = made()
    with sw.Run(location) as run:
        run.track(**objects)
        run.restore()
    assert (scaler.get_growth_interval(), counter.position) == (7, 5)
    with pytest.raises(sw.MismatchError, match="0 objects registered"):
        Job().train("other", location)


@pytest.mark.parametrize("forgotten", ["Optimizer", "Scheduler"])
def test_the_accelerator_does_not_stand_for_what_it_has_prepared(location, forgotten):
    run = sw.Run(location)
    run.track(**Job().prepare() | {forgotten.lower(): None})
    with pytest.raises(sw.InvalidError, match=f"Accelerated{forgotten} that is not tracked"):
        run.restore()


def test_a_step_in_the_middle_of_an_accumulation_is_warned_of(location, capfd):
    objects = Job().prepare()
    with sw.Run(location) as run:
        run.track(**objects)
        run.restore()
        with objects["accelerator"].accumulate(objects["model"]):
            run.end_step()
        assert "while Accelerate was accumulating" in capfd.readouterr().err


def test_another_total_batch_is_refused_unless_allowed(location):
    crash_at(1, Job(), location)
    with pytest.raises(sw.MismatchError, match="takes 6 samples of 'loader' here and took 12"):
        Job(total_batch=6).train("broken", location)
    Job(total_batch=6).train("broken", location, allow_change=True)
    first_epoch = [sample for step in range(7) for sample in seen("broken")[step][0]]
    assert sorted(first_epoch) == list(range(SAMPLES))


MODES = {
    "fsdp2": Job("fsdp2"),
    "fsdp2_bf16": Job("fsdp2", precision="bf16"),
    **{f"zero{stage}": Job(f"zero{stage}") for stage in (1, 2, 3)},
    "zero3_bf16": Job("zero3", precision="bf16"),
    **{f"ddp_{case}": job for case, job in LOADERS.items()},
}


@pytest.mark.parametrize("case", [one if one == "fsdp2" else long(one) for one in MODES])
def test_killed_on_two_ranks_it_resumes_to_the_unbroken_jobs_bits(location, case):
    job = MODES[case]
    for step in (6,) if case == "fsdp2" else (2, 4, 7):
        kill_at(step, 2, job, location)
    on_ranks(2, job.train, "broken", location)
    on_ranks(2, job.train, "stock")
    assert_as_unbroken()
    trained = torch.load("stock.pt")
    with sw.open(location).latest() as checkpoint:
        checkpoint.load(model=(model := new_model().to(trained["0.weight"].dtype)))
    assert_same_bits(dict(model.state_dict()), trained)


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "sizes"),
    [
        (Job(), (2, 3, 1)),
        (Job(schedule="fixed"), (1, 3, 2)),
        (Job("fsdp2", schedule="cosine"), (2, 3, 1)),
        (Job("zero2", config={"use_seedable_sampler": True}), (3, 2, 1)),
        (Job("zero3"), (2, 3, 2)),
        (LOADERS["dispatched"], (2, 1, 3)),
        (LOADERS["stream_on_each_rank"], (2, 1, 3)),
    ],
    ids=["ddp", "fixed_schedule", "fsdp2", "zero2", "zero3", "dispatched", "stream"],
)
def test_a_resize_keeps_the_epochs_samples_and_the_schedule(location, job, sizes):
    kill_at(5, sizes[0], job, location)
    kill_at(6, sizes[1], job, location)
    on_ranks(sizes[2], job.train, "broken", location)
    on_ranks(sizes[0], job.train, "stock")
    resized, stock = seen("broken"), seen("stock")
    assert [resized[step][1] for step in range(STEPS)] == [stock[s][1] for s in range(STEPS)]
    assert [resized[step] for step in range(7)] == [stock[step] for step in range(7)]
    for first in 4, 8:
        samples = {one for step in range(first, first + 4) for one in resized[step][0]}
        assert samples == set(range(SAMPLES))


def refused(error, words, job, location):
    with pytest.raises(error, match=words):
        job.train("refused", location, pytest.fail)


@pytest.mark.long
def test_a_resize_that_would_go_wrong_is_refused(location):
    job = Job(schedule="unrelated")
    kill_at(1, 2, job, location)
    refused(sw.MismatchError, "stepped 'scheduler' 2 times a step", job, location)

    def stream():
        rows = {"index": range(48), "x": torch.ones(48, 5)}
        return datasets.Dataset.from_dict(rows).to_iterable_dataset(4).with_format("torch")

    def pairs(samples):
        return [*torch.utils.data.default_collate(samples).values()]

    job = Job(data=stream, loading={"collate_fn": pairs}, config={"dispatch_batches": False})
    kill_at(1, 2, job, f"{location}2")
    refused(sw.MismatchError, "each rank has read its own part", job, f"{location}2")


def test_fsdp1_is_refused_by_name(location):
    objects = Job().prepare()
    state = objects["accelerator"].state
    state.distributed_type = accelerate.DistributedType.FSDP  # it cannot wrap a model on CPUs
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=1)
    run = sw.Run(location)
    run.track(**objects)
    with pytest.raises(sw.UnsupportedError, match="FSDP1"):
        run.restore()


@pytest.mark.long
def test_a_signal_stops_all_ranks_with_a_save(location):
    def preempt(run):
        if run.rank == 1 and run.step == 2:
            os.kill(os.getpid(), signal.SIGUSR1)

    def stopped():
        with pytest.raises(sw.Stopped):
            Job("fsdp2").train("broken", location, preempt, every=None)

    on_ranks(2, stopped)
    assert len(steps_of(location)) == 1
    on_ranks(2, Job("fsdp2").train, "broken", location)
    on_ranks(2, Job("fsdp2").train, "stock")
    assert_as_unbroken()


@pytest.mark.long
def test_the_example_goes_on_under_another_launcher_at_another_size(processes, stepwell, location):
    example = [ROOT / "examples/accelerate_loop.py", location]
    cpu = {"ACCELERATE_USE_CPU": "true"}
    start_script(processes, *example, "--epochs=1", launcher="launch", ranks=2, env=cpu).wait()
    job = start_script(processes, *example, "--epochs=3", env=cpu).wait()
    assert [(one["step"], one["ranks"]) for one in stepwell.ls(location)] == [(16, 2), (48, 1)]
    assert float(job.stdout.split()[-1]) < 0.1
