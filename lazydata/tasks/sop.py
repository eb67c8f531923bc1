"""Sentence-order prediction with masking, the pretraining task of ALBERT."""

import copy
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import utf8
from lazydata.base.errors import whole_number
from lazydata.base.rng import Keys
from lazydata.order.versions import Order
from lazydata.tasks.parts import pairs
from lazydata.tasks.parts.framing import frame, pair_template
from lazydata.tasks.task import text_column
from lazydata.tasks.tokenizing import TokenizingTask, column_name
from lazydata.text.encoder import Tokens
from lazydata.text.sentences import Sentences, splitter


class SOP(TokenizingTask):
    """Pairs of adjacent stretches of whole sentences, swapped half the time (`sentence_order_label` 1).

    Batches have `input_ids`, `token_type_ids`, `attention_mask`, `labels` and `sentence_order_label`; with `mask=0`,
    `special_tokens_mask` replaces `labels`. What does not fit in `max_length` starts the next pair, and a sentence
    that fits with no neighbour is cut at a word. `sentences` is "auto", "bnlp" or a function from a text to its
    sentences, `text` names the column, and `padding` is "max_length" or "longest".
    """

    _name = "sop"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 512,
        mask: float = 0.15,
        whole_word: bool = True,
        sentences: str | Sentences = "auto",
        text: str = "text",
        padding: str = "max_length",
    ) -> None:
        self.columns = (column_name("text", text),)
        self._sentences, self._sentence_ends = sentences, splitter(sentences)
        super().__init__(tokenizer)
        self._template = pair_template(self._vocabulary)
        max_length = whole_number("max_length", max_length, self._template.size + 2)
        self._room = self._cuts_rows_at = max_length - self._template.size
        self._set_masking(max_length, mask, whole_word, padding, token_type_ids=True)
        named = "callable" if callable(sentences) else sentences
        self._options |= {"sentences": named, "text": text, "padding": padding}

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        texts = text_column(rows, self.columns[0])
        keys = np.array(keys, np.uint64)
        tokens, vocabulary = self._tokenize(texts, keys), self._vocabulary
        traits = vocabulary.word_traits(tokens.ids, tokens.bounds)
        plan, lost = pairs.plan_pairs(
            tokens.ids, traits, tokens.bounds, tokens.marks, keys, self._room, vocabulary.split_closers
        )
        counts["tokens"] += len(tokens.ids)
        dropped = {
            "dropped.null_rows": texts.null_count,
            "dropped.blank_rows": lost[pairs.EMPTY_ROWS] - texts.null_count,
            "dropped.trailing_space_tokens": lost[pairs.SPACE_TOKENS],
            "dropped.unpaired_tokens": lost[pairs.UNPAIRED_TOKENS],
            "dropped.final_punctuation_tokens": lost[pairs.CLOSING_TOKENS],
        }
        counts.update({reason: int(count) for reason, count in dropped.items() if count})
        columns = frame(self._template, tokens.ids, traits, plan[:, pairs.FIRST_START :], vocabulary.id_type)
        columns["sentence_order_label"] = pa.array(plan[:, pairs.SWAPPED].astype(np.int8))
        return pa.record_batch(columns), plan[:, pairs.ROW].copy()

    def _in_order(self, order: Order) -> "SOP":
        if order.knows_more_scripts:
            return self
        earlier = copy.copy(self)
        earlier._vocabulary = self._vocabulary.of_earlier_orders
        earlier._sentence_ends = splitter(self._sentences, stand_ins=False)
        return earlier

    def _tokenize(self, texts: pa.Array, keys: Keys) -> Tokens:
        """Return the tokens of the texts, with a mark at the end of each sentence."""
        if not self._vocabulary.keeps_spacing:
            return self._encoder.tokenize(texts, marks=self._sentence_ends(texts))
        # With this tokenizer a document's first sentence would stand out as the one with no whitespace before it.
        texts = pc.utf8_ltrim_whitespace(texts)
        data, offsets = utf8(texts)
        ends = self._sentence_ends(texts)
        spacing, added = pairs.borrow_spacing(data, offsets, ends, keys)
        prefixes = pa.LargeStringArray.from_buffers(len(texts), pa.py_buffer(added), pa.py_buffer(spacing))
        texts = pc.binary_join_element_wise(prefixes, texts, pa.scalar("", pa.large_string()))
        return self._encoder.tokenize(texts, marks=ends + added[np.searchsorted(offsets, ends, "right")])
