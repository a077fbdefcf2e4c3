"""One rank's part in a job."""

import contextlib
import fnmatch
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Literal, Self, SupportsFloat

from . import _core, _errors, _group, _jax_group, _peft, _pretrained, _process, _stacks, _workers
from ._batches import Batches
from ._errors import Error, InvalidError, NotOwnerError, Stopped
from ._kinds import adopt
from ._options import (
    Import,
    Keep,
    Location,
    Time,
    Timeouts,
    dotted,
    encode_location,
    interval,
    nanoseconds,
    numbers_of,
    plain_config,
    whole,
)
from ._streams import Streams
from ._subsets import Subset
from ._tracker import Tracker, check_name

_IMPORTED = "stepwell.imported"
# A longer run is no other run.
_LENGTHS = frozenset(
    f"{prefix}{unit}"
    for prefix in ("", "max_", "num_", "n_", "total_", "num_train_")
    for unit in ("steps", "epochs")
)


class Run:
    """Saves and restores the objects that it tracks. All ranks make the same calls in one order.

    docs/python-reference.md describes the options.
    """

    _find_ranks = staticmethod(_group.world)

    def __init__(
        self,
        location: Location | None = None,
        *,
        every: int | str | timedelta | None = "10 min",
        in_memory: int | str | timedelta | None = None,
        keep: Keep | None = None,
        config: object = None,
        may_change: Sequence[str] = (),
        allow_change: bool = False,
        start_from: Location | int | Import | None = None,
        takeover: bool = False,
        versions: Mapping[str, str] | None = None,
        rng: bool = True,
        allow_nan: bool = False,
        overlap: bool = False,
        timeouts: Timeouts | None = None,
        max_time: Time = 0,
        stop_signals: Sequence[int | str] = ("USR1", "TERM"),
        shards: int | Literal["all"] = "all",
        compare: Literal["sample", "all"] = "sample",
        memory: int | str = 0,
        copies: int = 2,
        max_failures: int = 5,
        retry_after: Time = 30,
        may_be_new_after_restart: bool = False,
        elastic: bool = False,
    ) -> None:
        if not isinstance(keep, Keep | None) or not isinstance(timeouts, Timeouts | None):
            raise InvalidError("keep takes a stepwell.Keep, and timeouts a stepwell.Timeouts")
        if compare not in ("sample", "all"):
            raise InvalidError(f"compare must be 'sample' or 'all', not {compare!r}")
        signals = [_core.parse_signal(str(one)) for one in _listed(stop_signals)]
        self._every, every_time = interval("every", every)
        self._in_memory, in_memory_time = interval("in_memory", in_memory)
        self._versions = {name: str(version) for name, version in (versions or {}).items()}
        self._allow_nan = allow_nan
        self._overlap = overlap
        self._location = encode_location(location)
        self._import = start_from if isinstance(start_from, Import) else None
        self._import_limit = (timeouts and timeouts.start) or "30 min"
        start_from = None if self._import else start_from
        self._options: dict[str, object] = {
            "location": self._location,
            "start_from": os.fsencode("" if start_from is None else str(start_from)),
            "allow_change": bool(allow_change),
            "takeover": bool(takeover),
            "every_time": every_time,
            "in_memory_time": in_memory_time,
            "max_time": nanoseconds("max_time", max_time),
            "stop_signals": signals,
            "shards": 0 if shards == "all" else whole("shards", shards, 1),
            "compare_all": compare == "all",
            "memory": _core.parse_bytes(str(memory)),
            "copies": whole("copies", copies, 0),
            "max_failures": whole("max_failures", max_failures, 1),
            "retry_after": nanoseconds("retry_after", retry_after),
            "may_be_new_after_restart": bool(may_be_new_after_restart),
            "elastic": bool(elastic),
            **(keep or Keep())._options(),
            **(timeouts or Timeouts())._options(),
        }
        self._core: _core.Run | None = None
        self._finished = False
        self._last: tuple[int, int | None] = (0, None)  # step and published step, once finished
        self._total = 0
        self._open_step: int | None = None  # the one that `steps` has handed out
        self._loops = 0  # begun by `steps`
        self._unsaved_steps = False
        self._ctrl_c = _process.CtrlC()
        self._tenure: _process.Tenure | None = None
        self._in_with_block = self._replaced = False
        self._metrics: dict[str, float] = {}
        self._metadata: dict[str, str] = {}
        self._side_files: dict[str, bytes] = {}
        self._must_track: list[Batches] = []
        self._before_start: list[Callable[[], None]] = []
        self._config = None if config is None else self._remember(config, _listed(may_change))

        _group.stand_by()
        if name := os.environ.get("STEPWELL_STOP_SIGNAL"):
            signals = [*signals, _core.parse_signal(name)]
        _workers.stop_signals.update(signals)
        # From here on, a stop signal waits for the first step.
        self._signals = _core.StopSignals(signals)
        try:
            self._is_undecided = self._find_ranks is _group.world and _group.is_undecided()
            if self._is_undecided:
                _jax_group.announce(self._location)
            self._group = self._find_ranks(None if self._is_undecided else self._location)
            _process.check_ranks_are_own(self._group)
        except BaseException:
            self._signals.close()  # a notebook keeps the traceback, and so this object
            raise
        self._tracker = Tracker(self._group, bool(allow_change))
        self._tracker.compares_all = compare == "all"
        self._jax_processes = _jax_group.processes()
        if rng:
            self._tracker.add_generators()

    def _remember(self, config: object, may_change: Sequence[object]) -> str:
        plain = plain_config(config)
        if not isinstance(plain, dict):
            raise InvalidError(f"config must be a dict, dataclass or namespace, not {config!r:.80}")
        identity: dict[str, str] = {}
        compared: dict[str, str] = {}
        for key, value in dotted(plain).items():
            word = key.rpartition(".")[2]
            if word == "local_rank" or any(fnmatch.fnmatchcase(key, str(p)) for p in may_change):
                continue
            (compared if word in _LENGTHS else identity)[key] = value
        self._options |= {"identity": identity, "config": compared}
        return json.dumps(plain)

    def _decide(self, needs_all: bool) -> None:
        """JAX's processes that no launcher has started may all make a run that only one uses."""
        if self._is_undecided and not self._finished:
            self._group = self._tracker._group = _group.world(self._location, needs_all)
            self._is_undecided = False
            _process.check_ranks_are_own(self._group)

    @property
    def rank(self) -> int:
        self._decide(needs_all=True)
        return self._group.rank

    @property
    def ranks(self) -> int:
        self._decide(needs_all=True)
        return self._group.size

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._core.step() if self._core else self._last[0]

    @property
    def published_step(self) -> int | None:
        """Of the newest checkpoint that this job has published or resumed from."""
        return self._core.published_step() if self._core else self._last[1]

    def track(self, **objects: object) -> None:
        """Names what is saved and restored. The one called `model` is what `export` writes."""
        if self._core or self._finished:
            raise InvalidError("track objects before restore() or steps(), which fill them")
        for name in objects:
            check_name(name)
            if name in self._tracker.objects:
                raise InvalidError(f"'{name}' is tracked twice; give each object its own name")
        self._tracker.objects |= {
            name: adopt(name, value, self._allow_nan)
            for name, value in objects.items()
            if value is not None
        }

    def restore(self, steps: int = 0) -> int:
        """Claims the run and loads its newest good checkpoint. Returns its step, or 0.

        `steps` is the step at which training is complete, if that is known.
        """
        self._require_unfinished()
        if self._core:
            raise InvalidError("the run has been restored already; run.step says where it is")
        self._total = whole("steps", steps)
        _stacks.offer(os.getpid())
        with self._failing_the_job():
            if self._is_undecided:
                self._decide(any(one.needs_other_processes() for one in self._tracker.members()))
            if not self._jax_processes:
                _group.check_late_jax(self._group, self._location)
            options = self._options | self._late_options()
            while self._before_start:
                self._before_start.pop()()
            if earlier := _process.left_open(self._location):
                earlier._give_way()
            self._core = core = _core.Run(self._group, options)
            self._tenure = _process.Tenure(self, core, self._location)
            if model := self._tracker.objects.get("model"):
                stages = [member.value for member in model.members()]
                tied = model.value.tied if isinstance(model.value, Subset) else None
                files = _pretrained.config_files(*stages, tied=tied, warns=self.rank == 0)
                self._side_files = files | self._side_files
            self._hand_over_extras()
            self._tracker.start(core, self._overlap)
            self._tenure.begin_training()
            # As after going on from memory.
            self._unsaved_steps = core.step() > (core.published_step() or 0)
            # The checkpoint's has replaced it.
            if self._config is not None:
                core.set_metadata("config", self._config)
            if adapters := model and _peft.record_of(model.value):
                core.set_metadata(_peft.KEY, adapters)
            if self._import:
                self._start_from(self._import)
        return self.step

    def _start_from(self, source: Import) -> None:
        """Makes the folder's state the first checkpoint, unless there is one."""
        core, path = self._started(), os.fsdecode(source.path)
        name = os.path.basename(os.path.abspath(path)).encode(errors="replace").decode()
        if core.published_step() is not None:
            if self.rank == 0 and core.metadata(_IMPORTED) != name:
                _core.warn(f"{path} is not imported, as the run has a checkpoint to go on from")
            return
        from ._import import Importer  # which needs PyTorch

        with self.long_work(f"importing {path}", self._import_limit):
            importer = Importer(source, self._tracker, self._group, self._options)
            step = importer.load()
        core.set_metadata(_IMPORTED, name)
        core.save(step)
        core.wait()
        self._tracker.release()
        importer.report(self._location)

    def _give_way(self) -> None:
        """To a later Run of this process, as when a notebook's cell is run again."""
        if self._in_with_block:
            return
        with contextlib.suppress(Error):
            self.wait()
        self._replaced = True
        self.fail(Error("it was left open, and its process has opened the run again"))

    def _late_options(self) -> dict[str, object]:
        values = [tracked.value for tracked in self._tracker.members()]
        if not any(name[0] != "@" for name in self._tracker.objects):
            raise InvalidError("nothing is tracked; first call run.track(model=model, ...)")
        batches = [value for value in values if isinstance(value, Batches)]
        if any(one not in batches for one in self._must_track):
            raise InvalidError("track the Batches of the lanes, as in run.track(data=batches)")
        if self._options["elastic"]:
            _group.refuse_own_collectives()
            if any(isinstance(value, Streams) for value in values):
                raise InvalidError(
                    "a stepwell.Streams cannot be elastic, as a lost rank takes its place in the "
                    "data with it; use stepwell.Batches, or `in_memory` in place of `elastic`"
                )
        by_epochs = any(length and length.epochs for length in (self._every, self._in_memory))
        if by_epochs and len(batches) != 1:
            raise InvalidError(
                "to save by epochs, track one stepwell.Batches; or give a step count"
            )
        per_epoch = batches[0].per_epoch if by_epochs else 0
        return {
            "steps": self._total,
            "every_steps": self._every.in_steps(per_epoch) if self._every else 0,
            "in_memory_steps": self._in_memory.in_steps(per_epoch) if self._in_memory else 0,
            "versions": self._tracker.versions() | self._versions,
        }

    def steps(self, total: int) -> Iterator[int]:
        """Restores, and then counts from the restored step up to `total`.

        It saves when a save is due and at the end, which finishes the run. After a stop signal it
        saves and raises Stopped.
        """
        total = whole("the number of steps", total)
        if self._core is None:
            self.restore(total)
        elif self._total not in (0, total):
            raise InvalidError(f"this run was restored to train {self._total} steps, not {total}")
        return self._loop(total)

    def _loop(self, total: int) -> Iterator[int]:
        core = self._started()
        self._tracker.before_steps()
        number = self._loops = self._loops + 1
        core.set_in_loop(True)
        self._ctrl_c.catch(core)
        try:
            while (step := core.step()) < total and core.keep_going():
                self._open_step = step
                yield step
                if self._started().step() == step:
                    core.end_step()
                    self._tracker.release()
                self._open_step = None
            self._finish(save=True)
        except GeneratorExit:
            # The script may go on to a barrier, and not to finish().
            if self._core and not self._forked() and self._loops == number:
                core.set_in_loop(False)
            raise
        finally:
            self._ctrl_c.leave()

    def end_step(self) -> None:
        """Counts a step of a loop of your own, and saves if a save is due. May raise Stopped."""
        if self._open_step is not None:
            raise InvalidError("run.steps() counts the steps itself; leave end_step() out")
        goes_on = self._started().end_step()
        self._unsaved_steps = True
        self._after_step(goes_on)

    def _end_batch(self) -> None:
        """For adapters: a stall is judged by batches, where steps are epochs or only saves."""
        if self._core:
            self._core.end_batch()

    def save(self, step: int) -> None:
        """Copies the state as it is after `step` steps, and publishes it in the background."""
        step = whole("step", step)
        if self._finished and step == self.published_step:
            return
        if step == self._open_step:
            raise InvalidError(
                f"step {step} of run.steps() is under way, and a checkpoint is named by the steps "
                f"that are done; after the update, call run.save(step + 1)"
            )
        if self._core is None and not self._finished:
            self._tracker.may_restore = False
            self.restore()
        self._started().save(step)
        self._unsaved_steps = False
        self._after_step(self._started().keep_going())

    def _after_step(self, goes_on: bool) -> None:
        self._tracker.release()
        if not goes_on and self._open_step is None and not 0 < self._total <= self.step:
            self._finish(save=True)

    def wait(self) -> None:
        """Waits for the save in flight. If the newest save failed it raises; training can go on."""
        if self._core:
            self._core.wait()

    def request_stop(self) -> None:
        """Asks all ranks to save and stop at one coming step, from any rank and any thread."""
        self._started().request_stop()

    def finish(self) -> None:
        """Waits for the last save and gives up the run, as the end of a `with` block does."""
        if self._core is None or self._forked():
            self._close()
            return
        half_done = self._open_step == self.step
        if half_done and self.rank == 0:
            _core.warn(
                f"the loop was left in the middle of step {self.step}, which is not saved; to keep "
                "it, call run.save(step + 1) before leaving"
            )
        self._finish(save=self._unsaved_steps and not half_done)

    def _finish(self, save: bool) -> None:
        with self._failing_the_job():
            stopped = self._started().finish(save)
        pressed = self._ctrl_c.pressed
        self._close()
        if pressed:
            raise KeyboardInterrupt
        if stopped:
            raise Stopped(self.step)

    def fail(self, error: BaseException) -> None:
        """Ends the job on all ranks with `error` as the cause, as leaving a `with` block does."""
        try:
            if self._core and not self._forked():
                code, text = _errors.describe(error)
                failure = _errors.from_code(*self._core.fail(code, text))
                # A dead rank shows first as a broken connection in someone else's library.
                if text not in str(failure):
                    error.add_note(f"The job had already failed: {failure}")
            elif isinstance(error, InvalidError) and not self._core and not self._finished:
                # Python exits with 1, which is worth a restart.
                _core.tell_launch_of_refusal(_errors.describe(error)[1])
        finally:
            self._close()

    def __enter__(self) -> Self:
        self._in_with_block = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.finish()
        else:
            self.fail(error)

    def log(
        self,
        values: Mapping[str, SupportsFloat] = {},
        /,
        *,
        step: int | None = None,
        **more: SupportsFloat,
    ) -> None:
        """Adds a point to each curve. Only rank 0's count, and it never waits for storage."""
        core = self._started()
        if step is None:
            # As a checkpoint is, a point is named by the steps that are done with this one.
            step = core.step() if self._open_step is None else self._open_step + 1
        core.log(numbers_of({**values, **more}), whole("step", step))

    def set_metrics(
        self, values: Mapping[str, SupportsFloat] = {}, /, **more: SupportsFloat
    ) -> None:
        """Rank 0's go into every later checkpoint, where they feed `keep.best`."""
        self._metrics |= numbers_of({**values, **more})
        self._hand_over_extras()

    def set_side_file(self, name: str, content: str | bytes) -> None:
        """Rank 0's, such as config.json, lie beside the weights in every later checkpoint."""
        self._side_files[name] = content.encode() if isinstance(content, str) else content
        self._hand_over_extras()

    def set_metadata(self, key: str, value: str) -> None:
        """Rank 0's goes into every later checkpoint. Restoring replaces it with the saved one."""
        self._metadata[key] = value
        self._hand_over_extras()

    def metadata(self, key: str) -> str | None:
        self._require_unfinished()
        return self._core.metadata(key) if self._core else self._metadata.get(key)

    def _hand_over_extras(self) -> None:
        self._require_unfinished()
        while self._core and self._metrics:
            self._core.set_metric(*self._metrics.popitem())
        while self._core and self._side_files:
            self._core.set_side_file(*self._side_files.popitem())
        while self._core and self._metadata:
            self._core.set_metadata(*self._metadata.popitem())

    @contextlib.contextmanager
    def long_work(self, what: str, limit: Time) -> Iterator[None]:
        """Lets this rank hold the others up for `limit`, and not only for `timeouts.rank`."""
        time = nanoseconds("limit", limit)
        if time == 0:
            raise InvalidError("long work needs a limit above zero")
        core, begun, done = self._core, threading.Event(), threading.Event()
        if core is None or self._forked():
            yield
            return

        def wait() -> None:
            begun.set()
            done.wait()

        def declare() -> None:
            # The library takes the work as a function, and a `with` block has none to give.
            try:
                core.long_work(str(what), time, wait)
            finally:
                begun.set()

        thread = threading.Thread(target=declare, daemon=True)
        thread.start()
        try:
            begun.wait()
            yield
        finally:
            done.set()
            thread.join()

    def _forked(self) -> bool:
        """A child that leaves the `with` block leaves the run to its parent."""
        return self._tenure is not None and self._tenure.process != os.getpid()

    def _require_unfinished(self) -> None:
        if self._replaced:
            raise NotOwnerError("a later stepwell.Run of this process has the run; use that one")
        if self._finished:
            raise InvalidError("the run is finished; make a new stepwell.Run to go on with it")

    def _started(self) -> _core.Run:
        if self._core is None:
            self._require_unfinished()
            raise InvalidError("call run.restore() or run.steps() first")
        return self._core

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def _close(self) -> None:
        self._last = self.step, None if self._forked() else self.published_step
        core, self._core, self._finished, self._open_step = self._core, None, True, None
        self._ctrl_c.leave()
        if self._tenure:
            self._tenure.end()
        if core:
            core.close()
        self._signals.close()
        self._tracker.close()
        self._tracker = Tracker(self._group, False)


class LoneRun(Run):
    """For adapters whose processes each train a model of their own, also under a launcher."""

    _find_ranks = staticmethod(lambda location=None, needs_all=False: _core.Group.alone())


def _listed(values: Sequence[object]) -> Sequence[object]:
    return [values] if isinstance(values, str) else values
