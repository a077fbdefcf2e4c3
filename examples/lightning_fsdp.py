"""Trains a small model of a text's bytes with Lightning, FSDP2 and tensor parallelism. Kill it or
send it TERM, and start it again, also with other sizes: it goes on from its last checkpoint.

    python lightning_fsdp.py runs/bytes README.md --devices 4 --tensor 2
"""

import argparse
from pathlib import Path

import lightning
import stepwell
import stepwell.lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

CONTEXT, BATCH = 8, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("text", type=Path)
parser.add_argument("--devices", type=int, default=2)
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()


class NextByte(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 16)
        self.layers = nn.Sequential(nn.Linear(16 * CONTEXT, 256), nn.GELU(), nn.Linear(256, 256))

    def configure_model(self) -> None:
        assert self.device_mesh is not None
        if args.tensor > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)
        for part in (self.embed, self.layers):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        logits = self.layers(self.embed(batch[0]).flatten(1))
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3, foreach=False)


lightning.seed_everything(0)
windows = torch.tensor(list(args.text.read_bytes())).unfold(0, CONTEXT + 1, 1)
data_ranks = args.devices // args.tensor
samples = TensorDataset(windows[:, :-1], windows[:, -1])
loader = DataLoader(samples, BATCH // data_ranks, shuffle=True)

io = stepwell.lightning.CheckpointIO(args.run, keep=stepwell.Keep(last=2))
trainer = lightning.Trainer(
    strategy=ModelParallelStrategy(data_ranks, args.tensor),
    devices=args.devices,
    max_steps=args.steps,
    plugins=[io],
    callbacks=[ModelCheckpoint(every_n_train_steps=20)],
    logger=False,
)
trainer.fit(NextByte(), loader, ckpt_path=io.resume())
