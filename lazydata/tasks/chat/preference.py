"""Pairs of a chosen and a rejected answer, as DPO and its relatives take them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import list_array
from lazydata.base.errors import LazyDataError
from lazydata.base.rng import Keys
from lazydata.tasks.chat.audit import Audit, is_empty
from lazydata.tasks.chat.fields import LABELS, is_trained
from lazydata.tasks.chat.shapes import OTHER_QUESTION, Continuation, Conversation, Message, Row, pair_of
from lazydata.tasks.chat.templated import Example, TemplatedTask, Text, one_of, shared_length
from lazydata.tasks.layout import IDS, PAIR_LENGTHS, Layout, padded_length

_ASKER, _ANSWERER = re.compile(r"\s*(Human:|User:)"), "\nAssistant:"  # As in the transcripts of HH-RLHF.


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
        row_texts, indices = self._texts_of_rows(rows, counts)
        ids, bounds, _ = self._tokenize(row_texts, indices)
        texts = np.split(ids, bounds[1:-1])
        parents, lengths = [], []
        pairs = [ids[:0]]  # The empty array sets the type where no row is kept.
        for number, row in enumerate(indices):
            prompt, *answers = texts[3 * number : 3 * number + 3]
            given = min(shared_length(prompt, answer) for answer in answers)
            beyond = sum(max(len(answer) - self._length, 0) for answer in answers)
            counts["tokens"] += sum(map(len, answers))
            if beyond and self._options["long_rows"] == "drop":
                counts["dropped.long_rows"] += 1
            elif max(given, 1) >= min(self._length, *map(len, answers)):
                counts["dropped.unlabelled_rows"] += 1
            else:
                counts.update({"dropped.end_of_long_rows": bool(beyond), "dropped.long_row_tokens": beyond})
                cut = [answer[: self._length] for answer in answers]
                pairs += cut
                lengths.append([given, *map(len, cut)])
                parents.append(row)
        prompts, chosen, rejected = np.array(lengths, np.int32).reshape(-1, 3).T.copy()
        joined = list_array(np.concatenate(pairs), np.append(0, np.cumsum(chosen + rejected, dtype=np.int64)))
        columns = {IDS: joined, **dict(zip(PAIR_LENGTHS, (prompts, chosen), strict=True))}
        return pa.record_batch(columns), np.array(parents, np.int64)

    def _examples(self, row: Row, audit: Audit) -> list[Example]:
        for name in LABELS:  # The names of the two columns say which answer is wanted.
            row.pop(name, None)
        if isinstance(chosen := row.get("chosen"), str) and "rejected" in row:
            asker, rejected = _ASKER.match(chosen), row["rejected"]
            if self._is_blank(chosen.rpartition(_ANSWERER)[2] if asker else chosen):
                audit.leave_out("empty_answer_rows")
            if asker and isinstance(rejected, str) and _differ_in_a_question(chosen, rejected, asker[1]):
                audit.refuse(OTHER_QUESTION)
        return pair_of(row, has_calls=self._template.has_calls, is_strict=self._is_strict)

    def _texts(self, examples: list[Example], variables: dict[str, Any], audit: Audit) -> list[Text]:
        """Return the prompt, and the prompt with each answer."""
        if isinstance(chosen := examples[0], Continuation):
            plain = (self._plain_text(example) for example in examples if isinstance(example, Continuation))
            return [Text(chosen.prompt, [], is_plain=True), *plain]
        texts = [self._template.render(chosen.messages[: chosen.given], variables, prompts=True)]
        for messages, given in (example for example in examples if isinstance(example, Conversation)):
            text = self._render(messages, variables, audit)
            unrendered = self._finder.unrendered(messages, variables, text)
            answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
            completion = [messages[turn] for turn in answers if turn >= given]
            if messages is chosen.messages:  # The prompt is counted once.
                self._check_prompt(unrendered, variables, text, audit)
                if all(is_empty(answer, text) for answer in completion):
                    audit.leave_out("empty_answer_rows")
                self._check_unmarked(completion, audit)
            else:
                audit.check_roles([role for role in unrendered if role not in ("system", "developer")])
                answers = [turn for turn in answers if turn >= given]
            audit.check_reasoning(messages, dict.fromkeys(answers, text))
            texts.append(text + self._missing_ending(messages, text, audit))
        return [Text(text, []) for text in texts]

    def _check_unmarked(self, chosen: list[Message], audit: Audit) -> None:
        """Refuse a mark against a chosen answer. On a rejected one it only says so again."""
        try:
            if not all(map(is_trained, chosen)):
                raise LazyDataError(
                    "a message of 'chosen' is marked as not to be trained on, but a pair's answers count as a whole; "
                    "move it to the prompt, or remove the mark, with .map"
                )
        except LazyDataError as error:
            audit.refuse(str(error))


def _differ_in_a_question(chosen: str, rejected: str, asker: str) -> bool:
    """Tell whether two transcripts, in which `asker` begins each question, first differ in one that both answer."""
    stretches = zip(chosen.split(_ANSWERER)[:-1], rejected.split(_ANSWERER)[:-1], strict=False)
    for number, (first, second) in enumerate(stretches):  # All but the first hold an answer and the next question.
        if first.strip() != second.strip():
            return number == 0 or first.partition(f"\n{asker}")[0] == second.partition(f"\n{asker}")[0]
    return False
