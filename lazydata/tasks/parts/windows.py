"""Covering a long text with overlapping windows, and choosing the window that shows each token best."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.errors import whole_number
from lazydata.base.jit import kernel


def window_spans(length: int, capacity: int, step: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of the windows over `length` tokens. An empty text has none.

    Starts advance by `step`, or by `capacity` if that is less, until a window reaches the end.
    """
    sizes = whole_number("length", length, 0), whole_number("capacity", capacity), whole_number("step", step)
    _, starts, stops = plan_windows(*np.array(sizes, np.int64)[:, None])
    return list(zip(starts.tolist(), stops.tolist(), strict=True)) if length else []


def max_context_windows(spans: Sequence[tuple[int, int]], length: int) -> NDArray[np.int64]:
    """Return for each of `length` tokens the index of its max-context window among `spans`, or -1 if none holds it.

    That window has the greatest min(tokens to the left, tokens to the right) + 0.01 * size. The earliest wins a tie.
    """
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T.copy()
    return _best_windows(starts, stops, whole_number("length", length, 0))


def plan_windows(lengths: Offsets, capacities: Offsets, steps: Offsets) -> tuple[Offsets, Offsets, Offsets]:
    """Return the text, start and stop of each window over many texts. An empty text gets one empty window."""
    steps = np.clip(steps, 1, np.maximum(capacities, 1))
    counts = 1 + (np.maximum(lengths - capacities, 0) + steps - 1) // steps
    texts = np.repeat(np.arange(len(lengths)), counts)
    starts = ranks_within(counts) * steps[texts]
    return texts, starts, np.minimum(starts + capacities[texts], lengths[texts])


def ranks_within(counts: Offsets) -> Offsets:
    """Return the numbers from 0 to `count - 1` for each of `counts`, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


@kernel
def max_context_flags(starts: Offsets, stops: Offsets) -> NDArray[np.int8]:
    """Return a flag for each token of each window of `plan_windows`, which is 1 in the token's max-context window."""
    flags = np.empty((stops - starts).sum(), np.int8)
    size = first = 0
    while first < len(starts):
        end = first + 1
        while end < len(starts) and starts[end] > 0:
            end += 1
        best = _best_windows(starts[first:end], stops[first:end], stops[end - 1])
        for window in range(first, end):
            for token in range(starts[window], stops[window]):
                flags[size] = best[token] == window - first
                size += 1
        first = end
    return flags


@kernel
def _best_windows(starts: Offsets, stops: Offsets, length: int) -> NDArray[np.int64]:
    best, scores = np.full(length, -1, np.int64), np.zeros(length)
    for window in range(len(starts)):
        start, stop = starts[window], stops[window]
        for token in range(max(start, 0), min(stop, length)):
            score = min(token - start, stop - 1 - token) + 0.01 * (stop - start)
            if score > scores[token]:
                best[token], scores[token] = window, score
    return best
