"""Supervised fine-tuning on conversations."""

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import Offsets, list_array
from lazydata.errors import LazyDataError, switch
from lazydata.rng import Keys
from lazydata.tasks.chat.shapes import Continuation, Message, Row, example_of
from lazydata.tasks.chat.templated import TemplatedTask, Text, one_of
from lazydata.tasks.layout import IDS, Layout, padded_length
from lazydata.tasks.masking import IGNORED
from lazydata.tasks.packing import PACK_GROUP, packed_sequences

_SWITCHES = ("weight", "loss_weight", "train")


class Chat(TemplatedTask):
    """Conversations with the ids of `apply_chat_template`, and labels on what the assistant writes.

    Rows hold `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and `output`, or `prompt` and `completion`.
    Batches have `input_ids`, `attention_mask` and `labels`; packed ones have the keys of `Causal(isolate=True)`.

    Args:
        loss: "assistant" trains on each of its turns with the token that ends it, "last" on its last turn, and "all" on
            every token.
        pack: Whether whole conversations share a sequence, without attending to each other.
        long_rows: "cut" keeps the first `max_length` tokens of a longer row, and "drop" leaves it out.
        padding: "longest" or "max_length". Packed sequences always have `max_length`.
        template: Jinja text to use in place of the tokenizer's template, or the name of one of its several.
        variables: Further values for the template, such as `{"enable_thinking": False}`.
        date: What the template's clock shows, such as "2026-01-31". By default, the day on which the run began.
        control_tokens: "text" keeps a message that spells a control token from becoming one; "tokens" does not. The
            default is the tokenizer's own.
    """

    _name = "chat"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 2048,
        loss: str = "assistant",
        pack: bool = False,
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
        self._options |= options
        self._pack_group = PACK_GROUP if pack else None
        length = padded_length(padding, self._length)
        self.layout = Layout(
            pad_id=self._vocabulary.filler_id,
            length=self._length if pack else length,
            attention_mask=not pack,
            isolate=pack,
        )

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        ids, bounds, trained = self._tokenized(self._of_each_row(rows, counts, partial(self._texts, counts)))
        lengths, owners = np.diff(bounds), np.repeat(np.arange(len(rows)), np.diff(bounds))
        positions = np.arange(len(ids)) - bounds[owners]
        trained |= self._options["loss"] == "all"
        fits, is_long = positions < self._length, lengths > self._length
        is_refused = is_long & (self._options["long_rows"] == "drop")
        # Nothing predicts a first token.
        is_labelled = np.bincount(owners[trained & fits & (positions > 0)], minlength=len(rows)) > 0
        is_kept = is_labelled & ~is_refused
        counts["tokens"] += len(ids)
        counts["dropped.long_rows"] += int(is_refused.sum())
        counts["dropped.unlabelled_rows"] += int((~is_labelled & ~is_refused).sum())
        counts["dropped.end_of_long_rows"] += int((is_long & is_kept).sum())
        counts["dropped.long_row_tokens"] += int((lengths - self._length)[is_long & is_kept].sum())
        taken, offsets = fits & is_kept[owners], np.append(0, np.cumsum(np.minimum(lengths, self._length)[is_kept]))
        labels = np.where(trained[taken], ids[taken].astype(np.int32), np.int32(IGNORED))
        columns = {IDS: list_array(ids[taken], offsets), "labels": list_array(labels, offsets)}
        return pa.record_batch(columns), np.flatnonzero(is_kept)

    def _pack(self, instances: pa.RecordBatch) -> tuple[pa.RecordBatch, Offsets, Offsets]:
        return packed_sequences(instances, self._length)

    def _texts(self, counts: Counter[str], row: Row) -> list[Text]:
        example = example_of(row, has_calls=self._template.has_calls)
        if isinstance(example, Continuation):
            return [self._plain_text(example)]
        messages, variables = example.messages, self._variables(row, counts)
        text = self._rendered(messages, variables)
        if self._options["loss"] == "all":
            self._finder.check_answers(messages, variables, text)
            return [Text(text, [])]
        spans, unrendered = self._finder.find(messages, variables, text)
        for kind in unrendered:
            counts[f"dropped.unrendered_{kind}_texts"] += 1
        if lost := [turn for turn, (start, end) in spans.items() if _thought(messages[turn]) not in text[start:end]]:
            counts["dropped.unrendered_reasoning_texts"] += len(lost)
            if lost[-1] == len(messages) - 1:
                warnings.warn(
                    "the chat template leaves out the reasoning of a conversation's last answer, so the model will not "
                    "learn it; pass a template= or variables= with which it is written",
                    stacklevel=2,
                )
        turns = [turn for turn in spans if turn >= example.given]
        turns = turns[-1:] if self._options["loss"] == "last" else turns
        return [Text(text, [spans[turn] for turn in turns if _is_trained(messages[turn])])]


def _thought(message: Message) -> str:
    """The first line of its reasoning, which may also stand between tags in its content."""
    thought, content = message.get("reasoning_content", ""), message.get("content")
    if not thought and isinstance(content, str) and "</think>" in content:
        thought = content.partition("</think>")[0].rpartition("<think>")[2]
    return str(thought).strip().partition("\n")[0]


def _is_trained(message: Message) -> bool:
    """A message may say for itself that it is only context."""
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    if not parts and message.keys().isdisjoint(_SWITCHES):
        return True
    weights = {
        str(own[name]) for own in (message, *parts) if isinstance(own, dict) for name in _SWITCHES if name in own
    }
    if weights <= {"1", "1.0", "True"}:
        return True
    if weights <= {"0", "0.0", "False"} and (len(parts) < 2 or message.keys() & _SWITCHES):
        return False
    raise LazyDataError(f"a message has the weights {sorted(weights)}; give it one for the whole, of 0 or 1")
