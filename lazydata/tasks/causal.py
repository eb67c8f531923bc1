"""Next-token prediction on documents packed end to end."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import list_array
from lazydata.errors import whole_number
from lazydata.rng import Keys
from lazydata.tasks.layout import IDS, Layout
from lazydata.tasks.token_columns import count_rows, ids_of
from lazydata.tasks.tokenizing import TokenizingTask, column_name


class Causal(TokenizingTask):
    """Documents, each ended by one EOS, cut into sequences of `max_length` with no token lost or repeated.

    Batches have `input_ids`, `position_ids` and `labels`. Positions restart with each document and each sequence.
    Labels equal the ids, since transformers shifts them, and are -100 on the padding of a finite lane's last sequence.
    The column `text` holds strings or lists of ids.
    """

    _name = "causal"

    def __init__(self, tokenizer: Any, *, max_length: int = 1024, text: str = "text") -> None:
        self.columns = (column_name("text", text),)
        self._cut_length = whole_number("max_length", max_length, 2)
        super().__init__(tokenizer)
        vocabulary = self._vocabulary
        self._end = vocabulary.end_id()
        self.layout = Layout(pad_id=vocabulary.filler_id, length=self._cut_length, attention_mask=False, labels=True)
        self._options = {"max_length": self._cut_length, "text": text, "eos": self._end}

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        ids, bounds = ids_of(rows, self.columns[0], self._encoder, self._vocabulary.size)
        filled = count_rows(rows, self.columns[0], bounds, counts)
        stops = bounds[filled + 1]
        unended = ids[stops - 1] != self._end
        ended = np.insert(ids.astype(self._vocabulary.id_type), stops[unended], self._end)
        return pa.record_batch({IDS: list_array(ended, np.append(0, stops + np.cumsum(unended)))}), filled
