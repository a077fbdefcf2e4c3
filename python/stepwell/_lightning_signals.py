"""Makes stop signals work with Lightning's launchers, and with its requeueing under Slurm."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.multiprocessing.spawn import ProcessExitedException

from . import _core
from ._errors import Stopped
from ._lightning_hooks import Hooks
from ._lightning_run import LightningRun
from ._run import Run, _listed


def _stop_signals(options: dict[str, Any]) -> list[int]:
    names = _listed(options.get("stop_signals", ("USR1", "TERM")))
    return [_core.parse_signal(str(name)) for name in names]


class Signals:
    """Lightning's own handlers save, or call a collective, in the middle of a step."""

    def __init__(self, trainer: Any, hooks: Hooks, run: Callable[[], Run | None]) -> None:
        self._trainer, self._run = trainer, run
        self._requeue: Callable[[], None] | None = None
        connector = trainer._signal_connector
        hooks.wrap(connector, "_slurm_sigusr_handler_fn", self._on_slurms_warning)
        # Called before the run opens, so that the run's handlers take the place of Lightning's.
        self.register = functools.cache(connector.register_signal_handlers)

    def for_run(self, options: dict[str, Any]) -> list[int]:
        cluster = self._trainer._accelerator_connector.cluster_environment
        requeues = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
        taken = cluster.requeue_signal if requeues else None
        return [one for one in _stop_signals(options) if one != taken]

    def _on_slurms_warning(self, requeue: Callable[..., None], *arguments: Any) -> None:
        if run := self._run():
            self._requeue = functools.partial(requeue, *arguments)
            run.request_stop()
        else:
            requeue(*arguments)

    def after_stop(self) -> None:
        # Lightning would take the others' status 75 for a crash, and kill rank 0 as it exits.
        getattr(self._trainer.strategy.launcher, "procs", []).clear()
        if self._requeue:
            self._requeue()


@contextlib.contextmanager
def passing_signals_on(launcher: Any, run: LightningRun) -> Iterator[None]:
    """In the process that spawns or forks the ranks, which is none of them."""
    parent = os.getpid()

    def pass_on(number: int, _frame: object) -> None:
        if os.getpid() == parent and launcher.procs:
            launcher.kill(number)
        else:  # nothing has been trained yet
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = _stop_signals(run.options) if on_main_thread else []
    earlier = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    except ProcessExitedException as error:
        if error.exit_code == Stopped(0).code and (saved := run.checkpoints()):
            raise Stopped(saved[-1].step) from None
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
