"""examples/llama_deepspeed.py under real launchers."""

import os
import random
import re
import signal
import sys

import pytest
import stepwell as sw
import torch
from support.processes import wait_until
from support.program import ROOT
from support.python import ENVIRONMENT, SCRIPTS, free_port, python_under
from support.runs import steps_of
from support.torch_state import assert_same_bits
from transformers import LlamaForCausalLM

pytestmark = pytest.mark.long


@pytest.fixture
def start(processes, tmp_path):
    (tmp_path / "text").write_bytes(bytes(random.Random(0).choices(b"abc de", k=4000)))

    def start(launcher, ranks, run, *options, **env):
        if launcher == "deepspeed":
            (tmp_path / "hosts").write_text(f"localhost slots={ranks}\n")
            words = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile=hosts"]
            words += ["--no_ssh", "--node_rank=0", "--master_addr=127.0.0.1"]
            words += [f"--master_port={free_port()}"]
        else:
            words = python_under(launcher, ranks)
        script = [SCRIPTS / "on_deepspeeds_cpu.py", ROOT / "examples/llama_deepspeed.py"]
        env |= ENVIRONMENT | {"DS_ACCELERATOR": "cpu"}
        return processes.start(*words, *script, run, "text", "--every=2", *options, env=env)

    return start


def test_a_stop_saves_and_another_launcher_and_stage_go_on(start, stepwell, tmp_path):
    job = start("deepspeed", 2, "run", "--steps=100000").wait_for("published", timeout=300)
    os.killpg(job.pid, signal.SIGTERM)
    job.wait(None)
    stopped = int(re.search(r"stopped at step (\d+)", wait_for_ranks(job))[1])
    assert steps_of(tmp_path / "run")[-1] == stopped

    job = start("launch", 3, "run", "--stage=2", f"--steps={stopped + 2}").wait(timeout=300)
    assert f"resumed from step {stopped}" in job.stderr
    with sw.open(tmp_path / "run").checkpoint(stopped) as checkpoint:
        checkpoint.export(tmp_path / "tuned")
        for folder in checkpoint.folder(), tmp_path / "tuned":
            model = LlamaForCausalLM.from_pretrained(folder)
            assert model.dtype == torch.bfloat16
            assert_same_bits(dict(model.state_dict()), dict(checkpoint.read()))


def wait_for_ranks(job):
    wait_until(lambda: not job.family(), "the ranks to end")
    return job.stderr


def test_a_hung_rank_is_named(start):
    job = start("deepspeed", 2, "run", HANG_AT="3").wait(1, timeout=300)
    assert re.search(r"no step has ended .* for rank 1 .*rank 1 is in `hang`", job.stderr)
