"""Turns a chunk of `tf.Example` records into Arrow columns of lists."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import RowError
from lazydata.sources.formats.tfrecord import proto
from lazydata.sources.formats.tfrecord.blocks import RecordChunk
from lazydata.sources.formats.tfrecord.proto import BYTES, FLOAT, INT64, KIND, NO_KIND, RECORD, START, STOP, Entries

_VALUE_TYPES = {BYTES: pa.binary(), FLOAT: pa.float32(), INT64: pa.int64()}
_USUAL_ENTRY_BYTES = 16
# Records that each bring names of their own would make a table of nulls, quadratic in their number.
_MAX_CELLS = 1 << 25


class Examples:
    """The features of a chunk, which are decoded on request. The index of a `RowError` is a record of the chunk."""

    def __init__(self, chunk: RecordChunk) -> None:
        self._data = chunk.data
        self._rows = len(chunk)
        self._entries = _entries(chunk)
        names, offsets = proto.entry_names(chunk.data, self._entries)
        coded = _array(pa.large_binary(), len(self._entries), offsets, names).dictionary_encode()
        self._codes = {name: code for code, name in enumerate(coded.dictionary.to_pylist())}
        codes = np.frombuffer(coded.indices.buffers()[1] or b"", np.int32, len(coded))
        self._by_code = np.argsort(codes.astype(np.min_scalar_type(len(self._codes))), kind="stable")
        self._code_starts = np.concatenate([[0], np.cumsum(np.bincount(codes))])

    def names(self) -> Iterator[str]:
        for name in self._codes:
            try:
                yield name.decode()
            except UnicodeDecodeError:
                raise _malformed_error(self._entries[self._entry_indices(name)[0], RECORD]) from None

    def kind(self, name: str) -> int:
        """Return the kind of list in the first record that has one under `name`."""
        kinds = self._entries[self._entry_indices(name.encode()), KIND]
        return int(kinds[np.argmax(kinds != NO_KIND)]) if len(kinds) else NO_KIND

    def batch(self, columns: Sequence[str] | None, kinds: Mapping[str, int]) -> pa.RecordBatch:
        """Return a batch of `columns`, or else of all features here and in `kinds`.

        `kinds` says what kind of list each feature held earlier in the file.
        """
        names = sorted({*kinds, *self.names()}) if columns is None else list(dict.fromkeys(columns))
        if columns is None and len(names) * self._rows > _MAX_CELLS:
            raise RowError(f"the records from here on have {len(names)} different features; pick some with columns=")
        if not names:
            return pa.record_batch([pa.nulls(self._rows)], ["rows"]).select([])
        return pa.record_batch([self._column(name, kinds.get(name) or self.kind(name)) for name in names], names)

    def _entry_indices(self, name: bytes) -> NDArray[np.intp]:
        """Return the indices of a feature's entries, in order."""
        code = self._codes.get(name)
        if code is None:
            return self._by_code[:0]
        return self._by_code[self._code_starts[code] : self._code_starts[code + 1]]

    def _column(self, name: str, kind: int) -> pa.Array:
        """Return the feature `name` as a column of lists of `kind`, with a null for each record that lacks it."""
        if kind == NO_KIND:
            return pa.nulls(self._rows)
        entries = proto.by_record(self._entries, self._entry_indices(name.encode()), self._rows)
        present = entries[:, KIND] != NO_KIND
        if len(others := np.flatnonzero(present & (entries[:, KIND] != kind))):
            raise RowError(
                f"feature {name!r} holds {_VALUE_TYPES[entries[others[0], KIND]]} here and {_VALUE_TYPES[kind]} in "
                "earlier records; correct the record, or leave the feature out with columns=",
                int(others[0]),
            )
        offsets = np.zeros(self._rows + 1, np.int32)
        room = int((entries[:, STOP] - entries[:, START]).sum()) + 1
        if kind == INT64:
            values = _allocate(room, np.int64)
            malformed = proto.read_ints(self._data, entries, offsets, values)
            buffers = [values[: offsets[-1]]]
        elif kind == FLOAT:
            values = _allocate(room, np.uint8)
            malformed = proto.read_floats(self._data, entries, offsets, values)
            buffers = [values[: 4 * offsets[-1]]]
        else:
            values, ends = _allocate(room, np.uint8), _allocate(room // 2 + 1, np.int32)
            malformed = proto.read_bytes(self._data, entries, offsets, values, ends)
            buffers = [ends[: offsets[-1] + 1].copy(), values]
        if malformed >= 0:
            raise _malformed_error(malformed)
        items = _array(_VALUE_TYPES[kind], int(offsets[-1]), *buffers)
        validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
        return pa.Array.from_buffers(
            pa.list_(items.type), self._rows, [validity, pa.py_buffer(offsets)], children=[items]
        )


def _entries(chunk: RecordChunk) -> Entries:
    room = min(len(chunk.data) // _USUAL_ENTRY_BYTES, 1 << 16)
    while True:
        entries = np.empty((room, proto.NAME_STOP + 1), np.int32)
        count, malformed = proto.find_entries(chunk.data, chunk.bounds, entries)
        if malformed >= 0:
            raise _malformed_error(malformed)
        if count <= room:
            return entries[:count]
        if count > _MAX_CELLS // 8:
            raise RowError(f"the records from here on hold {count} features in one batch; store them as lists")
        room = count


def _allocate(length: int, dtype: type) -> np.ndarray:
    """Return an uninitialised array from Arrow's pool. NumPy would have the system clear fresh pages for each batch."""
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def _array(kind: pa.DataType, length: int, *buffers: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def _malformed_error(record: int) -> RowError:
    return RowError("the record is not a tf.Example; write the file again with tf.Example records only", int(record))
