"""Drawn meshes, placements, stages and shapes: what is saved and restored is `full_tensor()`."""

import functools
import math
import random

import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from support.torch_ranks import on_ranks
from support.torch_state import assert_same_bits
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

RATES = (0.1, 0.02, 0.003)


def draw_model(seed):
    """By name: the shape, the type and the learning rate, which no layout changes."""
    draw = random.Random(seed)
    return {
        f"w{number}": (
            draw.choices([1, 2, 3, 5, 6, 7, 12, 13], k=draw.choice([0, 1, 1, 2, 2, 3])),
            draw.choice([torch.float32, torch.bfloat16]),
            draw.choice(RATES),
        )
        for number in range(8)
    }


@functools.cache
def meshes():
    """Of all ranks, slices of those, and meshes that leave ranks out."""
    count = dist.get_world_size()
    shapes = {3: [(3,), (1, 3)], 4: [(2, 2), (4,)], 6: [(2, 3), (3, 2)], 8: [(2, 2, 2), (2, 4)]}
    full = [
        DeviceMesh(
            "cpu", torch.arange(count).view(shape), mesh_dim_names=("a", "b", "c")[: len(shape)]
        )
        for shape in shapes[count]
    ]
    some = [[count - 1], [0, 2]] + [[[1, 2], [3, 4]]] * (count > 4)
    return [*full, *full, full[0]["a"], *(DeviceMesh("cpu", ranks) for ranks in some)]


def draw_placements(draw, mesh, shape):
    if not shape:
        return [Replicate()] * mesh.ndim
    dim = draw.randrange(len(shape))
    kind = draw.choice(["plain", "plain", "order", "strided"])
    placements = [
        draw.choice([Replicate(), Shard(dim), Shard(draw.randrange(len(shape)))])
        for _ in range(mesh.ndim)
    ]
    if kind == "order" and mesh.ndim > 1:  # as FSDP over tensor parallelism
        first = _StridedShard(dim, split_factor=mesh.size(mesh.ndim - 1))
        return [first, *[Replicate()] * (mesh.ndim - 2), Shard(dim)]
    if kind == "strided":  # several boxes, as of fused weights
        rest = [Replicate() if one == Shard(dim) else one for one in placements[1:]]
        return [_StridedShard(dim, split_factor=draw.choice([2, 3, 5])), *rest]
    return placements


def place(tensor, mesh, placements):
    if mesh is None:
        return tensor
    if mesh.get_coordinate() is None:
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    local, axes = tensor, list(enumerate(placements))
    if type(placements[0]) is _StridedShard and placements[-1] == Shard(placements[0].dim):
        axes = [axes[-1], (0, placements[-1])]  # as FSDP and full_tensor() take it
    for axis, placement in axes:
        if not placement.is_replicate():
            pieces, _ = placement._split_tensor(local, mesh.size(axis), with_padding=False)
            local = pieces[mesh.get_coordinate()[axis]]
    return DTensor.from_local(
        local.clone(), mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


class Job:
    """The model of `seed` in the layout of `layout`, or whole if that is None."""

    def __init__(self, seed, layout):
        self.draw, self.model = random.Random(layout), draw_model(seed)
        self.staged = layout is not None and self.draw.random() < 0.6
        self.stages = [torch.nn.ParameterDict() for _ in range(1 + self.staged)]
        self.places, values = {}, torch.Generator().manual_seed(self.draw.getrandbits(32))
        for name, (shape, dtype, _) in self.model.items():
            whole = torch.randn(shape, generator=values).to(dtype)
            stage = self.draw.choice(self.stages)
            mesh, placements, here = (None, None, True) if layout is None else self.locate(shape)
            if here or not self.staged:
                self.places[name] = mesh, placements
                stage[name] = torch.nn.Parameter(place(whole, mesh, placements))
        self.stages = [stage for stage in self.stages if stage]
        self.optimizers = [torch.optim.Adam(self.groups(stage)) for stage in self.stages]
        self.schedulers = [
            torch.optim.lr_scheduler.LambdaLR(one, lambda step: 0.5**step)
            for one in self.optimizers
        ]

    def locate(self, shape):
        if mesh := self.draw.choice([None, *meshes()]):
            return mesh, draw_placements(self.draw, mesh, shape), mesh.get_coordinate() is not None
        holders = self.draw.sample(range(dist.get_world_size()), self.draw.choice([1, 2]))
        return None, None, dist.get_rank() in holders

    def groups(self, stage):
        rates = RATES[:: -1 if self.staged and dist.get_rank() % 2 else 1]
        groups = [
            {"params": [p for n, p in stage.items() if self.model[n][2] == rate], "lr": rate}
            for rate in rates
        ]
        return [group for group in groups if group["params"]]

    def objects(self):
        parts = {"model": self.stages, "optimizer": self.optimizers, "scheduler": self.schedulers}
        return {name: sw.Subset(*one) if self.staged else one[0] for name, one in parts.items()}

    def step(self):
        for stage, optimizer, scheduler in zip(
            self.stages, self.optimizers, self.schedulers, strict=True
        ):
            for name, weight in stage.items():
                values = torch.Generator().manual_seed(int(name[1:]))
                gradient = torch.randn(weight.shape, generator=values).to(weight.dtype)
                weight.grad = place(gradient, *self.places[name])
            optimizer.step()
            scheduler.step()

    def state(self):
        """By name, of what this rank holds."""
        found = {}
        for stage, optimizer, scheduler in zip(
            self.stages, self.optimizers, self.schedulers, strict=True
        ):
            names = {id(weight): name for name, weight in stage.items()}
            for index, group in enumerate(optimizer.param_groups):
                rates = group["lr"], scheduler.base_lrs[index], scheduler.get_last_lr()[index]
                for weight in group["params"]:
                    own = {"weight": weight.detach(), **optimizer.state[weight]}
                    found[names[id(weight)]] = own | {"rates": (*rates, scheduler.last_epoch)}
        # All ranks of a mesh gather its tensors in one order.
        return {
            name: {key: whole_of(value) for key, value in sorted(found[name].items())}
            for name in sorted(found)
            if self.places[name][0] is None or self.places[name][0].get_coordinate() is not None
        }


def whole_of(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def save(folder, seeds):
    for seed in seeds:
        job = Job(seed, f"save {seed}")
        with sw.Run(folder / f"run-{seed}") as run:
            run.track(**job.objects())
            for _ in run.steps(1):
                job.step()
        torch.save(job.state(), folder / f"state-{seed}-{dist.get_rank()}.pt")


def saved_state(folder, seed):
    states = [torch.load(file) for file in folder.glob(f"state-{seed}-*.pt")]
    return {name: one for state in states for name, one in state.items()}


def resume(folder, seeds, layout):
    for seed in seeds:
        print(f"seed {seed}, layout '{layout} {seed}'")
        job, expected = Job(seed, f"{layout} {seed}"), saved_state(folder, seed)
        for stage in job.stages:
            for weight in stage.values():
                getattr(weight, "_local_tensor", weight).detach().fill_(math.pi)
        with sw.Run(folder / f"run-{seed}") as run:
            run.track(**job.objects())
            assert run.restore() == 1
        state = job.state()
        assert_same_bits(state, {name: expected[name] for name in state})


def save_and_resume(folder, seeds):
    # full_tensor() fails on a strided shard that is cut again, so this is compared with its source.
    mesh, source = meshes()[0], torch.arange(47.0)
    twice = [_StridedShard(0, split_factor=5), *[Shard(0)] * (mesh.ndim - 1)]
    with sw.Run(folder / "twice") as run:
        run.track(twice=distribute_tensor(source, mesh, twice, src_data_rank=None))
        run.save(1)
    assert torch.equal(sw.open(folder / "twice").latest().read("twice"), source)

    save(folder, seeds)
    dist.barrier()
    resume(folder, seeds[::3], "save")
    resume(folder, seeds, "other")


@pytest.mark.parametrize(
    ("savers", "resumers", "seeds"),
    [
        (4, 3, range(10)),
        pytest.param(6, 4, range(100, 120), marks=pytest.mark.long),
        pytest.param(8, 6, range(200, 215), marks=pytest.mark.long),
        pytest.param(3, 8, range(300, 315), marks=pytest.mark.long),
    ],
)
def test_any_layout_resumes_in_any_other(tmp_path, savers, resumers, seeds):
    on_ranks(savers, save_and_resume, tmp_path, seeds)
    on_ranks(resumers, resume, tmp_path, seeds, "resized")
    for seed in seeds:
        plain, expected = Job(seed, None), saved_state(tmp_path, seed)
        with sw.open(tmp_path / f"run-{seed}").latest() as checkpoint:
            checkpoint.load(**plain.objects())
            weights = checkpoint.read()
        assert_same_bits(plain.state(), expected)
        assert_same_bits(dict(weights), {name: one["weight"] for name, one in expected.items()})
