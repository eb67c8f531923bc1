"""Python's parser for lines of JSON. It is slower than Arrow's, but names each faulty line and changes no value."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from lazydata.base.values.json_text import JSON, exact_column, json_column
from lazydata.base.values.schemas import CONTENT_COLUMNS
from lazydata.sources.formats.limits import MAX_NESTING, TOO_DEEP, is_too_deep

ANY = "any value"
_KINDS = {str: "text", int: "numbers", float: "numbers", bool: "true or false", list: "lists", dict: "objects"}
_SURROGATE, _ESCAPED_BYTE = re.compile("[\ud800-\udfff]"), re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "the line is not valid UTF-8; pass the file's encoding=, or remove the line"
_EXACT_FLOATS = 2**53
_ROW_START = re.compile(rb'\s*(\[?\s*\{\s*"[^"]+"\s*:)')


def parse_by_line(
    chunk: bytes,
    schema: pa.Schema,
    kinds: Mapping[str, str],
    columns: Sequence[str] | None,
    *,
    is_lenient: bool,
) -> tuple[pa.Table, dict[int, str]]:
    """Return the rows of a chunk's sound lines, and what is wrong with each other line, by its number.

    A column holds values of one kind: that in `kinds`, or else that of most rows here. Where no `columns` are
    named, one that may be metadata can hold any.
    """
    rows, faults = load_lines(chunk, is_lenient=is_lenient)
    keys = dict.fromkeys([*schema.names, *(key for row in rows.values() for key in row)])
    names = [name for name in keys if columns is None or name in columns]
    types = dict(zip(schema.names, schema.types, strict=True)) | {name: JSON for name in kinds if kinds[name] == ANY}
    for name in names:
        if _SURROGATE.search(name):
            faults |= {number: _NOT_UTF8 for number, row in rows.items() if name in row}
        if not (misfits := _misfits(rows, name, kinds.get(name))):
            continue
        if columns is None and name not in CONTENT_COLUMNS and not is_lenient:
            types[name] = JSON
        else:
            faults = misfits | faults
    names = [name for name in names if not _SURROGATE.search(name)]
    try:
        table = _table([row for number, row in rows.items() if number not in faults], names, types)
    except UnicodeError:
        for number, row in rows.items():
            for name in names:
                if _SURROGATE.search(text := json.dumps(row.get(name), ensure_ascii=False)):
                    half = f"column {name!r} holds {ascii(row[name])[:80]}, with half of a surrogate pair; correct it"
                    faults.setdefault(number, _NOT_UTF8 if _ESCAPED_BYTE.search(text) else half)
        table = _table([row for number, row in rows.items() if number not in faults], names, types)
    return table, faults


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def _misfits(rows: dict[int, dict[str, Any]], name: str, kind: str | None) -> dict[int, str]:
    """Return the fault of each line whose value in column `name` is of another kind than the column's."""
    kind_by_line = {number: _KINDS[type(value)] for number, row in rows.items() if (value := row.get(name)) is not None}
    counts = Counter(kind_by_line.values())
    kind = kind or max(counts, key=lambda candidate: (counts[candidate], candidate == "text"), default=ANY)
    if kind == ANY or counts[kind] == len(kind_by_line):
        return {}
    return {
        number: f"column {name!r} holds {ascii(rows[number][name])[:80]} where other rows have {kind}; correct the "
        f"line, pass json_columns={[name]} to take its values as they are, or leave it out with columns="
        for number, line_kind in kind_by_line.items()
        if line_kind != kind
    }


def _table(rows: Collection[dict[str, Any]], names: list[str], types: dict[str, pa.DataType]) -> pa.Table:
    table = pa.table([pa.nulls(len(rows))], ["rows"]).select([])
    for name in names:
        table = table.append_column(name, _column([row.get(name) for row in rows], types.get(name)))
    return table


def _column(values: list[Any], expected: pa.DataType | None) -> pa.Array:
    present = set(map(type, values)) - {type(None)}
    if expected == JSON or not present:
        return json_column(values) if expected == JSON else pa.nulls(len(values), expected)
    if present <= {int, float} and (float in present or expected == pa.float64()):
        if all(type(value) is not int or abs(value) <= _EXACT_FLOATS for value in values):
            return pa.array(values, pa.float64())
        return json_column(values)
    return exact_column(values)


def filled_lines(chunk: bytes) -> list[tuple[int, bytes]]:
    """Return each line of `chunk` that is not blank, after its number."""
    return [(number, line) for number, line in enumerate(chunk.split(b"\n")) if line.strip()]


def rows_within(line: bytes) -> int:
    """Return the number of rows in a faulty line. Rows that have run together each begin as the first does."""
    if not (start := _ROW_START.match(line)) or line.count(start[1]) == 1:
        return 1
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        nested = re.findall(rb'"\s*:\s*\[?\s*' + re.escape(start[1]), line)
        return max(1, line.count(start[1]) - len(nested))
    return 1


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def load_lines(chunk: bytes, *, is_lenient: bool) -> tuple[dict[int, dict[str, Any]], dict[int, str]]:
    """Return the objects of a chunk, and what is wrong with its other lines, both by line number."""
    loaded = {number: _load(line, is_lenient) for number, line in filled_lines(chunk)}
    rows = {number: row for number, row in loaded.items() if isinstance(row, dict)}
    return rows, {number: fault for number, fault in loaded.items() if isinstance(fault, str)}


def _load(line: bytes, is_lenient: bool) -> dict[str, Any] | str:
    """Return the row in a line, or else a message that says what is wrong with the line."""
    if line.count(b"{") + line.count(b"[") > MAX_NESTING and is_too_deep(line):
        return TOO_DEEP
    # As with Arrow's parser, stray bytes matter only in a column that is needed.
    text = line.decode(errors="surrogateescape")
    try:
        row = json.loads(text)
    except ValueError as error:
        if _ESCAPED_BYTE.search(text):
            return _NOT_UTF8
        cause = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        return f"the line is not valid JSON ({cause}); correct or remove it. JSON Lines has one object to a line"
    if not isinstance(row, dict):
        if is_conversation(row) and not is_lenient:
            return {"messages": row}
        return 'the line is not a JSON object; write one object to a line, such as {"text": "..."}'
    return row
