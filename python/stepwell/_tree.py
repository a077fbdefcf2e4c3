"""Splits nested state into named arrays and a JSON skeleton, and joins them. Nothing is pickled.

In a skeleton, objects and scalars stand for themselves, and an array starts with a tag.
"""

import json
import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import PosixPath, PurePath
from typing import Any, TypeAlias

import numpy as np

from ._errors import InvalidError, UnsupportedError
from ._memory import LIBRARIES, TAGS, is_array

# Gives the array of this name and of the library with this tag.
Supply: TypeAlias = Callable[[str, str], Any]

MAX_DEPTH = 64
_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def split(state: Any, name: str, prefix: str) -> tuple[Any, dict[str, Any]]:
    """An array is called `name` if it is the whole state, and else `prefix` and its dotted path."""
    splitter = _Splitter()
    return splitter.walk(state, name, prefix, 0), splitter.arrays


class _Splitter:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}

    def walk(self, value: Any, name: str, prefix: str, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if tag := TAGS[kind]:
            if name in self.arrays:
                raise InvalidError(f"two arrays would be saved as '{name}'; rename a key")
            self.arrays[name] = value
            return (tag,)
        if depth >= MAX_DEPTH:
            raise InvalidError(f"'{name:.80}' is nested more than {MAX_DEPTH} deep, or in a circle")
        if isinstance(value, Mapping):
            return self._mapping(value, prefix, depth + 1)
        if not isinstance(value, list | tuple | deque | set | frozenset):
            return _leaf(value, name)
        items = [
            item
            if type(item) in _SCALARS
            else self.walk(item, f"{prefix}{index}", f"{prefix}{index}.", depth + 1)
            for index, item in enumerate(value)
        ]
        if isinstance(value, deque):
            return ["deque", value.maxlen, *items]
        if isinstance(value, set | frozenset):
            if any(map(is_array, value)):
                raise InvalidError(f"'{name}' is a set of arrays, which has no order; use a list")
            items.sort(key=json.dumps)
        return [next(tag for tag, base in _COLLECTIONS.items() if isinstance(value, base)), *items]

    def _mapping(self, value: Mapping[Any, Any], prefix: str, depth: int) -> Any:
        arrays, tags = self.arrays, TAGS
        skeleton = {}
        named = True
        for key, item in value.items():
            named = named and type(key) is str
            name = f"{prefix}{key}"
            # A model may have 100,000 of these.
            if (tag := tags[type(item)]) and name not in arrays:
                arrays[name] = item
                skeleton[key] = (tag,)
            else:
                skeleton[key] = self.walk(item, name, f"{name}.", depth)
        if named and type(value) is not Counter:
            return skeleton
        if any(map(is_array, skeleton)):
            raise InvalidError(f"'{prefix[:-1]}' has arrays for keys; use names or numbers")
        pairs = [[self.walk(key, prefix, prefix, depth), item] for key, item in skeleton.items()]
        return ["counter" if isinstance(value, Counter) else "dict", *pairs]


def _leaf(value: Any, name: str) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return ["scalar", value.dtype.str, value.tobytes().hex()]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype | torch.device):
        return [type(value).__name__, str(value).removeprefix("torch.")]
    raise InvalidError(
        f"'{name}' is a {type(value).__name__}, and nothing is pickled. Track it on its own if it "
        "has state_dict and load_state_dict, or turn it into numbers, text, lists, dicts and arrays"
    )


def arrays_in(skeleton: Any, name: str, prefix: str) -> dict[str, str]:
    """Their names, and their libraries' tags."""
    tags: dict[str, str] = {}
    join(skeleton, name, prefix, tags.__setitem__)
    return tags


def join(skeleton: Any, name: str, prefix: str, supply: Supply) -> Any:
    if isinstance(skeleton, dict):
        return {key: join_item(key, item, prefix, supply) for key, item in skeleton.items()}
    if not isinstance(skeleton, list | tuple):
        return skeleton
    tag = skeleton[0]
    if tag in LIBRARIES:
        return supply(name, tag)
    rest = skeleton[1:]
    if tag in _COLLECTIONS or tag == "deque":
        listed = rest[1:] if tag == "deque" else rest
        items = [join_item(index, item, prefix, supply) for index, item in enumerate(listed)]
        return deque(items, rest[0]) if tag == "deque" else _COLLECTIONS[tag](items)
    if tag in ("dict", "counter"):
        keyed = ((join(key, prefix, prefix, supply), item) for key, item in rest)
        pairs = {key: join_item(key, item, prefix, supply) for key, item in keyed}
        return Counter(pairs) if tag == "counter" else pairs
    return _join_leaf(tag, rest, name)


def join_item(key: object, skeleton: Any, prefix: str, supply: Supply) -> Any:
    if type(skeleton) in _SCALARS:
        return skeleton
    name = f"{prefix}{key}"
    return join(skeleton, name, f"{name}.", supply)


def _join_leaf(tag: str, fields: Any, name: str) -> Any:
    match tag:
        case "scalar":
            return np.frombuffer(bytes.fromhex(fields[1]), fields[0])[0]
        case "bytes":
            return bytes.fromhex(fields[0])
        case "complex":
            return complex(*fields)
        case "range":
            return range(*fields)
        case "path":
            return PosixPath(fields[0])
        case "device" | "dtype":
            import torch

            if tag == "device":
                return torch.device(fields[0])
            if isinstance(dtype := vars(torch).get(fields[0]), torch.dtype):
                return dtype
    raise UnsupportedError(f"'{name}' was saved as a {tag!r:.40}, which needs a newer stepwell")
