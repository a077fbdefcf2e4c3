"""Makes KerasTuner's own record of a search survive a kill at any moment."""

import functools
import json
import os
import secrets
from collections.abc import Callable
from typing import Any

import keras_tuner
from keras_tuner.src import utils

from ._errors import UnsupportedError

_READS = 10


def check_version() -> None:
    needs = {
        keras_tuner.Tuner: (
            "_build_and_fit_model",
            "_build_hypermodel",
            "_try_build",
            "_is_worker",
        ),
        keras_tuner.Oracle: ("_get_oracle_fname", "_record_values"),
        utils: ("save_json",),
    }
    for owner, names in needs.items():
        if missing := [name for name in names if not hasattr(owner, name)]:
            raise UnsupportedError(
                f"KerasTuner {keras_tuner.__version__} has no {missing[0]}, which stepwell relies "
                "on; install keras-tuner 1.4.8"
            )


def write_json(path: str, value: object) -> str:
    """A reader, or the next job, finds the old content or the new."""
    text, temporary = json.dumps(value), f"{path}.{secrets.token_hex(4)}.tmp"
    with open(temporary, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary, path)
    return text


def write_files_atomically() -> None:
    utils.save_json = write_json


def reload_oracle(tuner: Any, reload: Callable[[], None] | None = None) -> None:
    """With the tuner's `reload`, or else the oracle's, if there is a search to go on with."""
    oracle = tuner.oracle
    if tuner._is_worker():
        return reload() if reload else None
    if not os.path.exists(oracle._get_oracle_fname()):
        return None
    for reads in range(1, _READS + 1):
        try:
            (reload or oracle.reload)()
            break
        except RuntimeError:
            # It reads the trials and then their list, to which a live search may have added one.
            if reads == _READS:
                raise
    _queue_unfinished(oracle)
    if isinstance(oracle, keras_tuner.oracles.GridSearchOracle):
        _rebuild_grid(oracle)
    return None


def _queue_unfinished(oracle: Any) -> None:
    """A trial's own file is written first, so it decides."""
    finished = {
        name for name, one in oracle.trials.items() if one.status in ("COMPLETED", "FAILED")
    }
    for name in sorted(oracle.trials.keys() - set(oracle.start_order)):
        oracle.start_order.append(name)
        oracle._record_values(oracle.trials[name])
    oracle.end_order += sorted(finished - set(oracle.end_order))
    oracle._retry_queue = sorted(oracle.trials.keys() - finished, reverse=True)


def _rebuild_grid(oracle: Any) -> None:
    """GridSearchOracle does not save how far it has come."""

    def compare(one: str, other: str) -> int:
        first, second = (oracle.trials[name].hyperparameters.values for name in (one, other))
        return int(oracle._compare({key: first[key] for key in first if key in second}, second))

    oracle._ordered_ids = type(oracle._ordered_ids)()
    for name in sorted(oracle.trials, key=functools.cmp_to_key(compare)):
        oracle._ordered_ids.insert(name)
    oracle._populate_next = [name for name in oracle.start_order if name not in oracle._retry_queue]
