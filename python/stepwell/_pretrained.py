"""What Hugging Face's models say of themselves: the files for from_pretrained, and their ties."""

import copy
import sys
from typing import Any


def unwrapped(module: Any) -> Any:
    """Without DDP, torch.compile and their like."""
    from ._torch_wrappers import inner_name

    if any(base.__name__ == "DeepSpeedEngine" for base in type(module).__mro__):
        module = module.module
    while inner := inner_name(module):
        module = getattr(module, inner)
    return module


def config_files(model: Any) -> dict[str, bytes]:
    """None unless `model` is one of Transformers', perhaps under DDP or torch.compile."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, sys.modules["torch"].nn.Module):
        return {}
    model = unwrapped(model)
    if not isinstance(model, modeling.PreTrainedModel):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {"config.json": config}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config
    return {name: one.to_json_string().encode() for name, one in files.items()}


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
