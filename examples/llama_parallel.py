"""Trains a small Llama on a file's bytes, in pipeline stages, with FSDP2 and tensor parallelism.

stepwell launch -n 4 -- python llama_parallel.py runs/llama book.txt --tensor 2    # FSDP2 over it
stepwell launch -n 2 -- python llama_parallel.py runs/llama book.txt --pipeline 2  # goes on from it
stepwell export runs/llama tuned/
"""

import argparse
from pathlib import Path
from typing import Any

import stepwell
import stepwell.torch
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

MICROBATCHES = 2
SIZES = {"hidden_size": 32, "intermediate_size": 60, "num_hidden_layers": 4}
CONFIG = AutoConfig.for_model("llama", vocab_size=256, num_attention_heads=4, **SIZES)


class Elsewhere(torch.nn.Module):
    """Stands for a layer of another stage, so that the layers here keep their names."""

    def forward(self, hidden: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return hidden


def build_stage(index: int, count: int, mesh: DeviceMesh) -> Any:
    """A LlamaForCausalLM with only this stage's layers, which maps one tensor to the next."""
    torch.manual_seed(0)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(CONFIG)
    layers = model.model.layers
    for number in range(len(layers)):
        if number * count // len(layers) != index:
            layers[number] = Elsewhere()
    if index > 0:
        model.model.embed_tokens = Elsewhere()
    if index < count - 1:
        model.model.norm, model.lm_head = Elsewhere(), Elsewhere()
    model.config.use_cache = False
    model.register_forward_hook(lambda _module, _inputs, output: output.logits)
    model.to(mesh.device_type)

    for layer in layers:
        if isinstance(layer, Elsewhere):
            continue
        if mesh["tensor"].size() > 1:
            columns = ["self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"]
            plan: dict[str, Any] = {name: ColwiseParallel() for name in columns}
            plan |= {name: RowwiseParallel() for name in ["self_attn.o_proj", "mlp.down_proj"]}
            parallelize_module(layer, mesh["tensor"], plan)
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def build_optimizer(stage: torch.nn.Module) -> torch.optim.Optimizer:
    groups = [
        {"params": [one for one in stage.parameters() if one.ndim > 1], "weight_decay": 0.1},
        {"params": [one for one in stage.parameters() if one.ndim == 1], "weight_decay": 0.0},
    ]
    # The weights lie on two meshes, which one foreach call cannot mix.
    return torch.optim.AdamW(groups, lr=3e-3, foreach=False)


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(args: argparse.Namespace) -> None:
    device = stepwell.torch.init_process_group()
    copies = torch.distributed.get_world_size() // (args.pipeline * args.tensor)
    shape, names = (args.pipeline, copies, args.tensor), ("pipeline", "data", "tensor")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    count = args.pipeline * args.loops
    indices = range(mesh.get_local_rank("pipeline"), count, args.pipeline)
    stages = [build_stage(index, count, mesh) for index in indices]
    optimizers = [build_optimizer(stage) for stage in stages]
    schedulers = [torch.optim.lr_scheduler.LinearLR(one, total_iters=20) for one in optimizers]
    if count > 1:
        group = mesh.get_group("pipeline")
        own = [
            PipelineStage(stage, index, count, device, group=group)
            for stage, index in zip(stages, indices, strict=True)
        ]
        schedule = ScheduleLoopedBFS([*own], MICROBATCHES, loss_fn=loss_of)

    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)
    samples = text.unfold(0, args.length + 1, args.length)
    # Ranks that hold parts of one copy of the model get the same samples.
    share = (mesh.get_local_rank("data"), copies)
    batches = stepwell.Batches(len(samples), args.batch, drop_last=True, share=share)

    with stepwell.Run(args.run, every=args.every) as run:
        # Without stages, model=model and so on will do, and make the same checkpoints.
        run.track(
            model=stepwell.Subset(*stages),
            optimizer=stepwell.Subset(*optimizers),
            scheduler=stepwell.Subset(*schedulers),
            data=batches,
        )
        for _ in run.steps(args.steps):
            batch = samples[next(batches)].to(device, torch.long)
            inputs, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
            if count > 1:
                schedule.step(*([inputs] if 0 in indices else []), target=targets)
            else:
                torch.autograd.backward(loss_of(stages[0](inputs), targets))
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("text", type=Path)
parser.add_argument("--pipeline", type=int, default=1, help="ranks in a pipeline")
parser.add_argument("--loops", type=int, default=1, help="stages on each of them")
parser.add_argument("--tensor", type=int, default=1, help="ranks that share a layer's matrices")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=8, help="of all ranks together")
parser.add_argument("--length", type=int, default=32, help="bytes in a sample")
parser.add_argument("--every", default="1 min", help="how often to save")

if __name__ == "__main__":
    train(parser.parse_args())
