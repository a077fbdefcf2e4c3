"""Small DeepSpeed engines on CPUs, for ranks that are forked after this is imported."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # which each rank would, for seconds
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

# It would compile for minutes.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # PyTorch can emulate it
deepspeed.utils.logger.setLevel("ERROR")
# With their defaults, these take gigabytes.
BUCKETS = {"reduce_bucket_size": 64, "allgather_bucket_size": 64}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Net(nn.Module):
    """Has tied, frozen, scalar and odd-sized weights, buffers, extra state and dropout."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.conv = nn.Conv1d(7, 5, 3, padding=1)
        self.norm = nn.LayerNorm(5)
        self.register_buffer("mean", torch.zeros(5).float())  # each rank has its own
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, tokens):
        self.calls += 1
        hidden = self.norm(self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2))
        if self.training:
            self.mean.lerp_(hidden.detach().mean((0, 1)).to(self.mean.dtype), 0.1)
        hidden = hidden - self.mean.to(hidden.dtype)
        hidden = nn.functional.dropout(self.frozen(hidden.tanh()), 0.1, self.training)
        logits = self.head(hidden * self.scale).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())


def groups_of(module):
    def dimensions(parameter):
        return len(getattr(parameter, "ds_shape", parameter.shape))

    return [
        {"params": [one for one in module.parameters() if dimensions(one) > 1]},
        {"params": [one for one in module.parameters() if dimensions(one) < 2], "lr": 0.02},
    ]


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01)


def build(stage, dtype="bf16", zero=None, optimizer=adamw, seed=0, net=Net, init=False, **more):
    """`init` builds the module under zero.Init, and `more` goes into the config."""
    deepspeed.init_distributed("gloo")
    stage_3 = {"stage3_param_persistence_threshold": 10, "sub_group_size": 30}
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0 if (stage, dtype) == (0, "fp32") else 0.5,  # which fails on scalars
        "zero_optimization": {"stage": stage, **BUCKETS, **stage_3, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 8, "loss_scale_window": 2},
    }
    if optimizer:
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 20}}
    torch.manual_seed(seed)
    with deepspeed.zero.Init(config_dict_or_path=config | more, enabled=init):
        module = net()
    made = optimizer and optimizer(groups_of(module))
    engine = deepspeed.initialize(model=module, optimizer=made, config=config | more)[0]
    torch.manual_seed(100 * seed + dist.get_rank())
    return engine


def micro_step(engine):
    overflows = engine.fp16_enabled() and engine.global_steps in (1, 5, 6)
    engine.backward(engine(torch.randint(11, (3, 4))) * (1e30 if overflows else 1))
    engine.step()


def update(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        micro_step(engine)
    # For moments_of. By itself, ZeRO-2 links only the first group's.
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def weights_of(engine):
    """Gathered by DeepSpeed itself, as are the masters and moments below."""
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: one.detach().clone() for name, one in parameters.items()}


def masters_of(engine):
    trained = (pair for pair in engine.module.named_parameters() if pair[1].requires_grad)
    return {name: safe_get_full_fp32_param(one).detach().clone() for name, one in trained}


def moments_of(engine, key):
    trained = (pair for pair in engine.module.named_parameters() if pair[1].requires_grad)
    return {name: safe_get_full_optimizer_state(one, key).clone() for name, one in trained}
