"""What a loader that Accelerate has prepared is made of, and the generators that it draws from."""

import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import IterableDataset

from . import _tree
from ._objects import GlobalGenerators


def parts_of(loader: Any) -> list[Any]:
    """The loader in it, its dataset, and the samplers in its samplers."""
    parts = [loader.base_dataloader]
    for part in parts:
        for key in "batch_sampler", "sampler", "dataset":
            inner = getattr(part, "__dict__", {}).get(key)
            if inner is not None and all(inner is not one for one in parts):
                parts.append(inner)
    return parts


def total_batch(loader: Any) -> int:
    """Of all ranks. Where batches have no fixed size, each counts as one."""
    sampler = loader.base_dataloader._index_sampler
    size = getattr(sampler, "batch_size", None) or 1
    if isinstance(loader, DataLoaderDispatcher):
        return int(size if loader.split_batches else size * loader.state.num_processes)
    if isinstance(loader.dataset, IterableDataset):
        return int(size * getattr(loader.dataset, "num_processes", PartialState().num_processes))
    if getattr(sampler, "split_batches", False):
        return size
    return int(size * getattr(sampler, "num_processes", 1))


def has_own_state(loader: Any) -> bool:
    parts = loader.dataset, loader.batch_sampler
    return bool(getattr(loader, "use_stateful_dataloader", False)) and (
        isinstance(loader.dataset, IterableDataset) or any(hasattr(p, "state_dict") for p in parts)
    )


def is_dealt_by_files(loader: Any) -> bool:
    """Whether each rank may read its own shards of a stream, which depend on the rank count."""
    streams = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    dataset = getattr(loader, "dataset", None)
    dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
    return isinstance(dataset, streams) and not isinstance(loader, DataLoaderDispatcher)


def workers_draw(loader: Any) -> bool:
    """Whether loading moves a worker's generators, which only loading all again brings back."""
    if not getattr(loader, "num_workers", 0):
        return False
    if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return True
    probe = torch.utils.data.DataLoader(
        loader.dataset,
        batch_sampler=[*itertools.islice(loader.batch_sampler, 1)] * 2,
        num_workers=1,
        collate_fn=functools.partial(_generators_after, loader.collate_fn),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return len(set(probe)) > 1


def _generators_after(collate: Callable[[Any], Any], samples: Any) -> str:
    collate(samples)
    return json.dumps(as_json(GlobalGenerators().get_state()))


def random_state(loader: Any) -> dict[str, Any]:
    own = {key: state_of(one) for key, one in _own_generators(loader).items()}
    return {"global": GlobalGenerators().get_state(), "own": own}


def set_random_state(loader: Any, state: dict[str, Any]) -> None:
    """Either part may be left out."""
    if "global" in state:
        GlobalGenerators().set_state(state["global"])
    for key, generator in _own_generators(loader).items():
        if key in state.get("own", ()):
            set_state(generator, state["own"][key])


def _own_generators(loader: Any) -> dict[str, torch.Generator]:
    """By their holders' classes, as other rank counts put other wrappers around those."""
    found = {
        type(one).__name__: getattr(one, "__dict__", {}).get("generator")
        for one in parts_of(loader)
    }
    return {key: one for key, one in found.items() if isinstance(one, torch.Generator)}


def state_of(generator: torch.Generator) -> bytes:
    return bytes(generator.get_state().numpy())


def set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def as_json(state: Any) -> list[Any]:
    split = _tree.Split(state, "", "")
    return [split.skeleton, {name: array.tolist() for name, array in split.arrays.items()}]


def from_json(saved: list[Any]) -> Any:
    skeleton, arrays = saved
    return _tree.Joiner(lambda name, _: np.array(arrays[name], np.uint32)).join(skeleton, "", "")
