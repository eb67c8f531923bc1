"""`ld.bench`: measure a stream as one rank of a training job."""

import io
import logging
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.benching.forecast import forecast
from lazydata.benching.limits import limiting_stage
from lazydata.benching.meter import Meter
from lazydata.benching.printing import print_figures
from lazydata.benching.runs import settled_run, spread, timed_run
from lazydata.feed.loader import LoaderView
from lazydata.feed.slot_producer import batches_ahead, threads_for, usable_cores
from lazydata.order.budget import USUAL_BATCH_SIZE
from lazydata.stream import Stream

_log = logging.getLogger("lazydata")
_SLOW_START_SECONDS = 1


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The result of `ld.bench`. It prints as the command does."""

    figures: dict[str, Any]
    """What `lazydata bench --json` prints."""

    def __repr__(self) -> str:
        print_figures(self.figures, text := io.StringIO())
        return text.getvalue()


def bench(
    stream: Stream,
    batch_size: int | None = None,
    *,
    max_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    step_time: float | None = None,
    ranks: int = 1,
    compare: bool = False,
    seconds: float = 10,
    epochs: int = 1,
    threads: int | None = None,
    lanes: int | None = None,
) -> Benchmark:
    """Measure how fast `stream` gives batches, what limits it, and whether it would keep a training loop fed.

    The options of the batches, `threads` and `lanes` are those of `.batches`. The batch size is 32 by default.

    Args:
        step_time: The seconds that a rank trains on one batch. With it, the report says how much a rank would wait.
        ranks: The ranks on this machine. The first is measured, with its share of the data and of the threads.
        compare: Whether to time the equivalent streaming `datasets` pipeline too.
        seconds: Each run stops this long after its first batch.
        epochs: The run at the top rate stops after this many epochs, if that is sooner.
    """
    if not isinstance(stream, Stream):
        raise LazyDataError(f"ld.bench needs a stream, such as ld.load('recipe.yaml'), not {stream!r:.80}")
    if step_time is not None and not (isinstance(step_time, Real) and 0 < step_time < math.inf):
        raise LazyDataError(f"step_time={step_time!r} is not usable; pass the seconds for one batch, above 0")
    if not (isinstance(seconds, Real) and seconds >= 0) or (step_time and seconds == math.inf):
        raise LazyDataError(f"seconds={seconds!r} is not usable; pass how long a run may take")
    ranks, epochs, compare = whole_number("ranks", ranks), whole_number("epochs", epochs), switch("compare", compare)
    budget = stream._budget(batch_size, max_tokens, pad_to_multiple_of, usual=USUAL_BATCH_SIZE)
    threads = threads_for(ranks) if threads is None else threads
    options = budget.options() | {"rank": 0, "world_size": ranks, "threads": threads, "lanes": lanes}

    with Meter() as meter:
        with stream.batches(**options, epochs=epochs, tail="uneven") as loader:
            prepare_seconds = meter.seconds
            top = timed_run(loader, meter, seconds=seconds)
            stats, view = loader.stats(), LoaderView(loader)
        if not top.waits:
            raise LazyDataError(f"the first of {ranks} ranks got no batch (dropped: {stats['dropped']}); use more data")
        own_lanes = len(view.job.start(view.ranks.consumer).own_lanes)
        threads = min(threads, own_lanes)
        figures = stats | top.rates(stats["tokens"], stats["instances"])
        figures |= {"prepare_seconds": prepare_seconds, "peak_memory_mb": meter.peak_megabytes}
        figures |= {"ranks": ranks, "threads": threads, "waits": spread(top.waits[1:])}
        figures["limit"] = limiting_stage(stream._plan, stats, top.seconds)
        if step_time is not None:
            if top.waits[0] > _SLOW_START_SECONDS:
                _log.warning("lazydata: two more runs follow, and each first waits for a batch from every lane")
            # These runs are endless, since a short epoch is mostly its start, and training goes on into the next.
            with stream.batches(**options) as loader:
                sustained = settled_run(loader, meter, lanes=own_lanes, seconds=seconds)
                whole_seconds = sustained.start_seconds + sustained.seconds
                figures["limit"] = limiting_stage(stream._plan, loader.stats(), whole_seconds)
            with stream.batches(**options) as loader:
                paced = settled_run(loader, meter, lanes=own_lanes, seconds=seconds, step_time=step_time)
            queued = threads * batches_ahead(budget.usual_items)
            machine = {"ranks": ranks, "cores": usable_cores(), "queued": queued}
            figures["forecast"] = forecast(sustained, paced, step_time=float(step_time), **machine)
        if compare:
            from lazydata.benching.peer import time_datasets

            size = max(stats["instances"] // stats["batches"], 1) if budget.tokens else budget.items
            figures["datasets"] = time_datasets(
                stream._plan, meter, batch_size=size, ranks=ranks, seconds=seconds, epochs=epochs
            )
    return Benchmark(figures)
