"""How the ranks of a job time contenders in turn."""

import json
import mmap
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

# One turn of a contender, which gives its figures by name.
Turn = Callable[[], Mapping[str, float]]
RECLAIMED_BYTES = 1 << 30


def slowest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def line_up() -> float:
    """All ranks return at one moment of the host's clock, which a barrier alone does not give."""
    start = slowest(time.monotonic()) + 0.02
    time.sleep(max(0.0, start - time.monotonic()))
    return time.monotonic()


def timed(action: Callable[[], object]) -> float:
    began = line_up()
    action()
    return slowest(time.monotonic() - began)


def reclaim_memory() -> None:
    """A virtual machine may hand free memory back to its host. A page of that then costs whoever
    gets it ten times what a page fault does, which would hide all that a contender does itself."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    with mmap.mmap(-1, RECLAIMED_BYTES // dist.get_world_size(), flags):
        dist.barrier()


def interleave(contenders: Mapping[str, Turn], rounds: int, warm_up: int = 1) -> None:
    """Prints every figure of every contender as JSON. Each round starts with another one."""
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    # For profiling some of them.
    names = [name for name in contenders if re.search(os.environ.get("BENCH_ONLY", ""), name)]
    for number in range(-warm_up, rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            # Or one contender would pay for what another has left to the disk.
            time.sleep(0.2)
            os.sync()
            reclaim_memory()
            for figure, value in contenders[name]().items():
                if number >= 0:
                    figures[figure][name].append(value)
    if dist.get_rank() == 0:
        print(json.dumps(figures), flush=True)
