"""What a Trainer of Transformers trains."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.trainer_utils import has_length

from ._options import dotted, plain_config
from ._pretrained import unwrapped
from ._recipe import Recipe
from ._run import Run
from ._torch_arrays import is_sharded

# Not the run's length, nor what depends on the machine. The total batch has its own check.
_ARGUMENTS = re.compile(
    r"learning_rate|lr_scheduler_(type|kwargs)|warmup_(steps|ratio)|optim(_args|_target_modules)?"
    r"|weight_decay|adam_.*|max_grad_norm|label_smoothing(_factor)?|neftune_noise_alpha"
    r"|(data_)?seed|dataloader_drop_last|train_sampling_strategy|group_by_length"
    # TRL's
    r"|beta|epsilon(_high)?|loss_(type|weights)|(completion|assistant)_only_loss|f_divergence_type"
    r"|ld_alpha|use_weighting|sync_ref_model|ref_model_(mixup_alpha|sync_steps)|disable_dropout"
    r"|max_(completion_)?length|truncation_mode|packing(_strategy)?|dataset_text_field"
    r"|shuffle_dataset|num_(generations|iterations)|temperature|top_[pk]|scale_rewards"
    r"|reward_weights"
)
# Where it came from, what it returns, and what Trainer or the first step fill in.
_NOT_OF_THE_MODEL = re.compile(
    r"(^|\.)(_|output_|auto_map|architectures|(torch_)?dtype|use_cache|return_dict|problem_type"
    r"|revision|inference_mode|runtime_config)|_(token_id|version|path|file|dir|implementation)$"
)
_WRAPPERS = re.compile(r"\.(base_layer|_checkpoint_wrapped_module|_orig_mod)")
_OPTIMIZER_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum")
_MATRICES_SAMPLED = 64
_VALUES_SAMPLED = 1024


@dataclasses.dataclass
class TrainerRecipe(Recipe):
    """A base model is known by samples of its weights, as its path differs between machines."""

    base: str = ""
    first_weights: dict[str, str] = dataclasses.field(default_factory=dict)
    last_weights: dict[str, str] = dataclasses.field(default_factory=dict)
    frozen: list[str] = dataclasses.field(default_factory=list)

    def changes(self, saved: dict[str, Any]) -> dict[str, str]:
        changes = super().changes(saved)
        # Under one name, what is trained may have moved on in memory.
        names = self.frozen if self.base == saved["base"] else self.first_weights
        # A script may also load its own latest checkpoint as the model.
        if self.base and all(
            _differ(names, self.first_weights, saved[which])
            for which in ("first_weights", "last_weights")
        ):
            earlier = saved["base"] or "a model that was not pretrained"
            changes["base_model"] = f"base_model {self.base} has other weights than {earlier} had"
        return changes

    def inherit(self, saved: dict[str, Any]) -> None:
        super().inherit(saved)
        self.base, self.first_weights = saved["base"], saved["first_weights"]


def _differ(names: Iterable[str], here: dict[str, str], saved: dict[str, str]) -> bool:
    """A few do in any two loads: those that the files lack, such as a pooler's."""
    unequal = [here[name] != saved[name] for name in names if name in saved]
    return sum(unequal) > len(unequal) / 8


def recipe_of(trainer: Any, own_optimizer: bool, run: Run) -> TrainerRecipe:
    model = unwrapped(trainer.model)
    # The others have other shards, or with cpu_ram_efficient_loading no weights yet.
    weights = json.loads(run._group.broadcast(json.dumps(sample_weights(model))))
    frozen = [name for name, matrix in _matrices(model).items() if not matrix.requires_grad]
    recipe = TrainerRecipe(
        base=str(getattr(model, "name_or_path", "")),
        first_weights=weights,
        frozen=[name for name in frozen if name in weights],
    )
    for field in dataclasses.fields(trainer.args):
        if _ARGUMENTS.fullmatch(field.name):
            value = getattr(trainer.args, field.name)
            is_default = value == field.default
            if isinstance(value, str):  # or an enum of them
                value = getattr(value, "value", value).removesuffix("_fused")
            recipe.add(field.name, value, is_default)
    if own_optimizer:
        for name, value in getattr(trainer.optimizer, "defaults", {}).items():
            if name in _OPTIMIZER_SETTINGS:
                recipe.add(f"optimizer.{name}", value)
    if has_length(trainer.train_dataset):
        recipe.add("train_dataset.length", len(trainer.train_dataset))
    if hasattr(getattr(model, "config", None), "to_dict"):
        for key, value in dotted(plain_config(model.config.to_dict())).items():
            if not _NOT_OF_THE_MODEL.search(key):
                recipe.settings[f"model.{key}"] = value
    for adapter, config in getattr(model, "peft_config", {}).items():
        prefix = "peft" if adapter == "default" else f"peft.{adapter}"
        for field in dataclasses.fields(config):
            if not _NOT_OF_THE_MODEL.search(field.name):
                value = getattr(config, field.name)
                recipe.add(f"{prefix}.{field.name}", value, value == field.default)
    return recipe


def sample_weights(model: Any) -> dict[str, str]:
    """On rank 0 they are the same in any layout, except that small shards are left out."""
    samples = {}
    for name, matrix in _matrices(unwrapped(model)).items():
        own = matrix._local_tensor if is_sharded(matrix) else getattr(matrix, "ds_tensor", matrix)
        values = own.detach().flatten()[:_VALUES_SAMPLED]
        if len(values) == min(_VALUES_SAMPLED, math.prod(_shape(matrix))):
            samples[name] = hashlib.sha256(values.cpu().float().numpy().tobytes()).hexdigest()[:12]
    return samples


def _shape(parameter: Any) -> Any:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 empties it


def _matrices(model: Any) -> dict[str, Any]:
    """Some from all over the pretrained part, which leaves out a new head and PEFT's adapters."""
    adapters = getattr(model, "peft_config", {}).keys()
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    found = [
        (_WRAPPERS.sub("", name), parameter)
        for name, parameter in getattr(model, "base_model", model).named_parameters()
        if (is_sharded(parameter) or type(parameter.data) is torch.Tensor)
        and not parameter.is_meta
        and not torch.nn.parameter.is_lazy(parameter)
        and len(_shape(parameter)) > 1
        and adapters.isdisjoint(name.split("."))
    ]
    count = min(len(found), _MATRICES_SAMPLED)
    return dict(found[index * len(found) // count] for index in range(count))
