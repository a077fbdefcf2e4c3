"""Opens and rebuilds the nodes of pytrees and of NNX's graphs, one level at a time."""

import functools
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import jax

from ._classes import class_name
from ._errors import InvalidError
from ._memory import is_array
from ._tree import MAX_DEPTH

# The only key of a node that merely wraps a value, and adds nothing to its name.
WRAPPED = object()
_PLAIN = (dict, OrderedDict, defaultdict, list, tuple)
_SCALARS = (type(None), bool, int, float, str)


def is_nnx(value: object, *classes: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, tuple(getattr(nnx, one) for one in classes))


def is_graph(value: object) -> bool:
    """A module, an optimizer, Rngs or the like."""
    return is_nnx(value, "Pytree")


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_function(value: object) -> bool:
    """Such as an activation among a model's leaves. The script brings its own."""
    return isinstance(value, functools.partial) or (callable(value) and hasattr(value, "__name__"))


def is_registered(value: object) -> bool:
    """With JAX, by a library or by the user."""
    plain = type(value) in _PLAIN or type(value) in _SCALARS or is_named_tuple(value)
    return not plain and not jax.tree_util.all_leaves([value])


def is_ref(value: object) -> bool:
    return isinstance(value, getattr(jax, "Ref", ()))


def _flatten(node: object) -> tuple[dict[Any, Any], Any]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda one: one is not node)
    found = {_key_of(path[0]): child for path, child in pairs}
    if len(found) < len(pairs):
        found = {index: child for index, (_, child) in enumerate(pairs)}
    return found, structure


def _key_of(entry: object) -> Any:
    names = (name for name in ("key", "name", "idx") if hasattr(entry, name))
    return next((getattr(entry, name) for name in names), str(entry))


def children(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if type(value) in _SCALARS or isinstance(value, Counter):
        return None
    if is_nnx(value, "Variable"):
        return {WRAPPED: value.get_raw_value()}
    if is_ref(value):
        return {WRAPPED: value[...]}
    if is_array(value):
        return None
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    if is_graph(value):
        nnx = sys.modules["flax.nnx"]
        return dict(nnx.state(value, nnx.Not(nnx.Intermediate)).raw_mapping)
    if is_registered(value):
        found = _flatten(value)[0]
        meta = sys.modules.get("flax.core.meta")
        is_box = meta and isinstance(value, meta.AxisMetadata) and list(found) == ["value"]
        return {WRAPPED: found["value"]} if is_box else found
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {} if is_function(value) else None


def updated(node: Any, items: dict[Any, Any]) -> Any:
    """The same node, with these children."""
    if is_nnx(node, "Variable"):
        node.set_raw_value(items[WRAPPED])
    elif is_ref(node):
        node[...] = items[WRAPPED]
    elif is_graph(node):
        sys.modules["flax.nnx"].update(node, items)
    elif isinstance(node, list):
        node[:] = items.values()
    else:
        for key in [key for key in node if key not in items]:
            del node[key]
        for key, item in items.items():
            node[key] = item
    return node


def rebuilt(node: Any, items: dict[Any, Any]) -> Any:
    """A new node like it, with these children."""
    if is_nnx(node, "Variable"):
        return updated(node.copy(), items)
    if is_named_tuple(node):
        return tuple.__new__(type(node), items.values())
    if is_registered(node):
        own, structure = _flatten(node)
        if isinstance(node, Mapping) and own.keys() != items.keys():
            kind: Any = type(node)
            return kind(items)
        return structure.unflatten(items.values())
    if isinstance(node, Mapping | list | tuple):
        return _container_like(node, items)
    return node


def _container_like(node: Any, items: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        return (list if isinstance(node, list) else tuple)(items.values())
    if type(node) is defaultdict:
        return defaultdict(node.default_factory, items)
    return OrderedDict(items) if type(node) is OrderedDict else items


class Plain:
    """A tree in plain containers, with what these do not show. Names are as in _tree.Split."""

    def __init__(self, tree: Any, name: str, prefix: str) -> None:
        self.arrays: dict[str, Any] = {}
        self.types: dict[str, list[Any]] = {}  # of named tuples, as in _tree.Split
        # Those that only the script can make: the class's name, and what it has besides children.
        self.nodes: dict[str, tuple[str, object]] = {}
        # What is not a model's weights: "optimizer" or "random", by the names of arrays and nodes.
        self.roles: dict[str, str] = {}
        self.train_states: list[str] = []  # their prefixes
        self.entries: set[str] = set()  # of all mappings
        self.state = self._walk(tree, name, prefix, "", 0)

    def _walk(self, value: Any, name: str, prefix: str, role: str, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise InvalidError(f"'{name:.80}' is nested more than {MAX_DEPTH} deep, or in a circle")
        found = children(value)
        if type(value) not in _PLAIN and type(value) not in _SCALARS:
            role = role or _role_of(value)
        if role:
            self.roles[name] = role
        if found is None:
            if is_array(value):
                self.arrays[name] = value
            return value
        if is_named_tuple(value):
            self.types[f"{prefix}dict"] = [*class_name(type(value)), value._fields]
        elif not isinstance(value, Mapping | list | tuple) or is_graph(value):
            self.nodes.setdefault(name, (type(value).__name__, _static_part(value)))
        if WRAPPED in found:
            return self._walk(found[WRAPPED], name, prefix, role, depth + 1)
        trains = not isinstance(value, Mapping) and {"params", "opt_state"} <= found.keys()
        if isinstance(value, Mapping):
            self.entries.update(f"{prefix}{key}" for key in found)
        if trains:
            self.train_states.append(prefix)
        items = {}
        for key, child in found.items():
            own = "optimizer" if trains and key in ("opt_state", "step") else role
            items[key] = self._walk(child, f"{prefix}{key}", f"{prefix}{key}.", own, depth + 1)
        return items if is_named_tuple(value) else _container_like(value, items)


def _role_of(value: Any) -> str:
    kind = type(value)
    if is_nnx(value, "OptState") or (
        kind.__module__.startswith("optax.") and kind.__name__.endswith("State")
    ):
        return "optimizer"
    is_key = isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    return "random" if is_key or is_nnx(value, "RngState") else ""


def _static_part(node: object) -> object:
    # NNX's switch between training and evaluation is among a module's.
    if is_nnx(node, "Pytree", "Variable") or not is_registered(node):
        return None
    return _flatten(node)[1]
