"""Streaming data whose place holds at any rank count."""

import dataclasses
import operator
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType
from typing import Any, Self

from . import _core, _group
from ._batches import checked_share
from ._errors import InvalidError, UnsupportedError
from ._options import whole
from ._streams_order import Batching, Progress
from ._streams_shards import Place, Source, own_generators

_END = object()
_SAMPLES = Batching(1, operator.itemgetter(0))

# By package: what reads ahead of the training loop, or deals samples to ranks once more.
_OWN_LOOP = "give it the dataset itself, or write the loop with stepwell.Run"
_AS_ONLY_LOADER = "make streams.loader(...) the only training loader, with stepwell's CheckpointIO"
_LOOPS = {
    "accelerate": ("Accelerate's loader", "loop over streams.loader(...) itself"),
    "datasets": ("a Hugging Face dataset", _OWN_LOOP),
    "lightning": ("Lightning by itself", _AS_ONLY_LOADER),
    "pytorch_lightning": ("pytorch_lightning", _OWN_LOOP),
    "keras": ("Keras", _OWN_LOOP),
}
_USE_LOADER = (
    "a DataLoader cannot tell Streams which samples have been trained on; use "
    "streams.loader(batch_size=..., num_workers=..., collate_fn=...) in its place, or make it the "
    "train_dataset of stepwell.transformers.Trainer"
)


def _refuse_other_readers(caller: FrameType) -> None:
    module = caller.f_globals.get("__name__", "")
    if module.startswith(("torch.utils.data.", "torchdata.")):
        raise InvalidError(_USE_LOADER)
    if reader := _LOOPS.get(module.partition(".")[0]):
        raise UnsupportedError(
            f"{reader[0]} cannot read stepwell.Streams, as it reads ahead and the saved place "
            f"would be wrong; {reader[1]}"
        )


class Reading:
    """A rank's way through its shards, which all iterators of one Streams share."""

    def __init__(
        self,
        source: Source,
        count: int,
        epochs: int | None,
        interleave: int,
        share: tuple[int, int] | None,
    ) -> None:
        self.source, self.count, self.epochs, self.interleave = source, count, epochs, interleave
        self.given_share = share
        self.share = (0, 1)
        self.progress = Progress({})
        self.start = Progress({})  # where a run or a checkpoint has left it
        self.restores = 0
        self.taken, self.has_ended = 0, False  # since the last of those
        self._owner: tuple[int, int] | None = None  # the process and thread of the run
        self._group: _core.Group | None = None
        self._open: tuple[Batching, Generator[Any, None, None]] | None = None

    def shards_of(self, index: int, shares: int) -> range:
        return range(self.count * index // shares, self.count * (index + 1) // shares)

    def begin(self, rank: int, ranks: int) -> None:
        """Takes back what has been read since `start`."""
        self.close()
        self.share = self.given_share or (rank, ranks)
        if self.count < self.share[1]:
            raise InvalidError(
                f"the Streams has {self.count} shards for {self.share[1]} ranks that read "
                f"different data, and each needs one; use at most {self.count}, or give a new run "
                "a larger count"
            )
        places = {one: self.start.places.get(one, Place()) for one in self.shards_of(*self.share)}
        self.progress = Progress(places, self.start.turn)
        self.restores += 1
        self.taken, self.has_ended = 0, False

    def require_endless(self, reader: str) -> None:
        if self.epochs is not None:
            raise InvalidError(
                f"{reader} cannot go on with a rank whose shards have run dry; give the Streams "
                "epochs=None, and end the training with max_steps"
            )

    def join_run(self, ranks: int) -> None:
        self._owner = os.getpid(), threading.get_ident()
        self._group = _group.world() if ranks > 1 and self.share[1] > 1 else None

    def leave_run(self) -> None:
        self._owner = self._group = None
        self.start = Progress(dict(self.progress.places), self.progress.turn)
        self.close()

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            opened[1].close()

    def next(self, batching: Batching, nothing: Callable[[], Any] | None) -> Any:
        """With `nothing`, ranks end together, and it stands in on those that have run dry."""
        self._check_reader()
        if not self.progress.places:
            group = _core.Group.alone() if self.given_share else _group.world()
            self.begin(group.rank, group.size)
        with own_generators():
            batch = self._next_own(batching)
        self.taken += 1
        if nothing and self._group and self.epochs is not None:
            if self._group.any(batch is not _END):
                return nothing() if batch is _END else batch
        elif batch is _END and self._group and not self.has_ended:
            _core.warn(
                f"rank {self._group.rank} has read all of its shards, and others may have more. "
                "streams.batches() and streams.loader() end on all ranks together"
            )
        if batch is _END:
            self.has_ended = True
            raise StopIteration("the Streams has no more samples")
        return batch

    def _next_own(self, batching: Batching) -> Any:
        try:
            if self._open is None or self._open[0] != batching:
                self.close()
                self._open = batching, self._batches(batching)
            if (batch := next(self._open[1], _END)) is _END:
                self.close()
            return batch
        except BaseException:
            # A generator that has raised would seem to be finished.
            self.close()
            raise

    def _batches(self, batching: Batching) -> Generator[Any, None, None]:
        progress = self.progress
        while self.epochs is None or progress.epoch < self.epochs:
            is_whole = {place[:2] for place in progress.places.values()} == {(progress.epoch, 0)}
            yield from progress.rest_of_epoch(self.source, batching, self.interleave)
            samples = sum(place.length for place in progress.places.values())
            least = batching.size if batching.drop_last else 1
            if self.epochs is None and is_whole and samples < least:
                shards = self.shards_of(*self.share)
                raise InvalidError(
                    f"shards {shards[0]} to {shards[-1]} hold {samples} samples, so with "
                    "epochs=None their rank would never get a batch; use fewer ranks, or spread "
                    "the data over all shards"
                )

    def _check_reader(self) -> None:
        data = sys.modules.get("torch.utils.data")
        if data and data.get_worker_info():
            raise InvalidError(_USE_LOADER)
        if self._owner not in (None, (os.getpid(), threading.get_ident())):
            raise InvalidError(
                "a sample counts as trained on once it is taken from the Streams, so only the "
                "run's own thread may take it; to read ahead, use streams.loader(num_workers=...)"
            )


@dataclasses.dataclass(eq=False)
class _Iterator:
    reading: Reading
    batching: Batching
    nothing: Callable[[], Any] | None
    _restores: int | None = None  # when it first gave something

    def __iter__(self) -> Self:
        _refuse_other_readers(sys._getframe(1))
        return self

    def __next__(self) -> Any:
        if self._restores not in (None, self.reading.restores):
            raise InvalidError(
                "this iterator of a Streams gave data before the restore, which a resumed job "
                "would train on again. Take each batch in the step that trains on it; to look at "
                "one first, use an iterator of its own, as in next(iter(streams))"
            )
        batch = self.reading.next(self.batching, self.nothing)
        self._restores = self.reading.restores
        return batch


class _Iterable:
    def __init__(self, iterator: _Iterator) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        _refuse_other_readers(sys._getframe(1))
        if self._iterator.reading.has_ended:
            self._begun_after_end(
                "the Streams has been read to its end, so this loop gets nothing. For several "
                "epochs, give it epochs=, or call streams.set_epoch(epoch) before each"
            )
        return dataclasses.replace(self._iterator, _restores=None)

    def _begun_after_end(self, problem: str) -> None:
        raise InvalidError(problem)

    def __next__(self) -> Any:
        return next(self._iterator)

    def __len__(self) -> int:
        """It has none, but this is the first that a DataLoader or Lightning asks."""
        _refuse_other_readers(sys._getframe(1))
        raise TypeError("a stepwell.Streams has no length")

    def __bool__(self) -> bool:
        return True


def reading_of(data: object) -> Reading | None:
    """Of a Streams, or of its batches or loader."""
    return data._iterator.reading if isinstance(data, _Iterable) else None


class Batched(_Iterable):
    """The batches of a Streams. Both a loop and `next` go on from its place."""


class Streams(_Iterable):
    """This rank's samples of streaming data that lies in `count` shards.

    `open_stream(index)` gives a shard as an iterable. Places are saved by shard, so each sample is
    trained on once in an epoch, at any rank count. docs/streaming.md describes the options.
    """

    def __init__(
        self,
        open_stream: Callable[..., Iterable[Any]],
        count: int,
        *,
        epochs: int | None = 1,
        interleave: int = 8,
        seed: int = 0,
        share: tuple[int, int] | None = None,
    ) -> None:
        if not callable(open_stream):
            raise InvalidError(
                f"Streams takes a function that opens a shard, not a {type(open_stream).__name__}; "
                "for a Hugging Face dataset, that is lambda index: dataset.shard(count, index)"
            )
        self._reading = Reading(
            Source(open_stream, whole("seed", seed, 0, 2**64 - 1)),
            whole("count", count, 1),
            None if epochs is None else whole("epochs", epochs, 1),
            whole("interleave", interleave, 1),
            checked_share(share),
        )
        self._has_warned = False
        super().__init__(_Iterator(self._reading, _SAMPLES, None))

    def _begun_after_end(self, problem: str) -> None:
        # A rank that has run dry may well go on with islice(streams, n) at each step.
        if not self._has_warned:
            self._has_warned = True
            _core.warn(problem)

    def set_epoch(self, epoch: int) -> None:
        """Lets the data go on to the end of this epoch. One that is over gives nothing."""
        self._reading.epochs = whole("epoch", epoch) + 1
        self._reading.has_ended = False

    def batches(self, size: int) -> Batched:
        """Lists of `size` samples. A rank that has run dry gets empty ones until all have."""
        return Batched(_Iterator(self._reading, Batching(whole("size", size, 1), list), list))

    def loader(self, batch_size: int | None = 1, **options: Any) -> Batched:
        """The same batches, as a PyTorch DataLoader with these options would make them.

        A rank that has run dry gets None until all have. What workers read ahead does not count.
        """
        from ._streams_loader import loading

        return Batched(_Iterator(self._reading, loading(batch_size, options), type(None)))
