"""Picks and renames columns, and gives them the types that later stages rely on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lazydata.errors import LazyDataError, RowError
from lazydata.sources.utf8 import is_utf8

ColumnChoice = str | Sequence[str] | Mapping[str, str] | None


class MissingColumn(LazyDataError):
    """Raised by a format. The reader, which knows the names of the source and the file, puts them in front."""


def require(wanted: Iterable[str] | None, present: Sequence[str]) -> None:
    for name in wanted or ():
        if name not in present:
            example = {present[0] if present else "its name": name}
            raise MissingColumn(
                f"has no column {name!r}; its columns are {list(present)}. "
                f"Name one of those, or rename it as in columns={example}"
            )


@dataclass(frozen=True)
class Columns:
    """Pairs of (name as stored, name as delivered); None for every column as it is."""

    pairs: tuple[tuple[str, str], ...] | None

    @classmethod
    def parse(cls, choice: ColumnChoice) -> "Columns":
        if choice is None:
            return cls(None)
        pairs: tuple[tuple[Any, Any], ...]
        if isinstance(choice, Mapping):
            pairs = tuple(choice.items())
        else:
            pairs = tuple((name, name) for name in (choice if isinstance(choice, list | tuple) else [choice]))
        if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
            raise LazyDataError(f"columns={choice!r} is not usable; pass ['text'], or {{'content': 'text'}} to rename")
        if len({delivered for _, delivered in pairs}) < len(pairs):
            raise LazyDataError(f"columns={choice!r} gives two columns the same name; make the names differ")
        return cls(pairs)

    @property
    def stored(self) -> list[str] | None:
        return None if self.pairs is None else [stored for stored, _ in self.pairs]

    def describe(self) -> list[list[str]] | None:
        return None if self.pairs is None else [list(pair) for pair in self.pairs]

    def narrow(self, names: Sequence[str] | None, source: str) -> "Columns":
        """Only the columns that are delivered as `names`, in that order."""
        if names is None:
            return self
        names = list(dict.fromkeys(names))
        if self.pairs is None:
            return Columns(tuple((name, name) for name in names))
        stored = {delivered: stored for stored, delivered in self.pairs}
        for name in names:
            if name not in stored:
                raise LazyDataError(
                    f"source {source} has no column {name!r}; its columns are {list(stored)}. "
                    "Name one of those, or add it to the source's columns="
                )
        return Columns(tuple((stored[name], name) for name in names))

    def deliver(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The chosen columns under their new names, with text as `large_string` that is valid UTF-8."""
        if self.pairs == ():
            return batch.select([])
        pairs = self.pairs or [(name, name) for name in batch.schema.names]
        require(self.stored, batch.schema.names)
        if not pairs:
            return batch
        arrays = [_plain(batch.column(stored), stored) for stored, _ in pairs]
        return pa.RecordBatch.from_arrays(arrays, [delivered for _, delivered in pairs])


def _plain(column: pa.Array, name: str) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = _widened(column.dictionary).take(column.indices)
    column = _widened(column)
    if not _is_valid(column):
        # The scan by rows runs only on the way to an error.
        row = next((row for row in range(len(column)) if not _is_valid(pa.concat_arrays([column[row : row + 1]]))), 0)
        raise RowError(f"column {name!r} is not valid UTF-8; convert the data to UTF-8 or remove the row", row)
    return column


def _widened(column: pa.Array) -> pa.Array:
    return column.cast(pa.large_string()) if column.type in (pa.string(), pa.string_view()) else column


def _is_valid(column: pa.Array) -> bool:
    if column.type == pa.large_string():
        return is_utf8(column)
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
