"""Classes by name. A checkpoint can only name one that is loaded: reading it imports nothing."""

import sys
from typing import Any


def class_name(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def loaded_class(module: str, name: str) -> type | None:
    if "<locals>" in name:
        return _newest([module, name])
    found: Any = sys.modules.get(module)
    for word in name.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    return found if isinstance(found, type) else None


def _newest(name: list[str]) -> type | None:
    """Of those that calls of a function have defined."""
    seen: set[int] = set()
    waiting: list[Any] = [object]
    for base in waiting:
        below: list[type] = type.__subclasses__(base)
        waiting += (kind for kind in below if id(kind) not in seen)
        seen.update(map(id, below))
    return next((kind for kind in reversed(waiting) if class_name(kind) == name), None)
