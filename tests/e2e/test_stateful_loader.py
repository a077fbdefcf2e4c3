"""A resumed job draws the same samples and random numbers from torchdata's loader."""

import random

import pytest
import stepwell as sw
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES, STEPS = range(9), 8


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(SAMPLES, len(SAMPLES)))


OPTIONS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "sampler without state": lambda: {"sampler": WeightedRandomSampler([1] * 9, 9)},
    "set_epoch": lambda: {"sampler": DistributedSampler(SAMPLES, 1, 0)},
    "iterable": lambda: {"dataset": Shuffled()},
    "workers": lambda: {"shuffle": True, "num_workers": 1},
}


def draws(location, kind, totals, early):
    seen = []
    for total in totals:
        torch.manual_seed(len(seen))
        random.seed(len(seen))
        loader = StatefulDataLoader(**{"dataset": SAMPLES, "batch_size": 3, **OPTIONS[kind]()})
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
    [*((kind, False) for kind in OPTIONS), ("own generator", True), ("workers", True)],
)
def test_a_resumed_loader_goes_on_as_an_unbroken_one(tmp_path, kind, early):
    resumed = draws(tmp_path / "a", kind, [1, 3, 5, STEPS], early)
    assert resumed == draws(tmp_path / "b", kind, [STEPS], early)
    assert resumed[0][0] != resumed[3][0], "the epochs are shuffled"
