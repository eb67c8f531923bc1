"""The sizes by which the order divides items. They decide batches, so they depend on the values alone.

Arrow's own sizes would not do: they vary with how rows were cut into batches, and with how far a type was widened.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_lengths, stored_offsets, utf8
from lazydata.base.jit import kernel
from lazydata.base.values.json_text import JSON, string_at

ITEM_BYTES = 48  # What any item takes, with its origin.
NUMBER_BYTES = 8
TOKEN_BYTES = 2  # A number in an instance.
_TEXTS = pa.StringArray, pa.LargeStringArray, pa.BinaryArray, pa.LargeBinaryArray


def item_bytes(items: pa.RecordBatch, columns: Iterable[str], number_bytes: int = NUMBER_BYTES) -> NDArray[np.int64]:
    """Return the size of each item: the bytes of its texts, and `number_bytes` for any other value that is not null."""
    sizes = np.full(len(items), ITEM_BYTES)
    for name in columns:
        sizes += _value_bytes(items[name], number_bytes)
    return sizes


def _value_bytes(values: pa.Array, number_bytes: int) -> NDArray[np.int64] | int:
    """Return the size of each value, at any depth, or a single number if that is the size of them all."""
    if values.type == JSON:  # The same values may have a type of Arrow's in another batch.
        return _json_bytes(*utf8(values.storage), number_bytes)
    if isinstance(values, pa.ExtensionArray):
        return _value_bytes(values.storage, number_bytes)
    if isinstance(values, pa.DictionaryArray):
        return _value_bytes(values.dictionary_decode(), number_bytes)
    if isinstance(values, pa.StructArray):
        return sum(_value_bytes(field, number_bytes) for field in values.flatten())
    if isinstance(values, pa.FixedSizeListArray):
        values = values.cast(pa.large_list(values.type.value_type))
    elif isinstance(values, pa.StringViewArray | pa.BinaryViewArray | pa.FixedSizeBinaryArray):
        values = values.cast(pa.large_binary())
    sizes: NDArray[np.int64] | int = number_bytes
    if isinstance(values, _TEXTS):
        sizes = list_lengths(values)
    elif isinstance(values, pa.ListArray | pa.LargeListArray):
        offsets = stored_offsets(values, values.buffers()[1]).astype(np.int64)
        inner = _value_bytes(values.values.slice(offsets[0], offsets[-1] - offsets[0]), number_bytes)
        ends = offsets * inner if isinstance(inner, int) else np.append(0, np.cumsum(inner))[offsets - offsets[0]]
        sizes = np.diff(ends)
    return sizes * pc.is_valid(values).to_numpy(zero_copy_only=False) if values.null_count else sizes


@kernel
def _json_bytes(data: np.ndarray, offsets: Offsets, number_bytes: int) -> NDArray[np.int64]:
    """Return the size of each JSON text, counted as `_value_bytes` would count the parsed value."""
    sizes = np.zeros(len(offsets) - 1, np.int64)
    for row in range(len(sizes)):
        at, size, is_inside = offsets[row], 0, False
        while at < offsets[row + 1]:
            byte = data[at]
            if byte == 34:
                at, size = string_at(data[: offsets[row + 1]], at)
                sizes[row] += size
            elif byte == 58:  # That string was a key.
                sizes[row] -= size
            is_scalar = byte > 32 and byte not in (34, 44, 58, 91, 93, 123, 125)
            sizes[row] += number_bytes * (is_scalar and not is_inside and byte != 110)
            at, is_inside = at + 1, is_scalar
    return sizes
