"""Ways to divide numbered things fairly. Plain functions of numbers."""

import heapq
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.rng import derive, draws
from lazydata.order.deal.parts import WHOLE

Numbers = NDArray[np.int64]
SLACK = 0.0025
FEW_HUGE = 4
_DOMINANT = 4  # A thing dwarfs the others if it is this many times the median.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BALANCED_STRATA = 128


class Division(NamedTuple):
    owners: NDArray[np.int32]
    """The taker of each thing, or -1 for one that is cut."""
    cuts: list[tuple[int, int, tuple[float, float]]]
    """For each piece of a thing that is cut: the taker, the thing, and the taker's fraction of the thing."""

    def of(self, taker: int) -> list[tuple[int, tuple[float, float]]]:
        """Return a taker's things in order, each with its fraction."""
        whole = [(thing, WHOLE) for thing in np.flatnonzero(self.owners == taker).tolist()]
        return sorted(whole + [(thing, fraction) for owner, thing, fraction in self.cuts if owner == taker])


def divide(
    sizes: Numbers,
    shares: Sequence[int],
    key: int | None,
    *,
    may_cut: bool,
    slack: float = SLACK,
    few_huge: float = FEW_HUGE,
) -> Division:
    """Give each taker things whose total size is in proportion to its share, and few pieces of things.

    A taker gets the fraction `slack` too much sooner than a thing is cut. Up to `few_huge` things that would each fill
    several takers go to all of them, which is even however far their sizes are from what they hold.
    """
    if len(shares) == 1:
        return Division(np.zeros(len(sizes), np.int32), [])
    division, full = Division(np.full(len(sizes), -1, np.int32), []), int(sizes.sum()) / sum(shares)
    order = _largest_first(sizes, len(shares), key)
    if not (may_cut and (is_huge := _fill_several_takers(sizes, shares)).any()):
        _hand_out(division, order, sizes, shares, full, slack * full if may_cut else math.inf)
        return division
    if is_huge.sum() <= few_huge:
        fractions = list(pairwise(edge / sum(shares) for edge in accumulate(shares, initial=0)))
        for thing in np.flatnonzero(is_huge).tolist():
            division.cuts.extend((taker, thing, fraction) for taker, fraction in enumerate(fractions))
        rest = full - int(sizes[is_huge].sum()) / sum(shares)
        _hand_out(division, order[~is_huge[order]], sizes, shares, rest, slack * full)
        return division
    # The pieces of one thing go to takers that are far apart, so that neighbours have different things.
    turns = np.argsort(np.arange(len(shares)) * _GOLDEN_RATIO % 1).tolist()
    # Things that dwarf the others are divided by themselves, so that no taker is left with nothing else.
    is_dominant = is_huge & (sizes > _DOMINANT * np.sort(sizes)[(len(sizes) - 1) // 2])
    for things in order[is_dominant[order]], order[~is_dominant[order]]:
        portion = int(sizes[things].sum()) / sum(shares)
        _hand_out(division, things, sizes, shares, portion, slack * full / 2, turns)
    return division


def _fill_several_takers(sizes: Numbers, shares: Sequence[int]) -> NDArray[np.bool_]:
    """Return whether each thing is over twice as much as any taker should get."""
    return sizes > 2 * (int(sizes.sum()) / sum(shares)) * max(shares)


def _largest_first(sizes: Numbers, takers: int, key: int | None) -> NDArray[np.intp]:
    """Return the order in which to hand things out, so that only small ones need be cut.

    Things of about one size go in their own order, so every taker gets some from every stretch of them.
    """
    things = np.arange(len(sizes))
    magnitudes = np.frexp(sizes.max(initial=0) // np.maximum(sizes, 1))[1]
    return np.lexsort((things if key is None else draws(key, things), things // takers, magnitudes))


def _hand_out(
    division: Division,
    things: NDArray[np.intp],
    sizes: Numbers,
    shares: Sequence[int],
    full: float,
    excess: float,
    turns: Sequence[int] | None = None,
) -> None:
    """Add each of `things` to `division`, for the taker that has the least. Among equals, `turns` lists who is first.

    Where a taker would have over `full + excess` for each unit of its share, it gets a piece that brings it to `full`.
    """
    loads = [(0.0, turn, taker) for turn, taker in enumerate(turns or range(len(shares)))]
    for thing, size in zip(things.tolist(), sizes[things].tolist(), strict=True):
        start = 0.0
        while start < 1:
            load, turn, taker = loads[0]
            fits = load + size * (1 - start) / shares[taker] <= full + excess
            stop = 1.0 if fits else start + (full - load) * shares[taker] / size
            heapq.heapreplace(loads, (load + size * (stop - start) / shares[taker], turn, taker))
            if (start, stop) == WHOLE:
                division.owners[thing] = taker
            else:
                division.cuts.append((taker, thing, (start, stop)))
            start = stop


def samples(size: int, count: int, key: int) -> list[Numbers]:
    """Divide `range(size)` into `count` random, ascending samples. Each has one of every `count` neighbours."""
    things = np.arange(size)
    order = np.lexsort((draws(key, things), things // count))
    return [order[first::count] for first in range(count)]


def even_hands(sizes: Numbers, count: int, key: int) -> NDArray[np.int32]:
    """Return a random hand for each thing. All `count` hands get as many things, and about as much of `sizes`."""
    things = np.arange(len(sizes))
    # The noise keeps the sizes from deciding the hands alone.
    noisy = sizes * (1 + (draws(derive(key, "noise"), things) >> np.uint64(12)) / 2.0**54)
    order = np.argsort(-noisy, kind="stable")
    strata = -(-len(sizes) // count)
    takers = np.argsort(draws(key, np.arange(strata * count)).reshape(strata, count)).astype(np.int32)
    loads = np.zeros(count, np.int64)
    for stratum, shuffled in enumerate(takers[:_BALANCED_STRATA]):
        stratum_sizes = sizes[order[stratum * count : (stratum + 1) * count]]
        lightest = shuffled[np.argsort(loads[shuffled], kind="stable")][: len(stratum_sizes)]
        loads[lightest] += -np.sort(-stratum_sizes)
        shuffled[np.argsort(-stratum_sizes, kind="stable")] = lightest
    hands = np.empty(len(sizes), np.int32)
    hands[order] = takers.ravel()[: len(sizes)]
    return hands


def middling(sizes: Numbers | Sequence[int]) -> int:
    """Return the number of the thing whose size is the median."""
    return int(np.argsort(sizes, kind="stable")[len(sizes) // 2])


def effective_count(sizes: Sequence[int]) -> float:
    """Return how many equal things would mix as well as these. One that dwarfs the others makes it about 1."""
    return sum(sizes) ** 2 / (sum(size * size for size in sizes) or 1)
