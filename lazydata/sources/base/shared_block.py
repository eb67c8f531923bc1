"""Decodes a block once for all the lanes that take rows from it."""

import threading
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.base.gather import Gatherer
from lazydata.base.rows import Pattern
from lazydata.sources.base.session import Session

_BATCH_OVERHEAD_BYTES = 4096


@dataclass
class _Decoded:
    batch: pa.RecordBatch
    unread: int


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
                row += 0 if pattern is None else int(np.roll(pattern, -row).argmax())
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
        index = bisect_right(self._starts, row) - 1
        decoded = self._session.batches.get((self, index)) or self._decode_up_to(row)
        if decoded is None:
            return None
        index = bisect_right(self._starts, row) - 1
        first = self._starts[index]
        batch = decoded.batch[row - first : None if stop is None else stop - first]
        end = row + len(batch)
        if pattern is not None:
            batch = Gatherer([batch])(pattern.take(np.arange(row, end), mode="wrap").nonzero()[0])
        decoded.unread -= len(batch)
        if decoded.unread <= 0 and not self.keep:
            self._session.batches.pop((self, index))
        return batch, end

    def _decode_up_to(self, row: int) -> _Decoded | None:
        """Decode and cache batches up to the one that holds `row`, and return that one; None past the block's end."""
        index, decoder = self._nearest_decoder(bisect_right(self._starts, row) - 1)
        for batch in filter(len, decoder):
            self._session.check()
            end = self._starts[index] + len(batch)
            if index + 1 == len(self._starts):
                self._starts.append(end)
            elif self._starts[index + 1] != end:
                raise self._changed()
            decoded = self._session.batches.get((self, index)) or _Decoded(batch, len(batch))
            self._session.batches.put((self, index), decoded, batch.get_total_buffer_size() + _BATCH_OVERHEAD_BYTES)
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

    def _nearest_decoder(self, wanted: int) -> tuple[int, Iterator[pa.RecordBatch]]:
        """Return the index of a batch and a decoder that gives it next, as close before batch `wanted` as can be."""
        for index in sorted(self._paused, reverse=True):
            if index <= wanted and (decoder := self._resume(index)):
                return index, decoder
        return 0, self._decode()

    def _resume(self, index: int) -> Iterator[pa.RecordBatch] | None:
        """Take the decoder that is paused before batch `index` out of the cache, or return None if it was evicted."""
        self._paused.discard(index)
        return self._session.decoders.pop((self, index))

    def _changed(self) -> LazyDataError:
        return LazyDataError(
            f"{self.name} gave another number of rows than before; a source must give the same rows every time"
        )
