"""Prints the samples of uneven shards. Usage: streams.py LOCATION stop|end"""

import os
import signal
import sys

import stepwell

EDGES = [0, 3, 900, 950, 1400, 2000]

streams = stepwell.Streams(lambda index: range(EDGES[index], EDGES[index + 1]), count=5)
with stepwell.Run(sys.argv[1]) as run:
    run.track(data=streams)
    run.restore()
    for batch in streams.batches(4):
        os.write(1, "".join(f"<{sample}>\n" for sample in batch).encode())
        if sys.argv[2] == "stop" and run.step == 3:
            signal.raise_signal(signal.SIGUSR1)
        if sys.argv[2] == "stop" and run.step >= 3:
            run.save(run.step + 1)  # a stop takes effect at a save
        else:
            run.end_step()
assert "torch" not in sys.modules
