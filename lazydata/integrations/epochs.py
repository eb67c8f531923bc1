"""What an epoch is for a trainer that counts in them."""

import warnings

from lazydata.build import Pack, tasks_of
from lazydata.errors import LazyDataError
from lazydata.feed.items import count_items
from lazydata.order.read import sources_of
from lazydata.order.shuffle import Shuffle
from lazydata.order.stage import Stage


def has_equal_epochs(plan: Stage) -> bool:
    """Whether each has equally many items. In a mix, an epoch of every source would also override the weights."""
    is_fixed = all(task._at_most_one for task in tasks_of(plan)) and len(sources_of(plan)) == 1
    return is_fixed and not any(isinstance(stage, Pack) for _, stage in plan.walk())


def epoch_steps(plan: Stage, items_per_step: int) -> int:
    """Those in which all ranks together get as many items as an epoch has."""
    if not (items := count_items(plan)):
        raise LazyDataError("the stream is empty; check the files, the split and any filter")
    return -(-items // items_per_step)


def warn_if_unshuffled(plan: Stage) -> None:
    if not any(isinstance(stage, Shuffle) for _, stage in plan.walk()):
        warnings.warn(
            "a trainer does not shuffle a stream, and this one comes in the order of its files; add .shuffle(10_000)",
            stacklevel=1,
        )
