"""Notices a loop that uses a PyTorch optimizer in a way that a checkpoint cannot bring back."""

from collections.abc import Iterable
from typing import Any

from . import _core
from ._objects import Tracked

_PATIENCE = 3  # steps


class OptimizerSteps:
    """Watches the counts of in-place changes that PyTorch keeps for one parameter, its gradient and
    its state. That needs no hook, which would disturb torch.compile, and no wait for a GPU."""

    def __init__(self, name: str, optimizer: Any, parameter: Any, step: int) -> None:
        self._name, self._optimizer, self._parameter = name, optimizer, parameter
        self._step, self._version = step, parameter._version
        self._pending: tuple[Any, int] | None = None  # a gradient that no update has used yet
        self._accumulates = self._has_moved = self._warned = False
        self._saved_pending = 0
        self._state: list[object] = []
        self._moves_without_state = 0

    def look(self, step: int, saving: bool) -> None:
        if self._warned:
            return
        if step != self._step:
            self._step = step
            self._after_step()
        if saving and self._pending:
            self._saved_pending = step
        if self._saved_pending and self._accumulates and self._has_moved:
            self._warn(
                f"step {self._saved_pending} was saved while gradients were being accumulated for "
                f"'{self._name}'. A checkpoint holds no gradients, so a resume from it loses those "
                "batches; make each step of the run a whole step of the optimizer"
            )
        elif self._moves_without_state >= _PATIENCE:
            self._warn(
                f"the parameters of '{self._name}' change, but its state does not. If another "
                "optimizer has taken its place, the checkpoints lack that one's state: a run holds "
                "the object that was tracked and not the variable, so make and track both at first"
            )

    def _after_step(self) -> None:
        parameter = self._parameter
        moved, self._version = parameter._version != self._version, parameter._version
        self._has_moved |= moved
        if self._pending:
            self._accumulates |= self._pending[0]._version != self._pending[1]
        gradient = None if moved else parameter.grad
        self._pending = None if gradient is None else (gradient, gradient._version)
        if not moved:
            return
        own = self._optimizer.state.get(parameter)
        values = own.values() if isinstance(own, dict) else ()
        state: list[object] = [(id(one), getattr(one, "_version", None)) for one in values]
        is_stale = state == self._state and any(hasattr(one, "_version") for one in values)
        self._moves_without_state = self._moves_without_state + 1 if is_stale else 0
        self._state = state

    def _warn(self, message: str) -> None:
        self._warned, self._pending = True, None
        _core.warn(message)


def watch_optimizers(objects: Iterable[Tracked], step: int) -> list[OptimizerSteps]:
    """One for each optimizer that has a trained parameter to itself."""
    trained = {
        tracked: [p for g in tracked.value.param_groups for p in g["params"] if p.requires_grad]
        for tracked in objects
        if tracked.is_torch_optimizer
    }
    watches = []
    for tracked, parameters in trained.items():
        others = {id(p) for other in trained if other is not tracked for p in trained[other]}
        if own := [p for p in parameters if id(p) not in others]:
            watches.append(OptimizerSteps(tracked.name, tracked.value, own[-1], step))
    return watches
