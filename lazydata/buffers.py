"""Views between Arrow arrays and the flat NumPy buffers that kernels work on."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Offsets = NDArray[np.int64]


def utf8(texts: pa.Array) -> tuple[NDArray[np.uint8], Offsets]:
    """The bytes of a string array, read-only, and offsets from 0: text `i` is `data[offsets[i]:offsets[i + 1]]`.

    Nulls are empty texts.
    """
    texts = texts.cast(pa.large_string())
    if texts.null_count:
        texts = texts.fill_null("")
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = (
        np.frombuffer(offset_buffer, np.int64, len(texts) + 1, texts.offset * 8)
        if len(texts)
        else np.zeros(1, np.int64)
    )
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    data.flags.writeable = False  # Numba compiles a kernel again for each writability that it meets.
    return data, offsets - offsets[0]


def ragged(lists: pa.Array) -> tuple[np.ndarray, Offsets]:
    """The values of a list array of numbers, read-only, and offsets from 0."""
    offsets = lists.offsets.to_numpy().astype(np.int64, copy=False)
    first, last = offsets.item(0), offsets.item(-1)
    values = lists.values.slice(first, last - first).to_numpy(zero_copy_only=False)
    values.flags.writeable = False
    return values, offsets - first


def list_array(values: np.ndarray, offsets: Offsets) -> pa.LargeListArray:
    """The inverse of `ragged`, without a copy."""
    return pa.LargeListArray.from_arrays(pa.array(offsets), pa.array(values))
