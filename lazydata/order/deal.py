"""Which rows of a source a lane reads in an epoch, and in what order. Plain functions of numbers."""

from collections.abc import Sequence
from typing import NamedTuple

from lazydata.rng import derive, permutation

FILES_PER_LANE = 4  # With fewer, whole files would load the lanes too unevenly.
POOLED_FILES = 4  # A shuffled lane draws blocks from this many files at a time.


class BlockRows(NamedTuple):
    """Rows `start:stop:step` of one block."""

    file: int
    block: int
    start: int = 0
    stop: int | None = None
    step: int = 1


class Deal(NamedTuple):
    """The share of lane `lane` of `lanes` in one epoch of a source. `key` is None for file order.

    In any `lanes` consecutive epochs from a multiple of `lanes`, one lane gets every row once.
    """

    file_count: int
    lane: int
    lanes: int
    epoch: int
    key: int | None

    @property
    def whole_files(self) -> bool:
        return self.file_count >= FILES_PER_LANE * self.lanes

    def pools(self) -> list[Sequence[int]]:
        """The files that the lane visits, in groups whose blocks it reads together."""
        files: Sequence[int] = range(self.file_count)
        if self.whole_files:
            files = self._hand(self.file_count, self.lane + self.epoch, "files")
        files = [files[i] for i in self._order(len(files), "file order", self.epoch)]
        size = 1 if self.key is None else POOLED_FILES
        return [files[start : start + size] for start in range(0, len(files), size)]

    def parts(self, blocks: dict[int, Sequence[int | None]]) -> list[BlockRows]:
        """The lane's parts of one pool, given the block sizes of each of its files."""
        parts = [part for file, sizes in blocks.items() for part in self._parts_of(file, sizes)]
        return [parts[i] for i in self._order(len(parts), "block order", self.epoch, min(blocks))]

    def _parts_of(self, file: int, sizes: Sequence[int | None]) -> list[BlockRows]:
        share = (self.lane + self.epoch + file) % self.lanes
        if self.whole_files:
            return [BlockRows(file, block) for block in range(len(sizes))]
        if len(sizes) >= self.lanes:
            return [BlockRows(file, block) for block in self._hand(len(sizes), share, "blocks", file)]
        known = [size for size in sizes if size is not None]
        if len(known) < len(sizes):
            return [BlockRows(file, block, share, None, self.lanes) for block in range(len(sizes))]
        start, stop = (-(-sum(known) * edge // self.lanes) for edge in (share, share + 1))
        parts = []
        for block, size in enumerate(known):
            if max(start, 0) < min(stop, size):
                parts.append(BlockRows(file, block, max(start, 0), min(stop, size)))
            start, stop = start - size, stop - size
        return parts

    def _hand(self, size: int, share: int, *purpose: object) -> Sequence[int]:
        return self._order(size, *purpose, self.epoch // self.lanes)[share % self.lanes :: self.lanes]

    def _order(self, size: int, *purpose: object) -> Sequence[int]:
        if self.key is None or size < 2:
            return range(size)
        return permutation(derive(self.key, *purpose), size).tolist()
