"""Saving, loading and resuming beside the peers."""

import statistics
from pathlib import Path
from typing import Any

from cluster import REPEATS, job
from comparison import Comparison, Comparisons, milliseconds

# Saves are short, and vary more than training does.
SAVE_REPEATS = 9


def best_of(figures: dict[str, list[float]], prefix: str) -> list[float]:
    """A peer's figures at the best of its settings."""
    tried = [values for name, values in figures.items() if name.startswith(prefix)]
    return min(tried, key=statistics.median)


def checkpoint_rows(
    what: str, saves: dict[str, list[float]], loads: dict[str, list[float]], targets: Any
) -> Comparisons:
    def row(work: str, ours: list[float], beside: str, theirs: list[float]) -> Comparison:
        target = targets.get((work.split()[0], beside))
        return Comparison(work, "ms", milliseconds(ours), beside, milliseconds(theirs), target)

    peers = ("DCP", "torch.save", "safetensors", "Orbax")
    saves["a direct write"], loads["a plain read"] = saves["raw"], loads["raw"]
    saves["a copy and that write"] = saves["copy and raw"]
    for peer in ("a direct write", "a copy and that write", *peers):
        yield row(f"Publishing {what}", saves["stepwell"], peer, best_of(saves, peer))
    for peer in ("a plain read", *peers):
        yield row(f"Loading {what}", loads["stepwell"], peer, loads[peer])
    for peer in ("DCP", "safetensors"):
        yield row(f"Resuming {what}", loads["stepwell, resuming"], peer, loads[peer])


def large(build: Path, scratch: Path) -> Comparisons:
    saves, loads = job(2, "save_and_load", scratch, 1024, 256, SAVE_REPEATS)
    pauses = {name: milliseconds(values) for name, values in saves["pause"].items()}
    for beside, theirs, target in (
        ("DCP async", best_of(pauses, "DCP async"), 4),
        ("DCP async, default stager", pauses["DCP async, default stager"], None),
        ("Orbax", pauses["Orbax"], None),
    ):
        yield Comparison("Pause for 1 GiB", "ms", pauses["stepwell"], beside, theirs, target)
    targets = {("Publishing", peer): 1.0 for peer in saves["save"]}
    targets["Publishing", "a copy and that write"] = 1 / 1.15
    targets |= {("Loading", "DCP"): 3, ("Resuming", "DCP"): 3}
    yield from checkpoint_rows("1 GiB", saves["save"], loads["load"], targets)


def many(build: Path, scratch: Path) -> Comparisons:
    saves, loads = job(2, "save_and_load", scratch, 160, 10_000, REPEATS)
    targets = {
        (work, peer): target
        for work in ("Publishing", "Loading", "Resuming")
        for peer, target in (("DCP", 15), ("safetensors", 1))
    }
    yield from checkpoint_rows("10,000 tensors", saves["save"], loads["load"], targets)


def beside_peers(
    work: str, figures: dict[str, list[float]], targets: dict[str, float]
) -> Comparisons:
    ours = milliseconds(figures["stepwell"])
    for peer, target in targets.items():
        yield Comparison(work, "ms", ours, peer, milliseconds(best_of(figures, peer)), target)


def fsdp(build: Path, scratch: Path) -> Comparisons:
    saves, resumes = job(2, "fsdp", scratch, 1, SAVE_REPEATS)
    for work, figures, target in (
        ("Pause for FSDP2", saves["pause"], 7),
        ("Publishing FSDP2", saves["save"], 1),
        ("Resuming FSDP2", resumes["resume"], 5),
    ):
        yield from beside_peers(work, figures, {"DCP": target, "torch_checkpointing": 1})


def resharded(build: Path, scratch: Path) -> Comparisons:
    (resumes,) = job(4, "fsdp", scratch, 2, REPEATS)
    work = "Resuming FSDP2 over tensor parallel as FSDP2"
    yield from beside_peers(work, resumes["resume"], {"DCP": 4})


def jax(build: Path, scratch: Path) -> Comparisons:
    saves, resumes = job(2, "sharded_jax", scratch, REPEATS)
    for work, figures in (
        ("Pause for sharded JAX", saves["pause"]),
        ("Publishing sharded JAX", saves["save"]),
        ("Resuming sharded JAX", resumes["resume"]),
    ):
        yield from beside_peers(work, figures, {"Orbax": 1})


def stall(build: Path, scratch: Path) -> Comparisons:
    # Unbound, one rank's background work would count towards the other's pause.
    (figures,) = job(2, "train_and_save", scratch, SAVE_REPEATS, binding="core")
    for work, figure, name, target in (
        ("Pause for 1 GiB with overlap", "pause", "stepwell, overlap", 20),
        ("Training lost to 1 GiB", "lost", "stepwell", 2),
        ("Training lost to 1 GiB with overlap", "lost", "stepwell, overlap", 2),
    ):
        own = figures[figure] | {"stepwell": figures[figure][name]}
        yield from beside_peers(work, own, {"DCP async": target, "torch_checkpointing": 1})


def frozen(build: Path, scratch: Path) -> Comparisons:
    (figures,) = job(2, "frozen_backbone", scratch, SAVE_REPEATS)
    figures["save"] = {name: milliseconds(values) for name, values in figures["save"].items()}
    for work, figure, unit, target in (
        ("Publishing 1 GiB, 95% unchanged", "save", "ms", 4),
        ("Written for it", "mebibytes", "MiB", 10),
    ):
        ours, full = figures[figure]["stepwell"], figures[figure]["a full save"]
        yield Comparison(work, unit, ours, "a full save", full, target)


def evaluator(build: Path, scratch: Path) -> Comparisons:
    (delays,) = job(1, "until_evaluated", scratch, build / "stepwell")
    for name, seconds in delays.items():
        yield Comparison(f"Until {name} starts", "ms", milliseconds(seconds), "the target", [50], 1)


BENCHMARKS = large, stall, many, fsdp, resharded, jax, frozen, evaluator
