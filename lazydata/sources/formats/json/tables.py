"""JSON that holds a table in one object, as pandas writes it: by columns (its default), index, split or table."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lazydata.sources.base.files import Range
from lazydata.sources.formats.json.squad import SECOND_ROW, read_whole
from lazydata.sources.formats.lines import Lines
from lazydata.sources.transport.handle import Handle

_HEAD = re.compile(rb'\s*\{\s*(?:"[^"]*"\s*:\s*\{\s*"-?\d+"\s*:|"-?\d+"\s*:\s*\{|"columns"\s*:\s*\[|"schema"\s*:\s*\{)')
_NUMBER = re.compile(r"-?\d+")


def table_lines(handle: Handle, head: bytes) -> Lines | None:
    """The rows of such a file, which is parsed whole. None for any other."""
    if not _HEAD.match(head) or SECOND_ROW.search(head) or ".jsonl" in handle.file.name.lower():
        return None
    try:
        rows = _rows(json.loads(read_whole(handle, "JSON in one of pandas' layouts").decode("utf-8-sig")))
    except (ValueError, TypeError, RecursionError):
        return None
    return None if rows is None else _HeldLines(handle, [json.dumps(row, ensure_ascii=False) for row in rows])


def _rows(table: dict[str, Any]) -> list[Any] | None:
    if table.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    if table.keys() == {"schema", "data"} and isinstance(table["data"], list):
        return table["data"]
    if not all(isinstance(inner, dict) for inner in table.values()):
        return None
    index = next(iter(table.values())).keys()
    if all(map(_NUMBER.fullmatch, index)) and all(column.keys() == index for column in table.values()):
        return [{name: column[row] for name, column in table.items()} for row in index]
    return list(table.values()) if all(map(_NUMBER.fullmatch, table)) else None


class _HeldLines(Lines):
    def __init__(self, handle: Handle, rows: list[str]) -> None:
        super().__init__(handle)
        self.block_count, self._text = 1, "".join(f"{row}\n" for row in rows).encode(errors="backslashreplace")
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
