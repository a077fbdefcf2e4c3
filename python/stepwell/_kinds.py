"""The table of kinds of objects."""

import importlib
import sys

from . import _plain_objects
from ._boxes import How
from ._errors import InvalidError
from ._objects import RESIZE_RULES, PerRank, Tracked
from ._subsets import Held, Subset

# By the framework's package: a module whose `class_for(name, value)` gives a subclass of Tracked,
# or None. The first counts, as on its torch back end a Keras model is a torch.nn.Module too.
KINDS = {
    "keras": "._keras_objects",
    "accelerate": "._accelerate_objects",
    "deepspeed": "._deepspeed_objects",
    "torchdata.stateful_dataloader": "._torchdata_objects",
    "datasets.iterable_dataset": "._datasets_objects",
    "torch": "._torch_objects",
    "jax": "._jax_objects",
}


def frameworks_kind(name: str, value: object) -> type[Tracked] | None:
    imported = filter(sys.modules.get, KINDS)
    modules = (importlib.import_module(KINDS[package], __package__) for package in imported)
    return next(filter(None, (module.class_for(name, value) for module in modules)), None)


def adopt(name: str, value: object, allow_nan: bool = False) -> Tracked:
    how = How(allow_nan=allow_nan)
    if isinstance(value, Subset):
        members = [one for own in value.objects for one in adopt(name, own, allow_nan).members()]
        return Held(name, value, how, members)
    if isinstance(value, PerRank):
        if isinstance(value.value, Subset):
            raise InvalidError(f"'{name}' is saved by each rank; track it without Subset")
        how = how._replace(on_resize=RESIZE_RULES.index(value.on_resize))
        value = value.value
    kind = frameworks_kind(name, value) or _plain_objects.class_for(name, value)
    return kind(name, value, how)
