"""CSV and TSV. Every column is text."""

import codecs
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lazydata.base.errors import LazyDataError
from lazydata.base.rows import Together
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import KB
from lazydata.sources.formats.block_file import ByteBlockFile, locate_among
from lazydata.sources.formats.columns import MissingColumn, require, spelled_as
from lazydata.sources.formats.csv.header import UNQUOTED, find_header, head_rows
from lazydata.sources.formats.csv.scan import (
    BLANK,
    JOINED,
    OPEN_QUOTE,
    OVERSIZED,
    STRAY_QUOTE,
    RowBlocks,
    Rows,
    split_by_line,
    split_rows,
)
from lazydata.sources.formats.csv.stray_quotes import RowLikeness, may_be_joined
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.limits import TOO_LARGE
from lazydata.sources.formats.lines import NOT_UTF8, ill_formed
from lazydata.sources.transport.handle import Handle


class DelimitedFile(ByteBlockFile):
    nbytes = 8 * KB

    def __init__(
        self,
        usual_delimiter: str,
        handle: Handle,
        columns: Sequence[str] | None,
        *,
        delimiter: str | None = None,
        quoted: bool | None = None,
        header: Sequence[str] | None = None,
        skip_lines: int | None = None,
    ) -> None:
        self._header = find_header(
            handle,
            columns or (),
            usual=usual_delimiter,
            delimiter=delimiter,
            quoted=quoted is not False,
            names=header,
            skip_lines=skip_lines,
        )
        self._dialect = self._header.dialect
        self._names = spelled_as(columns or (), self._header.names)
        present = list(filter(None, self._names))
        try:
            require(columns, present)
        except MissingColumn as error:
            remedy = f". If its first line is data, name its {len(self._names)} columns with header=[...]"
            raise MissingColumn(f"{error}{remedy if header is None else ''}") from None
        self._columns = list(dict.fromkeys(present if columns is None else columns))
        for name in self._columns:
            if present.count(name) > 1:
                raise LazyDataError(
                    f"{shown(handle.file.location)} has two columns named {name!r}; rename one, or name all the "
                    "columns with header= and pass skip_lines=1"
                )
        self._rows = RowBlocks(handle, self._dialect, self._header.end, self._header.line_break)
        super().__init__(handle, self._rows)
        self._is_lenient = handle.session.block_sizes.is_lenient
        self._trusts_quotes = quoted is not None
        self._unused = [] if self._is_lenient else [field for field, name in enumerate(self._names) if not name]

    @cached_property
    def _likeness(self) -> RowLikeness:
        return RowLikeness(head_rows(self._handle, self._header), self._dialect, len(self._names))

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return (batch for batch, _ in self._batches(block))

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        with self._handle.inflate() as stream:
            header = stream.read(self._header.end).removeprefix(codecs.BOM_UTF8)
        have_same_header = all(content.startswith(header) for content in contents)
        if not (header.endswith((b"\n", b"\r")) and all(self._names) and have_same_header):
            return None
        if not header.strip():  # This file is empty, and its names are only those that were asked for.
            return None
        bodies = [content[len(header) :] + b"\n" for content in contents]
        rows = split_rows(b"".join(bodies), self._dialect, final=True)
        sound = rows.widths == len(self._names)
        ends = np.cumsum(list(map(len, bodies)))
        # An open quote would run on into the next file.
        if not (sound.any() and (sound | (rows.widths == BLANK)).all() and np.isin(ends, rows.offsets).all()):
            return None
        if not (self._is_lenient or self._trusts_quotes) and may_be_joined(rows, self._dialect, len(self._names)):
            return None
        counts = np.diff(rows.offsets[:-1][sound].searchsorted(ends), prepend=0)
        return Together(self._parse(rows, sound)[0], counts.tolist())

    def locate(self, block: int, row: int) -> str:
        return locate_among(row, (positions for _, positions in self._batches(block)), self._rows.locate_byte)

    def _batches(self, block: int) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield each batch with the position in the file of each of its rows."""
        for position, rows in self._rows.rows(block, self._handle.batch_bytes):
            rows, joined_faults = self._part_joined_rows(rows)
            sound = rows.widths == len(self._names)
            starts = position + rows.offsets[:-1]
            for row in np.flatnonzero(~sound & (rows.widths != BLANK)).tolist():
                self._report_misshapen(rows, row, int(starts[row]), joined_faults.get(rows.offsets[row]))
            if not sound.any():
                continue
            batch, faults = self._parse(rows, sound)
            starts = starts[sound]
            faults |= {row: f"the row is {NOT_UTF8}" for column in batch.columns for row in ill_formed(column)}
            if bad := sorted(faults):
                for row in bad:
                    damaged(self._handle, self._rows.locate_byte(int(starts[row])), faults[row])
                batch, starts = batch.take(np.delete(np.arange(len(batch)), bad)), np.delete(starts, bad)
            yield batch, starts

    def _part_joined_rows(self, rows: Rows) -> tuple[Rows, dict[int, int]]:
        """Part the rows that stray quotes have joined. The line with the opening quote becomes a malformed row.

        Also return the fault of each such line, as a code of `Rows.widths`, by the line's offset.
        """
        if self._is_lenient or not rows.breaks.any():
            return rows, {}
        joined = self._likeness.joined_rows(rows)
        if self._trusts_quotes:
            joined = joined[rows.widths[joined] != len(self._names)]
        faults = np.where(rows.widths[joined] > 0, JOINED, rows.widths[joined])
        by_offset = dict(zip(rows.offsets[joined].tolist(), faults.tolist(), strict=True))
        return split_by_line(rows, joined, self._dialect), by_offset

    def _report_misshapen(self, rows: Rows, row: int, position: int, fault: int | None) -> None:
        """Raise or skip a row that has a bad quote or the wrong number of fields."""
        place, width = self._rows.locate_byte(position), fault or int(rows.widths[row])
        if width == OVERSIZED:  # There is no telling where the next row begins, so this cannot be skipped.
            raise LazyDataError(
                f"{shown(self._handle.file.location)}, {place}: {TOO_LARGE}. Look for an open quote; {UNQUOTED}"
            )
        causes = {
            JOINED: f"a quote joins several lines that each look like a row; {UNQUOTED}, or if the lines are one "
            "field, quoted=True",
            OPEN_QUOTE: f"a quote is never closed; replace the file if it is cut short, or {UNQUOTED}",
            STRAY_QUOTE: f"text follows a closing quote; double the quotes inside a quoted field, or {UNQUOTED}",
        }
        uneven = (
            f"the row has {width} fields but the header has {len(self._names)}; correct the row, or if "
            f"{self._dialect.delimiter!r} is not the delimiter or the header is not {self._names!r:.80}, "
            "pass delimiter= or skip_lines="
        )
        lost = self._likeness.rows_within(rows.text(row)) if rows.breaks[row] else 1
        damaged(self._handle, place, causes.get(width, uneven), rows=lost)

    def _parse(self, rows: Rows, sound: np.ndarray) -> tuple[pa.RecordBatch, dict[int, str]]:
        """Return the sound rows, and the fault of each of those that has text in an unused column."""
        kept = _row_bytes_array(rows).filter(sound)
        # Arrow reads on a thread of its own, which must not end up holding memory that belongs to Python. The line
        # break in front keeps it from dropping a U+FEFF that begins a row.
        sink = pa.BufferOutputStream()
        sink.write(b"\n")
        sink.write(kept.buffers()[2][: int(np.diff(rows.offsets)[sound].sum())])
        text = sink.getvalue()
        wanted = [str(self._names.index(name)) for name in self._columns]
        fields = [*wanted, *map(str, self._unused)] or ["0"]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=list(map(str, range(len(self._names))))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.delimiter, quote_char=self._dialect.quoted and '"', newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(fields, pa.large_string()), include_columns=fields
            ),
        )
        batch = table.combine_chunks().to_batches()[0]
        faults = {
            row: f"field {field + 1} holds text, but the header has no name for it; if a delimiter pushed the text "
            f"there, quote its field, or else name all {len(self._names)} columns with header= and skip the file's "
            "header with skip_lines="
            for field in self._unused
            for row in _filled_cells(batch[str(field)])
        }
        return batch.select(wanted).rename_columns(self._columns) if wanted else batch.select([]), faults


def _filled_cells(column: pa.Array) -> list[int]:
    return pc.indices_nonzero(pc.binary_length(pc.ascii_trim_whitespace(column))).to_pylist()


def _row_bytes_array(rows: Rows) -> pa.Array:
    buffers = [None, pa.py_buffer(rows.offsets), pa.py_buffer(rows.data)]
    return pa.Array.from_buffers(pa.large_binary(), len(rows.widths), buffers)
