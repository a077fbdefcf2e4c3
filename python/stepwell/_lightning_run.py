"""The run behind Lightning's CheckpointIO."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from . import _core, _group
from ._boxes import How
from ._errors import Error, InvalidError, NotFoundError
from ._memory import Rows
from ._objects import Context, Tracked
from ._options import Location, dotted, encode_location, plain_config
from ._process import canonical
from ._reading import CheckpointInfo, Reader
from ._run import Run
from ._step_metrics import StepMetrics
from ._stored import Plan

RESUME = "stepwell:resume"
BEST = "stepwell:best"
_PATHS = "lightning.paths"
_CHECKPOINT_PATH = re.compile(r"(.+)/steps/(\d+-\w+-\d+)/*")
_NOT_RESUMED = (
    "the run has checkpoints that this training does not start from; pass "
    "ckpt_path=checkpoint_io.resume() to fit(), or use another location"
)


class LightningRun:
    def __init__(self, location: Location | None, options: dict[str, Any]) -> None:
        self._location = location
        # Lightning has its own handlers for signals, and does not save random generators.
        self._options = {"every": None, "stop_signals": (), "rng": False, **options}
        self._run: Run | None = None
        self._step: int | None = None  # that was last saved or resumed from
        self._scores: dict[str, Any] = {}  # of that step
        self._steps: dict[str, int] = {}  # by the paths that Lightning knows them under
        self._state: dict[str, Any] = {}
        self._metrics = StepMetrics()
        self._fitting = False
        self._together = False  # whether all ranks take part in this fit's run
        self._others_wait = False  # to hear whether rank 0 saves

    def checkpoints(self) -> list[CheckpointInfo]:
        with contextlib.suppress(NotFoundError):
            return Reader(self._location).checkpoints()
        return []

    def resume(self) -> str | None:
        if self.checkpoints():
            return RESUME
        if self._options.get("start_from") is not None:
            raise InvalidError(
                "with Lightning, start_from only rolls back, and the run has no checkpoint; to "
                "start from another run, call stepwell.open(other).latest().load(model=module)"
            )
        return None

    def start_of_fit(self, trainer: Any, path: Location | None, together: bool) -> Location | None:
        """The path to load. It refuses now what the first save would refuse."""
        self._together = together
        self._fitting = together or trainer.world_size == 1 or trainer.is_global_zero
        if path == RESUME:
            return path
        which = None if path is None else self._find(str(path))
        if not trainer.checkpoint_callbacks and trainer.is_global_zero:
            _core.warn("checkpointing is off, so only trainer.save_checkpoint saves to the run")
        if not (checkpoints := self.checkpoints()):
            self.resume()
            return path
        if which in (checkpoints[-1].id, checkpoints[-1].step):
            return RESUME
        if not trainer.checkpoint_callbacks:
            return path
        if which is not None:
            raise InvalidError(
                f"{path} is not the run's latest checkpoint; to roll back to it, make the plug-in "
                f"with start_from={which!r}, and pass ckpt_path=checkpoint_io.resume() to fit()"
            )
        # A Trainer that has fitted goes on from where it is.
        if path is not None or trainer.global_step < checkpoints[-1].step:
            raise InvalidError(_NOT_RESUMED)
        return path

    def start_of_training(self) -> None:
        if self._fitting and not self._run:
            self._reopen()

    def end_batch(self) -> None:
        if self._run:
            self._run._end_batch()

    @contextlib.contextmanager
    def saving(self, first_rank: bool) -> Iterator[None]:
        """Lightning calls `save` on rank 0 alone, which tells the others whether to join in."""
        if self._together and not first_rank and (step := _group.world().broadcast("")):
            (self._run or self._reopen()).save(int(step))
            self._step = int(step)
        self._others_wait = self._together and first_rank
        try:
            yield
        finally:
            self._tell_others("")

    def _tell_others(self, step: str) -> None:
        if self._others_wait:
            self._others_wait = False
            _group.world().broadcast(step)

    def save(self, checkpoint: dict[str, Any], path: str) -> None:
        step, scores = checkpoint["global_step"], _scores(checkpoint, path)
        _check_callbacks(path, reused=self._steps.get(path, step) != step)
        self._steps[path] = step
        if step != self._step or not self._add_scores(step, scores):
            self._tell_others(str(step))
            run = self._run or self._reopen()
            run.set_metadata(_PATHS, json.dumps(self._steps))
            self._metrics.set(run, scores)
            self._state |= {
                "model": checkpoint["state_dict"],
                "trainer": checkpoint | {"state_dict": None},
            }
            try:
                run.save(step)
            finally:
                self._state.clear()
            self._step, self._scores = step, scores
        # Lightning's next act is to have Slurm end the job.
        if self._run and os.path.basename(path).startswith("hpc_ckpt_"):
            self._run.wait()

    def load(self, path: str) -> dict[str, Any] | None:
        """None if `path` is an ordinary file."""
        if path == RESUME and self._fitting:
            self._step = self._open().published_step
        # Rank 0 chooses for all.
        several = dist.is_available() and dist.is_initialized()
        which = [None if several and dist.get_rank() != 0 else self._choose(path)]
        if several:
            dist.broadcast_object_list(which)
        if which[0] is None:
            return None
        if not self._state:
            with Reader(self._location).checkpoint(which[0]) as checkpoint:
                self._state |= {name: checkpoint.read(name) for name in ("model", "trainer")}
        if self._run and self._run.rank == 0:
            _warn_of_changes(self._state["trainer"])
        return dict(self._state.pop("trainer"), state_dict=self._state.pop("model"))

    def forget(self, path: str) -> bool:
        """Whether `path` stood for a checkpoint of the run."""
        return self._steps.pop(path, None) is not None

    def close(self) -> None:
        run, together = self._run, self._together
        self._run, self._fitting, self._together = None, False, False
        if run is None:
            return
        # Lightning also calls this while it handles an exception.
        trainer = calling_trainer()
        if (error := sys.exception()) and (trainer is None or trainer.interrupted):
            with contextlib.suppress(Error):
                run.wait()
            run.fail(error)
        else:
            if together:
                # Rank 0's hooks may take longer than the others would wait in finish().
                _group.world().broadcast("")
            run.finish()

    def _add_scores(self, step: int, scores: dict[str, Any]) -> bool:
        """For a step that a second callback saves again. False if its first save has failed."""
        if scores.keys() <= self._scores.keys():
            return True
        if self._run:
            with contextlib.suppress(Error):
                self._run.wait()
            if self._run.published_step != step:
                return False
        with Reader(self._location, name="lightning").checkpoint(step) as checkpoint:
            checkpoint.report(scores)
        self._scores |= scores
        return True

    def _choose(self, path: str) -> int | str | None:
        if path != RESUME:
            return self._find(path)
        if self._fitting:
            return self._step
        # Testing must neither claim the run nor mark it complete.
        with Reader(self._location).latest() as latest:
            return latest.id

    def _find(self, path: str) -> int | str | None:
        """The checkpoint that `path` means, or None for an ordinary file."""
        if self._run:
            self._run.wait()
        if path == BEST:
            with Reader(self._location).best() as best:
                return best.id
        if path in self._steps:
            return self._steps[path]
        named = _CHECKPOINT_PATH.fullmatch(path)
        if named or _place(path) == _place(self._location) or os.path.isdir(path):
            return self._find_folder(*(named.groups() if named else (path, "latest")))
        with contextlib.suppress(NotFoundError), Reader(self._location).latest() as latest:
            step: int | None = json.loads(latest.metadata.get(_PATHS, "{}")).get(path)
            return step
        return None

    def _find_folder(self, run: str, which: str) -> str:
        if _place(run) != _place(self._location):
            raise InvalidError(
                f"ckpt_path names the folder {run}, which is not this plug-in's run; pass "
                "checkpoint_io.resume() or a .ckpt file, or for another run's weights call "
                "stepwell.open(other).latest().load(model=module)"
            )
        with Reader(self._location).checkpoint(which) as checkpoint:
            return checkpoint.id

    def _open(self) -> Run:
        run = (Run if self._together else _FirstRanksRun)(self._location, **self._options)
        # A score may be NaN, and is no reason to refuse good weights.
        hows = {"model": How(allow_nan=run._allow_nan), "trainer": How(allow_nan=True)}
        part = _Part if not self._together else _GatheredPart if run.rank == 0 else _AbsentPart
        run._tracker.objects |= {name: part(name, self._state, how) for name, how in hows.items()}
        run.restore()
        self._steps = json.loads(run.metadata(_PATHS) or "{}") | self._steps
        self._run = run
        return run

    def _reopen(self) -> Run:
        refusal = InvalidError(_NOT_RESUMED)
        # Where it shows without a claim, the run is left as it is.
        if self._step is None and self.resume():
            raise refusal
        run = self._open()
        self._state.clear()
        if run.published_step != self._step:
            self._run = None
            run.fail(refusal)
            raise refusal
        return run


def calling_trainer() -> Any:
    """Lightning does not tell a CheckpointIO what it is doing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _place(location: Location | None) -> bytes:
    return canonical(encode_location(location))


def _warn_of_changes(checkpoint: dict[str, Any]) -> None:
    """Not refused, since hyperparameters also hold paths, lengths and numbers of workers."""
    trainer = calling_trainer()
    changes = []
    for holder in (trainer.lightning_module, trainer.datamodule) if trainer else ():
        if holder is None:
            continue
        saved = checkpoint.get(holder.CHECKPOINT_HYPER_PARAMS_KEY, {})
        here, before = (dotted(plain_config(dict(values))) for values in (holder.hparams, saved))
        changes += [
            f"{key} is {value:.200} here and was {before[key]:.200}"
            for key, value in here.items()
            if before.get(key, value) != value
        ]
    if changes:
        _core.warn(
            f"going on with other hyperparameters: {'; '.join(changes)}. The weights, and the "
            "optimizer's settings such as its learning rate, are the checkpoint's all the same"
        )


def _check_callbacks(path: str, reused: bool) -> None:
    """For what ModelCheckpoint does only with files that exist."""
    for callback in getattr(calling_trainer(), "checkpoint_callbacks", ()):
        if getattr(callback, "save_last", None) == "link":
            raise InvalidError("save_last='link' needs a file to link to; io.resume() replaces it")
        if reused and path in getattr(callback, "best_k_models", ()) and callback.save_top_k != 1:
            _core.warn(
                f"ModelCheckpoint calls two checkpoints {path}, so ckpt_path='best' may load the "
                "wrong one; put {step} in its filename, or use io.best()"
            )


def _scores(checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """What ModelCheckpoint has monitored for this file."""
    return {
        state["monitor"]: state["best_k_models"][path]
        for state in checkpoint.get("callbacks", {}).values()
        if isinstance(state, dict) and path in state.get("best_k_models", ())
    }


class _FirstRanksRun(Run):
    """For one device, and for a strategy with its own way to save, which only rank 0 may take."""

    _find_ranks = staticmethod(_core.Group.alone)


class _Part(Tracked):
    """An item of a dict. It is restored in new arrays, since there is no model to fill."""

    def has_fixed_keys(self) -> bool:
        return False

    def state(self, context: Context) -> Any:
        return self.value.get(self.name, {})

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        rows.add(arrays, self.how, tie=True)

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        state = plan.stored.anew(plan.memory, saved, self.name, rank, self.how)
        plan.loads.append(lambda: self.value.update({self.name: state()}))


class _GatheredPart(_Part):
    """Lightning gathers the state on rank 0, which stores it whole and not as one share of many."""

    def describe(self, rows: Rows, context: Context) -> None:
        begin = len(rows.rows)
        super().describe(rows, context)
        _held_here_alone(rows, begin)

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        begin = len(plan.memory.rows)
        super().plan(plan, saved, rank, context)
        _held_here_alone(plan.memory, begin)


def _held_here_alone(memory: Rows, begin: int) -> None:
    memory.rows[begin:] = [(*row[:5], row[5]._replace(subset=True)) for row in memory.rows[begin:]]


class _AbsentPart(_Part):
    """The other ranks hold nothing, and take part so that they are watched."""

    def describe(self, rows: Rows, context: Context) -> None:
        pass

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        pass
