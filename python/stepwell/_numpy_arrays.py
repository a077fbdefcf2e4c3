"""NumPy as an array library. It also takes any other array that speaks DLPack."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._boxes import DTYPE_NAMES, DTYPES, Arrays, Boxes, Form, How, Shape, unsupported
from ._errors import DamagedError, InvalidError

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
            if dense.flags.f_contiguous and not dense.flags.c_contiguous:
                boxes.forms[name] = {"order": "F"}
            dense = dense.astype(dense.dtype.newbyteorder("="), order="C")
        if dense.dtype not in _stored_types:
            if dense.dtype.name not in DTYPES:
                advice = "keep its tolist(), or its bytes as array.view('uint8')"
                raise unsupported(name, f"an array of {dense.dtype}", advice)
            _stored_types[dense.dtype] = DTYPES[dense.dtype.name]
        described[name] = dense
        row = name, dense.ctypes.data, _stored_types[dense.dtype], dense.shape, -1, how
        boxes.rows.append(row)
    boxes.held.append(described)
    return described


def allocate(name: str, dtype: str, shape: Shape, like: Any, form: Form | None) -> Any:
    try:
        return np.empty(shape, DTYPE_NAMES[dtype], "F" if form and "order" in form else "C")
    except (KeyError, TypeError):
        raise InvalidError(
            f"'{name}' has the type {dtype}, which NumPy lacks; import ml_dtypes first, or load "
            "it into a PyTorch tensor"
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


def view(base: Any, offset: int, dtype: str, shape: Shape) -> Any:
    return np.ndarray(shape, DTYPE_NAMES[dtype], base.reshape(-1).view(np.uint8), offset)


def replace(array: Any, other: Any) -> None:
    array.resize(other.shape, refcheck=False)
    np.copyto(array, other, casting="equiv")


def take_apart(name: str, array: Any) -> None:
    return None


def assemble(kind: Any, values: Any, parts: Arrays) -> Any:
    raise DamagedError("the checkpoint has a NumPy array in parts, which stepwell never writes")


def _as_numpy(name: str, array: Any) -> np.ndarray[Any, Any]:
    if isinstance(array, np.ma.MaskedArray):
        raise unsupported(name, "a masked array", "keep its data and its mask as two arrays")
    if isinstance(array, np.ndarray):
        return array
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError):
        # It is on a GPU, or of a type that NumPy does not take through DLPack.
        pass
    try:
        return np.asarray(array)
    except TypeError:
        kind = type(array)
        raise unsupported(
            name,
            f"a {kind.__module__}.{kind.__name__} that NumPy cannot read",
            "track torch.from_dlpack(array), which shares its memory, or an object whose "
            "state_dict copies it to the host",
        ) from None
