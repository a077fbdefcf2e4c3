"""torchdata's StatefulDataLoader, whose own state leaves out the random numbers that it draws."""

import contextlib
import copy
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import BatchSampler
from torchdata.stateful_dataloader.stateful import Stateful

from . import _core, _tree
from ._boxes import How, Row
from ._datasets_objects import DataPlace
from ._errors import UnsupportedError
from ._objects import Context, GlobalGenerators, Tracked
from ._stored import Plan

_PRIVATE = ("_get_iterator", "_iterator", "_initial_iter_for_state_dict", "next_iter_state")
_UNSEEN = "unseen"


class _Sampler:
    """Stands in for a sampler that has no state."""

    def __init__(self, sampler: Any, begin: Callable[[Any], Any]) -> None:
        self._sampler, self._begin = sampler, begin

    def __iter__(self) -> Any:
        return self._begin(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


class Loader(DataPlace):
    """Each new iterator draws a seed and perhaps an order. A resumed one draws from the generators
    as they were when its epoch began, and leaves them as they were at the save.

    A sampler draws its order in `iter` or for its first sample, and a resume repeats those calls
    another number of times. So each has its own record of the generators, if it drew from them.
    """

    def __init__(self, name: str, value: Any, how: How) -> None:
        super().__init__(name, value, how)
        if missing := [one for one in _PRIVATE if not hasattr(value, one)]:
            raise UnsupportedError(
                f"this StatefulDataLoader has no {missing[0]}, which stepwell relies on; install "
                "torchdata 0.11"
            )
        self._at_epoch_start: Any = None
        self._earlier: Any = None  # the iterator from before a restore, weakly
        self._order: dict[str, Any] = {"iter": _UNSEEN, "next": _UNSEEN}
        self._resuming = self._may_warn = False
        vars(value)["_get_iterator"] = self._new_iterator
        if value._iterator is not None:
            self._watch(value._iterator)

    def dataset(self) -> object:
        return self.value.dataset

    def _watch(self, iterator: Any) -> None:
        """One from before the loader was tracked."""
        iterator._index_sampler = self._index_sampler()
        holder, key = iterator, "_sampler_iter"
        if type(self.value.batch_sampler) is BatchSampler:
            holder, key = iterator._sampler_iter, "sampler_iter"
        samples = getattr(holder, key)
        if iterator._sampler_iter_yielded == 0 and not isinstance(samples, Stateful):
            del self._order["next"]
            setattr(holder, key, self._samples(samples, self._order))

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
        return super().notes(split, rows) | drawn | {"order": self._order}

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
        self._order = notes.get("order", {"iter": _UNSEEN, "next": _UNSEEN})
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
        if (saved := self.value.next_iter_state) is None:
            self._at_epoch_start = self._random_state()
            return self._watched_iterator()
        self._resuming, self._may_warn = True, not saved.get("_iterator_finished")
        try:
            with self._drawing_from(self._at_epoch_start):
                iterator = self._watched_iterator()
        finally:
            self._resuming = False
        # It counts again the batches that it skips in a dataset without state.
        iterator._num_yielded = saved.get("_num_yielded", iterator._num_yielded)
        return iterator

    def _watched_iterator(self) -> Any:
        loader = self.value
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        own, vars(loader)[key] = vars(loader)[key], self._index_sampler()
        try:
            return type(loader)._get_iterator(loader)
        finally:
            vars(loader)[key] = own

    def _index_sampler(self) -> Any:
        sampler = self.value._index_sampler
        is_batched = type(sampler) is BatchSampler
        inner = sampler.sampler if is_batched else sampler
        if isinstance(inner, Stateful) or isinstance(self.value.dataset, IterableDataset):
            return sampler
        if not is_batched:
            return _Sampler(inner, self._begin)
        sampler = copy.copy(sampler)
        sampler.sampler = _Sampler(inner, self._begin)
        return sampler

    def _begin(self, sampler: Any) -> Any:
        if not self._resuming:
            self._order = {}
        with self._recorded(self._order, "iter"):
            samples = iter(sampler)
        return samples if isinstance(samples, Stateful) else self._samples(samples, self._order)

    def _samples(self, samples: Any, order: dict[str, Any]) -> Iterator[Any]:
        with self._recorded(order, "next"):
            first = list(itertools.islice(samples, 1))
        mark = zlib.crc32(repr(first).encode())
        if order.setdefault("first", mark) != mark or order.pop("lost", False):
            self._warn_of_order()
        yield from first
        yield from samples

    @contextlib.contextmanager
    def _recorded(self, order: dict[str, Any], call: str) -> Iterator[None]:
        """Notes the generators that the call draws from, or gives it those that were noted."""
        if isinstance(order.get(call), list):
            with self._drawing_from(order[call]):
                yield
            return
        before = self._random_state()
        yield
        drew = self._random_state() != before
        if drew and order.get(call) == _UNSEEN:
            order["lost"] = True
        order[call] = before if drew else None

    @contextlib.contextmanager
    def _drawing_from(self, state: list[Any] | None) -> Iterator[None]:
        now = self._random_state()
        try:
            self._set_random_state(state or now)
            yield
        finally:
            self._set_random_state(now)

    def _warn_of_order(self) -> None:
        if self._may_warn:
            self._may_warn = False
            _core.warn(
                f"the sampler of '{self.name}' has no state and gives this epoch another order "
                "than before the restore, so some samples are repeated and others left out. Make "
                "the iterator after the restore and after set_epoch, or give the sampler "
                "state_dict and load_state_dict"
            )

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
