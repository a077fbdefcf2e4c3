"""Measures PyTorch by lanes beside DDP at the best of its settings, and prints a table.

Usage: lanes.py BUILD_FOLDER [one_host|hosts|memory...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cluster import ONE_HOST, mpirun, results
from comparison import HEADER, Comparison, Comparisons

HERE = Path(__file__).resolve().parent
ROUNDS = 20
MEMORY_STEPS = 4
# Each is the model, its micro-batches, and the advantage that is asked for on one host.
WORK = (("transformer", 2, 1.05), ("transformer", 8, 1.0), ("resnet", 2, 1.0))
NAMES = {"transformer": "Transformer", "resnet": "ResNet"}
OURS = {"lanes": "", "lanes-direct": ", direct", "lanes-direct-shared": ", direct and shared"}
DDP_ON_ONE_HOST = ("ddp-25-none", "ddp-4-zero")
DDP_ON_HOSTS = ("ddp-1-none", "ddp-1-zero", "ddp-4-none")


class Paired(Comparison):
    """Of steps that took turns."""

    @property
    def advantage(self) -> float:
        return statistics.median(b / a for a, b in zip(self.ours, self.theirs, strict=True))


def job(launcher: Sequence[object], model: str, count: int, *rest: object) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        script = HERE / "jobs" / "lanes_and_ddp.py"
        return results(*launcher, sys.executable, script, model, count, folder, *rest)[0]


def speed(
    launcher: Sequence[object],
    model: str,
    count: int,
    ddp: Sequence[str],
    target: float,
    where: str,
) -> Comparisons:
    ours = ("lanes", "lanes-direct")
    times = job(launcher, model, count, "speed", ROUNDS, *ours, *ddp)
    for name in ours:
        work = f"{NAMES[model]}, {count} micro-batches{where}{OURS[name]}"
        rows = (Paired(work, "ms", times[name], "DDP", times[one], target) for one in ddp)
        yield min(rows, key=lambda row: row.advantage)


def one_host() -> Comparisons:
    for model, count, target in WORK:
        yield from speed(mpirun(2), model, count, DDP_ON_ONE_HOST, target, "")
    times = job(mpirun(2), "transformer", 2, "speed", ROUNDS, "lanes", "lanes-shared", "unsummed")
    work = "Transformer, 2 micro-batches"
    yield Paired(work, "ms", times["lanes"], "no sum at all", times["unsummed"])
    yield Paired(f"{work}, shared", "ms", times["lanes-shared"], "not shared", times["lanes"])


def hosts() -> Comparisons:
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        print("hosts: skipped, as it needs the right to make namespaces", file=sys.stderr)
        return
    launcher = [HERE / "on_hosts.sh", 2, "1gbit"]
    for model, count, _ in WORK:
        yield from speed(launcher, model, count, DDP_ON_HOSTS, 1, ", 2 hosts")


def memory() -> Comparisons:
    def peak(model: str, count: int, name: str) -> float:
        return float(job(mpirun(2), model, count, "memory", MEMORY_STEPS, name)["peak"])

    for model, count, _ in WORK:
        ddp = [min(peak(model, count, name) for name in ("ddp-4-none", "ddp-4-zero"))]
        for name, options in OURS.items():
            work = f"{NAMES[model]}, {count} micro-batches{options}"
            yield Comparison(work, "MiB", [peak(model, count, name)], "DDP", ddp, 1 / 1.05)


def main() -> None:
    parts: dict[str, Callable[[], Comparisons]] = {
        "one_host": one_host,
        "hosts": hosts,
        "memory": memory,
    }
    os.environ.update(ONE_HOST, PYTHONPATH=str(Path(sys.argv[1]).resolve() / "python"))
    print(HEADER, flush=True)
    for name in sys.argv[2:] or parts:
        for row in parts[name]():
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
