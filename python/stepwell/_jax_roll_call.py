"""Finds out whether JAX's processes make a run together, or one of them makes it alone."""

import hashlib
import os
import time
from datetime import timedelta
from typing import Any

from . import _core
from ._errors import InvalidError, RankFailedError
from ._process import canonical

# JAX gives up on a process that keeps the first collective waiting for 30 s.
PATIENCE = timedelta(seconds=15)
_MADE, _CALLS, _VERDICTS, _ALL = "stepwell/made", "stepwell/calls", "stepwell/verdicts", "all"


def announce(store: Any, own: int, location: bytes) -> None:
    """For a run that this process has made, and may never use."""
    store.key_value_set(f"{_MADE}/{_key_of(location)}/{own}", "", allow_overwrite=True)


def joins_all(
    store: Any, own: int, count: int, location: bytes, timeout: timedelta, needs_all: bool
) -> bool:
    """For the first run that a process uses. False if it has the location to itself.

    All that have made the run are taken to use it, unless process 0 can do without them.
    """
    key, name, began = _key_of(location), os.fsdecode(location), time.monotonic()
    store.key_value_set(f"{_CALLS}/{own}", key, allow_overwrite=True)
    while True:
        waited = timedelta(seconds=time.monotonic() - began)
        calls = _by_process(store, _CALLS)
        fellows = {process for process, called in calls.items() if called == key}
        if needs_all or own > 0 or len(fellows) > 1:
            fellows.update(_by_process(store, f"{_MADE}/{key}"))
        if len(fellows) > 1 or len(calls) == count or waited > PATIENCE:
            if _settle(store, own, location, _ALL if len(fellows) > 1 else str(own)) != _ALL:
                _warn_of_being_alone(own, count, name, len(calls) == count)
                return False
            if len(fellows) == count:
                return True
            if len(fellows) > 1 and (others := calls.keys() - fellows):
                raise InvalidError(
                    f"{len(fellows)} of JAX's {count} processes make the run at {name}, and "
                    f"process {min(others)} makes another; give all one location, or each its own"
                )
        if waited > timeout:
            raise RankFailedError(
                f"{len(fellows)} of JAX's {count} processes make the run at {name}, and have "
                f"waited {timeout.total_seconds():g} s for process "
                f"{min(set(range(count)) - fellows)}. Every process must make the stepwell.Run"
            )
        time.sleep(min(0.01 + waited.total_seconds() / 4, 1))


def keep_alone(store: Any, own: int, location: bytes) -> None:
    """For the later runs of a process that has made its first alone."""
    if _settle(store, own, location, str(own)) == _ALL:
        raise InvalidError(
            f"other processes of JAX share the run at {os.fsdecode(location)}, but process {own} "
            "has made its first run alone, and stays so; give it a location of its own"
        )


def _by_process(store: Any, folder: str) -> dict[int, str]:
    return {int(key.rpartition("/")[2]): value for key, value in store.key_value_dir_get(folder)}


def _key_of(location: bytes) -> str:
    return hashlib.sha256(canonical(location)).hexdigest()


def _settle(store: Any, own: int, location: bytes, proposal: str) -> str:
    """Who has the location. The first proposal holds, so it never gets two lone writers."""
    key = f"{_VERDICTS}/{_key_of(location)}"
    try:
        store.key_value_set(key, proposal)
    except RuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
    verdict: str = store.key_value_try_get(key)
    if verdict not in (_ALL, str(own)):
        raise InvalidError(
            f"JAX's process {own} comes too late to the run at {os.fsdecode(location)}, which "
            f"process {verdict} has alone. To share a run, restore it as the first run of every "
            f"process, within {PATIENCE.total_seconds():g} s: call "
            "multihost_utils.sync_global_devices just before"
        )
    return verdict


def _warn_of_being_alone(own: int, count: int, name: str, all_have_called: bool) -> None:
    within = "" if all_have_called else f" within {PATIENCE.total_seconds():g} s"
    _core.warn(
        f"no other of JAX's {count} processes has used a run at {name}{within}, so process {own} "
        "has it alone. The others are not saved, restored or stopped with it; for that, use the "
        "same stepwell.Run in every process"
    )
