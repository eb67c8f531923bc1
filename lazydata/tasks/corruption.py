"""T5's span corruption: runs of tokens move from the input to the target, and sentinels mark their places."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array
from lazydata.base.deferring import deferred
from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.base.rng import Keys, draw
from lazydata.tasks.masking import below


@dataclass(frozen=True, kw_only=True)
class Corruption:
    """The share `density` of a sequence is hidden, in spans of `mean_span` tokens on average.

    Kept runs and spans alternate, from a kept run to a span, and every such division is equally likely. In the input,
    `sentinels[k]` stands for span `k`. In the target it comes before that span. Both end with `end_id`.
    """

    density: float
    mean_span: float
    sentinels: tuple[int, ...]
    end_id: int

    def counts(self, lengths: Offsets) -> tuple[Offsets, Offsets]:
        """Return the numbers of hidden tokens and of spans in sequences of `lengths`. A lone token is not hidden."""
        hidden = np.minimum(np.maximum(np.rint(lengths * self.density), 1), np.maximum(lengths - 1, 0))
        spans = np.minimum(np.maximum(np.rint(hidden / self.mean_span), 1), np.minimum(hidden, lengths - hidden))
        return hidden.astype(np.int64), spans.astype(np.int64)

    def lengths(self, raw_lengths: Offsets) -> tuple[Offsets, Offsets]:
        """Return the lengths of the inputs and of the targets that sequences of `raw_lengths` give."""
        return _side_lengths(raw_lengths, *self.counts(raw_lengths))

    def raw_length(self, max_input: int) -> int:
        """Return the length of the longest sequence whose input has at most `max_input` tokens."""
        candidates = range(int(max_input / (1 - self.density)) + 2)
        return bisect_right(candidates, max_input, key=lambda length: self.lengths(np.array([length]))[0].item()) - 1

    def apply(
        self, ids: np.ndarray, offsets: Offsets, keys: Keys, *, defers: bool = False
    ) -> tuple[pa.Array, pa.Array]:
        """Return the input and the target of each sequence of `ids`. They depend on its key and on no other's."""
        lengths = np.diff(offsets)
        hidden, spans = self.counts(lengths)
        if len(keys) != len(lengths) or spans.max(initial=0) > len(self.sentinels):
            raise LazyDataError("span corruption needs a key for each sequence and a sentinel for each span")
        input_offsets, target_offsets = (
            np.append(0, np.cumsum(side)) for side in _side_lengths(lengths, hidden, spans)
        )
        inputs, targets = np.empty(input_offsets[-1], np.int32), np.empty(target_offsets[-1], np.int32)
        sentinels, keys = np.array(self.sentinels, np.int32), keys.astype(np.uint64)
        corrupt = deferred(_corrupt) if defers else _corrupt
        corrupt(ids.astype(np.int32), lengths, hidden, spans, keys, sentinels, self.end_id, inputs, targets)
        return list_array(inputs, input_offsets), list_array(targets, target_offsets)


def _side_lengths(raw_lengths: Offsets, hidden: Offsets, spans: Offsets) -> tuple[Offsets, Offsets]:
    return raw_lengths - hidden + spans + 1, hidden + spans + 1


@kernel
def _corrupt(
    ids: NDArray[np.int32],
    lengths: Offsets,
    hidden: Offsets,
    spans: Offsets,
    keys: Keys,
    sentinels: NDArray[np.int32],
    end_id: int,
    inputs: NDArray[np.int32],
    targets: NDArray[np.int32],
) -> None:
    """Write the input and the target of each sequence to `inputs` and `targets`, end to end."""
    read = input_size = target_size = 0
    for row in range(len(lengths)):
        stop = read + lengths[row]
        kept_runs = _run_lengths(lengths[row] - hidden[row], spans[row], draw(keys[row], 0))
        hidden_runs = _run_lengths(hidden[row], spans[row], draw(keys[row], 1))
        for span in range(spans[row]):
            for _ in range(kept_runs[span]):
                inputs[input_size] = ids[read]
                input_size, read = input_size + 1, read + 1
            inputs[input_size] = targets[target_size] = sentinels[span]
            input_size, target_size = input_size + 1, target_size + 1
            for _ in range(hidden_runs[span]):
                targets[target_size] = ids[read]
                target_size, read = target_size + 1, read + 1
        if read < stop:  # A lone token has no span.
            inputs[input_size] = ids[read]
            input_size, read = input_size + 1, stop
        inputs[input_size] = targets[target_size] = end_id
        input_size, target_size = input_size + 1, target_size + 1


@kernel
def _run_lengths(total: int, runs: int, key: np.uint64) -> Offsets:
    """Return `runs` positive lengths that sum to `total`, with all such divisions equally likely."""
    lengths = np.zeros(runs, np.int64)
    if not runs:
        return lengths
    ends_run = np.zeros(total, np.bool_)
    for last in range(total - runs, total - 1):  # Floyd's algorithm picks among the gaps, with one draw for each pick.
        gap = below(draw(key, last), last + 1)
        ends_run[last if ends_run[gap] else gap] = True
    run = 0
    for token in range(total):
        lengths[run] += 1
        run += ends_run[token]
    return lengths
