"""Saves 64 MiB of metadata or side files, and prints the growth of peak memory as a multiple."""

import resource
import sys

import numpy as np
import stepwell

MIB = 2**20


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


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
