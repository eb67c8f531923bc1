"""Which source each token of a batch is from."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, ragged
from lazydata.base.deferring import deferred
from lazydata.base.jit import kernel
from lazydata.order.notes import SOURCES
from lazydata.tasks.layout import IDS, Layout

SOURCE_IDS = "source_ids"
_PADDING = -1


class Shares(NamedTuple):
    """Stretches of tokens that are each from one source. Item `i` is made of those in `bounds[i]:bounds[i + 1]`."""

    sources: NDArray[np.int64]
    lengths: NDArray[np.int64]
    bounds: Offsets

    @classmethod
    def of(cls, items: pa.RecordBatch, sources: NDArray[np.intp], tokens: NDArray[np.int64]) -> "Shares":
        """Return the stretches of items that have these origins and numbers of tokens."""
        if SOURCES not in items.schema.names:
            return cls(sources, tokens, np.arange(len(sources) + 1))
        pairs, bounds = ragged(items[SOURCES])
        shares = cls(pairs[::2].astype(np.int64), pairs[1::2].astype(np.int64), bounds // 2)
        if len(whole := np.flatnonzero(bounds[1:] == bounds[:-1])):
            places = shares.bounds[whole]
            shares = cls(
                np.insert(shares.sources, places, sources[whole]),
                np.insert(shares.lengths, places, tokens[whole]),
                shares.bounds + whole.searchsorted(np.arange(len(bounds))),
            )
        return shares if shares.lengths.sum() == tokens.sum() else shares._scaled_to(tokens)

    def totals(self, source_count: int, start: int, stop: int) -> NDArray[np.int64]:
        """Return the tokens of each source in the items `start:stop`."""
        stretches = slice(self.bounds[start], self.bounds[stop])
        return np.bincount(self.sources[stretches], self.lengths[stretches], source_count).astype(np.int64)

    def source_ids(self, batch: dict[str, Any], layout: Layout) -> NDArray[np.int64]:
        """Return the source of each cell of `input_ids` in the batch that `layout` has made of the items."""
        if layout.paired:
            return np.where(batch["attention_mask"], np.tile(self.sources, 2)[:, None], _PADDING)
        cells = np.empty(batch[IDS].shape, np.int64)
        fill = deferred(_fill_sources) if layout._defers else _fill_sources
        fill(np.array(self.sources), self.lengths, self.bounds, cells)
        return cells

    def _scaled_to(self, tokens: NDArray[np.int64]) -> "Shares":
        """Return the stretches in proportion, for items that lose tokens as they are collated."""
        totals = np.append(0, np.cumsum(self.lengths))
        ends = np.interp(totals, totals[self.bounds], np.append(0, np.cumsum(tokens)))
        return self._replace(lengths=np.diff(ends.round().astype(np.int64)))


def prepare_source_ids() -> None:
    _fill_sources(np.zeros(1, np.int64), np.ones(1, np.int64), np.arange(2), np.empty((1, 1), np.int64))


@kernel
def _fill_sources(sources: Offsets, lengths: Offsets, bounds: Offsets, cells: NDArray[np.int64]) -> None:
    """Fill the rows of `cells` with the items' stretches, going through the items again for each further view."""
    for row in range(len(cells)):
        item, room = row % (len(bounds) - 1), cells[row]
        for stretch in range(bounds[item], bounds[item + 1]):
            room[: lengths[stretch]] = sources[stretch]
            room = room[lengths[stretch] :]
        room[:] = _PADDING
