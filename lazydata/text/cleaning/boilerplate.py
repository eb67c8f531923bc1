"""C4's rules, which take lines out of a text and then judge what is left."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, helper, pointers
from lazydata.text.cleaning import codes
from lazydata.text.cleaning.characters import (
    CODE,
    DIGIT,
    ISOLATED,
    PUNCTUATION,
    QUOTE,
    SPACE,
    TERMINAL,
    UNSPACED,
    UPPER,
    Characters,
    decode,
    encode,
    flag_table,
    is_code,
    stripped,
    widened,
)
from lazydata.text.cleaning.measures import Measures, Scratch, ends_in_dots, line_at, scratch_for
from lazydata.text.cleaning.words import ALL, LENGTH, WORD_SIZE, find_words

NAMES = "lorem_ipsum", "curly_brackets", "sentences"
REMOVED_LINES = "removed_lines"
_LOREM_IPSUM, _CURLY_BRACKETS, _SENTENCES, _REMOVED_LINES = range(4)
# How a line must end: in any way, as in C4's English, or with a sentence's end in any script.
ANY_END, ENGLISH_END, TERMINAL_END = range(3)


def _phrases(*phrases: str) -> NDArray[np.uint8]:
    return np.array(phrases, "S32").view(np.uint8).reshape(len(phrases), -1)


_PHRASES = _phrases(
    *("lorem ipsum", "javascript", "terms of use", "privacy policy"),
    *("cookie policy", "uses cookies", "use of cookies", "use cookies"),
)
_PLACEHOLDER, _JAVASCRIPT = 1, 2  # The bits of the first two phrases.
_BEGINNINGS = np.ascontiguousarray(_PHRASES[:, 3::-1]).view("<u4").ravel().astype(np.uint32)
_ENGLISH_ENDS = tuple(map(ord, ".?!\"'"))
_CITATIONS = _phrases("edit]", "citation needed]")


class LineRules(NamedTuple):
    """A line stays if it has `least_words`, none longer than `longest_word`, and an end of the kind `ending`."""

    least_words: int
    longest_word: int
    ending: int


def without_boilerplate(texts: pa.Array, way: int, rules: LineRules) -> tuple[pa.Array, Measures]:
    """Return the lines of each text that C4 keeps, and its measures. Nulls become empty."""
    data, offsets = utf8(texts)
    kept = np.empty(len(data) + 3 * len(texts), np.uint8)  # A byte that is no UTF-8 may grow at the end of a text.
    bounds, found = _keep_lines(data, offsets, flag_table(way), way, (*rules,), scratch_for(offsets), kept)
    edited = pa.LargeStringArray.from_buffers(len(texts), pa.py_buffer(bounds), pa.py_buffer(kept[: bounds[-1]]))
    return pc.utf8_trim_whitespace(edited), dict(zip((*NAMES, REMOVED_LINES), found.T, strict=True))


@kernel
def _keep_lines(
    data: NDArray[np.uint8],
    offsets: Offsets,
    table: Characters,
    way: int,
    rules: tuple[int, int, int],
    scratch: Scratch,
    kept: NDArray[np.uint8],
) -> tuple[Offsets, NDArray[np.float64]]:
    bounds, found = np.zeros(len(offsets), np.int64), np.zeros((len(offsets) - 1, 4))
    source, flags, text, breaks, words, out = pointers((data, table, scratch[0], scratch[1][0], scratch[2][0], kept))
    (least_words, longest_word, ending), written = rules, 0
    for row in range(len(found)):
        size, break_count = decode(source, offsets[row], offsets[row + 1], flags, text, breaks)
        lines = kept_lines = 0
        for number in range(break_count + 1):
            start, stop = line_at(text, size, breaks, break_count, number)
            start, stop = stripped(text, start, stop)
            lines += start < stop
            count, longest, marks = _survey(text, start, stop, ISOLATED if way == UNSPACED else 0)
            if start == stop or count < least_words or longest > longest_word:
                continue
            stop = _remove_citations(text, start, stop) if marks & 1 else stop
            if not _ends_well(text, start, stop, ending):
                continue
            phrases = _phrases_in(text, start, stop)
            found[row, _LOREM_IPSUM] += phrases & _PLACEHOLDER
            found[row, _CURLY_BRACKETS] += marks & 2 > 0 and not phrases & _JAVASCRIPT
            if phrases <= _PLACEHOLDER:
                found[row, _SENTENCES] += _count_sentences(words, find_words(text, start, stop, way, words))
                if kept_lines:
                    out[written], written = 10, written + 1
                written, kept_lines = encode(text, start, stop, out, written), kept_lines + 1
        bounds[row + 1], found[row, _REMOVED_LINES] = written, lines - kept_lines
    return bounds, found


@helper
def _survey(text: Pointer, start: int, stop: int, alone: int) -> tuple[int, int, int]:
    """Return a line's words between whitespace, the length of the longest, and bits 1 and 2 if it has [ and {.

    A character with the flag `alone` ends a word too.
    """
    count = marks = run = longest = 0
    for at in range(start, stop):
        count += (text[at] & SPACE == 0) & (text[at + 1] & SPACE | text[at] & alone != 0)
        marks |= is_code(text[at], codes.OPENING_BRACKET) | 2 * is_code(text[at], codes.OPENING_BRACE)
    for at in range(start, stop):
        run = 0 if text[at] & (SPACE | alone) else run + 1
        longest = max(longest, run)
    return count, longest, marks


@helper
def _spells(text: Pointer, at: int, stop: int, phrase: NDArray[np.uint8], ignores_case: bool) -> int:
    """Return the length of `phrase` if the text has it at `at`, or else 0."""
    size = 0
    while phrase[size]:
        if at + size >= stop or (_lowered(text[at + size]) if ignores_case else text[at + size] & CODE) != phrase[size]:
            return 0
        size += 1
    return size


@helper
def _lowered(character: int) -> int:
    return min(widened(character & CODE) | 32 * (character & UPPER != 0), 255)


@helper
def _remove_citations(text: Pointer, start: int, stop: int) -> int:
    """Close up a line over marks such as [12] and [edit], and return its new end."""
    at = end = start
    while at < stop:
        size = 0
        if is_code(text[at], codes.OPENING_BRACKET):
            while text[at + 1 + size] & DIGIT:
                size += 1
            size = size + 1 if is_code(text[at + 1 + size], codes.CLOSING_BRACKET) else 0
            for citation in range(len(_CITATIONS)):
                size = size or _spells(text, at + 1, stop, _CITATIONS[citation], False)
        if not size:
            text[end], end = text[at], end + 1
        at += size + 1
    if end < stop:
        text[end] = SPACE
    return end


@helper
def _ends_well(text: Pointer, start: int, stop: int, ending: int) -> bool:
    if ending == ANY_END or start == stop:
        return ending == ANY_END
    code = text[stop - 1] & CODE
    is_english_end = code in _ENGLISH_ENDS
    is_end = is_english_end or (ending == TERMINAL_END and text[stop - 1] & (TERMINAL | QUOTE) > 0)
    return is_end and not ends_in_dots(text, start, stop)


@helper
def _phrases_in(text: Pointer, start: int, stop: int) -> int:
    """Return a bit for each of `_PHRASES` that a line has, in capitals or not."""
    found, window = 0, np.uint32(0)
    for at in range(start, stop):
        window, may_begin = np.uint32(window << 8 | _lowered(text[at])), False
        for number in range(len(_BEGINNINGS)):
            may_begin |= window == _BEGINNINGS[number]
        for number in range(len(_BEGINNINGS) if may_begin else 0):
            found |= (_spells(text, at - 3, stop, _PHRASES[number], True) > 0) << number
    return found


@helper
def _count_sentences(words: Pointer, count: int) -> int:
    """A sentence begins with the first word, and with the first after a full stop that is no punctuation."""
    sentences, has_ended = int(count > 0), False
    for at in range(0, WORD_SIZE * count, WORD_SIZE):
        if words[at + ALL] & TERMINAL and words[at + LENGTH] == 1:
            has_ended = True
        elif has_ended and not words[at + ALL] & (PUNCTUATION | QUOTE):
            sentences, has_ended = sentences + 1, False
    return sentences
