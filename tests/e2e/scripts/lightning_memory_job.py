"""lightning_memory_job.py STRATEGY RUN: a job with `in_memory`, whose first two starts lose a rank,
before and after the first checkpoint. It fails unless it ends with the bits of Lightning alone."""

import os
import sys
from pathlib import Path

import stepwell.torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import test_lightning_resume as jobs  # noqa: E402

strategy, location = sys.argv[1:]
stepwell.torch.init_process_group()
restarts = int(os.environ["STEPWELL_RESTART_COUNT"])


def train(where, net=jobs.Net, **options):
    def callbacks():
        return [jobs.ModelCheckpoint(every_n_train_steps=5, save_last=True)]

    run = {"in_memory": 1}
    net = jobs.fit_in(strategy, where, net, callbacks=callbacks, run=run, epochs=4, **options)
    return jobs.weights(net)


def die():
    if os.environ["RANK"] == "1":
        jobs.wait_until(lambda: restarts == 0 or jobs.steps_of(location))
        jobs.kill_this_process()


if restarts < 2:
    train(location, lambda: jobs.Net(at_step={(2, 8)[restarts]: die}), seed=restarts)
train(location, seed=2, max_steps=7)  # which memory has done, so there is only a save to make
jobs.assert_same_bits(train(location, seed=3), train(None))
