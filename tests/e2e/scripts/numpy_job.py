"""numpy_job.py MODE RUN: the processes of test_python_*.py."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import stepwell

mode, location = sys.argv[1:]
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", "0"))
RULES = ("keep_own", "copy_first", "reset")
# A test runner in the background hands down an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)


def train(total, in_step=lambda run, step: None, **options):
    weights = np.zeros(1000)
    with stepwell.Run(location, **options) as run:
        run.track(model=weights)
        for number, step in enumerate(run.steps(total)):
            weights += 1
            if number == 0:
                print("training", file=sys.stderr, flush=True)
            in_step(run, step)


def raise_on_one(run, step):
    run.wait()
    if (rank, step) == (1, 3):
        raise KeyError("lost")


def work_on_one(run, _step):
    if rank == 1 and mode == "undeclared":
        time.sleep(1000)
    with run.long_work("validation", "5 min") if rank == 1 else contextlib.nullcontext():
        time.sleep(4 * rank)


def per_rank():
    values = {rule: {f"first{rank}": np.zeros(1)} for rule in RULES}
    with stepwell.Run(location) as run:
        for rule, value in values.items():
            used = "refuse" if mode == "per_rank_refuse" else rule
            run.track(**{rule: stepwell.PerRank(value, used)})
        run.restore()
        found = (str(value.get("saved", "-")[0]) for value in values.values())
        Path(f"rank{rank}").write_text(" ".join(found))
        if mode == "per_rank_save":
            for value in values.values():
                value["saved"] = np.full(rank + 1, rank)
                value[f"only{rank}"] = [np.zeros(1) for _ in range(rank + 1)]
            run.save(1)


def differ():
    odd = 2 if rank == 2 else 1
    cases = [
        ({"versions": {"toolkit": odd}}, {}),
        ({"config": {"lr": odd}}, {}),
        ({}, {"count": odd}),
        ({}, {f"late{odd}": np.zeros(1)}),
        ({}, {"late": np.full(1, odd)}),
        ({}, {}),
    ]
    for number, (options, late) in enumerate(cases):
        if number == len(cases) - 1 and rank == 2:
            np.__version__ = "0.1"
        stats = {}
        try:
            with stepwell.Run(f"{location}{number}", **options) as run:
                run.track(stats=stats)
                for _ in run.steps(1):
                    stats.update(late)
        except stepwell.MismatchError as error:
            if rank == 0:
                print(error)


def save_and_resume():
    """Ranks read their own values first, and then the shared ones together."""
    for fill in (1, 0):
        state = {"moments": np.full(500_000, fill), "count": fill}
        own = np.full(3, fill * (rank + 1))
        with stepwell.Run(location) as run:
            run.track(model=(weights := np.full(9, fill)), state=state, own=stepwell.PerRank(own))
            run.restore()
            run.save(1)
    assert weights.all() and state["moments"].all() and state["count"] == 1
    assert (own == rank + 1).all()


if mode == "bucket":
    save_and_resume()
elif mode == "both":
    threading.Thread(target=train, args=[3], kwargs={"every": 1}).start()
    print([int(checkpoint.read()[0]) for checkpoint in stepwell.follow(location, "val")])
elif mode == "follow":
    next(stepwell.follow(location))
elif mode == "endless":
    train(10**12, lambda *_: time.sleep(0.01), timeouts=stepwell.Timeouts(owner="1 h", rank="1 h"))
elif mode == "stuck":
    train(10**12, lambda *_: time.sleep(1000))
elif mode == "raise":
    train(10, raise_on_one, every=1)
elif mode in ("declared", "undeclared"):
    train(1 if mode == "declared" else 2, work_on_one, timeouts=stepwell.Timeouts(rank="3 s"))
elif mode == "break":
    with stepwell.Run(location, every=5) as run:
        run.track(model=np.zeros(9))
        for step in run.steps(100):
            if (rank, step) == (1, 12):
                break
elif mode == "differ":
    differ()
else:
    per_rank()
