"""What a Trainer resumes from, what it refuses to, and its subclasses of TRL."""

import os
import random
import shutil
import sys

import pytest
from support.python import SCRIPTS
from support.runs import steps_of

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.insert(0, str(SCRIPTS))

import datasets  # noqa: E402
import peft  # noqa: E402
import stepwell as sw  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
from stepwell.transformers import Trainer as RunTrainer  # noqa: E402
from trainer_job import DATA, AtStep, bits, new_trainer, pretrained  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "output_dir": "output"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def some_long(cases, *long):
    return [pytest.param(case, marks=pytest.mark.long) if case in long else case for case in cases]


def crash_at(step, trainer):
    trainer.add_callback(AtStep(step, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer.train()


class Noisy(torch.utils.data.Dataset):
    loaded = 0

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        Noisy.loaded += 1
        shift = torch.randint(32, (8,)) + random.randrange(32)
        return dict.fromkeys(DATA[0], (DATA[index]["labels"] + shift) % 32)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in random.sample(range(len(DATA)), len(DATA)))


ONE_BATCH = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 6}
DATA_CASES = {
    "augmented": (Noisy(), {}),
    "one_batch_a_step": (Noisy(), ONE_BATCH),
    "by_length": (DATA, {"train_sampling_strategy": "group_by_length"}),
    "eval_on_start": (DATA, {"eval_on_start": True}),
    "stream": (Stream(), {}),
    "augmented_by_workers": (Noisy(), {"dataloader_num_workers": 2}),
    "plain_by_workers": (DATA, {"dataloader_num_workers": 1}),
}


@pytest.mark.parametrize("case", some_long(DATA_CASES, "one_batch_a_step", "plain_by_workers"))
def test_resumed_anywhere_in_an_epoch_it_has_the_unbroken_jobs_random_numbers(location, case):
    data, changes = DATA_CASES[case]

    def trainer(location):
        made = new_trainer(location, max_steps=10, eval_strategy="no", **changes)
        made.train_dataset = data
        return made

    (stock := trainer(None)).train()
    for step in (3, 6) if "workers" in case else (1, 3, 4, 6, 7):
        crash_at(step, trainer(location))
        assert steps_of(location)[-1] == step
    (resumed := trainer(location)).train()
    assert bits(resumed.model) == bits(stock.model)


def test_early_stopping_counts_across_a_resume_and_holds_after_one(location, capfd):
    def trainer(location, max_steps=10):
        stopping = transformers.EarlyStoppingCallback(3, early_stopping_threshold=99)
        options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
        return new_trainer(location, stopping, max_steps=max_steps, **options)

    (stock := trainer(None)).train()
    crash_at(3, trainer(location))
    for _ in range(2):
        assert (resumed := trainer(location)).train().global_step == stock.state.global_step == 4
        assert bits(resumed.model) == bits(stock.model)
    assert capfd.readouterr().err.count("has ended this training") == 1
    assert trainer(location, max_steps=11).train().global_step == 7


def test_a_resume_loads_only_two_of_the_batches_that_are_done(location):
    def trainer():
        made = new_trainer(location, per_device_train_batch_size=1, max_steps=12)
        made.train_dataset = Noisy()
        return made

    crash_at(10, trainer())
    Noisy.loaded = 0
    trainer().train()
    assert Noisy.loaded == 2 + 4


def test_it_says_so_when_it_starts_from_nothing_beside_a_stock_checkpoint(location, capfd):
    new_trainer(None, max_steps=2, save_strategy="steps", save_steps=2).train()
    new_trainer(location, max_steps=2).train()
    assert "checkpoint-2 is not read; this starts at step 0" in capfd.readouterr().err
    new_trainer(location, AtStep(1, pytest.fail), max_steps=3).train(resume_from_checkpoint=True)
    with pytest.raises(sw.InvalidError, match="is False, but the run is at step 3"):
        new_trainer(location).train(resume_from_checkpoint=False)
    assert new_trainer(f"{location}2", max_steps=1).train(False).global_step == 1


def tuner(location, base="base", lora=None, config=None, options=None, data=DATA, **changes):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **config or {})
    if lora is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **lora))
    arguments = {"max_steps": 1, "per_device_train_batch_size": 4, **QUIET, **changes}
    return RunTrainer(
        model,
        transformers.TrainingArguments(**arguments),
        train_dataset=data,
        location=location,
        run_options=options,
    )


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_it_remembers_what_it_trains(location, stepwell, lora, capfd):
    pretrained("base"), pretrained("other", seed=1)
    tuner(location, lora=lora).train()
    refused = {
        "base_model other has other weights than base had": {"base": "other"},
        "model.rms_norm_eps is 0.1 here and was 1e-06": {"config": {"rms_norm_eps": 0.1}},
        "learning_rate is 0.1 here and was 5e-05": {"learning_rate": 0.1},
        "seed is 1 here and was 42": {"seed": 1},
        "train_dataset.length is 8 here and was 24": {"data": DATA[:8]},
    }
    if lora is not None:
        refused["peft.lora_alpha is 64 here and was 8"] = {"lora": {"lora_alpha": 64}}
    for words, change in refused.items():
        trainer = tuner(location, **{"lora": lora, "max_steps": 2} | change)
        before = bits(trainer.model)
        with pytest.raises(sw.MismatchError, match=words):
            trainer.train()
        assert bits(trainer.model) == before
    assert stepwell.status(location)["state"] == "completed"

    accepted = [
        {"base": shutil.copytree("base", "another-cache")},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"output_dir": "elsewhere", "logging_steps": 3},
        {"config": {"attn_implementation": "eager", "use_cache": False}},
        {"learning_rate": 0.1, "options": {"may_change": ["learning_rate"]}},
        {"seed": 1, "options": {"allow_change": True}},
    ]
    for steps, change in enumerate(accepted, 2):
        trainer = tuner(location, lora=lora, max_steps=steps, **change)
        trainer.model.config.update({f"new_in_version_{steps}": 1})
        assert trainer.train().global_step == steps
        assert ("going on with a change" in capfd.readouterr().err) == ("options" in change)
    trainer.args.max_steps += 1
    assert trainer.train().global_step == 8
    if lora is None:
        sw.open(location).export("exported")
        assert tuner(location, "exported", max_steps=9, seed=1).train().global_step == 9


def test_a_config_of_the_users_replaces_what_it_remembers(location):
    for steps, rate in [(1, 0.1), (2, 0.2)]:
        options = {"config": {"task": "a"}}
        new_trainer(location, max_steps=steps, learning_rate=rate, run_options=options).train()
    assert steps_of(location) == [1, 2]


def test_the_settings_of_the_users_own_optimizer_are_remembered(location):
    def trainer(rate):
        model = new_trainer(None).model
        return RunTrainer(
            model,
            transformers.TrainingArguments(max_steps=1, **QUIET),
            train_dataset=DATA,
            optimizers=(torch.optim.SGD(model.parameters(), rate), None),
            location=location,
        )

    trainer(0.1).train()
    with pytest.raises(sw.MismatchError, match=r"optimizer.lr is 0.2 here and was 0.1"):
        trainer(0.2).train()


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("is_fsdp_enabled", "FSDP1"),
        ("is_fsdp_xla_enabled", "FSDP on XLA"),
        ("is_distributed_loading_by_transformers", "a model that from_pretrained has sharded"),
        ("model_init", "model_init"),
    ],
)
def test_a_mode_that_is_not_covered_is_named(location, flag, name):
    class InMode(transformers.Trainer):
        """Accelerate turns the sharded modes on only for accelerators."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            setattr(self, flag, True)

    class Trainer(RunTrainer, InMode):
        pass

    stock = new_trainer(None, eval_strategy="no")
    with pytest.raises(sw.UnsupportedError, match=f"used with {name}"):
        Trainer(stock.model, stock.args, location=location)


TEXTS = [" ".join(random.Random(seed).choices("abcdefgh", k=4)) + " " for seed in range(12)]
PAIRS = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}
TRL_CASES = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {"text": TEXTS}, {}),
    "sft_lora": (trl.SFTTrainer, trl.SFTConfig, {"text": TEXTS}, {}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, PAIRS, {}),
    "dpo_moving_reference": (
        trl.DPOTrainer,
        trl.DPOConfig,
        PAIRS,
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ),
}


@pytest.mark.parametrize("case", some_long(TRL_CASES, "sft", "dpo"))
def test_trls_trainers_resume_to_their_own_bits(location, case):
    stock_class, config_class, columns, changes = TRL_CASES[case]
    pretrained("base")

    class Trainer(RunTrainer, stock_class):
        pass

    def trainer(kind, more=(), **where):
        torch.manual_seed(0)
        arguments = {"max_steps": 5, "per_device_train_batch_size": 4, "learning_rate": 0.01}
        arguments |= {"save_strategy": "steps" if where else "no", "save_steps": 1, "bf16": False}
        return kind(
            model="base",
            args=config_class(**arguments | QUIET | changes | dict(more)),
            train_dataset=datasets.Dataset.from_dict(columns),
            peft_config=peft.LoraConfig(r=2) if "lora" in case else None,
            **where,
        )

    (stock := trainer(stock_class)).train()
    crash_at(2, trainer(Trainer, location=location))
    with pytest.raises(sw.MismatchError, match="max_length is 7 here"):
        trainer(Trainer, {"max_length": 7}, location=location).train()
    (resumed := trainer(Trainer, location=location)).train()
    assert bits(resumed.model) == bits(stock.model)
    assert steps_of(location) == [1, 2, 3, 4, 5]
    assert vars(resumed).keys() - vars(stock).keys() == {"_Trainer__stepwell"}


def test_it_adds_no_method_that_a_subclass_could_clash_with():
    assert vars(RunTrainer).keys() <= set(dir(transformers.Trainer))


def test_a_subclass_whose_own_state_is_not_loaded_is_named(location, capfd):
    class Averaging(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            raise AssertionError

    class Trainer(RunTrainer, Averaging):
        pass

    for steps in (1, 2):
        stock = new_trainer(None, max_steps=steps, eval_strategy="no")
        Trainer(stock.model, stock.args, train_dataset=DATA, location=location).train()
    assert "Averaging._load_optimizer_and_scheduler is not called" in capfd.readouterr().err
