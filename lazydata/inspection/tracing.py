"""A loader's batches, made on the calling thread, with the rows that each instance came from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.buffers import ragged
from lazydata.feed.collate import collate
from lazydata.feed.job import Job
from lazydata.forms import forms_of
from lazydata.order.chunk import MEMBERS, Chunk
from lazydata.order.read import sources_of
from lazydata.order.slots import Position, slot_items
from lazydata.order.stage import Lane, Run
from lazydata.sources.base.session import Session
from lazydata.tasks.layout import IDS
from lazydata.tasks.tokenizing import TokenizingTask


class Trace:
    """The batches of `job` from `position` on. Close it."""

    def __init__(self, job: Job, position: Position, epoch: int = 0) -> None:
        self._job, self._position, self._forms = job, position, forms_of(job.plan)
        sources, count = sources_of(job.plan), len(position.places)
        self._run = Run(sources, Session(open_blocks=count * len(sources), hurried=True), tracer=_count_built)
        self._lanes = [Lane(self._run, lane, count, job.key(epoch), job.epochs) for lane in position.seat.lanes(count)]

    def __iter__(self) -> Iterator[tuple[int, Chunk]]:
        """Each slot with its items."""
        for slot, _, _, items in slot_items(self._job.plan, self._lanes, self._position, self._job.batch_size):
            if items is not None:
                yield slot, items

    def values(self, items: Chunk) -> dict[str, Any]:
        """The batch as the training loop gets it."""
        data = items.data.drop_columns(MEMBERS) if MEMBERS in items.data.schema.names else items.data
        with self._run.blaming(items, "making a batch"):
            return collate(data, items.keys, self._forms[items.sources[0]])

    def tokens(self, items: Chunk) -> np.ndarray:
        return self._forms[items.sources[0]].tokens(items.data)

    def places(self, items: Chunk, index: int) -> list[str]:
        """The source, file and row of all that went into an item."""
        origins = items.origins[index : index + 1]
        if MEMBERS in items.data.schema.names:
            origins = items.data[MEMBERS][index].values.to_numpy().reshape(-1, origins.shape[1])
        return [self._run.locate(origin) for origin in origins]

    def counts(self) -> Counter[str]:
        return self._run.counts(lane.counts for lane in self._lanes)

    def close(self) -> None:
        self._run.close()


def _count_built(task: TokenizingTask, lane: Lane, rows: Chunk, instances: pa.RecordBatch, parents: np.ndarray) -> None:
    """Count by source before any packing, which gives a sequence the origin of its first document alone."""
    ids, offsets = ragged(instances[IDS])
    owners = np.repeat(rows.sources[parents], np.diff(offsets))
    units = {"rows": rows.sources, "tokens": owners, "unknown": owners[ids == task._vocabulary.unknown_id]}
    for unit, sources in units.items():
        lane.counts.update({f"built_{unit}.{number}": n for number, n in enumerate(np.bincount(sources).tolist())})
