"""How much of its deal for an epoch a lane has read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lazydata.base.rows import Reader
from lazydata.order.deal.parts import Deal, Part
from lazydata.order.deal.split import SplitDeal

_MANY_POOLS = 64


@dataclass(frozen=True)
class Coverage:
    """Measures places, each a pool, a round and a number of rows. `rows_per_byte` is for blocks that give no count."""

    reader: Reader
    rows_per_byte: Callable[[], float]

    def share_before(self, deal: Deal, place: Sequence[int], epoch: int) -> float:
        """Return the share of the epoch before a place. After a split, the lanes together have that of their parent."""
        if not isinstance(deal, SplitDeal):
            return self._share(deal, place)
        if (epoch, *place[:2]) < deal.untouched:
            return self.share_before(deal.parent, place, epoch)
        split = [*deal.untouched[1:], 0] if deal.untouched[0] == epoch else [0, 0, 0]
        before, own_before = self.share_before(deal.parent, split, epoch), self._share(deal, split)
        return before + (1 - before) * (self._share(deal, place) - own_before) / (1 - own_before or 1)

    def epoch_rows(self, deal: Deal) -> float:
        """Return about how many rows the deal has, or had before any split."""
        if isinstance(deal, SplitDeal):
            return self.epoch_rows(deal.parent)
        return sum(self._round_rows(deal, pools[0])) * len(pools) if (pools := deal.pools()) else 0

    def _share(self, deal: Deal, place: Sequence[int]) -> float:
        (pool, index, taken), pools, within = place, deal.pools(), 0.0
        if pool < len(pools) <= _MANY_POOLS and (rows := self._round_rows(deal, pools[pool])):
            within = (sum(rows[:index]) + sum(min(taken, size) for size in rows[index : index + 1])) / (sum(rows) or 1)
        return min((pool + within) / (len(pools) or 1), 1)

    def _round_rows(self, deal: Deal, files: Sequence[int]) -> list[float]:
        return [sum(map(self._row_count, parts)) for parts in deal.rounds(files)]

    def _row_count(self, part: Part) -> float:
        reader = self.reader
        if reader.is_small(part.file):  # Such a file is not opened to be dealt, so not to be measured either.
            return part.row_count(round(reader.file_sizes[part.file] * self.rows_per_byte()))
        if (rows := reader.blocks(part.file)[part.block]) is None:
            rows = round(reader.extents(part.file).stored.item(part.block) * self.rows_per_byte())
        return part.row_count(rows)
