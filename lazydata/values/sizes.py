"""The sizes by which the order divides items. They decide batches, so they depend on the values alone.

Arrow's own sizes would not do: they vary with how rows were cut into batches, and with how far a type was widened.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.buffers import list_lengths, stored_offsets
from lazydata.values.json_text import JSON, values_of

ITEM_BYTES = 48  # What any item takes, with its origin.
NUMBER_BYTES = 8
TOKEN_BYTES = 2  # A number in an instance.
_TEXTS = pa.StringArray, pa.LargeStringArray, pa.BinaryArray, pa.LargeBinaryArray


def item_bytes(items: pa.RecordBatch, columns: Iterable[str], number_bytes: int = NUMBER_BYTES) -> NDArray[np.int64]:
    """The size of each item: the bytes of its texts, and `number_bytes` for any other value that is not null."""
    sizes = np.full(len(items), ITEM_BYTES)
    for name in columns:
        sizes += _value_bytes(items[name], number_bytes)
    return sizes


def _value_bytes(values: pa.Array, number_bytes: int) -> NDArray[np.int64] | int:
    if values.type == JSON:  # The same values may have a type of Arrow's in another batch.
        return np.array([_json_bytes(value, number_bytes) for value in values_of(values)], np.int64)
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


def _json_bytes(value: Any, number_bytes: int) -> int:
    if isinstance(value, str):
        return len(value.encode())
    if isinstance(value, dict | list):
        return sum(_json_bytes(item, number_bytes) for item in (value.values() if isinstance(value, dict) else value))
    return 0 if value is None else number_bytes
