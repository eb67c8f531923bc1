"""The producer of a local loader: one consumer's batches, in the order of their slots."""

import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch.utils.data import get_worker_info

from lazydata.feed.collate import Batch, Collator
from lazydata.feed.producer import LEAST_DEPTH, Producer
from lazydata.feed.stats import Stats
from lazydata.order.chunk import CursorAt
from lazydata.order.lane import Lane
from lazydata.order.slots import Position, slot_items
from lazydata.plan.job import Job

ITEMS_AHEAD = 2048  # For each thread: enough to cover the moments when all its lanes build at once.
MOST_BATCHES_AHEAD = 256
MOST_DEFAULT_THREADS = 4


class SlotBatch(NamedTuple):
    batch: Batch
    slot: int
    room: int
    """The batch had room for this many items. The last batch of a lane may have fewer."""
    fullness: float
    at: CursorAt


class SlotProducer(Producer):
    """Makes the batches from `position` on. Each thread runs its own lanes, so timing cannot change them."""

    def __init__(self, job: Job, position: Position, stats: Stats, *, repeating: bool = False) -> None:
        _ = job.fingerprint  # Lists the files here, where Ctrl-C can end the wait.
        job.prepare()
        position = position.of_consumer(position.consumer)
        threads = min(job.threads or _default_threads(), len(position.own_lanes))
        runtime = self.runtime = job.open(position, threads=threads, repeating=repeating)
        super().__init__(interrupt=[runtime.close], finish=[partial(stats.detach, runtime.counts)])
        stats.attach(runtime.counts)
        lanes = [runtime.lane(index) for index in position.own_lanes]
        self._collator = Collator(job.forms, job.device, source_ids=job.source_ids)
        self._live = {lane.seat.index for lane in lanes}
        self._slots = position.slots(self._live)
        depth = batches_ahead(job.budget.usual_items)
        queues = []
        for thread in range(threads):
            batches = _produce(job, position, lanes[thread::threads], self._collator)
            queues.append(self.start(batches, depth, lambda made: made.batch.nbytes if made else 0))
        self._queue_of = {lane.seat.index: queues[number % threads] for number, lane in enumerate(lanes)}

    def take(self) -> SlotBatch | None:
        """Return the next batch, or None at the end."""
        for slot in self._slots:
            lane = slot % self.runtime.lane_count
            made = next(self._queue_of[lane], None)
            self.runtime.check()
            if made is not None:
                self._collator.transfer.receive(made.batch.values, made.batch.copied)
                return made
            self._live.remove(lane)
        return None


def _produce(job: Job, position: Position, lanes: list[Lane], collator: Collator) -> Iterator[SlotBatch | None]:
    """Yield the batch of each slot of `lanes`, or None for the slot where a lane runs dry."""
    for slot, lane, cutter, chunk in slot_items(job.plan, lanes, position, job.budget):
        if chunk is None:
            yield None
            continue
        with lane.timed("collate"), lane.runtime.blaming(chunk, "making a batch"):
            batch = collator.collate(chunk.data, chunk.keys, chunk.sources)
        yield SlotBatch(batch, slot, cutter.room, len(chunk) / cutter.usual_items, chunk.at)


def _default_threads() -> int:
    """Return the number of threads that fits this consumer's share of the cores."""
    worker = get_worker_info()
    consumers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (worker.num_workers if worker else 1)
    return threads_for(consumers)


def batches_ahead(items: int) -> int:
    """Return how many batches of this many `items` each thread holds ready."""
    return max(min(ITEMS_AHEAD // items, MOST_BATCHES_AHEAD), LEAST_DEPTH)


def threads_for(consumers: int) -> int:
    """Return the default number of threads for each of a machine's `consumers`."""
    return max(1, min(usable_cores() // consumers, MOST_DEFAULT_THREADS))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
