"""For Keras 3: a callback that saves every epoch and resumes."""

import socket
from typing import Any

import keras

from . import _core, _group
from ._errors import InvalidError, MismatchError
from ._keras_fit import Fit
from ._options import Keep, Location

__all__ = ["Checkpoints"]


class Checkpoints(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from the run's newest checkpoint, and saves each epoch with its metrics.

    By default every epoch is kept, and the best is the one with the least val_loss. The other
    options are those of stepwell.Run. All ranks make it together.
    """

    def __init__(
        self, location: Location | None = None, *, keep: Keep | None = None, **options: Any
    ) -> None:
        super().__init__()
        if "every" in options:
            raise InvalidError("Checkpoints saves every epoch; leave `every` out, and set `keep`")
        if options.pop("in_memory", None) is not None:
            _core.warn("in_memory has no effect: Keras resumes only at an epoch, and each is saved")
        _compare_keras()
        self.__stepwell = Fit(
            location,
            keep or Keep(best="val_loss"),
            options,
            awaited_metric=keep.best if keep and not keep.evaluator else None,
        )

    def on_train_begin(self, logs: object = None) -> None:
        self.__stepwell.begin(self.model, self.params["epochs"])

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        # It would apply to the model's next fit() too.
        self.model._initial_epoch = None

    # Not the hooks at a batch's end, which would make Keras wait for its results.
    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch > 0:
            self.__stepwell.end_batch()

    def on_test_batch_begin(self, batch: int, logs: object = None) -> None:
        self.__stepwell.end_batch()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        _ = self.model  # on JAX, this brings the variables up to date
        self.__stepwell.save(epoch + 1, logs or {})

    def on_train_end(self, logs: object = None) -> None:
        self.model._initial_epoch = None
        self.__stepwell.run.finish()


def _compare_keras() -> None:
    """The run's handshake comes too late: two versions can deadlock as fit() sets up DDP."""
    group = _group.world()
    own = f"keras {keras.__version__} on {keras.backend.backend()}"
    first = group.broadcast(own)
    if own != first:
        raise MismatchError(
            f"the ranks disagree: rank {group.rank} ({socket.gethostname()}) has {own}; rank 0 has "
            f"{first}. Install the same version on every host"
        )
