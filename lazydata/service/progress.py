"""Where a lane's cursor stands in each of its sources."""

from collections.abc import Iterator

from lazydata.order.chunk import Cursor
from lazydata.order.lane import Lane
from lazydata.order.mix import Mix
from lazydata.order.read import Read
from lazydata.order.stage import Stage


def source_cursors(stage: Stage, lane: Lane, cursor: Cursor) -> Iterator[tuple[Read, Lane, list[int]]]:
    """For each source inside a well-formed `cursor`: its stage, the lane as that sees it, and its own cursor."""
    if isinstance(stage, Read):
        yield stage, lane, cursor or [0, 0, 0, 0]
    for number, (name, below) in enumerate(stage.inputs().items()):
        inner = cursor and (cursor[number][1] if isinstance(stage, Mix) else cursor[0])
        yield from source_cursors(below, stage.input_lane(lane, name), inner)
