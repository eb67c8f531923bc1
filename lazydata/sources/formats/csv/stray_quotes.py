"""Tells a quoted field of several lines from rows that stray quotes have joined.

Both are well-formed CSV. The sign of stray quotes is that each line would be a row like the file's others, if the
quotes were ordinary characters.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.jit import kernel
from lazydata.sources.formats.csv.scan import Dialect, Rows, cells_of

# The shapes of a cell, as bits. A cell that is SPACED begins with a space, and a WORD holds none.
EMPTY, SPACED, NUMBER, WORD, PHRASE = 1, 2, 4, 8, 16
_FILLED, _ANY = NUMBER | WORD | PHRASE, 31
_QUOTE, _SPACE, _TAB, _NEWLINE, _RETURN = b'" \t\n\r'
_FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS, _USUAL_SHARE = 20, 100, 0.02
_FEW_LINES, _SOME_LINES, _MANY_LINES, _VERY_MANY_LINES, _NEVER = 5, 10, 20, 1000, 1 << 62
_RARE, _MOST, _NEARLY_ALL = 0.05, 0.75, 0.9
_FEW_CLASSES = 20
_WITHIN_A_NUMBER = re.compile(rb"^\d+,\d")


class _Proof(NamedTuple):
    """What it takes to count a row as several."""

    lines: int
    """The fewest lines of a well-formed row."""
    malformed_lines: int = 2
    """The fewest lines of a malformed row, which already shows that something is wrong."""
    share: float = _MOST
    """The least share of the lines that are like rows."""
    loose_lines: int = _MANY_LINES
    """From this many lines on, cells may have shapes that the head does not show."""


class RowLikeness:
    """What the rows of one file look like, learned from the rows in its head."""

    def __init__(self, head: Rows, dialect: Dialect, width: int) -> None:
        self._delimiter, self._width = ord(dialect.delimiter), width
        sound = np.flatnonzero(head.widths == width)
        sample = [cells_of(head.text(row), dialect) for row in sound[:_SAMPLE_ROWS]]
        self._shapes = _usual_shapes(sample, width)
        self._classes = _classes_by_column(sample) if width > 1 else {}
        self._loose_shapes = self._shapes | (_FILLED if len(sound) >= _FEWEST_SAMPLE_ROWS else _ANY)
        are_breaks_rare = np.count_nonzero(head.breaks[sound]) <= _RARE * len(sound)
        self._proof = _Proof(2 if width > 1 else _FEW_LINES if are_breaks_rare else _MANY_LINES)
        self._proof = self._raised_proof(head, sound)

    def _raised_proof(self, head: Rows, sound: NDArray[np.int64]) -> _Proof:
        """Return the proof for this file. It is higher if the head uses quotes as they are meant."""
        unsuspected = np.setdiff1d(sound, self.joined_rows(head), assume_unique=True)
        real_breaks = np.count_nonzero(head.breaks[unsuspected])
        if self._width == 1:
            # Every line without a delimiter is like a row, so only their number says anything.
            if 2 * np.count_nonzero(head.breaks[sound]) > len(sound):
                return _Proof(_NEVER, _NEVER)
            return _Proof(_VERY_MANY_LINES, _VERY_MANY_LINES) if real_breaks else self._proof
        if not (real_breaks or any(head.text(row).count(self._delimiter) >= self._width for row in unsuspected)):
            return self._proof
        # Lines of real text seldom hold a tab or have a number in the right place, but often hold a comma.
        is_tab, has_numbers = self._delimiter == _TAB, (self._shapes == NUMBER).any()
        lines = 2 if has_numbers and (is_tab or not real_breaks) else 3
        if not real_breaks:
            return _Proof(lines)
        if not has_numbers:
            lines = _MANY_LINES if (self._shapes & PHRASE).all() else 3 if is_tab else _SOME_LINES
        # Where this many rows have quotes, a stray one soon meets another, and the row is malformed.
        if not (has_numbers or is_tab) and 4 * real_breaks > len(sound):
            lines = _VERY_MANY_LINES
        return _Proof(lines, share=_NEARLY_ALL, loose_lines=_VERY_MANY_LINES)

    def joined_rows(self, rows: Rows) -> NDArray[np.int64]:
        """Return the indices of the rows that are really several, whether or not they are well formed."""
        proof, data = self._proof, np.frombuffer(rows.data, np.uint8)
        suspects = np.flatnonzero(rows.breaks > 0)
        lines = np.where(rows.widths[suspects] == self._width, proof.lines, proof.malformed_lines)
        starts, stops = rows.offsets[suspects], rows.offsets[suspects + 1]
        are_joined = partial(_are_joined, data, starts, stops, rows.breaks[suspects], self._delimiter)
        by_shapes = are_joined(self._shapes, lines, proof.share)
        by_loose_shapes = are_joined(self._loose_shapes, np.maximum(lines, proof.loose_lines), _NEARLY_ALL)
        is_joined = by_shapes | by_loose_shapes
        if self._classes:
            lines_with_classes = np.where(rows.breaks[suspects] + 1 < lines, 2, _NEVER)
            for index in np.flatnonzero(are_joined(self._shapes, lines_with_classes, 1.0)):
                is_joined[index] = self._has_class_on_each_line(rows.text(suspects[index]))
        return suspects[is_joined]

    def _has_class_on_each_line(self, text: bytes) -> bool:
        """Return whether, in some column of few classes, each line has one. The 1 of `1,000 men` is no class."""
        lines = [line.split(bytes([self._delimiter])) for line in text.splitlines() if line]
        return not any(map(_WITHIN_A_NUMBER.match, text.splitlines()[1:])) and any(
            all(
                cells[column].strip(b'"') in names or cells[column - self._width].strip(b'"') in names
                for cells in lines
            )
            for column, names in self._classes.items()
        )

    def rows_within(self, text: bytes) -> int:
        """Return the number of rows that are lost with a malformed row."""
        if self._proof.lines == _NEVER:
            return 1
        return max(1, _count_lines(np.frombuffer(text, np.uint8), self._delimiter, self._shapes)[1])


def may_be_joined(rows: Rows, dialect: Dialect, width: int) -> bool:
    """Return whether a row might count as joined in some file, whatever the head of that file holds."""
    if width == 1:
        return bool((rows.breaks >= _FEW_LINES - 1).any())
    delimiter = ord(dialect.delimiter)
    # The first line and the last each hold the delimiters of a whole row.
    return any(
        rows.breaks[row] >= _VERY_MANY_LINES or _delimiters_at_ends(rows.text(row), delimiter) >= width - 1
        for row in np.flatnonzero(rows.breaks).tolist()
    )


def _delimiters_at_ends(text: bytes, delimiter: int) -> int:
    """Return the number of delimiters in the first line or the last, whichever has fewer."""
    lines = text.splitlines()
    return min(lines[0].count(delimiter), lines[-1].count(delimiter))


def _classes_by_column(rows: Sequence[list[str]]) -> dict[int, set[bytes]]:
    """Return the values of each column that repeats a few of them."""
    values = ({cell.encode(errors="replace") for cell in cells} for cells in zip(*rows, strict=False))
    return {column: names - {b""} for column, names in enumerate(values) if len(names) < min(_FEW_CLASSES, len(rows))}


def _usual_shapes(rows: Sequence[list[str]], width: int) -> NDArray[np.int64]:
    """Return the shapes that each column's cells have, leaving out rare ones."""
    shapes = np.zeros(width, np.int64)
    for column, cells in enumerate(zip(*rows, strict=False)):
        counts = Counter(_shape(np.frombuffer(cell.encode(errors="replace"), np.uint8)) for cell in cells)
        shapes[column] = sum(shape for shape, count in counts.items() if count > _USUAL_SHARE * len(rows))
    # A word may be a number, and a phrase may be either.
    shapes[(shapes & WORD) > 0] |= NUMBER
    shapes[(shapes == 0) | ((shapes & PHRASE) > 0)] |= _FILLED
    return shapes


@kernel
def _shape(cell: np.ndarray) -> int:
    if not len(cell):
        return EMPTY
    if cell[0] == _SPACE:
        return SPACED
    shape = NUMBER
    for byte in cell:
        if byte <= _SPACE or byte == _QUOTE:
            return PHRASE
        if not (43 <= byte <= 58):  # Digits, with the signs that numbers, dates and times have.
            shape = WORD
    return shape


@kernel
def _is_like_a_row(line: np.ndarray, delimiter: int, shapes: np.ndarray) -> bool:
    """Return whether a line has a cell of a usual shape for each column.

    A delimiter before a space is taken for prose.
    """
    start = 0
    for column in range(len(shapes)):
        if start > len(line):
            return False
        stop, is_last = start, column + 1 == len(shapes)
        is_in_quotes = is_quoted = False
        if start < len(line) and line[start] == _QUOTE:
            while stop < len(line) and (is_in_quotes or line[stop] != delimiter):
                is_in_quotes ^= line[stop] == _QUOTE
                stop += 1
            is_quoted = not is_in_quotes and line[stop - 1] == _QUOTE
        if not is_quoted:
            stop = start
            allows_prose = len(shapes) > 1 and shapes[column] != _ANY and (is_last or not shapes[column + 1] & SPACED)
            while stop < len(line) and (
                line[stop] != delimiter or (allows_prose and stop + 1 < len(line) and line[stop + 1] == _SPACE)
            ):
                stop += 1
            # The stray quotes themselves do not change a cell's shape.
            first = start + (start < stop and line[start] == _QUOTE)
            last = stop - (first < stop and line[stop - 1] == _QUOTE)
            if not _shape(line[first:last]) & shapes[column]:
                return False
        start = stop + 1
    return start > len(line)


@kernel
def _count_lines(text: np.ndarray, delimiter: int, shapes: np.ndarray) -> tuple[int, int]:
    """Return the number of lines that are not empty, and the number of those that are like rows."""
    lines = like_rows = start = 0
    for stop in range(len(text) + 1):
        if stop == len(text) or text[stop] == _NEWLINE or text[stop] == _RETURN:
            if stop > start:
                lines += 1
                like_rows += _is_like_a_row(text[start:stop], delimiter, shapes)
            start = stop + 1
    return lines, like_rows


@kernel
def _has_ends_like_rows(text: np.ndarray, delimiter: int, shapes: np.ndarray) -> bool:
    """Return whether the first and the last line are like rows. Few fields of real text get past this quick test."""
    first_stop, last_stop = 0, len(text)
    while text[last_stop - 1] == _NEWLINE or text[last_stop - 1] == _RETURN:
        last_stop -= 1
    last_start = last_stop
    while last_start and text[last_start - 1] != _NEWLINE and text[last_start - 1] != _RETURN:
        last_start -= 1
    if not _is_like_a_row(text[last_start:last_stop], delimiter, shapes):
        return False
    while first_stop < len(text) and text[first_stop] != _NEWLINE and text[first_stop] != _RETURN:
        first_stop += 1
    return _is_like_a_row(text[:first_stop], delimiter, shapes)


@kernel
def _are_joined(
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    breaks: np.ndarray,
    delimiter: int,
    shapes: np.ndarray,
    fewest_lines: np.ndarray,
    least_share: float,
) -> np.ndarray:
    """Return whether each of the rows between `starts` and `stops` has enough lines that are like rows."""
    is_joined = np.zeros(len(starts), np.bool_)
    for row in range(len(starts)):
        if breaks[row] + 1 < fewest_lines[row]:
            continue
        text = data[starts[row] : stops[row]]
        has_like_ends = _has_ends_like_rows(text, delimiter, shapes)
        # Very many lines make up for odd ends, unless it takes as many to suspect the file's quotes at all.
        if has_like_ends or breaks[row] >= _VERY_MANY_LINES > fewest_lines[row]:
            lines, like_rows = _count_lines(text, delimiter, shapes)
            is_long_enough = lines >= max(fewest_lines[row], 0 if has_like_ends else _VERY_MANY_LINES)
            is_joined[row] = is_long_enough and like_rows >= least_share * lines
    return is_joined
