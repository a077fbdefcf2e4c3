"""The order of a rank's batches, which follows from its places and not from who reads.

A rank's shards are dealt to a few *slots*. Each slot reads its shards one after the other, and the
slots take turns to give a batch. What is left in each at the end goes into the last batches.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from ._streams_shards import Place, Source, cursor_at

Places: TypeAlias = dict[int, Place]  # by shard
Slots: TypeAlias = dict[int, Places]  # by number, in the order of their turns

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@dataclasses.dataclass
class Chunk:
    """A batch, or else one sample or none, with the places that lie behind it."""

    content: Any
    places: Places
    is_batch: bool = False


@dataclasses.dataclass
class Batching:
    size: int
    collate: Callable[[list[Any]], Any]
    drop_last: bool = False

    def read(self, source: Source, slots: Slots) -> dict[int, Iterator[Chunk]]:
        return {number: self._chunks(source, places) for number, places in slots.items()}

    def close(self) -> None:
        """Nothing more will be read."""

    def join(self, source: Source, singles: list[Chunk]) -> Chunk:
        places = {shard: place for one in singles for shard, place in one.places.items()}
        shard, place = next(reversed(places.items()))
        source.reseed(shard, place.epoch, -1 - place.samples)
        return Chunk(self.collate([one.content[0] for one in singles]), places, True)

    def _chunks(self, source: Source, places: Places) -> Iterator[Chunk]:
        singles: list[Chunk] = []
        ended: Places = {}
        for shard, place in places.items():
            cursor = cursor_at(source, shard, place)
            for sample in cursor:
                singles.append(Chunk([sample], ended | {shard: cursor.place}))
                ended = {}
                if len(singles) == self.size:
                    yield self.join(source, singles)
                    singles = []
            ended[shard] = cursor.place
            del cursor  # before the next is opened
        singles = singles or [Chunk([], {})]
        singles[-1].places |= ended
        while singles:  # one that a worker has sent holds descriptors until it is dropped
            yield singles.pop(0)


def in_turns(readers: dict[int, Iterator[Chunk]]) -> Iterator[tuple[int, Chunk]]:
    waiting = deque(readers.items())
    while waiting:
        number, reader = waiting.popleft()
        if (chunk := next(reader, None)) is not None:
            waiting.append((number, reader))
            yield number, chunk


@dataclasses.dataclass
class Progress:
    """What a rank has handed to the training loop."""

    places: Places
    turn: int = 0  # the slot that gives the next batch

    @property
    def epoch(self) -> int:
        return min(place.epoch for place in self.places.values())

    def rest_of_epoch(self, source: Source, batching: Batching, interleave: int) -> Iterator[Any]:
        left: dict[int, list[Chunk]] = {}
        try:
            for number, chunk in in_turns(batching.read(source, self._slots(interleave))):
                if chunk.is_batch:
                    self.places |= chunk.places
                    self.turn = number + 1
                    yield chunk.content
                elif chunk.content:
                    left.setdefault(number, []).append(chunk)
                else:
                    self.places |= chunk.places
        finally:
            batching.close()
        self.turn = 0
        singles = [one for number in sorted(left) for one in left[number]]
        for begin in range(0, len(singles), batching.size):
            chunk = batching.join(source, singles[begin : begin + batching.size])
            self.places |= chunk.places
            if begin + batching.size <= len(singles) or not batching.drop_last:
                yield chunk.content

    def _slots(self, interleave: int) -> Slots:
        # Ranks get ranges of shards. In this order any range is about as far on as any other, so
        # the ranks of another count have equal work left.
        order = sorted(self.places, key=lambda shard: shard * _GOLDEN_RATIO % 2**64)
        epoch, count = self.epoch, min(interleave, len(order))
        numbers = ((self.turn + offset) % count for offset in range(count))
        slots = {number: self._of_epoch(order[number::count], epoch) for number in numbers}
        return {number: places for number, places in slots.items() if places}

    def _of_epoch(self, shards: Iterable[int], epoch: int) -> Places:
        return {one: self.places[one] for one in shards if self.places[one].epoch == epoch}
