"""How gradients get into a lane's buffer, and out of the sum."""

import dataclasses
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from . import _core
from ._errors import InvalidError

# In floats. PyTorch aligns its own tensors so, and the bits of some kernels depend on it.
_ALIGNMENT = 16

# By id, the parameters whose `grad` may lie in a sum's memory, which a forked child lacks.
_borrowers: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def _drop_borrowed() -> None:
    for parameter in list(_borrowers.values()):
        parameter.grad = None


os.register_at_fork(after_in_child=_drop_borrowed)


class Tally(NamedTuple):
    """What is summed besides the gradients and the loss. All but the first count lanes."""

    tokens: float
    by_tokens: float
    by_samples: float
    without_loss: float
    changed_late: float


class Total(NamedTuple):
    floats: torch.Tensor
    array: Any  # on a CPU, the same memory, which this keeps alive


@dataclasses.dataclass(frozen=True)
class Slot:
    """A parameter's place in a buffer, where it is laid out as in the parameter's own memory."""

    parameter: torch.nn.Parameter
    begin: int
    size: int
    shape: torch.Size
    strides: tuple[int, ...]
    is_contiguous: bool

    def on_gradient(self, hook: Callable[[torch.Tensor], None]) -> AbstractContextManager[object]:
        parameter: Any = self.parameter  # which declares no types for this
        handle: AbstractContextManager[object] = parameter.register_post_accumulate_grad_hook(hook)
        return handle

    def fits(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.layout is torch.strided
            and tensor.shape == self.shape
            and (tensor.is_contiguous() if self.is_contiguous else tensor.stride() == self.strides)
        )


class Layout:
    """The loss, a Tally, whether each parameter was used, and the gradients. What is known last
    comes first, since a buffer leaves from its end."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self.device = parameters[0].device
        self.gpu: int = self.device.index if self.device.type == "cuda" else -1
        self.head = self.floats = 1 + len(Tally._fields) + len(parameters)
        self.slots: list[Slot] = []
        # Modules often list their norms last and use them first, which would hold a layer back.
        for parameter in sorted(parameters, key=lambda one: one.dim() > 1):
            # Only a CPU's buffers start as zeros, and an audit would see what is in a gap.
            begin = self.floats + (-self.floats % _ALIGNMENT if self.gpu < 0 else 0)
            like = torch.empty_like(parameter, device="meta")
            form = like.shape, like.stride(), like.is_contiguous()
            self.slots.append(Slot(parameter, begin, like.numel(), *form))
            self.floats = begin + like.numel()
        if self.gpu < 0:
            _borrowers.update({id(parameter): parameter for parameter in parameters})

    def drop_gradients(self) -> None:
        for slot in self.slots:
            slot.parameter.grad = None

    def gradient_in(self, slot: Slot) -> torch.Tensor | None:
        """The parameter's `grad` as the buffer holds it."""
        gradient = slot.parameter.grad
        if gradient is None or (
            type(gradient) is torch.Tensor
            and gradient.dtype is torch.float32
            and gradient.device == self.device
            and slot.fits(gradient)
            and gradient.data_ptr()
            and not gradient.is_neg()
        ):
            return gradient
        if gradient.shape != slot.shape:
            raise InvalidError(
                f"a parameter has gone from the shape {list(slot.shape)} to "
                f"{list(gradient.shape)}; make Lanes once the model has its last shape"
            )
        dense = torch.empty_strided(slot.shape, slot.strides, dtype=torch.float, device=self.device)
        return dense.copy_(gradient.detach().to_dense())

    def lend(self, core: _core.Run, address: int) -> Total:
        if self.gpu >= 0:
            return Total(_core.floats_at(address, self.floats, self.gpu), None)
        array = core.lend_sum(address, self.floats)
        return Total(torch.from_numpy(array), array)

    def tally_of(self, total: Total) -> tuple[Tally, list[float]]:
        numbers, count = total.floats[1 : self.head].tolist(), len(Tally._fields)
        return Tally(*numbers[:count]), numbers[count:]

    def hand_out(self, total: Total, used: list[float]) -> None:
        """New tensors each time, as the program may have given the last ones other memory."""
        for slot, lanes in zip(self.slots, used, strict=True):
            if not lanes:
                continue
            parameter, place = slot.parameter, slice(slot.begin, slot.begin + slot.size)
            # With a storage of its own, or saving one gradient would save all.
            flat = total.floats[place] if self.gpu >= 0 else torch.from_numpy(total.array[place])
            view = flat.as_strided(slot.shape, slot.strides)
            # A GPU's sum is freed with the run.
            if parameter.is_cpu and parameter.dtype is torch.float32 and slot.fits(parameter):
                parameter.grad = view.detach()
            else:
                parameter.grad = torch.empty_like(parameter).copy_(view)


class Buffer:
    """Of one lane. Each of its values is written once, or added to once."""

    def __init__(self, layout: Layout, address: int, accumulate: bool) -> None:
        self._layout, self._address, self._accumulate = layout, address, accumulate
        gpu = layout.gpu
        self._on_gpu = _core.floats_at(address, layout.floats, gpu) if gpu >= 0 else None
        self._written: set[int] = set()  # slots, by number
        self._unwritten = len(layout.slots)  # all slots from this one on are written
        self.changed_late = False

    def write(self, number: int, gradient: torch.Tensor | None, weight: float) -> None:
        slot = self._layout.slots[number]
        self._put(slot.begin, slot.size, gradient, weight)
        self._written.add(number)

    def written_from(self) -> int:
        while self._unwritten - 1 in self._written:
            self._unwritten -= 1
        slots = self._layout.slots
        return slots[self._unwritten].begin if self._unwritten < len(slots) else self._layout.floats

    @torch.no_grad()
    def finish(self, weight: float, loss: torch.Tensor | None, by_tokens: bool) -> None:
        """Writes the rest, and takes the gradients off the parameters."""
        layout = self._layout
        used = [slot.parameter.grad is not None for slot in layout.slots]
        for number, slot in enumerate(layout.slots):
            if number not in self._written:
                self.write(number, layout.gradient_in(slot), weight)
            slot.parameter.grad = None
        tally = Tally(
            tokens=weight if by_tokens else 0,
            by_tokens=by_tokens,
            by_samples=not by_tokens and (loss is not None or any(used)),
            without_loss=loss is None and weight > 0,
            changed_late=self.changed_late,
        )
        numbers = torch.tensor([*tally, *used], dtype=torch.float, device=layout.device)
        self._put(1, layout.head - 1, numbers, 1)
        if loss is not None:
            loss = numbers.new_empty(1).copy_(loss.reshape(1))
        self._put(0, 1, loss, weight)

    def _put(self, begin: int, size: int, values: torch.Tensor | None, weight: float) -> None:
        # The mean over no tokens is NaN, and no weight would take that away.
        values = values if weight else None
        if self._on_gpu is None:
            source = 0 if values is None else values.data_ptr()
            _core.write_lane(self._address + 4 * begin, size, source, weight, self._accumulate)
        elif values is None:
            self._on_gpu[begin : begin + size].zero_()
        else:
            torch.mul(
                values.as_strided([size], [1]), weight, out=self._on_gpu[begin : begin + size]
            )
