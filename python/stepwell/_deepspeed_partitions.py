"""Where DeepSpeed keeps each parameter's elements. Its public calls would gather them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._errors import InvalidError
from ._torch_ranges import FlatRange


class Span(NamedTuple):
    """`size` elements of a parameter, from `begin` on, lie at `offset` in a partition."""

    parameter: Any
    begin: int
    size: int
    offset: int

    def of(self, flat: torch.Tensor) -> FlatRange:
        values = flat.detach()[self.offset : self.offset + self.size]
        return FlatRange(shape_of(self.parameter), self.begin, values)

    def of_weight(self) -> torch.Tensor:
        if hasattr(self.parameter, "ds_id"):
            return held_of(self.parameter).values
        weight: torch.Tensor = self.parameter.detach()
        return weight.view(-1)[self.begin : self.begin + self.size]


class Partition(NamedTuple):
    """One flat, padded tensor of master weights, which the optimizer takes for a parameter."""

    group: int
    master: torch.Tensor
    spans: list[Span]  # also the empty ones, so that all ranks have the same names


def shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def held_of(parameter: Any) -> FlatRange:
    """Of a weight under ZeRO-3, also one that is gathered for now."""
    return _zero_3_span(parameter, 0).of(parameter.ds_tensor)


def _zero_3_span(parameter: Any, offset: int) -> Span:
    size = parameter.ds_tensor.ds_numel
    begin = min(size * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    return Span(parameter, begin, min(size, parameter.ds_numel - begin), offset)


def _zero_3(wrapper: Any) -> Iterator[Partition]:
    """Each parameter is cut by itself, and a sub-group has one piece of each."""
    for index, parameters in enumerate(wrapper.fp16_groups):
        spans, offset = [], 0
        for parameter in parameters:
            spans.append(_zero_3_span(parameter, offset))
            offset += parameter.ds_tensor.ds_numel
        master = wrapper.fp32_partitioned_groups_flat[index]
        yield Partition(wrapper.sub_group_to_group_id[index], master, spans)


def _joined(groups: Any, flats: Any, masters: Any, rank: int) -> Iterator[Partition]:
    """A group's parameters are views of one flat tensor, which is cut evenly."""
    for index, (parameters, flat, master) in enumerate(zip(groups, flats, masters, strict=True)):
        low, high, spans = rank * master.numel(), (rank + 1) * master.numel(), []
        for parameter in parameters:
            # Their order and the gaps between them depend on the config.
            first = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
            if not 0 <= first <= flat.numel() - parameter.numel():
                raise InvalidError(
                    "a parameter has been given other memory since deepspeed.initialize, so the "
                    "engine no longer trains it; move and cast the model before that call"
                )
            begin, end = max(first, low), min(first + parameter.numel(), high)
            held = (begin - first, end - begin, begin - low) if begin < end else (0, 0, 0)
            spans.append(Span(parameter, *held))
        yield Partition(index, master, spans)


class _Wrapper(NamedTuple):
    partitions: Callable[[Any], Iterator[Partition]] | None  # None if it keeps parameters apart
    has_gradients: Callable[[Any], bool] | None  # None if only the engine knows


# By the class of `engine.optimizer`. Its subclasses keep their state elsewhere.
WRAPPERS = {
    "DeepSpeedZeroOptimizer_Stage3": _Wrapper(
        _zero_3, lambda it: it.micro_step_id > 0 or it._epilogue_ran_this_backward
    ),
    "DeepSpeedZeroOptimizer": _Wrapper(
        lambda it: _joined(
            it.bit16_groups,
            it.bit16_groups_flat,
            it.single_partition_of_fp32_groups,
            dist.get_rank(it.dp_process_group),
        ),
        lambda it: it.micro_step_id >= 0,
    ),
    "BF16_Optimizer": _Wrapper(
        lambda it: _joined(
            it.bf16_groups, it.bf16_groups_flat, it.fp32_groups_flat_partition, it.dp_rank
        ),
        lambda it: any(map(any, it.fp32_groups_has_gradients)),
    ),
    "FP16_Optimizer": _Wrapper(
        lambda it: _joined(it.fp16_groups, it.fp16_groups_flat, it.fp32_groups_flat, 0), None
    ),
    "FP16_UnfusedOptimizer": _Wrapper(None, None),
}
_UNWRAPPED = _Wrapper(None, None)


def is_a(value: object, name: str) -> bool:
    return any(base.__name__ == name for base in type(value).__mro__)


def is_wrapped(engine: Any) -> bool:
    """Whether its optimizer trains copies of the weights."""
    return is_a(engine.optimizer, "DeepSpeedOptimizer")


def _wrapper_of(engine: Any) -> _Wrapper:
    return WRAPPERS.get(type(engine.optimizer).__name__, _UNWRAPPED)


def is_flat(engine: Any) -> bool:
    return _wrapper_of(engine).partitions is not None


def inner_optimizer(engine: Any) -> Any:
    """None if the engine only evaluates."""
    if engine.basic_optimizer is None:
        return None
    return engine.optimizer.optimizer if is_wrapped(engine) else engine.optimizer


def partitions_of(engine: Any) -> list[Partition]:
    find = _wrapper_of(engine).partitions
    return list(find(engine.optimizer)) if find else []


class Master(NamedTuple):
    """What this rank has of a parameter's master weight, and the same elements of the weight."""

    parameter: Any
    array: torch.Tensor | FlatRange
    values: torch.Tensor
    weight: torch.Tensor


def masters_of(engine: Any) -> Iterator[Master]:
    """Those that are copies. Under ZeRO-3, fp32 weights are their own masters."""
    for _, master, spans in partitions_of(engine):
        own = getattr(spans[0].parameter, "ds_tensor", None)
        if own is None or own.data_ptr() != master.data_ptr():
            for span in spans:
                held = span.of(master)
                yield Master(span.parameter, held, held.values, span.of_weight())
    if is_wrapped(engine) and not is_flat(engine):
        for group in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
            for parameter, master in zip(*group, strict=True):
                yield Master(parameter, master, master.detach(), parameter.detach())


def is_accumulating(engine: Any) -> bool:
    """Whether it has gradients that no update has used yet."""
    if inner_optimizer(engine) is None:
        return False
    declared = engine._is_gradient_accumulation_boundary  # as Accelerate does
    counts = getattr(engine, "managed_gradient_accumulation", lambda: True)() and declared is None
    if counts and engine.micro_steps % engine.gradient_accumulation_steps():
        return True
    if has_gradients := _wrapper_of(engine).has_gradients:
        return has_gradients(engine.optimizer)
    return not counts and any(parameter.grad is not None for parameter in engine.parameters())
