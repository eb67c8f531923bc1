"""Which instances can share a batch, and how each source's are collated."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.order.budget import Budget, Shapes
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Turns
from lazydata.order.stages.read import sources_of
from lazydata.plan.build import Build, tasks_of
from lazydata.tasks.layout import Layout


class Form(NamedTuple):
    """How the items of one source are collated."""

    layout: Layout | None
    """The layout of the source's task, or None if the source gives rows."""
    task: str | None = None
    """What a batch says under "task", where tasks take turns."""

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
    """Return a value that is equal for streams that can share a batch.

    Those are streams of rows, or streams of one task with the same tokenizer and switches.
    """
    if isinstance(plan, Turns):
        return object()
    for _, stage in plan.walk():
        if isinstance(stage, Build):
            options = stage.task.describe()
            switches = tuple(name for name, value in options.items() if value is True)
            layout = _widen_layout(stage.task.layout, [Layout()])
            return type(stage.task), str(options.get("tokenizer")), frozenset(stage.keep), switches, layout
    return None


def forms_of(plan: Stage, task: str | None = None) -> list[Form]:
    """Return the form of each source, by its number."""
    if isinstance(plan, Turns):
        names = {name: name if task is None else f"{task}/{name}" for name in plan.branches}
        return [form for name, branch in plan.branches.items() for form in forms_of(branch, names[name])]
    layouts = [source_task.layout for source_task in tasks_of(plan)]
    return [Form(_widen_layout(layouts[0], layouts) if layouts else None, task)] * len(sources_of(plan))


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
