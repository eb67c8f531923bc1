"""Decides which examples share a row."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, list_lengths, number_array, ragged
from lazydata.base.gather import Gatherer
from lazydata.base.jit import kernel
from lazydata.order.chunk import DOCUMENTS
from lazydata.order.notes import NOTE
from lazydata.tasks.layout import IDS

# Examples packed together. A group's last row is part empty, and a resume rereads a group. Part of the order version.
PACK_GROUP = 1024


def packed_sequences(instances: pa.RecordBatch, length: int) -> tuple[pa.RecordBatch, Offsets, Offsets]:
    """Pack, as a `Packer` does, instances whose columns each have a value for every token, and add their lengths.

    A pack has the notes of its last member.
    """
    lengths = list_lengths(instances[IDS])
    rows = _best_fit(lengths, np.argsort(-lengths, kind="stable"), length)
    _, firsts, rows = np.unique(rows, return_index=True, return_inverse=True)
    order = np.argsort(firsts[rows], kind="stable")
    bounds = np.append(np.flatnonzero(np.diff(rows[order], prepend=-1)), len(order))
    offsets = np.append(0, np.cumsum(lengths[order]))
    members = Gatherer([instances])(order)
    columns = {
        name: column.take(number_array(bounds[1:] - 1))
        if name.startswith(NOTE)
        else list_array(ragged(column)[0], offsets[bounds])
        for name, column in zip(members.schema.names, members.columns, strict=True)
    }
    columns[DOCUMENTS] = list_array(lengths[order].astype(np.int32), bounds)
    return pa.record_batch(columns), order, bounds


@kernel
def _best_fit(lengths: Offsets, longest_first: Offsets, length: int) -> Offsets:
    """Return the row of each example: the fullest that has room for it, or else a new one."""
    rows, rooms, count = np.empty_like(lengths), np.full(len(lengths), length), 0
    for example in longest_first:
        best = count
        for row in range(count):
            if lengths[example] <= rooms[row] < rooms[best]:
                best = row
        rows[example], count = best, max(count, best + 1)
        rooms[best] -= lengths[example]
    return rows


def plan_rows(
    inputs: NDArray[np.int64], targets: NDArray[np.int64], max_input: int, max_target: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Place examples that take room on two sides, each within the limits.

    Row `i` is `order[bounds[i]:bounds[i + 1]]`.

    Returns `order` and `bounds`. Every row starts with the earliest example that is in no row before it.
    """
    if inputs.sum() * max_target >= targets.sum() * max_input:
        return _fill_rows(inputs, targets, max_input, max_target)
    return _fill_rows(targets, inputs, max_target, max_input)


@kernel
def _fill_rows(
    tight: NDArray[np.int64], loose: NDArray[np.int64], max_tight: int, max_loose: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Take what fits in order of arrival, then trade members for longer examples to close the gap on the tight side.

    Sorting by length would put like examples together, and leave a gap in each row that no example is short enough for.
    """
    count = len(tight)
    order = np.arange(count)  # Those from `placed` on are waiting, in order of arrival.
    bounds = np.zeros(count + 1, np.int64)
    rows = placed = 0
    while placed < count:
        room, loose_room = max_tight, max_loose
        for place in range(placed, count):
            example = order[place]
            if tight[example] <= room and loose[example] <= loose_room:
                room -= tight[example]
                loose_room -= loose[example]
                _reinsert(order, place, placed, example)
                placed += 1
        for held in range(bounds[rows] + 1, placed):
            member, best, best_gain = order[held], -1, 0
            for place in range(placed, count):
                if best_gain == room:
                    break
                gain = tight[order[place]] - tight[member]
                if best_gain < gain <= room and loose[order[place]] - loose[member] <= loose_room:
                    best, best_gain = place, gain
            if best >= 0:
                order[held] = order[best]
                room -= best_gain
                loose_room -= loose[order[held]] - loose[member]
                earlier = 0
                for place in range(placed, count):
                    earlier += place != best and order[place] < member
                _reinsert(order, best, placed + earlier, member)
        rows += 1
        bounds[rows] = placed
    return order, bounds[: rows + 1]


@kernel
def _reinsert(order: NDArray[np.int64], hole: int, place: int, example: int) -> None:
    """Close `hole` by shifting what lies between, and put `example` at `place`."""
    for index in range(hole, place, -1):
        order[index] = order[index - 1]
    for index in range(hole, place):
        order[index] = order[index + 1]
    order[place] = example
