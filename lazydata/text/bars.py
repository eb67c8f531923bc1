"""Tells a `|` that is typed for a danda from one that divides the cells of a table, or that belongs to code.

All functions read UTF-8 bytes, of which only ASCII and the Bengali and Devanagari blocks matter here.
"""

from lazydata.base.machine import Pointer, helper

_TAB, _NEWLINE, _RETURN, _SPACE = b"\t\n\r "
BAR, _BANG, _QUESTION, _PERIOD, _DOLLAR, _DASH, _COLON, _BACKTICK, _TILDE, _BRACE = b"|!?.$-:`~{"
_QUOTE, _APOSTROPHE, _OPEN, _CLOSE = b"\"'()"
_CURLY_QUOTE = 0xE2  # The first byte of each.
# The numbers in a `reading`: how far a text has been read, and what was found on the way. They start out as zeros.
_LINE_STOP, _IS_FENCED, _IS_RULED, _STYLES, _IS_TERMINATED, _READ_TO, _BRACKETS, _PARENTHESES, _IS_QUOTED = range(9)
READING_SIZE = 9
# The bits of _STYLES, for the ways of setting a bar that end a sentence in a line: as in "a| b", or in any other way.
_ATTACHED, _LOOSE = 1, 2


@helper
def stands_for_danda(data: Pointer, at: int, start: int, stop: int, reading: Pointer) -> bool:
    """Return whether the bar at `at` in the text `start:stop` is a danda. Calls that share `reading` must ascend."""
    if at == start or data[at - 1] == BAR:  # A run of bars is judged at its first.
        return False
    before, after = at, at
    while before > start and data[before - 1] in (_SPACE, _BANG, _QUESTION, _QUOTE, _APOSTROPHE, _CLOSE):
        before -= 1
    while after < stop and data[after] == BAR:
        after += 1
    following = after + (after < stop and data[after] == _SPACE)
    next_byte = data[following] if following < stop else _NEWLINE
    if 0x61 <= next_byte <= 0x7A:  # A lower-case Latin word follows, such as a shell's next command.
        return False
    if not (_is_indic(data, before - 3, start, stop) or _is_indic(data, following, start, stop)):
        return False

    _read_lines(data, at, start, stop, reading)
    _read_brackets(data, at, reading)
    if reading[_BRACKETS] or (0x41 <= next_byte <= 0x5A and not reading[_IS_TERMINATED]):
        return False
    is_word_end = following > after or next_byte in (_NEWLINE, _RETURN, _QUOTE, _APOSTROPHE, _CLOSE, _CURLY_QUOTE)
    if data[at - 1] > _SPACE and is_word_end:
        return reading[_STYLES] & _ATTACHED != 0
    return reading[_STYLES] & _LOOSE != 0 and not reading[_PARENTHESES] and not reading[_IS_QUOTED]


@helper
def _is_indic(data: Pointer, at: int, start: int, stop: int) -> bool:
    return at >= start and at + 2 < stop and data[at] == 0xE0 and 0xA4 <= data[at + 1] <= 0xA7


@helper
def _read_lines(data: Pointer, at: int, start: int, stop: int, reading: Pointer) -> None:
    """Go on to the line that holds `at`, minding the code fences and Markdown tables above it, and judge that line."""
    if reading[_LINE_STOP] <= start:
        reading[_LINE_STOP], reading[_IS_FENCED], reading[_IS_RULED] = start - 1, 0, 0
    while reading[_LINE_STOP] < at:
        first = last = reading[_LINE_STOP] + 1
        while last < stop and data[last] != _NEWLINE:
            last += 1
        while first < last and data[first] <= _SPACE:
            first += 1
        if first + 2 < last and data[first] in (_BACKTICK, _TILDE):
            reading[_IS_FENCED] ^= data[first] == data[first + 1] == data[first + 2]
        reading[_LINE_STOP] = last
        reading[_IS_RULED] = first < last and (reading[_IS_RULED] != 0 or _is_rule(data, last + 1, stop))
        if last > at:
            is_terminated, is_markup = _is_terminated(data, first, last), reading[_IS_FENCED] | reading[_IS_RULED]
            reading[_STYLES] = 0 if is_markup else _danda_styles(data, first, last, is_terminated)
            reading[_IS_TERMINATED], reading[_READ_TO] = is_terminated, first
            reading[_BRACKETS] = reading[_PARENTHESES] = reading[_IS_QUOTED] = 0


@helper
def _is_rule(data: Pointer, at: int, stop: int) -> bool:
    """Return whether the line that starts at `at` is like `--- | :-:`, which stands under a Markdown table's header."""
    has_bar = has_dash = False
    while at < stop and data[at] in (_TAB, _RETURN, _SPACE, _DASH, _COLON, BAR):
        has_bar, has_dash, at = has_bar or data[at] == BAR, has_dash or data[at] == _DASH, at + 1
    return has_bar and has_dash and (at == stop or data[at] == _NEWLINE)


@helper
def _is_terminated(data: Pointer, first: int, last: int) -> bool:
    """Return whether the line `first:last` ends as a sentence does, before any closing quotes."""
    while last - first > 2:
        if data[last - 1] <= _SPACE or data[last - 1] in (_QUOTE, _APOSTROPHE, _CLOSE):
            last -= 1
        elif data[last - 3] == _CURLY_QUOTE and data[last - 2] == 0x80 and data[last - 1] in (0x99, 0x9D):
            last -= 3
        else:
            return data[last - 1] in (_BANG, _QUESTION, _PERIOD, BAR) or _ends_danda(data[last - 2], data[last - 1])
    return False


@helper
def _ends_danda(previous: int, byte: int) -> bool:
    """Return whether two bytes are the end of a danda, a double danda or a `৷`."""
    return ((previous == 0xA5) & (byte | 1 == 0xA5)) | ((previous == 0xA7) & (byte == 0xB7))


@helper
def _danda_styles(data: Pointer, first: int, last: int, is_terminated: bool) -> int:
    """Return the styles of bar that end sentences in a line. Cells are short, and a row of them has no full stop."""
    if data[first] in (BAR, _BANG, _DOLLAR) or (data[first] == _BRACE and data[first + 1] == BAR):
        return 0  # It is a row of a Markdown or wiki table, or follows a shell's prompt.
    words, parts, dandas = 1, 1, 0
    for at in range(first + 1, last):
        previous, byte = data[at - 1], data[at]
        words += (byte > _SPACE) & (byte != BAR) & ((previous <= _SPACE) | (previous == BAR))
        parts += (byte == BAR) & (previous != BAR) & (at + 2 < last)
        dandas += _ends_danda(previous, byte)
    has_phrases = 2 * words > 3 * parts
    is_prose = has_phrases if is_terminated else parts > 2 and words >= 5 * parts
    return _ATTACHED * (is_terminated or has_phrases) + _LOOSE * (is_prose and not dandas)


@helper
def _read_brackets(data: Pointer, at: int, reading: Pointer) -> None:
    """Go on to `at` in its line, minding what is open there, as in `[[page|title]]`, `(a|b)` or inline code."""
    brackets = parentheses = backticks = 0
    for place in range(reading[_READ_TO], at):
        byte = data[place]
        brackets += int(byte | 0x20 == 0x7B) - int(byte | 0x20 == 0x7D)  # Square ones and braces alike.
        parentheses += int(byte == _OPEN) - int(byte == _CLOSE)
        backticks += byte == _BACKTICK
    reading[_BRACKETS] = max(0, reading[_BRACKETS] + brackets)
    reading[_PARENTHESES] = max(0, reading[_PARENTHESES] + parentheses)
    reading[_IS_QUOTED] ^= backticks & 1
    reading[_READ_TO] = at
