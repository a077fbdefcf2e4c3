"""Training loops by lanes, and the same loops in plain PyTorch."""

import hashlib

import stepwell as sw
import torch
import torch.nn.functional as F
from stepwell.torch import Lanes
from torch import nn
from torch.utils.checkpoint import checkpoint

# An epoch's second batch has fewer samples than there are lanes.
SAMPLES, BATCH, STEPS = 29, 26, 4


class Odd(nn.Module):
    """Parameters of every awkward kind."""

    def __init__(self, width):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.embed = nn.Embedding(11, 8)
        self.sparse = nn.Embedding(11, 8, sparse=True)
        self.convolve = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.sometimes = nn.Linear(8, 8)
        self.low = nn.Linear(8, 8, dtype=torch.bfloat16)
        self.up = nn.Linear(8, width)
        self.twice = nn.Linear(width, width)
        self.down = nn.Linear(width, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, indices, call=lambda module, values: module(values)):
        tokens = torch.as_tensor(indices) % 11
        values = F.dropout(self.embed(tokens) + self.sparse(tokens), 0.2)
        values = self.frozen(values) + self.convolve(values.view(-1, 2, 2, 2)).mean() * self.scalar
        if 3 in tokens:
            values = self.sometimes(values)
        values = self.up(values + self.low(values.bfloat16()))
        values = call(self.twice, call(self.twice, values).tanh())
        return F.cross_entropy(self.head(self.down(values)), (tokens * 3 + 1) % 11)


def plain(model, lane, step):
    lane.backward(model(lane.indices))


def autocast(model, lane, step):
    with torch.autocast("cpu", torch.bfloat16):
        plain(model, lane, step)


def checkpointed(model, lane, step):
    def call(module, values):
        return checkpoint(module, values, use_reentrant=step != 1)

    lane.backward(model(lane.indices, call))


def two_losses(model, lane, step):
    lane.backward(model(lane.indices))
    lane.backward(model(lane.indices + 1) / 3)


def own_backward(model, lane, step):
    model(lane.indices).backward()
    model.zero_grad()
    model(lane.indices + 1).backward()
    model.up.bias.grad = torch.full_like(model.up.bias, lane.index)


def clipped(model, lane, step):
    plain(model, lane, step)
    nn.utils.clip_grad_norm_(model.twice.parameters(), 0.01)


def hooked(model, lane, step):
    def halve(parameter):
        parameter.grad.mul_(0.5)

    weight = model.twice.weight
    with weight.register_hook(torch.sign), weight.register_post_accumulate_grad_hook(halve):
        plain(model, lane, step)


def changed_late(model, lane, step):
    plain(model, lane, step)
    if step == 2:
        model.down.weight.grad.data.mul_(3)


def tokens(model, lane, step):
    lane.backward(model(lane.indices), tokens=int(lane.indices.sum() % 5) + lane.index % 2)


def scaler(model, lane, step):
    with torch.autocast("cpu", torch.float16):
        loss = model(lane.indices)
    lane.backward(loss * (1e30 if (step, lane.index) == (2, 1) else 1))


LOOPS = {
    loop.__name__: loop
    for loop in (
        *(plain, autocast, checkpointed, two_losses, own_backward),
        *(clipped, hooked, changed_late, tokens, scaler),
    )
}


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, fused=True)


class Job:
    def __init__(self, name, width=16, make_optimizer=adamw):
        torch.manual_seed(0)
        self.model = Odd(width)
        self.optimizer = make_optimizer(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled=name == "scaler")
        self.batches = sw.Batches(SAMPLES, BATCH, seed=1)
        self.losses = {}

    def update(self, step, loss):
        self.losses[step] = repr(loss)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()

    def result(self):
        return self.model.state_dict(), self.losses[max(self.losses)], self.scaler.get_scale()


def run_job(job, location, name, count, steps=STEPS, shared=False, run_options=None, **options):
    with sw.Run(location, **(run_options or {})) as run:
        options |= {"scaler": job.scaler, "shared_optimizer": job.optimizer if shared else None}
        lanes = Lanes(run, job.model, job.batches, count, **options)
        run.track(model=job.model, optimizer=job.optimizer, schedule=job.schedule)
        run.track(scaler=job.scaler, data=job.batches)
        for step in run.steps(steps):
            for lane in lanes:
                LOOPS[name](job.model, lane, step)
            job.update(step, lanes.loss)
    return job.result()


def train(location, name, count, width=16, make_optimizer=adamw, **options):
    return run_job(Job(name, width, make_optimizer), location, name, count, **options)


class LaneByHand:
    def __init__(self, index, indices, scaler):
        self.index, self.indices, self.scaler = index, indices, scaler
        self.loss = self.tokens = None

    def backward(self, loss, tokens=None):
        self.scaler.scale(loss).backward()
        self.loss = loss.detach() + (0 if self.loss is None else self.loss)
        self.tokens = tokens


def tree_sum(values):
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return tree_sum(values[:half]) + tree_sum(values[half:])


def job_by_hand(name, count, width=16, make_optimizer=adamw, threads=1):
    """What release 787b0d4 computes, and tokens and a scaler besides."""
    torch.set_num_threads(threads)
    job = Job(name, width, make_optimizer)
    parameters, batches = list(job.model.parameters()), sw.Batches(SAMPLES, BATCH, 1, share=(0, 1))
    for step, batch in zip(range(STEPS), batches, strict=False):
        rows, used, total = [], set(), 0
        for index in range(count):
            indices = batch[len(batch) * index // count : len(batch) * (index + 1) // count]
            lane = LaneByHand(index, indices, job.scaler)
            job.model.zero_grad()
            if len(indices):
                digest = hashlib.sha256(f"1 {step} {index}".encode()).digest()
                torch.manual_seed(int.from_bytes(digest[:8]))
                LOOPS[name](job.model, lane, step)
            used |= {one for one in parameters if one.grad is not None}
            loss = (
                torch.tensor(torch.nan if len(indices) else 0) if lane.loss is None else lane.loss
            )
            row = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
            weight = len(indices) / len(batch) if lane.tokens is None else lane.tokens
            rows.append([value.float() * weight for value in (loss, *row)])
            total += lane.tokens or 0
        loss, *sums = (tree_sum(column) / (total or 1) for column in zip(*rows, strict=True))
        for one, gradient in zip(parameters, sums, strict=True):
            one.grad = torch.empty_like(one).copy_(gradient) if one in used else None
        job.update(step, loss.item())
    return job


def by_hand(*arguments, **options):
    return job_by_hand(*arguments, **options).result()


def assert_bits(found, expected, what=""):
    if isinstance(found, tuple):
        assert found[1:] == expected[1:], (what, found[1:], expected[1:])
        found, expected = found[0], expected[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")
