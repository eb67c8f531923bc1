"""The rows that a lane had read, and not yet given out, when its run was changed."""

import base64
import zlib
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np

from lazydata.order.chunk import Cursor

Place = tuple[int, int, int, int]
"""The place of a row in its lane's deal: the numbers of the cursor just before it."""
Edges = tuple[int, ...]
"""Where the unused spans of a row start and stop, in turn: by instances, or by tokens if the task's are cut anywhere.

The last span has no stop if it reaches the row's end.
"""
WHOLE_ROW: Edges = (0,)

_MOST_BYTES = 256 << 20


def place_of(cursor: Cursor) -> Place:
    epoch, pool, index, taken = (cursor or [0, 0, 0, 0])[:4]
    return epoch, pool, index, taken


class Remainder(NamedTuple):
    """Of the rows before `front`, only `rows` are still to come. A source's cursor holds it until they have come."""

    front: Place
    rows: Mapping[Place, Edges]
    text: str = ""

    @classmethod
    def at(cls, cursor: Cursor) -> "Remainder":
        """Return the remainder in a cursor of `Read` that has no check."""
        return _decoded(cursor[4]) if cursor and cursor[4:] else cls(place_of(cursor), {})

    @staticmethod
    def is_sound(text: object) -> bool:
        try:
            return isinstance(text, str) and bool(_decoded(text).rows)
        except (ValueError, zlib.error):
            return False

    @property
    def first(self) -> Place:
        """The place of the first row that is still to come."""
        return min(self.rows, default=self.front)

    def cursor(self) -> Cursor:
        """Return the cursor of `Read` that begins with the remainder's first row."""
        if not self.rows:
            return list(self.front)
        places = sorted(self.rows)
        steps = np.diff(places, axis=0, prepend=0).T.ravel().tolist()
        gaps = [stop - start for place in places for start, stop in pairwise((0, *self.rows[place]))]
        numbers = np.array(
            [*self.front, len(places), *steps, *(len(self.rows[place]) for place in places), *gaps], "<i8"
        )
        # Bytes of one significance go together, since nearly all but the lowest are 0.
        planes = numbers.view(np.uint8).reshape(-1, 8).T.tobytes()
        return [*places[0], base64.b64encode(zlib.compress(planes, 9)).decode()]


@lru_cache(64)
def _decoded(text: str) -> Remainder:
    planes = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES), np.uint8)
    numbers = np.frombuffer(planes.reshape(8, -1).T.tobytes(), "<i8")
    *front, count = numbers[:5].tolist()
    steps, lengths, gaps = np.split(numbers[5:], [4 * count, 5 * count])
    if len(front) < 4 or len(lengths) != count or lengths.sum() != len(gaps):
        raise ValueError("its lengths do not add up")
    places, coming = steps.reshape(4, count).T.cumsum(0).tolist(), iter(gaps.tolist())
    edges = (tuple(accumulate(islice(coming, length))) for length in lengths.tolist())
    return Remainder(place_of(front), dict(zip(map(tuple, places), edges, strict=True)), text)
