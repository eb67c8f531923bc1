"""Takes columns out of lines of JSON in one pass, which checks the other members but does not build them.

Strings lose their escapes. Lists and objects are kept as the text that they are, which spares parsing and writing them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import POOL, Offsets
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, helper, pointers
from lazydata.base.values.json_text import JSON
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.json.scalars import REFUSED, SPARE_BYTES, read_string, skip_number_or_word
from lazydata.sources.formats.limits import MAX_NESTING

_QUOTE, _COLON, _COMMA, _BRACE, _BRACKET, _LETTER_N, _SPACE, _TAB, _RETURN, _NEWLINE = b'":,{[n \t\r\n'
_OPENING_TO_CLOSING = 2
# A rule says what to do with a key: pass over it, give up at it, or keep a value that begins with this byte.
SKIP, GIVE_UP = 0, 1
KEEP = {"text": _QUOTE, "lists": _BRACKET, "objects": _BRACE}
_MOST_OPEN_KEYS = 256
# What the scanner waits for.
_ROW, _KEY, _KEY_END, _VALUE, _VALUE_END, _LINE_END = range(6)


class _Keys(NamedTuple):
    """The keys that have rules of their own, in UTF-8. The last of the `rules` is for all other keys."""

    names: NDArray[np.uint8]
    offsets: Offsets
    rules: NDArray[np.int64]
    total: int


class _Values(NamedTuple):
    """The values that are kept, in the order of the text. `places[key, row]` is the number of one, or -1 for a null."""

    data: NDArray[np.uint8]
    offsets: Offsets
    places: NDArray[np.int64]
    most_rows: int


class MemberScanner:
    """Reads columns by the rule of each key, and by the rule `others` for the keys that have none."""

    def __init__(self, rules: Mapping[str, int], others: int) -> None:
        self._kept = {name: rule for name, rule in rules.items() if rule in KEEP.values()}
        in_order = self._kept | dict(rules)
        names = [name.encode(errors="surrogatepass") for name in in_order]
        self._keys = _Keys(
            np.frombuffer(b"".join(names), np.uint8),
            np.cumsum([0, *map(len, names)]),
            np.array([*in_order.values(), others]),
            len(names),
        )

    def read(self, chunk: bytes, line_breaks: int) -> pa.Table | None:
        """Return the kept columns of a chunk that has no more than `line_breaks` line breaks.

        Return None unless Python's parser surely finds the same. Strings are yet to be checked for being UTF-8.
        """
        most_rows = line_breaks + 1
        values = _Values(
            np.empty(len(chunk) + SPARE_BYTES, np.uint8),
            np.empty(len(self._kept) * most_rows + 1, np.int64),
            np.full((len(self._kept), most_rows), -1),
            most_rows,
        )
        work = np.zeros(self._keys.total + 1 + 2 * (MAX_NESTING + 1) + _MOST_OPEN_KEYS, np.int64)
        rows, count = _scan(np.frombuffer(chunk, np.uint8), self._keys, values, work)
        if rows <= 0:
            return None
        columns = _split_into_columns(values, rows, count)
        for index, rule in enumerate(self._kept.values()):
            if rule != _QUOTE:
                if not is_utf8(columns[index]):
                    return None
                columns[index] = pa.ExtensionArray.from_storage(JSON, columns[index])
        return pa.Table.from_arrays(columns, list(self._kept))


def _split_into_columns(values: _Values, rows: int, count: int) -> list[pa.Array]:
    """Return a `large_string` array for each kept key, which holds little more memory than it uses."""
    data, offsets = values.data[: values.offsets[count]], values.offsets[: count + 1]
    is_one_column = len(values.places) == 1 and count == rows
    if is_one_column and len(data) < len(values.data) * 3 // 4:
        data = data.copy()
    texts = pa.Array.from_buffers(pa.large_string(), count, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    if is_one_column:
        return [texts]
    places = values.places[:, :rows].ravel()
    numbers = pa.array(places, mask=places < 0)
    return [pc.take(texts, numbers[first : first + rows], memory_pool=POOL) for first in range(0, len(places), rows)]


@kernel
def _scan(
    data: NDArray[np.uint8], key_arrays: _Keys, value_arrays: _Values, work: NDArray[np.int64]
) -> tuple[int, int]:
    """Fill in the values, and return the number of rows and of values. `work` is zeros, for the scanner's own use.

    There are no rows if a line is not strictly one object or blank, if a rule is broken, or if a key is repeated that
    has a rule or lies within a kept value.
    """
    keys, values = pointers(key_arrays), pointers(value_arrays)
    # For each depth, its opening bracket and its first key in `open_keys`. For each key, the last row that had it.
    text, openings, first_keys, open_keys, last_rows = pointers(
        (data, work, work[MAX_NESTING + 1 :], work[2 * MAX_NESTING + 2 :], work[-keys.total - 1 :])
    )
    end = len(data)
    at = depth = rows = count = size = key = open_key_count = value_start = previous = values.offsets[0] = 0
    due, is_kept = _ROW, False
    while at < end:
        byte = text[at]
        if byte <= _SPACE:
            if byte == _NEWLINE and not depth:
                due = _ROW
            elif byte != _SPACE and byte != _RETURN and byte != _TAB:
                return 0, 0
            at += 1
            continue
        if due == _VALUE and depth == 1:
            value_start, is_kept = at, keys.rules[key] != SKIP and byte != _LETTER_N
            if is_kept and byte != keys.rules[key]:
                return 0, 0
        at, value_end = at + 1, size
        if byte == _QUOTE and due in (_KEY, _VALUE):
            # Every string is written after the kept values, where the next one overwrites it unless it is kept too.
            at, value_end = read_string(text, at, end, values.data, size)
            if due == _KEY and depth == 1:
                key = _find_key(keys, key, values.data, size, value_end)
                if keys.rules[key] == GIVE_UP or (key < keys.total and last_rows[key] == rows):
                    return 0, 0
                last_rows[key] = rows
            elif due == _KEY and is_kept:
                if not _add_open_key(open_keys, first_keys[depth], open_key_count, values.data, size, value_end):
                    return 0, 0
                open_key_count += 1
            due = _KEY_END if due == _KEY else _VALUE_END
        elif byte == _COLON and due == _KEY_END:
            due = _VALUE
        elif byte == _COMMA and due == _VALUE_END:
            due = _KEY if openings[depth] == _BRACE else _VALUE
        elif (byte == _BRACE and due in (_ROW, _VALUE)) or (byte == _BRACKET and due == _VALUE):
            rows, depth, due = rows + (due == _ROW), depth + 1, _KEY if byte == _BRACE else _VALUE
            if depth > MAX_NESTING or rows > values.most_rows:
                return 0, 0
            openings[depth], first_keys[depth] = byte, open_key_count
        elif byte == openings[depth] + _OPENING_TO_CLOSING and (due == _VALUE_END or previous == openings[depth]):
            open_key_count, depth = first_keys[depth], depth - 1
            due = _VALUE_END if depth else _LINE_END
            if depth == 1 and is_kept:
                value_end = size + at - value_start
                for index in range(at - value_start):
                    values.data[size + index] = text[value_start + index]
        elif due == _VALUE:
            at, due = skip_number_or_word(text, at - 1, end), _VALUE_END
        else:
            return 0, 0
        if at == REFUSED:
            return 0, 0
        if is_kept and depth == 1:
            values.places[key * values.most_rows + rows - 1] = count
            count, size, is_kept = count + 1, value_end, False
            values.offsets[count] = size
        previous = byte
    return (0, 0) if depth else (rows, count)


@helper
def _find_key(keys: _Keys, last_key: int, text: Pointer, start: int, stop: int) -> int:
    """Return the number of the key `text[start:stop]`, or `keys.total` if it has no rule of its own.

    The search begins after `last_key`, since most rows have their keys in the same order.
    """
    key = last_key
    for _ in range(keys.total):
        key = key + 1 if key + 1 < keys.total else 0
        at, name_at = start, keys.offsets[key]
        if keys.offsets[key + 1] - name_at == stop - start:
            while at < stop and text[at] == keys.names[name_at]:
                at, name_at = at + 1, name_at + 1
            if at == stop:
                return key
    return keys.total


@helper
def _add_open_key(open_keys: Pointer, first: int, count: int, text: Pointer, start: int, stop: int) -> bool:
    """Put a hash of the key `text[start:stop]` after `open_keys[first:count]`. Return whether it is new and fits."""
    if count == _MOST_OPEN_KEYS:
        return False
    hashed = 0
    for at in range(start, stop):
        hashed = hashed * 257 + text[at]
    open_keys[count] = hashed
    while open_keys[first] != hashed:
        first += 1
    return first == count
