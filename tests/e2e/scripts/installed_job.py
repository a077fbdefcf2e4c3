"""A PyTorch job on two ranks whose rank 1 is killed once. It checks its last weights."""

import os
import signal
import sys

import stepwell
import stepwell.torch
import torch

STEPS, KILLED_AT = 9, 5


def new_training():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def train(step):
        generator = torch.Generator().manual_seed(2 * step + torch.distributed.get_rank())
        optimizer.zero_grad()
        parallel(torch.randn(4, 8, generator=generator)).square().mean().backward()
        optimizer.step()

    return model, optimizer, train


assert stepwell.__file__.startswith(sys.prefix)
stepwell.torch.init_process_group("gloo")
model, optimizer, train = new_training()
with stepwell.Run("torch-run", every=3) as run:
    run.track(model=model, optimizer=optimizer)
    first = run.restore()
    for step in run.steps(STEPS):
        train(step)
        if first == 0 and step == KILLED_AT - 1:
            run.wait()
        if first == 0 and step == KILLED_AT and run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

undisturbed, _, train = new_training()
for step in range(STEPS):
    train(step)
assert torch.equal(model.weight, undisturbed.weight)
print(f"resumed from step {first} to the same weights\n", end="", flush=True)
torch.distributed.destroy_process_group()
