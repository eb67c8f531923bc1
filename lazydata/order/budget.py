"""How much a batch may hold, and how items of like length are divided into batches under a token budget."""

from typing import Any, NamedTuple

import numpy as np

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError, whole_number
from lazydata.base.jit import kernel

MOST_TOKENS = 1 << 24
USUAL_BATCH_SIZE = 32
_USUAL_LENGTH = 512
# What a division costs for room that a batch leaves unused, where a cell of padding costs 1. Part of order 3.
_EMPTY_COST, _SMALL_BATCH_COST = 0.05, 0.25


class Shapes(NamedTuple):
    """The room that the items of a chunk take in a batch."""

    task: str | None
    """Only the items of one task share a batch."""
    rows: int
    """The number of rows for each item."""
    widths: Offsets
    """The length of each item's longest row."""


class Budget(NamedTuple):
    """A batch holds up to `items`. Unless `tokens` is 0, its rows times its width are at most that."""

    items: int
    tokens: int = 0
    multiple: int = 1
    """The width of a batch is a multiple of this."""

    @classmethod
    def checked(cls, batch_size: object, max_tokens: object, pad_to_multiple_of: object) -> "Budget":
        """Return the budget for a user's options, each of which may be None."""
        multiple = 1 if pad_to_multiple_of is None else whole_number("pad_to_multiple_of", pad_to_multiple_of)
        if max_tokens is None and batch_size is None:
            raise LazyDataError("say how large a batch is: pass batch_size, or max_tokens for instances of like length")
        if max_tokens is None:
            return cls(whole_number("batch_size", batch_size), 0, multiple)
        if (tokens := whole_number("max_tokens", max_tokens)) < multiple:
            raise LazyDataError(f"max_tokens={tokens} cannot hold one row of pad_to_multiple_of={multiple}; raise it")
        if tokens > MOST_TOKENS:
            raise LazyDataError(f"max_tokens={tokens:,} is over {MOST_TOKENS:,}; it is for one batch on one rank")
        return cls(
            tokens if batch_size is None else min(whole_number("batch_size", batch_size), tokens), tokens, multiple
        )

    @property
    def needs_tokens(self) -> bool:
        """Whether it says more than a batch size does."""
        return bool(self.tokens) or self.multiple > 1

    @property
    def usual_items(self) -> int:
        """About how many items a batch holds, for sizing queues."""
        return min(self.items, -(-self.tokens // _USUAL_LENGTH)) if self.tokens else self.items

    def options(self) -> dict[str, Any]:
        """Return the arguments of `.batches` that give this budget."""
        given = {"batch_size": self.items * (self.items != self.tokens), "max_tokens": self.tokens}
        given["pad_to_multiple_of"] = self.multiple * (self.multiple > 1)
        return {name: value for name, value in given.items() if value}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}".removeprefix("batch_size=") for name, value in self.options().items())

    def cells(self, shapes: Shapes) -> Offsets:
        """Return the cells that each item fills in a batch of which it is the longest."""
        return -(-np.maximum(shapes.widths, 1) // self.multiple) * (self.multiple * shapes.rows)

    def capacities(self, cells: Offsets) -> Offsets:
        """Return how many items of each of these sizes a batch holds. That is 1 even for an item over the budget."""
        return np.clip(self.tokens // cells, 1, self.items) if self.tokens else np.full(len(cells), self.items)

    def divide(self, cells: Offsets) -> Offsets:
        """Return the bounds of the batches of items whose `cells` descend."""
        # Batches that end early would each have a shape of their own.
        return _cheapest_division(cells, self.capacities(cells), bool(self.tokens and self.multiple == 1))


@kernel
def _cheapest_division(cells: Offsets, capacities: Offsets, may_end_early: bool) -> Offsets:
    """Return the bounds of the batches that waste least. A batch ends when it is full, or where items get shorter."""
    count = len(cells)
    next_shorter = np.full(count, count)
    for item in range(count - 2, -1, -1):
        next_shorter[item] = item + 1 if cells[item + 1] < cells[item] else next_shorter[item + 1]
    costs, stops = np.zeros(count + 1), np.empty(count, np.int64)  # Of the best division from each item on.
    for start in range(count - 1, -1, -1):
        room, last = capacities[start] * cells[start], min(start + capacities[start], count)
        stop, costs[start] = start, np.inf
        while stop < last:
            stop = min(next_shorter[stop], last) if may_end_early else last
            used = (stop - start) * cells[start]
            cost = costs[stop] + used + (room - used) * (_EMPTY_COST + _SMALL_BATCH_COST * (room - used) / room)
            if cost <= costs[start]:
                costs[start], stops[start] = cost, stop
    bounds, batches = np.zeros(count + 1, np.int64), 0
    while bounds[batches] < count:
        bounds[batches + 1] = stops[bounds[batches]]
        batches += 1
    return bounds[: batches + 1]
