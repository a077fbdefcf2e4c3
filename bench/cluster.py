"""Measures saving, recovery, scheduling and sweeps on this host, each beside its own limit.

Usage: cluster.py BUILD_FOLDER [NAME...]
"""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "fashion-mlp.yaml"
REPEATS = 5
DEADLINE = 900
SWEEP_TRIALS = 20

ONE_HOST = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

Rows = Iterator[str]


def mpirun(ranks: int, binding: str = "none") -> list[str]:
    return ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", binding]


def results(*command: object) -> list[Any]:
    """The JSON objects that a command prints, one a line. JAX's gloo prints lines of its own."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=DEADLINE
    )
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def job(ranks: int, name: str, *arguments: object, binding: str = "none") -> list[Any]:
    launcher = mpirun(ranks, binding) if ranks > 1 else []
    script = Path(__file__).resolve().parent / "jobs" / f"{name}.py"
    return results(*launcher, sys.executable, script, *arguments)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def saving(build: Path, scratch: Path) -> Rows:
    for mebibytes, tensors in ((1024, 256), (160, 10_000)):
        bench = (build / "save_bench", scratch / str(tensors), mebibytes, tensors)
        (row,) = results(*mpirun(2), *bench)
        yield (
            f"{mebibytes} MiB in {tensors} tensors: pause {row['pause_s'] * 1000:.1f} ms "
            f"(the first {row['first_pause_s'] * 1000:.1f}), plain copy "
            f"{row['copy_s'] * 1000:.1f} ms, ratio {row['pause_s'] / row['copy_s']:.2f} "
            f"(target: 1.5 or less); {row['mebibytes_beyond_share']} MiB beyond the share "
            f"(target: 64 or less); published after {row['published_s']} s"
        )


def rank_below(launcher: int, rank: int) -> int:
    """The process id of a rank, among the launcher's descendants."""
    pids = [launcher]
    for pid in pids:
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        if f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
            return pid
        children = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True)
        pids += map(int, children.stdout.split())
    raise LookupError(f"rank {rank} is not running")


def recovery(build: Path, scratch: Path) -> Rows:
    """Until the restarted job has trained a step and published it too, so an upper bound."""
    program = str(build / "stepwell")
    train = [program, "train", str(CONFIG), f"run={scratch}/run", "checkpoint.every=1 step"]
    launch = [program, "launch", "-n", "2", "--max-restarts", "1", "--", *train]
    times = []
    for repeat in range(2 * REPEATS):
        job = subprocess.Popen(launch, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

        def read_until(words: str, job: subprocess.Popen[str] = job) -> None:
            if not any(words in line for line in job.stderr or ()):
                sys.exit(f"the job ended without printing {words!r}")

        read_until("published")
        victim = rank_below(job.pid, repeat % 2)
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        read_until("resumed from step")
        read_until("published")
        times.append(time.monotonic() - killed)
        job.terminate()
        job.communicate(timeout=DEADLINE)
    yield f"killed rank to the next step, s: {spread(times, '.2f')} (target: 1.5 or less)"


def slow_rank(build: Path, scratch: Path) -> Rows:
    rows = [results(*mpirun(2), build / "slow_rank_bench", scratch / str(i))[0] for i in range(3)]
    yield f"fixed split, samples/s: {spread([row['fixed'] for row in rows], ',.0f')}"
    gains = [row["moving"] / row["fixed"] for row in rows]
    yield f"gain from moving lanes: {spread(gains, '.2f')} (target: 1.5 or more)"


def watching(build: Path, scratch: Path) -> Rows:
    script = Path(__file__).with_name("jobs") / "watched.py"
    python = ("env", f"PYTHONPATH={build / 'python'}", "OMP_NUM_THREADS=1", sys.executable)
    for kind in ("ddp", "mpi"):
        rows = results(*mpirun(2), *python, script, scratch / kind, kind)
        row = max(rows, key=lambda row: row["calls"] + row["thread"])
        yield (
            f"{kind}: end_step takes {row['calls']:.2%} of a step of 10 ms, and the watching "
            f"thread {row['thread']:.2%} (target: under 0.5% together)"
        )


def many_ranks(build: Path, scratch: Path) -> Rows:
    program = build / "stepwell"
    recipe = ("train.lanes=64", "train.steps=20", "checkpoint.every=2", "keep.last=all", "--json")
    exports = []
    for ranks in (1, 64):
        run = scratch / str(ranks)
        results(*mpirun(ranks), program, "train", CONFIG, f"run={run}", *recipe)
        subprocess.run([program, "verify", run], check=True, capture_output=True)
        subprocess.run([program, "export", run, f"{run}-model"], check=True, capture_output=True)
        exports.append(Path(f"{run}-model/model.safetensors").read_bytes())
    listing = subprocess.check_output([program, "ls", scratch / "64", "--json"])
    writers = [checkpoint["writer"] for checkpoint in json.loads(listing)]
    tensors = [data[8 + int.from_bytes(data[:8], "little") :] for data in exports]
    if tensors[0] != tensors[1]:
        sys.exit("64 ranks ended with other weights than one rank")
    yield f"64 ranks: {len(writers)} checkpoints verify, by writers {writers}; one rank's weights"


def master(build: Path, scratch: Path) -> Rows:
    for row in results(build / "master_bench"):
        yield f"{json.dumps(row)} (target: under 1 s at 16,384 ranks, growing linearly)"


def sharded(build: Path, scratch: Path) -> Rows:
    for row in results(build / "sharded_bench"):
        yield json.dumps(row)
    seconds = {}
    for ranks in (16, 64):
        job = (*mpirun(ranks), build / "sharded_job", scratch / str(ranks), 1, 2000, 960, 4, 1)
        results(*job)
        seconds[ranks] = [results(*job)[0]["cpu_seconds"] for _ in range(REPEATS)]
    ratio = statistics.median(seconds[64]) / statistics.median(seconds[16])
    yield (
        f"a rank's CPU seconds to resume 2,000 tensors: {spread(seconds[16], '.3f')} on 16 ranks, "
        f"{spread(seconds[64], '.3f')} on 64, ratio {ratio:.2f} (target: under 1.5)"
    )


def curves(build: Path, scratch: Path) -> Rows:
    rows = [results(build / "curves_bench", scratch / str(i))[0] for i in range(3)]
    ratios = [row["logging_us"] / row["plain_us"] for row in rows]
    yield f"a step of 100 us that logs four values, to one that logs none: {spread(ratios, '.3f')}"


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def sweep(build: Path, scratch: Path) -> Rows:
    """Busy means on a processor: time that trials spend waiting for the disk counts as idle."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    grid = (f"sweep.seed={{range: [1, {SWEEP_TRIALS}]}}", "train.epochs=1", "--json")
    for name, launcher in (("local cores", []), ("mpirun", mpirun(2))):
        shares, lengths = [], []
        for repeat in range(3):
            root = f"run={scratch}/{len(launcher)}-{repeat}"
            used, began = children_cpu_seconds(), time.monotonic()
            results(*launcher, build / "stepwell", "sweep", CONFIG, root, *grid)
            available = 2 * (time.monotonic() - began)
            shares.append((children_cpu_seconds() - used) / available)
            lengths.append(available / SWEEP_TRIALS)
        yield (
            f"{name}, {SWEEP_TRIALS} trials of {statistics.median(lengths):.2f} s: 2 cores are "
            f"{spread(shares, '.1%')} busy (target: 90% or more)"
        )
    os.sched_setaffinity(0, allowed)


def best(build: Path, scratch: Path) -> Rows:
    """Each run is a real trial on a tiny data set, with ten checkpoints of which it keeps four."""
    program = build / "stepwell"
    samples = 64
    header = bytes([0, 0, 8, 2]) + samples.to_bytes(4, "big") + (4).to_bytes(4, "big")
    (scratch / "inputs").write_bytes(header + bytes(range(4 * samples)))
    (scratch / "labels").write_bytes(bytes([0, 0, 8, 1]) + header[4:8] + bytes([0, 1] * 32))
    data = [f"data.train.{name}={scratch}/{name}" for name in ("inputs", "labels")]
    tiny = ("data.test=null", "model.hidden=[4]", "sweep.seed={range: [1, 1000]}", "--jobs=8")
    results(program, "sweep", CONFIG, f"run={scratch}/runs", *data, *tiny, "--json")
    times = []
    for _ in range(REPEATS):
        began = time.monotonic()
        results(program, "best", scratch / "runs", "--json")
        times.append(time.monotonic() - began)
    yield f"over 1,000 runs with a warm cache, s: {spread(times, '.2f')} (target: under 1)"


BENCHMARKS: dict[str, Callable[[Path, Path], Rows]] = {
    bench.__name__: bench
    for bench in (
        saving,
        recovery,
        slow_rank,
        watching,
        many_ranks,
        master,
        sharded,
        curves,
        sweep,
        best,
    )
}


def main() -> None:
    names = sys.argv[2:] or list(BENCHMARKS)
    if len(sys.argv) < 2 or not set(names) <= set(BENCHMARKS):
        sys.exit(f"{__doc__}Names: {' '.join(BENCHMARKS)}")
    build = Path(sys.argv[1]).resolve()
    os.environ.update(ONE_HOST)
    for name in names:
        with tempfile.TemporaryDirectory(dir=build) as scratch:
            for row in BENCHMARKS[name](build, Path(scratch)):
                print(f"{name}: {row}", flush=True)


if __name__ == "__main__":
    main()
