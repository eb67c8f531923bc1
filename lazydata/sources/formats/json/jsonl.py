"""JSON Lines: one object to a line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lazydata.base.rows import Together
from lazydata.base.values.json_text import JSON, is_exact, values_of
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import HEAD_BYTES, ByteBlockFile, locate_among
from lazydata.sources.formats.columns import has_only_utf8, require
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.json.by_line import ANY, filled_lines, kind_of, load_lines, parse_by_line, rows_within
from lazydata.sources.formats.json.members import GIVE_UP, KEEP, SKIP, MemberScanner
from lazydata.sources.formats.limits import is_too_deep
from lazydata.sources.formats.lines import Lines, line_count
from lazydata.sources.transport.handle import Handle

_SAMPLE_BYTES = 64 * KB
_PYTHON_BYTES = 4 * KB  # Python parses this much sooner than Arrow's parser starts.
_STARTS_WITH_OBJECT = re.compile(rb"\s*\{")
_NEXT_OBJECT = re.compile(rb"\}[ \t\r]*\n\s*\{")
_NULL_LINE = re.compile(rb"\n[ \t\r]*null")


class JsonLinesFile(ByteBlockFile):
    """Column types come from most rows in the head of the file, and widen where later rows need it."""

    def __init__(
        self, handle: Handle, columns: Sequence[str] | None, lines: Lines | None, json_columns: Sequence[str]
    ) -> None:
        self._columns = columns
        self._is_lenient = handle.session.block_sizes.is_lenient
        self._lines = lines or Lines(handle)
        super().__init__(handle, self._lines)
        self.nbytes += self._lines.nbytes
        self._schema = pa.schema([])
        self._kinds = dict.fromkeys(json_columns, ANY)
        self._scanner: MemberScanner | None = None
        missing = set(columns or ())
        # Many lanes open a file, and a bad line should stop only those that read it.
        self._faults_at_opening: list[tuple[str, str]] | None = None if handle.policy.on_error == "skip" else []
        for batch in self._parse(0, _SAMPLE_BYTES, read_ahead=False):
            self._schema = pa.schema(field for field in batch.schema if field.type != pa.null())
            firsts = {name: values_of(batch[name].drop_null()[:1]) for name in self._schema.names}
            self._kinds = {name: kind_of(first[0]) for name, first in firsts.items() if first} | self._kinds
            missing -= set(self._schema.names)
            break
        keys = self._keys_until(missing) if missing else []
        if self._faults_at_opening and not (self._schema and missing <= set(keys)):
            damaged(handle, *self._faults_at_opening[0])
        if missing:
            require(columns, keys or list(missing))
        self._faults_at_opening = None
        self._scanner = _scanner_for(self._schema, self._kinds, columns)

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return self._parse(block, self._handle.batch_bytes, read_ahead=True)

    def decode_lines(self, contents: list[bytes]) -> Together | None:
        """Return the rows of files that have an object on each line, as `decode_alike` does."""
        chunk = b"\n".join(content.rstrip(b"\r\n") for content in contents)
        counts = [len(filled_lines(content)) for content in contents]
        faults: dict[int, str] = {}
        if (table := self._parse_quickly(chunk, line_count(chunk))) is None:
            table, faults = self._parse_by_line(chunk)
        table = _add_missing_columns(table, self._columns)
        # A file may lack a column altogether.
        if faults or not 0 < len(table) == sum(counts) or any(column.null_count for column in table.columns):
            return None
        return Together(table.combine_chunks().to_batches()[0], counts)

    def locate(self, block: int, row: int) -> str:
        chunks = self._chunks(block, MB)
        filled = ([lines.start + number for number, _ in filled_lines(chunk)] for lines, chunk in chunks)
        return locate_among(row, filled, partial(self._lines.locate, block))

    def _chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[tuple[range, bytes]]:
        """Return each chunk after the numbers, within the block, of the lines that end in it."""
        lines = range(0)

        def numbered(chunk: bytes) -> tuple[range, bytes]:
            nonlocal lines
            lines = range(lines.stop, lines.stop + line_count(chunk))
            return lines, chunk

        return map(numbered, self._lines.chunks(block, chunk_bytes, read_ahead=read_ahead))

    def _keys_until(self, wanted: set[str]) -> list[str]:
        """Return the keys in the file, read until all of `wanted` have turned up or its head is seen."""
        keys: dict[str, Any] = {}
        seen = 0
        for block in self._lines.head_blocks:
            for lines, chunk in self._chunks(block, 4 * _SAMPLE_BYTES, read_ahead=False):
                rows, faults = load_lines(chunk, is_lenient=self._is_lenient)
                self._report(block, lines.start, chunk, faults)
                for row in rows.values():
                    keys.update(row)
                seen += len(chunk)
                if wanted <= keys.keys() or seen >= HEAD_BYTES:
                    return list(keys)
        return list(keys)

    def _parse(self, block: int, chunk_bytes: int, *, read_ahead: bool) -> Iterator[pa.RecordBatch]:
        """Return the batches of a block. Unlike a loop, this keeps no text while it is paused."""
        chunks = self._chunks(block, chunk_bytes, read_ahead=read_ahead)
        return chain.from_iterable(starmap(partial(self._parse_chunk, block), chunks))

    def _parse_chunk(self, block: int, lines: range, chunk: bytes) -> list[pa.RecordBatch]:
        if not chunk or chunk.isspace():
            return []
        if (table := self._parse_quickly(chunk, len(lines))) is None:
            table, faults = self._parse_by_line(chunk)
            self._report(block, lines.start, chunk, faults)
        return list(filter(len, _add_missing_columns(table, self._columns).to_batches()))

    def _parse_by_line(self, chunk: bytes) -> tuple[pa.Table, dict[int, str]]:
        return parse_by_line(chunk, self._schema, self._kinds, self._columns, is_lenient=self._is_lenient)

    def _parse_quickly(self, chunk: bytes, line_breaks: int) -> pa.Table | None:
        """Parse a chunk with the scanner and Arrow, or return None where they would change a value or refuse the chunk.

        Arrow refuses an unused column of mixed types, for example.
        """
        if len(chunk) < _PYTHON_BYTES or ANY in self._kinds.values():
            return None
        has_json_text = JSON in self._schema.types
        try:
            table = self._scan(chunk, line_breaks)
            if table is None and not has_json_text:
                table = _parse_with_arrow(chunk, line_breaks, self._schema, self._columns)
                # Both give the same rows, and what stopped the scanner, such as a new key, is likely to come again.
                self._scanner = None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError):
            return None
        # Found later, on delivery, bad text could not be given its line: others may have been left out.
        if table is None or (self._handle.policy.on_error == "skip" and not _has_only_utf8(table)):
            return None
        return table if all(map(_is_unchanged, table.columns)) else None

    def _scan(self, chunk: bytes, line_breaks: int) -> pa.Table | None:
        """Return the columns that the scanner reads together with any others, which Arrow parses."""
        scanner = self._scanner
        if scanner is None or (scanned := scanner.read(chunk, line_breaks)) is None:
            return None
        if scanned.num_columns == len(self._schema):
            return scanned
        typed = pa.schema(field for field in self._schema if field.name not in scanned.column_names)
        parsed = _parse_with_arrow(chunk, line_breaks, typed, typed.names)
        return pa.table({name: (parsed if name in typed.names else scanned)[name] for name in self._schema.names})

    def _report(self, block: int, first_line: int, chunk: bytes, faults: dict[int, str]) -> None:
        """Raise, skip or put off the `faults` of a chunk's lines, in the order of the lines."""
        lines = chunk.split(b"\n") if faults else []
        for number, cause in sorted(faults.items()):
            if self._faults_at_opening is None:
                place = self._lines.locate(block, first_line + number)
                damaged(self._handle, place, cause, rows=rows_within(lines[number]))
            elif not self._faults_at_opening:
                self._faults_at_opening.append((self._lines.locate(block, first_line + number), cause))


def _scanner_for(schema: pa.Schema, kinds: Mapping[str, str], columns: Sequence[str] | None) -> MemberScanner | None:
    """Return a scanner for the strings and the JSON text in `schema`, or None where it would be of no use."""
    scanned = [field.name for field in schema if field.type in (pa.string(), JSON)]
    # Arrow has to parse any other column, and then it may as well parse the strings.
    is_needed = len(scanned) == len(schema) or JSON in schema.types
    if not (scanned and is_needed and all(kinds.get(name) in KEEP for name in scanned)):
        return None
    rules = {name: KEEP[kinds[name]] if name in scanned else SKIP for name in schema.names}
    of_unknown_type = {name: GIVE_UP for name in columns or () if name not in rules}
    return MemberScanner(rules | of_unknown_type, others=GIVE_UP if columns is None else SKIP)


def _is_unchanged(column: pa.ChunkedArray) -> bool:
    """Return whether Arrow's parser has surely kept the values of a column.

    Arrow turns integers into floats if they are huge or stand beside one. Only small ones in a column may be.
    """
    if is_exact(column.type):
        return True
    if column.type == pa.float64():
        return not pc.any(pc.greater_equal(pc.abs(column), 2.0**53)).as_py()
    while pa.types.is_list(column.type):
        column = pc.list_flatten(column)
    return column.type == pa.float64() and not pc.any(pc.equal(pc.floor(column), column)).as_py()


def _has_only_utf8(table: pa.Table) -> bool:
    return all(has_only_utf8(chunk) for column in table.columns for chunk in column.chunks)


def _parse_with_arrow(chunk: bytes, line_breaks: int, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Table:
    """Return a chunk as Arrow parses it, with dates left as text. Raise `ArrowInvalid` where that is unsafe."""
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

    if columns is not None and len(schema) == len(columns):
        table = parse(schema, "ignore")
    else:
        table = parse(schema, "infer")
        if columns is not None:
            table = table.select([name for name in table.column_names if name in columns])
        as_text = pa.schema(_type_without_dates(pa.struct(table.schema)))
        if as_text != table.schema:
            table = parse(as_text, "ignore")
    # Short of memory, Arrow can leave rows out and say nothing. Blank lines are the usual cause of a lower count.
    if len(table) <= line_breaks - chunk.endswith(b"\n") and len(table) <= len(_NEXT_OBJECT.findall(chunk)):
        raise MemoryError("the JSON parser gave too few rows")
    # Before release 27, Arrow takes the line `null` for a row of nulls.
    if all(column.null_count for column in table.columns) and _NULL_LINE.search(chunk):
        raise pa.ArrowInvalid("not an object")
    return table


def _type_without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _type_without_dates(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_type_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _add_missing_columns(table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    for name in columns or ():
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table)))
    return table
