"""restarted_job.py CASE RUN: workers that torchrun starts again, for test_restarts.py."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import stepwell

case, location = sys.argv[1:]
count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def train(in_step=lambda run, step: None, **options):
    with stepwell.Run(location, every=2, keep=stepwell.Keep(last="all"), **options) as run:
        run.track(model=np.zeros(4))
        print(f"count {count} begins at {run.restore()}", flush=True)
        for step in run.steps(10):
            in_step(run, step)


def rolls_back():
    import stepwell.torch
    import torch.distributed

    def die_once(run, step):
        run.wait()
        if (run.rank, step) == (1, 7) and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    stepwell.torch.init_process_group("gloo")
    torch.distributed.barrier()
    try:
        train(die_once, start_from=2)
    except stepwell.RankFailedError:
        # This node's agent restarts because the other has, which it does not count.
        time.sleep(1000)


def loses_its_storage():
    if count > 0:
        train()
        shutil.rmtree(location)
    sys.exit(1)


globals()[case]()
