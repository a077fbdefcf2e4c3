"""A Trainer's place in an epoch, with the random numbers that its data loader draws."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from ._accelerate_data import workers_draw
from ._errors import InvalidError, UnsupportedError
from ._objects import GlobalGenerators
from ._streams import Batched, Streams, reading_of


def streams_of(trainer: Any) -> Streams | None:
    data = trainer.train_dataset
    if isinstance(data, Batched):
        raise InvalidError("train_dataset takes the Streams itself, and Trainer makes its loader")
    if not isinstance(data, Streams):
        return None
    data._reading.require_endless("a Trainer")
    for name in "_get_dataloader", "_get_collator_with_removed_columns":
        if not hasattr(transformers.Trainer, name):
            raise UnsupportedError(
                f"the Trainer of Transformers {transformers.__version__} has no {name}, which "
                "stepwell relies on for a Streams; install Transformers 5.27"
            )
    return data


def streams_loader(trainer: Any, streams: Streams, batch_size: int) -> Batched:
    """Accelerate does not prepare it, as that would read ahead and deal the samples out again."""
    args = trainer.args
    return streams.loader(
        batch_size,
        collate_fn=trainer._get_collator_with_removed_columns(trainer.data_collator, "Training"),
        drop_last=args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
    )


def check_loader(loader: object, streams: Streams | None) -> None:
    """A subclass may make its own."""
    if reading_of(loader) is not reading_of(streams):
        raise InvalidError(
            "the Trainer saves the place of a Streams only if that is its train_dataset, and "
            "get_train_dataloader returns that one's streams.loader(...)"
        )


class DataPlace:
    """The order, and the workers' seeds, follow from the generators at the epoch's start. The
    loader reads one batch ahead, which follows from the generators when it was last asked. So a
    resume starts the epoch from the first, and takes the last batch again from the second."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}
        self._replays = 0

    def state(self) -> dict[str, Any]:
        return self._state

    def begin_epoch(self, epoch: int, step: int) -> None:
        generators = GlobalGenerators().get_state()
        self._state = {"epoch": epoch, "step": step, "first": generators, "last": generators}

    def resume(
        self, saved: dict[str, Any], loader: Any, done: int, skip: Callable[..., Any]
    ) -> Any:
        """Gives a loader that `catch_up` brings past the `done` batches. `skip` loads none."""
        self._state = dict(saved)
        streams = isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)
        self._replays = done if streams or workers_draw(loader) else min(done, 2)
        GlobalGenerators().set_state(saved["first"])
        return loader if self._replays == done else skip(loader, done - self._replays)

    def catch_up(self, batches: Iterator[Any]) -> bool:
        replays, self._replays = self._replays, 0
        for left in range(replays, 0, -1):
            if left == 1:
                GlobalGenerators().set_state(self._state["last"])
            next(batches, None)
        return replays > 0

    def watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            generators = GlobalGenerators().get_state()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._state["last"] = generators
            yield batch
