"""Turns what a folder has for a module or an optimizer into the state that stepwell would save."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from . import _peft
from ._import_files import Lazy, Tree, lazy
from ._import_stored import mapped, values_of
from ._objects import Source
from ._pretrained import unwrapped

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(_orig_mod|_\w+_wrapped_module)\.")
# Settings that say how an optimizer computes, and that versions of PyTorch add.
_OF_THE_KERNEL = {"foreach", "fused", "capturable", "differentiable", "maximize"}
_DECOUPLED = "decoupled_weight_decay"
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def plain(key: object) -> str:
    return _WRAPPERS.sub("", str(key))


def shown(names: Iterable[object]) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:8]) + (f" and {len(quoted) - 8} more" if len(quoted) > 8 else "")


@dataclasses.dataclass
class Findings:
    differences: list[str] = dataclasses.field(default_factory=list)  # these are refused
    warnings: list[str] = dataclasses.field(default_factory=list)
    converted: dict[int, torch.dtype] = dataclasses.field(default_factory=dict)  # by id, from what


class Weights:
    """A module's state as it is now, and the keys by which a folder may know it."""

    def __init__(self, name: str, module: Any, own: dict[str, Any]) -> None:
        self.name, self.module, self.own = name, module, own
        self._keys = {key: key for key in own}
        self._of_adapters: set[str] = set()
        model = _peft.adapted(module)
        for adapter in model.peft_config if model else ():
            with contextlib.suppress(ValueError):  # its keys then show as missing
                keys = _peft.file_keys(model, adapter, False)
                self._of_adapters.update(k for k in keys.values() if adapter in k.split("."))
                keys |= _peft.file_keys(model, adapter, True)
                self._keys |= {f"{adapter}/{key}": own for key, own in keys.items()}
                if adapter == _peft.active_adapter(model):
                    self._keys = keys | self._keys

    def found_in(self, node: Tree) -> dict[str, str]:
        """The node's keys that this module has, each with its own."""
        found = {key: self._keys.get(key) or self._keys.get(plain(key)) for key in node}
        return {key: own for key, own in found.items() if own}

    def state_from(self, node: Tree, findings: Findings) -> tuple[dict[str, Any], set[str]]:
        """And the keys that stay as they are."""
        given = {own: node[key] for key, own in self.found_in(node).items()}
        tensors = {key: one for key, one in self.own.items() if isinstance(one, torch.Tensor)}
        firsts: dict[int, str] = {}
        for key in filter(tensors.__contains__, given):
            one = given[key] = lazy(given[key]) if torch.is_tensor(given[key]) else given[key]
            first = firsts.setdefault(id(tensors[key]), key)
            if first != key and not _begin_alike(one, given[first]):
                findings.differences.append(f"'{key}' and '{first}' are tied only here")
        # Hugging Face saves a tied tensor under one of its names.
        given |= {key: given[firsts[id(one)]] for key, one in tensors.items() if id(one) in firsts}
        self._convert(given, tensors, findings)
        kept = [key for key in self.own if key not in given]
        self._judge(kept, given, findings)
        return self.own | given, set(kept)

    def _convert(self, given: Tree, tensors: dict[str, Any], findings: Findings) -> None:
        """To the type that it has here, as load_state_dict would."""
        changed = []
        for key, one in given.items():
            own = tensors.get(key)
            if own is None or not isinstance(one, Lazy) or one.dtype == own.dtype:
                continue
            if one.dtype.is_floating_point and own.dtype.is_floating_point:
                given[key] = dataclasses.replace(one, dtype=own.dtype)
                findings.converted[id(own)] = one.dtype
                changed.append(f"{key}: {one.dtype} to {own.dtype}")
        if changed:
            findings.warnings.append(f"converted to this job's types: {shown(changed)}")

    def _judge(self, kept: list[str], given: Tree, findings: Findings) -> None:
        """Folders may leave out the frozen part of a model, but not what is trained."""
        trained = [key for key, one in self.own.items() if getattr(one, "requires_grad", False)]
        needed = set(trained or self.own)
        if missing := [key for key in kept if key in needed]:
            findings.differences.append(f"'{self.name}' has {shown(missing)} only here")
        if others := [key for key in kept if key not in needed]:
            # Another adapter comes first, as it is the one that may be missed.
            others.sort(key=lambda key: key not in self._of_adapters)
            findings.warnings.append(
                f"'{self.name}' keeps its own {shown(others)}, which are not trained and not in "
                "the folder"
            )

    def loaded_by_transformers(self, folder: Path) -> Tree | None:
        """save_pretrained renames or splits the weights of some models, and only from_pretrained
        undoes that. Under FSDP's or ZeRO's way of loading, it would leave ranks without values."""
        modeling, model = sys.modules.get("transformers.modeling_utils"), unwrapped(self.module)
        if not modeling or not isinstance(model, modeling.PreTrainedModel) or _peft.adapted(model):
            return None
        if modeling.is_fsdp_enabled() or modeling.is_deepspeed_zero3_enabled():
            return None
        kind: Any = next(one for one in type(model).__mro__ if not one.__name__.startswith("FSDP"))
        try:
            with torch.random.fork_rng(devices=[]):
                loaded, report = kind.from_pretrained(
                    folder, dtype="auto", local_files_only=True, output_loading_info=True
                )
        except Exception:  # the keys that do not fit say more
            return None
        return None if report["missing_keys"] or report["unexpected_keys"] else loaded.state_dict()


def _begin_alike(one: Lazy, other: Lazy) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    corners = torch.empty(
        [2, *(min(size, 16) for size in one.shape)], dtype=one.dtype, device="cpu"
    )
    for source, corner in zip((one, other), corners, strict=True):
        source.read((0,) * len(one.shape), corner)
    return torch.equal(*corners.view(2, -1).view(torch.uint8))


def is_optimizer(node: Tree) -> bool:
    return any(str(key).partition(".")[0] == "param_groups" for key in node)


class SavedOptimizer:
    """A folder's optimizer: by its parameters' numbers, by their names, or flattened."""

    def __init__(self, node: Tree) -> None:
        self.flattened = "param_groups" not in node
        if self.flattened:
            node = _unflattened(node)
        self.groups: list[Tree] = values_of(node["param_groups"])
        self.states = {str(key): item for key, item in node.get("state", {}).items()}
        self.rest = {k: v for k, v in node.items() if k not in ("state", "param_groups")}
        keys = [(key, n) for n, group in enumerate(self.groups) for key in group["params"]]
        self.numbered = all(type(key) is int for key, _ in keys)
        self.group_of = {str(key): number for key, number in keys}
        self.unused = dict.fromkeys(self.group_of)

    def keys_for(self, names: list[list[str]]) -> list[str | None]:
        """For each parameter, given the names that it may have."""
        if self.numbered:
            return list(self.group_of) if len(names) == len(self.group_of) else [None] * len(names)
        known = {plain(key): key for key in self.group_of} | {key: key for key in self.group_of}
        return [next((known[name] for name in own if name in known), None) for own in names]

    def state_for(
        self, name: str, optimizer: Any, parameters: Tree, keys: list[Any], findings: Findings
    ) -> Tree | None:
        """`parameters` has stepwell's names for them, and `keys` the folder's."""
        names, key_of = iter(parameters), dict(zip(parameters, keys, strict=True))
        members = [[next(names) for _ in group["params"]] for group in optimizer.param_groups]
        sizes = [len(group["params"]) for group in self.groups]
        problems = self._of_class(optimizer)
        if self.numbered and sizes != list(map(len, members)):
            problems.append(
                f"groups of {list(map(len, members))} parameters here, and {sizes} there"
            )
        elif missing := [own for own, key in key_of.items() if key is None]:
            problems.append(f"{shown(missing)} only here")
        groups, states = [], {}
        for index, own in enumerate(() if problems else members):
            settings = self._settings(index, [key_of[one] for one in own], problems)
            here = optimizer.param_groups[index]
            groups.append(here | settings | {"params": own})
            for one in filter(lambda one: key_of[one] in self.states, own):
                saved = self.states[key_of[one]]
                states[one] = _state_of(one, parameters[one], saved, problems, findings)
        for key in filter(None, keys):
            self.unused.pop(key, None)
        if problems:
            self.unused.clear()
        findings.differences += (f"'{name}' has {problem}" for problem in problems[:3])
        states |= {key: item for key, item in self.states.items() if key not in self.group_of}
        return None if problems else self.rest | {"state": states, "param_groups": groups}

    def sources(self, groups: list[Tree], keys: list[Any], rates: Any) -> list[Source | None]:
        """The saved group of each of `groups`. Flattened, only a scheduler's `rates` tell."""
        if self.flattened:
            rates = rates if isinstance(rates, list) else []
            firsts = [group.get("initial_lr") for group in groups]
            if firsts == rates or not all(rate in rates for rate in firsts):
                return []
            return [Source("", rates.index(rate), len(rates)) for rate in firsts]
        rest = iter(keys)
        numbers = [[self.group_of[next(rest)] for _ in group["params"]] for group in groups]
        return [Source("", (own or [n])[0], len(self.groups)) for n, own in enumerate(numbers)]

    def _of_class(self, optimizer: Any) -> list[str]:
        """A folder does not name the class, but its settings tell."""
        own, saved = getattr(optimizer, "defaults", {}), self.groups[0]
        lacks = own.keys() - saved.keys() - _OF_THE_KERNEL - {_DECOUPLED}
        kind = type(getattr(optimizer, "optimizer", optimizer)).__name__
        if kind == "AdamW" and saved.get(_DECOUPLED) is False:
            lacks.add(_DECOUPLED)
        return [f"{shown(sorted(lacks))} only here, as if the folder's were no {kind}"] * bool(
            lacks
        )

    def _settings(self, index: int, keys: list[str], problems: list[str]) -> Tree:
        numbers = [self.group_of[key] for key in keys] or [index][: len(self.groups) - index]
        found = [
            {k: v for k, v in self.groups[number].items() if k not in ("params", "param_names")}
            for number in dict.fromkeys(numbers)
        ]
        if len({repr(sorted(one.items())) for one in found}) > 1:
            problems.append(f"parameters in its group {index} that had different settings")
        return found[0] if found else {}


def _state_of(
    name: str, parameter: Any, saved: Any, problems: list[str], findings: Findings
) -> Any:
    was = findings.converted.get(id(parameter))

    def converted(leaf: Any) -> Any:
        leaf = lazy(leaf) if torch.is_tensor(leaf) else leaf
        follows = isinstance(leaf, Lazy) and leaf.shape and leaf.dtype == was
        return dataclasses.replace(leaf, dtype=parameter.dtype) if follows else leaf

    state = mapped(saved, converted)
    for key in _MOMENTS if isinstance(state, dict) else ():
        if isinstance(state.get(key), Lazy) and state[key].shape != tuple(parameter.shape):
            problems.append(
                f"'{name}' of shape {list(parameter.shape)} here, and an {key} of "
                f"{list(state[key].shape)} there"
            )
    return state


def _unflattened(node: Tree) -> Tree:
    """Of "state.NAME.KEY" and "param_groups.NAME.KEY". Each parameter gets a group."""
    groups: Tree = {}
    states: Tree = {}
    for key, item in node.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            groups.setdefault(name, {"params": [name]})[setting] = item
    for key in (key for key in node if key.startswith("state.")):
        name, inner = key.removeprefix("state."), list[str]()
        while name not in groups and "." in name:
            name, _, word = name.rpartition(".")
            inner.insert(0, word)
        place = states
        *above, last = name, *inner
        for word in above:
            place = place.setdefault(word, {})
        place[last] = node[key]
    return {"state": states, "param_groups": list(groups.values())}
