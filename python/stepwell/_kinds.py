"""The table of kinds of objects."""

import importlib
import sys

from ._boxes import How
from ._objects import RESIZE_RULES, PerRank, Tracked

# By the framework's package: a module whose `class_for(name, value)` gives a subclass of Tracked,
# or None. The first counts, as on its torch back end a Keras model is a torch.nn.Module too.
KINDS = {"keras": "._keras_objects", "torch": "._torch_objects", "builtins": "._objects"}


def adopt(name: str, value: object, allow_nan: bool = False) -> Tracked:
    how = How(allow_nan=allow_nan)
    if isinstance(value, PerRank):
        how = how._replace(on_resize=RESIZE_RULES.index(value.on_resize))
        value = value.value
    imported = filter(sys.modules.get, KINDS)
    modules = (importlib.import_module(KINDS[package], __package__) for package in imported)
    kind: type[Tracked] = next(filter(None, (one.class_for(name, value) for one in modules)))
    return kind(name, value, how)
