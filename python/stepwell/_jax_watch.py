"""Notices a loop that trains other arrays than those in the tracked tree.

JAX's arrays are values, so a variable and the tree part ways without any error. The first steps
show it: the tree stands still, or it goes back to where the script began.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from . import _core, _jax_arrays
from ._errors import InvalidError
from ._jax_trees import Plain

_PATIENCE = 3  # steps
_MOST_ARRAYS, _MOST_VALUES = 32, 1024  # of a sample
_COUNTERS = ("step", "count")
_PUT_BACK = "tracked['state'] = step(tracked['state'])"


class Sample(NamedTuple):
    array: "weakref.ref[Any]"
    values: Any


def is_live(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_deleted()


def samples_of(plain: Plain) -> dict[str, Sample]:
    """Of the counters of steps, and of the smallest weights."""
    counters, weights = [], []
    for name, array in plain.arrays.items():
        if not is_live(array) or _jax_arrays.is_key(array) or not array.addressable_shards:
            continue
        if array.ndim == 0 and name.replace("/", ".").rpartition(".")[2] in _COUNTERS:
            counters.append(name)
        elif name not in plain.roles and array.size > 1:
            weights += [name] if jax.dtypes.issubdtype(array.dtype, np.floating) else []
    weights.sort(key=lambda name: (plain.arrays[name].size, name))
    # Those of a fine-tuned model may be mostly frozen, so they are spread over the smaller half.
    weights = weights[: max(_MOST_ARRAYS, len(weights) // 2)]
    chosen = counters[:_MOST_ARRAYS] + weights[:: 1 + len(weights) // (_MOST_ARRAYS + 1)]
    return {name: _sample(plain.arrays[name]) for name in chosen}


def _sample(array: Any) -> Sample:
    values = jax.device_get(array.addressable_shards[0].data)
    if values.ndim:
        values = values.reshape(-1)[:: 1 + values.size // _MOST_VALUES]
    return Sample(weakref.ref(array), values.astype(np.float64))


class FirstSteps:
    def __init__(self, name: str, flatten: Callable[[], Plain]) -> None:
        self._name, self._flatten = name, flatten
        self._before: dict[str, Sample] = {}
        self._restored: dict[str, Sample] = {}
        self._only_warns = self._is_over = self.has_warned = False
        self._first = self._looked = 0
        self._step = 0  # of `_arrays`
        self._arrays: dict[str, weakref.ref[Any]] = {}
        self._cuts: dict[str, tuple[object, object]] = {}

    def restored(self, before: dict[str, Sample], allow_change: bool) -> None:
        self._before, self._only_warns = before, allow_change

    def begin(self, step: int) -> None:
        plain = self._flatten()
        self._first = self._looked = step
        self._note_arrays(plain)
        self._cuts = {name: _cut_of(plain.arrays[name]) for name in self._arrays}
        # The script can go on from the old arrays only if it still has them.
        self._before = {name: one for name, one in self._before.items() if one.array() is not None}
        self._restored = samples_of(plain) if self._before else {}

    def _note_arrays(self, plain: Plain) -> None:
        self._step = self._looked
        self._arrays = {name: weakref.ref(a) for name, a in plain.arrays.items() if is_live(a)}

    def look(self, step: int, saving: bool) -> None:
        if step == self._looked or self._is_over:
            return
        self._looked, plain = step, self._flatten()
        self._compare_with_start(plain)
        self._compare_cuts(plain)
        if self._arrays and step - self._first >= _PATIENCE:
            self._is_over = True
            self._find_standstill(plain, step)
        elif self._step == self._first:
            # The script may have put arrays there between the restore and its loop.
            self._note_arrays(plain)
            self._is_over = not self._arrays

    def _compare_with_start(self, plain: Plain) -> None:
        before, self._before = self._before, {}
        back, on, counters = [], 0, {}
        for name, (_, first) in before.items():
            if name not in self._restored or not is_live(plain.arrays.get(name)):
                continue
            restored, now = self._restored[name].values, _sample(plain.arrays[name]).values
            if not first.shape == restored.shape == now.shape or np.array_equal(now, restored):
                continue
            if not now.shape:
                counters[name] = bool(now < restored)
            elif 2 * np.abs(now - first).sum() <= np.abs(now - restored).sum():
                back.append(name)
            else:
                on += np.abs(now - restored).sum() < np.abs(now - first).sum()
        counted_back = [name for name, went_back in counters.items() if went_back]
        weights_back = len(back) > 2 * on and (not counters or bool(counted_back))
        if not weights_back and not counted_back:
            return
        problem = (
            f"after the first step, '{(back if weights_back else counted_back)[0]}' is back near "
            "the value that the script began with: the loop seems to train a variable from before "
            "the restore. A restore puts new arrays into the tracked dict, so take them from "
            f"there: {_PUT_BACK}"
        )
        # What starts from zero may be a momentum, which can return there.
        is_sure = weights_back and (counted_back or any(before[one].values.any() for one in back))
        if is_sure and not self._only_warns:
            raise InvalidError(f"{problem}. If it is meant so, pass allow_change=True")
        _core.warn(problem)

    def _compare_cuts(self, plain: Plain) -> None:
        for name, (shape, cut) in self._cuts.items():
            array = plain.arrays.get(name)
            if is_live(array) and _cut_of(array)[0] == shape and _cut_of(array)[1] != cut:
                self._cuts = {}
                self._warn(
                    f"a step has changed the sharding of '{name}'. A restore gives it the one that "
                    "it has at the start, so a resumed job's last bits may differ from an unbroken "
                    "one's; shard it before the restore, or give jit out_shardings"
                )
                return

    def _find_standstill(self, plain: Plain, step: int) -> None:
        """Other arrays may be meant to stay, such as a frozen model's or a key to fold steps in."""
        parts: dict[str, list[bool]] = {}
        for name, array in self._arrays.items():
            role, same = plain.roles.get(name), plain.arrays.get(name) is array()
            entry = name.partition(".")[0]
            if role == "optimizer":
                parts.setdefault(f"the optimizer's state in '{entry}'", []).append(same)
            elif not role and (self._name == "model" or entry.endswith("/params")):
                weights = self._name if self._name == "model" else entry
                parts.setdefault(f"the weights in '{weights}'", []).append(same)
        if still := [part for part, same in parts.items() if all(same)]:
            self.has_warned = any(part.startswith("the weights") for part in still)
            self._warn(
                f"no array of {' or '.join(still[:3])} has been replaced from step {self._step} to "
                f"{step}. If it is being trained, the checkpoints lack that: a run holds the "
                f"object that was tracked and not the variable, so put results back, as in "
                f"{_PUT_BACK} or nnx.update(model, state)"
            )

    def _warn(self, message: str) -> None:
        if jax.process_index() == 0:
            _core.warn(message)


def _cut_of(array: Any) -> tuple[object, object]:
    return array.shape, array.sharding.shard_shape(array.shape)
