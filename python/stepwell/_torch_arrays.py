"""PyTorch as an array library."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ._boxes import DTYPES, Arrays, Boxes, Form, How, Shape, unsupported
from ._classes import class_name, loaded_class
from ._errors import InvalidError
from ._torch_ranges import FlatRange

_STORED = {getattr(torch, name): stored for name, stored in DTYPES.items() if hasattr(torch, name)}
_DTYPES = {stored: dtype for dtype, stored in _STORED.items()}
# A complex tensor may be conjugated lazily, and an element of "F4" holds two values.
_SIMPLE = {dtype: stored for dtype, stored in _STORED.items() if stored not in ("C64", "F4")}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
TRACK_THE_ENGINE = (
    "track only the engine that deepspeed.initialize returns, as in run.track(model=engine), "
    "which includes its module, optimizer and scheduler"
)


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def owns(kind: type) -> bool:
    return issubclass(kind, torch.Tensor | FlatRange)


def is_writable(tensor: torch.Tensor) -> bool:
    return True


def stored_type(tensor: Any) -> str | None:
    return _STORED.get(tensor.dtype)


def allocate(name: str, dtype: str, shape: Shape, like: Any, form: Form | None) -> torch.Tensor:
    if dtype not in _DTYPES:
        raise InvalidError(f"'{name}' has the type {dtype}, which this PyTorch lacks")
    kind, shape = _DTYPES[dtype], _in_elements(dtype, shape)
    known = isinstance(like, torch.Tensor) and not torch.nn.parameter.is_lazy(like)
    if known and is_sharded(like) and form and "shards" in form:
        from ._torch_dtensors import empty

        return empty(shape, kind, like.device_mesh, form["shards"])
    # A per-rank value is saved as the local part alone.
    if known and is_sharded(like) and shape in (like.shape, like._local_tensor.shape):
        return torch.empty_like(like, dtype=kind)
    if known and form is None and type(like) in _PLAIN and like.shape == shape:
        return torch.empty_like(like, dtype=kind)
    device = like.device if known and (shape or not like.shape) else "cpu"
    if not form:
        return torch.empty(shape, dtype=kind, device=device)
    order = form.get("order", range(len(shape)))
    tensor = torch.empty_permuted(shape, tuple(order), dtype=kind, device=device)
    subclass = loaded_class(*form["class"]) if "class" in form else None
    if subclass and owns(subclass):
        tensor = torch.Tensor._make_subclass(subclass, tensor)
        tensor.__dict__.update(form["attributes"])
    return tensor


def view(base: Any, offset: int, dtype: str, shape: Shape) -> Any:
    tensor: Any = torch.empty(0, dtype=_DTYPES[dtype], device=base.device)
    start, rest = divmod(offset, tensor.element_size())
    if rest or type(base) not in _PLAIN:
        return None
    return tensor.set_(base.untyped_storage(), start, _in_elements(dtype, shape))


def replace(tensor: torch.Tensor, other: torch.Tensor) -> None:
    if type(other) in _PLAIN:
        tensor.data = other
    else:
        vars(tensor).update(vars(other))  # its parts


def take_apart(name: str, tensor: Any) -> tuple[Any, Arrays] | None:
    if is_sharded(tensor) or not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    keys, context = tensor.__tensor_flatten__()
    values = context, list(tensor.shape), list(tensor.stride())
    return values, {key: getattr(tensor, key) for key in keys}


def assemble(kind: Any, values: Any, parts: Arrays) -> Any:
    context, shape, strides = values
    return kind.__tensor_unflatten__(parts, context, torch.Size(shape), tuple(strides))


def _in_elements(dtype: str, shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape


def _in_values(dtype: str, shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] * 2) if dtype == "F4" else shape


def fill(boxes: Boxes, arrays: Arrays, how: How) -> Callable[[], Arrays]:
    copies = describe(boxes, arrays, how)

    def filled() -> Arrays:
        # Caches of what was computed from a tensor go by its version.
        torch.autograd.graph.increment_version(
            [one.values if type(one) is FlatRange else one for one in arrays.values()]
        )
        unfit = {name: dense for name, dense, tensor in copies if not _copy(dense, tensor)}
        return {**arrays, **unfit} if unfit else arrays

    return filled


def describe(boxes: Boxes, arrays: Arrays, how: How) -> list[tuple[str, Any, Any]]:
    """Returns the copies that it had to make, each between its name and its original."""
    copies: list[Any] = []
    append, strided = boxes.rows.append, torch.strided
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if sharded:
        from ._torch_dtensors import Places

        places = Places(how)
    gpu = -1
    for name, tensor in arrays.items():
        own = tensor._local_tensor if type(tensor) is sharded else tensor
        if (
            type(own) in _PLAIN
            and ((on_cpu := own.is_cpu) or own.is_cuda)
            and own.layout is strided
            and not (own.is_nested or own.is_neg())
            and own.is_contiguous()
            and (stored := _SIMPLE.get(own.dtype))
            and (address := own.data_ptr())
            and (placed := how if own is tensor else places.of(name, tensor))
        ):
            where = -1 if on_cpu else (gpu := own.get_device())
            append((name, address, stored, own.shape, where, placed))
            if own is not tensor:
                boxes.distributed.append(name)
                boxes.held.append(own)
        elif type(tensor) is FlatRange:
            for box, placed in tensor.boxes(how):
                _add_box(boxes, name, box, placed, copies)
        else:
            _add_any(boxes, name, tensor, how, copies)
    if gpu >= 0:
        boxes.stream = torch.cuda.current_stream(gpu).cuda_stream
    return copies


def _add_any(boxes: Boxes, name: str, tensor: torch.Tensor, how: How, copies: list[Any]) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        advice = "run one batch through the model before the run's restore() or steps()"
        raise unsupported(name, "a lazy module's parameter before its first forward pass", advice)
    if hasattr(tensor, "ds_id"):
        raise unsupported(name, "partitioned by DeepSpeed's ZeRO-3", TRACK_THE_ENGINE)
    if problem := _problem_of(getattr(tensor, "_local_tensor", tensor), is_sharded(tensor)):
        raise unsupported(name, *problem)
    if is_sharded(tensor):
        from ._torch_dtensors import local_boxes

        boxes.distributed.append(name)
        for box, placed in local_boxes(name, tensor, how):
            _add_box(boxes, name, box, placed, copies)
        return
    if form := _form_of(tensor):
        boxes.forms[name] = form
    with torch._C.DisableTorchFunctionSubclass():
        tensor = tensor.detach()
    _add_box(boxes, name, tensor, how, copies)


def _add_box(boxes: Boxes, name: str, tensor: torch.Tensor, how: How, copies: list[Any]) -> None:
    dtype = _STORED[tensor.dtype]
    if dtype == "F4":
        tensor = tensor.view(torch.uint8)  # few operations know the type
        if how.part:
            whole, start = (_in_values(dtype, shape) for shape in how.part[:2])
            how = how._replace(part=(whole, start, how.part[2]))
    dense = (tensor if tensor.is_cuda else tensor.cpu()).resolve_conj().resolve_neg().contiguous()
    if dense.is_cuda:
        boxes.stream = torch.cuda.current_stream(dense.device).cuda_stream
    boxes.held.append(dense)
    gpu = dense.device.index if dense.is_cuda else -1
    boxes.rows.append((name, dense.data_ptr(), dtype, _in_values(dtype, dense.shape), gpu, how))
    if dense is not tensor:
        copies.append((name, dense, tensor))


def _problem_of(tensor: torch.Tensor, sharded: bool) -> tuple[str, str] | None:
    """What it is, if its bytes do not tell its values, and what to do about that."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if sharded:
            return f"a DTensor of {kind.__name__}", "shard only plain weights and optimizer state"
        return f"a {kind.__name__}", "give its class __tensor_flatten__ and __tensor_unflatten__"
    if tensor.is_meta:
        return "a meta tensor", "give it memory first, as model.to_empty(device=...) does"
    if tensor.is_nested:
        return (
            "a nested tensor",
            "keep the list that its unbind() gives, or use layout=torch.jagged",
        )
    if tensor.layout is not torch.strided:
        return f"a {tensor.layout} tensor", (
            "keep its to_dense(), or register a constant with persistent=False; in an optimizer, "
            "use SparseAdam or dense gradients"
        )
    if tensor.is_quantized:
        return f"a quantized tensor of {tensor.dtype}", "track the model before it is quantized"
    if tensor.dtype not in _STORED or (_STORED[tensor.dtype] == "F4" and not tensor.shape):
        advice = "torch.view_as_real(tensor)" if tensor.is_complex() else "tensor.view(torch.uint8)"
        return f"a tensor of {tensor.dtype}", f"keep {advice}, which shares its memory"
    return None


def _form_of(tensor: torch.Tensor) -> Form:
    form: Form = {}
    # The order of the dimensions in memory decides that of sums, and so their last bits.
    if not tensor.is_contiguous():
        form["order"] = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    if type(tensor) not in _PLAIN:
        scalars = bool | int | float | str | None
        plain = {key: item for key, item in vars(tensor).items() if isinstance(item, scalars)}
        form |= {"class": class_name(type(tensor)), "attributes": plain}
    return form


def _copy(source: torch.Tensor, target: torch.Tensor) -> bool:
    """False if the target's elements share memory, and the source's values differ there."""
    # copy_ refuses an expanded target.
    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
    with torch.inference_mode(target.is_inference()):
        target[once].copy_(source[once])
    reach = 1
    for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
        if size > 1 and stride < reach:
            held = target.to(source.device).resolve_conj().resolve_neg().contiguous()
            return torch.equal(held.view(torch.uint8), source.view(torch.uint8))
        reach += stride * (size - 1)
    return True
