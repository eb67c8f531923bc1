"""The ways in which a task's instances fill the rows of a batch: apart, end to end, or packed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_lengths
from lazydata.order.carryover.spans import unused_instances, unused_tokens
from lazydata.order.chunk import KEPT, MEMBERS, Chunk, members_column
from lazydata.order.lane import Lane
from lazydata.order.notes import SOURCES, sources_column
from lazydata.order.stage import Settings, Stage
from lazydata.order.stages.cut import Cut
from lazydata.order.stages.read import has_several_sources
from lazydata.order.stages.transform import Made, Transform

Packer = Callable[[pa.RecordBatch], tuple[pa.RecordBatch, Offsets, Offsets]]
"""Turns a group of instances into `packs, members, bounds`. Pack `i` holds `members[bounds[i]:bounds[i + 1]]`.

The first members of the packs ascend.
"""


class Joining:
    """The usual way to fill a batch: instances stay apart, each in a row to itself."""

    def stage_over(self, instances: Stage) -> Stage:
        """Return the stage that gives the joined `instances`."""
        return instances

    def unused(self, rows: Chunk, instances: pa.RecordBatch, parents: NDArray[np.int64], lane: Lane) -> Made:
        """Return the part of the instances of `rows` that is still for this lane to give."""
        return Made(*unused_instances(rows, instances, parents, lane))


@dataclass(frozen=True)
class EndToEnd(Joining):
    """The `input_ids` of all instances are laid end to end, and cut into sequences of `length`."""

    length: int
    looks_ahead: bool = False

    def stage_over(self, instances: Stage) -> Stage:
        return Cut(instances, self.length, self.looks_ahead)

    def unused(self, rows: Chunk, instances: pa.RecordBatch, parents: NDArray[np.int64], lane: Lane) -> Made:
        return Made(*unused_tokens(rows, instances, parents, lane, looks_ahead=self.looks_ahead))


@dataclass(frozen=True)
class Packed(Joining):
    """Whole instances share rows. `pack` decides which, among `group` instances at a time."""

    pack: Packer
    group: int
    group_tokens: float = math.inf
    """A group ends sooner once it has this many tokens."""

    def stage_over(self, instances: Stage) -> Stage:
        return Pack(instances, self)


@runtime_checkable
class _RunsTask(Protocol):
    """The stage that builds the instances. It is defined in a layer above this one."""

    @property
    def joining(self) -> Joining: ...


@dataclass(frozen=True)
class Pack(Transform):
    """The stage that packs fixed groups of instances. Kept columns come from a pack's first member."""

    packing: Packed

    name = "pack"
    added_by = removed_by = ("task",)

    def describe(self) -> Settings:
        """Return no settings, since the stage that builds the instances describes the task."""
        return {}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        """Return the stage that packs as the task below it asks, or None if no task there packs."""
        joining = next((stage.joining for _, stage in inputs[""].walk() if isinstance(stage, _RunsTask)), None)
        return cls(inputs[""], joining) if isinstance(joining, Packed) else None

    @property
    def group(self) -> int | None:
        return self.packing.group

    def group_limit(self, lane: Lane) -> tuple[float, Callable[[Chunk], Offsets]]:
        return self.packing.group_tokens, lambda instances: list_lengths(instances.data["input_ids"])

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        kept = [name for name in rows.data.schema.names if name.startswith(KEPT)]
        packed, members, bounds = self.packing.pack(rows.data.drop_columns(kept))
        firsts = members[bounds[:-1]]
        if self._notes_sources:
            lengths = list_lengths(rows.data["input_ids"])
            packed = packed.append_column(SOURCES, sources_column(rows.sources[members], lengths[members], bounds))
        if lane.runtime.tracer:
            packed = packed.append_column(MEMBERS, members_column(np.split(rows.origins[members], bounds[1:-1])))
        for name in kept:
            packed = packed.append_column(name, rows.data[name].take(firsts))
        return Made(packed, firsts)

    @cached_property
    def _notes_sources(self) -> bool:
        return has_several_sources(self)
