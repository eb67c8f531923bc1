"""JSON Lines: one object to a line."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from lazydata.buffers import REFUSALS
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import HEAD_BYTES, ByteBlockFile, locate_among
from lazydata.sources.formats.columns import has_only_utf8, require
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.limits import MAX_NESTING, TOO_DEEP, is_too_deep
from lazydata.sources.formats.lines import Lines, line_count
from lazydata.sources.transport.handle import Handle

_SAMPLE_BYTES = 64 * KB
_STARTS_WITH_OBJECT = re.compile(rb"\s*\{")
_NEXT_OBJECT = re.compile(rb"\}[ \t\r]*\n\s*\{")
_NULL_LINE = re.compile(rb"\n[ \t\r]*null")
_SURROGATE, _ESCAPED_BYTE = re.compile("[\ud800-\udfff]"), re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "the line is not valid UTF-8; pass the file's encoding=, or remove the line"
_NOT_CONVERTIBLE = (*REFUSALS, OverflowError, UnicodeError, TypeError)
_BadLine = Callable[[int, str], None]


class JsonLinesFile(ByteBlockFile):
    """Column types come from the head of the file, and widen where later rows need it."""

    def __init__(self, handle: Handle, columns: Sequence[str] | None, lines: Lines | None = None) -> None:
        self._columns = columns
        self._lines = lines or Lines(handle)
        super().__init__(handle, self._lines)
        self._schema = pa.schema([])
        missing = set(columns or ())
        # Many lanes open a file, and a bad line should stop only those that read it.
        self._faults_at_opening: list[tuple[str, str]] | None = None if handle.policy.on_error == "skip" else []
        for batch in self._parse(0, _SAMPLE_BYTES, read_ahead=False):
            self._schema = pa.schema(field for field in batch.schema if field.type != pa.null())
            missing -= set(self._schema.names)
            break
        keys = self._keys_until(missing) if missing else []
        if self._faults_at_opening and not (self._schema and missing <= set(keys)):
            damaged(handle, *self._faults_at_opening[0])
        if missing:
            require(columns, keys or list(missing))
        self._faults_at_opening = None

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return self._parse(block, self._handle.batch_bytes, read_ahead=True)

    def locate(self, block: int, row: int) -> str:
        filled = ([first + number for number, _ in _filled_lines(chunk)] for first, chunk in self._chunks(block, MB))
        return locate_among(row, filled, partial(self._lines.locate, block))

    def _chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[tuple[int, bytes]]:
        """Each chunk with the number of lines of the block before it."""
        first = 0
        for chunk in self._lines.chunks(block, chunk_bytes, read_ahead=read_ahead):
            yield first, chunk
            first += line_count(chunk)

    def _keys_until(self, wanted: set[str]) -> list[str]:
        """The keys in the file, read until all of `wanted` have turned up or its head is seen."""
        keys: dict[str, Any] = {}
        seen = 0
        for block in self._lines.head_blocks:
            for first, chunk in self._chunks(block, 4 * _SAMPLE_BYTES, read_ahead=False):
                rows, faults = _load_lines(chunk)
                for number, cause in faults.items():
                    self._bad_line(block, first, number, cause)
                for row in rows.values():
                    keys.update(row)
                seen += len(chunk)
                if wanted <= keys.keys() or seen >= HEAD_BYTES:
                    return list(keys)
        return list(keys)

    def _parse(self, block: int, chunk_bytes: int, *, read_ahead: bool) -> Iterator[pa.RecordBatch]:
        for first, chunk in self._chunks(block, chunk_bytes, read_ahead=read_ahead):
            if not chunk or chunk.isspace():
                continue
            try:
                table = _parse_with_arrow(chunk, self._schema, self._columns)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError):
                # Arrow names no line, and also refuses harmless things such as an unused column of mixed types.
                table = _parse_by_line(chunk, self._schema, self._columns, partial(self._bad_line, block, first))
            if self._handle.policy.on_error == "skip" and not _has_only_utf8(table):
                # Found later, on delivery, bad text could not be given its line: others may have been left out.
                table = _parse_by_line(chunk, self._schema, self._columns, partial(self._bad_line, block, first))
            yield from filter(len, _with_columns(table, self._columns).to_batches())

    def _bad_line(self, block: int, first_line: int, number: int, cause: str) -> None:
        if self._faults_at_opening is None:
            damaged(self._handle, self._lines.locate(block, first_line + number), cause)
        elif not self._faults_at_opening:
            self._faults_at_opening.append((self._lines.locate(block, first_line + number), cause))


def _has_only_utf8(table: pa.Table) -> bool:
    return all(has_only_utf8(chunk) for column in table.columns for chunk in column.chunks)


def _parse_with_arrow(chunk: bytes, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Table:
    if not _STARTS_WITH_OBJECT.match(chunk) or is_too_deep(chunk):
        raise pa.ArrowInvalid("not safe for Arrow")
    # Arrow reads on a thread of its own, which must not end up holding memory that belongs to Python.
    buffer = pa.allocate_buffer(len(chunk))
    memoryview(buffer).cast("B")[:] = chunk

    def parse(schema: pa.Schema, others: str) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(buffer),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )

    # Ignoring other keys would also ignore new keys inside a wanted object.
    if columns is not None and len(schema) == len(columns) and "struct" not in str(schema.types):
        table = parse(schema, "ignore")
    else:
        table = parse(schema, "infer")
        if columns is not None:
            table = table.select([name for name in table.column_names if name in columns])
        as_text = pa.schema(_without_dates(pa.struct(table.schema)))
        if as_text != table.schema:
            table = parse(as_text, "ignore")
    # Short of memory, Arrow can leave rows out and say nothing. Blank lines are the usual cause of a lower count.
    if len(table) <= line_count(chunk) - chunk.endswith(b"\n") and len(table) <= len(_NEXT_OBJECT.findall(chunk)):
        raise MemoryError("the JSON parser gave too few rows")
    # Before release 27, Arrow takes the line `null` for a row of nulls.
    if all(column.null_count for column in table.columns) and _NULL_LINE.search(chunk):
        raise pa.ArrowInvalid("not an object")
    return table


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_dates(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse_by_line(chunk: bytes, schema: pa.Schema, columns: Sequence[str] | None, bad_line: _BadLine) -> pa.Table:
    """The slow parser. `bad_line` gets each faulty line of the chunk in order, and if it returns they are left out."""
    rows, faults = _load_lines(chunk)
    keys = dict.fromkeys([*schema.names, *(key for row in rows.values() for key in row)])
    types = dict(zip(schema.names, schema.types, strict=True))
    wanted = {name: types.get(name, pa.null()) for name in keys if columns is None or name in columns}
    table = _table(list(rows.values()), wanted)
    if table is None:
        _find_misfits(list(rows.items()), wanted, faults)
        kept = [row for number, row in rows.items() if number not in faults]
        table = _table(kept, {name: kind for name, kind in wanted.items() if _is_text(name)})
    for number in sorted(faults):
        bad_line(number, faults[number])
    if table is None:
        raise pa.ArrowInvalid("the types of the rows do not go together")
    return table


def _table(rows: list[dict[str, Any]], types: dict[str, pa.DataType]) -> pa.Table | None:
    table = pa.table([pa.nulls(len(rows))], ["rows"]).select([])
    for name, expected in types.items():
        column = _column([row.get(name) for row in rows], expected)
        if column is None or not _is_text(name):
            return None
        table = table.append_column(name, column)
    return table


def _find_misfits(
    rows: list[tuple[int, dict[str, Any]]], types: dict[str, pa.DataType], faults: dict[int, str]
) -> None:
    """Add to `faults` the lines that do not fit `types`, which widen with each line that does."""
    columns = {name: _column([row.get(name) for _, row in rows], kind) for name, kind in types.items()}
    misfits = [
        name
        for name, column in columns.items()
        if column is None or (not _is_text(name) and any(name in row for _, row in rows))
    ]
    if not misfits:
        types.update({name: column.type for name, column in columns.items() if column is not None})
    elif len(rows) > 1:
        _find_misfits(rows[: len(rows) // 2], types, faults)
        _find_misfits(rows[len(rows) // 2 :], types, faults)
    else:
        (number, row), name = rows[0], misfits[0]
        value = row[name]
        faults[number] = (
            _NOT_UTF8
            if not _is_text(name) or (isinstance(value, str) and _ESCAPED_BYTE.search(value))
            else f"column {name!r} holds {ascii(value)[:80]}, which is malformed or not of the type of the rows "
            "before it; correct the line, or leave the column out with columns="
        )


def _is_text(name: str) -> bool:
    return not _SURROGATE.search(name)


def _column(values: list[Any], expected: pa.DataType) -> pa.Array | None:
    try:
        found = pa.array(values).type
        schemas = [pa.schema([("value", kind)]) for kind in (expected, found)]
        return pa.array(values, pa.unify_schemas(schemas, promote_options="permissive").types[0])
    except _NOT_CONVERTIBLE:
        return None


def _with_columns(table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    for name in columns or ():
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table)))
    return table


def _filled_lines(chunk: bytes) -> list[tuple[int, bytes]]:
    return [(number, line) for number, line in enumerate(chunk.split(b"\n")) if line.strip()]


def _load_lines(chunk: bytes) -> tuple[dict[int, dict[str, Any]], dict[int, str]]:
    """The objects of a chunk, and what is wrong with its other lines, both by line number."""
    loaded = {number: _load(line) for number, line in _filled_lines(chunk)}
    rows = {number: row for number, row in loaded.items() if isinstance(row, dict)}
    return rows, {number: fault for number, fault in loaded.items() if isinstance(fault, str)}


def _load(line: bytes) -> dict[str, Any] | str:
    if len(line) > MAX_NESTING and is_too_deep(line):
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
