"""The torch dataset that a training loop iterates, saves and restores."""

import json
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
from torch.utils.data import IterableDataset, get_worker_info

from lazydata.errors import Closed, LazyDataError, whole_number
from lazydata.feed.delivery import Delivery
from lazydata.feed.job import Job
from lazydata.feed.ranks import Ranks, inside_distributed_checkpoint, refuse_second_split, world_seat
from lazydata.feed.stats import Stats
from lazydata.feed.workers import Board
from lazydata.order.slots import ALONE, Position, repeated_work
from lazydata.order.state import State, dump, merge_states, restore
from lazydata.reprs import expression

_PACKED = "lazydata"  # The only key of the state that `torch.distributed.checkpoint` gets.


class Loader(IterableDataset):
    """Made by `.batches` and `.samples`. On a second `iter()`, an endless loader goes on and a finite one restarts."""

    _current: Delivery | None

    def __new__(cls, job: Job | None = None, *rest: Any) -> "Loader":
        # Trainer and others test for `__len__` itself, so only a loader that has a length may define it.
        return super().__new__(_SizedLoader if job is not None and job.steps is not None else cls)

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._job, self._ranks = job, ranks
        self._flat = False
        self._board = Board()
        self._restored = False
        self._adopt()
        self._check_ranks()
        job.prepare()

    def __repr__(self) -> str:
        job, seat = self._job, self._ranks.seat
        options = {name: getattr(job, name) for name in ("seed", "epochs", "steps", "tail", "peer", "device")}
        options["lanes"] = len(self._current.position.places) if self._current else job.lane_count(seat.readers)
        options |= {"rank": seat.number, "world_size": seat.readers} if seat != ALONE else {}
        listed = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"<Loader {expression(job.plan)}.{'samples' if self._flat else 'batches'}({job.batch_size}{listed})>"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._board.missed_load:
            return _missed_load()
        self._check_ranks()
        refuse_second_split(self._ranks.seat)
        previous = self._delivery
        if (worker := get_worker_info()) is None:
            self._restored = self._is_restored
            self._board.forget_workers()
        else:
            self._join(worker.id)
        position = previous.position if self._restored or self._job.endless else self._start(previous.position)
        if worker is not None and position.seat == self._ranks.seat:
            position = position.of_worker(worker.id, worker.num_workers)
        if self._restored or self._job.endless:
            previous.stop()
        if message := repeated_work(len(position.places), position.seat.readers):
            warnings.warn(message, stacklevel=2)
        self._restored = False
        self._current = self._deliver_from(position.seated(position.seat), previous.epoch)
        return _Iterator(self, self._current)

    def state_dict(self) -> State:
        """This rank's position after the last batch delivered, as small plain JSON. It waits for no other rank."""
        if inside_distributed_checkpoint():
            # It keeps one rank's copy of each plain value and loads by key, so it gets the whole job under one key.
            return {_PACKED: json.dumps(self.gather_state())}
        return self._own_state()

    def gather_state(self) -> State:
        """The merged state of all ranks, which resumes on any number of them. Every rank must call it at one step."""
        return merge_states(json.loads(text) for text in self._ranks.gather(json.dumps(self._own_state())))

    def load_state_dict(self, state: State) -> None:
        """Go on from a merged state, or from this rank's own state on the same number of ranks."""
        if isinstance(state, dict) and set(state) == {_PACKED}:
            with suppress(TypeError, ValueError):  # What does not unpack is refused below.
                state = json.loads(state[_PACKED])
        position = restore(state, self._job.plan, recipe=self._job.recipe, batch_size=self._job.batch_size)
        if self._job.lanes not in (None, len(position.places)):
            raise LazyDataError(
                f"the state has {len(position.places)} lanes and this loader has lanes={self._job.lanes}; "
                "leave lanes out to take the state's"
            )
        self._move_to(self._seated(position), state["epoch"])
        self._mark_restored()

    def skip(self, n: int) -> None:
        """Pass over this rank's next `n` batches. They are read and built, but not delivered."""
        self._refuse_unknown_position()
        n, delivery = whole_number("n", n, 0), self._delivery
        if delivery.is_spent:
            delivery = self._current = self._deliver_from(self._start(delivery.position), delivery.epoch)
        delivery.skip(n)
        if not delivery.is_iterated:
            delivery.stop()
            self._mark_restored()

    def set_epoch(self, epoch: int) -> None:
        """Start over in the order, and with the masks, of `epoch`.

        Naming the current epoch changes nothing, and neither does naming an earlier one just after a restore.
        """
        self._enter_epoch(whole_number("epoch", epoch, 0))
        if get_worker_info() is None:
            self._board.post_epoch(epoch)

    def stats(self) -> dict[str, Any]:
        """What this process has read, dropped and delivered, and how long it waited for batches."""
        if get_worker_info() is None and self._board.workers_started:
            warnings.warn("stats() leaves out DataLoader workers; use num_workers=0 to count everything", stacklevel=2)
        running = self._delivery.counts()
        return self._stats.report(running) | self._job.info()

    def close(self) -> None:
        """End every thread and connection. The position stays, and a new `iter()` starts them again."""
        for iterator in list(self._iterators) if self._pid == os.getpid() else ():
            iterator.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        seat = self._ranks.seat
        refuse_second_split(seat)
        position, epoch = self._delivery.position, self._delivery.epoch
        # A spawned worker has no process group, and cloudpickle carries lambdas, which pickle cannot.
        packed = cloudpickle.dumps((self._job, Ranks(*seat), position, epoch))
        return {"packed": packed, "flat": self._flat, "board": self._board, "restored": self._restored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._job, self._ranks, position, epoch = cloudpickle.loads(state["packed"])
        self._flat, self._board, self._restored = state["flat"], state["board"], state["restored"]
        self._adopt()
        self._current = self._deliver_from(position, epoch)

    def _flattened(self) -> "Loader":
        self._flat = True
        self._check_ranks()
        return self

    def _for_ranks(self, ranks: Ranks, batch_size: int | None) -> "Loader":
        """A loader of whole batches for a framework that knows the ranks. It is this one, if that fits."""
        if self._ranks.seat == ranks.seat and not self._flat:
            return self
        job = self._job
        if batch_size is not None:
            steps = job.steps and -(-job.steps * job.batch_size // batch_size)
            job = replace(job, batch_size=batch_size, steps=steps)
        if self._ranks.seat == ALONE:  # The steps were those of the whole job.
            job = replace(job, steps=job.steps and -(-job.steps // ranks.seat.readers), tail=job.tail or "repeat")
        return Loader(job, ranks)

    def _adopt(self) -> None:
        """Set up what belongs to one process."""
        self._pid = os.getpid()
        self._stats = Stats(self._job.labels)
        self._iterators: weakref.WeakSet[_Iterator] = weakref.WeakSet()
        self._current = None
        self._joined = False

    @property
    def _delivery(self) -> Delivery:
        """The latest pass. It is made late, because the process group may start after the loader."""
        current = self._current
        if self._pid != os.getpid():
            self._adopt()
            if current is not None:
                current = self._deliver_from(current.position, current.epoch)
        self._current = current or self._deliver_from(self._start(), 0)
        return self._current

    def _deliver_from(self, position: Position, epoch: int) -> Delivery:
        return Delivery(self._job, self._ranks, position, epoch, self._stats)

    def _start(self, like: Position | None = None) -> Position:
        seat = self._ranks.seat
        return Position.start(len(like.places) if like else self._job.lane_count(seat.readers)).seated(seat)

    def _move_to(self, position: Position, epoch: int) -> None:
        delivery = self._delivery
        delivery.stop()
        delivery.position, delivery.epoch, delivery.is_spent = position, epoch, False

    def _mark_restored(self) -> None:
        self._restored = True
        if get_worker_info() is None:
            self._board.post_load()
        else:
            self._joined = True

    @property
    def _is_restored(self) -> bool:
        """Whether a loaded position still waits for the `iter()` that it applies to."""
        return self._restored and (get_worker_info() is not None or not self._board.workers_started)

    def _enter_epoch(self, epoch: int) -> None:
        delivery = self._delivery
        if epoch > delivery.epoch or (epoch < delivery.epoch and not self._is_restored):
            self._move_to(self._start(delivery.position), epoch)
            self._restored = False
            if get_worker_info() is None:
                self._board.forget_workers()

    def _join(self, worker: int) -> None:
        """Catch up, in a DataLoader worker, with what the parent has done since it made this copy."""
        if self._job.device is not None:
            raise LazyDataError("device= does not work in DataLoader workers; use num_workers=0, or pin_memory=True")
        was_used = self._board.post_start(worker)
        if (epoch := self._board.new_epoch()) is not None:
            self._enter_epoch(epoch)
        elif was_used and not self._joined:
            self._restored = False
            if self._job.endless and worker == 0:
                warnings.warn(
                    "new DataLoader workers cannot know where the last ones stopped, so the same batches come again; "
                    "keep one iterator, call set_epoch, or use num_workers=0",
                    stacklevel=3,
                )
        self._joined = True

    def _own_state(self) -> State:
        self._refuse_unknown_position()
        delivery, job = self._delivery, self._job
        return dump(delivery.position, recipe=job.recipe, epoch=delivery.epoch, batch_size=job.batch_size)

    def _refuse_unknown_position(self) -> None:
        if get_worker_info() is None and self._board.workers_started:
            raise LazyDataError(
                "DataLoader workers hold the position, so this process cannot know it; use torchdata's "
                "StatefulDataLoader and its state_dict(), or num_workers=0 (lazydata has threads of its own)"
            )

    def _seated(self, position: Position) -> Position:
        """A restored position for this reader, unless it is some other reader's."""
        rank, saved, worker = self._ranks.seat, position.seat, get_worker_info()
        if saved in (ALONE, rank):
            return position.seated(rank)
        if worker and saved.readers == rank.readers * worker.num_workers and saved.number % rank.readers == rank.number:
            return position
        raise LazyDataError(
            f"this is the state of rank {saved.number} of {saved.readers} alone, and this is rank {rank.number} of "
            f"{rank.readers}: the other ranks' states are missing; load ld.merge_states([...]) of all of them"
        )

    def _check_ranks(self) -> None:
        if self._flat and self._ranks.guessed and world_seat().readers > 1:
            raise LazyDataError(
                ".samples does not guess its rank in a distributed job, since Trainer and accelerate would split the "
                "stream again. For those pass rank=0, world_size=1, or use lazydata.integrations.trainer.Trainer; "
                "for a DataLoader of your own pass this process's rank and world_size"
            )
        if self._job.epochs is not None and self._job.tail is None and self._ranks.seat.readers > 1:
            raise LazyDataError(
                f"with epochs={self._job.epochs} some ranks end before others, which hangs training; pass "
                "tail='repeat' to train, tail='uneven' to evaluate, or steps=N in place of epochs"
            )


class _SizedLoader(Loader):
    def __len__(self) -> int:
        assert self._job.steps is not None
        return self._job.steps * (self._job.batch_size if self._flat else 1)


class _Iterator:
    """Stops the threads when it is dropped, while the loader keeps the position."""

    def __init__(self, loader: Loader, delivery: Delivery) -> None:
        self._loader, self._delivery = loader, delivery
        self._next: Callable[[], dict[str, Any] | None] = delivery.next_sample if loader._flat else delivery.next_batch
        self._closed = False
        self._release = weakref.finalize(self, delivery.release)
        delivery.is_iterated = True
        loader._iterators.add(self)

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._closed:
            raise Closed("the loader was closed; call iter() on it to go on")
        if (values := self._next()) is None:
            self._delivery.is_spent = True
            raise StopIteration
        self._loader._restored = False
        return values

    def close(self) -> None:
        self._closed = True
        self._release()


def _missed_load() -> Iterator[dict[str, Any]]:
    """Raises from `next`, because an error from `iter` kills a persistent worker and loses the message."""
    yield from ()
    raise LazyDataError("persistent workers cannot see a state loaded after they started; make a new DataLoader")
