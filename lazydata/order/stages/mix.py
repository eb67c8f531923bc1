"""The stages that interleave several streams by weight.

In a branch with weight `w`, the item that follows `k` items (or tokens) is due at time `(k + u) / w`, with `u` drawn
from [0, 1), and items leave in the order of their times. Every stretch of the result is therefore within an item or
two per branch of the weights, and a branch that ends simply has nothing more due.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError
from lazydata.base.rng import derive, draws
from lazydata.base.values.schemas import common_schema, conformed
from lazydata.order.batcher import Batcher
from lazydata.order.chunk import Chunk, Cursor, CursorAt, is_count, stacked
from lazydata.order.lane import Lane
from lazydata.order.stage import Progress, Settings, Stage, Words, fits, subpath
from lazydata.order.stages.pace import Pace
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.transform import require_columns

FIRST_STEP, LARGEST_STEP = 64, 4096
TOKENS_PER_STEP = 256  # What an item is taken to weigh when a step is measured in tokens.
STEP_BYTES = 1 << 20

Schedule = dict[int, tuple[float, ...]]
"""One weight for each branch, from an amount of all lanes together on. It begins at 0, and no phase sums to over 1."""


@dataclass(frozen=True)
class Mix(Stage):
    """Cursor: one `[amount taken, cursor]` per branch."""

    branches: dict[str, Stage]
    schedule: Schedule
    of_rows: bool = False
    by_tokens: bool = False
    ends_with_first: bool = False
    """Whether it ends where an item is due that its branch no longer has."""
    idle: dict[str, Stage] = field(default_factory=dict)
    """The streams whose weight is always 0. Only a change reads them, to find where they stopped."""

    name = "mix"

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        schema = None
        if self.of_rows and lane.demand.columns is None and len(self.branches) > 1:
            schema = lane.runtime.computed.load((id(self), lane.path), partial(self._schema, lane))
        branches = self._open(lane, cursor)
        step, unit = FIRST_STEP, TOKENS_PER_STEP if self.by_tokens else 1
        end = math.inf
        while end == math.inf and (live := [branch for branch in branches if branch.due < math.inf]):
            before = [(branch.taken, branch.batcher.cursor) for branch in branches]
            now = min(branch.due for branch in live)
            speed = sum(branch.pace.weight(now) for branch in live) or 1
            horizon = min(now + step * unit / speed, live[0].pace.next_change(now))
            parts = {i: part for i, branch in enumerate(branches) if (part := branch.take_before(horizon))}
            if self.ends_with_first:
                end = min(branch.end_before(horizon) for branch in live)
                parts = {i: early for i, part in parts.items() if (early := part.before(end))}
            if not parts:
                continue
            with lane.timed("mix"):
                order = np.argsort(np.concatenate([part.times for part in parts.values()]), kind="stable")
                chunks = [_narrowed(part.chunk, lane) if self.of_rows else part.chunk for part in parts.values()]
                data, origins = stacked(chunks, order if len(parts) > 1 else None)
                if schema is not None and data.schema != schema:
                    data = conformed(data, common_schema([data], schema))
                picks = np.repeat(list(parts), [len(part.chunk) for part in parts.values()])[order]
                at = partial(_cursor, before, {i: (part.amounts, part.chunk.at) for i, part in parts.items()}, picks)
                step = max(8, min(2 * step, LARGEST_STEP, step * STEP_BYTES // (data.get_total_buffer_size() + 1)))
            mixed = [Chunk(data, origins, at, min(branch.epoch for branch in live))]
            del parts, part, chunks, data  # A paused lane would keep them, and so its last megabytes of text.
            yield mixed.pop()

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        # A mix of one only names its stream, so a recipe with one source equals the same chain without a mix.
        key = derive(lane.seat.key, "branch", name) if len(self.branches) > 1 else lane.seat.key
        branch = replace(lane, path=subpath(lane.path, name))
        return branch.seated(key=key).asking(share=lane.demand.share * self._shares[name])

    def input_cursors(self, cursor: Cursor) -> dict[str, Cursor]:
        return {name: cursor and cursor[number][1] for number, name in enumerate(self.branches)}

    def time_at(self, lane: Lane, cursor: Cursor) -> float:
        """Return how far the lane is into the schedule. That is the amount given, or more once a branch has ended."""
        branches = self._open(lane, cursor)
        begun = [] if self.by_tokens else [branch for branch in branches if branch.taken]
        last_times = [branch.pace.times(np.array([branch.taken - 1])).item() for branch in begun]
        return max([sum(branch.taken for branch in branches), *filter(math.isfinite, last_times)])

    @cached_property
    def _shares(self) -> dict[str, float]:
        """Half of the memory goes by each branch's largest weight, and half equally."""
        largest = dict(zip(self.branches, map(max, zip(*self.schedule.values(), strict=True)), strict=True))
        total = math.fsum(largest.values())
        return {name: (weight / total + 1 / len(largest)) / 2 for name, weight in largest.items()}

    def _open(self, lane: Lane, cursor: Cursor) -> list["_Branch"]:
        branches = []
        places = cursor or [[0, None]] * len(self.branches)
        starts = [start / lane.seat.count for start in self.schedule]
        for number, ((name, stage), (taken, start)) in enumerate(zip(self.branches.items(), places, strict=True)):
            below = self.input_lane(lane, name)
            pace = Pace(starts, [weights[number] for weights in self.schedule.values()])
            key = derive(below.seat.key, "mix", lane.seat.index)
            branches.append(_Branch(stage.open(below, start), pace, key, taken, self.by_tokens))
        return branches

    def _schema(self, lane: Lane) -> pa.Schema:
        """Return the columns of all branches, so that a row has the same ones whichever rows travel beside it."""
        inputs = (self.input_lane(lane, name) for name in self.branches)
        lanes = (lane.runtime.sample_lane(below.path).asking(share=below.demand.share) for below in inputs)
        firsts = (stage.open(whole, None).take(1) for stage, whole in zip(self.branches.values(), lanes, strict=True))
        return common_schema([first.data for first in firsts if first])

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == len(self.branches) and all(
            isinstance(place, list) and len(place) == 2 and is_count(place[0]) and fits(stage, place[1])
            for place, stage in zip(cursor, self.branches.values(), strict=True)
        )

    def describe(self) -> Settings:
        schedule = {
            str(start): dict(zip(self.branches, shares, strict=True)) for start, shares in self.schedule.items()
        }
        settings: Settings = {"weights": schedule.pop("0")}
        optional = {"schedule": schedule, "by": self.by_tokens and "tokens", "until": self.ends_with_first and "first"}
        return settings | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage:
        # JSON need not have kept the order that `ld.mix` gives the branches.
        names = sorted(inputs, key=lambda name: cls.streams_in(name, inputs[name])[0])
        phases = {0: settings["weights"]} | {int(start): later for start, later in settings.get("schedule", {}).items()}
        return cls(
            {name: inputs[name] for name in names},
            {start: tuple(float(phases[start][name]) for name in names) for start in sorted(phases)},
            of_rows=not inputs[names[0]].is_built,
            by_tokens="by" in settings,
            ends_with_first="until" in settings,
        )

    @classmethod
    def streams_in(cls, name: str, branch: Stage) -> list[str]:
        """Return the names that the user gave the streams in a branch."""
        return [name]

    def words_for(self, setting: str) -> Words:
        return ("weights",) if setting in ("weights", "schedule") else ()

    def unfinished(self, lane: Lane, cursor: Cursor) -> None:
        """The cursor of each branch stands just behind its last item."""

    def cursor_after_change(self, lane: Lane, inputs: dict[str, Cursor], progress: Progress) -> Cursor:
        """The amounts are as if these weights had always held, so that no branch has any catching up to do."""
        branches = zip(self.branches, self._open(lane, None), strict=True)
        return [[branch.amount_before(progress.mix_time), inputs[name]] for name, branch in branches]

    def with_inputs(self, inputs: dict[str, Stage]) -> Stage:
        return replace(self, branches=inputs)

    def inputs(self) -> dict[str, Stage]:
        return self.branches


def _narrowed(rows: Chunk, lane: Lane) -> Chunk:
    """Return only the columns that are read downstream. The branches need not agree on the types of the others."""
    names = rows.data.schema.names
    if not set(lane.demand.required).issubset(names):
        with lane.runtime.blaming(rows, "ld.mix"):
            require_columns(rows, lane.demand.required)
    if lane.demand.columns is None or set(names).issubset(lane.demand.columns):
        return rows
    return replace(rows, data=rows.data.select([name for name in names if name in lane.demand.columns]))


@dataclass(frozen=True)
class Turns(Mix):
    """A mix whose branches cannot share a batch: each `take` comes wholly from the branch that is due first.

    It is always the last stage, or a branch of another `Turns`.
    """

    name = "turns"

    @classmethod
    def streams_in(cls, name: str, branch: Stage) -> list[str]:
        """`ld.mix` puts streams with like tasks into one branch, whose name joins theirs."""
        while isinstance(branch, Shuffle):
            branch = branch.input
        return [*branch.branches] if type(branch) is Mix and "+".join(branch.branches) == name else [name]

    def open(self, lane: Lane, cursor: Cursor) -> Batcher:
        return _TurnBatcher(self._open(lane, cursor), cursor, self.ends_with_first)


class _TurnBatcher(Batcher):
    def __init__(self, branches: list["_Branch"], cursor: Cursor, ends_with_first: bool) -> None:
        super().__init__(iter(()), cursor)
        self._branches, self._ends_with_first = branches, ends_with_first

    def take(self, count: int) -> Chunk | None:
        before = [(branch.taken, branch.batcher.cursor) for branch in self._branches]
        while (branch := min(self._branches, key=lambda branch: branch.due)).due < math.inf:
            if self._ends_with_first and not branch.batcher.fill(1):
                break
            if (part := branch.take(count)) is not None:
                number, chunk = self._branches.index(branch), part.chunk
                at = partial(_cursor, before, {number: (part.amounts, chunk.at)}, np.full(len(chunk), number))
                self.cursor = partial(at, len(chunk))
                return Chunk(chunk.data, chunk.origins, at, chunk.epoch)
        return None


@dataclass
class _Part:
    chunk: Chunk
    times: NDArray[np.float64]
    amounts: Offsets  # The branch's amount before each item, and after the last.

    def before(self, time: float) -> "_Part | None":
        count = int(self.times.searchsorted(time))
        return _Part(self.chunk.slice(0, count), self.times[:count], self.amounts[: count + 1]) if count else None


class _Branch:
    """One input of a running mix. It is not read until one of its items is due, and is never due once it has ended."""

    def __init__(self, batcher: Batcher, pace: Pace, key: int, taken: int, by_tokens: bool) -> None:
        self.batcher, self.pace, self.taken = batcher, pace, taken
        self._key, self._by_tokens = key, by_tokens
        self.due = float(self._times(np.array([taken]))[0])
        self.epoch = 0

    def take(self, count: int) -> _Part | None:
        if (chunk := self.batcher.take(count)) is None:
            self.due = math.inf
            return None
        amounts = self.taken + np.append(0, np.cumsum(self._sizes(chunk)))
        times = self._times(amounts)
        self.taken, self.due, self.epoch = int(amounts[-1]), float(times[-1]), chunk.epoch
        return _Part(chunk, times[:-1], amounts)

    def take_before(self, horizon: float) -> _Part | None:
        if self.due >= horizon:
            return None
        wanted = int(self.pace.amount(horizon)) - self.taken + 2
        amounts: Offsets = np.arange(wanted) if not self._by_tokens else self._upcoming_amounts(wanted)
        return self.take(max(1, int(self._times(self.taken + amounts).searchsorted(horizon))))

    def amount_before(self, time: float) -> int:
        amount = int(self.pace.amount(time))
        return amount + bool(self._times(np.array([amount]))[0] < time)

    def end_before(self, horizon: float) -> float:
        """Return when an item was due that the branch lacks, or else infinity. Call it after `take_before`."""
        due = float(self._times(np.array([self.taken]))[0])
        return due if due < horizon and not self.batcher.fill(1) else math.inf

    def _upcoming_amounts(self, wanted: int) -> Offsets:
        sizes = [np.zeros(1, np.int64)]
        for chunk in self.batcher.upcoming():
            sizes.append(self._sizes(chunk))
            if (wanted := wanted - int(sizes[-1].sum())) <= 0:
                break
        return np.cumsum(np.concatenate(sizes))

    def _sizes(self, chunk: Chunk) -> Offsets:
        if not self._by_tokens:
            return np.ones(len(chunk), np.int64)
        if "input_ids" not in chunk.data.schema.names:
            raise LazyDataError("a mix by tokens counts input_ids, and one of its tasks makes none; mix by items")
        return np.maximum(pc.list_value_length(chunk.data["input_ids"]).to_numpy(), 1, dtype=np.int64)

    def _times(self, amounts: Offsets) -> NDArray[np.float64]:
        return self.pace.times(amounts + (draws(self._key, amounts) >> np.uint64(44)) / 2**20)


def _cursor(
    before: list[tuple[int, Callable[[], Cursor]]],
    parts: dict[int, tuple[Offsets, CursorAt]],
    picks: NDArray[np.int64],
    index: int,
) -> Cursor:
    used = np.bincount(picks[:index], minlength=len(before)).tolist()
    return [
        [int(parts[i][0][used[i]]), parts[i][1](used[i])] if used[i] else [taken, cursor()]
        for i, (taken, cursor) in enumerate(before)
    ]
