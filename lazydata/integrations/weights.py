"""How much each batch counts in an optimizer step, when a token budget makes batches differ in size."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from lazydata.feed.loader import LoaderView
from lazydata.order.stages.mix import Turns
from lazydata.tasks.masking import IGNORED


def step_weights(
    view: LoaderView,
    batches: Sequence[dict[str, Any]],
    fullness: Sequence[float],
    mean_of_ranks: Callable[[torch.Tensor], torch.Tensor],
    *,
    shift: bool = False,
) -> list[torch.Tensor]:
    """Return the factor for the mean loss of each of a rank's batches in one step.

    With those, the sum over the batches, averaged over the ranks, is the mean over all labels of the step. With
    `shift`, nothing predicts a row's first label.

    That mean would let the few rows of a long batch count as much as the many of a short one, if each is a step by
    itself, and would starve the shorter of tasks that take turns. There a batch counts by its `LoaderView.fullness`.
    """
    is_alone = len(batches) == view.ranks.consumer.total == 1
    if isinstance(view.job.plan, Turns) or (is_alone and not _has_token_labels(batches[0])):
        return list(torch.tensor(fullness) / len(batches))
    counts = torch.stack([_labels(batch, shift) for batch in batches]).float()
    total = mean_of_ranks(counts.sum())
    return list(counts.to(total.device) / total.clamp(min=1e-9))


def clipping_factor(view: LoaderView, weights: Iterable[torch.Tensor]) -> float:
    """Return the factor for the threshold at which the gradient of a step with these weights is clipped.

    One threshold would cut steps of many rows and of few to one size, and so undo their weights. The norm of a sum of
    noisy gradients grows as the root of their number. Several ranks must agree on a threshold, so they keep theirs.
    """
    return float(sum(weights)) ** 0.5 if view.ranks.consumer.total == 1 else 1.0


def _has_token_labels(batch: dict[str, Any]) -> bool:
    labels = batch.get("labels")
    return isinstance(labels, torch.Tensor) and labels.ndim > 1 and not labels.is_floating_point()


def _labels(batch: dict[str, Any], shift: bool) -> torch.Tensor:
    if _has_token_labels(batch):
        return (batch["labels"][:, int(shift) :] != IGNORED).sum()
    return torch.full((), len(batch["input_ids"]), device=batch["input_ids"].device)
