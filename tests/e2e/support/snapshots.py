"""Looks at the snapshots that a `stepwell launch` of the test keeps in memory."""

import contextlib
import os
import re
from pathlib import Path

from support.processes import environment_of, wait_until


def resumed_steps(job):
    """Those from memory."""
    return [int(step) for step in re.findall(r"resumed from step (\d+) \(from memory", job.stderr)]


def _family_with(job, test):
    found = []
    for pid in job.family():
        with contextlib.suppress(OSError):
            if test(pid, Path(f"/proc/{pid}/cmdline").read_text().split("\0")):
                found.append(pid)
    return found


def keepers(job):
    """The oldest first."""
    found = _family_with(job, lambda _, words: words[1:2] == ["keep-snapshots"])
    return sorted(found, key=lambda pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0")[2])


def buffers(keeper):
    found = []
    for file in Path(f"/proc/{keeper}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "stepwell-snapshot" in os.readlink(file):
                found.append(file)
    return found


def damage_buffers(keeper):
    """Flips a bit in each buffer's first tensor."""
    files = buffers(keeper)
    assert files
    for file in files:
        with contextlib.suppress(FileNotFoundError), file.open("r+b", buffering=0) as buffer:
            offset = 8 + int.from_bytes(buffer.read(8), "little")
            byte = os.pread(buffer.fileno(), 1, offset)
            os.pwrite(buffer.fileno(), bytes([byte[0] ^ 1]), offset)


def ranks_of(job, restart):
    def is_one(pid, words):
        variables = environment_of(pid)
        return "PMIX_RANK" in variables and variables.get("STEPWELL_RESTART_COUNT") == str(restart)

    return _family_with(job, is_one)


def waiting_standby(job, restart, ranks):
    """The ranks of that restart, once each has the thread with which it waits for `launch`."""

    def is_waiting(pid):
        with contextlib.suppress(OSError):
            threads = Path(f"/proc/{pid}/task").iterdir()
            return any((one / "comm").read_text() == "stepwell-ctl\n" for one in threads)

    def find():
        assert job.status is None, job.describe()
        found = list(filter(is_waiting, ranks_of(job, restart)))
        return found if len(found) == ranks else None

    return wait_until(find, "the standby to wait")
