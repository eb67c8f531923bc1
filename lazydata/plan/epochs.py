"""How many epochs of each source a lane has given, worked out from its cursor."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lazydata.base.errors import Closed, LazyDataError
from lazydata.order.budget import Budget
from lazydata.order.carryover.front import weighted_places
from lazydata.order.chunk import Cursor
from lazydata.order.cutter import BatchCutter
from lazydata.order.lane import Lane
from lazydata.order.piles import top_stage
from lazydata.order.stage import Stage
from lazydata.order.stages.read import Read, source_cursors
from lazydata.sources.survey import survey

_SURVEY_BYTES = 4 << 20

Places = Sequence[Sequence[tuple[float, Cursor]]]
"""For each source, some of its cursors with weights, whose mean is how far its rows have been given out."""


class EpochMeter:
    """Measures the lanes of one plan. Where files do not count their rows, it estimates them once from a sample."""

    def __init__(self, plan: Stage) -> None:
        self._plan = plan
        self._rows_per_byte: dict[str, float] = {}

    def places(self, cursor: Cursor) -> Places:
        """Return the places in a cursor as the stages gave it. A stored one tells only where its windows begin."""
        return weighted_places(top_stage(self._plan, cursor), cursor)

    def places_of_stored(self, lane: Lane, cursor: Cursor, budget: Budget) -> Places:
        """Return the places in a stored cursor, by making the lane's next batch again."""
        batch = cursor and BatchCutter(self._plan, replace(lane, counts=Counter()), cursor, budget).cut()
        return self.places(batch.at(0) if batch else cursor)

    def epochs(self, lane: Lane, places: Places) -> list[float]:
        """Return how many epochs of each source, by its number, the lane has given."""
        return [
            sum(weight * self.epochs_at(read, source_lane, place) for weight, place in weighted)
            for (read, source_lane, _), weighted in zip(source_cursors(self._plan, lane, None), places, strict=True)
        ]

    def epochs_at(self, read: Read, lane: Lane, cursor: Cursor) -> float:
        """Return the epochs before a source's cursor. Only whole ones count if it cannot be read."""
        if len(cursor) == 2:  # See `Stage.own_epochs`.
            return cursor[0] + min(cursor[1] * lane.runtime.lane_count, 1)
        try:
            return read.epochs_covered(lane, cursor, partial(self._surveyed, lane)) if any(cursor) else 0.0
        except Closed:
            raise
        except LazyDataError:  # Whoever reads the lane meets that fault.
            return float(cursor[0])

    def _surveyed(self, lane: Lane) -> float:
        if lane.path not in self._rows_per_byte:
            found = survey(lane.runtime.sources[lane.path], lane.demand.columns, _SURVEY_BYTES)
            self._rows_per_byte[lane.path] = found.rows / (found.stored_bytes or float("inf"))
        return self._rows_per_byte[lane.path]
