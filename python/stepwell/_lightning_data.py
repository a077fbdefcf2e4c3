"""Where Lightning is in its training data, with the random numbers that the loaders draw."""

import contextlib
import copy
import functools
import itertools
import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops import fetchers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from . import _core
from ._boxes import How
from ._lightning_hooks import Hooks, require
from ._lightning_streams import StreamsLoader
from ._objects import Context, Generator, GlobalGenerators

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class DataPlace:
    """Stands between Lightning and its training loaders."""

    def __init__(self, trainer: Any, hooks: Hooks, end_batch: Callable[[], None]) -> None:
        self.saved: dict[str, Any] | None = None  # to go on from
        self._trainer, self._loop, self._end_batch = trainer, trainer.fit_loop, end_batch
        self._loaders: list[_Loader] = []
        self._made: dict[str, Any] = {}  # the generators before train_dataloader()
        self._standing_in = Hooks()
        require(self._loop, "_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch")
        hooks.wrap(self._loop, "setup_data", self._set_up)
        hooks.wrap(self._loop, "_load_combined_loader_states", self._before_first_iter)

    def _set_up(self, set_up: Callable[[], None]) -> None:
        loop, saved, earlier = self._loop, self.saved, self._loaders
        with self._standing_in, Hooks() as then:
            if saved and not earlier:  # as in the epoch in which the unbroken job made its loader
                GlobalGenerators().set_state(saved["made"])
                then.replace(loop.epoch_progress.current, "completed", saved["made_in"])
            generators = GlobalGenerators().get_state()
            set_up()
        if self._loaders is not earlier:
            self._made = generators

    def _before_first_iter(self, load_states: Callable[[], None]) -> None:
        load_states()
        loaders = self._loop._combined_loader.flattened
        may_read_ahead = any(sized_len(loader) is None for loader in loaders)
        self._loaders = [
            _Streamed(one, self._loop)
            if isinstance(one, StreamsLoader)
            else _Loader(one, may_read_ahead, self._end_batch)
            for one in loaders
        ]
        for loader in self._loaders:
            loader.is_idle = self.saved is not None
        self.standing_in()

    def standing_in(self) -> Hooks:
        """Around what makes an epoch's iterator."""
        self._standing_in.replace(self._loop._combined_loader, "_flattened", self._loaders)
        return self._standing_in

    def generators(self) -> list[Any]:
        return [loader.generators() for loader in self._loaders]

    def set_generators(self, states: list[Any]) -> None:
        for loader, state in zip(self._loaders, states, strict=False):
            loader.set_generators(state)

    def is_streamed(self) -> bool:
        return isinstance(self._loaders[0], _Streamed)

    def _share(self) -> list[int]:
        """How many ranks read different data, and the size of their batches."""
        if self.is_streamed():  # its place does not depend on them
            return [1, 1]
        sampling = self._trainer.distributed_sampler_kwargs or {}
        loader = self._loaders[0].loader
        size = getattr(getattr(loader, "batch_sampler", loader), "batch_size", None)
        return [sampling.get("num_replicas", 1), size or 1]

    def state(self) -> dict[str, Any]:
        fetcher = self._loop._data_fetcher
        ahead = len(getattr(fetcher, "batches", ()))
        return {
            "made": self._made,
            "made_in": self._loop._last_train_dl_reload_epoch,
            "share": self._share(),
            "fetched": fetcher.fetched - ahead,
            "loaders": [loader.before if ahead else loader.state() for loader in self._loaders],
            "consumed": list(getattr(self._loop._combined_loader._iterator, "_consumed", ())),
        }

    def has_other_share(self) -> bool:
        return self.saved is not None and self.saved["share"] != self._share()

    def _pairs(self) -> "list[tuple[_Loader, dict[str, Any]]]":
        saved, self.saved = self.saved, None
        assert saved is not None
        for loader in self._loaders:
            loader.is_idle = False
        return list(zip(self._loaders, saved["loaders"], strict=False))

    def go_to_next_epoch(self, resized: bool) -> None:
        for loader, saved in self._pairs():
            if resized and loader.is_placed_by_rank() and self._trainer.is_global_zero:
                _warn_of_resize(0, [False])
            loader.end_epoch(saved, resized)

    def catch_up(self, done: int, resized: bool) -> int:
        """Goes into the epoch. Returns how many batches are `done` in this job's sizes."""
        assert self.saved is not None
        saved, fetcher = self.saved, self._loop._data_fetcher
        fetched, pairs = saved["fetched"], self._pairs()
        if resized:
            samples, batch = done * math.prod(saved["share"]), math.prod(self._share())
            done = int(min(samples // batch, self._loop.max_batches - 1))
            done = fetched = done - done % self._trainer.accumulate_grad_batches
            if samples and self._trainer.is_global_zero and not self.is_streamed():
                orders = [loader.keeps_order(its) for loader, its in pairs]
                _warn_of_resize(samples - done * batch, orders)
        for loader, its in pairs:
            loader.saved = loader.moved(its, done) if resized else its
        with self.standing_in():
            iter(fetcher)
        fetcher.fetched += fetched
        iterator = self._loop._combined_loader._iterator
        iterator._idx += fetched
        for index, consumed in enumerate(() if resized else saved["consumed"]):
            iterator._consumed[index] |= consumed
        return done


def _warn_of_resize(repeated: int, keep_order: list[bool]) -> None:
    if not all(keep_order):
        _core.warn(
            "the ranks or the batch size have changed, and the loader's order or state depends "
            "on them, so in this epoch some samples are repeated and others left out. A "
            "DistributedSampler keeps its order, also on one device"
        )
    elif repeated:
        _core.warn(f"{repeated} samples are trained on again, to fit the new size of a step")


class _Loader:
    """An epoch's order, and the workers' seeds, follow from the generators at `iter` and at the
    first `next`. So a resume begins the epoch from those, and passes over what has been taken."""

    def __init__(self, loader: Any, may_read_ahead: bool, end_batch: Callable[[], None]) -> None:
        self.loader = loader
        self.is_idle = False  # Lightning makes an iterator before it has set the sampler's epoch
        self.saved: dict[str, Any] | None = None
        self.before: dict[str, Any] = {}  # the state before the last batch
        self._may_read_ahead, self._end_batch = may_read_ahead, end_batch
        self._epoch: dict[str, Any] = {}
        self._skip: tuple[int | None, int] = (None, 0)  # if the epoch has this mark, so many
        self._may_be_spent = False
        dataset = getattr(loader, "dataset", None)
        self._by_index = isinstance(loader, DataLoader) and not isinstance(dataset, IterableDataset)
        self._has_state = isinstance(loader, _Stateful)
        is_batched = getattr(loader, "batch_sampler", None) is not None
        self._sampler_key = "batch_sampler" if is_batched else "sampler"
        self._shows_indices = self._by_index and type(loader).__iter__ is DataLoader.__iter__
        self._shows_indices &= not self._has_state

    def __len__(self) -> int:
        return len(self.loader)

    def _sampler(self) -> Any:
        holder = self.loader if self._sampler_key == "sampler" else self.loader.batch_sampler
        return getattr(holder, "sampler", None)

    def _own_generators(self) -> list[Generator]:
        loader, sampler = self.loader, self._sampler()
        wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)  # by Lightning
        parts = (getattr(loader, name, None) for name in ("batch_sampler", "dataset"))
        holders = loader, sampler, wrapped, *parts
        values = (one for holder in holders for one in getattr(holder, "__dict__", {}).values())
        found = {id(one): one for one in values if isinstance(one, _GENERATORS)}
        return [Generator("", one, How()) for one in found.values()]

    def generators(self) -> list[Any]:
        return [[one.kind(), one.state(Context())] for one in self._own_generators()]

    def set_generators(self, states: list[Any]) -> None:
        for one, (kind, state) in zip(self._own_generators(), states, strict=False):
            if kind == one.kind():
                one.load(state)

    def _random_state(self) -> list[Any]:
        return [GlobalGenerators().get_state(), self.generators()]

    def _set_random_state(self, state: list[Any]) -> None:
        GlobalGenerators().set_state(state[0])
        self.set_generators(state[1])

    def state(self) -> dict[str, Any]:
        own = {"own": copy.deepcopy(self.loader.state_dict())} if self._has_state else {}
        return self._epoch | own

    def _fixed_order(self) -> list[Any] | None:
        """What settles an order that is the same at any rank count."""
        sampler = self._sampler() if self._by_index else None
        if type(sampler) is DistributedSampler and sampler.shuffle:
            return ["shuffled", sampler.seed]
        return ["in turn"] if type(sampler) in (DistributedSampler, SequentialSampler) else None

    def is_placed_by_rank(self) -> bool:
        return self._has_state and not self._by_index

    def keeps_order(self, saved: dict[str, Any]) -> bool:
        return saved["order"] is not None and saved["order"] == self._fixed_order()

    def moved(self, saved: dict[str, Any], done: int) -> dict[str, Any]:
        """The place after `done` batches, at which this loader has never been."""
        if saved.get("resumes_itself") or self.is_placed_by_rank():
            return saved
        taken = done % length if (length := sized_len(self.loader)) else done
        place = {key: value for key, value in saved.items() if key not in ("own", "next")}
        return place | {"taken": taken, "mark": None, "order": self._fixed_order()}

    def end_epoch(self, saved: dict[str, Any], resized: bool) -> None:
        """Leaves the loader as the end of an epoch does."""
        if "own" in saved and self._has_state and not (resized and self._by_index):
            self.loader.load_state_dict(saved["own"])
            self._may_be_spent = True  # its next iterator may only end the saved epoch
        if hasattr(self.loader, "next_iter_state") or self._persists():
            self._begin()

    def _persists(self) -> bool:
        return bool(getattr(self.loader, "persistent_workers", False))

    def __iter__(self) -> Iterator[Any]:
        if self.is_idle:
            return iter(())
        if saved := self.saved:
            self.saved = None
            return self._counted(self._catch_up(saved), saved.get("next"))
        has_workers = self._persists() and self.loader._iterator is not None
        self._epoch = {"iter": self._random_state(), "has_workers": has_workers, "taken": 0}
        self._epoch["order"] = self._fixed_order()
        return self._counted(self._begin(), None)

    def _begin(self) -> Iterator[Any]:
        loader: Iterable[Any] = self.loader
        if not self._shows_indices:
            return iter(loader)
        # A DataLoader refuses a new sampler, and hands this one to its iterator.
        attributes, key = vars(self.loader), self._sampler_key
        sampler, attributes[key] = attributes[key], _Sampler(attributes[key], self._indices)
        try:
            return iter(loader)
        finally:
            attributes[key] = sampler

    def _indices(self, indices: Iterator[Any]) -> Iterator[Any]:
        first = list(itertools.islice(indices, 1))
        (mark, skip), self._skip = self._skip, (None, 0)
        self._epoch["mark"] = _mark(first)
        if first and type(first[0]) is list and set(map(type, first[0])) == {int}:
            self._epoch["indices"] = first[0]
        skip = skip if mark in (None, self._epoch["mark"]) else 0
        yield from itertools.islice(itertools.chain(first, indices), skip, None)

    def _counted(self, batches: Iterator[Any], random_state: list[Any] | None) -> Iterator[Any]:
        epoch = self._epoch
        if random_state:
            self._set_random_state(random_state)
        while True:
            if self._may_read_ahead:
                self.before = self.state() | {"next": self._random_state()}
            if epoch["taken"] == 0:
                epoch["first"] = self._random_state()
            batch = list(itertools.islice(batches, 1))
            may_be_spent, self._may_be_spent = self._may_be_spent, False
            if not batch and may_be_spent:
                batch = list(itertools.islice(batches := self._begin(), 1))
            if not batch:
                return
            if epoch["taken"] == 0 and not self._shows_indices:
                epoch["mark"] = _mark(batch)
            epoch["taken"] += 1
            yield batch.pop()

    def _catch_up(self, saved: dict[str, Any]) -> Iterator[Any]:
        epoch = self._epoch = {key: one for key, one in saved.items() if key not in ("own", "next")}
        if "own" in saved and self._has_state:
            self._set_random_state(saved["iter"])
            self.loader.load_state_dict(saved["own"])
            return self._begin()
        taken = saved["taken"]
        skip = taken - 1 if taken > 1 and self._may_skip(saved) else 0
        if saved["has_workers"] and self._persists():
            self._begin()
        self._set_random_state(saved["iter"])
        self._skip = saved.get("mark"), skip
        batches = self._begin()
        if taken == 0:
            return batches
        self._set_random_state(saved.get("first", saved["iter"]))
        first = list(itertools.islice(batches, 1))
        if not self._shows_indices:
            epoch["mark"] = _mark(first)
        if saved["mark"] not in (None, epoch["mark"]):
            _core.warn(
                "the training loader does not begin this epoch as it did before the resume, so it "
                "is taken to find its place by itself. If it does not, samples are repeated and "
                "others left out; make its order follow from a seed and the epoch"
            )
            epoch |= {"taken": 0, "resumes_itself": True}
            return itertools.chain(first, batches)
        for _ in itertools.islice(batches, taken - 1 - skip):
            self._end_batch()
        return batches

    def _may_skip(self, saved: dict[str, Any]) -> bool:
        """Only loading the batches again brings back the generators of workers that draw."""
        loader = self.loader
        if not self._shows_indices:
            return False
        if not loader.num_workers or saved["has_workers"] or saved["mark"] is None:
            return True
        if "indices" not in saved or self._sampler_key == "sampler":
            return False
        probe = DataLoader(
            loader.dataset,
            batch_sampler=[saved["indices"]] * 2,
            num_workers=1,
            collate_fn=functools.partial(_marks_after, loader.collate_fn),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return len(set(probe)) == 1


class _Streamed(_Loader):
    """A Streams has its own place, in which a batch that Lightning read ahead would count."""

    def __init__(self, loader: StreamsLoader, loop: Any) -> None:
        super().__init__(loader, False, lambda: None)
        require(fetchers._PrefetchDataFetcher(), "prefetch_batches")
        self._loop = loop

    def __iter__(self) -> Iterator[Any]:
        self._loop._data_fetcher.prefetch_batches = 0
        return super().__iter__()

    def _catch_up(self, saved: dict[str, Any]) -> Iterator[Any]:
        self._epoch = dict(saved)
        return self._begin()


class _Sampler:
    def __init__(self, sampler: Any, watch: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._sampler, self._watch = sampler, watch

    def __iter__(self) -> Iterator[Any]:
        return self._watch(iter(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)


def _marks_after(collate: Callable[[Any], Any], samples: Any) -> int:
    return _mark([collate(samples), GlobalGenerators().get_state()])


def _mark(value: Any) -> int:
    """A hash of samples of the values in a batch."""
    if isinstance(value, Mapping | list | tuple):
        value = [_mark(one) for one in (value.values() if isinstance(value, Mapping) else value)]
    elif isinstance(value, torch.Tensor | np.ndarray):
        flat: Any = []
        with contextlib.suppress(RuntimeError):  # sparse or nested
            flat = value.reshape(-1)
            flat = flat[:: 1 + len(flat) // 1024].tolist()
        return _mark(flat if isinstance(flat, list) else [])
    elif not isinstance(value, str | bytes | int | float | np.generic):
        return 0
    return zlib.crc32(repr(value).encode())
