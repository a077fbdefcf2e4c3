"""Reads a run's checkpoints. None of this needs MPI or a launcher."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, TypeAlias, get_args

from . import _core, _shares
from ._boxes import How
from ._errors import DamagedError, InvalidError, MismatchError, NotFoundError, RetiredError
from ._kinds import adopt
from ._memory import Rows, collector_paused
from ._objects import Context
from ._options import Location, Time, encode_location, nanoseconds, numbers_of
from ._stored import OWN_NAMES, SKELETON, Plan, Stored
from ._subsets import Subset
from ._tracker import in_order, plan_object

Format: TypeAlias = Literal["safetensors", "peft", "dcp", "trainer"]
_FSDP_FORMS = ("SHARDED_STATE_DICT", "FULL_STATE_DICT")


@dataclasses.dataclass
class CheckpointInfo:
    """The fields of `stepwell ls --json`."""

    id: str
    step: int
    path: str
    bytes: int
    ranks: int
    writer: int
    metrics: dict[str, float]


def _fields(info: dict[str, Any]) -> dict[str, Any]:
    return info | {"path": os.fsdecode(info["path"])}


class Checkpoint(CheckpointInfo):
    """A published checkpoint, pinned until it is closed or collected. All reads are verified."""

    def __init__(self, core: _core.Checkpoint) -> None:
        super().__init__(**_fields(core.info()))
        self._core = core
        self._reported = False
        self._unreadable: DamagedError | RetiredError | None = None

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def metadata(self) -> dict[str, str]:
        return self._core.metadata()

    @collector_paused()
    def load(self, *, allow_change: bool = False, **objects: object) -> None:
        """Fills objects from those that were tracked under the same names.

        Keys that are missing, extra or reshaped raise MismatchError before anything is written;
        with `allow_change`, they are named in a warning and the rest is loaded.
        """
        if not objects:
            raise InvalidError("name what to fill, as in checkpoint.load(model=model)")
        stored, context = self._stored(), Context()
        plan = Plan(stored, allow_change)
        for tracked in in_order(adopt(name, value) for name, value in objects.items()):
            rank = _holder(stored, tracked.name, 0)
            tracked.how = How(on_resize=None if rank is None else 0)
            plan_object(plan, tracked, rank, context)
        rows = plan.memory.rows
        there = [stored.named(None if row[5].on_resize is None else 0).get(row[0]) for row in rows]
        wholes = [name for name, value in objects.items() if not isinstance(value, Subset)]
        expected = [
            name for one in wholes for name in stored.names_of(one) if OWN_NAMES not in name
        ]
        unwanted = {*plan.unwanted, *plan.memory.distributed}
        expected = [name for name in expected if name not in unwanted]
        rows, differences = _core.fit(rows, there, expected, plan.differences)
        if differences and not allow_change:
            raise MismatchError(
                f"checkpoint {self.id} does not fit:\n  {differences}\n"
                "Pass allow_change=True to load what does fit."
            )
        if differences:
            _core.warn("not loaded, as the change is allowed: " + differences.replace("\n ", ";"))
        self._read(rows, 0, plan.memory.stream)
        plan.finish()

    @collector_paused()
    def read(self, name: str = "model", *, rank: int = 0) -> Any:
        """The state that was tracked under `name`, in new arrays on the CPU.

        `rank` chooses among per-rank values.
        """
        return self._state(name, rank, Rows())

    def _state(self, name: str, rank: int, memory: Rows) -> Any:
        stored = _shares.whole(self._stored(), name)
        holder = _holder(stored, name, rank)
        if document := stored.document(name, holder):
            skeleton = document["state"]
        elif name == "model" and (names := stored.names_of(name)):
            skeleton = dict.fromkeys(names, ("numpy",))  # not written from Python
        else:
            objects = {t[0].partition("/")[0] for t in stored.tensors if t[0].endswith(SKELETON)}
            raise NotFoundError(
                f"checkpoint {self.id} has no '{name}'{f' of rank {rank}' if rank else ''}; it has "
                f"{', '.join(sorted(objects)) or 'no Python objects'}"
            )
        state = stored.anew(
            memory, skeleton, name, holder, How(on_resize=None if holder is None else 0)
        )
        self._read(memory.rows, rank)
        return state()

    def report(self, scores: Mapping[str, SupportsFloat] = {}, /, **more: SupportsFloat) -> None:
        """Records scores under the reader's name, where they feed `keep.best`."""
        self._core.report(numbers_of({**scores, **more}))
        self.metrics = self._core.info()["metrics"]
        self._reported = True

    def folder(self, *, state: bool = False) -> Path:
        """A verified local folder that from_pretrained loads, for as long as this is open."""
        return Path(os.fsdecode(self._noting(self._core.local_folder, state)))

    def export(
        self,
        folder: Location,
        *,
        format: Format = "safetensors",
        overwrite: bool = False,
        max_shard_size: int | str | None = None,
        fsdp: str | None = None,
    ) -> None:
        """Writes the side files and one model.safetensors, or files of a size such as "5GB".

        Or, by `format`: PEFT's adapter, a DCP folder, or a checkpoint of the stock Trainer. For one
        that is to resume under FSDP, `fsdp` is its state_dict_type.
        """
        if format not in get_args(Format):
            raise InvalidError(f"format must be one of {get_args(Format)}, not {format!r}")
        if fsdp is not None and (format != "trainer" or fsdp not in _FSDP_FORMS):
            raise InvalidError(f"fsdp goes with format='trainer', and is one of {_FSDP_FORMS}")
        if max_shard_size is not None and (fsdp or format in ("peft", "dcp")):
            raise InvalidError("max_shard_size splits a model.safetensors, and this writes none")
        limit = None if max_shard_size is None else _core.parse_bytes(str(max_shard_size))
        if format == "safetensors":
            self._noting(self._core.export, os.fsencode(folder), overwrite, limit)
            return
        from ._export import export  # which needs PyTorch

        export(self, os.fsdecode(folder), format, overwrite, limit, fsdp)

    def _stored(self) -> Stored:
        return Stored(self._core.tensors(), self.ranks, self._read)

    def _read(self, rows: "_core.Rows", rank: int, stream: int = 0) -> None:
        self._noting(self._core.read, rows, rank, stream)

    def _noting(self, read: Any, *arguments: object) -> Any:
        try:
            return read(*arguments)
        except (DamagedError, RetiredError) as error:
            self._unreadable = type(error)(str(error))
            raise


def _holder(stored: Stored, name: str, rank: int) -> int | None:
    """`rank` if the object was saved by each rank."""
    return rank if name + SKELETON in stored.named(0) else None


class Reader:
    """Looks at a run without owning it. Each call sees the run as it is then."""

    def __init__(self, location: Location | None = None, *, name: str | None = None) -> None:
        _core.stand_by()  # or a standby would act on what the run held when it was started
        self._opened = encode_location(location), _evaluator(name)
        self._cores = {os.getpid(): _core.Reader(*self._opened)}

    @property
    def _own(self) -> _core.Reader:
        """A forked child lacks the thread that keeps its parent's pins alive."""
        if os.getpid() not in self._cores:
            self._cores[os.getpid()] = _core.Reader(*self._opened)
        return self._cores[os.getpid()]

    def checkpoints(self) -> list[CheckpointInfo]:
        """Oldest first."""
        return [CheckpointInfo(**_fields(info)) for info in self._own.list()]

    def checkpoint(self, which: int | str) -> Checkpoint:
        """By step or id."""
        return Checkpoint(self._own.open(str(which)))

    def latest(self) -> Checkpoint:
        return self.checkpoint("latest")

    def best(self) -> Checkpoint:
        """By the run's `keep.best`."""
        return self.checkpoint("best")

    def export(self, folder: Location, **options: Any) -> None:
        """Exports the latest checkpoint, with the options of Checkpoint.export."""
        with self.latest() as checkpoint:
            checkpoint.export(folder, **options)


def open(location: Location | None = None, *, name: str | None = None) -> Reader:
    """A reader of the run. Its checkpoints' `report` records scores only if it has a `name`."""
    return Reader(location, name=name)


def _evaluator(name: str | None) -> str:
    if name is not None and (not isinstance(name, str) or not name):
        raise InvalidError(f"name is {name!r}; give the evaluator a name, or leave it out")
    return name or ""


def follow(
    location: Location | None = None,
    name: str | None = None,
    *,
    latest: bool = False,
    forever: bool = False,
    timeout: Time | None = None,
) -> Iterator[Checkpoint]:
    """Each checkpoint in turn, pinned for its turn, until the run is complete.

    With a `name`, retention waits for this evaluator, and it carries on where it last stopped.
    """
    limit = -1 if timeout is None else nanoseconds("timeout", timeout)
    return _follow(
        _core.Follower(encode_location(location), _evaluator(name), latest, forever, limit)
    )


def _follow(follower: _core.Follower) -> Iterator[Checkpoint]:
    damage = []
    try:
        while True:
            try:
                core = follower.next()
            except DamagedError as error:
                _core.warn(f"skipping what is damaged: {error}")
                damage.append(str(error))
                continue
            if core is None:
                break
            with Checkpoint(core) as checkpoint:
                yield checkpoint
                if isinstance(checkpoint._unreadable, DamagedError):
                    damage.append(str(checkpoint._unreadable))
                elif not checkpoint._reported and not checkpoint._unreadable:
                    checkpoint.report()  # moves the name's cursor on
    finally:
        follower.close()
    if damage:
        raise DamagedError(f"skipped what is damaged; `stepwell verify` lists it. {damage[0]}")
