"""The file formats. To add one, write a module with a `Layout` and give it a line in `FORMATS`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from lazydata.errors import LazyDataError
from lazydata.sources.files import COMPRESSIONS
from lazydata.sources.parquet import ParquetLayout
from lazydata.sources.policy import POLICY_OPTIONS
from lazydata.sources.squad import SquadLayout, json_layout
from lazydata.sources.tfrecord import TFRecordLayout
from lazydata.sources.token_store import IDS_ENDING, TokenStoreLayout


class Layout(Protocol):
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
    layout: Callable[..., Layout]
    extensions: tuple[str, ...]
    options: tuple[str, ...] = ()


FORMATS = {
    "parquet": Format(ParquetLayout, (".parquet", ".parq", ".pq")),
    "jsonl": Format(json_layout, (".jsonl", ".ndjson", ".json")),
    "squad": Format(SquadLayout, ()),
    "tfrecord": Format(TFRecordLayout, (".tfrecord", ".tfrecords", ".tf_record")),
    "tokens": Format(TokenStoreLayout, ()),
}
_SHARD_SUFFIX = re.compile(r"-\d+(-of-\d+)?$")  # As in train.tfrecord-00000-of-00002.


def format_named(name: object) -> str:
    """The key in `FORMATS` for a user's `format=`, which may also be an extension."""
    found = (name if name in FORMATS else format_of(f"file.{name}")) if isinstance(name, str) else None
    if found is None:
        raise LazyDataError(f"format={name!r} is not known; pass one of {list(FORMATS)}")
    return found


def format_of(file_name: str) -> str | None:
    if file_name.endswith(IDS_ENDING):
        return "tokens"
    stem, extension = os.path.splitext(file_name.lower())
    if extension in COMPRESSIONS:
        extension = os.path.splitext(stem)[1]
    extension = _SHARD_SUFFIX.sub("", extension)
    return next((name for name, known in FORMATS.items() if extension in known.extensions), None)


def check_options(options: Mapping[str, Any], format: str | None) -> None:
    accepted = sorted({option for name in ([format] if format else FORMATS) for option in FORMATS[name].options})
    for option in options:
        if option not in accepted:
            known = ["config", "split", "columns", "format", "revision", "token", *POLICY_OPTIONS, *accepted]
            raise LazyDataError(f"{option}= is not an option of this source; its options are {known}")
