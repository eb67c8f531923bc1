"""Tells the pieces of a plain file's running text, or of a token file without an index, from whole documents."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, number_array, numpy_values, utf8
from lazydata.base.rows import SEAM

_SEAM = np.frombuffer(SEAM.encode(), np.uint8)
_RUNNING = "running:"  # Ids have no room for a seam, so a column with this prefix tells which rows have two.


def with_seams_around(rows: pa.RecordBatch, name: str, is_running: NDArray[np.bool_]) -> pa.RecordBatch:
    """Return the rows with a note for `without_seams` that the ids of some neither begin nor end a document."""
    return rows.append_column(_RUNNING + name, number_array(is_running.view(np.uint8)))


def without_seams(rows: pa.RecordBatch, name: str) -> tuple[pa.RecordBatch, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the rows with no `SEAM` in column `name`, whether each begins a document, and whether each ends one."""
    texts = rows.column(name)
    if texts.type != pa.large_string():
        has_note = _RUNNING + name in rows.schema.names
        is_whole = numpy_values(rows[_RUNNING + name]) == 0 if has_note else np.ones(len(rows), bool)
        return rows, is_whole, is_whole.copy()
    data, offsets = utf8(texts)
    is_long = offsets[1:] - offsets[:-1] >= len(_SEAM)
    begins, ends = (~(is_long & _has_seam(data, starts)) for starts in (offsets[:-1], offsets[1:] - len(_SEAM)))
    if not (begins.all() and ends.all()):
        size = len(_SEAM)
        stored = texts.view(pa.large_binary())
        stored = pc.if_else(begins, stored, pc.binary_slice(stored, size, stored.nbytes))
        stored = pc.if_else(ends, stored, pc.binary_slice(stored, 0, -size))
        rows = rows.set_column(rows.schema.get_field_index(name), name, stored.view(pa.large_string()))
    return rows, begins, ends


def _has_seam(data: NDArray[np.uint8], starts: Offsets) -> NDArray[np.bool_]:
    """Return whether a seam stands at each of `starts`."""
    if not len(data):
        return np.zeros(len(starts), bool)
    return (data.take(starts[:, None] + np.arange(len(_SEAM)), mode="clip") == _SEAM).all(1)
