"""PyTorch's gradients, summed by stepwell in one fixed order."""

import contextlib
import dataclasses
import hashlib
import math
import random
from collections.abc import Generator, Iterator
from typing import SupportsFloat

import numpy as np
import torch

from . import _core
from ._batches import Batches, Indices, cut
from ._errors import InvalidError
from ._lanes_buffers import Buffer, Layout, Tally
from ._lanes_direct import direct_writes
from ._lanes_overlap import EarlyWrites
from ._lanes_sharing import SharedOptimizer
from ._lanes_watch import GradientWatch
from ._options import interval, whole
from ._run import Run
from ._torch_arrays import is_sharded


@dataclasses.dataclass
class Lane:
    """One micro-batch for this rank to compute."""

    index: int
    indices: Indices  # its samples
    _share: float = 1.0  # of the batch's samples
    _scaler: torch.amp.GradScaler | None = None
    _tokens: float | None = None
    _loss: torch.Tensor | None = None
    _summed: bool = False

    def backward(self, loss: torch.Tensor, *, tokens: SupportsFloat | None = None) -> None:
        """`loss.backward()` for the mean over the lane's samples, which also feeds Lanes.loss.

        With `tokens`, `loss` is a mean over that many, and the batch's is over those of all lanes.
        """
        if self._summed:
            raise InvalidError("this lane is over; compute each lane before taking the next")
        count = None if tokens is None else float(tokens)
        if count is not None and not 0 <= count < math.inf:
            raise InvalidError(f"tokens must be a count of 0 or more, not {count}")
        if self._loss is not None and count != self._tokens:
            raise InvalidError("a lane has one weight; give each of its losses the same tokens=")
        self._tokens = count
        torch.autograd.backward(loss if self._scaler is None else self._scaler.scale(loss))
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def _weight(self) -> float:
        return self._share if self._tokens is None else self._tokens


class Lanes:
    """Cuts each batch into `count` micro-batches, and sums their gradients in one fixed order.

    A pass over this object takes the next batch and gives this rank's lanes. Afterwards, each
    parameter's `grad` is the mean over the whole batch, with the same bits at any rank count.
    It sets PyTorch's number of threads, on which the bits depend too. A pass can give a lane
    twice, or another rank's: after a regroup, and for an `audit`.

    docs/python-reference.md describes the options.
    """

    def __init__(
        self,
        run: Run,
        model: torch.nn.Module,
        batches: Batches,
        count: int = 8,
        *,
        threads: int = 1,
        rebalance: bool = True,
        audit: int | str | None = None,
        scaler: torch.amp.GradScaler | None = None,
        direct: bool = False,
        shared_optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        if run._core is not None or "lanes" in run._options:
            raise InvalidError("make one Lanes for a run, before its restore() or steps()")
        if not isinstance(batches, Batches):
            raise InvalidError(f"Lanes needs a stepwell.Batches, not a {type(batches).__name__}")
        if not isinstance(scaler, torch.amp.GradScaler | None):
            raise InvalidError(f"scaler takes a torch.amp.GradScaler, not {scaler!r:.80}")
        self.count = whole("the number of lanes", count, 1)
        audit_length, audit_time = interval("audit", audit)
        if audit_time:
            raise InvalidError("audit takes steps or epochs, such as 100 or '1 epoch', and no time")
        self._run, self._batches, self._scaler, self._direct = run, batches, scaler, direct
        parameters = _trainable(model)
        self._layout = Layout(parameters)
        self._watch = GradientWatch(run, model, parameters)
        self._early = EarlyWrites(self._layout, run._started)
        self._loss = torch.tensor(math.nan)
        torch.set_num_threads(whole("threads", threads, 1))
        if shared_optimizer is not None:
            run._before_start.append(SharedOptimizer(run, shared_optimizer, self._layout).start)
        run._must_track.append(batches)
        run._options |= {
            "lanes": self.count,
            "rebalance": bool(rebalance),
            "gradient_count": self._layout.floats,
            "audit_steps": audit_length.in_steps(batches.per_epoch) if audit_length else 0,
            "gradient_gpu": self._layout.gpu,
        }
        if run.rank == 0 and any(getattr(m, "track_running_stats", False) for m in model.modules()):
            _core.warn(
                "the model has running statistics, such as BatchNorm's, which follow each rank's "
                "own lanes and so depend on the rank count; GroupNorm and LayerNorm have none"
            )

    @property
    def loss(self) -> float:
        """The last batch's mean of what went to Lane.backward. It is the same on every rank."""
        return float(self._loss)

    def __iter__(self) -> Iterator[Lane]:
        position = self._batches.position
        self._watch.before_pass()
        if self._scaler is not None:
            # It sets itself up at its first use, which a rank without a lane would never make.
            self._scaler.scale(torch.zeros((), device=self._layout.device))
        while not (yield from self._sum(position)):
            self._early.give_up()
            if self._run.rank == 0:
                _core.warn(
                    "a lane changed a gradient that was already on its way to another host, so "
                    "this step's lanes are handed out again, and the sum no longer overlaps the "
                    "backward pass. To keep that, treat gradients alike in every lane"
                )
        self._watch.after_pass()
        # What the optimizer draws must not depend on which lane this rank did last.
        self._seed(position, self.count)
        self._batches.position = position + 1

    def _sum(self, position: int) -> Generator[Lane, None, bool]:
        """False if the sum is of no use, on all ranks."""
        batch = self._batches._whole_at(position)
        self._layout.drop_gradients()
        while taken := self._core().next_lane():
            index, address, accumulate, leaves_early = taken
            indices = cut(batch, index, self.count)
            lane = Lane(index, indices, len(indices) / len(batch), self._scaler)
            buffer = Buffer(self._layout, address, accumulate)
            if len(indices):
                self._seed(position, index)
                with self._writing(buffer, lane, leaves_early):
                    yield lane
            self._core()  # the buffer is gone if the run is
            lane._summed = True
            buffer.finish(lane._weight(), lane._loss, lane._tokens is not None)
        return self._take(self._core())

    def _writing(
        self, buffer: Buffer, lane: Lane, early: bool
    ) -> contextlib.AbstractContextManager[None]:
        """What this does not write while the program has the lane, Buffer.finish does."""
        if self._direct:
            return direct_writes(self._layout, self._run._started, buffer, lane._weight, early)
        return self._early.into(buffer, lane._weight) if early else contextlib.nullcontext()

    @torch.no_grad()
    def _take(self, core: _core.Run) -> bool:
        total = self._layout.lend(core, core.reduce())
        tally, used = self._layout.tally_of(total)
        if tally.changed_late:
            return False
        _check_weights(tally)
        if tally.tokens:
            total.floats.div_(tally.tokens)
        known = tally.tokens if tally.by_tokens else not tally.without_loss
        self._loss = total.floats[0].clone() if known else torch.tensor(math.nan)
        self._layout.hand_out(total, used)
        return True

    def _core(self) -> _core.Run:
        core = self._run._started()
        if self._layout.gpu >= 0:
            core.set_stream(torch.cuda.current_stream(self._layout.gpu).cuda_stream)
        return core

    def _seed(self, position: int, lane: int) -> None:
        key = f"{self._batches.seed} {position} {lane}".encode()
        seed = int.from_bytes(hashlib.sha256(key).digest()[:8])
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self._layout.gpu >= 0:
            torch.cuda.default_generators[self._layout.gpu].manual_seed(seed)


def _check_weights(tally: Tally) -> None:
    if tally.by_tokens and tally.by_samples:
        raise InvalidError(
            f"{tally.by_tokens:.0f} of this step's lanes count tokens and {tally.by_samples:.0f} "
            "do not, so their weights do not compare; give tokens= to every lane.backward"
        )


def _trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    wrapped = any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules())
    if wrapped or any(map(is_sharded, parameters)):
        raise InvalidError("DDP and FSDP sum gradients themselves; give Lanes the plain model")
    if len({parameter.device for parameter in parameters}) != 1:
        raise InvalidError("Lanes needs parameters to train, all of them on one device")
    for parameter in parameters:
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise InvalidError(f"lanes are summed in float32, which cannot hold {parameter.dtype}")
    return parameters
