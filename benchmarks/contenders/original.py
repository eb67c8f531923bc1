"""sahajBERT's own way to make instances, on a slice of the corpus because it is so slow. It does not mask."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from contenders.common import record_batches
from contenders.works import Work
from harness import Figures
from lazydata.compat.sahajbert import tokenize_function

_EVERY = 25


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._work, self._tokenizer = work, AutoTokenizer.from_pretrained(work.tokenizer)
        self._texts = [text for rows in record_batches(work) for text in rows["text"].to_pylist()][::_EVERY]
        tokenize_function(self._tokenizer, {"text": ["এক। দুই।"]})  # Imports the sentence splitter.

    def batches(self) -> Iterator[Any]:
        size = self._work.batch_size
        for start in range(0, len(self._texts), size):
            instances = tokenize_function(self._tokenizer, {"text": self._texts[start : start + size]})
            for at in range(0, len(instances["input_ids"]), size):
                yield {name: np.array(column[at : at + size]) for name, column in instances.items()}["input_ids"]

    def findings(self) -> Figures:
        lengths = np.diff(np.load(self._work.folder / "bounds.npy"))
        return {"tokens": int(lengths[::_EVERY].sum()), "slice": f"every {_EVERY}th document"}
