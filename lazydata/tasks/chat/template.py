"""A tokenizer's chat template, in transformers' sandbox and with a clock that stands still."""

import hashlib
import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.tasks.chat.shapes import Message
from lazydata.text.tokenizer import Tokenizer
from lazydata.text.vocabulary import Vocabulary


class ChatTemplate:
    """Gives the text of `apply_chat_template`, without its checks and copies, which take longer than rendering."""

    def __init__(
        self, tokenizer: Tokenizer, vocabulary: Vocabulary, text: str | None, variables: dict[str, Any], now: datetime
    ) -> None:
        wrapper = tokenizer.wrapper
        templates = getattr(wrapper, "chat_template", None)
        named = templates if isinstance(templates, dict) else {"default": templates}
        if text is not None and text not in named and not re.search(r"\{[{%]", text):
            raise LazyDataError(f"template={text!r:.80} is no Jinja text; pass that, or one of the names {list(named)}")
        plain = named.get("default") if text is None else named.get(text, text)
        for_tools = named.get("tool_use") if text is None else None
        self.texts: tuple[str, ...] = (plain or "", for_tools or plain or "")
        """The Jinja texts for rows without tools, and with them. Both are empty if there is no template."""
        if wrapper is None:
            pieces = {"bos_token": vocabulary.bos_id, "eos_token": vocabulary.eos_id}
            tokens = {name: tokenizer.decode([token]) for name, token in pieces.items() if token is not None}
        else:
            tokens = dict(wrapper.special_tokens_map)
        self.variables: dict[str, Any] = tokens | variables
        self.now = now
        self.has_calls = "tool_calls" in self.texts[1]
        self.reads_clock = any("strftime_now" in text for text in self.texts)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "compiled"}

    @property
    def digest(self) -> str:
        """A hash of the Jinja texts, and of the variables that those texts name."""
        used = {name: value for name, value in self.variables.items() if any(name in text for text in self.texts)}
        return hashlib.sha256(json.dumps([self.texts, used], sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def compiled(self) -> list[tuple[Any, dict[str, Any]]]:
        """The compiled form of each Jinja text, with its globals."""
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            return [(template, dict(template.globals)) for template in map(_compile_jinja_template, self.texts)]
        except TemplateError as error:
            raise LazyDataError(f"the chat template is not valid ({error}); correct it") from error

    def render(self, messages: list[Message], variables: dict[str, Any], *, prompts: bool = False) -> str:
        """Return the text of a conversation. With `prompts`, it ends where the assistant would begin to write."""
        if not self.texts[0]:
            raise LazyDataError(
                "the tokenizer has no chat template; use that of an instruct model, or pass Jinja text as template="
            )
        defaults = {"tools": None, "documents": None, "strftime_now": self.now.strftime}
        given = {**defaults, **self.variables, **variables, "messages": messages, "add_generation_prompt": prompts}
        template, names = self.compiled[bool(given["tools"])]
        try:  # `render` would gather the template's globals anew each time.
            return "".join(template.root_render_func(template.new_context(names | given, shared=True)))
        except (MemoryError, LazyDataError):
            raise
        except Exception as error:  # A template's expressions raise whatever Python's do.
            raise LazyDataError(
                f"the chat template refuses this conversation ({type(error).__name__}: {error!s:.200}); correct the "
                "row, filter it out, or pass another template="
            ) from None
