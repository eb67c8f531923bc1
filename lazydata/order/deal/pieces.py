"""Sharing rows among lanes, where whole ones are too few and too long to come out even.

Each lane that shares a row builds all of it, and keeps one stretch of its instances or tokens: a piece. A piece is one
number, which holds the fractions of the row that lie before and after it. So 0 is a whole row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.values.sizes import ITEM_BYTES
from lazydata.order.deal.dividing import Numbers

Pieces = NDArray[np.uint64]
_BITS = 31
_ALL = 1 << _BITS
_UNEVENNESS = 0.05  # Whole rows may give a lane this much more or less than its share.


class Cuts(NamedTuple):
    """Rows laid end to end, and cut into one stretch for each hand."""

    order: Numbers
    rows: Numbers
    """For each cut, from the start to the end, the place in `order` of the row that it falls in."""
    within: Numbers
    """For each cut, the part of its row that lies before it."""

    @classmethod
    def of(cls, sizes: Numbers, order: Numbers, hands: int, piece_bytes: int) -> "Cuts":
        """Cut the rows, taken in `order`, into even stretches. No piece of a row gets less than `piece_bytes`."""
        sizes = sizes[order]
        ends = np.cumsum(sizes)
        wanted = ends[-1] * np.arange(hands + 1) / hands
        rows = ends.searchsorted(wanted)
        cells = np.maximum(sizes[rows] // piece_bytes, 1)
        cells_before = np.rint((1 - (ends[rows] - wanted) / sizes[rows]) * cells).astype(np.int64)
        return cls(order, rows, cells_before * _ALL // cells)

    def hand(self, number: int) -> tuple[Numbers, Pieces]:
        """Return the rows of a hand, and its piece of each."""
        rows = self.order[self.rows[number] : self.rows[number + 1] + 1]
        before, after = np.zeros((2, len(rows)), np.int64)
        before[0], after[-1] = self.within[number], _ALL - self.within[number + 1]
        is_held = before + after < _ALL
        return rows[is_held], (before << 32 | after)[is_held].astype(np.uint64)


def has_long_rows(sizes: Numbers, piece_bytes: int) -> bool:
    """Return whether a row of any of these `sizes` could be cut."""
    return bool(0 < 2 * piece_bytes <= sizes.max(initial=0))


def room_in_batches(sizes: Numbers, piece_bytes: int, *, pads_rows: bool) -> Numbers:
    """Return the room that rows of these `sizes` take in batches, as bytes of text. Padding counts too."""
    text = np.maximum(sizes - ITEM_BYTES, 1)
    return np.maximum(text + piece_bytes // 2, piece_bytes) if pads_rows else text


def are_even(sizes: Numbers, hands: NDArray[np.int32], count: int, piece_bytes: int) -> bool:
    """Return whether `count` lanes are even enough with these `hands` of whole rows."""
    loads = np.bincount(hands, sizes, count)
    return bool(np.abs(loads - loads.mean()).max() <= max(_UNEVENNESS * loads.mean(), piece_bytes))


def begins_row(pieces: Pieces | int) -> NDArray[np.bool_]:
    """Return whether each piece is a whole row or the first of one. Only those lanes count the row."""
    return np.less(pieces, 1 << 32)


def widths(pieces: Pieces, whole: int) -> Numbers:
    """Return each piece's part of `whole`."""
    before, after = np.divmod(pieces.astype(np.int64), 1 << 32)
    return (_ALL - before - after) * whole >> _BITS


def stretch(piece: int, count: int) -> tuple[int, int]:
    """Return where a piece starts and stops among the `count` instances or tokens of its row."""
    before, after = divmod(piece, 1 << 32)
    return (before * count + _ALL // 2) >> _BITS, ((_ALL - after) * count + _ALL // 2) >> _BITS
