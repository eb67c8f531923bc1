"""Views between Arrow arrays and the flat NumPy buffers that kernels work on."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Offsets = NDArray[np.int64]
# For large buffers of text and tokens. Arrow's default pool touches several times the memory that they need.
POOL = pa.system_memory_pool()
# What Arrow raises for values that it cannot take. Its base class would cover running out of memory too.
REFUSALS = pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, pa.ArrowCapacityError
_TEXT = pa.large_string()
_WIDE_ROW = 256  # From here on, a step in Python for each row costs less than a look at each cell.
_ARROW_INTEGERS = {
    np.dtype(kind): pa.from_numpy_dtype(kind) for kind in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8")
}
_INTEGERS = {arrow_kind.id: kind for kind, arrow_kind in _ARROW_INTEGERS.items()}


def utf8(texts: pa.Array) -> tuple[NDArray[np.uint8], Offsets]:
    """Return the bytes of a string array, read-only, and offsets from 0: text `i` is `data[offsets[i]:offsets[i + 1]]`.

    Nulls are empty texts.
    """
    if texts.type != _TEXT:
        texts = texts.cast(_TEXT)
    if texts.null_count:
        texts = texts.fill_null("")
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = stored_offsets(texts, offset_buffer)
    first = offsets.item(0)
    return frozen_view(data_buffer, np.uint8, first, offsets.item(-1)), offsets - first


def ragged(lists: pa.Array) -> tuple[np.ndarray, Offsets]:
    """Return the values of a list array of numbers, read-only, and offsets from 0."""
    buffers, items = lists.buffers(), lists.values
    offsets = stored_offsets(lists, buffers[1])
    first, last = offsets.item(0), offsets.item(-1)
    if (kind := _INTEGERS.get(items.type.id)) and not items.null_count:
        values = frozen_view(buffers[3], kind, items.offset + first, items.offset + last)
    else:
        values = items.slice(first, last - first).to_numpy(zero_copy_only=False)
        values.flags.writeable = False
    return values, np.subtract(offsets, first, dtype=np.int64)


def list_lengths(lists: pa.Array) -> NDArray[np.int64]:
    offsets = stored_offsets(lists, lists.buffers()[1])
    return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)


def list_array(values: np.ndarray, offsets: Offsets) -> pa.LargeListArray:
    """Return a list array over `values`, without a copy. This is the inverse of `ragged`."""
    return pa.LargeListArray.from_arrays(number_array(offsets), number_array(values))


def fill_rows(cells: np.ndarray, values: np.ndarray, offsets: Offsets) -> None:
    """Write each of the lists in `values` at the start of its row of `cells`."""
    if cells.shape[1] < _WIDE_ROW:
        cells[np.arange(cells.shape[1]) < (offsets[1:] - offsets[:-1])[:, None]] = values
        return
    for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
        cells[row, : stop - start] = values[start:stop]


def number_array(numbers: np.ndarray) -> pa.Array:
    """Return an array over `numbers`. For integers it is quicker than `pa.array`, which also imports pandas."""
    if (kind := _ARROW_INTEGERS.get(numbers.dtype)) is None:
        return pa.array(numbers)
    return pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(np.ascontiguousarray(numbers))])


def numpy_values(array: pa.Array) -> np.ndarray:
    """Return the values of `array`, perhaps read-only. For integers it avoids `to_numpy`, which imports pandas."""
    if (kind := _INTEGERS.get(array.type.id)) and not array.null_count:
        return frozen_view(array.buffers()[1], kind, array.offset, array.offset + len(array))
    return array.to_numpy(zero_copy_only=False)


def stored_offsets(array: pa.Array, buffer: pa.Buffer) -> np.ndarray:
    """Return the offsets of texts or lists as they stand in `buffer`, which need not start at 0."""
    kind = np.int64 if isinstance(array, (pa.LargeListArray, pa.LargeStringArray, pa.LargeBinaryArray)) else np.int32
    return frozen_view(buffer, kind, array.offset, array.offset + len(array) + 1) if len(array) else np.zeros(1, kind)


def frozen_view(buffer: pa.Buffer | None, kind: DTypeLike, start: int, stop: int) -> np.ndarray:
    """Return items `start:stop` of `buffer` as a read-only array.

    Numba would compile a kernel again for each writability that it met.
    """
    return np.frombuffer(memoryview(buffer or b"").toreadonly(), kind, stop)[start:]
