"""Writes Arrow batches as a TFRecord file of `tf.Example` records."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import is_url, shown
from lazydata.sources.base.names import COMPRESSIONS
from lazydata.sources.base.session import MB
from lazydata.sources.formats.tfrecord.framing import MAX_RECORD_BYTES, Bytes, frame
from lazydata.sources.formats.tfrecord.proto import BYTES, FLOAT, INT64, delimit, pack_ints

Strings = tuple[Bytes, Offsets]  # Strings of bytes, end to end.
_SLICE_BYTES = 4 * MB
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def write_tfrecord(path: str | os.PathLike[str], record_batches: Iterable[pa.RecordBatch]) -> int:
    """Write one record for each row to a local file, and return their number.

    Columns hold integers, bools, floats, strings, bytes or lists of them, and are stored as lists of int64, float32
    or bytes. A null leaves the feature out. `.gz` or `.zst` compresses. The file appears only once it is complete.
    """
    location, target = os.fspath(path), Path(path)
    if is_url(location):
        raise LazyDataError(f"cannot write to {shown(location)}; write a local file and upload it")
    if target.suffix.lower() in (".zlib", ".xz"):
        raise LazyDataError(f"cannot write {shown(location)} with that compression; end its name in .gz or .zst")
    if target.is_dir():
        raise LazyDataError(f"{shown(location)} is a folder; name a file in it")
    # Folders and globs leave out names that begin with a dot.
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    with _explain_write_errors(location):
        file = pa.output_stream(str(partial), compression=COMPRESSIONS.get(target.suffix.lower()))
    rows = 0
    try:
        with file:
            for batch in record_batches:
                if not isinstance(batch, pa.RecordBatch):
                    raise LazyDataError(
                        f"record_batches gave a {type(batch).__name__}; pass Arrow batches, such as table.to_batches()"
                    )
                step = max(1, len(batch) * _SLICE_BYTES // max(batch.nbytes, 1))
                for first in range(0, len(batch), step):
                    file.write(_records(batch[first : first + step], rows + first))
                rows += len(batch)
        with _explain_write_errors(location):
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return rows


@contextmanager
def _explain_write_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LazyDataError(
            f"cannot write {shown(location)}; check that its folder exists, that you may write there, "
            "and that no other program has the file open"
        ) from error


def _records(batch: pa.RecordBatch, first_row: int) -> Bytes:
    """Return the rows of `batch` as framed records. `first_row` numbers them in messages."""
    names = batch.schema.names
    if not names or len(set(names)) < len(names):
        raise LazyDataError(f"a batch has the columns {names}; give it at least one, and each a name of its own")
    entries = [_entries(name, column) for name, column in zip(names, batch.columns, strict=True)]
    features = pc.binary_join_element_wise(*entries, pa.scalar(b"", pa.large_binary()), null_handling="replace")
    payloads, offsets = _field(1, _strings(features))
    if len(large := np.flatnonzero(np.diff(offsets) > MAX_RECORD_BYTES)):
        raise LazyDataError(f"row {first_row + large[0]} is over the limit of {MAX_RECORD_BYTES // MB} MB; split it up")
    return frame(payloads, offsets)


def _entries(name: str, column: pa.Array) -> pa.Array:
    """Return, for each row, the field that the column adds to the `Features` message; null for a null row."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.large_binary())
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        values, lengths = column.flatten(), pc.list_value_length(column).fill_null(0).to_numpy()
    else:
        values, lengths = column.drop_null(), column.is_valid().to_numpy(zero_copy_only=False)
    if values.null_count:
        raise LazyDataError(f"column {name!r} has a null inside a list, which tf.Example cannot hold; fill or drop it")
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    key = _field(1, _strings(pa.array([name])))[0].tobytes()
    data, offsets = _field(1, _field(2, _feature(name, values, offsets), key))
    validity = pa.py_buffer(np.packbits(column.is_valid().to_numpy(zero_copy_only=False), bitorder="little"))
    return pa.Array.from_buffers(pa.large_binary(), len(column), [validity, pa.py_buffer(offsets), pa.py_buffer(data)])


def _feature(name: str, values: pa.Array, offsets: Offsets) -> Strings:
    """Return a `Feature` message for each list."""
    if values.type == pa.null():  # Lists that are all empty tell no kind.
        return np.empty(0, np.uint8), offsets
    if values.type in _TEXT_TYPES or pa.types.is_fixed_size_binary(values.type):
        data, ends = _field(1, _strings(values))
        return _field(BYTES, (data, ends[offsets]))
    if pa.types.is_floating(values.type):
        floats = values.cast(pa.float32()).to_numpy()
        return _field(FLOAT, _field(1, (floats.view(np.uint8), 4 * offsets)))
    if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        try:
            integers = values.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            raise LazyDataError(f"column {name!r} has a number that does not fit int64; store it as text") from None
        return _field(INT64, _field(1, pack_ints(integers, offsets)))
    raise LazyDataError(
        f"column {name!r} holds {values.type}, which tf.Example cannot; "
        "convert it to integers, bools, floats, strings, bytes or a flat list of them"
    )


def _field(number: int, strings: Strings, prefix: bytes = b"") -> Strings:
    """Return each of `strings` as field `number` of a message, after `prefix`."""
    data, offsets = strings
    data.flags.writeable = False  # Numba compiles a kernel again for each writability that it meets.
    return delimit(data, offsets, number, np.frombuffer(prefix, np.uint8))


def _strings(values: pa.Array) -> Strings:
    return utf8(values.cast(pa.large_binary()).view(pa.large_string()))
