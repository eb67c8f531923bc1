"""Holding the ids of a token store or a token file to the tokenizer that they are read with."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.buffers import list_array, ragged
from lazydata.base.errors import RowError
from lazydata.base.values.column_facts import StoreTokenizer
from lazydata.tasks.parts.token_columns import places_outside, stored_values
from lazydata.text.tokenizer import Tokenizer

_REMEDY = "use the tokenizer that made it, or export the store again with this one"


def record_of(tokenizer: Tokenizer) -> StoreTokenizer:
    """Return what a store records of the tokenizer that writes it."""
    added, base = tokenizer.added_tokens(), tokenizer.size
    while base - 1 in added:
        base -= 1
    last_tokens = tuple(added[token_id].content for token_id in range(base, tokenizer.size))
    return StoreTokenizer(tokenizer.fingerprint, tokenizer.size, tokenizer.base_digest(base), last_tokens)


def in_terms_of(tokenizer: Tokenizer, writer: StoreTokenizer, ids: np.ndarray, holder: str, row: int) -> np.ndarray:
    """Return ids that `writer` stored as `tokenizer` numbers them, or refuse them in the name of `holder` and `row`.

    The two may differ in their last added tokens, such as one for padding, so long as `ids` has none of those.
    """
    shared = _shared_size(tokenizer, writer)
    if not shared:
        raise RowError(
            f"{holder} is from a token store that was written with another tokenizer (of {writer.size:,} tokens) than "
            f"{tokenizer!r} (of {tokenizer.size:,}); {_REMEDY}",
            row,
        )
    if len(unknown := ids[(ids >= shared) & (ids < writer.size)]):
        token = writer.last_tokens[unknown[0] - writer.size]
        raise RowError(f"{holder} is from a token store whose tokenizer had {token!r} added; {_REMEDY}", row)
    return ids + (ids >= writer.size) * (tokenizer.size - writer.size)  # Suffix ids count from the size.


def column_in_terms_of(
    tokenizer: Tokenizer, writer: StoreTokenizer, column: pa.Array, rows: np.ndarray, name: str
) -> pa.Array:
    """Return a column of ids in which `in_terms_of` is applied to `rows`."""
    if _shared_size(tokenizer, writer) == writer.size == tokenizer.size:
        return column
    lists = column.cast(pa.large_list(pa.int64()))
    ids, bounds = ragged(lists.fill_null(pa.scalar([], lists.type)) if lists.null_count else lists)
    ids, is_stored = ids.copy(), np.repeat(np.isin(np.arange(len(column)), rows), np.diff(bounds))
    ids[is_stored] = in_terms_of(tokenizer, writer, ids[is_stored], f"column {name!r}", int(rows[0]))
    translated = list_array(ids, bounds)
    return translated.take(pa.array(np.arange(len(column)), mask=column.is_null().to_numpy(zero_copy_only=False)))


def require_in_vocabulary(tokenizer: Tokenizer, column: pa.Array, rows: np.ndarray) -> None:
    """Refuse an id of `rows` that the tokenizer lacks. Outside a token store, it must not pass for a suffix id."""
    ids, bounds = stored_values(column)
    if not len(places := places_outside(ids, tokenizer.size)):
        return
    owners = bounds.searchsorted(places, "right") - 1
    if len(wrong := np.flatnonzero(np.isin(owners, rows))):
        raise RowError(
            f"the token file holds the id {ids[places[wrong[0]]]}, but the vocabulary of {tokenizer!r} has only "
            f"ids below {tokenizer.size}; use the tokenizer that made the file, and check any dtype=",
            int(owners[wrong[0]]),
        )


def refuse_unread_ids(column: pa.Array, rows: np.ndarray, name: str) -> None:
    """Refuse `rows` of stored ids for which a mix or a map has left the task's column empty. All would be dropped."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    is_empty = pc.equal(column, "").fill_null(True) if is_text else column.is_null()
    if len(unread := rows[is_empty.to_numpy(zero_copy_only=False)[rows]]):
        raise RowError(
            f"this row has stored ids, but nothing in column {name!r}; put the steps on the sources that need "
            "them, before ld.mix",
            int(unread[0]),
        )


def _shared_size(tokenizer: Tokenizer, writer: StoreTokenizer) -> int:
    """Return how many ids, from 0 on, mean the same to both tokenizers. It is 0 for two that are unrelated."""
    if writer.fingerprint == tokenizer.fingerprint:
        return writer.size
    if writer.base_digest is None:
        return writer.size if tokenizer.fingerprint_below(writer.size) == writer.fingerprint else 0
    shared = writer.size - len(writer.last_tokens)
    if tokenizer.base_digest(shared) != writer.base_digest:
        return 0
    for token in writer.last_tokens:
        if tokenizer.id_of(token) != shared:
            break
        shared += 1
    return shared
