"""Lets a snapshot copy the optimizers' tensors while the next forward and backward pass run."""

import bisect
from collections.abc import Iterable
from typing import Any

from . import _core
from ._boxes import Row, size_of
from ._errors import InvalidError
from ._memory import Rows, is_array


def _optimizer_in(value: object) -> object:
    """Accelerate, Lightning and DeepSpeed wrap the real one, and a scheduler names it too."""
    inner = getattr(value, "optimizer", value)
    return inner if hasattr(inner, "register_step_pre_hook") else getattr(inner, "optimizer", inner)


class Overlap:
    def __init__(self, tracked: Iterable[object], core: _core.Run) -> None:
        found = {id(one): one for one in map(_optimizer_in, tracked)}
        self._optimizers: list[Any] = [
            one for one in found.values() if hasattr(one, "register_step_pre_hook")
        ]
        if not self._optimizers:
            raise InvalidError("overlap=True guards the step of a PyTorch optimizer; track one")
        self._core = core
        self._hooks = [one.register_step_pre_hook(self._before_step) for one in self._optimizers]
        self._storages: list[object] = []
        self._gpu = -1

    def _before_step(self, *_: object) -> None:
        if self._gpu >= 0:
            import torch

            if torch.cuda.is_current_stream_capturing():
                raise InvalidError(
                    "overlap=True cannot hold back an optimizer step that a CUDA graph replays; "
                    "leave the step out of the graph, or overlap off"
                )
            # It need not be the stream of the last save.
            self._core.set_stream(torch.cuda.current_stream(self._gpu).cuda_stream)
        self._core.before_update()

    def mark(self, memory: Rows) -> None:
        """Marks the rows that only a step changes, and keeps their memory until the next call."""
        tensors = []
        for optimizer in self._optimizers:
            tensors += [tensor for group in optimizer.param_groups for tensor in group["params"]]
            tensors += filter(is_array, optimizer.state)  # ZeRO-3 empties the groups
            for state in optimizer.state.values():
                tensors += filter(is_array, state.values() if isinstance(state, dict) else ())
        local = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
        dense = [tensor for tensor in local if not getattr(tensor, "is_sparse", True)]
        self._storages = [tensor.untyped_storage() for tensor in dense]
        self._gpu = max((tensor.get_device() for tensor in dense if tensor.is_cuda), default=-1)
        addresses = {tensor.data_ptr() for tensor in dense}
        # A flat partition holds the boxes of many tensors.
        flat = sorted((one.data_ptr(), one.nbytes) for one in dense if one.stride() == (1,))

        def is_in_flat(row: Row) -> bool:
            at = bisect.bisect(flat, (row[1],))
            return at > 0 and row[1] + size_of(row) <= sum(flat[at - 1])

        plain, guarded = None, None
        for index, (name, address, dtype, shape, gpu, how) in enumerate(memory.rows):
            if address in addresses or (how.part and is_in_flat(memory.rows[index])):
                if guarded is None or how is not plain:
                    plain, guarded = how, how._replace(guarded=True)
                memory.rows[index] = (name, address, dtype, shape, gpu, guarded)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
