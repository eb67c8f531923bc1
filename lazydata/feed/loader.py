"""The torch dataset that a training loop iterates, saves and restores."""

import copy
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
from torch.utils.data import IterableDataset, get_worker_info

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.feed.allowing import Allowing
from lazydata.feed.callers import inside_distributed_checkpoint, refuse_pickled_checkpoint, refuse_second_split
from lazydata.feed.passes import Passes
from lazydata.feed.progress import progress_report
from lazydata.feed.ranks import Ranks, world_rank
from lazydata.feed.tail import must_count
from lazydata.order.slots import ALONE, Position
from lazydata.order.tally import Tally
from lazydata.plan.changing.resuming import resumed
from lazydata.plan.job import Job
from lazydata.plan.reprs import expression
from lazydata.plan.state import State, gathered

_PACKED = "lazydata"  # The only key of the state that `torch.distributed.checkpoint` gets.


class Loader(IterableDataset):
    """A loader is what `.batches` and `.samples` return, and what a training loop iterates.

    On a second `iter()`, an endless loader goes on. So does a shuffled one whose pass was completed, to its next epoch
    or its next `steps` batches. Any other begins its pass again.
    """

    def __new__(cls, job: Job | None = None, *rest: Any) -> "Loader":
        # Trainer and others test for `__len__` itself, so only a loader that has a length may define it.
        return super().__new__(_SizedLoader if job is not None and job.steps is not None else cls)

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._passes = Passes(job, ranks)
        self._flat = False
        self._check_ranks()
        job.prepare()

    def __repr__(self) -> str:
        job, rank = self._job, self._ranks.consumer
        options = {name: getattr(job, name) for name in ("seed", "epochs", "steps", "tail", "peer", "device")}
        options["lanes"] = len(self._passes.peek().places)
        options |= {"rank": rank.number, "world_size": rank.total} if rank != ALONE else {}
        listed = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"<Loader {expression(job.plan)}.{'samples' if self._flat else 'batches'}({job.budget}{listed})>"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._passes.workers.missed_load:
            return _refuse_missed_load()
        self._check_ranks()
        refuse_second_split(self._ranks.consumer)
        return self._passes.begin(flat=self._flat)

    def state_dict(self) -> State:
        """Return this rank's position after the last batch delivered, as small plain JSON. No other rank is asked."""
        if inside_distributed_checkpoint():
            # It keeps one rank's copy of each plain value and loads by key, so it gets the whole job under one key.
            return {_PACKED: json.dumps(self.gather_state())}
        return self._rank_state()

    def gather_state(self) -> State:
        """Return the merged state of all ranks, which resumes on any number. Every rank must call it at one step."""
        return LoaderView(self).merge_with_other_ranks(self._rank_state())

    def load_state_dict(self, state: State, allow: Iterable[str] = ()) -> None:
        """Go on from a merged state, or from this rank's own state on the same number of ranks.

        `allow` names the ways in which this loader may differ from the one that a merged state was saved with:
        "weights", "sources", "task", "filters" and "lanes". Where nothing can tell which rows of the open shuffle
        windows were given, as when a source is gone or a function was edited, "repeats" lets them be given again.
        """
        if isinstance(state, dict) and set(state) == {_PACKED}:
            with suppress(TypeError, ValueError):  # What does not unpack is refused below.
                state = json.loads(state[_PACKED])
        rank = self._ranks.consumer
        job, position = resumed(self._job, state, allow, rank=rank)
        self._passes.load(position, job)
        if job.steps is not None and (taken := position.slot - position.pass_slot) > job.steps * rank.total:
            warnings.warn(
                f"the state's ranks have taken {taken:,} batches in all, so none is left of steps={job.steps} on "
                f"{rank.total} rank(s); raise steps, or leave it out and count the steps in your loop",
                stacklevel=2,
            )
        if position.history and position.history.count != _change_count(state):
            # Ranks may share lanes, and only one of them counts a lane's rows.
            dropped = sum(rows for lane, rows in position.history.half_used.items() if lane % rank.total == rank.number)
            self._passes.stats.note({"dropped.half_used_rows": dropped})

    def allowing(self, *words: str | Iterable[str]) -> Allowing:
        """Return a stand-in for this loader whose `load_state_dict(state)` passes these words as `allow`.

        It is for code that restores objects by itself, as in `dcp.load({"loader": loader.allowing("weights")}, ...)`.
        """
        return Allowing(self, words)

    def skip(self, n: int) -> None:
        """Pass over this rank's next `n` batches. They are read and built, but not delivered."""
        self._refuse_unknown_position()
        self._passes.skip(whole_number("n", n, 0))

    def set_epoch(self, epoch: int) -> None:
        """Start over in the order, and with the masks, of `epoch`.

        Naming the current epoch keeps the next pass in it, and does not disturb one that is under way. Naming an
        earlier one just after a restore changes nothing.
        """
        self._passes.enter_epoch(whole_number("epoch", epoch, 0))
        if get_worker_info() is None:
            self._passes.workers.post_epoch(epoch)

    def stats(self) -> dict[str, Any]:
        """Return what this process has read, dropped and delivered, and how long it waited for batches."""
        if self._passes.workers.hold_position:
            warnings.warn("stats() leaves out DataLoader workers; use num_workers=0 to count everything", stacklevel=2)
        history = self._passes.peek().history
        changes = {"changes": copy.deepcopy(history.summed().changes)} if history else {}
        return self._passes.stats.report() | self._job.info() | changes

    def progress(self) -> dict[str, Any]:
        """Return each source's `tokens` and `epochs` since the run began, in all ranks. Every rank must call it."""
        self._refuse_unknown_position()
        return progress_report(self._job, self._ranks, self._passes.tally_so_far())

    @property
    def source_names(self) -> list[str]:
        """The name of each of the `source_ids`."""
        return list(self._job.labels.values())

    def close(self) -> None:
        """End every thread and connection. The position stays, and a new `iter()` starts them again."""
        self._passes.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        refuse_pickled_checkpoint()
        refuse_second_split(self._ranks.consumer)
        # A spawned worker has no process group, and cloudpickle carries lambdas, which pickle cannot.
        passes = self._passes
        packed = cloudpickle.dumps((self._job, Ranks(*self._ranks.consumer), passes.latest, passes.progress))
        return {"packed": packed, "workers": self._passes.workers, "flat": self._flat}

    def __setstate__(self, state: dict[str, Any]) -> None:
        job, ranks, latest, progress = cloudpickle.loads(state["packed"])
        self._passes, self._flat = Passes(job, ranks, latest, progress, state["workers"]), state["flat"]

    @property
    def _job(self) -> Job:
        return self._passes.job

    @property
    def _ranks(self) -> Ranks:
        return self._passes.ranks

    def _flattened(self) -> "Loader":
        self._flat = True
        self._check_ranks()
        return self

    def _rank_state(self) -> State:
        self._refuse_unknown_position()
        return _state_at(self._job, self._ranks, self._passes.latest.position, self._passes.progress.tally())

    def _refuse_unknown_position(self) -> None:
        if self._passes.workers.hold_position:
            raise LazyDataError(
                "DataLoader workers hold the position, so this process cannot know it; use torchdata's "
                "StatefulDataLoader and its state_dict(), or num_workers=0 (lazydata has threads of its own)"
            )

    def _check_ranks(self) -> None:
        if self._flat and self._ranks.guessed and world_rank().total > 1:
            raise LazyDataError(
                ".samples does not guess its rank in a distributed job, since Trainer and accelerate would split the "
                "stream again. For those pass rank=0, world_size=1, or use lazydata.integrations.trainer.Trainer; "
                "for a DataLoader of your own pass this process's rank and world_size"
            )
        if self._job.epochs is not None and self._job.tail is None and self._ranks.consumer.total > 1:
            raise LazyDataError(
                f"with epochs={self._job.epochs} some ranks end before others, which hangs training; pass "
                "tail='repeat' to train, tail='uneven' to evaluate, or steps=N in place of epochs"
            )


class _SizedLoader(Loader):
    def __len__(self) -> int:
        assert self._job.steps is not None
        return self._job.steps * (self._job.budget.items if self._flat else 1)


@dataclass(frozen=True)
class LoaderView:
    """All that a trainer may ask of a loader beyond its public methods. Asking never moves the loader's position.

    A trainer that needs other options makes a new loader: `Loader(replace(view.job, ...), view.ranks)`.
    """

    _loader: Loader

    @property
    def job(self) -> Job:
        """The loader's plan and options. Loading a state may replace them."""
        return self._loader._job

    @property
    def ranks(self) -> Ranks:
        """The ranks that share the loader's stream, and this process's place among them."""
        return self._loader._ranks

    @property
    def gives_samples(self) -> bool:
        """Whether the loader was made by `.samples`, and so gives single items."""
        return self._loader._flat

    @property
    def epoch(self) -> int:
        """The epoch of the loader's position, numbered as for `set_epoch`."""
        return self._loader._passes.latest.position.epoch

    @property
    def fullness(self) -> float:
        """The items of the latest batch, as a multiple of the usual number. Under a token budget, it averages 1."""
        return self._loader._passes.latest.fullness

    @property
    def is_changed_run(self) -> bool:
        """Whether the run has ever gone on from a state with a stream that differed from the state's."""
        return self._loader._passes.latest.position.history is not None

    @property
    def has_loaded_position(self) -> bool:
        """Whether the next `iter()` goes on from where `load_state_dict` or `skip` has put the loader."""
        return self._loader._passes.is_loaded

    def bookmark(self) -> Callable[[], State]:
        """Return a function that gives this moment's `state_dict()`. That is cheap enough for every batch."""
        passes = self._loader._passes
        position, tally = passes.latest.position, passes.progress.tally()
        return partial(_state_at, self.job, self.ranks, position.of_consumer(position.consumer), tally.copy())

    def state_at_start_of(self, epoch: int) -> State:
        """Return the state that this rank would have at the start of `epoch`."""
        passes = self._loader._passes
        start = passes.latest.position.restarted(epoch)
        tally = passes.tally_so_far() if epoch > self.epoch else passes.progress.tally()
        return self.job.state(start.of_consumer(self.ranks.consumer), tally)

    def merge_with_other_ranks(self, state: State) -> State:
        """Return the whole job's state, given this rank's. Every rank must call it, with states of the same step."""
        return gathered(state, partial(self.ranks.gather, device=self.job.device))


def _state_at(job: Job, ranks: Ranks, position: Position, tally: Tally) -> State:
    if must_count(job, position, ranks) and not position.is_at_start and (whole := position.with_all_lanes()):
        return job.state(whole, tally, all_lanes=True)
    return job.state(position, tally)


def _change_count(state: State) -> int:
    return state["history"]["changes"][-1]["number"] if "history" in state else 0


def _refuse_missed_load() -> Iterator[dict[str, Any]]:
    """Raise from `next`, because an error from `iter` kills a persistent worker and loses the message."""
    yield from ()
    raise LazyDataError("persistent workers cannot see a state loaded after they started; make a new DataLoader")
