"""Lets the gradients of a rank's last lane leave for other hosts during its backward pass."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from . import _core
from ._lanes_buffers import Buffer, Layout


class EarlyWrites:
    """Nothing says when a `grad` is final: another backward pass may add to it, and the program may
    change it. So the first such lane is only watched, to count how often autograd gets to each.
    Later ones are taken to be like it, and hashes show at their end whether they were."""

    def __init__(self, layout: Layout, core: Callable[[], _core.Run]) -> None:
        self._layout, self._core = layout, core
        self._expected: Counter[int] | None = None  # by the slot's number
        self._given_up = False

    def give_up(self) -> None:
        self._given_up = True

    @contextlib.contextmanager
    def into(self, buffer: Buffer, weight: Callable[[], float]) -> Iterator[None]:
        """Around the program's work on the lane."""
        if self._given_up:
            yield
            return
        layout, slots, expected = self._layout, self._layout.slots, self._expected
        arrivals: Counter[int] = Counter()
        taken: dict[int, object] = {}

        def mark_of(number: int, gradient: torch.Tensor | None) -> object:
            # A version counter would miss a change through `grad.data`.
            size = 4 * slots[number].size
            return (
                None if gradient is None else (_core.hash_at(gradient.data_ptr(), size), weight())
            )

        def arrive(number: int, _: object = None) -> None:
            arrivals[number] += 1
            if expected is not None and arrivals[number] != max(expected[number], 1):
                return
            gradient = layout.gradient_in(slots[number])
            taken[number] = mark_of(number, gradient)
            if expected is None:
                return
            core = self._core()  # the buffer is gone if the run is
            buffer.write(number, gradient, weight())
            core.gradient_ready(buffer.written_from())

        with contextlib.ExitStack() as hooks:
            for number, slot in enumerate(slots):
                if slot.parameter.requires_grad:
                    hooks.enter_context(slot.on_gradient(functools.partial(arrive, number)))
                else:
                    arrive(number)
            yield
        changed = any(mark_of(n, layout.gradient_in(slots[n])) != was for n, was in taken.items())
        if expected is None:
            self._expected, self._given_up = arrivals, changed
        else:
            buffer.changed_late = changed
