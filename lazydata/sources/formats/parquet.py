"""Parquet: each row group is a block."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lazydata.base.buffers import POOL
from lazydata.base.rows import Extents, Together
from lazydata.base.values.column_facts import stamped
from lazydata.base.values.conditions import Conditions
from lazydata.base.values.sizes import ITEM_BYTES
from lazydata.sources.base.files import Range
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import decode_dictionary, require
from lazydata.sources.formats.damage import Damage
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES, MAX_NESTING, TOO_DEEP, TOO_LARGE
from lazydata.sources.formats.parquet_footer import Footer, facts_of
from lazydata.sources.transport.handle import Handle

# With a buffer, Arrow reads a column chunk page by page instead of whole.
_BUFFER_BYTES = 64 * KB
# Pages are mostly 1 MB, but older writers end one only every 1,024 values.
_PAGE_BYTES, _PAGE_ROWS = MB, 1024
_MAX_BATCH_ROWS, _MAX_BATCH_BYTES = 16384, 16 * MB
_SMALL_BYTES, _WHOLE_BYTES = 32 * MB, 3 * _PAGE_BYTES


class ParquetFile(BlockFile):
    blocks: list[int]

    def __init__(self, handle: Handle, columns: Sequence[str] | None, *, where: Conditions | None = None) -> None:
        self._handle, self._where = handle, where
        self._footer = footer = Footer(handle, where)
        require(columns, footer.names)
        paths = footer.paths
        self._leaves = [leaf for leaf, path in enumerate(paths) if columns is None or path[0] in columns]
        # A list takes up to three names in a path.
        if any(len(paths[leaf]) > 3 * MAX_NESTING for leaf in self._leaves):
            raise Damage.at(handle, None, TOO_DEEP)
        self.blocks = (footer.is_wanted * footer.rows).tolist() if where else footer.rows
        self.nbytes = footer.nbytes

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return (stamped(batch, self._footer.facts) for batch in self._batches(block))

    def _batches(self, block: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a row group, in batches that stay near `handle.batch_bytes` once decoded."""
        if not self.blocks[block]:
            return
        metadata, group = self._footer.of_group(block)
        chunks = self._column_chunks(block)
        stored_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
        if stored_bytes // max(self.blocks[block], 1) > MAX_DOCUMENT_BYTES:
            raise Damage.at(self._handle, f"{self.locate(block, 0)} or later", TOO_LARGE)
        rows = self.blocks[block] * self._handle.batch_bytes // max(stored_bytes, 1)
        is_few_batches = 3 * rows >= self.blocks[block]
        # A shuffle takes such a group at once. Under "skip", the batches decide which rows a damaged group gives.
        is_taken_whole = (
            self._handle.session.interleaved and self._handle.policy.on_error != "skip" and stored_bytes <= _WHOLE_BYTES
        )
        if (is_few_batches or is_taken_whole) and stored_bytes <= self.decoder_bytes(block):
            rows = self.blocks[block]  # All its rows take less memory than a paused decoder.
        with self._handle.open(self.byte_ranges(block)) as stored:
            decoder = _decoder(stored, metadata=metadata, buffer_size=_BUFFER_BYTES)
            rows = max(1, min(rows, _MAX_BATCH_ROWS))
            # The footer counts a dictionary's value once, however many rows repeat it. One row shows their real size.
            is_crowded = self._handle.session.interleaved
            most_bytes = 2 * self._handle.batch_bytes if is_crowded else _MAX_BATCH_BYTES
            at_worst = rows * sum(map(_dictionary_only_bytes, chunks))
            probing = at_worst > (most_bytes if is_crowded else MAX_DOCUMENT_BYTES)
            batches = decoder.iter_batches(1 if probing else rows, [group], self._leaves, use_threads=False)
            waiting = []
            for number, batch in enumerate(map(_without_dictionaries, batches)):
                if probing and len(batch):
                    decoder.set_batch_size(max(1, min(rows, most_bytes * len(batch) // (batch.nbytes + 1))))
                waiting.append(batch)
                # The probe waits for the rows after it, since each batch has a cost in every later stage.
                if number or not probing:
                    yield pa.concat_batches(waiting, POOL) if len(waiting) > 1 else batch
                    waiting.clear()
            yield from waiting

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        if self._where:
            return None
        tables, size = [], 0
        for content in contents:
            decoder = _decoder(pa.BufferReader(content))
            # Few bytes can hold a great many rows, or one long value many times.
            if decoder.column_paths != self._footer.paths or decoder.metadata.num_rows * len(content) > _SMALL_BYTES:
                return None
            if facts_of(decoder.metadata) != self._footer.facts:
                return None
            tables.append(decoder.read_all(self._leaves, use_threads=False))
            if (size := size + tables[-1].get_total_buffer_size()) > _SMALL_BYTES:
                return None
        if not any(map(len, tables)):
            return None
        rows = pa.concat_tables(tables).combine_chunks(POOL).to_batches()[0]
        return Together(stamped(rows, self._footer.facts), list(map(len, tables)))

    def extents(self) -> Extents:
        rows, sizes = np.array(self.blocks, np.int64), self._footer.sizes * self._footer.is_wanted
        plain = sizes + ITEM_BYTES * rows
        page = np.maximum(_PAGE_BYTES, sizes * _PAGE_ROWS // np.maximum(rows, 1))
        stored = (sizes * (self._handle.file.size / max(self._footer.sizes.sum(), 1))).astype(np.int64)
        return Extents(stored, plain, np.minimum(plain, 3 * page))

    def decoder_bytes(self, block: int) -> int:
        sizes = [chunk.total_uncompressed_size for chunk in self._column_chunks(block)]
        pages = sum(min(size, max(_PAGE_BYTES, size * _PAGE_ROWS // max(self.blocks[block], 1))) for size in sizes)
        # A page is held compressed and plain, beside the dictionary.
        return 3 * pages + self._handle.buffer_bytes

    def locate(self, block: int, row: int) -> str:
        return f"row {sum(self._footer.rows[:block]) + row}"

    def _column_chunks(self, block: int) -> list[pq.ColumnChunkMetaData]:
        metadata, number = self._footer.of_group(block)
        group = metadata.row_group(number)
        return [group.column(leaf) for leaf in self._leaves]

    def byte_ranges(self, block: int) -> Iterator[Range]:
        for chunk in self._column_chunks(block) if self.blocks[block] else ():
            start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
            yield start, start + chunk.total_compressed_size


def _decoder(stored: pa.NativeFile, **options: object) -> pq.ParquetReader:
    decoder = pq.ParquetReader(POOL)
    decoder.open(stored, pre_buffer=False, page_checksum_verification=True, arrow_extensions_enabled=True, **options)
    return decoder


def _without_dictionaries(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Each batch of a categorical column comes with a copy of all its values, which would count as its size."""
    for number, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type):
            batch = batch.set_column(number, field.name, decode_dictionary(batch.column(number)))
    return batch


def _dictionary_only_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Return the size of a chunk whose data pages are too small to hold anything but indices, and else 0."""
    dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    only_indices = dictionary and chunk.total_compressed_size - dictionary < 4 * chunk.num_values + 16 * KB
    return chunk.total_uncompressed_size if only_indices else 0
