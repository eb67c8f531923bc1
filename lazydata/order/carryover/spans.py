"""Which part of its row an item holds, and leaving out the parts that were given before a change."""

from bisect import bisect_right
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import list_array, ragged
from lazydata.order.carryover.remainder import WHOLE_ROW, Edges
from lazydata.order.chunk import END, HALF_USED, Chunk
from lazydata.order.lane import Lane

Numbers = NDArray[np.int64]


def with_places(rows: Chunk) -> Chunk:
    """Return the rows with their places in the deal among their origins, for a runtime that `marks_places`."""
    marks = np.array([(*rows.at(row)[1:4], 0, END) for row in range(len(rows))], np.uint64)
    return replace(rows, origins=np.hstack([rows.origins, marks]))


def unused_instances(
    rows: Chunk, instances: pa.RecordBatch, parents: Numbers, lane: Lane
) -> tuple[pa.RecordBatch, Numbers, Numbers | None, Numbers | None]:
    """Return the instances of `rows` that were not given before a change, as the fields of a `Made`."""
    if (edges := _unused_edges(rows, parents, lane)) is None:
        return instances, parents, None, None
    siblings = np.arange(len(parents)) - parents.searchsorted(parents)
    spans = np.stack([siblings, np.where(np.diff(parents, append=-1), END, siblings + 1)], 1)
    picks = np.flatnonzero([bisect_right(*pair) % 2 for pair in zip(edges, siblings.tolist(), strict=True)])
    return instances.take(picks), parents[picks], spans[picks], np.zeros(len(picks), np.int64)


def unused_tokens(
    rows: Chunk, instances: pa.RecordBatch, parents: Numbers, lane: Lane
) -> tuple[pa.RecordBatch, Numbers, Numbers | None, Numbers | None]:
    """Do as `unused_instances` where an instance is the ids of a whole row. Each unused stretch becomes an instance."""
    if (edges := _unused_edges(rows, parents, lane)) is None:
        return instances, parents, None, None
    ids, bounds = ragged(instances["input_ids"])
    listed = [
        (instance, start, stop)
        for instance, row_edges in enumerate(edges)
        for start, stop in zip_longest(row_edges[::2], row_edges[1::2], fillvalue=END)
    ]
    stretches = [ids[bounds[instance] : bounds[instance + 1]][start:stop] for instance, start, stop in listed]
    column = list_array(np.concatenate(stretches), np.cumsum([0, *map(len, stretches)]))
    table = np.array(listed, np.int64)
    return pa.record_batch({"input_ids": column}), parents[table[:, 0]], table[:, 1:], np.diff(bounds)[table[:, 0]]


def _unused_edges(rows: Chunk, parents: Numbers, lane: Lane) -> list[Edges] | None:
    """Return the unused spans of each instance's row. None if all rows are whole and nobody asks for spans."""
    names = rows.origins[:, HALF_USED]
    if not len(parents) or not (lane.runtime.marks_places or names.any()):
        return None
    return [lane.runtime.half_used[name] if name else WHOLE_ROW for name in names[parents].tolist()]
