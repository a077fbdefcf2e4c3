"""Jobs of JAX processes, forked from one that has imported JAX and has not started a back end."""

import functools
import multiprocessing
import time

import jax
from jax._src.lib import _jax

from support.forks import wait_for_exits
from support.python import free_port

DEADLINE = 600


def keep_gloo_on_loopback():
    """JAX has no setting for it, and would listen on the address of the host's name."""
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")


def initialize(port, count, index):
    keep_gloo_on_loopback()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def _process(index, count, devices, port, before, function, arguments):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    before()
    if count > 1:
        initialize(port, count, index)
    function(*arguments)
    jax.distributed.shutdown()


def statuses_of(count, devices, function, *arguments, before=lambda: None, patient=False):
    """Calls `function` in `count` processes with `devices` each, started as if by hand. Unless
    `patient`, the first failure ends the others."""
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + DEADLINE
    rest = count, devices, free_port(), before, function, arguments
    processes = [fork.Process(target=_process, args=(index, *rest)) for index in range(count)]
    for process in processes:
        process.start()
    return wait_for_exits(processes, deadline, patient)


def on_processes(count, devices, function, *arguments, **options):
    assert statuses_of(count, devices, function, *arguments, **options) == [0] * count
