"""Where exactly a lane of the stored run stands in each source, found by reading its open windows once more."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.remainder import WHOLE_ROW, Edges, Place, Remainder, place_of
from lazydata.order.chunk import DEALT_INDEX, DEALT_POOL, DEALT_ROUND, END, EPOCH, SOURCE, START, STOP, Cursor
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage, Unfinished, subpath
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read, source_cursors, sources_of
from lazydata.order.stages.shuffle import Shuffle
from lazydata.plan.lineage import input_name


class Replay:
    """`removed` are the paths of sources that do not go on. With `may_repeat`, it does without those that fail."""

    def __init__(self, plan: Stage, lane: Lane, cursor: Cursor, removed: Collection[str], *, may_repeat: bool) -> None:
        self._removed, self._may_repeat = removed, may_repeat
        self.times: dict[str, float] = _times(plan, lane, cursor, "")
        """How far each mix is into its schedule, by its name."""
        self.window = 0
        """Beyond the number of any window so far."""
        self.regrouped_rows = 0
        self.unread: set[str] = set()
        """The paths of the sources for which it had to take something open as not yet begun."""
        self._spans: dict[int, dict[Place, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        self._fronts: dict[str, Place] = {}
        self._visit(plan, lane, cursor, "")
        self.remainders = {
            own.path: self._remainder(own, Remainder.at(start)) for _, own, start in source_cursors(plan, lane, cursor)
        }
        """By the path of each source."""

    def _visit(self, stage: Stage, lane: Lane, cursor: Cursor, name: str) -> None:
        if isinstance(stage, Read):
            self._fronts[lane.path] = place_of(cursor)
        if isinstance(stage, Shuffle) and cursor:
            self.window = max(self.window, cursor[1] + 1)
        cursors = stage.input_cursors(cursor)
        if unfinished := self._unfinished(stage, lane, cursor):
            self._note(unfinished.members)
            below = stage.inputs()[""], stage.input_lane(lane)
            before, after = (_times(*below, own, name) for own in (cursors[""], unfinished.after))
            for mix in after:
                self.times[mix] += (after[mix] - before[mix]) * (1 - unfinished.share)
            cursors = {"": unfinished.after}
        for branch, own in stage.inputs().items():
            self._visit(own, stage.input_lane(lane, branch), cursors[branch], input_name(stage, name, branch))

    def _unfinished(self, stage: Stage, lane: Lane, cursor: Cursor) -> Unfinished | None:
        try:
            return stage.unfinished(lane, cursor)
        except LazyDataError as error:
            paths = [subpath(lane.path, path) for path in sources_of(stage)]
            if not (removed := [path for path in paths if path in self._removed]):
                raise
            if len(removed) < len(paths) and not self._may_repeat:
                raise LazyDataError(
                    "to tell which rows of the other sources were given, the change must read a little of "
                    f"{' and '.join(map(repr, removed))} once more, and cannot: {error}. Keep it in the mix with a "
                    "weight of 0 for this change, or also allow 'repeats', which gives the rows of each lane's open "
                    "window again"
                ) from error
            self.unread.update(paths)
            return None

    def _note(self, members: NDArray[np.uint64]) -> None:
        columns = [SOURCE, EPOCH, DEALT_POOL, DEALT_ROUND, DEALT_INDEX, START, STOP]
        is_traced = members[:, START] < members[:, STOP]
        self.regrouped_rows += len(np.unique(members[~is_traced][:, columns[:5]], axis=0))
        for source, *place, start, stop in members[is_traced][:, columns].tolist():
            self._spans[source][place_of(place)].append((start, stop))

    def _remainder(self, lane: Lane, earlier: Remainder) -> Remainder:
        """`earlier` is what the lane still had left of a change before this one."""
        front = self._fronts[lane.path]
        rows = {place: edges for place, edges in earlier.rows.items() if place >= front}
        for place, spans in self._spans[lane.runtime.numbers[lane.path]].items():
            edges = _edges(spans)
            rows[place] = earlier.rows.get(place, edges) if edges == WHOLE_ROW else edges
        return Remainder(max(front, earlier.front), rows)


def _edges(spans: list[tuple[int, int]]) -> Edges:
    edges: list[int] = []
    for start, stop in sorted(spans):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], stop)
        else:
            edges += start, stop
    return tuple(edges[:-1] if edges[-1] == END else edges)


def _times(stage: Stage, lane: Lane, cursor: Cursor, name: str) -> dict[str, float]:
    times: dict[str, float] = {}
    for branch, inner in stage.input_cursors(cursor).items():
        times |= _times(stage.inputs()[branch], stage.input_lane(lane, branch), inner, input_name(stage, name, branch))
    return times | ({name: stage.time_at(lane, cursor)} if isinstance(stage, Mix) else {})
