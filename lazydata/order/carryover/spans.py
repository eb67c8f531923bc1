"""Which part of its row an item holds, and leaving out the parts that were given before a change."""

from bisect import bisect_right
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import list_array, ragged
from lazydata.order.carryover.remainder import WHOLE_ROW
from lazydata.order.chunk import END, HALF_USED, Chunk
from lazydata.order.lane import Lane

Numbers = NDArray[np.int64]


def with_places(rows: Chunk) -> Chunk:
    """For a runtime that `marks_places`."""
    marks = np.array([(*rows.at(row)[1:4], 0, END) for row in range(len(rows))], np.uint64)
    return replace(rows, origins=np.hstack([rows.origins, marks]))


def unused(
    rows: Chunk, instances: pa.RecordBatch, parents: Numbers, lane: Lane, *, by_tokens: bool
) -> tuple[pa.RecordBatch, Numbers, Numbers | None]:
    """What has not been given of the instances of `rows`, with its parents and, if they are wanted, its spans.

    With `by_tokens`, an instance is the `input_ids` of a whole row, and each unused stretch becomes one of its own.
    """
    names = rows.origins[:, HALF_USED]
    if not len(parents) or not (lane.runtime.marks_places or names.any()):
        return instances, parents, None
    edges = [lane.runtime.half_used[name] if name else WHOLE_ROW for name in names[parents].tolist()]
    if not by_tokens:
        siblings = np.arange(len(parents)) - parents.searchsorted(parents)
        spans = np.stack([siblings, np.where(np.diff(parents, append=-1), END, siblings + 1)], 1)
        picks = np.flatnonzero([bisect_right(*pair) % 2 for pair in zip(edges, siblings.tolist(), strict=True)])
        return instances.take(picks), parents[picks], spans[picks]
    ids, bounds = ragged(instances["input_ids"])
    listed = [(at, *span) for at, own in enumerate(edges) for span in zip_longest(own[::2], own[1::2], fillvalue=END)]
    stretches = [ids[bounds[at] : bounds[at + 1]][start:stop] for at, start, stop in listed]
    column = list_array(np.concatenate(stretches), np.cumsum([0, *map(len, stretches)]))
    table = np.array(listed, np.int64)
    return pa.record_batch({"input_ids": column}), parents[table[:, 0]], table[:, 1:]
