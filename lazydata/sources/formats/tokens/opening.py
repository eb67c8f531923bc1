"""Finds out where a token file's ids lie and how wide they are, from its header and the files beside it."""

import io
import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from lazydata.base.errors import LazyDataError
from lazydata.base.rows import DocumentMarks
from lazydata.sources.base.files import File, shown
from lazydata.sources.base.names import INDEX, MASK, METADATA
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import Damage, refuse_stand_in
from lazydata.sources.formats.token_store import COLUMN, flat_header
from lazydata.sources.formats.tokens.arrays import StoredArray, head_of
from lazydata.sources.formats.tokens.blocks import IndexedTokenFile, RunningTokenFile
from lazydata.sources.formats.tokens.indexes import DatatroveIndex, DolmaIndex, Index, MegatronIndex
from lazydata.sources.transport.handle import Handle

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_INDEXES: dict[str, Callable[[Handle], Index]] = {"bin": MegatronIndex, "ds": DatatroveIndex, "npy": DolmaIndex}
_MOST_CSV_BYTES = 64 * MB  # For a whole source. Their bounds then fit in the cache of opened files.
_HEAD_BYTES = 4 * KB
_LLM_C_HEADER, _LLM_C_HEADER_BYTES = struct.Struct("<4I"), 1024
# The bytes of an id, by a header's magic number and version. NeMo's header gives them in its fourth number.
_LLM_C_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}
_NEMO_MAGIC = 278895051
_DATATROVE_METADATA = re.compile(rb"[^\n]*?(?:\|(?P<width>[24]))?\r?\n(?P<tokens>\d+)\s")


class _Claim(NamedTuple):
    """What a header or another file says about the ids."""

    speaker: str
    tokens: int
    dtype: np.dtype | None = None
    offset: int = 0


def open_token_file(
    format: str,
    handle: Handle,
    columns: Sequence[str] | None,
    *,
    dtype: str | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    ignore_loss_mask: bool = False,
    task_marks: DocumentMarks = DocumentMarks(),
) -> BlockFile:
    """Return a token file as blocks. Documents are told by the user's marks, else the index, else the task's marks."""
    if handle.file.companions is None or handle.file.compression:
        raise LazyDataError(
            f"{shown(handle.file.location)} is a token file, which is read by range with the files beside it; unpack "
            "it, or if it is on the Hub name it by an hf://datasets/ path"
        )
    require(columns, [COLUMN])
    marks = DocumentMarks(eos_id, bos_id)
    has_marks = marks != DocumentMarks()
    index: Index | None = None
    if not (has_marks and format == "npy") and (index_handle := _companion(handle, INDEX)):
        index = _INDEXES[format](index_handle)
    head = head_of(handle, _HEAD_BYTES)
    claims = [
        _header_claim(handle, head),
        _Claim(shown(index.handle.file.name), index.tokens, index.dtype) if index else None,
        _metadata_claim(handle),
    ]
    ids = _ids_of(handle, list(filter(None, claims)), dtype, head)
    mask = None if ignore_loss_mask else _mask_of(ids)
    if index and not has_marks:
        return IndexedTokenFile(ids, mask, index)
    return RunningTokenFile(ids, mask, marks if has_marks else task_marks)


def refuse_large_bounds(arrays: Sequence[File], source: str) -> None:
    """Refuse OLMo's `arrays` if the lists of their documents, which can only be read whole, are too large for that."""
    size = sum(index.size for file in arrays if (index := (file.companions or {}).get(INDEX)))
    if size > _MOST_CSV_BYTES:
        raise LazyDataError(
            f"the .csv.gz files of {source} have {size // MB:,} MB, and would have to be read whole. To find the "
            "documents without them, pass the id that ends one as eos_id=, and the type of the ids as dtype="
        )


def _companion(handle: Handle, role: str) -> Handle | None:
    if (file := (handle.file.companions or {}).get(role)) is None:
        return None
    refuse_stand_in(companion := Handle(file, handle.session, handle.policy))
    return companion


def _header_claim(handle: Handle, head: bytes) -> _Claim | None:
    """Return what NumPy's header says, or that of llm.c, which modded-nanogpt and NeMo also write."""
    if head.startswith(npy.MAGIC_PREFIX):
        try:
            tokens, dtype = flat_header(stream := io.BytesIO(head), "its array")
        except ValueError as error:
            raise Damage.at(handle, None, f"{str(error)!r:.200}; save the ids as one flat array") from error
        return _Claim("its header", tokens, dtype if tokens else np.dtype("<u2"), stream.tell())
    magic, version, tokens, width = _LLM_C_HEADER.unpack(head[: _LLM_C_HEADER.size].ljust(_LLM_C_HEADER.size, b"\0"))
    widths = _LLM_C_WIDTHS | {(_NEMO_MAGIC, 1): width}
    if all(magic != known for known, _ in widths):
        return None
    if (width := widths.get((magic, version))) not in (2, 4):
        raise Damage.at(handle, None, f"its header, of version {version}, tells no width of ids; write it again")
    return _Claim("its header", tokens, np.dtype(f"<u{width}"), _LLM_C_HEADER_BYTES)


def _metadata_claim(handle: Handle) -> _Claim | None:
    """Return what datatrove's metadata says: `tokenizer|width` on one line, and the number of ids on the next."""
    if (metadata := _companion(handle, METADATA)) is None:
        return None
    if (match := _DATATROVE_METADATA.match(head_of(metadata, _HEAD_BYTES) + b"\n")) is None:
        raise Damage.at(metadata, None, "its second line is no number of tokens; copy it again, or remove it")
    dtype = np.dtype(f"<u{int(match['width'])}") if match["width"] else None
    return _Claim(shown(metadata.file.name), int(match["tokens"]), dtype)


def _ids_of(handle: Handle, claims: list[_Claim], named: str | None, head: bytes) -> StoredArray:
    """Return the ids of a file, if all `claims` and the type that the user `named` fit its size."""
    offset = claims[0].offset if claims else 0
    size, location = handle.file.size - offset, shown(handle.file.location)
    stating = next((claim for claim in claims if claim.dtype is not None), None)
    dtype = stating.dtype if stating else None
    if dtype is None and claims:  # A number of ids tells their width, if the file is exactly that many times as large.
        widths = (width for width in (2, 4, 8) if claims[0].tokens * width == size)
        dtype = next((np.dtype(f"<u{width}") for width in widths), None)
    if named and dtype is not None and size and dtype.itemsize != np.dtype(named).itemsize:
        raise LazyDataError(
            f"dtype={named!r} does not fit {location}, which by {(stating or claims[0]).speaker} has ids of "
            f"{dtype.itemsize} bytes; leave dtype= out, or if the file is cut short copy it again"
        )
    if dtype is None and named:
        dtype = np.dtype(named).newbyteorder("<")
    for claim in claims:
        if dtype is None or claim.tokens * dtype.itemsize != size:
            wanted = "2, 4 or 8" if dtype is None else dtype.itemsize
            cause = (
                f"it has {max(size, 0):,} bytes of ids, which does not fit the {claim.tokens:,} ids of {wanted} bytes "
                f"in {claim.speaker}; a file is cut short or from another run, so copy it again"
            )
            raise Damage.at(handle, None, cause)
    if dtype is None:
        raise LazyDataError(
            f"{location} has no header and no index that tells how wide its ids are. Pass dtype='uint16' or "
            "dtype='uint32', as it was written; or if it had an index, put that beside it"
        )
    if size % dtype.itemsize:
        cause = f"its {size:,} bytes are no whole number of {dtype} ids"
        raise Damage.at(handle, None, f"{cause}; check dtype=, or if the file is cut short copy it again")
    if not stating and dtype.itemsize == 2 and _are_halves_of_ids(head):
        raise LazyDataError(
            f"every other id at the start of {location} is about 0, as when ids of 4 bytes are read as 2; pass "
            "dtype='uint32', or if the file is cut short copy it again"
        )
    return StoredArray(handle, dtype, size // dtype.itemsize, offset)


def _are_halves_of_ids(head: bytes) -> bool:
    """Return whether bytes look like ids of 32 bits. Read as 16, those would all pass for ids of the vocabulary."""
    low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).T
    return bool(len(np.unique(low)) >= 16 and high.max() < 4)


def _mask_of(ids: StoredArray) -> StoredArray | None:
    """Return the loss mask, with a byte for each id, if there is one."""
    if (mask := _companion(ids.handle, MASK)) is None:
        return None
    header = _HEAD_BYTES if head_of(mask, len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX else 0
    if not 0 <= (offset := mask.file.size - ids.count) <= header:
        cause = f"this loss mask has {mask.file.size:,} bytes for {ids.count:,} ids"
        raise Damage.at(mask, None, f"{cause}; copy it again, or pass ignore_loss_mask=True")
    return StoredArray(mask, np.dtype("u1"), ids.count, offset)
