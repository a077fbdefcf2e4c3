"""Between what stepwell's Trainer saves and the files of the stock one."""

import json
import random
from typing import Any

import numpy as np
import torch

from ._objects import Tracked


def is_progress(tracked: Tracked) -> bool:
    """Whether it is what stepwell's Trainer tracks besides the model and the optimizer."""
    return tracked.name == "trainer" and type(tracked.value).__module__.startswith("stepwell.")


def progress_of(state: dict[str, Any], scheduler: Any, batch: int | None) -> dict[str, Any]:
    # The run has its own best checkpoint.
    state = state | {"best_model_checkpoint": None}
    return {"state": json.dumps(state), "scheduler": scheduler, "batch": batch, "data": {}}


def are_generators(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() >= {"python", "numpy", "cpu"}


def set_generators(saved: dict[str, Any]) -> None:
    """From what an rng_state.pth holds."""
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["cpu"].clone())
    if "cuda" in saved and torch.cuda.is_available():
        own = saved["cuda"]
        if isinstance(own, list):  # of every GPU
            own = own[torch.cuda.current_device() % len(own)]
        torch.cuda.set_rng_state(own.clone())


def generators_file(state: dict[str, Any], ranks: int) -> dict[str, Any]:
    """For an rng_state.pth, from the state of GlobalGenerators."""
    numpy = np.random.RandomState()
    numpy.set_state(state["numpy"])
    saved = {"python": state["python"], "numpy": numpy.get_state()}
    for name, key in [("torch", "cpu"), ("cuda", "cuda")]:
        if name in state:
            saved[key] = torch.frombuffer(bytearray(state[name]), dtype=torch.uint8).clone()
    if "cuda" in saved and ranks > 1:  # Trainer sets every GPU's, and a rank uses one of them
        saved["cuda"] = [saved["cuda"]] * (torch.cuda.device_count() or min(ranks, 8))
    return saved
