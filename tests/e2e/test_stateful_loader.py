"""A resumed job draws the same samples and random numbers from torchdata's loader."""

import random

import pytest
import stepwell as sw
import torch
from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES, STEPS = range(9), 8


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(SAMPLES, len(SAMPLES)))


class Eager:
    def __init__(self, generator=random):
        self.shuffled = generator.sample

    def __iter__(self):
        return iter(self.shuffled(SAMPLES, len(SAMPLES)))


def weighted():
    return WeightedRandomSampler([1] * 9, 9)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
OPTIONS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "sampler without state": lambda: {"sampler": weighted()},
    "persistent": lambda: {"sampler": weighted(), **PERSISTENT},
    "eager sampler": lambda: {"sampler": Eager()},
    "batch sampler": lambda: {"batch_size": 1, "batch_sampler": BatchSampler(weighted(), 3, False)},
    "set_epoch": lambda: {"sampler": DistributedSampler(SAMPLES, 1, 0)},
    "iterable": lambda: {"dataset": Shuffled()},
    "workers": lambda: {"shuffle": True, "num_workers": 1},
}


def draws(location, options, totals, early):
    seen = []
    for total in totals:
        torch.manual_seed(len(seen))
        random.seed(len(seen))
        loader = StatefulDataLoader(**{"dataset": SAMPLES, "batch_size": 3, **options()})
        batches, place = iter(loader) if early else None, {"epoch": 0}
        with sw.Run(location, every=None) as run:
            run.track(model=place, data=sw.PerRank(loader))
            for _ in run.steps(total):
                while batches is None or (batch := next(batches, None)) is None:
                    place["epoch"] += batches is not None
                    getattr(loader.sampler, "set_epoch", int)(place["epoch"])
                    batches = iter(loader)
                seen.append((batch.tolist(), torch.rand(1).item(), random.random()))
    return seen


@pytest.mark.parametrize(
    ("kind", "early"),
    [(kind, False) for kind in OPTIONS]
    + [
        (kind, True)
        for kind in ("own generator", "workers", "sampler without state", "batch sampler")
    ],
)
def test_a_resumed_loader_goes_on_as_an_unbroken_one(tmp_path, capfd, kind, early):
    resumed = draws(tmp_path / "a", OPTIONS[kind], [1, 3, 5, STEPS], early)
    assert resumed == draws(tmp_path / "b", OPTIONS[kind], [STEPS], early)
    assert resumed[0][0] != resumed[3][0], "the epochs are shuffled"
    assert "another order" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "early"),
    [
        (OPTIONS["persistent"], True),
        (OPTIONS["eager sampler"], True),
        (lambda: {"sampler": Eager(random.Random(random.random()))}, False),
    ],
)
def test_an_order_that_cannot_be_drawn_again_is_warned_of(tmp_path, capfd, options, early):
    draws(tmp_path, options, [1, STEPS], early)
    assert capfd.readouterr().err.count("another order") == 1
