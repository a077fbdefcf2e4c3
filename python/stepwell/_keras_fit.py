"""The run of one call of Keras's `fit`."""

import contextlib
import dataclasses
from typing import Any

import keras

from . import _core
from ._objects import PerRank
from ._options import Keep, Location
from ._recipe import Recipe
from ._run import Run
from ._step_metrics import StepMetrics

# Besides numbers. Other text may be a path, or a name that Keras makes up.
_TEXT_SETTINGS = ("activation", "recurrent_activation", "padding", "reduction")
# The restore compares sizes, by the variables' shapes.
_NOT_SETTINGS = ("trainable", "seed", "use_cudnn", "units", "filters", "input_dim", "output_dim")


@dataclasses.dataclass
class Fit:
    """All that stepwell adds to a callback."""

    location: Location | None
    keep: Keep
    options: dict[str, Any]
    awaited_metric: str | None = None
    run_class: type[Run] = Run
    metrics: StepMetrics = dataclasses.field(default_factory=StepMetrics)
    run: Run = dataclasses.field(init=False, repr=False)

    def begin(self, model: Any, epochs: int) -> None:
        optimizer = getattr(model, "optimizer", None)
        if model.built and optimizer is not None and not optimizer.built:
            optimizer.build(model.trainable_variables)
        keep = _with_direction(self.keep, model)
        self.run = run = self.run_class(self.location, every=None, keep=keep, **self.options)
        with run._failing_the_job():
            run.track(model=model, seeds=PerRank(_Seeds(model)), **_optimizers(model))
            # As Keras's own BackupAndRestore does it.
            model._initial_epoch = _recipe_of(model).restore(run, epochs, self.options)

    def end_batch(self) -> None:
        if run := getattr(self, "run", None):
            run._end_batch()

    def save(self, epochs: int, logs: dict[str, Any]) -> None:
        if self.awaited_metric and self.awaited_metric not in logs and self.run.rank == 0:
            _core.warn(
                f"keep.best is '{self.awaited_metric}', but epoch {epochs} has only "
                f"{', '.join(logs)}; unless a later one or an evaluator reports it, none is best"
            )
        self.awaited_metric = None
        self.metrics.set(self.run, logs)
        self.run.save(epochs)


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
    compiled = getattr(model, "optimizer", None)
    found = {id(compiled): ("optimizer", compiled)}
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
