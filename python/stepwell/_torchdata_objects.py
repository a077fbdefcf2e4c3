"""torchdata's StatefulDataLoader, whose own state leaves out the random numbers that it draws."""

import weakref
from typing import Any

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from . import _tree
from ._boxes import How, Row
from ._errors import UnsupportedError
from ._objects import Context, GlobalGenerators, Tracked
from ._stored import Plan

_PRIVATE = ("_get_iterator", "_iterator", "_initial_iter_for_state_dict", "next_iter_state")


class Loader(Tracked):
    """Each new iterator draws a seed and perhaps an order. A resumed one draws from the generators
    as they were when its epoch began, and leaves them as they were at the save."""

    def __init__(self, name: str, value: Any, how: How) -> None:
        super().__init__(name, value, how)
        if missing := [one for one in _PRIVATE if not hasattr(value, one)]:
            raise UnsupportedError(
                f"this StatefulDataLoader has no {missing[0]}, which stepwell relies on; install "
                "torchdata 0.11"
            )
        self._at_epoch_start: Any = None
        self._earlier: Any = None  # the iterator from before a restore, weakly
        vars(value)["_get_iterator"] = self._new_iterator

    def close(self) -> None:
        if vars(self.value).get("_get_iterator") == self._new_iterator:
            del vars(self.value)["_get_iterator"]

    def state(self, context: Context) -> Any:
        loader = self.value
        # Its state_dict would begin an epoch, before the script has called set_epoch.
        if loader._iterator is None and type(loader).state_dict is StatefulDataLoader.state_dict:
            return loader.next_iter_state or {}
        return loader.state_dict()

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        drawn = {"epoch_start": self._at_epoch_start, "generators": self._own_states()}
        return super().notes(split, rows) | drawn

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        notes = plan.stored.notes(self.name, rank)
        super().plan(plan, saved, rank, context)
        plan.loads.append(lambda: self._resume(notes))

    def load(self, state: Any) -> None:
        iterator = self.value._iterator
        self._earlier = None if iterator is None else weakref.ref(iterator)
        del iterator
        self.value.load_state_dict(state)

    def _resume(self, notes: dict[str, Any]) -> None:
        loader = self.value
        self._at_epoch_start = notes.get("epoch_start")
        self._set_own(notes.get("generators", []))
        # The script still holds an iterator, which must go on from the saved place too.
        if (held := self._earlier and self._earlier()) is None:
            return
        resumed = loader._get_iterator()
        held.__dict__, resumed.__dict__ = resumed.__dict__, held.__dict__
        # Until it is used, iter(loader) gives it too.
        loader._iterator, loader._initial_iter_for_state_dict = held, True
        alive = weakref.proxy(held)

        def first_batch() -> Any:
            del alive._next_data
            loader._initial_iter_for_state_dict = False
            return alive._next_data()

        held._next_data = first_batch

    def _new_iterator(self) -> Any:
        now = self._random_state()
        if (saved := self.value.next_iter_state) is None:
            self._at_epoch_start = now
            return type(self.value)._get_iterator(self.value)
        try:
            self._set_random_state(self._at_epoch_start or now)
            iterator = type(self.value)._get_iterator(self.value)
        finally:
            self._set_random_state(now)
        # It counts again the batches that it skips in a dataset without state.
        iterator._num_yielded = saved.get("_num_yielded", iterator._num_yielded)
        return iterator

    def _own_generators(self) -> list[torch.Generator]:
        loader = self.value
        holders = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
        found = (getattr(holder, "generator", None) for holder in holders)
        return [one for one in dict.fromkeys(found) if isinstance(one, torch.Generator)]

    def _own_states(self) -> list[str]:
        return [bytes(one.get_state().numpy()).hex() for one in self._own_generators()]

    def _set_own(self, states: list[str]) -> None:
        for one, state in zip(self._own_generators(), states, strict=False):
            one.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))

    def _random_state(self) -> list[Any]:
        """As JSON."""
        split = _tree.Split(GlobalGenerators().get_state(), "", "")
        arrays = {name: array.tolist() for name, array in split.arrays.items()}
        return [split.skeleton, arrays, self._own_states()]

    def _set_random_state(self, state: list[Any]) -> None:
        skeleton, arrays, own = state
        joiner = _tree.Joiner(lambda name, _: np.array(arrays[name], np.uint32))
        GlobalGenerators().set_state(joiner.join(skeleton, "", ""))
        self._set_own(own)


def class_for(name: str, value: object) -> type[Tracked] | None:
    # Accelerate's wrappers pass for one with isinstance.
    return Loader if issubclass(type(value), StatefulDataLoader) else None
