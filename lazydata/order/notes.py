"""Columns that stages add to packed sequences for collating. They never bear on the order."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, numpy_values

NOTE = "note:"
NO_TOKEN = -1
NEXT = f"{NOTE}next"
"""The id that follows the sequence, or `NO_TOKEN`."""
NEXT_IN_DOCUMENT = f"{NOTE}next in document"
"""The same, but `NO_TOKEN` also where that id is of another document."""
SOURCES = f"{NOTE}sources"
"""The number of each document's source and its number of tokens, in turn. Without it, all are of the item's source."""
RUNS_ON = f"{NOTE}runs on"
"""1 if the sequence counts as one document, in a batch that isolates those of other sequences."""


def ids_to_note(ids: np.ndarray, places: Offsets, exists: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return the `ids` at `places`, and `NO_TOKEN` for each place where no following token `exists`."""
    return np.where(exists, ids.take(places, mode="clip").astype(np.int32), NO_TOKEN)


def noted_ids(notes: pa.Array) -> np.ndarray:
    """Return the column NEXT or NEXT_IN_DOCUMENT, with `NO_TOKEN` for the items that have no note."""
    return numpy_values(notes.fill_null(NO_TOKEN) if notes.null_count else notes)


def sources_column(sources: NDArray[np.integer], lengths: NDArray[np.integer], bounds: Offsets) -> pa.Array:
    """Return the column SOURCES of sequences, of which number `i` has the documents `bounds[i]:bounds[i + 1]`."""
    return list_array(np.stack([sources, lengths], 1, dtype=np.int32, casting="unsafe").ravel(), 2 * bounds)
