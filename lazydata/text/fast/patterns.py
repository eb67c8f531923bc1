"""Splits the bytes of segments into pretokens, as the regular expression of a byte-level tokenizer would."""

from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, helper, pointers
from lazydata.text.fast.known_patterns import BLANK, BREAK, DIGIT, LETTER, LOWER, MARK, NUMERAL, OTHER, UPPER, Pattern
from lazydata.text.fast.work import NO_TOKEN, SPACE, Work, put, stretch

_QUOTE, _SLASH, _LOWERCASE = 39, 47, 32
_CASELESS = 1 << LETTER | 1 << MARK
_BLANKS = 1 << BLANK | 1 << BREAK


@helper
def _kind(work: Work, at: int) -> int:
    """Return the kind of the symbol at `at`, as a set with that one member."""
    return 1 << (work.kinds[at] & NUMERAL - 1)


@helper
def _run(work: Work, at: int, end: int, kinds: int) -> int:
    """Return where the run of symbols of `kinds` that starts at `at` ends."""
    while at < end and _kind(work, at) & kinds:
        at += 1
    return at


@helper
def _next(work: Work, at: int, end: int) -> int:
    """Return where the next character starts."""
    at += 1
    while at < end and work.codes[at] & 0xC0 == 0x80:
        at += 1
    return at


@helper
def _but_last(work: Work, at: int, stop: int) -> int:
    """Return the end of the stretch `at:stop` without its last character, unless that is all there is."""
    last = stop - 1
    while work.codes[last] & 0xC0 == 0x80:
        last -= 1
    return last if last > at else stop


@helper
def _contraction(pattern: Pattern, codes: Pointer, at: int, end: int) -> int:
    """Return the length of the contraction, such as 's, at `at`, or 0."""
    if at + 1 >= end or codes[at] != _QUOTE or not pattern.has_contractions:
        return 0
    fold = _LOWERCASE if pattern.ignores_case else 0
    one, two = codes[at + 1] | fold, codes[at + 2] | fold if at + 2 < end else 0
    if (one == 115) | (one == 116) | (one == 109) | (one == 100):  # s t m d
        return 2
    return 3 if ((one == 114) | (one == 118)) & (two == 101) | (one == 108) & (two == 108) else 0  # re ve ll


@helper
def _is_ascii_letter(work: Work, at: int, end: int) -> bool:
    return at < end and work.codes[at] < 0x80 and _kind(work, at) & (1 << LOWER | 1 << UPPER) != 0


@helper
def _cased_stop(work: Work, at: int, end: int) -> int:
    """Return where a word of capitals and then small letters ends.

    Caseless letters count as either, and a word ends on one if it can.
    """
    stop = last = _run(work, at, end, _CASELESS | 1 << UPPER)
    if stop < end and _kind(work, stop) == 1 << LOWER:
        return _run(work, stop, end, _CASELESS | 1 << LOWER)
    while last > at and _kind(work, last - 1) == 1 << UPPER:
        last -= 1
    return last if last > at else stop


@helper
def _stop(pattern: Pattern, work: Work, at: int, end: int) -> int:
    """Return the end of the pretoken that starts at `at`."""
    length = 0 if pattern.by_case else _contraction(pattern, work.codes, at, end)
    if length:
        return at + length
    stop, kind = _next(work, at, end), _kind(work, at)
    following = _kind(work, stop) if stop < end else 0
    spaced = following if work.codes[at] == SPACE else 0
    if (kind | (following if kind & pattern.leaders else spaced)) & pattern.letters:
        if not pattern.by_case:
            return _run(work, stop, end, pattern.letters)
        stop = _cased_stop(work, at if kind & pattern.letters else stop, end)
        return stop + _contraction(pattern, work.codes, stop, end)
    if pattern.joins_punctuation and kind & pattern.symbols and stop == at + 1:
        while _is_ascii_letter(work, stop, end):
            stop += 1
        if stop > at + 1:
            return stop
    if (kind | spaced) & pattern.symbols:
        stop = _run(work, stop, end, pattern.symbols)
        while pattern.by_lines and stop < end:
            if _kind(work, stop) != 1 << BREAK and not (pattern.takes_slashes and work.codes[stop] == _SLASH):
                break
            stop += 1
        return stop
    if (kind if pattern.most_digits else kind | spaced) & 1 << DIGIT:
        room = pattern.most_digits - 1
        while room != 0 and stop < end and _kind(work, stop) == 1 << DIGIT:
            stop, room = _next(work, stop, end), room - 1
        return stop
    if not kind & _BLANKS:  # What no alternative matches stays together, up to where one does.
        stop = _run(work, stop, end, 1 << OTHER)
        return _but_last(work, at, stop) if stop < end and _kind(work, stop) & pattern.letters else stop
    stop = last = _run(work, stop, end, _BLANKS)
    while pattern.by_lines and last > at:
        if _kind(work, last - 1) == 1 << BREAK:
            return last
        last -= 1
    return stop if stop == end else _but_last(work, at, stop)


@kernel
def split_by_pattern(pattern: Pattern, work_: Work, segments: int) -> int:
    """Split the work's segments into pretokens by `pattern`, and return the number of pretokens."""
    work, count = pointers(work_), 0
    for segment in range(segments):
        at, end, token, word = stretch(work.segments, segment)
        limit = at if pattern.most_numerals else end  # The pattern sees only a piece of any earlier split.
        while at < end:
            if at == limit:
                group = work.kinds[at] & -NUMERAL
                room = pattern.most_numerals if group == NUMERAL else -1
                while room != 0 and limit < end and work.kinds[limit] & -NUMERAL == group:
                    limit, room = _next(work, limit, end), room - 1
            stop = _stop(pattern, work, at, limit) if token == NO_TOKEN else end
            at, count = stop, put(work.pretokens, count, at, stop, token, word)
    return count
