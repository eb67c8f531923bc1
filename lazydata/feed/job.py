"""A pipeline together with the loader's options: everything that is the same on all ranks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.build import shuffled, tasks_of
from lazydata.errors import LazyDataError, whole_number
from lazydata.feed.device import checked_device
from lazydata.order.gather import gathered
from lazydata.order.read import sources_of
from lazydata.order.shuffle import Shuffle
from lazydata.order.stage import Stage
from lazydata.order.state import fingerprint
from lazydata.rng import derive
from lazydata.sources.base.utf8 import is_utf8

SHUFFLED_LANES = 8
PEER_WINDOW = 1024


@dataclass(frozen=True)
class Job:
    plan: Stage
    batch_size: int
    seed: int = 0
    epochs: int | None = None
    steps: int | None = None
    lanes: int | None = None
    tail: str | None = None
    peer: str | None = None
    threads: int | None = None
    device: Any = None

    @classmethod
    def checked(
        cls,
        plan: Stage,
        batch_size: int,
        *,
        seed: int = 0,
        epochs: int | None = None,
        steps: int | None = None,
        lanes: int | None = None,
        tail: str | None = None,
        peer: str | None = None,
        threads: int | None = None,
        device: Any = None,
    ) -> "Job":
        if epochs is not None and steps is not None:
            raise LazyDataError("epochs and steps both say where the stream ends; pass only one of them")
        if tail not in (None, "uneven", "repeat"):
            raise LazyDataError(f"tail={tail!r} is not known; use 'uneven' or 'repeat'")
        if peer is not None and not (isinstance(peer, str) and peer):
            raise LazyDataError(f"peer={peer!r} is not usable; pass the peer's name as a string")
        if peer is not None and not _is_shuffled(plan):
            plan = shuffled(plan, PEER_WINDOW)
        optional = {"epochs": epochs, "steps": steps, "lanes": lanes, "threads": threads}
        counts = {name: whole_number(name, value) for name, value in optional.items() if value is not None}
        size, seed = whole_number("batch_size", batch_size), whole_number("seed", seed, -(2**63))
        return cls(plan, size, seed, tail=tail, peer=peer, device=checked_device(device), **counts)

    @property
    def endless(self) -> bool:
        return self.epochs is None and self.steps is None

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return fingerprint(self.plan, seed=self.seed, epochs=self.epochs, peer=self.peer)

    @property
    def labels(self) -> dict[str, str]:
        """The name under which each source is reported, by its path."""
        return {path: path or source.name for path, source in sources_of(self.plan).items()}

    def info(self) -> dict[str, Any]:
        """The tasks' facts for `stats`. Where they differ, they are joined."""
        facts: dict[str, Any] = {}
        for task in tasks_of(self.plan):
            for name, fact in task.info().items():
                known = facts.get(name, fact)
                facts[name] = known if str(fact) in str(known) else f"{known}; {fact}"
        return facts

    def key(self, epoch: int) -> int:
        """The root of all random numbers after `set_epoch(epoch)`."""
        return derive(self.seed, self.peer, epoch)

    def lane_count(self, world_size: int) -> int:
        return self.lanes or (-(-SHUFFLED_LANES // world_size) * world_size if _is_shuffled(self.plan) else world_size)

    def prepare(self) -> None:
        """Pin Hub revisions and load the kernels: once, before there are threads or workers to do it again each."""
        for source in sources_of(self.plan).values():
            source.pin()
        # Every stream needs these two kernels.
        texts = pa.record_batch({"text": pa.array(["a"], pa.large_string())})
        is_utf8(gathered([texts], np.arange(1))["text"])
        for task in tasks_of(self.plan):
            task.prepare()


def _is_shuffled(plan: Stage) -> bool:
    return any(isinstance(stage, Shuffle) for _, stage in plan.walk())
