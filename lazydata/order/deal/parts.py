"""What a deal is asked, and what it answers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lazydata.base.cache import Cache

WHOLE = 0.0, 1.0


class Grid(NamedTuple):
    """The steps in which a block is cut into fractions. Both are neighbouring Fibonacci numbers."""

    period: int
    stride: int


COARSE, FINE = Grid(4181, 2584), Grid(121_393, 75_025)


class DealOptions(NamedTuple):
    """The deal is for lane `lane` of `lanes` in one epoch. `key` is None for file order.

    In any `lanes` consecutive epochs from a multiple of `lanes`, one lane gets every row once.
    """

    lane: int
    lanes: int
    epoch: int
    key: int | None
    share: float
    """The source's share of the memory for mixing."""
    cache: Cache
    """Holds the results that are the same in all lanes."""

    @property
    def hand(self) -> int:
        """Which of the `lanes` portions is this lane's."""
        return (self.lane + self.epoch) % self.lanes

    @property
    def rotation(self) -> int:
        """The number of the run of `lanes` epochs that holds this one. The portions are made anew for each run."""
        return self.epoch // self.lanes


class Part(NamedTuple):
    """Rows of one block: `start:stop:step`, or else those of a `fraction`, which are spread all over it."""

    file: int
    block: int
    start: int = 0
    stop: int | None = None
    step: int = 1
    fraction: tuple[float, float] = WHOLE
    # Of the whole block, as in `Extents`:
    rows: int | None = None
    plain: int = 0
    held: int = 0
    grid: Grid = COARSE
    """All parts of a block have the same."""

    @property
    def width(self) -> float:
        return self.fraction[1] - self.fraction[0]

    def row_count(self, rows: int) -> float:
        """Return about how many rows the part has, if its block has `rows`."""
        return len(range(rows)[self.start : self.stop : self.step]) * self.width

    def pattern(self) -> NDArray[np.bool_] | None:
        """Return a repeating mask of the rows in the part's fraction, or None for the whole block.

        Unlike a stride, the mask has no period that data may share.
        """
        if self.fraction == WHOLE:
            return None
        steps, stride = self.grid
        period = min(self.rows or steps, steps)
        # Otherwise the first row of every short block, and the odd ones, would go to the same lanes.
        shift = (self.file + self.block) * stride % steps
        low, high = (int(edge * period + shift / steps) for edge in self.fraction)
        ranks = (_ranks(period, self.grid) + shift) % period
        return (low <= ranks) & (ranks < high)


@lru_cache(64)
def _ranks(period: int, grid: Grid) -> NDArray[np.intp]:
    """Return a permutation in which any range of values lies evenly spread."""
    return np.argsort(np.argsort(np.arange(period) * grid.stride % grid.period))


Round = list[Part]
"""Parts that a lane reads side by side, or without a shuffle one after the other."""


class Deal(Protocol):
    def pools(self) -> list[Sequence[int]]:
        """Return the files that the lane visits, in groups whose blocks are dealt together."""

    def rounds(self, files: Sequence[int]) -> list[Round]:
        """Open the files of one pool, and return the rounds that the lane reads of them."""

    def mixes_poorly(self, files: Sequence[int], rounds: list[Round]) -> bool:
        """Return whether to warn that the pool has too few blocks for a good shuffle."""
