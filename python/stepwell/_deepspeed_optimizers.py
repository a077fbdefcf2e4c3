"""The optimizer in a DeepSpeed engine, saved as a plain one of the whole model would be."""

from typing import Any

import torch

from . import _torch_arrays, _tree
from ._boxes import How, Row
from ._deepspeed_partitions import Partition, inner_optimizer, is_a, partitions_of
from ._errors import UnsupportedError
from ._memory import Rows
from ._objects import Context, Tracked
from ._stored import Plan
from ._torch_groups import _differing
from ._torch_optimizers import Optimizer, _entries, _is_usual, compare_groups, settings_for

_MEMBERS = ("params", "param_names")


class WholeOptimizer(Optimizer):
    """Without ZeRO, where each rank has the state of whole parameters."""

    def __init__(self, name: str, engine: Any, how: How) -> None:
        super().__init__(name, inner_optimizer(engine), how)
        self._engine = engine

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        self._in_any_group = _frozen_names(self._engine, context)
        super().plan(plan, saved, rank, context)


class FlatOptimizer(Tracked):
    """One that is given flat partitions. A tensor of a partition's shape is cut into its
    parameters' ranges, and each of them gets the rest, such as the count of steps."""

    def __init__(self, name: str, engine: Any, how: How) -> None:
        super().__init__(name, inner_optimizer(engine), how)
        self._engine = engine

    def notes(self, split: _tree.Split, rows: list[Row]) -> dict[str, Any]:
        return {}  # a plain optimizer must not get one count for all parameters

    def _groups(self, partitions: list[Partition], context: Context) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in self.value.param_groups]
        for group, _, spans in partitions:
            groups[group] += (context.tensor_names[id(span.parameter)] for span in spans)
        return groups

    def state(self, context: Context) -> Any:
        partitions, live = partitions_of(self._engine), self.value.state
        masters = {id(partition.master) for partition in partitions}
        odd = [key for key, own in live.items() if id(key) not in masters and not _is_replaced(key)]
        state: dict[str, Any] = {}
        for _, master, spans in partitions:
            for key, item in live.get(master, {}).items():
                is_cut = torch.is_tensor(item) and item.shape == master.shape
                if not is_cut and not _is_scalar(item):
                    odd.append(key)
                for span in spans:
                    own = state.setdefault(context.tensor_names[id(span.parameter)], {})
                    own[key] = span.of(item) if is_cut else item
        if odd:
            raise UnsupportedError(
                f"{self.kind()} keeps {odd[0]!r:.40} of DeepSpeed's flat partitions, which is not "
                "element-wise; use an optimizer such as AdamW, or DeepSpeed's own checkpoints"
            )
        groups = zip(self.value.param_groups, self._groups(partitions, context), strict=True)
        return {"state": state, "param_groups": [own | {"params": names} for own, names in groups]}

    def plan(self, plan: Plan, saved: Any, rank: int | None, context: Context) -> None:
        if not _is_usual(saved):
            plan.differences.append(f"'{self.name}' was not saved by its parameters")
            return
        partitions, prefix = partitions_of(self._engine), f"{self.prefix}state."
        entries = dict(_entries(saved["state"]))
        cut = self._element_wise(plan, entries)
        shared = {
            name: {key: item for key, item in own.items() if key not in cut}
            for name, own in entries.items()
        }
        rest = {"state": shared, "param_groups": saved["param_groups"]}
        memory = Rows()
        join = plan.stored.anew(memory, rest, self.name, None, self.how)
        plan.stored.read(memory.rows, 0)
        plan.unwanted += (row[0] for row in memory.rows)
        rest = join()
        own, frozen = self._groups(partitions, context), _frozen_names(self._engine, context)
        compare_groups(plan, self, own, rest["param_groups"], frozen, context)

        states, targets = [], {}
        for _, master, spans in partitions:
            named = {context.tensor_names[id(span.parameter)]: span for span in spans}
            states.append(state := self._common(plan, list(named), rest["state"]))
            for name, span in named.items():
                # In the saved order, since that of a set differs between processes.
                for key in filter(cut.__contains__, entries.get(name, {})):
                    if key not in state:
                        state[key] = self._tensor_for(plan, f"{prefix}{name}.{key}", master, key)
                    targets[f"{prefix}{name}.{key}"] = span.of(state[key])
        plan.loads.append(plan.memory.fill(dict(sorted(targets.items())), self.how))
        # Between steps, all of ZeRO-3's groups seem empty.
        settings = settings_for(self.value.param_groups, own, rest["param_groups"])
        plan.loads.append(lambda: self._load(partitions, states, settings))

    def _element_wise(self, plan: Plan, entries: dict[str, Any]) -> set[str]:
        """The keys whose tensors have the shapes of the weights."""
        stored, fits = plan.stored.named(None), {"step": False}
        for name, own in entries.items():
            for key in own:
                tensor, weight = stored.get(f"{self.prefix}state.{name}.{key}"), stored.get(name)
                like = tensor is not None and (weight is None or weight[2] == tensor[2])
                fits[key] = fits.get(key, True) and like
        return {key for key in fits if fits[key]}

    def _common(self, plan: Plan, names: list[str], shared: dict[str, Any]) -> dict[str, Any]:
        """What the parameters of one partition must have had alike."""
        first = next((name for name in names if name in shared), None)
        if first is None:
            return {}
        for name in names:
            if keys := _differing(shared[first], shared[name]) if name in shared else "state":
                plan.differences.append(
                    f"'{self.name}' has '{first}' and '{name}' in one flat partition here, but "
                    f"they were saved with different {keys}"
                )
        return dict(shared[first])

    def _tensor_for(self, plan: Plan, name: str, master: torch.Tensor, key: str) -> torch.Tensor:
        dtype, own = plan.stored.named(None)[name][1], self.value.state.get(master, {}).get(key)
        if isinstance(own, torch.Tensor) and _torch_arrays.stored_type(own) == dtype:
            return own
        # Nothing is read into the padding.
        return _torch_arrays.allocate(name, dtype, tuple(master.shape), master, {}).zero_()

    def _load(self, partitions: list[Partition], states: list[Any], settings: list[Any]) -> None:
        groups, wrapper = self.value.param_groups, self._engine.optimizer
        for group, saved in zip(groups, settings, strict=True):
            group.update({key: item for key, item in saved.items() if key not in _MEMBERS})
        for (index, master, _), state in zip(partitions, states, strict=True):
            if groups[index].get("fused") or groups[index].get("capturable"):
                state |= {k: v.to(master.device) for k, v in state.items() if torch.is_tensor(v)}
            self.value.state[master] = state
        # DeepSpeed's safe_get_full_optimizer_state goes by links that a step would make.
        if hasattr(wrapper, "_hp_optimizer_states_linked"):
            wrapper._hp_optimizer_states_linked = False
            if all(states):
                wrapper._lazy_init_hp_params_optimizer_state()
        if is_a(self.value, "DeepSpeedCPUAdam") and states[0]:
            _replay_powers(self.value, int(states[0]["step"]))


def _frozen_names(engine: Any, context: Context) -> set[str]:
    """DeepSpeed drops these from the groups, except in fp32 without ZeRO."""
    frozen = (one for one in engine.parameters() if not one.requires_grad)
    return {context.tensor_names.get(id(one), "") for one in frozen}


def _is_replaced(key: object) -> bool:
    """State of the model's own parameters, from before they were flattened, is never used."""
    return isinstance(key, torch.nn.Parameter)


def _is_scalar(item: Any) -> bool:
    return item.numel() == 1 if torch.is_tensor(item) else not isinstance(item, dict | list | tuple)


def _replay_powers(optimizer: Any, steps: int) -> None:
    """DeepSpeedCPUAdam multiplies up the powers of its betas in C++. If it met a later step first,
    it would compute them in one go, with other last bits."""
    unused = [torch.zeros(1, device="cpu") for _ in range(4)]
    betas = [group["betas"] for group in optimizer.param_groups]
    for step in range(1, steps + 1):
        for pair in betas if len(set(map(tuple, betas))) > 1 else betas[:1]:
            optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0, *pair, 1, 0, True, *unused)
