"""The parts of kernels that read one JSON string, number or word.

Each function takes a pointer to the text, a position in it, and the position of the text's end.
"""

import string

import numpy as np

from lazydata.base.machine import Pointer, find64, helper, load32, lowest_bit, reach64, store32

REFUSED = -1
"""Stands in place of a position where the text is not what was expected."""
SPARE_BYTES = 64
"""How far `read_string` may write beyond the end of a string."""

_QUOTE, _BACKSLASH, _SPACE, _LETTER_U, _LETTER_E, _MINUS, _PLUS, _POINT, _ZERO, _NINE = b'"\\ ue-+.09'
_TO_LOWER_CASE = 0x20
_LONGEST_NUMBER = 400  # Python can be set to refuse integers of over 640 digits.
_WORDS = np.frombuffer(b"null true false NaN Infinity -Infinity ", np.uint8)
_HEX_DIGITS = np.array([int(chr(byte), 16) if chr(byte) in string.hexdigits else -1 for byte in range(256)], np.int8)
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_FIRST_HIGH_SURROGATE, _FIRST_LOW_SURROGATE, _SURROGATES_END = 0xD800, 0xDC00, 0xE000


@helper
def read_string(text: Pointer, at: int, end: int, out: Pointer, size: int) -> tuple[int, int]:
    """Write the string whose first character is at `at` to `out[size:]`, without its escapes.

    Return the position after its closing quote, and where it ends in `out`. The position is `REFUSED` if the string is
    not valid JSON or holds half of a surrogate pair. Bytes outside ASCII are copied unchecked.
    """
    while at < end:
        byte = text[at]
        if byte == _BACKSLASH:
            if at + 1 < end and _ESCAPES[text[at + 1]]:
                out[size] = _ESCAPES[text[at + 1]]
                at, size = at + 2, size + 1
                continue
            code = _escaped_code(text, at, end)
            at += 6
            if _FIRST_HIGH_SURROGATE <= code < _SURROGATES_END:
                low = _escaped_code(text, at, end)
                if not code < _FIRST_LOW_SURROGATE <= low < _SURROGATES_END:
                    break
                code = 0x10000 + (code - _FIRST_HIGH_SURROGATE << 10) + low - _FIRST_LOW_SURROGATE
                at += 6
            if code < 0:
                break
            size = _write_utf8(out, size, code)
        elif byte == _QUOTE:
            return at + 1, size
        elif byte < _SPACE:
            break
        elif at + 64 <= end:
            store32(out, size, load32(text, at))
            store32(out, size + 32, load32(text, at + 32))
            plain_bytes = lowest_bit(
                find64(text, at, _QUOTE) | find64(text, at, _BACKSLASH) | ~reach64(text, at, _SPACE)
            )
            at, size = at + plain_bytes, size + plain_bytes
        else:
            out[size] = byte
            at, size = at + 1, size + 1
    return REFUSED, size


@helper
def _escaped_code(text: Pointer, at: int, end: int) -> int:
    r"""Return the code of an escape such as `\u00e9`, or a negative number if there is none at `at`."""
    if at + 6 > end or text[at] != _BACKSLASH or text[at + 1] != _LETTER_U:
        return -1
    upper_half = _HEX_DIGITS[text[at + 2]] << 12 | _HEX_DIGITS[text[at + 3]] << 8
    return upper_half | _HEX_DIGITS[text[at + 4]] << 4 | _HEX_DIGITS[text[at + 5]]


@helper
def _write_utf8(out: Pointer, size: int, code: int) -> int:
    """Write a character to `out[size:]`, and return where it ends."""
    if code < 0x80:
        out[size] = code
        return size + 1
    if code < 0x800:
        out[size] = 0xC0 | code >> 6
        size += 2
    elif code < 0x10000:
        out[size], out[size + 1] = 0xE0 | code >> 12, 0x80 | code >> 6 & 0x3F
        size += 3
    else:
        out[size], out[size + 1], out[size + 2] = 0xF0 | code >> 18, 0x80 | code >> 12 & 0x3F, 0x80 | code >> 6 & 0x3F
        size += 4
    out[size - 1] = 0x80 | code & 0x3F
    return size


@helper
def skip_number_or_word(text: Pointer, at: int, end: int) -> int:
    """Return the position after a number or a word such as `null`, as Python's parser knows them, or `REFUSED`."""
    first_digit = at + (text[at] == _MINUS)
    stop = _skip_digits(text, first_digit, end)
    if stop == REFUSED:
        return _skip_word(text, at, end)
    if text[first_digit] == _ZERO and stop > first_digit + 1:
        return REFUSED
    if stop < end and text[stop] == _POINT:
        stop = _skip_digits(text, stop + 1, end)
    if REFUSED < stop < end - 1 and text[stop] | _TO_LOWER_CASE == _LETTER_E:
        has_sign = text[stop + 1] == _MINUS or text[stop + 1] == _PLUS
        stop = _skip_digits(text, stop + 1 + has_sign, end)
    return stop if stop - at < _LONGEST_NUMBER else REFUSED


@helper
def _skip_digits(text: Pointer, at: int, end: int) -> int:
    """Return the position after one or more digits, or `REFUSED`."""
    stop = at
    while stop < end and _ZERO <= text[stop] <= _NINE:
        stop += 1
    return stop if stop > at else REFUSED


@helper
def _skip_word(text: Pointer, at: int, end: int) -> int:
    """Return the position after one of `_WORDS`, or `REFUSED`."""
    stop, is_match = at, True
    for index in range(len(_WORDS)):
        if _WORDS[index] != _SPACE:
            is_match = is_match and stop < end and text[stop] == _WORDS[index]
            stop += 1
        elif is_match:
            return stop
        else:
            stop, is_match = at, True
    return REFUSED
