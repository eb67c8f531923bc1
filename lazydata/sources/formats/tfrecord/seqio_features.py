"""Gives the flat lists in a seqio shard the types and shapes that its info file declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.sources.base.files import shown
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.tfrecord.blocks import RecordChunk
from lazydata.sources.formats.tfrecord.file import TFRecordFile
from lazydata.sources.transport.handle import Handle

Counts = NDArray[np.int64]

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool")
# From a TensorFlow dtype to the type as stored and the type as delivered.
_TYPES = {
    **{name: (pa.int64(), pa.type_for_alias(name)) for name in _INTEGERS},
    **{name: (pa.float32(), pa.type_for_alias(name)) for name in ("float16", "float32", "float64")},
    "bfloat16": (pa.float32(), pa.float32()),
    "string": (pa.binary(), pa.string()),
}
_REMEDY = (
    "cache the task again, leave the feature out with columns=, or read the lists as stored with format='tfrecord'"
)


@dataclass(frozen=True)
class Feature:
    stored: str
    """The feature's name in the records."""
    dtype: str
    shape: tuple[int | None, ...]


class SeqioFile(TFRecordFile):
    """Every dimension of a feature becomes a level of plain lists, as in P3's Parquet files."""

    def __init__(self, handle: Handle, columns: Sequence[str] | None, features: Mapping[str, Feature]) -> None:
        require(columns, list(features))
        self._features = {name: features[name] for name in (features if columns is None else columns)}
        stored = []
        for feature in self._features.values():
            if feature.dtype not in _TYPES:
                raise LazyDataError(
                    f"{shown(handle.file.location)}: feature {feature.stored!r} has the unknown dtype "
                    f"{feature.dtype!r}; {_REMEDY}"
                )
            stored += [feature.stored, *_length_columns(feature)]
        super().__init__(handle, stored)

    def _sample_kinds(self) -> dict[str, int]:
        return {}  # The info file tells the columns, and a sequence may be absent from any record.

    def _batch(self, chunk: RecordChunk, kinds: dict[str, int]) -> pa.RecordBatch:
        stored = super()._batch(chunk, kinds)
        if not self._features:
            return stored
        return pa.record_batch({name: _shaped_column(stored, feature) for name, feature in self._features.items()})


def _length_columns(feature: Feature) -> list[str]:
    """Return where the lengths of dimensions 1, 2, ... are stored, as far as the last one of unknown size."""
    ragged = max((dimension for dimension, size in enumerate(feature.shape) if size is None), default=0)
    return [f"_rl:{dimension}:{feature.stored}" for dimension in range(ragged)]


def _shaped_column(batch: pa.RecordBatch, feature: Feature) -> pa.Array:
    """Wrap the values in lists from the innermost dimension out. `counts` are each record's items at that level."""

    def check(fits: NDArray[np.bool_]) -> None:
        if not fits.all():
            raise RowError(
                f"feature {feature.stored!r} does not have its declared shape {list(feature.shape)}; {_REMEDY}",
                int(fits.argmin()),
            )

    values, counts = _flat_values(batch, feature.stored, feature.dtype)
    if not feature.shape:
        check(counts == 1)
        return values
    length_columns = _length_columns(feature)
    for size in reversed(feature.shape[len(length_columns) + 1 :]):
        assert size is not None
        check(counts % size == 0)
        values, counts = _lists(values, np.full(len(values) // size, size)), counts // size
    for name in reversed(length_columns):
        stored_lengths, rows = _flat_values(batch, name, "uint32")
        lengths = stored_lengths.to_numpy().astype(np.int64)
        check(np.diff(_offsets(lengths)[_offsets(rows)]) == counts)
        values, counts = _lists(values, lengths), rows
    if feature.shape[0] is not None:
        check(counts == feature.shape[0])
    return _lists(values, counts)


def _flat_values(batch: pa.RecordBatch, name: str, dtype: str) -> tuple[pa.Array, Counts]:
    """Return all values of a stored feature as `dtype`, and how many each record has. An absent feature has none."""
    stored_type, wanted = _TYPES[dtype]
    column = batch.column(name)
    if column.null_count == len(column):
        return pa.array([], wanted), np.zeros(len(column), np.int64)
    values, offsets = column.values, column.offsets.to_numpy().astype(np.int64)
    if values.type != stored_type:
        first = column.is_valid().index(True).as_py()
        raise RowError(f"feature {name!r} holds {values.type} and is declared as {dtype}; {_REMEDY}", first)
    if pa.types.is_integer(wanted) and len(values):
        numbers, limits = values.to_numpy(), np.iinfo(dtype)
        if numbers.min() < limits.min or numbers.max() > limits.max:
            first = np.argmax((numbers < limits.min) | (numbers > limits.max))
            row = int(np.searchsorted(offsets, first, side="right")) - 1
            raise RowError(f"feature {name!r} holds {numbers[first]}, which is no {dtype}; {_REMEDY}", row)
    # Text is checked on delivery, as that of every format is.
    return values.cast(wanted, safe=False), np.diff(offsets)


def _offsets(lengths: Counts) -> Counts:
    return np.concatenate([[0], np.cumsum(lengths)])


def _lists(values: pa.Array, lengths: Counts) -> pa.Array:
    return pa.ListArray.from_arrays(_offsets(lengths).astype(np.int32), values)
