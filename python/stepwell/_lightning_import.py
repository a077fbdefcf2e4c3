"""Starts a Lightning Trainer from an Import."""

import math
import os
from collections.abc import Callable
from typing import Any

from . import _core
from ._errors import InvalidError
from ._import import Importer
from ._import_folders import open_folder
from ._import_match import Parts
from ._import_torch import Weights
from ._kinds import adopt
from ._lightning_hooks import Hooks
from ._objects import GlobalGenerators
from ._options import Import
from ._run import Run
from ._tracker import Tracker


def is_lightnings_own(source: Import) -> bool:
    """A .ckpt file, or a folder of ModelParallelStrategy. Lightning loads those."""
    return os.path.isfile(source.path) or os.path.isfile(os.path.join(source.path, "meta.pt"))


class FirstCheckpoint:
    """Lightning goes on from it as from a file of its own. So it gets the generators from where a
    resume will load them, and the resume then draws what this job has drawn since."""

    def __init__(self, trainer: Any, hooks: Hooks, source: Import) -> None:
        self._trainer, self._source = trainer, source
        self._generators: dict[str, Any] = {}
        hooks.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load)

    def _load(self, load: Callable[..., None], *arguments: Any, **named: Any) -> None:
        self._generators = GlobalGenerators().get_state()
        load(*arguments, **named)

    def publish(self, run: Run, save: Callable[[], None]) -> None:
        """Once the Trainer has its optimizers and its loader."""
        now = GlobalGenerators().get_state()
        _fill(self._trainer, self._source, run)
        GlobalGenerators().set_state(self._generators)
        save()
        GlobalGenerators().set_state(now)
        run.wait()


def _fill(trainer: Any, source: Import, run: Run) -> None:
    path = os.fsdecode(source.path)
    if is_lightnings_own(source):
        if source.step not in (None, trainer.global_step):
            raise InvalidError(f"{path} is of step {trainer.global_step}, so leave `step` out")
        return
    objects = {"model": _saved_module(trainer.lightning_module, path)}
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for name, values in ("optimizer", trainer.optimizers), ("scheduler", schedulers):
        objects |= {f"{name}{index or ''}": one for index, one in enumerate(values)}
    if scaler := getattr(trainer.precision_plugin, "scaler", None):
        objects["scaler"] = scaler
    tracker = Tracker(run._group, bool(run._options["allow_change"]))
    tracker.objects = {name: adopt(name, one) for name, one in objects.items()}
    with run.long_work(f"importing {path}", run._import_limit):
        _count_steps(trainer, Importer(source, tracker, run._group, run._options).load())
    if trainer.is_global_zero:
        _core.warn(f"{path} has no place in Lightning's data, so the loader begins a new pass")


def _saved_module(module: Any, path: str) -> Any:
    """A LightningModule often wraps the model whose keys the folder has."""
    nodes = [one for one in Parts(open_folder(path).tree).nodes.values() if isinstance(one, dict)]

    def keys_found(one: Any) -> int:
        weights = Weights("model", one, one.state_dict())
        return max(len(weights.found_in(node)) for node in nodes)

    count = len(list(module.parameters()))
    wrapped = (one for one in module.children() if len(list(one.parameters())) == count)
    return max([module, *wrapped], key=keys_found)


def _count_steps(trainer: Any, steps: int) -> None:
    """With the epochs and batches that these steps would have been, for max_epochs."""
    loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    per_epoch, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    done, rest = 0, steps
    if per_epoch != math.inf:
        done, rest = divmod(steps, math.ceil(per_epoch / accumulated))
    for progress, count in (
        (epochs.automatic_optimization.optim_progress.optimizer.step.total, steps),
        (epochs.manual_optimization.optim_step_progress.total, steps),
        (loop.epoch_progress.total, done),
        (loop.epoch_progress.current, done),
        (epochs.batch_progress.total, steps * accumulated),
        (epochs.batch_progress.current, rest * accumulated),
    ):
        progress.increment_by(count)
    if rest:  # or Lightning would take the epoch for one that has yet to begin
        loop.epoch_progress.increment_ready()
    epochs._batches_that_stepped = steps
    # As after a checkpoint of its own, or it would set the batches back to none.
    loop.load_state_dict(loop.state_dict())
