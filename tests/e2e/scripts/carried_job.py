"""carried_job.py RUN: trains a little, and says whether MPI has joined its ranks."""

import sys
from pathlib import Path

import numpy as np
import stepwell

weights = np.zeros(4)
with stepwell.Run(sys.argv[1], every=2) as run:
    run.track(model=weights)
    for _ in run.steps(4):
        weights += 1
assert weights[0] == 4
if run.rank == 0:
    loaded = "libstepwell_mpi" in Path("/proc/self/maps").read_text()
    print(f"{run.ranks} ranks, {'with' if loaded else 'without'} MPI")
