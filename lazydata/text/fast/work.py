"""The scratch space in which new words become tokens, pass by pass.

A word's characters become symbols, which form segments between its added tokens. Segments are split into pretokens,
and the model turns those into tokens. Each pass does many words, which keeps its loops short and its tables cached.
"""

import threading
from typing import NamedTuple

import numpy as np

from lazydata.base.machine import Pointer, helper

DELEGATE = -2  # The tables do not settle a word.
NO_TOKEN = -1
SPACE, MARKER_CODE, NO_CODE = 32, 0x2581, 0x110000
_SPARE = 32


class Work(NamedTuple):
    codes: Pointer
    kinds: Pointer
    sources: Pointer  # Which of its word's characters each symbol came from.
    segments: Pointer  # Both hold stretches of symbols.
    pretokens: Pointer
    ids: Pointer
    firsts: Pointer  # Each token's first symbol,
    stops: Pointer  # and the one after its last.
    lengths: Pointer  # Each word's number of characters, or DELEGATE.
    ends: Pointer  # Where each word's tokens end, or 0 if it has none.


def new_work(symbols: int, words: int) -> Work:
    size = symbols + _SPARE
    codes, kinds, sources, ids, firsts, stops = np.empty((6, size), np.int32)
    segments, pretokens = np.empty((2, 4 * size), np.int32)
    return Work(codes, kinds, sources, segments, pretokens, ids, firsts, stops, *np.zeros((2, words), np.int32))


class Scratch(threading.local):
    """A thread's own `Work`, kept because fresh memory of this size is slow to get."""

    def __init__(self, symbols: int) -> None:
        self._symbols, self._kept = symbols, new_work(symbols, 0)[:-2]

    def work(self, symbols: int, words: int) -> Work:
        if symbols > self._symbols:
            return new_work(symbols, words)
        return Work(*self._kept, np.zeros(words, np.int32), np.zeros(words, np.int32))


@helper
def put(stretches: Pointer, count: int, start: int, stop: int, token: int, word: int) -> int:
    """Append a stretch of a word's symbols, with its `token` if that is known. Returns the new count."""
    stretches[4 * count], stretches[4 * count + 1] = start, stop
    stretches[4 * count + 2], stretches[4 * count + 3] = token, word
    return count + 1


@helper
def stretch(stretches: Pointer, index: int) -> tuple[int, int, int, int]:
    """Return the start, stop, token and word of a stretch that `put` appended."""
    at = 4 * index
    return stretches[at] + 0, stretches[at + 1] + 0, stretches[at + 2] + 0, stretches[at + 3] + 0


@helper
def put_token(work: Work, count: int, token: int, start: int, stop: int) -> int:
    work.ids[count], work.firsts[count], work.stops[count] = token, start, stop
    return count + 1


@helper
def decode(data: Pointer, at: int) -> tuple[int, int]:
    """Return the code at `data[at]` and its length in bytes; `NO_CODE` for broken UTF-8."""
    lead = data[at] + 0
    if lead < 0x80:
        return lead, 1
    second, third, fourth = data[at + 1] ^ 0x80, data[at + 2] ^ 0x80, data[at + 3] ^ 0x80
    if lead >> 4 == 0xE:
        code = (lead & 15) << 12 | second << 6 | third
        return code if second | third < 64 and code >= 0x800 and code >> 11 != 0x1B else NO_CODE, 3
    if lead >> 5 == 6:
        return (lead & 31) << 6 | second if second < 64 and lead >= 0xC2 else NO_CODE, 2
    code = (lead - 0xF0) << 18 | second << 12 | third << 6 | fourth
    return code if second | third | fourth < 64 and 0x10000 <= code < NO_CODE else NO_CODE, 4


@helper
def width_of(code: int) -> int:
    """Return the number of bytes of a character in UTF-8."""
    return 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)


@helper
def byte_of(code: int, width: int, index: int) -> int:
    """Return one of the `width` bytes of a character in UTF-8."""
    bits = code >> 6 * (width - 1 - index)
    return 0x80 | bits & 63 if index else bits | (0xFF00 >> width & 0xFF if width > 1 else 0)
