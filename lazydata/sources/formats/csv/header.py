"""Finds the delimiter and the header of a CSV or TSV file in its first rows."""

import codecs
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import KB
from lazydata.sources.formats.csv.scan import BLANK, Dialect, Rows, cells_of, split_rows
from lazydata.sources.formats.lines import NOT_UTF8
from lazydata.sources.transport.handle import Handle

_log = logging.getLogger("lazydata")

UNQUOTED = "if quotes are ordinary characters in this file, pass quoted=False"
_DELIMITERS = ",;\t|"
_HEAD_BYTES, _HEAD_ROWS, _MOST_NAME_LINES = 256 * KB, 50, 10
_DECLARED_DELIMITER = re.compile(rb'"?sep=([,;\t|])"?[,;\t|]*(\r\n?|\n)', re.IGNORECASE)  # Excel's convention.
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|\Z)")
_NAME = re.compile(r"([^\W\d][\w .-]{0,39})?")


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]
    """A name for each field; empty for the unused columns that a spreadsheet leaves at the right."""
    end: int
    """The position of the first byte of data."""
    line_break: bytes
    """LF, or CR for a file whose lines end with that alone."""


class _Row(NamedTuple):
    cells: list[str]
    end: int
    after_gap: bool


def find_header(
    handle: Handle,
    wanted: Sequence[str],
    *,
    usual: str,
    delimiter: str | None,
    quoted: bool,
    names: Sequence[str] | None,
    skip_lines: int | None,
) -> Header:
    """Return a file's dialect and column names, and where its data begins.

    The `usual` delimiter wins a tie. The first row that holds all the `wanted` names is taken for the header.
    """
    with handle.inflate() as stream:
        head = stream.read(_HEAD_BYTES)
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    if declared := _DECLARED_DELIMITER.match(head, start):
        delimiter = delimiter or declared[1].decode()
        start = start if skip_lines else declared.end()
    for _, line in zip(range(skip_lines or 0), _LINE.finditer(head, start), strict=False):
        start = line.end()
    dialects = [Dialect(candidate, quoted) for candidate in dict.fromkeys(delimiter or usual + _DELIMITERS)]
    tables = {dialect: _rows(head, start, dialect) for dialect in dialects}
    file = shown(handle.file.location)
    is_lenient = handle.session.block_sizes.is_lenient
    line_break = b"\r" if head.count(b"\r") > 2 * head.count(b"\n") and not is_lenient else b"\n"
    if not tables[dialects[0]] and len(head) == _HEAD_BYTES and names is None:
        raise LazyDataError(f"{file} has no header in its first {_HEAD_BYTES // KB} KB; name its columns with header=")
    dialects.sort(key=lambda dialect: -_delimiter_fit(tables[dialect]))
    if names is not None:
        return Header(dialects[0] if len(names) > 1 else next(iter(tables)), list(names), start, line_break)
    if not any(tables.values()):
        return Header(dialects[0], list(wanted), len(head), line_break)
    searched = 1 if skip_lines is not None else _HEAD_ROWS
    with_wanted_names = (
        (dialect, index)
        for index in range(searched if wanted else 0)
        for dialect in dialects
        for row in tables[dialect][index : index + 1]
        if {*wanted} <= {cell.strip() for cell in row.cells} and _is_fuller_than(row, tables[dialect][:index])
    )
    dialect, index = next(with_wanted_names, None) or (
        dialects[0],
        _count_title_rows(tables[dialects[0]][:searched], file),
    )
    rows = tables[dialect]
    if len(rows[index].cells) == 1:
        dialect = next(iter(tables))
    if re.search("[\0\udc80-\udcff]", "".join(rows[index].cells)):
        raise LazyDataError(f"{file}: the header is {NOT_UTF8}")
    if not is_lenient:
        _check_header(rows, index, dialect, file)
    if index:
        _log.warning("%s: leaving out %d rows above the header; skip_lines= overrides this", file, index)
    column_names = _names(rows[index:])
    if wanted and not is_lenient:
        column_names = _blank_overflow_names(column_names, rows[index:], wanted)
    return Header(dialect, column_names, rows[index].end, line_break)


def head_rows(handle: Handle, header: Header) -> Rows:
    """Return the whole rows that follow the header in the head of the file."""
    with handle.inflate() as stream:
        head = stream.read(_HEAD_BYTES)
    return split_rows(head[header.end :], header.dialect, final=len(head) < _HEAD_BYTES)


def _rows(head: bytes, start: int, dialect: Dialect) -> list[_Row]:
    """Return the first rows that are not blank."""
    scanned = split_rows(head[start:], dialect, final=len(head) < _HEAD_BYTES)
    offsets = scanned.offsets
    rows: list[_Row] = []
    for index in (scanned.widths != BLANK).nonzero()[0][:_HEAD_ROWS]:
        cells = cells_of(scanned.text(index), dialect)
        gap = head[rows[-1].end - 1 : start + offsets[index]] if rows else b""
        rows.append(_Row(cells, start + int(offsets[index + 1]), len(gap.replace(b"\r\n", b"\n")) > 1))
    return rows


def _width(rows: list[_Row]) -> int:
    """Return the commonest number of fields; of two as common, the greater."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _delimiter_fit(rows: list[_Row]) -> float:
    """Return how well a delimiter explains the rows.

    One that splits the first row beats one that is common in the text.
    """
    width = _width(rows)
    alike = [row for row in rows if len(row.cells) == width]
    if width == 1:
        return 0.75 * (len(rows[0].cells) > 1) if rows else -1
    named = all(_NAME.fullmatch(cell.strip()) for cell in alike[0].cells)
    return len(alike) / len(rows) + (len(rows[0].cells) == width) / 4 + named / 2


def _is_fuller_than(row: _Row, above: list[_Row]) -> bool:
    """Return whether `row` fills more cells than each row `above`, counting it as at least two.

    This tells a header under a title from a row of data in which a cell happens to spell a column's name.
    """
    return all(sum(map(bool, other.cells)) < max(2, sum(map(bool, row.cells))) for other in above)


def _count_title_rows(rows: list[_Row], file: str) -> int:
    """Return how many rows stand above the header."""
    width = _width(rows)
    index = next((index for index, row in enumerate(rows) if len(row.cells) >= width and any(row.cells[1:])), 0)
    if not index and len(rows) > 1 and not all(rows[0].cells[1:-1]) and all(map(str.isidentifier, rows[1].cells)):
        raise LazyDataError(f"{file} seems to have two header rows; pass skip_lines=1 for the second, or skip_lines=0")
    if not index or width == 1:
        return 0
    plain_names = all(_NAME.fullmatch(cell) for cell in rows[index].cells)
    set_apart = rows[index].after_gap or len(rows[0].cells) == width
    if plain_names and (set_apart or not all(cell.isidentifier() for cell in rows[0].cells)):
        return index
    raise LazyDataError(
        f"{file} begins with {rows[0].cells!r:.80} but goes on with rows of {width} fields, so its header is unclear; "
        "pass skip_lines= with the number of lines above the header, or delimiter=, or format='text' for plain lines"
    )


def _check_header(rows: list[_Row], index: int, dialect: Dialect, file: str) -> None:
    """Refuse a header, row `index` of `rows`, that may hold data or stand below some."""
    names = rows[index].cells
    if dialect.quoted and any(
        (breaks := name.count("\n") or name.count("\r")) > _MOST_NAME_LINES
        or (breaks and name.count(dialect.delimiter) >= breaks * max(1, len(names) - 1))
        for name in names
    ):
        raise LazyDataError(f"{file}: a quote in the header takes in the rows below it; correct it, or {UNQUOTED}")
    # R writes such files: the first field of each row is its name, for which the header has no field.
    if index and not rows[index].after_gap and len(rows[index - 1].cells) == len(names) - 1 > 1:
        raise LazyDataError(
            f"{file} begins with {rows[index - 1].cells!r:.80} but goes on with rows of {len(names)} fields, so its "
            "header is unclear; pass skip_lines= with the number of lines above the header, and if the header lacks a "
            "name, skip it too and name all the columns with header="
        )


def _blank_overflow_names(names: list[str], rows: list[_Row], wanted: Sequence[str]) -> list[str]:
    """Mark as unused the nameless columns at the right that few rows fill and the stream does not read.

    Text in those is what an unquoted delimiter pushed out of its own column.
    """
    kept = len(names)
    while kept and not rows[0].cells[kept - 1].strip() and names[kept - 1] not in wanted:
        if 2 * sum(any(row.cells[kept - 1 : kept]) for row in rows) >= len(rows):
            break
        kept -= 1
    return names[:kept] + [""] * (len(names) - kept)


def _names(rows: list[_Row]) -> list[str]:
    """Return the names in the first row, with `column_<n>` for a nameless column that holds text."""
    return [
        cell.strip() or (f"column_{index + 1}" if any(any(row.cells[index : index + 1]) for row in rows) else "")
        for index, cell in enumerate(rows[0].cells)
    ]
