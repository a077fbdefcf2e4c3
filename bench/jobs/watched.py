"""Steps of about 10 ms on two ranks, and the share of their time that watching them takes.

Usage: mpirun -n 2 python watched.py RUN ddp|mpi
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import stepwell

STEPS = 1000
STEP_SECONDS = 0.01


def own_sum(kind: str) -> Callable[[], object]:
    if kind == "mpi":
        mpi = ctypes.CDLL("libmpi.so")
        world = ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world")
        return lambda: mpi.MPI_Barrier(ctypes.byref(world))
    import torch
    from stepwell.torch import init_process_group

    init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    return lambda: model(torch.ones(8, 64)).sum().backward()


def watching_seconds() -> float:
    """The processor time of the thread that watches."""
    threads = Path("/proc/self/task").iterdir()
    (thread,) = (one for one in threads if (one / "comm").read_text() == "stepwell-watch\n")
    return int((thread / "schedstat").read_text().split()[0]) / 1e9


def main() -> None:
    add_up = own_sum(sys.argv[2])
    with stepwell.Run(sys.argv[1]) as run:
        run.track(model={"weight": np.zeros(1)})
        run.restore()
        run.end_step()  # the first starts the watching, which takes a millisecond or more once
        in_calls, began = 0.0, time.perf_counter()
        for _ in range(STEPS):
            # Rank 0 waits for a third of each step, since a waiting thread costs more to watch.
            busy_until = time.perf_counter() + STEP_SECONDS * (1 if run.rank else 2 / 3)
            while time.perf_counter() < busy_until:
                pass
            add_up()
            called = time.perf_counter()
            run.end_step()
            in_calls += time.perf_counter() - called
        total = time.perf_counter() - began
        # The sum makes a step longer, which must not make the calls look cheaper.
        shares = {"calls": in_calls / (STEPS * STEP_SECONDS), "thread": watching_seconds() / total}
        # In one write, or the ranks' lines run together.
        sys.stdout.write(json.dumps(shares) + "\n")


if __name__ == "__main__":
    main()
