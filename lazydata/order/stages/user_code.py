"""What the stages that run a user's function on rows have in common."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from lazydata.base.errors import RowError
from lazydata.base.values.json_text import (
    JSON,
    NOT_CONVERTIBLE,
    dicts_of,
    exact_column,
    lists_of,
    typed_rows,
    values_of,
)
from lazydata.order.chunk import Chunk
from lazydata.order.stage import Settings, Stage
from lazydata.order.stages.transform import Transform

Batched = bool | Literal["dict", "arrow"]


@dataclass(frozen=True)
class UserCode(Transform):
    function: Callable[[Any], Any]
    batched: Batched

    @property
    def group(self) -> int:
        return 256

    def describe(self) -> Settings:
        """Code cannot be described. A resume checks its results instead."""
        return {}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        return model and model.with_inputs(inputs)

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


def as_column(what: str, values: Any) -> pa.Array:
    """Return what a function gave for a column as an array. `what` names it in an error."""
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
