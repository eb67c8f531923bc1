"""Looking at the items of one epoch, and counting them."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

from lazydata.base.errors import BadData
from lazydata.base.values.json_text import dicts_of
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Runtime
from lazydata.order.stage import Stage
from lazydata.order.stages.map import Map
from lazydata.order.stages.mix import Mix, gives_all
from lazydata.order.stages.read import Read
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.build import Build
from lazydata.plan.forms import forms_of
from lazydata.plan.one_epoch import one_epoch
from lazydata.tasks.isolation import BATCH_KEYS

_ITEMS_AT_ONCE = 64


def plain_items(plan: Stage) -> Generator[dict[str, Any], None, None]:
    with one_epoch(plan) as (runtime, chunks):
        if plan.is_built:
            yield from _instances(plan, runtime, chunks)
            return
        for chunk in chunks:
            for start in range(0, len(chunk), _ITEMS_AT_ONCE):
                yield from dicts_of(chunk.data.slice(start, _ITEMS_AT_ONCE))


def _instances(plan: Stage, runtime: Runtime, chunks: Iterator[Chunk]) -> Iterator[dict[str, Any]]:
    from lazydata.feed.collate import Collator, item_values

    collator = Collator(forms_of(plan))
    for item in (chunk.slice(index, index + 1) for chunk in chunks for index in range(len(chunk))):
        with runtime.blaming(item, "making a batch"):
            values = collator.collate(item.data, item.keys, item.sources).values
        instance = {name: item_values(column, 0, 1) for name, column in values.items() if name not in BATCH_KEYS}
        yield {name: value.tolist() if hasattr(value, "tolist") else value for name, value in instance.items()}


def count_items(plan: Stage, order: int = NEWEST_ORDER) -> int:
    with suppress(BadData):  # Reading will meet the fault too, unless `order` overlooks it.
        if (known := _known_count(plan)) is not None:
            return known
    # What a task or a map makes may depend on the order, and on random choices.
    is_fixed = all(not isinstance(stage, Build | Map) and gives_all(stage) for _, stage in plan.walk())
    if is_fixed and isinstance(plan, Shuffle | Rename | Mix):
        return sum(count_items(stage, order) for stage in plan.inputs().values())
    from tqdm.auto import tqdm

    total = 0
    with (
        one_epoch(plan, (), order) as (_, chunks),
        tqdm(desc="Counting", unit=" items", delay=1, leave=False) as progress,
    ):
        for chunk in chunks:
            total += len(chunk)
            progress.update(len(chunk))
    return total


def _known_count(plan: Stage) -> int | None:
    """Return the number of items in an epoch, or None if metadata does not tell it."""
    if isinstance(plan, Read):
        return None if plan.source.may_skip else plan.source.count()
    if isinstance(plan, Take) and (known := _known_count(plan.input)) is not None:
        return min(known, plan.count)
    return _known_count(plan.input) if isinstance(plan, Shuffle | Rename) else None
