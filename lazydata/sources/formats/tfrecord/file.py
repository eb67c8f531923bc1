"""TFRecord files of `tf.Example` records: each feature is a column of lists."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

import pyarrow as pa

from lazydata.base.errors import RowError
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import HEAD_BYTES, ByteBlockFile, locate_among
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.tfrecord.blocks import RecordBlocks, RecordChunk
from lazydata.sources.formats.tfrecord.examples import Examples
from lazydata.sources.transport.handle import Handle

_Result = TypeVar("_Result")
_SAMPLE_BYTES = 64 * KB


class TFRecordFile(ByteBlockFile):
    """The features and their kinds come from the head of the file. Later records may add features."""

    _expansion = 3

    def __init__(self, handle: Handle, columns: Sequence[str] | None) -> None:
        self._columns = columns
        self._records = RecordBlocks(handle)
        super().__init__(handle, self._records)
        self._kinds = self._sample_kinds()
        self.nbytes = 4 * KB + 128 * (len(self.blocks) + len(self._kinds))

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        kinds = dict(self._kinds)
        # Small integers take several times the room once decoded.
        for chunk in self._records.chunks(block, self._handle.batch_bytes // 2):
            yield from self._decode_around_faults(chunk, lambda part: self._batch(part, kinds))

    def decoder_bytes(self, block: int) -> int:
        return MB + 5 * self._handle.batch_bytes + self._handle.buffer_bytes

    def locate(self, block: int, row: int) -> str:
        starts = (chunk.position + chunk.bounds[:-1] for chunk in self._records.chunks(block, _SAMPLE_BYTES))
        return locate_among(row, starts, self._records.place)

    def _batch(self, chunk: RecordChunk, kinds: dict[str, int]) -> pa.RecordBatch:
        """Return the stored lists of a chunk. `kinds` learns what the chunk adds."""
        examples = Examples(chunk)
        batch = examples.batch(self._columns, kinds)
        kinds.update({name: examples.kind(name) for name in batch.schema.names if not kinds.get(name)})
        return batch

    def _sample_kinds(self) -> dict[str, int]:
        """Return the kind of each feature in the file's head, which is read until the needed ones have turned up."""
        kinds: dict[str, int] = {}
        seen = 0
        head = (self._records.chunks(block, _SAMPLE_BYTES, read_ahead=False) for block in self._records.head_blocks)
        for chunk in chain.from_iterable(head):
            for part_kinds in self._decode_around_faults(chunk, _kinds_in):
                kinds.update({name: kind for name, kind in part_kinds.items() if not kinds.get(name)})
            seen = chunk.start_of(-1)
            if all(map(kinds.get, self._columns or ())) or seen >= HEAD_BYTES:
                break
        if seen:
            require(self._columns, sorted(kinds))
        return kinds

    def _decode_around_faults(self, chunk: RecordChunk, decode: Callable[[RecordChunk], _Result]) -> Iterator[_Result]:
        """Yield `decode` of the chunk, or of the parts between the records that it refuses if those are skipped."""
        parts = [chunk]
        while parts:
            part = parts.pop()
            try:
                result = decode(part)
            except RowError as error:
                bad_record, cause = error.index, str(error)
            else:
                yield result
                continue
            damaged(self._handle, self._records.place(part.start_of(bad_record)), cause)
            parts += filter(len, [part.part(bad_record + 1, len(part)), part.part(0, bad_record)])


def _kinds_in(chunk: RecordChunk) -> dict[str, int]:
    examples = Examples(chunk)
    return {name: examples.kind(name) for name in examples.names()}
