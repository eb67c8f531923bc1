"""One timed run over some batches, by a consumer that does nothing but sleep."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from lazydata.benching.meter import Meter

LONG_START_SHARE = 0.25  # With a longer start, a run has seen only a few bursts of work.


@dataclass(frozen=True)
class Run:
    waits: list[float]
    """The seconds for which the consumer waited for each batch, the first included."""
    seconds: float
    cpu_seconds: float
    start_seconds: float = 0.0
    """The time that the loader took to settle before the run began."""

    def rates(self, tokens: int, instances: int) -> dict[str, float]:
        """Return the figures of a run that delivered this much. They cover the wait for the first batch too."""
        return {
            "tokens_per_second": tokens / self.seconds,
            "tokens_per_cpu_second": tokens / max(self.cpu_seconds, 1e-3),  # The clock of Windows is coarse.
            "instances_per_second": instances / self.seconds,
            "first_batch_seconds": self.waits[0],
            "seconds": self.seconds,
            "cpu_seconds": self.cpu_seconds,
        }


def timed_run(
    batches: Iterable[object], meter: Meter, *, seconds: float, step_time: float = 0.0, multiple: int = 1
) -> Run:
    """Take a `multiple` of batches, until `seconds` after the first. Sleep for `step_time` after each."""
    meter.restart()
    waits: list[float] = []
    asked = 0.0
    for _ in batches:
        now = meter.seconds
        waits.append(now - asked)
        if now - waits[0] >= seconds and len(waits) % multiple == 0:
            break
        if step_time:
            time.sleep(step_time)
        asked = meter.seconds
    return Run(waits, meter.seconds, meter.cpu_seconds)


def settled_run(batches: Iterable[object], meter: Meter, *, lanes: int, seconds: float, step_time: float = 0.0) -> Run:
    """Time a loader from when each of its `lanes` has given a batch, until each has given equally many.

    Lanes work in bursts, such as a shuffle window each. A run that began or ended amid those would be charged for
    batches that it never took.
    """
    meter.restart()
    rest = iter(batches)
    for _ in islice(rest, lanes):
        pass
    start_seconds = meter.seconds
    run = timed_run(rest, meter, seconds=seconds, step_time=step_time, multiple=2 if step_time else lanes)
    return replace(run, start_seconds=start_seconds)


def spread(waits: Sequence[float]) -> dict[str, float] | None:
    """Return the median, two percentiles and the longest of `waits`, or None if there are none."""
    if not waits:
        return None
    return dict(zip(("median", "p95", "p99", "longest"), np.percentile(waits, [50, 95, 99, 100]).tolist(), strict=True))
