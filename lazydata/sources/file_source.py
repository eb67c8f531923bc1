"""A source made of files, and its reader."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import pyarrow as pa

from lazydata.errors import LazyDataError, RowError
from lazydata.sources.columns import Columns, MissingColumn
from lazydata.sources.files import File, Handle, is_url, shown
from lazydata.sources.formats import FORMATS, Layout, format_of
from lazydata.sources.policy import Policy
from lazydata.sources.seqio import Shard
from lazydata.sources.seqio_features import SeqioLayout
from lazydata.sources.session import MB, Session
from lazydata.sources.sharing import SharedBlock

# A source this small comes round again so soon that its decoded rows are worth keeping.
_TINY_SOURCE_BYTES = 2 * MB
_FOOTERS_AHEAD = 16


class Origin(Protocol):
    """Where a source's files come from."""

    @property
    def name(self) -> str: ...

    @property
    def has_revisions(self) -> bool: ...

    def resolve(self) -> list[File]: ...


class FileSource:
    def __init__(
        self, origin: Origin, columns: Columns, format: str | None, options: Mapping[str, Any], policy: Policy
    ) -> None:
        self.policy = policy
        self._origin = origin
        self._columns = columns
        self._format = format
        self._options = dict(options)
        self._files: list[File] = []

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def files(self) -> list[File]:
        if not self._files:
            files = self._origin.resolve()
            for file in files:
                self._format_of(file)
            self._files = files
        return self._files

    def pin(self) -> None:
        if self._origin.has_revisions:
            _ = self.files

    def describe(self) -> dict[str, Any]:
        identities = [(file.name, file.size, self._format_of(file)) for file in self.files]
        return {
            "files": len(identities),
            "bytes": sum(file.size for file in self.files),
            "digest": hashlib.sha256(json.dumps(identities).encode()).hexdigest()[:16],
            "columns": self._columns.describe(),
            "options": self._options,
        }

    def count(self) -> int | None:
        shards = [file for file in self.files if isinstance(file, Shard)]
        if len(shards) == len(self.files):
            return sum(shard.split.examples for shard in shards if shard.index == 0)
        with closing(Session()) as session:
            reader = self.open(session, None)
            total = 0
            for file in range(reader.file_count):
                for rows in reader.blocks(file):
                    if rows is None:
                        return None
                    total += rows
                for later in range(file + 1, file + 1 + _FOOTERS_AHEAD):
                    reader.prefetch(later, None)
            return total

    def open(self, session: Session, columns: Sequence[str] | None) -> "FileReader":
        narrowed = self._columns.narrow(columns, self.name)
        if not self._files:
            session.call(lambda: self.files)
        return FileReader(self, session, narrowed)

    def layout(self, handle: Handle, columns: Columns) -> Layout:
        if isinstance(handle.file, Shard):
            return SeqioLayout(handle, columns.stored, handle.file.split.features)
        format = FORMATS[self._format_of(handle.file)]
        options = {name: value for name, value in self._options.items() if name in format.options}
        return format.layout(handle, columns.stored, **options)

    def _format_of(self, file: File) -> str:
        format = self._format or format_of(file.name)
        if format is None:
            raise LazyDataError(
                f"the name of {shown(file.location)} tells no format that lazydata reads; "
                f"if it is one of {list(FORMATS)}, pass that as format="
            )
        return format


class FileReader:
    def __init__(self, source: FileSource, session: Session, columns: Columns) -> None:
        self._source = source
        self._session = session
        self._columns = columns
        self._files = source.files
        self._tiny = sum(file.size for file in self._files) <= _TINY_SOURCE_BYTES
        # A block lives for as long as a lane reads it or the cache holds one of its batches.
        self._shared: WeakValueDictionary[tuple[int, int], SharedBlock] = WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def file_count(self) -> int:
        return len(self._files)

    def blocks(self, file: int) -> Sequence[int | None]:
        return self._layout(file).blocks

    def read(self, file: int, block: int, rows: slice) -> Iterator[pa.RecordBatch]:
        layout = self._layout(file)
        with self._lock:
            shared = self._shared.get((file, block))
            if shared is None:
                shared = self._shared[file, block] = SharedBlock(
                    self._session,
                    partial(self._decode, file, block),
                    name=shown(self._files[file].location),
                    rows=layout.blocks[block],
                    decoder_bytes=layout.decoder_bytes(block),
                    keep=self._tiny,
                )
        return shared.read(rows)

    def prefetch(self, file: int, block: int | None) -> None:
        reached = (self, file) in self._session.layouts if block is None else (file, block) in self._shared
        # The system reads ahead in local files by itself.
        if not reached and file < len(self._files) and is_url(self._files[file].location):
            self._session.read_ahead(partial(self._prefetch, file, block))

    def locate(self, file: int, block: int, row: int) -> str:
        try:
            with self._naming(file):
                place = self._layout(file).locate(block, row)
        except LazyDataError:  # This is called to explain an error, which a second one must not hide.
            place = f"row {row} of block {block}"
        return f"{shown(self._files[file].location)}, {place}"

    def _prefetch(self, file: int, block: int | None) -> None:
        layout = self._layout(file)
        if block is not None:
            layout.prefetch(block)

    def _layout(self, file: int) -> Layout:
        def build() -> Layout:
            with self._naming(file):
                return self._source.layout(Handle(self._files[file], self._session, self._source.policy), self._columns)

        self._session.check()
        return self._session.layouts.load((self, file), build, lambda layout: layout.nbytes)

    def _decode(self, file: int, block: int) -> Iterator[pa.RecordBatch]:
        row = 0
        with self._naming(file, lambda: f"{self.locate(file, block, row)} or later"):
            for batch in self._layout(file).decode(block):
                try:
                    batch = self._columns.deliver(batch)
                except RowError as error:
                    raise LazyDataError(f"{self.locate(file, block, row + error.index)}: {error}") from None
                row += len(batch)
                yield batch

    @contextmanager
    def _naming(self, file: int, where: Callable[[], str] | None = None) -> Iterator[None]:
        """Turns what a format or a store raises into an error that names the source and the file."""
        try:
            yield
        except MissingColumn as error:
            raise LazyDataError(f"source {self._source.name} (file {self._files[file].name!r}) {error}") from None
        except (OSError, pa.ArrowException, UnicodeError) as error:
            self._session.check()
            place = where() if where else shown(self._files[file].location)
            remedy = (
                "check that it exists and that you may read it"
                if isinstance(error, FileNotFoundError | PermissionError)
                else "if it is cut short or damaged, replace it; if its name hides its format, pass format="
            )
            raise LazyDataError(f"cannot read {place}: {str(error).strip()!r}; {remedy}") from error
