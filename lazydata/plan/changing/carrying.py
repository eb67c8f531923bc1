"""The position in a new stream from which it gives just what the stored run had not."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.history import History, Stop
from lazydata.order.chunk import Cursor
from lazydata.order.lane import Lane
from lazydata.order.slots import LanePosition, Position
from lazydata.order.stage import Progress, Stage
from lazydata.order.stages.read import source_cursors
from lazydata.plan.changing import stops
from lazydata.plan.changing.replay import Replay
from lazydata.plan.job import Job
from lazydata.plan.lineage import Lineage, Lineages, input_name, lineages

_MOST_THREADS = 8
_LISTED_CHANGES = 64


def carried(
    old: Job,
    position: Position,
    new: Job,
    lanes: int,
    names: dict[str, str],
    entry: dict[str, Any],
    *,
    may_repeat: bool,
    needs_checks: bool,
) -> Position:
    """Return the position in the `new` job that follows on from `position` in the `old` one.

    `names` has the new name of each source that is still there. `entry` describes the change for the state's history.
    """
    history = position.history or History([])
    before = lineages(old.plan)
    after = {name: lineage for name, lineage in lineages(new.plan).items() if not lineage.is_idle}
    going_on = {was: now for was, now in names.items() if now in after}
    start = Position.start(lanes, position.order, position.epoch)
    with closing(new.open(start, active_lanes=1)) as runtime:
        lanes_after = _lanes_by_path(new.plan, runtime.lane(0))
        demands = {before[was].path: lanes_after[after[now].path] for was, now in going_on.items()}
        replays, lanes_before = _replays(old, position, demands, may_repeat=may_repeat, needs_checks=needs_checks)

        stopped = {name: stop for name, stop in history.paused.items() if name not in names.values()}
        for name, lineage in before.items():
            stopped[names.get(name, name)] = stops.stopped(lineage, lanes_before[lineage.path], replays)
        stopped = {name: stops.with_lanes(stop, lanes) for name, stop in stopped.items() if stop.has_begun}

        counts: Counter[str] = Counter()
        resumed: dict[str, Stop] = {}
        for name, lineage in after.items():
            stop = stopped.pop(name, None) if name in names.values() else _returning(stopped, name, lineage, after)
            if stop is None:
                continue
            if stop.rewound and not may_repeat:
                raise LazyDataError(
                    f"source {name!r} could not be read again when it was removed, so its place is known only roughly; "
                    "also allow 'repeats', which gives the rows of its open windows again"
                )
            stop, dropped = stops.with_task(stops.with_files(stop, lineage, lanes_after[lineage.path]), lineage)
            resumed[lineage.path] = stop
            counts["half_used_rows"] += dropped
            counts["rewound_lanes"] = max(counts["rewound_lanes"], stop.rewound)
        times = {name: sum(replay.times[name] for replay in replays) / lanes for name in replays[0].times}
        window = max(replay.next_window for replay in replays)
        cursors = [_cursor(new.plan, runtime.lane(lane), "", resumed, times, window) for lane in range(lanes)]

    number = history.count + 1 if history.changes else 1
    change = {"number": number, "epoch": position.epoch, "slot": position.slot, **entry, "counts": dict(+counts)}
    pasts = {path: stop.past for path, stop in resumed.items()}
    history = History([*history.changes, change][-_LISTED_CHANGES:], pasts, stopped)
    slots = (position.slot + (lane - position.slot) % lanes for lane in range(lanes))
    places = [LanePosition.of(slot, 0, cursor) for slot, cursor in zip(slots, cursors, strict=True)]
    return replace(start, places=places, slot=position.slot, pass_slot=position.pass_slot, history=history)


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


def _replays(
    job: Job, position: Position, new_lanes: dict[str, Lane], *, may_repeat: bool, needs_checks: bool
) -> tuple[list[Replay], dict[str, Lane]]:
    """Return the replay of each lane of the stored run, and the lane as each source sees it there.

    `new_lanes` has the lane as each source that goes on will see it in the new plan, by the source's old path.
    """
    job.prepare()
    threads = min(job.threads or os.cpu_count() or 1, _MOST_THREADS, len(position.places))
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
        return list(pool.map(replay, range(runtime.lane_count))), old_lanes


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
