"""Which samples each step trains on."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _core, _group, _workers
from ._errors import InvalidError
from ._options import whole

Indices: TypeAlias = NDArray[np.int64]

_ORDER_OPTIONS = frozenset(
    {"batch_sampler", "batch_size", "drop_last", "in_order", "sampler", "shuffle"}
)


def checked_share(share: tuple[int, int] | None) -> tuple[int, int] | None:
    if share is None:
        return None
    if not isinstance(share, tuple | list) or len(share) != 2:
        raise InvalidError(f"share must be a pair (index, count), not {share!r}")
    count = whole("a share's count", share[1], 1)
    return whole("a share's index", share[0], 0, count - 1), count


class Batches:
    """Shuffled batches of sample numbers without end, reshuffled every epoch.

    `batch` counts all ranks together, and `next` gives this rank's share. The position is a number
    of batches, so it holds at any rank count. `share=(index, count)` replaces the rank and the
    rank count, where only some ranks are to get different data.
    """

    def __init__(
        self,
        samples: int,
        batch: int,
        seed: int = 0,
        *,
        drop_last: bool = False,
        share: tuple[int, int] | None = None,
    ) -> None:
        self.samples = whole("the number of samples", samples, 1, 2**32 - 1)
        self.batch = whole("batch", batch, 1)
        self.seed = whole("seed", seed, 0, 2**64 - 1)
        self.drop_last = bool(drop_last)
        self.position = 0
        if drop_last and self.batch > self.samples:
            raise InvalidError(f"drop_last leaves no batch of {batch} in {samples} samples")
        self._share = checked_share(share)
        self._shuffled = (-1, b"")  # an epoch and its order

    @property
    def per_epoch(self) -> int:
        """How many batches an epoch has."""
        return self.samples // self.batch if self.drop_last else -(-self.samples // self.batch)

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return self.position // self.per_epoch

    def __iter__(self) -> "Batches":
        # It would draw ahead, and a resumed job would skip what it had drawn.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data."):
            raise InvalidError(
                "a DataLoader reads ahead, so the saved position would be wrong; use "
                "batches.loader(dataset, num_workers=...) in its place"
            )
        return self

    def __next__(self) -> Indices:
        indices = self._own_at(self.position)
        self.position += 1
        return indices

    def loader(self, dataset: Any, **options: Any) -> Iterator[Any]:
        """The batches of a PyTorch DataLoader with these options.

        Its workers start at the first `next`. The position counts only what has been returned.
        """
        import torch

        if chosen := sorted(_ORDER_OPTIONS.intersection(options)):
            raise InvalidError(
                f"Batches chooses the samples and their order; leave {', '.join(chosen)} out of "
                "the options of loader()"
            )
        first = functools.partial(
            _workers.start_worker, _workers.stop_signals, options.pop("worker_init_fn", None)
        )
        while True:
            position = self.position
            # Without a generator of its own, starting would draw from the global one. It seeds the
            # workers, and those of two ranks must not augment their samples alike.
            entropy = np.random.SeedSequence([self.seed, position, self._own_share()[0]])
            generator = torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))
            loader = torch.utils.data.DataLoader(
                dataset,
                batch_sampler=self._own_from(position),
                worker_init_fn=first,
                **{"generator": generator, **options},
            )
            batches = _workers.started(loader)
            # A restore moves the position.
            while self.position == position:
                batch = next(batches)
                self.position = position = position + 1
                yield batch

    def state_dict(self) -> dict[str, int]:
        names = ("samples", "batch", "seed", "drop_last", "position")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]

    def _whole_at(self, position: int) -> Indices:
        epoch, number = divmod(position, self.per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, _core.epoch_order(self.samples, self.seed, epoch)
        order = np.frombuffer(self._shuffled[1], np.uint32)
        return order[number * self.batch : (number + 1) * self.batch].astype(np.int64)

    def _own_share(self) -> tuple[int, int]:
        if self._share is None:
            if _group.is_undecided():
                return 0, 1
            group = _group.world()
            self._share = group.rank, group.size
        return self._share

    def _own_at(self, position: int) -> Indices:
        index, count = self._own_share()
        indices = self._whole_at(position)
        # The mean loss of no samples is NaN, so a rank with none repeats another's.
        own = cut(indices, index, count)
        return own if len(own) else indices[[index % len(indices)]]

    def _own_from(self, position: int) -> Iterator[list[int]]:
        while True:
            yield self._own_at(position).tolist()
            position += 1


def cut(indices: Indices, index: int, count: int) -> Indices:
    return indices[len(indices) * index // count : len(indices) * (index + 1) // count]
