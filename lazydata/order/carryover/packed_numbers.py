"""Lists of whole numbers as a short text. States hold such texts, so the code can never change.

The lists of a remainder are gaps between random choices, for which Rice's code takes hardly more than their entropy.
Unlike zlib it needs no tables, which would outweigh the few rows that one of many sources has in a window.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

_MOST_NUMBERS = 1 << 25  # A few bits can stand for any number of zeros, and a peer may send any text.


def packed(lists: Iterable[Sequence[int]]) -> str:
    """Return the text for lists of numbers that are not negative."""
    bits = "1" + "".join(map(_list_bits, lists))
    return base64.b85encode(int(bits, 2).to_bytes(-(-len(bits) // 8), "big")).decode()


def unpacked(text: str) -> Iterator[list[int]]:
    """Yield the lists in a text. If it is damaged, that may raise ValueError."""
    reader = _BitReader(f"{int.from_bytes(base64.b85decode(text), 'big'):b}"[1:])
    while not reader.is_at_end:
        yield reader.numbers()


def gaps_between(ascending: Iterable[int]) -> list[int]:
    """Return how many numbers are left out before each of some distinct ones, from 0 on."""
    return [after - before - 1 for before, after in pairwise((-1, *ascending))]


def from_gaps(gaps: Iterable[int]) -> list[int]:
    """Undo `gaps_between`."""
    return [number - 1 for number in accumulate(gap + 1 for gap in gaps)]


def _list_bits(numbers: Sequence[int]) -> str:
    """Give all the numbers, or only those that are not 0 with their places, whichever is shorter."""
    places = [place for place, number in enumerate(numbers) if number]
    sparse = _rice(gaps_between(places)) + _rice([numbers[place] - 1 for place in places])
    return _gamma(len(numbers)) + min("0" + _rice(numbers), "1" + _gamma(len(places)) + sparse, key=len)


def _gamma(number: int) -> str:
    digits = f"{number + 1:b}"
    return "0" * (len(digits) - 1) + digits


def _rice(numbers: Sequence[int]) -> str:
    """Give the low bits of each number as they are, after as many zeros as its high bits count."""
    if not numbers:
        return ""
    widths = range((sum(numbers) // len(numbers)).bit_length() + 1)[-3:]
    width = min(widths, key=lambda width: sum(number >> width for number in numbers) + width * len(numbers))
    top = 1 << width
    return _gamma(width) + "".join(["0" * (number >> width) + f"{number % top | top:b}" for number in numbers])


class _BitReader:
    def __init__(self, bits: str) -> None:
        self._bits, self._at, self._room = bits, 0, _MOST_NUMBERS

    @property
    def is_at_end(self) -> bool:
        return self._at >= len(self._bits)

    def numbers(self) -> list[int]:
        count = self._gamma()
        self._room -= count
        if self._room < 0:
            raise ValueError("it has too many numbers")
        if not self._number(1):
            return self._rice(count)
        places = from_gaps(self._rice(self._gamma()))
        if places and places[-1] >= count:
            raise ValueError("a place lies outside its list")
        numbers = [0] * count
        for place, number in zip(places, self._rice(len(places)), strict=True):
            numbers[place] = number + 1
        return numbers

    def _gamma(self) -> int:
        width = self._zeros()
        return (self._number(width) | 1 << width) - 1

    def _rice(self, count: int) -> list[int]:
        if (width := self._gamma() if count else 0) > 64:
            raise ValueError("its numbers are too long")
        return [self._zeros() << width | self._number(width) for _ in range(count)]

    def _zeros(self) -> int:
        """Pass the next 1, and return the number of zeros before it."""
        start, self._at = self._at, self._bits.index("1", self._at) + 1
        return self._at - start - 1

    def _number(self, width: int) -> int:
        start, self._at = self._at, self._at + width
        if self._at > len(self._bits):
            raise ValueError("it ends in a number")
        return int(self._bits[start : self._at] or "0", 2)
