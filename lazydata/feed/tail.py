"""`tail="repeat"` for ranks that cannot ask each other whether they have finished, and so must count."""

from collections import Counter
from contextlib import closing

from lazydata.base.errors import LazyDataError
from lazydata.feed.ranks import Ranks
from lazydata.order.slots import Consumer, Position, SlotBatcher
from lazydata.plan.job import Job


def evens_out(job: Job, rank: Consumer) -> bool:
    """Return whether ranks that finish early get repeated batches."""
    return job.tail == "repeat" and job.epochs is not None and rank.total > 1


def must_count(job: Job, position: Position, ranks: Ranks) -> bool:
    """Return whether the consumer has yet to count the batches that it owes, for which it needs all lanes."""
    return evens_out(job, ranks.consumer) and position.owed is None and not ranks.can_ask


def batches_owed(job: Job, position: Position, rank: Consumer) -> int:
    """Return how many batches this consumer must add for its rank to match the longest, by reading to the end."""
    if (whole := position.with_all_lanes()) is None:
        raise LazyDataError(
            "with tail='repeat', one rank's state resumes only under the process group and without workers, "
            "as it was saved; load ld.merge_states([...]) of all ranks instead"
        )
    by_rank = batches_by_rank(job, whole, rank.total)
    owed = max(by_rank.values(), default=0) - by_rank[rank.number]
    turn = (position.consumer.first_slot(position.slot) - rank.first_slot(position.slot)) // rank.total
    return len(range(turn, owed, position.consumer.total // rank.total))


def batches_by_rank(job: Job, whole: Position, ranks: int) -> Counter[int]:
    """Return how many batches each rank gets from a position of all lanes to the end, by reading that far."""
    job.prepare()
    by_rank: Counter[int] = Counter()
    with closing(job.open(whole, active_lanes=1)) as runtime:
        for index, place in enumerate(whole.places):
            batcher = SlotBatcher(job.plan, runtime.lane(index), whole, job.budget)
            slot = place.slot
            while batcher.batch(slot) is not None:
                by_rank[slot % ranks] += 1
                slot += len(whole.places)
    return by_rank
