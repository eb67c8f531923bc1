"""A source made of files: which they are, and the format of each."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.base.rows import DocumentMarks
from lazydata.base.values.conditions import Conditions
from lazydata.sources.base.files import File, shown, zip_remedy
from lazydata.sources.base.names import INDEX, TOKEN_FORMATS, format_of, is_tar, token_format_of
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session
from lazydata.sources.catalog.cards import as_options
from lazydata.sources.catalog.listing import Listing, data_members
from lazydata.sources.catalog.seqio import Shard, declared_rows
from lazydata.sources.file_reader import FileReader
from lazydata.sources.formats.archive import ArchiveFile
from lazydata.sources.formats.block_file import COMPRESSION_RATIO, BlockFile
from lazydata.sources.formats.columns import Columns
from lazydata.sources.formats.damage import refuse_stand_in
from lazydata.sources.formats.registry import FORMATS, check_options, open_running_text
from lazydata.sources.formats.running_text import PIECE_SIZES, piece_size_for
from lazydata.sources.formats.tfrecord.seqio_features import SeqioFile
from lazydata.sources.formats.token_store import COLUMN
from lazydata.sources.formats.tokens.opening import refuse_large_bounds
from lazydata.sources.transport.handle import Handle

_FOOTERS_AHEAD = 16
_ENDS = 128  # Among files of one size, new ones are looked for at this many places from each end.
_TAR = "tar"  # Stands in place of a format, which each member has for itself.
_PAST_THE_CARD = (
    "Name the files with a glob or an hf://datasets/ path and give the options or where= yourself, or pass the result "
    "of datasets.load_dataset(..., streaming=True) as the source"
)


class Origin(Protocol):
    """Where a source's files come from."""

    @property
    def name(self) -> str: ...

    @property
    def split(self) -> str: ...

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
    """Conditions on columns, by their stored names. Blocks that surely have no such row are left out."""
    _release: int | None = None
    """The earlier release whose way of reading a stored run goes on with."""
    _is_for_documents: bool = False
    """Whether a task takes each row for a document, so that the lines of plain text must not be rows."""
    _row_step: str | None = None
    """A step that looks at the rows before that task, such as `.filter`."""
    _piece_bytes: int | None = None
    """The size of a piece of running text, where a stored run has settled it."""
    _task_marks: DocumentMarks | None = None
    """The ids by which that task, or a stored run, tells documents apart in a token file without an index."""

    def __post_init__(self) -> None:
        self._files: list[File] = []
        self._declared: dict[str, Any] = {}
        self._unsupported: dict[str, Any] = {}
        self._doubt: str | None = None

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def files(self) -> list[File]:
        if not self._files:
            files, settings, doubt = self._origin.resolve()
            formats = set(map(self._format_of, files))
            self._doubt = None if self._release else doubt or self._option_without_effect(formats)
            if self._release == 1:
                settings = {name: value for name, value in settings.items() if name == "field"}
            self._declared, self._unsupported = as_options(settings, self.name)
            self._files = files
        return self._files

    @property
    def may_skip(self) -> bool:
        return self.policy.on_error == "skip"

    @property
    def _all_options(self) -> dict[str, Any]:
        """The options of the format. The user's take precedence over the card's."""
        return {**self._declared, **self._options}

    def for_documents(self, row_step: str | None, marks: DocumentMarks | None = None) -> "FileSource":
        """Return the source for a task that joins documents. Unless a unit is named, plain text then comes as it runs.

        Such pieces are no rows to choose among or to change, so with a `row_step` plain text is refused instead.
        """
        source = copy.copy(self)
        source._is_for_documents, source._row_step = True, row_step
        source._task_marks = self._task_marks or marks
        return source

    def resumed(self, stored: Mapping[str, Any]) -> "FileSource":
        source = self
        if (piece_bytes := stored.get("running_text")) in PIECE_SIZES:
            source = self.for_documents(self._row_step)
            source._piece_bytes = piece_bytes
        match stored.get("document_marks"):
            case [int() | None as eos, int() | None as bos]:
                source = copy.copy(source)
                source._task_marks = DocumentMarks(eos, bos)
        return source

    def with_all_blocks(self) -> "FileSource":
        if self._where is None:
            return self
        other = copy.copy(self)
        other._where = None
        return other

    def as_released(self, release: int) -> "FileSource":
        release = min(release, self._release or release)
        return replace(self, _origin=self._origin.as_released(release), _release=release)

    def pin(self) -> None:
        if self._origin.has_revisions:
            _ = self.files

    def describe(self) -> dict[str, Any]:
        identities = [(file.name, file.size, self._format_of(file)) for file in self.files]
        options = self._unsupported | self._all_options
        if options.get("unit") == "line" and self._release != 1:
            del options["unit"]  # Running text has a key of its own.
        formats = {format for *_, format in identities}
        description = {
            "files": len(identities),
            "bytes": sum(file.size for file in self.files),
            "digest": hashlib.sha256(json.dumps(identities).encode()).hexdigest()[:16],
            "columns": self._columns.describe(),
            "options": options,
        }
        if _TAR in formats:
            description["members"] = {"format": self._format, "split": self._origin.split}
        may_be_text = "text" in formats or (_TAR in formats and self._format in (None, "text"))
        if may_be_text and self._lacks_unit:
            description["running_text"] = "refused" if self._row_step else self._piece_size()
        if companions := [(role, other.size) for file in self.files for role, other in (file.companions or {}).items()]:
            description["companions"] = hashlib.sha256(json.dumps(companions).encode()).hexdigest()[:16]
        lacks_index = any(file.companions is not None and INDEX not in file.companions for file in self.files)
        if lacks_index and self._task_marks and not self._names_marks:
            description["document_marks"] = list(self._task_marks)
        if self._doubt:  # A stored run does not fit this, and so gets the form that its release did not refuse.
            description["is_refused"] = True
        return description

    def files_of(self, description: dict[str, Any]) -> NDArray[np.int64] | None:
        """Return the numbers here of the files in `description`, if this is that source with further files.

        A description has no names, so the new files are found only as one run, or as the first and last ones.
        """
        total, count = len(self.files), description.get("files")
        if type(count) is not int or not 0 < count < total:
            return None
        ends = np.cumsum([0, *(file.size for file in self.files * 2)])
        starts = np.flatnonzero(ends[count : count + total] - ends[:total] == description.get("bytes"))
        candidates = (np.sort(np.arange(start, start + count) % total) for start in np.roll(starts, _ENDS)[: 2 * _ENDS])
        return next((files for files in candidates if self.only(files).describe() == description), None)

    def only(self, files: NDArray[np.int64]) -> "FileSource":
        listed = self.files
        subset = copy.copy(self)
        subset._files = [listed[file] for file in files.tolist()]
        subset._piece_bytes = self._piece_size()
        return subset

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
        if self._doubt:
            raise LazyDataError(self._doubt)
        if self._row_step and (text := next((file for file in self.files if self._format_of(file) == "text"), None)):
            self._require_unit(text)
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
        if not self._names_marks:
            refuse_large_bounds([file for file in self.files if self._format_of(file) == "npy"], self.name)
        chosen = listed if self._columns.pairs is None else self._columns
        if all(self._format_of(file) in ("tokens", *TOKEN_FORMATS) for file in self.files):
            chosen = chosen.with_stand_in(COLUMN, "text", columns)  # Tasks read `text` by default, and take ids there.
        narrowed = chosen.narrow(columns, self.name)
        return FileReader(self.name, self.files, self.policy, self.open_file, self._is_stream, session, narrowed)

    def _is_stream(self, file: File) -> bool:
        """Return whether a file can only be read from its start. A name like `a.parquet.gzip` tells an inner codec."""
        return file.compression is not None and self._format_of(file) != "parquet"

    def open_file(self, handle: Handle, columns: Columns) -> BlockFile:
        """Return the file behind `handle` as blocks, in the format and with the options that apply to it."""
        name = self._format_of(handle.file)
        # Parquet surely fails on a page or a pointer, and has no other use for the head of the file.
        if name != "parquet":
            refuse_stand_in(handle)
        if name == _TAR:
            choose = partial(data_members, handle.file, self._format, self._origin.split)
            return ArchiveFile(handle, choose, lambda member: self.open_file(member, columns))
        if isinstance(handle.file, Shard):
            return SeqioFile(handle, columns.stored, handle.file.split.features)
        options = {option: value for option, value in self._all_options.items() if option in FORMATS[name].options}
        if name == "parquet":
            options["where"] = self._where
        if name in TOKEN_FORMATS and self._task_marks:
            options["task_marks"] = self._task_marks
        if name == "text" and self._row_step:
            self._require_unit(handle.file)
        elif name == "text" and self._lacks_unit:
            return open_running_text(handle, columns.stored, piece_bytes=self._piece_size(), **options)
        return FORMATS[name].open(handle, columns.stored, **options)

    @property
    def _lacks_unit(self) -> bool:
        """Whether plain text would have a document on each line only because nothing says what else a row is."""
        return self._is_for_documents and not self._release and not {"unit", "separator"} & self._all_options.keys()

    @property
    def _names_marks(self) -> bool:
        """Whether the user has named the ids that tell documents apart."""
        return bool({"eos_id", "bos_id"} & self._options.keys())

    def _require_unit(self, text: File) -> None:
        if self._lacks_unit:
            raise LazyDataError(
                f"{shown(text.location)} is plain text, and {self._row_step} sees its rows before the task makes a "
                "document of each. Say what a row is: give the source unit='file', unit='paragraph' or separator=, "
                "or unit='line' to train without line breaks"
            )

    def _piece_size(self) -> int:
        if self._piece_bytes is None:
            plain_sizes = (file.size * (COMPRESSION_RATIO if file.compression else 1) for file in self.files)
            self._piece_bytes = piece_size_for(sum(plain_sizes))
        return self._piece_bytes

    def _option_without_effect(self, formats: set[str]) -> str | None:
        """Return the refusal of an option that shows that the user takes the files for another format."""
        # A format without these two has no other encoding or unit that could have been meant.
        given_options = self._options.keys() - {"encoding", "unit"}
        if _TAR in formats or not (
            unused := given_options - {option for name in formats for option in FORMATS[name].options}
        ):
            return None
        return (
            f"{min(unused)}= does not apply to {self.name}, whose files have the formats {sorted(formats)}; leave it "
            "out, or pass format= if their names mislead"
        )

    def _format_of(self, file: File) -> str:
        if is_tar(file.name) and not self._release:
            return _TAR
        format = self._format or format_of(file.name) or token_format_of(file.name)
        if format is None and file.compression == "zip":
            raise LazyDataError(f"the name of {shown(file.location)} tells no format; {zip_remedy(file)}")
        if format is None:
            raise LazyDataError(
                f"the name of {shown(file.location)} tells no format that lazydata reads; "
                f"if it is one of {list(FORMATS)}, pass that as format="
            )
        return format
