"""The threads that make one reader's batches ahead of the training loop."""

import os
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from lazydata.feed.collate import collate
from lazydata.feed.device import Transfer
from lazydata.feed.job import Job
from lazydata.feed.prefetch import Prefetcher
from lazydata.forms import forms_of
from lazydata.order.chunk import CursorAt
from lazydata.order.read import sources_of
from lazydata.order.slots import Position, slot_items
from lazydata.order.stage import Lane, Run
from lazydata.sources.base.session import Session

ITEMS_AHEAD = 2048  # For each thread: enough to cover the moments when all its lanes build at once.
MOST_BATCHES_AHEAD = 256
MOST_DEFAULT_THREADS = 4


class Batch(NamedTuple):
    slot: int
    room: int
    """The items that were asked for. The last batch of a lane may have fewer."""
    values: dict[str, Any]
    at: CursorAt
    sources: NDArray[np.intp]
    tokens: NDArray[np.int64]
    copied: Any


class Supply:
    """Batches in slot order from `position` on. Each thread runs its own lanes, so timing cannot change them."""

    def __init__(self, job: Job, position: Position, key: int) -> None:
        _ = job.recipe  # Lists the files here, where Ctrl-C can end the wait.
        job.prepare()
        position = position.seated(position.seat)
        sources, count = sources_of(job.plan), len(position.places)
        mine = position.seat.lanes(count)
        self._run = Run(sources, Session(open_blocks=len(mine) * len(sources)))
        self._lanes = [Lane(self._run, index, count, key, job.epochs) for index in mine]
        self._transfer = Transfer(job.device)
        self._count = count
        self._live = set(mine)
        self._slots = position.slots(self._live)
        threads = min(job.threads or _default_threads(), len(mine))
        depth = min(ITEMS_AHEAD // job.batch_size, MOST_BATCHES_AHEAD)
        queues = [
            Prefetcher(_produce(job, position, self._lanes[thread::threads], self._transfer), depth)
            for thread in range(threads)
        ]
        self._queues = {lane: queues[number % threads] for number, lane in enumerate(mine)}
        self.close = weakref.finalize(self, _stop, self._run, queues, os.getpid())

    def take(self) -> Batch | None:
        """The next batch, or None at the end."""
        for slot in self._slots:
            lane = slot % self._count
            batch = next(self._queues[lane], None)
            self._run.check()
            if batch is not None:
                self._transfer.receive(batch.values, batch.copied)
                return batch
            self._live.remove(lane)
        return None

    def counts(self) -> Counter[str]:
        return self._run.counts(lane.counts for lane in self._lanes)


def _produce(job: Job, position: Position, lanes: list[Lane], transfer: Transfer) -> Iterator[Batch | None]:
    """The batch of each slot of `lanes`, or None for the slot where a lane runs dry."""
    forms = forms_of(job.plan)
    for slot, lane, room, chunk in slot_items(job.plan, lanes, position, job.batch_size):
        if chunk is None:
            yield None
            continue
        with lane.timed("collate"), lane.run.blaming(chunk, "making a batch"):
            sources = chunk.sources
            form = forms[sources[0]]
            values, tokens = collate(chunk.data, chunk.keys, form), form.tokens(chunk.data)
            batch = Batch(slot, room, values, chunk.at, sources, tokens, transfer.send(values))
        yield batch


def _default_threads() -> int:
    """This reader's share of the cores."""
    worker = get_worker_info()
    readers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (worker.num_workers if worker else 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // readers, MOST_DEFAULT_THREADS))


def _stop(run: Run, queues: list[Prefetcher[Batch | None]], pid: int) -> None:
    if pid != os.getpid():
        return
    run.close()
    for queue in queues:
        queue.close()
