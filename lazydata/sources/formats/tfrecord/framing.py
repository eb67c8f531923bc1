"""Kernels for the frame around each record: its length, the length's checksum, the payload and its checksum."""

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.jit import kernel

Bytes = NDArray[np.uint8]
HEADER_BYTES, FOOTER_BYTES = 12, 4
MAX_RECORD_BYTES = 256 << 20


def _crc_tables() -> NDArray[np.uint32]:
    """Return tables whose row `k` holds the CRC-32C remainder of each byte followed by `k` zero bytes."""
    tables = np.empty((8, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for row in tables:
        for _ in range(8):
            remainders = (remainders >> 1) ^ ((remainders & 1) * np.uint32(0x82F63B78))
        row[:] = remainders
    return tables


_TABLES = _crc_tables()


@kernel
def load32(data: Bytes, at: int) -> int:
    # Unsigned indices need no check for negative ones, which lets the compiler merge the four loads.
    return int(
        np.int64(data[np.uint64(at)])
        | np.int64(data[np.uint64(at + 1)]) << 8
        | np.int64(data[np.uint64(at + 2)]) << 16
        | np.int64(data[np.uint64(at + 3)]) << 24
    )


@kernel
def _store32(data: Bytes, at: int, value: int) -> None:
    for byte in range(4):
        data[at + byte] = (value >> 8 * byte) & 255


@kernel
def masked_crc(data: Bytes, at: int, stop: int) -> int:
    """Return the CRC-32C of `data[at:stop]`, eight bytes at a time, rotated and offset as the format demands."""
    crc = 0xFFFFFFFF
    while at + 8 <= stop:
        low, high = crc ^ load32(data, at), load32(data, at + 4)
        crc = (
            (_TABLES[3, high & 255] ^ _TABLES[2, (high >> 8) & 255])
            ^ (_TABLES[1, (high >> 16) & 255] ^ _TABLES[0, (high >> 24) & 255])
            ^ (_TABLES[7, low & 255] ^ _TABLES[6, (low >> 8) & 255])
            ^ (_TABLES[5, (low >> 16) & 255] ^ _TABLES[4, (low >> 24) & 255])
        ) & 0xFFFFFFFF
        at += 8
    for tail in range(at, stop):
        crc = (crc >> 8) ^ _TABLES[0, (crc ^ data[tail]) & 255]
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@kernel
def is_header(data: Bytes, at: int) -> bool:
    return at + HEADER_BYTES <= len(data) and masked_crc(data, at, at + 8) == load32(data, at + 8)


@kernel
def _is_usable_header(data: Bytes, at: int) -> bool:
    return (
        at + HEADER_BYTES <= len(data)
        and load32(data, at + 4) == 0
        and load32(data, at) <= MAX_RECORD_BYTES
        and is_header(data, at)
    )


@kernel
def find_header(data: Bytes) -> int:
    """Return the first place that looks like the start of a record, or -1."""
    for at in range(len(data) - HEADER_BYTES + 1):
        if _is_usable_header(data, at):
            return at
    return -1


@kernel
def record_bounds(data: Bytes, stop: int) -> Offsets:
    """Return the starts of the unbroken run of whole records with sound headers from 0 to `stop`, and its end."""
    bounds = np.empty(len(data) // (HEADER_BYTES + FOOTER_BYTES) + 1, np.int64)
    bounds[0] = count = at = 0
    while at < stop and _is_usable_header(data, at):
        at += HEADER_BYTES + load32(data, at) + FOOTER_BYTES
        if at > len(data):
            break
        count += 1
        bounds[count] = at
    return bounds[: count + 1].copy()


@kernel
def first_damaged(data: Bytes, bounds: Offsets) -> int:
    """Return the first record whose payload does not match its checksum, or -1."""
    for record in range(len(bounds) - 1):
        footer = bounds[record + 1] - FOOTER_BYTES
        if masked_crc(data, bounds[record] + HEADER_BYTES, footer) != load32(data, footer):
            return record
    return -1


@kernel
def frame(payloads: Bytes, offsets: Offsets) -> Bytes:
    """Return the payloads, of at most `MAX_RECORD_BYTES` each, as the bytes of a file."""
    framed = np.zeros(len(payloads) + (len(offsets) - 1) * (HEADER_BYTES + FOOTER_BYTES), np.uint8)
    at = 0
    for record in range(len(offsets) - 1):
        start, stop = offsets[record], offsets[record + 1]
        _store32(framed, at, stop - start)
        _store32(framed, at + 8, masked_crc(framed, at, at + 8))
        at += HEADER_BYTES
        for byte in range(stop - start):
            framed[np.uint64(at + byte)] = payloads[np.uint64(start + byte)]
        at += stop - start
        _store32(framed, at, masked_crc(payloads, start, stop))
        at += FOOTER_BYTES
    return framed
