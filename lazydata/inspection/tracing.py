"""A loader's batches, made on the calling thread, with the rows that each instance came from."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lazydata.feed.collate import collate
from lazydata.feed.job import Job
from lazydata.forms import forms_of
from lazydata.order.chunk import MEMBERS, Chunk
from lazydata.order.read import sources_of
from lazydata.order.slots import LaneBatches, Position
from lazydata.order.stage import Lane, Run
from lazydata.sources.session import Session


class Trace:
    """The batches of `job` from `position` on. Close it."""

    def __init__(self, job: Job, position: Position, epoch: int = 0) -> None:
        self._job, self._position, self._forms = job, position, forms_of(job.plan)
        sources, count = sources_of(job.plan), len(position.places)
        self._run = Run(sources, Session(readers=count * len(sources)), tracing=True)
        self._lanes = [Lane(self._run, lane, count, job.key(epoch), job.epochs) for lane in position.seat.lanes(count)]

    def __iter__(self) -> Iterator[tuple[int, Chunk]]:
        """Each slot with its items."""
        job, position = self._job, self._position
        cutters = {lane.index: LaneBatches(job.plan, lane, position, job.batch_size) for lane in self._lanes}
        live = set(cutters)
        for slot in position.slots(live):
            lane = slot % len(position.places)
            if (items := cutters[lane].batch(slot)) is None:
                live.remove(lane)
            else:
                yield slot, items

    def values(self, items: Chunk) -> dict[str, Any]:
        """The batch as the training loop gets it."""
        data = items.data.drop_columns(MEMBERS) if MEMBERS in items.data.schema.names else items.data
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
