"""Runs a script with DeepSpeed on CPUs. With HANG_AT set, rank 1 hangs in that step."""

import functools
import os
import runpy
import sys
import time

import deepspeed
import stepwell

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


def hang(engine, *arguments, forward=deepspeed.DeepSpeedEngine.forward, **options):
    if (engine.global_rank, engine.global_steps) == (1, int(os.environ["HANG_AT"])):
        time.sleep(600)
    return forward(engine, *arguments, **options)


if "HANG_AT" in os.environ:
    deepspeed.DeepSpeedEngine.forward = hang
    stepwell.Run = functools.partial(stepwell.Run, timeouts=stepwell.Timeouts(step="30 s"))
sys.argv = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
runpy.run_path(sys.argv[0], run_name="__main__")
