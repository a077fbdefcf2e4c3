"""What stepwell asks of a kind of object, and the kinds that others build on."""

import dataclasses
import hashlib
import json
import random
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from . import _tree
from ._boxes import Arrays, How, Row
from ._errors import InvalidError
from ._memory import Rows, views_among
from ._stored import NOTES, SKELETON, Plan, prefix_of

# In the order of OnResize.
RESIZE_RULES = ("refuse", "reset", "copy_first", "keep_own")
RANKS_OWN = How(on_resize=RESIZE_RULES.index("keep_own"))


@dataclasses.dataclass(frozen=True)
class PerRank:
    """Marks an object that differs between ranks, and says what a resume at another count does."""

    value: object
    on_resize: Literal["refuse", "reset", "copy_first", "keep_own"] = "keep_own"

    def __post_init__(self) -> None:
        if self.on_resize not in RESIZE_RULES:
            raise InvalidError(f"on_resize must be one of {RESIZE_RULES}, not {self.on_resize!r}")


class Source(NamedTuple):
    """The saved parameter group that one of this job goes on from."""

    share: str
    group: int
    groups: int  # of that share


@dataclasses.dataclass
class Context:
    """What the objects of one save or load have in common."""

    rank: int = 0
    ranks: int = 1
    tracked: dict[str, Any] = dataclasses.field(default_factory=dict)  # by name; none in a reader
    has_trained: bool = False  # before the run was started, by its first save
    # Tracked modules note their tensors' names by id, for the optimizers.
    tensor_names: dict[int, str] = dataclasses.field(default_factory=dict)
    parameters: set[int] = dataclasses.field(default_factory=set)  # the ids, as `check` finds them
    ties: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # of Subsets
    # By an optimizer's id, for each of its groups, unless they are the saved ones as they were.
    sources: dict[int, list[Source | None]] = dataclasses.field(default_factory=dict)
    uses: Counter[int] = dataclasses.field(default_factory=Counter)  # of pytrees' nodes, by id


class Watch(Protocol):
    """Sees the loop after each step and before each save, to warn of a mistake in it."""

    def look(self, step: int, saving: bool) -> None: ...


class Tracked:
    """A kind of object: `state` gets its state, and `load` sets it. This one serves any object
    with state_dict and load_state_dict, which gets back whatever it saved."""

    order = 1  # in which objects are visited
    holds_weights = False
    is_torch_optimizer = False
    needs_same_class = False
    warns_of_resize = True
    may_be_reshaped = True  # `load` takes arrays of the shapes that training has led to
    share_key = ""  # see _shares.py
    packages: tuple[str, ...] = ()  # whose versions ranks compare, besides those of its class

    def __init__(self, name: str, value: Any, how: How) -> None:
        self.name = name
        self.value = value
        self.how = how
        self.prefix = prefix_of(name)
        self._texts: dict[str, Any] = {}
        self._hash = np.empty(16, np.uint8)
        self._at_start: dict[str, Any] | None = None  # shapes and types, before any restore
        # The last snapshot's rows and keys, and the notes that follow from them.
        self._studied: tuple[list[Row], list[str], dict[str, Any]] | None = None

    def kind(self) -> str:
        return type(self.value).__name__

    def state(self, context: Context) -> Any:
        return self.value.state_dict()

    def load(self, state: Any) -> None:
        self.value.load_state_dict(state)

    def check(self, rows: Rows, context: Context) -> None:
        """Before the first step, with the rows of all objects: refuses or warns."""

    def before_steps(self) -> None:
        """The run is restored, and `Run.steps` is about to hand out its first step."""

    def watch(self, step: int) -> Watch | None:
        """After the restore, on every rank."""
        return None

    def has_begun(self) -> bool:
        """Whether, after a step, it has the kind of state that it will be saved with."""
        return True

    def needs_other_processes(self) -> bool:
        """Whether JAX's other processes hold parts of it, so that this one cannot save it alone."""
        return False

    def is_frozen(self) -> bool:
        """Whether its weights are meant to stay as they are."""
        return False

    def close(self) -> None:
        """The run is over."""

    def members(self) -> "list[Tracked]":
        """Those of a Subset, or else itself."""
        return [self]

    def parameter_groups(self, context: Context) -> list[list[str]] | None:
        """For an optimizer or scheduler, the names of the parameters that it serves."""
        return None

    def split(self, state: Any) -> _tree.Split:
        return _tree.Split(state, self.name, self.prefix)

    def describe(self, rows: Rows, context: Context) -> None:
        """Adds the rows of a snapshot."""
        self.describe_state(rows, context)

    def describe_state(self, rows: Rows, context: Context) -> _tree.Split:
        split, begin = self.split(self.state(context)), len(rows.rows)
        rows.forms = {}
        self.add_arrays(rows, split.arrays, context)
        notes = self.notes(split, rows.rows[begin:])
        # A model's arrays are laid out as the model to be filled has them.
        if rows.forms and not (self.has_fixed_keys() or self.name == "model"):
            notes["forms"] = rows.forms
        text = _json({"kind": self.kind(), "state": split.skeleton})
        own = self._padded(SKELETON, text)
        if self.how.on_resize is None:
            # Ranks compare only a sample of a large tensor, but all of one this small.
            self._hash.data[:] = hashlib.sha256(text).digest()[:16]
            own[f"{self.name}/@values"] = self._hash
        rows.add(own, self.how._replace(in_model=False))
        if notes:
            rows.add(self._padded(NOTES, _json(notes)), RANKS_OWN)
        return split

    def _padded(self, suffix: str, text: bytes) -> dict[str, Any]:
        # With the same rows as last time, the library keeps its layout.
        size = max(1024, 1 << len(text).bit_length())
        if len(self._texts.get(suffix, ())) != size:
            self._texts[suffix] = np.empty(size, np.uint8)
        self._texts[suffix].data[:] = text.ljust(size)
        return {self.name + suffix: self._texts[suffix]}

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        """What a restore needs besides the values, and what ranks need not agree on: the "types"
        of containers, which arrays are "views" of others, and which have "changed" their shape,
        come or gone since the job began."""
        keys = list(split.skeleton) if isinstance(split.skeleton, dict) else []
        if self._studied is None or self._studied[:2] != (rows, keys):
            found: dict[str, Any] = {}
            if not self.has_fixed_keys():
                found["views"] = views_among(split.arrays, rows)
            if self.may_be_reshaped and self.fills_in_place():
                found["changed"] = self._changed(split.arrays, keys)
            self._studied = rows, keys, found
        notes = self._studied[2] | {"types": split.types}
        return {key: note for key, note in notes.items() if note}

    def _changed(self, arrays: Arrays, keys: list[str]) -> list[str]:
        now: dict[str, Any] = {self.prefix + key: () for key in keys if self.has_fixed_keys()}
        for name, array in arrays.items():
            now[name] = array.shape, getattr(array, "dtype", None), self.is_built(array)
        first = self._at_start = now if self._at_start is None else self._at_start
        if first is now:
            return []
        reshaped = [name for name, was in first.items() if now.get(name, was) != was]
        either = now | first
        return reshaped + sorted(n for n in now.keys() ^ first.keys() if not any(either[n][2:]))

    def is_built(self, array: Any) -> bool:
        """Whether only the user's code can add or remove such an array."""
        return False

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        rows.add(arrays, self.how, tie=self.has_fixed_keys())

    def has_fixed_keys(self) -> bool:
        return self.name == "model"

    def fills_in_place(self) -> bool:
        return self.has_fixed_keys()

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        """Plans to load the skeleton `saved`, and the arrays of `rank` that go with it."""
        if self.has_fixed_keys():
            self.plan_in_place(plan, saved, rank, context)
            return
        now, changed = self.split(self.state(context)), self.changed(plan, rank)
        tags = _tree.arrays_in(saved, self.name, self.prefix)
        targets = {n: a for n, a in self.reusable(now.arrays).items() if n not in changed}
        if rank not in (None, context.rank):  # another rank's need not be like this one's
            shapes = {name: tensor[2] for name, tensor in plan.stored.named(rank).items()}
            targets = {n: a for n, a in targets.items() if shapes.get(n) == a.shape}
        new = {name: tag for name, tag in tags.items() if name not in targets}
        targets |= plan.stored.allocate(self.name, rank, new, now.arrays, kept=targets)
        joiner = plan.stored.joiner(self.name, rank, plan.memory.fill(targets, self.how), now)
        plan.loads.append(lambda: self.load(joiner.join(saved, self.name, self.prefix)))

    def plan_start(self, plan: Plan, context: Context) -> None:
        """Plans to take the weights of another run."""
        self.plan_in_place(plan, None, None, context)

    def reusable(self, current: dict[str, Any]) -> dict[str, Any]:
        """The arrays that are filled where they are, and must therefore fit."""
        return {}

    def changed(self, plan: Plan, rank: int | None) -> set[str]:
        return set(plan.stored.notes(self.name, rank).get("changed", ()))

    def plan_in_place(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        """The arrays are those that it has now. Without `saved`, only they are loaded."""
        now = self.split(self.state(context))
        is_new = self.changed(plan, rank).__contains__
        state = self.plan_keys(plan, now, saved, rank, is_new, now.arrays)
        plan.loads.append(lambda: self.load(state()))

    def plan_keys(
        self,
        plan: Plan,
        now: _tree.Split,
        saved: Any,
        rank: int | None,
        is_new: Callable[[str], bool],
        like: Arrays,
    ) -> Callable[[], Any]:
        """Names that are `is_new` are taken as the checkpoint has them, and the rest must fit."""
        arrays, stored = now.arrays, plan.stored.named(rank)
        targets = dict(arrays)
        new: dict[str, str] = {}

        def choose(name: str, prefix: str, own: Any, other: Any) -> Any:
            there = _tree.arrays_in(other, name, prefix)
            if not all(one in arrays or is_new(one) for one in there):
                return own  # the library reports arrays that only the checkpoint has
            new.update((one, tag) for one, tag in there.items() if is_new(one) and one in stored)
            for gone in filter(is_new, _tree.arrays_in(own, name, prefix).keys() - there.keys()):
                del targets[gone]
            return other

        if isinstance(now.skeleton, dict):
            skeleton: Any = dict(now.skeleton)
            other = saved if isinstance(saved, dict) else now.skeleton
            for key in now.skeleton | other:
                name = self.prefix + key
                if is_new(name) or (name not in arrays and key in skeleton and key in other):
                    skeleton[key] = choose(name, f"{name}.", skeleton.get(key), other.get(key))
                    if key not in other:
                        del skeleton[key]
                elif not (name in arrays or name in stored or plan.model_only):
                    where = "is only in" if key in other else "is not in"
                    plan.differences.append(f"'{name}' {where} the checkpoint")
        else:
            skeleton = choose(self.name, self.prefix, now.skeleton, saved or now.skeleton)
        plan.reshaped.update(new)
        targets |= plan.stored.allocate(self.name, rank, new, like)
        filled = plan.memory.fill(targets, self.how, tie=True)
        joiner = plan.stored.joiner(self.name, rank, filled, now)
        return lambda: joiner.join(skeleton, self.name, self.prefix)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


class Generator(Tracked):
    """A random generator of Python, NumPy or PyTorch."""

    order = 3  # loading the others may draw from it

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

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        # The state of NumPy's leaves out how many others it has spawned.
        spawned = getattr(self._seeds(), "n_children_spawned", 0)
        return super().notes(split, rows) | ({"spawned": spawned} if spawned else {})

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        super().plan(plan, saved, rank, context)
        if isinstance(seeds := self._seeds(), np.random.SeedSequence):
            spawned = plan.stored.notes(self.name, rank).get("spawned", 0)
            plan.loads.append(lambda: seeds.spawn(max(0, spawned - seeds.n_children_spawned)))

    def _seeds(self) -> object:
        return getattr(getattr(self.value, "bit_generator", None), "seed_seq", None)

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
