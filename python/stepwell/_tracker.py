"""Keeps the library's list of tensors in step with a run's objects."""

import sys
from collections.abc import Iterable

from . import _core, _shares
from ._boxes import Row
from ._errors import InvalidError
from ._kinds import KINDS, adopt, frameworks_kind
from ._memory import LIBRARIES, Rows, collector_paused
from ._objects import RESIZE_RULES, Context, GlobalGenerators, PerRank, Source, Tracked, Watch
from ._optimizer_steps import watch_optimizers
from ._overlap import Overlap
from ._plain_objects import Container
from ._stored import OWN_NAMES, SKELETON, Plan, Stored
from ._subsets import Held, settle_restore
from ._unchanged import UnchangedWeights

GENERATORS = "@rng"
_WITHOUT_A_ROW = {"tensorflow", "flax", "transformers", "lightning", "pytorch_lightning"}
_FRAMEWORKS = {*LIBRARIES, *KINDS, *_WITHOUT_A_ROW}


def check_name(name: str) -> None:
    if not name or "/" in name or name.startswith("@"):
        raise InvalidError(f"{name!r} cannot name an object; leave out '/' and a leading '@'")


def in_order(objects: Iterable[Tracked]) -> list[Tracked]:
    return sorted(objects, key=lambda tracked: (tracked.order, tracked.name))


def plan_object(plan: Plan, tracked: Tracked, rank: int | None, context: Context) -> None:
    for member in tracked.members():
        _plan_member(_shares.plan_for(plan, member, context), member, rank, context)


def _plan_member(plan: Plan, tracked: Tracked, rank: int | None, context: Context) -> None:
    document = plan.stored.document(tracked.name, rank)
    if rank is not None:  # other ranks' arrays may have other names
        own = plan.stored.named(rank)
        plan.unwanted += (
            name
            for name in plan.stored.names_of(tracked.name)
            if name not in own and name not in plan.stored.named(None)
        )
    if document is None and not tracked.has_fixed_keys():
        plan.differences.append(f"'{tracked.name}' is not in the checkpoint")
    elif document is None:
        tracked.plan_in_place(plan, None, rank, context)
    elif tracked.needs_same_class and document["kind"] != tracked.kind():
        plan.differences.append(
            f"'{tracked.name}' is {tracked.kind()} here and {document['kind']} in the checkpoint"
        )
    else:
        tracked.plan(plan, document["state"], rank, context)


def _resize_warning(name: str, rule: str, saved: int, ranks: int) -> str:
    least, most = min(saved, ranks), max(saved, ranks) - 1
    those = f"rank {most}" if least == most else f"ranks {least}-{most}"
    effect = {
        "reset": "every rank's is back at its start",
        "copy_first": "every rank gets rank 0's",
        "keep_own": f"that of {those} is {'dropped' if saved > ranks else 'left at its start'}",
    }
    return (
        f"'{name}' was saved by each of {saved} ranks and this job has {ranks}, so {effect[rule]} "
        f"(on_resize='{rule}'). If it is a place in the data, samples are lost or repeated; "
        "stepwell.Batches holds at any rank count, as stepwell.Streams does for streaming data"
    )


class Tracker:
    def __init__(self, group: _core.Group, allow_change: bool) -> None:
        self.objects: dict[str, Tracked] = {}
        self.may_restore = True
        self.compares_all = False
        self.sources: dict[int, list[Source | None]] = {}  # as the restore's Context had them
        self._group = group
        self._allow_change = allow_change
        self._core: _core.Run
        self._tracked: list[Row] = []
        self._held: Rows | None = None
        self._plan: Plan | None = None
        self._overlap: Overlap | None = None
        self._unchanged = UnchangedWeights()
        self._watches: list[Watch] = []
        # Those whose state has yet to be seen after a step, and how they were named.
        self._unseen: list[Tracked] = []
        self._first_step = 0
        self._first_context: Context | None = None

    def add_generators(self) -> None:
        self.objects[GENERATORS] = adopt(GENERATORS, PerRank(GlobalGenerators()))
        self.objects[GENERATORS].warns_of_resize = False

    def members(self) -> list[Tracked]:
        return [member for tracked in self.objects.values() for member in tracked.members()]

    def versions(self) -> dict[str, str]:
        """By what is tracked and not by what is imported, as one rank may import more."""
        used = {"numpy"}
        for tracked in self.members():
            modules = (base.__module__.partition(".")[0] for base in type(tracked.value).__mro__)
            # Stages need not all be built with the same frameworks.
            used.update(set(modules).intersection(LIBRARIES if tracked.how.subset else _FRAMEWORKS))
            used.update(tracked.packages)
        versions = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in used}
        return versions | {"Python": sys.version.split()[0]}

    @collector_paused()
    def start(self, core: _core.Run, overlap: bool) -> None:
        self._core = core
        if overlap:
            values = (tracked.value for tracked in self.members())
            self._overlap = Overlap(values, core)
        for name, tracked in self.objects.items():  # a dict may have got its pytrees since `track`
            if type(tracked) is Container and (kind := frameworks_kind(name, tracked.value)):
                self.objects[name] = kind(name, tracked.value, tracked.how)
        for tracked in self.objects.values():
            weights = tracked.name == "model" if "model" in self.objects else tracked.holds_weights
            tracked.how = tracked.how._replace(in_model=weights and tracked.how.on_resize is None)
        core.set_callbacks(self._before_save, self._before_restore)
        self._track(self._check_start())
        self._first_step = core.start()
        for tracked in in_order(self.objects.values()):
            if isinstance(tracked, Held):
                tracked.check_ties(self._group)
        if self._plan:
            self._plan.finish()
        self._plan = self._held = None
        self._unseen = in_order(self.objects.values())
        self._watches = [*filter(None, (one.watch(self._first_step) for one in self.members()))]
        if self._group.rank == 0:
            self._watches += watch_optimizers(self._unseen, self._first_step)

    def _check_start(self) -> Rows:
        """Returns what the ranks compare before the first step."""
        for tracked in self.members():
            frameworks_kind(tracked.name, tracked.value)  # one may have taken it over since
        context = self._context()
        memory = self._describe(self.objects.values(), context)
        for tracked in in_order(self.objects.values()):
            tracked.check(memory, context)
        if self._overlap:
            self._overlap.mark(memory)
        if context.ranks > 1:  # of a per-rank object, they share only its name and its rule
            memory.rows = [r for r in memory.rows if r[5].on_resize is None or SKELETON in r[0]]
        return memory

    def before_steps(self) -> None:
        for tracked in self.members() if self._core.step() == self._first_step else ():
            tracked.before_steps()

    def release(self) -> None:
        """After a step or a save. Replaced tensors can be freed, and state that a checkpoint cannot
        hold is refused as soon as it is there."""
        self._held = None
        for watch in self._watches:
            watch.look(self._core.step(), saving=False)
        if self._unseen and (begun := self._take_begun()):
            self._first_context = self._first_context or self._context()
            with collector_paused():
                self._watch(self._describe(begun, self._first_context))

    def _take_begun(self) -> list[Tracked]:
        if not self._unseen or self._core.step() == self._first_step:
            return []
        begun = [tracked for tracked in self._unseen if tracked.has_begun()]
        self._unseen = [tracked for tracked in self._unseen if tracked not in begun]
        return begun

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()
        for tracked in self.objects.values():
            tracked.close()

    def _describe(self, objects: Iterable[Tracked], context: Context) -> Rows:
        memory = Rows()
        memory.compares_all = self.compares_all
        for tracked in in_order(objects):
            tracked.describe(memory, context)
        return memory

    def _watch(self, memory: Rows) -> None:
        weights = (tracked for tracked in self.objects.values() if tracked.how.in_model)
        # One stage of several may well be frozen.
        if (
            self._group.rank == 0
            and any(row[5].in_model and not row[5].subset for row in memory.rows)
            and not all(tracked.is_frozen() for tracked in weights)
        ):
            self._unchanged.look(memory.rows, self._core.step())

    def _context(self) -> Context:
        values = {name: one.value for name, one in self.objects.items() if one.members()}
        return Context(self._group.rank, self._group.size, values, not self.may_restore)

    def _track(self, memory: Rows) -> None:
        self._held = memory
        self._core.set_stream(memory.stream)
        if memory.rows != self._tracked:
            self._core.track(memory.rows)
            self._tracked = memory.rows
        # Equal rows that stayed would soon set off a full collection.
        memory.rows = self._tracked

    @collector_paused()
    def _before_save(self) -> None:
        memory = self._describe(self.objects.values(), self._context())
        self._take_begun()
        self._watch(memory)
        for watch in self._watches:
            watch.look(self._core.step(), saving=True)
        if self._overlap:
            self._overlap.mark(memory)
        self._track(memory)

    @collector_paused()
    def _before_restore(
        self, tensors: "list[_core.TensorInfo]", ranks: int, model_only: bool, read: "_core.Read"
    ) -> tuple[list[str], list[str]]:
        if not self.may_restore:
            raise InvalidError(
                "there is a checkpoint to go on from, and loading it now would undo the training "
                "so far; call run.restore() before the first step, or use another location"
            )
        stored, context = Stored(tensors, ranks, read, self._group.rank), self._context()
        plan = self._plan = Plan(stored, self._allow_change, model_only)
        for name in [tensor[0] for tensor in tensors if "@" in tensor[0]]:
            if OWN_NAMES in name or name.startswith(GENERATORS):
                owner = name.partition("/")[0]
                if owner in self.objects or owner == GENERATORS:
                    plan.unwanted.append(name)
        for tracked in in_order(self.objects.values()):
            if model_only:
                for member in tracked.members() if tracked.how.in_model else ():
                    member.plan_start(_shares.plan_for(plan, member, context), context)
            elif tracked.how.on_resize is None:
                plan_object(plan, tracked, None, context)
            elif tracked.name != GENERATORS or stored.names_of(GENERATORS):
                self._plan_per_rank(plan, tracked, context)
        settle_restore(plan, self.objects.values(), context.rank)
        self.sources = context.sources
        self._track(plan.memory)
        return plan.unwanted, plan.differences

    def _plan_per_rank(self, plan: Plan, tracked: Tracked, context: Context) -> None:
        rule, saved = tracked.how.on_resize or 0, plan.stored.ranks
        source = _core.source_rank(tracked.name, rule, context.rank, context.ranks, saved)
        if saved != context.ranks and context.rank == 0 and tracked.warns_of_resize:
            warning = _resize_warning(tracked.name, RESIZE_RULES[rule], saved, context.ranks)
            plan.loads.append(lambda: _core.warn(warning))
        if source is None:
            plan.unwanted += plan.stored.names_of(tracked.name)
        else:
            plan_object(plan, tracked, source, context)
