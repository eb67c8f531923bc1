"""What a batch needs for transformers to keep the documents of a packed sequence from attending to each other."""

from typing import Any

import numpy as np

from lazydata.base.buffers import Offsets
from lazydata.base.jit import kernel
from lazydata.tasks.masking import IGNORED

POSITIONS = "position_ids"
BATCH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")
"""The keys whose values belong to the whole batch, and have no row for each instance."""


@kernel
def restarting_positions(lengths: Offsets, bounds: Offsets, positions: np.ndarray) -> None:
    """Fill each row of `positions` with a count through each of its documents, and then with zeros.

    The documents of row `i` have the lengths `lengths[bounds[i]:bounds[i + 1]]`.
    """
    for row in range(len(positions)):
        room = positions[row]
        for length in lengths[bounds[row] : bounds[row + 1]]:
            for at in range(min(length, len(room))):
                room[at] = at
            room = room[length:]
        for at in range(len(room)):
            room[at] = 0


def isolate(batch: dict[str, Any], lengths: Offsets, *, is_causal: bool) -> None:
    """Complete a batch whose positions restart with each document. `lengths` are those before padding."""
    positions = batch[POSITIONS]
    past_end = np.arange(positions.shape[1]) - lengths[:, None]
    np.copyto(positions, past_end, where=past_end >= 0)  # Padding is one more document.
    if is_causal:
        batch["labels"][positions == 0] = IGNORED  # The document before would have to predict it.
    batch |= batch_values(positions)


def batch_values(positions: np.ndarray) -> dict[str, Any]:
    """Return the bounds of the documents with all rows end to end, as flash attention takes them.

    Other kinds of attention go by the positions, but only if the model builds no cache.
    """
    bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    longest = int(np.diff(bounds).max(initial=0))
    return dict(zip(BATCH_KEYS, (bounds, bounds.copy(), longest, longest, False), strict=True))
