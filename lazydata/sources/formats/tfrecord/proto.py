"""Kernels for the protobuf encoding of `tf.Example`. Those that read trust no byte, and stay inside their spans."""

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.jit import kernel
from lazydata.sources.formats.tfrecord.framing import FOOTER_BYTES, HEADER_BYTES, Bytes, load32

NO_KIND, BYTES, FLOAT, INT64 = range(4)  # The fields of a `Feature`.
# An entry is one feature of one record. START and STOP enclose its list message.
RECORD, KIND, START, STOP, NAME_START, NAME_STOP = range(6)
Entries = NDArray[np.int32]

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_BAD = -1


@kernel
def _varint(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Return a number and the place after it, which is `_BAD` if the number is cut off or too long."""
    value = shift = 0
    byte = 128
    while byte >= 128 and at < stop and shift < 70:
        byte = int(np.int64(data[np.uint64(at)]))
        at += 1
        value |= (byte & 127) << shift
        shift += 7
    return value, at if byte < 128 else _BAD


@kernel
def _field(data: Bytes, at: int, stop: int) -> tuple[int, int, int, int]:
    """Return the number, the wire type and the span of the value of the field at `at`.

    The number is `_BAD` on a fault.
    """
    tag, start = _varint(data, at, stop)
    wire, end = tag & 7, _BAD
    if start != _BAD and tag >= 8:
        if wire == _DELIMITED:
            length, start = _varint(data, start, stop)
            if start != _BAD and 0 <= length <= stop - start:
                end = start + length
        elif wire == _VARINT:
            end = _varint(data, start, stop)[1]
        elif wire in (_FIXED32, _FIXED64):
            end = start + (4 if wire == _FIXED32 else 8)
    if end == _BAD or end > stop:
        return _BAD, wire, stop, stop
    return tag >> 3, wire, start, end


@kernel
def _entry(data: Bytes, at: int, stop: int) -> tuple[int, int, int, int, int]:
    """Return the fields of an entry from KIND on. The kind is `_BAD` on a fault, which a second list is too."""
    kind, list_start, list_stop, name_start, name_stop = NO_KIND, 0, 0, 0, 0
    while at < stop:
        number, wire, start, at = _field(data, at, stop)
        if number == _BAD or (number <= 2 and wire != _DELIMITED):
            return _BAD, 0, 0, 0, 0
        if number == 1:
            name_start, name_stop = start, at
        while number == 2 and start < at:
            inner, wire, inner_start, start = _field(data, start, at)
            if inner <= INT64:
                if inner == _BAD or wire != _DELIMITED or kind != NO_KIND:
                    return _BAD, 0, 0, 0, 0
                kind, list_start, list_stop = inner, inner_start, start
    return kind, list_start, list_stop, name_start, name_stop


@kernel
def find_entries(data: Bytes, bounds: Offsets, entries: Entries) -> tuple[int, int]:
    """Fill `entries` as far as it reaches. Returns how many there are, and the first malformed record or -1."""
    count = 0
    for record in range(len(bounds) - 1):
        at, stop = bounds[record] + HEADER_BYTES, bounds[record + 1] - FOOTER_BYTES
        while at < stop:
            number, wire, start, at = _field(data, at, stop)
            if number == _BAD or (number == 1 and wire != _DELIMITED):
                return count, record
            while number == 1 and start < at:
                inner, wire, entry_start, start = _field(data, start, at)
                if inner > 1:
                    continue
                entry = _entry(data, entry_start, start)
                if inner == _BAD or wire != _DELIMITED or entry[0] == _BAD:
                    return count, record
                if count < len(entries):
                    entries[count, RECORD] = record
                    for index in range(5):
                        entries[count, KIND + index] = entry[index]
                count += 1
    return count, -1


@kernel
def _copy(source: Bytes, start: int, stop: int, target: Bytes, at: int) -> int:
    for byte in range(stop - start):
        target[np.uint64(at + byte)] = source[np.uint64(start + byte)]
    return at + stop - start


@kernel
def entry_names(data: Bytes, entries: Entries) -> tuple[Bytes, Offsets]:
    """Return the names of the entries end to end, and their offsets."""
    offsets = np.zeros(len(entries) + 1, np.int64)
    names = np.empty(len(data), np.uint8)
    for index in range(len(entries)):
        offsets[index + 1] = _copy(data, entries[index, NAME_START], entries[index, NAME_STOP], names, offsets[index])
    return names, offsets


@kernel
def by_record(entries: Entries, chosen: NDArray[np.intp], records: int) -> Entries:
    """Return one of the `chosen` entries for each record: the last, as in protobuf, or else an empty one."""
    spread = np.zeros((records, entries.shape[1]), np.int32)
    for index in chosen:
        for part in range(entries.shape[1]):
            spread[entries[index, RECORD], part] = entries[index, part]
    return spread


@kernel
def _unpack(data: Bytes, at: int, stop: int, values: NDArray[np.int64], count: int) -> int:
    """Append packed varints to `values`, which has one place to spare. Returns the new count, or `_BAD`."""
    value = shift = longest = 0
    while at < stop:
        word = load32(data, at) | load32(data, at + 4) << 32 if at + 8 <= stop else -1
        if shift == 0 and word & ~0x7F7F7F7F7F7F7F7F == 0:  # Masks and padding are long stretches of small numbers.
            for index in range(8):
                values[np.uint64(count + index)] = (word >> 8 * index) & 127
            count += 8
        else:
            # The lengths of token ids follow no pattern, so a branch on them would often be mispredicted.
            for index in range(at, min(at + 8, stop)):
                byte = int(np.int64(data[np.uint64(index)]))
                value |= (byte & 127) << (shift & 63)
                values[np.uint64(count)] = value
                unfinished = -(byte >> 7)
                count += 1 + unfinished
                value &= unfinished
                shift = (shift + 7) & unfinished
                longest = max(longest, shift)
        at += 8
    return count if shift == 0 and longest < 70 else _BAD


# The three decoders of lists take one entry for each record. They fill `values`, write where each list ends to
# `offsets[1:]`, and return the first malformed record or -1. `values` has one more place than the lists have bytes.


@kernel
def read_ints(data: Bytes, entries: Entries, offsets: NDArray[np.int32], values: NDArray[np.int64]) -> int:
    count = 0
    for record in range(len(entries)):
        at, stop = entries[record, START], entries[record, STOP]
        while at < stop:
            number, wire, start, at = _field(data, at, stop)
            if number > 1:
                continue
            if number == _BAD or wire not in (_DELIMITED, _VARINT):
                return record
            count = _unpack(data, start, at, values, count)
            if count == _BAD:
                return record
        offsets[record + 1] = count
    return -1


@kernel
def read_floats(data: Bytes, entries: Entries, offsets: NDArray[np.int32], values: Bytes) -> int:
    filled = 0
    for record in range(len(entries)):
        at, stop = entries[record, START], entries[record, STOP]
        while at < stop:
            number, wire, start, at = _field(data, at, stop)
            if number > 1:
                continue
            if number == _BAD or wire not in (_DELIMITED, _FIXED32) or (at - start) % 4:
                return record
            filled = _copy(data, start, at, values, filled)
        offsets[record + 1] = filled // 4
    return -1


@kernel
def read_bytes(
    data: Bytes, entries: Entries, offsets: NDArray[np.int32], values: Bytes, ends: NDArray[np.int32]
) -> int:
    """Decode a list of bytes for each record, and return the first malformed record or -1.

    `ends` gets the offsets into `values`, and needs a place for every two bytes, and one more.
    """
    ends[0] = count = 0
    for record in range(len(entries)):
        at, stop = entries[record, START], entries[record, STOP]
        while at < stop:
            number, wire, start, at = _field(data, at, stop)
            if number > 1:
                continue
            if number == _BAD or wire != _DELIMITED:
                return record
            ends[count + 1] = _copy(data, start, at, values, ends[count])
            count += 1
        offsets[record + 1] = count
    return -1


@kernel
def _put_varint(target: Bytes, at: int, value: int) -> int:
    while not 0 <= value < 128:
        target[at] = value & 127 | 128
        value = (value >> 7) & ((1 << 57) - 1)  # A negative number is written as its unsigned twin.
        at += 1
    target[at] = value
    return at + 1


@kernel
def pack_ints(values: NDArray[np.int64], offsets: Offsets) -> tuple[Bytes, Offsets]:
    """Return each list as packed varints."""
    packed = np.empty(10 * len(values), np.uint8)
    ends = np.zeros(len(offsets), np.int64)
    at = 0
    for row in range(len(offsets) - 1):
        for index in range(offsets[row], offsets[row + 1]):
            at = _put_varint(packed, at, values[index])
        ends[row + 1] = at
    return packed[:at], ends


@kernel
def delimit(data: Bytes, offsets: Offsets, number: int, prefix: Bytes) -> tuple[Bytes, Offsets]:
    """Return each string of `data` as `prefix`, then the string as field `number` of a message."""
    fields = np.empty(len(data) + (len(offsets) - 1) * (len(prefix) + 11), np.uint8)
    ends = np.zeros(len(offsets), np.int64)
    at = 0
    for string in range(len(offsets) - 1):
        at = _copy(prefix, 0, len(prefix), fields, at)
        fields[at] = number << 3 | _DELIMITED
        at = _put_varint(fields, at + 1, offsets[string + 1] - offsets[string])
        ends[string + 1] = at = _copy(data, offsets[string], offsets[string + 1], fields, at)
    return fields[:at], ends
