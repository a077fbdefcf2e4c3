"""For Lightning: a CheckpointIO whose checkpoints are a stepwell run."""

import contextlib
import json
import os
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from . import _core
from ._boxes import How
from ._errors import Error, InvalidError, NotFoundError
from ._memory import Rows
from ._objects import Context, Tracked
from ._options import Location
from ._reading import Reader
from ._run import Run
from ._step_metrics import StepMetrics
from ._stored import Plan

__all__ = ["CheckpointIO"]

_RESUME = "stepwell:resume"
_BEST = "stepwell:best"
_PATHS = "lightning.paths"
# Lightning's scratch files: of the strategies that spawn their ranks, and of the Tuner.
_SCRATCH = (".temp.ckpt", ".lr_find_", ".scale_batch_size_")


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """Publishes what Lightning saves in the run at `location`, under its global step.

    The options are those of stepwell.Run. Its `keep` says what is deleted, and Lightning does not.
    """

    def __init__(self, location: Location | None = None, **options: Any) -> None:
        super().__init__()
        if "every" in options:
            raise InvalidError("ModelCheckpoint says when Lightning saves; leave `every` out")
        self._location = location
        # Lightning has its own handlers for signals, and does not save random generators.
        self._options = {"every": None, "stop_signals": (), "rng": False, **options}
        self._run: Run | None = None
        self._step: int | None = None  # that was last saved or resumed from
        self._scores: dict[str, Any] = {}  # of that step
        self._steps: dict[str, int] = {}  # by the paths that Lightning knows them under
        self._state: dict[str, Any] = {}
        self._metrics = StepMetrics()

    def resume(self) -> str | None:
        """The `ckpt_path` for `fit`: the newest checkpoint that verifies, or None in a new run."""
        with contextlib.suppress(NotFoundError):
            if Reader(self._location).checkpoints():
                return _RESUME
        if self._options.get("start_from") is not None:
            raise InvalidError(
                "with Lightning, start_from only rolls back, and the run has no checkpoint; to "
                "start from another run, call stepwell.open(other).latest().load(model=module)"
            )
        return None

    def best(self) -> str:
        """The `ckpt_path` of the best checkpoint by `keep.best`."""
        return _BEST

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: object = None
    ) -> None:
        if _is_ordinary_file(checkpoint, path):
            self._steps.pop(str(path), None)
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        if storage_options is not None:
            raise InvalidError("stepwell takes no storage_options; its location says where to save")
        step, scores = checkpoint["global_step"], _scores(checkpoint, str(path))
        _check_callbacks(str(path), reused=self._steps.get(str(path), step) != step)
        self._steps[str(path)] = step
        if step == self._step and self._add_scores(step, scores):
            return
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

    def load_checkpoint(self, path: Location, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        if _is_scratch(path):
            return dict(super().load_checkpoint(path, *arguments, **keywords))
        # Rank 0 chooses for all.
        several = dist.is_available() and dist.is_initialized()
        which = [None if several and dist.get_rank() != 0 else self._choose(str(path))]
        if several:
            dist.broadcast_object_list(which)
        if which[0] is None:
            return dict(super().load_checkpoint(path, *arguments, **keywords))
        if not self._state:
            with Reader(self._location).checkpoint(which[0]) as checkpoint:
                self._state |= {name: checkpoint.read(name) for name in ("model", "trainer")}
        return dict(self._state.pop("trainer"), state_dict=self._state.pop("model"))

    def remove_checkpoint(self, path: Location) -> None:
        if self._steps.pop(str(path), None) is None:
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        # Lightning also calls this while it handles an exception.
        trainer = _calling_trainer()
        if (error := sys.exception()) and (trainer is None or trainer.interrupted):
            with contextlib.suppress(Error):
                run.wait()
            run.fail(error)
        else:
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
        """The checkpoint that `path` means, or None for an ordinary file."""
        if path == _RESUME:
            # Testing must neither claim the run nor mark it complete.
            if (trainer := _calling_trainer()) and trainer.state.fn != "fit":
                with Reader(self._location).latest() as latest:
                    return latest.id
            self._step = self._open().published_step
            return self._step
        if self._run:
            self._run.wait()
        if path == _BEST:
            with Reader(self._location).best() as best:
                return best.id
        if path in self._steps:
            return self._steps[path]
        with contextlib.suppress(NotFoundError), Reader(self._location).latest() as latest:
            step: int | None = json.loads(latest.metadata.get(_PATHS, "{}")).get(path)
            return step
        return None

    def _open(self) -> Run:
        run = _FirstRanksRun(self._location, **self._options)
        # A score may be NaN, and is no reason to refuse good weights.
        hows = {"model": How(allow_nan=run._allow_nan), "trainer": How(allow_nan=True)}
        run._tracker.objects |= {name: _Part(name, self._state, how) for name, how in hows.items()}
        run.restore()
        self._steps = json.loads(run.metadata(_PATHS) or "{}") | self._steps
        self._run = run
        return run

    def _reopen(self) -> Run:
        refusal = InvalidError(
            "the run has checkpoints that this training did not start from; pass "
            "ckpt_path=checkpoint_io.resume() to fit(), or use another location"
        )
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


def _calling_trainer() -> Any:
    """Lightning does not tell a CheckpointIO what it is doing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _is_scratch(path: Location) -> bool:
    return os.path.basename(path).startswith(_SCRATCH)


def _is_ordinary_file(checkpoint: dict[str, Any], path: Location) -> bool:
    """The run holds only what a fit() under way can be resumed from."""
    if _is_scratch(path) or ((trainer := _calling_trainer()) and trainer.state.finished):
        return True
    if not {"global_step", "state_dict"} <= checkpoint.keys():
        raise InvalidError("CheckpointIO serves Lightning's Trainer; with Fabric, use stepwell.Run")
    if "optimizer_states" in checkpoint:
        return False
    _core.warn(f"weights alone cannot be resumed from, so {path} is a file and not in the run")
    return True


def _check_callbacks(path: str, reused: bool) -> None:
    """For what ModelCheckpoint does only with files that exist."""
    for callback in getattr(_calling_trainer(), "checkpoint_callbacks", ()):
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
    """Lightning gathers the state, and saves it on rank 0 alone."""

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
