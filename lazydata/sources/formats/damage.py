"""Damage in a file: how it is reported, and how `on_error="skip"` counts it against a budget.

A format calls `damaged` for a row that it can step over, and raises `Damage` where it cannot go on. The reader then
gives up the rest of the block, or the whole file if it was being opened.
"""

import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from zipfile import BadZipFile

import pyarrow as pa

from lazydata.base.errors import BadData, LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import KB
from lazydata.sources.transport.handle import Handle

_log = logging.getLogger("lazydata")
_places: ContextVar[dict[str, int]] = ContextVar("places")
_LOST = {"rows": "this row", "blocks": "the rest of this block", "files": "this file"}
_NO_MEMORY = re.compile(
    r"(?i)(not enough|insufficient|out of|allocate|too much) memory|allocation.?(error|failed)|bad_alloc|MEM_ERROR"
    r"|(init|Init2?|Stream) failed: \(?unknown error|ZSTD_createDStream|malloc of size"
)
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n")
_HTML_PAGE = re.compile(
    rb"(?is)(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*|<!--(?>.*?-->)\s*)*<(?:!doctype\s+html|html)[\s>]"
)


class Damage(BadData):
    """A fault in the bytes of a file, which reading them again would not cure. Nothing else is ever skipped."""

    @classmethod
    def at(cls, handle: Handle, place: str | None, cause: str) -> "Damage":
        """Return the damage at `place`, such as `line 12`, or None for the whole file. `cause` ends with the remedy."""
        return cls(f"{shown(handle.file.location)}{f', {place}' if place else ''}: {cause}")


def damaged(handle: Handle, place: str, cause: str, *, rows: int = 1) -> None:
    """Report one bad row, or several `rows` that have run together. If this returns, leave them out and go on.

    `place` must be the same each time the row is met, and differ between the rows of a file.
    """
    skip(handle, Damage.at(handle, place, cause), "rows", rows=rows)


def skip(handle: Handle, damage: Damage, lost: str, *, rows: int | None = None) -> None:
    """Raise `damage`, or else count it once as `damaged_<lost>` and charge it to the current `budget`.

    `rows` is the number of rows that are lost, where that is known. They count as `damaged_rows`.
    """
    if handle.policy.on_error != "skip":
        raise damage
    rows = int(lost == "rows") if rows is None else rows
    places = _places.get({})
    places[str(damage)] = rows
    if len(places) > handle.policy.max_errors:
        raise over_budget(handle, damage, "places in one block")
    if handle.session.note_damage(hash((handle.file.location, str(damage))), {lost: 1} | {"rows": rows}):
        _log.warning("skipping %s: %s", f"{rows} rows" if rows > 1 else _LOST[lost], damage)


def over_budget(handle: Handle, damage: Damage, counted: str) -> LazyDataError:
    return BadData(
        f"{damage}. That makes more than max_errors={handle.policy.max_errors} damaged {counted}; "
        "repair the data or raise max_errors"
    )


@contextmanager
def budget(places: dict[str, int]) -> Iterator[None]:
    """Charge what this thread skips to `places`, which gets the number of rows that are known to be lost at each.

    Each pass over a block has its own. A block is always decoded from its start, so the budget runs out at the same
    place in every process, whatever else that process has read.
    """
    token = _places.set(places)
    try:
        yield
    finally:
        _places.reset(token)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a lack of memory, which Arrow passes on from a codec like any other refusal."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and bool(_NO_MEMORY.search(str(error))))


def is_malformed(error: BaseException) -> bool:
    """Return whether a decoder refused its input, as opposed to a failure of the disk, the network or memory."""
    if isinstance(error, OSError):
        return type(error) is OSError and error.errno is None and not is_out_of_memory(error)
    return isinstance(error, pa.ArrowInvalid | UnicodeError | EOFError | lzma.LZMAError | zlib.error | BadZipFile)


def may_be_stand_in(head: bytes) -> bool:
    """Return whether a file begins like a Git LFS pointer or an HTML page, which failed downloads leave."""
    return bool(_LFS_POINTER.match(head) or _HTML_PAGE.match(head))


def refuse_stand_in(handle: Handle) -> None:
    """Raise `Damage` if the file is one of the things that a failed download leaves in place of data."""
    with handle.open() as stored:
        head = stored.read(min(KB, handle.file.size))
    if _LFS_POINTER.match(head):
        raise Damage.at(handle, None, "this is a Git LFS pointer in place of the data; run `git lfs pull`")
    if _HTML_PAGE.match(head) and not handle.file.name.lower().endswith((".html", ".htm", ".xhtml")):
        raise Damage.at(
            handle, None, "this is an HTML page in place of the data; download it again from the raw file's address"
        )
