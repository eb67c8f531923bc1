"""The stage that runs a task: where the order meets the tasks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.errors import LazyDataError, RowError
from lazydata.order.chunk import KEPT, MEMBERS, Chunk, members_column
from lazydata.order.cut import Cut
from lazydata.order.lane import Lane
from lazydata.order.mix import Turns
from lazydata.order.shuffle import Shuffle
from lazydata.order.stage import Stage
from lazydata.order.transform import Made, Transform, require_columns
from lazydata.tasks.task import Task


@dataclass(frozen=True)
class Build(Transform):
    task: Task
    keep: tuple[str, ...]

    name = "build"
    is_built = True

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.task.columns, *self.keep)))

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.task.columns)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        require_columns(rows, self.needs(None))
        name = type(self.task).__name__
        try:
            instances, parents = self.task._in_order(lane.order).build(rows.data, rows.keys, lane.counts)
        except RowError:
            raise
        except LazyDataError as error:
            raise RowError(str(error)) from error
        except Exception as error:
            raise RowError(f"{name}.build raised {error!r} in the batch that starts here") from error
        if not isinstance(instances, pa.RecordBatch):
            raise RowError(f"{name}.build must return a pyarrow.RecordBatch, not a {type(instances).__name__}")
        parents = np.asarray(parents, np.int64)
        if len(parents) != len(instances) or (np.diff(parents, prepend=0, append=len(rows) - 1) < 0).any():
            raise RowError(f"{name}.build must return one row index for each instance, in ascending order")
        if lane.runtime.tracer:
            lane.runtime.tracer(self.task, lane, rows, instances, parents)
        for column in self.keep:
            instances = instances.append_column(KEPT + column, rows.data[column].take(parents))
        return Made(instances, parents)

    def describe(self) -> dict[str, Any]:
        return self.task.describe()


@dataclass(frozen=True)
class Pack(Transform):
    """Lets a task pack fixed groups of its instances. Kept columns come from a pack's first member."""

    task: Task

    name = "pack"

    @property
    def group(self) -> int | None:
        return self.task._pack_group

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        kept = [name for name in rows.data.schema.names if name.startswith(KEPT)]
        packed, members, bounds = self.task._pack(rows.data.drop_columns(kept))
        firsts = members[bounds[:-1]]
        if lane.runtime.tracer:
            packed = packed.append_column(MEMBERS, members_column(rows, np.split(members, bounds[1:-1])))
        for name in kept:
            packed = packed.append_column(name, rows.data[name].take(firsts))
        return Made(packed, firsts)


def built(rows: Stage, task: Task, keep: tuple[str, ...]) -> Stage:
    instances = Build(rows, task, keep)
    if task._cut_length:
        return Cut(instances, task._cut_length)
    return Pack(instances, task) if task._pack_group else instances


def tasks_of(plan: Stage) -> list[Task]:
    """Each task of a plan once, however many branches use it."""
    return list({id(stage.task): stage.task for _, stage in plan.walk() if isinstance(stage, Build)}.values())


def shuffled(plan: Stage, size: int, max_bytes: int | None = None) -> Stage:
    """Tasks that take turns are shuffled apart, since a window would put their instances in one batch."""
    if isinstance(plan, Turns):
        branches = {name: shuffled(branch, size, max_bytes) for name, branch in plan.branches.items()}
        return replace(plan, branches=branches)
    return Shuffle(plan, size, max_bytes)
