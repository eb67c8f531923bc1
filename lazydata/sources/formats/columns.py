"""Picks and renames columns, and gives them the types that later stages rely on."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.values.column_facts import renamed, stamp_of, stamped
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES, TOO_LARGE

ColumnChoice = str | Sequence[str] | Mapping[str, str] | None
_TEXT_NAMES = ("text", "content", "body", "document", "article", "raw_content", "sentence")


class MissingColumn(LazyDataError):
    """A format lacks a wanted column. The reader puts the names of the source and the file before the message."""


def require(wanted: Iterable[str] | None, present: Sequence[str]) -> None:
    """Raise `MissingColumn` unless every `wanted` column is `present`."""
    for name in wanted or ():
        if name not in present:
            raise MissingColumn(f"has no column {name!r}; its columns are {list(present)}. {_remedy(name, present)}")


def spelled_as(wanted: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return a header's `names`, with a wanted one that it lacks in place of the only one that differs just in case."""
    spelled, wanted = list(names), set(wanted)
    for name in sorted(wanted - set(names)):
        alike = [place for place, other in enumerate(names) if other.casefold() == name.casefold()]
        if len(alike) == 1 and spelled[alike[0]] not in wanted:
            spelled[alike[0]] = name
    return spelled


def _remedy(name: str, present: Sequence[str]) -> str:
    """Return advice for a missing column, with an example that is valid both in Python and in a recipe."""
    likely = difflib.get_close_matches(name, present, n=1)
    likely += [usual for usual in _TEXT_NAMES if usual in present and name == "text"]
    example = {likely[0] if likely else "its name": name}
    if "qas" in present:
        return "For questions that are nested as in SQuAD, pass format='squad'"
    return f"Name one of those in the task or step that reads it, or rename it in the source, as in columns={example}"


def _refuse_row(row: int, cause: str) -> None:
    raise RowError(cause, row)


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
        return None if self.pairs is None else list(dict.fromkeys(stored for stored, _ in self.pairs))

    def describe(self) -> list[list[str]] | None:
        return None if self.pairs is None else [list(pair) for pair in self.pairs]

    def with_stand_in(self, stored: str, name: str, wanted: Sequence[str] | None) -> "Columns":
        """Return columns that also deliver `stored` as `name`, if that is `wanted` and no other column has the name."""
        if wanted is None or name not in wanted:
            return self
        pairs = self.pairs or tuple((other, other) for other in wanted if other != name)
        return self if any(delivered == name for _, delivered in pairs) else Columns((*pairs, (stored, name)))

    def narrow(self, names: Sequence[str] | None, source: str) -> "Columns":
        """Return only the columns that are delivered as `names`, in that order."""
        if names is None:
            return self
        names = list(dict.fromkeys(names))
        if self.pairs is None:
            return Columns(tuple((name, name) for name in names))
        stored = {delivered: stored for stored, delivered in self.pairs}
        for name in names:
            if name not in stored:
                raise LazyDataError(
                    f"source {source} has no column {name!r}, since its option columns= keeps only {list(stored)}. "
                    f"Add {name!r} there, or rename a column to it, as in columns={ {self.pairs[-1][0]: name} }"
                )
        return Columns(tuple((stored[name], name) for name in names))

    def deliver(self, batch: pa.RecordBatch, bad_row: Callable[[int, str], None] = _refuse_row) -> pa.RecordBatch:
        """Return the chosen columns under their new names, with text as `large_string` that is valid UTF-8.

        `bad_row` gets the index and the fault of each unusable row. If it returns, the row is left out.
        """
        if self.pairs == ():
            return batch.select([])
        pairs = self.pairs or [(name, name) for name in batch.schema.names]
        require(self.stored, batch.schema.names)
        if not pairs:
            return batch
        arrays = [decode_dictionary(batch.column(stored)) for stored, _ in pairs]
        faults = dict(
            fault for (stored, _), array in zip(pairs, arrays, strict=True) for fault in _faults(array, stored)
        )
        for row in sorted(faults):
            bad_row(row, faults[row])
        facts = renamed(stamp_of(batch), {delivered: stored for stored, delivered in pairs})
        batch = stamped(pa.RecordBatch.from_arrays(arrays, [delivered for _, delivered in pairs]), facts)
        return batch.filter(pa.array([row not in faults for row in range(len(batch))])) if faults else batch


def decode_dictionary(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = _widen_strings(column.dictionary).take(column.indices)
    return _widen_strings(column)


def _faults(column: pa.Array, name: str) -> Iterator[tuple[int, str]]:
    """Yield the index and the fault of each row whose value is too large or is not UTF-8."""
    # The scans by rows happen only where something is wrong.
    if column.type == pa.large_string() and column.nbytes > MAX_DOCUMENT_BYTES:
        sizes = pc.binary_length(column).fill_null(0).to_pylist()
        yield from ((row, TOO_LARGE) for row, size in enumerate(sizes) if size > MAX_DOCUMENT_BYTES)
    if not has_only_utf8(column):
        for row in range(len(column)):
            if not has_only_utf8(pa.concat_arrays([column[row : row + 1]])):
                yield row, f"column {name!r} is not valid UTF-8; pass a text file's encoding=, or remove the row"


def _widen_strings(column: pa.Array) -> pa.Array:
    return column.cast(pa.large_string()) if isinstance(column, pa.StringArray | pa.StringViewArray) else column


def has_only_utf8(column: pa.Array) -> bool:
    """Return whether all the text in a column, at any depth, is UTF-8."""
    column = _widen_strings(column)
    if column.type == pa.large_string():
        return is_utf8(column)
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
