"""Finding the texts that share a long run of words with a test set.

Texts are compared as their letters and digits alone, without case. So it does not matter whether a mark between two
words was removed, or replaced by a space. An index has one number for each run of the test set: a hash of the run's
first letters, its length, and a hash of the whole. A text is looked up at the start of each of its words.
"""

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.base.machine import SCATTER, Pointer, helper, pointers
from lazydata.text.cleaning.characters import CODE, TABLE_SIZE, categories, code_at
from lazydata.text.unspaced import LETTER, character_kinds

USUAL_WORDS, FEWEST_WORDS = 12, 4
_FEWEST_OTHER_WORDS = 10
_LEAST_WORDS_AND_LETTERS = 18
MOST_RUNS = 1 << 25
_RUN_LETTERS, _FEWEST_LETTERS, _MOST_LETTERS = 28, 12, 255
_IS_WORD, _EXPANDS = 1 << 21, 1 << 22  # The character is a word by itself; it folds to several letters, or to none.
_MOST_PARTS = 4
_POWERS = np.array([pow(SCATTER, size, 2**64) for size in range(_MOST_LETTERS + 1)], np.uint64).view(np.int64)
_LOW_BITS = 32
_CHECK_BITS = 24

Tables = tuple[NDArray[np.int32], NDArray[np.int32]]


@cache
def _folding() -> Tables:
    """Return what each character folds to, or 0 if it is no letter or digit, and the rows of those that expand."""
    kinds = categories()
    is_kept = np.isin(kinds.astype("U1"), ["L", "M", "N"])
    # The vowel points of Arabic and Hebrew come in any order, or not at all. Turkish İ folds to i and a dot.
    is_silent = np.zeros(TABLE_SIZE, np.bool_)
    is_silent[[0x307, *(code for code in range(0x591, 0x6EE) if unicodedata.combining(chr(code)))]] = True
    folded, expansions = np.where(is_kept, np.arange(TABLE_SIZE), 0).astype(np.int32), list[list[int]]()
    is_spelled = (is_kept & ~is_silent).tolist()
    for code in np.flatnonzero(is_kept | (kinds == "So")).tolist():
        if (text := unicodedata.normalize("NFKD", chr(code)).upper().casefold()) != chr(code) or is_silent[code]:
            letters = (min(ord(letter), TABLE_SIZE - 1) for letter in text)
            parts = [letter for letter in letters if is_spelled[letter]][:_MOST_PARTS]
            expands = len(parts) > 1 or is_silent[code]
            folded[code] = _EXPANDS | len(expansions) if expands else sum(parts)
            expansions += [parts + [0] * (_MOST_PARTS - len(parts))] * int(expands)
    folded[(character_kinds()[:TABLE_SIZE] == LETTER) & (folded > 0)] |= _IS_WORD
    return folded, np.array(expansions, np.int32).ravel()


def _room_for(offsets: Offsets) -> Offsets:
    """Reserve room for the hashes of the longest text's letters, and for the places of its words."""
    return np.empty((2, 2 * int(np.diff(offsets).max(initial=0)) + 2), np.int64)


class Index(NamedTuple):
    runs: NDArray[np.int64]
    """The numbers of the runs, sorted."""
    sieve: NDArray[np.int64]
    """Two bits are set for the first letters of each run, which rules out nearly all words of a text."""
    has_short_runs: bool

    @classmethod
    def of(cls, runs: Iterable[NDArray[np.int64]]) -> "Index":
        """Return the index of what `runs_of` gave for the parts of a test set."""
        parts, count = [np.empty(0, np.int64)], 0
        for part in runs:
            parts.append(np.unique(part))
            if (count := count + len(parts[-1])) > MOST_RUNS:
                raise LazyDataError(
                    f"the rows to exclude have over {MOST_RUNS:,} runs of words, which is too many for a test set; "
                    "choose their columns with ld.source(..., columns=[...])"
                )
        found = np.unique(np.concatenate(parts))
        sieve = np.zeros(1 << max(len(found).bit_length() - 1, 10), np.int64)
        _fill_sieve(found, sieve)
        return cls(found, sieve, bool((found >> _CHECK_BITS & _MOST_LETTERS < _RUN_LETTERS).any()))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.runs.astype("<i8").tobytes())

    def matches(self, texts: pa.Array) -> NDArray[np.int64]:
        """Return for each text the number of words before the first run that it shares with the test set, or -1."""
        data, offsets = utf8(texts)
        return _first_matches(data, offsets, _folding(), _room_for(offsets), *self)


def runs_of(texts: pa.Array, words: int, is_main: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the numbers of the runs in texts of a test set, and whether each text has one.

    A text of a few words counts only if it is a question, or `is_main` in its row. Otherwise it may be an answer such
    as "the 1960s and 1970s", which any text may have.
    """
    is_question = pc.match_substring_regex(texts, r"[?？؟]\W*$").fill_null(False).to_numpy(zero_copy_only=False)
    fewest = np.where(is_main | is_question, FEWEST_WORDS, _FEWEST_OTHER_WORDS)
    data, offsets = utf8(texts)
    runs, counts = _runs(data, offsets, _folding(), _room_for(offsets), words, fewest, np.empty(len(data), np.int64))
    return runs, counts > 0


def text_from_word(text: str, word: int) -> str:
    """Return a text from its word with this number on, as `Index.matches` counts words."""
    folded = _folding()[0].take(np.frombuffer(text.encode("utf-32-le"), np.int32), mode="clip")
    before = np.append(0, folded[:-1])
    starts = np.flatnonzero((folded != 0) & ((before == 0) | ((before | folded) & _IS_WORD != 0)))
    return text[starts[word] :]


@helper
def _read(data: Pointer, at: int, stop: int, tables: tuple[Pointer, Pointer], hashes: Pointer, starts: Pointer) -> int:
    """Write the hash of the first `n` letters to `hashes[n]`, and the letter at which each word starts to `starts`.

    Returns the number of words. One more start follows theirs, which is the number of letters.
    """
    folding, expansions = tables
    letters = count = value = hashes[0] = 0
    is_at_edge = True
    while at < stop:
        code, at = code_at(data, at, stop)
        folded = folding[min(code, TABLE_SIZE - 1)]
        starts[count] = letters
        count += (folded != 0) & (is_at_edge | (folded & _IS_WORD != 0))
        is_between = folded == 0
        is_at_edge = is_between | (folded & _IS_WORD != 0)
        if folded & _EXPANDS:
            for place in range(_MOST_PARTS):
                part = expansions[_MOST_PARTS * (folded & CODE) + place]
                if part:
                    value, letters = value * SCATTER + part, letters + 1
                    hashes[letters] = value
        else:
            following = value * SCATTER + (code if code >= TABLE_SIZE else folded & CODE)
            hashes[letters + 1] = following
            value, letters = value if is_between else following, letters + (not is_between)
    starts[count] = letters
    return count


@helper
def _hash(hashes: Pointer, start: int, size: int) -> int:
    value = hashes[start + size] - hashes[start] * _POWERS[size]
    return (value ^ value >> 32 & 0xFFFFFFFF) * SCATTER


@helper
def _beginning(hashes: Pointer, start: int, size: int) -> int:
    """Return the high half of the number of a run that has `size` letters."""
    return _hash(hashes, start, _RUN_LETTERS if size >= _RUN_LETTERS else _FEWEST_LETTERS) >> _LOW_BITS << _LOW_BITS


@helper
def _number(hashes: Pointer, start: int, size: int) -> int:
    check = _hash(hashes, start, size) >> 8 & (1 << _CHECK_BITS) - 1
    return _beginning(hashes, start, size) | size << _CHECK_BITS | check


@helper
def _sieve_bits(number: int, size: int) -> tuple[int, int]:
    """Return the word of a sieve of `size` words, and the bits in it, for a run's first letters."""
    high = number >> _LOW_BITS
    mixed = high * SCATTER
    return high & size - 1, 1 << (mixed >> 58 & 63) | 1 << (mixed >> 52 & 63)


@kernel
def _fill_sieve(runs: NDArray[np.int64], sieve: NDArray[np.int64]) -> None:
    for number in runs:
        word, bits = _sieve_bits(number, len(sieve))
        sieve[word] |= bits


@kernel
def _runs(
    data: NDArray[np.uint8],
    offsets: Offsets,
    tables: Tables,
    room: Offsets,
    words: int,
    fewest: Offsets,
    runs: NDArray[np.int64],
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A run has `words` words, or more if those have few letters. A text that is shorter is a run as a whole."""
    (source, hashes, starts), folding = pointers((data, room[0], room[1])), pointers(tables)
    counts, total = np.zeros(len(offsets) - 1, np.int64), 0
    for row in range(len(counts)):
        count, last = _read(source, offsets[row], offsets[row + 1], folding, hashes, starts), 0
        for first in range(count):
            last = max(last, first + words)
            while last <= count and starts[last] - starts[first] < _RUN_LETTERS:
                last += 1
            is_whole = first == 0 and count >= fewest[row] and starts[count] >= _FEWEST_LETTERS
            is_whole &= count + starts[count] >= _LEAST_WORDS_AND_LETTERS
            if last > count and not is_whole:
                break
            runs[total] = _number(hashes, starts[first], min(starts[min(last, count)] - starts[first], _MOST_LETTERS))
            total, counts[row] = total + 1, counts[row] + 1
    return runs[:total].copy(), counts


@helper
def _has_run(runs: NDArray[np.int64], beginning: int, hashes: Pointer, starts: Pointer, word: int, most: int) -> bool:
    """Tell whether any of the runs with this `beginning` stands at a word, with up to `most` letters.

    A short one must also end where a word does.
    """
    start, last = starts[word], word
    at = np.searchsorted(runs, beginning)
    while at < len(runs) and runs[at] >> _LOW_BITS == beginning >> _LOW_BITS:
        size = runs[at] >> _CHECK_BITS & _MOST_LETTERS
        if size > most:
            break
        number = _number(hashes, start, size)
        place = np.searchsorted(runs, number)
        while starts[last] < start + size:
            last += 1
        if place < len(runs) and runs[place] == number and (size >= _RUN_LETTERS or starts[last] == start + size):
            return True
        at = np.searchsorted(runs, runs[at] | (1 << _CHECK_BITS) - 1, "right")
    return False


@kernel
def _first_matches(
    data: NDArray[np.uint8],
    offsets: Offsets,
    tables: Tables,
    room: Offsets,
    runs: NDArray[np.int64],
    sieve: NDArray[np.int64],
    has_short_runs: bool,
) -> NDArray[np.int64]:
    (source, hashes, starts, sieved), folding = pointers((data, room[0], room[1], sieve)), pointers(tables)
    found = np.full(len(offsets) - 1, -1)
    for row in range(len(found)):
        count = _read(source, offsets[row], offsets[row + 1], folding, hashes, starts)
        for size in _RUN_LETTERS, _FEWEST_LETTERS:
            for word in range(count if size == _RUN_LETTERS or has_short_runs else 0):
                start, left = starts[word], starts[count] - starts[word]
                if left < size or 0 <= found[row] <= word:
                    break
                beginning = _beginning(hashes, start, size)
                place, bits = _sieve_bits(beginning, len(sieve))
                if sieved[place] & bits == bits and _has_run(runs, beginning, hashes, starts, word, left):
                    found[row] = word
    return found
