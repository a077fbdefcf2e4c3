"""Options as users write them, turned into what the library takes."""

import argparse
import dataclasses
import enum
import json
import numbers
import operator
import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Literal, SupportsFloat, TypeAlias

from . import _core
from ._errors import InvalidError

Location: TypeAlias = str | os.PathLike[str]
Time: TypeAlias = str | float | timedelta  # "10 min", or seconds

_LARGEST = 2**62
_MAX_CONFIG_DEPTH = 32


def whole(what: str, value: Any, least: int = 0, most: int = _LARGEST) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number <= most:
        limit = f"from {least} to {most}" if most != _LARGEST else f"of {least} or more"
        raise InvalidError(f"{what} must be a whole number {limit}, not {value!r}")
    return number


def nanoseconds(what: str, value: Time) -> int:
    if isinstance(value, str):
        try:
            return _core.parse_duration(value)
        except InvalidError as error:
            raise InvalidError(f"{what}: {error}") from None
    seconds: Any = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) * 1e9 <= _LARGEST:
        raise InvalidError(f"{what} must be a time such as '10 min', or seconds, not {value!r}")
    return round(float(seconds) * 1e9)


def encode_location(location: Location | None) -> bytes:
    if location is None:
        location = os.environ.get("STEPWELL_RUN")
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise InvalidError(
            "name the run: a folder, s3://bucket/prefix or gs://bucket/prefix, as the first "
            "argument or in STEPWELL_RUN"
        )
    encoded = os.fsencode(location)
    if b"\0" in encoded:
        raise InvalidError(f"{location!r} cannot be a path, as it holds a NUL character")
    return encoded


def numbers_of(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    converted = {}
    for name, value in values.items():
        try:
            # A tensor's float() warns if it needs gradients.
            converted[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidError(f"'{name}' must be one number, not {value!r:.80}") from None
    return converted


def interval(what: str, every: int | str | timedelta | None) -> tuple[_core.Length | None, int]:
    """How often to save: as a number of steps or epochs, and in nanoseconds."""
    if every is None:
        return None, 0
    if not isinstance(every, str | timedelta):
        every = str(min(whole(what, every, 1), 10**15))  # the longest that a run can be
    length = _core.parse_length(every.strip().lower()) if isinstance(every, str) else None
    time = length.nanoseconds if length else nanoseconds(what, every)
    if not time and not (length and length.in_steps(1)):
        raise InvalidError(f"{what} must be above 0, such as 500, '1 epoch' or '10 min'")
    return length, time


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keep:
    """Which checkpoints retention spares, besides pinned ones and the newest good one."""

    last: int | Literal["all"] = "all"
    every: int = 0  # also the first at or after each multiple of this step
    best: str | None = None  # also the best by this metric
    mode: Literal["min", "max"] | None = None  # by default "min" for a loss or an error
    evaluator: str = ""  # whose scores count for `best`; by default anyone's, and the job's own
    evaluators: Sequence[str] = ()  # awaited even before they first start
    unscored: int = 16  # how many checkpoints one evaluator can hold back
    grace: Time = 0  # between retiring and deleting

    def __post_init__(self) -> None:
        self._options()

    def _options(self) -> dict[str, object]:
        names = [self.evaluators] if isinstance(self.evaluators, str) else list(self.evaluators)
        if not all(isinstance(name, str) for name in [self.evaluator, *names]):
            raise InvalidError("keep.evaluator and keep.evaluators take names, such as 'val'")
        options: dict[str, object] = {
            "keep.every": whole("keep.every", self.every),
            "keep.evaluators": names,
            "keep.unscored": whole("keep.unscored", self.unscored),
            "keep.grace": nanoseconds("keep.grace", self.grace),
        }
        if self.last != "all":
            options["keep.last"] = whole("keep.last", self.last, 1)
        if self.mode not in (None, "min", "max"):
            raise InvalidError(f"keep.mode must be 'min' or 'max', not {self.mode!r}")
        if self.best is None and not self.mode and not self.evaluator:
            return options
        if not isinstance(self.best, str):
            raise InvalidError("keep.best must name a metric, as in Keep(best='accuracy')")
        if self.mode:
            options["keep.least"] = self.mode == "min"
        return options | {"keep.best": self.best, "keep.evaluator": self.evaluator}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timeouts:
    """The deadlines of docs/configuration.md. None leaves one at its default."""

    rank: Time | None = None
    owner: Time | None = None
    start: Time | None = None
    save: Time | None = None
    writer: Time | None = None
    step: Time | None = None

    def _options(self) -> dict[str, object]:
        return {
            f"timeouts.{name}": nanoseconds(f"timeouts.{name}", value)
            for name, value in vars(self).items()
            if value is not None
        }


@dataclasses.dataclass(frozen=True)
class Import:
    """For `start_from`: a checkpoint of DCP, a Trainer or Lightning, for a new run to go on from.

    `step` is how many steps it has done. Left out, it is what the folder says.
    """

    path: Location
    step: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise InvalidError(f"Import takes the path of a folder, not {self.path!r}")
        if self.step is not None:
            whole("the step of an Import", self.step)


def plain_config(value: Any, depth: int = 0) -> Any:
    """`value` as JSON data that is the same in every process."""
    if depth > _MAX_CONFIG_DEPTH:
        raise InvalidError(f"config is nested more than {_MAX_CONFIG_DEPTH} deep, or in a circle")
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | bool | int | float):
        return value
    # Before any hasattr, to which a dict with attribute access may say anything.
    if isinstance(value, Mapping):
        return {str(key): plain_config(item, depth + 1) for key, item in value.items()}
    if depth == 0 and isinstance(value, type):
        return plain_config(_attributes(value), depth + 1)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "_asdict"):
        return plain_config(value._asdict(), depth + 1)
    if isinstance(value, set | frozenset):
        return sorted((plain_config(item, depth + 1) for item in value), key=repr)
    if isinstance(value, Sequence):
        return [plain_config(item, depth + 1) for item in value]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return plain_config(fields, depth + 1)
    for method in ("to_dict", "as_dict", "model_dump", "tolist"):
        if hasattr(value, method):
            return plain_config(getattr(value, method)(), depth + 1)
    namespace = isinstance(value, argparse.Namespace | SimpleNamespace)
    if namespace or (depth == 0 and hasattr(value, "__dict__")):
        return plain_config(_attributes(type(value)) | vars(value), depth + 1)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def _attributes(kind: type) -> dict[str, Any]:
    """The settings of `class Config: lr = 0.1`, without its methods and properties."""
    return {
        name: item
        for base in reversed(kind.__mro__)
        for name, item in vars(base).items()
        if not name.startswith("_") and not hasattr(type(item), "__get__")
    }


def dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat.update(dotted(value, f"{prefix}{key}."))
        else:
            text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            flat[prefix + key] = text.encode(errors="backslashreplace").decode()
    return flat
