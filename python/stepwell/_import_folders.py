"""What a folder to import holds: DCP's, or a checkpoint-N of Hugging Face's Trainer."""

import contextlib
import dataclasses
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from ._errors import DamagedError, InvalidError, NotFoundError, UnsupportedError
from ._import_files import Tree, dcp_folder, reading, safetensors_file, torch_file

TRAINER_STATE = "trainer_state.json"
_NOT_COVERED = {
    "*_optim_states.pt": "DeepSpeed's own checkpoint",
    "*mp_rank_*": "a checkpoint of DeepSpeed or Megatron-LM",
    "pytorch_model_fsdp*_rank*.bin": "FSDP's state in a file for each rank",
    "rank*-of-*-optimizer.pt": "a checkpoint of FSDP on XLA",
    "random_states_*.pkl": "what Accelerate's save_state wrote",
    "__0.metadata": "DCP's checkpoint with use_collectives=False",
}
_STATE_FILES = re.compile(r".*\.(pt|pth|bin|pkl|ckpt|safetensors)")


@dataclasses.dataclass
class Folder:
    path: Path
    tree: Tree
    pickles: list[str]  # as the log names them
    unread: list[str] = dataclasses.field(default_factory=list)
    trainer_state: dict[str, Any] | None = None
    batch: int | None = None  # the samples in a Trainer's step


def open_folder(given: str) -> Folder:
    path = Path(given)
    if "://" in given:
        raise UnsupportedError(f"an import reads a local folder, so download {given} first")
    if not path.is_dir():
        raise NotFoundError(
            f"the run has no checkpoint, and {path} is no folder to import one from"
        )
    if (path / ".metadata").is_file():
        return Folder(path, dcp_folder(path), [".metadata", "its values that are no tensors"])
    if (path / "manifest.json").is_file() or (path / "steps").is_dir():
        raise InvalidError(f"{path} is stepwell's own; give it as start_from, without Import")
    for pattern, what in _NOT_COVERED.items():
        if file := next(path.glob(pattern), None) or next(path.glob(f"*/{pattern}"), None):
            raise UnsupportedError(
                f"{path} holds {what} ({file.name}), which cannot be imported. Load it with the "
                "tool that wrote it, track the objects, and call run.save(step)"
            )
    if (path / TRAINER_STATE).is_file():
        return _TrainerFolder(path).folder()
    inner = sorted(
        f.parent.name for name in (".metadata", TRAINER_STATE) for f in path.glob(f"*/{name}")
    )
    raise NotFoundError(
        f"{path} has neither DCP's .metadata nor a Trainer's {TRAINER_STATE}. Those are written "
        "last, so its save may have been cut short; name a whole checkpoint"
        + (f", such as its {inner[-1]}" if inner else "")
    )


class _TrainerFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._pickles: list[str] = []
        self._known = {"training_args.bin"}

    def folder(self) -> Folder:
        path = self._path
        with reading(path / TRAINER_STATE):
            state = json.loads((path / TRAINER_STATE).read_text())
            state["global_step"] = int(state["global_step"])
        files = [file.name for file in path.glob("rng_state*.pth")]
        generators = {
            "rank_" + (re.sub(r"\D", "", name) or "0"): self._first(name) for name in sorted(files)
        }
        tree = {
            "model": self._weights(),
            "optimizer": self._first("optimizer_0", "optimizer.bin", "optimizer.pt"),
            "scheduler": self._first("scheduler.pt"),
            "scaler": self._first("scaler.pt"),
            "rng": generators,
        }
        batch = self._batch(state, len(generators))
        unread = [
            file.name
            for file in sorted(path.iterdir())
            if file.name not in self._known and (file.is_dir() or _STATE_FILES.fullmatch(file.name))
        ]
        tree = {name: node for name, node in tree.items() if node}
        return Folder(path, tree, self._pickles, unread, state, batch)

    def _first(self, *names: str) -> Any:
        """What the first of these files or folders holds. The others are copies of it."""
        self._known.update(name.partition("/")[0] for name in names)
        file = next((self._path / name for name in names if (self._path / name).exists()), None)
        if file is None:
            return None
        if file.suffix == ".safetensors":
            return safetensors_file(file)
        if file.suffix == ".json":
            return self._indexed(file)
        self._pickles.append(re.sub(r"\d+(?=\.pth)", "*", file.name))
        return next(iter(dcp_folder(file).values())) if file.is_dir() else torch_file(file)

    def _indexed(self, index: Path) -> Tree:
        with reading(index):
            names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
        if gone := [name for name in names if not (self._path / name).is_file()]:
            raise DamagedError(f"{index} lists {gone[0]}, which is missing")
        return {key: one for name in names for key, one in self._first(name).items()}

    def _weights(self) -> Tree:
        """Where there are several adapters, their keys begin with "NAME/"."""
        adapter = "adapter_model.safetensors", "adapter_model.bin"
        named = sorted(
            {file.parent.name for one in adapter for file in self._path.glob(f"*/{one}")}
        )
        self._known.update([*adapter, *named])
        self._known.update(file.name for file in self._path.glob("*model-*-of-*"))
        whole = self._first(
            *("pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"),
            *("model.safetensors", "model.safetensors.index.json"),
            *("pytorch_model.bin", "pytorch_model.bin.index.json"),
        )
        if whole:
            return dict(whole)
        adapters = {"default/" if named else "": self._first(*adapter) or {}}
        for name in named:
            adapters[f"{name}/"] = self._first(*(f"{name}/{one}" for one in adapter))
        return {name + key: one for name, keys in adapters.items() for key, one in keys.items()}

    def _batch(self, state: dict[str, Any], ranks: int) -> int | None:
        file = self._path / "training_args.bin"
        # It only serves a check, and the stock Trainer resumes without it.
        with contextlib.suppress(Exception), zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            arguments = _InertUnpickler(archive.open(name)).load().fields
            self._pickles.append(file.name)
            steps = arguments["gradient_accumulation_steps"]
            return int(state["train_batch_size"] * steps * ranks) or None
        return None


class _Inert:
    """Stands in for any class or function of a pickle."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields

    def __setitem__(self, *_: object) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert
