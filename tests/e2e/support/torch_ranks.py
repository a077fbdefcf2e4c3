"""Jobs whose ranks are forked from a process that has imported PyTorch."""

import multiprocessing
import os
import tempfile
import time

import torch
import torch._dynamo  # which every optimizer would import in each rank
import torch.distributed as dist

from support.forks import wait_for_exits

DEADLINE = 600


def _rank(rank, count, folder, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1")
    os.environ.update(TORCHELASTIC_RUN_ID="test", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    function(*arguments)
    dist.barrier()


def statuses_of_ranks(count, function, *arguments):
    """Calls `function` on `count` ranks. As under a launcher, the first failure ends the others."""
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + DEADLINE
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=_rank, args=(rank, count, folder, function, arguments))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        return wait_for_exits(ranks, deadline)


def on_ranks(count, function, *arguments):
    assert statuses_of_ranks(count, function, *arguments) == [0] * count
