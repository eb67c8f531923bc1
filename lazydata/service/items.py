"""The items of batches, and the bytes in which they travel to a peer.

Consecutive batches of one schema share a frame of `base/compact.py`, which holds in this order:

1. The numbers of batches and of columns, and the number of items in each batch.
2. The items' keys and sources.
3. A `_Form` for each column. A column of integers, or of lists of them, follows with its type, name and values.
4. All other columns and the schema's metadata, as an Arrow IPC stream with a record batch for each batch.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, number_array, numpy_values, ragged
from lazydata.base.compact import Reader, Writer, offsets_of, require
from lazydata.base.rng import Keys
from lazydata.order.notes import NEXT, NEXT_IN_DOCUMENT, SOURCES

_INTEGERS = tuple(map(np.dtype, ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8")))
_SCALAR_TYPES = [pa.from_numpy_dtype(kind) for kind in _INTEGERS]
_LIST_TYPES = [pa.large_list(kind) for kind in _SCALAR_TYPES]
# These names travel as their places here, which counts in a small batch.
_USUAL_NAMES = (
    "input_ids",
    "token_flags",
    "labels",
    "documents:",
    "sentence_order_label",
    SOURCES,
    NEXT,
    NEXT_IN_DOCUMENT,
)
_MOST_DIFFERING = 0.99  # The share of a column that may differ from the first, if it is to travel as an echo.
_OBJECT_BYTES = 256  # About what a decoded batch, and each of its columns, takes even if it is empty.
# Numbers of fields in the tables of Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_COMPRESSION = 2, 1, 3


class Items(NamedTuple):
    """The items of one batch, not yet padded or masked."""

    data: pa.RecordBatch
    keys: Keys
    sources: NDArray[np.intp]


class _Form(IntEnum):
    """How a column travels."""

    ARROW = 0
    SCALARS = 1
    LISTS = 2
    ALIGNED = 3
    """Lists that are as long as those of the frame's first list column, as flags are."""
    ECHO = 4
    """Aligned lists that repeat many values of the first, as labels do. Only the other values travel."""


class _Lists(NamedTuple):
    values: np.ndarray
    offsets: Offsets


def encode(batches: Sequence[Items]) -> list[pa.Buffer]:
    """Return the buffers that carry the batches of one reply."""
    # Unlike `==` of schemas, their bytes tell metadata and the names of lists' items apart.
    return [_encode(list(alike)) for _, alike in groupby(batches, lambda items: items.data.schema.serialize())]


def decode(buffers: Sequence[pa.Buffer]) -> list[Items]:
    """Return the batches that `encode` was given. Raises `ValueError` if the buffers are damaged."""
    try:
        return [items for buffer in buffers for items in _decode(Reader(buffer))]
    except (pa.ArrowException, OSError, LookupError, TypeError, struct.error) as error:
        raise ValueError("damaged") from error


def _encode(batches: list[Items]) -> pa.Buffer:
    writer, schema = Writer(), batches[0].data.schema
    writer.number(len(batches))
    writer.number(len(schema))
    writer.allow(_OBJECT_BYTES * len(batches) * (len(schema) + 1))
    writer.integers(np.array([len(items.data) for items in batches], np.int64))
    writer.blob(np.concatenate([items.keys for items in batches]).astype("<u8").tobytes())
    writer.integers(np.concatenate([items.sources for items in batches]).astype(np.int64))
    first: _Lists | None = None
    others = []
    for place, field in enumerate(schema):
        column = _joined_integers(field, [items.data.column(place) for items in batches])
        if column is None:
            writer.number(_Form.ARROW)
            others.append(place)
        elif isinstance(column, pa.LargeListArray):
            lists = _Lists(*ragged(column))
            _write_lists(writer, field.name, lists, first)
            first = first or lists
        else:
            values = numpy_values(column)
            _write_heading(writer, _Form.SCALARS, values.dtype, field.name)
            writer.integers(values)
    needs_arrow = others or schema.metadata or not schema.names
    writer.blob(_arrow_stream([items.data.select(others) for items in batches]) if needs_arrow else b"")
    return writer.finish()


def _joined_integers(field: pa.Field, parts: list[pa.Array]) -> pa.Array | None:
    """Return a column of all batches as one array, if its name and its integers say all that there is to it."""
    if field.type not in _SCALAR_TYPES and field.type not in _LIST_TYPES:
        return None
    is_list = pa.types.is_large_list(field.type)
    plain = pa.field(field.name, pa.large_list(field.type.value_type) if is_list else field.type)
    if not field.equals(plain, check_metadata=True):
        return None
    column = pa.concat_arrays(parts)
    return None if column.null_count or (is_list and column.values.null_count) else column


def _write_heading(writer: Writer, form: _Form, kind: np.dtype, name: str) -> None:
    writer.number(form)
    writer.number(_INTEGERS.index(kind))
    writer.number(_USUAL_NAMES.index(name) + 1 if name in _USUAL_NAMES else 0)
    if name not in _USUAL_NAMES:
        writer.blob(name.encode())


def _write_lists(writer: Writer, name: str, lists: _Lists, first: _Lists | None) -> None:
    values, offsets = lists
    if first is None or not np.array_equal(offsets, first.offsets):
        _write_heading(writer, _Form.LISTS, values.dtype, name)
        writer.integers(np.diff(offsets))
        writer.integers(values)
        return
    if values.itemsize > 1:
        differs = values != first.values.astype(values.dtype, copy=False)
        if np.count_nonzero(differs) < _MOST_DIFFERING * len(values):
            _write_heading(writer, _Form.ECHO, values.dtype, name)
            writer.integers(differs.view(np.uint8))
            writer.integers(values[differs])
            writer.allow(values.nbytes)
            return
    _write_heading(writer, _Form.ALIGNED, values.dtype, name)
    writer.integers(values)


def _arrow_stream(batches: list[pa.RecordBatch]) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as stream:
        for batch in batches:
            stream.write_batch(batch)
    return sink.getvalue()


def _decode(reader: Reader) -> list[Items]:
    batch_count, column_count = reader.number(), reader.number()
    reader.reserve(_OBJECT_BYTES * batch_count * (column_count + 1))
    bounds = offsets_of(reader.integers(batch_count, np.int64)).tolist()
    keys = np.frombuffer(reader.blob(), "<u8")
    require(len(keys) == bounds[-1])
    sources = reader.integers(len(keys), np.int64)
    columns = _read_columns(reader, column_count, len(keys))
    stretches = [slice(start, stop) for start, stop in pairwise(bounds)]
    if stream := reader.blob():
        batches = _read_arrow_stream(stream)
        require([len(batch) for batch in batches] == np.diff(bounds).tolist())
        for place, (name, column) in columns.items():
            batches = [
                batch.add_column(place, name, column[stretch])
                for batch, stretch in zip(batches, stretches, strict=True)
            ]
    else:
        require(bool(columns) and max(columns) == len(columns) - 1)
        names, arrays = zip(*columns.values(), strict=True)
        whole = pa.RecordBatch.from_arrays(list(arrays), list(names))
        batches = [whole[stretch] for stretch in stretches]
    return [Items(batch, keys[stretch], sources[stretch]) for batch, stretch in zip(batches, stretches, strict=True)]


def _read_columns(reader: Reader, column_count: int, count: int) -> dict[int, tuple[str, pa.Array]]:
    """Return the name and the `count` values of each column of integers, by its place among all columns."""
    columns: dict[int, tuple[str, pa.Array]] = {}
    first: _Lists | None = None
    for place in range(column_count):
        if (form := _Form(reader.number())) == _Form.ARROW:
            continue
        kind = _INTEGERS[reader.number()]
        name = _USUAL_NAMES[usual - 1] if (usual := reader.number()) else reader.blob().decode()
        if form == _Form.SCALARS:
            column = number_array(reader.integers(count, kind))
        else:
            lists = _read_lists(reader, form, kind, count, first)
            column, first = list_array(*lists), first or lists
        column.validate(full=True)  # Kernels trust the offsets.
        columns[place] = name, column
    return columns


def _read_lists(reader: Reader, form: _Form, kind: np.dtype, count: int, first: _Lists | None) -> _Lists:
    if form == _Form.LISTS:
        offsets = offsets_of(reader.integers(count, np.int64))
        return _Lists(reader.integers(offsets.item(-1), kind), offsets)
    if first is None:
        raise ValueError("damaged")
    if form == _Form.ALIGNED:
        return _Lists(reader.integers(len(first.values), kind), first.offsets)
    reader.reserve(len(first.values) * kind.itemsize)
    values, differs = first.values.astype(kind), reader.integers(len(first.values), np.uint8) != 0
    values[differs] = reader.integers(int(np.count_nonzero(differs)), kind)
    return _Lists(values, first.offsets)


def _read_arrow_stream(stream: bytes) -> list[pa.RecordBatch]:
    require(not any(map(_is_compressed, pa.ipc.MessageReader.open_stream(stream))))
    batches = list(pa.ipc.open_stream(stream))
    for batch in batches:
        batch.validate(full=True)
    return batches


def _is_compressed(message: pa.ipc.Message) -> bool:
    """Return whether Arrow would decompress the body of a message, which it does with no limit on the size."""
    if message.type == "schema":
        return False
    if message.metadata_version != pa.ipc.MetadataVersion.V5:  # Version 4 has another way to ask for compression.
        return True
    flatbuffer = message.metadata.to_pybytes()
    table: int | None = struct.unpack_from("<I", flatbuffer)[0]
    for field in _MESSAGE_HEADER, *[_DICTIONARY_DATA] * (message.type == "dictionary"), _BATCH_COMPRESSION:
        table = None if table is None else _inner_table(flatbuffer, table, field)
    return table is not None


def _inner_table(flatbuffer: bytes, table: int, field: int) -> int | None:
    """Return the position of the table that a field of the one at `table` refers to, or None if the field is absent."""
    vtable, entry = table - struct.unpack_from("<i", flatbuffer, table)[0], 4 + 2 * field
    if entry >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return None
    (offset,) = struct.unpack_from("<H", flatbuffer, vtable + entry)
    return table + offset + struct.unpack_from("<I", flatbuffer, table + offset)[0] if offset else None
