"""The limit for any loader: sequences of stored ids, drawn in a random order and widened to int64."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from contenders.works import Work
from harness import Figures


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._size = work.batch_size
        ids = np.asarray(np.load(work.folder / "ids.npy", mmap_mode="r"))
        self._sequences = ids[: len(ids) // work.length * work.length].reshape(-1, work.length)

    def batches(self) -> Iterator[Any]:
        order = np.random.default_rng(0).permutation(len(self._sequences))
        for at in range(0, len(order), self._size):
            yield self._sequences[order[at : at + self._size]].astype(np.int64)

    def findings(self) -> Figures:
        return {"tokens": self._sequences.size}
