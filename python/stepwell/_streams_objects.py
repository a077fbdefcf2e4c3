"""How the places of a Streams are saved.

"NAME/places" has a row for each shard, and a rank holds the box of its own. So ranks that read the
same data are compared, and shards that nobody reads are missed. "NAME/@share.INDEX" has the rest of
one share, as JSON: whose turn it is, and the states of its open shards.
"""

import json
from typing import Any

import numpy as np

from . import _core, _tree
from ._boxes import How
from ._errors import InvalidError
from ._memory import Rows
from ._objects import Context, Tracked, Watch
from ._stored import Plan
from ._streams import Reading
from ._streams_order import Progress
from ._streams_shards import Bookmark, Place

_COLUMNS = 4  # those of a Place, without its bookmark
_STEPS_COMPARED = 5


class _ReadAhead:
    """A prefetcher shows in that it fills its queue in a job's first step."""

    def __init__(self, name: str, reading: Reading, step: int) -> None:
        self._name, self._reading = name, reading
        self._step, self._taken = step, reading.taken
        self._counts: list[int] = []  # of what each step has taken

    def look(self, step: int, saving: bool) -> None:
        if step == self._step or len(self._counts) == _STEPS_COMPARED:
            return
        taken = self._reading.taken
        self._counts = [*self._counts, taken - self._taken] if step == self._step + 1 else []
        self._step, self._taken = step, taken
        if len(self._counts) < _STEPS_COMPARED:
            return
        first, usual, *others = self._counts
        if first > usual > 0 and set(others) == {usual}:
            _core.warn(
                f"the first step took from '{self._name}' {first} times, and each of the next "
                f"{usual}. If a prefetcher reads ahead, a resume loses what it holds; take each "
                "batch in the step that trains on it, or use streams.loader(num_workers=...)"
            )


class ShardPlaces(Tracked):
    def __init__(self, name: str, value: Any, how: How) -> None:
        super().__init__(name, value, how)
        self.reading: Reading = value._iterator.reading
        self._places = f"{self.prefix}places"
        self._has_joined = False

    def kind(self) -> str:
        return "Streams"

    def join(self, context: Context) -> None:
        if self.how.on_resize is not None or self.how.subset:
            raise InvalidError(
                f"'{self.name}' is a Streams, which deals its shards to the ranks itself; track "
                "it without PerRank or Subset"
            )
        # What the script has looked at so far has not been trained on.
        if not (context.has_trained and self.reading.taken):
            self.reading.begin(context.rank, context.ranks)
        self.reading.join_run(context.ranks)
        self._has_joined = True

    def before_steps(self) -> None:
        if self.reading.taken:
            raise InvalidError(
                f"data was taken from '{self.name}' after the restore and before the first step, "
                "and counts as trained on. Take each batch inside the loop over run.steps(), in "
                "the step that trains on it, and look at data only before the restore"
            )

    def watch(self, step: int) -> Watch | None:
        return _ReadAhead(self.name, self.reading, step) if self.reading.share[0] == 0 else None

    def close(self) -> None:
        if self._has_joined:
            self.reading.leave_run()

    def state(self, context: Context) -> Any:
        reading = self.reading
        table = np.array([place[:_COLUMNS] for place in reading.progress.places.values()], np.int64)
        settings = {"count": reading.count, "seed": reading.source.seed}
        return settings | {"shares": reading.share[1], "places": table}

    def describe_state(self, rows: Rows, context: Context) -> _tree.Split:
        if not self._has_joined:
            self.join(context)
        return super().describe_state(rows, context)

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        reading = self.reading
        rows.add(arrays, self._box(reading.shards_of(*reading.share)))
        places = reading.progress.places.items()
        bookmarks = {shard: [*place.bookmark] for shard, place in places if place.bookmark}
        suffix = f"/@share.{reading.share[0]}"
        split = _tree.Split(bookmarks, self.name + suffix, f"{self.name}{suffix}.")
        text = {"turn": reading.progress.turn, "bookmarks": split.skeleton, "types": split.types}
        how = How(subset=context.ranks > 1, may_differ=True, allow_nan=True)
        rows.add(self._padded(suffix, json.dumps(text).encode()) | split.arrays, how)

    def _box(self, shards: range) -> How:
        return How(part=((self.reading.count, _COLUMNS), (shards.start, 0), True))

    def notes(self, split: _tree.Split, rows: object) -> dict[str, Any]:
        return {}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        reading = self.reading
        reading.source.allow_change = plan.allow_change
        if not isinstance(saved, dict) or not {"count", "shares", "places"} <= saved.keys():
            plan.differences.append(f"'{self.name}' is a Streams here, but not in the checkpoint")
            return
        if saved["count"] != reading.count:
            plan.differences.append(
                f"'{self.name}' has count={reading.count} here and {saved['count']} in the "
                "checkpoint; in other shards the data would begin again"
            )
            plan.unwanted.append(self._places)
            return
        if saved["seed"] != reading.source.seed:
            plan.differences.append(
                f"'{self.name}' has seed={reading.source.seed} here and {saved['seed']} in the "
                "checkpoint"
            )
        share = reading.given_share or (context.rank, context.ranks)
        own = reading.shards_of(*share)
        table = np.empty((len(own), _COLUMNS), np.int64)
        plan.memory.fill({self._places: table}, self._box(own))
        turn, bookmarks = 0, dict[int, Bookmark]()
        for index in range(saved["shares"]):
            other = reading.shards_of(index, saved["shares"])
            if other.start < own.stop and own.start < other.stop:
                turn, more = self._read_share(plan, index)
                bookmarks |= more
        turn = turn if saved["shares"] == share[1] else 0

        def load() -> None:
            places = zip(own, table.tolist(), strict=True)
            reading.start = Progress(
                {shard: Place._make([*row, bookmarks.get(shard)]) for shard, row in places}, turn
            )
            reading.begin(*share)

        plan.loads.append(load)

    def _read_share(self, plan: Plan, index: int) -> tuple[int, dict[int, Bookmark]]:
        name, stored, memory = f"{self.name}/@share.{index}", plan.stored, Rows()
        text: Any = stored._json(name, None)
        tags = _tree.arrays_in(text["bookmarks"], name, f"{name}.")
        filled = memory.fill(stored.allocate(name, None, tags, {}), How())
        stored.read(memory.rows, 0)
        arrays = filled()
        joiner = _tree.Joiner(lambda one, _: arrays[one], text["types"])
        bookmarks = joiner.join(text["bookmarks"], name, f"{name}.")
        return text["turn"], {shard: Bookmark(*one) for shard, one in bookmarks.items()}
