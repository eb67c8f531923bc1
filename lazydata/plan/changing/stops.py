"""Carrying one source's progress over a change: ending its deal, and fitting it to new files, lanes and tasks."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from lazydata.base.errors import LazyDataError
from lazydata.base.rng import derive
from lazydata.order.carryover.front import epochs_begun
from lazydata.order.carryover.history import Stop
from lazydata.order.carryover.remainder import WHOLE_ROW, Remainder
from lazydata.order.deal.past import SEGMENT_POOLS, Files, Past, Segment, Split
from lazydata.order.lane import Lane
from lazydata.plan.build import Build
from lazydata.plan.changing.replay import Replay
from lazydata.plan.lineage import Lineage


class Epochs(NamedTuple):
    """What the stored state tells of a source's epochs in all lanes, so that all ranks agree on it."""

    earliest: int
    """No lane has rows left of an epoch before this one."""
    begun: int | None
    """The number of epochs that any lane has begun. If the state lacks it, the replays of all lanes must tell."""


def stopped(lineage: Lineage, lane: Lane, replays: Mapping[int, Replay], epochs: Epochs) -> Stop:
    """Return where a source stood in the replayed lanes. `lane` is any of the stored run, as the source sees it."""
    remainders = {index: replay.remainders[lane.path] for index, replay in replays.items()}
    rewound = {index: 1 for index, replay in replays.items() if lane.path in replay.unread}
    # Any row of the epoch may now be one that was not given. That takes "repeats", under which all lanes are replayed.
    if any(lane.path in replay.moved for replay in replays.values()):
        start = Remainder((min(remainder.first[0] for remainder in remainders.values()), 0, 0, 0), {})
        remainders, rewound = dict.fromkeys(replays, start), dict.fromkeys(replays, 1)
    past, begun = lane.seat.pasts.get(lane.path, Past()), epochs.begun
    if begun is None:
        begun = max(epochs_begun(remainder.front) for remainder in remainders.values())
    if begun > past.until:
        segment = _segment(lane, past.until, begun)
        past = past._replace(segments=[*past.segments, segment])
    cursors = {index: _within(remainder, past.until, lane).cursor() for index, remainder in remainders.items()}
    facts = lineage.read.describe(), lineage.steps_digest(), _columns_of(lineage), _shape_of(lineage)
    return Stop(*facts, cursors, past.since(min(epochs.earliest, past.until - 1)), rewound)


def _within(remainder: Remainder, epochs: int, lane: Lane) -> Remainder:
    """Return the remainder with its front in the first `epochs` of the source, or just behind them.

    A replay reads other chunks than the run did, so its front may lie behind more of the rows that were left out.
    """
    if any(place[0] >= epochs for place in remainder.rows):
        raise LazyDataError(
            f"a lane had read further into {lane.runtime.label(lane.path)!r} than its state says, so the ranks cannot "
            "agree on the change; resume the stream as it was. A stage of your own that holds items back must give "
            "cursors of the class PartWay"
        )
    return remainder._replace(front=min(remainder.front, (epochs, 0, 0, 0)))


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
    divisions = [stage.division() if isinstance(stage, Build) else stage.describe() for stage in builds]
    edits = [edit for step in lineage.steps if (edit := step.stage.edit()) and edit.moves_tokens]
    return f"{derive(divisions + edits):x}"


def with_lanes(stop: Stop, parents: int, count: int, lanes: Collection[int]) -> Stop:
    """Return the stop in some of `count` lanes, which were `parents` before.

    Siblings each get a stretch of their parent's remainder, so that pieces of one sequence stay together.
    """
    if count == parents:
        return stop.of_lanes(lanes)
    remainders = {parent: Remainder.at(stop.cursors[parent]) for parent in sorted({lane % parents for lane in lanes})}
    untouched = {parent: [*front[:2], front[2] + (front[3] > 0)] for parent, (front, *_) in remainders.items()}
    split, cursors = Split(count, parents, untouched), {}
    for parent, (front, rows, _) in remainders.items():
        places, children = sorted(rows), split.children(parent)
        for child, picks in zip(children, np.array_split(np.arange(len(places)), len(children)), strict=True):
            if child in lanes:
                cursors[child] = Remainder(front, {places[at]: rows[places[at]] for at in picks.tolist()}).cursor()
    past = stop.past._replace(splits=[*stop.past.splits, split])
    return stop._replace(cursors=cursors, past=past.since(0)).of_lanes(lanes)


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


def with_task(stop: Stop, lineage: Lineage) -> tuple[Stop, dict[int, int]]:
    """If rows now divide in another way, what is left of the half-used ones is dropped. Also count those by lane."""
    if stop.shape == _shape_of(lineage):
        return stop, {}
    cursors, dropped = {}, {}
    for lane, cursor in stop.cursors.items():
        front, rows, _ = Remainder.at(cursor)
        whole = {place: edges for place, edges in rows.items() if edges == WHOLE_ROW}
        cursors[lane], dropped[lane] = Remainder(front, whole).cursor(), len(rows) - len(whole)
    return stop._replace(cursors=cursors), dropped
