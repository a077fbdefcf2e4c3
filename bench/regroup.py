"""Measures training through failures beside torchft, in a network namespace of its own.

Usage: regroup.py BUILD_FOLDER [failures|overhead...]
"""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cluster import CONFIG, ONE_HOST, results
from comparison import HEADER, Comparison

JOBS = Path(__file__).with_name("jobs")
CALM_SECONDS, KILL_EVERY = 5, 10
PORT = 29510
RANKS, ROUNDS = 3, 3
TURNS, TURN_SECONDS = 60, 0.15


class Step(NamedTuple):
    time: float
    pid: int
    number: int
    ranks: int
    samples: int


class Trial(NamedTuple):
    calm_rate: float  # samples a second, before the first kill
    rate: float  # from then on
    recoveries: list[float]
    step_seconds: float


def steps_in(log: Path) -> list[Step]:
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [Step(*json.loads(line)) for line in lines]


@dataclasses.dataclass
class Bench:
    build: Path
    scratch: Path
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def rank(self, *arguments: object) -> list[object]:
        return [sys.executable, "-S", JOBS / "preloaded.py", self.scratch / "socket", *arguments]

    @contextlib.contextmanager
    def job(self, kind: str, ranks: int) -> Iterator[tuple[Path, Callable[[], None]]]:
        """Gives its log once it trains, and what must be done to replace a rank."""
        name = self.scratch / str(next(self.numbers))
        log, errors = name.with_suffix(".log"), name.with_suffix(".errors")
        with contextlib.ExitStack() as stack:

            def start(*words: object) -> None:
                output = stack.enter_context(errors.open("a"))
                process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=output)
                stack.callback(process.wait)
                stack.callback(process.kill)

            def replace() -> None:
                if kind == "torchft":
                    start(*self.rank(kind, log, f"http://127.0.0.1:{PORT}"))

            if kind == "torchft":
                start(*self.rank("lighthouse", log, f"127.0.0.1:{PORT}"))
                for _ in range(ranks):
                    replace()
            else:
                options = ["-n", ranks, *["--elastic"] * (kind == "elastic")]
                rank = self.rank(kind, log, name)
                start(self.build / "stepwell", "launch", *options, "--", *rank)
            deadline = time.monotonic() + 120
            while sum(step.ranks == ranks for step in steps_in(log)) < 8 * ranks:
                if time.monotonic() > deadline:
                    sys.exit(f"the job does not train:\n{errors.read_text()[-4000:]}")
                time.sleep(0.2)
            yield log, replace

    def trial(self, kind: str, kills: Sequence[float], seconds: float) -> Trial:
        with self.job(kind, RANKS) as (log, replace):
            began, killed = time.monotonic(), []
            for moment in kills:
                time.sleep(max(0, began + moment - 0.2 - time.monotonic()))
                pids = sorted({step.pid for step in steps_in(log)[-3 * RANKS :]})
                time.sleep(0.2 * random.random())
                killed.append(time.monotonic())
                os.kill(random.choice(pids), signal.SIGKILL)
                replace()
            ended = killed[0] + seconds
            time.sleep(ended - time.monotonic())
        everyones = steps_in(log)
        firsts = {step.number: step for step in reversed(everyones)}
        steps = sorted(step for step in firsts.values() if began <= step.time < ended)
        # A step that ends just after the kill may have had its sum before.
        before = [max(step.number for step in everyones if step.time < at) for at in killed]
        recoveries = [
            next(s.time - at for s in steps if s.number > last + (s.ranks == RANKS))
            for at, last in zip(killed, before, strict=True)
        ]
        return Trial(
            sum(step.samples for step in steps if step.time < killed[0]) / (killed[0] - began),
            sum(step.samples for step in steps if step.time >= killed[0]) / seconds,
            recoveries,
            statistics.median(b.time - a.time for a, b in itertools.pairwise(steps)),
        )

    def in_turns(self) -> tuple[list[float], list[float]]:
        """The rates of an elastic and a plain job, each suspended during the other's short turns,
        since the machine's speed drifts by more than they differ."""
        with self.job("elastic", 2) as (one, _), self.job("plain", 2) as (two, _):
            pids = {log: {step.pid for step in steps_in(log)} for log in (one, two)}
            turns: dict[Path, list[float]] = {one: [], two: []}
            for running, resting in [(one, two), (two, one)] * TURNS:
                for log, number in ((resting, signal.SIGSTOP), (running, signal.SIGCONT)):
                    for pid in pids[log]:
                        os.kill(pid, number)
                turns[running].append(time.monotonic())
                time.sleep(TURN_SECONDS)
            for pid in pids[one]:
                os.kill(pid, signal.SIGCONT)

        def rates(log: Path) -> list[float]:
            steps = [step for step in steps_in(log) if step.pid == min(pids[log])]
            by_turn = ([s for s in steps if 0 < s.time - at < TURN_SECONDS] for at in turns[log])
            # The first step of a turn began in the one before.
            return [sum(s.samples for s in t[2:]) / (t[-1].time - t[1].time) for t in by_turn]

        return rates(one), rates(two)

    def built_in(self, elastic: bool) -> float:
        """It clips, so that neither side has a sliced update."""
        program, run = self.build / "stepwell", self.scratch / str(next(self.numbers))
        recipe = (
            f"run={run}",
            "train.epochs=2",
            "optimizer.clip_norm=10",
            f"train.elastic={elastic}",
        )
        launch = (program, "launch", "-n", 2, *["--elastic"] * elastic, "--")
        (row,) = results(*launch, program, "train", CONFIG, *recipe, "--json")
        return float(row["samples_per_second"])


def failures(bench: Bench) -> Iterator[Comparison]:
    kinds = ("elastic", "torchft")
    often, their_often = (bench.trial(kind, range(1, 17, 2), 16) for kind in kinds)
    work, allowed = "Killed rank to the next step", [0.25 + often.step_seconds]
    yield Comparison(work, "s", often.recoveries, "0.25 s and a step", allowed, 1)
    yield Comparison(work, "s", often.recoveries, "torchft", their_often.recoveries, 5)

    # The machine's speed drifts, so a job is compared with itself just before the kill.
    trials = [bench.trial(kind, [CALM_SECONDS], KILL_EVERY) for kind in kinds * ROUNDS]
    ours, theirs = ([trial.rate for trial in trials[first::2]] for first in (0, 1))
    calm, their_calm = ([trial.calm_rate for trial in trials[first::2]] for first in (0, 1))
    work = f"A kill every {KILL_EVERY} s"
    yield Comparison(work, "samples/s", ours, "no kill", calm, 0.9)
    yield Comparison(work, "samples/s", ours, "torchft", theirs, 1)
    yield Comparison("No kill", "samples/s", calm, "torchft", their_calm)


def overhead(bench: Bench) -> Iterator[Comparison]:
    elastic, plain = bench.in_turns()
    yield Comparison("Elastic, PyTorch", "samples/s", elastic, "plain", plain, 0.97)
    rates = [[bench.built_in(elastic) for elastic in (True, False)] for _ in range(11)]
    elastic, plain = map(list, zip(*rates, strict=True))
    yield Comparison("Elastic, the built-in model", "samples/s", elastic, "plain", plain, 0.97)


def main() -> None:
    if os.getpid() != 1:  # torchft listens on every interface
        inside = 'ip link set lo up; hostname localhost; exec "$@"'
        apart = ["--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
        os.execvp(
            "unshare", ["unshare", *apart, "sh", "-c", inside, "sh", sys.executable, *sys.argv]
        )
    build = Path(sys.argv[1]).resolve()
    os.environ.update(ONE_HOST, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PYTHONPATH"] = f"{build}/python:{os.environ.get('PYTHONPATH', '')}"
    with tempfile.TemporaryDirectory(dir=build) as scratch:
        server = [sys.executable, str(JOBS / "through_failures.py"), f"{scratch}/socket"]
        ready = subprocess.Popen(server, stdout=subprocess.PIPE).stdout
        if not ready or not ready.readline():
            sys.exit("the ranks' server did not start")
        print(HEADER)
        bench = Bench(build, Path(scratch))
        parts = {"failures": failures, "overhead": overhead}
        for name in sys.argv[2:] or parts:
            for row in parts[name](bench):
                print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
