"""A loader's batches, made on the calling thread, with the rows that each instance came from."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lazydata.base.buffers import ragged
from lazydata.feed.collate import Batch, Collator
from lazydata.order.chunk import MEMBERS, Chunk
from lazydata.order.lane import Lane
from lazydata.order.slots import Position, SlotBatcher, slot_items
from lazydata.plan.job import Job
from lazydata.tasks.layout import IDS
from lazydata.tasks.task import Task
from lazydata.tasks.tokenizing import TokenizingTask


class Trace:
    """Iterates over the batches of `job` from `position` on. The caller must close it."""

    def __init__(self, job: Job, position: Position, active_lanes: int | None = None) -> None:
        self._job, self._position, self._collator = job, position, Collator(job.forms)
        self.runtime = job.open(position, active_lanes=active_lanes, tracer=_count_built)

    def __iter__(self) -> Iterator[tuple[int, Chunk]]:
        """Yield each slot with its items."""
        lanes = [self.runtime.lane(index) for index in self._position.consumer.lanes(self.runtime.lane_count)]
        for slot, _, _, items in slot_items(self._job.plan, lanes, self._position, self._job.budget):
            if items is not None:
                yield slot, items

    def lane_by_lane(self, slots: range) -> Iterator[tuple[int, Chunk]]:
        """Yield those of the consecutive `slots` that have items, with one lane's window in memory at a time."""
        lane_count = self.runtime.lane_count
        for first_slot in slots[:lane_count]:
            index = first_slot % lane_count
            batcher = SlotBatcher(self._job.plan, self.runtime.lane(index), self._position, self._job.budget)
            for slot in range(max(first_slot, self._position.places[index].slot), slots.stop, lane_count):
                if (items := batcher.batch(slot)) is None:
                    break
                yield slot, items

    def batch(self, items: Chunk) -> Batch:
        """Return the items as the batch that the training loop would get."""
        data = items.data.drop_columns(MEMBERS) if MEMBERS in items.data.schema.names else items.data
        with self.runtime.blaming(items, "making a batch"):
            return self._collator.collate(data, items.keys, items.sources)

    def places(self, items: Chunk, index: int) -> list[str]:
        """Return the source, file and row of everything that went into an item."""
        return [self.runtime.locate(origin) for origin in items.slice(index, index + 1).members]

    def close(self) -> None:
        self.runtime.close()


def _count_built(task: Task, lane: Lane, rows: Chunk, instances: pa.RecordBatch, parents: np.ndarray) -> None:
    """Count by source before any packing, which gives a sequence the origin of its first document alone."""
    lane.count_by_source("built_instances", rows.sources[parents])
    if IDS in instances.schema.names:
        ids, offsets = ragged(instances[IDS])
        owners = np.repeat(rows.sources[parents], np.diff(offsets))
        lane.count_by_source("built_tokens", owners)
        # Some tokenizers call their end of a text unknown.
        if isinstance(task, TokenizingTask) and task._vocabulary.unknown_id != getattr(task, "_end", None):
            lane.count_by_source("built_unknown", owners[ids == task._vocabulary.unknown_id])
