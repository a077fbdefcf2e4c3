"""Bytes between two ranks through gloo, whose own thread moves them once they are started."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

from . import _core
from ._errors import RankFailedError

# The master holds the real deadlines, and knows about declared work.
_TIMEOUT = timedelta(days=7)
# Gloo cannot be asked whether a receive has ended. So one byte follows a message of this size, and
# once that has come, the wait for the message is short.
_MARKED_BYTES = 128 * 1024


class Transfers:
    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._tags: Counter[tuple[int, bool]] = Counter()
        self._works: list[Any] = []
        self._marked: dict[int, tuple[torch.Tensor, Any]] = {}  # receives, by their address

    def start(self, sends: "_core.Transfers", receives: "_core.Transfers") -> None:
        with self._naming_the_loss():
            for sending, transfers in (False, receives), (True, sends):
                for peer, view in transfers:
                    self._start(torch.frombuffer(view, dtype=torch.uint8), peer, sending)

    def finish(self, sends: "_core.Transfers", receives: "_core.Transfers") -> None:
        """Starts these too, and waits for all."""
        self.start(sends, receives)
        with self._naming_the_loss():
            for work in self._works:
                work.wait(_TIMEOUT)
        self._works, self._marked = [], {}

    def has_come(self, address: int) -> bool:
        mark, work = self._marked.get(address, (False, None))
        if mark and work in self._works:
            self._works.remove(work)  # a second wait would not end
            with self._naming_the_loss():
                work.wait(_TIMEOUT)
        return bool(mark)

    def _start(self, data: torch.Tensor, peer: int, sending: bool) -> None:
        work = self._begin(data, peer, sending)
        if len(data) >= _MARKED_BYTES:
            mark = data.new_full([1], sending)
            self._begin(mark, peer, sending)
            if not sending:
                self._marked[data.data_ptr()] = mark, work

    def _begin(self, data: torch.Tensor, peer: int, sending: bool) -> Any:
        tag = self._tags[peer, sending] = (self._tags[peer, sending] + 1) % 2**30
        self._works.append((self._gloo.send if sending else self._gloo.recv)([data], peer, tag))
        return self._works[-1]

    @contextlib.contextmanager
    def _naming_the_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._works, self._marked = [], {}
            raise RankFailedError(
                f"rank {self._gloo.rank()} lost its connection to another: {error}"
            ) from error
