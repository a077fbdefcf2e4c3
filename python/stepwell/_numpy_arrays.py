"""NumPy as an array library. It also takes any other array that speaks DLPack."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._boxes import DTYPE_NAMES, DTYPES, Arrays, Boxes, How, Shape, unsupported
from ._errors import InvalidError

_stored_types: dict[np.dtype[Any], str] = {}


def owns(kind: type) -> bool:
    return hasattr(kind, "__dlpack__")


def is_writable(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.flags.writeable


def describe(boxes: Boxes, arrays: Arrays, how: How) -> Arrays:
    """Returns the arrays that the rows point into."""
    described = {}
    for name, array in arrays.items():
        dense = _as_numpy(name, array)
        if not dense.flags.c_contiguous or not dense.dtype.isnative:
            dense = dense.astype(dense.dtype.newbyteorder("="), order="C")
        if dense.dtype not in _stored_types:
            if dense.dtype.name not in DTYPES:
                raise unsupported(name, f"an array of {dense.dtype}")
            _stored_types[dense.dtype] = DTYPES[dense.dtype.name]
        described[name] = dense
        row = name, dense.ctypes.data, _stored_types[dense.dtype], dense.shape, -1, how
        boxes.rows.append(row)
    boxes.held.append(described)
    return described


def allocate(name: str, dtype: str, shape: Shape, like: Any) -> Any:
    try:
        return np.empty(shape, DTYPE_NAMES[dtype])
    except TypeError:
        raise InvalidError(
            f"'{name}' has the type {dtype}, which NumPy lacks; import ml_dtypes first"
        ) from None


def fill(boxes: Boxes, arrays: Arrays, how: How) -> Callable[[], Arrays]:
    targets = {
        name: array if is_writable(array) else _as_numpy(name, array).copy()
        for name, array in arrays.items()
    }
    described = describe(boxes, targets, how)

    def filled() -> Arrays:
        for name, dense in described.items():
            if dense is not targets[name]:
                np.copyto(targets[name], dense)
        return targets

    return filled


def _as_numpy(name: str, array: Any) -> np.ndarray[Any, Any]:
    if isinstance(array, np.ma.MaskedArray):
        raise unsupported(name, "a masked array")
    if isinstance(array, np.ndarray):
        return array
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError):
        # It is on a GPU, or of a type that NumPy does not take through DLPack.
        return np.asarray(array)
