"""What the steps on a column of text have in common."""

from dataclasses import dataclass, field

import pyarrow as pa

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.values.json_text import typed
from lazydata.order.chunk import Chunk
from lazydata.order.stage import Words
from lazydata.order.stages.transform import Transform
from lazydata.tasks.task import text_column


@dataclass(frozen=True)
class TextStep(Transform):
    """A step that never bears on the order of the rows that it keeps. So a run may gain, change or lose it."""

    text: str
    is_added: bool = field(default=True, kw_only=True)

    added_by = removed_by = ("filters",)

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if columns is None else tuple(dict.fromkeys((*columns, self.text)))

    def words_for(self, setting: str) -> Words:
        return ("filters",)

    def texts(self, rows: Chunk) -> pa.Array:
        """Return the rows' texts, or refuse a column that is missing or holds something else."""
        if self.text not in rows.data.schema.names:
            names = rows.data.schema.names
            raise RowError(f"there is no column '{self.text}', only {names}; name one with .{self.name}(..., text=)")
        try:
            return text_column(pa.record_batch({self.text: typed(rows.data[self.text])}), self.text)
        except LazyDataError as error:
            raise RowError(str(error)) from None

    def with_texts(self, rows: pa.RecordBatch, texts: pa.Array) -> pa.RecordBatch:
        return rows.set_column(rows.schema.get_field_index(self.text), self.text, texts)
