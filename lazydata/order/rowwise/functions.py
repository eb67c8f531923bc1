"""The stages that run a user's function on rows: filter and map."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.errors import RowError
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.lane import Lane
from lazydata.order.rowwise.mapped_facts import facts_after_map
from lazydata.order.transform import Made, Transform, kept
from lazydata.values.column_facts import FactNumbers
from lazydata.values.json_text import (
    JSON,
    NOT_CONVERTIBLE,
    dicts_of,
    exact_column,
    lists_of,
    typed,
    typed_rows,
    values_of,
)


class _Lists(dict[str, list[Any]]):
    """Stands in for an Arrow batch, whose length is that of its columns."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        super().__init__(lists_of(rows))
        self._rows = len(rows)

    def __len__(self) -> int:
        return self._rows


@dataclass(frozen=True)
class _UserCode(Transform):
    function: Callable[[Any], Any]
    batched: bool | Literal["dict"]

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
        return [self.call(row, index) for index, row in enumerate(dicts_of(rows.data))]

    def call_batched(self, rows: Chunk, lane: Lane) -> Any:
        """Code from `datasets` expects lists, and goes wrong in silence on Arrow's scalars, which equal no string.

        So a function is also tried on lists, until it shows which of the two it needs.
        """
        seen = lane.runtime.computed.load((id(self), "argument"), Counter[str])
        if self.batched == "dict":
            return self.call(lists_of(rows.data), 0)
        if seen["needs lists"]:
            return self.call(_Lists(rows.data), 0)
        failure = result = None
        try:
            result = self.call(typed_rows(rows.data), 0)
        except RowError as error:
            failure = error
        if failure is None and (seen["needs Arrow"] or not self.is_doubtful(result, is_first=not seen["tried"])):
            return result
        seen["tried"] += 1
        try:
            of_lists = self.call(_Lists(rows.data), 0)
        except RowError as error:
            if failure is None:
                seen["needs Arrow"] += 1
                return result
            if repr(error.__cause__) == repr(failure.__cause__):
                raise failure from failure.__cause__
            raise RowError(f"{failure}. On a dict of lists it raised {error.__cause__!r}") from failure.__cause__
        if failure is None and _values(of_lists) == _values(result):
            return result
        seen["needs lists"] += 1
        lane.runtime.warn(
            f"lists for {id(self)}",
            f"the function given to .{self.name} goes wrong on the Arrow batch that batched=True stands for, so it "
            "gets a dict of lists, as in datasets; pass batched='dict' to say so",
        )
        return of_lists

    def is_doubtful(self, result: Any, *, is_first: bool) -> bool:
        """Whether Python code may have gone through the values one by one."""
        columns = result.values() if isinstance(result, Mapping) else [result]
        return is_first or not all(map(_is_varied_arrow, columns))


def _is_varied_arrow(values: Any) -> bool:
    if isinstance(values, pa.BooleanArray):
        return bool(values.true_count and values.false_count)
    return isinstance(values, pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table)


def _values(result: Any) -> str | None:
    if isinstance(result, pa.RecordBatch | pa.Table):
        result = result.to_pydict()
    with suppress(RowError):
        columns = result if isinstance(result, Mapping) else {"": result}
        return repr({name: values_of(_column(name, values)) for name, values in columns.items()})
    return None


@dataclass(frozen=True)
class Filter(_UserCode):
    name = "filter"

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        if not self.batched:
            return kept(rows, np.array([bool(verdict) for verdict in self.call_per_row(rows)]), lane, "filtered_rows")
        verdicts = _column("the filter's result", self.call_batched(rows, lane))
        if len(verdicts) != len(rows) or verdicts.type != pa.bool_():
            raise RowError(f"a batched filter must return {len(rows)} booleans, not {len(verdicts)} of {verdicts.type}")
        return kept(rows, verdicts.fill_null(False).to_numpy(zero_copy_only=False), lane, "filtered_rows")


@dataclass(frozen=True)
class Map(_UserCode):
    name = "map"

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return ()

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        result = self.call_batched(rows, lane) if self.batched else _as_columns(self.call_per_row(rows), rows.data)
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
            raise RowError(f"the map left columns of lengths {lengths}; return an Arrow batch to replace all of them")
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
