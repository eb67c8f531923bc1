"""A plain loop from Parquet through a rival tokenizer engine, with no framework around it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from contenders import engines
from contenders.common import collate, cut, record_batches
from contenders.works import Work
from harness import Figures


class Pipeline:
    def __init__(self, work: Work, engine: str) -> None:
        self._work, self._engine = work, getattr(engines, engine)(work.folder / "tokenizer.json")

    def _documents(self) -> Iterator[list[Any]]:
        for rows in record_batches(self._work):
            yield self._engine.documents(self._engine.encode(self._engine.given(rows["text"].fill_null(""))))

    def batches(self) -> Iterator[Any]:
        sequences = (sequence for documents in self._documents() for sequence in cut(self._work, documents))
        while batch := list(islice(sequences, self._work.batch_size)):
            yield collate(self._work, {"input_ids": batch})

    def findings(self) -> Figures:
        ids, bounds = np.load(self._work.folder / "ids.npy"), np.load(self._work.folder / "bounds.npy")
        found = (document for documents in self._documents() for document in documents)
        wrong = sum(not np.array_equal(*pair) for pair in zip(found, np.split(ids, bounds[1:-1]), strict=True))
        return {"wrong_documents": wrong, "documents": self._work.rows}
