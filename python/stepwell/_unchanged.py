"""Notices that the tracked weights are not the ones that are being trained."""

import sys

from . import _core
from ._boxes import Row, size_of

_CHUNK = 2**20
_SAMPLES = 32
_SMALL = 32 * _CHUNK  # a model that is hashed whole at once


class UnchangedWeights:
    """Warns once if steps pass and no byte changes.

    One chunk that changes is proof enough, so it watches that one. Only while it knows of none does
    it hash all weights, and only a few times in a job.
    """

    def __init__(self) -> None:
        self._hashes: dict[object, dict[int, int]] = {}  # by box, and by the chunk's offset
        self._step = 0  # of those hashes
        self._whole = False
        self._patience = 3  # in steps, as gradients may be accumulated over some
        self._passes_left = 3

    def look(self, rows: list[Row], step: int) -> None:
        if self._passes_left < 0 or self._sees_change(rows, step):
            return
        if self._hashes and step - self._step < self._patience:
            return
        weights = {_box(row): row for row in rows if row[5].in_model and 0 not in row[3]}
        if self._whole and weights and weights.keys() == self._hashes.keys():
            self._passes_left = -1
            _core.warn(
                f"no byte of the model has changed from step {self._step} to {step}. If it is "
                "being trained, the checkpoints lack its weights: a run holds the object that was "
                "tracked and not the variable, so update that in place, as in params.update(new)"
            )
            return
        small = len(weights) <= 1000 and sum(map(size_of, weights.values())) <= _SMALL
        self._whole, self._step = small or bool(self._hashes), step
        self._passes_left -= self._whole and not small
        if self._passes_left < 0:
            return
        chosen = list(weights.values())[:: -1 if self._whole else -1 - len(weights) // _SAMPLES]
        self._hashes = {
            _box(row): {
                at: _hash(row, at) for at in range(0, size_of(row) if self._whole else 1, _CHUNK)
            }
            for row in chosen
        }

    def _sees_change(self, rows: list[Row], step: int) -> bool:
        for row in rows if self._hashes else ():
            for offset, old in self._hashes.get(_box(row), {}).items():
                if (new := _hash(row, offset)) != old:
                    self._patience = max(self._patience, 2 * (step - self._step))
                    self._hashes, self._step, self._whole = {_box(row): {offset: new}}, step, False
                    if row[4] >= 0:
                        self._passes_left = -1  # each look would wait for the GPU
                    return True
        return False


def sample_of(row: Row) -> list[int]:
    """Hashes of some chunks of a box."""
    step = _CHUNK * (1 + size_of(row) // _SMALL)
    return [_hash(row, offset) for offset in range(0, size_of(row), step)]


def _box(row: Row) -> object:
    return row[0], row[5].part


def _hash(row: Row, offset: int) -> int:
    address, size = row[1] + offset, max(0, min(_CHUNK, size_of(row) - offset))
    if row[4] < 0:
        return _core.hash_at(address, size)
    skipped = -address % 4
    if size < skipped + 4:
        return 0
    words = _core.floats_at(address + skipped, (size - skipped) // 4, row[4])
    return int(words.view(sys.modules["torch"].int32).sum())
