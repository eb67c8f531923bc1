"""Cuts texts into words, each of which gives the same tokens wherever it stands.

A word is `start << 2 | flags`, and ends where the next one starts.
"""

import numpy as np

from lazydata.jit import kernel
from lazydata.machine import Pointer, choose, count_bits, find64, helper, lowest_bit, pointers
from lazydata.text.fast.alphabet import ROW, SOLID
from lazydata.text.fast.spell import Rules, want

FIRST = 1  # The first word of its text.
PLACED = 2  # Its tokens' offsets are needed.
_AT_ONCE = 8
_SPACE = 32


def room_for_words(size: int, texts: int) -> np.ndarray:
    return np.empty(size // 2 + texts + _AT_ONCE + 1, np.int64)


@helper
def _list_gaps(data: Pointer, start: int, end: int, line_break: int, words: Pointer, count: int) -> int:
    """Append where each stretch of spaces and line breaks begins, several at a time to spare a misprediction."""
    for block in range(start, end, 64):
        gaps = find64(data, block, _SPACE) | find64(data, block, line_break)
        gaps &= ~(gaps << 1) & choose(end - block < 64, (1 << (end - block & 63)) - 1, -1)
        stop = count + count_bits(gaps)
        while count < stop:
            for item in range(_AT_ONCE):
                words[count + item] = block + lowest_bit(gaps)
                gaps &= gaps - 1
            count += _AT_ONCE
        count = stop
    return count


@helper
def _code_before(data: Pointer, at: int) -> int:
    """The character that ends at `at`. One of four bytes passes for a space, so no word ends with it."""
    last, second, third = data[at - 1] + 0, data[max(at - 2, 0)] + 0, data[max(at - 3, 0)] + 0
    pair = (second & 63) << 6 | last & 63
    wide = choose(second >= 0xC0, pair & 0x7FF, choose(third >> 4 == 0xE, (third & 15) << 12 | pair, _SPACE))
    return choose(last < 0x80, last, wide)


@kernel
def cut(
    rules: Rules, text: np.ndarray, offsets: np.ndarray, flags: int, out: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> tuple[int, int]:
    """Fill `out` with the words and an end, each text's first word, and the characters to learn.

    Returns the number of words, and of the cuts that were left out since the character before them is not known yet.
    """
    data, characters, words, rows, wanted = pointers((text, rules.characters, out[0], out[1], out[2]))
    count = unknown = 0
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        rows[row] = count
        if start == end:
            continue
        words[count] = start << 2 | flags | FIRST
        count += 1
        for gap in range(count, _list_gaps(data, start + 1, end, rules.line_break, words, count)):
            at = words[gap]
            code = _code_before(data, at)
            traits = characters[code * ROW]
            if traits == 0 and code >> 11 != 0x1B:  # Broken UTF-8 can spell a surrogate.
                want(wanted, code)
                unknown += 1
            words[count] = at << 2 | flags
            count += traits & SOLID != 0
    words[count], rows[len(offsets) - 1] = offsets[len(offsets) - 1] << 2, count
    return count, unknown


@kernel
def flag_marked(words_: np.ndarray, count: int, marks: np.ndarray) -> None:
    """Set PLACED on the words that hold a mark. One just before a later word stands before all its tokens."""
    (words,), word = pointers((words_,)), 0
    for mark in marks:
        if mark >= words[count] >> 2:
            break
        while words[word + 1] >> 2 <= mark:
            word += 1
        words[word] |= choose(words[word] & ~PLACED == mark << 2, 0, PLACED)
