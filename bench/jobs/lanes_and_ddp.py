"""Trains one model by lanes and under DDP, and prints times of steps or the peak of memory.

Usage: lanes_and_ddp.py transformer|resnet MICRO_BATCHES FOLDER speed ROUNDS CONTENDER...
       lanes_and_ddp.py transformer|resnet MICRO_BATCHES FOLDER memory STEPS CONTENDER
  CONTENDER  lanes[-direct][-shared]; ddp-MIB_OF_A_BUCKET-none|zero, by what zero_grad leaves; or
             unsummed, in which each rank keeps its gradients to itself
"""

import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import stepwell
import stepwell.torch
import torch
import torch.distributed as dist
from measuring import timed
from torch import nn
from torch.nn.functional import cross_entropy, relu

SAMPLES, WARM_UP = 256, 2
Step = Callable[[], None]


class Transformer(nn.Module):
    """12M parameters, and 1,024 tokens a step."""

    batch = 8

    def __init__(self, words: int = 4096, width: int = 384, length: int = 128) -> None:
        super().__init__()
        self.text = torch.randint(words, (SAMPLES, length + 1))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)
        self.places = nn.Parameter(torch.zeros(length, width))
        self.words = nn.Embedding(words, width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 6, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(6)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        text = self.text[samples]
        values = self.words(text[:, :-1]) + self.places
        for layer in self.layers:
            values = layer(values, self.mask, is_causal=True)
        scores = self.norm(values) @ self.words.weight.T
        return cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.GroupNorm(8, outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.past = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return relu(self.second(relu(self.first(values))) + self.past(values))


class ResNet(nn.Module):
    """ResNet-18 at half its width: 2.8M parameters, and 32 images of 32 by 32 a step."""

    batch = 32

    def __init__(self) -> None:
        super().__init__()
        self.images, self.labels = torch.randn(SAMPLES, 3, 32, 32), torch.randint(10, (SAMPLES,))
        widths = (32, 32, 32, 64, 64, 128, 128, 256, 256)
        blocks = map(Block, widths, widths[1:])
        self.features = nn.Sequential(convolution(3, 32, 3, 1), nn.ReLU(), *blocks)
        self.head = nn.Linear(256, 10)
        for weight in self.features.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        features = self.features(self.images[samples]).mean((2, 3))
        return cross_entropy(self.head(features), self.labels[samples])


def prepare(name: str, kind: str, count: int, run: stepwell.Run | None) -> Step:
    torch.manual_seed(0)
    model = Transformer() if kind == "transformer" else ResNet()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batches = stepwell.Batches(SAMPLES, model.batch)
    if run:
        run.track(model=model, optimizer=optimizer, data=batches)
    if run and name.startswith("lanes"):
        shared = optimizer if "shared" in name else None
        lanes = stepwell.torch.Lanes(
            run, model, batches, count, direct="direct" in name, shared_optimizer=shared
        )
        run.restore()

        def by_lanes() -> None:
            for lane in lanes:
                lane.backward(model(torch.from_numpy(lane.indices)))
            optimizer.step()
            run.end_step()

        return by_lanes

    network: nn.Module = model
    no_sync: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if name != "unsummed":
        network = ddp = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=int(name.split("-")[1])
        )
        no_sync = ddp.no_sync
    if run:
        run.restore()

    def by_pytorch() -> None:
        optimizer.zero_grad(set_to_none=not name.endswith("zero"))
        parts = torch.from_numpy(next(batches)).tensor_split(count // dist.get_world_size())
        for part in parts:
            with contextlib.nullcontext() if part is parts[-1] else no_sync():
                torch.autograd.backward(network(part) / len(parts))
        optimizer.step()

    return by_pytorch


def speed(steps: dict[str, Step], rounds: int) -> dict[str, list[float]]:
    """A step each in turn, so that all meet the same noise."""
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(WARM_UP + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(1000 * timed(steps[name]))
    return {name: values[WARM_UP:] for name, values in times.items()}


def memory(step: Step, count: int) -> dict[str, float]:
    """The peak of all ranks together, in MiB. Pages that they share count once."""
    ranks = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    ranks[dist.get_rank()] = os.getpid()
    dist.all_reduce(ranks)
    done, sizes = threading.Event(), [0.0]

    def mebibytes(file: str, field: str) -> list[float]:
        text = "".join(Path(f"/proc/{process}/{file}").read_text() for process in ranks.tolist())
        return [int(size) / 1024 for size in re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE)]

    def watch() -> None:
        while dist.get_rank() == 0 and not done.wait(0.005):
            sizes.append(sum(mebibytes("status", "RssAnon")))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    for _ in range(count):
        step()
    done.set()
    watcher.join()
    shared = sum(mebibytes("smaps_rollup", "Pss_Shmem")) + max(mebibytes("status", "RssFile"))
    dist.barrier()
    return {"peak": max(sizes) + shared}


def main() -> None:
    kind, count, folder, what, rounds, *names = sys.argv[1:]
    stepwell.torch.init_process_group("gloo")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with contextlib.ExitStack() as runs:
        steps = {}
        for name in names:
            # A run keeps room for a snapshot, whoever sums the gradients.
            has_run = name.startswith("lanes") or what == "memory"
            run = (
                runs.enter_context(stepwell.Run(Path(folder, name), every=None))
                if has_run
                else None
            )
            steps[name] = prepare(name, kind, int(count), run)
        found = (
            speed(steps, int(rounds)) if what == "speed" else memory(steps[names[0]], int(rounds))
        )
    if dist.get_rank() == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main()
