"""Measures training through failures beside torchft, in a network namespace of its own.

Usage: regroup.py BUILD_FOLDER [SECONDS [HEARTBEAT_TIMEOUT_MS]]
"""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cluster import CONFIG, ONE_HOST, results
from comparison import HEADER, Comparison

JOBS = Path(__file__).with_name("jobs")
KILL_EVERY = 10
PORT = 29510


class Step(NamedTuple):
    time: float
    pid: int
    number: int
    ranks: int
    samples: int


class Trial(NamedTuple):
    samples_per_second: float
    recoveries: list[float]
    step_seconds: float


def steps_in(log: Path) -> list[Step]:
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [Step(*json.loads(line)) for line in lines]


@dataclasses.dataclass
class Bench:
    build: Path
    scratch: Path
    seconds: int
    heartbeat_timeout_ms: int
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def rank(self, *arguments: object) -> list[object]:
        return [sys.executable, "-S", JOBS / "preloaded.py", self.scratch / "socket", *arguments]

    def trial(self, kind: str, ranks: int, kills: bool, seconds: int) -> Trial:
        name = self.scratch / str(next(self.numbers))
        log = name.with_suffix(".log")
        with contextlib.ExitStack() as stack:

            def start(*words: object) -> None:
                errors = stack.enter_context(name.with_suffix(".errors").open("a"))
                process = subprocess.Popen(list(map(str, words)), stdout=errors, stderr=errors)
                stack.callback(process.wait)
                stack.callback(process.kill)

            if kind != "torchft":
                options = ["-n", ranks, *["--elastic"] * (kind == "elastic")]
                start(
                    self.build / "stepwell", "launch", *options, "--", *self.rank(kind, log, name)
                )
                return watch(log, ranks, seconds, kills, lambda: None)
            lighthouse = (
                f"import time, torchft._torchft as t; s = t.LighthouseServer('127.0.0.1:{PORT}', "
                f"{ranks - 1}, 1000, 5, {self.heartbeat_timeout_ms}); time.sleep(1e6)"
            )
            start(sys.executable, "-c", lighthouse)
            replica = self.rank(kind, log, f"http://127.0.0.1:{PORT}")
            for _ in range(ranks):
                start(*replica)
            return watch(log, ranks, seconds, kills, lambda: start(*replica))

    def built_in(self, elastic: bool) -> float:
        """It clips, so that neither side has a sliced update."""
        program, run = self.build / "stepwell", self.scratch / str(next(self.numbers))
        recipe = (
            f"run={run}",
            "train.epochs=5",
            "optimizer.clip_norm=10",
            f"train.elastic={elastic}",
        )
        launch = (program, "launch", "-n", 2, *["--elastic"] * elastic, "--")
        (row,) = results(*launch, program, "train", CONFIG, *recipe, "--json")
        return float(row["samples_per_second"])


def watch(log: Path, ranks: int, seconds: int, kills: bool, replace: Callable[[], None]) -> Trial:
    deadline = time.monotonic() + 120
    while sum(step.ranks == ranks for step in steps_in(log)) < 8 * ranks:
        if time.monotonic() > deadline:
            sys.exit(f"the job does not train:\n{log.with_suffix('.errors').read_text()[-4000:]}")
        time.sleep(0.2)
    began, killed = time.monotonic(), []
    for moment in range(KILL_EVERY // 2, seconds, KILL_EVERY) if kills else ():
        time.sleep(began + moment - time.monotonic())
        pids = sorted({step.pid for step in steps_in(log)[-3 * ranks :]})
        killed.append(time.monotonic())
        os.kill(pids[len(killed) % len(pids)], signal.SIGKILL)
        replace()
    time.sleep(began + seconds - time.monotonic())
    firsts = {step.number: step for step in reversed(steps_in(log))}
    steps = sorted(step for step in firsts.values() if began <= step.time < began + seconds)
    return Trial(
        sum(step.samples for step in steps) / seconds,
        [next(s.time - at for s in steps if s.time > at and s.ranks < ranks) for at in killed],
        statistics.median(b.time - a.time for a, b in itertools.pairwise(steps)),
    )


def compare(bench: Bench) -> Iterator[Comparison]:
    def speeds(trials: list[Trial]) -> list[float]:
        return [trial.samples_per_second for trial in trials]

    kinds = list(itertools.product(("elastic", "torchft"), (False, True)))
    rounds = [[bench.trial(kind, 3, kills, bench.seconds) for kind, kills in kinds] for _ in "1234"]
    calm, ours, their_calm, theirs = map(list, zip(*rounds, strict=True))
    recoveries = [time for trial in ours for time in trial.recoveries]
    their_recoveries = [time for trial in theirs for time in trial.recoveries]
    allowed = [0.25 + trial.step_seconds for trial in calm]
    work = "Killed rank to the next step"
    yield Comparison(work, "s", recoveries, "0.25 s and a step", allowed, 1)
    yield Comparison(work, "s", recoveries, "torchft", their_recoveries, 5)
    work = f"A kill every {KILL_EVERY} s"
    yield Comparison(work, "samples/s", speeds(ours), "no kill", speeds(calm), 0.9)
    yield Comparison(work, "samples/s", speeds(ours), "torchft", speeds(theirs), 1)
    yield Comparison("No kill", "samples/s", speeds(calm), "torchft", speeds(their_calm))

    pairs = [[bench.trial(kind, 2, False, 5) for kind in ("elastic", "plain")] for _ in "12345"]
    elastic, plain = map(list, zip(*pairs, strict=True))
    yield Comparison("Elastic, PyTorch", "samples/s", speeds(elastic), "plain", speeds(plain), 0.97)
    rates = [[bench.built_in(elastic) for elastic in (True, False)] for _ in "1234567"]
    ours_built_in, plain_built_in = map(list, zip(*rates, strict=True))
    yield Comparison("Elastic, the demo", "samples/s", ours_built_in, "plain", plain_built_in, 0.97)


def main() -> None:
    if os.getpid() != 1:  # torchft listens on every interface
        inside = 'ip link set lo up; hostname localhost; exec "$@"'
        apart = ["--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
        os.execvp(
            "unshare", ["unshare", *apart, "sh", "-c", inside, "sh", sys.executable, *sys.argv]
        )
    build = Path(sys.argv[1]).resolve()
    seconds, heartbeat_timeout_ms = [*map(int, sys.argv[2:]), *(10, 50)[len(sys.argv) - 2 :]]
    os.environ.update(ONE_HOST, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PYTHONPATH"] = f"{build}/python:{os.environ.get('PYTHONPATH', '')}"
    with tempfile.TemporaryDirectory(dir=build) as scratch:
        server = [sys.executable, str(JOBS / "through_failures.py"), f"{scratch}/socket"]
        ready = subprocess.Popen(server, stdout=subprocess.PIPE).stdout
        if not ready or not ready.readline():
            sys.exit("the ranks' server did not start")
        print(HEADER)
        for row in compare(Bench(build, Path(scratch), seconds, heartbeat_timeout_ms)):
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
