"""Each source's share of each optimizer step, beside the spread that independent draws would give."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import list_lengths, ragged
from lazydata.inspection.report import Shares, SourceShares, StepShares
from lazydata.inspection.tracing import Trace
from lazydata.order.chunk import DOCUMENTS, MEMBERS, SOURCE, Chunk
from lazydata.order.slots import Position
from lazydata.order.stages.mix import Turns
from lazydata.plan.forms import Form, forms_of
from lazydata.plan.job import Job

Amounts = NDArray[np.float64]


def step_shares(job: Job, position: Position, ranks: int, steps: range) -> StepShares | None:
    """Return the shares in `steps` of `ranks` slots each, counted from `position`, or None if the stream ends first."""
    names, takes_turns = list(job.labels.values()), isinstance(job.plan, Turns)
    slots = range(position.slot + steps.start * ranks, position.slot + steps.stop * ranks)
    items, tokens = _Sums(len(names)), _Sums(len(names))
    forms = forms_of(job.plan)
    with closing(Trace(job, position, active_lanes=1)) as trace:
        for slot, batch in trace.lane_by_lane(slots):
            step = (slot - slots.start) // ranks
            owners, lengths = _members(batch, forms[batch.sources[0]])
            draws = np.zeros_like(owners) if takes_turns else owners
            sources = batch.members[:, SOURCE].astype(np.intp)
            items.add(step, draws, sources, np.ones_like(lengths))
            tokens.add(step, draws, sources, lengths)
    if (item_shares := items.shares(names)) is None:
        return None
    return StepShares(steps.start, slots.start, takes_turns, item_shares, tokens.shares(names))


def _members(batch: Chunk, form: Form) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Return, for each of `batch.members`, the index of its item and its number of tokens there."""
    if MEMBERS not in batch.data.schema.names:
        return np.arange(len(batch)), form.tokens(batch.data)
    owners = np.repeat(np.arange(len(batch)), list_lengths(batch.data[MEMBERS]) // batch.origins.shape[1])
    if DOCUMENTS in batch.data.schema.names:
        return owners, ragged(batch.data[DOCUMENTS])[0].astype(np.int64)
    positions = ragged(batch.data["encoder_positions"])[0]
    return owners, np.diff(np.flatnonzero(positions == 0), append=len(positions))


class _Sums:
    """The amounts of each source in each step, and the sums over single draws that tell how much those vary.

    A draw is what a shuffle would move as one: an item, or a whole batch where tasks take turns.
    """

    def __init__(self, sources: int) -> None:
        self._by_step: dict[int, Amounts] = {}
        self._draws = 0
        self._squares, self._products, self._total_squares = np.zeros(sources), np.zeros(sources), 0.0

    def add(self, step: int, draws: NDArray[np.intp], sources: NDArray[np.intp], amounts: NDArray[np.int64]) -> None:
        """Add the members of one batch, given the number of the draw, the source and the amount of each."""
        by_draw = np.zeros((draws.max() + 1, len(self._squares)))
        np.add.at(by_draw, (draws, sources), amounts)
        totals = by_draw.sum(1)
        self._by_step[step] = self._by_step.get(step, 0) + by_draw.sum(0)
        self._draws += len(by_draw)
        self._squares += (by_draw**2).sum(0)
        self._products += totals @ by_draw
        self._total_squares += totals @ totals

    def shares(self, names: Sequence[str]) -> Shares | None:
        """Return the shares of the sources with these names, or None if nothing was counted."""
        amounts = np.zeros((max(self._by_step, default=0) + 1, len(names)))
        for step, step_amounts in self._by_step.items():
            amounts[step] = step_amounts
        totals = amounts.sum(1)
        if not totals.any():
            return None
        means = amounts.sum(0) / totals.sum()
        # A step's excess over a source's mean share is the sum of its draws' excesses. If those are independent, their
        # variances add up.
        step_variances = ((amounts - np.outer(totals, means)) ** 2).sum(0) / max(len(totals) - 1, 1)
        draw_squares = np.maximum(self._squares - 2 * means * self._products + means**2 * self._total_squares, 0)
        independent_variances = draw_squares / max(self._draws - 1, 1) * self._draws / len(totals)
        spreads, independent = (np.sqrt(found) / totals.mean() for found in (step_variances, independent_variances))
        by_step = amounts / np.maximum(totals, 1)[:, None]
        sources = map(SourceShares, names, by_step.T.tolist(), means.tolist(), spreads.tolist(), independent.tolist())
        return Shares(
            totals.astype(int).tolist(), list(sources), _root_mean_square(spreads), _root_mean_square(independent)
        )


def _root_mean_square(spreads: Amounts) -> float:
    return math.sqrt((spreads**2).mean())
