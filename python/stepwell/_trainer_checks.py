"""What stepwell's Trainer refuses, or warns of."""

import os
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import EarlyStoppingCallback
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import is_sagemaker_mp_enabled

from . import _core
from ._errors import InvalidError, MismatchError, UnsupportedError
from ._options import Import
from ._run import Run
from ._streams import Streams

# Trainer has no public way to keep its checkpoints elsewhere.
_OVERRIDDEN = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
)
_FOR_SHARDS = ("set_initial_training_values", "_init_training_state", "_prepare_for_training")
# Without these it resumes as the stock Trainer does.
_FOR_THE_DATA = ("_run_epoch", "get_resumed_dataloader", "get_batch_samples")


def is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def check_support(trainer: Any) -> None:
    needed = _OVERRIDDEN + (_FOR_SHARDS if is_sharded(trainer) else ())
    if missing := [name for name in needed if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"the Trainer of Transformers {transformers.__version__} has no {missing[0]}, "
            "which stepwell relies on; install Transformers 5.27"
        )
    split = getattr(trainer.accelerator, "parallelism_config", None)
    own_loop = "use DDP, FSDP2 or DeepSpeed's ZeRO, or write the loop with stepwell.Run"
    modes = [
        (trainer.is_fsdp_xla_enabled, "FSDP on XLA", own_loop),
        (
            trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
            "FSDP1",
            "set the version in fsdp_config to 2",
        ),
        (
            is_sharded(trainer) and trainer.args.auto_find_batch_size,
            "auto_find_batch_size under FSDP or DeepSpeed",
            "set per_device_train_batch_size",
        ),
        (trainer.accelerator.distributed_type == "MEGATRON_LM", "Megatron-LM", own_loop),
        (is_sagemaker_mp_enabled(), "SageMaker's model parallelism", own_loop),
        (
            split and split.total_size != split.dp_replicate_size * split.dp_shard_size,
            "tensor, context or sequence parallelism (parallelism_config)",
            own_loop,
        ),
        (
            getattr(trainer, "is_distributed_loading_by_transformers", False),
            "a model that from_pretrained has sharded (tp_plan, distributed_config)",
            own_loop,
        ),
        (trainer.model_init is not None, "model_init", "pass a model, and give each trial a run"),
        (
            getattr(trainer.args, "use_adaptive_entropy", False),
            "use_adaptive_entropy",
            "TRL keeps its coefficient in a checkpoint-N folder, so set a fixed entropy_coef",
        ),
    ]
    for used, name, advice in modes:
        if used:
            raise UnsupportedError(f"stepwell's Trainer cannot be used with {name}; {advice}")


def _last_stock_checkpoint(output_dir: str) -> str:
    return (os.path.isdir(output_dir) and get_last_checkpoint(output_dir)) or ""


def choose_import(output_dir: str, resume: Any, run: Run, options: Mapping[str, Any]) -> None:
    """What resume_from_checkpoint names is imported, while the run has no checkpoint."""
    has_start = options.get("start_from") is not None
    if resume is True and not has_start:
        resume = run._group.broadcast(_last_stock_checkpoint(output_dir))
    if not resume or resume is True:
        return
    is_ours = any(os.path.exists(f"{resume}/{name}") for name in ("manifest.json", "steps"))
    if has_start or is_ours or "://" in str(resume):
        raise InvalidError(
            f"train() resumes from the latest checkpoint of its run, so leave {resume} out; to go "
            "back to an earlier one, or to start from another run, put only start_from in "
            "run_options"
        )
    run._import = Import(resume)


def check_imported_place(state: Any, per_epoch: int, run: Run) -> None:
    """For a folder that does not say how many samples a step took. A stream has no `per_epoch`."""
    if not per_epoch and run.rank == 0:
        _core.warn("the imported folder does not say what its total batch size was; keep it")
    if per_epoch and abs(state.epoch * per_epoch - state.global_step) >= 1:
        raise MismatchError(
            f"step {state.global_step} was at epoch {state.epoch:.4g} in the imported folder, and "
            f"an epoch has {per_epoch} steps here, so Trainer would lose its place in the data; "
            "keep the total batch size, or put allow_change=True in run_options"
        )


def check_start(output_dir: str, resume: object, run: Run) -> None:
    """Whether the step that the run has restored is the one that the script means."""
    if resume is False and run.step > 0:
        raise InvalidError(
            f"resume_from_checkpoint is False, but the run is at step {run.step}; leave it out to "
            "resume, or give the new training another location"
        )
    stock = _last_stock_checkpoint(output_dir) if resume is None and run.rank == 0 else ""
    if stock and int(stock.rpartition("-")[2]) > run.step:
        _core.warn(f"the stock Trainer's {stock} is not read; this starts at step {run.step}")


def has_stopped_early(trainer: Any, saved: dict[str, Any]) -> bool:
    """If not, each EarlyStoppingCallback gets back its count, which Trainer would begin anew."""
    callbacks, states = trainer.callback_handler.callbacks, saved.get("stateful_callbacks") or {}
    for kind in {type(one) for one in callbacks if isinstance(one, EarlyStoppingCallback)}:
        own, theirs = (one for one in callbacks if type(one) is kind), states.get(kind.__name__, [])
        for one, state in zip(own, theirs if isinstance(theirs, list) else [theirs], strict=False):
            count = state.get("attributes", {}).get("early_stopping_patience_counter", 0)
            if count < max(one.early_stopping_patience, 1):
                one.early_stopping_patience_counter = count
            elif saved["max_steps"] == trainer.state.max_steps:
                if trainer.args.process_index == 0:
                    _core.warn(
                        f"{kind.__name__} has ended this training; to train on, leave it out, or "
                        "change its patience or the length of the training"
                    )
                return True
    return False


def warn_of_what_is_not_resumed(trainer: Any, ours: type) -> None:
    classes = type(trainer).__mro__
    for hidden in classes[classes.index(ours) + 1 : classes.index(transformers.Trainer)]:
        for name in vars(hidden).keys() & {name for name in _OVERRIDDEN if "load" in name}:
            _core.warn(
                f"{hidden.__name__}.{name} is not called, as there is no checkpoint-N folder; any "
                "state of its own that it loads starts anew"
            )
    is_streams = isinstance(trainer.train_dataset, Streams)
    if trainer.args.dataloader_persistent_workers and not is_streams:
        _core.warn(
            "with dataloader_persistent_workers, random numbers after a resume differ from those "
            "of an unbroken job"
        )
    if not trainer.accelerator.use_seedable_sampler and not is_streams:
        _core.warn("without use_seedable_sampler, a resume shuffles the samples anew")
    if missing := [name for name in _FOR_THE_DATA if not hasattr(transformers.Trainer, name)]:
        _core.warn(
            f"the Trainer of Transformers {transformers.__version__} has no {missing[0]}, so "
            "random numbers after a resume in mid-epoch differ from those of an unbroken job"
        )
