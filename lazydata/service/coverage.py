"""How much of each source the lanes have given, and how long a turn keeps them level."""

import json
import math
from collections.abc import Sequence
from statistics import fmean

from lazydata.order.chunk import Cursor
from lazydata.order.lane import Runtime
from lazydata.plan.epochs import EpochMeter
from lazydata.plan.job import Job
from lazydata.service.pieces import has_one_epoch
from lazydata.service.records import LaneRecord
from lazydata.service.wire import Mark

_TURNS_IN_EPOCH = 16


class Coverage:
    def __init__(self, job: Job, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._meter = EpochMeter(job.plan)
        self._epoch_items, self._measured_at = math.inf, 0

    def places(self, cursor: Cursor) -> str:
        """Return what a ledger must keep of a cursor, for the place in its window to be known."""
        return json.dumps(self._meter.places(cursor))

    def report(self, records: Sequence[LaneRecord]) -> dict[str, dict[str, float]]:
        """Return for each source the mean and the least of the lanes' epochs, and the share of its rows seen."""
        by_lane = [
            [float(self._job.epochs or 0)] * len(self._job.labels)
            if record.finished
            else self._epochs(record.lane, record.places or self.places(json.loads(record.cursor)))
            for record in records
        ]
        return {
            label: {"epochs": fmean(epochs), "slowest_lane": min(epochs), "seen": self._share_seen(epochs)}
            for label, epochs in zip(self._job.labels.values(), zip(*by_lane, strict=True), strict=True)
        }

    def turn_items(self, lane: int, mark: Mark, peers: int) -> float:
        """Return the length of a turn by which lanes stay close in the source whose epochs are shortest."""
        if has_one_epoch(self._runtime.lane(lane)) and (peers == 1 or self._job.epochs == 1):
            return math.inf  # The end of the lane's epoch is soon enough.
        if mark.offset >= 2 * self._measured_at:
            epochs = max(self._epochs(lane, self.places(mark.cursor)))
            self._epoch_items, self._measured_at = mark.offset / epochs if epochs else math.inf, mark.offset
        return max(self._epoch_items, mark.offset) / _TURNS_IN_EPOCH

    def _epochs(self, lane: int, places: str) -> list[float]:
        return self._meter.epochs(self._runtime.lane(lane), json.loads(places))

    def _share_seen(self, epochs: Sequence[float]) -> float:
        """Return the share of a source's rows that came at least once. Each epoch gives a lane the next hand."""
        unseen = [1.0] * len(epochs)
        whole_until = 0  # The hands before this one were given whole, counting twice round.
        for place in range(2 * len(epochs)):
            whole, part = divmod(epochs[place % len(epochs)], 1)
            whole_until = max(whole_until, place + int(whole))
            if place < whole_until:
                unseen[place % len(epochs)] = 0
            if place < len(epochs):
                hand = (place + int(whole)) % len(epochs)
                unseen[hand] = unseen[hand] * (1 - part) if self._job.is_shuffled else min(unseen[hand], 1 - part)
        return 1 - fmean(unseen)
