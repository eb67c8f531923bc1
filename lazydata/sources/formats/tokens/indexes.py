"""The files that say where documents begin. Only OLMo's is read whole; of the others, just what a block needs."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lazydata.base.buffers import Offsets, numpy_values
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import MB
from lazydata.sources.formats.damage import Damage, is_malformed
from lazydata.sources.formats.tokens.arrays import StoredArray, head_of
from lazydata.sources.transport.handle import Handle

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.
_MOST_SEQUENCES = 1 << 24  # For the documents that are looked up at once.
_CSV_CHUNK_BYTES = 4 * MB


class Index(ABC):
    """Where the documents of a token file lie. Its ends are checked when it is opened, and the rest as it is read."""

    handle: Handle
    documents: int
    tokens: int
    dtype: np.dtype | None = None
    """The type of the ids, if the index names it."""
    nbytes = 0
    """The memory that the index holds."""

    def bounds(self, start: int, stop: int) -> Offsets:
        """Return the number of ids before each of the documents `start:stop`, and up to the end of the last."""
        bounds = self._stored_bounds(start, stop)
        if not _ascend_within(bounds, self.tokens):
            raise self._unsound(f"the bounds of documents {start:,} to {stop - 1:,} are out of order")
        return bounds

    @abstractmethod
    def _stored_bounds(self, start: int, stop: int) -> Offsets: ...

    def _unsound(self, fault: str) -> Damage:
        return Damage.at(self.handle, None, f"{fault}; copy this index again, or write it again")


class MegatronIndex(Index):
    """A `.idx` file: a header, the length and byte offset of each sequence, and each document's first sequence."""

    dtype: np.dtype

    def __init__(self, handle: Handle) -> None:
        self.handle, size = handle, handle.file.size
        header = head_of(handle, _MEGATRON_HEADER.size)
        if len(header) < _MEGATRON_HEADER.size or not header.startswith(_MEGATRON_MAGIC):
            raise self._unsound("this does not begin with the MMIDIDX header of Megatron's indexes")
        _, version, type_code, sequences, firsts = _MEGATRON_HEADER.unpack(header)
        if version != 1 or type_code not in _MEGATRON_TYPES:
            raise self._unsound(f"version {version} with type {type_code} is not version 1 with whole numbers")
        self.dtype = np.dtype(_MEGATRON_TYPES[type_code])
        self._lengths = StoredArray(handle, np.dtype("<i4"), sequences, len(header))
        self._offsets = StoredArray(handle, np.dtype("<i8"), sequences, len(header) + 4 * sequences)
        self._firsts = StoredArray(handle, np.dtype("<i8"), firsts, len(header) + 12 * sequences)
        end = self._firsts.byte_range(0, firsts)[1]
        if size not in (end, end + sequences):
            raise self._unsound(f"its header calls for {end:,} bytes, but it has {size:,}")
        self._modes = StoredArray(handle, np.dtype("i1"), sequences, end) if size > end else None
        # A writer that never ends a document leaves only the first entry. Megatron trains on each sequence as one.
        self._has_documents = firsts > 1
        if self._has_documents and (covered := self._firsts.last()) != sequences:
            raise self._unsound(f"its documents cover {covered:,} of its {sequences:,} sequences")
        self.documents = firsts - 1 if self._has_documents else sequences
        self.tokens = self._offsets.last() // self.dtype.itemsize + self._lengths.last()

    def _stored_bounds(self, start: int, stop: int) -> Offsets:
        sequences = self._lengths.count
        firsts = self._firsts.read(start, stop + 1) if self._has_documents else np.arange(start, stop + 1)
        first, last = firsts.item(0), firsts.item(-1)
        if not _ascend_within(firsts, sequences) or last - first > _MOST_SEQUENCES or (first and not start):
            raise self._unsound(f"documents {start:,} to {stop - 1:,} name sequences that cannot be theirs")
        offsets = self._offsets.read(first, min(last + 1, sequences))
        if last == sequences:
            offsets = np.append(offsets, self.tokens * self.dtype.itemsize)
        edges = offsets // self.dtype.itemsize
        sizes = self._lengths.read(first, last) * np.int64(self.dtype.itemsize)
        if (offsets[1:] - offsets[:-1] != sizes).any() or offsets[0] % self.dtype.itemsize or (edges[0] and not first):
            raise self._unsound(f"the lengths and offsets of documents {start:,} to {stop - 1:,} disagree")
        if self._modes and self._modes.read(first, last).any():
            raise LazyDataError(
                f"{shown(self.handle.file.location)} is multimodal, and some of its sequences are not text; write the "
                "text to a file of its own"
            )
        return edges[firsts - first]


class DatatroveIndex(Index):
    """A `.ds.index` file: the end of each document, in ids."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.documents, odd_bytes = divmod(handle.file.size, 8)
        if odd_bytes:
            raise self._unsound(f"its {handle.file.size:,} bytes are no whole number of 8-byte entries")
        self._ends = StoredArray(handle, np.dtype("<i8"), self.documents)
        self.tokens = self._ends.last()

    def _stored_bounds(self, start: int, stop: int) -> Offsets:
        return self._ends.read(start - 1, stop) if start else np.append(0, self._ends.read(0, stop))


class DolmaIndex(Index):
    """The `.csv.gz` file beside one of OLMo's arrays. Each line begins with the start and the end of a document."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        bounds = [np.zeros(1, np.int64)]
        try:
            for starts, ends in self._spans():
                if (starts != np.append(bounds[-1][-1], ends[:-1])).any():
                    raise self._unsound("a document does not start where the one before it ends")
                bounds.append(ends)
        except Exception as error:
            if not (is_malformed(error) or isinstance(error, pa.ArrowKeyError)):
                raise
            raise self._unsound(f"this is no sound list of starts and ends: {str(error)!r:.200}") from error
        self._bounds = np.concatenate(bounds)
        self.documents, self.tokens, self.nbytes = len(self._bounds) - 1, self._bounds.item(-1), self._bounds.nbytes

    def _stored_bounds(self, start: int, stop: int) -> Offsets:
        return self._bounds[start : stop + 1]

    def _spans(self) -> Iterator[tuple[Offsets, Offsets]]:
        """Yield the starts and the ends in each chunk of lines."""
        reading = pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False)
        types = dict.fromkeys(["f0", "f1"], pa.int64())
        converting = pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[])
        with self.handle.inflate([(0, self.handle.file.size)]) as stream:
            rest = b""
            while text := rest + (more := stream.read(_CSV_CHUNK_BYTES)):
                end = (text.rfind(b"\n") + 1 if more else 0) or len(text)
                lines, rest = text[:end], text[end:]
                if lines.strip():
                    table = pyarrow.csv.read_csv(pa.BufferReader(lines + b"\n"), reading, convert_options=converting)
                    yield numpy_values(table["f0"].combine_chunks()), numpy_values(table["f1"].combine_chunks())


def _ascend_within(numbers: np.ndarray, most: int) -> bool:
    return numbers.item(0) >= 0 and numbers.item(-1) <= most and not (numbers[1:] < numbers[:-1]).any()
