"""The numbers by which Gopher and FineWeb judge a text, for many texts at once."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, helper, pointers
from lazydata.text.cleaning import codes
from lazydata.text.cleaning.characters import (
    LETTER,
    PUNCTUATION,
    TERMINAL,
    Characters,
    decode,
    flag_table,
    is_code,
    stripped,
)
from lazydata.text.cleaning.repeats import LONGEST_RUN, LONGEST_TOP, repeated_runs, repeated_stretches, stretch_hash
from lazydata.text.cleaning.words import ALL, ANY, HASH, LENGTH, WORD_SIZE, find_words, hash_of

Measures = dict[str, NDArray[np.float64]]
Scratch = tuple[Characters, NDArray[np.int32], NDArray[np.int64]]

MOST_STOP_WORDS = 1000
RUNS = tuple(f"{'top' if size <= LONGEST_TOP else 'duplicate'}_{size}grams" for size in range(2, LONGEST_RUN + 1))
_OF_WORDS = "words", "word_length", "letter_words", "stop_words"
_PER_WORD = "hashes", "ellipses", "newlines"
_OF_LINE_ENDS = "bullet_lines", "ellipsis_lines"
_OF_LINES = "duplicate_lines", "duplicate_line_chars", "punctuated_lines", "short_lines", "repeated_chars"
_OF_PARAGRAPHS = "duplicate_paragraphs", "duplicate_paragraph_chars"
_NAMES = *_OF_WORDS, *_PER_WORD, *_OF_LINE_ENDS, *_OF_LINES, *_OF_PARAGRAPHS, *RUNS
_PER_WORD_AT, _LINE_ENDS_AT, _LINES_AT, _PARAGRAPHS_AT, _RUNS_AT = (
    _NAMES.index(names[0]) for names in (_PER_WORD, _OF_LINE_ENDS, _OF_LINES, _OF_PARAGRAPHS, RUNS)
)
_MEASURE_COUNT = len(_NAMES)


def scratch_for(offsets: Offsets) -> Scratch:
    """Return room for the characters of the longest text, and for numbers of 32 and of 64 bits about them.

    That is for the worst case, and only reserved. A text touches a small part of it.
    """
    most = int(np.diff(offsets).max(initial=0)) + 16
    return np.empty(most, np.uint32), np.empty((8, most), np.int32), np.empty((1 + WORD_SIZE, most), np.int64)


def measured(
    texts: pa.Array,
    way: int,
    stop_words: Sequence[str],
    enough_stop_words: int,
    short_line: int,
    wanted: frozenset[str] = frozenset(_NAMES),
) -> Measures:
    """Return each measure of each text. Those of paragraphs and runs of words are 0 unless one is `wanted`.

    Distinct stop words are counted only until there are enough.
    """
    data, offsets = utf8(texts)
    hashes = np.unique(np.array([hash_of(word) for word in stop_words], np.int64))
    switches = not wanted.isdisjoint(_OF_PARAGRAPHS), not wanted.isdisjoint(RUNS)
    found = _measure(
        data, offsets, flag_table(way), way, hashes, enough_stop_words, short_line, *switches, scratch_for(offsets)
    )
    return dict(zip(_NAMES, found.T, strict=True))


@kernel
def _measure(
    data: NDArray[np.uint8],
    offsets: Offsets,
    table: Characters,
    way: int,
    stop_words: NDArray[np.int64],
    enough_stop_words: int,
    short_line: int,
    has_paragraphs: bool,
    has_runs: bool,
    scratch: Scratch,
) -> NDArray[np.float64]:
    found, runs = np.zeros((len(offsets) - 1, _MEASURE_COUNT)), np.zeros(LONGEST_RUN + 1, np.int64)
    letters, narrow, wide = scratch
    source, flags, text, keys, words = pointers((data, table, letters, wide[0], wide[1]))
    breaks, lengths, firsts, copies, slots = pointers((narrow[0], narrow[1], narrow[2], narrow[3], narrow[4]))
    for row in range(len(found)):
        size, break_count = decode(source, offsets[row], offsets[row + 1], flags, text, breaks)
        if not size:
            continue
        measures, count = found[row], find_words(text, 0, size, way, words)
        _measure_words(words, count, stop_words, enough_stop_words, measures)
        _measure_line_ends(text, size, breaks, break_count, measures[_LINE_ENDS_AT:])
        newlines = _newlines_of(text, breaks, break_count)
        hashes, ellipses = _count_symbols(text, size)
        for place, total in enumerate((hashes, ellipses, newlines)):
            measures[_PER_WORD_AT + place] = total / max(count, 1)
        _measure_lines(text, size, breaks, newlines, short_line, (keys, lengths, slots), measures[_LINES_AT:])
        if has_paragraphs:
            _measure_paragraphs(text, size, breaks, newlines, (keys, lengths, slots), measures[_PARAGRAPHS_AT:])
        if has_runs:
            repeated_runs(words, count, (lengths, keys, firsts, copies, slots), runs)
            for length in range(2, LONGEST_RUN + 1):
                measures[_RUNS_AT + length - 2] = runs[length] / size
    return found


@helper
def _measure_words(
    words: Pointer, count: int, stop_words: NDArray[np.int64], enough: int, measures: NDArray[np.float64]
) -> None:
    """A word of nothing but punctuation counts for neither number nor length."""
    proper = characters = lettered = 0
    for at in range(0, WORD_SIZE * count, WORD_SIZE):
        is_proper = words[at + ALL] & PUNCTUATION == 0
        proper, characters = proper + is_proper, characters + is_proper * words[at + LENGTH]
        lettered += words[at + ANY] & LETTER != 0
    is_met, distinct = np.zeros(len(stop_words), np.bool_), 0
    for at in range(0, WORD_SIZE * count, WORD_SIZE):
        for number in range(len(stop_words)):
            if words[at + HASH] == stop_words[number] and not is_met[number]:
                is_met[number], distinct = True, distinct + 1
        if distinct >= enough:
            break
    measures[0], measures[1] = proper, characters / max(proper, 1)
    measures[2], measures[3] = lettered / max(count, 1), distinct


@helper
def _count_symbols(text: Pointer, size: int) -> tuple[int, int]:
    """Return the numbers of hash signs and of ellipses."""
    hashes = ellipses = double_stops = 0
    for at in range(size):
        hashes += is_code(text[at], codes.HASH_SIGN)
        ellipses += is_code(text[at], codes.ELLIPSIS)
        double_stops += is_code(text[at], codes.FULL_STOP) & is_code(text[at + 1], codes.FULL_STOP)
    run = 0
    for at in range(size if double_stops else 0):
        run = run + 1 if is_code(text[at], codes.FULL_STOP) else 0
        if run == 3:
            ellipses, run = ellipses + 1, 0
    return hashes, ellipses


@helper
def ends_in_dots(text: Pointer, start: int, stop: int) -> bool:
    return (
        stop - start > 2
        and is_code(text[stop - 1], codes.FULL_STOP)
        and text[stop - 2] == text[stop - 3] == text[stop - 1]
    )


@helper
def line_at(text: Pointer, size: int, breaks: Pointer, break_count: int, number: int) -> tuple[int, int]:
    """Return the stretch before a line break of any kind, or after the last. It is (-1, -1) if that is no line."""
    start = breaks[number - 1] + 1 if number else 0
    stop = breaks[number] if number < break_count else size
    is_within_break = number > 0 and is_code(text[start - 1], codes.RETURN) and is_code(text[start], codes.LINE_FEED)
    return (-1, -1) if is_within_break or start == size else (start, stop)


@helper
def _measure_line_ends(text: Pointer, size: int, breaks: Pointer, count: int, measures: NDArray[np.float64]) -> None:
    lines = bullets = ellipses = 0
    for number in range(count + 1):
        start, stop = line_at(text, size, breaks, count, number)
        lines += start >= 0
        start, stop = stripped(text, start, stop)
        if start < stop:
            bullets += is_code(text[start], codes.BULLET) or is_code(text[start], codes.HYPHEN)
            ellipses += is_code(text[stop - 1], codes.ELLIPSIS) or ends_in_dots(text, start, stop)
    measures[0], measures[1] = bullets / lines, ellipses / lines


@helper
def _newlines_of(text: Pointer, breaks: Pointer, break_count: int) -> int:
    """Keep only the line feeds among `breaks`, and return their number."""
    count = 0
    for number in range(break_count):
        breaks[count] = breaks[number]
        count += is_code(text[breaks[number]], codes.LINE_FEED)
    return count


@helper
def _measure_lines(
    text: Pointer,
    size: int,
    newlines: Pointer,
    count: int,
    short_line: int,
    scratch: tuple[Pointer, ...],
    measures: NDArray[np.float64],
) -> None:
    """Gopher's lines are all that runs of line feeds divide the text into. FineWeb's are those that are not blank."""
    keys, lengths, slots = scratch
    filled = blank = punctuated = short = 0
    for is_blank_turn in range(2):
        for number in range(count + 1):
            start, stop = newlines[number - 1] + 1 if number else 0, newlines[number] if number < count else size
            first, last = stripped(text, start, stop)
            if (first == last) != is_blank_turn or (start == stop and 0 < number < count):
                continue
            keys[filled + blank], lengths[filled + blank] = stretch_hash(text, start, stop), stop - start
            if is_blank_turn:
                blank += 1
            else:
                filled, short = filled + 1, short + (stop - start <= short_line)
                punctuated += text[stop - 1] & TERMINAL != 0
    repeats, characters = repeated_stretches(keys, lengths, filled + blank, slots)
    measures[0], measures[1] = repeats / (filled + blank), characters / size
    if filled:
        characters = repeated_stretches(keys, lengths, filled, slots)[1] if blank else characters
        measures[2], measures[3], measures[4] = punctuated / filled, short / filled, characters / (size - count)


@helper
def _measure_paragraphs(
    text: Pointer, size: int, newlines: Pointer, count: int, scratch: tuple[Pointer, ...], measures: NDArray[np.float64]
) -> None:
    keys, lengths, slots = scratch
    (start, end), found = stripped(text, 0, size), 0
    for number in range(count + 1):
        at = newlines[number] if number < count else end
        if number == count or (start <= at < end and is_code(text[at + 1], codes.LINE_FEED)):
            keys[found], lengths[found], found = stretch_hash(text, start, at), at - start, found + 1
            start = at
            while start < end and is_code(text[start], codes.LINE_FEED):
                start += 1
    repeats, characters = repeated_stretches(keys, lengths, found, slots)
    measures[0], measures[1] = repeats / found, characters / size
