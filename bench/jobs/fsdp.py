"""Times saving and resuming a transformer under FSDP2, with AdamW: 0.5 GiB in 900 tensors.

Usage: fsdp.py FOLDER TENSOR_PARALLEL ROUNDS

Start it under mpirun. It is saved with so many ranks of tensor parallelism inside FSDP2, and
resumed under FSDP2 alone.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import savers
import stepwell
import stepwell.torch
import torch
import torch.distributed as dist
from measuring import Turn, interleave, timed
from save_and_load import saving
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

LAYERS, WIDTH, HIDDEN = 25, 384, 1024
MOMENTS = ("exp_avg", "exp_avg_sq")


class Block(torch.nn.Module):
    """The weights of one of Llama's."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(4))
        self.gate, self.up = (torch.nn.Linear(WIDTH, HIDDEN, False) for _ in range(2))
        self.down = torch.nn.Linear(HIDDEN, WIDTH, False)
        self.first_norm, self.second_norm = (torch.nn.RMSNorm(WIDTH) for _ in range(2))


def make_model(tensor_parallel: int) -> torch.nn.Module:
    torch.manual_seed(0)
    shape = dist.get_world_size() // tensor_parallel, tensor_parallel
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    plan: dict[str, Any] = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("o", "down")}
    model = torch.nn.Sequential(*(Block() for _ in range(LAYERS)))
    for block in model:
        if tensor_parallel > 1:
            parallelize_module(block, mesh["tensor"], plan, src_data_rank=None)
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    return model


def local(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return part


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), foreach=False)


def make_room(optimizer: torch.optim.Optimizer) -> None:
    """The peers load only what exists. This is quicker than the step that get_state_dict takes."""
    for parameter in optimizer.param_groups[0]["params"]:
        moments = {key: torch.empty_like(parameter) for key in MOMENTS}
        optimizer.state[parameter] = {"step": torch.zeros(()), **moments}


def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> savers.State:
    return model.state_dict() | {
        f"{name}.{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state[parameter].items()
    }


def checksum(state: savers.State) -> float:
    """Of the matrices, of which every layout has each value once."""
    parts = (local(tensor) for tensor in state.values() if tensor.ndim == 2)
    total = torch.stack([part.view(torch.int32).sum() for part in parts]).sum()
    dist.all_reduce(total)
    return int(total)


def main() -> None:
    folder, (tensor_parallel, rounds) = Path(sys.argv[1]), map(int, sys.argv[2:])
    stepwell.torch.init_process_group("gloo")
    torch.set_num_threads(1)
    model = make_model(tensor_parallel)
    optimizer = make_optimizer(model)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    state = state_of(model, optimizer)
    tracked = {"model": model, "optimizer": optimizer}
    ours = savers.Stepwell(folder / "stepwell", tracked, keep=stepwell.Keep(last=1))
    peers: dict[str, savers.Saver] = {"DCP": savers.Dcp(folder / "dcp", state)}
    contenders = {"stepwell": ours, **peers}
    if tensor_parallel == 1:
        peers["torch_checkpointing"] = savers.TorchCheckpointing(folder / "sync", state)
        contenders |= peers | {
            "DCP async": savers.DcpAsync(folder / "async", state, reuse_buffers=True),
            "torch_checkpointing async": savers.TorchCheckpointing(folder / "apart", state, True),
        }
        changing = [local(tensor) for tensor in state.values()]
        interleave({name: saving(one, changing) for name, one in contenders.items()}, rounds)
    # So that all have saved the same.
    for saver in (ours, *peers.values()):
        saving(saver, [])()
    for saver in contenders.values():
        saver.close()
    saved = checksum(state)
    model = make_model(1)
    # Memory that a turn had freed would come back without the page faults that a new job has.
    kept: list[object] = []

    def resuming(resume: Callable[[torch.optim.Optimizer], stepwell.Run | None]) -> Turn:
        def turn() -> dict[str, float]:
            for parameter in model.parameters():
                local(parameter).zero_()
            new, runs = make_optimizer(model), []
            kept.append(new)
            seconds = timed(lambda: runs.append(resume(new)))
            for run in filter(None, runs):
                run.finish()
            if checksum(state_of(model, new)) != saved:
                sys.exit("what was resumed is not what was saved")
            return {"resume": seconds}

        return turn

    def by_stepwell(new: torch.optim.Optimizer) -> stepwell.Run:
        ours.tracked = {"model": model, "optimizer": new}
        return ours.resume()

    def by(peer: savers.Saver) -> Callable[[torch.optim.Optimizer], None]:
        def resume(new: torch.optim.Optimizer) -> None:
            make_room(new)
            peer.state = state_of(model, new)
            peer.load()

        return resume

    turns = {name: resuming(by(peer)) for name, peer in peers.items()}
    interleave({"stepwell": resuming(by_stepwell), **turns}, rounds)


if __name__ == "__main__":
    main()
