"""Reads the files of PyTorch and of its Distributed Checkpoint (DCP), and runs no code from them.

A file becomes a tree of dicts and lists. Its leaves are read only when something asks for them.
"""

import contextlib
import dataclasses
import io
import math
import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path, PosixPath
from typing import Any, TypeAlias

import numpy as np
import torch

from ._boxes import DTYPE_NAMES, Shape
from ._errors import DamagedError, Error, UnsupportedError

Tree: TypeAlias = dict[Any, Any]

_OF_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.\w*(Metadata|Meta|Index|Properties|_ENCODING)"
    r"|filesystem\._StorageInfo)|torch\.Size|torch\.serialization\._get_layout"
    r"|pathlib\.(_local\.)?PosixPath|collections\.OrderedDict"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor in a file. `read(start, out)` fills `out` with the box that begins at `start`."""

    dtype: torch.dtype
    shape: Shape
    read: Callable[[Shape, torch.Tensor], object]

    def whole(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read((0,) * len(self.shape), out)
        return out


@dataclasses.dataclass(frozen=True, eq=False)
class Pickled:
    """Any other value of a DCP folder."""

    read: Callable[[], Any]


def _box(start: Shape, out: torch.Tensor) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(start, out.shape, strict=True))


def lazy(tensor: torch.Tensor) -> Lazy:
    tensor = tensor.detach()
    return Lazy(tensor.dtype, tuple(tensor.shape), lambda at, out: out.copy_(tensor[_box(at, out)]))


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if refused := re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error)):
            raise UnsupportedError(
                f"{what} holds a {refused[1]}, and only plain data is unpickled; save it again as "
                "numbers, text, lists, dicts and tensors"
            ) from None
        raise DamagedError(f"cannot import {what}: {type(error).__name__}: {error}") from error


def _unpickled(source: Path | io.BytesIO) -> Any:
    arrays: Any = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0], np.ndarray, np.dtype
    kinds = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    plain = Counter, OrderedDict, defaultdict, deque, PosixPath, dict, list, int, float, range
    # Leaving safe_globals would also forbid those that the program has allowed.
    new = {*arrays, *kinds, *plain} - set(torch.serialization.get_safe_globals())
    with torch.serialization.safe_globals(list(new)):
        return torch.load(source, "cpu", weights_only=True, mmap=isinstance(source, Path))


def torch_file(file: Path) -> Any:
    """Its tensors are mapped, so that a rank reads only the pages that it needs."""
    with reading(file):
        return _unpickled(file)


def safetensors_file(file: Path) -> Tree:
    from safetensors import safe_open

    def leaf(key: str) -> Lazy:
        part = opened.get_slice(key)
        shape = tuple(part.get_shape())

        def read(start: Shape, out: torch.Tensor) -> None:
            out.copy_(part[_box(start, out)] if shape else opened.get_tensor(key))

        return Lazy(getattr(torch, DTYPE_NAMES[part.get_dtype()]), shape, read)

    with reading(file):
        opened: Any = safe_open(file, "pt")  # type: ignore[no-untyped-call, unused-ignore]
        return {key: leaf(key) for key in opened.keys()}  # noqa: SIM118


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and not _OF_METADATA.fullmatch(f"{module}.{name}"):
            raise UnsupportedError(
                f"the folder's .metadata names {module}.{name}, which is not DCP's own and is not "
                "unpickled; load it with the code that wrote it, and save it with plain dcp.save"
            )
        return super().find_class(module, name)


class _Target:
    """What DCP's reader asks of a planner."""

    def __init__(self, out: Any = None) -> None:
        self.out = out

    def resolve_tensor(self, item: Any) -> Any:
        corners = zip(item.dest_offsets, item.lengths, strict=True)
        return self.out[tuple(slice(at, at + size) for at, size in corners)]

    def commit_tensor(self, *_: object) -> None:
        pass

    def load_bytes(self, _item: object, value: io.BytesIO) -> None:
        self.out = _unpickled(value)


def dcp_folder(folder: Path) -> Tree:
    from torch.distributed.checkpoint import planner
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def fetch(items: list[Any], target: Any) -> Any:
        reader.read_data(planner.LoadPlan(items), target).wait()
        return target.out

    def leaf(key: str, entry: Any) -> Lazy | Pickled:
        def read_box(start: Shape, out: torch.Tensor) -> None:
            box = ChunkStorageMetadata(torch.Size(start), out.shape)
            with reading(f"'{key}' of {folder}"):
                items = create_read_items_for_chunk_list(key, entry, [box])
                if sum(math.prod(item.lengths) for item in items) != out.numel():
                    raise ValueError("its saved pieces do not cover it")
                fetch(items, _Target(out))

        def read_value() -> Any:
            index, zero = MetadataIndex(key), torch.Size([0])
            item = planner.ReadItem(planner.LoadItemType.BYTE_IO, index, zero, index, zero, zero)
            with reading(f"'{key}' of {folder}"):
                return fetch([item], _Target())

        if hasattr(entry, "chunks"):
            return Lazy(entry.properties.dtype, tuple(entry.size), read_box)
        return Pickled(read_value)

    tree: Tree = {}
    with reading(folder / ".metadata"), open(folder / ".metadata", "rb") as file:
        metadata, reader = _MetadataUnpickler(file).load(), FileSystemReader(folder)
        reader.set_up_storage_reader(metadata, False)
        for key, entry in metadata.state_dict_metadata.items():
            *above, last = (metadata.planner_data or {}).get(key, (key,))
            node = tree
            for word in above:
                node = node.setdefault(word, {})
            node[last] = leaf(key, entry)
    return {key: _with_lists(item) for key, item in tree.items()}


def _with_lists(node: Any) -> Any:
    """DCP's paths have numbers for lists only, and none for an empty dict in one."""
    if not isinstance(node, dict):
        return node
    if all(type(key) is int for key in node):
        return [_with_lists(node.get(index, {})) for index in range(max(node) + 1)]
    return {key: _with_lists(item) for key, item in node.items()}
