"""The position in a new stream from which it gives just what the stored run had not."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.front import fronts
from lazydata.order.carryover.history import History, Stop
from lazydata.order.chunk import Cursor
from lazydata.order.deal.past import Past
from lazydata.order.lane import Lane, Runtime
from lazydata.order.piles import top_stage
from lazydata.order.slots import ELSEWHERE, Consumer, LanePosition, Position
from lazydata.order.stage import Progress, Stage
from lazydata.order.stages.read import source_cursors, sources_of
from lazydata.order.tally import Epochs, mean_epochs
from lazydata.order.versions import ORDERS
from lazydata.plan.changing import stops
from lazydata.plan.changing.replay import Replay
from lazydata.plan.epochs import EpochMeter
from lazydata.plan.job import Job
from lazydata.plan.lineage import Lineage, Lineages, input_name, lineages

_MOST_THREADS = 8
_LISTED_CHANGES = 64


@dataclass(frozen=True)
class Carrying:
    """A change from `position` in the `old` job to `lanes` lanes of the `new` one."""

    old: Job
    position: Position
    new: Job
    lanes: int
    names: dict[str, str]
    """The new name of each source that is still there."""

    def verify(self, old_lanes: Sequence[int]) -> None:
        """Raise `ItemsChanged` unless these lanes of the old job make the items that their cursors have checks of."""
        with closing(self._open_new()) as runtime:
            self._replays(
                old_lanes, _lanes_by_path(self.new.plan, runtime.lane(0)), may_repeat=False, needs_checks=True
            )

    def carried(self, consumer: Consumer, entry: dict[str, Any], *, may_repeat: bool, needs_checks: bool) -> Position:
        """Return the position in the lanes of `consumer` that follows on, reading only their windows again.

        `entry` describes the change for the state's history.
        """
        position, parents, own = self.position, len(self.position.places), consumer.lanes(self.lanes)
        history = position.history or History([])
        with closing(self._open_new()) as runtime:
            lanes_after = _lanes_by_path(self.new.plan, runtime.lane(0))
            own_parents = sorted({lane % parents for lane in own})
            replays, lanes_before, epochs = self._replays(
                own_parents, lanes_after, may_repeat=may_repeat, needs_checks=needs_checks
            )
            stopped = self._stops(replays, lanes_before)
            resumed = self._take_resumed(stopped, may_repeat=may_repeat)
            rewound = max((sum(stop.rewound.values()) for stop in resumed.values()), default=0)

            paused = {name: stops.with_lanes(stop, parents, self.lanes, own) for name, stop in stopped.items()}
            half_used: Counter[int] = Counter()
            going_on: dict[str, Stop] = {}
            for name, stop in resumed.items():
                lineage = self._after[name]
                stop = stops.with_files(
                    stops.with_lanes(stop, parents, self.lanes, own), lineage, lanes_after[lineage.path]
                )
                going_on[lineage.path], dropped = stops.with_task(stop, lineage)
                half_used.update(dropped)
            places = [ELSEWHERE] * self.lanes
            for lane, (times, window) in zip(own, self._progress(replays, own), strict=True):
                cursor = _cursor(self.new.plan, runtime.lane(lane), "", going_on, times, window)
                places[lane] = LanePosition.of(position.slot + (lane - position.slot) % self.lanes, 0, cursor)

        number, counts = history.count + 1 if history.changes else 1, {"rewound_lanes": rewound} if rewound else {}
        change = {"number": number, "epoch": position.epoch, "slot": position.slot, **entry, "counts": counts}
        pasts = {path: stop.past for path, stop in going_on.items()}
        history = History([*history.changes, change][-_LISTED_CHANGES:], pasts, paused, dict(+half_used))
        start = Position.start(self.lanes, position.order, position.epoch)
        if start.earlier_epochs is not None:
            start.earlier_epochs = [pasts.get(path, Past()).until for path in sources_of(self.new.plan)]
        start.tally = position.tally and position.tally.after_change(self.new.names, self.names, epochs)
        return replace(start, places=places, slot=position.slot, pass_slot=position.pass_slot, history=history)

    @cached_property
    def _before(self) -> Lineages:
        return lineages(self.old.plan)

    @cached_property
    def _after(self) -> Lineages:
        return {name: lineage for name, lineage in lineages(self.new.plan).items() if not lineage.is_idle}

    def _open_new(self) -> Runtime:
        return self.new.open(Position.start(self.lanes, self.position.order, self.position.epoch), active_lanes=1)

    def _replays(
        self, indices: Sequence[int], lanes_after: dict[str, Lane], *, may_repeat: bool, needs_checks: bool
    ) -> tuple[dict[int, Replay], dict[str, Lane], Epochs]:
        """Return the replays of some lanes of the stored run, and the lane as each source sees it there.

        The third result has the epochs that those lanes have given of each source that does not go on.
        `lanes_after` has the lane as each source will see it in the new plan, by the source's new path.
        """
        job, position, after = self.old, self.position, self._after
        new_lanes = {
            self._before[was].path: lanes_after[after[now].path] for was, now in self.names.items() if now in after
        }
        job.prepare()
        threads = min(job.threads or os.cpu_count() or 1, _MOST_THREADS, len(indices))
        runtime = job.open(position, active_lanes=threads, tracer=lambda *built: None)
        runtime.marks_places, runtime.needs_checks = True, needs_checks
        removed = runtime.sources.keys() - new_lanes.keys()
        # Reading more columns may skip more damaged rows, which would move the others. The checks then show that.
        runtime.replaced_columns = {
            path: lane.demand.columns for path, lane in new_lanes.items() if runtime.sources[path].may_skip
        }

        def replay(lane: int) -> Replay:
            return Replay(job.plan, runtime.lane(lane), position.places[lane].cursor(), removed, may_repeat=may_repeat)

        # The runtime closes first, which ends the other threads after an error or Ctrl-C.
        with ThreadPoolExecutor(threads, "lazydata-change") as pool, closing(runtime):
            old_lanes = _lanes_by_path(job.plan, runtime.lane(0))
            for path, lane in new_lanes.items():
                _require_same_sizes(old_lanes[path], lane)
            replays = dict(zip(indices, pool.map(replay, indices), strict=True))
            return replays, old_lanes, self._epochs(replays, [old_lanes[path] for path in sorted(removed)])

    def _epochs(self, replays: dict[int, Replay], sources: list[Lane]) -> Epochs:
        """Return the mean epochs in the replayed lanes of some sources, each given by a lane as it sees that."""
        meter, found = EpochMeter(self.old.plan), Epochs()
        by_path = {lineage.path: (name, lineage.read) for name, lineage in self._before.items()}
        for lane in sources:
            name, read = by_path[lane.path]
            by_lane = [
                {name: meter.epochs_at(read, lane.seated(index=index), replay.remainders[lane.path].cursor())}
                for index, replay in replays.items()
            ]
            found |= mean_epochs(by_lane)
        return found

    def _stops(self, replays: dict[int, Replay], lanes_before: dict[str, Lane]) -> dict[str, Stop]:
        """Return where each source that has begun stands, by its new name if it has one. Paused ones are among them."""
        position, paths = self.position, sources_of(self.old.plan)
        cursors = (place.cursor() for place in position.places)
        starts = zip(*(fronts(top_stage(self.old.plan, cursor), cursor) for cursor in cursors), strict=True)
        earliest = (min(places)[0] for places in starts)
        begun: Sequence[int | None] = position.earlier_epochs or [None for _ in paths]
        epochs = dict(zip(paths, map(stops.Epochs, earliest, begun), strict=True))
        paused = position.history.paused if position.history else {}
        stopped = {name: stop for name, stop in paused.items() if name not in self.names.values()}
        for name, lineage in self._before.items():
            stop = stops.stopped(lineage, lanes_before[lineage.path], replays, epochs[lineage.path])
            stopped[self.names.get(name, name)] = stop
        return {name: stop for name, stop in stopped.items() if stop.has_begun}

    def _take_resumed(self, stopped: dict[str, Stop], *, may_repeat: bool) -> dict[str, Stop]:
        """Take the stops of the sources that go on or come back out of `stopped`. Return them by their new names."""
        resumed: dict[str, Stop] = {}
        for name, lineage in self._after.items():
            goes_on = name in self.names.values()
            stop = stopped.pop(name, None) if goes_on else _returning(stopped, name, lineage, self._after)
            if stop is None:
                continue
            if stop.rewound and not may_repeat:
                raise LazyDataError(
                    f"source {name!r} could not be read again when it was removed, so its place is known only roughly; "
                    "also allow 'repeats', which gives the rows of its open windows again"
                )
            resumed[name] = stop
        return resumed

    def _progress(self, replays: dict[int, Replay], lanes: range) -> Iterator[tuple[dict[str, float], int]]:
        """Yield for each new lane how far its mixes are into their schedules, and the number of its next window."""
        parents = len(self.position.places)
        if ORDERS[self.position.order].changes_lanes_apart:
            for replay in (replays[lane % parents] for lane in lanes):
                yield {name: time * parents / self.lanes for name, time in replay.times.items()}, replay.next_window
        else:
            times = {
                name: sum(replay.times[name] for replay in replays.values()) / self.lanes for name in replays[0].times
            }
            yield from repeat((times, max(replay.next_window for replay in replays.values())), len(lanes))


def _returning(stopped: dict[str, Stop], name: str, lineage: Lineage, after: Lineages) -> Stop | None:
    """Take the stop of a source that comes back out of `stopped`. If it has no name, or had none, its files tell."""
    if name and name in stopped:
        if not stops.fits(stopped[name], lineage):
            raise LazyDataError(
                f"source {name!r} was read before, with other files, columns or steps, so it cannot go on where it "
                "stopped; restore those, or give it a new name to read it from its first row"
            )
        return stopped.pop(name)
    for was in stopped:
        if "" in (was, name) and (was == name or was not in after) and stops.fits(stopped[was], lineage):
            return stopped.pop(was)
    return None


def _require_same_sizes(old: Lane, new: Lane) -> None:
    """The deal of an epoch that has begun rests on the sizes of its rows."""
    before, after = (None if lane.demand.measured is None else sorted(lane.demand.measured) for lane in (old, new))
    if before != after:
        raise LazyDataError(
            f"the stream read the columns {before or 'all'} of {old.runtime.label(old.path)!r} and now reads "
            f"{after or 'all'}, which no word allows; add the source under a new name to read it anew"
        )


def _lanes_by_path(plan: Stage, lane: Lane) -> dict[str, Lane]:
    return {source_lane.path: source_lane for _, source_lane, _ in source_cursors(plan, lane, None)}


def _cursor(
    stage: Stage, lane: Lane, name: str, resumed: dict[str, Stop], times: dict[str, float], next_window: int
) -> Cursor:
    inputs = {}
    for branch, below in stage.inputs().items():
        below_lane, below_name = stage.input_lane(lane, branch), input_name(stage, name, branch)
        inputs[branch] = _cursor(below, below_lane, below_name, resumed, times, next_window)
    source_cursor = resumed[lane.path].cursors[lane.seat.index] if lane.path in resumed else None
    return stage.cursor_after_change(lane, inputs, Progress(source_cursor, times.get(name, 0), next_window))
