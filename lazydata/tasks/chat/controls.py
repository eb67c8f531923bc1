"""Keeps a control token that is typed in a row from acting as one.

Such a token is put between two guards before the template sees it. The guards are letters, which no template escapes.
"""

import copy
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.tasks.chat.shapes import Continuation, Message
from lazydata.tasks.chat.template import ChatTemplate
from lazydata.text.backend import Backend
from lazydata.text.encoder import Encoder
from lazydata.text.tokenizer import Tokenizer
from lazydata.text.vocabulary import Vocabulary

GUARD = "QZXGUARD"
_OPENING, _CLOSING = f"{GUARD}A", f"{GUARD}Z"
_GUARDS = re.compile(f"{_OPENING}((?:(?!{GUARD}).)+){_CLOSING}|{GUARD}[AZ]", re.DOTALL)
_ENDS_TURNS = re.compile(r"im_(start|end)|(end|start|begin)_?of_?(text|turn)|eot_id", re.IGNORECASE)
_MARKUP = re.compile(r"think|thought|reason|channel|tool|function", re.IGNORECASE)


class ControlTokens:
    """Knows a tokenizer's control tokens, guards them in a row's texts, and encodes a text that has guards."""

    def __init__(self, encoder: Encoder, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._encoder, self._tokenizer, self._template = encoder, encoder.tokenizer, template
        self._vocabulary = vocabulary
        self._spellings: dict[str, list[int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ControlTokens, (self._encoder, self._vocabulary, self._template)

    def are_in(self, value: Any) -> bool:
        """Tell whether any text in a JSON value spells a control token."""
        if isinstance(value, str):
            return self._all.search(value) is not None
        if isinstance(value, dict):
            return any(map(self.are_in, (*value, *value.values())))
        return isinstance(value, list | tuple) and any(map(self.are_in, value))

    def are_in_messages(self, messages: list[Message]) -> bool:
        """Do as `are_in`, and sooner for messages that have only a role and a content."""
        return any(
            self.are_in(message.get("content", message) if len(message) == 2 else message) for message in messages
        )

    def guard(self, value: Any) -> Any:
        """Return a JSON value in which all control tokens stay text."""
        return _guard_matches(value, self._all)

    def guard_message(self, message: Message) -> Message:
        """Return a message in which the tags that its writer may use, such as an assistant's `<think>`, are free."""
        content = message.get("content")
        is_wrapped_result = isinstance(content, str) and content.lstrip().startswith("<tool_response>")
        uses_tags = is_wrapped_result or message["role"] in ("assistant", "system", "developer")
        return dict(_guard_matches(message, self._framing if uses_tags else self._all))

    def guard_continuation(self, example: Continuation) -> Continuation:
        """Return plain text with its guards. A prompt that a template has already made needs its tokens."""
        prompt, completion = example
        opening, header = self._all.match(prompt), self._header
        is_opened = opening is not None and (
            opening[0] != self._end or self._vocabulary.bos_id == self._vocabulary.eos_id
        )
        if is_opened or (self.are_in(header) and prompt.rstrip().endswith(header)):
            return example
        matches, size = self._framing.finditer(completion), len(completion.rstrip())
        stop = next((match.start() for match in matches if match.end() == size), size)  # It may bring its own EOS.
        body = _guard_matches(completion[:stop], self._framing)
        return Continuation(_guard_matches(prompt, self._framing), body + completion[stop:])

    def encode(self, text: str, encoder: Encoder) -> list[int]:
        """Return the ids of a text with guards, as transformers gives them under `sanitize_control_tokens=True`."""
        first, *pieces = _GUARDS.split(text)
        stretches = pieces[1::2]
        texts = ["\n", first, *stretches, *(f"\n{stretch}" for stretch in stretches)]
        newline, ids, *encoded = encoder.encode(texts).to_pylist()
        for token, alone, continued in zip(pieces[::2], encoded, encoded[len(stretches) :], strict=False):
            ids += (self._ids_as_text(token) if token else []) + _in_mid_text(newline, continued, alone)
        return list(ids)

    def _ids_as_text(self, token: str) -> list[int]:
        """Return the ids that spell a control token as ordinary text."""
        if token not in self._spellings:
            ids = _in_mid_text(*map(self._encode_plainly, ("\n", f"\n{token}", token)))
            if self._tokenizer.id_of(token) in ids:  # A Unigram model has its control tokens among its pieces.
                ids = [*self._ids_as_text(token[0]), *self._ids_as_text(token[1:])] if len(token) > 1 else ids
            self._spellings[token] = ids
        return self._spellings[token]

    def _encode_plainly(self, text: str) -> list[int]:
        if self._plain_backend is not None:
            return list(self._plain_backend.encode(text).ids)
        if self._tokenizer.wrapper is None:
            raise LazyDataError("this tokenizer cannot spell a control token as text; pass control_tokens='tokens'")
        return list(self._tokenizer.wrapper.encode(text, add_special_tokens=False, split_special_tokens=True))

    @cached_property
    def _plain_backend(self) -> Backend | None:
        """The tokenizer without its added tokens."""
        if self._tokenizer.backend is None or (serialized := self._tokenizer.serialized()) is None:
            return None
        parts = json.loads(serialized) | {"added_tokens": []}
        return Backend.from_json(json.dumps(parts), True, self._tokenizer.backend.kind)

    @cached_property
    def encoder(self) -> Encoder:
        """An encoder that reads a template's control tokens as such, even under `split_special_tokens=True`."""
        backend = self._tokenizer.backend
        if not (backend.splits_special if backend else getattr(self._tokenizer.wrapper, "split_special_tokens", False)):
            return self._encoder
        if (wrapper := copy.copy(self._tokenizer.wrapper)) is not None:
            wrapper.split_special_tokens = False
            return Encoder(wrapper)
        tokenizer, state = Tokenizer(self._tokenizer), self._tokenizer.__getstate__()
        tokenizer.__setstate__(state | {"backend": (state["backend"][0], False, state["backend"][2]), "_digest": None})
        return Encoder(tokenizer)

    @cached_property
    def _tokens(self) -> set[str]:
        """The special tokens, and the other added tokens that the tokenizer or else the template names."""
        wrapper, template = self._tokenizer.wrapper, "".join(self._template.texts)
        if hasattr(wrapper, "_get_control_tokens"):
            return set(wrapper._get_control_tokens(template))
        added = self._tokenizer.added_tokens().values()
        return {
            token.content for token in added if token.special or (token.content.strip() and token.content in template)
        }

    @cached_property
    def _all(self) -> re.Pattern[str]:
        return _any_of(self._tokens)

    @cached_property
    def _framing(self) -> re.Pattern[str]:
        """The pattern of the control tokens that begin or end a turn or a text."""
        vocabulary, written = self._vocabulary, ""
        for roles in ("user", "assistant", "user"), ("system", "user", "assistant"), ("user", "assistant", "tool"):
            with suppress(LazyDataError):
                written += self._template.render([{"role": role, "content": "a"} for role in roles], {}, prompts=True)
        edges = {vocabulary.bos_id, vocabulary.eos_id, vocabulary.pad_id}
        return _any_of(
            token
            for token in self._tokens
            if (token in written and not _MARKUP.search(token))
            or _ENDS_TURNS.search(token)
            or self._tokenizer.id_of(token) in edges
        )

    @cached_property
    def _end(self) -> str:
        return self._tokenizer.decode([self._vocabulary.end_id()])

    @cached_property
    def _header(self) -> str:
        """What the template writes after a question to prompt for the answer."""
        try:
            text = self._template.render([{"role": "user", "content": GUARD}], {}, prompts=True)
        except LazyDataError:
            return ""
        return text.partition(GUARD)[2].strip()


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _guard_matches(value: Any, tokens: re.Pattern[str]) -> Any:
    """Return a JSON value in which each match of `tokens` stands between two guards."""
    if isinstance(value, str):
        return tokens.sub(rf"{_OPENING}\g<0>{_CLOSING}", value)
    if isinstance(value, dict):
        return {_guard_matches(key, tokens): _guard_matches(inner, tokens) for key, inner in value.items()}
    return [_guard_matches(inner, tokens) for inner in value] if isinstance(value, list) else value


def _in_mid_text(newline: list[int], after_newline: list[int], alone: list[int]) -> list[int]:
    """Choose a stretch's ids, if possible without the space that SentencePiece puts at the start of a text."""
    return after_newline[len(newline) :] if after_newline[: len(newline)] == newline else alone
