"""One reader's pass over a stream: hands out batches and moves the position as it does."""

import time
from collections import Counter
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from lazydata.errors import LazyDataError
from lazydata.feed.job import Job
from lazydata.feed.ranks import Ranks
from lazydata.feed.stats import Stats
from lazydata.feed.supply import Batch, Supply
from lazydata.feed.tail import batches_owed
from lazydata.order.slots import ALONE, Position
from lazydata.rng import derive


class Delivery:
    """Threads start when a batch is asked for. After `stop` or an error, they start again from the position."""

    def __init__(self, job: Job, ranks: Ranks, position: Position, epoch: int, stats: Stats) -> None:
        self._job, self._ranks, self._stats = job, ranks, stats
        self._rank = ranks.seat
        self.position, self.epoch = position, epoch
        self._supply: Supply | None = None
        self._filler: Supply | None = None
        self._open: tuple[Batch, int] | None = None
        self.is_iterated = False
        self.is_spent = False
        """Whether an iterator has reached the end, so that the next pass starts again."""

    def next_batch(self) -> dict[str, Any] | None:
        if (batch := self._fetch()) is None:
            return None
        self._deliver(batch, 0, len(batch.sources))
        return batch.values

    def next_sample(self) -> dict[str, Any] | None:
        batch, index = self._open or (self._fetch(), 0)
        if batch is None:
            return None
        size = len(batch.sources)
        # Whoever batches the samples again needs equally many from each rank, so a short batch is gone through again.
        self._open = (batch, index + 1) if index + 1 < (batch.room if self._repeats else size) else None
        if index < size:
            self._deliver(batch, index, index + 1)
        return {name: _of_item(values, index % size, size) for name, values in batch.values.items()}

    def skip(self, batches: int) -> None:
        for _ in range(batches):
            batch, index = self._open or (self._fetch(), 0)
            self._open = None
            if batch is None:
                return
            if index < len(batch.sources):
                self._move(batch, index, len(batch.sources))

    def stop(self) -> None:
        supplies, self._supply, self._filler, self._open = (self._supply, self._filler), None, None, None
        for supply in filter(None, supplies):
            supply.close()
            self._stats.counts.update(supply.counts())
        self._stats.pause()

    def release(self) -> None:
        """Stop, because the iterator is gone."""
        self.is_iterated = False
        self.stop()

    def counts(self) -> Counter[str]:
        return sum((supply.counts() for supply in (self._supply, self._filler) if supply), Counter())

    @property
    def _repeats(self) -> bool:
        return self._job.tail == "repeat" and self._job.epochs is not None and self._rank.readers > 1

    def _fetch(self) -> Batch | None:
        asked = time.perf_counter()
        try:
            batch = self._fetch_or_repeat() if self._repeats else self._fetch_own()
        except BaseException:
            self.stop()
            raise
        if batch is None:
            self.stop()
        else:
            self._stats.waited_since(asked)
        return batch

    def _fetch_own(self) -> Batch | None:
        position, steps, world = self.position, self._job.steps, self._rank.readers
        # After a resume on more ranks the slot may not be a multiple of their number. All still get equally many.
        if steps is not None and position.seat.first_slot(position.slot) >= steps * world + position.slot % world:
            return None
        if position.ended:
            return None
        supply = self._supply = self._supply or Supply(self._job, position, self._job.key(self.epoch))
        batch = supply.take()
        if batch is None and position.seat == ALONE and not position.slot:
            raise self._empty()
        position.ended = batch is None
        return batch

    def _empty(self) -> LazyDataError:
        dropped = self._stats.report(self.counts())["dropped"]
        return LazyDataError(
            f"the stream is empty: its sources have no rows, or nothing is left of them (dropped: {dropped}); "
            "check the files, the split and any filter"
        )

    def _fetch_or_repeat(self) -> Batch | None:
        position, key = self.position, self._job.key(self.epoch)
        asks_others = self._ranks.connected and get_worker_info() is None
        if not asks_others and position.owed is None:
            position.owed = batches_owed(self._job, position, self._rank, key)
        batch = self._fetch_own()
        goes_on = self._ranks.any(batch is not None) if asks_others else position.owed
        if batch is None and not (goes_on or position.slot or position.repeats or get_worker_info()):
            raise self._empty()  # No rank had a first batch.
        if batch is not None or not goes_on:
            return batch
        if self._filler is None:
            start = Position.start(len(position.places)).seated(position.seat)
            self._filler = Supply(replace(self._job, epochs=None), start, derive(key, "repeat"))
            for _ in range(position.repeats.get(position.seat.name, 0)):
                self._filler.take()
        return self._filler.take()

    def _deliver(self, batch: Batch, start: int, stop: int) -> None:
        self._stats.add(batch.sources[start:stop], batch.tokens[start:stop])
        if stop == len(batch.sources):
            self._stats.counts["batches"] += 1
            self._stats.counts["repeated_batches"] += self.position.ended
        self._move(batch, start, stop)

    def _move(self, batch: Batch, start: int, stop: int) -> None:
        if not self.position.ended:
            self.position.deliver(batch.slot, batch.at, len(batch.sources), start, stop)
        elif stop == len(batch.sources):
            self.position.repeat()


def _of_item(values: Any, index: int, size: int) -> Any:
    """A task's name is the whole batch's, and an instance with several views has a row for each."""
    if isinstance(values, str):
        return values
    return values[index] if len(values) == size else values[index::size]
