"""The stage that changes rows by a user's function."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import RowError
from lazydata.base.values.column_facts import FactNumbers
from lazydata.base.values.json_text import (
    JSON,
    dicts_of,
    typed,
    values_of,
)
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.lane import Lane
from lazydata.order.stages.mapped_facts import facts_after_map
from lazydata.order.stages.transform import Made
from lazydata.order.stages.user_code import UserCode, as_column


@dataclass(frozen=True)
class Map(UserCode):
    name = "map"

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return ()

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        data = self._mapped(rows)
        if len(data) < len(rows):
            lane.counts["dropped.mapped_away_rows"] += len(rows) - len(data)
        # Where the number of rows changes, their true parents are unknown: they are spread over the group.
        parents = np.arange(len(data)) * len(rows) // max(len(data), 1)
        is_guessed = lane.runtime.marks_places and self.batched and not self._keeps_places(rows, data)
        return Made(data, parents, np.zeros((len(data), 2), np.int64) if is_guessed else None)

    def _keeps_places(self, rows: Chunk, results: pa.RecordBatch) -> bool:
        """Return whether each result stands in the place of its row, by trying the function on shifted rows."""
        if len(results) != len(rows):
            return False
        order = np.roll(np.arange(len(rows)), 1) if len(rows) > 2 else np.arange(1)
        moved = self._mapped(replace(rows, data=rows.data.take(order), origins=rows.origins[order]))
        return repr(dicts_of(moved)) == repr(dicts_of(results.take(order)))

    def _mapped(self, rows: Chunk) -> pa.RecordBatch:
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
        columns = {name: as_column(f"column '{name}'", values) for name, values in columns.items()}
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) != 1:
            raise RowError(
                f"the map left columns of lengths {lengths}; return every column, or an Arrow batch that replaces "
                f"them{self.hint}"
            )
        return pa.RecordBatch.from_pydict(columns)

    def facts_after(self, rows: Chunk, items: pa.RecordBatch, parents: NDArray[np.integer]) -> FactNumbers:
        return facts_after_map(rows.data, items, parents, rows.origins[:, FACTS])


def _passed_through(columns: dict[str, Any], rows: pa.RecordBatch) -> dict[str, pa.Array]:
    """Return the columns of JSON that a function gave back as it got them, in their exact form."""
    names = [field.name for field in rows.schema if field.type == JSON and field.name in columns]
    return {name: rows[name] for name in names if as_column(name, columns[name]).equals(typed(rows[name]))}


def _as_columns(results: list[Any], rows: pa.RecordBatch) -> dict[str, list[Any]]:
    """Return the columns that any result sets. A row whose result lacks one keeps its old value there."""
    for index, result in enumerate(results):
        if not isinstance(result, Mapping):
            raise RowError(f"the function given to .map must return a dict, not {type(result).__name__}", index)
    columns = {}
    for name in dict.fromkeys(name for result in results for name in result):
        keeps_old = name in rows.schema.names and any(name not in result for result in results)
        old = values_of(rows[name]) if keeps_old else [None] * len(results)
        columns[name] = [result.get(name, value) for result, value in zip(results, old, strict=True)]
    return columns
