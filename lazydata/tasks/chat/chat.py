"""Supervised fine-tuning on conversations."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import list_array
from lazydata.base.errors import LazyDataError, switch
from lazydata.base.rng import Keys
from lazydata.tasks.chat.audit import Audit, is_empty
from lazydata.tasks.chat.fields import WEIGHTS, is_trained, texts_in
from lazydata.tasks.chat.shapes import Continuation, Conversation, Message, Row, example_of
from lazydata.tasks.chat.templated import MUTED, Example, TemplatedTask, Text, one_of
from lazydata.tasks.chat.turns import Span
from lazydata.tasks.joining import Packed
from lazydata.tasks.layout import IDS, Layout, padded_length
from lazydata.tasks.masking import IGNORED
from lazydata.tasks.packing import PACK_GROUP, packed_sequences


class Chat(TemplatedTask):
    """Conversations with the ids of `apply_chat_template`, and labels on what the assistant writes.

    Rows hold `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and `output`, or `prompt` and `completion`.
    Batches have `input_ids`, `attention_mask` and `labels`; packed ones have the keys of `Causal(isolate=True)`.

    Args:
        loss: "assistant" trains on each of its turns with the token that ends it, "last" on its last turn, and "all" on
            every token.
        pack: Whether whole conversations share a sequence, without attending to each other.
        shift: Whether each label is the next token, for a loop that computes the loss itself.
        long_rows: "cut" keeps the first `max_length` tokens of a longer row, and "drop" leaves it out.
        padding: "longest" or "max_length". Packed sequences always have `max_length`.
        template: Jinja text to use in place of the tokenizer's template, or the name of one of its several.
        variables: Further values for the template, such as `{"enable_thinking": False}`.
        date: What the template's clock shows, such as "2026-01-31". By default, the day on which the run began.
        control_tokens: By default a control token that a message spells stays text, except for tags such as the
            assistant's `<think>`. "text" keeps those as text too, and "tokens" keeps none.
    """

    _name = "chat"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 2048,
        loss: str = "assistant",
        pack: bool = False,
        shift: bool = False,
        long_rows: str = "cut",
        padding: str = "longest",
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        date: str | None = None,
        control_tokens: str | None = None,
    ) -> None:
        options = {"loss": one_of("loss", loss, "assistant", "last", "all"), "pack": switch("pack", pack)}
        options["long_rows"] = one_of("long_rows", long_rows, "cut", "drop")
        super().__init__(tokenizer, max_length, template, variables, date, control_tokens)
        self._options |= options | ({"shift": True} if switch("shift", shift) else {})
        if pack:
            self._joining = Packed(partial(packed_sequences, length=self._length), PACK_GROUP)
        length = padded_length(padding, self._length)
        self.layout = Layout(
            pad_id=self._vocabulary.filler_id,
            length=self._length if pack else length,
            attention_mask=not pack,
            isolate=pack,
            shifted=shift,
        )

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        texts, indices = self._texts_of_rows(rows, counts)
        ids, bounds, uses = self._tokenize(texts, indices)
        lengths, owners = np.diff(bounds), np.repeat(np.arange(len(texts)), np.diff(bounds))
        positions = np.arange(len(ids)) - bounds[owners]
        fits, is_long = positions < self._length, lengths > self._length
        is_refused = is_long & (self._options["long_rows"] == "drop")
        in_loss = (uses > 0) | (self._options["loss"] == "all")
        is_target = fits & (positions > 0)  # Nothing predicts a first token.
        trained = in_loss & (uses != MUTED)
        is_labelled = np.bincount(owners[trained & is_target], minlength=len(texts)) > 0
        if not self._is_strict:  # A stored run keeps each of its rows, and a row needs a label.
            trained |= in_loss & ~is_labelled[owners]
            is_labelled = np.bincount(owners[trained & is_target], minlength=len(texts)) > 0
        is_kept = is_labelled & ~is_refused
        counts["tokens"] += len(ids)
        counts["dropped.long_rows"] += int(is_refused.sum())
        counts["dropped.unlabelled_rows"] += int((~is_labelled & ~is_refused).sum())
        counts["dropped.end_of_long_rows"] += int((is_long & is_kept).sum())
        counts["dropped.long_row_tokens"] += int((lengths - self._length)[is_long & is_kept].sum())
        taken, offsets = fits & is_kept[owners], np.append(0, np.cumsum(np.minimum(lengths, self._length)[is_kept]))
        labels = np.where(trained[taken], ids[taken].astype(np.int32), np.int32(IGNORED))
        columns = {IDS: list_array(ids[taken], offsets), "labels": list_array(labels, offsets)}
        return pa.record_batch(columns), np.array(indices, np.int64)[is_kept]

    def _examples(self, row: Row, audit: Audit) -> list[Example]:
        return [example_of(row, has_calls=self._template.has_calls, is_strict=self._is_strict)]

    def _texts(self, examples: list[Example], variables: dict[str, Any], audit: Audit) -> list[Text]:
        [example] = examples
        if isinstance(example, Continuation):
            if self._is_blank(example.completion):
                audit.leave_out("empty_answer_rows")
            return [self._plain_text(example)]
        messages, is_all = example.messages, self._options["loss"] == "all"
        text = self._render(messages, variables, audit)
        if is_all:
            unrendered = self._finder.unrendered(messages, variables, text)
            written = {turn: text for turn, message in enumerate(messages) if message["role"] == "assistant"}
        else:
            spans, unrendered = self._finder.find(messages, variables, text)
            written = {turn: text[start:end] for turn, (start, end) in spans.items()}
        self._check_prompt(unrendered, variables, text, audit)
        audit.check_reasoning(messages, written)
        turns = self._turns_in_loss(example, list(written))
        muted = self._muted_turns(messages, turns, written, audit)
        ending = self._missing_ending(messages, text, audit)
        if is_all:
            turns = muted  # Every token is trained on, so only the exceptions need spans.
            spans = self._spans_of_messages(messages, variables, text, audit) if muted else {}
        if ending and (last := len(messages) - 1) in spans:
            spans[last] = spans[last][0], len(text) + len(ending)
        spans_in_loss = [spans[turn] for turn in turns if turn in spans]
        muted_spans = [spans[turn] for turn in muted if turn in spans]
        return [Text(text + ending, spans_in_loss, muted_spans)]

    def _turns_in_loss(self, example: Conversation, answers: list[int]) -> list[int]:
        """Return the indices of the messages that `loss` covers."""
        if self._options["loss"] == "all":
            return list(range(len(example.messages)))
        turns = [turn for turn in answers if turn >= example.given]
        turns = turns[-1:] if self._options["loss"] == "last" else turns
        return turns if self._is_strict else [turn for turn in turns if is_trained(example.messages[turn], WEIGHTS)]

    def _muted_turns(
        self, messages: list[Message], turns: list[int], written: dict[int, str], audit: Audit
    ) -> list[int]:
        """Return those of `turns` that are marked as mere context, or are answers without any text."""
        marked, empty = [], []
        for turn in turns:
            try:
                if not is_trained(messages[turn]):
                    marked.append(turn)
                elif turn in written and is_empty(messages[turn], written[turn]):
                    empty.append(turn)
            except LazyDataError as error:
                audit.refuse(str(error))
        if empty and written.keys() & turns <= {*marked, *empty}:
            audit.leave_out("empty_answer_rows")
        elif empty:
            audit.counts["dropped.empty_answer_texts"] += len(empty)
        return sorted(marked + empty)

    def _spans_of_messages(
        self, messages: list[Message], variables: dict[str, Any], text: str, audit: Audit
    ) -> dict[int, Span]:
        """Return the characters of messages of any role. Only the assistant's include the token that ends them."""
        try:
            answers = self._finder.find(messages, variables, text).spans
        except LazyDataError as error:
            audit.refuse(
                f"a message is not to be trained on, but {str(error).partition(';')[0]}; pass another template="
            )
            return {}
        spans, done = {}, 0
        for turn, message in enumerate(messages):
            pieces = list(texts_in(message.get("content")))
            if turn in answers:
                spans[turn] = answers[turn]
            elif pieces:
                limit = min((start for later, (start, _) in answers.items() if later > turn), default=len(text))
                if (start := text.find(pieces[0], done, limit)) >= 0:
                    spans[turn] = start, min(limit, max(start, text.find(pieces[-1], start)) + len(pieces[-1]))
            done = spans[turn][1] if turn in spans else done
        return spans
