"""Measures stepwell, its peers and the machine's limits in turn, and prints one table.

Usage: peers.py BUILD_FOLDER [NAME...]
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import checkpoints
from cluster import CONFIG, ONE_HOST, REPEATS, job, mpirun, results
from comparison import HEADER, Comparison, Comparisons
from growth import growth

HERE = Path(__file__).resolve().parent
LINK_RATE = "1gbit"
MPI_CALLS = ("mpi_allreduce_us", "mpi_iallreduce_us")
# The second lets both directions of a link work at once.
MPI_SETTINGS: tuple[list[str], ...] = (
    [],
    [f"OMPI_MCA_btl_tcp_{size}=9000000" for size in ("eager_limit", "max_send_size")],
)


def training(build: Path, scratch: Path) -> Comparisons:
    def ours(folder: Path, reduce: str) -> Any:
        settings = (f"run={folder}", f"train.reduce={reduce}", "--json")
        (trained,) = results(*mpirun(2), build / "stepwell", "train", CONFIG, *settings)
        (scored,) = results(build / "stepwell", "eval", folder, "--json")
        return trained | scored

    contenders: dict[str, Callable[[Path], Any]] = {
        "exact": lambda folder: ours(folder, "exact"),
        "ddp": lambda folder: job(2, "pytorch_demo", "ddp", folder, 2)[0],
        "lanes": lambda folder: job(2, "pytorch_demo", "lanes", folder, 2)[0],
        "fast": lambda folder: ours(folder, "fast"),
        "single": lambda folder: job(1, "pytorch_demo", "single", folder, 2)[0],
    }
    speeds = defaultdict(list)
    for repeat in range(REPEATS):
        speeds["limit"].append(results(build / "train_bench", 2)[0]["limit_samples_per_second"])
        for name, train in contenders.items():
            result = train(scratch / f"{name}-{repeat}")
            if result["accuracy"] < 0.8:
                sys.exit(f"{name} did not learn: {result}")
            speeds[name].append(result["samples_per_second"])
    for work, name, beside, other, target in (
        ("The demo", "exact", "PyTorch DDP", "ddp", 4),
        ("The demo", "exact", "one PyTorch process", "single", 2),
        ("The demo", "exact", "the sgemm limit", "limit", 0.6),
        ("The demo", "exact", "its fast sum", "fast", 1 / 1.1),
        ("PyTorch by lanes", "lanes", "PyTorch DDP", "ddp", 1.3),
    ):
        yield Comparison(work, "samples/s", speeds[name], beside, speeds[other], target)


def sums(work: str, command: list[Any], mebibytes: int, target: float) -> Comparison:
    """MPI gets the best of its blocking and its non-blocking call, as it comes and tuned."""
    exact, mpi = [], []
    for _ in range(3):
        rows = [results("env", *setting, *command, mebibytes << 20)[0] for setting in MPI_SETTINGS]
        exact.append(rows[0]["exact_us"] / 1000)
        mpi.append(min(row[call] for row in rows for call in MPI_CALLS) / 1000)
    return Comparison(f"Exact sum of {mebibytes} MiB, {work}", "ms", exact, "MPI", mpi, target)


def one_host(build: Path, scratch: Path) -> Comparisons:
    for mebibytes in (1, 64):
        yield sums("1 host", [*mpirun(2), build / "allreduce_bench"], mebibytes, 3)


def hosts(build: Path, scratch: Path) -> Comparisons:
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        print("hosts: skipped, as it needs the right to make namespaces", file=sys.stderr)
        return
    for count in (2, 4):
        command = [HERE / "on_hosts.sh", count, LINK_RATE, build / "allreduce_bench"]
        for mebibytes in (1, 16):
            yield sums(f"{count} hosts", command, mebibytes, 1 / 1.1)
    command = [HERE / "on_hosts.sh", 2, LINK_RATE, build / "overlap_bench"]
    (row,) = results(*command)
    work = "A step with that sum of 16 MiB, 2 hosts"
    yield Comparison(work, "ms", row["overlapped_ms"], "no overlap", row["in_turn_ms"])


BENCHMARKS: dict[str, Callable[[Path, Path], Comparisons]] = {
    bench.__name__: bench for bench in (training, one_host, hosts, *checkpoints.BENCHMARKS, growth)
}


def main() -> None:
    names = sys.argv[2:] or list(BENCHMARKS)
    if len(sys.argv) < 2 or not set(names) <= set(BENCHMARKS):
        sys.exit(f"{__doc__}Names: {' '.join(BENCHMARKS)}")
    build = Path(sys.argv[1]).resolve()
    os.environ.update(
        ONE_HOST, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", JAX_PLATFORMS="cpu"
    )
    os.environ["PYTHONPATH"] = f"{build / 'python'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
    print(HEADER)
    for name in names:
        with tempfile.TemporaryDirectory(dir=build) as scratch:
            rows = list(BENCHMARKS[name](build, Path(scratch)))
        print(*(row.markdown() for row in rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
