"""Sums over consecutive batches."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lazydata.inspection.tracing import Trace
from lazydata.order.chunk import BLOCK, SOURCE, Chunk
from lazydata.tasks.layout import IDS
from lazydata.tasks.task import Task


@dataclass
class Tally:
    """The sums over the batches of a trace. `tasks` and the counters of sources go by the source's number."""

    tasks: list[Task | None]
    batches: int = 0
    positions: int = 0
    rows_met: int = 0
    files_met: int = 0
    instances: Counter[int] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)

    def follow(self, trace: Trace, batches: float, seconds: float) -> Iterator[tuple[int, Chunk]]:
        """Add to the sums, and yield, up to `batches` batches, or as many as come within `seconds` of the first."""
        deadline = None
        for slot, items in trace:
            self._add(trace, items)
            yield slot, items
            deadline = deadline or time.monotonic() + seconds
            if self.batches >= batches or time.monotonic() >= deadline:
                break
        self.counts = trace.runtime.counts()

    def _add(self, trace: Trace, items: Chunk) -> None:
        sources, task = items.sources, self.tasks[items.sources[0]]
        self.batches += 1
        self.instances.update(sources.tolist())
        self.rows_met += len(set(map(tuple, items.origins[:, SOURCE:].tolist())))
        self.files_met += len(set(map(tuple, items.origins[:, SOURCE:BLOCK].tolist())))
        if task is None or IDS not in items.data.schema.names:
            return
        values, _, lengths, *_ = trace.batch(items)
        self.lengths.update(lengths.tolist())
        self.positions += values[IDS].numel() // task.layout.views
        self.tokens.update(dict(enumerate(np.bincount(sources, lengths).astype(int).tolist())))
