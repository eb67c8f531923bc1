"""How far a lane has got in each source, counting what its stages hold unfinished.

A change must know the last epoch that any lane has begun, and a stored cursor only tells where a window begins. So a
state notes those epochs when it is saved, and no rank has to read the windows of the others to find them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import getitem
from typing import Any

from lazydata.order.carryover.remainder import Place, place_of
from lazydata.order.checks import split_check
from lazydata.order.chunk import Cursor
from lazydata.order.stage import Stage


class PartWay(list[Any]):
    """The cursor of a stage that is part way through a window, a group or a row. It is stored as a plain list."""

    def __init__(self, cursor: Cursor, after: Callable[[], Cursor], share: float = 0.0) -> None:
        super().__init__(cursor)
        self.after = after
        """Gives the input's cursor behind the window, group or row, as `Unfinished.after` has it."""
        self.share = share
        """The fraction of the window, group or row that has been given."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PartWay, (list(self), partial(getitem, [self.after()], 0), self.share)


def fronts(stage: Stage, cursor: Cursor) -> Iterator[Place]:
    """Yield the place up to which each source has been read. A stored cursor gives the place where a resume begins."""
    if not (inputs := stage.inputs()):
        yield place_of(cursor)
    cursors = {"": cursor.after()} if isinstance(cursor, PartWay) else stage.input_cursors(cursor)
    for name, below in inputs.items():
        yield from fronts(below, cursors[name])


def weighted_places(stage: Stage, cursor: Cursor) -> list[list[tuple[float, Cursor]]]:
    """Return for each source some of its cursors with weights, whose mean is how far its rows have been given out."""
    if not (inputs := stage.inputs()):
        return [[(1.0, split_check(cursor)[0] or [0, 0, 0, 0])]]
    if (epochs := stage.own_epochs(cursor)) is not None:
        return [[(1.0, epochs)] for _, below in stage.walk() if not below.inputs()]
    cursors = stage.input_cursors(cursor)
    before = [places for name, below in inputs.items() for places in weighted_places(below, cursors[name])]
    if not isinstance(cursor, PartWay):
        return before
    sides, shares = (
        zip(before, weighted_places(inputs[""], cursor.after()), strict=True),
        (1 - cursor.share, cursor.share),
    )
    return [
        [(weight * share, place) for share, places in zip(shares, pair, strict=True) for weight, place in places]
        for pair in sides
    ]


def epochs_begun(front: Place) -> int:
    """Return the number of a source's epochs that have begun in a lane which has read up to `front`."""
    return front[0] + 1 if any(front) else 0
