"""The ids of a column that holds either text or ids made earlier."""

from collections import Counter
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, ragged
from lazydata.base.errors import RowError
from lazydata.tasks.task import text_column
from lazydata.text.chinese import SUFFIX_CHARACTERS
from lazydata.text.encoder import Encoder
from lazydata.text.tokenizer import Tokenizer

_CHARACTER_IDS: WeakKeyDictionary[Tokenizer, NDArray[np.int32]] = WeakKeyDictionary()


def holds_ids(column: pa.Array) -> bool:
    """Tell whether a column holds lists of ids, as opposed to text."""
    is_list = isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    return is_list and (pa.types.is_integer(column.type.value_type) or pa.types.is_null(column.type.value_type))


def ids_of(rows: pa.RecordBatch, name: str, encoder: Encoder, limit: int) -> tuple[NDArray[np.int32], Offsets]:
    """Return a writable copy of the flat ids of column `name`, and the rows' bounds. A null row has no ids.

    Ready-made ids come back below `limit`, the size of the vocabulary, because kernels index tables with them.
    """
    return marked_ids_of(rows, name, encoder, limit)[:2]


def ids_to_read(rows: pa.RecordBatch, name: str, encoder: Encoder, limit: int) -> tuple[np.ndarray, Offsets]:
    """Do as `ids_of`, but spare the copy of ids that are stored in 16 bits. Those come back read-only."""
    if (column := rows.column(name)).type == pa.large_list(pa.uint16()):
        ids, bounds = stored_values(column)
        if not len(places_outside(ids, limit)):
            return ids, bounds
    return ids_of(rows, name, encoder, limit)


def marked_ids_of(
    rows: pa.RecordBatch, name: str, encoder: Encoder, limit: int
) -> tuple[NDArray[np.int32], Offsets, NDArray[np.int64]]:
    """Do as `ids_of`, and also return the places that held a token store's suffix id.

    Such an id stands for a Chinese character that continues a word.
    """
    column = rows.column(name)
    if not holds_ids(column):
        tokens = encoder.tokenize(text_column(rows, name))
        return tokens.ids, tokens.bounds, np.empty(0, np.int64)
    values, bounds = stored_values(column)
    ids, suffixes = resolve_suffixes(values, bounds, encoder.tokenizer, limit, f"column {name!r}")
    return ids, bounds, suffixes


def stored_values(column: pa.Array) -> tuple[np.ndarray, Offsets]:
    """Return the flat values of a column that `holds_ids`, read-only, and the rows' bounds. A null row has none."""
    if isinstance(column, pa.FixedSizeListArray) or pa.types.is_null(column.type.value_type):
        column = column.cast(pa.large_list(pa.int64()))
    return ragged(pc.fill_null(column, pa.scalar([], column.type)) if column.null_count else column)


def places_outside(stored: np.ndarray, limit: int) -> NDArray[np.int64]:
    """Return the places of the ids that are not from 0 to below `limit`."""
    if not len(stored) or (stored.max() < limit and (stored.dtype.kind == "u" or stored.min() >= 0)):
        return np.empty(0, np.int64)
    return np.flatnonzero(~((stored >= 0) & (stored < limit)))


def resolve_suffixes(
    stored: np.ndarray, bounds: Offsets, tokenizer: Tokenizer, limit: int, holder: str
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return a copy of `stored` with each suffix id replaced by its character's id, and the places of those ids.

    Any other id outside the vocabulary is refused, naming `holder`.
    """
    places = places_outside(stored, limit)
    if not len(places):
        return stored.astype(np.int32), places
    indices = stored[places].astype(np.float64) - limit  # Null ids arrive as NaN.
    in_range = (indices >= 0) & (indices < len(SUFFIX_CHARACTERS))
    characters = np.full(len(places), -1, np.int32)
    characters[in_range] = _character_ids(tokenizer)[indices[in_range].astype(np.int64)]
    if len(wrong := places[characters < 0]):
        raise RowError(
            f"{holder} holds the id {stored[wrong[0]]}, but the tokenizer's ids are below {limit}; "
            "use the tokenizer that made them",
            int(bounds.searchsorted(wrong[0], "right")) - 1,
        )
    ids = stored.astype(np.int32)
    ids[places] = characters
    return ids, places


def _character_ids(tokenizer: Tokenizer) -> NDArray[np.int32]:
    """Return the id of each of `SUFFIX_CHARACTERS`, or -1 for one that the tokenizer lacks."""
    if tokenizer not in _CHARACTER_IDS:
        known = tokenizer.ids_by_piece()
        _CHARACTER_IDS[tokenizer] = np.array([known.get(chr(code), -1) for code in SUFFIX_CHARACTERS], np.int32)
    return _CHARACTER_IDS[tokenizer]


def count_rows(rows: pa.RecordBatch, name: str, bounds: Offsets, counts: Counter[str]) -> NDArray[np.int64]:
    """Count the tokens, count the rows without any as dropped, and return the indices of the other rows."""
    filled, nulls = np.flatnonzero(np.diff(bounds)), rows.column(name).null_count
    counts.update({"tokens": int(bounds[-1]), "dropped.null_rows": nulls})
    counts["dropped.blank_rows"] += len(rows) - len(filled) - nulls
    return filled
