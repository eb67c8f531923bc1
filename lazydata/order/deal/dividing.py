"""Ways to divide numbered things fairly. Plain functions of numbers."""

import heapq
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.rng import derive, draws
from lazydata.order.deal.parts import WHOLE

Numbers = NDArray[np.int64]
_SLACK = 0.0025  # A taker gets this much too much sooner than a thing is cut.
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


def divide(sizes: Numbers, shares: Sequence[int], key: int | None, *, may_cut: bool) -> Division:
    """Give each taker things whose total size is in proportion to its share.

    Large things go first, each to the taker that has the least, so that only small ones need be cut. Things of about
    one size go in their own order, so every taker gets some from every stretch of them.
    """
    if len(shares) == 1:
        return Division(np.zeros(len(sizes), np.int32), [])
    division, total = Division(np.full(len(sizes), -1, np.int32), []), sum(shares)
    full = int(sizes.sum()) / total
    slack = _SLACK * full
    # One that would fill several takers goes to all, so that none is left with nothing else.
    is_huge = (sizes > 2 * full * max(shares)) & may_cut
    fractions = list(pairwise(edge / total for edge in accumulate(shares, initial=0)))
    for thing in np.flatnonzero(is_huge).tolist():
        division.cuts.extend((taker, thing, fraction) for taker, fraction in enumerate(fractions))
    full -= int(sizes[is_huge].sum()) / total

    things = np.arange(len(sizes))
    magnitudes = np.frexp(sizes.max(initial=0) // np.maximum(sizes, 1))[1]
    order = np.lexsort((things if key is None else draws(key, things), things // len(shares), magnitudes))
    order = order[~is_huge[order]]
    loads = [(0.0, taker) for taker in range(len(shares))]
    for thing, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        start = 0.0
        while start < 1:
            load, taker = loads[0]
            fits = not may_cut or load + size * (1 - start) / shares[taker] <= full + slack
            stop = 1.0 if fits else start + (full - load) * shares[taker] / size
            heapq.heapreplace(loads, (load + size * (stop - start) / shares[taker], taker))
            if (start, stop) == WHOLE:
                division.owners[thing] = taker
            else:
                division.cuts.append((taker, thing, (start, stop)))
            start = stop
    return division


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


def effective_count(sizes: Sequence[int]) -> float:
    """Return how many equal things would mix as well as these. One that dwarfs the others makes it about 1."""
    return sum(sizes) ** 2 / (sum(size * size for size in sizes) or 1)
