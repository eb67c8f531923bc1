"""Python's parser for lines of JSON. It is slower than Arrow's, but names each faulty line and changes no value."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from lazydata.sources.formats.limits import MAX_NESTING, TOO_DEEP, is_too_deep
from lazydata.values.json_text import JSON, exact_column, json_column

ANY = "any value"
_KINDS = {str: "text", int: "numbers", float: "numbers", bool: "true or false", list: "lists", dict: "objects"}
_SURROGATE, _ESCAPED_BYTE = re.compile("[\ud800-\udfff]"), re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "the line is not valid UTF-8; pass the file's encoding=, or remove the line"
_EXACT_FLOATS = 2**53


def parse_by_line(
    chunk: bytes,
    schema: pa.Schema,
    kinds: Mapping[str, str],
    columns: Sequence[str] | None,
    bad_line: Callable[[int, str], None],
) -> pa.Table:
    """`bad_line` gets each faulty line of the chunk in order, and if it returns they are left out.

    A column holds values of one kind: that in `kinds`, or else that of most rows here.
    """
    rows, faults = load_lines(chunk)
    keys = dict.fromkeys([*schema.names, *(key for row in rows.values() for key in row)])
    names = [name for name in keys if columns is None or name in columns]
    for name in names:
        _find_misfits(rows, name, kinds.get(name), faults)
    types = dict(zip(schema.names, schema.types, strict=True)) | {name: JSON for name in kinds if kinds[name] == ANY}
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
    for number in sorted(faults):
        bad_line(number, faults[number])
    return table


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def _find_misfits(rows: dict[int, dict[str, Any]], name: str, kind: str | None, faults: dict[int, str]) -> None:
    if _SURROGATE.search(name):
        faults |= {number: _NOT_UTF8 for number, row in rows.items() if name in row}
    found = {number: _KINDS[type(value)] for number, row in rows.items() if (value := row.get(name)) is not None}
    counts = Counter(found.values())
    kind = kind or max(counts, key=lambda own: (counts[own], own == "text"), default=ANY)
    if kind != ANY and counts[kind] < len(found):
        for number in (number for number, own in found.items() if own != kind):
            faults.setdefault(
                number,
                f"column {name!r} holds {ascii(rows[number][name])[:80]} where other rows have {kind}; correct the "
                f"line, pass json_columns={[name]} to take its values as they are, or leave it out with columns=",
            )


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
    return [(number, line) for number, line in enumerate(chunk.split(b"\n")) if line.strip()]


def load_lines(chunk: bytes) -> tuple[dict[int, dict[str, Any]], dict[int, str]]:
    """The objects of a chunk, and what is wrong with its other lines, both by line number."""
    loaded = {number: _load(line) for number, line in filled_lines(chunk)}
    rows = {number: row for number, row in loaded.items() if isinstance(row, dict)}
    return rows, {number: fault for number, fault in loaded.items() if isinstance(fault, str)}


def _load(line: bytes) -> dict[str, Any] | str:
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
        return 'the line is not a JSON object; write one object to a line, such as {"text": "..."}'
    return row
