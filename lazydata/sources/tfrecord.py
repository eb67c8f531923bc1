"""TFRecord files of `tf.Example` records: each feature is a column of lists."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from lazydata.errors import RowError
from lazydata.sources.columns import require
from lazydata.sources.files import Handle
from lazydata.sources.session import KB, MB
from lazydata.sources.tfrecord_blocks import Records, Run
from lazydata.sources.tfrecord_examples import Examples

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
            yield self._batch(run, kinds)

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
        with self._naming(run):
            examples = Examples(run)
            batch = examples.batch(self._columns, kinds)
        kinds.update({name: examples.kind(name) for name in batch.schema.names if not kinds.get(name)})
        return batch

    def _sample_kinds(self) -> dict[str, int]:
        """The kind of each feature in the head of the file, which is read until the needed ones have turned up."""
        kinds: dict[str, int] = {}
        seen = 0
        for run in self._records.runs(0, _SAMPLE_BYTES, read_ahead=False):
            with self._naming(run):
                examples = Examples(run)
                kinds.update({name: examples.kind(name) for name in examples.names() if not kinds.get(name)})
            seen = run.start_of(-1)
            if all(map(kinds.get, self._columns or ())) or seen >= _MAX_SAMPLE_BYTES:
                break
        if seen:
            require(self._columns, sorted(kinds))
        return kinds

    @contextmanager
    def _naming(self, run: Run) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise self._records.fault(run.start_of(error.index), str(error)) from None
