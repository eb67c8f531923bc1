"""All that differs between order versions. A released one never changes, and `tests/golden/` holds it to that."""

from collections.abc import Callable
from typing import NamedTuple

from lazydata.order.deal import Deal
from lazydata.rows import BlockSizes

FIRST_WINDOW = 256


class Order(NamedTuple):
    block_sizes: BlockSizes
    deal: type[Deal]
    window_size: Callable[[int, int], int]
    """The items in a lane's window number `window`, under `.shuffle(n)`."""


def _growing_window(window: int, n: int) -> int:
    """Windows start small, for a quick first batch, and grow by half: slowly enough to be filled in passing."""
    steps = min(window, 64)
    return min(n, FIRST_WINDOW * 3**steps // 2**steps)


ORDERS = {1: Order(BlockSizes(), Deal, _growing_window)}
NEWEST_ORDER = max(ORDERS)


def is_known(version: object) -> bool:
    return type(version) is int and version in ORDERS
