"""What Hugging Face's models say of themselves: the files for from_pretrained, and their ties."""

import copy
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from . import _core


def unwrapped(module: Any) -> Any:
    """Without DDP, torch.compile and their like."""
    from ._torch_wrappers import inner_name

    if any(base.__name__ == "DeepSpeedEngine" for base in type(module).__mro__):
        module = module.module
    while inner := inner_name(module):
        module = getattr(module, inner)
    return module


def config_files(
    *stages: Any, tied: Mapping[str, str] | None = None, warns: bool = False
) -> dict[str, bytes]:
    """None unless a stage is a model of Transformers', perhaps under DDP or torch.compile.
    `tied` is a Subset's."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return {}
    modules = [unwrapped(one) for one in stages if isinstance(one, sys.modules["torch"].nn.Module)]
    model = next((one for one in modules if isinstance(one, modeling.PreTrainedModel)), None)
    if model is None:
        return {}
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    lost = _settle_ties(model, copies, _names_of_weights(modules, tied), tied is not None)
    ties_by_rules = hasattr(model, "all_tied_weights_keys")  # since Transformers 5
    # Adapters rename the weights, and come with their own way of loading.
    if lost and warns and ties_by_rules and not hasattr(model, "peft_config"):
        _core.warn(
            f"'{lost[0]}' and '{lost[1]}' are one weight, which is stored once, but "
            f"{type(model).__name__} declares no such tie, so from_pretrained would leave one of "
            "them random; build the model with its ties, and fill it with checkpoint.load"
        )
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {"config.json": config}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config
    return {name: one.to_json_string().encode() for name, one in files.items()}


def _names_of_weights(modules: Iterable[Any], tied: Mapping[str, str] | None) -> list[list[str]]:
    """For each weight, all the names that it has."""
    from ._torch_wrappers import with_plain_prefixes

    firsts: dict[int, str] = {}
    pairs = [
        (prefix + key, firsts.setdefault(id(weight), prefix + key))
        for root in modules
        for prefix, module in with_plain_prefixes(root, "")
        for key, weight in module._parameters.items()
        if weight is not None
    ]
    names: dict[str, set[str]] = {}
    for pair in [*pairs, *(tied or {}).items()]:
        joined = {name for one in pair for name in names.get(one, [one])}
        names |= dict.fromkeys(joined, joined)
    return [sorted(own) for name, own in names.items() if name == min(own)]


def _settle_ties(
    model: Any, copies: dict[int, Any], weights: list[list[str]], has_all_ties: bool
) -> list[str]:
    """A tied weight is stored under one name, so tie_word_embeddings must tell what is true. Sets
    it in the `copies` of the configs, and returns names of a weight that it cannot tie."""
    from ._torch_wrappers import with_plain_prefixes

    # By a config's id: patterns for what its flag ties, and to what.
    rules: dict[int, list[tuple[str, str]]] = {}
    for prefix, module in with_plain_prefixes(model, ""):
        if isinstance(keys := getattr(module, "_tied_weights_keys", None), dict):
            begin = re.escape(prefix)
            rules.setdefault(id(getattr(module, "config", None)), []).extend(
                (f"{begin}(?:{alias})", f"{begin}(?:{first})") for alias, first in keys.items()
            )
    shared, filled = [names for names in weights if len(names) > 1], set[str]()

    def is_held(pattern: str) -> bool:
        return any(re.match(pattern, name) for names in weights for name in names)

    for key, own in rules.items():
        aliases = {
            name
            for alias, first in own
            for names in shared
            for name in names
            if re.match(alias, name) and any(re.match(first, one) for one in set(names) - {name})
        }
        filled |= aliases
        # A stage that lacks one side cannot tell that there is no tie.
        is_known = aliases or (own and (has_all_ties or all(is_held(p) for r in own for p in r)))
        says_tied = bool(getattr(copies.get(key), "tie_word_embeddings", False))
        if is_known and key in copies and says_tied != bool(aliases):
            copies[key].tie_word_embeddings = bool(aliases)
    left = ([name for name in names if name not in filled] for names in shared)
    return next((names for names in left if len(names) > 1), [])


def ties(model: Any) -> dict[str, str]:
    """What the Transformers models in `model` declare: names, each with the one it is tied to."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return {}
    from ._torch_wrappers import with_plain_prefixes

    return {
        prefix + alias: prefix + first
        for prefix, module in with_plain_prefixes(model, "")
        for alias, first in (vars(module).get("all_tied_weights_keys") or {}).items()
    }
