"""Where each pass over a loader begins, in the training process and in DataLoader workers."""

import os
import warnings
import weakref
from dataclasses import replace

from torch.utils.data import get_worker_info

from lazydata.base.errors import LazyDataError
from lazydata.feed.iterator import BatchIterator, Pass
from lazydata.feed.progress import Progress
from lazydata.feed.ranks import Ranks
from lazydata.feed.stats import Stats
from lazydata.feed.workers import WorkerMemory
from lazydata.order.slots import ALONE, Position, repeated_work
from lazydata.order.tally import Tally
from lazydata.order.versions import ORDERS
from lazydata.plan.build import is_reordered
from lazydata.plan.job import Job


class Passes:
    """The next pass goes on from a loaded position, or from where an endless stream stood.

    After a completed pass, a shuffled loader goes on to its next epoch, or its next `steps`. Otherwise it starts over.
    DataLoader workers cannot tell how far their batches were used, so with them each pass is in a new epoch.
    """

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        latest: Pass | None = None,
        progress: Progress | None = None,
        workers: WorkerMemory | None = None,
    ) -> None:
        self.job, self.ranks, self._latest = job, ranks, latest
        self.progress = progress or Progress(job)
        self.workers = workers or WorkerMemory()
        self._pid: int | None = None

    @property
    def latest(self) -> Pass:
        """The latest pass. The first pass is made late, because the process group may start after the loader."""
        self._enter_process()
        self._latest = self._latest or Pass(self.job.start(self.ranks.consumer))
        return self._latest

    @property
    def stats(self) -> Stats:
        self._enter_process()
        return self._stats

    def peek(self) -> Position:
        """Return the latest position, without settling the ranks if there is none yet."""
        return self._latest.position if self._latest else self.job.start(self.ranks.consumer)

    def tally_so_far(self) -> Tally:
        """Return the tally with the epochs of the present pass."""
        iterator = self._iterator()
        return self.progress.tally_after(self.latest.position, iterator.runtime if iterator else None)

    def begin(self, *, flat: bool) -> BatchIterator:
        worker = get_worker_info()
        position = self._start_in_parent() if worker is None else self._start_in_worker(worker.id)
        if self.is_loaded or self.job.endless:
            self._stop_iterator()
        if worker is None:
            self.workers.forget_passes()
        elif position.consumer == self.ranks.consumer:
            position = position.of_worker(worker.id, worker.num_workers)
        if message := repeated_work(len(position.places), position.consumer.total):
            warnings.warn(message, stacklevel=3)
        if worker is not None:
            self.workers.post_pass_epoch(position.epoch)
        iterator = BatchIterator(
            self.job, self.ranks, self.stats, self._new_pass(position), self.progress.count, flat=flat
        )
        self._iterators.add(iterator)
        return iterator

    def load(self, position: Position, job: Job) -> None:
        """Go on from a stored position, unless it is some other consumer's."""
        rank, saved, worker = self.ranks.consumer, position.consumer, get_worker_info()
        if saved in (ALONE, rank):
            position = position.of_consumer(rank)
        elif not (
            worker and saved.total == rank.total * worker.num_workers and saved.number % rank.total == rank.number
        ):
            raise LazyDataError(
                f"this is the state of rank {saved.number} of {saved.total} alone, and this is rank {rank.number} of "
                f"{rank.total}: the other ranks' states are missing; load ld.merge_states([...]) of all of them"
            )
        self._move_to(position)
        tally = position.tally or Tally(job.names)
        self.progress.begin(job, tally.of_worker(worker.id) if worker and saved == rank else tally)
        if job is not self.job:
            self.job = job
            self.stats.relabel(job.labels)
            for iterator in self._iterators:
                iterator.job = job
        self._mark_loaded()

    def skip(self, batches: int) -> None:
        if self.latest.phase == "spent":
            self._new_pass(self._next_start())
        if iterator := self._iterator():
            iterator.skip(batches)
            return
        iterator = BatchIterator(self.job, self.ranks, self.stats, self.latest, self.progress.count, flat=False)
        iterator.skip(batches)
        iterator.close()
        self._mark_loaded()

    def enter_epoch(self, epoch: int) -> None:
        current = self.latest.position.epoch
        if epoch > current or (epoch < current and not self.is_loaded):
            self.progress.leave(self.latest.position)
            self._move_to(self._start_of_epoch(epoch))
            if get_worker_info() is None:
                self.workers.forget_passes()
        else:
            self.latest.is_epoch_named = True

    def close(self) -> None:
        self._enter_process()
        for iterator in list(self._iterators):
            iterator.close()

    def _new_pass(self, start: Position) -> Pass:
        latest = self.latest
        is_over = start.epoch != latest.position.epoch or latest.is_complete(self.job, self.ranks.consumer)
        if is_over and not start.slot:  # A pass that is abandoned and begun again counts once.
            self.progress.leave(latest.position)
        self._latest = Pass(start.of_consumer(start.consumer))
        return self._latest

    def _enter_process(self) -> None:
        """Set up what a forked or unpickled copy cannot take over."""
        if self._pid != os.getpid():
            self._pid, self._has_joined = os.getpid(), False
            self._stats = Stats(self.job.labels)
            if worker := get_worker_info():
                self.progress.enter_worker(worker.id)
            self._iterators: weakref.WeakSet[BatchIterator] = weakref.WeakSet()

    @property
    def is_loaded(self) -> bool:
        return self.latest.phase == "loaded" and not self.workers.hold_position

    def _iterator(self) -> BatchIterator | None:
        latest = self.latest
        for iterator in self._iterators:
            if iterator.current is latest and not iterator.is_closed:
                return iterator
        return None

    def _stop_iterator(self) -> None:
        if iterator := self._iterator():
            iterator.stop()

    def _start_of_epoch(self, epoch: int) -> Position:
        return self.latest.position.restarted(epoch).of_consumer(self.ranks.consumer)

    def _move_to(self, position: Position) -> None:
        self._stop_iterator()
        self.latest.move_to(position)

    def _mark_loaded(self) -> None:
        self.latest.phase = "loaded"
        if get_worker_info() is None:
            self.workers.post_load()
        else:
            self._has_joined = True

    @property
    def _moves_on(self) -> bool:
        """Whether a completed pass is followed by other batches."""
        return ORDERS[self.latest.position.order].moves_on and is_reordered(self.job.plan)

    def _next_start(self) -> Position:
        """Return where the next pass begins, as far as this process knows."""
        latest, position = self.latest, self.latest.position
        if self.is_loaded or self.job.endless:
            return position
        if latest.is_epoch_named or not self._moves_on:
            return self._start_of_epoch(position.epoch)
        if not latest.is_complete(self.job, self.ranks.consumer):
            return latest.start or self._start_of_epoch(position.epoch)
        if self.job.steps is None:
            return self._start_of_epoch(position.epoch + 1)
        return replace(position, pass_slot=position.slot)

    def _start_after_workers(self, start: Position, epoch: int | None) -> Position:
        """Return `start`, unless the passes of DataLoader workers have moved the loader on to another epoch."""
        return start if epoch is None or epoch == start.epoch or not self._moves_on else self._start_of_epoch(epoch)

    def _start_in_parent(self) -> Position:
        return self._start_after_workers(self._next_start(), self.workers.next_epoch())

    def _start_in_worker(self, worker: int) -> Position:
        """Catch up with what the parent has done since it made this copy, and with the passes of earlier workers."""
        if self.job.device is not None:
            raise LazyDataError("device= does not work in DataLoader workers; use num_workers=0, or pin_memory=True")
        self._enter_process()
        if (epoch := self.workers.new_epoch()) is not None:
            self.enter_epoch(epoch)
        is_new, self._has_joined = not self._has_joined, True
        start = self._next_start()
        shared = self.workers.join_pass(start.epoch)
        if shared.is_first or (not is_new and (self.is_loaded or self.job.endless)):
            return start
        if epoch is None and self.is_loaded:  # Earlier workers have used the parent's loaded state.
            self.latest.phase = "running"
            start = self._next_start()
        if self.job.endless and not self._moves_on and epoch is None and worker == 0:
            warnings.warn(
                "new DataLoader workers cannot know where the last ones stopped, so the same batches come again; "
                "keep one iterator, call set_epoch, or use num_workers=0",
                stacklevel=4,
            )
        return self._start_after_workers(start, shared.epoch)
