"""The split patterns of byte-level BPE. Each takes a word's bytes and their kinds, and finds where a pretoken stops."""

from lazydata.machine import Pointer, helper
from lazydata.text.fast.alphabet import ALONE, BLANK, DIGIT, LETTER, SYMBOL

_SPACE, _QUOTE, _LOWERCASE = 32, 39, 32


@helper
def pretoken_stop(codes: Pointer, kinds: Pointer, at: int, end: int, most_digits: int) -> int:
    """By GPT-4's pattern with at most `most_digits` digits to a pretoken, or by GPT-2's if that is 0."""
    if codes[at] == _QUOTE and at + 1 < end:
        fold = _LOWERCASE if most_digits else 0
        one, two = codes[at + 1] | fold, codes[at + 2] | fold if at + 2 < end else 0
        if one == ord("s") or one == ord("t") or one == ord("m") or one == ord("d"):
            return at + 2
        if ((one == ord("r") or one == ord("v")) and two == ord("e")) or one == two == ord("l"):
            return at + 3
    kind, stop = kinds[at] + 0, at + 1
    if kind == ALONE or (kind == DIGIT and most_digits):
        room = most_digits - 1 if kind == DIGIT else 0
        while stop < end and kinds[stop] == kind and (room or codes[stop] & 0xC0 == 0x80):
            room -= codes[stop] & 0xC0 != 0x80
            stop += 1
        return stop
    while stop < end and codes[stop] & 0xC0 == 0x80:
        stop += 1
    if stop < end:
        # The first character may lead a stretch of another kind.
        following = kinds[stop] + 0
        if codes[at] == _SPACE:
            kind = kind if following == ALONE or (following == DIGIT and most_digits) else following
        elif most_digits and following == LETTER and not _breaks_line(codes[at]):
            kind = LETTER
    while stop < end and kinds[stop] == kind:
        stop += 1
    if most_digits and kind == SYMBOL:
        while stop < end and _breaks_line(codes[stop]):
            stop += 1
    if kind != BLANK:
        return stop
    last = stop - 1
    while most_digits and last >= at:
        if _breaks_line(codes[last]):
            return last + 1
        last -= 1
    if stop == end or kinds[stop] == ALONE:  # An isolated digit is out of the pattern's sight.
        return stop
    # A stretch of whitespace leaves its last character to what follows, unless that is all there is.
    last = stop - 1
    while codes[last] & 0xC0 == 0x80:
        last -= 1
    return last if last > at else stop


@helper
def _breaks_line(code: int) -> bool:
    return (code == ord("\n")) | (code == ord("\r"))
