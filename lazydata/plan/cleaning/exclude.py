"""The stage that drops texts which share a long run of words with a test set."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import list_lengths, numpy_values
from lazydata.base.errors import LazyDataError
from lazydata.base.values.json_text import JSON, values_of
from lazydata.order.checks import ItemsChanged
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage
from lazydata.order.stages.read import Read
from lazydata.order.stages.transform import Made, kept
from lazydata.order.stages.where import Where
from lazydata.plan.cleaning.step import TextStep
from lazydata.plan.one_epoch import one_epoch
from lazydata.plan.sourcing import sourced_again
from lazydata.text.cleaning.overlap import FEWEST_WORDS, Index, runs_of


class TestSet:
    """The rows to keep out of training. They are read once, when their index is first needed."""

    def __init__(self, rows: Stage, words: int, index: Index | None = None) -> None:
        self.rows, self.words, self._index = rows, words, index
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return TestSet, (self.rows, self.words, self._index)

    @property
    def index(self) -> Index:
        if self._index is None:
            with self._lock:
                self._index = self._index or Index.of(self._runs())
        return self._index

    @property
    def arguments(self) -> dict[str, Any] | None:
        """The arguments of `ld.source` that give the rows, if there is nothing more to them."""
        read = self.rows.input if isinstance(self.rows, Where) else self.rows
        return read.arguments if isinstance(read, Read) else None

    def _runs(self) -> Iterator[NDArray[np.int64]]:
        total = unusable = 0
        with one_epoch(self.rows) as (_, chunks):
            for chunk in chunks:
                is_usable, longest = np.zeros(len(chunk), np.bool_), np.zeros(len(chunk), np.int64)
                found = [pair for column in chunk.data.columns for pair in _texts_in(column, np.arange(len(chunk)))]
                for texts, owners in found:
                    np.maximum.at(longest, owners, list_lengths(texts))
                for texts, owners in found:
                    runs, has_run = runs_of(texts, self.words, list_lengths(texts) == longest[owners])
                    is_usable[owners[has_run]] = True
                    yield runs
                total, unusable = total + len(chunk), unusable + int((~is_usable).sum())
        if total == unusable:
            raise LazyDataError(
                f"none of the {total:,} rows to exclude has a text of {FEWEST_WORDS} words; check their columns"
            )
        if unusable:
            warnings.warn(
                f"{unusable:,} of the {total:,} rows to exclude are too short to tell a copy from chance, and are not "
                "looked for",
                stacklevel=1,
            )


def _texts_in(column: pa.Array, owners: NDArray[np.int64]) -> Iterator[tuple[pa.Array, NDArray[np.int64]]]:
    """Yield the texts at any depth of a column, with the row of each."""
    kind = column.type
    if kind == JSON:
        found = [
            (text, owner) for value, owner in zip(values_of(column), owners, strict=True) for text in _leaves(value)
        ]
        yield pa.array([text for text, _ in found], pa.large_string()), np.array([own for _, own in found], np.int64)
    elif kind in (pa.string(), pa.large_string(), pa.string_view()):
        yield column.cast(pa.large_string()), owners
    elif pa.types.is_dictionary(kind):
        yield from _texts_in(column.dictionary_decode(), owners)
    elif pa.types.is_struct(kind):
        for field in column.flatten():
            yield from _texts_in(field, owners)
    elif pa.types.is_map(kind):
        yield from _texts_in(pa.ListArray.from_arrays(column.offsets, column.items), owners)
    elif isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        yield from _texts_in(
            column.flatten(), np.repeat(owners, numpy_values(pc.list_value_length(column).fill_null(0)))
        )


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


@dataclass(frozen=True)
class Exclude(TextStep):
    test_set: TestSet

    name = "exclude"

    def describe(self) -> Settings:
        return {"text": self.text, "words": self.test_set.words, "digest": self.test_set.index.digest}

    def stored_arguments(self) -> dict[str, Any] | None:
        return self.test_set.arguments

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage:
        """The stored test set is the model's, or else is read again by the `arguments` that a change adds."""
        places = [model.test_set] if type(model) is Exclude else []
        places += [TestSet(found.rows, settings["words"]) for found in places if found.words != settings["words"]]
        if settings.get("arguments"):
            places.append(TestSet(sourced_again(settings["arguments"]), settings["words"]))
        for test_set in places:
            with suppress(LazyDataError):
                if test_set.index.digest == settings["digest"]:
                    return cls(inputs[""], settings["text"], test_set)
        return _Lost(inputs[""], settings["text"], test_set=TestSet(inputs[""], settings["words"]), settings=settings)

    def prepare(self) -> None:
        self.test_set.index.matches(pa.array(["a"], pa.large_string()))

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        return kept(rows, self.test_set.index.matches(self.texts(rows)) < 0, lane, "excluded_rows")


@dataclass(frozen=True)
class _Lost(Exclude):
    """Stands for a stored stage whose test set cannot be read again."""

    settings: Settings

    def describe(self) -> Settings:
        return {name: value for name, value in self.settings.items() if name != "arguments"}

    def prepare(self) -> None:
        pass

    def apply(self, rows: Chunk, lane: Lane) -> NoReturn:
        raise ItemsChanged(
            "the test set that the run excluded is gone or has changed, and the change needs it to tell which rows "
            "were given. Keep it as it was and add another .exclude, or also allow 'repeats', to give some rows again"
        )
