"""The scripts that are written without spaces, and finding their characters among tokens.

Characters are read from the bytes of neighbouring tokens, since a byte-level token, or one of byte fallback, often
holds too little of a character to tell its script.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lazydata.base.jit import kernel

Heads = NDArray[np.uint8]
"""For each id, a row with the first bytes of its token, filled up with zeros."""

_HEAD_BYTES = 8
SPACED, LETTER, SIGN = range(3)
_BLOCKS = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan and Myanmar
    (0x1361, 0x1361),  # The mark that stands for a space in Ethiopic
    (0x1780, 0x17FF),  # Khmer
    (0x1950, 0x1AAF),  # Tai Le, New Tai Lue, Buginese and Tai Tham
    (0x1B00, 0x1BFF),  # Balinese, Sundanese and Batak
    (0x2E80, 0x2FDF),  # Han radicals
    (0x3001, 0x312F),  # Chinese and Japanese punctuation, kana and Bopomofo
    (0x31A0, 0x31FF),  # More Bopomofo and kana
    (0x3400, 0xA4CF),  # Han and Yi
    (0xA980, 0xAADF),  # Javanese, Cham, more Myanmar and Tai Viet
    (0xF900, 0xFAFF),  # More Han
    (0xFF66, 0xFF9F),  # Half-width kana
    (0x11000, 0x1107F),  # Brahmi
    (0x11700, 0x1174F),  # Ahom
    (0x11EE0, 0x11F5F),  # Makasar and Kawi
    (0x17000, 0x18D7F),  # Tangut and Khitan
    (0x1B000, 0x1B2FF),  # More kana, and Nüshu
    (0x20000, 0x323AF),  # More Han
)
_TRAILING_LETTERS = "ะาำະາຳー"  # These lean on the letter before them, as combining marks do.


@cache
def character_kinds() -> NDArray[np.uint8]:
    """Return a table by code point: SPACED, or in a script without spaces a LETTER or a SIGN that leans on one."""
    kinds = np.full(_BLOCKS[-1][1] + 1, SPACED, np.uint8)
    for first, last in _BLOCKS:
        kinds[first : last + 1] = LETTER
        if last - first < 0x400:  # The larger blocks hold only ideographs and syllables.
            kinds[[code for code in range(first, last + 1) if unicodedata.category(chr(code))[0] == "M"]] = SIGN
    kinds[list(map(ord, _TRAILING_LETTERS))] = SIGN
    return kinds


def heads_of(spellings: Sequence[bytes]) -> Heads:
    """Return the first bytes of each token's spelling, as the rows of an array."""
    return np.array(spellings, f"S{_HEAD_BYTES}").view(np.uint8).reshape(-1, _HEAD_BYTES)


def may_be_unspaced(heads: Heads) -> NDArray[np.bool_]:
    """Return, for each token, whether the first character that begins in it may be of a script without spaces."""
    tokens, first = np.arange(len(heads)), np.argmax(heads[:, :4] & 0xC0 != 0x80, axis=1)
    lead, second = heads[tokens, first], heads[tokens, first + 1]
    # Of those that begin with E0, Thai is the first. Of those with E2, such as quotes and dashes, the Han radicals are.
    is_low = (lead == 0xE0) | (lead == 0xE2)
    return (lead >= 0xE0) & (~is_low | (second == 0) | (second >= 0xB8))


@kernel
def first_character(ids: NDArray[np.int32], position: int, heads: Heads) -> int:
    """Return the first character of three or four bytes that begins in a token, or 0 if the text ends inside it."""
    code = missing = 0
    for token in range(position, min(position + 4, len(ids))):
        for place in range(_HEAD_BYTES):
            byte = int(heads[ids[token], place])
            if byte == 0:
                break
            if missing:
                code, missing = code << 6 | byte & 63, missing - 1
                if not missing:
                    return code
            elif byte >= 0xE0:
                code, missing = byte & 15, 2 + (byte >= 0xF0)
    return 0
