"""A source made of files: which they are, and the format of each."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol

from lazydata.errors import LazyDataError
from lazydata.sources.base.files import File, shown
from lazydata.sources.base.names import format_of
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session
from lazydata.sources.catalog.seqio import Shard, declared_rows
from lazydata.sources.file_reader import FileReader
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import Columns
from lazydata.sources.formats.damage import refuse_stand_in
from lazydata.sources.formats.registry import FORMATS
from lazydata.sources.formats.tfrecord.seqio_features import SeqioFile
from lazydata.sources.transport.handle import Handle

_FOOTERS_AHEAD = 16


class Origin(Protocol):
    """Where a source's files come from."""

    @property
    def name(self) -> str: ...

    @property
    def has_revisions(self) -> bool: ...

    def resolve(self) -> list[File]: ...

    def format_options(self) -> dict[str, Any]:
        """Those that the data declares for itself. The user's take precedence."""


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
            self._options = self._origin.format_options() | self._options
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
        if (declared := declared_rows(self.files)) is not None:
            return declared
        with closing(Session()) as session:
            reader = self.open(session, None)
            total = 0
            for file in range(reader.file_count):
                for rows in reader.blocks(file):
                    if rows is None:
                        return None
                    total += rows
                for later in range(file + 1, file + 1 + _FOOTERS_AHEAD):
                    reader.prefetch(later)
            return total

    def open(self, session: Session, columns: Sequence[str] | None) -> FileReader:
        narrowed = self._columns.narrow(columns, self.name)
        if not self._files:
            session.call(lambda: self.files)
        return FileReader(self.name, self.files, self.policy, self.open_file, session, narrowed)

    def open_file(self, handle: Handle, columns: Columns) -> BlockFile:
        name = self._format_of(handle.file)
        # Parquet surely fails on a page or a pointer, and has no other use for the head of the file.
        if name != "parquet":
            refuse_stand_in(handle)
        if isinstance(handle.file, Shard):
            return SeqioFile(handle, columns.stored, handle.file.split.features)
        options = {option: value for option, value in self._options.items() if option in FORMATS[name].options}
        return FORMATS[name].open(handle, columns.stored, **options)

    def _format_of(self, file: File) -> str:
        format = self._format or format_of(file.name)
        if format is None:
            raise LazyDataError(
                f"the name of {shown(file.location)} tells no format that lazydata reads; "
                f"if it is one of {list(FORMATS)}, pass that as format="
            )
        return format
