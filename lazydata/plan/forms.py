"""Which instances can share a batch, and how each source's are collated."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Turns
from lazydata.order.stages.read import sources_of
from lazydata.plan.build import Build, tasks_of
from lazydata.tasks.layout import Layout


class Form(NamedTuple):
    layout: Layout | None
    """None for rows."""
    task: str | None = None
    """What a batch says under "task", where tasks take turns."""

    def tokens(self, items: pa.RecordBatch) -> NDArray[np.int64]:
        return self.layout.tokens(items) if self.layout else np.zeros(len(items), np.int64)


def kind_of(plan: Stage) -> Hashable:
    """Equal for streams that can share a batch: rows, or one task with the same tokenizer and switches."""
    if isinstance(plan, Turns):
        return object()
    for _, stage in plan.walk():
        if isinstance(stage, Build):
            options = stage.task.describe()
            switches = tuple(name for name, value in options.items() if value is True)
            layout = _widened(stage.task.layout, [Layout()])
            return type(stage.task), str(options.get("tokenizer")), frozenset(stage.keep), switches, layout
    return None


def forms_of(plan: Stage, task: str | None = None) -> list[Form]:
    """The form of each source, by its number."""
    if isinstance(plan, Turns):
        names = {name: name if task is None else f"{task}/{name}" for name in plan.branches}
        return [form for name, branch in plan.branches.items() for form in forms_of(branch, names[name])]
    layouts = [each.layout for each in tasks_of(plan)]
    return [Form(_widened(layouts[0], layouts) if layouts else None, task)] * len(sources_of(plan))


def _widened(layout: Layout, layouts: list[Layout]) -> Layout:
    """`layout`, padding each column as far as any of `layouts` does; to the longest in the batch if any does that."""

    def longest(lengths: list[int | None]) -> int | None:
        return None if None in lengths else max(filter(None, lengths), default=None)

    others = tuple(
        replace(own, length=longest([o.length for each in layouts for o in each.others if o.column == own.column]))
        for own in layout.others
    )
    return replace(layout, length=longest([each.length for each in layouts]), others=others)
