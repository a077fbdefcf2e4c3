"""Finds this process's fellow ranks, whatever started them."""

import functools
import importlib
import importlib.util
import json
import os
import sys
import threading
import time
from datetime import timedelta

from . import _core, _jax_group, _torch_store
from ._errors import InvalidError
from ._options import nanoseconds

START_TIMEOUT = timedelta(minutes=10)
_EXIT_PATIENCE_SECONDS = 2
_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

_world: _core.Group | None = None


def started_by_torchrun() -> bool:
    """Or by anything else that sets its variables. torchrun may itself be a task of srun."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return False
    return "TORCHELASTIC_RUN_ID" in os.environ or not _started_by_mpi()


def _has_torchs_store() -> bool:
    several = started_by_torchrun() and os.environ["WORLD_SIZE"] != "1"
    return several and importlib.util.find_spec("torch") is not None


def _started_by_mpi() -> bool:
    return any(name in os.environ for name in _MPI_VARIABLES)


def _mpirun_ranks() -> int:
    """Of srun's tasks, JAX finds the others with no MPI at all."""
    size = os.environ.get("OMPI_COMM_WORLD_SIZE", "")
    return int(size) if size.isdigit() else 1


def _torch_ranks() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return 0
    return int(distributed.get_world_size())


def refuse_own_collectives() -> None:
    if _torch_ranks() or "mpi4py.MPI" in sys.modules:
        raise InvalidError(
            "an elastic job cannot have collectives of its own, which would not outlive a lost "
            f"rank, and this one uses {'torch.distributed' if _torch_ranks() else 'mpi4py'}. Leave "
            "that out, or use `in_memory` in place of `elastic`"
        )


def stand_by() -> None:
    """In a job that `launch --standby` has started ahead of time, waits until it is needed."""
    if "STEPWELL_STANDBY" not in os.environ:
        return
    if "torch" in sys.modules:
        importlib.import_module("torch._dynamo")  # or the first optimizer takes seconds to do so
    _core.stand_by()
    os.environ.pop("STEPWELL_STANDBY", None)


def _among_unlaunched_jax() -> bool:
    """Then only the locations of their runs tell whether JAX's processes are each other's ranks."""
    if _world is not None or _torch_ranks() > 1 or _jax_group.processes() <= 1:
        return False
    sizes = (*_SIZE_VARIABLES, "WORLD_SIZE") if started_by_torchrun() else _SIZE_VARIABLES
    return all(os.environ.get(name, "1") == "1" for name in sizes)


def is_undecided() -> bool:
    """Whether `world` gives this process alone only until it uses a run."""
    return _among_unlaunched_jax() and not _jax_group.is_alone()


def check_late_jax(group: _core.Group, location: bytes) -> None:
    """For a run that was made before any jax.distributed.initialize()."""
    if _among_unlaunched_jax():
        _jax_group.goes_alone(location, START_TIMEOUT)
    _jax_group.check_order(group)


def world(location: bytes | None = None, needs_all: bool = False) -> _core.Group:
    """All ranks make their first call together. `location` is that of the run that asks."""
    global _world
    stand_by()
    _tell_launch_of_a_hanging_exit()
    if _world is not None:
        return _world
    if _among_unlaunched_jax() and (
        not location or _jax_group.goes_alone(location, START_TIMEOUT, needs_all)
    ):
        group = _core.Group.alone()
    elif _torch_ranks() <= 1 and _jax_group.processes() > _mpirun_ranks():
        group = _jax_group.open_group(START_TIMEOUT)
    elif _torch_ranks() > 1 or _has_torchs_store():
        group = _torch_store.open_group(START_TIMEOUT)
    else:
        group = _core.Group.from_launcher(nanoseconds("timeout", START_TIMEOUT))
    # A process that is alone may yet join others.
    if group.size > 1:
        _world = group
    return group


@functools.cache
def _tell_launch_of_a_hanging_exit() -> None:
    """`launch` lets a script go on after a run has failed or stopped, but not hang at its end."""

    def watch() -> None:
        threading.main_thread().join()
        time.sleep(_EXIT_PATIENCE_SECONDS)
        event = json.dumps({"event": "exiting", "uncaught": hasattr(sys, "last_value")})
        os.write(2, f"@stepwell {token} {event}\n".encode())

    if token := os.environ.get("STEPWELL_LAUNCH_TOKEN"):
        threading.Thread(target=watch, name="stepwell-exit", daemon=True).start()
