"""Saves 64 MiB of metadata or side files, and prints the growth of peak memory as a multiple."""

import re
import sys
from pathlib import Path

import numpy as np
import stepwell

MIB = 2**20


def peak():
    # Unlike getrusage, this leaves out the peak of the process that started this one.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


location, kind = sys.argv[1:]
before = peak()
with stepwell.Run(location, every=None, rng=False) as run:
    run.track(model={"w": np.zeros(4, np.float32)})
    run.restore()
    for name in "abcd":
        getattr(run, kind)(name, name * 16 * MIB)
    for _ in range(2):
        run.save(run.step + 1)
        run.wait()
    print((peak() - before) / (64 * MIB))
