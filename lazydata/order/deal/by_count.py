"""The deal of order 1, which counts files and blocks, and has a lane read one block at a time."""

from collections.abc import Sequence

from lazydata.base.rng import derive, permutation
from lazydata.base.rows import Reader
from lazydata.order.deal.parts import DealOptions, Part, Round

FILES_PER_LANE = 4  # With fewer, whole files would load the lanes too unevenly.
POOLED_FILES = 4  # A shuffled lane draws blocks from this many files at a time.


class CountDeal:
    def __init__(self, reader: Reader, options: DealOptions) -> None:
        self._reader = reader
        self.lane, self.lanes, self.epoch, self.key = options[:4]
        self.whole_files = reader.file_count >= FILES_PER_LANE * self.lanes

    def pools(self) -> list[Sequence[int]]:
        """Return the files that the lane visits, in groups whose blocks are dealt together."""
        files: Sequence[int] = range(self._reader.file_count)
        if self.whole_files:
            files = self._hand(len(files), self.lane + self.epoch, "files")
        files = [files[i] for i in self._order(len(files), "file order", self.epoch)]
        size = 1 if self.key is None else POOLED_FILES
        return [files[start : start + size] for start in range(0, len(files), size)]

    def rounds(self, files: Sequence[int]) -> list[Round]:
        parts = [part for file in files for part in self._parts_of(file, self._reader.blocks(file))]
        return [[parts[i]] for i in self._order(len(parts), "block order", self.epoch, min(files))]

    def mixes_poorly(self, files: Sequence[int], rounds: list[Round]) -> bool:
        """Return False: no other files would make this deal mix better, so there is nothing to advise."""
        return False

    def _parts_of(self, file: int, sizes: Sequence[int | None]) -> list[Part]:
        """Return the lane's parts of a file whose blocks have `sizes` rows."""
        share = (self.lane + self.epoch + file) % self.lanes
        if self.whole_files:
            return [Part(file, block) for block in range(len(sizes))]
        if len(sizes) >= self.lanes:
            return [Part(file, block) for block in self._hand(len(sizes), share, "blocks", file)]
        known = [size for size in sizes if size is not None]
        if len(known) < len(sizes):
            return [Part(file, block, share, None, self.lanes) for block in range(len(sizes))]
        start, stop = (-(-sum(known) * edge // self.lanes) for edge in (share, share + 1))
        parts = []
        for block, size in enumerate(known):
            if max(start, 0) < min(stop, size):
                parts.append(Part(file, block, max(start, 0), min(stop, size)))
            start, stop = start - size, stop - size
        return parts

    def _hand(self, size: int, share: int, *purpose: object) -> Sequence[int]:
        """Return the numbers below `size` that fall to the portion `share`."""
        return self._order(size, *purpose, self.epoch // self.lanes)[share % self.lanes :: self.lanes]

    def _order(self, size: int, *purpose: object) -> Sequence[int]:
        """Return the numbers below `size`, permuted for `purpose` if the deal is shuffled."""
        if self.key is None or size < 2:
            return range(size)
        return permutation(derive(self.key, *purpose), size).tolist()
