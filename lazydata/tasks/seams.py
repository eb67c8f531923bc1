"""Tells the pieces of a plain file's running text from whole documents."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.rows import SEAM


def without_seams(rows: pa.RecordBatch, name: str) -> tuple[pa.RecordBatch, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the rows with no `SEAM` in column `name`, whether each begins a document, and whether each ends one."""
    texts = rows.column(name)
    if texts.type != pa.large_string():
        return rows, np.ones(len(rows), bool), np.ones(len(rows), bool)
    begins, ends = (
        ~has_seam(texts, SEAM).fill_null(False).to_numpy(zero_copy_only=False)
        for has_seam in (pc.starts_with, pc.ends_with)
    )
    if not (begins.all() and ends.all()):
        size = len(SEAM.encode())
        stored = texts.view(pa.large_binary())
        stored = pc.if_else(begins, stored, pc.binary_slice(stored, size, stored.nbytes))
        stored = pc.if_else(ends, stored, pc.binary_slice(stored, 0, -size))
        rows = rows.set_column(rows.schema.get_field_index(name), name, stored.view(pa.large_string()))
    return rows, begins, ends
