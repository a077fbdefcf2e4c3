"""Puts each gradient into its lane's buffer as soon as autograd has made it, and frees it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from . import _core
from ._errors import InvalidError
from ._lanes_buffers import Buffer, Layout


def _refuse() -> NoReturn:
    raise InvalidError(
        "with direct=True, a lane's gradients go into the sum during its backward pass, so within "
        "the lane nothing can read them, change them or add to them. Add up the lane's losses for "
        "one lane.backward, use non-reentrant checkpoints and clip after the loop; or leave it off"
    )


class _Gone(torch.Tensor):
    """Takes a gradient's place. With None there, clipping would silently do nothing."""

    @staticmethod
    def __new__(cls, like: torch.Tensor) -> "_Gone":
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override,unused-ignore]
        return "<a gradient that has gone into its lane's sum>"


@contextlib.contextmanager
def direct_writes(
    layout: Layout,
    core: Callable[[], _core.Run],
    buffer: Buffer,
    weight: Callable[[], float],
    leaves_early: bool,
) -> Iterator[None]:
    """Around the program's work on a lane."""
    taken: dict[int, tuple[torch.Tensor, float]] = {}

    def arrive(number: int, parameter: torch.Tensor) -> None:
        if parameter.grad is None:  # a function's backward may give none
            return
        if number in taken:
            _refuse()
        run = core()  # the buffer is gone if the run is
        buffer.write(number, layout.gradient_in(layout.slots[number]), weight())
        parameter.grad = gone = _Gone(parameter.grad)
        taken[number] = gone, weight()
        if leaves_early:
            run.gradient_ready(buffer.written_from())

    with contextlib.ExitStack() as hooks:
        for number, slot in enumerate(layout.slots):
            if slot.parameter.requires_grad:
                hooks.enter_context(slot.on_gradient(functools.partial(arrive, number)))
        yield
    for number, (gone, its_weight) in taken.items():
        if layout.slots[number].parameter.grad is not gone or its_weight != weight():
            _refuse()
