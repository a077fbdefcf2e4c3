"""Trains under DDP without end. Rank 1 takes three times as long for its batch."""

import sys
import time

import stepwell
import stepwell.torch
import torch

stepwell.torch.init_process_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with stepwell.Run(sys.argv[1], every=100) as run:
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(10**9):
        time.sleep(0.09 if run.rank == 1 else 0.03)
        optimizer.zero_grad()
        model(torch.ones(2, 8)).square().mean().backward()
        optimizer.step()
