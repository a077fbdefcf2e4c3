"""A Streams as Lightning's training loader. It is the run's object `data`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from . import _core
from ._boxes import How
from ._errors import InvalidError, MismatchError
from ._lightning_hooks import Hooks
from ._memory import Rows
from ._objects import Context
from ._stored import Plan
from ._streams import Reading, Streams, reading_of
from ._streams_objects import ShardPlaces
from ._streams_order import Progress

_NAME = "data"


class StreamsLoader:
    """What Lightning is given, since a Streams refuses to be read by Lightning itself."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch in self._batches)


class StreamsPlace:
    """Lightning may ask for its loader after the restore, and again at any epoch. So a stand-in is
    restored, and each Streams goes on from the one before."""

    def __init__(self, trainer: Any, hooks: Hooks, allow_change: bool) -> None:
        self._trainer, self._allow_change = trainer, allow_change
        self._places: ShardPlaces | None = None
        self._was_saved = False
        hooks.wrap(trainer.fit_loop._data_source, "dataloader", self._take_loader)
        hooks.callback(lambda: self._places.close() if self._places else None)

    def _share(self) -> tuple[int, int]:
        sampling = self._trainer.distributed_sampler_kwargs or {}
        return sampling.get("rank", 0), sampling.get("num_replicas", 1)

    def _take_loader(self, make: Callable[[], Any]) -> Any:
        loader, share = make(), self._share()
        if (reading := reading_of(loader)) is None:
            return loader
        reading.require_endless("Lightning")
        if reading.given_share not in (None, share):
            raise InvalidError("Lightning's strategy says who reads which data; leave `share` out")
        reading.given_share, reading.source.allow_change = share, self._allow_change
        if self._places:
            self._go_on(reading, self._places.reading)
        self._places = ShardPlaces(_NAME, loader, How())
        self._places.join(Context())
        return StreamsLoader(loader)

    def _go_on(self, reading: Reading, earlier: Reading) -> None:
        here, before = (f"count={one.count}, seed={one.source.seed}" for one in (reading, earlier))
        if here != before:
            change = f"the Streams has {here} here and had {before}"
            if not self._allow_change:
                raise MismatchError(f"{change}; keep them, or pass allow_change=True")
            _core.warn(f"{change}; in another count of shards the data begins again")
        # The Tuner's callbacks read for a while, and go back to step 0.
        place = earlier.progress if self._trainer.global_step else earlier.start
        if reading.count == earlier.count:
            reading.start = Progress(dict(place.places), place.turn)
        earlier.close()

    def plan(self, plan: Plan, context: Context) -> None:
        if (document := plan.stored.document(_NAME, None)) is None:
            return
        saved, self._was_saved = document["state"], True
        if self._places is None:
            stand_in = Streams(range, saved["count"], seed=saved["seed"], share=self._share())
            self._places = ShardPlaces(_NAME, stand_in, How())
        self._places.plan(plan, saved, None, context)

    def before_training(self) -> None:
        trainer = self._trainer
        if not (self._places and trainer.is_global_zero):
            return
        if trainer.global_step and not self._was_saved:
            _core.warn("the checkpoint has no place of a Streams, so the data begins at its start")
        by_epochs = [getattr(one, "every_n_epochs", 0) for one in trainer.checkpoint_callbacks]
        validates = trainer.enable_validation and trainer.val_check_batch != math.inf
        if trainer.num_training_batches == math.inf and all(by_epochs or [0]) and not validates:
            _core.warn(
                "ModelCheckpoint saves after an epoch, and that of a Streams never ends, so a kill "
                "would lose all of the training; give it every_n_train_steps or "
                "train_time_interval, or the Trainer limit_train_batches"
            )

    def describe(self, rows: Rows, context: Context) -> None:
        if self._places:
            self._places.describe(rows, context)
