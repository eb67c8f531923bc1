"""The kernel behind `sentences="auto"`: sentence ends from punctuation and line breaks, read from UTF-8 bytes."""

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, find64, helper, lowest_bit, pointers, reach64, settled
from lazydata.text.bars import BAR, READING_SIZE, stands_for_danda

Bytes = NDArray[np.uint8]

# Classes of characters. The three kinds of terminator come last, in rising order of certainty.
OTHER, LOWER, UPPER, DIGIT, FRACTION, FOUR, SPACE, NEWLINE, OPENER, CLOSER, COMMA, PERIOD, MARK, STOP = range(14)
_MEMBERS = {
    LOWER: "abcdefghijklmnopqrstuvwxyz",
    UPPER: "ABCDEFGHIJKLMNOPQRSTUVWXYZ",
    DIGIT: "0123456789০১২৩৪৫৬৭৮৯०१२३४५६७८९",
    FRACTION: "৲৳৴৵৶৸৹",
    FOUR: "৷",  # Four sixteenths in old sums of money, but far more often typed for a danda.
    SPACE: "".join(filter(str.isspace, map(chr, range(0x3001)))),
    NEWLINE: "\n",
    OPENER: "‘“„«‹",
    CLOSER: "\"')]}’”»›）］｝」』】》〉〕",
    COMMA: ",;，；、،",
    PERIOD: ".",
    MARK: "!?",
    STOP: "।॥؟۔。｡！？",  # Used for little else, so these need no space after them.
}
_ABBREVIATIONS = (
    "Mr Mrs Ms Dr Prof St Mt Ft Jr Sr Gen Gov Sen Rep Rev Lt Col Sgt Capt Maj Hon Pres Inc Corp Co Ltd Bros "
    "No Nos Vol vol Fig fig pp vs cf ca al approx Jan Feb Aug Sep Sept Oct Nov Dec"
)


def _class_table() -> Bytes:
    table = np.zeros(0x10000, np.uint8)
    for kind, members in _MEMBERS.items():
        table[list(map(ord, members))] = kind
    return table


_CLASSES = _class_table()
_PACKED_ABBREVIATIONS = np.array([int.from_bytes(word.encode(), "little") for word in _ABBREVIATIONS.split()], np.int64)


@helper
def _character(data: Pointer, at: int, stop: int) -> tuple[int, int]:
    """Return the class of the character at `at`, and where the next one starts."""
    if at >= stop:
        return OTHER, at
    lead = np.int64(data[at])
    if lead < 0x80:
        return int(_CLASSES[lead]), at + 1
    if 0xC0 <= lead < 0xE0 and at + 1 < stop:
        return int(_CLASSES[(lead & 31) << 6 | data[at + 1] & 63]), at + 2
    if 0xE0 <= lead < 0xF0 and at + 2 < stop:
        return int(_CLASSES[(lead & 15) << 12 | (data[at + 1] & 63) << 6 | data[at + 2] & 63]), at + 3
    return OTHER, at + 1


@helper
def _class_before(data: Pointer, at: int, start: int) -> tuple[int, int]:
    """Return the class of the character that ends at `at`, and where it starts."""
    first = at - 1
    while first > start and data[first] & 0xC0 == 0x80:
        first -= 1
    kind, end = _character(data, first, at)
    return (kind if end == at else OTHER), first  # A stray continuation byte is no part of the character before it.


@helper
def _abbreviates(data: Pointer, period: int, start: int) -> bool:
    """Return whether the period belongs to the word before it: an initial, a listed word, or a short Indic word."""
    at, packed = period, 0
    while at > start and period - at < 7 and 0x61 <= data[at - 1] | 0x20 <= 0x7A:
        at -= 1
        packed = packed << 8 | int(data[at])
    if period - at == 1:
        return at == start or data[at - 1] in (0x20, 0x0A, 0x22, 0x28, 0x2D, 0x2E)
    for abbreviation in _PACKED_ABBREVIATIONS:
        if packed == abbreviation:
            return True
    # Devanagari and Bengali end sentences with a danda, and spell initials with up to six characters.
    at = period
    while at - 3 >= start and data[at - 3] == 0xE0 and 0xA4 <= data[at - 2] <= 0xA7:
        at -= 3
    return 0 < period - at <= 18


@helper
def _candidates(data: Pointer, at: int) -> int:
    """Return a bit for each of 64 bytes that may start a terminator or a line break."""
    bits = settled(find64(data, at, 0x0A) | find64(data, at, 0x21) | find64(data, at, 0x2E) | find64(data, at, 0x3F))
    bits |= settled(find64(data, at, BAR))
    leads, indic = settled(reach64(data, at, 0xD8)), settled(find64(data, at, 0xE0))
    if indic:
        # U+0964 and U+0965 are the dandas. Their second byte is that of half the Devanagari letters too.
        dandas = settled(find64(data, at + 1, 0xA5) & reach64(data, at + 2, 0xA4))
        bits |= indic & (dandas | settled(find64(data, at + 1, 0xA7) & find64(data, at + 2, 0xB7)))
    if leads & ~(indic | settled(find64(data, at, 0xE2))):  # Quotes and dashes, which begin with E2, end nothing.
        bits |= settled(find64(data, at, 0xDB) | find64(data, at, 0xEF))
        bits |= settled(find64(data, at, 0xD8) & find64(data, at + 1, 0x9F))
        bits |= settled(find64(data, at, 0xE3) & find64(data, at + 1, 0x80))
    return bits


@helper
def _is_plain_danda(data: Pointer, at: int) -> bool:
    """Return whether a danda, a space and an Indic character are at `at`. This commonest case skips `_judge`."""
    return (data[at] == 0xE0) & (data[at + 2] == 0xA4) & (data[at + 3] == 0x20) & (data[at + 4] == 0xE0)


@helper
def _is_numeral(data: Pointer, at: int, start: int, stop: int) -> bool:
    """Return whether the `৷` at `at` is part of a sum such as ১৷৵০ or ৷৷০."""
    following, end, after = FOUR, at, at + 3
    while following == FOUR and end < at + 9:
        end = after
        following, after = _character(data, end, stop)
    is_zero = following == DIGIT and after == end + 3 and data[end + 2] == 0xA6
    return is_zero or following == FRACTION or (at > start and _class_before(data, at, start)[0] == FRACTION)


@helper
def _judge(data: Pointer, at: int, start: int, stop: int, stand_ins: bool, is_bar: bool) -> tuple[int, int]:
    """Return the sentence end that the character at `at` makes in the text `start:stop` (or 0), and where to scan on.

    `is_bar` says that the character is a bar which stands for a danda.
    """
    kind, end = _character(data, at, stop)
    if is_bar or (kind == FOUR and stand_ins and not _is_numeral(data, at, start, stop)):
        kind = STOP
    if kind == NEWLINE:
        end = at
        while end > start:
            before, first = _class_before(data, end, start)
            if before != SPACE:
                break
            end = first
    elif kind >= PERIOD:
        while True:
            following, after = _character(data, end, stop)
            if (following == FOUR and stand_ins) or (is_bar and end < stop and data[end] == BAR):
                following = STOP
            if following < PERIOD and following != CLOSER:
                break
            kind, end = max(kind, following), after
        # Quotes that lean on no following word close the sentence, whatever their shape, even after a space.
        following, after = _character(data, end + 1 if end < stop and data[end] == 0x20 else end, stop)
        while following in (OPENER, CLOSER):
            quotes_end = after
            following, after = _character(data, quotes_end, stop)
            if following in (SPACE, NEWLINE) or quotes_end == stop:
                end = quotes_end
    else:
        return 0, end

    resume, newlines = end, 0
    while True:
        following, after = _character(data, resume, stop)
        if following not in (SPACE, NEWLINE):
            break
        resume, newlines = after, newlines + (following == NEWLINE)

    if end == start or resume == stop:
        ends = False
    elif newlines:
        ends = newlines > 1 or following != LOWER or kind == STOP  # A wrapped line goes on in lower case.
    elif following == COMMA:
        ends = False
    elif kind == STOP:  # Between digits a danda is a slash: ১০।১২ is "10 or 12".
        ends = not (resume == end and following == DIGIT and at > start and _class_before(data, at, start)[0] == DIGIT)
    elif resume == end or following in (LOWER, PERIOD):
        ends = False
    elif kind == PERIOD and data[at + 1] == 0x2E:  # An ellipsis is more often a pause.
        ends = following == UPPER
    else:
        ends = kind == MARK or end > at + 1 or not _abbreviates(data, at, start)
    return (end if ends else 0), resume


@kernel
def _scan(text: Bytes, offsets: Offsets, stand_ins: bool, tail: Bytes, ends: Offsets) -> int:
    """Fill `ends` and return how many there are, even if they do not all fit. `tail` is room for the last bytes.

    A bar is entered as its position, negated. Judging it here would slow the loop for all text.
    """
    data, rest = pointers((text, tail))
    count = row = resume = 0
    for block in range(0, len(text), 64):
        if block + len(tail) <= len(text):
            candidates = _candidates(data, block)
        else:
            for at in range(len(tail)):
                rest[at] = data[block + at] if block + at < len(text) else 0
            candidates = _candidates(rest, 0)
        while candidates:
            at = block + lowest_bit(candidates)
            candidates &= candidates - 1
            if at >= resume:
                while at >= offsets[row + 1]:
                    row += 1
                start, stop = offsets[row], offsets[row + 1]
                if at + 4 < stop and _is_plain_danda(data, at):
                    end, resume = at + 3, at + 4
                elif data[at] == BAR:
                    end = -at * stand_ins
                else:
                    end, resume = _judge(data, at, start, stop, stand_ins, False)
                if end:
                    if count < len(ends):
                        ends[count] = end
                    count += 1
    return count


@kernel
def _judge_bars(text: Bytes, offsets: Offsets, entries: Offsets, bars_read: Offsets) -> int:
    """Replace each bar in what `_scan` found by its sentence end, or remove it. Return how many ends there are."""
    data, ends, reading = pointers((text, entries, bars_read))
    count = row = latest = 0
    for entry in range(len(entries)):
        end = ends[entry]
        if end < 0:
            at, end = -end, 0
            while at >= offsets[row + 1]:
                row += 1
            start, stop = offsets[row], offsets[row + 1]
            if stands_for_danda(data, at, start, stop, reading):
                end = _judge(data, at, start, stop, True, True)[0]
                count -= end > latest > start and at - latest in (0, 1)  # In "a? | b" the bar is no sentence.
        if end > latest:
            ends[count] = latest = end
            count += 1
    return count


def sentence_ends(data: Bytes, offsets: Offsets, stand_ins: bool = True) -> Offsets:
    """Return ascending positions in `data` where a sentence ends and more of the same text follows.

    With `stand_ins`, `৷` and `|` end a sentence where they are typed for a danda. Orders 1 and 2 go without.
    """
    count = len(data) // 32
    while True:
        ends = np.empty(count, np.int64)
        count = _scan(data, offsets, stand_ins, np.empty(66, np.uint8), ends)
        if count <= len(ends):
            return ends[: _judge_bars(data, offsets, ends[:count], np.zeros(READING_SIZE, np.int64))]
