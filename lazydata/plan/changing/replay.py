"""Where exactly a lane of the stored run stands in each source, found by reading its open windows once more."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.remainder import WHOLE_ROW, Edges, Place, Remainder, place_of
from lazydata.order.checks import ItemsChanged
from lazydata.order.chunk import DEALT_INDEX, DEALT_POOL, DEALT_ROUND, END, EPOCH, SOURCE, START, STOP, Cursor
from lazydata.order.lane import Lane
from lazydata.order.piles import top_stage
from lazydata.order.stage import Stage, Unfinished, subpath
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read, source_cursors, sources_of
from lazydata.order.stages.shuffle import Shuffle
from lazydata.plan.lineage import input_name


class _Untraceable(LazyDataError):
    """Some unfinished items cannot be traced to their rows."""


class Replay:
    """What one lane of the stored run had read and not given.

    `removed` are the paths of the sources that do not go on. With `may_repeat`, a window that cannot be made again is
    taken as not yet begun.
    """

    def __init__(self, plan: Stage, lane: Lane, cursor: Cursor, removed: Collection[str], *, may_repeat: bool) -> None:
        self._removed, self._may_repeat, plan = removed, may_repeat, top_stage(plan, cursor)
        self.times: dict[str, float] = _times(plan, lane, cursor, "")
        """How far each mix is into its schedule, by its name."""
        self.next_window = 0
        """A number that no shuffle window has had."""
        self.unread: set[str] = set()
        """The paths of the sources for which it had to take something open as not yet begun."""
        self.moved: set[str] = set()
        """The paths of the sources whose rows are no longer where they were."""
        self._spans: dict[int, dict[Place, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        self._fronts: dict[str, Place] = {}
        self._turns: set[str] = set()  # Their times count what the groups below them have given, under the same name.
        self._visit(plan, lane, cursor, "")
        self.remainders = {
            source_lane.path: self._remainder(source_lane, Remainder.at(start))
            for _, source_lane, start in source_cursors(plan, lane, cursor)
        }
        """What the lane has read and not given, by the path of each source."""

    def _visit(self, stage: Stage, lane: Lane, cursor: Cursor, name: str) -> None:
        if isinstance(stage, Read):
            self._fronts[lane.path] = place_of(cursor)
        if isinstance(stage, Shuffle) and cursor:
            self.next_window = max(self.next_window, cursor[1] + 1)
        if isinstance(stage, Turns) and lane.order.mixes_steps:
            self._turns.add(name)
        cursors = stage.input_cursors(cursor)
        if unfinished := self._unfinished(stage, lane, cursor):
            self._note(unfinished.members)
            below = stage.inputs()[""], stage.input_lane(lane)
            before, after = (_times(*below, edge, name) for edge in (cursors[""], unfinished.after))
            for mix in after.keys() - self._turns:
                self.times[mix] += (after[mix] - before[mix]) * (1 - unfinished.share)
            cursors = {"": unfinished.after}
        for branch, input_stage in stage.inputs().items():
            self._visit(input_stage, stage.input_lane(lane, branch), cursors[branch], input_name(stage, name, branch))

    def _unfinished(self, stage: Stage, lane: Lane, cursor: Cursor) -> Unfinished | None:
        if isinstance(stage, Read) and lane.path in self._removed:  # It has nothing unfinished, and may be gone.
            return None
        try:
            unfinished = stage.unfinished(lane, cursor)
            if unfinished and (unfinished.members[:, START] >= unfinished.members[:, STOP]).any():
                raise _Untraceable(
                    "a step that reorders rows or changes their number, such as a batched map, hides which of them "
                    "were given. To change the run anyway, also allow 'repeats', which begins each lane's open "
                    "window again"
                )
            return unfinished
        except LazyDataError as error:
            paths = [subpath(lane.path, path) for path in sources_of(stage)]
            removed = [path for path in paths if path in self._removed]
            is_read_again = isinstance(error, ItemsChanged | _Untraceable)
            if len(removed) < len(paths) and not (self._may_repeat and (removed or is_read_again)):
                if is_read_again or not removed:
                    raise
                raise LazyDataError(
                    "to tell which rows of the other sources were given, the change must read a little of "
                    f"{' and '.join(map(repr, removed))} once more, and cannot: {error}. Keep it in the mix with a "
                    "weight of 0 for this change, or also allow 'repeats', which gives the rows of each lane's open "
                    "window again"
                ) from error
            self.unread.update(paths)
            if isinstance(stage, Read):
                self.moved.add(lane.path)
            return None

    def _note(self, members: NDArray[np.uint64]) -> None:
        columns = [SOURCE, EPOCH, DEALT_POOL, DEALT_ROUND, DEALT_INDEX, START, STOP]
        for source, *place, start, stop in members[:, columns].tolist():
            self._spans[source][place_of(place)].append((start, stop))

    def _remainder(self, lane: Lane, earlier: Remainder) -> Remainder:
        """Return the rows of one source that are still to come. `earlier` is what was left of a previous change."""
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
    """Return how far each mix up to `stage` is into its schedule at `cursor`, by its name."""
    times: dict[str, float] = {}
    for branch, inner in stage.input_cursors(cursor).items():
        times |= _times(stage.inputs()[branch], stage.input_lane(lane, branch), inner, input_name(stage, name, branch))
    return times | ({name: stage.time_at(lane, cursor)} if isinstance(stage, Mix) else {})
