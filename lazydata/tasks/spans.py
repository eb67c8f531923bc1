"""T5's pretraining objective, on documents that are laid end to end."""

import math
from collections import Counter
from itertools import count
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import list_array
from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.base.rng import Keys
from lazydata.tasks.corruption import Corruption
from lazydata.tasks.joining import EndToEnd
from lazydata.tasks.layout import IDS, Layout, Padding
from lazydata.tasks.masking import IGNORED
from lazydata.tasks.parts.token_columns import count_rows, holds_ids, ids_of
from lazydata.tasks.seams import without_seams
from lazydata.tasks.tokenizing import TokenizingTask, column_name
from lazydata.text.tokenizer import Tokenizer


class Spans(TokenizingTask):
    """Span corruption as in T5, with new spans in each epoch and no padding.

    Documents are laid end to end and cut to the length that corruption shrinks to `max_input`: by default, 568 tokens
    give an input of 512 and a target of 114. Batches have `input_ids`, `attention_mask` and `labels`.

    Args:
        tokenizer: It must have a token `<extra_id_k>` for each span of an input.
        density: The share of tokens that move to the target.
        mean_span: The mean number of tokens in a span.
        text: The column, which holds strings or lists of ids.
        document_eos: Whether an EOS follows each document, as in transformers' example. T5's own code adds none.
    """

    _name = "spans"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_input: int = 512,
        density: float = 0.15,
        mean_span: float = 3,
        text: str = "text",
        document_eos: bool = False,
    ) -> None:
        self.columns = (column_name("text", text),)
        max_input = whole_number("max_input", max_input, 3)
        if not (_is_number(density) and 0 < density < 1):
            raise LazyDataError(f"density={density!r} is not usable; pass a share between 0 and 1, such as 0.15")
        if not (_is_number(mean_span) and 1 <= mean_span < math.inf):
            raise LazyDataError(f"mean_span={mean_span!r} is not usable; pass a number of tokens that is at least 1")
        super().__init__(tokenizer)
        self._end, sentinels = self._vocabulary.end_id(), _sentinels_of(self._encoder.tokenizer)
        corruption = Corruption(
            density=float(density), mean_span=float(mean_span), sentinels=sentinels, end_id=self._end
        )
        self._cuts_rows_at = corruption.raw_length(max_input)
        raw_lengths = np.array([self._cuts_rows_at])
        if (needed := corruption.counts(raw_lengths)[1].item()) > len(sentinels):
            raise LazyDataError(
                f"an input of {max_input} tokens has {needed} spans, which need the tokens <extra_id_0> to "
                f"<extra_id_{needed - 1}>, and the tokenizer has {len(sentinels)} of them. Add them to it as special "
                f"tokens and resize the model's embeddings{', or lower max_input or density' * bool(sentinels)}"
            )
        input_length, target_length = (side.item() for side in corruption.lengths(raw_lengths))
        self._joining = EndToEnd(self._cuts_rows_at)
        self._read_running_text(self._end)
        self.layout = Layout(
            pad_id=self._vocabulary.filler_id,
            length=input_length,
            others=(Padding(column="labels", value=IGNORED, length=target_length),),
            corruption=corruption,
        )
        self._is_reserved = np.zeros(self._vocabulary.size, bool)
        self._is_reserved[[*sentinels, self._end]] = True
        self._options = {
            "max_input": max_input,
            "density": corruption.density,
            "mean_span": corruption.mean_span,
            "text": text,
            "document_eos": switch("document_eos", document_eos),
        }

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        rows, _, ends_document = without_seams(rows, self.columns[0])
        ids, bounds = ids_of(rows, self.columns[0], self._encoder, self._vocabulary.size)
        # A sentinel or EOS that the text spells would pass for the start or the end of a span.
        if len(reserved := np.flatnonzero(self._is_reserved.take(ids))):
            is_closing = (ids[reserved] == self._end) & np.isin(reserved + 1, bounds)
            if holds_ids(rows[self.columns[0]]):  # A file without an index ends a document only by its stored EOS.
                ends_document[bounds.searchsorted(reserved[is_closing], "right") - 1] = True
            counts["dropped.reserved_tokens"] += int((~is_closing).sum())
            ids, bounds = np.delete(ids, reserved), bounds - reserved.searchsorted(bounds)
        filled = count_rows(rows, self.columns[0], bounds, counts)
        offsets = np.append(0, bounds[filled + 1])
        if self._options["document_eos"]:
            ids = np.insert(ids, offsets[1:][ends_document[filled]], self._end)
            offsets[1:] += np.cumsum(ends_document[filled])
        return pa.record_batch({IDS: list_array(ids.astype(self._vocabulary.id_type), offsets)}), filled

    def _division(self) -> dict[str, Any]:
        """Documents are built whole. They are only cut as they are joined, and corrupted as they are collated."""
        later = ("max_input", "density", "mean_span")
        return {name: value for name, value in super()._division().items() if name not in later}


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _sentinels_of(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return the ids of `<extra_id_0>`, `<extra_id_1>` and so on, as far as the tokenizer has them."""
    sentinels: list[int] = []
    for number in count():
        # mT5's vocabulary has them with the mark of a word's start.
        found = (tokenizer.id_of(f"{mark}<extra_id_{number}>") for mark in ("▁", ""))
        if (sentinel := next((token_id for token_id in found if token_id is not None), None)) is None:
            break
        sentinels.append(sentinel)
    return tuple(sentinels)
