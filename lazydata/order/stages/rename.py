"""The stage that renames and removes columns."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.values.column_facts import FactNumbers, renamed
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.lane import Lane
from lazydata.order.stages.transform import Made, Transform


@dataclass(frozen=True)
class Rename(Transform):
    names: dict[str, str | None]
    """The new name of each column that changes, or None to remove it."""

    name = "rename"

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if columns is None else self.requires(columns)

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        former = {new: old for old, new in self.names.items()}
        for name in columns:
            if name in self.names and name not in former:
                raise LazyDataError(f"the column {name!r} is needed after it was renamed or removed; keep it")
        return tuple(former.get(name, name) for name in columns)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        present = rows.data.schema.names
        if lane.demand.columns is None and (absent := [name for name in self.names if name not in present]):
            message = f"there is no column {absent} to rename or remove, only {present}"
            if lane.order.refuses_doubts and any(self.names[name] in present for name in absent):
                raise RowError(f"{message}, so another column would pass for it; check the spelling")
            lane.runtime.warn(f"columns {absent}", message)
        new = {name: renamed_to for name in present if (renamed_to := self.names.get(name, name)) is not None}
        if len(set(new.values())) < len(new):
            raise RowError(f"renaming {self.names} gives two of {present} the same name; remove one of them first")
        return Made(rows.data.select(list(new)).rename_columns(list(new.values())), np.arange(len(rows)))

    def facts_after(self, rows: Chunk, items: pa.RecordBatch, parents: NDArray[np.integer]) -> FactNumbers:
        former = {new: name for name in rows.data.schema.names if (new := self.names.get(name, name)) is not None}
        numbers, kinds = np.unique(rows.origins[:, FACTS], return_inverse=True)
        return np.array([renamed(number, former) for number in numbers.tolist()], np.uint64)[kinds]
