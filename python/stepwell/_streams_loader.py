"""Reads a rank's slots in the workers of PyTorch's DataLoader."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from . import _workers
from ._errors import InvalidError, UnsupportedError
from ._options import whole
from ._streams_order import Batching, Chunk, Slots, in_turns
from ._streams_shards import Source, own_generators

_OPTIONS = {
    "multiprocessing_context",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
}


@dataclasses.dataclass
class Loading(Batching):
    """Each worker has a DataLoader of its own, so that the slot whose turn it is can be asked."""

    workers: int = 0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    _running: list[Any] = dataclasses.field(default_factory=list, compare=False)

    def read(self, source: Source, slots: Slots) -> dict[int, Iterator[Chunk]]:
        if self.workers == 0:
            return super().read(source, slots)
        options: dict[str, Any] = self.options | {"persistent_workers": False}
        own_start, numbers = options.pop("worker_init_fn", None), list(slots)
        for worker in range(min(self.workers, len(slots))):
            own = {number: slots[number] for number in numbers[worker :: self.workers]}
            then = own_start and functools.partial(_start_as, own_start, worker)
            loader = DataLoader(
                _Part(source, Batching(self.size, self.collate), own),
                batch_size=None,
                num_workers=1,
                collate_fn=_with_content_apart,
                worker_init_fn=functools.partial(
                    _workers.start_worker, _workers.stop_signals, then
                ),
                **options,
            )
            self._running.append(_workers.started(loader))
        return {number: self._receive(at % self.workers) for at, number in enumerate(numbers)}

    def _receive(self, worker: int) -> Iterator[Chunk]:
        while (message := next(self._running[worker])) is not None:
            content, chunk = message
            # A sample may wait until the epoch ends, and shared memory takes a descriptor.
            chunk.content = content if chunk.is_batch else copy.deepcopy(chunk.content)
            yield chunk

    def join(self, source: Source, singles: list[Chunk]) -> Chunk:
        chunk = super().join(source, singles)
        if self.options.get("pin_memory"):
            one: Any = [chunk.content]
            chunk.content = next(iter(DataLoader(one, None, collate_fn=_same, pin_memory=True)))
        return chunk

    def close(self) -> None:
        while self._running:
            # A traceback may hold on to it. Otherwise its workers end as it is dropped.
            getattr(self._running.pop(), "_shutdown_workers", int)()


class _Part(IterableDataset[Chunk | None]):
    """A worker's slots, in the order of their turns. None is the end of one."""

    def __init__(self, source: Source, batching: Batching, slots: Slots) -> None:
        self._source, self._batching, self._slots = source, batching, slots

    def __iter__(self) -> Iterator[Chunk | None]:
        collate = functools.partial(_collate_as, get_worker_info(), self._batching.collate)
        readers = Batching(self._batching.size, collate).read(self._source, self._slots)
        with _worker_info(None), own_generators():
            ending = {number: _ended(reader) for number, reader in readers.items()}
            for _, chunk in in_turns(ending):
                yield chunk if chunk.places else None


def _ended(reader: Iterator[Chunk]) -> Iterator[Chunk]:
    yield from reader
    yield Chunk(None, {})


@contextlib.contextmanager
def _worker_info(info: object) -> Iterator[None]:
    """A dataset that saw its worker would split its shard again, or shuffle it otherwise."""
    module: Any = sys.modules[get_worker_info.__module__]
    before, module._worker_info = get_worker_info(), info
    if get_worker_info() is not info:
        raise UnsupportedError(
            f"PyTorch {torch.__version__} has no _worker_info, which stepwell relies on; install "
            "PyTorch 2.13, or use num_workers=0"
        )
    try:
        yield
    finally:
        module._worker_info = before


def _collate_as(info: object, collate: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    with _worker_info(info):  # it then writes straight into shared memory
        return collate(samples)


def _with_content_apart(chunk: Any) -> Any:
    """Where pin_memory finds it."""
    if chunk is None or not chunk.is_batch:
        return chunk and [None, chunk]
    return [chunk.content, dataclasses.replace(chunk, content=None)]


def _start_as(start: Callable[[int], None], worker: int, _: int) -> None:
    start(worker)


def _same(batch: Any) -> Any:
    return batch


@dataclasses.dataclass
class _Unbatched:
    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def loading(batch_size: int | None, options: dict[str, Any]) -> Loading:
    workers = whole("num_workers", options.pop("num_workers", 0))
    collate, drop_last = options.pop("collate_fn", None), options.pop("drop_last", False)
    if others := sorted(options.keys() - _OPTIONS):
        raise InvalidError(
            f"Streams chooses the samples, their order and their seeds; leave {', '.join(others)} "
            "out of the options of loader()"
        )
    if batch_size is None:
        batch_size, collate = 1, _Unbatched(collate or torch.utils.data.default_convert)
    size = whole("batch_size", batch_size, 1)
    return Loading(size, collate or torch.utils.data.default_collate, drop_last, workers, options)
