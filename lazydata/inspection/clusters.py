"""Finds columns whose values come in clusters: batches hold fewer different ones than a full shuffle would give."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.base.rows import Reader
from lazydata.order.chunk import FILE, ROW, SOURCE, Chunk
from lazydata.order.lane import Runtime

_Place = tuple[int, int, int]  # File, block and row.
_SAMPLED_FILES, _SAMPLED_BLOCKS, _SAMPLED_ROWS = 16, 32, 512
_BLOCK_SECONDS = 0.5
_LONGEST_VALUE = 100
_POOR_QUALITY = 0.6


def cluster_warnings(runtime: Runtime, batches: Sequence[Chunk], seconds: float) -> Iterator[str]:
    """Yield a warning for each column whose values come in clusters in these batches.

    The columns are read again, also those that the task does not read. A source that takes too long is passed over.
    """
    deadline = time.monotonic() + seconds
    for path, number in runtime.numbers.items():
        origins = (batch.origins[batch.origins[:, SOURCE] == number, FILE : ROW + 1] for batch in batches)
        places = [set(map(tuple, batch_origins.tolist())) for batch_origins in origins]
        if max(map(len, places), default=0) < 4:
            continue
        with suppress(LazyDataError, TimeoutError):  # A column that the run never reads may be unreadable.
            source = runtime.sources[path]
            if not (names := _short_columns(source.open(runtime.session, None), *min(set().union(*places))[:2])):
                continue
            reader = source.open(runtime.session, names)
            rows, overall = _rows_at(reader, set().union(*places), deadline), _sample(reader, deadline)
            for name in names:
                shares = np.array(list(Counter(row[name] for row in overall).values())) / len(overall)
                found = np.mean([len({rows[place][name] for place in in_batch}) for in_batch in places if in_batch])
                perfect = np.mean([np.sum(1 - (1 - shares) ** len(in_batch)) for in_batch in places if in_batch])
                if perfect >= 1.5 and found - 1 < _POOR_QUALITY * (perfect - 1):
                    yield (
                        f"The column '{name}' of '{runtime.label(path)}' is clustered: a batch has {found:.1f} of its "
                        f"values, and would have about {perfect:.1f} after a full shuffle. Set `shuffle`. If that is "
                        "done, store the rows in more files or smaller row groups, or without compression."
                    )


def _short_columns(reader: Reader, file: int, block: int) -> list[str]:
    """Return the names of a block's columns that hold integers, booleans or short texts."""
    rows = next(reader.read(file, block, slice(0, 256)))
    return [
        name
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
        if pa.types.is_integer(column.type)
        or pa.types.is_boolean(column.type)
        or (column.type == pa.large_string() and column.nbytes < _LONGEST_VALUE * len(rows))
    ]


def _rows_at(reader: Reader, places: set[_Place], deadline: float) -> dict[_Place, dict[str, Any]]:
    """Return the row at each place, or raise `TimeoutError` at the deadline."""
    by_block, found = defaultdict(list), dict[_Place, dict[str, Any]]()
    for file, block, row in sorted(places):
        by_block[file, block].append(row)
    for (file, block), rows in by_block.items():
        wanted = np.bincount(rows).astype(bool)
        values = []
        for batch in reader.read(file, block, slice(0, len(wanted)), wanted):
            values += batch.to_pylist()
            if time.monotonic() > deadline:
                raise TimeoutError
        if len(values) < len(rows):  # Damage in these columns was skipped, so the rows have other numbers.
            raise LazyDataError
        found |= {(file, block, row): value for row, value in zip(rows, values, strict=True)}
    return found


def _sample(reader: Reader, deadline: float) -> list[dict[str, Any]]:
    """Return rows from all over a source, as far as they can be reached quickly."""
    files = _spread(reader.file_count, _SAMPLED_FILES)
    blocks = [(file, block) for file in files for block in range(len(reader.blocks(file)))]
    picks, batches = _spread(len(blocks), _SAMPLED_BLOCKS), []
    for index in picks:
        if time.monotonic() > deadline:
            raise TimeoutError
        stop = time.monotonic() + max(_BLOCK_SECONDS / len(picks), (deadline - time.monotonic()) / len(picks) / 2)
        for batch in reader.read(*blocks[index], slice(0, None)):
            batches.append((batch.take(_spread(len(batch), _SAMPLED_ROWS)), len(batch)))
            if time.monotonic() > stop:
                break
    total = sum(rows for _, rows in batches)
    return [
        row
        for batch, rows in batches
        for row in batch.take(_spread(len(batch), 1 + 4 * _SAMPLED_ROWS * rows // total)).to_pylist()
    ]


def _spread(size: int, count: int) -> list[int]:
    """Return up to `count` of `range(size)`: one at random from each of equal stretches, so that no period matches."""
    edges = np.unique(np.arange(count + 1) * size // count)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist()
