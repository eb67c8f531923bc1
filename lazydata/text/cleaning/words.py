"""Finding words as the tokenizers do for which the cleaning thresholds were chosen.

A list of words is an array with four numbers for each: a hash, its length, the flags that any of its characters has,
and those that all of them have.
"""

import numpy as np

from lazydata.base.machine import SCATTER, Pointer, helper
from lazydata.text.cleaning import codes
from lazydata.text.cleaning.characters import (
    CLOSES,
    CODE,
    DIGIT,
    ELIDING,
    INDIC,
    ISOLATED,
    LETTER,
    OPENS,
    QUOTE,
    SPACE,
    SPACED,
    UPPER,
    is_code,
    widened,
)

WORD_SIZE = 4
HASH, LENGTH, ANY, ALL = range(WORD_SIZE)


def hash_of(word: str) -> int:
    """Return the hash that a word has in a list, as a signed number."""
    value = 0
    for character in word:
        value = (value + ord(character)) * SCATTER % 2**64
    return value - 2**64 * (value >= 2**63)


def _packed(words: str) -> np.ndarray:
    return np.array([int.from_bytes(word.encode(), "big") for word in words.split()], np.int64)


_ABBREVIATIONS = _packed(
    "Mr Mrs Ms Dr Prof St Mt Jr Gen Gov Sen Rep Rev Inc Corp Co Ltd Bros vs Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct "
    "Nov Dec Ph.D e.g i.e a.m p.m"
)
_UNITS = _packed("km m cm mm nm ha ft in yd kg g mg lb oz t mph km/h MB GB TB kb KB K M G T %")
_OPERATORS, _JOINTS = (np.array(list(map(ord, marks))) for marks in ("+-*^", "-–—~:<>=/"))
_CONTRACTIONS = _packed("'s 'S 'm 'd 're 've 'll n't")


@helper
def find_words(text: Pointer, start: int, stop: int, way: int, words: Pointer) -> int:
    """List the words of `text[start:stop]`, which whitespace must follow. Return their number."""
    if way in (SPACED, ELIDING):
        return _spaced_words(text, start, stop, way == ELIDING, words)
    return _words_between_marks(text, start, stop, way == INDIC, words)


@helper
def _put(words: Pointer, count: int, value: int, length: int, some: int, every: int) -> int:
    at = WORD_SIZE * count
    words[at + HASH], words[at + LENGTH], words[at + ANY], words[at + ALL] = value, length, some, every
    return count + 1


@helper
def _words_between_marks(text: Pointer, at: int, stop: int, joins_numbers: bool, words: Pointer) -> int:
    """Cut at blanks and around each isolated mark. As in IndicNLP, a line break alone does not end a word."""
    count = 0
    while at < stop:
        character = widened(text[at])
        at += 1
        if character & SPACE:
            continue
        value, length, some, every = (character & CODE) * SCATTER, 1, character, character
        is_open = not character & ISOLATED
        while is_open:
            while not text[at] & (SPACE | ISOLATED):
                character = widened(text[at])
                value, length = (value + (character & CODE)) * SCATTER, length + 1
                some, every, at = some | character, every & character, at + 1
            if is_code(text[at], codes.BLANK) and not character & DIGIT:  # Most words end so.
                at += 1
                break
            resumption = _word_goes_on(text, at, stop, joins_numbers)
            is_open = resumption > at
            while at < resumption:
                character = widened(text[at])
                if not _is_blank(character):
                    value, length = (value + (character & CODE)) * SCATTER, length + 1
                    some, every = some | character, every & character
                at += 1
        count = _put(words, count, value, length, some, every)
    return count


@helper
def _is_ascii_digit(character: int) -> bool:
    return character & DIGIT != 0 and character & CODE < 128


@helper
def _is_blank(character: int) -> bool:
    return is_code(character, codes.BLANK) or is_code(character, codes.TAB)


@helper
def _word_goes_on(text: Pointer, at: int, stop: int, joins_numbers: bool) -> int:
    """Return where a word goes on after the whitespace or mark at `at`, as in 1,000. If it ends there, return `at`."""
    after = at
    if joins_numbers and _is_ascii_digit(text[at - 1]):
        while after < stop and _is_blank(text[after]):
            after += 1
        mark = text[after]
        if after < stop and (
            is_code(mark, codes.COMMA)
            or is_code(mark, codes.FULL_STOP)
            or is_code(mark, codes.COLON)
            or is_code(mark, codes.SLASH)
        ):
            after += 1
            while after < stop and _is_blank(text[after]):
                after += 1
            return after if after < stop and _is_ascii_digit(text[after]) else at
        after = at
    while after < stop and text[after] & SPACE and not _is_blank(text[after]):
        after += 1
    return after if after < stop and not text[after] & (SPACE | ISOLATED) else at


@helper
def _spaced_words(text: Pointer, at: int, stop: int, elides: bool, words: Pointer) -> int:
    """Cut at whitespace, and then divide whatever is more than letters."""
    count = 0
    while at < stop:
        start, value, some, every = at, 0, 0, -1
        while not text[at] & SPACE:
            character = widened(text[at])
            value, some, every = (value + (character & CODE)) * SCATTER, some | character, every & character
            at += 1
        if at > start and every & (LETTER | DIGIT):
            count = _put(words, count, value, at - start, some, every)
        elif at > start:
            count = _divide(text, start, at, elides, words, count)
        at += 1
    return count


@helper
def _add(text: Pointer, start: int, stop: int, words: Pointer, count: int) -> int:
    value, some, every = 0, 0, -1
    for at in range(start, stop):
        character = widened(text[at])
        value, some, every = (value + (character & CODE)) * SCATTER, some | character, every & character
    return _put(words, count, value, stop - start, some, every) if stop > start else count


@helper
def _divide(text: Pointer, start: int, stop: int, elides: bool, words: Pointer, count: int) -> int:
    """Add the marks that open a stretch, the parts of its middle, and the marks that close it."""
    while start < stop:
        size = _opening_size(text, start, stop)
        if not size:
            break
        count, start = _add(text, start, start + size, words, count), start + size
    whole_start, middle_stop = start, stop
    while middle_stop > start:
        size = _closing_size(text, start, middle_stop)
        if not size:
            break
        middle_stop -= size
    at = stop if _is_address(text, start, middle_stop) else start + 1
    while at < middle_stop:
        size = _joint_size(text, at, middle_stop)
        if size:
            count = _add(text, at, at + size, words, _add(text, start, at, words, count))
            start = at + size
        elif elides and text[at] & QUOTE and text[at - 1] & text[at + 1] & LETTER:
            count, start = _add(text, start, at + 1, words, count), at + 1
        at += max(size, 1)
    count = _add(text, start, middle_stop, words, count)
    first_closing, end = count, stop
    while end > middle_stop:
        size = _closing_size(text, whole_start, end)
        count, end = _add(text, end - size, end, words, count), end - size
    _reverse(words, first_closing, count)
    return count


@helper
def _reverse(words: Pointer, first: int, stop: int) -> None:
    for number in range((stop - first) // 2):
        for field in range(WORD_SIZE):
            left, right = WORD_SIZE * (first + number) + field, WORD_SIZE * (stop - 1 - number) + field
            words[left], words[right] = words[right], words[left]


@helper
def _dots(text: Pointer, at: int, limit: int, step: int) -> int:
    """Return the length of the ellipsis of full stops that runs from `at` toward `limit`, or 0."""
    size = 0
    while at + size * step != limit and is_code(text[at + size * step], codes.FULL_STOP):
        size += 1
    return size if size > 1 else 0


@helper
def _opening_size(text: Pointer, start: int, stop: int) -> int:
    if text[start] & (OPENS | ISOLATED) or (is_code(text[start], codes.PLUS) and not text[start + 1] & DIGIT):
        return 1
    return _dots(text, start, stop, 1)


@helper
def _spelling(text: Pointer, start: int, stop: int) -> int:
    """Return up to seven characters as the lists above hold them, or 0."""
    value = 0
    for at in range(start, stop if stop - start < 8 else start):
        value = value << 8 | (39 if is_code(text[at], codes.CURLY_APOSTROPHE) else min(widened(text[at] & CODE), 255))
    return value


@helper
def _is_listed(spelling: int, listed: np.ndarray) -> bool:
    found = False
    for entry in listed:
        found |= entry == spelling
    return found


@helper
def _closing_size(text: Pointer, start: int, stop: int) -> int:
    """Return the length of the mark, contraction or unit at the end of a stretch, or 0."""
    last, size = text[stop - 1], stop - start
    if last & (CLOSES | ISOLATED):
        return 1
    if size < 2:
        return 0
    before = text[stop - 2]
    if is_code(last, codes.FULL_STOP):
        if is_code(before, codes.FULL_STOP):
            return _dots(text, stop - 1, start - 1, -1)
        if before & UPPER:
            return int(size > 2 and text[stop - 3] & UPPER > 0)
        is_initial = size == 2 and before & LETTER and before & CODE < 128
        return int(not (is_initial or _is_listed(_spelling(text, start, stop - 1), _ABBREVIATIONS)))
    if before & DIGIT and (last & OPENS or is_code(last, codes.PLUS)):
        return 1
    for length in range(1, min(size, 5)):
        ending = _spelling(text, stop - length, stop)
        if text[stop - length - 1] & DIGIT and _is_listed(ending, _UNITS):
            return length
        if (text[stop - length] | before) & QUOTE and _is_listed(ending, _CONTRACTIONS):
            return length
    return 0


@helper
def _is_address(text: Pointer, start: int, stop: int) -> bool:
    """Tell whether a stretch looks like a URL or an e-mail address, which stays whole."""
    has_domain = False
    for at in range(start + 1, stop - 2):
        character = text[at]
        if is_code(character, codes.AT_SIGN) or (
            is_code(character, codes.SLASH) and (has_domain or is_code(text[at - 1], codes.COLON))
        ):
            return True
        has_domain |= is_code(character, codes.FULL_STOP) and text[at + 1] & (LETTER | UPPER) == LETTER
    return False


@helper
def _joint_size(text: Pointer, at: int, stop: int) -> int:
    """Return the length of the mark at `at` if it divides the stretch, as a hyphen between letters does. Else 0."""
    mark, before, after = text[at], text[at - 1], text[at + 1] if at + 1 < stop else 0
    if mark & (LETTER | DIGIT):
        return 0
    if mark & ISOLATED or is_code(mark, codes.ELLIPSIS):
        return 1
    code = mark & CODE
    if code == codes.FULL_STOP:
        ends_sentence = (before & (LETTER | UPPER) == LETTER or before & QUOTE) and after & (UPPER | QUOTE)
        return max(_dots(text, at, stop, 1), int(ends_sentence > 0))
    if before & DIGIT and after & DIGIT:
        return int(_is_listed(code, _OPERATORS))
    if code == codes.HYPHEN and is_code(after, codes.HYPHEN):
        return 2 * int(before & (LETTER | DIGIT) > 0 and at + 2 < stop and text[at + 2] & LETTER > 0)
    if not (after & LETTER and before & (LETTER | DIGIT)):
        return 0
    if code == codes.COMMA:
        return int(before & LETTER > 0)
    return int(_is_listed(code, _JOINTS))
