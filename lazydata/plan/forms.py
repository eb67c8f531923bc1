"""Which instances can share a batch, and how each source's are collated."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.order.budget import Budget, Shapes
from lazydata.order.stage import Stage
from lazydata.order.stages.cut import Cut
from lazydata.order.stages.mix import Turns
from lazydata.order.stages.read import has_several_sources, sources_of
from lazydata.plan.build import Build, tasks_of
from lazydata.tasks.causal import Causal
from lazydata.tasks.chat.chat import Chat
from lazydata.tasks.layout import Layout


class Form(NamedTuple):
    """How the items of one source are collated."""

    layout: Layout | None
    """The layout of the source's task, or None if the source gives rows."""
    task: str | None = None
    """What a batch says under "task", where tasks take turns."""
    runs_on: bool = False
    """Whether attention runs on through the source's sequences, although they share batches with isolated ones."""

    def tokens(self, items: pa.RecordBatch) -> NDArray[np.int64]:
        """Return the number of tokens of each item before padding. Rows have none."""
        return self.layout.tokens(items) if self.layout else np.zeros(len(items), np.int64)

    def shapes(self, items: pa.RecordBatch) -> Shapes:
        if self.layout is None:
            raise LazyDataError("the task that made these instances is no longer there")
        return Shapes(self.task, self.layout.rows, self.layout.widths(items))

    def under(self, budget: Budget) -> "Form":
        """Return the form that pads as `budget` asks."""
        if self.layout is None or not budget.needs_tokens:
            return self
        layout = self.layout.to_longest() if budget.tokens else self.layout
        return self._replace(layout=replace(layout, multiple=budget.multiple))


def kind_of(plan: Stage) -> Hashable:
    """Return a value that is equal for streams whose instances are alike, and so can share a batch.

    Those are streams of rows, or streams of one task with the same tokenizer and switches.
    """
    if isinstance(plan, Turns):
        return object()
    return frozenset(map(_kind_of_build, _builds(plan))) or None


def _kind_of_build(build: Build) -> Hashable:
    options = build.task.describe()
    switches = tuple(name for name, value in options.items() if value is True)
    layout = _widen_layout(build.task.layout, [Layout()])
    return type(build.task), str(options.get("tokenizer")), frozenset(build.keep), switches, layout


def decoder_kind_of(plan: Stage) -> Hashable:
    """Return a value that is equal for streams of packed chat or plain text that can share a batch, or else None."""
    builds = _builds(plan)
    if isinstance(plan, Turns) or not all(isinstance(build.task, Causal) or _packs_chat(build) for build in builds):
        return None
    kinds = {(build.task.describe()["tokenizer"], frozenset(build.keep), build.task.layout.length) for build in builds}
    return kinds.pop() if len(kinds) == 1 else None


def has_chat_and_text(plans: Iterable[Stage]) -> bool:
    builds = [build for plan in plans for build in _builds(plan)]
    return any(map(_packs_chat, builds)) and any(isinstance(build.task, Causal) for build in builds)


def require_one_shift(plans: Mapping[str, Stage]) -> None:
    """Refuse streams of which only some have shifted labels, since a loop can be right for only one kind."""
    by_shift = {
        task.layout.shifted: name
        for name, plan in plans.items()
        for task in tasks_of(plan)
        if isinstance(task, Causal | Chat)
    }
    if len(by_shift) > 1:
        raise LazyDataError(
            f"the labels of {by_shift[True]!r} are shifted and those of {by_shift[False]!r} are not; "
            "give both tasks the same shift="
        )


def _packs_chat(build: Build) -> bool:
    return isinstance(build.task, Chat) and build.task.layout.isolate


def _builds(plan: Stage) -> list[Build]:
    return [stage for _, stage in plan.walk() if isinstance(stage, Build)]


def forms_of(plan: Stage, task: str | None = None) -> list[Form]:
    """Return the form of each source, by its number."""
    if isinstance(plan, Turns):
        names = {name: name if task is None else f"{task}/{name}" for name in plan.branches}
        return [form for name, branch in plan.branches.items() for form in forms_of(branch, names[name])]
    layouts = [source_task.layout for source_task in tasks_of(plan)]
    if not has_chat_and_text([plan]):
        return [Form(_widen_layout(layouts[0], layouts) if layouts else None, task)] * len(sources_of(plan))
    shared = replace(layouts[0], labels=True, isolate=True, running_positions=False)
    return [Form(shared, task, runs_on) for runs_on in _runs_on(plan)]


def _runs_on(stage: Stage) -> list[bool]:
    """Return for each source whether its task lets attention run on through a sequence."""
    if isinstance(stage, Build):
        return [not stage.task.layout.isolate] * len(sources_of(stage))
    return [runs_on for below in stage.inputs().values() for runs_on in _runs_on(below)] or [False]


def require_traceable_tokens(plan: Stage) -> None:
    """Refuse to tell the source of each token where a task rewrites sequences that have several."""
    for _, stage in plan.walk():
        if isinstance(stage, Cut) and has_several_sources(stage) and any(t.layout.corruption for t in tasks_of(stage)):
            raise LazyDataError("source_ids cannot follow ld.Spans on mixed rows; build each source, and then mix them")


def require_instances(budget: Budget, forms: list[Form]) -> None:
    """Refuse a budget that counts tokens, if the stream gives rows."""
    if budget.needs_tokens and forms[0].layout is None:
        raise LazyDataError("max_tokens and pad_to_multiple_of count tokens, which rows lack; call .build(task) first")


def _widen_layout(layout: Layout, layouts: list[Layout]) -> Layout:
    """Return `layout` with each column padded as far as any of `layouts` pads it, or to the longest if any does so."""

    def longest(lengths: list[int | None]) -> int | None:
        return None if None in lengths else max(filter(None, lengths), default=None)

    paddings = [padding for other in layouts for padding in other.others]
    others = tuple(
        replace(padding, length=longest([other.length for other in paddings if other.column == padding.column]))
        for padding in layout.others
    )
    return replace(layout, length=longest([other.length for other in layouts]), others=others)
