"""Hugging Face's from_pretrained and Trainer."""

import os
import shutil
import sys
import time

import pytest
from support.forks import in_fork, kill_this_process
from support.processes import DEADLINE, wait_until
from support.program import ROOT
from support.python import SCRIPTS, start_script
from support.runs import steps_of, stored_run

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(SCRIPTS))

import huggingface_hub  # noqa: E402
import safetensors.torch  # noqa: E402
import stepwell as sw  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from trainer_job import AtStep, bits, new_trainer  # noqa: E402


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluations(trainer):
    return {
        one["step"]: one["eval_loss"] for one in trainer.state.log_history if "eval_loss" in one
    }


@pytest.mark.parametrize("step", [4, 6], ids=["between_epochs", "within_an_epoch"])
def test_killed_and_resumed_it_ends_as_the_stock_trainer_does(location, step):
    def die_once_saved():
        wait_until(lambda: step in steps_of(location))
        kill_this_process()

    stock = new_trainer(None)
    stock.train()
    assert in_fork(lambda: new_trainer(location, AtStep(step, die_once_saved)).train()) == -9
    for _ in ("resumed", "complete"):
        resumed = new_trainer(location, AtStep(step - 1, pytest.fail), seed=1)
        assert resumed.train().global_step == 12
        assert bits(resumed.model) == bits(stock.model)
        assert evaluations(resumed) == evaluations(stock)
    assert steps_of(location) == list(range(1, 13))
    assert not list(os.scandir("trainer-output"))

    latest = sw.open(location).latest()
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(latest.path)) == bits(stock.model)


@pytest.mark.parametrize(
    "last", [{"save_total_limit": 1}, {"run_options": {"keep": sw.Keep(last=1)}}]
)
def test_the_trainers_arguments_say_what_is_kept_and_what_is_best(location, last):
    trainer = new_trainer(
        location,
        **last,
        save_strategy="epoch",
        load_best_model_at_end=True,
        greater_is_better=True,  # so that the best is not the last
    )
    trainer.train()
    losses = evaluations(trainer)
    best = max(losses, key=losses.get)
    assert best != 12
    assert steps_of(location) == [best, 12]
    assert trainer.evaluate()["eval_loss"] == losses[best]


def test_the_runs_own_interval_works_and_a_complete_run_trains_no_further(location):
    for _ in range(2):
        new_trainer(location, save_strategy="no", max_steps=7, run_options={"every": 3}).train()
        assert steps_of(location) == [3, 6, 7]


def test_another_total_batch_is_refused_unless_allowed(location):
    new_trainer(location, max_steps=1).train()
    same = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    new_trainer(location, max_steps=2, **same).train()
    other = {"max_steps": 3, "per_device_train_batch_size": 2}
    with pytest.raises(sw.MismatchError, match="4 samples here and took 6"):
        new_trainer(location, **other).train()
    new_trainer(location, **other, run_options={"allow_change": True}).train()
    assert steps_of(location) == [1, 2, 3]


def test_the_saved_config_has_the_tokenizers_special_tokens(location):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "end": 1}, "a"))
    trainer = new_trainer(location, max_steps=1)
    trainer.processing_class = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end"
    )
    trainer.train()
    with sw.open(location).latest() as checkpoint:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder())
        assert transformers.AutoTokenizer.from_pretrained(checkpoint.folder()).eos_token_id == 1
    assert loaded.config.eos_token_id == 1
    assert 1 in loaded.generation_config.eos_token_id


def test_an_exception_fails_the_run(location, stepwell, capfd):
    with pytest.raises(ZeroDivisionError):
        new_trainer(location, AtStep(2, lambda: 1 / 0)).train()
    assert "ZeroDivisionError" in stepwell.status(location)["explanation"]
    new_trainer(location).train("some/folder")
    assert "some/folder is not imported, as the run has a checkpoint" in capfd.readouterr().err


def test_two_ranks_stop_on_a_signal_and_resume(processes, stepwell, location, capfd):
    job = start_script(processes, "trainer_job.py", location, launcher="torchrun", ranks=2).wait()
    assert job.stdout.count("resumed to the same bits") == 2
    stopped, last = stepwell.ls(location)
    assert job.stdout.count(f"stopped at step {stopped['step']}") == 2
    assert (last["step"], last["ranks"]) == (40, 2)
    alone = new_trainer(location, num_train_epochs=21, gradient_accumulation_steps=4)
    assert alone.train().global_step == 42
    log = capfd.readouterr().err
    assert "resumed from step 40" in log
    assert "samples are lost" not in log


@pytest.fixture
def distilgpt2():
    """Only this process talks to the hub. The job gets the folder."""
    files = ["*config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
    try:
        return huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"distilgpt2 cannot be had from the Hugging Face hub: {error}")


def test_distilgpt2_saved_on_two_ranks_loads_with_stock_transformers(
    processes, stepwell, location, distilgpt2, tmp_path
):
    example = [ROOT / "examples/distilgpt2.py", location, ROOT / "docs/architecture.md"]
    sizes = ["--steps=2", "--batch=2", "--length=16", f"--model={distilgpt2}"]
    job = start_script(processes, "record_logits.py", *example, *sizes, launcher="launch", ranks=2)
    job.wait(timeout=3 * DEADLINE)
    (checkpoint,) = stepwell.ls(location)
    assert (checkpoint["step"], checkpoint["ranks"]) == (2, 2)
    stepwell.run("export", location, "exported")

    def logits_from(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not loading["missing_keys"]
        assert model.lm_head.weight is model.transformer.wte.weight
        with torch.no_grad():
            return model(**tokenizer("A checkpoint is", return_tensors="pt")).logits

    trained = safetensors.torch.load_file("logits-1.safetensors")["logits"]
    assert torch.equal(logits_from(checkpoint["path"]), trained)
    assert torch.equal(logits_from("exported"), trained)
    assert not torch.allclose(logits_from(distilgpt2), trained, atol=0.01)
    for gigabyte in (location, tmp_path / "exported"):
        shutil.rmtree(gigabyte)


def test_a_run_of_format_1_resumes(location):
    stock = new_trainer(None)
    stock.train()
    resumed = new_trainer(stored_run("trainer", location), AtStep(5, pytest.fail), seed=1)
    resumed.train()
    assert evaluations(resumed) == pytest.approx(evaluations(stock), abs=1e-3)


def test_a_hang_ends_the_job_and_shows_where(location, capfd):
    def read_a_batch():
        time.sleep(600)

    options = {"timeouts": sw.Timeouts(step=8)}
    trainer = new_trainer(location, AtStep(5, read_a_batch), run_options=options)
    assert in_fork(trainer.train) == 1
    assert "rank 0 is in `read_a_batch`" in capfd.readouterr().err
