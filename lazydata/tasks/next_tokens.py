"""Labels for a decoder: those that instances bring, and their shift to the token that predicts them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, fill_rows, ragged
from lazydata.order.notes import NO_TOKEN, noted_ids
from lazydata.tasks.masking import IGNORED

SHIFTED = "shift_labels"
"""transformers takes its labels from this key if it is there, and would otherwise shift them once more."""


def overlay_labels(labels: NDArray[np.int64], own: pa.Array) -> None:
    """Replace the rows of `labels` whose instances have a list of their `own`."""
    values, offsets = ragged(own)
    labels[offsets[1:] > offsets[:-1]] = IGNORED
    fill_rows(labels, values, offsets)


def shift_labels(
    batch: dict[str, Any],
    lengths: Offsets,
    following: pa.Array | None,
    following_in_document: pa.Array | None,
    runs_on: NDArray[np.bool_],
) -> None:
    """Move each label one place to the left. A row's last token gets the one that follows its sequence, if any does.

    That may be of another document only in the rows where attention `runs_on` through documents.
    """
    labels = batch[SHIFTED] = batch["labels"]
    cells = labels.reshape(-1)
    cells[:-1] = cells[1:]
    labels[:, -1:] = IGNORED
    if following is not None and following_in_document is not None:
        last = np.where(runs_on, noted_ids(following), noted_ids(following_in_document))
        labels[np.arange(len(labels)), lengths - 1] = np.where(last == NO_TOKEN, IGNORED, last)
