"""Reads one shard of a stream, from any place in it."""

import contextlib
import copy
import dataclasses
import inspect
import random
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import _core, _tree
from ._errors import InvalidError, MismatchError

_END = object()
_CHECKED = 16  # so many samples in a row are hashed
_MOST_BETWEEN_CHECKS = 1024
_BITS = np.random.MT19937(0)


class Bookmark(NamedTuple):
    """A stream's own state. It is from before the last whole check, so a resume tests it."""

    samples: int
    mark: int
    state: Any


class Place(NamedTuple):
    epoch: int = 0  # how often the shard has been read to its end
    samples: int = 0  # in this epoch
    mark: int = 0  # a hash of those that are checked
    length: int = 0  # of the epoch before
    bookmark: Bookmark | None = None


@contextlib.contextmanager
def own_generators() -> Iterator[None]:
    """Keeps what reading draws from the global generators apart from what training draws."""
    torch = sys.modules.get("torch")
    numpy: Any = np.random
    before = random.getstate(), numpy.get_bit_generator(), torch and torch.get_rng_state()
    numpy.set_bit_generator(_BITS)
    try:
        yield
    finally:
        random.setstate(before[0])
        numpy.set_bit_generator(before[1])
        if torch:
            torch.set_rng_state(before[2])


def _since_check_began(samples: int) -> int:
    """Checks follow each other at a shard's start, and then come ever less often."""
    return samples % min(max((1 << samples.bit_length()) // 8, _CHECKED), _MOST_BETWEEN_CHECKS)


def _hashed(value: Any, mark: int, depth: int = 0) -> int:
    """Leaves out what may differ between equal samples, such as an address."""
    if isinstance(value, str | int | float | None):
        return zlib.crc32(repr(value).encode(errors="replace"), mark)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value, mark)
    if depth > 8:
        return mark
    if isinstance(value, Mapping):
        marks = sorted(_hashed(pair, 0, depth + 1) for pair in value.items())
        return zlib.crc32(repr(marks).encode(), mark)
    if isinstance(value, list | tuple):
        for item in value[:: len(value) // 32 | 1]:
            mark = _hashed(item, mark, depth + 1)
    elif hasattr(value, "reshape") and hasattr(value, "tolist"):
        flat = value.reshape(-1)
        mark = _hashed(flat[:: len(flat) // 32 | 1].tolist(), mark, depth + 1)
    elif dataclasses.is_dataclass(type(value)):
        fields = [getattr(value, one.name, None) for one in dataclasses.fields(value)]
        mark = _hashed(fields, mark, depth + 1)
    return mark


def has_shuffle_buffer(stream: object) -> bool:
    """Whether it is a Hugging Face dataset whose state leaves out samples that it has read."""
    parts = [getattr(stream, "_ex_iterable", None)]
    while parts:
        if (part := parts.pop()) is not None:
            if "BufferShuffled" in type(part).__name__:
                return True
            parts += [getattr(part, "ex_iterable", None), *getattr(part, "ex_iterables", ())]
    return False


def _takes_epoch(function: Callable[..., Any]) -> bool:
    try:
        return "epoch" in inspect.signature(function).parameters
    except ValueError:  # a built-in function
        return False


@dataclasses.dataclass
class Source:
    """All that a process needs to read shards. Its calls belong inside `own_generators`."""

    open_stream: Callable[..., Iterable[Any]]
    seed: int
    allow_change: bool = False

    def reseed(self, shard: int, epoch: int, number: int) -> None:
        key = zlib.crc32(struct.pack("QQQq", self.seed, shard, epoch, number))
        random.seed(key)
        np.random.seed(key)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(key + 1)  # it has NumPy's algorithm

    def open(self, shard: int, epoch: int) -> Any:
        self.reseed(shard, epoch, 0)
        try:
            if _takes_epoch(self.open_stream):
                return self.open_stream(shard, epoch=epoch)
            stream = self.open_stream(shard)
        except IndexError as error:
            error.add_note(
                f"The Streams cannot open shard {shard}. Its count must not exceed the num_shards "
                "of a Hugging Face dataset, which a shuffle() before shard() makes fewer."
            )
            raise
        if epoch > 0 and hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        return stream


class Cursor:
    """An open shard, and how far it has been read."""

    def __init__(self, source: Source, shard: int, place: Place, start: Bookmark | None) -> None:
        """Reads from `start`, or from the beginning, as far towards `place` as the shard goes."""
        self._source, self._shard = source, shard
        self._stream = stream = source.open(shard, place.epoch)
        self._has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self._has_state &= not has_shuffle_buffer(stream)
        self.place = Place(place.epoch, length=place.length)
        if start and self._has_state:
            stream.load_state_dict(copy.deepcopy(start.state))
            self.place = Place(place.epoch, start.samples, start.mark, place.length, start)
        self._newest = self.place.bookmark
        self._first = self.place.samples  # until it has given one, its state may not be up to date
        self._samples = iter(stream)
        while self.place.samples < place.samples and self._read() is not _END:
            pass

    def _read(self) -> Any:
        epoch, samples, mark, length, bookmark = self.place
        checked = _since_check_began(samples)
        if self._has_state and samples > self._first and (checked == 0 or samples == 1):
            state = self._stream.state_dict()
            _tree.Split(state, f"the state of shard {self._shard}", f"shard {self._shard}: ")
            self._newest = Bookmark(samples, mark, copy.deepcopy(state))
        if checked == _CHECKED - 1 or bookmark is None:
            bookmark = self._newest
        self._source.reseed(self._shard, epoch, samples + 1)
        if (sample := next(self._samples, _END)) is not _END:
            mark = _hashed(sample, mark) if checked < _CHECKED else mark
            self.place = Place(epoch, samples + 1, mark, length, bookmark)
        return sample

    def __iter__(self) -> Iterator[Any]:
        """After the last sample, its place is the start of the next epoch."""
        while (sample := self._read()) is not _END:
            yield sample
        epoch, samples, _, length, _ = self.place
        if length > 0 and samples == 0 and not self._source.allow_change:
            raise InvalidError(
                f"shard {self._shard} had {length} samples, and has none in epoch {epoch}; "
                "open_stream must open it anew each time that it is called"
            )
        self.place = Place(epoch + 1, length=samples)


def cursor_at(source: Source, shard: int, place: Place) -> Cursor:
    cursor = Cursor(source, shard, place, place.bookmark)
    if cursor.place[:3] == place[:3]:
        return cursor
    if place.bookmark:
        _core.warn(
            f"the saved state of shard {shard} does not lead to the samples that it gave before, "
            f"so its first {place.samples} are read again"
        )
        is_long_enough = cursor.place.samples == place.samples
        cursor = Cursor(source, shard, place, None)
        if cursor.place[:3] == place[:3]:
            return cursor
        if is_long_enough:
            cursor = Cursor(source, shard, place, place.bookmark)
    if cursor.place.samples == place.samples:
        _core.warn(
            f"shard {shard} gives other samples than before the restore. If they are in another "
            "order, some are now repeated and others left out. Keep the data as it was, and give "
            "each shuffle and random generator in open_stream a seed"
        )
        return cursor
    shorter = (
        f"shard {shard} ends after {cursor.place.samples} samples, but {place.samples} of it have "
        "been trained on"
    )
    if not source.allow_change:
        raise MismatchError(
            f"{shorter}. Bring the data back as it was, or pass allow_change=True to the Run to "
            "take the shard as finished"
        )
    _core.warn(f"{shorter}; it is taken as finished, as the change is allowed")
    return cursor
