"""JAX as an array library. Its arrays never change, so a restore makes new ones like the old."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from . import _numpy_arrays
from ._boxes import DTYPE_NAMES, DTYPES, Arrays, Boxes, Form, How, Shape, unsupported
from ._errors import DamagedError, InvalidError, MismatchError, UnsupportedError

_ALIGNMENT = 64  # XLA takes over such a buffer on the CPU, and copies any other
_WINDOWS, _WINDOW = 256, 256  # a sample of a replica, and the bytes in each window
_WORTH_A_TRANSFER = 2**20  # bytes of a replica, to bring it from an accelerator for a comparison

_Function = TypeVar("_Function", bound=Callable[..., object])


def _with_transfers(function: _Function) -> _Function:
    """Also in a script that has JAX refuse them."""
    return cast(_Function, jax.transfer_guard("allow")(function))


def owns(kind: type) -> bool:
    return issubclass(kind, jax.Array | jax.ShapeDtypeStruct)


def is_writable(array: Any) -> bool:
    return False


def is_abstract(array: object) -> bool:
    return isinstance(array, jax.ShapeDtypeStruct)


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def key_kind(array: Any) -> str:
    """Such as "threefry2x32". Empty for what is no typed key, or has no values."""
    return str(jax.random.key_impl(array)) if is_key(array) and not is_abstract(array) else ""


def stored_as(array: Any) -> tuple[str, Shape]:
    """Its type and shape in a checkpoint."""
    if is_key(array):
        return "U32", (*array.shape, *_key_shape(array.dtype))
    return DTYPES.get(array.dtype.name, array.dtype.name), tuple(array.shape)


@functools.cache
def _key_shape(dtype: Any) -> Shape:
    return tuple(jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape)


def sharding_of(array: Any) -> Any:
    """None if the array is not committed to its devices."""
    sharding = array.sharding
    if not is_abstract(array):
        return sharding if array.committed or len(sharding.device_set) > 1 else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else sharding.update(mesh=mesh)
    return sharding


@functools.lru_cache(maxsize=4096)
def _holders(sharding: Any, shape: Shape) -> dict[Shape, list[Any]]:
    """This process's devices, by the start of the box that they hold."""
    holders: dict[Shape, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders.setdefault(_start_of(index), []).append(device)
    return holders


def _start_of(index: Iterable[slice]) -> Shape:
    return tuple(side.start or 0 for side in index)


def _in_boxes(name: str, sharding: Any, shape: Shape, how: How) -> bool:
    """Otherwise the array has one row, as a whole."""
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise unsupported(name, "an unreduced array", "sum it first, with jax.reshard")
    # An older JAX's pmap drops a dimension from its shards.
    if sharding is None or 0 in shape or type(sharding).__name__ == "PmapSharding":
        return False
    if how.on_resize is None:
        # A process cannot tell whether others hold an array that lies on its own devices.
        return not sharding.is_fully_replicated or jax.process_count() > 1
    if not _holds_all(sharding, shape):
        raise InvalidError(
            f"'{name}' is sharded over several processes, so it is one array of the whole job; "
            "track it without PerRank"
        )
    return False


def _holds_all(sharding: Any, shape: Shape) -> bool:
    held = len(_holders(sharding, shape)) * math.prod(sharding.shard_shape(shape))
    return bool(held >= math.prod(shape))


def is_whole(array: Any) -> bool:
    """Whether this process can read all of it."""
    sharding = sharding_of(array) if owns(type(array)) else None
    return sharding is None or sharding.is_fully_addressable or _holds_all(sharding, array.shape)


def require_whole(name: str, array: Any) -> None:
    """In a process that has a run to itself."""
    if is_whole(array):
        return
    raise InvalidError(
        f"'{name}' lies partly on the devices of JAX's other processes, and this one has the run "
        "alone; make the stepwell.Run in every process, with one location, right after "
        "jax.distributed.initialize()"
    )


def _add_absent(boxes: Boxes, name: str, dtype: Any, shape: Shape, how: How) -> None:
    """For an array that lies only on other processes' devices."""
    nothing = (0,) * len(shape)
    how = how._replace(part=(shape, nothing, False))
    _numpy_arrays.describe(boxes, {name: np.zeros(nothing, dtype)}, how)


@_with_transfers
def describe(boxes: Boxes, arrays: Arrays, how: How) -> None:
    """On the CPU the rows point into the arrays. An accelerator's shards come to the host first."""
    found = []
    for name, array in arrays.items():
        _require_values(name, array)
        if is_key(array):
            boxes.forms[name] = {"key": key_kind(array)}
            array = jax.random.key_data(array)
        elif array.weak_type:
            _check_weak_types()
            boxes.forms[name] = {"weak": True}
        sharding = sharding_of(array)
        in_boxes = _in_boxes(name, sharding, array.shape, how)
        replicas = _replicas(array, boxes.compares_all) if sharding else {(): [array]}
        for copies in replicas.values():
            for copy in copies:
                if not _on_cpu(copy):
                    copy.copy_to_host_async()
        found.append((name, array, in_boxes, replicas))
    for name, array, in_boxes, replicas in found:
        for start, copies in replicas.items():
            host = np.asarray(copies[0])
            _compare(name, host, copies, boxes.compares_all)
            if in_boxes:
                placed = how._replace(part=(array.shape, start, True))
                _numpy_arrays.describe(boxes, {name: host}, placed)
        if not in_boxes:
            whole = host if len(replicas) == 1 and host.shape == array.shape else _whole(array)
            _numpy_arrays.describe(boxes, {name: whole}, how)
        elif not replicas:
            _add_absent(boxes, name, array.dtype, array.shape, how)


def _require_values(name: str, array: Any) -> None:
    if is_abstract(array):
        raise InvalidError(
            f"'{name}' is only a shape and a type; where run.restore() returns 0, put real arrays "
            "into the tracked dict"
        )
    if array.is_deleted():
        raise InvalidError(
            f"'{name}' has been donated or deleted. A run holds the dict that was tracked and not "
            "your variable, so put each step's result back: tracked['state'] = "
            "step(tracked['state'])"
        )


def _whole(array: Any) -> Any:
    return np.asarray(array) if array.size else np.empty(array.shape, array.dtype)


def _on_cpu(shard: Any) -> bool:
    return bool(next(iter(shard.devices())).platform == "cpu")


def _replicas(array: Any, compares_all: bool) -> dict[Shape, list[Any]]:
    """By the start of each box: the shard to save, and those to compare with it."""
    if type(array.sharding).__name__ == "PmapSharding":
        return {}
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    found = {}
    for start, devices in _holders(array.sharding, array.shape).items():
        first = shards[devices[0]]
        is_cheap = compares_all or _on_cpu(first) or first.nbytes <= _WORTH_A_TRANSFER
        found[start] = [shards[device] for device in devices] if is_cheap else [first]
    return found


def _compare(name: str, host: Any, copies: list[Any], compares_all: bool) -> None:
    """The library compares the replicas of different processes, and takes only one from each."""

    def sample(values: Any) -> Any:
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if compares_all or flat.size <= _WINDOWS * _WINDOW:
            return flat
        return flat[: flat.size // _WINDOWS * _WINDOWS].reshape(_WINDOWS, -1)[:, :_WINDOW]

    for copy in copies[1:]:
        if not np.array_equal(sample(host), sample(np.asarray(copy))):
            raise MismatchError(
                f"'{name}' is replicated, but differs between the devices {copies[0].device} and "
                f"{copy.device}. A shard_map that returns it must first sum or average it over "
                "the axes that its out_specs leave out"
            )


def allocate(name: str, dtype: str, shape: Shape, like: Any, form: Form | None) -> Any:
    """Only a description, which `fill` makes an array of."""
    kind: Any = np.dtype(DTYPE_NAMES[dtype])
    if jax.dtypes.canonicalize_dtype(kind) != kind:
        raise InvalidError(f"'{name}' was saved as {kind}; set jax_enable_x64 to load it")
    form, known = form or {}, owns(type(like))
    if known and is_key(like) and stored_as(like) == (dtype, shape):
        kind, shape = like.dtype, like.shape
    elif "key" in form:
        kind = jax.random.key_dtype(form["key"])
        shape = shape[: len(shape) - len(_key_shape(kind))]
    sharding = sharding_of(like) if known and like.shape == shape else None
    return jax.ShapeDtypeStruct(shape, kind, sharding=sharding, weak_type="weak" in form)


@_with_transfers
def fill(boxes: Boxes, arrays: Arrays, how: How) -> Callable[[], Arrays]:
    made = {name: _fill(boxes, name, array, how) for name, array in arrays.items()}

    @_with_transfers
    def filled() -> Arrays:
        return {name: make() for name, make in made.items()}

    return filled


def _fill(boxes: Boxes, name: str, like: Any, how: How) -> Callable[[], Any]:
    if is_key(like):
        if is_abstract(like):
            data = jax.ShapeDtypeStruct(stored_as(like)[1], np.uint32, sharding=sharding_of(like))
            kind = {"dtype": like.dtype}
        else:
            data, kind = jax.random.key_data(like), {"impl": jax.random.key_impl(like)}
        make_data = _fill(boxes, name, data, how)
        return lambda: jax.random.wrap_key_data(make_data(), **kind)

    shape, dtype, sharding = like.shape, like.dtype, sharding_of(like)
    hosts: dict[Shape, Any] = {}
    if in_boxes := _in_boxes(name, sharding, shape, how):
        for start in _holders(sharding, shape):
            hosts[start] = _aligned(sharding.shard_shape(shape), dtype)
            placed = how._replace(part=(shape, start, True))
            _numpy_arrays.describe(boxes, {name: hosts[start]}, placed)
        if not hosts:
            _add_absent(boxes, name, dtype, shape, how)
    else:
        whole = _aligned(shape, dtype)
        _numpy_arrays.describe(boxes, {name: whole}, how)

    def host_of(index: Any) -> Any:
        return hosts[_start_of(index)] if in_boxes else whole[(*index, ...)]

    if boxes.may_stay_unread and not is_abstract(like):
        for shard in like.addressable_shards:
            host_of(shard.index)[...] = shard.data

    def make() -> Any:
        if sharding is None:
            return with_weak_type(_uncommitted(whole, like), like.weak_type)
        if in_boxes and not hosts:
            return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)
        array = jax.make_array_from_callback(shape, sharding, host_of)
        if _layout_of(like) not in (None, _layout_of(array)):
            array = jax.device_put(array, like.format)
        return with_weak_type(array, like.weak_type)

    return make


def _aligned(shape: Shape, dtype: Any) -> Any:
    size = math.prod(shape) * dtype.itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def _layout_of(array: Any) -> Any:
    return array.format.layout if hasattr(array, "format") else None


def _uncommitted(values: Any, like: Any) -> Any:
    device = None if is_abstract(like) else next(iter(like.sharding.device_set))
    no_mesh = jax.set_mesh(None) if hasattr(jax, "set_mesh") else contextlib.nullcontext()
    with no_mesh, jax.default_device(device):
        return jax.device_put(values)


def with_weak_type(array: Any, weak: bool) -> Any:
    """In the same buffers. No public call of JAX makes a weakly typed array of given values."""
    if is_key(array) or array.weak_type == weak:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    aval = array.aval.update(weak_type=weak)
    return type(array)(aval, array.sharding, shards, committed=array.committed)


@functools.cache
def _check_weak_types() -> None:
    with contextlib.suppress(AttributeError, TypeError):
        if with_weak_type(jax.device_put(np.float32(0)), True).weak_type:
            return
    raise UnsupportedError(
        f"stepwell cannot restore weakly typed arrays with JAX {jax.__version__}; give each array "
        "a dtype, or use JAX 0.10"
    )


def view(base: Any, offset: int, dtype: str, shape: Shape) -> None:
    return None


def replace(array: Any, other: Any) -> None:
    raise InvalidError("a JAX array cannot be restored in place; track a dict that holds it")


def take_apart(name: str, array: Any) -> None:
    return None


def assemble(kind: Any, values: Any, parts: Arrays) -> Any:
    raise DamagedError("the checkpoint has a JAX array in parts, which stepwell never writes")
