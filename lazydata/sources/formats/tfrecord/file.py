"""TFRecord files of `tf.Example` records: each feature is a column of lists."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

from lazydata.errors import RowError
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.tfrecord.blocks import Records, Run
from lazydata.sources.formats.tfrecord.examples import Examples
from lazydata.sources.transport.handle import Handle

_Result = TypeVar("_Result")
_SAMPLE_BYTES = 64 * KB
_MAX_SAMPLE_BYTES = 4 * MB


class TFRecordLayout:
    """The features and their kinds come from the head of the file. Later records may add features."""

    def __init__(self, handle: Handle, columns: Sequence[str] | None) -> None:
        self._handle = handle
        self._columns = columns
        self._records = Records(handle)
        self.blocks = [None] * self._records.block_count
        self._kinds = self._sample_kinds()
        self.nbytes = 4 * KB + 128 * (len(self.blocks) + len(self._kinds))

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        kinds = dict(self._kinds)
        # Small integers take several times the room once decoded.
        for run in self._records.runs(block, self._handle.session.batch_bytes // 2):
            yield from self._around_faults(run, lambda part: self._batch(part, kinds))

    def decoder_bytes(self, block: int) -> int:
        session = self._handle.session
        return MB + 5 * session.batch_bytes + (session.request_bytes if self._handle.remote else 0)

    def prefetch(self, block: int) -> None:
        self._handle.prefetch(self._records.plan(block))

    def locate(self, block: int, row: int) -> str:
        for run in self._records.runs(block, _SAMPLE_BYTES):
            if row < len(run):
                return self._records.place(run.start_of(row))
            row -= len(run)
        return "its end"

    def _batch(self, run: Run, kinds: dict[str, int]) -> pa.RecordBatch:
        """The stored lists of a run. `kinds` learns what the run adds."""
        examples = Examples(run)
        batch = examples.batch(self._columns, kinds)
        kinds.update({name: examples.kind(name) for name in batch.schema.names if not kinds.get(name)})
        return batch

    def _sample_kinds(self) -> dict[str, int]:
        """The kind of each feature in the head of the file, which is read until the needed ones have turned up."""
        kinds: dict[str, int] = {}
        seen = 0
        for run in self._records.runs(0, _SAMPLE_BYTES, read_ahead=False):
            for found in self._around_faults(run, _kinds_in):
                kinds.update({name: kind for name, kind in found.items() if not kinds.get(name)})
            seen = run.start_of(-1)
            if all(map(kinds.get, self._columns or ())) or seen >= _MAX_SAMPLE_BYTES:
                break
        if seen:
            require(self._columns, sorted(kinds))
        return kinds

    def _around_faults(self, run: Run, decode: Callable[[Run], _Result]) -> Iterator[_Result]:
        """`decode` of the run, or of the parts between the records that it refuses if those are skipped."""
        parts = [run]
        while parts:
            part = parts.pop()
            try:
                result = decode(part)
            except RowError as error:
                fault = error.index, str(error)
            else:
                yield result
                continue
            damaged(self._handle, self._records.place(part.start_of(fault[0])), fault[1])
            parts += filter(len, [part.part(fault[0] + 1, len(part)), part.part(0, fault[0])])


def _kinds_in(run: Run) -> dict[str, int]:
    examples = Examples(run)
    return {name: examples.kind(name) for name in examples.names()}
