"""Puts the parts and tool calls of messages into a form that the template writes properly.

What the template already writes properly is left alone, so that the ids stay those of `apply_chat_template`.
"""

import json
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.tasks.chat.fields import is_trained
from lazydata.tasks.chat.shapes import Conversation, Message, parsed_json
from lazydata.tasks.chat.template import ChatTemplate

_TEXT_TYPES = ("text", "input_text", "output_text", None)
_THOUGHT_TYPES = ("thinking", "reasoning")
_TEXT_KEYS = ("text", "value", "content")
_SAMPLE = "Qzxsample"


class Forms:
    """Finds out once, from a sample conversation, whether the template takes each form."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._taken: dict[str, bool] = {}

    def fit(self, conversation: Conversation) -> Conversation:
        """Return the conversation with each message in a form that the template takes."""
        messages, given = conversation
        if all(len(message) == 2 and type(message.get("content")) is str for message in messages):
            return conversation
        prompt, rest = (
            [fitted for message in stretch for fitted in self._fit_message(dict(message))]
            for stretch in (messages[:given], messages[given:])
        )
        return Conversation(prompt + rest, len(prompt))

    def _fit_message(self, message: Message) -> list[Message]:
        """Return a message, after the results of tools that were among its parts."""
        if "content" not in message:
            for key in ("text", "value", "parts"):
                if key in message:
                    message["content"] = message.pop(key)
                    break
        if "tool_calls" in message:
            calls = parsed_json(message["tool_calls"] or [], "tool_calls") or []
            message["tool_calls"] = calls if isinstance(calls, list) else [calls]
        if message["role"] == "assistant" and not (message.get("tool_calls") or message.get("function_call")):
            message.setdefault("content", "")  # A null answer is an empty one.
        content, results = message.get("content"), []
        role_has_parts = message["role"] in ("system", "user", "assistant")
        if isinstance(content, list) and (role_has_parts or any(map(_is_part, content))):
            results = self._sort_parts(message)
        if message.get("tool_calls"):
            message["tool_calls"] = [self._fit_call(call) for call in message["tool_calls"]]
        return results if results and not message["content"] else [*results, message]

    def _sort_parts(self, message: Message) -> list[Message]:
        """Move calls and thoughts from the parts to their own fields, and return the results of tools."""
        role, parts, results = message["role"], [], []
        if role == "assistant" and not is_trained(message):
            message["weight"] = 0
        for part in message["content"]:
            part = {"text": part} if isinstance(part, str) else part
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            text = _text_of(part, *_THOUGHT_TYPES, *_TEXT_KEYS)
            if kind in _TEXT_TYPES and (text := _text_of(part, *_TEXT_KEYS)) is not None:
                parts.append(part | {"type": "text", "text": text})
            elif kind in _THOUGHT_TYPES and text is not None and role == "assistant":
                sample = [{"type": "thinking", "thinking": _SAMPLE}]
                if part.get("thinking") == text and self._takes("thoughts", role, sample):
                    parts.append(part)
                else:
                    thought = _join_texts([message.get("reasoning_content", ""), text])
                    message |= {"reasoning_content": thought, "thinking": thought}
            elif kind == "tool_use" and "name" in part and role == "assistant":
                function = {"name": part["name"], "arguments": part.get("input", {})}
                call = {"type": "function", "function": function} | ({"id": part["id"]} if "id" in part else {})
                message["tool_calls"] = [*message.get("tool_calls", ()), call]
            elif kind == "tool_result":
                result = {"role": "tool", "content": part.get("content", "")}
                if "tool_use_id" in part:
                    result["tool_call_id"] = part["tool_use_id"]
                results += self._fit_message(result)
            else:
                raise LazyDataError(
                    f"a message has the part {part!r:.80}, which is no text, reasoning, tool call or result, so it "
                    "cannot reach the model; convert or remove it with .map"
                )
        is_text = all(part["type"] == "text" for part in parts)
        samples = [{"type": "text", "text": text} for text in ("a", _SAMPLE)]
        is_joined = is_text and not (parts and self._takes(f"parts of {role}", role, samples))
        message["content"] = _join_texts([part["text"] for part in parts]) if is_joined else parts
        return results

    def _fit_call(self, call: Any) -> Any:
        """Return a call with its arguments parsed, if they are JSON text and the template needs an object."""
        if not isinstance(call, dict):
            raise LazyDataError(f"'tool_calls' holds {call!r:.80}; give it objects with a name and arguments")
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(arguments := function.get("arguments"), str):
            return call
        sample = json.dumps({"a": _SAMPLE})
        sample_call = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": sample}}
        if self._takes("arguments", "assistant", "", tool_calls=[sample_call]) and not arguments.startswith('"'):
            return call
        while isinstance(arguments, str):
            arguments = parsed_json(arguments.strip() or "{}", "arguments")
        function = function | {"arguments": arguments}
        return call | {"function": function} if "function" in call else function

    def _takes(self, form: str, role: str, content: Any, **fields: Any) -> bool:
        """Tell whether the template writes the sample in such a message, and not as Python's or escaped text."""
        if form not in self._taken:
            conversations = {"system": ("system", "user"), "tool": ("user", "assistant", "tool")}
            roles = conversations.get(role, ("user", "assistant"))
            sample = {"role": role, "content": content, **fields}
            messages = [sample if name == role else {"role": name, "content": "a"} for name in roles]
            try:
                text = self._template.render(messages, {})
            except LazyDataError:
                text = ""
            garbled = (f"'{_SAMPLE}'", f'{_SAMPLE}\\"', f'"text": "{_SAMPLE}"')
            self._taken[form] = _SAMPLE in text and not any(spelling in text for spelling in garbled)
        return self._taken[form]


def _is_part(value: Any) -> bool:
    """Tell a part from the other objects that a tool's result may list."""
    return isinstance(value, dict) and value.get("type") in ("text", "image", "image_url")


def _text_of(part: Any, *keys: str) -> str | None:
    """Return the longest text that a part has under any of the `keys`, or None if it has none."""
    texts = [part[key] for key in keys if isinstance(part.get(key), str)] if isinstance(part, dict) else []
    return max(texts, key=len, default=None)


def _join_texts(texts: list[str]) -> str:
    """Join texts, with a line break where no whitespace parts them."""
    joined = ""
    for text in filter(None, texts):
        joined += text if not joined or joined[-1].isspace() or text[0].isspace() else f"\n{text}"
    return joined
