"""Trains with PyTorch's DCP, goes on in a stepwell run, and leaves for DCP again.

python move_in_and_out.py FOLDER
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import stepwell
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

folder = Path(sys.argv[1])


def build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: Iterable[int]) -> None:
    for step in steps:
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


# The project so far.
model, optimizer = build()
train(model, optimizer, range(10))
weights, moments = get_state_dict(model, optimizer)
save({"model": weights, "optim": moments}, checkpoint_id=folder / "before")

# Moving in.
model, optimizer = build()
with stepwell.Run(folder / "run", start_from=stepwell.Import(folder / "before", step=10)) as run:
    run.track(model=model, optimizer=optimizer)
    train(model, optimizer, run.steps(20))

# Moving out.
stepwell.open(folder / "run").export(folder / "after", format="dcp", overwrite=True)

model, optimizer = build()
weights, moments = get_state_dict(model, optimizer)
load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "after")
set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
train(model, optimizer, range(20, 30))

unbroken, optimizer = build()
train(unbroken, optimizer, range(30))
print("the same bits:", all(map(torch.equal, model.parameters(), unbroken.parameters())))
