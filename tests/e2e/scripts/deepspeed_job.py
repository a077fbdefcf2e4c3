"""Prints what becomes of tracking each of DeepSpeed's objects, at each stage of ZeRO."""

import sys

import deepspeed
import stepwell
import torch

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
for stage in range(4):
    module = torch.nn.Linear(8, 8)
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine, optimizer, *_ = deepspeed.initialize(
        model=module,
        optimizer=torch.optim.AdamW(module.parameters()),
        config={"train_batch_size": 1, "zero_optimization": {"stage": stage, **buckets}},
    )
    for name, value in {"module": module, "engine": engine, "optimizer": optimizer}.items():
        try:
            with stepwell.Run(f"{name}{stage}") as run:
                run.track(**{name: value})
                run.restore()
            print("outcome", stage, name, "taken")
        except stepwell.InvalidError as error:
            print("outcome", stage, name, "refused" if "DeepSpeed" in str(error) else error)
