"""Writes a checkpoint for the stock tools: PEFT, DCP, and Hugging Face's Trainer."""

import json
import mmap
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import _core, _peft, _trainer_files
from ._boxes import Arrays, How
from ._errors import InvalidError, StorageError
from ._export_folder import staged
from ._memory import Rows
from ._objects import Source
from ._stored import SKELETON
from ._torch_groups import for_groups
from ._tracker import GENERATORS

_ADAPTER = "adapter_model.safetensors"
_OWN_FILES = {
    "peft": [_ADAPTER, "adapter_config.json", "adapter_model.bin"],
    "dcp": [".metadata", "*.distcp"],
    "trainer": [
        *("trainer_state.json", "model*.safetensors*", "pytorch_model*", "adapter_*"),
        *("optimizer.*", "optimizer_0", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
        "training_args.bin",
    ],
}
MOST_IN_MEMORY = 2**28  # bytes of one object


def export(
    checkpoint: Any, folder: str, format: str, overwrite: bool, limit: int | None, fsdp: str | None
) -> None:
    with staged(folder, overwrite, _OWN_FILES[format]) as scratch:
        writer = _Writer(checkpoint, scratch)
        if format == "trainer":
            writer.trainer(limit, fsdp)
        elif format == "dcp":
            writer.dcp()
        else:
            writer.peft()


class _Spilled(Rows):
    """Reads large state into a nameless file, so that it need not fit in memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def fill(self, arrays: Arrays, how: How, tie: bool = False) -> Callable[[], Arrays]:
        plain = {
            id(one): one for one in arrays.values() if type(one) is torch.Tensor and one.nbytes
        }
        sizes = {key: one.nbytes + -one.nbytes % 64 for key, one in plain.items()}
        if (total := sum(sizes.values())) > MOST_IN_MEMORY:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                os.posix_fallocate(file.fileno(), 0, total)  # a full disk would be a SIGBUS later
                pages, offset = mmap.mmap(file.fileno(), total), 0
            for key, one in plain.items():
                flat = torch.frombuffer(pages, dtype=one.dtype, count=one.numel(), offset=offset)
                one.data, offset = flat.view(one.shape), offset + sizes[key]
        return super().fill(arrays, how, tie)


class _Writer:
    def __init__(self, checkpoint: Any, folder: Path) -> None:
        self._checkpoint, self._folder = checkpoint, folder
        self._stored = stored = checkpoint._stored()
        # Each object, and whether every rank saved its own.
        self._objects = {
            name.partition("/")[0]: rank is not None
            for name, *_, rank in stored.tensors
            if name.endswith(SKELETON)
        }
        self._record = json.loads(checkpoint.metadata.get(_peft.KEY, "null"))

    def _read(self, name: str, rank: int = 0) -> Any:
        return self._checkpoint._state(name, rank, _Spilled(self._folder))

    def _refusal(self, format: str, why: str, advice: str) -> InvalidError:
        return InvalidError(
            f"checkpoint {self._checkpoint.id} cannot be exported as '{format}': {why}; {advice}"
        )

    def _side_files(self, *left_out: str) -> None:
        for name, content in self._checkpoint._noting(self._checkpoint._core.side_files).items():
            if name not in left_out:
                (self._folder / name).write_bytes(content)

    def peft(self) -> None:
        by_hand = "fill a PEFT model with checkpoint.load(model=...) and call its save_pretrained"
        if not self._record or not self._record["adapters"]:
            why = "its 'model' had no adapter at the restore, or an earlier stepwell saved it"
            raise self._refusal("peft", why, f"use format='safetensors', or {by_hand}")
        for name, adapter in self._record["adapters"].items():
            if "problem" in adapter:
                raise self._refusal(
                    "peft", f"for the adapter '{name}', {adapter['problem']}", by_hand
                )
        if left_out := self._record["left_out"]:
            _core.warn(
                f"the adapter lacks {len(left_out)} tensors that are trained, such as "
                f"'{left_out[0]}'; name their modules in modules_to_save, or export the whole model"
            )
        # from_pretrained would take a folder with a config.json for the base model's.
        self._side_files("config.json", "generation_config.json")
        self._adapters()
        if "default" not in self._record["adapters"]:
            self._adapter(self._record["active"], self._folder)

    def _adapters(self) -> None:
        for name in self._record["adapters"]:
            self._adapter(name, self._folder if name == "default" else self._folder / name)

    def _adapter_tensors(self, name: str) -> dict[str, Any]:
        keys, memory = self._record["adapters"][name]["keys"], _Spilled(self._folder)
        skeleton = dict.fromkeys(keys.values(), ("torch",))
        state = self._stored.anew(memory, skeleton, "model", None, How())
        self._checkpoint._read(memory.rows, 0)
        tensors, seen = state(), set[int]()
        copies = {}
        for key, own in keys.items():  # safetensors refuses a tensor under two names
            copies[key] = tensors[own].clone() if id(tensors[own]) in seen else tensors[own]
            seen.add(id(tensors[own]))
        return copies

    def _adapter(self, name: str, folder: Path) -> None:
        from safetensors.torch import save_file

        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(self._record["adapters"][name]["config"])
        tensors = {key: one.contiguous() for key, one in self._adapter_tensors(name).items()}
        _written(folder / _ADAPTER, lambda file: save_file(tensors, file, {"format": "pt"}))

    def _whole(self, name: str) -> Any:
        """An optimizer's is by the names that get_state_dict gives."""
        state = self._read(name)
        if not isinstance(state, dict) or not state.keys() >= {"state", "param_groups"}:
            return state
        for rank in range(1, self._checkpoint.ranks if self._objects[name] else 0):
            state["state"] |= self._read(name, rank)["state"]  # ZeroRedundancyOptimizer's
        names = [key for group in state["param_groups"] for key in group["params"]]
        owners = {str(key).rpartition("/")[0] for key in names}

        def renamed(key: Any) -> Any:
            if str(key).isdigit():  # it is in no tracked module
                return int(key)
            return key.rpartition("/")[2] if len(owners) == 1 else key.replace("/", ".")

        return _renamed(state, {key: renamed(key) for key in names})

    def _is_each_ranks(self, name: str) -> bool:
        document = self._stored.document(name, 0) if self._objects[name] else None
        return document is not None and not document["kind"].startswith("ZeroRedundancyOptimizer")

    def _generators(self) -> list[dict[str, Any]]:
        ranks = self._checkpoint.ranks if GENERATORS in self._objects else 0
        states = (self._read(GENERATORS, rank) for rank in range(ranks))
        return [_trainer_files.generators_file(state, ranks) for state in states]

    def dcp(self) -> None:
        state: dict[str, Any] = {}
        for name in self._objects.keys() - {GENERATORS}:
            if self._is_each_ranks(name):
                ranks = range(self._checkpoint.ranks)
                state[name] = {f"rank_{rank}": self._read(name, rank) for rank in ranks}
            else:
                state[name] = self._whole(name)
        if not _has_tensors(state):
            raise self._refusal("dcp", "it has no PyTorch state", "use format='safetensors'")
        more: dict[str, Any] = {"step": self._checkpoint.step}
        if generators := self._generators():
            more["rng"] = {f"rank_{rank}": one for rank, one in enumerate(generators)}
        if progress := self._progress():
            _put_groups_back(state.get("optimizer"), progress)
            more["scheduler"] = progress["scheduler"]
            state["trainer"] = progress["state"]
        _save_dcp(more | dict(sorted(state.items())), self._folder)

    def _progress(self) -> Any:
        progress = self._read("trainer") if self._objects.get("trainer") else None
        fits = isinstance(progress, dict) and progress.keys() >= {"state", "scheduler", "batch"}
        return progress if fits else None

    def trainer(self, limit: int | None, fsdp: str | None) -> None:
        folder, progress = self._folder, self._progress()
        if progress is None:
            why = "stepwell's Trainer did not save it, so it has no TrainerState"
            raise self._refusal("trainer", why, "use format='dcp'")
        optimizer = self._whole("optimizer")
        _put_groups_back(optimizer, progress)
        self._trainer_weights(limit, fsdp)
        if fsdp == "SHARDED_STATE_DICT":
            _save_dcp({"optimizer": optimizer}, folder / "optimizer_0")
        elif fsdp:
            _save(optimizer, folder / "optimizer.bin")
        else:
            names = [key for group in optimizer["param_groups"] for key in group["params"]]
            numbered = _renamed(optimizer, {key: number for number, key in enumerate(names)})
            _save(numbered, folder / "optimizer.pt")
        _save(progress["scheduler"], folder / "scheduler.pt")
        if "scaler" in self._objects:
            _save(self._read("scaler"), folder / "scaler.pt")
        for rank, state in enumerate(generators := self._generators()):
            _save(state, folder / f"rng_state{f'_{rank}' if len(generators) > 1 else ''}.pth")
        state = json.loads(progress["state"]) | {"best_model_checkpoint": None}
        (folder / "trainer_state.json").write_text(json.dumps(state, indent=2, sort_keys=True))
        written = {"model", "optimizer", "scheduler", "scaler", "trainer", GENERATORS}
        if others := self._objects.keys() - written:
            _core.warn(f"a Trainer's checkpoint has no place for {', '.join(sorted(others))}")

    def _trainer_weights(self, limit: int | None, fsdp: str | None) -> None:
        record = self._record
        adapters = record["adapters"].values() if record else ()
        # Transformers' own adapters are resumed from the whole model.
        is_small = bool(adapters) and all("keys" in one for one in adapters) and record["wrapped"]
        is_small = is_small and not record["left_out"]
        if not (fsdp or is_small):
            core = self._checkpoint._core
            self._checkpoint._noting(core.export, os.fsencode(self._folder), False, limit)
            return
        self._side_files()
        if fsdp == "SHARDED_STATE_DICT":
            weights = self._adapter_tensors(record["active"]) if is_small else self._read("model")
            _save_dcp({"model": weights}, self._folder / "pytorch_model_fsdp_0")
        elif fsdp:
            _save(self._read("model"), self._folder / "pytorch_model_fsdp.bin")
        else:
            self._adapters()


def _put_groups_back(optimizer: Any, progress: dict[str, Any]) -> None:
    """A Trainer without DeepSpeed wants the empty groups that DeepSpeed has dropped."""
    if not (dropped := progress.get("dropped_groups")):
        return
    groups = optimizer["param_groups"]
    first = groups[0]
    sources: list[Source | None] = [Source("", n, len(groups)) for n in range(len(groups))]
    for index, decay in dropped:
        own = {} if decay is None else {"weight_decay": decay}
        groups.insert(index, first | own | {"params": []})
        sources.insert(index, sources[0])
    progress["scheduler"] = for_groups(None, progress["scheduler"], sources)


def _renamed(optimizer: dict[str, Any], names: dict[Any, Any]) -> dict[str, Any]:
    return optimizer | {
        "state": {names.get(key, key): item for key, item in optimizer["state"].items()},
        "param_groups": [
            group | {"params": [names[key] for key in group["params"]]}
            for group in optimizer["param_groups"]
        ],
    }


def _has_tensors(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_has_tensors, node.values() if isinstance(node, dict) else node))
    return isinstance(node, torch.Tensor)


def _written(path: Path, write: Callable[[Path], object]) -> None:
    """Each library has its own error for a full disk, and DCP's is no Exception."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        write(path)
    except (Exception, CheckpointException) as error:
        raise StorageError(f"cannot write the export's {path.name}: {error}") from error


def _save(value: Any, path: Path) -> None:
    _written(path, lambda file: torch.save(value, file))


def _save_dcp(state: dict[str, Any], folder: Path) -> None:
    from torch.distributed.checkpoint.state_dict_saver import save

    with warnings.catch_warnings(action="ignore"):  # that one process writes it
        _written(folder, lambda path: save(state, checkpoint_id=path, no_dist=True))
