"""The ids of a column that holds either text or ids made earlier."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.buffers import Offsets, ragged
from lazydata.errors import RowError
from lazydata.tasks.task import text_column
from lazydata.text.encoder import Encoder


def holds_ids(column: pa.Array) -> bool:
    is_list = isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    return is_list and (pa.types.is_integer(column.type.value_type) or pa.types.is_null(column.type.value_type))


def ids_of(rows: pa.RecordBatch, name: str, encoder: Encoder, limit: int) -> tuple[NDArray[np.int32], Offsets]:
    """A writable copy of the flat ids of column `name`, and the rows' bounds. A null row has none.

    Ready-made ids must be below `limit`, because kernels index tables with them.
    """
    column = rows.column(name)
    if not holds_ids(column):
        tokens = encoder.tokenize(text_column(rows, name))
        return tokens.ids, tokens.bounds
    lists = column.cast(pa.large_list(pa.int64()))
    values, bounds = ragged(pc.fill_null(lists, pa.scalar([], lists.type)) if lists.null_count else lists)
    if len(wrong := np.flatnonzero(~((values >= 0) & (values < limit)))):
        raise RowError(
            f"column {name!r} holds the id {values[wrong[0]]}, but the tokenizer's ids are below {limit}; "
            "use the tokenizer that made them",
            int(bounds.searchsorted(wrong[0], "right")) - 1,
        )
    return values.astype(np.int32), bounds


def count_rows(rows: pa.RecordBatch, name: str, bounds: Offsets, counts: Counter[str]) -> NDArray[np.int64]:
    """Count the tokens, and the rows with none as dropped. Returns the indices of the other rows."""
    filled, nulls = np.flatnonzero(np.diff(bounds)), rows.column(name).null_count
    counts.update({"tokens": int(bounds[-1]), "dropped.null_rows": nulls})
    counts["dropped.blank_rows"] += len(rows) - len(filled) - nulls
    return filled
