"""The stages that interleave several streams by weight.

Items leave in the order in which they are due; see `mixing/branch.py`. Every stretch of a lane is therefore within an
item or two per branch of the weights, and a branch that ends simply has nothing more due.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError
from lazydata.base.rng import derive
from lazydata.base.values.schemas import common_schema, conformed
from lazydata.order.batcher import Batcher
from lazydata.order.chunk import PHASE, PIECE, Chunk, Cursor, is_count, stacked
from lazydata.order.deal.pieces import widths
from lazydata.order.lane import Lane
from lazydata.order.mixing.branch import Input, Scale
from lazydata.order.mixing.lockstep import LockstepMixer
from lazydata.order.mixing.mixer import Mixer, Schedule
from lazydata.order.stage import Progress, Settings, Stage, Words, fits, subpath
from lazydata.order.stages.read import source_cursors
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.transform import require_columns

FIRST_STEP, LARGEST_STEP = 8, 4096
STEP_BYTES = 1 << 20
_TURN_ITEMS = 16  # Part of order 3.
_ITEM_SIZE = 4096  # A lane may begin part way through an item's stretch, and a piece is part of a row. Part of order 3.

_ALL_STEPS_BYTES = 128 << 20  # A paused lane keeps the rest of its step, and a server may have thousands.


@dataclass(frozen=True)
class Mix(Stage):
    """Cursor: that of its `Mixer`, which begins with `[an amount, the input's cursor]` for each branch."""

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
        mixer, step = self._mixer(lane, cursor), FIRST_STEP
        step_bytes = min(STEP_BYTES, _ALL_STEPS_BYTES // lane.runtime.open_lanes)
        while drawn := mixer.draw(step):
            with lane.timed("mix"):
                chunks = [_narrowed(chunk, lane) for chunk in drawn.chunks] if self.of_rows else drawn.chunks
                data, origins = stacked(chunks, drawn.order if len(chunks) > 1 else None)
                if schema is not None and data.schema != schema:
                    data = conformed(data, common_schema([data], schema))
                origins[:, PHASE] = drawn.phases
                step = max(1, min(4 * step, LARGEST_STEP, step * step_bytes // (data.get_total_buffer_size() + 1)))
            mixed = [Chunk(data, origins, drawn.at, drawn.epoch)]
            del drawn, chunks, data  # A paused lane would keep them, and so its last megabytes of text.
            yield mixed.pop()

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        # A mix of one only names its stream, so a recipe with one source equals the same chain without a mix.
        key = derive(lane.seat.key, "branch", name) if len(self.branches) > 1 else lane.seat.key
        branch = replace(lane, path=subpath(lane.path, name))
        return branch.seated(key=key).asking(share=lane.demand.share * self._shares[name])

    def input_cursors(self, cursor: Cursor) -> dict[str, Cursor]:
        return {name: cursor and cursor[number][1] for number, name in enumerate(self.branches)}

    def time_at(self, lane: Lane, cursor: Cursor) -> float:
        """Return how far the lane is into the schedule, without reading."""
        return self._mixer(lane, cursor).time()

    @cached_property
    def _shares(self) -> dict[str, float]:
        """Half of the memory goes by each branch's largest weight, and half equally."""
        largest = dict(zip(self.branches, map(max, zip(*self.schedule.values(), strict=True)), strict=True))
        total = math.fsum(largest.values())
        return {name: (weight / total + 1 / len(largest)) / 2 for name, weight in largest.items()}

    def _mixer(self, lane: Lane, cursor: Cursor) -> Mixer:
        inputs = []
        for name, start in self.input_cursors(cursor).items():
            branch, below = self.branches[name], self.input_lane(lane, name)
            key = derive(below.seat.key, "mix", lane.seat.index)
            inputs.append(Input(branch.open(below, start), key, partial(self._branch_scale, branch, below)))
        kind = Mixer if lane.order.mixes_steps else LockstepMixer
        groups = {number for number, branch in enumerate(self.branches.items()) if self.streams_in(*branch)[1:]}
        scale = self._scale(lane)
        return kind(
            inputs, cursor, self.schedule, lane.seat, scale, ends_with_first=self.ends_with_first, groups=groups
        )

    def _scale(self, lane: Lane) -> Scale:
        if self.by_tokens:
            return Scale(1, _tokens)
        return Scale(_ITEM_SIZE if lane.order.mixes_steps else 1)

    def _branch_scale(self, branch: Stage, lane: Lane) -> Scale:
        """Rows are measured only if some may be pieces, since that means reading ahead in every lane."""
        if self.of_rows and any(read.may_share_rows(below) for read, below, _ in source_cursors(branch, lane, None)):
            return Scale(_ITEM_SIZE, _row_sizes)
        return self._scale(lane)

    def _schema(self, lane: Lane) -> pa.Schema:
        """Return the columns of all branches, so that a row has the same ones whichever rows travel beside it."""
        inputs = (self.input_lane(lane, name) for name in self.branches)
        lanes = (lane.runtime.sample_lane(below.path).asking(share=below.demand.share) for below in inputs)
        firsts = (stage.open(whole, None).take(1) for stage, whole in zip(self.branches.values(), lanes, strict=True))
        return common_schema([first.data for first in firsts if first])

    def accepts(self, cursor: Cursor) -> bool:
        places, given = cursor[: len(self.branches)], cursor[len(self.branches) :]
        if len(places) < len(self.branches) or len(given) > 1 or not all(map(is_count, given)):
            return False
        return all(
            isinstance(place, list)
            and len(place) in (2, 3)
            and all(map(is_count, place[::2]))
            and fits(stage, place[1])
            for place, stage in zip(places, self.branches.values(), strict=True)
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
        return self._mixer(lane, None).cursor_at(progress.mix_time, [inputs[name] for name in self.branches])

    def with_inputs(self, inputs: dict[str, Stage]) -> Stage:
        return replace(self, branches=inputs)

    def inputs(self) -> dict[str, Stage]:
        return self.branches


def gives_all(stage: Stage) -> bool:
    """Return False for a mix that may end before it has given every item of its branches."""
    if not isinstance(stage, Mix):
        return True
    last_weights = stage.schedule[max(stage.schedule)]
    return not stage.ends_with_first and all(last_weights)


def _tokens(instances: Chunk) -> Offsets:
    if "input_ids" not in instances.data.schema.names:
        raise LazyDataError("a mix by tokens counts input_ids, and one of its tasks makes none; mix by items")
    return np.maximum(pc.list_value_length(instances.data["input_ids"]).to_numpy(), 1, dtype=np.int64)


def _row_sizes(rows: Chunk) -> Offsets:
    """A piece counts as its part of the row, so that the weights mean the same on any number of lanes."""
    return np.maximum(widths(rows.origins[:, PIECE], _ITEM_SIZE), 1)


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
    resumes_inside_chunks = False

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        """Yield the items for a token budget to sort, a few of one task at a time."""
        return iter(partial(self._mixer(lane, cursor).take_batch, _TURN_ITEMS, marks_phase=True), None)

    @classmethod
    def streams_in(cls, name: str, branch: Stage) -> list[str]:
        """`ld.mix` puts streams with like tasks into one branch, whose name joins theirs."""
        while isinstance(branch, Shuffle):
            branch = branch.input
        return [*branch.branches] if type(branch) is Mix and "+".join(branch.branches) == name else [name]

    def open(self, lane: Lane, cursor: Cursor) -> Batcher:
        return _TurnBatcher(self._mixer(lane, cursor), cursor)


class _TurnBatcher(Batcher):
    def __init__(self, mixer: Mixer, cursor: Cursor) -> None:
        super().__init__(iter(()), cursor)
        self._mixer = mixer

    def peek(self, count: int) -> list[Chunk]:
        return self._mixer.peek_batch(count)

    def take(self, count: int) -> Chunk | None:
        if (batch := self._mixer.take_batch(count)) is not None:
            self.cursor = partial(batch.at, len(batch))
        return batch
