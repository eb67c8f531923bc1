"""A source made of files: which they are, and the format of each."""

import copy
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lazydata.errors import LazyDataError
from lazydata.sources.base.files import File, archive_remedy, shown
from lazydata.sources.base.names import format_of
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session
from lazydata.sources.catalog.cards import as_options
from lazydata.sources.catalog.listing import Listing
from lazydata.sources.catalog.seqio import Shard, declared_rows
from lazydata.sources.file_reader import FileReader
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import Columns
from lazydata.sources.formats.damage import refuse_stand_in
from lazydata.sources.formats.registry import FORMATS, check_options
from lazydata.sources.formats.tfrecord.seqio_features import SeqioFile
from lazydata.sources.transport.handle import Handle
from lazydata.values.conditions import Conditions

_FOOTERS_AHEAD = 16
_ENDS = 128  # Among files of one size, new ones are looked for at this many places from each end.
_PAST_THE_CARD = (
    "Name the files with a glob or an hf://datasets/ path and give the options or where= yourself, or pass the result "
    "of datasets.load_dataset(..., streaming=True) as the source"
)


class Origin(Protocol):
    """Where a source's files come from."""

    @property
    def name(self) -> str: ...

    @property
    def has_revisions(self) -> bool: ...

    def resolve(self) -> Listing: ...

    def as_released(self, release: int) -> "Origin": ...


@dataclass(eq=False, repr=False)
class FileSource:
    _origin: Origin
    _columns: Columns
    _format: str | None
    _options: Mapping[str, Any]
    policy: Policy
    _where: Conditions | None = None
    """By stored names. Blocks that surely have no such row are left out."""
    _release: int | None = None
    """The earlier release whose way of reading a stored run goes on with."""

    def __post_init__(self) -> None:
        self._files: list[File] = []
        self._declared: dict[str, Any] = {}
        self._unsupported: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def files(self) -> list[File]:
        if not self._files:
            files, settings = self._origin.resolve()
            formats = set(map(self._format_of, files))
            for option in self._options.keys() - {option for name in formats for option in FORMATS[name].options}:
                logging.getLogger("lazydata").warning(
                    "%s: %s= has no effect on files of the formats %s", self.name, option, sorted(formats)
                )
            if self._release == 1:
                settings = {name: value for name, value in settings.items() if name == "field"}
            self._declared, self._unsupported = as_options(settings, self.name)
            self._files = files
        return self._files

    @property
    def may_skip(self) -> bool:
        return self.policy.on_error == "skip"

    @property
    def splits_lines(self) -> bool:
        is_text = any(self._format_of(file) == "text" for file in self.files)
        return is_text and not {"unit", "separator"} & self._all_options.keys()

    @property
    def _all_options(self) -> dict[str, Any]:
        """The user's take precedence over the card's."""
        return {**self._declared, **self._options}

    def as_released(self, release: int) -> "FileSource":
        return replace(self, _origin=self._origin.as_released(release), _release=release)

    def pin(self) -> None:
        if self._origin.has_revisions:
            _ = self.files

    def describe(self) -> dict[str, Any]:
        identities = [(file.name, file.size, self._format_of(file)) for file in self.files]
        options = self._unsupported | self._all_options
        if options.get("unit") == "line" and self._release != 1:
            del options["unit"]  # Naming the default silences a warning, and changes no row.
        return {
            "files": len(identities),
            "bytes": sum(file.size for file in self.files),
            "digest": hashlib.sha256(json.dumps(identities).encode()).hexdigest()[:16],
            "columns": self._columns.describe(),
            "options": options,
        }

    def files_of(self, description: dict[str, Any]) -> NDArray[np.int64] | None:
        """A description has no names, so the new files are found only as one run, or as the first and last ones."""
        total, count = len(self.files), description.get("files")
        if type(count) is not int or not 0 < count < total:
            return None
        ends = np.cumsum([0, *(file.size for file in self.files * 2)])
        starts = np.flatnonzero(ends[count : count + total] - ends[:total] == description.get("bytes"))
        candidates = (np.sort(np.arange(start, start + count) % total) for start in np.roll(starts, _ENDS)[: 2 * _ENDS])
        return next((files for files in candidates if self.only(files).describe() == description), None)

    def only(self, files: NDArray[np.int64]) -> "FileSource":
        listed, other = self.files, copy.copy(self)
        other._files = [listed[file] for file in files.tolist()]
        return other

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
        if not self._files:
            session.call(lambda: self.files)
        declared = dict(self._declared)
        try:
            listed = Columns.parse(declared.pop("columns", None))
            check_options(declared, None)
        except LazyDataError as error:
            raise LazyDataError(f"the card of {self.name} cannot be followed, as {error}. {_PAST_THE_CARD}") from None
        if self._unsupported:
            raise LazyDataError(
                f"the card of {self.name} reads its files with {self._unsupported!r:.300}, which lazydata does not "
                f"apply. {_PAST_THE_CARD}"
            )
        narrowed = (listed if self._columns.pairs is None else self._columns).narrow(columns, self.name)
        return FileReader(self.name, self.files, self.policy, self.open_file, session, narrowed)

    def open_file(self, handle: Handle, columns: Columns) -> BlockFile:
        name = self._format_of(handle.file)
        # Parquet surely fails on a page or a pointer, and has no other use for the head of the file.
        if name != "parquet":
            refuse_stand_in(handle)
        if isinstance(handle.file, Shard):
            return SeqioFile(handle, columns.stored, handle.file.split.features)
        options = {option: value for option, value in self._all_options.items() if option in FORMATS[name].options}
        if name == "parquet":
            options["where"] = self._where
        return FORMATS[name].open(handle, columns.stored, **options)

    def _format_of(self, file: File) -> str:
        format = self._format or format_of(file.name)
        if format is None and re.search(r"(?i)\.(zip|tgz|tar(\.\w+)?)$", file.name):
            raise LazyDataError(f"the name of {shown(file.location)} tells no format; {archive_remedy(file)}")
        if format is None:
            raise LazyDataError(
                f"the name of {shown(file.location)} tells no format that lazydata reads; "
                f"if it is one of {list(FORMATS)}, pass that as format="
            )
        return format
