"""The choices in which the deal of order 2 differs from the newest. Stored runs rest on them."""

import math

import numpy as np

from lazydata.order.deal.by_size import MOST_SHARING_LANES, Blocks, SizeDeal, place_among, sampled_rounds
from lazydata.order.deal.dividing import Division, Numbers, divide
from lazydata.order.deal.parts import COARSE, Grid, Round


class Order2SizeDeal(SizeDeal):
    """A deal that treats streams as it does other blocks, and in which neighbouring lanes form the groups."""

    _least_sharing = 1
    _most_sharing = MOST_SHARING_LANES

    def _amounts(self, blocks: Blocks) -> Numbers:
        return blocks.extents.plain if None in blocks.rows else np.array(blocks.rows, np.int64)

    def _wanted_sharing(self, blocks: Blocks, wanted: float, alone: float) -> int:
        return math.ceil(wanted / alone)

    def _divide_blocks(self, blocks: Blocks, amounts: Numbers, group_lanes: list[int], key: int | None) -> Division:
        return divide(amounts, group_lanes, key, may_cut=True, few_huge=math.inf)

    def _grid(self, blocks_per_lane: float) -> Grid:
        return COARSE

    def _place_in_group(self, group_lanes: list[int]) -> tuple[int, int]:
        return place_among(self._member, group_lanes)

    def _form_rounds(self, blocks: Blocks, parts: Round, cut: Round, count: int, key: int) -> list[Round]:
        return sampled_rounds(parts, count, key)
