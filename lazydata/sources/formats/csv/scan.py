"""Finds the rows of delimited text, which a line break inside quotes does not end."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, count_bits, find64, helper, lowest_bit, pointers, reach64
from lazydata.sources.base.session import KB
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES
from lazydata.sources.formats.lines import OVERRUN_BYTES, Lines
from lazydata.sources.transport.handle import Handle

ROW_START, FIELD_START, PLAIN, QUOTED, AFTER_QUOTE = STATES = range(5)
_NO_QUOTE = -1
_RETURN = ord("\r")  # No byte of a line break is higher.
_LOOK_BACK_BYTES = 64 * KB


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool

    @property
    def codes(self) -> tuple[int, int]:
        return ord(self.delimiter), ord('"') if self.quoted else _NO_QUOTE


class Rows(NamedTuple):
    """Whole rows that lie end to end. The LF of a CRLF counts as a blank row."""

    data: bytes
    offsets: np.ndarray
    widths: np.ndarray
    """The number of fields in each row, or one of the codes below."""
    breaks: np.ndarray
    """The number of CRs and LFs inside each row's quotes."""

    def text(self, row: int) -> bytes:
        return self.data[self.offsets[row] : self.offsets[row + 1]]


BLANK, STRAY_QUOTE, OPEN_QUOTE, OVERSIZED, JOINED = 0, -1, -2, -3, -4


class RowBlocks(Lines):
    """A block holds the rows that begin in its range of bytes."""

    def __init__(self, handle: Handle, dialect: Dialect, first: int, line_break: bytes) -> None:
        """Divide the rows from byte `first` on, after the header. Messages number the lines that `line_break` ends."""
        super().__init__(handle)
        self._line_break = line_break
        self._dialect = dialect
        self._first = first
        self._states = {0: ROW_START}
        self._quote_free: set[int] = set()

    def rows(self, block: int, chunk_bytes: int) -> Iterator[tuple[int, Rows]]:
        """Yield the block in chunks of rows, each with the position of its first byte."""
        position, stop = max(self._first, self.start(block)), self.stop(block)
        if position >= stop:
            return
        state = self._state_at(block)
        with self._handle.inflate(self.byte_ranges(block)) as stream:
            if self._handle.seekable:
                stream.seek(position)
            else:
                stream.read(position)
            rest = b""
            while position < stop:
                self._handle.session.check()
                wanted = max(min(chunk_bytes, stop - position - len(rest)), OVERRUN_BYTES, len(rest))
                data = stream.read(min(wanted, MAX_DOCUMENT_BYTES + 1 - len(rest)))
                if state != ROW_START and data:
                    skipped, state = _finish_row(np.frombuffer(data, np.uint8), state, *self._dialect.codes)
                    position, rest = position + skipped, data[skipped:]
                    continue
                rows = split_rows(rest + data, self._dialect, final=not data)
                count = int(np.searchsorted(rows.offsets[:-1], stop - position))
                yield position, Rows(rows.data, rows.offsets[: count + 1], rows.widths[:count], rows.breaks[:count])
                position, rest = position + int(rows.offsets[-1]), rows.data[rows.offsets[-1] :]
                if len(rest) > MAX_DOCUMENT_BYTES and position < stop:
                    yield position, Rows(b"", np.zeros(2, np.int64), np.array([OVERSIZED]), np.zeros(1, np.int64))
                if not data or len(rest) > MAX_DOCUMENT_BYTES:
                    return

    def _state_at(self, block: int) -> int:
        """Return the state that a scan from the start of the file would be in at the first byte of a block.

        A few quotes bring every state to the same one, so the bytes just before the block usually settle it.
        """
        edge = self.start(block)
        if block in self._states or edge <= self._first:
            return self._states.get(block, ROW_START)
        possible = [state for state in STATES if self._dialect.quoted or state not in (QUOTED, AFTER_QUOTE)]
        outcome = np.arange(len(STATES))  # The state at `edge` for each state at `stop`.
        stop, unquoted = edge, 0
        while len(set(outcome[possible])) > 1:
            self._handle.session.check()
            earlier = (stop - 1) // self.block_bytes
            start = max(self._first, self.start(earlier), stop - _LOOK_BACK_BYTES if stop == edge else 0)
            data = b"" if earlier in self._quote_free and stop < edge - _LOOK_BACK_BYTES else self._read(start, stop)
            follows_unquoted = unquoted > 0
            if b'"' in data:
                unquoted = 0
            else:
                unquoted += stop - start
                if stop - start == self.block_bytes:
                    self._quote_free.add(earlier)
                # Of a stretch without quotes, only the last byte matters.
                data = b"" if follows_unquoted else data[-1:] or self._read(stop - 1, stop)
            outcome = outcome[_outcomes(np.frombuffer(data, np.uint8), *self._dialect.codes)]
            stop = start
            if stop == self._first:
                possible = [ROW_START]
            elif stop == self.start(earlier) and earlier in self._states:
                possible = [self._states[earlier]]
            elif unquoted > MAX_DOCUMENT_BYTES:
                possible = [PLAIN]
        self._states[block] = int(outcome[possible[0]])
        return self._states[block]

    def _read(self, start: int, stop: int) -> bytes:
        with self._handle.open([(start, stop)]) as stored:
            stored.seek(start)
            return bytes(stored.read(stop - start))


def split_rows(data: bytes, dialect: Dialect, *, final: bool) -> Rows:
    """Return the whole rows of `data`, which begins a row. With `final`, its end also ends a row."""
    return Rows(data, *_split(np.frombuffer(data, np.uint8), *dialect.codes, final, True))


def split_by_line(rows: Rows, chosen: np.ndarray, dialect: Dialect) -> Rows:
    """Return `rows` with each line of the `chosen` ones as a row of its own, whatever quotes it leaves open."""
    parts, previous = [], 0
    for row in chosen.tolist():
        offsets, widths, breaks = _split(np.frombuffer(rows.text(row), np.uint8), *dialect.codes, True, False)
        parts.append((rows.offsets[previous:row], rows.widths[previous:row], rows.breaks[previous:row]))
        parts.append((rows.offsets[row] + offsets[:-1], widths, breaks))
        previous = row + 1
    parts.append((rows.offsets[previous:], rows.widths[previous:], rows.breaks[previous:]))
    return Rows(rows.data, *map(np.concatenate, zip(*parts, strict=True)))


def cells_of(row: bytes, dialect: Dialect) -> list[str]:
    """Return the cells of one row. This is slow, and meant for the first rows of a file."""
    delimiter = re.escape(dialect.delimiter)
    in_quotes = '"((?:[^"]++|"")*+)"?' if dialect.quoted else "()"
    text = dialect.delimiter + row.decode(errors="surrogateescape").rstrip("\r\n")
    fields = re.findall(f"{delimiter}(?:{in_quotes})?([^{delimiter}]*)", text)
    return [inside.replace('""', '"') + after for inside, after in fields]


@kernel
def _next_state(state: int, byte: int, delimiter: int, quote: int) -> int:
    if state == QUOTED:
        return AFTER_QUOTE if byte == quote else QUOTED
    if byte == delimiter:
        return FIELD_START
    if byte in (10, 13):
        return ROW_START
    return QUOTED if byte == quote and state != PLAIN else PLAIN


@kernel
def _outcomes(data: np.ndarray, delimiter: int, quote: int) -> np.ndarray:
    """Return the state after `data` for each state that a scan could be in before it."""
    states = np.arange(AFTER_QUOTE + 1)
    for first in range(len(states)):
        state = first
        for byte in data:
            state = _next_state(state, byte, delimiter, quote)
        states[first] = state
    return states


@kernel
def _finish_row(data: np.ndarray, state: int, delimiter: int, quote: int) -> tuple[int, int]:
    """Return how many bytes of `data` belong to the row that is under way, and the state after them."""
    for index in range(len(data)):
        state = _next_state(state, data[index], delimiter, quote)
        if state == ROW_START:
            return index + 1, state
    return len(data), state


@helper
def _next_mark(text: Pointer, at: int, stop: int, mark: int) -> int:
    """Return the first place from `at` on that holds `mark` or may hold a line break, or else `stop`."""
    while at + 64 <= stop:
        found = find64(text, at, mark) | ~reach64(text, at, _RETURN + 1)
        if found:
            return at + lowest_bit(found)
        at += 64
    while at < stop and text[at] > _RETURN and text[at] != mark:
        at += 1
    return at


@kernel
def _split(
    data: np.ndarray, delimiter: int, quote: int, final: bool, quotes_span_lines: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `offsets`, `widths` and `breaks` of the whole rows in `data`, as `Rows` has them."""
    (text,) = pointers((data,))
    most = 64 + 1  # The loop leaves out the last few bytes, and the last row needs no line break.
    for block in range(0, len(data) - 63, 64):
        most += count_bits(find64(text, block, 10) | find64(text, block, 13))
    offsets, widths, breaks = np.zeros(most + 1, np.int64), np.zeros(most, np.int64), np.zeros(most, np.int64)
    count, index, state, width, filled, stray = 0, 0, ROW_START, 1, False, False
    while index < len(data):
        byte, before = data[index], state
        state = _next_state(state, byte, delimiter, quote)
        index += 1
        is_cut = False
        if state == QUOTED:
            filled = True
            if byte in (10, 13):
                is_cut = not quotes_span_lines
                breaks[count] += quotes_span_lines
            index = index if is_cut else _next_mark(text, index, len(data), quote)
        elif state == PLAIN:
            stray |= before == AFTER_QUOTE
            filled |= byte > 32
            index = _next_mark(text, index, len(data), delimiter) if filled else index
        elif state == FIELD_START:
            width += 1
        if state == ROW_START or is_cut or (final and index == len(data)):
            widths[count] = OPEN_QUOTE if state == QUOTED else STRAY_QUOTE if stray else width if filled else BLANK
            count += 1
            offsets[count] = index
            state, width, filled, stray = ROW_START, 1, False, False
    return offsets[: count + 1], widths[:count], breaks[:count]
