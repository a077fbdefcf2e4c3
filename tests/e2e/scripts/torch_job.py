"""torch_job.py ACTION:KIND:RUN...: the jobs of test_pytorch.py, one after another in one process.

Each rank appends what it finds to results-RANK.
"""

import functools
import hashlib
import os
import random
import signal
import sys

import numpy as np
import stepwell
import stepwell.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STEPS, SAVED, KILLED = 12, 6, 8


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.norm = norm(8)
        self.hidden = nn.Linear(8, 8)
        self.narrow = nn.Linear(8, 1)  # some ranks' shards of it are empty
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        noise = 1 + (random.random() + np.random.random()) / 10
        values = F.dropout(self.hidden(self.norm(self.embed(tokens))), 0.3) * noise
        return self.head(values + self.narrow(values))


def make_model(kind):
    torch.manual_seed(0)
    model = Net(nn.LayerNorm if "lanes" in kind else nn.BatchNorm1d)
    if kind in ("ddp", "steady-ddp", "zero"):
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=kind != "ddp")
    if kind in ("fsdp", "hsdp"):
        from torch.distributed.fsdp import fully_shard

        shape = (dist.get_world_size(), 1)[: 1 + (kind == "hsdp")]
        names = ("replicate", "shard")[-len(shape) :]
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model.hidden, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def make_optimizer(kind, model):
    if kind != "zero":
        return torch.optim.AdamW(model.parameters(), 0.01)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)


def whole_state(optimizer):
    if not hasattr(optimizer, "consolidate_state_dict"):
        return optimizer.state_dict()["state"]
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            state = optimizer.state_dict()["state"]
    return state


def digest(model, optimizer, buffers=True):
    state = whole_state(optimizer)
    tensors = [*model.parameters(), *(model.buffers() if buffers else ())]
    tensors += [state[number][key] for number in sorted(state) for key in sorted(state[number])]
    whole = (one.full_tensor() if hasattr(one, "full_tensor") else one for one in tensors)
    return hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in whole)).hexdigest()


def train(kind, location, note, before_step=lambda run, step: None, **options):
    """Notes the digests of the whole state at step SAVED and at the end."""
    model = make_model(kind)
    optimizer = make_optimizer(kind, model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9])
    tokens = torch.arange(108) % 11
    with stepwell.Run(location, every=SAVED, **options) as run:
        # A resumed process draws other numbers, unless its generators are restored.
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(run.rank)
        # By lanes, an epoch's last batch has fewer samples than there are lanes.
        batches = stepwell.Batches(len(tokens), batch=26 if "lanes" in kind else 24, seed=1)
        lanes, shared = None, optimizer if kind == "shared-lanes" else None
        if "lanes" in kind:
            lanes = stepwell.torch.Lanes(run, model, batches, count=7, shared_optimizer=shared)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, data=batches)

        def loss(indices):
            return F.cross_entropy(model(tokens[indices]), (tokens[indices] * 3 + 1) % 11)

        for step in run.steps(STEPS):
            if step == SAVED:
                note("saved", digest(model, optimizer, buffers=False))
            before_step(run, step)
            if lanes:
                for lane in lanes:
                    lane.backward(loss(lane.indices))
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            else:
                optimizer.zero_grad()
                loss(next(batches)).backward()
            optimizer.step()
            scheduler.step()
    note("end", digest(model, optimizer) + (lanes.loss.hex() if lanes else ""))


def note_result(location, what, value):
    with open(f"results-{dist.get_rank()}", "a") as results:
        print(location, what, value, file=results)


def run_all(jobs):
    for number, job in enumerate(jobs):
        action, kind, location = job.split(":")
        note = functools.partial(note_result, location)

        # The later jobs run inside this one's step, so that one kill ends them all.
        def kill(run, step, rest=jobs[number + 1 :]):
            if step == KILLED:
                run.wait()
                run_all(rest)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

        def fail(run, step):
            run.wait()
            if (run.rank, step) == (1, KILLED):
                raise KeyError("lost")

        before_step = {"kill": kill, "fail": fail}.get(action, lambda *_: None)
        train(kind, location, note, before_step, start_from=SAVED if action == "repeat" else None)


if __name__ == "__main__":
    if sys.argv[1] == "--own-setup":
        stepwell.Run("never-started").finish()  # before torch.distributed exists
        dist.init_process_group("gloo")
        del sys.argv[1]
    else:
        stepwell.torch.init_process_group()
    run_all(sys.argv[1:])
    with open("/proc/self/maps") as maps:
        print("MPI loaded:", "libmpi" in maps.read())
    dist.destroy_process_group()
