"""The stage that keeps the rows which meet the conditions of `where=`."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from lazydata.base.values.conditions import Conditions
from lazydata.order.chunk import FILE, Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage
from lazydata.order.stages.read import Read
from lazydata.order.stages.transform import Made, Transform, kept

HIDDEN = "where:"  # Marks the columns that are read for conditions alone.


@dataclass(frozen=True)
class Where(Transform):
    conditions: Conditions

    name = "where"
    added_by = ("filters",)

    def __post_init__(self) -> None:
        if self.is_added and isinstance(self.input, Read):  # The run's deal rests on the blocks that it began with.
            object.__setattr__(self, "input", replace(self.input, source=self.input.source.with_all_blocks()))

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if columns is None else tuple(dict.fromkeys((*columns, *self.conditions.columns)))

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        data = rows.data
        if missing := [name for name in self.conditions.columns if name not in data.schema.names]:
            # A key may be missing from a stretch of a JSON file. This raises the source's own error if it has none.
            lane.runtime.reader(lane.path, tuple(missing)).blocks(int(rows.origins[0, FILE]))
        verdicts = self.conditions.verdicts(
            lambda test: test.holds(pa.nulls(len(rows)) if test.column in missing else data[test.column])
        )
        data, parents, *_ = kept(rows, verdicts, lane, "filtered_rows")
        return Made(data.drop_columns([name for name in data.schema.names if name.startswith(HIDDEN)]), parents)

    def describe(self) -> dict[str, Any]:
        return {"conditions": repr(self.conditions)}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        """The conditions are stored only as people read them, so they come from the model."""
        return model.with_inputs(inputs) if model and model.describe() == settings else None
