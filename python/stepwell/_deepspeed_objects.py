"""Refuses what DeepSpeed has partitioned, which would be saved empty or restored in vain."""

import torch

from ._boxes import unsupported
from ._torch_arrays import USE_FSDP


def class_for(name: str, value: object) -> None:
    modules = list(value.modules()) if isinstance(value, torch.nn.Module) else []
    for holder in value, *modules:
        # An engine, a scheduler and Accelerate's wrapper all call theirs `optimizer`.
        for one in holder, getattr(holder, "__dict__", {}).get("optimizer"):
            if any(base.__name__ == "DeepSpeedOptimizer" for base in type(one).__mro__):
                what = f"trained by {type(one).__name__} from flat copies of the weights"
                raise unsupported(name, what, USE_FSDP)
    for parameter in modules[0].parameters() if modules else ():
        if hasattr(parameter, "ds_id"):
            raise unsupported(name, "partitioned by DeepSpeed's ZeRO-3", USE_FSDP)
        # The next step would overwrite what had been restored.
        if hasattr(parameter, "_hp_mapping"):
            raise unsupported(name, "trained by DeepSpeed's ZeRO from flat copies", USE_FSDP)
