"""`tail="repeat"` for ranks that cannot ask each other whether they have finished, and so must count."""

from collections import Counter
from contextlib import closing

from lazydata.errors import LazyDataError
from lazydata.feed.job import Job
from lazydata.order.read import sources_of
from lazydata.order.slots import LaneBatches, Position, Seat
from lazydata.order.stage import Lane, Run
from lazydata.sources.base.session import Session


def batches_owed(job: Job, position: Position, rank: Seat, key: int) -> int:
    """How many extra batches this reader must add for its rank to match the longest. Reads the rest of the stream."""
    if position.step:
        raise LazyDataError(
            "with tail='repeat', one rank's state resumes only under the process group and without workers, "
            "as it was saved; load ld.merge_states([...]) of all ranks instead"
        )
    job.prepare()
    lanes = len(position.places)
    by_rank: Counter[int] = Counter()
    with closing(Session()) as session:
        run = Run(sources_of(job.plan), session)
        for index, place in enumerate(position.places):
            cutter = LaneBatches(job.plan, Lane(run, index, lanes, key, job.epochs), position, job.batch_size)
            slot = place.slot
            while cutter.batch(slot) is not None:
                by_rank[slot % rank.readers] += 1
                slot += lanes
    owed = max(by_rank.values(), default=0) - by_rank[rank.number]
    turn = (position.seat.first_slot(position.slot) - rank.first_slot(position.slot)) // rank.readers
    return len(range(turn, owed, position.seat.readers // rank.readers))
