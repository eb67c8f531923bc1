"""What the tasks on conversations share: a template, and the way from its text to ids."""

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date as Date
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from lazydata.buffers import Offsets, utf8
from lazydata.errors import LazyDataError, RowError, whole_number
from lazydata.tasks.chat.shapes import Continuation, Message, Row, rows_of, variables_of
from lazydata.tasks.chat.template import ChatTemplate
from lazydata.tasks.chat.turns import TurnFinder
from lazydata.tasks.tokenizing import TokenizingTask

T = TypeVar("T")
CONTROL_ROWS = "control_token_rows"
"""The count of rows whose own text became a control token."""
_TAGS = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,30}\]")
_AS_TEXT = "\U000f0000"  # What transformers puts before a control token that is to stay text.


class Text(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters to train on, in order."""
    is_plain: bool = False
    """Whether no template made it, so that it begins as the tokenizer begins any text."""


class TemplatedTask(TokenizingTask):
    columns = ()
    _reads_whole_rows = _at_most_one = True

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
        own = self._encoder.tokenizer
        if control_tokens is None:
            control_tokens = "text" if getattr(own.wrapper, "sanitize_control_tokens", False) else "tokens"
        if one_of("control_tokens", control_tokens, "tokens", "text") == "text" and not hasattr(
            own.wrapper, "_get_control_tokens"
        ):
            raise LazyDataError("control_tokens='text' needs a tokenizer of transformers 5.27 or later; upgrade it")
        self._template = ChatTemplate(own, self._vocabulary, template, _plain_json(variables), _moment(date))
        self._finder = TurnFinder(self._template)
        self._has_own_date = date is not None
        self._options = {"max_length": self._length, "control_tokens": control_tokens}

    def describe(self) -> dict[str, Any]:
        clock = {"date": self._template.now.isoformat()} if self._template.reads_clock else {}
        return super().describe() | {"chat template": self._template.digest} | clock

    def prepare(self) -> None:
        self._encoder.prepare()
        _ = self._template.compiled
        self._tokenized([[Text("", [])]])
        self.layout.prepare(self._vocabulary.id_type)

    def _resumed(self, stored: Mapping[str, Any]) -> Self:
        if self._has_own_date or not self._template.reads_clock or not isinstance(stored.get("date"), str):
            return self
        other = copy.copy(self)
        other._template = copy.copy(self._template)
        other._template.now = _moment(stored["date"])
        other._finder = TurnFinder(other._template)
        return other

    def _of_each_row(self, rows: pa.RecordBatch, counts: Counter[str], work: Callable[[Row], T]) -> list[T]:
        results = []
        for index, row in enumerate(rows_of(rows)):
            try:
                if self._options["control_tokens"] == "text":
                    row = self._sanitized(row)
                elif not self._control_tokens.isdisjoint(_TAGS.findall(str(row))):
                    counts[CONTROL_ROWS] += 1
                results.append(work(row))
            except LazyDataError as error:
                raise RowError(str(error), index) from None
        return results

    def _variables(self, row: Row, counts: Counter[str]) -> dict[str, Any]:
        variables = variables_of(row)
        if "tools" in variables and "tools" not in self._template.texts[1]:
            counts["dropped.unrendered_tool_lists"] += 1
            warnings.warn(
                "rows have tools, but the chat template does not write them, so the model will not see what it may "
                "call; use a template that does",
                stacklevel=2,
            )
        return variables

    def _rendered(self, messages: list[Message], variables: dict[str, Any]) -> str:
        text = self._template.render(messages, variables)
        for message in messages:
            if trap := _trap_in(message, text):
                warnings.warn(trap, stacklevel=1)
        return text

    def _plain_text(self, example: Continuation) -> Text:
        text = "".join(example)
        end = self._encoder.tokenizer.decode([self._vocabulary.end_id()])
        text += "" if text.endswith(end) else end
        return Text(text, [(len(example.prompt), len(text))], is_plain=True)

    @cached_property
    def _control_tokens(self) -> frozenset[str]:
        return frozenset(token.content for token in self._encoder.tokenizer.added_tokens().values() if token.special)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        tokens = self._encoder.tokenizer.wrapper._get_control_tokens("".join(self._template.texts))
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def _sanitized(self, row: Row) -> Row:
        from transformers.utils.chat_template_utils import mark_control_tokens

        return dict(mark_control_tokens(row, self._control_pattern))

    def _tokenized(self, rows: list[list[Text]]) -> tuple[np.ndarray, Offsets, NDArray[np.bool_]]:
        """The ids of all texts, their bounds, and whether each token overlaps a span. Rows have equally many texts."""
        texts = [text for row in rows for text in row]
        try:
            strings = pa.array([own.text for own in texts], pa.large_string())
        except UnicodeError:
            index = next(n for n, own in enumerate(texts) if re.search("[\ud800-\udfff]", own.text))
            raise RowError("the row holds half of a surrogate pair; correct it", index // len(rows[0])) from None
        offsets = utf8(strings)[1]
        spans = [(number, *span) for number, own in enumerate(texts) for span in _in_bytes(own)]
        owners, starts, ends = np.array(spans, np.int64).reshape(-1, 3).T
        starts, ends, limits = starts + offsets[owners], ends + offsets[owners], offsets[owners + 1]
        # Several tokens may spell a span's last character, and one may reach beyond it.
        marks = np.column_stack([starts, ends - 1, np.minimum(ends, limits - 1)])
        try:
            tokens = self._encoder.tokenize(strings, marks=marks.ravel())
        except RowError as error:
            error.index //= len(rows[0])
            raise
        firsts, lasts, nexts = tokens.marks.reshape(-1, 3).T
        bounds, limits, is_last = tokens.bounds, tokens.bounds[owners + 1], ends == limits
        stops = np.where(is_last, limits, np.minimum(np.maximum(lasts + 1, nexts), limits))
        size = len(tokens.ids) + 1
        trained = np.cumsum(np.bincount(firsts, minlength=size) - np.bincount(stops, minlength=size))[:-1] > 0
        is_text, ids = self._options["control_tokens"] == "text", tokens.ids
        opening = self._vocabulary.single.ids[0]
        if any((own.is_plain and opening) or (is_text and _AS_TEXT in own.text) for own in texts):
            parts = list(zip(np.split(ids, bounds[1:-1]), np.split(trained, bounds[1:-1]), strict=True))
            for number, own in enumerate(texts):
                if is_text and _AS_TEXT in own.text:
                    parts[number] = self._with_control_text(own)
                if own.is_plain and tuple(parts[number][0][: len(opening)]) != opening:
                    parts[number] = np.insert(parts[number][0], 0, opening), np.pad(parts[number][1], (len(opening), 0))
            ids, trained = map(np.concatenate, zip(*parts, strict=True))
            bounds = np.cumsum([0, *(len(part[0]) for part in parts)])
        return ids.astype(self._vocabulary.id_type), bounds, trained

    def _with_control_text(self, own: Text) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """transformers gives no offsets for such text, so each edge of a span is found by encoding up to it."""
        from transformers.utils.chat_template_utils import encode_marked_chat

        wrapper = self._encoder.tokenizer.wrapper
        ids = encode_marked_chat(wrapper, own.text)
        trained = np.zeros(len(ids), bool)
        for span in own.spans:
            start, end = (encode_marked_chat(wrapper, own.text[:edge]) for edge in span)
            trained[shared_length(ids, start) : min(len(end), shared_length(ids, end) + 1)] = True
        return np.array(ids, np.int32), trained


def _trap_in(message: Message, text: str) -> str | None:
    """What a template writes without complaint, though no model should learn it."""
    content = message.get("content")
    if isinstance(content, list) and content and str(content) in text:
        return "the chat template prints a content of parts as a Python list; join the parts into text with .map"
    if message["role"] != "assistant":
        return None
    calls = message.get("tool_calls") or message.get("function_call")
    if not calls and not (content.strip() if isinstance(content, str) else content):
        return "rows have an assistant's message without text, which teaches the model to say nothing; filter them out"
    for call in calls if isinstance(calls, list) else ():
        own = call.get("function", call) if isinstance(call, dict) else None
        arguments = own.get("arguments") if isinstance(own, dict) else None
        if isinstance(arguments, str) and '"' in arguments and json.dumps(arguments, ensure_ascii=False) in text:
            return "the chat template encodes a tool call's arguments, which are JSON text, again; parse them with .map"
    return None


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    """That of the ids with which both begin."""
    size = min(np.size(first), np.size(second))
    return int(np.append(np.asarray(first)[:size] != np.asarray(second)[:size], True).argmax())


def one_of(name: str, value: Any, *known: str) -> str:
    if value not in known:
        raise LazyDataError(f"{name}={value!r} is not known; pass one of {list(known)}")
    return str(value)


def _in_bytes(own: Text) -> list[tuple[int, int]]:
    """The spans that are not empty."""
    spans = [(start, end) for start, end in own.spans if start < end]
    if own.text.isascii():
        return spans
    found, done, size = [], 0, 0
    for start, end in spans:
        first = size + len(own.text[done:start].encode())
        done, size = end, first + len(own.text[start:end].encode())
        found.append((first, size))
    return found


def _moment(date: str | None) -> datetime:
    try:
        return datetime.fromisoformat(Date.today().isoformat() if date is None else date)
    except (TypeError, ValueError):
        raise LazyDataError(f"date={date!r:.80} is not usable; pass text such as '2026-01-31'") from None


def _plain_json(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps({**(variables or {})})))
    except (TypeError, ValueError):
        raise LazyDataError(f"variables={variables!r:.80} is not usable; pass a dict of JSON values") from None
