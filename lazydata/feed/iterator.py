"""The iterator of a local loader: it hands out batches and moves the position as it does."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from lazydata.base.errors import Closed, LazyDataError
from lazydata.feed.collate import item_values
from lazydata.feed.parcel import Parcel
from lazydata.feed.ranks import Ranks
from lazydata.feed.slot_producer import SlotBatch, SlotProducer
from lazydata.feed.stats import Stats
from lazydata.feed.tail import batches_owed, evens_out
from lazydata.order.lane import Runtime
from lazydata.order.slots import ALONE, Consumer, Position
from lazydata.plan.job import Job

CLOSED = "the loader was closed; call iter() on it to go on"
Count = Callable[[NDArray[np.int64]], None]
"""Takes note of the tokens of each source that the run has passed."""


@dataclass
class Pass:
    """One time through a loader. It outlives its iterator, so that the position can still be saved."""

    position: Position
    phase: Literal["loaded", "running", "spent"] = "running"
    """A loaded pass waits for the next `iter()` to go on with it. A spent pass was iterated to its end."""
    is_epoch_named: bool = False
    """Whether `set_epoch` has named the epoch of the next pass."""
    fullness: float = 1.0
    """The items of the latest batch, as a multiple of the usual number."""
    start: Position | None = field(init=False)
    """An abandoned pass begins again here, or at the start of its epoch if this is None."""

    def __post_init__(self) -> None:
        self.move_to(self.position)

    def move_to(self, position: Position) -> None:
        self.position, self.phase, self.is_epoch_named = position, "running", False
        self.start = position.of_consumer(position.consumer) if position.pass_slot else None

    def is_complete(self, job: Job, rank: Consumer) -> bool:
        """Return whether the pass is known to have given all its batches."""
        if job.steps is not None:
            return self.position.has_taken(job.steps, rank.total)
        # Under `tail="repeat"`, a rank whose own batches have ended may still owe some.
        return self.phase == "spent" or (self.position.ended and (job.tail != "repeat" or rank.total == 1))


class BatchIterator:
    """An iterator's threads start at the next batch, also after `stop` or an error, and end when it is dropped."""

    def __init__(self, job: Job, ranks: Ranks, stats: Stats, current: Pass, count: Count, *, flat: bool) -> None:
        self.job, self._ranks, self._stats, self._flat = job, ranks, stats, flat
        self.current, self._count = current, count
        self.is_closed, self._is_in_worker = False, get_worker_info() is not None
        self._rank = ranks.consumer
        self._repeats = evens_out(job, self._rank)
        self._producer: SlotProducer | None = None
        self._repeater: SlotProducer | None = None
        self._unfinished: tuple[SlotBatch, int] | None = None  # A batch, and the next of its samples.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if self.is_closed:
            raise Closed(CLOSED)
        made, start = self._unfinished or (self._take(), 0)
        self.current.phase = "spent" if made is None else "running"
        if made is None:
            raise StopIteration
        size = len(made.batch.sources)
        if not self._flat:
            self._deliver(made, 0, size)
            return Parcel(made.batch.values) if self._is_in_worker else made.batch.values
        # Whoever batches the samples again needs equally many from each rank, so a short batch is gone through again.
        samples = made.room if self._repeats else size
        self._unfinished = (made, start + 1) if start + 1 < samples else None
        if start < size:
            self._deliver(made, start, start + 1)
        return {name: item_values(values, start % size, size) for name, values in made.batch.values.items()}

    @property
    def runtime(self) -> Runtime | None:
        """The runtime of the threads, while they are at work."""
        return self._producer.runtime if self._producer else None

    def skip(self, batches: int) -> None:
        for _ in range(batches):
            made, start = self._unfinished or (self._take(), 0)
            self._unfinished = None
            if made is None:
                return
            if start < len(made.batch.sources):
                self._move(made, start, len(made.batch.sources))

    def stop(self) -> None:
        producers = self._producer, self._repeater
        self._producer = self._repeater = self._unfinished = None
        for producer in filter(None, producers):
            producer.close()

    def close(self) -> None:
        self.is_closed = True
        self.stop()

    def _take(self) -> SlotBatch | None:
        asked, position = time.perf_counter(), self.current.position
        try:
            made = self._take_or_repeat(position) if self._repeats else self._take_new(position)
        except BaseException:
            self.stop()
            raise
        if made is None:
            self.stop()
        else:
            self._stats.waited_since(asked)
        return made

    def _take_new(self, position: Position) -> SlotBatch | None:
        if position.ended or (self.job.steps is not None and position.has_taken(self.job.steps, self._rank.total)):
            return None
        producer = self._producer = self._producer or SlotProducer(self.job, position, self._stats)
        made = producer.take()
        if made is None and not position.slot and (position.consumer == ALONE or self.job.is_empty(position)):
            self.stop()
            raise self._empty_stream_error()
        position.ended = made is None
        return made

    def _take_or_repeat(self, position: Position) -> SlotBatch | None:
        asks_others = self._ranks.can_ask
        if not asks_others and position.owed is None:
            position.owed = batches_owed(self.job, position, self._rank)
        made = self._take_new(position)
        goes_on = self._ranks.any(made is not None, device=self.job.device) if asks_others else position.owed
        if made is not None or not goes_on:
            return made
        if self._repeater is None:
            start = position.restarted(position.epoch).of_consumer(position.consumer)
            self._repeater = SlotProducer(self.job, start, self._stats, repeating=True)
            for _ in range(position.repeats.get(position.consumer.name, 0)):
                self._repeater.take()
        return self._repeater.take()

    def _empty_stream_error(self) -> LazyDataError:
        dropped = self._stats.report()["dropped"]
        message = (
            "the stream is empty: its sources have no rows, or nothing is left of them "
            f"(dropped: {dropped}); check the files, the split and any filter"
        )
        if "other_split_rows" in dropped:
            message += ". If these rows are one side of an earlier holdout, give this one a seed="
        if self.job.drop_last:
            message += ", and that a lane has a whole batch for drop_last"
        return LazyDataError(message)

    def _deliver(self, made: SlotBatch, start: int, stop: int) -> None:
        self._stats.add(made.batch, start, stop, repeated=self.current.position.ended)
        self.current.fullness = made.fullness
        self._move(made, start, stop)

    def _move(self, made: SlotBatch, start: int, stop: int) -> None:
        position, size = self.current.position, len(made.batch.sources)
        self._count(made.batch.tokens_by_source(start, stop))
        if not position.ended:
            position.deliver(made.slot, made.at, size, start, stop)
        elif stop == size:
            position.repeat()
