"""Cuts texts into words, each of which gives the same tokens wherever it stands.

A word is `start << 2 | flags`, and ends where the next one starts.
"""

from typing import NamedTuple

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import (
    SCATTER,
    Pointer,
    choose,
    count_bits,
    find64,
    helper,
    load8,
    lowest_bit,
    pointers,
    reach64,
)
from lazydata.text.fast.alphabet import KNOWN, ROW, SOLID
from lazydata.text.fast.work import SPACE

FIRST = 1  # The first word of its text.
PLACED = 2  # Its tokens' offsets are needed.
WANTED_SLOTS = 1 << 13
TAIL_SLOTS = 1 << 12
_AT_ONCE = 6


class Cutting(NamedTuple):
    characters: Pointer
    solid_tails: Pointer  # A cache of three bytes that end in a SOLID character.
    line_break: int  # A second byte to cut before, besides the space.
    solid: int  # All bytes from this one to `~` are SOLID.
    at_punctuation: bool  # Whether to cut inside `pipeline.PUNCTUATED` too, which leaves a third fewer different words.


def room_for_words(size: int, texts: int) -> np.ndarray:
    """Return an array with room for all the words of `texts` texts that have `size` bytes together."""
    return np.empty(2 * size // 3 + 2 * texts + _AT_ONCE + 1, np.int64)


@helper
def word_at(words: Pointer, word: int) -> tuple[int, int]:
    """Return a word's start and its label, which is `bytes << 2 | flags`."""
    return words[word] >> 2, (words[word + 1] & ~3) - (words[word] & ~3) | words[word] & 3


@helper
def want(wanted: Pointer, key: int) -> None:
    """Ask for a character or pair to be learned. A request lost to a collision is made again in the next round."""
    wanted[key * SCATTER >> 40 & WANTED_SLOTS - 1] = key + 1


@helper
def _code_before(data: Pointer, at: int) -> int:
    """Return the character that ends at `at`. One of four bytes passes for a space, so no word ends with it."""
    last, second, third = data[at - 1] + 0, data[max(at - 2, 0)] + 0, data[max(at - 3, 0)] + 0
    pair = (second & 63) << 6 | last & 63
    wide = choose(second >= 0xC0, pair & 0x7FF, choose(third >> 4 == 0xE, (third & 15) << 12 | pair, SPACE))
    return choose(last < 0x80, last, wide)


@helper
def _between(data: Pointer, at: int, low: int, high: int) -> int:
    """Return a bit for each of the 64 bytes from `at` that lies in `low` to `high`."""
    return reach64(data, at, low) & ~reach64(data, at, high + 1)


@helper
def _punctuation_after_words(data: Pointer, at: int) -> int:
    marks = _between(data, at, ord("("), ord("/")) | _between(data, at, ord(":"), ord(";")) | find64(data, at, ord('"'))
    letters = _between(data, at - 1, ord("a"), ord("z")) | _between(data, at - 1, ord("A"), ord("Z"))
    return marks & (letters | _between(data, at - 1, ord("0"), ord("9")))


@helper
def _traits_before(rules: Cutting, wanted: Pointer, data: Pointer, at: int) -> int:
    """Return the flags of the character that ends at `at`, or 0 while that character is not known."""
    tail = load8(data, max(at - 3, 0)) & 0xFFFFFF | 1 << 24
    slot = tail * SCATTER >> 40 & TAIL_SLOTS - 1
    if rules.solid_tails[slot] == tail and at >= 3:
        return SOLID
    code = _code_before(data, at)
    if code >> 11 == 0x1B:  # Broken UTF-8 can spell a surrogate.
        return KNOWN
    traits = rules.characters[code * ROW] + 0
    if traits == 0:
        want(wanted, code)
    elif traits & SOLID and at >= 3:
        rules.solid_tails[slot] = tail
    return traits


@kernel
def cut(
    rules_: Cutting,
    text: np.ndarray,
    offsets: np.ndarray,
    flags: int,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> tuple[int, int]:
    """Fill `out` with the words and an end, each text's first word, and the characters to learn.

    Returns the number of words, and of the cuts that were left out since the character before them is not known yet.
    """
    rules, (data,), (words, rows, wanted) = pointers(rules_), pointers((text,)), pointers(out)
    count = unknown = 0
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        rows[row], words[count] = count, start << 2 | flags | FIRST
        count += start < end
        for block in range(start + 1, end, 64):
            gaps = find64(data, block, SPACE) | find64(data, block, rules.line_break)
            gaps &= ~(gaps << 1)
            if rules.at_punctuation:
                gaps |= _punctuation_after_words(data, block)
            gaps &= choose(end - block < 64, (1 << (end - block & 63)) - 1, -1)
            doubtful = gaps & ~_between(data, block - 1, rules.solid, ord("~"))
            while doubtful:
                traits = _traits_before(rules, wanted, data, block + lowest_bit(doubtful))
                if not traits & SOLID:
                    gaps, unknown = gaps ^ doubtful & -doubtful, unknown + (traits == 0)
                doubtful &= doubtful - 1
            at, count, first = count, count + count_bits(gaps), block << 2 | flags
            while at < count:  # Several at a time, to spare a misprediction.
                for item in range(_AT_ONCE):
                    words[at + item] = first + (lowest_bit(gaps) << 2)
                    gaps &= gaps - 1
                at += _AT_ONCE
    words[count], rows[len(offsets) - 1] = offsets[len(offsets) - 1] << 2, count
    return count, unknown


@kernel
def flag_marked(words_: np.ndarray, count: int, marks: np.ndarray, holders: np.ndarray) -> None:
    """Set PLACED on the words that hold a mark, and list them in `holders`.

    A mark just before a word that is not its text's first precedes all of that word's tokens.
    """
    (words,), word = pointers((words_,)), 0
    for index in range(len(marks)):
        mark = marks[index]
        if mark >= words[count] >> 2:
            break
        while words[word + 1] >> 2 <= mark:
            word += 1
        words[word] |= choose(words[word] & ~PLACED == mark << 2, 0, PLACED)
        holders[index] = word
