"""Refuses the uses of DeepSpeed that a checkpoint could not bring back."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from . import _core
from ._deepspeed_partitions import (
    WRAPPERS,
    inner_optimizer,
    is_a,
    is_accumulating,
    is_flat,
    is_wrapped,
    masters_of,
)
from ._errors import InvalidError, UnsupportedError
from ._torch_arrays import TRACK_THE_ENGINE

# These take norms, blocks or matrices of whatever the partition happens to hold.
_NOT_BY_ELEMENT = re.compile(
    r"lamb|lars|muon|adafactor|lbfgs|shampoo|soap|novograd|prodigy|dadapt|[48]bit|fp8", re.I
)
_COMPRESSING = re.compile(r"onebit|zeroone", re.I)


def check_engine(name: str, engine: Any) -> None:
    try:
        modes = list(_uncovered_modes(engine))
        if not modes:
            list(masters_of(engine))
            is_accumulating(engine)
    except AttributeError as error:
        version = getattr(sys.modules["deepspeed"], "__version__", "")
        raise UnsupportedError(
            f"'{name}' is an engine of DeepSpeed {version}, which keeps its state where stepwell "
            f"does not look ({error}); install DeepSpeed 0.20"
        ) from error
    if modes:
        raise UnsupportedError(
            f"'{name}' is a DeepSpeed engine with {modes[0]}, which stepwell cannot save; leave "
            "that out, or use DeepSpeed's own checkpoints"
        )


def _uncovered_modes(engine: Any) -> Iterator[str]:
    def uses(option: str) -> Any:
        return getattr(engine, option, bool)()

    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    parameters = list(engine.module.parameters())
    modes = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "the hybrid engine": is_a(engine, "DeepSpeedHybridEngine"),
        "MoE layers": engine.has_moe_layers,
        "tensor parallelism": engine.mp_world_size > 1 or uses("autotp_size") > 1,
        "NVMe offload": any(one and one.device == "nvme" for one in offloads),
        "partial offload (a `ratio` below 1)": hasattr(engine.optimizer, "backup_optimizer"),
        "hpZ (zero_hpz_partition_size)": uses("zero_hpz_partition_size") > 1,
        "zero_quantized_nontrainable_weights": uses("zero_quantized_nontrainable_weights"),
        "OptimizedLinear's shards": any(hasattr(one, "ds_optim_param") for one in parameters),
        "DeepCompile": uses("is_deepcompile_enabled"),
        "curriculum learning": uses("curriculum_learning_enabled"),
        "random-LTD": uses("random_ltd_enabled"),
    }
    yield from (mode for mode, is_used in modes.items() if is_used)
    if is_wrapped(engine) and type(engine.optimizer).__name__ not in WRAPPERS:
        yield type(engine.optimizer).__name__
    if (optimizer := inner_optimizer(engine)) is None:
        return
    kind = type(optimizer)
    if _COMPRESSING.search(kind.__name__):
        yield f"the 1-bit optimizer {kind.__name__}"
    if is_flat(engine) and (
        _NOT_BY_ELEMENT.search(kind.__name__)
        or getattr(kind, "state_dict", None) is not torch.optim.Optimizer.state_dict
    ):
        yield f"flat partitions under {kind.__name__}, whose state is not element-wise"


def warn_of_other_bits(name: str, engine: Any) -> None:
    autocasts = getattr(engine, "torch_autocast_enabled", bool)()
    if autocasts and getattr(engine.optimizer, "persistent_parameters", None):
        _core.warn(
            f"'{name}' has ZeRO-3 with torch_autocast, which rounds small parameters only in a "
            "process's first pass, so a resume differs from an unbroken job in its last bits; set "
            "stage3_param_persistence_threshold to 0 to avoid that"
        )


def not_alone(name: str, what: str) -> InvalidError:
    return InvalidError(f"'{name}' {what}, and cannot be saved or loaded so; {TRACK_THE_ENGINE}")


def refuse_parts_of_engines(name: str, value: object) -> None:
    """They would be saved empty, or the next step would overwrite what had been restored."""
    # Accelerate's wrapper calls it `optimizer`.
    inner = vars(value).get("optimizer") if isinstance(value, torch.optim.Optimizer) else None
    if is_a(value, "DeepSpeedOptimizer") or is_a(inner, "DeepSpeedOptimizer"):
        raise not_alone(name, "is the optimizer of a DeepSpeed engine")
    if not isinstance(value, torch.nn.Module):
        return
    if any(hasattr(one, "ds_id") for one in value.parameters()):
        raise not_alone(name, "is partitioned by DeepSpeed's ZeRO-3")
    if any(hasattr(one, "_hp_mapping") for one in value.parameters()) or any(
        is_wrapped(engine) for module in value.modules() for engine in _engines_around(module)
    ):
        raise not_alone(name, "is trained by DeepSpeed from master copies of its weights")


def _engines_around(module: torch.nn.Module) -> Iterator[Any]:
    """Without ZeRO, only a hook tells that a module has an engine."""
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "__module__", None) == "deepspeed.runtime.engine":
            held = (cell.cell_contents for cell in getattr(hook, "__closure__", None) or ())
            yield from (one for one in held if is_a(one, "DeepSpeedEngine"))
