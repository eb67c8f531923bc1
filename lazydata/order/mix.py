"""The stage that interleaves several streams by weight.

Item `k` of a branch with weight `w` is due at time `(k + u) / w`, with `u` drawn from [0, 1), and items leave in the
order of their times. Every stretch of the result is therefore within an item or two per branch of the weights, and a
branch that ends simply has nothing more due.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.order.chunk import Chunk, Cursor, common_schema, conformed, is_count, stacked
from lazydata.order.stage import Lane, Stage, Tap, fits, subpath
from lazydata.rng import derive, draws

FIRST_STEP, LARGEST_STEP = 64, 4096
STEP_BYTES = 1 << 20


@dataclass(frozen=True)
class Mix(Stage):
    """Cursor: one `[items taken, cursor]` per branch. The weights are positive and sum to 1."""

    branches: dict[str, Stage]
    weights: tuple[float, ...]
    of_rows: bool

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        schema = None
        if self.of_rows and lane.columns is None:
            schema = lane.run.once((id(self), lane.path), partial(self._schema, lane))
        branches = self._open(lane, cursor)
        step = FIRST_STEP
        while live := [branch for branch in branches if not branch.ended]:
            before = [(branch.taken, branch.tap.cursor) for branch in branches]
            horizon = min(branch.due for branch in live) + step / sum(branch.weight for branch in live)
            parts = {i: part for i, branch in enumerate(branches) if (part := branch.take_before(horizon))}
            if not parts:
                continue
            with lane.timed("mix"):
                data, origins = stacked([chunk for chunk, _ in parts.values()])
                order = np.argsort(np.concatenate([times for _, times in parts.values()]), kind="stable")
                data = data.take(order)
                if schema is not None and data.schema != schema:
                    data = conformed(data, common_schema([schema, data.schema]))
                picks = np.repeat(list(parts), [len(chunk) for chunk, _ in parts.values()])[order]
                at = partial(_cursor, before, {i: chunk.at for i, (chunk, _) in parts.items()}, picks)
                step = max(8, min(2 * step, LARGEST_STEP, step * STEP_BYTES // (data.get_total_buffer_size() + 1)))
            yield Chunk(data, origins[order], at, min(branch.epoch for branch in live))

    def _open(self, lane: Lane, cursor: Cursor) -> list["_Branch"]:
        branches = []
        places = cursor or [[0, None]] * len(self.weights)
        for (name, stage), weight, (taken, start) in zip(self.branches.items(), self.weights, places, strict=True):
            # A mix of one only names its stream, so a recipe with one source equals the same chain without a mix.
            key = derive(lane.key, "branch", name) if len(self.branches) > 1 else lane.key
            tap = stage.open(lane.asking(path=subpath(lane.path, name), key=key), start)
            branches.append(_Branch(tap, weight, derive(key, "mix", lane.index), taken))
        return branches

    def _schema(self, lane: Lane) -> pa.Schema:
        """The columns of all branches, so that a row has the same ones whichever rows travel beside it."""
        whole = Lane(lane.run, index=0, count=1, key=0, epochs=1)
        firsts = (
            stage.open(whole.asking(path=subpath(lane.path, n)), None).take(1) for n, stage in self.branches.items()
        )
        return common_schema([first.data.schema for first in firsts if first] or [pa.schema([])])

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == len(self.branches) and all(
            isinstance(place, list) and len(place) == 2 and is_count(place[0]) and fits(stage, place[1])
            for place, stage in zip(cursor, self.branches.values(), strict=True)
        )

    def describe(self) -> dict[str, Any]:
        return {"weights": dict(zip(self.branches, self.weights, strict=True))}

    def inputs(self) -> dict[str, Stage]:
        return self.branches


class _Branch:
    """One input of a running mix. It is not read until one of its items is due."""

    def __init__(self, tap: Tap, weight: float, key: int, taken: int) -> None:
        self.tap, self.weight, self.key, self.taken = tap, weight, key, taken
        self.due = float(self._times(1)[0])
        self.ended = False
        self.epoch = 0

    def _times(self, count: int) -> NDArray[np.float64]:
        numbers = np.arange(self.taken, self.taken + count)
        return (numbers + (draws(self.key, numbers) >> np.uint64(44)) / 2**20) / self.weight

    def take_before(self, horizon: float) -> tuple[Chunk, NDArray[np.float64]] | None:
        if self.ended or self.due >= horizon:
            return None
        times = self._times(int(horizon * self.weight) - self.taken + 3)
        count = int(times.searchsorted(horizon))
        chunk = self.tap.take(count)
        self.ended = chunk is None or len(chunk) < count
        if chunk is None:
            return None
        self.taken, self.due, self.epoch = self.taken + len(chunk), float(times[count]), chunk.epoch
        return chunk, times[: len(chunk)]


def _cursor(
    before: list[tuple[int, Callable[[], Cursor]]],
    parts: dict[int, Callable[[int], Cursor]],
    picks: NDArray[np.int64],
    index: int,
) -> Cursor:
    used = np.bincount(picks[:index], minlength=len(before)).tolist()
    return [[taken + used[i], parts[i](used[i]) if used[i] else cursor()] for i, (taken, cursor) in enumerate(before)]
