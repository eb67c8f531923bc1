"""Each source's tokens and epochs since the run began, for `loader.progress()`."""

import json
import warnings
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazydata.feed.ranks import Ranks
from lazydata.order.lane import Runtime
from lazydata.order.slots import ALONE, LanePosition, Position
from lazydata.order.stages.mix import gives_all
from lazydata.order.tally import Epochs, Tally, mean_epochs
from lazydata.plan.epochs import EpochMeter
from lazydata.plan.job import Job


class _PassEpochs:
    """Tells the epochs that a consumer's lanes have given in a pass. A lane is measured again only if it has moved."""

    def __init__(self, job: Job) -> None:
        self.job, self._meter = job, EpochMeter(job.plan)
        self._known: dict[int, tuple[LanePosition, Epochs]] = {}

    def at(self, position: Position, running: Runtime | None = None) -> Epochs:
        """Return the mean over the lanes. The runtime that is `running` them, if any, spares opening the sources."""
        job = self.job
        if position.ended and job.epochs is not None and all(gives_all(stage) for _, stage in job.plan.walk()):
            return dict.fromkeys(job.names, float(job.epochs))
        places = {lane: position.places[lane] for lane in position.own_lanes}
        if moved := [lane for lane, place in places.items() if self._known.get(lane, [None])[0] is not place]:
            with nullcontext(running) if running else closing(job.open(position, active_lanes=1)) as runtime:
                self._known |= {lane: (places[lane], self._of_lane(runtime, lane, places[lane])) for lane in moved}
        return mean_epochs([self._known[lane][1] for lane in places])

    def _of_lane(self, runtime: Runtime, index: int, place: LanePosition) -> Epochs:
        lane, meter = runtime.lane(index), self._meter
        if (cursor := place.live_cursor()) is not None:
            places = meter.places(cursor)
        else:
            places = meter.places_of_stored(lane, place.cursor(), self.job.budget)
        return dict(zip(self.job.names, meter.epochs(lane, places), strict=True))


class Progress:
    """A loader's tally. The epochs of a pass that is over join it only when asked for, as that may open sources."""

    def __init__(self, job: Job) -> None:
        self.begin(job, Tally(job.names))

    def begin(self, job: Job, tally: Tally) -> None:
        self._tally, self._epochs = tally, _PassEpochs(job)
        self._left: list[Position] = []

    def count(self, tokens: NDArray[np.int64]) -> None:
        self._tally.add(tokens)

    def leave(self, position: Position) -> None:
        """Note the position at which a pass has given way to another."""
        if position.slot:
            self._left.append(position.of_consumer(position.consumer))

    def enter_worker(self, worker: int) -> None:
        self._tally = self._tally.of_worker(worker)

    def tally(self) -> Tally:
        """Return the tally, whose epochs are those before the present pass."""
        while self._left:
            self._tally = self._tally.after_pass(self._epochs.at(self._left[0]))
            del self._left[0]
        return self._tally

    def tally_after(self, position: Position, running: Runtime | None) -> Tally:
        """Return the tally as it would be if the present pass ended at `position`."""
        return self.tally().after_pass(self._epochs.at(position, running))


def progress_report(job: Job, ranks: Ranks, tally: Tally) -> dict[str, Any]:
    """Return the whole job's progress, given this rank's tally with its present pass."""
    if ranks.can_ask and ranks.consumer != ALONE:
        parts = ranks.gather(json.dumps(tally.to_json(is_alone=False)), device=job.device)
        tallies = [Tally.from_json(json.loads(part), tally.names) for part in parts]
    else:
        tallies = [tally]
        if ranks.consumer != ALONE and tally.own_tokens():
            warnings.warn(
                "there is no process group to ask, so progress() lacks the other ranks' tokens since this loader "
                "began; pass group= to .batches, or load ld.merge_states([...]) of all ranks and ask then",
                stacklevel=3,
            )
    whole, labels = Tally.of_all(tallies), dict(zip(job.names, job.labels.values(), strict=True))
    sources = {
        labels.get(name, name): {"tokens": whole.merged[name], "epochs": whole.passes.get(name, 0.0)}
        for name in dict.fromkeys([*job.names, *whole.merged, *whole.passes])
    }
    report = {"tokens": whole.merged.total(), "sources": sources}
    return report | ({"tokens_counted_from_batch": whole.first_slot} if whole.first_slot else {})
