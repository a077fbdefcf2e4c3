"""Accelerate turns FSDP and DeepSpeed on only for accelerators. This lets CPUs pass for them.

As a script: `accelerate_on_cpus.py MODE SCRIPT ARGUMENTS...` runs another in that mode.
"""

import os
import runpy
import sys

import accelerate.state
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState

SMALL_BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}


def allow_fsdp():
    stock = AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **keywords):
        stock(self, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            shared = {"distributed_type": DistributedType.FSDP, "device": torch.device("cpu")}
            vars(self).update(shared, fsdp_plugin=fsdp_plugin)
            PartialState._shared_state.update(shared)
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = init


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (or each rank would)

    # It would compile for minutes.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


def allow_deepspeed():
    import_deepspeed()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.state.get_torch_accelerator_backend = lambda: ("cpu", torch.cpu)
    accelerate.state.get_distributed_backend = lambda _: "gloo"


def allow(mode):
    if mode.startswith("zero"):
        allow_deepspeed()
    elif mode != "ddp":
        allow_fsdp()


def zero_config(mode, **more):
    """Of a mode such as zero2."""
    stage = int(mode[4])
    sizes = {"stage3_param_persistence_threshold": 10, "stage3_prefetch_bucket_size": 1000}
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {
        **dict.fromkeys((*batch, "gradient_clipping"), "auto"),
        "zero_optimization": {"stage": stage, **SMALL_BUCKETS, **(sizes if stage == 3 else {})},
        **more,
    }


def whole(model):
    """Its weights, gathered by the framework's own means. All ranks call it."""
    model = getattr(model, "module", model)
    state = model.state_dict(keep_vars=True)
    if any(hasattr(tensor, "ds_id") for tensor in state.values()):
        with sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters())):
            return {name: tensor.detach().clone() for name, tensor in state.items()}
    return {
        name: getattr(tensor, "full_tensor", tensor.clone)().detach()
        for name, tensor in state.items()
    }


if __name__ == "__main__":
    allow(sys.argv[1])
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
