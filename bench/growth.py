"""How time and memory grow with ten times the bytes, tensors or log entries."""

import mmap
import os
import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import job, results
from comparison import Comparison, Comparisons

DISK_ALONE = "The disk alone: a direct write of 5 GiB"


def direct_seconds(folder: Path, mebibytes: int) -> float:
    """Of the second of two raw writes in a row, as at_scale.py times the second of two saves."""
    memory = mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(len(memory)))

    def write(name: str) -> None:
        file = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        for _ in range(mebibytes // 512):
            os.write(file, memory)
        os.fsync(file)
        os.close(file)

    folder.mkdir()
    with ThreadPoolExecutor(2) as ranks:
        for names in ("ab", "cd"):
            began = time.monotonic()
            list(ranks.map(write, names))
    seconds = time.monotonic() - began
    shutil.rmtree(folder)
    os.sync()
    return seconds


def growth(build: Path, scratch: Path) -> Comparisons:
    """Each size is set beside ten times the figure of a tenth of it."""
    figures: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def note(work: str, times: int, result: dict[str, float]) -> None:
        figures[work, "ms"][times].append(1000 * result["seconds"])
        figures[f"{work}, peak memory", "MiB"][times].append(result["mebibytes"])

    for times in (1, 10):
        results(build / "object_storage_bench", "fill-log", scratch / str(times), times * 10_000)
    for _ in range(3):
        for times in (1, 10):
            for what, mebibytes, tensors, budget in (
                ("5 GiB", 512 * times, 128 * times, 0),
                ("100,000 tensors", 160 * times, 10_000 * times, 0),
                ("5 GiB through 64 MiB", 512 * times, 128 * times, "64 MiB"),
            ):
                arguments = (scratch / "run", mebibytes, tensors, budget)
                note(f"Publishing {what}", times, job(2, "at_scale", *arguments)[0])
                if not budget:
                    job(2, "at_scale", *arguments)  # warms the cache
                    note(f"Resuming {what}", times, job(2, "at_scale", *arguments)[0])
                shutil.rmtree(scratch / "run")
                os.sync()
            seconds = direct_seconds(scratch / "raw", 512 * times)
            figures[DISK_ALONE, "ms"][times].append(1000 * seconds)
            (log,) = results(build / "object_storage_bench", "open-log", scratch / str(times), 0)
            note("Opening 100,000 log entries", times, log)
    for (work, unit), by_size in figures.items():
        if "through" in work and unit == "MiB":
            yield Comparison(work, unit, by_size[10], "the budget", [64], 1)
            continue
        tenfold = [10 * value for value in by_size[1]]
        yield Comparison(
            work, unit, by_size[10], "10 × a tenth", tenfold, None if work == DISK_ALONE else 1
        )
