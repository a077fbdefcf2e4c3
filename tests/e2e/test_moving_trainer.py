"""Runs that come from the stock Trainer and go back to it, held against its unbroken bits."""

import dataclasses
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import peft
import pytest
import stepwell as sw
import torch
import transformers
from stepwell.transformers import Trainer as RunTrainer
from support.forks import in_fork, kill_this_process
from support.python import SCRIPTS
from support.runs import restore, steps_of
from support.stock import uninstall_stepwell
from support.tiny_llama import SIZES, TOKENS, base, lora, new_tokenizer, pretrained
from support.torch_ranks import on_ranks
from support.torch_state import assert_same_bits

sys.path.insert(0, str(SCRIPTS))

import accelerate_on_cpus as cpus  # noqa: E402
from trainer_job import AtStep  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long
STOCK = "output/checkpoint-3"  # an epoch has 4 steps
SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    pretrained(tie_word_embeddings=True)


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


@dataclasses.dataclass
class Job:
    model: Callable = base
    fsdp: str | None = None
    changes: dict = dataclasses.field(default_factory=dict)
    zero: str | None = None

    def trainer(self, location=None, *callbacks, seed=0):
        arguments = {
            "output_dir": "output",
            "max_steps": 7,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": 6 // ranks(),
            "learning_rate": 0.02,
            "weight_decay": 0.1,
            "warmup_steps": 2,
            "save_steps": 3,
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": "none",
        }
        if self.fsdp:
            cpus.allow_fsdp()
            arguments |= {"fsdp": True, "fsdp_config": {"state_dict_type": self.fsdp}}
        if self.zero:
            cpus.allow_deepspeed()
            arguments |= {"deepspeed": cpus.zero_config(self.zero), "use_cpu": False}
            arguments["dataloader_pin_memory"] = False
        args = transformers.TrainingArguments(**arguments | self.changes)
        torch.manual_seed(seed)
        given = {
            "train_dataset": [{"input_ids": row, "labels": row} for row in TOKENS],
            "processing_class": new_tokenizer(),
            "callbacks": list(callbacks),
        }
        if location:
            return RunTrainer(self.model(), args, **given, location=location)
        return transformers.Trainer(self.model(), args, **given)

    def train(self, name, location=None, resume=None, *callbacks):
        trainer = self.trainer(location, *callbacks, seed=int(bool(resume)))
        trainer.train(resume_from_checkpoint=resume)
        weights = cpus.whole(trainer.model)
        if trainer.is_world_process_zero():
            torch.save(weights, f"{name}.pt")

    def leave(self, folder):
        uninstall_stepwell()
        self.train("left", None, folder, AtStep(2, pytest.fail))


def on(count, function, *arguments):
    if count > 1:
        on_ranks(count, function, *arguments)
    else:
        assert in_fork(function, *arguments) == 0


def assert_as_unbroken(name, exactly=True):
    weights, unbroken = torch.load(f"{name}.pt"), torch.load("unbroken.pt")
    if exactly:
        assert_same_bits(weights, unbroken)
    else:
        torch.testing.assert_close(weights, unbroken, atol=1e-4, rtol=0)


def experts():
    """Its files have a tensor for each expert, and its memory one for all."""
    sizes = SIZES | {"num_key_value_heads": 1, "num_hidden_layers": 1, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))


def added_by_transformers():
    (model := base()).add_adapter(peft.LoraConfig(r=2))
    return model


def with_the_head():
    return lora(use_dora=True, modules_to_save=["norm"])


def only_norms():
    """The first parameter group is empty."""
    (model := base()).requires_grad_(False).model.norm.requires_grad_(True)
    return model


CASES = {
    "whole": (Job(), 1),
    "lora": (Job(lora), 1),
    "named": (Job(lambda: lora(name="french")), 1),
    "dora": (Job(with_the_head), 1),
    "added": (Job(added_by_transformers), 1),
    "experts": (Job(experts), 1),
    "adafactor": (Job(changes={"optim": "adafactor", "lr_scheduler_type": "cosine"}), 1),
    "bf16": (Job(changes={"bf16": True}), 1),
    "ddp": (Job(), 2),
    "ddp_lora": (Job(lora), 2),
    "fsdp_sharded": (Job(fsdp=SHARDED), 2),
    "fsdp_full": (Job(fsdp=FULL), 3),
    "fsdp_sharded_lora": (Job(lora, SHARDED), 2),
    "fsdp_full_lora": (Job(lora, FULL), 2),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[long] * (i > 1)) for i, name in enumerate(CASES)]
)
def test_in_and_out_again_to_the_stock_trainers_bits(location, case, capfd):
    job, count = CASES[case]
    on(count, job.train, "unbroken")
    on(count, job.train, "imported", location, STOCK, AtStep(2, pytest.fail))
    assert_as_unbroken("imported")
    assert steps_of(location) == [3, 6, 7]
    log = capfd.readouterr().err
    assert "scheduler.pt" in log and "not imported" not in log
    shutil.rmtree("output")
    sw.open(location).checkpoint(6).export("out", format="trainer", fsdp=job.fsdp)
    on(count, job.leave, "out")
    assert_as_unbroken("left")
    assert Path("out/tokenizer.json").exists()


@long
@pytest.mark.parametrize(
    ("first", "second"),
    [((SHARDED, 3), (None, 1)), ((None, 2), (SHARDED, 3)), ((FULL, 2), (None, 3))],
)
def test_each_move_may_change_the_layout(location, first, second):
    pretrained(tie_word_embeddings=True, attention_dropout=0.0)
    on(first[1], Job(fsdp=first[0]).train, "unbroken")
    on(second[1], Job(fsdp=second[0]).train, "imported", location, STOCK)
    assert_as_unbroken("imported", exactly=False)
    sw.open(location).checkpoint(6).export("out", format="trainer", fsdp=first[0])
    on(first[1], Job(fsdp=first[0]).leave, "out")
    assert_as_unbroken("left", exactly=False)


@long
@pytest.mark.parametrize(
    ("zero", "model"), [("zero2", base), ("zero3", lora), ("zero1", only_norms)]
)
def test_deepspeed_goes_on_from_an_imported_run_and_leaves_it(location, zero, model):
    def refused():
        with pytest.raises(sw.UnsupportedError, match="DeepSpeedEngine, which an import cannot"):
            Job(model, zero=zero).train("", f"{location}2", STOCK)

    pretrained(tie_word_embeddings=True, attention_dropout=0.0)
    cpus.import_deepspeed()
    if model is lora:  # the last parameter group is empty
        model = functools.partial(lora, lora_dropout=0.0)
    on(1, Job(model).train, "unbroken")
    assert in_fork(Job(model).train, "", location, STOCK, AtStep(3, kill_this_process)) == -9
    on(2, refused)
    on(2, Job(model, zero=zero).train, "imported", location, STOCK)
    assert_as_unbroken("imported", exactly=False)
    sw.open(location).checkpoint(6).export("out", format="trainer")
    on(1, Job(model).leave, "out")
    assert_as_unbroken("left", exactly=False)


def test_true_imports_the_newest_folder_and_afterwards_resumes_the_run(location):
    job = Job(changes={"save_steps": 1})
    job.train("unbroken")
    for step in range(3, 8):
        shutil.rmtree(f"output/checkpoint-{step}")
    for step in (2, 3):  # before a step of its own, and in the same epoch
        assert in_fork(job.train, "", location, True, AtStep(step, kill_this_process)) == -9
        assert steps_of(location)[0] == 2
    shutil.rmtree("output")
    job.train("imported", location, "output/checkpoint-2", AtStep(1, pytest.fail))
    assert_as_unbroken("imported")
    with pytest.raises(sw.InvalidError, match="start_from"):
        job.train("", location, sw.open(location).latest().path)


@long
def test_an_export_in_shards_comes_back_from_the_end_of_an_epoch(location):
    Job().train("unbroken")
    Job(changes={"save_steps": 4}).train("first", location)
    sw.open(location).checkpoint(4).export("out", format="trainer", max_shard_size=1000)
    assert Path("out/model.safetensors.index.json").exists()
    on(1, Job().leave, "out")
    assert_as_unbroken("left")
    Job().train("imported", f"{location}2", "out", AtStep(3, pytest.fail))
    assert_as_unbroken("imported")
    with pytest.raises(sw.MismatchError, match="at epoch 1 in the imported folder.* has 8 steps"):
        Job(changes={"gradient_accumulation_steps": 3}).train("", f"{location}4", "out")
    next(Path("out").glob("model-*")).unlink()
    with pytest.raises(sw.DamagedError, match="which is missing"):
        Job().train("", f"{location}3", "out")


@long
def test_the_scaler_moves_too(location):
    def with_scaler(trainer, scale):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale, growth_interval=2)
        trainer.accelerator.native_amp = True
        return trainer

    with_scaler(Job().trainer(), 4.0).train()
    with_scaler(Job().trainer(location), 64.0).train(STOCK)
    sw.open(location).checkpoint(6).export("out", format="trainer")
    ours, stock = (torch.load(f"{one}/scaler.pt") for one in ("out", "output/checkpoint-6"))
    assert ours == stock and stock["scale"] == 32


def test_what_would_train_something_else_is_refused(location, capfd):
    def refused(kind, message, job=None, folder=STOCK):
        with pytest.raises(kind, match=message):
            (job or Job()).train("", location, folder, AtStep(3, pytest.fail))

    Job(changes={"max_steps": 3}).train("unbroken")
    refused(sw.NotFoundError, "is no folder", folder="output/checkpoint-4")
    refused(sw.NotFoundError, "such as its checkpoint-3", folder="output")
    refused(sw.MismatchError, "lora_A.* only here", Job(lora))
    refused(sw.MismatchError, "were no SGD", Job(changes={"optim": "sgd"}))
    for name, message in {"optimizer": "'optimizer' is tracked", "scheduler": "save_only"}.items():
        os.rename(f"{STOCK}/{name}.pt", "away")
        refused(sw.MismatchError, message)
        os.rename("away", f"{STOCK}/{name}.pt")
    assert steps_of(location) == []
    Path(STOCK, "critic.pt").touch()
    refused(
        sw.MismatchError,
        "2 samples here and took 6",
        Job(changes={"gradient_accumulation_steps": 2}),
    )
    assert "takes them: 'critic.pt'" in capfd.readouterr().err
    assert Job().trainer(location, AtStep(2, pytest.fail)).train(STOCK).global_step == 7


def test_a_loop_of_ones_own_imports_it_too(location):
    (stock := Job(changes={"max_steps": 3}).trainer()).train()
    optimizer = (own := Job().trainer()).create_optimizer()
    options = {"start_from": sw.Import(STOCK)}
    assert restore(location, options, model=own.model, optimizer=optimizer) == 3
    assert_same_bits(own.model.state_dict(), stock.model.state_dict())
    assert_same_bits(optimizer.state_dict(), stock.optimizer.state_dict())
    with pytest.raises(sw.InvalidError, match="is of step 3"):
        restore("other", {"start_from": sw.Import(STOCK, step=4)}, model=own.model)
