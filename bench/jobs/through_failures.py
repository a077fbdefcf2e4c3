"""Forks ranks that train an MLP, each adding a line to LOG for every step.

Usage: through_failures.py SOCKET
Requests come from preloaded.py, as `elastic|plain LOG RUN` or
`torchft|lighthouse LOG ADDRESS`.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import stepwell
import stepwell.torch
import torch
import torch._dynamo  # an optimizer's first step imports it
import torchft
from torch import nn

RANKS, LANES, BATCH, SAMPLES = 3, 6, 240, 7680
PATIENCE = timedelta(seconds=0.1)  # the least that torchft's sum and new group reliably need
SILENCE_MS = 50  # after which torchft takes a replica for dead
Note = Callable[[int, int, int], None]  # step, ranks, samples


def make() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def loss_of(model: nn.Module, samples: Any) -> torch.Tensor:
    return nn.functional.cross_entropy(model(INPUTS[samples]), LABELS[samples])


def by_lanes(location: str, elastic: bool, note: Note) -> None:
    model, optimizer = make()
    batches = stepwell.Batches(SAMPLES, BATCH, seed=1)
    with stepwell.Run(location, elastic=elastic) as run:
        lanes = stepwell.torch.Lanes(run, model, batches, LANES)
        run.track(model=model, optimizer=optimizer, data=batches)
        for step in run.steps(10**9):
            for lane in lanes:
                lane.backward(loss_of(model, lane.indices))
            optimizer.step()
            note(step, run.ranks, BATCH)


def by_torchft(lighthouse: str, note: Note) -> None:
    model, optimizer = make()

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    stores: Any = torch.distributed
    store = stores.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=PATIENCE),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=RANKS - 1,
        timeout=timedelta(seconds=5),
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id="replica_0",
        heartbeat_interval=timedelta(milliseconds=20),
    )
    # One flat sum is faster than its DDP wrapper, which also raises once a peer has died.
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradients = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), torch.split(gradients, sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    stepper = torchft.Optimizer(manager, optimizer)
    share = BATCH // RANKS
    while True:
        step = manager.current_step()
        stepper.zero_grad(set_to_none=False)
        torch.autograd.backward(loss_of(model, torch.randint(SAMPLES, (share,))))
        manager.allreduce(gradients).wait()
        stepper.step()
        if manager.current_step() == step + 1:
            note(step, manager.num_participants(), manager.num_participants() * share)


def serve(client: socket.socket) -> None:
    request, streams, *_ = socket.recv_fds(client, 1 << 20, 2)
    (kind, log, where), environment = json.loads(request)
    os.environ.update(environment)
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
    threading.Thread(target=lambda: (client.recv(1), os._exit(1)), daemon=True).start()
    lines = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(*numbers: int) -> None:
        os.write(lines, (json.dumps([time.monotonic(), os.getpid(), *numbers]) + "\n").encode())

    if kind == "lighthouse":
        lighthouse = torchft._torchft.LighthouseServer(where, RANKS - 1, 1000, 5, SILENCE_MS)
        while lighthouse:
            signal.pause()
    elif kind == "torchft":
        by_torchft(where, note)
    else:
        by_lanes(where, kind == "elastic", note)


torch.set_num_threads(1)
torch.set_flush_denormal(True)
INPUTS, LABELS = torch.randn(SAMPLES, 784), torch.randint(10, (SAMPLES,))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
    listener.bind(sys.argv[1])
    listener.listen()
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as caller:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                serve(caller)
