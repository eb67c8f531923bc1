"""Carrying one source's progress over a change: ending its deal, and fitting it to new files, lanes and tasks."""

from collections.abc import Sequence

import numpy as np

from lazydata.base.rng import derive
from lazydata.order.carryover.history import Stop
from lazydata.order.carryover.remainder import WHOLE_ROW, Remainder, place_of
from lazydata.order.deal.past import SEGMENT_POOLS, Files, Past, Segment, Split
from lazydata.order.lane import Lane
from lazydata.plan.build import Build
from lazydata.plan.changing.replay import Replay
from lazydata.plan.lineage import Lineage


def stopped(lineage: Lineage, lane: Lane, replays: Sequence[Replay]) -> Stop:
    """Return where a source stood. `lane` is any lane of the stored run, as the source sees it."""
    remainders = [replay.remainders[lane.path] for replay in replays]
    rewound = sum(lane.path in replay.unread for replay in replays)
    if any(lane.path in replay.moved for replay in replays):  # Any row of the epoch may now be one that was not given.
        epoch = min(remainder.cursor()[0] for remainder in remainders)
        remainders, rewound = [Remainder((epoch, 0, 0, 0), {})] * len(replays), len(replays)
    past, last = lane.seat.pasts.get(lane.path, Past()), max(remainder.front for remainder in remainders)
    if any(last) and last[0] >= past.until:
        segment = _segment(lane, past.until, last[0] + 1)
        past = past._replace(segments=[*past.segments, segment])
    cursors = [remainder.cursor() for remainder in remainders]
    past = past.since(min(cursor[0] for cursor in cursors))
    facts = lineage.read.describe(), lineage.steps_digest(), _columns_of(lineage), _shape_of(lineage)
    return Stop(*facts, cursors, past, rewound)


def _segment(lane: Lane, first: int, until: int, first_pool: int = 0, files: Files | None = None) -> Segment:
    seat, demand = lane.seat, lane.demand
    return Segment(first, until, first_pool, seat.key, demand.share, seat.count, files, demand.piece_bytes)


def fits(stop: Stop, lineage: Lineage) -> bool:
    """Return whether the source is read as it was, so that it can go on from there."""
    is_read_alike = stop.steps == lineage.steps_digest() and stop.columns in (None, _columns_of(lineage))
    return is_read_alike and lineage.read.has_rows_of(stop.data)


def _columns_of(lineage: Lineage) -> list[list[str]] | None:
    stages = lineage.named(Build.name)
    columns = [list(stage.task.columns) for stage in stages if isinstance(stage, Build)]
    return columns if len(columns) == len(stages) else None


def _shape_of(lineage: Lineage) -> str:
    """Return a digest of what decides how the source's rows divide into instances."""
    builds = lineage.named(Build.name)
    return f"{derive([stage.division() if isinstance(stage, Build) else stage.describe() for stage in builds]):x}"


def with_lanes(stop: Stop, count: int) -> Stop:
    """Siblings each get a stretch of their parent's remainder, so that pieces of one sequence stay together."""
    if count == len(stop.cursors):
        return stop
    remainders = [Remainder.at(cursor) for cursor in stop.cursors]
    split = Split(count, [(*front[:2], front[2] + (front[3] > 0)) for front, *_ in remainders])
    cursors = [None] * count
    for parent, (front, rows, _) in enumerate(remainders):
        places, children = sorted(rows), split.children(parent)
        for child, picks in zip(children, np.array_split(np.arange(len(places)), len(children)), strict=True):
            cursors[child] = Remainder(front, {places[at]: rows[places[at]] for at in picks.tolist()}).cursor()
    past = stop.past._replace(splits=[*stop.past.splits, split])
    return stop._replace(cursors=cursors, past=past.since(min(place_of(cursor)[0] for cursor in cursors)))


def with_files(stop: Stop, lineage: Lineage, lane: Lane) -> Stop:
    """Files that the source has gained come at the end of the latest epoch that has begun."""
    now = lineage.read.describe()
    if now == stop.data or not stop.past.segments or (numbers := lineage.read.source.files_of(stop.data)) is None:
        return stop
    segments = [
        segment._replace(files=Files.of(numbers if segment.files is None else numbers[segment.files.numbers()]))
        for segment in stop.past.segments
    ]
    until, gained = stop.past.until, Files.of(np.setdiff1d(np.arange(now["files"]), numbers))
    first_pool = stop.past.of_epoch(until - 1)[-1].first_pool + SEGMENT_POOLS
    segments.append(_segment(lane, until - 1, until, first_pool, gained))
    return stop._replace(past=stop.past._replace(segments=segments))


def with_task(stop: Stop, lineage: Lineage) -> tuple[Stop, int]:
    """If rows now divide in another way, what is left of the half-used ones is dropped. Also returns their number."""
    if stop.shape == _shape_of(lineage):
        return stop, 0
    cursors, dropped = [], 0
    for front, rows, _ in map(Remainder.at, stop.cursors):
        whole = {place: edges for place, edges in rows.items() if edges == WHOLE_ROW}
        cursors.append(Remainder(front, whole).cursor())
        dropped += len(rows) - len(whole)
    return stop._replace(cursors=cursors), dropped
