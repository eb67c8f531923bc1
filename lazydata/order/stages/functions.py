"""The stages that run a user's function on rows: filter and map."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import RowError
from lazydata.base.values.column_facts import FactNumbers
from lazydata.base.values.json_text import (
    JSON,
    NOT_CONVERTIBLE,
    dicts_of,
    exact_column,
    lists_of,
    typed,
    typed_rows,
    values_of,
)
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.lane import Lane
from lazydata.order.stages.mapped_facts import facts_after_map
from lazydata.order.stages.transform import Made, Transform, kept

Batched = bool | Literal["dict", "arrow"]


@dataclass(frozen=True)
class _UserCode(Transform):
    function: Callable[[Any], Any]
    batched: Batched

    @property
    def group(self) -> int:
        return 256

    def call(self, argument: Any, index: int) -> Any:
        try:
            return self.function(argument)
        except (Exception, SystemExit) as error:
            where = " in the batch that starts here" if self.batched else ""
            raise RowError(f"the function given to .{self.name} raised {error!r}{where}{self.hint}", index) from error

    def call_per_row(self, rows: Chunk) -> list[Any]:
        return [self.call(row, index) for index, row in enumerate(dicts_of(rows.data))]

    def call_batched(self, rows: Chunk) -> Any:
        return self.call(typed_rows(rows.data) if self.batched == "arrow" else lists_of(rows.data), 0)

    @property
    def hint(self) -> str:
        """The end of a message about a function that may have expected an Arrow batch."""
        return ". It gets a dict of lists; for an Arrow batch pass batched='arrow'" if self.batched is True else ""


@dataclass(frozen=True)
class Filter(_UserCode):
    name = "filter"

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        if not self.batched:
            return kept(rows, np.array([bool(verdict) for verdict in self.call_per_row(rows)]), lane, "filtered_rows")
        verdicts = _column("the filter's result", self.call_batched(rows))
        if len(verdicts) != len(rows) or verdicts.type != pa.bool_():
            raise RowError(
                f"a batched filter must return {len(rows)} booleans, not {len(verdicts)} of {verdicts.type}{self.hint}"
            )
        return kept(rows, verdicts.fill_null(False).to_numpy(zero_copy_only=False), lane, "filtered_rows")


@dataclass(frozen=True)
class Map(_UserCode):
    name = "map"

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return ()

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        result = self.call_batched(rows) if self.batched else _as_columns(self.call_per_row(rows), rows.data)
        if isinstance(result, pa.RecordBatch | pa.Table):
            columns = dict(zip(result.schema.names, result.columns, strict=True))
            columns |= _passed_through(columns, rows.data)
        elif isinstance(result, Mapping):
            columns = {**dict(zip(rows.data.schema.names, rows.data.columns, strict=True)), **result}
        else:
            raise RowError(
                f"a batched map must return an Arrow batch or a dict of columns, not {type(result).__name__}"
            )
        columns = {name: _column(f"column '{name}'", values) for name, values in columns.items()}
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) != 1:
            raise RowError(
                f"the map left columns of lengths {lengths}; return every column, or an Arrow batch that replaces "
                f"them{self.hint}"
            )
        data = pa.RecordBatch.from_pydict(columns)
        if len(data) < len(rows):
            lane.counts["dropped.mapped_away_rows"] += len(rows) - len(data)
        # Where the number of rows changes, their true parents are unknown: they are spread over the group.
        parents = np.arange(len(data)) * len(rows) // max(len(data), 1)
        return Made(data, parents, None if len(data) == len(rows) else np.zeros((len(data), 2), np.int64))

    def facts_after(self, rows: Chunk, items: pa.RecordBatch, parents: NDArray[np.integer]) -> FactNumbers:
        return facts_after_map(rows.data, items, parents, rows.origins[:, FACTS])


def _passed_through(columns: dict[str, Any], rows: pa.RecordBatch) -> dict[str, pa.Array]:
    """The columns of JSON that a function gave back as it got them, in their exact form."""
    names = [field.name for field in rows.schema if field.type == JSON and field.name in columns]
    return {name: rows[name] for name in names if _column(name, columns[name]).equals(typed(rows[name]))}


def _as_columns(results: list[Any], rows: pa.RecordBatch) -> dict[str, list[Any]]:
    """The columns that any result sets. A row whose result lacks one keeps its old value there."""
    for index, result in enumerate(results):
        if not isinstance(result, Mapping):
            raise RowError(f"the function given to .map must return a dict, not {type(result).__name__}", index)
    columns = {}
    for name in dict.fromkeys(name for result in results for name in result):
        keeps_old = name in rows.schema.names and any(name not in result for result in results)
        old = values_of(rows[name]) if keeps_old else [None] * len(results)
        columns[name] = [result.get(name, value) for result, value in zip(results, old, strict=True)]
    return columns


def _column(what: str, values: Any) -> pa.Array:
    if isinstance(values, list) and values and all(isinstance(value, dict | list | None) for value in values):
        with suppress(*NOT_CONVERTIBLE, ValueError):  # What is not JSON may still have a type of Arrow's.
            if (array := exact_column(values)).type != JSON or values_of(array) == values:
                return array
    try:
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else pa.array(values)
    except NOT_CONVERTIBLE as error:
        if isinstance(values, list) and all(type(value) in (int, float, type(None)) for value in values):
            return exact_column(values)
        raise RowError(f"{what} is not a sequence of plain values of one type, here or soon after: {error}") from error
    return array.cast(pa.large_string()) if array.type == pa.string() else array
