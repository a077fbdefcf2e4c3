"""Fills a new run's objects from a DCP folder or a Trainer's checkpoint-N."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _core, _trainer_files
from ._errors import InvalidError, MismatchError, UnsupportedError
from ._import_files import Tree
from ._import_folders import open_folder
from ._import_match import Parts, Place, dotted, shaped_like
from ._import_stored import Foreign, values_of
from ._import_torch import Findings, SavedOptimizer, Weights, is_optimizer, shown
from ._objects import Generator, Source, Tracked
from ._options import Import
from ._plain_objects import Array, Container, Position
from ._reading import Reader
from ._stored import Plan
from ._torch_groups import Scheduler, _regrouped, optimizer_of
from ._torch_objects import Module
from ._torch_optimizers import Optimizer, unwrapped
from ._tracker import GENERATORS, Tracker, in_order

_PLAIN_KINDS = (Scheduler, Array, Container, Position, Generator)
_RANK_KEY = re.compile(r"(dp_)?rank_?(\d+)")


class Importer:
    """Nothing is loaded until all has been found to fit."""

    def __init__(
        self, source: Import, tracker: Tracker, group: _core.Group, options: Mapping[str, object]
    ) -> None:
        path = os.fsdecode(source.path)
        if not tracker.may_restore:
            raise InvalidError(
                f"importing {path} now would undo the training so far; call run.restore() before "
                "the first step"
            )
        self._source, self._group = source, group
        self._allow_change = bool(options["allow_change"])
        self._members = in_order(tracker.members())
        self._context = tracker._context()
        self._folder = open_folder(path)
        self._parts = Parts(self._folder.tree)
        self._findings = Findings()
        self._loads: list[Callable[[], object]] = []
        self._names: dict[int, list[str]] = {}  # those that a parameter may have in the folder
        self._optimizers: dict[Place, SavedOptimizer] = {}
        self._sources: dict[int, Callable[[Any], list[Source | None]]] = {}  # by an optimizer's id
        self._places: dict[str, Place] = {}  # a Subset's members share one
        self._for_other_ranks: list[tuple[str, str]] = []  # as stored, and as in the folder
        self._step = 0
        self._step_place: Place | None = None

    def load(self) -> int:
        """Returns the step."""
        folder, findings = self._folder, self._findings
        if self._group.rank == 0:
            pickles = ", ".join(dict.fromkeys(folder.pickles)) or "nothing"
            _core.warn(
                f"importing {folder.path} unpickles {pickles}, with weights_only or as strictly: "
                "no code in them is run"
            )
        self._step = self._find_step()
        for tracked in self._members:
            self._plan(tracked)
        self._find_unused()
        if findings.differences and not self._allow_change:
            raise MismatchError(
                f"{folder.path} does not fit this job:\n  "
                + "\n  ".join(findings.differences[:30])
                + "\nPass allow_change=True to import what does fit."
            )
        findings.warnings += (f"not imported, as allowed: {one}" for one in findings.differences)
        for warning in findings.warnings if self._group.rank == 0 else ():
            _core.warn(warning)
        for load in self._loads:
            load()
        return self._step

    def report(self, location: bytes) -> None:
        """Once the checkpoint is there. Only that shows what the other ranks of a Subset hold."""
        if self._group.rank != 0:
            return
        if self._for_other_ranks:
            with Reader(os.fsdecode(location)).latest() as first:
                held = first._stored().named(None)
            if lost := {key: 0 for name, key in self._for_other_ranks if name not in held}:
                _core.warn(f"not imported, as no rank holds them: {shown(lost)}")
        _core.warn(f"imported {self._folder.path} as step {self._step}; it is no longer needed")

    def _find_step(self) -> int:
        given, state = self._source.step, self._folder.trainer_state
        if state is not None and given not in (None, state["global_step"]):
            raise InvalidError(
                f"{self._folder.path} is of step {state['global_step']}, so leave step={given} out"
            )
        place = self._parts.named("step", "global_step")
        step: Any = state["global_step"] if state else given
        if step is None:
            step = place and values_of(self._parts.nodes[place])
            step = step.item() if isinstance(step, torch.Tensor) and step.numel() == 1 else step
        if not hasattr(step, "__index__"):
            raise InvalidError(
                f"{self._folder.path} has no one 'step' or 'global_step'; say how many steps it "
                "has done, as in stepwell.Import(path, step=1000)"
            )
        self._step_place = place
        if (first := int(self._group.broadcast(str(int(step))))) != step:
            raise MismatchError(f"rank 0 imports step {first}, and this rank step {step}")
        return int(step)

    def _plan(self, tracked: Tracked) -> None:
        if tracked.name == GENERATORS:
            self._plan_generators()
        elif _trainer_files.is_progress(tracked):
            self._plan_progress(tracked)
        elif type(tracked) is Module:
            self._plan_module(tracked)
        elif isinstance(tracked, Optimizer):
            self._plan_optimizer(tracked)
        elif type(tracked) is Tracked or isinstance(tracked, _PLAIN_KINDS):
            self._plan_other(tracked)
        elif tracked.holds_weights:
            raise UnsupportedError(
                f"'{tracked.name}' is a {type(tracked.value).__name__}, which an import cannot "
                "fill. It fills PyTorch's modules and optimizers, plain or under DDP or FSDP2; a "
                "job with DeepSpeed can then resume that run"
            )
        else:
            self._missing(tracked, f"a {tracked.kind()} is not imported")

    def _take(self, tracked: Tracked, state: Any, kept: set[str] | None = None) -> None:
        stored = Foreign(tracked, state, kept or ())
        plan = Plan(stored, self._allow_change)
        tracked.plan(
            plan, stored.document(tracked.name, None)["state"], stored.holder, self._context
        )
        there = [stored.named(stored.holder).get(row[0]) for row in plan.memory.rows]
        # Modules and optimizers have been compared by name already.
        expected = [] if isinstance(tracked, Module | Optimizer) else list(stored.named(None))
        expected = [name for name in expected if name not in plan.memory.distributed]
        rows, differences = _core.fit(plan.memory.rows, there, expected, plan.differences)
        self._findings.differences += differences.split("\n  ") if differences else ()
        self._loads += functools.partial(stored.read, rows, 0), plan.finish

    def _missing(self, tracked: Tracked, why: str = "the folder has nothing for it") -> None:
        if isinstance(tracked, Module | Optimizer | Scheduler) or tracked.name == "model":
            self._findings.differences.append(f"'{tracked.name}' is tracked, and {why}")
            return
        advice = "; set its position before the restore" * isinstance(tracked, Position)
        self._findings.warnings.append(f"'{tracked.name}' stays as it is, as {why}{advice}")

    def _find(self, tracked: Tracked, score: Callable[[Tree], float]) -> Place | None:
        if tracked.name in self._places:
            return self._places[tracked.name]
        others = {one.name for one in self._members} - {tracked.name}
        found = self._parts.best(tracked.name, others, score)
        if len(found) > 1:
            raise InvalidError(
                f"'{tracked.name}' may be any of {shown(map(dotted, found))} in the folder; "
                "track each object under the name that it has there"
            )
        if not found:
            self._missing(tracked)
            return None
        return self._places.setdefault(tracked.name, found[0])

    def _plan_module(self, tracked: Module) -> None:
        weights = Weights(tracked.name, tracked.value, tracked.state(self._context))
        for key, one in weights.own.items():
            self._names.setdefault(id(one), []).extend([f"{tracked.name}.{key}", key])
        if not weights.own:
            return
        of_trainer = self._folder.trainer_state is not None and tracked.name == "model"
        if of_trainer and ("model",) in self._parts.nodes:
            self._places["model"] = ("model",)
        if (place := self._find(tracked, lambda node: len(weights.found_in(node)))) is None:
            return
        node = self._parts.nodes[place]
        # Other values may lie beside a model's keys, where those are not in a dict of their own.
        alone = bool(place) and not any(isinstance(one, dict) for one in node.values())
        found = weights.found_in(node)
        extra = [key for key in node if key not in found and (alone or "." in key)]
        self._parts.used.update((*place, key) for key in [*found, *extra])
        if extra and of_trainer and (loaded := weights.loaded_by_transformers(self._folder.path)):
            node = loaded
            extra = [key for key in node if key not in weights.own]
        if tracked.how.subset:
            self._for_other_ranks += ((tracked.prefix + key, key) for key in extra)
        elif extra:
            self._findings.differences.append(f"'{tracked.name}' has {shown(extra)} only there")
        self._take(tracked, *weights.state_from(node, self._findings))

    def _plan_optimizer(self, tracked: Optimizer) -> None:
        parameters = tracked._parameters(self._context)
        names = [self._names.get(id(one), []) for one in parameters.values()]

        def saved_at(node: Tree) -> SavedOptimizer:
            place = next(place for place, one in self._parts.nodes.items() if one is node)
            if place not in self._optimizers:
                self._optimizers[place] = SavedOptimizer(node)
            return self._optimizers[place]

        def score(node: Tree) -> int:
            if not is_optimizer(node):
                return 0
            saved = saved_at(node)
            return 1 + sum(key in saved.unused for key in saved.keys_for(names))

        if (place := self._find(tracked, score)) is None:
            return
        saved = saved_at(self._parts.nodes[place])
        keys = saved.keys_for(names)
        state = saved.state_for(tracked.name, tracked.value, parameters, keys, self._findings)
        if state is not None:
            find = functools.partial(saved.sources, state["param_groups"], keys)
            self._sources[id(unwrapped(tracked.value))] = find
            self._take(tracked, state)
            self._check_step(tracked, state["state"])

    def _check_step(self, tracked: Tracked, states: Tree) -> None:
        """A script may have saved the number of its last step, and not how many are done."""
        if self._source.step is not None or self._folder.trainer_state is not None:
            return
        count = values_of(next((s.get("step") for s in states.values() if type(s) is dict), None))
        if count is not None and int(count) != self._step:
            self._findings.warnings.append(
                f"the folder says step {self._step}, and '{tracked.name}' has done {int(count)}; "
                "if that is how many are done, import into a new run with step="
            )

    def _plan_other(self, tracked: Tracked) -> None:
        own = tracked.state(self._context)
        keys = {str(key) for key in own} if isinstance(own, Mapping) else set()
        whole = self._places.get(tracked.name) or self._parts.named(tracked.name)
        if type(tracked) is Tracked and isinstance(own, Mapping) and not (own or whole):
            return  # such as a disabled GradScaler

        def score(node: Tree) -> bool:
            if isinstance(tracked, Scheduler) and "last_epoch" in keys:
                return "last_epoch" in node
            return bool(keys) and keys <= node.keys() and not is_optimizer(node)

        if (place := whole or self._find(tracked, score)) is None:
            return
        node = self._parts.nodes[place]
        if whole or isinstance(tracked, Scheduler):
            self._places[tracked.name] = place
            self._parts.used.add(place)
        else:  # some values among others
            node = {key: node[key] for key in keys}
            self._parts.used.update((*place, key) for key in keys)
        if tracked.how.on_resize is not None and (node := self._own_of(tracked.name, node)) is None:
            return
        lacking: list[str] = []
        state = shaped_like(own, node, tracked.name, lacking)
        if lacking:
            kind = (
                self._findings.differences if tracked.name == "model" else self._findings.warnings
            )
            kind.append(f"the folder has nothing for {shown(lacking)}")
        if isinstance(tracked, Scheduler):
            state = self._regroup(tracked, own, values_of(state))
        self._take(tracked, state)

    def _regroup(self, tracked: Tracked, own: Any, state: Any) -> Any:
        """A scheduler's values for each group go where the optimizer's settings have gone."""
        find = self._sources.get(id(optimizer_of(tracked.value)))
        if not find or not isinstance(state, dict):
            return state
        sources = find((state.get("_schedulers") or [state])[0].get("base_lrs"))
        if all(one == ("", index, len(sources)) for index, one in enumerate(sources)):
            return state
        return _regrouped(own, [state] * len(sources), sources, "state")

    def _own_of(self, name: str, node: Any) -> Any:
        """This rank's, of what each rank has its own of. None if there is none."""
        rank, ranks = self._group.rank, self._group.size
        keys = [_RANK_KEY.fullmatch(str(key)) for key in node] if isinstance(node, dict) else []
        by_rank = {int(key[2]): node[key[0]] for key in keys if key}
        if not by_rank:
            if ranks > 1:
                self._findings.warnings.append(
                    f"the folder has one '{name}', which every rank gets"
                )
            return node
        if len(by_rank) != ranks:
            self._findings.warnings.append(
                f"the folder has the '{name}' of {len(by_rank)} ranks and this job has {ranks}; "
                "each rank takes the one of its number, if there is one"
            )
        return by_rank.get(rank)

    def _plan_generators(self) -> None:
        place = self._parts.named("rng")
        node = self._parts.nodes[place] if place else None
        if not isinstance(node, dict) or not _trainer_files.are_generators(node.get("rank_0")):
            self._findings.warnings.append(
                "the folder has no global random generators, so they stay as they are"
            )
            return
        self._parts.used.add(place or ())
        if own := values_of(self._own_of("rng", node)):
            self._loads.append(lambda: _trainer_files.set_generators(own))

    def _plan_progress(self, tracked: Tracked) -> None:
        folder = self._folder
        if folder.trainer_state is None:
            raise InvalidError(
                f"a Trainer goes on only from a checkpoint-N, and {folder.path} has no "
                "trainer_state.json to say where it was in its data"
            )
        if (scheduler := folder.tree.get("scheduler")) is None:
            raise MismatchError(
                f"{folder.path} has no scheduler.pt, as after save_only_model. To start from its "
                "weights at step 0, load the model with from_pretrained"
            )
        self._parts.used.add(("scheduler",))
        progress = _trainer_files.progress_of(folder.trainer_state, scheduler, folder.batch)
        self._loads.insert(0, lambda: tracked.load(progress))

    def _find_unused(self) -> None:
        subsets = {self._places.get(one.name) for one in self._members if one.how.subset}
        for place, saved in self._optimizers.items():
            if place in self._places.values():
                self._parts.used.add(place)
                lost = [key for key in saved.unused if key in saved.states]
                if lost and place not in subsets:
                    self._findings.differences.append(
                        f"'{dotted(place)}' has the state of {shown(lost)} only there"
                    )
        if self._step_place:
            self._parts.used.add(self._step_place)
        if unused := self._parts.unused() + self._folder.unread:
            self._findings.warnings.append(
                f"not imported, as nothing that is tracked takes them: {shown(unused)}"
            )
