"""Takes lists and objects out of lines of JSON as the text that they are, which spares parsing and writing them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from lazydata.jit import kernel
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.limits import MAX_NESTING
from lazydata.values.json_text import JSON, string_at

OPENINGS = {"lists": b"[", "objects": b"{"}
_QUOTE, _COLON, _COMMA, _OPEN, _CLOSE, _NULL = b'":,{}n'
_MOST_OPEN_KEYS, _MOST_DIGITS = 256, 400


def text_columns(chunk: bytes, rows: int, kinds: Mapping[str, str]) -> tuple[dict[str, pa.Array], set[str]] | None:
    """The columns that `kinds` names, and all the keys of the rows. Arrow's parser must have accepted `chunk`.

    None where Python's parser might find anything else.
    """
    members = _members(np.frombuffer(chunk, np.uint8), rows)
    if not len(members):
        return None
    buffers = [None, pa.py_buffer(members[:, 1:].ravel()), pa.py_buffer(chunk)]
    spans = pa.Array.from_buffers(pa.large_string(), 4 * len(members) - 1, buffers)
    keys = spans.take(np.arange(0, len(spans), 4)).dictionary_encode()
    if not is_utf8(keys.dictionary):
        return None
    names, firsts, columns = keys.dictionary.to_pylist(), np.frombuffer(chunk, np.uint8)[members[:, 3]], {}
    for name, kind in kinds.items():
        own = np.flatnonzero(
            (keys.indices.to_numpy() == (names.index(name) if name in names else -1)) & (firsts != _NULL)
        )
        places = np.full(rows, -1)
        places[members[own, 0]] = 4 * own + 2
        texts = spans.take(pa.array(places, mask=places < 0))
        if not (is_utf8(texts) and (firsts[own] == ord(OPENINGS[kind])).all()):
            return None
        columns[name] = pa.ExtensionArray.from_storage(JSON, texts)
    return columns, set(names)


@kernel
def _members(data: np.ndarray, rows: int) -> np.ndarray:
    """For each member of each row: the row, and the start and end of its key and of its value.

    There are none if a key is repeated or escaped, a string holds half of a surrogate pair, or a number is odd.
    """
    found = np.empty((np.count_nonzero(data == _COLON) + 1, 5), np.int64)
    keys, firsts = np.empty(_MOST_OPEN_KEYS, np.int64), np.zeros(MAX_NESTING + 2, np.int64)
    count = depth = at = open_keys = start = end = digits = 0
    row, is_escaped, in_member = -1, False, False
    while at < len(data):
        byte = data[at]
        digits = digits + 1 if 48 <= byte <= 57 else 0
        if byte == _QUOTE:
            end, size, is_whole = string_at(data, at)
            start, at, is_escaped = at + 1, end, size != end - at - 1
            if not is_whole:
                return found[:0]
        elif byte == _COLON:
            key = 0
            for index in range(start, end):
                key = key * 257 + data[index]
            for index in range(firsts[depth], open_keys):
                is_escaped |= keys[index] == key
            if is_escaped or open_keys == _MOST_OPEN_KEYS:
                return found[:0]
            keys[open_keys] = key
            open_keys += 1
            if depth == 1:
                while at + 2 < len(data) and data[at + 1] <= 32:
                    at += 1
                found[count, 0], found[count, 1], found[count, 2], found[count, 3] = row, start, end, at + 1
                in_member = True
        elif byte | 32 == _OPEN:
            row, depth = row + (depth == 0), depth + 1
            firsts[depth] = open_keys
        elif byte == _COMMA or byte | 32 == _CLOSE:
            if depth == 1 and in_member:
                found[count, 4] = at
                count, in_member = count + 1, False
            if byte != _COMMA:
                open_keys, depth = firsts[depth], depth - 1
        if byte in (73, 78) or digits > _MOST_DIGITS or not 0 <= depth <= MAX_NESTING:  # 73 and 78 begin Inf and NaN.
            return found[:0]
        at += 1
    return found[: count if row + 1 == rows else 0]
