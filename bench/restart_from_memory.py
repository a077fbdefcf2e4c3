"""Measures what snapshots into memory cost, and what a killed rank of an FSDP2 job then costs.

Usage: restart_from_memory.py BUILD_FOLDER
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cluster import DEADLINE, ONE_HOST, REPEATS, results, spread

JOB = Path(__file__).with_name("jobs") / "in_memory.py"
ON_HOSTS = Path(__file__).with_name("on_hosts.sh")
STANDBY_SECONDS = 15  # for its imports, beside a job that takes every core
STEPS = 64


def killed(launch: list[str], scratch: Path) -> Iterator[str]:
    """With steps of little computing, since the time to the next step includes one."""
    command = [*launch, "--standby", "--", sys.executable, JOB, scratch / "run", 8, 1, 10**9]
    job = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    lines: Iterator[Any] = map(json.loads, job.stdout or ())
    times, again = [], []
    try:
        line = next(lines)
        for _ in range(REPEATS):
            first = last = line
            while last["at"] < first["at"] + STANDBY_SECONDS:
                before, last = last, next(lines)
            time.sleep(random.random() * (last["at"] - before["at"]))
            began = time.monotonic()
            os.kill(last["pid"], signal.SIGKILL)
            while (line := next(lines))["pid"] == last["pid"]:
                last = line
            times.append(line["at"] - began)
            # The step that was under way is one of them.
            again.append(float(last["step"] + 2 - line["step"]))
    finally:
        job.terminate()
        job.communicate(timeout=DEADLINE)
    yield f"FSDP2, killed: steps done again: {spread(again, '.0f')} (target: at most 2)"
    yield f"FSDP2, killed: to the next step, s: {spread(times, '.2f')} (target: under 1.5)"


def step_times(launch: list[str], run: Path, samples: int, steps: int) -> dict[int, float]:
    """With a snapshot after every second step, which the odd steps pay for."""
    lines = results(*launch, "--", sys.executable, JOB, run, samples, 2, steps)
    return {b["step"]: b["at"] - a["at"] for a, b in zip(lines[4:], lines[5:], strict=False)}


def cost(where: str, launch: list[str], scratch: Path, samples: int) -> str:
    times = step_times(launch, scratch / where, samples, STEPS)
    pairs = [(times[step], times[step + 1]) for step in times if step % 2 and step + 1 in times]
    added = statistics.median(paying - plain for paying, plain in pairs)
    plain = statistics.median(plain for _, plain in pairs)
    return f"a snapshot, {where}: {added / plain:.1%} of a step of {plain:.2f} s"


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build = Path(sys.argv[1]).resolve()
    os.environ.update(ONE_HOST, PYTHONPATH=str(build / "python"), OMP_NUM_THREADS="1")
    here = [str(build / "stepwell"), "launch", "-n", "2"]
    apart = [str(ON_HOSTS), "2", "10gbit", "--launch", str(build / "stepwell")]
    with tempfile.TemporaryDirectory(dir=build) as folder:
        scratch = Path(folder)
        for row in killed(here, scratch):
            print(row, flush=True)
        trial = statistics.median(step_times(here, scratch / "trial", 1000, 10).values())
        samples = round(1000 / trial)
        print(cost("one host", here, scratch, samples), "(target: under 3%)", flush=True)
        print(cost("two hosts", apart, scratch, samples))


if __name__ == "__main__":
    main()
