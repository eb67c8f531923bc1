"""What the stages that run a user's function on rows have in common."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import RowError
from lazydata.base.rng import derive, draws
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
    function: Callable[..., Any]
    batched: Batched
    with_key: bool = False

    @property
    def group(self) -> int:
        return 256

    def describe(self) -> Settings:
        """Code cannot be described. A resume checks its results instead."""
        return {}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        return model and model.with_inputs(inputs)

    def call(self, arguments: Sequence[Any], index: int) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            where = " in the batch that starts here" if self.batched else ""
            raise RowError(f"the function given to .{self.name} raised {error!r}{where}{self.hint}", index) from error

    def call_per_row(self, rows: Chunk) -> list[Any]:
        keys = [self._keys(rows).tolist()] if self.with_key else []
        return [self.call(row, index) for index, row in enumerate(zip(dicts_of(rows.data), *keys, strict=True))]

    def call_batched(self, rows: Chunk) -> Any:
        is_arrow = self.batched == "arrow"
        arguments: list[Any] = [typed_rows(rows.data) if is_arrow else lists_of(rows.data)]
        if self.with_key:
            arguments.append(self._keys(rows) if is_arrow else self._keys(rows).tolist())
        return self.call(arguments, 0)

    def _keys(self, rows: Chunk) -> NDArray[np.int64]:
        """Return keys that have nothing in common with a task's draws, or with those of another step.

        A step that a change has added passes on the rows' keys as they were. So it is told apart by its place.
        """
        keyed_below = sum(isinstance(stage, UserCode) and stage.with_key for _, stage in self.input.walk())
        salt = derive("user", self.is_added and keyed_below + 1)
        return (draws(rows.keys ^ np.uint64(salt), 0) >> np.uint64(1)).astype(np.int64)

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
