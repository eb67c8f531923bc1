"""Compact bytes for arrays of integers, such as token ids. Neither direction needs a kernel.

A frame is a sequence of values and a checksum. A `Reader` must ask for the values in the order that a `Writer` had.
"""

import zlib
from enum import IntEnum

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

MOST_GROWTH = 256
"""A frame's values take at most this many times its size. A writer pads a frame that would be smaller."""

_LEVEL = 1  # Higher levels of zstd are slower, and gain little on token ids.
_LEAST_COMPRESSED = 40  # Fewer bytes do not make up for zstd's header.
_LEAST_CODED = 64  # Fewer integers are not worth examining.
_LEAST_MEAN_RUN = 6
_SAMPLE = 1 << 14  # The integers that are counted to find the frequent ones.
_MOST_TABLE_BYTES = 1 << 21
_LEAST_TABLED = 2000  # For fewer integers of two bytes, a table of the frequent ones costs more than it saves.
_RARE = 255
_CHECKSUM_BYTES = 4


class _Coding(IntEnum):
    PLANES = 0
    """The least value; then of each value's excess over it all first bytes, all second bytes, and so on."""
    RUNS = 1
    """The value and the length of each run of equal values."""
    FREQUENT = 2
    """A table of frequent values; a byte for each value, its place in the table or `_RARE`; the rare values."""
    BITS = 3
    """The lowest bits, eight to a byte; then the runs of the other bits."""


class Writer:
    """Collects the values of one frame."""

    def __init__(self) -> None:
        self._frame = bytearray()
        self._decoded_bytes = 0
        self._zstd = pa.Codec("zstd", _LEVEL)

    def number(self, number: int) -> None:
        """Write a number in [0, 2**64), with seven bits to a byte."""
        while number > 127:
            self._frame.append(number & 127 | 128)
            number >>= 7
        self._frame.append(number)

    def blob(self, content: bytes | pa.Buffer) -> None:
        """Write bytes, and their size."""
        self.allow(len(content))
        self.number(len(content))
        self._bytes(np.frombuffer(content, np.uint8))

    def integers(self, values: np.ndarray) -> None:
        """Write a flat array of integers. The reader must know its length and type."""
        self.allow(values.nbytes)
        if len(values) < _LEAST_CODED:
            self.number(_Coding.PLANES)
            self._planes(values)
        elif (starts := _run_starts(values)) is not None:
            self.number(_Coding.RUNS)
            self._runs(values, starts)
        elif values.dtype == np.uint8 and (starts := _run_starts(upper := values & 254)) is not None:
            self.number(_Coding.BITS)
            self._bytes(np.packbits(values & 1))
            self._runs(upper, starts)
        elif _suits_a_table(values):
            self.number(_Coding.FREQUENT)
            self._frequent(values)
        else:
            self.number(_Coding.PLANES)
            self._planes(values)

    def allow(self, size: int) -> None:
        """Let the reader `reserve` this many more bytes."""
        self._decoded_bytes += size

    def finish(self) -> pa.Buffer:
        """Return the frame."""
        self._frame += bytes(max(0, self._decoded_bytes // MOST_GROWTH + 1 - len(self._frame)))
        self._frame += zlib.crc32(self._frame).to_bytes(_CHECKSUM_BYTES, "little")
        return pa.py_buffer(self._frame)

    def _bytes(self, content: np.ndarray) -> None:
        if len(content) >= _LEAST_COMPRESSED:
            compressed = self._zstd.compress(content, asbytes=True)
            is_smaller = len(compressed) < len(content)
            self.number(len(compressed) * is_smaller)
            if is_smaller:
                self._frame += compressed
                return
        self._frame += content.data

    def _planes(self, values: np.ndarray) -> None:
        if not len(values):
            return
        least, unsigned = values.min(), _unsigned(values.dtype)
        width = ((int(values.max()) - int(least)).bit_length() + 7) // 8
        self.number(int(least) % (1 << 8 * values.itemsize))
        self.number(width)
        excess = (values - least).view(unsigned)
        for plane in range(width):
            self._bytes((excess >> 8 * plane if plane else excess).astype(np.uint8))

    def _runs(self, values: np.ndarray, starts: np.ndarray) -> None:
        self.number(len(starts))
        self._planes(values[starts])
        self._planes(np.diff(starts, append=len(values)))

    def _frequent(self, values: np.ndarray) -> None:
        table = _frequent_values(values)
        places = np.full(int(values.max()) + 1, _RARE, np.uint8)
        places[table] = np.arange(len(table))
        codes = places.take(values.astype(np.intp))
        self.number(len(table))
        self._planes(np.diff(table, prepend=table.dtype.type(0)))
        self._bytes(codes)
        self._planes(values.take(np.flatnonzero(codes == _RARE)))


class Reader:
    """Gives the values of one frame. Damage raises `ValueError`, or an error of Arrow's."""

    def __init__(self, frame: pa.Buffer) -> None:
        content = memoryview(frame).cast("B")
        self._rest, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        require(checksum == zlib.crc32(self._rest).to_bytes(_CHECKSUM_BYTES, "little"))
        self._room = MOST_GROWTH * len(self._rest)
        self._zstd = pa.Codec("zstd")

    def number(self) -> int:
        number = 0
        for place, byte in enumerate(self._rest[:10]):
            number |= (byte & 127) << 7 * place
            if byte < 128:
                self._rest = self._rest[place + 1 :]
                return number
        raise ValueError("damaged")

    def blob(self) -> bytes:
        self.reserve(size := self.number())
        return self._bytes(size).tobytes()

    def integers(self, count: int, kind: DTypeLike) -> np.ndarray:
        """Return a new array of `count` integers."""
        kind = np.dtype(kind)
        self.reserve(count * kind.itemsize)
        match _Coding(self.number()):
            case _Coding.PLANES:
                return self._planes(count, kind)
            case _Coding.RUNS:
                return self._runs(count, kind)
            case _Coding.FREQUENT:
                return self._frequent(count, kind)
            case _Coding.BITS:
                require(kind == np.uint8)
                lowest = np.unpackbits(self._bytes((count + 7) // 8), count=count)
                return self._runs(count, kind) | lowest

    def reserve(self, size: int) -> None:
        """Refuse the frame unless it may give `size` more bytes. Call it before making an array of what was read."""
        require(0 <= size <= self._room)
        self._room -= size

    def _bytes(self, size: int) -> np.ndarray:
        compressed_size = self.number() if size >= _LEAST_COMPRESSED else 0
        require((stored_size := compressed_size or size) <= len(self._rest))
        stored, self._rest = self._rest[:stored_size], self._rest[stored_size:]
        return np.frombuffer(self._zstd.decompress(stored, size) if compressed_size else stored, np.uint8)

    def _planes(self, count: int, kind: np.dtype) -> np.ndarray:
        if not count:
            return np.empty(0, kind)
        least, width, unsigned = self.number(), self.number(), _unsigned(kind)
        require(width <= kind.itemsize and least < 1 << 8 * kind.itemsize)
        values = np.full(count, least, unsigned)
        for plane in range(width):
            values += self._bytes(count).astype(unsigned) << 8 * plane if plane else self._bytes(count)
        return values.view(kind)

    def _runs(self, count: int, kind: np.dtype) -> np.ndarray:
        require((runs := self.number()) <= count // _LEAST_MEAN_RUN)
        values, lengths = self._planes(runs, kind), self._planes(runs, np.dtype(np.int64))
        require(offsets_of(lengths)[-1] == count)
        return values.repeat(lengths)

    def _frequent(self, count: int, kind: np.dtype) -> np.ndarray:
        require((size := self.number()) <= _RARE)
        table = np.zeros(_RARE + 1, kind)
        table[:size] = self._planes(size, kind).cumsum(dtype=kind)
        codes = self._bytes(count)
        values, rare = table.take(codes), np.flatnonzero(codes == _RARE)
        values[rare] = self._planes(len(rare), kind)
        return values


def require(is_sound: bool | np.bool_) -> None:
    """Refuse a frame that fails a check."""
    if not is_sound:
        raise ValueError("damaged")


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the offsets from 0 of stretches of `lengths`, which came from a frame and may be negative or overflow."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    require(lengths.min(initial=0) >= 0 and offsets.min() >= 0)
    return offsets


def _unsigned(kind: np.dtype) -> np.dtype:
    return np.dtype(f"u{kind.itemsize}")


def _run_starts(values: np.ndarray) -> np.ndarray | None:
    """Return where each run of equal values starts, or None if the runs are too short to be of use."""
    is_start = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return np.flatnonzero(is_start) if np.count_nonzero(is_start) <= len(values) // _LEAST_MEAN_RUN else None


def _suits_a_table(values: np.ndarray) -> bool:
    """Return whether `values` can index a table, and are wide and many enough for codes of one byte to pay."""
    least_maximum = 1 << 8 if len(values) >= _LEAST_TABLED else 1 << 16
    return least_maximum <= int(values.max()) < _MOST_TABLE_BYTES and values.min() >= 0


def _frequent_values(values: np.ndarray) -> np.ndarray:
    """Return in ascending order the values that get a code of one byte: the most frequent of those that repeat."""
    sample = values[:: len(values) // _SAMPLE + 1].astype(np.int32)  # Most processors sort this type fastest.
    distinct, counts = np.unique(sample, return_counts=True)
    distinct, counts = distinct[counts > 1], counts[counts > 1]
    return np.sort(distinct[np.argsort(-counts, kind="stable")[:_RARE]]).astype(values.dtype)
