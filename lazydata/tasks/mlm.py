"""Masked language modelling on single texts, the pretraining task of RoBERTa and of ELECTRA's generator."""

import copy
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.base.jit import kernel
from lazydata.base.rng import Keys
from lazydata.order.versions import Order
from lazydata.tasks.joining import Packed
from lazydata.tasks.packing import packed_sequences
from lazydata.tasks.parts.framing import frame
from lazydata.tasks.parts.token_columns import count_rows, holds_ids, marked_ids_of
from lazydata.tasks.task import text_column
from lazydata.tasks.tokenizing import TokenizingTask, column_name
from lazydata.text.chinese import Words, word_finder
from lazydata.text.vocabulary import WORD_START, Template, Vocabulary

# How much is packed together. Only a group's last sequence need be part empty. Part of order 3.
_GROUP_SEQUENCES, _GROUP_INSTANCES = 256, 1 << 17


class MLM(TokenizingTask):
    """Documents cut at words into instances of at most `max_length`, with no token lost, and masked anew each time.

    Batches have `input_ids`, `attention_mask` and `labels`; with `mask=0`, `special_tokens_mask` replaces `labels`.
    With `views=2`, a batch of B instances has 2B rows, and rows `i` and `i + B` are two maskings of one instance.
    `words` is "jieba" or a function from a text to its words, for scripts without spaces. The column `text` holds
    strings or lists of ids, and `padding` is "max_length" or "longest".

    With `pack=True`, whole instances share sequences of `max_length`, and `position_ids` restart with each. The model
    must be made to keep them apart: see `ld.accept_packed`.
    """

    _name = "mlm"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 512,
        mask: float = 0.15,
        whole_word: bool = True,
        views: int = 1,
        words: str | Words | None = None,
        text: str = "text",
        padding: str = "max_length",
        pack: bool = False,
    ) -> None:
        self.columns = (column_name("text", text),)
        self._continuations = None if words is None else word_finder(words)
        super().__init__(tokenizer)
        if words is not None and self._encoder.tokenizer.backend is None:
            raise LazyDataError("words= needs character offsets, which this tokenizer lacks; use a fast tokenizer")
        self._template = single_template(self._vocabulary)
        max_length = whole_number("max_length", max_length, self._template.size + 1)
        self._room = self._cuts_rows_at = max_length - self._template.size
        views, pack = whole_number("views", views), switch("pack", pack)
        self._set_masking(max_length, mask, whole_word, padding, views=views, isolate=pack)
        named = "callable" if callable(words) else words
        self._options |= {"views": self.layout.views, "words": named, "text": text, "padding": padding}
        if pack:
            self._options["pack"] = True
            packer = partial(packed_sequences, length=max_length)
            self._joining = Packed(packer, _GROUP_INSTANCES, _GROUP_SEQUENCES * max_length)

    def _division(self) -> dict[str, Any]:
        return {name: value for name, value in super()._division().items() if name != "pack"}

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        ids, bounds, continuing = self._tokenize(rows)
        count_rows(rows, self.columns[0], bounds, counts)
        traits = self._vocabulary.word_traits(ids, bounds)
        traits[continuing] &= ~np.uint8(WORD_START)
        spans = cut_at_words(traits, bounds, self._room)
        columns = frame(self._template, ids, traits, spans, self._vocabulary.id_type)
        return pa.record_batch(columns), np.searchsorted(bounds, spans[:, 0], "right") - 1

    def _in_order(self, order: Order) -> "MLM":
        if order.knows_more_scripts:
            return self
        earlier = copy.copy(self)
        earlier._vocabulary = self._vocabulary.of_earlier_orders
        return earlier

    def _tokenize(self, rows: pa.RecordBatch) -> tuple[NDArray[np.int32], Offsets, NDArray[np.int64]]:
        """Return the ids, the rows' bounds, and the places that continue a word although their tokens do not say so."""
        name = self.columns[0]
        if self._continuations is None:
            return marked_ids_of(rows, name, self._encoder, self._vocabulary.size)
        if holds_ids(rows.column(name)):
            raise LazyDataError(
                f"words= needs text, but column {name!r} holds ids; leave it out, and mark words when exporting the ids"
            )
        texts = text_column(rows, name)
        tokens = self._encoder.tokenize(texts, spans=True)
        return tokens.ids, tokens.bounds, np.flatnonzero(self._continuations(texts, tokens))


def single_template(vocabulary: Vocabulary) -> Template:
    """Return the tokenizer's template for one text, or BERT's if it has those tokens but none, as after training."""
    cls_id, sep_id = vocabulary.cls_id, vocabulary.sep_id
    if vocabulary.single.size or cls_id is None or sep_id is None:
        return vocabulary.single
    return Template(((cls_id,), (sep_id,)), ((0,), (0,)), (0,))


@kernel
def cut_at_words(traits: NDArray[np.uint8], bounds: Offsets, room: int) -> Offsets:
    """Return ascending (start, stop) pairs that cover every text. Only a word longer than `room` is cut inside."""
    # Any two neighbouring spans of a text hold more than `room` tokens.
    spans = np.empty((2 * len(traits) // room + len(bounds), 2), np.int64)
    count = 0
    for row in range(len(bounds) - 1):
        start, end = bounds[row], bounds[row + 1]
        while start < end:
            stop = min(start + room, end)
            while start < stop < end and not traits[stop] & WORD_START:
                stop -= 1
            if stop == start:
                stop += room
            spans[count, 0], spans[count, 1] = start, stop
            count += 1
            start = stop
    return spans[:count]
