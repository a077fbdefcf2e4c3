"""The run behind Lightning's CheckpointIO: what its paths stand for, and how they are loaded."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from . import _core
from ._boxes import How
from ._errors import InvalidError, NotFoundError
from ._lightning_hooks import Hooks
from ._lightning_import import is_lightnings_own
from ._lightning_state import Loaded
from ._memory import Rows
from ._options import Import, Location, encode_location
from ._process import canonical
from ._reading import CheckpointInfo, Reader
from ._torch_optimizers import _with_those_inside, _without_casts

RESUME = "stepwell:resume"
BEST = "stepwell:best"
PATHS = "lightning.paths"
NOT_RESUMED = (
    "the run has checkpoints that this training does not start from; pass "
    "ckpt_path=checkpoint_io.resume() to fit(), or use another location"
)
_CHECKPOINT_PATH = re.compile(r"(.+)/steps/(\d+-\w+-\d+)/*")


class LightningRun:
    def __init__(self, location: Location | None, options: dict[str, Any]) -> None:
        self.location, self.options = location, options
        is_import = isinstance(options.get("start_from"), Import)
        self.source: Import | None = options.pop("start_from") if is_import else None
        self.fit: Any = None  # the Fit that is under way
        self.step: int | None = None  # that the last fit has published
        self.steps: dict[str, int] = {}  # by the paths that Lightning knows them under
        self._trainer: Any = None  # while it is at work
        self._loaded: Loaded | None = None  # until its optimizers are loaded too

    def checkpoints(self) -> list[CheckpointInfo]:
        with contextlib.suppress(NotFoundError):
            return Reader(self.location).checkpoints()
        return []

    def resume(self) -> str | None:
        if self.checkpoints():
            return RESUME
        if self.source and is_lightnings_own(self.source):
            return os.fsdecode(self.source.path)
        if self.options.get("start_from") is not None:
            raise InvalidError(
                "with Lightning, start_from only rolls back, and the run has no checkpoint; to "
                "start from another run, call stepwell.open(other).latest().load(model=module)"
            )
        return None

    def start_of_fit(self, trainer: Any, path: Location | None) -> Location | None:
        """The path to load. It refuses now what the first save would refuse."""
        if path == RESUME:
            return path
        which = None if path is None else self._find(str(path))
        if not trainer.checkpoint_callbacks and trainer.is_global_zero:
            _core.warn(
                "checkpointing is off, so only trainer.save_checkpoint and a stop save to the run"
            )
        if not (checkpoints := self.checkpoints()):
            imported = self.resume()
            if self.source and path not in (None, imported):
                raise InvalidError("the run starts from its Import; pass checkpoint_io.resume()")
            return path or imported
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
            raise InvalidError(NOT_RESUMED)
        return path

    def attach(self, trainer: Any, hooks: Hooks) -> None:
        self._trainer, strategy = trainer, trainer.strategy
        hooks.callback(self._detach)
        connector = trainer._checkpoint_connector
        hooks.wrap(connector, "restore_optimizers_and_schedulers", self._load_optimizers)
        if isinstance(strategy, ModelParallelStrategy):
            hooks.wrap(strategy, "load_checkpoint", self._load_sharded)
            hooks.wrap(strategy, "load_model_state_dict", self._load_sharded_weights)
            hooks.wrap(connector, "resume_end", self._end_of_load)

    def _detach(self) -> None:
        self._trainer = self._loaded = self.fit = None

    def load(self, path: str) -> dict[str, Any] | None:
        """None if `path` is an ordinary file."""
        self._loaded = None
        if path == RESUME and self.fit:
            loaded: Loaded = self.fit.restore()
        elif (which := self._choose(path)) is not None:
            loaded = self._read(which)
        else:
            return None
        trainer = self._trainer
        if trainer and (
            trainer.state.fn == "fit" or not trainer.strategy.lightning_restore_optimizer
        ):
            self._loaded = loaded
        return loaded.checkpoint()

    def _read(self, which: int | str) -> Loaded:
        evaluates = self._trainer and self._trainer.state.fn != "fit"
        with Reader(self.location).checkpoint(which) as checkpoint:
            memory, stored = Rows(), checkpoint._stored()
            loaded = Loaded(stored, self._trainer, memory, How(), None if evaluates else 0)
            checkpoint._read(memory.rows, 0, memory.stream)
        return loaded

    def _load_sharded(self, load: Callable[..., Any], path: Location, **named: Any) -> Any:
        """ModelParallelStrategy asks no CheckpointIO, and fills the module as it reads."""
        if not (path == RESUME and self.fit) and self._choose(str(path)) is None:
            return load(path, **named)
        return self._trainer.strategy.checkpoint_io.load_checkpoint(path, **named)

    def _load_sharded_weights(self, _load: object, *arguments: Any, **named: Any) -> None:
        if self._loaded:
            Strategy.load_model_state_dict(self._trainer.strategy, *arguments, **named)

    def _end_of_load(self, end: Callable[[], None]) -> None:
        self._loaded = None
        end()

    def _load_optimizers(self, load: Callable[[], None]) -> None:
        trainer, loaded, self._loaded = self._trainer, self._loaded, None
        with contextlib.ExitStack() as stack:
            if loaded and loaded.keeps_types():
                for optimizer, converted in zip(trainer.optimizers, loaded.converted, strict=False):
                    for one in _with_those_inside(optimizer):
                        stack.enter_context(_without_casts(one, converted))
            if loaded and not trainer.strategy.lightning_restore_optimizer:
                states = trainer._checkpoint_connector._loaded_checkpoint["optimizer_states"]
                for optimizer, state in zip(trainer.optimizers, states, strict=False):
                    optimizer.load_state_dict(state)
            load()

    def forget(self, path: str) -> bool:
        """Whether `path` stood for a checkpoint of the run."""
        return self.steps.pop(path, None) is not None

    def _choose(self, path: str) -> int | str | None:
        """Rank 0 chooses for all."""
        several = dist.is_available() and dist.is_initialized()
        which = [None if several and dist.get_rank() != 0 else self._find(path)]
        if several:
            dist.broadcast_object_list(which)
        return which[0]

    def _find(self, path: str) -> int | str | None:
        """The checkpoint that `path` means, or None for an ordinary file."""
        if self.fit:
            self.fit.wait()
        # Testing must neither claim the run nor mark it complete.
        if path in (BEST, RESUME):
            with Reader(self.location).checkpoint("best" if path == BEST else "latest") as found:
                return found.id
        if path in self.steps:
            return self.steps[path]
        named = _CHECKPOINT_PATH.fullmatch(path)
        if os.path.exists(os.path.join(path, "meta.pt")):  # ModelParallelStrategy's own
            return None
        if named or _place(path) == _place(self.location) or os.path.isdir(path):
            return self._find_folder(*(named.groups() if named else (path, "latest")))
        with contextlib.suppress(NotFoundError), Reader(self.location).latest() as latest:
            step: int | None = json.loads(latest.metadata.get(PATHS, "{}")).get(path)
            return step
        return None

    def _find_folder(self, run: str, which: str) -> str:
        if _place(run) != _place(self.location):
            raise InvalidError(
                f"ckpt_path names the folder {run}, which is not this plug-in's run; pass "
                "checkpoint_io.resume() or a .ckpt file, or for another run's weights call "
                "stepwell.open(other).latest().load(model=module)"
            )
        with Reader(self.location).checkpoint(which) as checkpoint:
            return checkpoint.id


def _place(location: Location | None) -> bytes:
    return canonical(encode_location(location))
