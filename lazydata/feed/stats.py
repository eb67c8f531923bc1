"""What a loader has read, dropped and delivered, and how long its consumer waited."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazydata.feed.collate import Batch
from lazydata.order.lane import counts_under


class Stats:
    def __init__(self, labels: dict[str, str]) -> None:
        """`labels` maps the path of each source to the name under which it is reported."""
        self.labels = labels
        self._instances = np.zeros(len(labels), np.int64)
        self._tokens = np.zeros(len(labels), np.int64)
        self._cells = 0
        self._unsummed: list[NDArray[np.intp]] = []
        self._counts: Counter[str] = Counter()
        self._running: list[Callable[[], Counter[str]]] = []
        self._first_wait: float | None = None
        self._waited = self._elapsed = 0.0
        self._last: float | None = None

    def relabel(self, labels: dict[str, str]) -> None:
        """Go on with the same sources under other paths and numbers, as a run of an earlier order may have them."""
        numbers = {label: number for number, label in enumerate(self.labels.values())}
        self._sum()
        order = [numbers.get(label, number) for number, label in enumerate(labels.values())]
        self.labels, self._instances, self._tokens = labels, self._instances[order], self._tokens[order]

    def attach(self, counts: Callable[[], Counter[str]]) -> None:
        """Include the counts of a producer that is at work."""
        self._running.append(counts)

    def detach(self, counts: Callable[[], Counter[str]]) -> None:
        """Keep the last counts of a producer that has stopped."""
        self._running.remove(counts)
        self._counts.update(counts())
        self._last = None

    def note(self, counts: dict[str, int]) -> None:
        self._counts.update(counts)

    def counts(self) -> Counter[str]:
        return sum((counts() for counts in list(self._running)), +self._counts)

    def add(self, batch: Batch, start: int, stop: int, *, repeated: bool = False) -> None:
        """Note delivered items. They are summed in bulk, since this runs on the training thread."""
        sources = batch.sources
        self._tokens += batch.tokens_by_source(start, stop)
        self._cells += batch.item_cells * (stop - start)
        if stop == len(sources):
            self._counts["batches"] += 1
            if repeated:
                self._counts["repeated_batches"] += 1
        self._unsummed.append(sources if stop - start == len(sources) else sources[start:stop])
        if len(self._unsummed) >= 256:
            self._sum()

    def _sum(self) -> None:
        unsummed, self._unsummed = self._unsummed, []
        if unsummed:
            np.add.at(self._instances, np.concatenate(unsummed), 1)

    def waited_since(self, asked: float) -> None:
        """Record the wait for a batch. The first after a start or resume does not count towards the share."""
        now = time.perf_counter()
        if self._last is None:
            self._first_wait = now - asked
        else:
            self._waited += now - asked
            self._elapsed += now - self._last
        self._last = now

    def report(self) -> dict[str, Any]:
        self._sum()
        counts = self.counts()
        instances, tokens = int(self._instances.sum()), int(self._tokens.sum())
        sources = {
            label: {
                "rows": counts[f"rows.{path}"],
                "instances": int(source_instances),
                "tokens": int(source_tokens),
                "instance_share": int(source_instances) / (instances or 1),
                "token_share": int(source_tokens) / (tokens or 1),
            }
            for (path, label), source_instances, source_tokens in zip(
                self.labels.items(), self._instances, self._tokens, strict=True
            )
        }
        rows = sum(source["rows"] for source in sources.values())
        # Rows that were filtered out have no share in the mix.
        built = [counts[f"built_rows.{number}"] for number in range(len(sources))]
        used = built if any(built) or tokens else self._instances.tolist()
        total = sum(used) or 1
        for source, rows_used in zip(sources.values(), used, strict=True):
            source["row_share"] = rows_used / total
        return {
            "batches": counts["batches"],
            "repeated_batches": counts["repeated_batches"],
            "instances": instances,
            "tokens": tokens,
            "padding_share": 1 - tokens / self._cells if self._cells else 0.0,
            "rows": rows,
            "tokens_read": counts["tokens"],
            "dropped": counts_under("dropped.", counts),
            "repaired": counts_under("repaired.", counts),
            "sources": sources,
            "fetch": counts_under("fetch.", counts),
            "first_batch_seconds": self._first_wait,
            "wait_seconds": self._waited,
            "wait_share": self._waited / self._elapsed if self._elapsed else 0.0,
            "stage_seconds": {stage: spent / 1e9 for stage, spent in counts_under("nanoseconds.", counts).items()},
            "stage_blocked_seconds": {stage: spent / 1e9 for stage, spent in counts_under("blocked.", counts).items()},
        }
