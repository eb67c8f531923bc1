"""JSON that holds a table in one object, as pandas writes it: by columns (its default), index, split or table."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from lazydata.sources.base.files import Range
from lazydata.sources.base.session import MB
from lazydata.sources.formats.json.squad import SECOND_ROW, read_whole
from lazydata.sources.formats.lines import Lines
from lazydata.sources.transport.handle import Handle

_HEAD = re.compile(
    rb'\s*\{\s*(?:"[^"]*"\s*:\s*\{\s*"-?[\d.]+"\s*:|"-?[\d.]+"\s*:\s*[{"]|"columns"\s*:\s*\[|"schema"\s*:\s*\{)'
)
_NESTED = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*[{\[]')
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MOST_DOUBTFUL_BYTES = 16 * MB


def may_be_table(head: bytes, size: int) -> bool:
    is_like_one = _HEAD.match(head) or (_NESTED.match(head) and size < _MOST_DOUBTFUL_BYTES)
    return bool(is_like_one) and not SECOND_ROW.search(head)


def table_lines(handle: Handle, head: bytes) -> Lines | None:
    """The rows of such a file, which is parsed whole. None for any other."""
    if not may_be_table(head, handle.file.size) or ".jsonl" in handle.file.name.lower():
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
    is_numbered, first = all(map(_NUMBER.fullmatch, table)), next(iter(table.values()))
    if is_numbered and len(table) > 1 and all(isinstance(inner, str) for inner in table.values()):
        return [{"text": text} for text in table.values()]
    if not isinstance(first, dict | list) or any(type(inner) is not type(first) for inner in table.values()):
        return None
    is_square = all(
        inner.keys() == first.keys() if isinstance(first, dict) else len(inner) == len(first)
        for inner in table.values()
    )
    if isinstance(first, dict) and is_square and first and all(map(_NUMBER.fullmatch, first)):
        return [{name: column[row] for name, column in table.items()} for row in first]
    if isinstance(first, dict) and is_numbered:
        return list(table.values())
    if is_square and len(first) > 1:
        warnings.warn(  # Without the file's name, so that it is shown once for thousands of them.
            "a JSON file is read as one row, though it looks like a table by columns or by a named index. If it is "
            "one, save it with pandas' orient='records', or for a single list pass its key as field=",
            stacklevel=1,
        )
    return None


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
