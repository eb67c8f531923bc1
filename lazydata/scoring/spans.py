"""From the logits of one window to its best answer spans."""

import numpy as np
from numpy.typing import NDArray


def best_spans(
    start_logits: NDArray[np.floating],
    end_logits: NDArray[np.floating],
    in_context: NDArray[np.bool_],
    may_start: NDArray[np.bool_],
    *,
    n_best: int,
    max_tokens: int,
) -> list[tuple[float, int, int]]:
    """Return the usable pairs of the top starts and top ends, best first.

    Each pair is `(summed logits, first token, last token)`.
    """
    starts, ends = (np.argsort(-logits, kind="stable")[:n_best] for logits in (start_logits, end_logits))
    starts, ends = starts[(in_context & may_start)[starts]], ends[in_context[ends]]
    distances = ends - starts[:, None]
    rows, columns = np.nonzero((distances >= 0) & (distances < max_tokens))
    firsts, lasts = starts[rows], ends[columns]
    scores = start_logits[firsts] + end_logits[lasts]
    order = np.argsort(-scores, kind="stable")
    return list(zip(scores[order].tolist(), firsts[order].tolist(), lasts[order].tolist(), strict=True))
