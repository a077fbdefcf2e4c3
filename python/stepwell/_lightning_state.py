"""Lightning's checkpoint, which is one dict, as the objects of a run.

`model` is its state_dict, and `optimizer`, `optimizer1` and so on are its optimizers. `trainer` is
the rest as rank 0 has it. `rank` is what each rank has for itself.
"""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from . import _tree
from ._boxes import Arrays, How, Row
from ._errors import MismatchError
from ._kinds import adopt
from ._lightning_streams import StreamsPlace
from ._memory import Rows
from ._objects import RANKS_OWN, Context, Tracked
from ._stored import SKELETON, Plan, Stored
from ._torch_arrays import is_sharded
from ._torch_objects import _state_of
from ._torch_optimizers import _is_usual, _parameters_of
from ._torch_wrappers import locate, plain_keys

# Larger state of a callback, such as averaged weights, is taken to be the same on all ranks.
_OWN_BYTES, _OWN_ARRAYS = 2**20, 64


@dataclasses.dataclass
class Snapshot:
    checkpoint: dict[str, Any]
    place: dict[str, Any] | None  # where in the loop; without it, Lightning works that out


class TrainerState(Tracked):
    """Tracked as `model`, and describes the other objects with it: Lightning makes its optimizers
    only after it has loaded the module and the callbacks."""

    def __init__(
        self, trainer: Any, allow_nan: bool, take: Callable[[], Snapshot | None], data: StreamsPlace
    ) -> None:
        super().__init__("model", trainer.lightning_module, How(allow_nan=allow_nan))
        self.restored: Loaded | None = None
        self._trainer, self._take, self._data = trainer, take, data
        self._weights = _Weights("model", None, self.how)
        # A score may be NaN, and is no reason to refuse good weights.
        self._rest = _FirstRanks("trainer", None, How(allow_nan=True))
        self._own = _Part("rank", None, RANKS_OWN._replace(allow_nan=True))

    def has_begun(self) -> bool:
        return False  # describing it calls the user's on_save_checkpoint

    def describe(self, rows: Rows, context: Context) -> None:
        snapshot, module = self._take(), self.value
        rest = dict(snapshot.checkpoint) if snapshot else {}
        weights = _plain(module, rest.pop("state_dict", {}))
        parameters = _plain(module, dict(module.named_parameters(remove_duplicate=False)))
        context.tensor_names = {id(one): name for name, one in reversed(parameters.items())}
        self._weights.how, self._weights.parameters = self.how, set(parameters)
        self._weights.add(weights, rows, context)
        rest.pop("optimizer_states", None)
        for index, optimizer in enumerate(self._trainer.optimizers if snapshot else ()):
            adopt(_optimizer(index), optimizer, self.how.allow_nan).describe(rows, context)
        self._rest.sharded = {name: one for name, one in weights.items() if is_sharded(one)}
        self._rest.add(rest, rows, context)
        self._rest.sharded = {}
        own = {"place": snapshot and snapshot.place}
        if snapshot and context.rank > 0:
            own |= self._differing(rest, weights)
        self._own.add(own, rows, context)
        if snapshot:
            self._data.describe(rows, context)

    def _differing(self, rest: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
        """What may be otherwise here than on rank 0."""
        trainer, module = self._trainer, self.value
        alike = {callback.state_key for callback in trainer.checkpoint_callbacks}
        overwritten = getattr(trainer.strategy.model, "broadcast_buffers", False)
        buffers = () if overwritten else _plain(module, dict(module.named_buffers()))
        return {
            "entries": _small(rest, {"callbacks"}),
            "callbacks": _small(rest.get("callbacks", {}), alike),
            "buffers": {
                n: weights[n] for n in buffers if n in weights and not is_sharded(weights[n])
            },
        }

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        stored = plan.stored
        plan.unwanted += (name for name, *_, in_model, _, _ in stored.tensors if not in_model)
        own = context.rank if stored.ranks == context.ranks else 0
        self.restored = Loaded(stored, self._trainer, plan.memory, self.how, own)
        self._data.plan(plan, context)
        needed = {row[0] for row in plan.memory.rows}
        plan.unwanted[:] = (name for name in plan.unwanted if name not in needed)


class _Part(Tracked):
    """It is restored in new arrays, which Lightning and the user's hooks are then given."""

    def add(self, value: Any, rows: Rows, context: Context) -> None:
        self.value = value
        self.describe(rows, context)
        self.value = None

    def kind(self) -> str:
        return "dict"

    def has_fixed_keys(self) -> bool:
        return False

    def state(self, context: Context) -> Any:
        return self.value

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        rows.add(arrays, self.how, tie=True)


class _Weights(_Part):
    parameters: set[str]

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        begin = len(rows.rows)
        super().add_arrays(rows, arrays, context)
        # Ranks update buffers, such as BatchNorm's, from their own samples.
        if context.ranks > 1:
            rows.let_first_rank_save(begin, arrays.keys() - self.parameters, context.rank)


class _FirstRanks(_Part):
    """The other ranks add only their shards of its DTensors."""

    sharded: Arrays  # the model's

    def describe(self, rows: Rows, context: Context) -> None:
        begin = len(rows.rows)
        if context.rank == 0:
            super().describe(rows, context)
        else:
            arrays = self.split(self.value).arrays
            self.add_arrays(rows, {n: a for n, a in arrays.items() if is_sharded(a)}, context)
        if context.ranks > 1:
            rows.rows[begin:] = [(*r[:5], r[5]._replace(subset=True)) for r in rows.rows[begin:]]

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        arrays = {name: one for name, one in split.arrays.items() if is_sharded(one)}
        weights = {_layout(one): name for name, one in self.sharded.items()} if arrays else {}
        like = {name: weights.get(_layout(one)) for name, one in arrays.items()}
        if odd := [name for name, weight in like.items() if weight is None]:
            raise MismatchError(
                f"'{odd[0]}' is a DTensor that is laid out as none of the model's, so a resume "
                "could not place it; make it a buffer of the module, or save its full_tensor()"
            )
        return super().notes(split, rows) | ({"like": like} if like else {})


class Loaded:
    """A checkpoint of the run, once `memory` has been read into. `own` is the rank whose values
    this one takes, or None to evaluate."""

    def __init__(
        self, stored: Stored, trainer: Any, memory: Rows, how: How, own: int | None
    ) -> None:
        self.ranks = stored.ranks
        self._stored = Stored(stored.tensors, stored.ranks, stored.read)  # with rank 0's notes
        self._module = module = trainer and trainer.lightning_module
        weights = {} if module is None else _plain(module, _state_of(module))
        self._sharded = {name: one for name, one in weights.items() if is_sharded(one)}
        if self._stored.document("trainer", None) is None:
            raise MismatchError(
                "the run was not written by Lightning; give the plug-in another location, and for "
                "the run's weights call stepwell.open(location).latest().load(model=module)"
            )
        self._weights = self._plan("model", memory, how, self._sharded)
        like = self._stored.notes("trainer", None).get("like", {})
        like = {name: self._sharded.get(weight) for name, weight in like.items()}
        # Earlier releases kept the optimizers in there, by their parameters' numbers.
        for index, optimizer in enumerate(trainer.optimizers if self._sharded else ()):
            numbered = dict(enumerate(_parameters_of(optimizer)))
            like |= self._like("trainer", f"trainer/optimizer_states.{index}.state.", numbered)
        self._rest = self._read("trainer", None, like)
        self._own: Callable[[], Any] = dict if own is None else self._read("rank", own, {})
        self._optimizers: list[list[Callable[[], Any]]] = []
        self.converted: list[Any] = []  # as in Optimizer.notes
        for name in () if own is None else map(_optimizer, itertools.count()):
            if name + SKELETON in self._stored.named(None):
                like = self._like(name, f"{name}/state.", self._sharded)
                self._optimizers.append(
                    [self._plan(name, memory, How(allow_nan=how.allow_nan), like)]
                )
            elif name + SKELETON in self._stored.named(0):  # ZeroRedundancyOptimizer
                self._optimizers.append([self._read(name, rank, {}) for rank in range(self.ranks)])
            else:
                break
            self.converted.append(self._stored.notes(name, None).get("converted", ()))

    def _plan(
        self, name: str, memory: Rows, how: How, like: Arrays, rank: int | None = None
    ) -> Callable[[], Any]:
        saved = (self._stored.document(name, rank) or {"state": {}})["state"]
        return self._stored.anew(memory, saved, name, rank, how, like)

    def _read(self, name: str, rank: int | None, like: Arrays) -> Callable[[], Any]:
        memory, how = Rows(), How() if rank is None else RANKS_OWN
        state = self._plan(name, memory, how._replace(allow_nan=True), like, rank)
        self._stored.read(memory.rows, rank or 0)
        return state

    def _like(self, owner: str, prefix: str, parameters: dict[Any, Any]) -> dict[str, Any]:
        """The sharded parameter of each array of an optimizer's state."""
        sharded = {f"{prefix}{key}": one for key, one in parameters.items() if is_sharded(one)}
        like: dict[str, Any] = {}
        for name in self._stored.names_of(owner) if sharded else ():
            start = name
            while start and start not in sharded:
                start = start.rpartition(".")[0]
            like |= {name: sharded[start]} if start else {}
        return like

    def place(self) -> dict[str, Any] | None:
        place: dict[str, Any] | None = self._own().get("place")
        return place

    def keeps_types(self) -> bool:
        """Whether the module's weights have the types that they were saved with."""
        saved = self._weights()
        return all(
            getattr(saved.get(name, one), "dtype", None) == one.dtype
            for name, one in _plain(self._module, dict(self._module.named_parameters())).items()
        )

    def checkpoint(self) -> dict[str, Any]:
        """In new containers each time, since hooks take them apart."""
        own, module = self._own(), self._module
        checkpoint: dict[str, Any] = self._rest() | own.get("entries", {})
        checkpoint.get("callbacks", {}).update(own.get("callbacks", {}))
        weights = self._weights() | own.get("buffers", {})
        if module is not None:
            weights = {locate(module, key)[1]: one for key, one in _plain(module, weights).items()}
        checkpoint["state_dict"] = OrderedDict(weights)
        checkpoint.setdefault("optimizer_states", list(map(_numbered, self._optimizers)))
        return checkpoint


def _optimizer(index: int) -> str:
    return f"optimizer{index or ''}"


def _plain(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(plain_keys(module, list(state), ()), state.values(), strict=True))


def _layout(tensor: Any) -> object:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _small(entries: dict[str, Any], without: set[str]) -> dict[str, Any]:
    def is_small(value: object) -> bool:
        arrays = _tree.Split(value, "", "").arrays.values()
        few = len(arrays) <= _OWN_ARRAYS and not any(map(is_sharded, arrays))
        return few and sum(array.nbytes for array in arrays) <= _OWN_BYTES

    return {key: one for key, one in entries.items() if key not in without and is_small(one)}


def _numbered(shares: list[Callable[[], Any]]) -> Any:
    """An optimizer's state as its state_dict has it, and not by its parameters' names."""
    state, *others = (share() for share in shares)
    if not _is_usual(state):
        return state
    names = (name for group in state["param_groups"] for name in group["params"])
    numbers = {name: number for number, name in enumerate(names)}
    for group in state["param_groups"]:
        group["params"] = [numbers[name] for name in group["params"]]
    items = (item for one in (*others, state) for item in one["state"].items())
    return state | {"state": {numbers.get(key, key): item for key, item in items}}
