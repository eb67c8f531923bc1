"""The rows that a lane had read, and not yet given out, when its run was changed."""

import base64
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby, islice, pairwise
from typing import NamedTuple

import numpy as np

from lazydata.order.carryover.packed_numbers import from_gaps, gaps_between, packed, unpacked
from lazydata.order.chunk import Cursor, is_count

Place = tuple[int, int, int, int]
"""The place of a row in its lane's deal: the numbers of the cursor just before it."""
Edges = tuple[int, ...]
"""Where the unused spans of a row start and stop, in turn: by instances, or by tokens if the task's are cut anywhere.

The last span has no stop if it reaches the row's end.
"""
WHOLE_ROW: Edges = (0,)

_MOST_BYTES = 256 << 20
_PACKED = "="  # Begins the text of a remainder. No text of format 2 does, and no check.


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
            if not isinstance(text, str):
                return False
            front, rows, _ = _decoded(text)
            return bool(rows) and all(map(is_count, chain(front, *rows, *rows.values())))
        except (ValueError, zlib.error):
            return False

    @property
    def first(self) -> Place:
        """The place of the first row that is still to come."""
        return min(self.rows, default=self.front)

    def size_from(self, place: Place) -> float:
        """Return about how many rows are to come from `place` on."""
        return sum(_unused_share(edges) for row, edges in self.rows.items() if row >= place)

    def cursor(self) -> Cursor:
        """Return the cursor of `Read` that begins with the remainder's first row."""
        return [*self.first, _PACKED + packed(self._as_lists())] if self.rows else list(self.front)

    def _as_lists(self) -> Iterator[Sequence[int]]:
        """Yield lists of small numbers that are each of one kind, and from which `_from_lists` makes the remainder."""
        places = sorted(self.rows)
        rounds = {within: [place[3] for place in group] for within, group in groupby(places, lambda place: place[:3])}
        epochs, pools, indices = zip(*rounds, strict=True)
        yield from ([number] for number in self.front)
        yield [later - epoch for epoch, later in pairwise((*epochs, self.front[0]))]
        yield from (pools, indices, [len(rows) - 1 for rows in rounds.values()], [rows[0] for rows in rounds.values()])
        yield [gap for rows in rounds.values() for gap in gaps_between(rows)[1:]]

        # A whole row has no cuts. The cuts of a packed document lie some whole sequences apart.
        edges = [self.rows[place] for place in places]
        cuts = [[edge for edge in row_edges if edge] for row_edges in edges]
        spans = [stop - start for row_cuts in cuts for start, stop in pairwise(row_cuts)]
        unit = math.gcd(*(span for span, _ in Counter(spans).most_common(2))) or 1
        yield from (list(map(len, cuts)), [min(row_edges[0], 1) for row_edges in edges if row_edges != WHOLE_ROW])
        yield from ([row_cuts[0] - 1 for row_cuts in cuts if row_cuts], [unit - 1])
        yield from ([(span - 1) // unit for span in spans], [-span % unit for span in spans])


def _unused_share(edges: Edges) -> float:
    """Return about how much of a row is unused. Its last span, whose end is unknown, counts as one of usual length."""
    if edges == WHOLE_ROW:
        return 1
    end = edges[-1] * (1 + 1 / (len(edges) - (edges[0] == 0)))
    return sum(stop - start for start, stop in zip(edges[::2], (*edges[1::2], end), strict=False)) / end


def _from_lists(lists: Iterator[list[int]]) -> tuple[Place, dict[Place, Edges]]:
    [epoch], [pool], [index], [taken], epoch_steps, pools, indices, counts, firsts, gaps, *of_edges = lists
    epochs = [epoch - back for back in accumulate(reversed(epoch_steps))][::-1]
    places, coming_gaps = list[Place](), iter(gaps)
    for *within, count, first in zip(epochs, pools, indices, counts, firsts, strict=True):
        places += (place_of([*within, row]) for row in from_gaps([first, *islice(coming_gaps, count)]))

    cut_counts, late_starts, first_cuts, [unit], units, shortfalls = of_edges
    spans = ((count + 1) * (unit + 1) - shortfall for count, shortfall in zip(units, shortfalls, strict=True))
    rows = dict.fromkeys(places, WHOLE_ROW)
    half_used = [(place, count) for place, count in zip(places, cut_counts, strict=True) if count]
    for (place, count), starts_late, first_cut in zip(half_used, late_starts, first_cuts, strict=True):
        cuts = tuple(accumulate([first_cut + 1, *islice(spans, count - 1)]))
        rows[place] = cuts if starts_late else (0, *cuts)
    return (epoch, pool, index, taken), rows


@lru_cache(64)
def _decoded(text: str) -> Remainder:
    front, rows = _from_lists(unpacked(text[1:])) if text.startswith(_PACKED) else _from_format_2(text)
    return Remainder(front, rows, text)


def _from_format_2(text: str) -> tuple[Place, dict[Place, Edges]]:
    """Read the text that states and ledgers of format 2 hold: 64-bit numbers, by the significance of their bytes."""
    planes = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES), np.uint8)
    numbers = np.frombuffer(planes.reshape(8, -1).T.tobytes(), "<i8")
    *front, count = numbers[:5].tolist()
    steps, lengths, gaps = np.split(numbers[5:], [4 * count, 5 * count])
    if len(front) < 4 or len(lengths) != count or lengths.sum() != len(gaps):
        raise ValueError("its lengths do not add up")
    places, coming = steps.reshape(4, count).T.cumsum(0).tolist(), iter(gaps.tolist())
    edges = (tuple(accumulate(islice(coming, length))) for length in lengths.tolist())
    return place_of(front), dict(zip(map(tuple, places), edges, strict=True))
