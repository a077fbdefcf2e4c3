"""examples/llama_parallel.py, killed and resumed in its own layout and in others."""

import random
import runpy
import shutil
import signal

import pytest
import stepwell as sw
import torch
from support.forks import kill_this_process
from support.program import ROOT
from support.python import start_script
from support.torch_ranks import on_ranks, statuses_of_ranks
from support.torch_state import assert_same_bits
from transformers import LlamaForCausalLM

SCRIPT = ROOT / "examples/llama_parallel.py"
EXAMPLE = runpy.run_path(str(SCRIPT))
LAYOUTS = {
    "fsdp-tensor": (4, "--tensor=2"),
    "pipeline": (2, "--pipeline=2"),
    "looped": (2, "--pipeline=2", "--loops=2"),
    "pipeline-fsdp-tensor": (8, "--pipeline=2", "--tensor=2"),
    "uneven": (6, "--tensor=2"),
}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_bytes(bytes(random.Random(0).choices(b"abc de", k=4000)))
    return tmp_path / "text"


def train(run, text, layout, steps=4):
    arguments = [str(run), str(text), f"--steps={steps}", "--every=2", *LAYOUTS[layout][1:]]
    EXAMPLE["train"](EXAMPLE["parser"].parse_args(arguments))


def train_whole_and_die(folder, text, layout):
    """The second job's last rank is killed in the step after its first checkpoint."""
    train(folder / "whole", text, layout)
    steps = sw.Run.steps

    def fatal_steps(run, total):
        for step in steps(run, total):
            if step == 3:
                run.wait()
                if run.rank == run.ranks - 1:
                    kill_this_process()
            yield step

    sw.Run.steps = fatal_steps
    train(folder / "killed", text, layout)


def save_again_and_train(folder, text, layout):
    """Saves as step 3 just what this layout has restored, and then trains on."""
    steps = sw.Run.steps

    def steps_after_a_save(run, total):
        assert run.restore(total) == 2
        run.save(3)
        run.wait()
        return steps(run, total)

    sw.Run.steps = steps_after_a_save
    train(folder, text, layout, steps=5)


def state_at(run, step):
    """As a plain model, with one optimizer and one scheduler, has it."""
    model = LlamaForCausalLM(EXAMPLE["CONFIG"])
    optimizer = EXAMPLE["build_optimizer"](model)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with sw.open(run).checkpoint(step) as checkpoint:
        checkpoint.load(**objects)
    assert len(optimizer.state) == len(model.state_dict())
    return {name: one.state_dict() for name, one in objects.items()}


def long(*layouts):
    return pytest.param(*layouts, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("layout", "other"),
    [
        ("pipeline", "fsdp-tensor"),
        long("fsdp-tensor", "pipeline"),
        long("looped", "pipeline-fsdp-tensor"),
        long("pipeline-fsdp-tensor", "uneven"),
        long("uneven", "looped"),
    ],
)
def test_a_killed_job_resumes_to_the_same_bits_and_in_another_layout(tmp_path, text, layout, other):
    ranks, killed, moved = LAYOUTS[layout][0], tmp_path / "killed", tmp_path / "moved"
    assert -signal.SIGKILL in statuses_of_ranks(ranks, train_whole_and_die, tmp_path, text, layout)
    assert [one.step for one in sw.open(killed).checkpoints()] == [2]
    shutil.copytree(killed, moved)
    before = state_at(killed, 2)

    on_ranks(ranks, train, killed, text, layout)
    assert_same_bits(state_at(killed, 4), state_at(tmp_path / "whole", 4))

    on_ranks(LAYOUTS[other][0], save_again_and_train, moved, text, other)
    assert_same_bits(state_at(moved, 3), before)
    # Another layout sums in another order, and uneven shares weigh their samples otherwise.
    after, expected = state_at(moved, 5), state_at(killed, 4)
    assert after["scheduler"] == expected["scheduler"]
    if "uneven" not in (layout, other):
        torch.testing.assert_close(after["model"], expected["model"], atol=1e-4, rtol=0)


@pytest.mark.long
def test_the_example_runs_under_launch_and_its_export_loads(processes, stepwell, tmp_path, text):
    run, arguments = tmp_path / "run", [text, "--steps=3", "--pipeline=2"]
    start_script(processes, SCRIPT, run, *arguments, launcher="launch", ranks=2).wait()
    stepwell.run("export", run, tmp_path / "tuned")
    exported = LlamaForCausalLM.from_pretrained(tmp_path / "tuned")
    assert_same_bits(exported.state_dict(), state_at(run, 3)["model"])
