"""Checks UTF-8. Arrow's own check is nearly as slow as decoding Parquet when the text is not ASCII."""

import numpy as np
import pyarrow as pa

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, find64, helper, pointers, reach64


def is_utf8(texts: pa.Array) -> bool:
    """Return whether every text of a `large_string` array is well formed."""
    if texts.null_count:  # Without its validity bitmap, the array is not copied to fill in nulls.
        buffers = [None, *texts.buffers()[1:]]
        texts = pa.Array.from_buffers(texts.type, len(texts), buffers, offset=texts.offset)
    return _all_well_formed(*utf8(texts), np.zeros(65, np.uint8))


@kernel
def _all_well_formed(data: np.ndarray, offsets: Offsets, tail: np.ndarray) -> bool:
    """Return whether each text between `offsets` is UTF-8.

    `tail` is 65 zeros. The end is copied there, so that wide loads stay in bounds and a cut character shows.
    """
    text, rest = pointers((data, tail))
    whole = max(len(data) - 1, 0) // 64 * 64
    for at in range(whole, len(data)):
        rest[at - whole] = text[at]
    faults = owed = 0
    for block in range(0, whole, 64):
        fault, owed = _check(text, block, owed)
        faults |= fault
    fault, owed = _check(rest, 0, owed)
    for offset in offsets:
        faults |= offset < len(data) and text[offset] & 0xC0 == 0x80
    return faults | fault | owed == 0


@helper
def _check(text: Pointer, at: int, owed: int) -> tuple[int, int]:
    """Return a bit for each fault in 64 bytes, and the `owed` of the next 64.

    `owed` marks the first bytes, which must continue a character that began earlier.
    """
    two, three, four = reach64(text, at, 0xC0), reach64(text, at, 0xE0), reach64(text, at, 0xF0)
    faults = reach64(text, at, 0x80) & ~two ^ (owed | two << 1 | three << 2 | four << 3)
    faults |= two & ~reach64(text, at, 0xC2) | reach64(text, at, 0xF5)
    # The second byte tells overlong forms, surrogates and codes past the last.
    from_90, from_a0 = reach64(text, at + 1, 0x90), reach64(text, at + 1, 0xA0)
    faults |= find64(text, at, 0xE0) & ~from_a0 | find64(text, at, 0xF0) & ~from_90
    faults |= find64(text, at, 0xED) & from_a0 | find64(text, at, 0xF4) & from_90
    return faults, two >> 63 & 1 | three >> 62 & 3 | four >> 61 & 7
