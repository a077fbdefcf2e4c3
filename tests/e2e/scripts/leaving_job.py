"""leaving_job.py RUN HOW...: for each HOW, forks two ranks of DDP, of which rank 1 leaves early."""

import contextlib
import multiprocessing
import os
import socket
import sys

import stepwell
import torch
import torch._dynamo  # DDP would import it in every rank


def train(run, how, leaves):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    run.track(model=model)
    loader = iter(torch.ones(7 if leaves and how == "short_loader" else 100, 2))
    with contextlib.suppress(StopIteration):
        for step in run.steps(100):
            model(next(loader)).backward()
            if leaves and step == 7:
                if how == "exit":
                    sys.exit(0)
                break


def be_rank(rank, port, how):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    torch.distributed.init_process_group("gloo")
    group = torch.distributed.new_group()
    with stepwell.Run(f"{sys.argv[1]}-{how}", every=5, timeouts=stepwell.Timeouts(rank=5)) as run:
        train(run, how, leaves=rank == 1)
        if how == "break_to_barrier":
            torch.distributed.barrier(group)


for how in sys.argv[2:]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=be_rank, args=(rank, port, how)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[0].exitcode != 0
