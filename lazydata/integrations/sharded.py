"""Evaluation for a model that Lightning has sharded over ranks, so that each forward pass needs all of them.

A repeated batch would reach the user's own metrics, from which nothing could take it out again. So the ranks get
equally many batches by making the last ones smaller.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lazydata.base.errors import LazyDataError
from lazydata.feed.collate import Batch, Collator
from lazydata.feed.loader import Loader, LoaderView
from lazydata.feed.producer import Producer
from lazydata.feed.stats import Stats
from lazydata.order.chunk import Chunk, joined
from lazydata.order.lane import Runtime
from lazydata.order.slots import ALONE, Consumer, slot_items
from lazydata.plan.job import Job

_HELD_STEPS = 4  # The batches of this many steps are held back, to be split or joined if the stream ends.
_BATCHES_AHEAD = 16


def equalize_if_sharded(loader: Loader, trainer: Any) -> "Loader | EqualBatches":
    """Return the loader of one epoch as it is, or its items in equally many batches on each rank of a sharded model."""
    view = LoaderView(loader)
    rank = view.ranks.consumer
    return EqualBatches(view.job, rank) if rank.total > 1 and is_sharded(trainer) else loader


def is_sharded(trainer: Any) -> bool:
    """Return whether the trainer's model gathers its parameters from other ranks in a forward pass."""
    from torch.distributed.fsdp import FSDPModule  # A build of torch without `distributed` lacks it.

    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy):
        return bool(strategy.zero_stage_3)
    return isinstance(strategy, FSDPStrategy | ModelParallelStrategy) or any(
        isinstance(module, FSDPModule) for module in trainer.lightning_module.modules()
    )


class EqualBatches:
    """Gives each item of a job to one rank, and all ranks equally many batches, none of them empty.

    Every rank reads and builds the whole stream, and collates only its own batches. So the ranks agree without an
    exchange, however unevenly the files or a filter would have divided the items.
    """

    def __init__(self, job: Job, rank: Consumer) -> None:
        self._job, self._rank = replace(job, lanes=1), rank
        self._stats = Stats(job.labels)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        job = self._job
        runtime = job.open(job.start(ALONE))
        producer = Producer(interrupt=[runtime.close], finish=[partial(self._stats.detach, runtime.counts)])
        self._stats.attach(runtime.counts)
        try:
            for batch in producer.start(self._own_batches(runtime), _BATCHES_AHEAD, lambda batch: batch.nbytes):
                self._stats.add(batch, 0, len(batch.sources))
                yield batch.values
        finally:
            producer.close()

    def stats(self) -> dict[str, Any]:
        """Return what this rank has delivered, and what was read and dropped in the whole stream."""
        return self._stats.report()

    def _own_batches(self, runtime: Runtime) -> Iterator[Batch]:
        job, forms = self._job, self._job.forms
        collator = Collator(forms, source_ids=job.source_ids)
        slots = slot_items(job.plan, [runtime.lane(0)], job.start(ALONE), job.budget)
        batches = (items for *_, items in slots if items is not None)
        for step in whole_steps(batches, self._rank.total, lambda items: forms[items.sources[0]].task):
            items = step[self._rank.number]
            with runtime.blaming(items, "making a batch"):
                batch = collator.collate(items.data, items.keys, items.sources)
            yield batch


def whole_steps(batches: Iterable[Chunk], ranks: int, task_of: Callable[[Chunk], Hashable]) -> Iterator[list[Chunk]]:
    """Yield one batch for each rank at a time. The last ones are split, or failing that joined, to fill the steps."""
    held: list[Chunk] = []
    for batch in batches:
        held.append(batch)
        if len(held) == (_HELD_STEPS + 1) * ranks:
            yield held[:ranks]
            del held[:ranks]
    items = sum(map(len, held))
    if items < ranks:
        raise LazyDataError(
            f"a sharded model needs a batch on each of its {ranks} ranks, but a stream to evaluate has only {items} "
            "items; check its files and filters, give it more rows, or evaluate on fewer ranks"
        )
    can_split = items >= len(held) + -len(held) % ranks
    if not can_split:
        warnings.warn(
            f"the last batches to evaluate are too small to be split among the {ranks} ranks of a sharded model, so "
            "some are joined and exceed the batch size; use larger batches to avoid that",
            stacklevel=1,
        )
    while len(held) % ranks:
        if can_split:
            _split_largest(held)
        else:
            _join_smallest(held, task_of)
    yield from (held[start : start + ranks] for start in range(0, len(held), ranks))


def _split_largest(batches: list[Chunk]) -> None:
    index = max(reversed(range(len(batches))), key=lambda index: len(batches[index]))
    batch = batches[index]
    middle = len(batch) // 2
    batches[index : index + 1] = batch.slice(0, middle), batch.slice(middle, len(batch))


def _join_smallest(batches: list[Chunk], task_of: Callable[[Chunk], Hashable]) -> None:
    """Join two batches of the task that has the most."""
    [(task, count)] = Counter(map(task_of, batches)).most_common(1)
    if count < 2:
        raise LazyDataError(
            "the last items to evaluate are all of different tasks, so the ranks of a sharded model cannot get equally "
            "many batches; pass a dict with one stream for each task"
        )
    of_task = [index for index in reversed(range(len(batches))) if task_of(batches[index]) == task]
    first, second = sorted(sorted(of_task, key=lambda index: len(batches[index]))[:2])
    batches[first] = joined([batches[first], batches[second]])
    del batches[second]
