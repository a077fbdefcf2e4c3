"""An elastic job under `stepwell launch`, and its members."""

import json
from pathlib import Path

from support.processes import environment_of
from support.program import PROGRAM


def launch(ranks, *options):
    """The words to put before a command."""
    return [PROGRAM, "launch", "-n", ranks, "--elastic", *options, "--"]


def members(process):
    """The ids of the members' processes, oldest first."""
    found = {}
    for pid in sorted(process.family(), reverse=True):
        if start := environment_of(pid).get("STEPWELL_MEMBER"):
            found[int(start.split(",")[0])] = pid
    return [pid for _, pid in sorted(found.items())]


def entries(location, kind):
    """Of the log of a run on disk."""
    read = (json.loads(file.read_text()) for file in sorted(Path(location).glob("log/*.json")))
    return [entry for entry in read if entry["kind"] == kind]


def wait_for_ranks(process, ranks, count=1):
    """Until the job has regrouped `count` times into so many ranks."""
    process.wait_for(f" with {ranks} rank", count)
