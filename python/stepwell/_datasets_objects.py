"""Hugging Face's iterable datasets, tracked as they are, and what loaders share with them."""

import sys
from typing import Any

from . import _core
from ._memory import Rows
from ._objects import Context, Tracked
from ._stored import Plan
from ._streams_shards import has_shuffle_buffer

_ADVICE = "stepwell.Streams gives each sample of streaming data once (docs/streaming.md)"


class DataPlace(Tracked):
    """A place in the data that holds only for the rank count that reached it."""

    def dataset(self) -> object:
        return self.value

    def check(self, rows: Rows, context: Context) -> None:
        if context.rank == 0 and has_shuffle_buffer(self.dataset()):
            _core.warn(
                f"the state of '{self.name}' leaves out its shuffle buffer, so each resume loses "
                f"the samples in it; {_ADVICE}"
            )

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        super().plan(plan, saved, rank, context)
        # Ranks that are equally far in their own data have equal states, and need no PerRank.
        if rank is None and context.rank == 0 and plan.stored.ranks != context.ranks:
            warning = (
                f"'{self.name}' is a place in the data of {plan.stored.ranks} ranks, and this job "
                f"has {context.ranks}. If ranks split the data, samples are lost or repeated; "
                f"{_ADVICE}"
            )
            plan.loads.append(lambda: _core.warn(warning))


class Dataset(DataPlace):
    _first_state: Any = None

    def check(self, rows: Rows, context: Context) -> None:
        super().check(rows, context)
        self._first_state = self.value.state_dict() if context.rank == 0 else None

    def has_begun(self) -> bool:
        if self._first_state == self.value.state_dict():
            _core.warn(
                f"the place of '{self.name}' did not move in the first step. If a loader's workers "
                f"or a copy read it, each resume begins the data again; {_ADVICE}"
            )
        return True


def class_for(name: str, value: object) -> type[Tracked] | None:
    kind = getattr(sys.modules["datasets.iterable_dataset"], "IterableDataset", ())
    return Dataset if isinstance(value, kind) else None
