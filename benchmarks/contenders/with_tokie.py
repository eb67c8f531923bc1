"""A plain loop from Parquet through tokie's flat batch call, with no framework around it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import tokie

from comparison.works import Work
from contenders.common import collate, cut, record_batches
from harness import Figures


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._tokenizer = tokie.Tokenizer.from_json(str(work.folder / "tokenizer.json"))
        self._tokenizer.no_truncation()

    def _documents(self) -> Iterator[list[Any]]:
        for rows in record_batches(self._work):
            texts = rows["text"].fill_null("").to_pylist()
            ids, lengths = self._tokenizer.encode_batch_flat(texts, add_special_tokens=False)
            yield np.split(ids, np.cumsum(lengths[:-1], dtype=np.int64))

    def batches(self) -> Iterator[Any]:
        sequences = (sequence for documents in self._documents() for sequence in cut(self._work, documents))
        while batch := list(islice(sequences, self._work.batch_size)):
            yield collate(self._work, {"input_ids": batch})

    def findings(self) -> Figures:
        ids, bounds = np.load(self._work.folder / "ids.npy"), np.load(self._work.folder / "bounds.npy")
        found = (document for documents in self._documents() for document in documents)
        wrong = sum(not np.array_equal(*pair) for pair in zip(found, np.split(ids, bounds[1:-1]), strict=True))
        return {"wrong_documents": wrong, "documents": self._work.rows}
