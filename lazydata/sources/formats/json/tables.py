"""JSON that holds a table in one object, as pandas writes it: by columns (its default), index, split or table."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.base.values.schemas import CONTENT_COLUMNS, TEXT_COLUMNS
from lazydata.sources.base.files import Range, shown
from lazydata.sources.base.session import MB
from lazydata.sources.formats.json.by_line import is_conversation, is_message
from lazydata.sources.formats.json.squad import MAX_BYTES, SECOND_ROW, read_whole
from lazydata.sources.formats.lines import Lines
from lazydata.sources.transport.handle import Handle

_HEAD = re.compile(
    rb'\s*\{\s*(?:"[^"]*"\s*:\s*\{\s*"-?[\d.]+"\s*:|"-?[\d.]+"\s*:\s*[{"]|"columns"\s*:\s*\[|"schema"\s*:\s*\{)'
)
_NESTED = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*[{\[]')
_LIST_OF_SCALARS = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\[\s*["\d-]')
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MOST_DOUBTFUL_BYTES = 16 * MB
_WHOLE_OBJECT = "."  # As `field=`, it says that the file's object is the table.
# An object with one of these lists is a single example.
_TOKEN_COLUMNS = frozenset(["tokens", "words", "input_ids"])


def may_be_table(head: bytes, size: int) -> bool:
    """Return whether a file of `size` bytes that begins with `head` may hold a table in one object."""
    is_like_one = _HEAD.match(head) or (_NESTED.match(head) and size < _MOST_DOUBTFUL_BYTES)
    return bool(is_like_one) and not SECOND_ROW.search(head)


def is_named_by_line(handle: Handle) -> bool:
    """Return whether the file's name says that each line is a row."""
    return ".jsonl" in handle.file.name.lower()


def table_lines(
    handle: Handle, head: bytes, columns: Sequence[str] | None, json_columns: Sequence[str]
) -> Lines | None:
    """Return the rows of a file with a table in one object, which is parsed whole, or None for any other file."""
    is_lenient, size = handle.session.block_sizes.is_lenient, handle.file.size
    if not (is_lenient or handle.file.compression) and size <= MAX_BYTES and _LIST_OF_SCALARS.match(head):
        size = 0  # Columns that are lists look like one row at any size.
    if not may_be_table(head, size) or is_named_by_line(handle) or not (table := _parse_whole_object(handle)):
        return None
    rows = _rows(table)
    if rows is None and _is_square(table) and not (is_lenient or table.keys() & {*json_columns}):
        rows = _rows_by_names(table, columns, shown(handle.file.location))
    return None if rows is None else _HeldLines(handle, rows)


def table_under(handle: Handle, field: str) -> Lines | None:
    """Return the rows of the table that the top-level key `field` holds as an object, or None if it holds none."""
    whole = _parse_whole_object(handle) if handle.file.size <= MAX_BYTES else {}
    table = whole.get(field, whole if field == _WHOLE_OBJECT else None)
    if not (isinstance(table, dict) and table):
        return None
    rows = _rows(table)
    if rows is None and _is_square(table):
        is_by_columns = isinstance(next(iter(table.values())), list) or table.keys() & CONTENT_COLUMNS
        rows = _rows_by_columns(table) if is_by_columns else _rows_by_index(table)
    return None if rows is None else _HeldLines(handle, rows)


def _parse_whole_object(handle: Handle) -> dict[str, Any]:
    """Return the object that is the whole file, or an empty one if the file is anything else."""
    try:
        table = json.loads(read_whole(handle, "JSON with a table in one object").decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}
    return table if isinstance(table, dict) else {}


def _rows(table: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a table whose layout shows that it is one."""
    if table.keys() - {"index"} == {"columns", "data"}:
        try:
            return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
        except (ValueError, TypeError):
            return None
    if table.keys() == {"schema", "data"} and isinstance(table["data"], list):
        return table["data"]
    is_numbered = all(map(_NUMBER.fullmatch, table))
    first = next(iter(table.values()))
    if is_numbered and len(table) > 1 and all(isinstance(inner, str) for inner in table.values()):
        return [{"text": text} for text in table.values()]
    if not all(isinstance(inner, dict) for inner in table.values()):
        return None
    if _is_square(table) and all(map(_NUMBER.fullmatch, first)):
        return _rows_by_columns(table)
    return list(table.values()) if is_numbered else None


def _rows_by_names(table: dict[str, Any], columns: Sequence[str] | None, file: str) -> list[Any] | None:
    """Return the rows of a square object, or None if it is one row. Only the names of its keys tell which it is."""
    if table.keys() & _TOKEN_COLUMNS or any(is_conversation(inner) or is_message(inner) for inner in table.values()):
        return None
    for name in table.keys() & CONTENT_COLUMNS:
        if any(
            (name in TEXT_COLUMNS and isinstance(cell, str)) or is_conversation(cell) for cell in _cells(table[name])
        ):
            return _rows_by_columns(table)
    # One example has a single label, and its lists hold words rather than whole texts.
    if columns and table.keys() >= {*columns}:
        cells = (cell for name in columns for cell in _cells(table[name]))
        if "label" in columns or any(isinstance(cell, str) and " " in cell.strip() for cell in cells):
            return _rows_by_columns(table)
    if rows := _rows_by_index(table):
        return rows
    # A column that is missing has an error of its own, which suggests `field=`.
    if len(next(iter(table.values()))) == 1 or not table.keys() >= {*(columns or ())}:
        return None
    is_of_lists = isinstance(next(iter(table.values())), list)
    as_table = f"pass field={_WHOLE_OBJECT!r}" if is_of_lists else "save it with pandas' orient='records'"
    raise LazyDataError(
        f"{file} is one object, with the keys {list(table)!r:.80}, which may be a single row or a whole table. If one "
        f"key holds the list of rows, pass it as field=. If it is a table, {as_table}. If "
        f"it is one row, pass json_columns={list(table)[:1]}"
    )


def _cells(column: dict[str, Any] | list[Any]) -> Iterable[Any]:
    return column.values() if isinstance(column, dict) else column


def _rows_by_index(table: dict[str, Any]) -> list[Any] | None:
    """Return the values of a square object, if they are objects with a column of text or of messages."""
    first = next(iter(table.values()))
    is_row = isinstance(first, dict) and first.keys() & {*TEXT_COLUMNS, "messages", "conversations"}
    return list(table.values()) if is_row and len(table) > 1 else None


def _is_square(table: dict[str, Any]) -> bool:
    """Return whether the values are all lists of one length, or all objects with the same keys, and not empty."""
    first = next(iter(table.values()))
    if isinstance(first, dict):
        return bool(first) and all(isinstance(inner, dict) and inner.keys() == first.keys() for inner in table.values())
    return all(isinstance(inner, list) and 0 < len(inner) == len(first) for inner in table.values())


def _rows_by_columns(table: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of a square object whose values are its columns."""
    first = next(iter(table.values()))
    index = first if isinstance(first, dict) else range(len(first))
    return [{name: column[row] for name, column in table.items()} for row in index]


class _HeldLines(Lines):
    """Rows that are already parsed, held in memory as one block of JSON Lines."""

    def __init__(self, handle: Handle, rows: list[Any]) -> None:
        super().__init__(handle)
        lines = (f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
        self.block_count = 1
        self._text = "".join(lines).encode(errors="backslashreplace")
        self.nbytes = len(self._text)

    def byte_ranges(self, block: int) -> list[Range]:
        return []

    def locate(self, block: int, line: int) -> str:
        return f"row {line}"

    def _chunks(self, block: int, chunk_bytes: int, ranges: list[Range]) -> Iterator[bytes]:
        start = 0
        while start < len(self._text):
            stop = self._text.index(b"\n", min(start + chunk_bytes, len(self._text) - 1)) + 1
            yield self._text[start:stop]
            start = stop
