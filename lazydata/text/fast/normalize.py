"""The first pass over new words: find their added tokens, and turn the text between those into symbols by table."""

from typing import NamedTuple

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import SCATTER, Pointer, helper, pointers
from lazydata.text.fast import alphabet as abc
from lazydata.text.fast.added import HIDDEN, NORMALIZED, RAW, Added, find, is_blank, next_token
from lazydata.text.fast.words import FIRST, want, word_at
from lazydata.text.fast.work import DELEGATE, NO_CODE, NO_TOKEN, SPACE, Work, byte_of, decode, put, width_of

PLAIN_SLOTS = 1 << 13
_START = 0xD800  # Stands to the left of a segment. No text has this surrogate.
_BYTE_LEVEL_SPACE = 0x120


class Rules(NamedTuple):
    """The alphabet's tables and the pipeline's switches."""

    characters: Pointer
    pairs: Pointer
    simple: Pointer  # By byte, the symbol of an ASCII character that needs no further thought; or 0.
    plain: Pointer  # A cache of `(left << 21 | code) + 1`, for characters that just become their one symbol.
    left_mask: int  # 0 where no character depends on its left neighbour, and else -1.
    collapses: bool
    strips_ends: bool
    byte_level: bool
    delegates_first: bool
    prefixes_first: bool
    prefixes_again: bool
    prefixes_spaces: bool


@helper
def _verdict(pairs: Pointer, wanted: Pointer, left: int, right: int) -> int:
    """Return the verdict on a pair of characters. An unknown pair is asked for, and counts as TANGLED."""
    key = left + 1 << 21 | right
    if key >> 41:
        return abc.TANGLED
    slot = key * SCATTER >> 40 & abc.PAIR_SLOTS - 1
    entry = pairs[slot]
    if entry >> 22 != key:
        entry = pairs[slot ^ 1]
    if entry >> 22 == key:
        return entry & 0x3FFFFF
    want(wanted, key)
    return abc.TANGLED


@helper
def _judge(rules: Rules, wanted: Pointer, left: int, code: int) -> int:
    """Return the verdict on a character after `left`.

    The verdict is DELEGATE if none can be had, and TANGLED also while it is not known.
    """
    flags = abc.HARD if code == NO_CODE else rules.characters[code * abc.ROW] + 0
    if flags & abc.HARD:
        return DELEGATE
    if flags == 0:
        want(wanted, code)
        return abc.TANGLED
    if not flags & abc.LEANS or left == _START:
        return abc.APART
    if left == NO_CODE:
        return DELEGATE
    left_flags = rules.characters[left * abc.ROW]
    if left_flags == 0:
        return abc.TANGLED
    if left_flags >> abc.COUNT_SHIFT == 0 or (flags & abc.STACKS and left_flags & abc.OPEN):
        return DELEGATE
    return _verdict(rules.pairs, wanted, left, code)


@helper
def _set(work: Work, at: int, symbol: int, source: int) -> int:
    work.codes[at], work.kinds[at], work.sources[at] = symbol >> abc.KIND_BITS, symbol & abc.KIND, source
    return at + 1


@helper
def _append(rules: Rules, work: Work, at: int, symbol: int, source: int) -> int:
    """Append a character's symbol, or for byte-level BPE a symbol for each of its bytes. Return the new end."""
    code = symbol >> abc.KIND_BITS
    if not rules.byte_level or code < 0x80:
        return _set(work, at, symbol, source)
    width, kind = width_of(code), symbol & abc.KIND
    if width == 3:  # The same as below, unrolled for the commonest case.
        for index in range(3):
            _set(work, at + index, byte_of(code, 3, index) << abc.KIND_BITS | kind, source)
        return at + 3
    for index in range(width):
        _set(work, at + index, byte_of(code, width, index) << abc.KIND_BITS | kind, source)
    return at + width


@helper
def _symbols(
    rules: Rules, work: Work, wanted: Pointer, data: Pointer, at: int, stop: int, first: int, source: int
) -> tuple[int, int]:
    """Turn the bytes `at:stop` into symbols from `first` on. Returns their end, and the next source or DELEGATE."""
    end, left, least = first, _START, 1  # Another thread's writes may show in any order, and a symbol is never 0.
    while True:
        while at < stop and rules.simple[data[at]]:
            left = data[at] + 0
            end, at, source = _set(work, end, rules.simple[left] + 0, source), at + 1, source + 1
        if at >= stop:
            return end, source if least and at == stop else DELEGATE
        code, width = decode(data, at)
        key, row, origin, count = (left & rules.left_mask) << 21 | code, code * abc.ROW, source, 1
        slot = key * SCATTER >> 40 & PLAIN_SLOTS - 1
        if rules.plain[slot] == key + 1:
            symbol = rules.characters[row + 1] + 0
            end, least = _append(rules, work, end, symbol, source), min(least, symbol)
            at, source, left = at + width, source + 1, code
            continue
        verdict = _judge(rules, wanted, left, code)
        if verdict == DELEGATE:
            return end, DELEGATE
        if verdict == abc.TANGLED:
            least = count = 0  # Go on, to ask for all that the word needs in one round.
        elif verdict == abc.APART:
            count = rules.characters[row] >> abc.COUNT_SHIFT
            if count == 1 and not (rules.collapses and rules.characters[row + 1] >> abc.KIND_BITS == SPACE):
                rules.plain[slot] = key + 1
        else:
            row, code = (verdict & abc.REPLACED - 1) * abc.ROW, NO_CODE  # No pair describes what it has become.
            if verdict >= abc.FUSED and least:
                origin = work.sources[end - 1] + 0
                while end > first and work.sources[end - 1] == origin:
                    end -= 1
        while count:
            row, count = row + 1, count - 1
            symbol = rules.characters[row] + 0
            if rules.collapses and end > first and symbol >> abc.KIND_BITS == SPACE == work.codes[end - 1]:
                end -= 1
            end, least = _append(rules, work, end, symbol, origin), min(least, symbol)
        at, source, left = at + width, source + 1, code


@helper
def _is_ascii(data: Pointer, at: int, stop: int) -> bool:
    while at < stop and data[at] < 0x80:
        at += 1
    return at == stop


@kernel
def normalize(
    rules_: Rules,
    added_: Added,
    work_: Work,
    text: np.ndarray,
    wanted_: np.ndarray,
    words_: np.ndarray,
    new: np.ndarray,
) -> int:
    """Fill in the symbols, segments and lengths of the words `new`. Returns the number of segments."""
    rules, added, work = pointers(rules_), pointers(added_), pointers(work_)
    data, wanted, words = pointers((text, wanted_, words_))
    end = count = 0
    for word in range(len(new)):
        start, label = word_at(words, new[word])
        at, stop, before = start, start + (label >> 2), (end, count)
        length = DELEGATE if label & FIRST and rules.delegates_first else 0
        raw, is_unchanged = (start, start, NO_TOKEN), added.hidden == 0
        while at < stop and length != DELEGATE:
            if at >= raw[1]:
                raw = next_token(added, added.raw, RAW, data, at, stop)
            low, high, token = next_token(added, added.normalized, NORMALIZED, data, at, raw[0])
            if token == NO_TOKEN:
                low, high, token = raw
            elif not is_unchanged:
                is_unchanged = _is_ascii(data, start, stop)  # NFC leaves only that alone for sure.
                token = token if is_unchanged else DELEGATE
            if at < low:
                first, source = end + 1, length  # The place before is for a prefix.
                end, length = _symbols(rules, work, wanted, data, at, low, first, source)
                if length == DELEGATE or find(added, added.hidden, HIDDEN, work.codes, first, end)[2]:
                    length = DELEGATE
                    break
                # Only a text's last word can end in whitespace, since no cut is made after any.
                while rules.strips_ends and end > first and is_blank(work.codes[end - 1] + 0):
                    end -= 1
                if rules.prefixes_again if at > start else rules.prefixes_first and label & FIRST != 0:
                    is_spaced = work.codes[first] == SPACE or work.kinds[first] == abc.OPENER
                    _set(work, first - 1, SPACE << abc.KIND_BITS | abc.BLANK, source)
                    first -= rules.prefixes_spaces or not is_spaced
                count = put(work.segments, count, first, end, NO_TOKEN, word)
            if token == DELEGATE:
                length = DELEGATE
            elif token != NO_TOKEN:
                first = end
                while low < high:  # Only its spaces matter, for trimming its offsets.
                    code, width = decode(data, low)
                    symbol = SPACE << abc.KIND_BITS if is_blank(code) or code == _BYTE_LEVEL_SPACE else 0
                    end, low, length = _set(work, end, symbol, length), low + width, length + 1
                count = put(work.segments, count, first, end, token, word)
            at = high
        work.lengths[word] = length
        if length == DELEGATE:
            end, count = before
    return count
