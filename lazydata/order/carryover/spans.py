"""Which part of its row an item holds, and leaving out the parts that other lanes have or that were given before."""

from bisect import bisect_right
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import list_array, number_array, ragged
from lazydata.order.carryover.remainder import WHOLE_ROW, Edges
from lazydata.order.chunk import END, HALF_USED, PIECE, Chunk
from lazydata.order.deal.pieces import stretch
from lazydata.order.lane import Lane
from lazydata.order.notes import NEXT_IN_DOCUMENT, ids_to_note

Numbers = NDArray[np.int64]


def with_places(rows: Chunk) -> Chunk:
    """Return the rows with their places in the deal among their origins, for a runtime that `marks_places`."""
    marks = np.array([(*rows.at(row)[1:4], 0, END) for row in range(len(rows))], np.uint64)
    return replace(rows, origins=np.hstack([rows.origins, marks]))


def unused_instances(
    rows: Chunk, instances: pa.RecordBatch, parents: Numbers, lane: Lane
) -> tuple[pa.RecordBatch, Numbers, Numbers | None, Numbers | None]:
    """Return the instances of `rows` that are still for this lane to give, as the fields of a `Made`."""
    if (edges := _unused_edges(rows, parents, lane, len(parents))) is None:
        return instances, parents, None, None
    siblings = np.arange(len(parents)) - parents.searchsorted(parents)
    spans = np.stack([siblings, np.where(np.diff(parents, append=-1), END, siblings + 1)], 1)
    picks = np.flatnonzero([bisect_right(*pair) % 2 for pair in zip(edges, siblings.tolist(), strict=True)])
    return instances.take(picks), parents[picks], spans[picks], np.zeros(len(picks), np.int64)


def unused_tokens(
    rows: Chunk, instances: pa.RecordBatch, parents: Numbers, lane: Lane, *, looks_ahead: bool
) -> tuple[pa.RecordBatch, Numbers, Numbers | None, Numbers | None]:
    """Do as `unused_instances` where an instance is the ids of a whole row. Each unused stretch becomes an instance.

    With `looks_ahead`, a stretch has a note of the token that follows it in its row.
    """
    ids, bounds = ragged(instances["input_ids"])
    if (edges := _unused_edges(rows, parents, lane, len(ids))) is None:
        return instances, parents, None, None
    listed = [
        (instance, start, stop)
        for instance, row_edges in enumerate(edges)
        for start, stop in zip_longest(row_edges[::2], row_edges[1::2], fillvalue=END)
    ]
    stretches = [ids[bounds[instance] : bounds[instance + 1]][start:stop] for instance, start, stop in listed]
    column = list_array(np.concatenate([ids[:0], *stretches]), np.cumsum([0, *map(len, stretches)]))
    table = np.array(listed, np.int64).reshape(-1, 3)
    columns = {"input_ids": column}
    if looks_ahead:
        stops, ends = bounds[table[:, 0]] + table[:, 2], bounds[table[:, 0] + 1]
        columns[NEXT_IN_DOCUMENT] = number_array(ids_to_note(ids, stops, stops < ends))
    return pa.record_batch(columns), parents[table[:, 0]], table[:, 1:], np.diff(bounds)[table[:, 0]]


def _unused_edges(rows: Chunk, parents: Numbers, lane: Lane, count: int) -> list[Edges] | None:
    """Return the unused spans of each instance's row. None if all rows are whole and nobody asks for spans.

    `count` is the number of instances or tokens of all rows. A row of which the lane has a piece is the only one.
    """
    names, piece = rows.origins[:, HALF_USED], rows.origins.item(0, PIECE)
    if not len(parents) or not (lane.runtime.marks_places or names.any() or piece):
        return None
    edges = [lane.runtime.half_used[name] if name else WHOLE_ROW for name in names[parents].tolist()]
    return [_within(edges[0], *stretch(piece, count))] * len(parents) if piece else edges


def _within(edges: Edges, start: int, stop: int) -> Edges:
    """Return the parts of some spans that lie in `start:stop`."""
    spans = zip_longest(edges[::2], edges[1::2], fillvalue=END)
    narrowed = ((max(low, start), min(high, stop)) for low, high in spans)
    return tuple(edge for span in narrowed if span[0] < span[1] for edge in span)
