"""The stage that runs a task: where the order meets the tasks."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.order.chunk import KEPT, Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage, Words
from lazydata.order.stages.lengths import Lengths
from lazydata.order.stages.mix import Turns
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.transform import Made, Transform, require_columns
from lazydata.plan.fingerprint import settings_of
from lazydata.tasks.joining import Joining
from lazydata.tasks.task import Task
from lazydata.tasks.tokenizing import TokenizingTask
from lazydata.text.encoder import Encoder
from lazydata.text.tokenizer import Tokenizer, is_tokenizer

_TOKEN_TEXT_BYTES = 4  # About the text in a token. Part of order 3.
_MOST_HELD = 256  # A larger collection is a vocabulary or the like, and is not searched for tokenizers.


@dataclass(frozen=True)
class Build(Transform):
    """The stage that has a task turn rows into instances, and copies the columns `keep` onto them."""

    task: Task
    keep: tuple[str, ...]
    names_tokenizers: bool = True
    """Whether the description names the tokenizers that a user's task holds. The first release left them out."""

    name = "build"
    is_built = True

    @property
    def joining(self) -> Joining:
        """How the task's instances fill the rows of a batch."""
        return self.task._joining

    def input_for(self, row_step: str) -> Stage:
        """Return the rows that the task is given, for another use that looks at each row and is named `row_step`."""
        return self.task._reading.input_stage(self.input, row_step)

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        may_share = lane.order.mixes_steps and lane.seat.count > 1
        piece_bytes = _TOKEN_TEXT_BYTES * self.task._cuts_rows_at * may_share
        pads_rows, columns = type(self.joining) is Joining, tuple(self.task.columns)
        return super().input_lane(lane).asking(piece_bytes=piece_bytes, pads_rows=pads_rows, task_columns=columns)

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return self.task._reading.columns_to_read((*self.task.columns, *self.keep))

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.task.columns)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        require_columns(rows, (*self.task.columns, *self.keep))
        lane.count_by_source("built_rows", rows.sources)
        instances, parents = self._checked_instances(rows, lane)
        if lane.runtime.tracer:
            lane.runtime.tracer(self.task, lane, rows, instances, parents)
        made = self.joining.unused(rows, instances, parents, lane)
        instances = made.data
        for column in self.keep:
            values = self.task._reading.kept_column(rows.data, column)
            instances = instances.append_column(KEPT + column, values.take(made.parents))
        return made._replace(data=instances)

    def _checked_instances(self, rows: Chunk, lane: Lane) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        """Return the task's instances and the row of each. Any fault of the task becomes a `RowError`."""
        name = type(self.task).__name__
        rows = replace(rows, data=self.task._reading.rows_for_task(rows.data))
        try:
            instances, parents = self.task._build_chunk(rows, lane.order, self.keep, lane.counts)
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
        return self.task.layout.with_flags(instances), parents

    def describe(self) -> dict[str, Any]:
        return self.task.describe() | self._described_tokenizers()

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        """Return the stage with the stored settings, whose task has the class and the tokenizer of the model's."""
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
        return self.task._division() | self._described_tokenizers()

    def resumed(self, stored: Mapping[str, Any]) -> "Build":
        return self if (task := self.task._resumed(stored)) is self.task else replace(self, task=task)

    def as_released(self, release: int) -> "Build":
        return replace(self, task=self.task._as_released(), names_tokenizers=release > 1)

    def _described_tokenizers(self) -> dict[str, str]:
        return self._tokenizers if self.names_tokenizers else {}

    @cached_property
    def _tokenizers(self) -> dict[str, str]:
        """The fingerprint of each tokenizer among the task's attributes, by where the task holds it."""
        held = {**vars(type(self.task)), **vars(self.task)}
        if isinstance(self.task, TokenizingTask):
            held.pop("_encoder", None)
        for name, value in list(held.items()):
            if isinstance(value, dict | list | tuple) and len(value) <= _MOST_HELD:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                held |= {f"{name}[{key!r}]": item for key, item in items}
        found = {name: _tokenizer_in(value) for name, value in held.items()}
        return {f"tokenizer in {name}": tokenizer.fingerprint for name, tokenizer in found.items() if tokenizer}


def _tokenizer_in(value: Any) -> Tokenizer | None:
    """Return the tokenizer in a value that is a tokenizer, an encoder, or a method of either. Otherwise, None."""
    owner = value.func if isinstance(value, partial) else value
    owner = owner.__self__ if inspect.ismethod(owner) else owner
    if isinstance(owner, Encoder):
        return owner.tokenizer
    return Tokenizer(owner) if is_tokenizer(owner) else None


def built(rows: Stage, task: Task, keep: tuple[str, ...]) -> Stage:
    """Return the plan that makes the task's instances of `rows`, and joins them as the task asks."""
    return task._joining.stage_over(Build(task._reading.input_stage(rows), task, keep))


def within_lengths(plan: Stage, least: int, most: int | None) -> Stage:
    """Return the plan with a filter on the length of instances as their task makes them, before they are packed."""
    if isinstance(plan, Build | Take):
        return Lengths(plan, least, most)
    return plan.with_inputs({name: within_lengths(below, least, most) for name, below in plan.inputs().items()})


def tasks_of(plan: Stage) -> list[Task]:
    """Return each task of a plan once, however many branches use it."""
    return list({id(stage.task): stage.task for _, stage in plan.walk() if isinstance(stage, Build)}.values())


def is_reordered(plan: Stage) -> bool:
    """Tell whether a shuffle gives each epoch another order. One that only chooses the items of `.take` does not."""
    if isinstance(plan, Shuffle | Take):
        return isinstance(plan, Shuffle)
    return any(map(is_reordered, plan.inputs().values()))


def unshuffled(plan: Stage) -> Stage:
    """Return the plan without its shuffles, except for those that decide which items `.take` takes."""
    if isinstance(plan, Shuffle):
        return unshuffled(plan.input)
    if isinstance(plan, Take):
        return plan
    return plan.with_inputs({name: unshuffled(below) for name, below in plan.inputs().items()})


def shuffled(plan: Stage, size: int, max_bytes: int | None = None) -> Stage:
    """Return the plan with a shuffle on top.

    Tasks that take turns are shuffled apart, since a window would put their instances in one batch.
    """
    if isinstance(plan, Turns):
        branches = {name: shuffled(branch, size, max_bytes) for name, branch in plan.branches.items()}
        return replace(plan, branches=branches)
    return Shuffle(plan, size, max_bytes)
