"""The ways in which a task takes its rows: as typed columns, as whole rows, or as running text."""

from dataclasses import dataclass, replace

import pyarrow as pa

from lazydata.base.rows import DocumentMarks
from lazydata.base.values.json_text import typed_rows
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.where import Where
from lazydata.sources.file_source import FileSource
from lazydata.tasks.seams import without_seams


class Reading:
    """The usual way to take rows: the task gets the columns that it names, with JSON values given Arrow types."""

    def input_stage(self, rows: Stage, row_step: str | None = None) -> Stage:
        """Return the stage that gives `rows` to the task. `row_step` names a step above them that looks at each row."""
        return rows

    def columns_to_read(self, named: tuple[str, ...]) -> tuple[str, ...] | None:
        """Return the columns to read, given those that the task and `keep=` name. None stands for all."""
        return tuple(dict.fromkeys(named))

    def rows_for_task(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows in the form that the task's `build` expects."""
        return typed_rows(rows)

    def kept_column(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        """Return the values of a column that is copied from the rows onto their instances."""
        return rows[name]


class WholeRows(Reading):
    """The task gets all columns, with JSON values as they are."""

    def columns_to_read(self, named: tuple[str, ...]) -> None:
        return None

    def rows_for_task(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows


@dataclass(frozen=True)
class RunningText(Reading):
    """The task gets the text of plain files as it runs, in pieces, and must remove each `SEAM` from them.

    Token files without an index come in the same way, cut at the task's own `marks` where they have those.
    """

    marks: DocumentMarks
    own_step: str | None = None
    """Names a user's `build`, which looks at each row before the built-in one does, and so cannot be given pieces."""

    def input_stage(self, rows: Stage, row_step: str | None = None) -> Stage:
        """Have the sources of `rows` give running text, unless a step above a source looks at its rows."""
        if isinstance(rows, Read):
            if not isinstance(rows.source, FileSource):
                return rows
            return replace(rows, source=rows.source.for_documents(row_step or self.own_step, self.marks))
        if not (isinstance(rows, Mix | Rename | Shuffle) or rows.takes_running_text):
            row_step = "where=" if isinstance(rows, Where) else f".{rows.name}"
        if isinstance(rows, Mix):
            rows = replace(rows, idle={name: self.input_stage(idle, row_step) for name, idle in rows.idle.items()})
        return rows.with_inputs({name: self.input_stage(below, row_step) for name, below in rows.inputs().items()})

    def kept_column(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        return without_seams(rows, name)[0][name]
