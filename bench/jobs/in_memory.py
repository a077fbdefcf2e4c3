"""12M parameters with Adam under FSDP2, and snapshots into memory.

Usage: stepwell launch -n 2 -- python in_memory.py RUN SAMPLES EVERY STEPS
Each step trains on SAMPLES. Rank 0 prints a line of JSON for each, with the time at which its
update was done.
"""

import json
import os
import sys
import time

import stepwell
import stepwell.torch
import torch
from torch.distributed.fsdp import fully_shard

WIDTH, LAYERS = 1000, 12


def main() -> None:
    location, (samples, every, steps) = sys.argv[1], map(int, sys.argv[2:])
    stepwell.torch.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    mesh = torch.distributed.device_mesh.init_device_mesh(
        "cpu", (torch.distributed.get_world_size(),)
    )
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    inputs = torch.randn(samples, WIDTH)
    with stepwell.Run(location, every=None, in_memory=every) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(steps):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            if run.rank == 0:
                line = {"step": step + 1, "at": time.monotonic(), "pid": os.getpid()}
                print(json.dumps(line), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
