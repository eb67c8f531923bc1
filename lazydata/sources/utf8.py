"""Checks UTF-8. Arrow's own check is nearly as slow as decoding Parquet when the text is not ASCII."""

import numpy as np
import pyarrow as pa

from lazydata.buffers import Offsets, utf8
from lazydata.jit import kernel


def is_utf8(texts: pa.Array) -> bool:
    """Whether every text of a `large_string` array is well formed."""
    # Without its validity bitmap, the array is not copied to fill in nulls.
    buffers = [None, *texts.buffers()[1:]]
    return _all_well_formed(*utf8(pa.Array.from_buffers(texts.type, len(texts), buffers, offset=texts.offset)))


@kernel
def _all_well_formed(data: np.ndarray, offsets: Offsets) -> bool:
    size = len(data)
    bad: np.bool_ = np.False_
    for i in range(size - 3):
        bad |= _cannot_follow(data[i], data[i + 1], data[i + 2], data[i + 3])
    # The first three bytes follow nothing, and nothing follows the last three.
    for i in (0, 1, 2, size):
        bad |= _cannot_follow(_at(data, i - 3), _at(data, i - 2), _at(data, i - 1), _at(data, i))
    for offset in offsets:
        bad |= _at(data, offset) & 0xC0 == 0x80
    return not bad


@kernel
def _at(data: np.ndarray, index: int) -> np.uint8:
    return data[index] if 0 <= index < len(data) else np.uint8(0)


@kernel
def _cannot_follow(third_last: np.uint8, second_last: np.uint8, last: np.uint8, byte: np.uint8) -> np.bool_:
    """Free of branches, so that the loop over it becomes vector instructions."""
    must_continue = (last >= 0xC0) | (second_last >= 0xE0) | (third_last >= 0xF0)
    overlong = (byte & 0xFE == 0xC0) | (last == 0xE0) & (byte < 0xA0) | (last == 0xF0) & (byte < 0x90)
    no_character = (byte > 0xF4) | (last == 0xED) & (byte > 0x9F) | (last == 0xF4) & (byte > 0x8F)
    return (must_continue != (byte & 0xC0 == 0x80)) | overlong | no_character
