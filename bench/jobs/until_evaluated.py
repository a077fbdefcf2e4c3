"""Times how long after each publication a follower, and the command of `watch`, get going.

Usage: until_evaluated.py FOLDER PROGRAM
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import stepwell

SAVES = 25
DEMO_PARAMETERS = 235_146
FOLLOWER = """
import stepwell, sys, time
for checkpoint in stepwell.follow(sys.argv[1], "timer", timeout=60):
    print(time.time(), flush=True)
"""


def last_published(folder: Path) -> float:
    """To be asked at once, as a run renews its entries' times later on. An entry is written a
    little before it becomes visible, which counts against stepwell."""
    entries = sorted((folder / "log").glob("*.json"), reverse=True)
    published = (one for one in entries if json.loads(one.read_text())["kind"] == "publish")
    return next(published).stat().st_mtime


def delays(folder: Path, evaluator: list[str]) -> list[float]:
    weights = np.zeros(DEMO_PARAMETERS, np.float32)
    with subprocess.Popen(evaluator, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        seconds = []
        with stepwell.Run(folder, every=None) as run:
            run.track(model={"weights": weights})
            for step in range(1, SAVES + 2):
                weights += 1
                run.save(step)
                seconds.append(float(process.stdout.readline()) - last_published(folder))
                # So that saves do not fall in with the rhythm of polling.
                time.sleep(random.uniform(0.05, 0.1))
        process.communicate(timeout=60)
    return seconds[1:]


def main() -> None:
    folder, program = Path(sys.argv[1]), sys.argv[2]
    watch = [program, "watch", str(folder / "a"), "--name", "timer", "--", "date", "+%s.%N"]
    follow = [sys.executable, "-c", FOLLOWER, str(folder / "b")]
    print(
        json.dumps({"watch": delays(folder / "a", watch), "follow": delays(folder / "b", follow)})
    )


if __name__ == "__main__":
    main()
