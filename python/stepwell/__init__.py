"""Checkpoints that a training script can trust. docs/python.md is the manual."""

import sys

from . import _core, _workers
from ._batches import Batches
from ._errors import (
    DamagedError,
    DeniedError,
    Error,
    InvalidError,
    MismatchError,
    NoSpaceError,
    NotFoundError,
    NotOwnerError,
    RankFailedError,
    RetiredError,
    Stopped,
    StorageError,
    TimedOutError,
    UnsupportedError,
)
from ._objects import PerRank
from ._options import Import, Keep, Timeouts
from ._reading import Checkpoint, CheckpointInfo, Reader, follow
from ._reading import open as open
from ._run import Run
from ._streams import Streams
from ._subsets import Subset
from ._trials import Trial, best, top

__version__ = _core.version()

# `open` is left out, so that `import *` does not hide the built-in.
__all__ = [
    "Batches",
    "Checkpoint",
    "CheckpointInfo",
    "DamagedError",
    "DeniedError",
    "Error",
    "Import",
    "InvalidError",
    "Keep",
    "MismatchError",
    "NoSpaceError",
    "NotFoundError",
    "NotOwnerError",
    "PerRank",
    "RankFailedError",
    "Reader",
    "RetiredError",
    "Run",
    "Stopped",
    "StorageError",
    "Streams",
    "Subset",
    "TimedOutError",
    "Timeouts",
    "Trial",
    "UnsupportedError",
    "best",
    "follow",
    "top",
]

_workers.protect_forked_workers()

# A free-threaded Python turns the GIL on for this package, unless it is told not to.
if getattr(sys.flags, "gil", None) == 0:
    _core.warn(
        "stepwell needs the GIL, and may crash or save wrong state if threads use it without; "
        "unset PYTHON_GIL, or leave out -X gil=0"
    )
