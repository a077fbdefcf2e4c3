"""Splits nested state into named arrays and a JSON skeleton, and joins them. Nothing is pickled.

In a skeleton, objects and scalars stand for themselves, and an array starts with a tag.
"""

import dataclasses
import enum
import functools
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from pathlib import PosixPath, PurePath
from typing import Any, TypeAlias

import numpy as np

from ._boxes import Arrays
from ._classes import class_name, loaded_class
from ._errors import InvalidError, UnsupportedError
from ._memory import LIBRARIES, TAGS, is_array, library

# Gives the array of this name and of the library with this tag.
Supply: TypeAlias = Callable[[str, str], Any]

MAX_DEPTH = 64
_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, Counter, deque)}

_whole_arrays: dict[type, tuple[str]] = {}  # the skeletons of those that have no parts


class Split:
    """An array is called `name` if it is the whole state, and else `prefix` and its dotted path."""

    def __init__(self, state: Any, name: str, prefix: str) -> None:
        self.arrays: dict[str, Any] = {}
        # A skeleton has plain containers. These are the others, by prefix and plain type.
        self.types: dict[str, list[Any]] = {}
        # The arrays that are made of others, by name: each with its skeleton and its parts.
        self.composites: dict[str, tuple[Any, Any, Arrays]] = {}
        self._in_composite = 0
        self.skeleton = self._walk(state, name, prefix, 0)

    def _walk(self, value: Any, name: str, prefix: str, depth: int) -> Any:
        if type(value) in _SCALARS:
            return value
        if depth >= MAX_DEPTH and type(value) not in _whole_arrays:
            raise InvalidError(f"'{name:.80}' is nested more than {MAX_DEPTH} deep, or in a circle")
        if is_array(value):
            return self._array(value, name, prefix, depth + 1)
        if isinstance(value, Mapping):
            return self._mapping(value, prefix, depth + 1)
        if not isinstance(value, list | tuple | deque | set | frozenset):
            return self._other(value, name, prefix, depth + 1)
        items = [
            item
            if type(item) in _SCALARS
            else self._walk(item, f"{prefix}{index}", f"{prefix}{index}.", depth + 1)
            for index, item in enumerate(value)
        ]
        if isinstance(value, deque):
            return ["deque", value.maxlen, *items]
        if isinstance(value, set | frozenset):
            if any(map(is_array, value)):
                raise InvalidError(f"'{name}' is a set of arrays, which has no order; use a list")
            items.sort(key=json.dumps)
        elif isinstance(value, tuple) and type(value) is not tuple:
            self.types[f"{prefix}tuple"] = [
                *class_name(type(value)),
                getattr(value, "_fields", None),
            ]
        return [next(tag for tag, base in _COLLECTIONS.items() if isinstance(value, base)), *items]

    def _array(self, array: Any, name: str, prefix: str, depth: int) -> Any:
        kind, tag = type(array), TAGS[type(array)]
        if apart := kind not in _whole_arrays and library(tag).take_apart(name, array):
            self._in_composite += 1
            values = self._walk(apart[0], name, f"{prefix}values.", depth)
            self._in_composite -= 1
            parts = self._mapping(apart[1], prefix, depth)
            skeleton = ["composite", tag, class_name(kind), values, parts]
            self.composites[name] = array, skeleton, apart[1]
            return skeleton
        if name in self.arrays:
            raise InvalidError(f"two arrays would be saved as '{name}'; rename a key")
        self.arrays[name] = array
        return _whole_arrays.setdefault(kind, (tag,))

    def _mapping(self, value: Mapping[Any, Any], prefix: str, depth: int) -> Any:
        arrays, tags = self.arrays, _whole_arrays
        skeleton = {}
        named = True
        for key, item in value.items():
            named = named and type(key) is str
            name = f"{prefix}{key}"
            # A model may have 100,000 of these.
            if (tag := tags.get(type(item))) and name not in arrays:
                arrays[name] = item
                skeleton[key] = tag
            else:
                skeleton[key] = self._walk(item, name, f"{name}.", depth)
        if type(value) is OrderedDict:
            self.types[f"{prefix}dict"] = ["ordered"]
        elif type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            self.types[f"{prefix}dict"] = [
                "default",
                getattr(value.default_factory, "__name__", ""),
            ]
        if named and type(value) is not Counter:
            return skeleton
        if any(map(is_array, skeleton)):
            raise InvalidError(f"'{prefix[:-1]}' has arrays for keys; use names or numbers")
        pairs = [[self._walk(key, prefix, prefix, depth), item] for key, item in skeleton.items()]
        return ["counter" if isinstance(value, Counter) else "dict", *pairs]

    def _other(self, value: Any, name: str, prefix: str, depth: int) -> Any:
        # The classes of such arrays keep their settings in these, and users cannot change that.
        if self._in_composite and isinstance(value, enum.Enum):
            return ["enum", class_name(type(value)), value.name]
        if self._in_composite and dataclasses.is_dataclass(type(value)):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return ["dataclass", class_name(type(value)), self._mapping(fields, prefix, depth)]
        return _leaf(value, name)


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
    for_jax = ". A pytree must be in a tracked dict from the start" if "jax" in sys.modules else ""
    raise InvalidError(
        f"'{name}' is a {type(value).__name__}, and nothing is pickled. Track it on its own if it "
        "has state_dict and load_state_dict, or turn it into numbers, text, lists, dicts and arrays"
        + for_jax
    )


def outline(skeleton: Any, name: str, prefix: str) -> tuple[Any, dict[str, str]]:
    """The state with None for each array, and the arrays' names with their libraries' tags."""
    tags: dict[str, str] = {}
    return Joiner(tags.__setitem__, assembles=False).join(skeleton, name, prefix), tags


def arrays_in(skeleton: Any, name: str, prefix: str) -> dict[str, str]:
    return outline(skeleton, name, prefix)[1]


@dataclasses.dataclass
class Joiner:
    supply: Supply
    types: Mapping[str, list[Any]] | None = None
    now: Split | None = None  # whose composites are kept if their parts have been filled in place
    assembles: bool = True
    _classes: dict[tuple[str, str], Any] = dataclasses.field(default_factory=dict)

    def join(self, skeleton: Any, name: str, prefix: str) -> Any:
        if isinstance(skeleton, dict):
            pairs = {key: self.item(key, item, prefix) for key, item in skeleton.items()}
            return self._typed(pairs, prefix) if self.types else pairs
        if not isinstance(skeleton, list | tuple):
            return skeleton
        tag = skeleton[0]
        if tag in LIBRARIES:
            return self.supply(name, tag)
        rest = skeleton[1:]
        if tag in _COLLECTIONS or tag == "deque":
            listed = rest[1:] if tag == "deque" else rest
            items = [self.item(index, item, prefix) for index, item in enumerate(listed)]
            plain = deque(items, rest[0]) if tag == "deque" else _COLLECTIONS[tag](items)
            return self._typed(plain, prefix)
        if tag in ("dict", "counter"):
            keyed = ((self.join(key, prefix, prefix), item) for key, item in rest)
            pairs = {key: self.item(key, item, prefix) for key, item in keyed}
            return Counter(pairs) if tag == "counter" else self._typed(pairs, prefix)
        if tag == "composite" and rest[0] in LIBRARIES:
            return self._composite(skeleton, name, prefix)
        if tag == "enum":
            return self._class(rest[0], name, lambda kind: issubclass(kind, enum.Enum))[rest[1]]
        if tag == "dataclass":
            value = object.__new__(self._class(rest[0], name, dataclasses.is_dataclass))
            for key, item in self.join(rest[1], name, prefix).items():
                object.__setattr__(value, key, item)
            return value
        return _join_leaf(tag, rest, name)

    def item(self, key: object, skeleton: Any, prefix: str) -> Any:
        if type(skeleton) in _SCALARS:
            return skeleton
        name = f"{prefix}{key}"
        if type(skeleton) in (list, tuple) and len(skeleton) == 1 and skeleton[0] in LIBRARIES:
            return self.supply(name, skeleton[0])  # as most items are
        return self.join(skeleton, name, f"{name}.")

    def _composite(self, skeleton: Any, name: str, prefix: str) -> Any:
        _, tag, named, values, parts = skeleton
        kind = self._class(named, name, lambda kind: TAGS[kind] == tag)
        values, parts = self.join(values, name, f"{prefix}values."), self.join(parts, name, prefix)
        if self.now and name in self.now.composites:
            array, own, own_parts = self.now.composites[name]
            same = all(part is own_parts.get(key) for key, part in parts.items())
            if same and json.dumps(own) == json.dumps(skeleton):
                return array
        return library(tag).assemble(kind, values, parts) if self.assembles else None

    def _find(self, module: str, name: str) -> Any:
        if (module, name) not in self._classes:
            self._classes[module, name] = loaded_class(module, name)
        return self._classes[module, name]

    def _class(self, named: list[str], name: str, fits: Callable[[Any], bool]) -> Any:
        kind = self._find(*named)
        if kind is None or not fits(kind):
            raise InvalidError(
                f"'{name}' was saved with the class {'.'.join(named):.200}, which this process has "
                "not loaded; import its module first"
            )
        return kind

    def _typed(self, plain: Any, prefix: str) -> Any:
        match (self.types or {}).get(prefix + type(plain).__name__):
            case ["ordered"]:
                return OrderedDict(plain)
            case ["default", factory]:
                return defaultdict(_FACTORIES[factory], plain)
            case ["torch", "Size", None] if "torch" in sys.modules:
                return sys.modules["torch"].Size(plain)
            case [module, name, [*fields]] if len(fields) == len(plain):
                kind = self._find(module, name)
                if getattr(kind, "_fields", None) != tuple(fields):
                    kind = _named_tuple(name.rpartition(".")[2], tuple(fields))
                return tuple.__new__(kind, plain.values() if isinstance(plain, dict) else plain)
        return plain


@functools.lru_cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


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
