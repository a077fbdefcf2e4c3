"""Keras's models and optimizers, on any of its back ends."""

import re
from typing import Any

import keras
import numpy as np

from ._errors import InvalidError
from ._memory import Rows
from ._objects import Context, Tracked


class _Variables(Tracked):
    """Saved by position. The names of layers need not be unique, and Keras numbers them by how
    many the process has made before."""

    may_be_reshaped = False

    def variables(self) -> list[Any]:
        raise NotImplementedError

    def has_fixed_keys(self) -> bool:
        return True

    def _named(self) -> dict[str, Any]:
        if not self.value.built:
            raise InvalidError(f"'{self.name}' has no variables yet; call its build() first")
        return {
            f"{index}.{_role(variable)}": variable
            for index, variable in enumerate(self.variables())
        }

    def state(self, context: Context) -> Any:
        if keras.backend.backend() == "tensorflow":
            return {key: np.asarray(variable.numpy()) for key, variable in self._named().items()}
        return {key: variable.value for key, variable in self._named().items()}

    def load(self, state: Any) -> None:
        for key, variable in self._named().items():
            if state[key] is not variable.value:
                variable.assign(state[key])


def _role(variable: Any) -> str:
    """Such as "kernel" or "momentum"."""
    return re.sub(r"(_\d+)+$", "", variable.name).rpartition("_")[2]


class Model(_Variables):
    order = 0
    holds_weights = True

    def variables(self) -> list[Any]:
        return list(self.value.weights)

    def state(self, context: Context) -> Any:
        return super().state(context) | self._buffers()

    def load(self, state: Any) -> None:
        super().load(state)
        # It computes with copies of its weights.
        for layer in self._layers(keras.layers.Normalization):
            layer.finalize_state()

    def _layers(self, kind: type) -> list[Any]:
        return [layer for layer in self.value._flatten_layers() if isinstance(layer, kind)]

    def _buffers(self) -> dict[str, Any]:
        """Of PyTorch modules inside the model. Keras has variables only for their parameters."""
        found = {}
        for index, wrapper in enumerate(self._layers(keras.layers.TorchModuleWrapper)):
            saved = wrapper.module.state_dict()
            for name, buffer in wrapper.module.named_buffers():
                if name in saved:
                    found[f"module{index}.{name}"] = buffer
        return found

    def add_arrays(self, rows: Rows, arrays: dict[str, Any], context: Context) -> None:
        begin = len(rows.rows)
        rows.add(arrays, self.how, tie=True)
        if context.ranks == 1 or self.how.on_resize is not None:
            return
        # Ranks update these, such as BatchNormalization's, from their own samples. Rank 0's count.
        trained = {key for key, variable in self._named().items() if variable.trainable}
        own = arrays.keys() - {self.prefix + key for key in trained}
        rows.let_first_rank_save(begin, own, context.rank)


class Optimizer(_Variables):
    needs_same_class = True

    def variables(self) -> list[Any]:
        return list(self.value.variables)


def class_for(name: str, value: object) -> type[Tracked] | None:
    if not any(base.__module__.startswith("keras.src.") for base in type(value).__mro__):
        return None
    if isinstance(value, keras.Layer):
        return Model
    return Optimizer if isinstance(value, keras.Optimizer) else None
