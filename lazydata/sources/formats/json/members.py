"""Takes lists and objects out of lines of JSON as the text that they are, which spares parsing and writing them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from lazydata.base.jit import kernel
from lazydata.base.values.json_text import JSON, string_at
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.limits import MAX_NESTING

OPENINGS = {"lists": b"[", "objects": b"{"}
_QUOTE, _COLON, _COMMA, _OPEN, _NULL = b'":,{n'
_WORDS = np.frombuffer(b"true false null ", np.uint8)
_MOST_OPEN_KEYS, _MOST_DIGITS = 256, 400
# What the scanner waits for.
_ROW, _KEY, _KEY_END, _VALUE, _VALUE_END, _LINE_END = range(6)


def text_columns(chunk: bytes, rows: int, kinds: Mapping[str, str]) -> tuple[dict[str, pa.Array], set[str]] | None:
    """Return the columns that `kinds` names, and all the keys of the rows.

    None unless `chunk` is `rows` lines in which Python's parser surely finds the same.
    """
    members = _members(np.frombuffer(chunk, np.uint8), rows)
    if not len(members):
        return None
    buffers = [None, pa.py_buffer(members[:, 1:].ravel()), pa.py_buffer(chunk)]
    spans = pa.Array.from_buffers(pa.large_string(), 4 * len(members) - 1, buffers)
    keys = spans.take(np.arange(0, len(spans), 4)).dictionary_encode()
    if not is_utf8(keys.dictionary):
        return None
    names = keys.dictionary.to_pylist()
    first_bytes = np.frombuffer(chunk, np.uint8)[members[:, 3]]
    columns = {}
    for name, kind in kinds.items():
        column_members = np.flatnonzero(
            (keys.indices.to_numpy() == (names.index(name) if name in names else -1)) & (first_bytes != _NULL)
        )
        places = np.full(rows, -1)
        places[members[column_members, 0]] = 4 * column_members + 2
        texts = spans.take(pa.array(places, mask=places < 0))
        if not (is_utf8(texts) and (first_bytes[column_members] == ord(OPENINGS[kind])).all()):
            return None
        columns[name] = pa.ExtensionArray.from_storage(JSON, texts)
    return columns, set(names)


@kernel
def _members(data: np.ndarray, rows: int) -> np.ndarray:
    """Return, for each member of each row, the row and the start and end of its key and of its value.

    There are none if a line is not strictly one object, or has a key that is repeated or escaped.
    """
    members = np.empty((np.count_nonzero(data == _COLON), 5), np.int64)
    keys, (firsts, openings) = np.empty(_MOST_OPEN_KEYS, np.int64), np.zeros((2, MAX_NESTING + 1), np.int64)
    count = depth = at = open_keys = start = end = 0
    row, due, previous = -1, _ROW, 0
    while at < len(data):
        byte, is_sound = data[at], True
        if byte in (9, 13, 32) or (byte == 10 and not depth):
            at, due = at + 1, _ROW if byte == 10 else due
            continue
        if previous == _COLON and depth == 1:
            members[count, 0], members[count, 1], members[count, 2], members[count, 3] = row, start, end, at
        if byte == _QUOTE and due in (_KEY, _VALUE):
            end, size, is_sound = string_at(data, at)
            start, at, key = at + 1, end, 0
            if due == _KEY and is_sound:
                for index in range(start, end):
                    key = key * 257 + data[index]
                is_sound = size == end - start and open_keys < len(keys) and key not in keys[firsts[depth] : open_keys]
                keys[min(open_keys, len(keys) - 1)] = key
                open_keys += 1
            due += 1
        elif byte == _COLON and due == _KEY_END:
            due = _VALUE
        elif byte | 32 == _OPEN and depth < MAX_NESTING and (due == _VALUE or (due == _ROW and byte == _OPEN)):
            row, depth, due = row + (depth == 0), depth + 1, _KEY if byte == _OPEN else _VALUE
            firsts[depth], openings[depth] = open_keys, byte
        elif (byte == _COMMA and due == _VALUE_END) or (
            depth and byte == openings[depth] + 2 and (due == _VALUE_END or previous == openings[depth])
        ):
            if depth == 1 and due == _VALUE_END:
                members[count, 4] = at
                count += 1
            if byte == _COMMA:
                due = _KEY if openings[depth] == _OPEN else _VALUE
            else:
                open_keys, depth, due = firsts[depth], depth - 1, _VALUE_END if depth > 1 else _LINE_END
        else:
            length = _scalar_length(data[at : at + _MOST_DIGITS])
            at, is_sound, due = at + length - 1, due == _VALUE and length > 0, _VALUE_END
        if not is_sound:
            return members[:0]
        at, previous = at + 1, byte
    return members[: count if row + 1 == rows and not depth else 0]


@kernel
def _scalar_length(data: np.ndarray) -> int:
    """Return the length of the number, `true`, `false` or `null` that begins `data`, if more follows; else 0."""
    for first in (0, 5, 11):
        at = 0
        while at + 1 < len(data) and data[at] == _WORDS[first + at] != 32:
            at += 1
        if _WORDS[first + at] == 32:
            return at
    at = int(data[0] == 45)
    for part in range(3):  # Before the point, after it, and the exponent.
        if part and not (at + 1 < len(data) and (data[at] == 46 if part == 1 else data[at] | 32 == 101)):
            continue
        first = at = at + (part > 0) + (part == 2 and data[at + 1] in (43, 45))
        while at < len(data) and 48 <= data[at] <= 57:
            at += 1
        if at in (first, len(data)) or (part == 0 and data[first] == 48 and at > first + 1):
            return 0
    return at
