"""Checking a source that is not held in memory, by the last row that a lane has taken from it.

Files whose rows were put in another order keep their sizes, so the fingerprint cannot tell. A check of every row's
content would slow all reading down, so the row's size stands for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lazydata.base.rows import Reader
from lazydata.order.checks import check_of_numbers, verify
from lazydata.order.chunk import Chunk, Cursor, CursorAt
from lazydata.order.in_memory import dealt_rows
from lazydata.order.lane import Lane


def checked_rows(lane: Lane, reader: Reader, epoch: int, place: Sequence[int], check: str | None) -> Iterator[Chunk]:
    """Yield what `dealt_rows` does, with a check in each cursor. `check` is that of the cursor at `place`."""
    pool, round_index, taken = place
    earlier_place = [pool, round_index, max(taken - 1, 0)]
    is_verified, last_size = not taken, 0
    for chunk in dealt_rows(lane, reader, epoch, earlier_place):
        sizes = np.append(last_size, lane.sizes(chunk.data))
        begins_with_last_row = not is_verified and chunk.at(0) == [epoch, *earlier_place]
        chunk, last_size = replace(chunk, at=partial(_cursor, chunk.at, sizes)), sizes[-1]
        if check and not is_verified:
            verify(check, check_of_numbers(sizes[1:2]) if begins_with_last_row else None, lane, "reading")
        is_verified = True
        if not begins_with_last_row:
            yield chunk
        elif len(chunk) > 1:
            yield chunk.slice(1, len(chunk))
    if check and not is_verified:
        verify(check, None, lane, "reading")


def _cursor(at: CursorAt, previous_sizes: NDArray[np.int64], index: int) -> Cursor:
    """`previous_sizes[index]` is the size of the row before row `index`."""
    *place, taken = at(index)
    return [*place, taken, check_of_numbers(previous_sizes[index : index + 1])] if taken else [*place, taken]
