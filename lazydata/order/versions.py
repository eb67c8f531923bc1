"""What differs between order versions. A released one never changes, and `tests/golden/` holds it to that."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lazydata.base.rows import BlockSizes, Reader
from lazydata.order.deal.by_count import CountDeal
from lazydata.order.deal.by_size import MB, SizeDeal
from lazydata.order.deal.by_size_order_2 import Order2SizeDeal
from lazydata.order.deal.parts import Deal, DealOptions

FIRST_WINDOW = 256
_SIZES = BlockSizes(small_file_bytes=MB // 16, deals_streams_unopened=True)


class Order(NamedTuple):
    deal: Callable[[Reader, DealOptions], Deal]
    mixes_blocks: bool
    """Whether a shuffled source is held in memory if it fits, and else read at many blocks at once."""
    block_sizes: BlockSizes
    shuffled_block_sizes: BlockSizes
    window_size: Callable[[int, int], int]
    """The most items in a lane's window number `window`, under `.shuffle(n)`."""
    window_bytes: float
    keeps_epochs_apart: bool
    """Whether a shuffle gives out all of a source's epoch before any of its next."""
    group_bytes: float
    """Ends a group of rows for a user's function early."""
    adds_bos: bool
    """Whether `bos="auto"` can give a BOS."""
    knows_more_scripts: bool
    """Whether Bengali's other full stops end sentences, and words are found in every script without spaces."""
    accounts_for_rows: bool
    """Whether all of a row with an answer or a label reaches the model, is counted as left out, or stops the run."""
    refuses_doubts: bool
    """Whether a run stops where it cannot tell what ends a document, or which column a new name is meant for."""
    takes_seeds: bool
    """Whether `.shuffle(42)` takes its number for a seed."""
    moves_on: bool
    """Whether a completed pass over a shuffled loader is followed by other batches."""
    shuffles_for_trainers: bool
    """Whether a stream with no shuffle gets one when a trainer is given it."""
    changes_lanes_apart: bool
    """Whether a change carries each lane over by itself, and not by averages over all lanes."""
    mixes_steps: bool
    """Whether lanes are staggered in a mix, shuffles keep to its schedule, and lanes share rows that are too few."""
    joins_chat_and_text: bool
    """Whether packed chat and plain text of one length share batches, or else take turns."""


def _growing_window(window: int, n: int) -> int:
    """Windows start small, for a quick first batch, and grow by half: slowly enough to be filled in passing."""
    steps = min(window, 64)
    return min(n, FIRST_WINDOW * 3**steps // 2**steps)


_ORDER_3 = Order(
    deal=SizeDeal,
    mixes_blocks=True,
    block_sizes=_SIZES,
    shuffled_block_sizes=_SIZES._replace(stream_bytes=MB // 2, store_tokens=1 << 16, store_group_rows=16),
    window_size=lambda window, n: n,
    window_bytes=24 * MB,
    keeps_epochs_apart=True,
    group_bytes=8 * MB,
    adds_bos=True,
    knows_more_scripts=True,
    accounts_for_rows=True,
    refuses_doubts=True,
    takes_seeds=True,
    moves_on=True,
    shuffles_for_trainers=True,
    changes_lanes_apart=True,
    mixes_steps=True,
    joins_chat_and_text=True,
)
# Each earlier order is given by how it differs from the next.
_ORDER_2 = _ORDER_3._replace(
    deal=Order2SizeDeal,
    block_sizes=_ORDER_3.block_sizes._replace(is_lenient=True, deals_streams_unopened=False),
    shuffled_block_sizes=_ORDER_3.shuffled_block_sizes._replace(is_lenient=True, deals_streams_unopened=False),
    knows_more_scripts=False,
    accounts_for_rows=False,
    refuses_doubts=False,
    takes_seeds=False,
    moves_on=False,
    shuffles_for_trainers=False,
    changes_lanes_apart=False,
    mixes_steps=False,
    joins_chat_and_text=False,
)
_ORDER_1 = _ORDER_2._replace(
    deal=CountDeal,
    mixes_blocks=False,
    block_sizes=BlockSizes(is_lenient=True),
    shuffled_block_sizes=BlockSizes(is_lenient=True),
    window_size=_growing_window,
    window_bytes=math.inf,
    keeps_epochs_apart=False,
    group_bytes=math.inf,
    adds_bos=False,
)
ORDERS = {1: _ORDER_1, 2: _ORDER_2, 3: _ORDER_3}
NEWEST_ORDER = max(ORDERS)


def is_known(version: object) -> bool:
    return type(version) is int and version in ORDERS
