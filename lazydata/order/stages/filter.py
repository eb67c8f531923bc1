"""The stage that keeps the rows which a user's function chooses."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lazydata.base.errors import RowError
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stages.transform import Made, kept
from lazydata.order.stages.user_code import UserCode, as_column


@dataclass(frozen=True)
class Filter(UserCode):
    name = "filter"
    added_by = ("filters",)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        if not self.batched:
            return kept(rows, np.array([bool(verdict) for verdict in self.call_per_row(rows)]), lane, "filtered_rows")
        verdicts = as_column("the filter's result", self.call_batched(rows))
        if len(verdicts) != len(rows) or verdicts.type != pa.bool_():
            raise RowError(
                f"a batched filter must return {len(rows)} booleans, not {len(verdicts)} of {verdicts.type}{self.hint}"
            )
        return kept(rows, verdicts.fill_null(False).to_numpy(zero_copy_only=False), lane, "filtered_rows")
