"""CSV and TSV. Every column is text."""

import codecs
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lazydata.errors import LazyDataError
from lazydata.rows import Together
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import KB
from lazydata.sources.formats.block_file import ByteBlockFile, locate_among
from lazydata.sources.formats.columns import MissingColumn, require, spelled_as
from lazydata.sources.formats.csv.header import find_header
from lazydata.sources.formats.csv.scan import BLANK, OPEN_QUOTE, OVERSIZED, STRAY_QUOTE, RowBlocks, Rows, split_rows
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.limits import TOO_LARGE
from lazydata.sources.formats.lines import NOT_UTF8, ill_formed, line_count
from lazydata.sources.transport.handle import Handle

_UNQUOTED = "if quotes are ordinary characters in this file, pass quoted=False"


class DelimitedFile(ByteBlockFile):
    nbytes = 8 * KB

    def __init__(
        self,
        usual_delimiter: str,
        handle: Handle,
        columns: Sequence[str] | None,
        *,
        delimiter: str | None = None,
        quoted: bool = True,
        header: Sequence[str] | None = None,
        skip_lines: int | None = None,
    ) -> None:
        self._dialect, self._names, first = find_header(
            handle,
            columns or (),
            usual=usual_delimiter,
            delimiter=delimiter,
            quoted=quoted,
            names=header,
            skip_lines=skip_lines,
        )
        self._names = spelled_as(columns or (), self._names)
        present = list(filter(None, self._names))
        try:
            require(columns, present)
        except MissingColumn as error:
            remedy = f". If its first line is data, name its {len(self._names)} columns with header=[...]"
            raise MissingColumn(f"{error}{remedy * (header is None)}") from None
        self._columns = list(dict.fromkeys(present if columns is None else columns))
        for name in self._columns:
            if present.count(name) > 1:
                raise LazyDataError(
                    f"{shown(handle.file.location)} has two columns named {name!r}; rename one, or name all the "
                    "columns with header= and pass skip_lines=1"
                )
        self._rows, self._first = RowBlocks(handle, self._dialect, first), first
        super().__init__(handle, self._rows)
        self._may_warn = quoted and len(self._names) > 1

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return (batch for batch, _ in self._batches(block))

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        with self._handle.open() as stored:
            header = stored.read(self._first).removeprefix(codecs.BOM_UTF8)
        if not (
            header.endswith((b"\n", b"\r")) and all(self._names) and all(own.startswith(header) for own in contents)
        ):
            return None
        if not header.strip():  # This file is empty, and its names are only those that were asked for.
            return None
        bodies = [content[len(header) :] + b"\n" for content in contents]
        rows = split_rows(b"".join(bodies), self._dialect, final=True)
        sound, ends = rows.widths == len(self._names), np.cumsum(list(map(len, bodies)))
        # An open quote would run on into the next file.
        if not (sound.any() and (sound | (rows.widths == BLANK)).all() and np.isin(ends, rows.offsets).all()):
            return None
        if self._may_warn and self._joined_lines(rows).any():
            return None
        counts = np.diff(rows.offsets[:-1][sound].searchsorted(ends), prepend=0)
        return Together(self._parse(rows, sound), counts.tolist())

    def locate(self, block: int, row: int) -> str:
        return locate_among(row, (positions for _, positions in self._batches(block)), self._rows.locate_byte)

    def _batches(self, block: int) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Each batch with the position in the file of each of its rows."""
        for position, rows in self._rows.rows(block, self._handle.batch_bytes):
            sound = rows.widths == len(self._names)
            starts = position + rows.offsets[:-1]
            for row in np.flatnonzero(~sound & (rows.widths != BLANK)).tolist():
                self._misshapen(int(rows.widths[row]), int(starts[row]))
            if not sound.any():
                continue
            if self._may_warn and line_count(rows.data[: rows.offsets[-1]]) > len(sound) - (rows.data[-1] != 10):
                self._warn_of_joined_lines(rows, starts)
            batch, starts = self._parse(rows, sound), starts[sound]
            if bad := sorted({row for column in batch.columns for row in ill_formed(column)}):
                for row in bad:
                    damaged(self._handle, self._rows.locate_byte(int(starts[row])), f"the row is {NOT_UTF8}")
                batch, starts = batch.take(np.delete(np.arange(len(batch)), bad)), np.delete(starts, bad)
            yield batch, starts

    def _joined_lines(self, rows: Rows) -> np.ndarray:
        """The rows whose lines each have the fields of a whole row. Not prose, where a space follows a comma."""
        mark = rf"\x{ord(self._dialect.delimiter):02x}"
        line = rf"[^{mark}\n]*(?:{mark}(?:[^{mark}\n ][^{mark}\n]*)?){{{min(len(self._names) - 1, 999)}}}"
        return pc.match_substring_regex(_each_row(rows), rf"^{line}(?:\n{line})+\n?$").to_numpy(zero_copy_only=False)

    def _warn_of_joined_lines(self, rows: Rows, starts: np.ndarray) -> None:
        for row in np.flatnonzero(self._joined_lines(rows))[:1]:
            self._may_warn = False
            logging.getLogger("lazydata").warning(
                "%s, %s: quotes join several lines that each look like a row; %s",
                *(shown(self._handle.file.location), self._rows.locate_byte(int(starts[row])), _UNQUOTED),
            )

    def _misshapen(self, width: int, position: int) -> None:
        place = self._rows.locate_byte(position)
        if width == OVERSIZED:  # There is no telling where the next row begins, so this cannot be skipped.
            raise LazyDataError(
                f"{shown(self._handle.file.location)}, {place}: {TOO_LARGE}. Look for an open quote; {_UNQUOTED}"
            )
        causes = {
            OPEN_QUOTE: f"a quote is never closed; replace the file if it is cut short, or {_UNQUOTED}",
            STRAY_QUOTE: f"text follows a closing quote; double the quotes inside a quoted field, or {_UNQUOTED}",
        }
        uneven = (
            f"the row has {width} fields but the header has {len(self._names)}; correct the row, or if "
            f"{self._dialect.delimiter!r} is not the delimiter or the header is not {self._names!r:.80}, "
            "pass delimiter= or skip_lines="
        )
        damaged(self._handle, place, causes.get(width, uneven))

    def _parse(self, rows: Rows, sound: np.ndarray) -> pa.RecordBatch:
        kept = _each_row(rows).filter(sound)
        # Arrow reads on a thread of its own, which must not end up holding memory that belongs to Python. The line
        # break in front keeps it from dropping a U+FEFF that begins a row.
        sink = pa.BufferOutputStream()
        sink.write(b"\n")
        sink.write(kept.buffers()[2][: int(np.diff(rows.offsets)[sound].sum())])
        text = sink.getvalue()
        fields = [str(self._names.index(name)) for name in self._columns] or ["0"]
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
        return batch.rename_columns(self._columns) if self._columns else batch.select([])


def _each_row(rows: Rows) -> pa.Array:
    buffers = [None, pa.py_buffer(rows.offsets), pa.py_buffer(rows.data)]
    return pa.Array.from_buffers(pa.large_binary(), len(rows.widths), buffers)
