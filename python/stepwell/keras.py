"""For Keras 3: a callback that saves every epoch and resumes."""

import contextlib
import dataclasses
import socket
from typing import Any

import keras

from . import _core, _group
from ._errors import InvalidError, MismatchError
from ._objects import PerRank
from ._options import Keep, Location
from ._recipe import Recipe
from ._run import Run
from ._step_metrics import StepMetrics

__all__ = ["Checkpoints"]

# Besides numbers. Other text may be a path, or a name that Keras makes up.
_TEXT_SETTINGS = ("activation", "recurrent_activation", "padding", "reduction")
# The restore compares sizes, by the variables' shapes.
_NOT_SETTINGS = ("trainable", "seed", "use_cudnn", "units", "filters", "input_dim", "output_dim")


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
        self.__stepwell = _Adapter(
            location,
            keep or Keep(best="val_loss"),
            options,
            awaited_metric=keep.best if keep and not keep.evaluator else None,
        )

    def on_train_begin(self, logs: object = None) -> None:
        own, model = self.__stepwell, self.model
        if model.built and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        keep = _with_direction(own.keep, model)
        own.run = run = Run(own.location, every=None, keep=keep, **own.options)
        with run._failing_the_job():
            run.track(model=model, seeds=PerRank(_Seeds(model)), **_optimizers(model))
            # As Keras's own BackupAndRestore does it.
            model._initial_epoch = _recipe_of(model).restore(
                run, self.params["epochs"], own.options
            )

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        # It would apply to the model's next fit() too.
        self.model._initial_epoch = None

    # Not the hooks at a batch's end, which would make Keras wait for its results.
    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch > 0:
            self.__stepwell.run._end_batch()

    def on_test_batch_begin(self, batch: int, logs: object = None) -> None:
        if run := getattr(self.__stepwell, "run", None):
            run._end_batch()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        own, logs = self.__stepwell, logs or {}
        if own.awaited_metric and own.awaited_metric not in logs and own.run.rank == 0:
            _core.warn(
                f"keep.best is '{own.awaited_metric}', but epoch {epoch + 1} has only "
                f"{', '.join(logs)}; unless a later one or an evaluator reports it, none is best"
            )
        own.awaited_metric = None
        _ = self.model  # on JAX, this brings the variables up to date
        own.metrics.set(own.run, logs)
        own.run.save(epoch + 1)

    def on_train_end(self, logs: object = None) -> None:
        self.model._initial_epoch = None
        self.__stepwell.run.finish()


@dataclasses.dataclass
class _Adapter:
    """All that stepwell adds to the callback."""

    location: Location | None
    keep: Keep
    options: dict[str, Any]
    awaited_metric: str | None
    metrics: StepMetrics = dataclasses.field(default_factory=StepMetrics)
    run: Run = dataclasses.field(init=False, repr=False)


def _recipe_of(model: Any) -> Recipe:
    """The settings of the layers, the loss and the optimizers, which no variable's shape shows."""
    recipe, optimizers = Recipe(), _optimizers(model)
    parts = {f"layers.{index}": layer for index, layer in enumerate(_layers(model))} | optimizers
    loss = getattr(model, "loss", None)
    if isinstance(loss, keras.Loss):
        parts["loss"] = loss
    if isinstance(loss, str | keras.Loss):
        found = keras.losses.get(loss)
        # "mse", "mean_squared_error" and MeanSquaredError() are one loss.
        name = getattr(found, "__name__", type(found).__name__)
        recipe.add("loss", name.replace("_", "").lower())
    for path, part in parts.items():
        config: dict[str, Any] = {}
        with contextlib.suppress(NotImplementedError):  # a layer of the user's need have none
            config = part.get_config() if part is not None else {}
        if isinstance(rate := config.get("learning_rate"), dict):
            config |= {
                f"learning_rate.{key}": value
                for key, value in rate["config"].items()
                if not key.endswith("steps")
            }
        # Callbacks have had their way with it.
        elif path in optimizers and part is not None and int(part.iterations.numpy()) > 0:
            config.pop("learning_rate", None)
        for key, value in config.items():
            plain = isinstance(value, int | float) or (
                key in _TEXT_SETTINGS and isinstance(value, str)
            )
            if plain and key not in _NOT_SETTINGS:
                recipe.add(f"{path}.{key}", value)
    return recipe


def _layers(model: Any) -> list[Any]:
    return [
        layer
        for layer in model._flatten_layers(include_self=False)
        if not isinstance(layer, keras.Model | keras.layers.InputLayer)
    ]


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


def _with_direction(keep: Keep, model: Any) -> Keep:
    """Keras knows that less is better of val_hinge, for one."""
    if not keep.best or keep.mode:
        return keep
    metrics = [one for group in model.metrics for one in getattr(group, "metrics", [group])]
    # On TensorFlow, those of compile() are made only in the first step.
    compiled = getattr(model, "_compile_metrics", None)
    for name in ("_user_metrics", "_user_weighted_metrics"):
        metrics += filter(None, keras.tree.flatten(getattr(compiled, name, None)))
    for metric in metrics:
        name = getattr(metric, "name", None) or getattr(metric, "__name__", metric)
        if f"_{keep.best}".endswith(f"_{name}") and _less_is_better(metric):
            return dataclasses.replace(keep, mode="min")
    return keep


def _less_is_better(metric: Any) -> bool:
    """Of a metric, or the name or function that stands for one."""
    if metric in ("acc", "accuracy"):
        return False
    metric = keras.metrics.get(metric)
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric)
    return getattr(metric, "_direction", None) == "down"


def _optimizers(model: Any) -> dict[str, Any]:
    """Also those of a custom train_step, such as a GAN's, by the attributes that hold them."""
    found = {id(model.optimizer): ("optimizer", model.optimizer)}
    for name, held in sorted(vars(model).items()):
        if name.startswith("_self_"):  # TensorFlow's own lists of the attributes
            continue
        items = {name: held}
        if isinstance(held, dict | list | tuple):
            pairs = held.items() if isinstance(held, dict) else enumerate(held)
            items = {f"{name}.{key}": item for key, item in pairs}
        for path, item in items.items():
            if isinstance(item, keras.Optimizer):
                found.setdefault(id(item), (path, item))
    return dict(found.values())


class _Seeds:
    """Of dropout and the other random layers."""

    def __init__(self, model: Any) -> None:
        weights = set(map(id, model.weights))
        self._variables = [variable for variable in model.variables if id(variable) not in weights]

    def state_dict(self) -> list[Any]:
        return [variable.numpy().tolist() for variable in self._variables]

    def load_state_dict(self, state: list[Any]) -> None:
        for variable, value in zip(self._variables, state, strict=False):
            variable.assign(value)
