"""Texts as arrays of characters, each a code point with the flags that the cleaning rules ask about."""

import string
import unicodedata
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazydata.base.machine import Pointer, choose, find64, helper, load8, lowest_bit, reach64, settled
from lazydata.text.unspaced import LETTER as UNSPACED_LETTER
from lazydata.text.unspaced import character_kinds

Characters = NDArray[np.uint32]

CODE = (1 << 21) - 1
SPACE, BREAK, LETTER, UPPER, PUNCTUATION, TERMINAL, ISOLATED, OPENS, CLOSES, QUOTE, DIGIT = (
    1 << bit for bit in range(21, 32)
)
TABLE_SIZE = 0x20001  # Later characters are nearly all Han, and share the last entry.

# The ways of finding words: as spaCy does, without or with French and Italian elision; as IndicNLP does, for India's
# scripts or for Urdu; or by characters.
SPACED, ELIDING, INDIC, URDU, UNSPACED = range(5)

_BLOCK = 64
_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_TERMINALS = ".!?։؝؞؟۔܀܁܂।॥၊။።፧፨᙮។៕៖៙៚᠃᠉᱾᱿‼‽⁇⁈⁉。꓿꘎꘏꫰꫱꯫﹒﹖﹗！．？｡"
_CONTROLS = "".join(map(chr, [*range(9), *range(11, 32), *range(127, 160)]))
_MARKS = string.punctuation + _CONTROLS + "«´»–—’“”„…∶━►、〈〉《》「」【】％（），：；～" + _TERMINALS
_QUOTES = "'\"”“`‘´’‚„»«「」『』（）〔〕【】《》〈〉⟦⟧"
_PEELED = "…,:;!?¿؟¡()[]{}<>_#*&。？！，、；：～·।،۔؛٪—–" + _QUOTES
_ASCII_MARKS = string.punctuation.replace("\\", "")
_ISOLATED = {
    INDIC: _ASCII_MARKS + "।॥꫱꫰꯫꯬꯭꯮꯯᱾᱿",
    URDU: _ASCII_MARKS + "؉؊،؞٪٫٬٭۔",
    UNSPACED: _MARKS.replace(_CONTROLS, ""),
}


@cache
def categories() -> NDArray[np.str_]:
    """Return Unicode's general category of each character in a table."""
    return np.array(list(map(unicodedata.category, map(chr, range(TABLE_SIZE)))), "U2")


@cache
def flag_table(way: int) -> Characters:
    """Return each code point with its flags, for one way of finding words."""
    kinds, letters = categories(), np.arange(TABLE_SIZE, dtype=np.uint32).view("U1")
    flags = np.arange(TABLE_SIZE, dtype=np.uint32)
    found = {SPACE: np.strings.isspace(letters), LETTER: np.strings.startswith(kinds, "L"), UPPER: kinds == "Lu"}
    found |= {OPENS: kinds == "Sc", DIGIT: kinds == "Nd"}
    if way in (SPACED, ELIDING):  # Symbols such as emoji are words by themselves.
        found[ISOLATED] = kinds == "So"
    elif way == UNSPACED:
        found[ISOLATED] = character_kinds()[:TABLE_SIZE] == UNSPACED_LETTER
    for flag, has_it in found.items():
        flags[has_it] |= flag
    listed = {BREAK: _BREAKS, PUNCTUATION: _MARKS, TERMINAL: _TERMINALS, QUOTE: _QUOTES}
    listed |= {OPENS: _PEELED + "§%=", CLOSES: _PEELED, ISOLATED: _ISOLATED.get(way, "")}
    for flag, members in listed.items():
        flags[list(map(ord, members))] |= flag
    return flags


@helper
def widened(number: Any) -> Any:
    return np.int64(number)


@helper
def code_at(data: Pointer, at: int, stop: int) -> tuple[int, int]:
    """Return the code point at `at` in UTF-8 that ends at `stop`, and where the next one starts."""
    lead = widened(data[at])
    if lead < 0x80:
        return lead, at + 1
    if 0xE0 <= lead < 0xF0 and at + 2 < stop:
        return (lead & 15) << 12 | (data[at + 1] & 63) << 6 | data[at + 2] & 63, at + 3
    if lead < 0xE0 and at + 1 < stop:
        return (lead & 31) << 6 | data[at + 1] & 63, at + 2
    if at + 3 < stop:
        return (lead & 7) << 18 | (data[at + 1] & 63) << 12 | (data[at + 2] & 63) << 6 | data[at + 3] & 63, at + 4
    return 0xFFFD, stop


@helper
def _plain_leads(data: Pointer, start: int) -> int:
    """Return a bit for each character that starts in a block, or 0 unless all are ASCII or of India's scripts."""
    indic = settled(find64(data, start, 0xE0))
    return (settled(~reach64(data, start, 0x80)) | indic) * (settled(reach64(data, start, 0xC0)) == indic)


@helper
def decode(data: Pointer, start: int, stop: int, table: Pointer, text: Pointer, breaks: Pointer) -> tuple[int, int]:
    """Write the characters of `data[start:stop]` to `text`, and the places of its line breaks to `breaks`.

    Returns the number of each. A space follows the last character, so that no scan runs past it.
    """
    count = break_count = 0
    while start < stop:
        leads = _plain_leads(data, start) if start + _BLOCK + 8 <= stop else 0
        block, start = start, start + _BLOCK * (leads != 0)
        block_end = start if leads else min(start + _BLOCK, stop)
        while leads:  # With the starts known, no branch depends on the size of a character.
            eight = load8(data, block + lowest_bit(leads))
            character = text[count] = table[
                choose(eight & 0x80 != 0, eight >> 2 & 0xFC0 | eight >> 16 & 63, eight & 127)
            ]
            if character & BREAK:
                breaks[break_count], break_count = count, break_count + 1
            count, leads = count + 1, leads & leads - 1
        while start < block_end:
            if data[start] & 0xC0 == 0x80:
                start += 1
                continue
            code, start = code_at(data, start, stop)
            character = text[count] = table[code] if code < TABLE_SIZE else table[TABLE_SIZE - 1] & ~CODE | code
            breaks[break_count] = count
            count, break_count = count + 1, break_count + (character & BREAK != 0)
    text[count] = SPACE
    return count, break_count


@helper
def encode(text: Pointer, start: int, stop: int, data: Pointer, size: int) -> int:
    """Write the characters `text[start:stop]` as UTF-8 at `data[size]`, and return where they end."""
    for at in range(start, stop):
        code = widened(text[at] & CODE)
        if code < 0x80:
            data[size] = code
            size += 1
            continue
        following = 1 + (code >= 0x800) + (code >= 0x10000)
        data[size] = 0xFF80 >> following & 0xFF | code >> 6 * following
        for place in range(following):
            data[size + following - place] = 0x80 | code >> 6 * place & 63
        size += following + 1
    return size


@helper
def stripped(text: Pointer, start: int, stop: int) -> tuple[int, int]:
    """Return a stretch of the text without the whitespace at its ends."""
    while start < stop and text[start] & SPACE:
        start += 1
    while stop > start and text[stop - 1] & SPACE:
        stop -= 1
    return start, stop


@helper
def is_code(character: int, code: int) -> bool:
    return character & CODE == code
