"""Short digests by which a resume tells that it has made the same items as the stored run.

A stage that is part way through a window, a group or a row ends its cursor with a digest of that. States and ledgers
hold the digests, so the way they are computed can never change.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lazydata.base.buffers import ragged, utf8
from lazydata.base.errors import BadData, LazyDataError
from lazydata.base.values.json_text import JSON
from lazydata.order.chunk import Chunk, Cursor
from lazydata.order.lane import Lane

MARK = "#"
"""Begins a check. No other text in a cursor begins with it."""

_ID_COLUMNS = "input_ids", "labels"
_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray
_OTHER_TEXTS = pa.BinaryArray, pa.LargeBinaryArray, pa.FixedSizeBinaryArray, pa.StringViewArray, pa.BinaryViewArray
_OBJECTS = r'^[^"\d]*\{'  # JSON of an object or a list of objects, which need not be parsed.


class ItemsChanged(BadData):
    """The items that a resume has made again are not those of the stored run."""


def split_check(cursor: Cursor) -> tuple[Cursor, str | None]:
    """Return a stage's cursor without its check, and the check if it has one."""
    if cursor and isinstance(cursor[-1], str) and cursor[-1].startswith(MARK):
        return cursor[:-1], cursor[-1]
    return cursor, None


def verify(stored: str | None, current: str | None, lane: Lane, step: str) -> None:
    """Refuse to go on unless the checks agree. The cursors of earlier releases have none."""
    if stored is None and lane.runtime.needs_checks:
        raise LazyDataError(
            "the state is from an earlier release, so it cannot tell which of the filters is new; go on without the "
            "new one for a few steps, and add it at the next checkpoint"
        )
    if stored not in (None, current):
        source = f" of '{lane.path}'" if lane.path else ""
        raise ItemsChanged(
            f"the items at the {step} step{source} are not those that the state was saved with, so going on would lose "
            "some rows and repeat others. The data, or the code of a filter, map or task, has changed or is random: "
            "restore it. To leave out more rows, keep each filter as it was, add a new .filter and allow 'filters'. "
            "If the old code or data is gone, load the merged state of all ranks and allow 'repeats', which gives "
            "some rows again"
        )


def check_of_numbers(numbers: np.ndarray) -> str:
    return _as_check(xxhash.xxh3_64(np.ascontiguousarray(numbers, "<u8").data))


def check_of_items(chunks: Sequence[Chunk], lane: Lane, *, built: bool) -> str:
    """Return a digest of the items' keys, sizes, texts, numbers and ids.

    It is the same wherever the chunks end, and however far their neighbours have widened their types.
    """
    keys, sizes = xxhash.xxh3_64(), xxhash.xxh3_64()
    by_column: dict[tuple[str, str], Any] = defaultdict(xxhash.xxh3_64)
    for chunk in chunks:
        keys.update(chunk.keys.data)
        names = lane.measured_names(chunk.data)
        if not (built and "input_ids" in names):  # The ids bring their own lengths.
            sizes.update(lane.sizes(chunk.data, built=built).data)
        for name in names:
            column = chunk.data[name]
            for kind, content in _instance_contents(name, column) if built else _contents(column):
                if len(content):
                    by_column[name, kind].update(content)
    parts = [keys, sizes, *(by_column[column] for column in sorted(by_column))]
    return _as_check(xxhash.xxh3_64(b"".join(part.digest() for part in parts)))


def _as_check(hasher: Any) -> str:
    return MARK + hasher.hexdigest()[:8]


def _contents(column: pa.Array) -> Iterator[tuple[str, Any]]:
    """Yield the bytes of the texts and numbers in a column, also inside lists. Other values count only by size."""
    column = column.drop_null() if column.null_count else column
    kind = column.type
    if kind == JSON:
        texts = column.storage
        for text in texts.filter(pc.invert(pc.match_substring_regex(texts, _OBJECTS))).to_pylist():
            yield from _json_contents(json.loads(text))
    elif pa.types.is_dictionary(kind):
        yield from _contents(column.dictionary_decode())
    elif isinstance(column, _LISTS):
        yield from _contents(column.flatten())
    elif isinstance(column, pa.StringArray | pa.LargeStringArray):
        yield "text", utf8(column)[0]
    elif isinstance(column, _OTHER_TEXTS):
        yield "text", utf8(column.cast(pa.large_binary()).view(pa.large_string()))[0]
    elif pa.types.is_integer(kind):
        yield "number", column.to_numpy().astype("<f8")
    elif pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        yield "number", _numbers(column.cast(pa.float64()).to_numpy())


def _json_contents(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `_contents` would if the value had a type of Arrow's, as it may have among other neighbours."""
    if isinstance(value, list):
        for element in value:
            yield from _json_contents(element)
    elif isinstance(value, str):
        yield "text", value.encode(errors="replace")
    elif type(value) in (int, float):
        yield "number", _numbers([float(str(value))])


def _instance_contents(name: str, column: pa.Array) -> Iterable[tuple[str, Any]]:
    """Do as `_contents` for a column of instances. Their other lists mostly follow from the ids and labels."""
    if not isinstance(column, _LISTS):
        return _contents(column)
    if name not in _ID_COLUMNS:
        return ()
    if isinstance(column, pa.FixedSizeListArray) or not pa.types.is_integer(column.type.value_type):
        return _contents(column)
    ids, offsets = ragged(column.drop_null() if column.null_count else column)
    return ("ids", ids.astype("<u2", copy=False)), ("lengths", offsets[1:] - offsets[:-1])


def _numbers(values: Any) -> np.ndarray:
    numbers = np.asarray(values, "<f8") + 0.0  # That makes -0.0 equal 0.
    return numbers[np.isfinite(numbers)]
