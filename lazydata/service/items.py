"""The items of batches, and the bytes in which they travel to a peer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.rng import Keys


class Items(NamedTuple):
    """The items of one batch, not yet padded or masked."""

    data: pa.RecordBatch
    keys: Keys
    sources: NDArray[np.intp]


def encode(batches: Sequence[Items]) -> list[pa.Buffer]:
    """Return the buffers that carry the batches of one reply."""
    return [_encode(items) for items in batches]


def decode(buffers: Sequence[pa.Buffer]) -> list[Items]:
    """Return the batches that `encode` was given. Raises `ValueError` if the buffers are damaged."""
    try:
        return [_decode(buffer) for buffer in buffers]
    except (pa.ArrowException, OSError, KeyError, TypeError, StopIteration) as error:
        raise ValueError("damaged") from error


def _encode(items: Items) -> pa.Buffer:
    origins = {"keys": items.keys.astype("<u8").tobytes(), "sources": items.sources.astype("<i8").tobytes()}
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, items.data.schema) as writer:
        writer.write_batch(items.data, custom_metadata=origins)
    return sink.getvalue()


def _decode(encoded: pa.Buffer) -> Items:
    data, origins = pa.ipc.open_stream(encoded).read_next_batch_with_custom_metadata()
    data.validate(full=True)  # Kernels trust the offsets.
    items = Items(data, np.frombuffer(origins["keys"], "<u8"), np.frombuffer(origins["sources"], "<i8"))
    if not len(data) == len(items.keys) == len(items.sources):
        raise ValueError("damaged")
    return items
