"""Fits a small network with Accelerate: with DDP, FSDP2 or DeepSpeed, as that is configured.

accelerate launch --num_processes 2 accelerate_loop.py runs/fit
stepwell launch -n 4 -- python accelerate_loop.py runs/fit --epochs 20
"""

import argparse

import stepwell
import stepwell.torch
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

stepwell.torch.init_process_group()  # for launchers that Accelerate does not know
ranks = torch.distributed.get_world_size()
# A step takes 64 samples on 1, 2, 4 or 8 ranks.
accelerator = Accelerator(gradient_accumulation_steps=max(8 // ranks, 1))

torch.manual_seed(0)
points = torch.randn(1024, 4)
data = DataLoader(TensorDataset(points, points.sum(1, keepdim=True)), batch_size=8, shuffle=True)
network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
adam = torch.optim.AdamW(network.parameters(), lr=0.03)
decay = torch.optim.lr_scheduler.ExponentialLR(adam, 0.99)
model, optimizer, loader, scheduler = accelerator.prepare(network, adam, data, decay)

with stepwell.Run(args.run, every="10 min") as run:
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    run.track(loader=loader, accelerator=accelerator)
    run.restore()
    for epoch in range(loader.iteration, args.epochs):
        for inputs, targets in loader:  # goes on in mid-epoch
            with accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                run.end_step()
                if run.step % 8 == 0:
                    accelerator.print(f"epoch {epoch}, step {run.step}: loss {loss.item():.4f}")
accelerator.end_training()
