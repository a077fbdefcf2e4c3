"""Which of a PEFT model's tensors make up its adapters' files, and their configs."""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ._pretrained import unwrapped

KEY = "stepwell.peft"  # of the metadata, so that an export needs neither PEFT nor the model
_PREFIX = "base_model.model."


def adapted(model: Any) -> Any:
    """The module that has adapters, or None."""
    if "peft" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        return None
    model = unwrapped(model)
    return model if isinstance(getattr(model, "peft_config", None), dict) else None


def active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapters", None) or list(model.peft_config)
    return str((active() if callable(active) else active)[0])


def file_keys(model: Any, adapter: str, embeddings: bool) -> dict[str, str]:
    """The keys of the adapter's file, each with the model's. With `embeddings`, those too."""
    torch, peft, config = sys.modules["torch"], sys.modules["peft"], model.peft_config[adapter]
    tensors = _tensors(model)
    if config.is_prompt_learning:
        own = [key for key in tensors if key.startswith(f"prompt_encoder.{adapter}.")]
        if own != [f"prompt_encoder.{adapter}.embedding.weight"]:
            raise ValueError("PEFT computes its prompts as it saves")
        return {"prompt_embeddings": own[0]}
    # PEFT picks and renames stand-ins, so that nothing is gathered.
    probes = {k: torch.empty(one.shape, device="meta") for k, one in tensors.items()}
    names = {id(probe): key for key, probe in probes.items()}
    # With the base model's name, it would ask the Hub whether the embeddings have grown.
    base, config.base_model_name_or_path = config.base_model_name_or_path, None
    try:
        with warnings.catch_warnings(action="ignore"):
            picked = peft.get_peft_model_state_dict(
                model, dict(probes), adapter, save_embedding_layers=embeddings or "auto"
            )
    finally:
        config.base_model_name_or_path = base
    if computed := [key for key, one in picked.items() if id(one) not in names]:
        raise ValueError(f"PEFT computes '{computed[0]}' as it saves")
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    return {prefix + key: names[id(one)] for key, one in picked.items()}


def _tensors(model: Any) -> dict[str, Any]:
    from ._torch_wrappers import plain_keys

    state = model.state_dict(keep_vars=True)
    pairs = zip(plain_keys(model, list(state), ()), state.values(), strict=True)
    return {key: one for key, one in pairs if hasattr(one, "requires_grad")}


def record_of(model: Any) -> str | None:
    """As JSON: each adapter's "config" and "keys", or else its "problem", and "left_out", which
    is trained but in no adapter."""
    if (model := adapted(model)) is None:
        return None
    adapters: dict[str, dict[str, Any]] = {}
    for name, config in model.peft_config.items():
        try:
            keys = file_keys(model, name, _has_grown(model, config))
            adapters[name] = {"config": _config_text(model, config), "keys": keys}
        except Exception as error:  # training must not fail for the sake of an export
            adapters[name] = {"problem": f"{error!s:.300}"}
    tensors = _tensors(model)
    kept = {id(tensors[key]) for one in adapters.values() for key in one.get("keys", {}).values()}
    left_out = [key for key, one in tensors.items() if one.requires_grad and id(one) not in kept]
    active = active_adapter(model) if adapters else ""
    wrapped = isinstance(model, sys.modules["peft"].PeftModel)
    return json.dumps(
        {"adapters": adapters, "active": active, "wrapped": wrapped, "left_out": left_out}
    )


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_grown(model: Any, config: Any) -> bool:
    """Whether the embeddings were resized, by the base's config on this disk."""
    own, base = getattr(model, "config", None), config.base_model_name_or_path
    if base and own is not None and hasattr(own, "from_pretrained"):
        with contextlib.suppress(OSError):
            first = type(own).from_pretrained(base, local_files_only=True)
            return (
                len({getattr(one.get_text_config(), "vocab_size", 0) for one in (first, own)}) > 1
            )
    return False


def _config_text(model: Any, config: Any) -> str:
    base = _base_of(model)
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        fields = json.loads(Path(folder, "adapter_config.json").read_text())
    fields["inference_mode"] = True
    if not fields.get("base_model_name_or_path"):
        fields["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if fields.get("task_type") is None:  # how AutoPeftModel finds the base's class
        kind = next(one for one in type(base).__mro__ if not one.__name__.startswith("FSDP"))
        fields["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return json.dumps(fields, indent=2, sort_keys=True)
