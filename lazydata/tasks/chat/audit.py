"""Holds the rule that each text of a row reaches the model, is counted as left out, or stops the run."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.tasks.chat.fields import (
    ANSWERS,
    EXCLUSIONS,
    LABELS,
    NO,
    ROW_MARKS,
    YES,
    is_needed,
    is_written,
    kind_of,
    notable_texts,
    texts_in,
)
from lazydata.tasks.chat.shapes import REASONING, Continuation, Conversation, Message, Row

_SAID = frozenset({"content", "tool_calls", "function_call", *REASONING})
_SURE_LENGTH = 20  # A text of this many characters is not in an answer, nor its words in a question, by chance.
_UNWANTED = ("undesirable", "rejected", "dispreferred")
_UNCLEAR_LABELS = ("0", "0.0", "-1", "-1.0", "bad", "wrong", "incorrect")  # Each may also be a class.
_OTHER_TEMPLATE = "use a template that writes it, or change the row's shape with .map"


class LeftOut(Exception):
    """The row at hand gives no instance. The argument is the name under which it is counted."""


class Audit(NamedTuple):
    """The checks on one batch of rows."""

    counts: Counter[str]
    kept: Collection[str]
    """The columns named in `keep=`, which the user thereby declares to be no part of the conversation."""
    is_strict: bool
    """False in orders 1 and 2, whose runs go on with the rows that they always had."""

    def refuse(self, cause: str) -> None:
        """Stop the run at the row at hand."""
        if self.is_strict:
            raise LazyDataError(cause)
        warnings.warn(f"this run goes on as it began, but a new run would mend or refuse a row: {cause}", stacklevel=1)

    def leave_out(self, reason: str) -> None:
        """Leave out the row at hand, and count it under this name."""
        if self.is_strict:
            raise LeftOut(reason)
        self.refuse(f"it is one of the {reason.replace('_', ' ')}")

    def check_marks(self, unread: Row) -> None:
        """Leave out a row whose columns say that it is undesirable, or is not to be trained on."""
        for name in sorted(ROW_MARKS.intersection(unread)):
            word = str(value := unread[name]).lower()
            if name in LABELS and isinstance(value, list):  # Booleans judge the steps of an answer. Others are classes.
                is_unclear = any(step is False for step in value) and any(value)
                word = "false" if value and all(step is False for step in value) else word
            else:
                is_unclear = word in _UNCLEAR_LABELS if name in LABELS else isinstance(value, list) and not all(value)
            if name in EXCLUSIONS:
                if word in YES:
                    self.leave_out("undesirable_rows")
            elif is_unclear:
                self.refuse(
                    f"it is not clear whether the column {name!r} marks an answer as unwanted. Filter such rows out "
                    f"or give the messages a 'weight', or else pass keep=[{name!r}] to .build to train on them"
                )
            elif word in _UNWANTED or (word in NO and (name, word) != ("loss", "0.0")):  # That one is a score.
                self.leave_out("undesirable_rows")
            elif name.endswith("weight") and word not in YES:
                self.counts["dropped.row_weights"] += 1

    def check_last_answer(self, unread: Row, example: Conversation | Continuation) -> None:
        """Refuse a conversation whose last question has its answer in a column."""
        if isinstance(example, Continuation) or example.messages[-1]["role"] == "assistant":
            return
        for name in sorted(ANSWERS.intersection(unread).difference(self.kept)):
            if str(unread[name]).strip():
                self.refuse(
                    f"the conversation ends without an answer, and the column {name!r} would not be trained on. Append "
                    f"it as the assistant's message with .map, or pass keep=[{name!r}] to .build to train without it"
                )

    def check_columns(
        self, unread: Row, examples: Sequence[Conversation | Continuation], tools: Any, has_messages: bool
    ) -> None:
        """Account for the columns that the row's shape has no place for, unless they repeat what it has.

        `has_messages` says whether the row has a whole conversation in one column.
        """
        found = {name: notable_texts(name, value) for name, value in unread.items() if name not in self.kept}
        if not (found := {name: texts for name, texts in found.items() if texts or kind_of(name) == "media"}):
            return
        sides = [_texts_by_turn(example) for example in examples]
        asked = "\n".join([*(turn for side in sides for turn in side[:-1]), *texts_in(tools)])
        question, answers = "".join(sides[0][-2:-1]).partition("\n")[0], [side[-1] for side in sides]

        def is_repeated(text: str) -> bool:
            if len(text) < _SURE_LENGTH:
                return text in answers or text in asked
            return any(text in answer for answer in answers) or is_written(text, asked)

        for name, texts in found.items():
            if texts and all(map(is_repeated, texts)):
                continue
            if name in ("text", "prompt") and question and question in texts[0]:  # The same row, in some template.
                self.counts[f"dropped.unread_{name}_texts"] += answers[0] not in texts[0]
                continue
            if (before := _before_last_answer(unread[name])) and all(map(is_repeated, texts_in(before))):
                self.counts[f"dropped.unread_{name}_texts"] += 1  # It only has another answer to the same question.
                continue
            is_prompt = name == "prompt" and isinstance(unread[name], str)
            if is_prompt and ((has_messages and _has_question(examples[0])) or texts[0].casefold() in asked.casefold()):
                self.counts["dropped.unread_prompt_texts"] += 1  # The messages may have been generated from it.
                continue
            self._leave_unread(name, unread[name], _unread_column_cause(name, examples))

    def _leave_unread(self, name: str, value: Any, cause: str) -> None:
        """Count a value that does not reach the model, and refuse it for `cause` if an answer may depend on it."""
        if value:
            if is_needed(name, value):
                self.refuse(cause)
            self.counts[f"dropped.unread_{name}_texts"] += 1

    def check_variables(self, variables: dict[str, Any], rendered: str, template: str) -> None:
        """Account for a row's tools, and for the other texts that it gives to the `template`."""
        self._check_written(variables, variables.keys() - {"tools"}, rendered, "the row's variable")
        if not isinstance(tools := variables.get("tools"), list):
            return
        tools = [tool for tool in tools if isinstance(tool, dict)]
        functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
        texts = texts_in([[function.get("name"), function.get("description")] for function in functions])
        if (tools and "tools" not in template) or not all(is_written(text, rendered) for text in texts):
            if "tools" not in self.kept:
                self.refuse(
                    "the template leaves out the row's tools, so the model would not see what it may call; use a "
                    "template that writes them, or pass keep=['tools'] to .build to train without them"
                )
            self.counts["dropped.unrendered_tool_lists"] += 1

    def check_roles(self, unrendered: list[str]) -> None:
        """Account for the messages of these roles, which the template left out."""
        for role in unrendered:
            if role not in ("system", "developer"):
                self.refuse(f"the template leaves out a {role!r} message, on which answers depend; {_OTHER_TEMPLATE}")
            self.counts[f"dropped.unrendered_{role}_texts"] += 1

    def check_fields(self, messages: list[Message], rendered: str) -> None:
        """Account for all that messages hold besides a content of text and reasoning."""
        for message in messages:
            content = message.get("content")
            if len(message) == 2 and type(content) is str:
                continue
            if content is None and message["role"] == "user":
                self.refuse("a user's message has no 'content'; put its text there with .map")
            if isinstance(content, list) and content and message["role"] != "tool" and str(content) in rendered:
                self.refuse(f"the template prints a content of parts as a Python list; {_OTHER_TEMPLATE}")
            if not isinstance(content, str) and not all(is_written(text, rendered) for text in _content_texts(content)):
                self.refuse(f"the template leaves out a part of a {message['role']!r} message; {_OTHER_TEMPLATE}")
            for arguments in _arguments_of(message):
                self._check_arguments(arguments, rendered)
            self._check_written(message, message.keys() - _SAID - {"role"}, rendered, "a message's")

    def _check_arguments(self, arguments: Any, rendered: str) -> None:
        """Refuse a tool call whose arguments the template encodes twice or leaves out."""
        if isinstance(arguments, str):
            if '"' in arguments and json.dumps(arguments, ensure_ascii=False) in rendered:
                self.refuse("the template encodes a call's arguments, which are JSON text, again; parse them with .map")
        elif not all(is_written(text, rendered) for text in texts_in(arguments)):
            self.refuse(f"the template leaves out an argument of a tool call; {_OTHER_TEMPLATE}")

    def _check_written(self, fields: dict[str, Any], names: set[str], rendered: str, holder: str) -> None:
        """Account for those of the fields `names` that are missing from the rendered text."""
        for name in sorted(names):
            texts = notable_texts(name, fields[name])
            if kind_of(name) == "media" or not all(is_written(text, rendered) for text in texts):
                self._leave_unread(name, fields[name], f"the template leaves out {holder} {name!r}; {_OTHER_TEMPLATE}")

    def check_reasoning(self, messages: list[Message], written: dict[int, str]) -> None:
        """Count the reasoning that is missing from the text `written` for each of the assistant's turns."""
        if lost := [turn for turn, text in written.items() if thought_of(messages[turn]) not in text]:
            self.counts["dropped.unrendered_reasoning_texts"] += len(lost)
            if lost[-1] == len(messages) - 1:
                warnings.warn(
                    "the chat template leaves out the reasoning of a conversation's last answer, so the model will not "
                    "learn it; pass a template= or variables= with which it is written",
                    stacklevel=1,
                )


def thought_of(message: Message) -> str:
    """Return the first line of a message's reasoning, which may also stand between tags in its content."""
    thought, content = message.get("reasoning_content", ""), message.get("content")
    if not thought and isinstance(content, str) and "</think>" in content:
        thought = content.partition("</think>")[0].rpartition("<think>")[2]
    elif not thought and isinstance(content, list):
        thought = next((part["thinking"] for part in content if isinstance(part, dict) and "thinking" in part), "")
    return str(thought).strip().partition("\n")[0] if thought else ""


def is_empty(answer: Message, rendered: str) -> bool:
    """Tell whether an assistant's message has no text, no call and no reasoning that the template wrote."""
    content = answer.get("content")
    if isinstance(content, str):
        content = content.rpartition("</think>")[2]
        if content and not content.isspace():
            return False
    if any(_content_texts(content)) or answer.get("tool_calls") or answer.get("function_call"):
        return False
    return not ((thought := thought_of(answer)) and thought in rendered)


def _has_question(example: Conversation | Continuation) -> bool:
    messages = example.messages if isinstance(example, Conversation) else []
    return any(message["role"] == "user" and _content_texts(message.get("content")) for message in messages)


def _unread_column_cause(name: str, examples: Sequence[Conversation | Continuation]) -> str:
    """Return the error for a column that an answer may depend on, with the ways to bring it to the model."""
    remedy = "rename it with .rename_columns({'its name': 'ours'})"
    if isinstance(examples[0], Continuation) and (name.startswith("sys") or name in ("input", "history", "tools")):
        names = {"prompt": "instruction"} | ({"completion": "output"} if len(examples) == 1 else {})
        names |= {name: "system"} if name.startswith("sys") and name != "system" else {}
        remedy = f"have these plain strings read as a conversation, in the template, with .rename_columns({names})"
    return (
        f"the column {name!r} would not reach the model, as a row of this shape has no place for it. Join it to the "
        f"prompt with .map, or {remedy}. Only if the model should not see it, pass keep=[{name!r}] to .build"
    )


def _before_last_answer(value: Any) -> list[Any]:
    """Return all but the last of a list of messages that ends with an answer. Any other value gives none."""
    last = value[-1] if isinstance(value, list) and value else None
    is_answer = isinstance(last, dict) and last.get("role", last.get("from")) in ("assistant", "gpt")
    return value[:-1] if is_answer else []


def _content_texts(content: Any) -> list[str]:
    """Return the texts of a content, without reasoning and without the other fields of its parts of text."""
    if not isinstance(content, list):
        return list(texts_in(content))
    parts = [part for part in content if not (isinstance(part, dict) and part.get("type") == "thinking")]
    return list(texts_in([part["text"] if isinstance(part, dict) and "text" in part else part for part in parts]))


def _arguments_of(message: Message) -> list[Any]:
    """Return the arguments of each tool call in a message."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    functions = [call.get("function", call) for call in calls if isinstance(call, dict)]
    return [
        function.get("arguments", function.get("parameters", function.get("args", function.get("input"))))
        for function in functions
        if isinstance(function, dict)
    ]


def _texts_by_turn(example: Conversation | Continuation) -> list[str]:
    if isinstance(example, Continuation):
        return [text.strip() for text in example]
    turns = ([value for name, value in message.items() if name in _SAID] for message in example.messages)
    return ["\n".join(texts_in(values)) for values in turns]
