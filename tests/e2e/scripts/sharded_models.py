"""sharded_models.py LOCATION KIND: two forked ranks save a model that neither holds whole.

`tied` and `untied` are a Llama under FSDP2 after a step; its logits go to logits.pt.
`large:ROWS` has one tensor of that many rows, cut by columns, and eight that are an eighth of it.
`fine` has so many pieces that it is saved in format 2.
"""

import multiprocessing
import os
import socket
import sys

import stepwell as sw
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

location, kind = sys.argv[1:]
if kind.endswith("tied"):
    from transformers import LlamaConfig, LlamaForCausalLM


def llama(rank, mesh):
    torch.manual_seed(0)
    sizes = {"vocab_size": 61, "hidden_size": 32, "intermediate_size": 47, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=kind == "tied")
    )
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    tokens = torch.arange(16).view(2, 8)
    with sw.Run(location) as run:
        run.track(model=model, optimizer=optimizer)
        run.set_side_file("notes.txt", "mine")
        for _ in run.steps(1):
            model(tokens + rank, labels=tokens + rank).loss.backward()
            optimizer.step()
    with torch.no_grad():
        logits = model.eval()(tokens).logits
    if rank == 0:
        torch.save((tokens, logits), "logits.pt")


def large(rank, mesh):
    def counting(rows):
        columns = torch.arange(2048 * rank, 2048 * (rank + 1), dtype=torch.int32)
        half = torch.arange(rows, dtype=torch.int32)[:, None] * 4096 + columns
        return DTensor.from_local(half, mesh, [Shard(1)])

    rows = int(kind.partition(":")[2])
    with sw.Run(location) as run:
        run.track(
            model={"huge": counting(rows), **{f"w{n}": counting(rows // 8) for n in range(8)}}
        )
        run.restore()
        run.save(1)


def fine(rank, mesh):
    def pair(number):
        return DTensor.from_local(torch.tensor([2 * number + rank]), mesh, [Shard(0)])

    with sw.Run(location) as run:
        run.track(model={f"w{number}": pair(number) for number in range(8200)})
        run.restore()
        run.save(1)


def main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo")
    {"large": large, "fine": fine}.get(kind.partition(":")[0], llama)(
        rank, dist.device_mesh.init_device_mesh("cpu", (2,))
    )
    dist.barrier()


with socket.create_server(("127.0.0.1", 0)) as listener:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="sharded")
ranks = [multiprocessing.get_context("fork").Process(target=main, args=(n,)) for n in range(2)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
sys.exit(any(process.exitcode for process in ranks))
