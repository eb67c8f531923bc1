"""The deal of a lane that took over a share of another's epoch when the run went on with more lanes.

Siblings divide what their parent had not begun by whole pools as far as that comes out even, what is left of those by
whole rounds, and what is left of those by whole parts. Only the last few parts, and the round that was open, are read
by all of them, and there a hash of each row decides.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lazydata.base.rng import Keys, derive, draws
from lazydata.base.rows import Reader
from lazydata.order.deal.parts import Deal, Part, Round
from lazydata.order.deal.past import Split

_SHARED = -1
_UNEVENNESS = 0.05  # Between siblings, as a fraction of a fair share.


class SplitDeal:
    """The deal of `lane` after a split, in a segment that begins at the epoch and pool `start`.

    Pools and rounds keep the parent's numbers up to the one that was open, so the parent's cursors still hold.
    """

    def __init__(self, parent: Deal, reader: Reader, split: Split, lane: int, start: tuple[int, int]) -> None:
        self.parent, self._reader, self._start = parent, reader, start
        siblings = split.children(lane % split.parents)
        self._child, self._count = siblings.index(lane), len(siblings)
        self.untouched, self._key = tuple(split.untouched[siblings[0]]), derive("split", split.lanes)
        self._unshared_blocks: set[int] = set()  # Blocks that no sibling has a row of, as rounds are worked out.

    def pools(self) -> list[Sequence[int]]:
        return [files for files, _, _ in self._dealt_pools]

    @cached_property
    def _dealt_pools(self) -> list[tuple[Sequence[int], int, bool]]:
        """The lane's pools, each with its number in the parent's deal and whether siblings share it."""
        pools, (epoch, first) = self.parent.pools(), self._start
        begun = sum((epoch, first + number, 0) < self.untouched for number in range(len(pools)))
        sizes = [sum(self._reader.file_sizes[file] for file in files) for files in pools[begun:]]
        owners = [_SHARED] * begun + self._owners(sizes, epoch)
        kept = [number for number, owner in enumerate(owners) if owner in (_SHARED, self._child)]
        return [(pools[number], first + number, owners[number] == _SHARED) for number in kept]

    @cached_property
    def _pools_by_files(self) -> dict[tuple[int, ...], tuple[int, bool]]:
        return {tuple(files): (number, is_shared) for files, number, is_shared in self._dealt_pools}

    def rounds(self, files: Sequence[int]) -> list[Round]:
        rounds, (pool, is_shared) = self.parent.rounds(files), self._pools_by_files[tuple(files)]
        if not is_shared:
            return [self._claim(parts) for parts in rounds]
        begun = sum((self._start[0], pool, number) < self.untouched for number in range(len(rounds)))
        kept, later = rounds[:begun], rounds[begun:]
        sizes = [[self._size(part) for part in parts] for parts in later]
        for number, owner in enumerate(self._owners(list(map(sum, sizes)), pool)):
            parts = later[number]
            owners = self._owners(sizes[number], pool + number) if owner == _SHARED else [owner] * len(parts)
            self._claim([part for part, taker in zip(parts, owners, strict=True) if taker == self._child])
            lane_parts = [part for part, taker in zip(parts, owners, strict=True) if taker in (_SHARED, self._child)]
            if lane_parts:
                kept.append(lane_parts)
        return kept

    def mixes_poorly(self, files: Sequence[int], rounds: list[Round]) -> bool:
        return self.parent.mixes_poorly(files, self.parent.rounds(files))

    def owns(self, files: NDArray[np.uint64], blocks: NDArray[np.uint64], keys: Keys) -> NDArray[np.bool_]:
        """Return, for each of some rows that the lane has read, whether the row is this lane's and not a sibling's."""
        names, indices = np.unique(files << np.uint64(32) | blocks, return_inverse=True)
        is_unshared = np.array([name in self._unshared_blocks for name in names.tolist()])[indices]
        return is_unshared | (draws(keys ^ np.uint64(self._key), 0) % np.uint64(self._count) == self._child)

    def _claim(self, parts: Round) -> Round:
        """Note that no sibling has a row of the blocks of `parts`, and return `parts`."""
        self._unshared_blocks.update(part.file << 32 | part.block for part in parts)
        return parts

    def _size(self, part: Part) -> float:
        return part.plain * part.width or part.row_count(self._reader.blocks(part.file)[part.block] or 1 << 20)

    def _owners(self, sizes: Sequence[float], turn: int) -> list[int]:
        """Return the sibling that gets each thing of `sizes`, or _SHARED.

        Things are dealt back and forth from the smallest up, as far as the siblings' totals can end up even.
        """
        order = np.argsort(sizes, kind="stable")
        lap, seat = np.divmod(np.arange(len(order)), self._count)
        takers = (np.where(lap % 2, self._count - 1 - seat, seat) + turn) % self._count
        loads = np.zeros((len(order) + 1, self._count))
        loads[np.arange(1, len(loads)), takers] = np.asarray(sizes, float)[order]
        gaps = np.ptp(loads.cumsum(0), axis=1)
        dealt = np.flatnonzero(gaps <= _UNEVENNESS * sum(sizes) / self._count)[-1]
        owners = np.full(len(order), _SHARED)
        owners[order[:dealt]] = takers[:dealt]
        return owners.tolist()
