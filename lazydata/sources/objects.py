"""Sources that wrap a `datasets.Dataset` or `datasets.IterableDataset`."""

import copy
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from lazydata.base.buffers import REFUSALS
from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.rows import UNKNOWN_BYTES, Extents, Pattern, Reader
from lazydata.base.values.column_facts import ClassNames, number_of, stamped
from lazydata.base.values.sizes import item_bytes
from lazydata.sources.base.session import MB, THREAD_NAME, Session
from lazydata.sources.base.shared_block import SharedBlock
from lazydata.sources.formats.columns import Columns, MissingColumn, require

_ITERABLE_BATCH_ROWS = 64
_DESCRIBED_ROWS, _MEASURED_ROWS = 8, 64


class ObjectSource:
    may_skip = False

    def __init__(self, dataset: Any, split: str, columns: Columns) -> None:
        if isinstance(dataset, dict):
            if split not in dataset:
                raise LazyDataError(f"the datasets have no split {split!r}; pass split= with one of {list(dataset)}")
            dataset = dataset[split]
        elif split != "train":
            raise LazyDataError("split= does not apply to a dataset that is one split already; leave it out")
        self._dataset = dataset
        self._columns = columns
        self._indexed = isinstance(dataset, datasets.Dataset)

    @property
    def name(self) -> str:
        return f"{type(self._dataset).__name__}({self._dataset.info.dataset_name or ''})".removesuffix("()")

    def pin(self) -> None:
        """Do nothing, since a dataset has no revision to resolve."""

    def resumed(self, stored: object) -> "ObjectSource":
        return self

    def with_all_blocks(self) -> "ObjectSource":
        return self

    def as_released(self, release: int) -> "ObjectSource":
        return self

    def describe(self) -> dict[str, Any]:
        # The fingerprint of `datasets` depends on paths, and is random after a function that it cannot hash.
        if not self._indexed:
            return {"shards": self._dataset.num_shards, "columns": self._columns.describe()}
        rows = len(self._dataset)
        sample = self._dataset.with_format("arrow")[list(range(0, rows, rows // _DESCRIBED_ROWS + 1))]
        digest = hashlib.sha256(ascii(sample.to_pylist()).encode()).hexdigest()[:16]
        return {"rows": rows, "digest": digest, "columns": self._columns.describe()}

    def files_of(self, description: dict[str, Any]) -> None:
        """Return None, since a dataset counts as one file and so cannot have gained any."""

    def only(self, files: object) -> "ObjectSource":
        return self

    def count(self) -> int | None:
        return len(self._dataset) if self._indexed else None

    def open(self, session: Session, columns: Sequence[str] | None) -> Reader:
        arguments = self._dataset, self.name, session, self._columns.narrow(columns, self.name)
        return _DatasetReader(*arguments) if self._indexed else _IterableReader(*arguments)


class _ObjectReader:
    """The base of the readers of `datasets` objects, which count as one file with nothing to fetch."""

    file_count = 1
    is_remote = False

    def __init__(self, dataset: Any, name: str, session: Session, columns: Columns) -> None:
        self._dataset = dataset
        self._name = name
        self._session = session
        self._block_rows = session.block_sizes.dataset_rows
        self._columns = columns
        is_transformed = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"
        # A list has the feature of its items inside it.
        features = {name: getattr(feature, "feature", feature) for name, feature in (dataset.features or {}).items()}
        self._facts = number_of(
            {
                column: ClassNames(tuple(feature.names), is_doubtful=is_transformed)
                for column, feature in features.items()
                if isinstance(feature, datasets.ClassLabel)
            }
        )

    def follow(self, coming: Iterator[Sequence[tuple[int, int]]]) -> Callable[[int], None]:
        return lambda turn: None

    def is_small(self, file: int) -> bool:
        return False

    def read_small(self, files: Sequence[int]) -> None:
        return None

    def prefetch(self, file: int) -> None:
        """Ignore the hint, since there is no file to fetch."""

    def prefetch_blocks(self, blocks: Sequence[tuple[int, int]], size: int) -> None:
        """Ignore the hint, since there are no blocks to fetch."""

    def locate(self, file: int, block: int, row: int) -> str:
        return f"{self._name}, row {block * self._block_rows + row}"

    def _require(self, present: Sequence[str]) -> None:
        try:
            require(self._columns.stored, present)
        except MissingColumn as error:
            raise LazyDataError(f"source {self._name} {error}") from None

    def _deliver(self, rows: pa.Table | dict[str, list[Any]], positions: Sequence[int]) -> pa.RecordBatch:
        """Turn rows as `datasets` gives them into one batch. `positions` are their numbers in the dataset."""
        try:
            self._require(list(rows) if isinstance(rows, dict) else rows.column_names)
            if isinstance(rows, dict):
                rows = pa.table({name: _array(name, rows[name]) for name in self._columns.stored or rows})
            batches = rows.combine_chunks().to_batches()
            return pa.concat_batches([self._columns.deliver(stamped(batch, self._facts)) for batch in batches])
        except RowError as error:
            raise LazyDataError(f"{self.locate(0, 0, positions[error.index])}: {error}") from None


class _DatasetReader(_ObjectReader):
    def __init__(self, dataset: Any, name: str, session: Session, columns: Columns) -> None:
        super().__init__(dataset, name, session, columns)
        # A transform makes the rows that the user sees; any other format only dresses them.
        if dataset.format["type"] != "custom":
            self._require(dataset.column_names)
            self._dataset = dataset.with_format("arrow", columns=columns.stored or None)
        row_bytes = max(1, dataset.data.nbytes // max(1, dataset.data.num_rows))
        self._batch_rows = max(1, session.batch_bytes // row_bytes)
        starts = range(0, len(dataset), self._block_rows)
        self._blocks = [min(self._block_rows, len(dataset) - start) for start in starts]
        sample = dataset.with_format("arrow")[list(range(0, len(dataset), len(dataset) // _MEASURED_ROWS + 1))]
        sizes = [item_bytes(batch, batch.schema.names).sum() for batch in sample.to_batches()]
        self._row_bytes = int(sum(sizes)) // max(len(sample), 1)
        self.file_sizes = [self._row_bytes * len(dataset)]

    def blocks(self, file: int) -> Sequence[int | None]:
        return self._blocks

    def extents(self, file: int) -> Extents:
        plain = np.array(self._blocks, np.int64) * self._row_bytes
        return Extents(plain, plain, np.minimum(plain, MB))

    def read(self, file: int, block: int, rows: slice, pattern: Pattern = None) -> Iterator[pa.RecordBatch]:
        first = block * self._block_rows
        wanted: Sequence[int] = range(first, first + self._blocks[block])[rows]
        if pattern is not None or rows.step not in (None, 1):
            wanted = [row for row in wanted if pattern is None or pattern[(row - first) % len(pattern)]]
        for start in range(0, len(wanted), self._batch_rows):
            self._session.check()
            positions = wanted[start : start + self._batch_rows]
            yield self._deliver(self._dataset[positions], positions)


class _IterableReader(_ObjectReader):
    """A reader of an `IterableDataset` as one block, which is replayed from its start to reach a position."""

    file_sizes = (UNKNOWN_BYTES,)

    def __init__(self, dataset: Any, name: str, session: Session, columns: Columns) -> None:
        super().__init__(dataset, name, session, columns)
        share = dataset._distributed
        if share and share.world_size > 1 and not session.block_sizes.is_lenient:
            raise LazyDataError(
                f"{name} is one rank's share of {share.world_size}, and dividing it again would lose rows; pass the "
                "whole dataset, without split_dataset_by_node"
            )
        _hide_dataloader_worker()
        self._block = SharedBlock(session, self._decode, name=name, rows=None, decoder_bytes=MB, keep=False)

    def blocks(self, file: int) -> Sequence[int | None]:
        return [None]

    def extents(self, file: int) -> Extents:
        return Extents(*np.array([[UNKNOWN_BYTES], [UNKNOWN_BYTES], [MB]]))

    def read(self, file: int, block: int, rows: slice, pattern: Pattern = None) -> Iterator[pa.RecordBatch]:
        return self._block.read(rows, pattern)

    def _decode(self) -> Iterator[pa.RecordBatch]:
        # Without declared features Arrow would have to guess at columns that nobody asked for.
        dataset = self._dataset.with_format("arrow" if self._dataset.features else None)
        dataset._ex_iterable = _copy_iterables(dataset._ex_iterable)
        batches = dataset.iter(_ITERABLE_BATCH_ROWS)
        start = 0
        while rows := self._next_batch(batches, start):
            count = len(next(iter(rows.values())) if isinstance(rows, dict) else rows)
            if start and isinstance(rows, dict):  # A key that the first rows have may be left out of later ones.
                rows = {name: [None] * count for name in self._columns.stored or ()} | rows
            yield self._deliver(rows, range(start, start + count))
            start += count

    def _next_batch(self, batches: Iterator[Any], start: int) -> Any:
        try:
            return self._session.call(lambda: next(batches, None))
        except LazyDataError:
            raise
        except Exception as error:
            raise LazyDataError(
                f"{self._name} raised {error!r} in rows {start} to {start + _ITERABLE_BATCH_ROWS - 1}; "
                "the traceback above shows where"
            ) from error


def _copy_iterables(node: Any) -> Any:
    """Return a copy of a dataset's tree of iterables, not of their data.

    They keep their position on themselves, so two passes over the same tree at once would lose and repeat rows.
    """
    if type(node) is list:
        return [_copy_iterables(item) for item in node]
    if isinstance(node, datasets.iterable_dataset._BaseExamplesIterable):
        node = copy.copy(node)
        vars(node).update({name: _copy_iterables(value) for name, value in vars(node).items()})
    return node


def _hide_dataloader_worker() -> None:
    """In a DataLoader worker, make code on the session's threads see a plain process.

    Lanes split the rows already. A dataset that a generator iterates over would split them again and lose most.
    `datasets` asks torch, whose answer holds for the whole process, and the loader's own threads need the true one.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or (worker := data.get_worker_info()) is None:
        return
    vars(data)["get_worker_info"] = lambda: None if threading.current_thread().name == THREAD_NAME else worker


def _array(name: str, values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (*REFUSALS, OverflowError, UnicodeError) as error:
        raise RowError(
            f"from here on, column {name!r} does not hold plain values of one type ({error}); "
            "convert them, or leave the column out with columns="
        ) from None
