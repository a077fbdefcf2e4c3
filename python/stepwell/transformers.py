"""For Hugging Face Transformers: a Trainer whose checkpoints are a stepwell run."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, has_length

from ._accelerate_data import is_dealt_by_files
from ._errors import InvalidError, MismatchError
from ._objects import GlobalGenerators, PerRank
from ._options import Keep, Location
from ._pretrained import config_files
from ._reading import Reader
from ._run import Run
from ._step_metrics import StepMetrics
from ._streams import Streams
from ._torch_groups import for_groups
from ._trainer_checks import (
    check_imported_place,
    check_start,
    check_support,
    choose_import,
    has_stopped_early,
    is_sharded,
    warn_of_what_is_not_resumed,
)
from ._trainer_data import DataPlace, check_loader, streams_loader, streams_of
from ._trainer_recipe import recipe_of, sample_weights

__all__ = ["Trainer", "add_tokenizer"]


def add_tokenizer(run: Run, tokenizer: Any) -> None:
    """Puts the files of a tokenizer or processor beside the weights in every later checkpoint."""
    if run.rank != 0:
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for file in Path(folder).rglob("*"):
            if file.is_file():
                run.set_side_file(str(file.relative_to(folder)), file.read_bytes())


class _AlreadyComplete(Exception):
    pass


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`train()` resumes from the run at `location`, and saves there as `save_strategy` says.

    `run_options` are those of stepwell.Run. To use it with a subclass of Transformers' Trainer,
    derive from both, with this one first.
    """

    def __init__(
        self,
        *arguments: Any,
        location: Location | None = None,
        run_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        check_support(self)
        # A subclass that is called Trainer too mangles its names alike, hence this one.
        self.__stepwell = _Adapter(self, location, run_options or {})

    def train(self, resume_from_checkpoint: object = None, *arguments: Any, **keywords: Any) -> Any:
        adapter = self.__stepwell
        with (
            Run(adapter.location, **adapter.options) as run,
            tempfile.TemporaryDirectory() as folder,
        ):
            job = adapter.job = _Job(self, adapter, run, resume_from_checkpoint, Path(folder))
            if is_sharded(self):
                # Trainer asks for it before there are shards to restore, and reads it afterwards.
                self.state.save_to_json(job.state_file)
            else:
                self.create_optimizer()
                job.restore()
            try:
                resume = folder if job.state_file.exists() else None
                output = super().train(resume, *arguments, **keywords)
            except _AlreadyComplete:
                output = TrainOutput(run.step, 0.0, {})
        self.is_in_train = False
        if self.args.load_best_model_at_end:
            with Reader(adapter.location).best() as best:
                best.load(model=job.model())
        return output

    def _get_dataloader(self, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(dataset, Streams) and keywords.get("is_training"):
            return streams_loader(self, dataset, keywords["batch_size"])
        return super()._get_dataloader(dataset, *arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        # Trainer would shard the model only after it has looked up its place in the data.
        if self.is_in_train and is_sharded(self):
            job = self.__stepwell.job
            job.prepared = super()._prepare_for_training(values[-1], dataloader, None)
            job.restore()
        return values

    def _prepare_for_training(self, *arguments: Any, **keywords: Any) -> Any:
        job = self.__stepwell.job
        if job.prepared is None:
            return super()._prepare_for_training(*arguments, **keywords)
        if job.state_file.exists():
            job.load_optimizer_and_scheduler()
        return job.prepared

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        made = super().create_optimizer(*arguments, **keywords)
        if self.is_deepspeed_enabled and self.is_in_train:
            self.__stepwell.job.dropped_groups = [
                [index, group.get("weight_decay")]
                for index, group in enumerate(getattr(self.optimizer, "param_groups", ()))
                if not group["params"]
            ]
        return made

    def _load_from_checkpoint(self, *_: object) -> None:
        """The run has filled the model."""

    def _load_optimizer_and_scheduler(self, *_: object) -> None:
        self.__stepwell.job.load_optimizer_and_scheduler()

    def _load_rng_state(self, *_: object) -> None:
        self.__stepwell.job.load_generators()

    def _save_checkpoint(self, *_: object, **__: object) -> None:
        self.store_flos()
        self.__stepwell.save_wanted = True

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        super()._maybe_log_save_evaluate(*arguments, **keywords)
        self.__stepwell.job.after_step()

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        # An evaluation that goes on is no stall.
        if self.is_in_train:
            self.__stepwell.job.end_batch()
        return super().prediction_step(*arguments, **keywords)

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> Any:
        return super()._run_epoch(*arguments, **self.__stepwell.job.begin_epoch(keywords))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        job, skip = self.__stepwell.job, super().get_resumed_dataloader
        if job.streams:
            return dataloader
        # A subclass's own way knows more of its loader.
        if job.saved_place and skip.__func__ is transformers.Trainer.get_resumed_dataloader:
            return job.place.resume(job.saved_place, dataloader, num_batches, skip)
        return skip(dataloader, num_batches)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any
    ) -> Any:
        if self.is_in_train:
            job = self.__stepwell.job
            if job.place.catch_up(epoch_iterator):
                job.load_generators()
            epoch_iterator = job.place.watched(epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *arguments, **keywords)


class _Adapter:
    """All that stepwell adds to a Trainer."""

    def __init__(
        self, trainer: Trainer, location: Location | None, options: Mapping[str, Any]
    ) -> None:
        self.location = location
        keep = _keep_of(trainer.args, options.get("keep"))
        self.options: dict[str, Any] = {"every": None, **options, "keep": keep}
        self.own_optimizer = trainer.optimizer is not None
        self.save_wanted = False
        self.job: _Job


class _Job:
    """One call of train(). It is tracked for what Trainer makes only after the restore."""

    def __init__(
        self, trainer: Trainer, adapter: _Adapter, run: Run, resume: object, folder: Path
    ) -> None:
        if run.ranks != trainer.args.world_size:
            raise InvalidError(
                f"the job has {run.ranks} ranks, but the Trainer sees {trainer.args.world_size}; "
                "call stepwell.torch.init_process_group() before making the TrainingArguments"
            )
        self._trainer, self._options, self._run = trainer, adapter.options, run
        self._adapter, self._resume = adapter, resume
        self.streams = streams_of(trainer)
        choose_import(trainer.args.output_dir, resume, run, adapter.options)
        self._recipe = recipe_of(trainer, adapter.own_optimizer, run)
        self._metrics = StepMetrics()
        self._config_is_final = adapter.save_wanted = False
        self._epochs_before = 0
        self.place = DataPlace()
        self.saved_place: dict[str, Any] | None = None
        self.restored: dict[str, Any] = {}
        self.state_file = folder / "trainer_state.json"
        self.prepared: tuple[Any, Any] | None = None  # the sharded model, and the loader
        # The places and weight decays of the empty groups, which DeepSpeed drops.
        self.dropped_groups: list[list[Any]] = []
        self._split: dict[str, int] = {}

    def model(self) -> Any:
        trainer = self._trainer
        return trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model

    def restore(self) -> None:
        trainer, run = self._trainer, self._run
        run.track(
            model=self.model(),
            # DeepSpeed's engine brings its own.
            optimizer=None if trainer.is_deepspeed_enabled else trainer.optimizer,
            scaler=trainer.accelerator.scaler,
            data=self.streams,
            trainer=PerRank(_Progress(self), "copy_first"),
        )
        # It counts steps, and _check_batch sees to it that they mean the same.
        run._tracker.objects["trainer"].warns_of_resize = False
        # TRL moves it towards the model.
        if getattr(trainer.args, "sync_ref_model", False):
            run.track(reference=getattr(trainer, "ref_model", None))
        if trainer.processing_class is not None:
            add_tokenizer(run, trainer.processing_class)
        self._step_seen = self._recipe.restore(run, max(trainer.args.max_steps, 0), self._options)
        check_start(trainer.args.output_dir, self._resume, run)
        self.state_file.unlink(missing_ok=True)
        if run.step > 0:
            self.state_file.write_text(self.restored["state"])
            self._check_batch()
            if run.rank == 0:
                warn_of_what_is_not_resumed(trainer, Trainer)
        if self._options.get("rng", True):
            self.saved_place = self.restored.get("data")
        # Setting up disturbs these two, so they are put back where Trainer loads its own.
        self._generators = GlobalGenerators().get_state() if run.step > 0 else None
        self._settings = [dict(group) for group in trainer.optimizer.param_groups]

    def _check_batch(self) -> None:
        here, saved = _total_batch(self._trainer.args), self.restored["batch"]
        if saved not in (here, None) and not (self.streams or self._options.get("allow_change")):
            raise MismatchError(
                f"a step takes {here} samples here and took {saved} in the checkpoint, so Trainer "
                "would lose its place in the data; keep the product of ranks, batch size and "
                "gradient_accumulation_steps, or put allow_change=True in run_options"
            )

    def _check_split(self, loader: Any, per_epoch: int) -> None:
        """The same total batch, dealt out in another way, may still have other samples."""
        args, saved = self._trainer.args, self.restored.get("split")
        here = self._split = {
            "ranks": args.world_size,
            "accumulation": args.gradient_accumulation_steps,
            "per_epoch": per_epoch if has_length(loader) else 0,
        }
        check_loader(loader, self.streams)
        if self.streams:
            return
        if self.restored.get("batch", 0) is None and not self._options.get("allow_change"):
            check_imported_place(self._trainer.state, here["per_epoch"], self._run)
        if not saved or self._options.get("allow_change"):
            return
        differs = {key for key in here if here[key] != saved[key]}
        if "ranks" in differs and is_dealt_by_files(loader):
            raise MismatchError(
                f"with dispatch_batches=False each of {saved['ranks']} ranks has read its own part "
                f"of the stream, so {here['ranks']} would lose and repeat samples; keep the number "
                "of ranks, or put allow_change=True in run_options"
            )
        if differs > {"per_epoch"}:
            raise MismatchError(
                f"an epoch has {per_epoch} steps here and had {saved['per_epoch']} in the "
                "checkpoint, so Trainer would lose its place in the data; choose ranks and "
                "gradient_accumulation_steps that give as many, or put allow_change=True in "
                "run_options"
            )

    def load_optimizer_and_scheduler(self) -> None:
        trainer = self._trainer
        scheduler, saved = trainer.lr_scheduler, self.restored["scheduler"]
        for sources in self._run._tracker.sources.values():  # of its one optimizer
            saved = for_groups(scheduler.state_dict(), saved, sources)
        scheduler.load_state_dict(saved)
        for group, settings in zip(trainer.optimizer.param_groups, self._settings, strict=True):
            group.update(settings, params=group["params"])
        if trainer.state.global_step >= trainer.state.max_steps:
            raise _AlreadyComplete
        if has_stopped_early(trainer, json.loads(self.restored["state"])):
            raise _AlreadyComplete

    def load_generators(self) -> None:
        """Once: in mid-epoch Trainer asks only after it has drawn a step's batches."""
        if self._generators is not None:
            GlobalGenerators().set_state(self._generators)
        self._generators = None

    def begin_epoch(self, given: dict[str, Any]) -> dict[str, Any]:
        """Takes and gives the arguments of Trainer._run_epoch."""
        trainer, saved, skipped = self._trainer, self.saved_place, "steps_trained_in_current_epoch"
        step, batches_a_step = trainer.state.global_step, trainer.args.gradient_accumulation_steps
        if not self.place.state():
            self._check_split(given["train_dataloader"], given["num_update_steps_per_epoch"])
            # Of data without a length, Trainer takes all steps so far to be the first epoch's.
            if saved and not has_length(given["train_dataloader"]):
                self._epochs_before = saved["epoch"]
                given[skipped] = min(given[skipped], (step - saved["step"]) * batches_a_step)
            if not given[skipped]:
                self.load_generators()
            step -= given[skipped] // batches_a_step
        given["epoch"] += self._epochs_before
        given["epochs_trained"] += self._epochs_before
        self.place.begin_epoch(given["epoch"], step)
        return given

    def end_batch(self) -> None:
        self._run._end_batch()

    def after_step(self) -> None:
        """After each step, and once more after an epoch's last."""
        state, control = self._trainer.state, self._trainer.control
        step = state.global_step
        ends_epoch = (
            state.epoch % 1 == 0 or control.should_epoch_stop or control.should_training_stop
        )
        first_call, self._step_seen = step != self._step_seen, step
        # An evaluation at the end of the epoch belongs in this step's checkpoint.
        if first_call and ends_epoch:
            return
        # Setting up has changed it, such as to the tokenizer's special tokens.
        if not self._config_is_final:
            self._config_is_final = True
            for name, content in config_files(self._trainer.model).items():
                self._run.set_side_file(name, content)
        self._metrics.set(self._run, _logged_at(step, state.log_history))
        if self._adapter.save_wanted or control.should_training_stop:
            self._adapter.save_wanted = False
            self._run.save(step)
        elif step > self._run.step:
            self._run.end_step()

    def progress(self) -> dict[str, Any]:
        """Called for each snapshot."""
        if self.restored and not self.place.state():  # an import's, which Trainer has yet to see
            return self.restored
        trainer = self._trainer
        if self.place.state() and self._options.get("config") is None:
            self._recipe.last_weights = sample_weights(trainer.model) or self._recipe.first_weights
            self._recipe.store(self._run)
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state = dataclasses.replace(trainer.state, stateful_callbacks=stateful)
        return {
            "state": json.dumps(vars(state)),
            "scheduler": trainer.lr_scheduler and trainer.lr_scheduler.state_dict(),
            "batch": _total_batch(trainer.args),
            "split": self._split,
            "dropped_groups": self.dropped_groups,
            "data": self.place.state(),
        }


class _Progress:
    def __init__(self, job: _Job) -> None:
        self._job = job

    def state_dict(self) -> dict[str, Any]:
        return self._job.progress()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._job.restored = state


def _logged_at(step: int, history: list[dict[str, Any]]) -> dict[str, Any]:
    logged: dict[str, Any] = {}
    for entry in reversed(history):
        if entry.get("step") != step:
            break
        logged = entry | logged
    timings = ("step", "_runtime", "_per_second")
    return {name: value for name, value in logged.items() if not name.endswith(timings)}


def _total_batch(arguments: Any) -> int:
    steps = arguments.gradient_accumulation_steps
    return int(arguments.world_size * arguments.train_batch_size * steps)


def _keep_of(arguments: Any, given: Keep | None) -> Keep:
    keep = Keep(last=arguments.save_total_limit or "all") if given is None else given
    metric = arguments.metric_for_best_model
    # Run refuses what is no Keep.
    if not metric or not isinstance(keep, Keep) or keep.best:
        return keep
    best = f"eval_{metric.removeprefix('eval_')}"
    return dataclasses.replace(
        keep, best=best, mode="max" if arguments.greater_is_better else "min"
    )
