"""The stages that choose and change rows: filter, map and holdout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import REFUSALS, utf8
from lazydata.errors import RowError
from lazydata.jit import kernel
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.transform import Made, Transform, require_columns
from lazydata.rng import draw


@dataclass(frozen=True)
class _UserCode(Transform):
    function: Callable[[Any], Any]
    batched: bool

    @property
    def group(self) -> int:
        return 256

    def call(self, argument: Any, index: int) -> Any:
        try:
            return self.function(argument)
        except (Exception, SystemExit) as error:
            where = " in the batch that starts here" if self.batched else ""
            raise RowError(f"the function given to .{self.name} raised {error!r}{where}", index) from error

    def call_per_row(self, rows: Chunk) -> list[Any]:
        return [self.call(row, index) for index, row in enumerate(rows.data.to_pylist())]


@dataclass(frozen=True)
class Filter(_UserCode):
    name = "filter"

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        if not self.batched:
            return _kept(rows, np.array([bool(verdict) for verdict in self.call_per_row(rows)]), lane, "filtered_rows")
        verdicts = _column("the filter's result", self.call(rows.data, 0))
        if len(verdicts) != len(rows) or verdicts.type != pa.bool_():
            raise RowError(f"a batched filter must return {len(rows)} booleans, not {len(verdicts)} of {verdicts.type}")
        return _kept(rows, verdicts.fill_null(False).to_numpy(zero_copy_only=False), lane, "filtered_rows")


@dataclass(frozen=True)
class Map(_UserCode):
    name = "map"

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return ()

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        result = self.call(rows.data, 0) if self.batched else _as_columns(self.call_per_row(rows), rows.data)
        if isinstance(result, pa.RecordBatch | pa.Table):
            columns = dict(zip(result.schema.names, result.columns, strict=True))
        elif isinstance(result, Mapping):
            columns = {**dict(zip(rows.data.schema.names, rows.data.columns, strict=True)), **result}
        else:
            raise RowError(
                f"a batched map must return an Arrow batch or a dict of columns, not {type(result).__name__}"
            )
        columns = {name: _column(f"column '{name}'", values) for name, values in columns.items()}
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) != 1:
            raise RowError(f"the map left columns of lengths {lengths}; return an Arrow batch to replace all of them")
        data = pa.RecordBatch.from_pydict(columns)
        if len(data) < len(rows):
            lane.counts["dropped.mapped_away_rows"] += len(rows) - len(data)
        # Where the number of rows changes, their true parents are unknown: they are spread over the group.
        return Made(data, np.arange(len(data)) * len(rows) // max(len(data), 1))


def _as_columns(results: list[Any], rows: pa.RecordBatch) -> dict[str, list[Any]]:
    """The columns that any result sets. A row whose result lacks one keeps its old value there."""
    for index, result in enumerate(results):
        if not isinstance(result, Mapping):
            raise RowError(f"the function given to .map must return a dict, not {type(result).__name__}", index)
    columns = {}
    for name in dict.fromkeys(name for result in results for name in result):
        keeps_old = name in rows.schema.names and any(name not in result for result in results)
        old = rows[name].to_pylist() if keeps_old else [None] * len(results)
        columns[name] = [result.get(name, value) for result, value in zip(results, old, strict=True)]
    return columns


def _column(what: str, values: Any) -> pa.Array:
    try:
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else pa.array(values)
    except (*REFUSALS, TypeError, OverflowError, UnicodeError) as error:
        raise RowError(f"{what} is not a sequence of plain values of one type, here or soon after: {error}") from error
    return array.cast(pa.large_string()) if array.type == pa.string() else array


@dataclass(frozen=True)
class Holdout(Transform):
    """Keeps the rows on one side of a split by the hash of a column's text, so 7 and "7" fall on the same side."""

    fraction: float
    key: str
    held_out: bool

    name = "holdout"

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if columns is None else tuple(dict.fromkeys((*columns, self.key)))

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        require_columns(rows, (self.key,))
        keys = rows.data[self.key]
        if keys.null_count:
            raise RowError(f"the holdout key '{self.key}' is null; use another column", keys.to_pylist().index(None))
        try:
            held_out = _unit_hashes(*utf8(keys)) < self.fraction
        except REFUSALS as error:
            raise RowError(f"the holdout key '{self.key}' holds {keys.type}; use text or a number") from error
        return _kept(rows, held_out == self.held_out, lane, "other_split_rows")

    def describe(self) -> dict[str, Any]:
        return {"fraction": self.fraction, "key": self.key, "held_out": self.held_out}


@kernel
def _unit_hashes(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.float64]:
    """FNV-1a of each text, mixed and scaled to [0, 1). Users' splits rest on it, so it can never change."""
    hashes = np.empty(len(offsets) - 1, np.float64)
    for row in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[row], offsets[row + 1]):
            value = (value ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[row] = (draw(value, 0) >> np.uint64(11)) / 2.0**53
    return hashes


def _kept(rows: Chunk, keep: NDArray[np.bool_], lane: Lane, reason: str) -> Made:
    parents = np.flatnonzero(keep)
    lane.counts[f"dropped.{reason}"] += len(rows) - len(parents)
    return Made(rows.data.take(parents), parents)
