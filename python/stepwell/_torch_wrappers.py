"""The names of a module's state without DDP, torch.compile and activation checkpointing."""

from collections.abc import Container, Iterator
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

_COMPILED = "_orig_mod"
_CHECKPOINTED = "_checkpoint_wrapped_module"  # which its hooks keep out of the keys


def inner_name(module: Module) -> str | None:
    """Of the module that `module` merely wraps."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return "module"
    return next((name for name in (_COMPILED, _CHECKPOINTED) if name in module._modules), None)


def plain_keys(root: Module, keys: list[str], stored: Container[str]) -> list[str]:
    """Some checkpoints name the wrappers that lie in a checkpointing one: `stored` has theirs."""
    joined = "\n".join(keys)
    if "module." not in joined and _COMPILED not in joined:
        return keys
    return [_plain_key(root, key, stored) for key in keys]


def _plain_key(root: Module, key: str, stored: Container[str]) -> str:
    kept: list[str] = []
    module: Any = root
    words = key.split(".")
    for index, word in enumerate(words):
        while module is not None and inner_name(module) == _CHECKPOINTED:
            if (with_wrappers := ".".join(kept + words[index:])) in stored:
                return with_wrappers
            module = module._modules[_CHECKPOINTED]
        if module is None or word != inner_name(module):
            kept.append(word)
        module = None if module is None else module._modules.get(word)
    return ".".join(kept)


def locate(root: Module, plain_key: str) -> tuple[Module | None, str]:
    """The module that a key belongs to, and the key as `root` has it."""
    module: Any = root
    words: list[str] = []
    for word in plain_key.split("."):
        while module is not None and (inner := inner_name(module)):
            words += [] if inner == _CHECKPOINTED else [inner]
            module = module._modules[inner]
        words.append(word)
        owner, module = module, None if module is None else module._modules.get(word)
    return owner, ".".join(words)


def with_plain_prefixes(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            wrapped = name == inner_name(module)
            yield from with_plain_prefixes(child, prefix if wrapped else f"{prefix}{name}.")
