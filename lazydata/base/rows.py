"""The contract between sources, which know formats and stores, and the order, which knows lanes and cursors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Pattern = NDArray[np.bool_] | None
UNKNOWN_BYTES = 1 << 50  # The size of what cannot be measured without reading it.
SEAM = "\ufdd0\ufdef"
"""Stands at each end of a piece of running text where its file goes on. Unicode reserves these for internal use."""


class BlockSizes(NamedTuple):
    """All that decides how files divide into blocks and rows. It belongs to the order version."""

    stream_bytes: int = 4 << 20
    """The bytes in a block of a file of lines, a CSV file or an Arrow stream."""
    tfrecord_bytes: int = 4 << 20
    """A file is refused if one of its records holds this many bytes of other records."""
    store_tokens: int = 1 << 20
    store_group_rows: int = 256
    """A block of a token store is whole groups of this many rows, with about `store_tokens` tokens."""
    squad_rows: int = 512
    dataset_rows: int = 1000
    """The rows in a block of a `datasets.Dataset`."""
    small_file_bytes: int = 0
    """Among `many_files` or more, a file under this size is one block, and is dealt without being opened."""
    many_files: int = 256
    deals_streams_unopened: bool = False
    """Whether a compressed file is one block whatever it holds, and is dealt without being opened."""
    is_lenient: bool = False
    """Whether doubtful files give the rows that orders 1 and 2 took from them, where later ones check or mend."""


class DocumentMarks(NamedTuple):
    """The ids that end and begin a document, by which a token file without an index is divided into rows."""

    eos: int | None = None
    bos: int | None = None


class Extents(NamedTuple):
    """About how large each block of a file is. Deals rest on it, so it depends on the file and `BlockSizes` alone."""

    stored: NDArray[np.int64]
    plain: NDArray[np.int64]
    """The bytes that a block's rows take in memory, with all their columns."""
    held: NDArray[np.int64]
    """The memory that reading a block takes. It equals `plain` if the block is best decoded at once."""

    @classmethod
    def none(cls) -> "Extents":
        return cls(*np.zeros((3, 0), np.int64))


class Together(NamedTuple):
    """The rows of several files end to end, and how many each has."""

    rows: pa.RecordBatch
    counts: Sequence[int]


class Reader(Protocol):
    """One source, opened for one set of columns. All lanes of a process share it, from any thread.

    A source is a sorted list of files and a file is a list of blocks. How a file divides into blocks depends on the
    file and the session's `BlockSizes` alone. How `read` divides rows into batches is free.
    """

    def __hash__(self) -> int: ...

    @property
    def file_count(self) -> int: ...

    @property
    def file_sizes(self) -> Sequence[int]:
        """The stored bytes of each file, known without opening any."""

    @property
    def is_remote(self) -> bool: ...

    def blocks(self, file: int) -> Sequence[int | None]:
        """Return the number of rows in each block of a file; None where only reading would tell."""

    def extents(self, file: int) -> Extents:
        """Return about how large each block of a file is."""

    def read(self, file: int, block: int, rows: slice, pattern: Pattern = None) -> Iterator[pa.RecordBatch]:
        """Return rows `start:stop:step` of a block (`stop` may be None) in non-empty batches.

        Strings are `large_string`.

        In place of a step, `pattern` may choose them: row `i` is wanted if `pattern[i % len(pattern)]`.
        """

    def is_small(self, file: int) -> bool:
        """Return whether a file is dealt as one block without being opened. See `BlockSizes.small_file_bytes`."""

    def read_small(self, files: Sequence[int]) -> Together | None:
        """Return all that `read` would give for `files`, but much sooner.

        The result is None unless the files are small, sound and alike.
        """

    def prefetch(self, file: int) -> None:
        """Hint that a file's block list is needed soon. This never blocks or raises."""

    def prefetch_blocks(self, blocks: Sequence[tuple[int, int]], size: int) -> None:
        """Start to fetch the beginnings of (file, block), about `size` bytes in all. The files have been opened."""

    def follow(self, coming: Iterator[Sequence[tuple[int, int]]]) -> Callable[[int], None]:
        """Fetch ahead along `coming`, lists of (file, block) that another thread may draw on.

        Tell the returned function, which never blocks or raises, how many of those blocks are behind you.
        """

    def locate(self, file: int, block: int, row: int) -> str:
        """Return where a row is, for people: `data/a.parquet, row 1041`."""


class Source(Protocol):
    """A description of rows. Creating one opens nothing; it pickles together with whatever it has resolved."""

    @property
    def name(self) -> str:
        """A short name for messages and stats, free of credentials."""

    @property
    def may_skip(self) -> bool:
        """Whether damage is left out, so that there may be fewer rows than `count` says."""

    def resumed(self, stored: Mapping[str, Any]) -> "Source":
        """Return this source with its automatic choices set as in `stored`, the `describe()` of a stored run."""

    def as_released(self, release: int) -> "Source":
        """Return the source with the files and options that an earlier release chose for it.

        See `Stage.as_released`.
        """

    def with_all_blocks(self) -> "Source":
        """Return the source without the conditions by which it passes over whole blocks."""

    def pin(self) -> None:
        """Resolve a Hub repo to a commit and its files now, so that worker processes need no API call."""

    def describe(self) -> dict[str, Any]:
        """Return small plain JSON that identifies the rows and is the same wherever the files are kept."""

    def files_of(self, description: dict[str, Any]) -> NDArray[np.int64] | None:
        """Return the numbers here of the files in `description`, if this is that source with further files."""

    def only(self, files: NDArray[np.int64]) -> "Source":
        """Return the source with only the files of these numbers."""

    def count(self) -> int | None:
        """Return the number of rows where metadata tells it, else None. It may fetch the footer of every file."""

    def open(self, session: Any, columns: Sequence[str] | None) -> Reader:
        """Return a reader of `columns` (as named after renaming; None for all) that lives as long as `session`."""
