"""A DataLoader that Accelerate has prepared: its epoch, its place in it, and its random numbers."""

import contextlib
import functools
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import IterableDataset, RandomSampler

from . import _core, _tree
from ._accelerate_data import (
    as_json,
    from_json,
    is_dealt_by_files,
    parts_of,
    random_state,
    set_random_state,
    set_state,
    state_of,
    total_batch,
    workers_draw,
)
from ._boxes import How, Row
from ._errors import InvalidError, UnsupportedError
from ._objects import RESIZE_RULES, Context, Tracked
from ._stored import Plan

_PRIVATE = ("base_dataloader", "iteration", "skip_batches", "_get_iterator", "_update_state_dict")
_END = object()
_EPOCHS = "write the loop as `for epoch in range(loader.iteration, epochs)`"


class Loader(Tracked):
    """An epoch's order and its workers' seeds follow from the generators at its start. The loader
    reads one batch ahead, which follows from the generators when it was last asked. So a resumed
    pass starts from the first, and takes the last batch that is done again from the second."""

    warns_of_resize = False

    def __init__(self, name: str, value: Any, how: How) -> None:
        if how.on_resize == RESIZE_RULES.index("keep_own"):  # the place is that of all ranks
            how = how._replace(on_resize=RESIZE_RULES.index("copy_first"))
        super().__init__(name, value, how)
        if missing := [one for one in _PRIVATE if not hasattr(value, one)]:
            raise UnsupportedError(
                f"'{name}' has no {missing[0]}, which stepwell relies on; install Accelerate 1.16"
            )
        self._batches = 0  # that this pass has handed out
        self._drawn: dict[str, Any] = {}  # the generators at the pass's "first" and "last" batch
        self._order: dict[str, Any] = {}  # the sampler's "generator", and a "mark" of its start
        self._resumes = self._resized = self._knows_epoch = self._fetching = False
        self._saved_epoch: int | None = None
        self._ended = self._warned = self._peeked = False
        self._early: Iterator[int] | None = None  # see _early_pass
        self._asked: dict[str, Any] | None = None  # the generators when that was last asked
        self._stock = getattr(type(value), "_stepwell_stock", type(value))
        self._watched = _watched_class(self, self._stock)
        _set_class(value, self._watched)
        if value.use_stateful_dataloader:
            # Its state_dict has begun an epoch, unseen and before the ranks agreed on an order.
            vars(value.base_dataloader).update(_iterator=None, _initial_iter_for_state_dict=False)

    def kind(self) -> str:
        return str(self._stock.__name__)

    def close(self) -> None:
        if type(self.value) is self._watched:
            _set_class(self.value, self._stock)

    def state(self, context: Context) -> Any:
        loader = self.value
        if not (loader.gradient_state.sync_gradients or self._warned or context.rank):
            self._warned = True
            _core.warn(
                "a step of the run has ended while Accelerate was accumulating gradients. A "
                "checkpoint holds none, so a resume would lose those batches; end a step only "
                "`if accelerator.sync_gradients`"
            )
        # Ranks may have parts of different lengths.
        streams = isinstance(loader.dataset, IterableDataset)
        return {
            "epoch": vars(loader)["iteration"],
            "batches": self._batches,
            "batch": total_batch(loader),
            "accumulation": loader.gradient_state.num_steps,
            "samples": None if streams else len(loader.dataset),
        }

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        seeds = [one.initial_seed for one in parts_of(self.value) if hasattr(one, "initial_seed")]
        drawn = {key: as_json(state) for key, state in self._drawn.items()}
        own = {
            "generators": as_json(random_state(self.value)["own"]),
            "seeds": seeds,
            "order": self._order,
        }
        return super().notes(split, rows) | own | {"drawn": drawn, "ended": self._ended}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        resized = plan.stored.ranks != context.ranks
        notes = plan.stored.notes(self.name, 0 if resized else rank)
        if "order" in notes:
            plan.differences += self._differences(saved | notes, context, resized)
        super().plan(plan, saved, rank, context)
        plan.loads.append(lambda: self._take(notes, resized))

    def _differences(self, saved: Any, context: Context, resized: bool) -> Iterator[str]:
        here, name = self.state(context), f"'{self.name}'"
        if here["samples"] != saved["samples"] and saved["batches"]:
            yield f"{name} has {here['samples']} samples here and had {saved['samples']}"
        now, then = (one["batch"] * one["accumulation"] for one in (here, saved))
        if now != then and (saved["batches"] or saved["epoch"]):
            yield (
                f"a step takes {now} samples of {name} here and took {then} in the checkpoint; "
                "keep the product of ranks, batch size and gradient_accumulation_steps"
            )
        elif saved["batches"] and not saved["ended"]:
            if saved["batches"] * saved["batch"] % here["batch"]:
                yield f"{name} was saved within what is one batch here; keep its batch size"
            elif resized and is_dealt_by_files(self.value):
                yield (
                    f"each rank has read its own part of {name}, so another number of ranks would "
                    "lose and repeat samples; keep that number, or read it with stepwell.Streams"
                )

    def load(self, state: Any) -> None:
        loader = self.value
        if "epoch" in state:
            vars(loader)["iteration"] = self._saved_epoch = state["epoch"]
            self._batches = -(-state["batches"] * state["batch"] // total_batch(loader))
        elif not state.get("_iterator_finished"):  # torchdata's, as stepwell once saved it
            snapshot = state.get("_snapshot", {}).get("_snapshot_step", 0)
            self._batches = state.get("_num_yielded", snapshot)
        self._resumes, self._knows_epoch = True, False

    def _take(self, notes: dict[str, Any], resized: bool) -> None:
        self._drawn = {key: from_json(state) for key, state in notes.get("drawn", {}).items()}
        self._order, self._ended = notes.get("order", {}), notes.get("ended", False)
        self._resized = resized
        if "generators" in notes:
            set_random_state(self.value, {"own": from_json(notes["generators"])})
        seeded = (one for one in parts_of(self.value) if hasattr(one, "initial_seed"))
        for sampler, seed in zip(seeded, notes.get("seeds", ()), strict=False):
            sampler.initial_seed = seed

    def epoch_is_read(self, reader: str) -> None:
        if reader == "skip_first_batches":
            raise InvalidError(
                f"'{self.name}' is tracked, and goes on from its saved place by itself; leave "
                "skip_first_batches out"
            )
        self._knows_epoch = True

    def pass_begins(self) -> None:
        self._early = None if self._fetching else self._early_pass()
        self.batches_to_skip()

    def batch_is_fetched(self) -> None:
        if self._fetching:
            return
        if self._early is None or self._resumes:
            raise InvalidError(
                f"this iterator of '{self.name}' gave a batch before the restore, so it cannot go "
                "on from the saved place; call iter() again after the restore"
            )
        self._asked = self._asked or random_state(self.value)

    def batches_to_skip(self) -> int:
        return next(self._early) if self._early else 0

    def pass_ends(self) -> None:
        self._batches, self._ended, self._drawn, self._order = 0, False, {}, {}
        self._early = None

    def _early_pass(self) -> Iterator[int]:
        """An iterator that was made before `track` runs Accelerate's own code, and not `one_pass`.
        That asks how many batches to skip before it hands out each, and so moves this on."""
        loader, now = self.value, random_state(self.value)
        resumes, self._resumes = self._resumes, False
        is_in_epoch = self._knows_epoch and vars(loader)["iteration"] == self._saved_epoch
        # A pass that is to be empty skips all of its batches.
        if not (resumes and (self._ended and is_in_epoch or self._resumed(lambda: iter(())))):
            self._begin_epoch()
        done = self._batches
        set_random_state(loader, self._drawn.setdefault("first", now))
        with self._skipping(0):
            yield done
        for number in itertools.count(1):
            if number > done:
                self._batches, self._ended = number, loader.end_of_dataloader
                self._drawn["last"], self._peeked = self._asked or now, False
            elif number == done:
                set_random_state(loader, {"global": now["global"]} if self._resized else now)
            elif number == done - 1 and "last" in self._drawn:
                set_random_state(loader, self._drawn["last"])
            self._asked = None
            yield done

    def one_pass(self) -> Iterator[Any]:
        batches = self._begin()
        while True:
            if self._resumes:  # the restore came in mid-pass
                batches = self._begin()
            generators = random_state(self.value)
            if (batch := self._fetch(batches)) is _END:
                break
            self._drawn["last"] = generators
            self._batches, self._ended = self._batches + 1, self.value.end_of_dataloader
            yield batch
            self._peeked = False
        self.pass_ends()

    def _fetch(self, batches: Iterator[Any]) -> Any:
        self._fetching = True
        try:
            return next(batches, _END)
        finally:
            self._fetching = False

    def _begin(self) -> Iterator[Any]:
        resumes, self._resumes = self._resumes, False
        if self._peeked:
            self._warn(
                f"'{self.name}' went on from its saved place, but the loop was left after one "
                "batch, so the epoch starts anew; look at a batch before the restore"
            )
        self._peeked = False
        if resumes and (batches := self._resumed(self._caught_up)) is not None:
            return batches
        self._begin_epoch()
        return self._stock_pass(0)

    def _begin_epoch(self) -> None:
        self._batches, self._ended, self._order = 0, False, {}
        self._drawn = {"first": random_state(self.value)}

    def _resumed(self, catch_up: Callable[[], Iterator[Any]]) -> Iterator[Any] | None:
        """None if a new epoch begins."""
        loader, saved = self.value, self._saved_epoch
        epoch = vars(loader)["iteration"]
        if loader.persistent_workers and (saved or self._ended):
            self._start_workers()
        if not self._batches or (self._ended and epoch - 1 == saved):
            return None
        if saved not in (None, epoch):
            raise InvalidError(
                f"'{self.name}' was saved in epoch {saved}, but is now set to {epoch}; {_EPOCHS}"
            )
        if not self._ended:
            self._peeked = True
            return catch_up()
        vars(loader)["iteration"] += 1
        # The checkpoint is from before what the script does at the end of this epoch.
        if self._knows_epoch:
            return iter(())
        self._warn(
            f"'{self.name}' was saved at the last batch of epoch {epoch}, and goes on with the "
            f"next. If the script counts epochs, {_EPOCHS}, which ends that one first"
        )
        return None

    def _caught_up(self) -> Iterator[Any]:
        loader, done, now = self.value, self._batches, random_state(self.value)
        loads_all = isinstance(loader, DataLoaderDispatcher) or isinstance(
            loader.dataset, IterableDataset
        )
        replays = done if loads_all or workers_draw(loader) else min(done, 2)
        set_random_state(self.value, self._drawn.setdefault("first", now))
        batches = self._stock_pass(done - replays)
        for left in range(replays, 0, -1):
            if left == 1 and replays > 1 and "last" in self._drawn:
                set_random_state(loader, self._drawn["last"])
            self._fetch(batches)
        # In another layout the sampler has read ahead to another place.
        set_random_state(self.value, {"global": now["global"]} if self._resized else now)
        return batches

    def _start_workers(self) -> None:
        """In the unbroken job they were running, so that starting them drew no seed."""
        now = random_state(self.value)
        if workers_draw(self.value):
            self._warn(
                f"the persistent workers of '{self.name}' draw other random numbers after a resume "
                "than in an unbroken job"
            )
        base = self.value.base_dataloader
        if base._iterator is None:
            iter(base)
        set_random_state(self.value, now)

    def _stock_pass(self, skip: int) -> Iterator[Any]:
        batches = self._stock.__iter__(self.value)
        with self._skipping(skip):
            first = list(itertools.islice(batches, 1))
        yield from first
        yield from batches

    @contextlib.contextmanager
    def _skipping(self, skip: int) -> Iterator[None]:
        """Around a pass's first batch: gives it a sampler that leaves out `skip` batches."""
        base = self.value.base_dataloader
        indices = _Indices(base._index_sampler, functools.partial(self._indices, skip))
        key = "sampler" if base.batch_sampler is None else "batch_sampler"

        def new_iterator() -> Any:
            own, vars(base)[key] = vars(base)[key], indices
            try:
                return type(base)._get_iterator(base)
            finally:
                vars(base)[key] = own

        if not isinstance(base.dataset, IterableDataset):
            vars(base)["_get_iterator"] = new_iterator
            if base._iterator is not None:  # that of persistent workers
                base._iterator._index_sampler = indices
        try:
            yield
        finally:
            vars(base).pop("_get_iterator", None)
            indices.begin = iter

    def _indices(self, skip: int, sampler: Any) -> Iterator[Any]:
        with self._recorded_order():
            indices = iter(sampler)
            first = list(itertools.islice(indices, 1))
        start = first[0][:1] if first and isinstance(first[0], list) else first
        mark = zlib.crc32(repr(start).encode())
        if self._order.setdefault("mark", mark) != mark:
            self._order["mark"] = mark
            self._warn(
                f"the sampler of '{self.name}' gives this epoch another order than before the "
                "restore, so some samples are repeated and others left out; make its order follow "
                "from set_epoch, or from a torch.Generator called `generator`"
            )
        yield from itertools.islice(itertools.chain(first, indices), skip, None)

    @contextlib.contextmanager
    def _recorded_order(self) -> Iterator[None]:
        """Accelerate gives a RandomSampler a generator only on several ranks. So the one that the
        order comes from is noted, wherever the sampler has it from, and lent to it at a resume."""
        sampler: Any = next(
            (one for one in parts_of(self.value) if type(one) is RandomSampler), None
        )
        if sampler is None:
            yield
            return
        own = sampler.generator
        if own is None:
            seed = int(torch.empty((), dtype=torch.int64).random_())  # as the sampler would
            sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        state = self._order.setdefault("generator", state_of(sampler.generator).hex())
        set_state(sampler.generator, bytes.fromhex(state))
        try:
            yield
        finally:
            sampler.generator = own

    def _warn(self, message: str) -> None:
        if PartialState().is_main_process:
            _core.warn(message)


class StatefulLoader(Tracked):
    """use_stateful_dataloader, over data that says where it is. That state lacks the epoch."""

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        loader = self.value
        ended = loader.end_of_dataloader and loader in loader.gradient_state.dataloader_references
        return super().notes(split, rows) | {"epoch": loader.iteration + bool(ended)}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if plan.stored.ranks != context.ranks and rank is None:
            plan.differences.append(
                f"'{self.name}' has its data's own state, which holds only for the "
                f"{plan.stored.ranks} ranks that saved it; keep that number"
            )
        super().plan(plan, saved, rank, context)
        if (epoch := plan.stored.notes(self.name, rank).get("epoch")) is not None:
            plan.loads.append(lambda: setattr(self.value, "iteration", epoch))


class _Indices:
    """Stands in for a loader's sampler."""

    def __init__(self, sampler: Any, begin: Callable[[Any], Iterator[Any]]) -> None:
        self._sampler, self.begin = sampler, begin

    def __iter__(self) -> Iterator[Any]:
        return self.begin(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


def _watched_class(tracked: Loader, stock: Any) -> type:
    """A loop calls the __iter__ of the class, and the loader has no hooks."""

    class Watched(stock):  # type: ignore[misc]
        _stepwell_stock = stock

        def __iter__(self) -> Iterator[Any]:
            return tracked.one_pass()

        def begin(self) -> None:
            tracked.pass_begins()
            super().begin()

        def end(self) -> None:
            super().end()
            if tracked._early:
                tracked.pass_ends()

        @property
        def skip_batches(self) -> Any:
            return vars(self)["skip_batches"] + tracked.batches_to_skip()

        @skip_batches.setter
        def skip_batches(self, count: int) -> None:
            self.__dict__["skip_batches"] = count

        def _update_state_dict(self) -> None:
            tracked.batch_is_fetched()
            super()._update_state_dict()

        @property
        def iteration(self) -> Any:
            tracked.epoch_is_read(sys._getframe(1).f_code.co_name)
            return vars(self)["iteration"]

        @iteration.setter
        def iteration(self, epoch: int) -> None:
            self.__dict__["iteration"] = epoch

    return Watched


def _set_class(loader: Any, kind: type) -> None:
    # Its own __class__ is a property, by which it passes for a DataLoader.
    vars(object)["__class__"].__set__(loader, kind)
