"""Trains by lanes until a file appears, and prints a digest. Usage: RUN UNTIL [STEPS|MODE]"""

import hashlib
import os
import sys
import time
from pathlib import Path

import stepwell
import stepwell.torch
import torch

location, until, mode = [*sys.argv[1:], ""][:3]
if mode == "collectives":
    stepwell.torch.init_process_group("gloo")
torch.manual_seed(0)
inputs, labels = torch.randn(96, 8), torch.randint(3, (96,))
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 3))
model.register_buffer("scale", torch.ones(1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
batches = stepwell.Batches(96, 24, seed=1)
with stepwell.Run(location, every=5, elastic=not mode.isdigit(), overlap=True) as run:
    lanes = stepwell.torch.Lanes(run, model, batches, 6, audit=os.environ.get("AUDIT"))
    run.track(model=model, optimizer=optimizer, schedule=schedule, data=batches)
    if run.rank == 0:
        run.set_side_file("notes.txt", "rank 0's")
    try:
        for _ in run.steps(int(mode) if mode.isdigit() else 10**9):
            for lane in lanes:
                outputs = model(inputs[lane.indices])
                lane.backward(torch.nn.functional.cross_entropy(outputs, labels[lane.indices]))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            run.log(loss=lanes.loss)
            time.sleep(0 if mode.isdigit() else 0.05)  # or the undisturbed job has much to do
            if Path(until).exists():
                run.request_stop()
    finally:
        weights = b"".join(one.detach().numpy().tobytes() for one in model.parameters())
        sys.stdout.write(f"{run.step} {hashlib.sha256(weights).hexdigest()}\n")
