"""memory_job.py KIND RUN STEP: a job with `in_memory`, whose first start loses a rank at STEP."""

import os
import signal
import sys

import stepwell.torch
import torch.distributed as dist
import torch_job

kind, location, killed = sys.argv[1:]
stepwell.torch.init_process_group()


def die():
    if dist.get_rank() == 1 and os.environ["STEPWELL_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def note(what, digest):
    if what == "end" and dist.get_rank() == 0:
        print("digest", digest)


if kind == "trainer":
    import trainer_job

    trainer = trainer_job.new_trainer(
        location,
        trainer_job.AtStep(int(killed), die),
        run_options={"in_memory": 1},
        save_strategy="no",
        gradient_accumulation_steps=1,
    )
    trainer.train()
    note("end", torch_job.digest(trainer.model, trainer.optimizer))
else:
    torch_job.train(
        kind,
        location,
        note,
        lambda _, step: step == int(killed) and die(),
        in_memory=1,
        overlap=True,
    )
dist.destroy_process_group()
