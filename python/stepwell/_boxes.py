"""What stepwell asks of an array library: where the boxes of its arrays lie in memory."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from ._errors import InvalidError

Arrays: TypeAlias = Mapping[str, Any]
Form: TypeAlias = dict[str, Any]  # JSON
Shape: TypeAlias = tuple[int, ...]

# safetensors' names for NumPy's, ml_dtypes' and PyTorch's, which agree with each other.
DTYPES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",
}
DTYPE_NAMES = {stored: name for name, stored in DTYPES.items()}


class How(NamedTuple):
    """TrackOptions."""

    in_model: bool = False
    allow_nan: bool = False
    on_resize: int | None = None  # set for a per-rank value
    aliases: tuple[str, ...] = ()
    # The whole's shape, the start, and whether it is saved here.
    part: tuple[Shape, Shape, bool] | None = None
    guarded: bool = False
    subset: bool = False
    may_differ: bool = False


# A box: name, address, type, shape, GPU or -1, and the rest
Row: TypeAlias = tuple[str, int, str, Shape, int, How]


class Boxes:
    """The rows for one snapshot or restore, and all that must stay alive until it is over."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.stream = 0
        self.held: list[object] = []
        # By name: what `allocate` must know to make an array that is more than dense and plain.
        self.forms: dict[str, Form] = {}
        self.distributed: list[str] = []  # arrays that need not have a row on this rank
        self.compares_all = False  # and not only a sample of the replicas that one rank holds
        self.may_stay_unread = False  # so a row to read into must have the old values first


class ArrayLibrary(Protocol):
    """A module with these functions, and a row in _memory.LIBRARIES."""

    def owns(self, kind: type, /) -> bool: ...

    def is_writable(self, array: Any, /) -> bool: ...

    def describe(self, boxes: Boxes, arrays: Arrays, how: How, /) -> object:
        """Adds a row for each box that this rank holds of each array: one, several or none."""

    def allocate(self, name: str, dtype: str, shape: Shape, like: Any, form: Form | None, /) -> Any:
        """An array for `fill`, placed as `like` is if that is one of its own."""

    def fill(self, boxes: Boxes, arrays: Arrays, how: How, /) -> Callable[[], Arrays]:
        """Adds rows to read into. Afterwards, the result gives arrays that have the values: the
        same ones, where they are writable."""

    def view(self, base: Any, offset: int, dtype: str, shape: Shape, /) -> Any:
        """An array in the memory of the dense `base`, from this byte on. None if it cannot be."""

    def replace(self, array: Any, other: Any, /) -> None:
        """Gives `array` the shape and values of `other`."""

    def take_apart(self, name: str, array: Any, /) -> tuple[Any, Arrays] | None:
        """For a class whose arrays are made of others: its plain values, and those parts."""

    def assemble(self, kind: Any, values: Any, parts: Arrays, /) -> Any: ...


def size_of(row: Row) -> int:
    return math.prod(row[3]) * _bits(row[2]) // 8


@functools.cache
def _bits(dtype: str) -> int:
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8


def unsupported(name: str, what: object, advice: str) -> InvalidError:
    return InvalidError(f"'{name}' is {what}, which a checkpoint cannot hold; {advice}")
