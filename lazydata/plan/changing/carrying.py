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
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read, source_cursors
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.plan.changing import stops
from lazydata.plan.changing.differences import Lineages
from lazydata.plan.changing.replay import Replay
from lazydata.plan.job import Job
from lazydata.plan.lineage import Lineage, input_name, lineages

_MOST_THREADS = 8
_LISTED_CHANGES = 64


def carried(
    old: Job, position: Position, new: Job, lanes: int, names: dict[str, str], entry: dict[str, Any], *, repeats: bool
) -> Position:
    """`names` has the new name of each source that is still there. `entry` joins the changes, with what is lost."""
    history = position.history or History([])
    before, after = lineages(old.plan), {name: own for name, own in lineages(new.plan).items() if not own.is_idle}
    removed = {own.path for name, own in before.items() if names.get(name) not in after}
    replays, lanes_before = _replays(old, position, removed, repeats=repeats)
    counts = Counter(regrouped_rows=sum(replay.regrouped_rows for replay in replays))

    found = {name: stop for name, stop in history.paused.items() if name not in names.values()}
    for name, lineage in before.items():
        found[names.get(name, name)] = stops.stopped(lineage, lanes_before[lineage.path], replays)
    found = {name: stops.with_lanes(stop, lanes) for name, stop in found.items() if stop.past.segments or stop.rewound}

    start = Position.start(lanes, position.order, position.epoch)
    with closing(new.open(start, active_lanes=1)) as runtime:
        going_on: dict[str, Stop] = {}
        lanes_after = _lanes_by_path(new.plan, runtime.lane(0))
        for name, lineage in after.items():
            if stop := _taken(found, name, lineage, after, repeats=repeats):
                stop, dropped = stops.with_task(stops.with_files(stop, lineage, lanes_after[lineage.path]), lineage)
                going_on[lineage.path] = stop
                counts["half_used_rows"] += dropped
                counts["rewound_lanes"] = max(counts["rewound_lanes"], stop.rewound)
        times = {name: sum(replay.times[name] for replay in replays) / lanes for name in replays[0].times}
        window = max(replay.window for replay in replays)
        cursors = [_cursor(new.plan, runtime.lane(lane), "", going_on, times, window) for lane in range(lanes)]

    number = history.count + 1 if history.changes else 1
    change = {"number": number, "epoch": position.epoch, "slot": position.slot, **entry, "counts": dict(+counts)}
    pasts = {path: stop.past for path, stop in going_on.items()}
    history = History([*history.changes, change][-_LISTED_CHANGES:], pasts, found)
    slots = (position.slot + (lane - position.slot) % lanes for lane in range(lanes))
    places = [LanePosition.of(slot, 0, cursor) for slot, cursor in zip(slots, cursors, strict=True)]
    return replace(start, places=places, slot=position.slot, pass_slot=position.pass_slot, history=history)


def _taken(found: dict[str, Stop], name: str, lineage: Lineage, after: Lineages, *, repeats: bool) -> Stop | None:
    """Remove a source's stop from `found`. Where it has no name, or had none, its files tell which that is."""
    if name in found and name:
        if not stops.fits(found[name], lineage):
            raise LazyDataError(
                f"source {name!r} was read before, with other files, columns or steps, so it cannot go on where it "
                "stopped; restore those, or give it a new name to read it from its first row"
            )
    else:
        nameless = (was for was in found if "" in (was, name) and (was == name or was not in after))
        if (was := next((was for was in nameless if stops.fits(found[was], lineage)), None)) is None:
            return None
        name = was
    if found[name].rewound and not repeats:
        raise LazyDataError(
            f"source {name!r} could not be read again when it was removed, so its place is known only roughly; also "
            "allow 'repeats', which gives the rows of its open windows again"
        )
    return found.pop(name)


def _replays(job: Job, position: Position, removed: set[str], *, repeats: bool) -> tuple[list[Replay], dict[str, Lane]]:
    job.prepare()
    threads = min(job.threads or os.cpu_count() or 1, _MOST_THREADS, len(position.places))
    runtime = job.open(position, active_lanes=threads, tracer=lambda *built: None)
    runtime.marks_places = True

    def replay(lane: int) -> Replay:
        return Replay(job.plan, runtime.lane(lane), position.places[lane].cursor(), removed, may_repeat=repeats)

    # The runtime closes first, which ends the other threads after an error or Ctrl-C.
    with ThreadPoolExecutor(threads, "lazydata-change") as pool, closing(runtime):
        return list(pool.map(replay, range(runtime.lane_count))), _lanes_by_path(job.plan, runtime.lane(0))


def _lanes_by_path(plan: Stage, lane: Lane) -> dict[str, Lane]:
    return {own.path: own for _, own, _ in source_cursors(plan, lane, None)}


def _cursor(
    stage: Stage, lane: Lane, name: str, found: dict[str, Stop], times: dict[str, float], window: int
) -> Cursor:
    inputs = {
        branch: _cursor(own, stage.input_lane(lane, branch), input_name(stage, name, branch), found, times, window)
        for branch, own in stage.inputs().items()
    }
    match stage:
        case Read():
            return found[lane.path].cursors[lane.seat.index] if lane.path in found else None
        case Mix():
            return stage.cursor_at(lane, times.get(name, 0), inputs)
        case Shuffle():
            return [inputs[""], window, 0]
        case Take():
            return None
    return [inputs[""], 0]
