"""What stepwell asks of a kind of object, and the kinds that need no framework."""

import dataclasses
import hashlib
import json
import random
import sys
from collections.abc import Callable, MutableMapping
from typing import Any, Literal

import numpy as np

from . import _tree
from ._batches import Batches
from ._boxes import Arrays, How
from ._errors import InvalidError
from ._memory import TAGS, Rows, is_array, library
from ._stored import SKELETON, Plan, prefix_of

# In the order of OnResize.
RESIZE_RULES = ("refuse", "reset", "copy_first", "keep_own")


@dataclasses.dataclass(frozen=True)
class PerRank:
    """Marks an object that differs between ranks, and says what a resume at another count does."""

    value: object
    on_resize: Literal["refuse", "reset", "copy_first", "keep_own"] = "keep_own"

    def __post_init__(self) -> None:
        if self.on_resize not in RESIZE_RULES:
            raise InvalidError(f"on_resize must be one of {RESIZE_RULES}, not {self.on_resize!r}")


@dataclasses.dataclass
class Context:
    """What the objects of one save or load have in common."""

    rank: int = 0
    ranks: int = 1
    # Tracked modules note their tensors' names by id, for the optimizers.
    tensor_names: dict[int, str] = dataclasses.field(default_factory=dict)


class Tracked:
    """A kind of object: `state` gets its state, and `load` sets it. This one serves any object
    with state_dict and load_state_dict, which gets back whatever it saved."""

    order = 1  # in which objects are visited
    holds_weights = False
    needs_same_class = False

    def __init__(self, name: str, value: Any, how: How) -> None:
        self.name = name
        self.value = value
        self.how = how
        self.prefix = prefix_of(name)
        self._text = np.empty(0, np.uint8)
        self._hash = np.empty(16, np.uint8)

    def kind(self) -> str:
        return type(self.value).__name__

    def state(self, context: Context) -> Any:
        return self.value.state_dict()

    def load(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def split(self, state: Any) -> tuple[Any, dict[str, Any]]:
        return _tree.split(state, self.name, self.prefix)

    def describe(self, rows: Rows, context: Context) -> None:
        """Adds the rows of a snapshot."""
        skeleton, arrays = self.split(self.state(context))
        self.add_arrays(rows, arrays, context)
        document = {"kind": self.kind(), "state": skeleton}
        text = json.dumps(document, separators=(",", ":"), check_circular=False).encode()
        # With the same rows as last time, the library keeps its layout.
        size = max(1024, 1 << len(text).bit_length())
        if len(self._text) != size:
            self._text = np.empty(size, np.uint8)
        self._text.data[:] = text.ljust(size)
        own = {self.name + SKELETON: self._text}
        if self.how.on_resize is None:
            # Ranks compare only a sample of a large tensor, but all of one this small.
            self._hash.data[:] = hashlib.sha256(text).digest()[:16]
            own[f"{self.name}/@values"] = self._hash
        rows.add(own, self.how._replace(in_model=False))

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        rows.add(arrays, self.how, tie=self.has_fixed_keys())

    def has_fixed_keys(self) -> bool:
        return self.name == "model"

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        """Plans to load the skeleton `saved`, and the arrays of `rank` that go with it."""
        if self.has_fixed_keys():
            self.plan_in_place(plan, saved, context)
            return
        current = self.split(self.state(context))[1]
        targets = self.reusable(current)
        for name, tag in _tree.arrays_in(saved, self.name, self.prefix).items():
            if name not in targets:
                targets[name] = plan.stored.allocate(name, rank, tag, current.get(name))
        self.load_later(plan, saved, plan.memory.fill(targets, self.how))

    def load_later(self, plan: Plan, skeleton: Any, filled: Callable[[], Arrays]) -> None:
        def load() -> None:
            arrays = filled()
            self.load(_tree.join(skeleton, self.name, self.prefix, lambda name, _: arrays[name]))

        plan.loads.append(load)

    def reusable(self, current: dict[str, Any]) -> dict[str, Any]:
        """The arrays that are filled where they are, and must therefore fit."""
        return {}

    def plan_in_place(self, plan: Plan, saved: Any, context: Context) -> None:
        """The arrays are exactly those that it has now. Without `saved`, only they are loaded."""
        skeleton, arrays = self.split(self.state(context))

        def choose(name: str, prefix: str, own: Any, other: Any) -> Any:
            # An array that only the checkpoint has is reported.
            return other if _tree.arrays_in(other, name, prefix).keys() <= arrays.keys() else own

        if isinstance(skeleton, dict):
            other = saved if isinstance(saved, dict) else skeleton
            # The library reports the keys of arrays.
            for key in sorted(skeleton.keys() ^ other.keys()):
                name = self.prefix + key
                if name not in arrays and name not in plan.stored.named(None):
                    where = "is only in" if key in other else "is not in"
                    plan.differences.append(f"'{name}' {where} the checkpoint")
            for key, own in skeleton.items():
                if (name := self.prefix + key) not in arrays:
                    skeleton[key] = choose(name, f"{name}.", own, other.get(key, own))
        else:
            skeleton = choose(self.name, self.prefix, skeleton, saved or skeleton)
        self.load_later(plan, skeleton, plan.memory.fill(arrays, self.how, tie=True))


class Array(Tracked):
    holds_weights = True

    def state(self, context: Context) -> Any:
        return self.value

    def load(self, state: Any) -> None:
        pass

    def has_fixed_keys(self) -> bool:
        return True


class Container(Tracked):
    """A dict or a list, which is updated where it is."""

    holds_weights = True
    _keep_new = False

    def state(self, context: Context) -> Any:
        return self.value

    def load(self, state: Any) -> None:
        if _assign(self.value, state, self._keep_new) is not self.value:
            raise InvalidError(f"'{self.name}' was saved as a {type(state).__name__}; track one")

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        self._keep_new = plan.allow_change
        super().plan(plan, saved, rank, context)

    def reusable(self, current: dict[str, Any]) -> dict[str, Any]:
        # An empty array is taken for one that grows, and two names of one array may have parted.
        first_names = {id(array): name for name, array in reversed(current.items())}
        return {
            name: array
            for name, array in current.items()
            if 0 not in array.shape and first_names[id(array)] == name
        }


def _assign(current: Any, saved: Any, keep_new: bool) -> Any:
    if isinstance(current, MutableMapping) and isinstance(saved, dict):
        merged = {key: _assign(current.get(key), item, keep_new) for key, item in saved.items()}
        if not keep_new:
            current.clear()
        for key, item in merged.items():
            current[key] = item
        return current
    if isinstance(current, list) and isinstance(saved, list):
        current[:] = saved
        return current
    return saved


class Position(Tracked):
    """Batches, whose position means nothing in another order of samples."""

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not isinstance(saved, dict) or "position" not in saved:
            plan.differences.append(f"'{self.name}' is a Batches here, but not in the checkpoint")
            return
        for key, value in self.state(context).items():
            if key != "position" and saved.get(key) != value:
                plan.differences.append(
                    f"'{self.name}' has {key}={value} here and {saved.get(key)} in the checkpoint"
                )
        super().plan(plan, saved, rank, context)


class Generator(Tracked):
    """A random generator of Python, NumPy or PyTorch."""

    def __init__(self, name: str, value: Any, how: How) -> None:
        super().__init__(name, value, how)
        self._copies: dict[str, Any] = {}

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        # Its state comes in new arrays, and one new address makes the library plan everything anew.
        for name, array in arrays.items():
            kept, array = self._copies.get(name), np.asarray(array)
            if kept is None or (kept.shape, kept.dtype) != (array.shape, array.dtype):
                kept = self._copies[name] = np.empty_like(array)
            kept[...] = array
        rows.add({name: self._copies[name] for name in arrays}, self.how)

    def state(self, context: Context) -> Any:
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        if isinstance(self.value, np.random.RandomState):
            return self.value.get_state(legacy=False)
        return self.value.get_state()

    def load(self, state: Any) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(state)
        elif isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = state
        else:
            self.value.set_state(state)


class GlobalGenerators:
    """Those that dropout and data augmentation draw from."""

    def get_state(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        # As bytes, so that ranks need not agree on which of these they use.
        packed = {
            name: bytes(module.get_rng_state().numpy()) for name, module in _torch_generators()
        }
        return state | packed

    def set_state(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch: Any = sys.modules.get("torch")
        # If CUDA started later, it would start from its seed.
        if torch and "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()
        for name, module in _torch_generators():
            if name in state:
                module.set_rng_state(torch.frombuffer(bytearray(state[name]), dtype=torch.uint8))


def _torch_generators() -> list[tuple[str, Any]]:
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    return [("torch", torch)] + ([("cuda", torch.cuda)] if torch.cuda.is_initialized() else [])


def class_for(name: str, value: Any) -> type[Tracked]:
    if isinstance(value, Batches):
        return Position
    if isinstance(
        value, random.Random | np.random.Generator | np.random.RandomState | GlobalGenerators
    ):
        return Generator
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Tracked
    if isinstance(value, dict) and value.keys() & {"param_groups", "_last_lr"}:
        raise InvalidError(
            f"'{name}' is a copy that state_dict() made; give the optimizer or scheduler itself"
        )
    if isinstance(value, MutableMapping | list):
        return Container
    if is_array(value) and library(TAGS[type(value)]).is_writable(value):
        return Array
    kind = "read-only array" if is_array(value) else type(value).__name__
    raise InvalidError(
        f"'{name}' is a {kind}, which cannot be restored in place; track a dict that holds it, or "
        "an object with state_dict and load_state_dict"
    )
