"""What the tasks on conversations share: a template, and the way from its text to ids."""

import copy
import json
import re
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date as Date
from datetime import datetime
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.errors import LazyDataError, RowError, whole_number
from lazydata.order.chunk import Chunk
from lazydata.order.versions import Order
from lazydata.tasks.chat.audit import Audit, LeftOut
from lazydata.tasks.chat.controls import GUARD, ControlTokens
from lazydata.tasks.chat.forms import Forms
from lazydata.tasks.chat.shapes import (
    LISTS,
    Continuation,
    Conversation,
    Message,
    Row,
    has_null_answer,
    mend_columns,
    rows_of,
    variables_of,
)
from lazydata.tasks.chat.template import ChatTemplate
from lazydata.tasks.chat.turns import Span, TurnFinder
from lazydata.tasks.reading import WholeRows
from lazydata.tasks.tokenizing import TokenizingTask
from lazydata.text.encoder import Encoder

CONTROL_ROWS = "control_token_rows"
"""The count of rows in which a control token that the row spells was kept as text."""
IN_SPAN, MUTED = 1, 2
"""What `_tokenize` says of a token that overlaps a span, and of one whose span is muted."""
_CHOSEN = "control_tokens chosen"

Example = Conversation | Continuation


class Text(NamedTuple):
    """A text to tokenize, with the stretches of it that the loss is concerned with."""

    text: str
    spans: list[Span]
    """The characters of each turn that the loss is concerned with, in order."""
    muted: Sequence[Span] = ()
    """Those of the spans that are not to be trained on."""
    is_plain: bool = False
    """Whether no template made it, so that it begins as the tokenizer begins any text."""


class TemplatedTask(TokenizingTask):
    """The base of the tasks on conversations. A subclass finds the examples in a row, and makes their texts."""

    columns = ()
    _reading = WholeRows()
    _is_strict = True  # See `Order.accounts_for_rows`.
    _kept: tuple[str, ...] = ()

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        template: str | None,
        variables: Mapping[str, Any] | None,
        date: str | None,
        control_tokens: str | None,
    ) -> None:
        self._length = whole_number("max_length", max_length, 2)
        if not isinstance(template, str | None):
            raise LazyDataError(f"template={template!r:.80} is not usable; pass Jinja text")
        super().__init__(tokenizer)
        tokenizer = self._encoder.tokenizer
        self._chooses_control_tokens = control_tokens is not None
        # What orders 1 and 2 do by default. States hold this word for the default in every order.
        self._default_way = "text" if getattr(tokenizer.wrapper, "sanitize_control_tokens", False) else "tokens"
        way = self._default_way if control_tokens is None else control_tokens
        one_of("control_tokens", way, "tokens", "text")
        self._use_template(ChatTemplate(tokenizer, self._vocabulary, template, _plain_json(variables), _moment(date)))
        self._has_own_date = date is not None
        self._options = {"max_length": self._length, "control_tokens": way}

    def _use_template(self, template: ChatTemplate) -> None:
        self._template, self._finder, self._forms = template, TurnFinder(template), Forms(template)
        self._controls = ControlTokens(self._encoder, self._vocabulary, template)

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self._chooses_control_tokens else re.sub(r", control_tokens='\w+'", "", text)

    def describe(self) -> dict[str, Any]:
        clock = {"date": self._template.now.isoformat()} if self._template.reads_clock else {}
        looks_like_default = self._chooses_control_tokens and self._options["control_tokens"] == self._default_way
        choice = {_CHOSEN: True} if looks_like_default else {}
        return super().describe() | {"chat template": self._template.digest} | clock | choice

    def prepare(self) -> None:
        self._encoder.prepare()
        _ = self._template.compiled
        self._tokenize([[Text("", [])]], [0])
        self.layout.prepare(self._vocabulary.id_type)

    def _resumed(self, stored: Mapping[str, Any]) -> Self:
        """Keep the run's date, and whether it chose `control_tokens`, which earlier releases did not store."""
        task = self
        is_same_way = stored.get("control_tokens") == self._options["control_tokens"] == self._default_way
        if is_same_way and (_CHOSEN in stored) != self._chooses_control_tokens:
            task = copy.copy(task)
            task._chooses_control_tokens = _CHOSEN in stored
        if not self._has_own_date and self._template.reads_clock and isinstance(stored.get("date"), str):
            task, template = copy.copy(task), copy.copy(self._template)
            template.now = _moment(stored["date"])
            task._use_template(template)
        return task

    def _in_order(self, order: Order) -> Self:
        task = copy.copy(self)
        task._is_strict = order.accounts_for_rows
        return task

    def _build_chunk(
        self, rows: Chunk, order: Order, keep: tuple[str, ...], counts: Counter[str]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        task = self._in_order(order)  # This is always a copy.
        task._kept = keep
        return task.build(rows.data, rows.keys, counts)

    def _has_equal_epochs(self) -> bool:
        return True

    @abstractmethod
    def _examples(self, row: Row, audit: Audit) -> list[Example]:
        """Return the examples in a row, and take the columns that hold them out of it."""

    @abstractmethod
    def _texts(self, examples: list[Example], variables: dict[str, Any], audit: Audit) -> list[Text]:
        """Return the texts to tokenize for a row's examples, equally many for each row, or raise `LeftOut`."""

    def _texts_of_rows(self, rows: pa.RecordBatch, counts: Counter[str]) -> tuple[list[list[Text]], list[int]]:
        """Return the texts of each row that is not left out, and the indices of those rows."""
        texts, indices, audit = [], [], Audit(counts, self._kept, self._is_strict)
        columns = rows.schema.names
        for index, row in enumerate(rows_of(rows, self._kept)):
            try:
                if self._is_strict and has_null_answer(row, columns, is_pair=self.layout.paired):
                    audit.leave_out("empty_answer_rows")
                texts.append(self._texts_of_row(row, audit))
                indices.append(index)
            except LeftOut as reason:
                counts[f"dropped.{reason}"] += 1
            except LazyDataError as error:
                raise RowError(str(error), index) from None
        if not all(row[0].is_plain for row in texts):
            self._warn_of_other_stop()
        return texts, indices

    def _texts_of_row(self, row: Row, audit: Audit) -> list[Text]:
        if self._is_strict and (len(row) > 1 or type(row.get("messages")) is not list):
            mend_columns(row)
        has_messages = not row.keys().isdisjoint(LISTS)
        examples, variables = self._examples(row, audit), {}
        is_plain = isinstance(examples[0], Continuation)
        if self._is_strict and not is_plain:
            examples = [self._forms.fit(example) for example in examples if isinstance(example, Conversation)]
        if row:
            variables = {} if is_plain else variables_of(row)
            audit.check_marks(row)
            audit.check_last_answer(row, examples[0])
            audit.check_columns(row, examples, variables.get("tools"), has_messages)
        return self._texts(*self._with_guards(examples, variables, audit), audit)

    def _with_guards(
        self, examples: list[Example], variables: dict[str, Any], audit: Audit
    ) -> tuple[list[Example], dict[str, Any]]:
        """Return a row's examples and variables, in which the control tokens that are to stay text are guarded."""
        given, way = (examples, variables), self._options["control_tokens"]
        if (self._chooses_control_tokens and way == "tokens") or not self._spells_control_token(*given):
            return given
        guards_all = way == "text" and (self._chooses_control_tokens or not self._is_strict)
        guarded = [self._guard_example(example, guards_all) for example in examples], self._controls.guard(variables)
        if guarded != given and not (self._is_strict or guards_all):
            audit.refuse("it spells a control token, which can end a turn or open another")
            return given
        audit.counts[CONTROL_ROWS] += guarded != given
        return guarded

    def _spells_control_token(self, examples: list[Example], variables: dict[str, Any]) -> bool:
        controls = self._controls
        for example in examples:
            if controls.are_in(example) if isinstance(example, Continuation) else controls.are_in_messages(example[0]):
                return True
        return bool(variables) and controls.are_in(variables)

    def _guard_example(self, example: Example, guards_all: bool) -> Example:
        controls = self._controls
        if isinstance(example, Conversation):
            guard = controls.guard if guards_all else controls.guard_message
            return Conversation(list(map(guard, example.messages)), example.given)
        return Continuation(*map(controls.guard, example)) if guards_all else controls.guard_continuation(example)

    def _render(self, messages: list[Message], variables: dict[str, Any], audit: Audit) -> str:
        """Return the template's text for the messages, and account for the fields that it leaves out."""
        text = self._template.render(messages, variables)
        audit.check_fields(messages, text)
        return text

    def _check_prompt(self, unrendered: list[str], variables: dict[str, Any], text: str, audit: Audit) -> None:
        """Account for all that the answers may depend on."""
        audit.check_roles(unrendered)
        if variables:
            audit.check_variables(variables, text, self._template.texts[1])

    def _missing_ending(self, messages: list[Message], text: str, audit: Audit) -> str:
        """Return the token that teaches the model to stop, if the template writes none after the last answer."""
        if self._finder.last_ending != "" or messages[-1]["role"] != "assistant":
            return ""
        if not self._is_strict:
            audit.refuse("the chat template puts no token after a conversation's last answer")
            return ""
        ending = self._token_before("tool" if messages[-1].get("tool_calls") else "user")
        return "" if text.rstrip().endswith(ending) else ending

    def _token_before(self, role: str) -> str:
        """Return the token that follows an answer when a message of this role comes next, or else EOS."""
        tag = self._finder.tag_before(role)
        return self._end_token() if tag is None or self._encoder.tokenizer.id_of(tag) is None else tag

    def _warn_of_other_stop(self) -> None:
        """Name the token that ends an answer, if `generate` would not stop there by the tokenizer's EOS."""
        ending = self._finder.last_ending
        ending = self._token_before("user") if ending == "" and self._is_strict else ending
        if ending and self._vocabulary.eos_id is not None and (eos := self._end_token()) not in ending:
            stop = ending.split()[0]
            warnings.warn(
                f"the chat template ends an answer with {stop} and not with the tokenizer's EOS, {eos}, so generation "
                f"must stop at {stop}; see that its id is in the model's generation_config.eos_token_id",
                stacklevel=1,
            )

    def _end_token(self) -> str:
        return self._encoder.tokenizer.decode([self._vocabulary.end_id()])

    def _plain_text(self, example: Continuation) -> Text:
        """Return the text of an example that needs no template, ended by EOS, with its completion as the span."""
        text, end = "".join(example), self._end_token()
        text += "" if text.endswith(end) else end
        return Text(text, [(len(example.prompt), len(text))], is_plain=True)

    def _is_blank(self, answer: str) -> bool:
        return not answer.removesuffix(self._end_token()).strip()

    def _tokenize(self, rows: list[list[Text]], indices: list[int]) -> tuple[np.ndarray, Offsets, NDArray[np.int8]]:
        """Return the ids of all texts, their bounds, and 0, `IN_SPAN` or `MUTED` for each token.

        Rows have equally many texts, and `indices` has the place of each row in its batch.
        """
        texts = [text for row in rows for text in row]
        encoder = self._controls.encoder if self._is_strict else self._encoder
        if not texts:
            return np.zeros(0, self._vocabulary.id_type), np.zeros(1, np.int64), np.zeros(0, np.int8)
        try:
            strings = pa.array([text.text for text in texts], pa.large_string())
        except UnicodeError:
            number = next(index for index, text in enumerate(texts) if re.search("[\ud800-\udfff]", text.text))
            raise RowError(
                "the row holds half of a surrogate pair; correct it", indices[number // len(rows[0])]
            ) from None
        offsets = utf8(strings)[1]
        spans = [(number, *span) for number, text in enumerate(texts) for span in _spans_in_bytes(text)]
        owners, starts, ends, is_muted = np.array(spans, np.int64).reshape(-1, 4).T
        starts, ends, limits = starts + offsets[owners], ends + offsets[owners], offsets[owners + 1]
        # Several tokens may spell a span's last character, and one may reach beyond it.
        marks = np.column_stack([starts, ends - 1, np.minimum(ends, limits - 1)])
        try:
            tokens = encoder.tokenize(strings, marks=marks.ravel())
        except RowError as error:
            error.index = indices[error.index // len(rows[0])]
            raise
        firsts, lasts, nexts = tokens.marks.reshape(-1, 3).T
        ids, bounds, limits, is_last = tokens.ids, tokens.bounds, tokens.bounds[owners + 1], ends == limits
        stops = np.where(is_last, limits, np.minimum(np.maximum(lasts + 1, nexts), limits))
        size = len(ids) + 1
        depths = np.cumsum(np.bincount(firsts, minlength=size) - np.bincount(stops, minlength=size))
        uses = (depths[:-1] > 0).astype(np.int8)
        for span in np.flatnonzero(is_muted):
            uses[firsts[span] : stops[span]] = MUTED
        opening = self._vocabulary.single.ids[0]
        if any((text.is_plain and opening) or GUARD in text.text for text in texts):
            ids, bounds, uses = self._mend_texts(texts, ids, bounds, uses, encoder)
        return ids.astype(self._vocabulary.id_type), bounds, uses

    def _mend_texts(
        self, texts: list[Text], ids: np.ndarray, bounds: Offsets, uses: NDArray[np.int8], encoder: Encoder
    ) -> tuple[np.ndarray, Offsets, NDArray[np.int8]]:
        """Encode the texts with guards again, and begin each plain text as the tokenizer begins any text."""
        opening = self._vocabulary.single.ids[0]
        ids_by_text, uses_by_text = np.split(ids, bounds[1:-1]), np.split(uses, bounds[1:-1])
        for number, text in enumerate(texts):
            if GUARD in text.text:
                ids_by_text[number], uses_by_text[number] = self._tokenize_with_guards(text, encoder)
            if text.is_plain and tuple(ids_by_text[number][: len(opening)]) != opening:
                ids_by_text[number] = np.insert(ids_by_text[number], 0, opening)
                uses_by_text[number] = np.pad(uses_by_text[number], (len(opening), 0))
        return np.concatenate(ids_by_text), np.cumsum([0, *map(len, ids_by_text)]), np.concatenate(uses_by_text)

    def _tokenize_with_guards(self, text: Text, encoder: Encoder) -> tuple[np.ndarray, NDArray[np.int8]]:
        """Return the ids of a text with guards, and the use of each id.

        Such a text is encoded in pieces, so each edge of a span is found by encoding up to it.
        """
        ids = self._controls.encode(text.text, encoder)
        uses = np.zeros(len(ids), np.int8)
        for span in text.spans:
            start, end = (self._controls.encode(text.text[:edge], encoder) for edge in span)
            stop = min(len(end), shared_length(ids, end) + 1)
            uses[shared_length(ids, start) : stop] = MUTED if span in text.muted else IN_SPAN
        return np.array(ids, np.int32), uses


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    """Return the number of ids with which both sequences begin."""
    size = min(np.size(first), np.size(second))
    return int(np.append(np.asarray(first)[:size] != np.asarray(second)[:size], True).argmax())


def one_of(name: str, value: Any, *known: str) -> str:
    """Return the value of the option `name`, or refuse it if it is not among the `known` ones."""
    if value not in known:
        raise LazyDataError(f"{name}={value!r} is not known; pass one of {list(known)}")
    return str(value)


def _spans_in_bytes(text: Text) -> list[tuple[int, int, bool]]:
    """Return the bytes of each span that is not empty, and whether it is muted."""
    spans = [(start, end, (start, end) in text.muted) for start, end in text.spans if start < end]
    if text.text.isascii():
        return spans
    found, done, size = [], 0, 0
    for start, end, is_muted in spans:
        first = size + len(text.text[done:start].encode())
        done, size = end, first + len(text.text[start:end].encode())
        found.append((first, size, is_muted))
    return found


def _moment(date: str | None) -> datetime:
    """Return the time that the option `date` names, or else the start of today."""
    try:
        return datetime.fromisoformat(Date.today().isoformat() if date is None else date)
    except (TypeError, ValueError):
        raise LazyDataError(f"date={date!r:.80} is not usable; pass text such as '2026-01-31'") from None


def _plain_json(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps({**(variables or {})})))
    except (TypeError, ValueError):
        raise LazyDataError(f"variables={variables!r:.80} is not usable; pass a dict of JSON values") from None
