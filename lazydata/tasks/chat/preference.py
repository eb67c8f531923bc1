"""Pairs of a chosen and a rejected answer, as DPO and its relatives take them."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import list_array
from lazydata.rng import Keys
from lazydata.tasks.chat.shapes import Continuation, Conversation, Row, pair_of
from lazydata.tasks.chat.templated import TemplatedTask, Text, one_of, shared_length
from lazydata.tasks.layout import IDS, PAIR_LENGTHS, Layout, padded_length


class Preference(TemplatedTask):
    """TRL's DPO batch: `input_ids`, `attention_mask` and `completion_mask`, with all chosen rows, then all rejected.

    Rows hold `chosen` and `rejected` as text or messages, with a `prompt`, `instruction`, `question`, `input` or
    `conversations` before them, or else with the prompt as their common start. A completion begins at the first id
    that the prompt lacks. The options are those of `Chat`. A row whose prompt leaves no room for an answer is
    dropped.
    """

    _name = "preference"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 2048,
        long_rows: str = "cut",
        padding: str = "longest",
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        date: str | None = None,
        control_tokens: str | None = None,
    ) -> None:
        one_of("long_rows", long_rows, "cut", "drop")
        super().__init__(tokenizer, max_length, template, variables, date, control_tokens)
        self._options["long_rows"] = long_rows
        self.layout = Layout(
            pad_id=self._vocabulary.filler_id, length=padded_length(padding, self._length), paired=True
        )

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        ids, bounds, _ = self._tokenized(self._of_each_row(rows, counts, partial(self._texts, counts)))
        texts, parents, pairs, lengths = np.split(ids, bounds[1:-1]), [], [ids[:0]], []
        for row in range(len(rows)):
            prompt, *answers = texts[3 * row : 3 * row + 3]
            given = min(shared_length(prompt, own) for own in answers)
            beyond = sum(max(len(own) - self._length, 0) for own in answers)
            counts["tokens"] += sum(map(len, answers))
            if beyond and self._options["long_rows"] == "drop":
                counts["dropped.long_rows"] += 1
            elif max(given, 1) >= min(self._length, *map(len, answers)):
                counts["dropped.unlabelled_rows"] += 1
            else:
                counts.update({"dropped.end_of_long_rows": bool(beyond), "dropped.long_row_tokens": beyond})
                pairs += (cut := [own[: self._length] for own in answers])
                lengths.append([given, *map(len, cut)])
                parents.append(row)
        prompts, chosen, rejected = np.array(lengths, np.int32).reshape(-1, 3).T.copy()
        joined = list_array(np.concatenate(pairs), np.append(0, np.cumsum(chosen + rejected, dtype=np.int64)))
        columns = {IDS: joined, **dict(zip(PAIR_LENGTHS, (prompts, chosen), strict=True))}
        return pa.record_batch(columns), np.array(parents, np.int64)

    def _texts(self, counts: Counter[str], row: Row) -> list[Text]:
        """The prompt, and the prompt with each answer."""
        pair = pair_of(row, has_calls=self._template.has_calls)
        if isinstance(first := pair[0], Continuation):
            plain = (self._plain_text(own) for own in pair if isinstance(own, Continuation))
            return [Text(first.prompt, [], is_plain=True), *plain]
        variables = self._variables(row, counts)
        texts = [self._template.render(first.messages[: first.given], variables, prompts=True)]
        for messages in (own.messages for own in pair if isinstance(own, Conversation)):
            texts.append(self._rendered(messages, variables))
            self._finder.check_answers(messages, variables, texts[-1])
        return [Text(text, []) for text in texts]
