"""The file formats. To add one, write a module with a `FileLayout` and give it a line in `FORMATS`.

Its extensions go in `base/names.py`.
"""

import codecs
import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from lazydata.errors import LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.base.names import format_of
from lazydata.sources.base.policy import POLICY_OPTIONS
from lazydata.sources.formats.arrow_ipc import ArrowLayout
from lazydata.sources.formats.csv.file import csv_layout, tsv_layout
from lazydata.sources.formats.json.items import json_layout
from lazydata.sources.formats.json.squad import SquadLayout
from lazydata.sources.formats.parquet import ParquetLayout
from lazydata.sources.formats.plain_text import UNITS, TextLayout
from lazydata.sources.formats.tfrecord.file import TFRecordLayout
from lazydata.sources.formats.token_store import TokenStoreLayout
from lazydata.sources.transport.handle import Handle


class FileLayout(Protocol):
    """One file as a format sees it, built as `layout(handle, columns, **options)` when the file is reached.

    It is cached and shared between threads, and holds no file open. It calls `columns.require` for its columns.
    """

    @property
    def blocks(self) -> Sequence[int | None]:
        """The number of rows in each block, where known. The division depends on the file alone."""

    @property
    def nbytes(self) -> int:
        """About how much memory this object holds."""

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        """A block's rows in batches of about `session.batch_bytes`, cut the same way each time."""

    def decoder_bytes(self, block: int) -> int:
        """About how much memory a paused `decode` holds."""

    def prefetch(self, block: int) -> None:
        """Tell the handle of a remote file which bytes `decode` will read."""

    def locate(self, block: int, row: int) -> str:
        """A place in the file, such as `line 12`."""


@dataclass(frozen=True)
class Format:
    layout: Callable[..., FileLayout]
    options: tuple[str, ...] = ()


def _encoded(layout: Callable[..., FileLayout]) -> Callable[..., FileLayout]:
    """Gives a format of text the `encoding` option."""

    def build(handle: Handle, columns: Sequence[str] | None, *, encoding: str = "utf-8", **options: Any) -> FileLayout:
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            handle.encoding = encoding
        with handle.inflate() as stream:
            # Much of UTF-16 passes for UTF-8, so skipping the rest as damage would deliver nonsense.
            if re.fullmatch(rb"\xff\xfe|\xfe\xff|[^\0]\0", stream.read(2)):
                raise LazyDataError(f"{shown(handle.file.location)} begins like UTF-16; pass encoding='utf-16'")
        return layout(handle, columns, **options)

    return build


_TABLE_OPTIONS = ("encoding", "delimiter", "quoted", "header", "skip_lines")
FORMATS = {
    "parquet": Format(ParquetLayout),
    "jsonl": Format(_encoded(json_layout), ("encoding", "field")),
    "squad": Format(_encoded(SquadLayout), ("encoding",)),
    "csv": Format(_encoded(csv_layout), _TABLE_OPTIONS),
    "tsv": Format(_encoded(tsv_layout), _TABLE_OPTIONS),
    "text": Format(_encoded(TextLayout), ("encoding", "unit")),
    "arrow": Format(ArrowLayout),
    "tfrecord": Format(TFRecordLayout),
    "tokens": Format(TokenStoreLayout),
}


def format_named(name: object) -> str:
    """The key in `FORMATS` for a user's `format=`, which may also be an extension."""
    found = (name if name in FORMATS else format_of(f"file.{name}")) if isinstance(name, str) else None
    if found is None:
        raise LazyDataError(f"format={name!r} is not known; pass one of {list(FORMATS)}")
    return found


def check_options(options: Mapping[str, Any], format: str | None) -> None:
    accepted = sorted({option for name in ([format] if format else FORMATS) for option in FORMATS[name].options})
    for option in options:
        if option not in accepted:
            known = ["config", "split", "columns", "format", "revision", "token", *POLICY_OPTIONS, *accepted]
            guess = "".join(f" (did you mean {near}=?)" for near in difflib.get_close_matches(option, known, 1))
            raise LazyDataError(f"{option}= is not an option of this source{guess}; its options are {known}")
        is_usable, wanted = _OPTION_VALUES[option]
        if not is_usable(options[option]):
            raise LazyDataError(f"{option}={options[option]!r} is not usable; pass {wanted}")


def _is_encoding(name: Any) -> bool:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name != ""


_OPTION_VALUES: dict[str, tuple[Callable[[Any], object], str]] = {
    "encoding": (_is_encoding, "the name of a text encoding, such as 'cp1252' or 'utf-16'"),
    "field": (_is_name, "the top-level key that holds the list of rows"),
    "unit": (UNITS.__contains__, f"one of {list(UNITS)}"),
    "delimiter": (
        lambda value: _is_name(value) and re.fullmatch(r"[\x01-\t\x1c-!#-~]", value),
        "one ASCII character other than a quote or a line break",
    ),
    "quoted": (lambda value: isinstance(value, bool), "True or False"),
    "header": (
        lambda value: isinstance(value, list) and value and all(map(_is_name, value)),
        "a list with a name for each column of a file that has no header",
    ),
    "skip_lines": (lambda value: type(value) is int and value >= 0, "the number of lines above the header"),
}
