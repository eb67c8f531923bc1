"""The stage that runs a task: where the order meets the tasks."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.values.json_text import typed_rows
from lazydata.order.carryover.spans import unused_instances, unused_tokens
from lazydata.order.chunk import FACTS, KEPT, MEMBERS, Chunk, members_column
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage, Words
from lazydata.order.stages.cut import Cut
from lazydata.order.stages.lengths import Lengths
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.transform import Made, Transform, require_columns
from lazydata.order.stages.where import Where
from lazydata.plan.fingerprint import settings_of
from lazydata.sources.file_source import FileSource
from lazydata.tasks.parts.seams import without_seams
from lazydata.tasks.task import Task
from lazydata.tasks.tokenizing import TokenizingTask
from lazydata.text.encoder import Encoder
from lazydata.text.tokenizer import Tokenizer, is_tokenizer

_MOST_HELD = 256  # A larger collection is a vocabulary or the like, and is not searched for tokenizers.


@dataclass(frozen=True)
class Build(Transform):
    task: Task
    keep: tuple[str, ...]
    names_tokenizers: bool = True
    """Whether its description has those that a user's own task holds. The first release left them out."""

    name = "build"
    is_built = True

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if self.task._reads_whole_rows else tuple(dict.fromkeys((*self.task.columns, *self.keep)))

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.task.columns)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        require_columns(rows, (*self.task.columns, *self.keep))
        lane.count_by_source("built_rows", rows.sources)
        name, data = type(self.task).__name__, rows.data if self.task._reads_whole_rows else typed_rows(rows.data)
        if rows.origins[:, FACTS].any():
            data = self.task._with_facts(data, rows.origins[:, FACTS], lane.order)
        try:
            task = self.task._in_order(lane.order)._keeping(self.keep)
            instances, parents = task.build(data, rows.keys, lane.counts)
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
        unused = unused_tokens if self.task._cut_length else unused_instances
        instances, parents, spans, whole_lengths = unused(rows, instances, parents, lane)
        for column in self.keep:
            values = without_seams(rows.data, column)[0][column] if self.task._joins_documents else rows.data[column]
            instances = instances.append_column(KEPT + column, values.take(parents))
        return Made(instances, parents, spans, whole_lengths)

    def describe(self) -> dict[str, Any]:
        return self.task.describe() | (self._tokenizers if self.names_tokenizers else {})

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        """The model lends its task's class and tokenizer."""
        if not isinstance(model, Build) or model.describe().get("task") != settings.get("task"):
            return None
        options = {name: value for name, value in settings.items() if not name.startswith("tokenizer in ")}
        try:
            task = model.task if model.task.describe() == options else model.task._as_described(options)
        except (TypeError, ValueError, LazyDataError):
            return None
        remade = replace(model, input=inputs[""], task=task)
        return next((form for form in (remade, remade.as_released(1)) if settings_of(form) == settings), None)

    def words_for(self, setting: str) -> Words:
        return () if setting == "task" or setting.startswith("tokenizer") else ("task",)

    def division(self) -> Settings:
        """Return the settings that decide how a row divides into instances."""
        return {name: value for name, value in self.describe().items() if name not in self.task._later_options}

    def resumed(self, stored: Mapping[str, Any]) -> "Build":
        return self if (task := self.task._resumed(stored)) is self.task else replace(self, task=task)

    def as_released(self, release: int) -> "Build":
        return replace(self, names_tokenizers=release > 1)

    @cached_property
    def _tokenizers(self) -> dict[str, str]:
        held = {**vars(type(self.task)), **vars(self.task)}
        if isinstance(self.task, TokenizingTask):
            held.pop("_encoder", None)
        for name, value in list(held.items()):
            if isinstance(value, dict | list | tuple) and len(value) <= _MOST_HELD:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                held |= {f"{name}[{key!r}]": own for key, own in items}
        found = {name: _tokenizer_in(value) for name, value in held.items()}
        return {f"tokenizer in {name}": own.fingerprint for name, own in found.items() if own}


def _tokenizer_in(value: Any) -> Tokenizer | None:
    """A tokenizer or encoder may also be held as one of its methods."""
    owner = value.func if isinstance(value, partial) else value
    owner = owner.__self__ if inspect.ismethod(owner) else owner
    if isinstance(owner, Encoder):
        return owner.tokenizer
    return Tokenizer(owner) if is_tokenizer(owner) else None


@dataclass(frozen=True)
class Pack(Transform):
    """Lets a task pack fixed groups of its instances. Kept columns come from a pack's first member."""

    task: Task

    name = "pack"
    added_by = removed_by = ("task",)

    def describe(self) -> Settings:
        """The task is described where it builds."""
        return {}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        tasks = tasks_of(inputs[""])
        return cls(inputs[""], tasks[0]) if tasks else None

    @property
    def group(self) -> int | None:
        return self.task._pack_group

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        kept = [name for name in rows.data.schema.names if name.startswith(KEPT)]
        packed, members, bounds = self.task._pack(rows.data.drop_columns(kept))
        firsts = members[bounds[:-1]]
        if lane.runtime.tracer:
            packed = packed.append_column(MEMBERS, members_column(np.split(rows.origins[members], bounds[1:-1])))
        for name in kept:
            packed = packed.append_column(name, rows.data[name].take(firsts))
        return Made(packed, firsts)


def built(rows: Stage, task: Task, keep: tuple[str, ...]) -> Stage:
    instances = Build(with_running_text(rows) if task._joins_documents else rows, task, keep)
    if task._cut_length:
        return Cut(instances, task._cut_length)
    return Pack(instances, task) if task._pack_group else instances


def with_running_text(rows: Stage, row_step: str | None = None) -> Stage:
    """Have the sources of `rows` give their plain text as it runs, unless a `row_step` above them looks at its rows."""
    if isinstance(rows, Read):
        source = rows.source
        return replace(rows, source=source.for_documents(row_step)) if isinstance(source, FileSource) else rows
    if not isinstance(rows, Mix | Rename | Shuffle):
        row_step = "where=" if isinstance(rows, Where) else f".{rows.name}"
    if isinstance(rows, Mix):
        rows = replace(rows, idle={name: with_running_text(idle, row_step) for name, idle in rows.idle.items()})
    return rows.with_inputs({name: with_running_text(below, row_step) for name, below in rows.inputs().items()})


def within_lengths(plan: Stage, least: int, most: int | None) -> Stage:
    """Instances are measured as their task makes them, before they are packed."""
    if isinstance(plan, Build | Take):
        return Lengths(plan, least, most)
    return plan.with_inputs({name: within_lengths(own, least, most) for name, own in plan.inputs().items()})


def tasks_of(plan: Stage) -> list[Task]:
    """Each task of a plan once, however many branches use it."""
    return list({id(stage.task): stage.task for _, stage in plan.walk() if isinstance(stage, Build)}.values())


def is_reordered(plan: Stage) -> bool:
    """Whether a shuffle gives each epoch another order. One that only chooses the items of `.take` does not."""
    if isinstance(plan, Shuffle | Take):
        return isinstance(plan, Shuffle)
    return any(map(is_reordered, plan.inputs().values()))


def unshuffled(plan: Stage) -> Stage:
    """A shuffle stays if it decides which items are taken."""
    if isinstance(plan, Shuffle):
        return unshuffled(plan.input)
    if isinstance(plan, Take):
        return plan
    return plan.with_inputs({name: unshuffled(own) for name, own in plan.inputs().items()})


def shuffled(plan: Stage, size: int, max_bytes: int | None = None) -> Stage:
    """Tasks that take turns are shuffled apart, since a window would put their instances in one batch."""
    if isinstance(plan, Turns):
        branches = {name: shuffled(branch, size, max_bytes) for name, branch in plan.branches.items()}
        return replace(plan, branches=branches)
    return Shuffle(plan, size, max_bytes)
