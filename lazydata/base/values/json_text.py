"""Columns of JSON text, for values that Arrow's types would change: objects, mixed lists and huge integers.

Python code gets such a value as `json.loads` gives it. Code that takes Arrow gets Arrow's nearest type.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.base.buffers import REFUSALS
from lazydata.base.jit import kernel

JSON = pa.json_(pa.large_string())
NOT_CONVERTIBLE = (*REFUSALS, OverflowError, UnicodeError, TypeError)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def json_column(values: Iterable[Any]) -> pa.Array:
    texts = pa.array([None if value is None else _encode(value) for value in values], pa.large_string())
    return pa.ExtensionArray.from_storage(JSON, texts)


def exact_column(values: Sequence[Any]) -> pa.Array:
    """Return a column that changes no value: plain lists get Arrow's own type, and other JSON is kept as text."""
    if not any(isinstance(value, dict) for value in values):
        try:
            array = pa.array(values)
            if is_exact(array.type) or (
                "struct" not in str(array.type) and _have_same_types(array.to_pylist(), values)
            ):
                return array
        except NOT_CONVERTIBLE:
            pass
    return json_column(values)


def is_exact(kind: pa.DataType) -> bool:
    """Return whether a JSON value that Arrow has given this type is surely unchanged.

    A float may have been an integer.
    """
    return is_exact(kind.value_type) if pa.types.is_list(kind) else kind.id not in (pa.float64().id, pa.struct([]).id)


def _have_same_types(first: Any, second: Any) -> bool:
    if type(first) is list:
        return all(map(_have_same_types, first, second))
    return type(first) is type(second)


def values_of(column: pa.Array) -> list[Any]:
    """Return the Python values of a column, with JSON text parsed."""
    if column.type != JSON:
        return column.to_pylist()
    return [None if text is None else json.loads(text) for text in column.storage.to_pylist()]


def lists_of(rows: pa.RecordBatch) -> dict[str, list[Any]]:
    return {name: values_of(column) for name, column in zip(rows.schema.names, rows.columns, strict=True)}


def dicts_of(rows: pa.RecordBatch) -> list[dict[str, Any]]:
    if JSON not in rows.schema.types:
        return rows.to_pylist()
    return [dict(zip(rows.schema.names, row, strict=True)) for row in zip(*lists_of(rows).values(), strict=True)]


def typed(column: pa.Array) -> pa.Array:
    """Return `column` with a type of Arrow's own in place of JSON text, if one can hold the values."""
    if column.type != JSON:
        return column
    try:
        array = pa.array(values_of(column))
    except NOT_CONVERTIBLE:
        return column
    return array.cast(pa.large_string()) if array.type == pa.string() else array


def typed_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
    if JSON not in rows.schema.types:
        return rows
    return pa.RecordBatch.from_arrays(list(map(typed, rows.columns)), rows.schema.names)


@kernel
def string_at(data: np.ndarray, at: int) -> tuple[int, int]:
    """Return where the JSON string that opens at `at` closes, and its bytes in UTF-8."""
    size = 0
    at += 1
    while at < len(data) and data[at] != 34:
        if data[at] != 92:
            size, at = size + 1, at + 1
        elif at + 5 >= len(data) or data[at + 1] != 117:
            size, at = size + 1, at + 2
        else:
            code = 0
            for digit in data[at + 2 : at + 6]:
                code = 16 * code + (digit & 15) + 9 * (digit > 64)
            size += 1 if code < 0x80 else 2 if code < 0x800 or code >> 11 == 0x1B else 3
            at += 6
    return at, size
