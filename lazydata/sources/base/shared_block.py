"""Decodes a block once for all the lanes that take rows from it."""

import threading
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from itertools import groupby, islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.base.gather import Gatherer
from lazydata.base.rows import Pattern
from lazydata.base.values.column_facts import stamp_of
from lazydata.sources.base.session import Session

_BATCH_OVERHEAD_BYTES = 4096


class _Decoded:
    """Consecutive batches of one schema, which wait in the cache as one."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self._batches = batches if len(batches) == 1 else []  # A gatherer keeps what it needs of several.
        if len(batches) > 1:
            self._gather = Gatherer(batches)
        self.rows = self.unread = sum(map(len, batches))
        self.nbytes = sum(batch.get_total_buffer_size() + _BATCH_OVERHEAD_BYTES for batch in batches)

    def chosen(self, start: int, stop: int, is_chosen: Pattern) -> pa.RecordBatch:
        """Return the rows `start:stop`, or those among them that are chosen."""
        if is_chosen is None and self._batches:
            return self._batches[0][start:stop]
        return self._gather(np.arange(start, stop) if is_chosen is None else start + is_chosen.nonzero()[0])

    @cached_property
    def _gather(self) -> Gatherer:
        return Gatherer(self._batches)


@dataclass(eq=False)
class SharedBlock:
    """A block that can only be decoded from its start, of which several lanes read slices.

    A batch waits in the session's cache until each of its rows has been taken, or with `keep` until the space is
    needed. Paused decoders wait in a cache too. Whatever was evicted is decoded again, so `decode` must give
    batches of the same lengths each time.
    """

    _session: Session
    _decode: Callable[[], Iterator[pa.RecordBatch]]
    _: KW_ONLY
    name: str
    rows: int | None
    decoder_bytes: int
    keep: bool

    def __post_init__(self) -> None:
        self._starts = array("q", [0])  # The first row of each batch seen so far, and of the next one.
        self._paused: set[int] = set()  # The batch that each paused decoder would give next.
        self._reads: set[object] = set()
        self._joined = 0  # How many of the decoder's batches count as one. The first read decides.
        self._lock = threading.Lock()

    def read(self, rows: slice, pattern: Pattern = None) -> Iterator[pa.RecordBatch]:
        """Yield the chosen rows of the block in batches. `rows` and `pattern` are as for `Reader.read`."""
        row, step = rows.start or 0, rows.step or 1
        pattern = np.arange(step) == row % step if step > 1 else pattern
        token = object()
        self._reads.add(token)
        try:
            while True:
                # A batch with none of our rows may be gone already.
                row = row if pattern is None else _next_wanted(pattern, row)
                if rows.stop is not None and row >= rows.stop:
                    return
                with self._lock:
                    taken = self._take(row, rows.stop, pattern)
                if taken is None:
                    return
                batch, row = taken
                yield batch
        finally:
            self._reads.remove(token)
            if not self._reads:
                for index in list(self._paused):
                    self._resume(index)

    def _take(self, row: int, stop: int | None, pattern: Pattern) -> tuple[pa.RecordBatch, int] | None:
        """Return the wanted rows of `row:stop` that one batch holds, and where it ends; None past the block's end."""
        self._session.check()
        if self.rows is not None and row >= self.rows:
            if pattern is not None and self._paused and self._starts[-1] < self.rows:
                self._decode_up_to(self.rows - 1)  # Other lanes would have to decode the block anew for its last rows.
            return None
        # A lane pays for each batch that it takes rows from, however few those are.
        sharers = 1 if pattern is None or self._joined else round(1 / pattern.mean())
        self._joined = self._joined or min(sharers, self._session.most_joined_batches)
        index = bisect_right(self._starts, row) - 1
        decoded = self._session.batches.get((self, index)) or self._decode_up_to(row)
        if decoded is None:
            return None
        index = bisect_right(self._starts, row) - 1
        first = self._starts[index]
        end = first + decoded.rows if stop is None else min(first + decoded.rows, stop)
        is_chosen = None if pattern is None else pattern[np.arange(row, end) % len(pattern)]
        batch = decoded.chosen(row - first, end - first, is_chosen)
        decoded.unread -= len(batch)
        if decoded.unread <= 0 and not self.keep:
            self._session.batches.pop((self, index))
        return batch, end

    def _decode_up_to(self, row: int) -> _Decoded | None:
        """Decode and cache batches up to the one that holds `row`, and return that one; None past the block's end."""
        index, decoder = self._nearest_decoder(bisect_right(self._starts, row) - 1)
        for fresh in decoder:
            self._session.check()
            end = self._starts[index] + fresh.rows
            if index + 1 == len(self._starts):
                self._starts.append(end)
            elif self._starts[index + 1] != end:
                raise self._changed()
            decoded = self._session.batches.get((self, index)) or fresh
            self._session.batches.put((self, index), decoded, decoded.nbytes)
            index += 1
            if row < end:
                if end != self.rows:
                    self._paused.add(index)
                    charge = max(self.decoder_bytes, self._session.least_decoder_bytes)
                    self._session.decoders.put((self, index), decoder, charge)
                return decoded
        if index + 1 != len(self._starts) or self.rows not in (None, self._starts[-1]):
            raise self._changed()
        self.rows = self._starts[-1]
        return None

    def _nearest_decoder(self, wanted: int) -> tuple[int, Iterator[_Decoded]]:
        """Return the index of a batch and a decoder that gives it next, as close before batch `wanted` as can be."""
        for index in sorted(self._paused, reverse=True):
            if index <= wanted and (decoder := self._resume(index)):
                return index, decoder
        return 0, _in_groups(self._decode(), self._joined)

    def _resume(self, index: int) -> Iterator[_Decoded] | None:
        """Take the decoder that is paused before batch `index` out of the cache, or return None if it was evicted."""
        self._paused.discard(index)
        return self._session.decoders.pop((self, index))

    def _changed(self) -> LazyDataError:
        return LazyDataError(
            f"{self.name} gave another number of rows than before; a source must give the same rows every time"
        )


def _in_groups(batches: Iterator[pa.RecordBatch], most: int) -> Iterator[_Decoded]:
    """Yield the batches that have rows, in groups of up to `most` with the same columns and facts."""
    for _, alike in groupby(filter(len, batches), lambda batch: (batch.schema, stamp_of(batch))):
        yield from map(_Decoded, iter(partial(_next_few, alike, most), []))


def _next_few(batches: Iterator[pa.RecordBatch], count: int) -> list[pa.RecordBatch]:
    return list(islice(batches, count))


def _next_wanted(pattern: NDArray[np.bool_], row: int) -> int:
    """Return the first row from `row` on that the repeating `pattern` chooses."""
    ahead = pattern[row % len(pattern) :]
    return row + int(ahead.argmax() if ahead.any() else len(ahead) + pattern.argmax())
