"""From the usual shapes of chat and preference rows to messages. Whatever a row has of its own is left as it is.

Each function takes the columns that it uses out of the row, so those that remain are known not to reach the model.
"""

import ast
import json
import re
from collections.abc import Collection, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.base.values.json_text import JSON, values_of
from lazydata.tasks.chat.fields import ANSWERS, ROW_MARKS, kind_of, texts_in

Message = dict[str, Any]
Row = dict[str, Any]

COLUMNS = (
    *("messages", "conversations", "conversation", "prompt", "completion", "chosen", "rejected"),
    *("instruction", "question", "input", "output", "history", "system", "tools", "chat_template_kwargs"),
)
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("model", "chatgpt", "bing", "bard", "ai"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "environment")
LISTS = ("messages", "conversations", "conversation")
_ASKING_ROLES = ("system", "developer", "user")
_MESSAGE_AS_TEXT = re.compile(
    rf"""\s*(\[\s*)?\{{(?=.*["'](role|from)["']\s*:\s*["'](?i:{"|".join((*_KNOWN_ROLES, *_ROLES))})["'])"""
    r"""(?=.*["'](content|value|tool_calls)["']\s*:)""",
    re.DOTALL,
)
OTHER_QUESTION = "'chosen' and 'rejected' do not answer the same question; correct the row, or filter it out"
_RENAME = (
    "rename its columns with .rename_columns({'its name': 'ours'}), or convert it with .map. In a recipe, a source's "
    "`columns` renames too, but must list every column that matters, as it drops the others"
)


class Conversation(NamedTuple):
    """The messages of one example, which a template turns into text."""

    messages: list[Message]
    given: int = 0
    """How many of them are a prompt, and so not to be trained on."""


class Continuation(NamedTuple):
    """Plain text, for which no template is used."""

    prompt: str
    completion: str


def rows_of(batch: pa.RecordBatch, kept: Collection[str]) -> Iterator[Row]:
    """Yield each row without nulls, metadata, and those `kept` columns that no shape has."""
    names = [
        field.name for field in batch.schema if field.name in COLUMNS or (field.name not in kept and _may_matter(field))
    ]
    columns = [_values(batch.column(batch.schema.names.index(name))) for name in names]
    for index in range(len(batch)):
        yield {name: values[index] for name, values in zip(names, columns, strict=True) if values[index] is not None}


def _may_matter(column: pa.Field) -> bool:
    """Tell whether a column that no shape has may still bear on training, so that it must be accounted for."""
    kind, holds_text = kind_of(column.name), re.search("string|json", str(column.type)) is not None
    return column.name in ROW_MARKS | ANSWERS or kind == "media" or (holds_text and kind != "metadata")


def _values(column: pa.Array) -> list[Any]:
    if (
        column.type == JSON
        or not (column.type.num_fields or isinstance(column.type, pa.JsonType))
        or _is_as_written(column)
    ):
        return values_of(column)
    return [_as_written(value, column.type) for value in column.to_pylist()]


def _is_as_written(column: pa.Array) -> bool:
    """Tell whether `_as_written` would change none of a column's values."""
    if column.null_count:
        return False
    if isinstance(column, pa.StructArray):
        return all(map(_is_as_written, column.flatten()))
    if type(column) in (pa.ListArray, pa.LargeListArray):
        return _is_as_written(column.flatten())
    return isinstance(column, pa.StringArray | pa.LargeStringArray | pa.NumericArray | pa.BooleanArray)


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Return a value without the nulls that a table adds to give every object the keys of all others."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {name: _as_written(inner, kind.field(name).type) for name, inner in value.items() if inner is not None}
    if pa.types.is_map(kind):
        return {name: _as_written(inner, kind.item_type) for name, inner in value}
    return [_as_written(inner, kind.value_type) for inner in value] if isinstance(value, list) else value


def has_null_answer(row: Row, columns: Collection[str], *, is_pair: bool) -> bool:
    """Tell whether a row lacks a shape only because an answer is null. `columns` are those of the row's batch."""
    sides = {"chosen", "rejected"}
    if is_pair and not sides.isdisjoint(row):
        return not sides.issubset(row) and sides.issubset(columns)
    if not row.keys().isdisjoint((*LISTS, *ANSWERS, *sides)):
        return False
    if is_pair:
        return sides.issubset(columns)
    return ("prompt" in row and "completion" in columns) or ("instruction" in row and "output" in columns)


def mend_columns(row: Row) -> None:
    """Parse the messages that are stored as text, and give columns with another well-known name ours."""
    for name in ("prompt", "completion", "chosen", "rejected", *LISTS):
        if isinstance(text := row.get(name), str) and _MESSAGE_AS_TEXT.match(text):
            row[name] = _messages_in_text(text, name)
    for name in ("system_prompt", "system_message"):
        if name in row and not row.get("system") and ("instruction" in row or not isinstance(row.get("prompt"), str)):
            row["system"] = row.pop(name)
    if "functions" in row and not parsed_json(row.get("tools") or None, "tools"):
        row["tools"] = [
            {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
            for tool in _take_parsed(row, "functions", list)
        ]


def _messages_in_text(text: str, name: str) -> Any:
    """Return the messages in JSON text, or in Python's, as pandas writes it. Text that only begins so stays text."""
    core = text.strip()
    try:
        value, end = json.JSONDecoder().raw_decode(core)
    except (ValueError, RecursionError):
        try:
            value, end = ast.literal_eval(core), len(core)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            raise LazyDataError(f"{name!r} holds messages as text that is not JSON: {text!r:.80}; correct it") from None
    if end < len(core):
        return text
    values = value if isinstance(value, list) else [value]
    return values if all(isinstance(one, dict) and one.keys() & {"role", "from"} for one in values) else text


def variables_of(row: Row) -> dict[str, Any]:
    """Return what a template gets besides the messages. It gets no empty list of tools, which some would announce."""
    variables = _take_parsed(row, "chat_template_kwargs", dict)
    if tools := _take_parsed(row, "tools", list):
        if not all(isinstance(tool, dict) for tool in tools):
            raise LazyDataError(f"'tools' holds {tools!r:.80}; give it a list of JSON schemas")
        variables = variables | {"tools": tools}
    return variables


def example_of(row: Row, *, has_calls: bool, is_strict: bool) -> Conversation | Continuation:
    """Return the example in a row of any of the shapes of a chat.

    `has_calls` says whether the template can write tool calls. `is_strict` is false in orders 1 and 2.
    """
    if (messages := _take_messages(row, has_calls)) is not None:
        return Conversation(_take_system(row, messages) + messages if "system" in row else messages)
    if "prompt" in row and "completion" in row:
        return _take_examples(row, row.pop("prompt"), ["completion"], has_calls, is_strict)[0]
    if "instruction" in row and "output" in row:
        [example] = _take_examples(row, _take_alpaca_prompt(row, "instruction"), ["output"], has_calls, is_strict)
        return example._replace(given=0)  # type: ignore[call-arg]
    raise LazyDataError(
        "the row has none of the shapes of a chat: messages, conversations, prompt and completion, or instruction and "
        f"output. It has values in {list(row)}; {_RENAME}"
    )


def pair_of(row: Row, *, has_calls: bool, is_strict: bool) -> list[Conversation | Continuation]:
    """Return the chosen and the rejected example, which have the same prompt."""
    if "chosen" not in row or "rejected" not in row:
        raise LazyDataError(f"the row needs values in 'chosen' and 'rejected', and has them in {list(row)}; {_RENAME}")
    names = ["chosen", "rejected"]
    asked = next((name for name in ("question", "input") if row.get(name)), None)
    if "instruction" in row:
        asked = "instruction"
    if all(isinstance(row[name], str) for name in names):
        shared = commonprefix([row[name] for name in names]).removesuffix(" ")  # noqa: RUF071 - By characters.
        if shared and not asked and not row.keys() & {"prompt", *LISTS}:
            return [Continuation(shared, row.pop(name)[len(shared) :]) for name in names]
        if is_strict and isinstance(prompt := row.get("prompt"), str) and shared.startswith(prompt.rstrip()):
            start = commonprefix([prompt, shared])  # noqa: RUF071 - Whole texts, with a prompt that repeats their start.
            row |= {"prompt": start} | {name: row[name][len(start) :] for name in names}
    elif whole := (_take_whole_pair if is_strict else _take_whole_pair_of_order_2)(row, has_calls):
        return list(whole)
    if "prompt" in row or asked:
        prompt = row.pop("prompt") if "prompt" in row else _take_alpaca_prompt(row, str(asked))
    elif (prompt := _take_messages(row, has_calls)) is None:
        raise LazyDataError(f"'chosen' and 'rejected' begin differently, and the row has no 'prompt'; {_RENAME}")
    elif prompt[-1]["role"] == "assistant":
        raise LazyDataError("the messages before 'chosen' end with an answer already; take it off with .map")
    return _take_examples(row, prompt, names, has_calls, is_strict)


def _take_whole_pair(row: Row, has_calls: bool) -> list[Conversation] | None:
    """Return the pair if either side holds its question too. A prompt beside them only repeats their start."""
    first, second = sides = [_answer_messages(row[name], name, has_calls) for name in ("chosen", "rejected")]
    wholes = [side for side in sides if side[0]["role"] in _ASKING_ROLES]
    if not wholes:
        return None
    if len(wholes) == 1:
        first, second = (side if side is wholes[0] else wholes[0][:-1] + side for side in sides)
    given = _shared_count(first[:-1], second[:-1])
    if any(side[given]["role"] in _ASKING_ROLES for side in (first, second)):
        raise LazyDataError(OTHER_QUESTION)
    if isinstance(row.get("prompt"), list):
        prompt = _messages(row.pop("prompt"), "prompt", has_calls)
        if _shared_count(prompt, first) < len(prompt):
            raise LazyDataError("'chosen' is a whole conversation that does not begin with 'prompt'; remove one")
    del row["chosen"], row["rejected"]
    prompt = _take_system(row, first) + first[:given]
    return [Conversation(prompt + side[given:], len(prompt)) for side in (first, second)]


def _take_whole_pair_of_order_2(row: Row, has_calls: bool) -> list[Conversation] | None:
    """Do as `_take_whole_pair` for orders 1 and 2, in which messages had to be equal in every field."""
    if not (isinstance(row["chosen"], list) and isinstance(row["rejected"], list)):
        return None
    first, second = (_messages(row[name], name, has_calls) for name in ("chosen", "rejected"))
    if first[0]["role"] == "assistant" or first[0] != second[0]:
        return None
    if isinstance(prompt := row.get("prompt"), list) and prompt != row["chosen"][: len(prompt)]:
        raise LazyDataError("'chosen' is a whole conversation that does not begin with 'prompt'; remove one")
    del row["chosen"], row["rejected"]
    system = _take_system(row, first)
    are_equal = map(dict.__eq__, first[:-1], second[:-1])
    given = [*are_equal, False].index(False)
    return [Conversation(system + side, len(system) + given) for side in (first, second)]


def _gist(message: Message) -> list[str]:
    """Return what a message says, without its ids and other metadata."""
    said = [message.get(key) for key in ("reasoning_content", "function_call")]
    calls = message.get("tool_calls") or []
    calls = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    return [message["role"], *texts_in([message.get("content", message), said]), repr(calls)]


def _shared_count(first: list[Message], second: list[Message]) -> int:
    """Count the messages with which both lists begin."""
    for count, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other and _gist(one) != _gist(other):
            return count
    return min(len(first), len(second))


def _take_messages(row: Row, has_calls: bool) -> list[Message] | None:
    for name in LISTS:
        if name in row:
            return _messages(_take_parsed(row, name, list), name, has_calls)
    return None


def _take_examples(
    row: Row, prompt: Any, names: list[str], has_calls: bool, is_strict: bool
) -> list[Conversation | Continuation]:
    """Return an example of `prompt` with the answer in each of the columns `names`."""
    answers = {name: row.pop(name) for name in names}
    if isinstance(prompt, str) and all(isinstance(answer, str) for answer in answers.values()):
        return [Continuation(prompt, answer) for answer in answers.values()]
    before = _messages(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, "prompt", has_calls
    )
    system, examples = _take_system(row, before), []
    for name, answer in answers.items():
        after = _answer_messages(answer, name, has_calls)
        if is_strict and after[0]["role"] in _ASKING_ROLES:  # A whole conversation, whose start the prompt repeats.
            starts = range(min(2, len(after) - len(before)))
            start = next((at for at in starts if _shared_count(before, after[at:]) == len(before)), None)
            if start is not None:
                before, after = after[: start + len(before)], after[start + len(before) :]
        examples.append(Conversation(system + before + after, len(system) + len(before)))
    return list(examples)


def _answer_messages(answer: Any, name: str, has_calls: bool) -> list[Message]:
    answer = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
    return _messages([answer] if isinstance(answer, dict) else answer, name, has_calls)


def _take_alpaca_prompt(row: Row, name: str) -> list[Message]:
    """Return the messages of Alpaca's `history`, and a last question made of the columns `name` and `input`."""
    history, parts = _take_parsed(row, "history", list), [row.pop(name), row.pop("input", "")]
    if not all(isinstance(part, str) for part in parts):
        raise LazyDataError(f"'instruction' and 'input' hold {parts!r:.80}; give them text")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise LazyDataError(f"'history' holds {history!r:.80}; give it a list of [question, answer] pairs")
    texts = [*(text for pair in history for text in pair), "\n".join(filter(None, parts))]
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def _take_system(row: Row, messages: list[Message]) -> list[Message]:
    """Return the column `system` as a list of one message, or no message if `messages` begin with such a one."""
    is_new = row.get("system") and messages[0]["role"] != "system"
    return [{"role": "system", "content": row.pop("system")}] if is_new else []


def _messages(values: Any, name: str, has_calls: bool) -> list[Message]:
    """Return the messages in the value of the column `name`, each in the usual form."""
    if not isinstance(values, list) or not values:
        raise LazyDataError(f"{name!r} holds {values!r:.80}; give it a list of messages, or filter the row out")
    if isinstance(values[0], dict) and "input" in values[0] and not values[0].keys() & {"role", "from"}:
        values = [message for exchange in values for message in _messages_in_exchange(exchange)]
    return [_message(value, has_calls) for value in values]


def _messages_in_exchange(exchange: Any) -> list[Any]:
    """Return the messages in XTuner's `{"system", "input", "output"}`. Its other fields go with the answer."""
    roles = {"system": "system", "input": "user", "output": "assistant"}
    if not isinstance(exchange, dict) or not ("output" in exchange or exchange.keys() <= roles.keys()):
        return [exchange]
    asked = [{"role": roles[key], "content": exchange[key]} for key in ("system", "input") if exchange.get(key)]
    fields = {key: value for key, value in exchange.items() if key not in roles}
    return [*asked, fields | {"role": "assistant", "content": exchange.get("output")}]


def _message(value: Any, has_calls: bool) -> Message:
    """Return a message in the usual form. As in `apply_chat_template`, nulls go and reasoning gets its other names."""
    if not isinstance(value, dict):
        raise LazyDataError(f"{value!r:.80} is no message; write one as {{'role': 'user', 'content': '...'}}")
    if len(value) == 2 and value.get("role") in _KNOWN_ROLES and type(value.get("content")) is str:
        return value
    message = {key: field for key, field in value.items() if field is not None}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): field for key, field in message.items()}
    if "role" not in message:
        raise LazyDataError(f"the message {value!r:.80} has no 'role'; give it one, and a 'content', with .map")
    if (role := str(message["role"]).lower()) == "function_call":
        message |= {"role": "assistant"} | (_tool_call_fields(message.get("content")) if has_calls else {})
    elif (role := _ROLES.get(role, role)) in _KNOWN_ROLES:
        message["role"] = role
    else:  # Were it another word for the assistant, its turns would not be trained.
        raise LazyDataError(f"the role {role!r:.80} is not one of {list(_KNOWN_ROLES)}; rename it with .map")
    if not isinstance(message.get("content", ""), str | list) and message["role"] in ("user", "assistant"):
        raise LazyDataError(f"a message's content is {message['content']!r:.80}; give it text, or a list of parts")
    reasoning = next((message[key] for key in REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _tool_call_fields(text: Any) -> Message:
    """Return the fields of a message that makes the calls in `text`, which is JSON as ShareGPT keeps it."""
    calls = parsed_json(text, "function_call")
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise LazyDataError(f"a function_call holds {text!r:.80}; give it a JSON object with a name and arguments")
    return {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _take_parsed(row: Row, name: str, kind: type) -> Any:
    """Take a list or an object out of the column `name`, where it may be stored as JSON text."""
    value = parsed_json(row.pop(name, None) or None, name) or kind()
    if not isinstance(value, kind):
        raise LazyDataError(f"{name!r} holds {value!r:.80}; give it a {kind.__name__}, or that as JSON text")
    return value


def parsed_json(value: Any, name: str) -> Any:
    """Return the value of the field `name`, parsed if it is text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise LazyDataError(f"{name!r} holds {value!r:.80}, which is not JSON ({error}); correct it") from None
