"""Compares nested state with PyTorch's tensors in it."""

from collections import deque

import torch


def spelled_out(value, path=""):
    """Each leaf's and container's path, with its type and all its bits."""
    found, items = {path: type(value)}, {}
    if hasattr(value, "__tensor_flatten__"):
        keys, context = value.__tensor_flatten__()
        items = {key: getattr(value, key) for key in keys} | {"context": repr(context)}
    elif isinstance(value, torch.Tensor):
        dense = value.detach().resolve_conj().resolve_neg().reshape(-1).clone()
        found[path] = type(value), value.dtype, value.shape, bytes(dense.view(torch.uint8).numpy())
    elif isinstance(value, dict | list | tuple | deque):
        items = value if isinstance(value, dict) else dict(enumerate(value))
    else:
        found[path] = type(value), value
    for key, item in items.items():
        found |= spelled_out(item, f"{path}/{key!r}")
    return found


def assert_same_bits(actual, expected):
    assert spelled_out(actual) == spelled_out(expected)
