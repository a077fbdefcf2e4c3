"""Trainer and TRL under FSDP2 and DeepSpeed's ZeRO, and under each launcher."""

import dataclasses
import functools
import json
import os
import random
import signal
import sys
from pathlib import Path

import pytest
from support.cluster import Cluster, Slurm
from support.forks import kill_this_process
from support.processes import DEADLINE, wait_until
from support.program import ROOT
from support.python import ENVIRONMENT, SCRIPTS, free_port, python_under
from support.runs import steps_of

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.insert(0, str(SCRIPTS))

import accelerate  # noqa: E402
import accelerate_on_cpus as cpus  # noqa: E402
import datasets  # noqa: E402
import peft  # noqa: E402
import stepwell as sw  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from stepwell.transformers import Trainer as RunTrainer  # noqa: E402
from support.torch_ranks import on_ranks, statuses_of_ranks  # noqa: E402
from support.torch_state import assert_same_bits  # noqa: E402
from trainer_job import DATA, AtStep, pretrained  # noqa: E402
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments  # noqa: E402
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
long = functools.partial(pytest.param, marks=pytest.mark.long)
TEXTS = [" ".join(random.Random(seed).choices("abcdefgh", k=4)) + " " for seed in range(24)]
PAIRS = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}
TRAINERS = {
    "plain": (Trainer, TrainingArguments, lambda: DATA),
    "sft": (SFTTrainer, SFTConfig, lambda: datasets.Dataset.from_dict({"text": TEXTS})),
    "dpo": (DPOTrainer, DPOConfig, lambda: datasets.Dataset.from_dict(PAIRS)),
}
OFFLINE = ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
STEPS = 9  # an epoch has 4


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pretrained("base", tie_word_embeddings=True)


@dataclasses.dataclass
class Job:
    mode: str
    kind: str = "plain"
    lora: bool = False
    changes: dict = dataclasses.field(default_factory=dict)
    sharding: dict = dataclasses.field(default_factory=dict)
    base: str = "base"
    options: dict = dataclasses.field(default_factory=dict)

    def arguments(self):
        ranks = torch.distributed.get_world_size()
        arguments = {
            "output_dir": "output",
            "max_steps": STEPS,
            "per_device_train_batch_size": 1,
            "per_device_eval_batch_size": 8,
            "gradient_accumulation_steps": 6 // ranks,
            "learning_rate": 0.02,
            "weight_decay": 0.1,
            "warmup_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_steps": 1,
            "bf16": False,
            "disable_tqdm": True,
            "report_to": "none",
            "dataloader_pin_memory": False,
            "use_cpu": not self.mode.startswith("zero"),
        }
        if self.mode.startswith("zero"):
            transformers.training_args.is_torch_bf16_gpu_available = lambda: True
            precision = {"bf16": {"enabled": "auto"}}
            arguments["deepspeed"] = cpus.zero_config(self.mode, **precision, **self.sharding)
        elif self.mode == "hsdp":
            split = accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=ranks // 2)
            arguments |= {"fsdp": True, "parallelism_config": split}
        elif self.mode == "fsdp2":
            arguments |= {"fsdp": True, "fsdp_config": dict(self.sharding)}
        return arguments | self.changes

    def trainer(self, location, *callbacks):
        """Without a location, it is the stock one."""
        cpus.allow(self.mode)
        kind, config, data = TRAINERS[self.kind]
        args = config(**{"save_strategy": "steps" if location else "no"} | self.arguments())
        torch.manual_seed(0)
        given = {"model": self.base, "peft_config": peft.LoraConfig(r=2) if self.lora else None}
        if self.kind == "plain":
            model = AutoModelForCausalLM.from_pretrained(self.base)
            given = {
                "model": peft.get_peft_model(model, given["peft_config"]) if self.lora else model
            }
        if location:
            kind = type("Trainer", (RunTrainer, kind), {})
            given |= {"location": location, "run_options": self.options}
        trainer = kind(
            args=args, train_dataset=data(), eval_dataset=data(), callbacks=list(callbacks), **given
        )
        assert trainer.is_fsdp_enabled == (self.mode in ("fsdp2", "hsdp"))
        assert trainer.is_deepspeed_enabled == self.mode.startswith("zero")
        return trainer

    def train(self, name, location=None, *callbacks):
        trainer = self.trainer(location, *callbacks)
        trainer.train()
        history = trainer.state.log_history
        result = {
            "losses": {one["step"]: one["eval_loss"] for one in history if "eval_loss" in one},
            "last": trainer.evaluate()["eval_loss"],
            "weights": cpus.whole(trainer.model),
        }
        if trainer.is_world_process_zero():
            torch.save(result, f"{name}.pt")

    def on(self, ranks, name, *arguments):
        self.warm_up()
        on_ranks(ranks, self.train, name, *arguments)
        return torch.load(f"{name}.pt")

    def kill_at(self, step, ranks, location):
        def die():
            wait_until(lambda: step in steps_of(location))
            kill_this_process()

        self.warm_up()
        assert -9 in statuses_of_ranks(ranks, self.train, "killed", location, AtStep(step, die))

    def warm_up(self):
        if self.mode.startswith("zero"):
            cpus.import_deepspeed()


BF16 = {"changes": {"bf16": True}}
SHORT_LAST_STEP = {"changes": {"gradient_accumulation_steps": 5}}
OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_max_lr": 0.02, "warmup_num_steps": "auto"},
    },
}
MOVING_REFERENCE = {"changes": {"sync_ref_model": True, "ref_model_sync_steps": 1}}
JOBS = {
    "fsdp2": Job("fsdp2"),
    "fsdp2_bf16": Job("fsdp2", **BF16),
    "fsdp2_checkpointing": Job("fsdp2", sharding={"activation_checkpointing": True}),
    "fsdp2_loaded_on_rank_0": Job("fsdp2", lora=True, sharding={"cpu_ram_efficient_loading": True}),
    "zero1": Job("zero1", **SHORT_LAST_STEP),
    "zero2_bf16": Job("zero2", **BF16),
    "zero2_own_optimizer": Job("zero2", changes={"warmup_steps": 8}, sharding=OWN_OPTIMIZER),
    "zero3": Job("zero3", **SHORT_LAST_STEP),
    "zero3_bf16": Job("zero3", **BF16),
    **{
        f"{mode}_{kind}{'_lora' * lora}": Job(mode, kind, lora)
        for mode in ("fsdp2", "zero2", "zero3")
        for kind in ("sft", "dpo")
        for lora in (False, True)
    },
    **{f"{m}_moving_reference": Job(m, "dpo", **MOVING_REFERENCE) for m in ("zero2", "zero3")},
}


@pytest.mark.parametrize("case", [one if one == "fsdp2" else long(one) for one in JOBS])
def test_killed_and_resumed_it_ends_as_the_stock_trainer_does(location, case):
    job = JOBS[case]
    for step in (6,) if case == "fsdp2" or job.kind != "plain" else (3, 4, 6):
        job.kill_at(step, 2, location)
    stock = job.on(2, "stock")
    assert_same_bits(job.on(2, "resumed", location, AtStep(5, pytest.fail)), stock)
    assert steps_of(location) == list(range(1, STEPS + 1))
    with sw.open(location).latest() as checkpoint:
        assert checkpoint.ranks == 2
        if job.lora:
            assert_same_bits(dict(checkpoint.read("model")), stock["weights"])
        else:
            loaded = AutoModelForCausalLM.from_pretrained(checkpoint.folder())
            assert_same_bits(dict(loaded.state_dict()), stock["weights"])


@pytest.mark.long
@pytest.mark.parametrize(
    "layouts",
    [
        [("fsdp2", 2), ("fsdp2", 3), ("fsdp2", 1)],
        [("ddp", 2), ("hsdp", 6), ("ddp", 1)],
        [("zero3", 2), ("zero3", 3), ("zero2", 1)],
        [("fsdp2", 3), ("zero1", 2), ("ddp", 2)],
    ],
    ids=lambda layouts: "-".join(f"{mode}x{ranks}" for mode, ranks in layouts),
)
def test_it_goes_on_in_another_layout_with_the_same_samples(location, layouts):
    pretrained("base", attention_dropout=0)
    stock = Job("ddp").on(1, "stock")
    for step, (mode, ranks) in zip((2, 5), layouts, strict=False):
        Job(mode).kill_at(step, ranks, location)
    mode, ranks = layouts[-1]
    # That drops DeepSpeed's master weights.
    leaves_zero = layouts[1][0].startswith("zero") and not mode.startswith("zero")
    resized = Job(mode, options={"allow_change": leaves_zero}).on(
        ranks, "resized", location, AtStep(4, pytest.fail)
    )
    torch.testing.assert_close(resized, stock, atol=2e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["fsdp2", "zero2", "zero3"])
def test_the_best_model_is_loaded_at_the_end_and_by_a_complete_run(location, mode):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 3}
    job = Job(mode, changes=best | {"save_total_limit": 1})
    for _ in "trained", "complete":
        result = job.on(2, "best", location)
        assert result["last"] == result["losses"][3] > result["losses"][STEPS]
        assert steps_of(location) == [3, STEPS]


@pytest.mark.long
@pytest.mark.parametrize("mode", ["fsdp2", "zero3"])
def test_a_signal_stops_all_ranks_with_a_save(location, mode):
    job = Job(mode, changes={"save_strategy": "no"})

    def preempt():
        if torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def stopped():
        with pytest.raises(sw.Stopped):
            job.train("stopped", location, AtStep(1, preempt))

    stock = job.on(2, "stock")
    on_ranks(2, stopped)
    assert len(steps_of(location)) == 1
    assert_same_bits(job.on(2, "resumed", location, AtStep(0, pytest.fail)), stock)


def refused(error, words, job, location):
    with pytest.raises(error, match=words):
        job.train("refused", location, AtStep(0, pytest.fail))


@pytest.mark.long
@pytest.mark.parametrize("mode", ["fsdp2", "zero3"])
def test_it_knows_its_base_model_by_a_shard(location, mode):
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    pretrained("base", **sizes), pretrained("other", seed=1, **sizes)
    Job(mode, changes={"max_steps": 2}).on(2, "first", location)
    other = Job(mode, base="other")
    on_ranks(2, refused, sw.MismatchError, "other has other weights", other, location)
    sw.open(location).export("exported")
    Job(mode, base="exported", changes={"max_steps": 3}).on(2, "second", location)
    assert steps_of(location) == [1, 2, 3]


@pytest.mark.long
def test_a_resize_that_changes_an_epochs_length_is_refused(location):
    changes = {"per_device_train_batch_size": 5, "dataloader_drop_last": True, "max_steps": 1}
    Job("ddp", changes=changes | {"gradient_accumulation_steps": 1}).on(3, "first", location)
    job = Job("ddp", changes=changes | {"gradient_accumulation_steps": 3, "max_steps": 3})
    on_ranks(1, refused, sw.MismatchError, "2 steps here and had 1", job, location)


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "job"),
    [
        ("FSDP1", Job("fsdp2", sharding={"version": 1, "sync_module_states": False})),
        ("auto_find_batch_size", Job("fsdp2", changes={"auto_find_batch_size": True})),
    ],
)
def test_a_mode_that_is_not_covered_is_named(location, words, job):
    on_ranks(2, refused, sw.UnsupportedError, words, job, location)


def example(location, mode):
    """The words after `python`, for three steps."""
    Path("zero.json").write_text(json.dumps(cpus.zero_config("zero3")))
    Path("text").write_text("\n".join(TEXTS))
    sharding = ["--use_cpu", "--fsdp"] if mode == "fsdp2" else ["--deepspeed=zero.json"]
    return [
        *(SCRIPTS / "accelerate_on_cpus.py", mode, ROOT / "examples/trl_sft.py", *sharding),
        f"--location={location}",
        *("--text=text", "--model=base", "--max_steps=3", "--bf16=false"),
    ]


def assert_the_example_ran(stepwell, location):
    (checkpoint,) = stepwell.ls(location)
    assert (checkpoint["step"], checkpoint["ranks"]) == (3, 2)
    stepwell.run("export", location, "exported")
    tuned, base = map(AutoModelForCausalLM.from_pretrained, ("exported", "base"))
    assert not torch.equal(tuned.lm_head.weight, base.lm_head.weight)
    torch.testing.assert_close(tuned.state_dict(), base.state_dict(), atol=0.01, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "mode"),
    [("launch", "fsdp2"), ("mpirun", "zero3"), ("torchrun", "zero3"), ("accelerate", "fsdp2")],
)
def test_the_example_runs_under(processes, stepwell, location, launcher, mode):
    if launcher == "accelerate":
        where = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
        # Without --multi_gpu it starts one process on CPUs.
        launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *where]
        python = [sys.executable, "-m", *launch]
    else:
        python = python_under(launcher, 2)
    processes.start(*python, *example(location, mode), env=OFFLINE).wait(timeout=3 * DEADLINE)
    assert_the_example_ran(stepwell, location)


@pytest.mark.long
def test_the_example_runs_on_two_nodes_of_slurm(processes, stepwell, location):
    processes.environment.update(OFFLINE, GLOO_SOCKET_IFNAME="eth0")
    cluster = Slurm(Cluster(processes)).cluster
    srun = ["srun", "--mpi=pmix", "-N2", sys.executable]
    cluster.start(*srun, *example(location, "fsdp2")).wait(timeout=3 * DEADLINE)
    assert_the_example_ran(stepwell, location)
