"""Token stores: all ids, flat, in `<name>_ids.npy`, and each row's length as `lens` in `<name>_idx.npz`."""

import json
import operator
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from lazydata.base.buffers import Offsets, list_array
from lazydata.base.errors import LazyDataError
from lazydata.base.rows import Extents
from lazydata.base.values.column_facts import StoreTokenizer, number_of, stamped
from lazydata.base.values.sizes import ITEM_BYTES, NUMBER_BYTES
from lazydata.sources.base.files import shown
from lazydata.sources.base.names import IDS_ENDING
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import Damage
from lazydata.sources.transport.handle import Handle

INDEX_ENDING = "_idx.npz"
VERSION = 1
COLUMN = "input_ids"
_GROUP_ROWS = 256
_SCAN_ROWS = 4096 * _GROUP_ROWS
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the sizes of a member's name and extra field, which its data follows.


def index_of(ids_path: str) -> str:
    """Return the path of the index file that belongs to a file of ids."""
    return ids_path[: -len(IDS_ENDING)] + INDEX_ENDING


def without_indexes(names: Sequence[str], where: str) -> list[str]:
    """Return `names` less the index files, each of which must have its ids among them."""
    paired = {index_of(name) for name in names if name.endswith(IDS_ENDING)}
    for name in names:
        if name.endswith(INDEX_ENDING) and name not in paired:
            index = os.path.basename(name)
            raise LazyDataError(
                f"{shown(where)} has {index!r} without {index.removesuffix(INDEX_ENDING) + IDS_ENDING!r}; "
                "a token store needs both files, so add the ids or remove the index"
            )
    return [name for name in names if name not in paired]


class TokenStore:
    """Random access to the rows of the local store whose `*_ids.npy` is at `path`.

    `store[i]` is a new int32 array (int64 if the stored type is wider) of row `i`'s ids as stored, suffix ids included.
    `version` is 0, and `tokenizer_size` and `tokenizer_fingerprint` are None, unless lazydata wrote the store.
    Each read maps just the bytes that it needs, so a store holds no file open and pickles small.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        if not self.path.endswith(IDS_ENDING):
            raise LazyDataError(f"{shown(self.path)} is not a token store; name its file that ends in {IDS_ENDING}")
        self._index = index = index_of(self.path)
        with _explain_read_errors(index), zipfile.ZipFile(index) as archive:
            self.version: int = _scalar(archive, "format_version", "iu") or 0
            if self.version > VERSION:
                raise LazyDataError(
                    f"{shown(index)} has format version {self.version}, and this lazydata reads up to {VERSION}; "
                    "upgrade lazydata or export the store again"
                )
            self.tokenizer_size: int | None = _scalar(archive, "tokenizer_size", "iu")
            self.tokenizer_fingerprint: str | None = _scalar(archive, "tokenizer_fingerprint", "U")
            self._writer = _writer_of(archive, self.tokenizer_fingerprint, self.tokenizer_size)
            self._lens = _lengths(archive, index)
        with _explain_read_errors(self.path), open(self.path, "rb") as file:
            self._ids = _Mapped.following(file, self.path, "its array")
        self.group_starts = self._scan(_GROUP_ROWS)
        """The number of tokens before every 256th row, and the total."""
        if self.group_starts[-1] != len(self._ids):
            raise Damage(
                f"the lengths in {shown(index)} add up to {self.group_starts[-1]:,}, but {shown(self.path)} holds "
                f"{len(self._ids):,} ids; use two files that were written together"
            )

    def __len__(self) -> int:
        return len(self._lens)

    def __getitem__(self, row: int) -> np.ndarray:
        if not -len(self) <= (row := operator.index(row)) < len(self):
            raise IndexError(f"row {row} is outside a store of {len(self)} rows")
        return self.ids(*self.bounds(row % len(self), row % len(self) + 1))

    @property
    def nbytes(self) -> int:
        return KB + self.group_starts.nbytes + (self._lens.nbytes if isinstance(self._lens, np.ndarray) else 0)

    def bounds(self, start: int, stop: int) -> Offsets:
        """Return where rows `start:stop` begin among the flat ids, and where the last of them ends."""
        group, skipped = divmod(start, _GROUP_ROWS)
        ends = np.cumsum(self._lens[start - skipped : stop], dtype=np.int64)
        return np.concatenate([[0], ends])[skipped:] + self.group_starts[group]

    def ids(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of the flat ids `start:stop`."""
        return np.array(self._ids[start:stop], np.int32 if np.can_cast(self._ids.dtype, np.int32) else np.int64)

    def _scan(self, group_rows: int) -> Offsets:
        """Check the lengths, and return the number of tokens before each group of `group_rows` rows, and the total."""
        step = -(-_SCAN_ROWS // group_rows) * group_rows
        sums = [np.zeros(1, np.int64)]
        for first in range(0, len(self), step):
            lens = np.asarray(self._lens[first : first + step]).astype(np.int64)
            if len(wrong := np.flatnonzero((lens < 0) | (lens >= 2**31))):
                raise Damage(
                    f"{shown(self._index)} gives row {first + wrong[0]} the length {lens[wrong[0]]}; write it again"
                )
            sums.append(np.add.reduceat(lens, np.arange(0, len(lens), group_rows)))
        return np.concatenate(sums).cumsum()


class TokenStoreFile(BlockFile):
    """A block is whole groups of rows with about the same number of tokens."""

    def __init__(self, handle: Handle, columns: Sequence[str] | None) -> None:
        if handle.remote:
            raise LazyDataError(
                f"{shown(handle.file.location)} is a token store, which is read by memory map; "
                "download its two files and name the local copy"
            )
        require(columns, [COLUMN])
        self._handle = handle
        self._store = store = TokenStore(handle.file.location)
        tokens, group_rows = handle.session.block_sizes.store_tokens, handle.session.block_sizes.store_group_rows
        starts = store.group_starts if group_rows == _GROUP_ROWS else store._scan(group_rows)
        firsts = np.flatnonzero(np.diff(starts[:-1] // tokens, prepend=-1)) * group_rows
        self._starts: list[int] = [*firsts.tolist(), len(store)]
        self.blocks = np.diff(self._starts).tolist()
        self._tokens = np.diff(starts[np.append(firsts // group_rows, -1)])
        self._facts = number_of({COLUMN: store._writer} if store._writer else {})
        self.nbytes = store.nbytes + 80 * len(self.blocks)

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        self._handle.open().close()  # Notices a file that has changed.
        bounds = self._store.bounds(self._starts[block], self._starts[block + 1])
        bytes_before = 4 * (bounds[:-1] - bounds[0]) + 8 * np.arange(len(bounds) - 1)
        firsts = np.flatnonzero(np.diff(bytes_before // self._handle.batch_bytes, prepend=-1))
        for start, stop in pairwise([*firsts, len(bounds) - 1]):
            ids = self._store.ids(bounds[start], bounds[stop])
            rows = pa.record_batch({COLUMN: list_array(ids, bounds[start : stop + 1] - bounds[start])})
            yield stamped(rows, self._facts)

    def extents(self) -> Extents:
        plain = NUMBER_BYTES * self._tokens + ITEM_BYTES * np.array(self.blocks, np.int64)
        return Extents(self._tokens * self._store._ids.dtype.itemsize, plain, np.minimum(plain, MB))

    def decoder_bytes(self, block: int) -> int:
        return 16 * (self._starts[block + 1] - self._starts[block])


@dataclass(frozen=True)
class _Mapped:
    """A flat array of whole numbers at `offset` in a file. A slice maps its own bytes for as long as it lives."""

    path: str
    offset: int
    dtype: np.dtype
    count: int

    @classmethod
    def following(cls, file: IO[bytes], path: str, name: str) -> "_Mapped":
        """Return the `.npy` array that begins where `file` stands."""
        count, dtype = flat_header(file, name)
        if file.tell() + count * dtype.itemsize > os.path.getsize(path):
            raise ValueError(f"{name} is cut short")
        return cls(path, file.tell(), dtype, count)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self.count)
        if start >= stop:
            return np.empty(0, self.dtype)
        with _explain_read_errors(self.path):
            return np.memmap(self.path, self.dtype, "r", self.offset + start * self.dtype.itemsize, (stop - start,))


def _header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(f"{name} holds Python objects, which lazydata never unpickles")
    return shape, dtype


def flat_header(file: IO[bytes], name: str) -> tuple[int, np.dtype]:
    """Read the header of a flat `.npy` array of whole numbers, and return their count and type."""
    shape, dtype = _header(file, name)
    # NumPy makes floats of an empty list.
    if len(shape) != 1 or shape[0] < 0 or (shape[0] and dtype.kind not in "iu"):
        raise ValueError(f"{name} holds {dtype} of shape {shape}, not a flat list of whole numbers")
    return shape[0], dtype


def _lengths(archive: zipfile.ZipFile, path: str) -> _Mapped | np.ndarray:
    if "lens.npy" not in archive.namelist():
        raise ValueError("it has no array 'lens'")
    member = archive.getinfo("lens.npy")
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as file:
            count, dtype = flat_header(file, "'lens'")
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    with open(path, "rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
        return _Mapped.following(file, path, "'lens'")


def writer_arrays(writer: StoreTokenizer) -> dict[str, Any]:
    """Return what an index holds about the tokenizer that wrote the store."""
    return {
        "tokenizer_size": writer.size,
        "tokenizer_fingerprint": writer.fingerprint,
        "tokenizer_base": writer.base_digest,
        "tokenizer_last_tokens": json.dumps(writer.last_tokens),
    }


def _writer_of(archive: zipfile.ZipFile, fingerprint: str | None, size: int | None) -> StoreTokenizer | None:
    if fingerprint is None or size is None:
        return None
    last_tokens = json.loads(_scalar(archive, "tokenizer_last_tokens", "U") or "[]")
    if not isinstance(last_tokens, list) or not all(isinstance(token, str) for token in last_tokens):
        raise ValueError("'tokenizer_last_tokens' is not a list of tokens")
    return StoreTokenizer(fingerprint, size, _scalar(archive, "tokenizer_base", "U"), tuple(last_tokens))


def _scalar(archive: zipfile.ZipFile, name: str, kinds: str) -> Any:
    """Return the single value `name` in an index, or None if it is absent. `kinds` are its allowed NumPy kinds."""
    if f"{name}.npy" not in archive.namelist():
        return None
    with archive.open(f"{name}.npy") as file:
        shape, dtype = _header(file, repr(name))
        if shape not in ((), (1,)) or dtype.kind not in kinds:
            raise ValueError(f"{name!r} holds {dtype} of shape {shape}")
        return np.frombuffer(file.read(dtype.itemsize), dtype, 1).item()


@contextmanager
def _explain_read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise LazyDataError(
            f"{shown(path)} is missing; a token store needs <name>{IDS_ENDING} and <name>{INDEX_ENDING} side by side. "
            "For a plain array of ids, pass format='npy'"
        ) from None
    except (OSError, ValueError, EOFError, RuntimeError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        kind = LazyDataError if getattr(error, "errno", None) else Damage
        raise kind(
            f"cannot read {shown(path)} as part of a token store: {str(error)!r}; replace it or write the store again"
        ) from error
