"""Notices gradients that a pass over the lanes leaves out, or throws away."""

import torch

from . import _core
from ._errors import InvalidError
from ._run import Run

_SAMPLE = 64


class GradientWatch:
    def __init__(self, run: Run, model: torch.nn.Module, summed: list[torch.nn.Parameter]) -> None:
        self._run, self._model, self._summed = run, model, summed
        self._ids = set(map(id, summed))
        self._others: list[tuple[torch.Tensor, torch.Tensor | None, int]] = []
        self._versions: list[int] | None = None  # after the last pass
        self._sample = torch.empty(0)
        self._warned: set[str] = set()

    def before_pass(self) -> None:
        if self._versions == self._own_versions() and self._has_unused_sum():
            self._warn(
                "a pass over the lanes replaces the gradients of the one before, which no update "
                "has used. To accumulate, make the batch larger and give Lanes a higher count"
            )
        self._others = [
            (one, one.grad, 0 if one.grad is None else one.grad._version)
            for tracked in self._run._tracker.members()
            if tracked.is_torch_optimizer
            for group in tracked.value.param_groups
            for one in group["params"]
            if one.requires_grad and id(one) not in self._ids
        ]

    def after_pass(self) -> None:
        self._versions, self._sample = self._own_versions(), self._take_sample()
        for one, gradient, version in self._others:
            if one.grad is None or (one.grad is gradient and one.grad._version == version):
                continue
            if name := next((n for n, p in self._model.named_parameters() if p is one), None):
                raise InvalidError(
                    f"'{name}' was unfrozen or put into the model after Lanes was made, so its "
                    "gradient is not summed; let it require a gradient from the start, and hold it "
                    "still with a learning rate of 0"
                )
            # It may be another model's, which the program trains by other means.
            self._warn(
                f"a tracked optimizer's parameter of shape {list(one.shape)} gets gradients in the "
                "lanes, which are neither averaged nor cleared, as it is not in the model of "
                "Lanes. If they are to train it, put it there, as with a torch.nn.ModuleDict"
            )
        self._others = []

    def _own_versions(self) -> list[int]:
        return [parameter._version for parameter in self._summed]

    def _take_sample(self) -> torch.Tensor:
        """For an update through `data`, which changes no version."""
        used = [one for one in self._summed if one.grad is not None]
        smallest = min(used, key=torch.numel, default=torch.empty(0))
        return smallest.detach().flatten()[:_SAMPLE].clone()

    def _has_unused_sum(self) -> bool:
        if not len(self._sample) or not torch.equal(self._sample, self._take_sample()):
            return False
        gradients = [one.grad for one in self._summed if one.grad is not None]
        # An update with infinite ones is skipped on purpose.
        return all(one.isfinite().all() for one in gradients) and any(map(torch.any, gradients))

    def _warn(self, text: str) -> None:
        if self._run.rank == 0 and text not in self._warned:
            self._warned.add(text)
            _core.warn(text)
