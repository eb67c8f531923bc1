"""How much each batch counts in an optimizer step, when a token budget makes batches differ in size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazydata.tasks.masking import IGNORED


def step_weights(
    batches: Sequence[dict[str, Any]],
    mean_of_ranks: Callable[[torch.Tensor], torch.Tensor],
    *,
    by_rows: bool,
    shift: bool,
) -> list[torch.Tensor]:
    """Return the factor for the mean loss of each of a rank's batches in one step.

    With those, the sum over the batches, averaged over the ranks, is the mean over all labels of the step. Tasks that
    take turns have labels of different kinds, and go `by_rows`. With `shift`, nothing predicts a row's first label.
    """
    counts = torch.stack([_labels(batch, by_rows=by_rows, shift=shift) for batch in batches]).float()
    total = mean_of_ranks(counts.sum())
    return list(counts.to(total.device) / total.clamp(min=1e-9))


def _labels(batch: dict[str, Any], *, by_rows: bool, shift: bool) -> torch.Tensor:
    ids, labels = batch["input_ids"], batch.get("labels")
    if by_rows or not isinstance(labels, torch.Tensor) or labels.ndim < 2 or labels.is_floating_point():
        return torch.full((), len(ids), device=ids.device)
    return (labels[:, int(shift) :] != IGNORED).sum()
