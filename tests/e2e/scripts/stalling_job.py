"""PyTorch jobs that stand still at step 5.

stalling_job.py KIND      is one rank of a job, under any launcher
stalling_job.py KIND...   forks all ranks of several jobs, and leaves KIND.log and KIND.status
"""

import ctypes
import os
import random
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import stepwell
import stepwell.torch
import torch
import torch._dynamo  # optimizers import it, and forked ranks should not each do so
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS = {"fsdp_over_tp": 4, "ddp": 3, "pipeline": 3}
# The others run into timeouts.step.
UNLIMITED = ("validation", "framework", "uneven", "impatient_pipeline")


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def read_a_batch(kind, step):
    rank = dist.get_rank()
    if kind == "uneven":
        time.sleep(
            8 if (step, rank) == (0, 1) else random.Random(2 * step + rank).choice([0, 0, 3])
        )
    elif step != 5 or os.environ.get("STEPWELL_RESTART_COUNT", "0") != "0":
        pass
    elif kind == "mismatch":
        dist.barrier(read_a_batch.other_group) if rank == 1 else None
    elif kind == "validation":
        while rank == 0 and "the job goes on" not in Path("validation.log").read_text():
            time.sleep(0.1)
    elif rank == 1 and kind == "gil":
        hold_the_gil()
    elif rank == 1 and kind == "gil_in_a_thread":
        threading.Thread(target=hold_the_gil).start()
        time.sleep(600)
    elif rank == 1:
        time.sleep(600)
    return torch.ones(4, 8)


class Samples:
    read = 0

    def __getitem__(self, _index):
        self.read += 1
        trainer = os.getppid()
        while self.read > 5 and os.environ["RANK"] == "1" and os.getppid() == trainer:
            time.sleep(0.1)
        return torch.ones(8)


def make_step(kind):
    """Returns a function that does a step's forward and backward pass."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    if kind.endswith("pipeline"):
        group = dist.new_group(timeout=timedelta(seconds=30)) if kind != "pipeline" else None
        place = dist.get_rank(), dist.get_world_size(), torch.device("cpu")
        stage = PipelineStage(model, *place, group=group)
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        if stage.is_first:
            return schedule.step
        return lambda batch: schedule.step(target=batch if stage.is_last else None)
    if kind == "fsdp_over_tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
    else:
        model = nn.parallel.DistributedDataParallel(model)
    return lambda batch: model(batch).square().mean().backward()


def train(kind):
    stepwell.torch.init_process_group()
    if kind == "mismatch":
        read_a_batch.other_group = dist.new_group()
        dist.barrier(read_a_batch.other_group)
    train_step = make_step(kind)
    timeouts = stepwell.Timeouts(rank=60 if kind in ("framework", "impatient_pipeline") else 6)
    if kind not in UNLIMITED:
        timeouts = stepwell.Timeouts(rank=6, step=12)
    # The first step is slow on a busy machine.
    train_step(torch.ones(4, 8))
    with stepwell.Run(kind, every=2, timeouts=timeouts) as run:
        run.track(model={"weight": torch.zeros(1)})
        if kind == "framework":
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=16))
        if kind == "loader":
            loader = stepwell.Batches(100, batch=2).loader(Samples(), num_workers=1)
        for step in run.steps(10):
            train_step(next(loader) if kind == "loader" else read_a_batch(kind, step))


def fork_ranks(kind):
    # Bound and never closed, so that no connection of another job takes the port meanwhile.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    holder.detach()
    size = RANKS.get(kind, 2)
    for rank in range(size):
        if pid := os.fork():
            yield pid
            continue
        os.dup2(os.open(f"{kind}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        train(kind)
        os._exit(0)


if len(sys.argv) == 2:
    train(sys.argv[1])
else:
    for name, pids in [(kind, list(fork_ranks(kind))) for kind in sys.argv[1:]]:
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        Path(f"{name}.status").write_text(" ".join(map(str, statuses)))
