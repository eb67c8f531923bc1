"""Extractive question answering: a question beside each window of its context."""

import copy
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array
from lazydata.base.errors import LazyDataError, RowError, whole_number
from lazydata.base.rng import Keys
from lazydata.order.versions import Order
from lazydata.tasks.layout import Layout, Padding, padded_length
from lazydata.tasks.parts.answers import AMBIGUOUS, MISSING, REPAIRED, TOKENLESS, first_answers, locate_answers
from lazydata.tasks.parts.framing import frame, pair_template, takes_types
from lazydata.tasks.parts.windows import max_context_flags, plan_windows, ranks_within
from lazydata.tasks.task import text_column
from lazydata.tasks.tokenizing import TokenizingTask, column_name
from lazydata.text.encoder import Tokens
from lazydata.text.vocabulary import Template, Vocabulary

_XLNET_PAD_TYPE = 3
_TOKEN_COLUMNS = {"offset_starts": -1, "offset_ends": -1, "max_context": 0, "paragraph_mask": 0}  # With their fillers.


class _Windows(NamedTuple):
    """The windows over some contexts. Each field has a value for each window."""

    rows: Offsets
    starts: Offsets  # In the tokens of the row's context.
    stops: Offsets
    firsts: Offsets  # The window's first token among those of all contexts.
    shifts: Offsets  # Where that token lands in the instance.
    class_indices: Offsets


class QA(TokenizingTask):
    """Windows over SQuAD-style rows: `question`, `context` and `answers` ({"text": [...], "answer_start": [...]}).

    Batches have `input_ids`, `attention_mask`, `token_type_ids` if the tokenizer gives them to its model, and the
    inclusive `start_positions` and `end_positions` of the first answer. Both point at the class token in a window
    that lacks the whole answer. Windows start `step` tokens apart (128 by default) or else share `overlap` tokens.
    An answer that is not at its `answer_start` is repaired if the context has it once; otherwise the row is dropped.
    An answer that those windows only split gets one of its own, and its row is dropped if it is too long for that.

    `order="xlnet"` puts the context first and the class token last. `features` adds `paragraph_mask`, `class_index`
    and `is_impossible`. With `evaluation` no row is dropped, and `offset_starts`, `offset_ends`, `max_context`,
    `class_index` and the rows' `id`, `context` and `answers` replace the labels. The last four options name columns.
    """

    _name = "qa"
    _holds_answers = True  # Orders 1 and 2 let windows split an answer.

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 384,
        step: int | None = None,
        overlap: int | None = None,
        max_question: int | None = 64,
        order: str = "bert",
        features: bool = False,
        evaluation: bool = False,
        token_type_ids: bool | None = None,
        padding: str = "max_length",
        id: str = "id",
        question: str = "question",
        context: str = "context",
        answers: str | None = "answers",
    ) -> None:
        names = {"id": id, "question": question, "context": context, "answers": answers}
        for option, name in names.items():
            if not (option == "answers" and name is None and evaluation):
                column_name(option, name)
        labels = () if answers is None else (answers,)
        self.columns = (question, context) if evaluation else (question, context, *labels)
        self.keep = (id, context, *labels) if evaluation else ()
        self._features, self._evaluation, self._context_first = features, evaluation, order == "xlnet"

        super().__init__(tokenizer)
        if self._encoder.tokenizer.backend is None:
            raise LazyDataError("a tokenizer written in Python gives no character offsets; use a fast tokenizer")
        vocabulary = self._vocabulary
        self._template = _template(vocabulary, order)

        max_length = whole_number("max_length", max_length, self._template.size + 2)
        self._room = max_length - self._template.size
        if step is not None and overlap is not None:
            raise LazyDataError("step and overlap both say where the next window starts; pass only one")
        self._overlap = None if overlap is None else whole_number("overlap", overlap, 0)
        self._step = whole_number("step", 128 if step is None else step)
        self._max_question = None if max_question is None else whole_number("max_question", max_question)
        if self._room - (self._max_question or 1) <= (self._overlap or 0):
            raise LazyDataError(self._no_room_message(self._max_question or 1))

        if token_type_ids is None:
            token_type_ids = self._context_first or takes_types(self._encoder.tokenizer.settings, self._template)
        length = padded_length(padding, max_length)
        self.layout = Layout(
            pad_id=vocabulary.filler_id,
            pad_type=_XLNET_PAD_TYPE if self._context_first else 0,
            length=length,
            token_type_ids=token_type_ids,
            others=tuple(Padding(column=name, value=value, length=length) for name, value in _TOKEN_COLUMNS.items()),
        )
        self._options = {
            "max_length": max_length,
            "step": self._step if overlap is None else None,
            "overlap": self._overlap,
            "max_question": self._max_question,
            "order": order,
            "features": features,
            "evaluation": evaluation,
            "token_type_ids": token_type_ids,
            "padding": padding,
            **names,
        }

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        questions = self._encoder.tokenize(pc.utf8_ltrim_whitespace(text_column(rows, self.columns[0])))
        texts, context_of, contexts = self._tokenize_contexts(text_column(rows, self.columns[1]))
        ids = np.concatenate([contexts.ids, questions.ids])
        traits = self._vocabulary.token_traits(ids)
        question_lengths, lengths = np.diff(questions.bounds), np.diff(contexts.bounds)[context_of]
        counts["tokens"] += len(questions.ids) + int(lengths.sum())

        kept, answer_spans = np.arange(len(rows)), None
        if not self._evaluation:
            answers = first_answers(rows, self.columns[2])
            outcomes, firsts, lasts = locate_answers(*answers, texts, context_of, contexts, traits)
            kept = _labelled_rows(question_lengths, lengths, outcomes, counts)
            answer_spans = np.stack([firsts, lasts]) if self._holds_answers else None
        sizes = np.minimum(question_lengths, self._max_question) if self._max_question else question_lengths
        if answer_spans is not None:
            is_too_long = (firsts >= 0) & (lasts - firsts >= self._room - sizes)
            if len(long := kept[is_too_long[kept]]):
                counts["dropped.long_answer_rows"] += len(long)
                kept = np.setdiff1d(kept, long)
        if cut := int((question_lengths - sizes)[kept].sum()):
            counts["dropped.long_question_tokens"] += cut

        windows = self._plan_windows(kept, sizes, lengths, contexts.bounds[context_of], answer_spans)
        question_firsts = len(contexts.ids) + questions.bounds[windows.rows]
        question = [question_firsts, question_firsts + sizes[windows.rows]]
        window = [windows.firsts, windows.firsts + windows.stops - windows.starts]
        spans = np.stack(window + question if self._context_first else question + window, axis=1)
        columns = frame(self._template, ids, traits, spans, self._vocabulary.id_type)
        if not self._evaluation:
            columns |= self._labels(windows, firsts[windows.rows], lasts[windows.rows])
        if self._evaluation or self._features:
            columns |= self._token_columns(windows, contexts, columns["input_ids"].offsets.to_numpy())
            columns["class_index"] = pa.array(windows.class_indices, pa.int32())
        return pa.record_batch(columns), windows.rows

    def _in_order(self, order: Order) -> "QA":
        if order.accounts_for_rows:
            return self
        earlier = copy.copy(self)
        earlier._holds_answers = False
        return earlier

    def _tokenize_contexts(self, column: pa.Array) -> tuple[pa.Array, Offsets, Tokens]:
        """Return the distinct contexts, the index among them of each row's context, and their tokens."""
        distinct = column.fill_null("").dictionary_encode()
        context_of = distinct.indices.to_numpy().astype(np.int64)
        try:
            return distinct.dictionary, context_of, self._encoder.tokenize(distinct.dictionary, spans=True)
        except RowError as error:
            error.index = int(np.argmax(context_of == error.index))
            raise

    def _plan_windows(
        self,
        kept: Offsets,
        question_sizes: Offsets,
        lengths: Offsets,
        context_firsts: Offsets,
        answer_spans: Offsets | None,
    ) -> _Windows:
        """Return the windows over the contexts of the rows `kept`.

        `answer_spans` has the first and the last token of each row's answer, if some window must hold all of it.
        """
        capacities = self._room - question_sizes[kept]
        steps = np.full(len(kept), self._step) if self._overlap is None else capacities - self._overlap
        stuck = kept[(lengths[kept] > capacities) & (np.minimum(steps, capacities) < 1)]
        if len(stuck):
            raise RowError(self._no_room_message(question_sizes[stuck[0]]), int(stuck[0]))
        owners, starts, stops = plan_windows(lengths[kept], capacities, steps)
        if answer_spans is not None:
            owners, starts, stops = _with_answer_windows(
                (owners, starts, stops), answer_spans[:, kept], lengths[kept], capacities
            )
        rows = kept[owners]

        before, between, after = self._template.ids
        question_lengths = question_sizes[rows]
        shifts = (
            np.full(len(rows), len(before)) if self._context_first else len(before) + question_lengths + len(between)
        )
        class_indices = np.zeros(len(rows), np.int64)
        if self._vocabulary.cls_id in after and self._vocabulary.cls_id not in before:
            class_indices += (
                question_lengths + stops - starts + len(before + between) + after.index(self._vocabulary.cls_id)
            )
        return _Windows(rows, starts, stops, context_firsts[rows] + starts, shifts, class_indices)

    def _labels(self, windows: _Windows, firsts: Offsets, lasts: Offsets) -> dict[str, pa.Array]:
        """Return the label columns, given the first and the last token of the answer for each window."""
        inside = (firsts >= windows.starts) & (lasts < windows.stops)
        columns = {
            name: pa.array(np.where(inside, token - windows.starts + windows.shifts, windows.class_indices), pa.int32())
            for name, token in (("start_positions", firsts), ("end_positions", lasts))
        }
        return {**columns, "is_impossible": pa.array(~inside)} if self._features else columns

    def _token_columns(self, windows: _Windows, contexts: Tokens, offsets: Offsets) -> dict[str, pa.Array]:
        """Return the columns with a value for each token that `features` and `evaluation` add."""
        sizes = windows.stops - windows.starts
        ranks = ranks_within(sizes)
        places = np.repeat(offsets[:-1] + windows.shifts, sizes) + ranks
        on_context = {"paragraph_mask": np.ones(1, np.int8)} if self._features else {}
        if self._evaluation:
            tokens = np.repeat(windows.firsts, sizes) + ranks
            on_context["offset_starts"], on_context["offset_ends"] = contexts.starts[tokens], contexts.ends[tokens]
            on_context["max_context"] = max_context_flags(windows.starts, windows.stops)
        columns = {}
        for name, values in on_context.items():
            column = np.full(offsets[-1], _TOKEN_COLUMNS[name], values.dtype)
            column[places] = values
            if name == "paragraph_mask":
                column[(offsets[:-1] + windows.class_indices)[np.diff(offsets) > 0]] = 1
            columns[name] = list_array(column, offsets)
        return columns

    def _no_room_message(self, question_size: int) -> str:
        problem = f"max_length={self._room + self._template.size} leaves no room for the context"
        if self._overlap:
            return (
                f"{problem} beside a question of {question_size} tokens and overlap={self._overlap}; "
                "raise max_length, or lower overlap or max_question"
            )
        return f"{problem} beside a question of {question_size} tokens; raise max_length or lower max_question"


def _labelled_rows(question_lengths: Offsets, lengths: Offsets, outcomes: Offsets, counts: Counter[str]) -> Offsets:
    """Return the indices of the rows to train on, and count every other row under its first fault."""
    kept = np.ones(len(outcomes), bool)
    faults = {
        "blank_context": lengths == 0,
        "blank_question": question_lengths == 0,
        "missing_answer": outcomes == MISSING,
        "ambiguous_answer": outcomes == AMBIGUOUS,
        "tokenless_answer": outcomes == TOKENLESS,
    }
    for reason, faulty in faults.items():
        if count := int((faulty & kept).sum()):
            counts[f"dropped.{reason}_rows"] += count
            kept &= ~faulty
    if repaired := int((outcomes[kept] == REPAIRED).sum()):
        counts["repaired.answers"] += repaired
    return np.flatnonzero(kept)


def _with_answer_windows(
    planned: tuple[Offsets, Offsets, Offsets], answers: Offsets, lengths: Offsets, capacities: Offsets
) -> tuple[Offsets, Offsets, Offsets]:
    """Add a window around each answer that `planned` only splits, since its row would pass for unanswerable.

    `planned` has each window's row, start and stop, and `answers` each row's first and last token, or -1.
    """
    (owners, starts, stops), (firsts, lasts) = planned, answers
    is_split = firsts >= 0
    is_split[owners[(firsts[owners] >= starts) & (lasts[owners] < stops)]] = False
    split = np.flatnonzero(is_split)
    added = np.clip((firsts + lasts + 1 - capacities) // 2, 0, lengths - capacities)[split]
    places = owners.searchsorted(split, "right")
    return (
        np.insert(owners, places, split),
        np.insert(starts, places, added),
        np.insert(stops, places, added + capacities[split]),
    )


def _template(vocabulary: Vocabulary, order: str) -> Template:
    """Return the template that puts the question and the context in the `order` of BERT or of XLNet."""
    if order == "bert":
        return pair_template(vocabulary)
    if order != "xlnet":
        raise LazyDataError(f'order={order!r} is not known; pass "bert" or "xlnet"')
    cls_id, sep_id = vocabulary.cls_id, vocabulary.sep_id
    if cls_id is None or sep_id is None:
        raise LazyDataError('order="xlnet" needs a class and a separator token; add them to the tokenizer')
    return Template(((), (sep_id,), (sep_id, cls_id)), ((), (0,), (1, 2)), (0, 1))
