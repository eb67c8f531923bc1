"""From the usual shapes of chat and preference rows to messages. Whatever a row has of its own is left as it is."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

import pyarrow as pa

from lazydata.errors import LazyDataError
from lazydata.values.json_text import JSON, values_of

Message = dict[str, Any]
Row = dict[str, Any]

COLUMNS = (
    *("messages", "conversations", "conversation", "prompt", "completion", "chosen", "rejected"),
    *("instruction", "question", "input", "output", "history", "system", "tools", "chat_template_kwargs"),
)
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "environment")
_RENAME = "rename its columns with ld.source(..., columns={'its name': 'ours'}), or convert it with .map"


class Conversation(NamedTuple):
    messages: list[Message]
    given: int = 0
    """How many of them are a prompt, and so not to be trained on."""


class Continuation(NamedTuple):
    """Plain text, for which no template is used."""

    prompt: str
    completion: str


def rows_of(batch: pa.RecordBatch) -> Iterator[Row]:
    """With the columns that any shape has, and no nulls."""
    names = [name for name in batch.schema.names if name in COLUMNS]
    columns = [_values(batch[name]) for name in names]
    for index in range(len(batch)):
        yield {name: own[index] for name, own in zip(names, columns, strict=True) if own[index] is not None}


def _values(column: pa.Array) -> list[Any]:
    if column.type == JSON or not (column.type.num_fields or isinstance(column.type, pa.JsonType)):
        return values_of(column)
    return [_as_written(value, column.type) for value in column.to_pylist()]


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """A table gives every object the keys of all others, as nulls. Those are taken out again."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {name: _as_written(own, kind.field(name).type) for name, own in value.items() if own is not None}
    if pa.types.is_map(kind):
        return {name: _as_written(own, kind.item_type) for name, own in value}
    return [_as_written(own, kind.value_type) for own in value] if isinstance(value, list) else value


def variables_of(row: Row) -> dict[str, Any]:
    """What a template gets besides the messages. An empty list of tools would make some announce tools."""
    variables = _parsed(row, "chat_template_kwargs", dict)
    if tools := _parsed(row, "tools", list):
        if not all(isinstance(tool, dict) for tool in tools):
            raise LazyDataError(f"'tools' holds {tools!r:.80}; give it a list of JSON schemas")
        variables = variables | {"tools": tools}
    return variables


def example_of(row: Row, *, has_calls: bool) -> Conversation | Continuation:
    """`has_calls` says whether the template can write tool calls."""
    if (messages := _listed(row, has_calls)) is not None:
        return Conversation(messages)
    if "prompt" in row and "completion" in row:
        return _joined(row, row["prompt"], "completion", has_calls)
    if "instruction" in row and "output" in row:
        return _joined(row, _alpaca_prompt(row), "output", has_calls)._replace(given=0)  # type: ignore[call-arg]
    raise LazyDataError(
        "the row has none of the shapes of a chat: messages, conversations, prompt and completion, or instruction and "
        f"output. Of those columns it has values in {list(row)}; {_RENAME}"
    )


def pair_of(row: Row, *, has_calls: bool) -> list[Conversation | Continuation]:
    """The chosen and the rejected example, which have the same prompt."""
    if "chosen" not in row or "rejected" not in row:
        raise LazyDataError(f"the row needs values in 'chosen' and 'rejected', and has them in {list(row)}; {_RENAME}")
    chosen, rejected = row["chosen"], row["rejected"]
    if "instruction" not in row and (name := next((own for own in ("question", "input") if row.get(own)), None)):
        row = {key: value for key, value in row.items() if key != name} | {"instruction": row[name]}
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071 - By characters, as wanted.
        if shared and not row.keys() & {"prompt", "instruction", "messages", "conversations", "conversation"}:
            return [Continuation(shared, text[len(shared) :]) for text in (chosen, rejected)]
    elif isinstance(chosen, list) and isinstance(rejected, list):
        first, second = (_messages(row[name], name, has_calls) for name in ("chosen", "rejected"))
        # Whole conversations may have a prompt beside them that only repeats their start.
        is_whole = first[0]["role"] != "assistant" and first[0] == second[0]
        if is_whole:
            if isinstance(prompt := row.get("prompt"), list) and prompt != chosen[: len(prompt)]:
                raise LazyDataError("'chosen' is a whole conversation that does not begin with 'prompt'; remove one")
            same = [one == other for one, other in zip(first[:-1], second[:-1], strict=False)]
            shared_count = [*same, False].index(False)
            system = _system(row, first)
            return [Conversation(system + own, len(system) + shared_count) for own in (first, second)]
    prompt = row["prompt"] if "prompt" in row else _alpaca_prompt(row) if "instruction" in row else None
    if prompt is None:
        if (prompt := _listed(row, has_calls)) is None:
            raise LazyDataError(f"'chosen' and 'rejected' begin differently, and the row has no 'prompt'; {_RENAME}")
        if prompt[-1]["role"] == "assistant":
            raise LazyDataError("the messages before 'chosen' end with an answer already; take it off with .map")
    return [_joined(row, prompt, name, has_calls) for name in ("chosen", "rejected")]


def _listed(row: Row, has_calls: bool) -> list[Message] | None:
    for name in "messages", "conversations", "conversation":
        if name in row:
            messages = _messages(_parsed(row, name, list), name, has_calls)
            return _system(row, messages) + messages if "system" in row else messages
    return None


def _joined(row: Row, prompt: Any, name: str, has_calls: bool) -> Conversation | Continuation:
    answer = row[name]
    if isinstance(prompt, str) and isinstance(answer, str):
        if row.get("system"):
            raise LazyDataError("plain text has no place for 'system'; name the prompt's column 'instruction'")
        return Continuation(prompt, answer)
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    answer = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
    before = _messages(prompt, "prompt", has_calls)
    before = _system(row, before) + before
    after = _messages([answer] if isinstance(answer, dict) else answer, name, has_calls)
    return Conversation(before + after, len(before))


def _alpaca_prompt(row: Row) -> list[Message]:
    history, parts = _parsed(row, "history", list), [row["instruction"], row.get("input", "")]
    if not all(isinstance(part, str) for part in parts):
        raise LazyDataError(f"'instruction' and 'input' hold {parts!r:.80}; give them text")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise LazyDataError(f"'history' holds {history!r:.80}; give it a list of [question, answer] pairs")
    texts = [*(text for pair in history for text in pair), "\n".join(filter(None, parts))]
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def _system(row: Row, messages: list[Message]) -> list[Message]:
    is_new = row.get("system") and messages[0]["role"] != "system"
    return [{"role": "system", "content": row["system"]}] if is_new else []


def _messages(values: Any, name: str, has_calls: bool) -> list[Message]:
    if not isinstance(values, list) or not values:
        raise LazyDataError(f"{name!r} holds {values!r:.80}; give it a list of messages, or filter the row out")
    return [_message(value, has_calls) for value in values]


def _message(value: Any, has_calls: bool) -> Message:
    """Nulls are left out and reasoning gets its other names, as in `apply_chat_template`."""
    if not isinstance(value, dict):
        raise LazyDataError(f"{value!r:.80} is no message; write one as {{'role': 'user', 'content': '...'}}")
    if len(value) == 2 and value.get("role") in _KNOWN_ROLES and type(value.get("content")) is str:
        return value
    message = {key: own for key, own in value.items() if own is not None}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): own for key, own in message.items()}
    if (role := str(message.get("role"))) == "function_call":
        message |= {"role": "assistant"} | (_calls(message.get("content")) if has_calls else {})
    elif (role := _ROLES.get(role, role)) in _KNOWN_ROLES:
        message["role"] = role
    else:  # Were it another word for the assistant, its turns would not be trained.
        raise LazyDataError(f"the role {role!r:.80} is not one of {list(_KNOWN_ROLES)}; rename it with .map")
    if not isinstance(message.get("content", ""), str | list) and message["role"] in ("user", "assistant"):
        raise LazyDataError(f"a message's content is {message['content']!r:.80}; give it text, or a list of parts")
    reasoning = next((message[key] for key in REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _calls(text: Any) -> Message:
    """ShareGPT keeps a turn's calls as JSON text."""
    calls = _loads(text, "function_call")
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise LazyDataError(f"a function_call holds {text!r:.80}; give it a JSON object with a name and arguments")
    return {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _parsed(row: Row, name: str, kind: type) -> Any:
    """A list or object, which may be stored as JSON text."""
    value = _loads(row.get(name) or None, name) or kind()
    if not isinstance(value, kind):
        raise LazyDataError(f"{name!r} holds {value!r:.80}; give it a {kind.__name__}, or that as JSON text")
    return value


def _loads(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise LazyDataError(f"{name!r} holds {value!r:.80}, which is not JSON ({error}); correct it") from None
