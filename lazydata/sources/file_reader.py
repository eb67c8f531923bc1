"""Reads the blocks of a source made of files, and names or skips what is wrong with them."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from weakref import WeakValueDictionary

import pyarrow as pa

from lazydata.base.errors import BadData, LazyDataError, RowError
from lazydata.base.rows import Extents, Pattern, Together
from lazydata.base.values.column_facts import with_class_names
from lazydata.sources.base.files import File, is_url, shown
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import KB, MB, Session
from lazydata.sources.base.shared_block import SharedBlock
from lazydata.sources.catalog.seqio import Shard, declared_rows
from lazydata.sources.formats.block_file import BlockFile, stream_extents
from lazydata.sources.formats.columns import Columns, MissingColumn
from lazydata.sources.formats.damage import (
    Damage,
    budget,
    damaged,
    is_malformed,
    is_out_of_memory,
    over_budget,
    refuse_stand_in,
    skip,
)
from lazydata.sources.formats.small_file import SmallFile, contents_of, small_extents
from lazydata.sources.transport.download import Downloader
from lazydata.sources.transport.handle import Handle
from lazydata.sources.transport.read_ahead import ComingBlocks, ReadAhead, Wanted

_log = logging.getLogger("lazydata")
# A source this small comes round again so soon that its decoded rows are worth keeping.
_TINY_SOURCE_BYTES = 2 * MB
# These two decide which rows a damaged source gives, and whether it is within its budget.
_SKIPPING_BATCH_BYTES = 256 * KB
_BUDGET_FILES = 256
_NEAR_BLOCKS, _NEAR_BYTES = 64, 4 * MB


@dataclass(eq=False, repr=False)
class FileReader:
    """The `Reader` of a source made of files. See that protocol for what each method promises."""

    _name: str
    _files: Sequence[File]
    _policy: Policy
    _open_file: Callable[[Handle, Columns], BlockFile]
    _is_stream: Callable[[File], bool]
    _session: Session
    columns: Columns

    def __post_init__(self) -> None:
        self.is_remote = any(is_url(file.location) for file in self._files)
        self.file_sizes = [file.size for file in self._files]
        self._tiny = sum(self.file_sizes) <= _TINY_SOURCE_BYTES
        self._small = small_extents(self._files, self._session.block_sizes)
        # A block lives for as long as a lane reads it or the cache holds one of its batches.
        self._shared: WeakValueDictionary[tuple[int, int], SharedBlock] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._skips = self._policy.on_error == "skip"
        self._unopenable: dict[int, Damage | None] = {}
        self._shortened: set[tuple[int, int]] = set()  # Blocks whose rows no longer have their stored numbers.
        self._shard_rows: dict[int, dict[int, int]] = {}
        self._shards_read = 0

    @property
    def file_count(self) -> int:
        return len(self._files)

    def is_small(self, file: int) -> bool:
        return self._small is not None and self._small.plain.item(file) > 0

    def _is_dealt_unopened(self, file: int) -> bool:
        """Return whether a file is compressed, and so counts as one block that only its readers have to open."""
        return self._session.block_sizes.deals_streams_unopened and self._is_stream(self._files[file])

    @cached_property
    def _codec_bytes(self) -> int:
        """The memory that a decompressor takes, going by the largest compressed file."""
        largest = max(filter(self._is_dealt_unopened, range(self.file_count)), key=self.file_sizes.__getitem__)
        with self.naming(largest):
            return self._handle(largest).codec_bytes

    def blocks(self, file: int) -> Sequence[int | None]:
        if self.is_small(file) or self._is_dealt_unopened(file):
            return SmallFile.blocks
        return [] if self._is_skipped(file) else self._block_file(file).blocks

    def _is_skipped(self, file: int) -> bool:
        """Return whether a file is too damaged to open and so is left out, charging it to the budget of errors."""
        if not (damage := self._damage_at_opening(file)):
            return False
        # Counting only the files that this process has met would make the budget depend on its lanes.
        group = range(file - file % _BUDGET_FILES, file + 1)
        allowed = self._policy.max_errors
        if len(group) > allowed and sum(self._damage_at_opening(other) is not None for other in group) > allowed:
            raise over_budget(self._handle(file), damage, f"files among {len(group)}")
        skip(self._handle(file), damage, "files")
        return True

    def extents(self, file: int) -> Extents:
        if self._small is not None and self.is_small(file):
            plain = self._small.plain[file : file + 1]
            return Extents(self._small.stored[file : file + 1], plain, plain)
        if self._is_dealt_unopened(file):
            return stream_extents(self.file_sizes[file], self._codec_bytes)
        return self._block_file(file).extents() if self.blocks(file) else Extents.none()

    def read(self, file: int, block: int, rows: slice, pattern: Pattern = None) -> Iterator[pa.RecordBatch]:
        if self._is_skipped(file):
            return iter(())
        opened = self._block_file(file)
        with self.naming(file):
            decoder_bytes = opened.decoder_bytes(block)
        with self._lock:
            shared = self._shared.get((file, block))
            if shared is None:
                shared = self._shared[file, block] = SharedBlock(
                    self._session,
                    partial(self._decode, file, block),
                    name=shown(self._files[file].location),
                    rows=None if self._skips else opened.blocks[block],
                    decoder_bytes=decoder_bytes,
                    keep=self._tiny,
                )
        return shared.read(rows, pattern)

    def read_small(self, files: Sequence[int]) -> Together | None:
        classes = self._files[files[0]].classes
        if any(self._files[file].classes != classes for file in files):
            return None
        try:
            contents = contents_of([self._files[file] for file in files]) if all(map(self.is_small, files)) else None
            together = contents and self._block_file(files[0]).decode_alike(contents)
            return (
                together._replace(rows=self.columns.deliver(with_class_names(together.rows, classes)))
                if together
                else None
            )
        except (BadData, RowError, OSError, ValueError, MemoryError, pa.ArrowException):
            # `read` will name the file and the place, or skip it.
            return None

    def prefetch(self, file: int) -> None:
        if self.is_remote and file < len(self._files) and (self.is_small(file) or not self._is_dealt_unopened(file)):
            self._open_early(file)

    def _open_early(self, file: int) -> None:
        # The system reads ahead in local files by itself.
        if (self, file) not in self._session.block_files and self._is_url(file):
            self._session.read_ahead(partial(self._block_file, file))

    def prefetch_blocks(self, blocks: Sequence[tuple[int, int]], size: int) -> None:
        if not self.is_remote:
            return
        for file, _ in blocks:
            self._open_early(file)
        for file, block in blocks:
            if self._files[file].companions:  # Only its index tells where a block lies, so all are looked up at once.
                self._session.read_ahead(partial(self._wanted_of, file, block, 0))
        queues = [deque(self._wanted_of(*block, 0)) for block in blocks]
        wanted = []
        while size > 0 and (queues := list(filter(None, queues))):
            ranges = [queue.popleft() for queue in queues]
            wanted += ranges
            size -= sum(byte_range.size for byte_range in ranges)
        ReadAhead(lambda: sys.maxsize).request(wanted)

    def follow(self, coming: Iterator[Sequence[tuple[int, int]]]) -> Callable[[int], None]:
        if not self.is_remote:
            return lambda turn: None
        return ComingBlocks(self._session, coming, self._wanted_of).reach

    def locate(self, file: int, block: int, row: int) -> str:
        later = " or later, as rows of its block were skipped" if (file, block) in self._shortened else ""
        return f"{shown(self._files[file].location)}, {self._place(file, block, row)}{later}"

    def _place(self, file: int, block: int, row: int) -> str:
        try:
            with self.naming(file):
                if self._session.hurried and (place := self._rough_place(file, block, row)):
                    return place
                return self._block_file(file).locate(block, row)
        except LazyDataError:  # This is called to explain an error, which a second one must not hide.
            return f"row {row} of block {block}"

    def _rough_place(self, file: int, block: int, row: int) -> str | None:
        """Return a place without a line number, where finding that would mean reading much of a large file."""
        blocks = self._block_file(file).blocks
        if blocks[block] is not None:
            return None
        if len(blocks) == 1:
            return f"row {row}" if self._files[file].size > _NEAR_BYTES else None
        return f"row {row} of block {block}" if block >= _NEAR_BLOCKS else None

    def _is_url(self, file: int) -> bool:
        return is_url(self._files[file].location)

    def _wanted_of(self, file: int, block: int, turn: int) -> list[Wanted]:
        """Return the byte ranges to fetch ahead for a block that will be read at `turn`."""
        if (file, block) in self._shared or not self._is_url(file) or self._damage_at_opening(file):
            return []
        downloader = Downloader(self._files[file], self._session, self._policy)
        return [
            Wanted(turn, downloader, byte_range)
            for byte_range in downloader.divide(self._block_file(file).byte_ranges(block))
        ]

    def _handle(self, file: int) -> Handle:
        handle = Handle(self._files[file], self._session, self._policy)
        if self._skips:  # A decoder that fails loses the batch it was on, which must not vary.
            handle.batch_bytes = _SKIPPING_BATCH_BYTES
        return handle

    def _block_file(self, file: int) -> BlockFile:
        """Return a file as blocks, from the session's cache if it was opened before."""
        self._session.check()
        return self._session.block_files.load((self, file), partial(self._open, file), lambda opened: opened.nbytes)

    def _open(self, file: int) -> BlockFile:
        handle = self._handle(file)
        try:
            with self.naming(file), budget({}):
                opened = self._open_file(handle, self.columns)
                return SmallFile(handle, opened) if self.is_small(file) or self._is_dealt_unopened(file) else opened
        except Damage:
            with self.naming(file):
                refuse_stand_in(handle)
            raise

    def _damage_at_opening(self, file: int) -> Damage | None:
        """Return the reason to skip a whole file, if there is one."""
        if self._skips and file not in self._unopenable:
            try:
                self._block_file(file)
                self._unopenable[file] = None
            except Damage as damage:
                self._unopenable[file] = Damage(str(damage))  # Without its traceback, which holds the bytes read.
        return self._unopenable.get(file)

    def _decode(self, file: int, block: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a block with their delivered columns, skipping or raising the damage in it."""
        handle, opened = self._handle(file), self._block_file(file)
        lost_by_place: dict[str, int] = {}
        row = rows_given = 0

        def bad_row(index: int, cause: str) -> None:
            damaged(handle, self._place(file, block, row + index), cause)

        def place_reached() -> str:
            return f"{self._place(file, block, row)} or later"

        def decode_stored_blocks() -> Iterator[pa.RecordBatch]:
            nonlocal row
            for stored, stored_block in opened.stored_blocks(block):
                first_row = row
                try:
                    with self.naming(file, place_reached):
                        for batch in stored.decode(stored_block):
                            handle.file.check_unchanged()
                            delivered = self.columns.deliver(with_class_names(batch, handle.file.classes), bad_row)
                            row += len(batch)
                            yield delivered
                except Damage as damage:
                    declared = stored.blocks[stored_block]
                    skip(handle, damage, "blocks", rows=declared and max(0, declared - (row - first_row)))

        batches = decode_stored_blocks()
        while True:
            # The next step may run on another thread, so the budget is entered for each.
            with budget(lost_by_place):
                batch = next(batches, None)
            if batch is None:
                break
            if lost_by_place:
                self._shortened.add((file, block))
            rows_given += len(batch)
            yield batch
        if isinstance(handle.file, Shard):
            self._tally_shard(file, block, rows_given + sum(lost_by_place.values()), len(opened.blocks))

    def _tally_shard(self, file: int, block: int, rows: int, block_count: int) -> None:
        """Count a block's rows, and once all shards are read, compare their total with the declared one.

        A shard cut between two records is well formed. Only the total of its whole split can tell.

        `rows` includes those of the block that were skipped and counted.
        """
        with self._lock:
            blocks = self._shard_rows.setdefault(file, {})
            if block in blocks:
                return
            blocks[block] = rows
            self._shards_read += len(blocks) == block_count
            if self._shards_read < len(self._files):
                return
        rows_read = sum(sum(blocks.values()) for blocks in self._shard_rows.values())
        if rows_read >= (declared := declared_rows(self._files) or 0):
            return
        damage = Damage(
            f"source {self._name} has {rows_read} records, but its stats file declares {declared}; a shard may be cut "
            "short, so copy it again, or pass on_error='skip' to go on without them"
        )
        if self._session.block_sizes.is_lenient and not self._skips:
            _log.warning("%s", damage)
        else:
            skip(self._handle(file), damage, "rows", rows=declared - rows_read)

    @contextmanager
    def naming(self, file: int, where: Callable[[], str] | None = None) -> Iterator[None]:
        """Turn what a format or a store raises into an error that names the source and the file."""
        try:
            yield
        except MissingColumn as error:
            raise LazyDataError(f"source {self._name} (file {self._files[file].name!r}) {error}") from None
        except Exception as error:
            if not (is_malformed(error) or isinstance(error, OSError | MemoryError | pa.ArrowException)):
                raise
            self._session.check()
            place = shown(self._files[file].location) + (f", {where()}" if where else "")
            failure = f"cannot read {place}: {str(error).strip()!r}"
            if is_out_of_memory(error):
                raise LazyDataError(
                    f"{failure}; memory ran out, and the file may well be sound. Give the process more memory or fewer "
                    "lanes, or if the file was compressed with a very long window, compress it again"
                ) from error
            if not is_malformed(error):
                raise LazyDataError(f"{failure}; check that it exists and that you may read it") from error
            raise Damage(
                f"{failure}; if it is cut short or damaged, replace it or pass on_error='skip'; "
                "if its name hides its format, pass format="
            ) from error
