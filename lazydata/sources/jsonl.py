"""JSON Lines: one object to a line."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from lazydata.errors import LazyDataError, RowError
from lazydata.sources.columns import require
from lazydata.sources.files import Handle, shown
from lazydata.sources.lines import Lines
from lazydata.sources.session import KB, MB

_SAMPLE_BYTES = 64 * KB
_STARTS_WITH_OBJECT = re.compile(rb"\s*\{")
_NOT_CONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError, TypeError)


class JsonLinesLayout:
    """Column types come from the head of the file, and widen where later rows need it."""

    nbytes = 4 * KB

    def __init__(self, handle: Handle, columns: Sequence[str] | None) -> None:
        self._handle = handle
        self._columns = columns
        self._lines = Lines(handle)
        self.blocks = [None] * self._lines.block_count
        self._schema = pa.schema([])
        missing = set(columns or ())
        for batch in self._parse(0, _SAMPLE_BYTES, read_ahead=False):
            self._schema = pa.schema(field for field in batch.schema if field.type != pa.null())
            missing -= set(self._schema.names)
            break
        if missing:
            require(columns, self._keys_until(missing) or list(missing))

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return self._parse(block, self._handle.session.batch_bytes, read_ahead=True)

    def decoder_bytes(self, block: int) -> int:
        session = self._handle.session
        return MB + 3 * session.batch_bytes + (session.request_bytes if self._handle.remote else 0)

    def prefetch(self, block: int) -> None:
        self._handle.prefetch(self._lines.plan(block))

    def locate(self, block: int, row: int) -> str:
        first = 0
        for chunk in self._lines.chunks(block, MB):
            filled = [number for number, _ in _filled_lines(chunk)]
            if row < len(filled):
                return self._lines.locate(block, first + filled[row])
            row -= len(filled)
            first += chunk.count(b"\n")
        return "its end"

    def _keys_until(self, wanted: set[str]) -> list[str]:
        """The keys in the file, read until all of `wanted` have turned up or the first block's worth is seen."""
        keys: dict[str, Any] = {}
        first = seen = 0
        for chunk in self._lines.chunks(0, 4 * _SAMPLE_BYTES, read_ahead=False):
            try:
                for number, line in _filled_lines(chunk):
                    keys.update(_load(line, number))
            except RowError as error:
                raise self._broken(0, first, error) from None
            first += chunk.count(b"\n")
            seen += len(chunk)
            if wanted <= keys.keys() or seen >= 4 * MB:
                break
        return list(keys)

    def _parse(self, block: int, chunk_bytes: int, *, read_ahead: bool) -> Iterator[pa.RecordBatch]:
        lines = 0
        for chunk in self._lines.chunks(block, chunk_bytes, read_ahead=read_ahead):
            first, lines = lines, lines + int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            if not chunk or chunk.isspace():
                continue
            try:
                table = _parse_with_arrow(chunk, self._schema, self._columns)
            except pa.ArrowException:
                # Arrow names no line, and also refuses harmless things such as an unused column of mixed types.
                try:
                    table = _parse_by_line(chunk, self._schema, self._columns)
                except RowError as error:
                    raise self._broken(block, first, error) from None
            yield from _with_columns(table, self._columns).to_batches()

    def _broken(self, block: int, first_line: int, error: RowError) -> LazyDataError:
        place = self._lines.locate(block, first_line + error.index)
        return LazyDataError(f"{shown(self._handle.file.location)}, {place}: {error}")


def _parse_with_arrow(chunk: bytes, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Table:
    if not _STARTS_WITH_OBJECT.match(chunk):
        raise pa.ArrowInvalid("not an object")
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
    return table


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_dates(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse_by_line(chunk: bytes, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Table:
    """The slow parser. The index of its `RowError` is a line of the chunk."""
    lines = _filled_lines(chunk)
    rows = [_load(line, number) for number, line in lines]
    keys = dict.fromkeys([*schema.names, *(key for row in rows for key in row)])
    table = pa.table([pa.nulls(len(rows))], ["rows"]).select([])
    for name in keys if columns is None else filter(keys.__contains__, columns):
        expected = schema.field(name).type if name in schema.names else pa.null()
        values = [row.get(name) for row in rows]
        column = _column(values, expected)
        if column is None:
            bad = bisect_left(range(len(rows)), True, key=lambda row: _column(values[: row + 1], expected) is None)
            raise RowError(
                f"column {name!r} holds {ascii(values[bad])[:80]}, which is malformed or not of the type of the rows "
                "before it; correct the line, or leave the column out with columns=",
                lines[bad][0],
            )
        table = table.append_column(name, column)
    return table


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


def _load(line: bytes, number: int) -> dict[str, Any]:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError:
        raise RowError("the line is not valid UTF-8; convert the file to UTF-8 or remove the line", number) from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise RowError(
            f"the line is not valid JSON ({cause}); correct or remove it. JSON Lines has one object to a line", number
        ) from None
    if not isinstance(row, dict):
        raise RowError('the line is not a JSON object; write one object to a line, such as {"text": "..."}', number)
    return row
