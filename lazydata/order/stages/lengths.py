"""The stage that keeps instances by their number of tokens."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from lazydata.base.errors import RowError
from lazydata.order.chunk import HALF_USED, Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Words
from lazydata.order.stages.transform import Made, Transform, kept


@dataclass(frozen=True)
class Lengths(Transform):
    min_tokens: int
    max_tokens: int | None

    name = "lengths"
    added_by = removed_by = ("task", "filters")

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return columns

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        if "input_ids" not in rows.data.schema.names:
            raise RowError(".filter_length counts input_ids, and this task makes none")
        # What a change has left of a document is judged by the whole of it.
        whole_lengths = rows.origins[:, HALF_USED]
        lengths = np.where(whole_lengths, whole_lengths, pc.list_value_length(rows.data["input_ids"]).to_numpy())
        fits = (self.min_tokens <= lengths) & (lengths <= (self.max_tokens or np.inf))
        return kept(rows, fits, lane, "filtered_instances")

    def words_for(self, setting: str) -> Words:
        return self.added_by
