"""One epoch of a plan on the calling thread, in one lane."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from lazydata.order.budget import Budget
from lazydata.order.chunk import Chunk
from lazydata.order.cutter import BatchCutter
from lazydata.order.lane import Runtime
from lazydata.order.slots import ALONE
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Turns
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.job import Job


@contextmanager
def one_epoch(
    plan: Stage, columns: tuple[str, ...] | None = None, order: int = NEWEST_ORDER
) -> Iterator[tuple[Runtime, Iterator[Chunk]]]:
    """Open a runtime, and give it with the items of `.batches(1, epochs=1, lanes=1)`."""
    job = Job(plan, Budget(1), epochs=1, lanes=1, order=order)
    job.prepare()
    with closing(job.open(job.start(ALONE))) as runtime:
        lane = runtime.lane(0).asking(columns=columns)
        if isinstance(plan, Turns):
            yield runtime, iter(BatchCutter(plan, lane, None, job.budget))
        else:
            yield runtime, plan.read(lane, None)
