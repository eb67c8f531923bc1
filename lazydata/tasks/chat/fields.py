"""What the columns of a row and the fields of a message mean, apart from those that make up the conversation."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from lazydata.base.errors import LazyDataError

_METADATA = re.compile(
    r"(.*_)?(u?u?ids?|index|key|hash|sources?|origin|urls?|scores?|ratings?|category|categories|class|labels?|tags?"
    r"|topics?|domain|subject|task|type|lang|language|license|licence|author|model|name|date|time|split|subset|dataset"
    r"|file|path|idx|(sub)+topic|difficulty|quality|status|version|timestamp|created_at|country)"
    r"|(meta|metadata|info)(_.*)?|.*_(meta|metadata|info)"
)
_MEDIA = re.compile(r"(image|audio|video)s?(_urls?|_paths?)?")
_ASKS = re.compile(
    r"((user|human|system|sys|input|task|source|src|starter|chat)_)?(prompt|instruction|question|query|queries|input"
    r"|(.*_)?(context|schema)|passage|paragraph|document|article|problem|option|choice|history|system|message|text"
    r"|conversation|tool|function|tool_call|function_call|code|snippet|table|evidence|story|stories|dialog|dialogue"
    r"|transcript|premise|hypothesis)s?(_(text|message|snippet))?"
)
_MAY_BE_AN_ID = re.compile(
    r"(.*_)?(context|schema)|passage|paragraph|document|article|problem|conversation|message|tool|function|code|table"
    r"|story|dialog|dialogue|transcript"
)
_ID = re.compile(r"[\w./:#@-]+|https?://\S+", re.ASCII)
_WORDS = re.compile(r"\w+(?: \w+)*")
_STRUCTURE = frozenset({"role", "from", "type", "id", "tool_call_id", "tool_use_id", "signature", "cache_control"})

WEIGHTS = frozenset({"weight", "loss_weight", "train"})
"""The marks that must be 0 or 1. Orders 1 and 2 chose their rows by these alone."""
EXCLUSIONS = frozenset({"masked", "no_loss", "ignore", "ignore_loss", "skip_loss", "no_train"})
"""The marks that exclude a message or a row when they are true."""
SWITCHES = WEIGHTS.union(
    EXCLUSIONS,
    {"loss", "loss_mask", "step_loss_mask", "loss_scale", "has_loss", "calculate_loss", "compute_loss"},
    {"training", "trainable", "train_on_turn", "do_train"},
)
MARKS = SWITCHES | {"label", "mask", "train_detail"}
LABELS = ("label", "labels")
ROW_MARKS = SWITCHES | {"weights", "sample_weight", *LABELS, "kto_tag", "desirable", "is_desirable", "is_correct"}
ANSWERS = frozenset({"answer", "output", "response", "completion", "reply", "solution", "target"})
"""The usual names of a column that holds an answer."""
YES, NO = ("1", "1.0", "true"), ("0", "0.0", "false")


@lru_cache(1024)
def kind_of(name: str) -> str:
    """Return "media", "question" for what an answer may depend on, "metadata", or "unknown"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", name).lower()
    kinds = {"media": _MEDIA, "question": _ASKS, "metadata": _METADATA}
    return next((kind for kind, pattern in kinds.items() if pattern.fullmatch(words)), "unknown")


def texts_in(value: Any) -> Iterator[str]:
    """Yield the texts in a JSON value that are not blank, without its roles, types and ids."""
    if isinstance(value, str):
        if core := value.strip():
            yield core
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key not in _STRUCTURE:
                yield from texts_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from texts_in(inner)


def notable_texts(name: str, value: Any) -> list[str]:
    """Return the texts of a column or field that the model may have been meant to see."""
    is_mark = name in MARKS or name in ROW_MARKS
    return [] if is_mark or kind_of(name) in ("metadata", "media") else list(texts_in(value))


def is_needed(name: str, value: Any) -> bool:
    """Tell whether an answer may depend on a column or field, which it does not on the mere id of a document."""
    is_id = isinstance(value, str) and _MAY_BE_AN_ID.fullmatch(name) and _ID.fullmatch(value)
    return kind_of(name) in ("question", "media") and not is_id


def is_written(text: str, rendered: str) -> bool:
    """Tell whether a template wrote `text`, perhaps as JSON or with its lines set in another way."""
    if text in rendered or json.dumps(text)[1:-1] in rendered:
        return True
    phrases = _WORDS.findall(text)
    return bool(phrases) and all(phrase in rendered for phrase in phrases)


def is_trained(message: Mapping[str, Any], names: frozenset[str] = MARKS) -> bool:
    """Tell whether the marks with these `names`, on a message and on its parts, let it be trained on."""
    content = message.get("content")
    if not isinstance(content, list) and names.isdisjoint(message):
        return True
    whole = _verdicts(message, names)
    parts = [_verdicts(part, names) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    if False not in (verdicts := whole.union(*parts)):
        return True
    if True not in verdicts and (whole or all(parts)):
        return False
    raise LazyDataError("a message's weights differ from each other; give it one for the whole, of 0 or 1")


def _verdicts(fields: Mapping[str, Any], names: frozenset[str]) -> set[bool]:
    """Return what the marks with these `names` say: True for training, and False against it."""
    verdicts = set()
    for name in names.intersection(fields):
        value = fields[name]
        is_binary = (word := str(value).lower()) in YES + NO
        if (name == "mask" and is_binary) or (name == "train_detail" and value):
            raise LazyDataError(f"it is not clear what a message's {name!r} marks; give it a 'weight' of 0 or 1")
        if not is_binary and (name in WEIGHTS or name == "loss_scale"):
            raise LazyDataError(f"a message has {name}={word:.20}; give its weights as 0 or 1")
        if is_binary and (name != "label" or isinstance(value, bool)):
            verdicts.add((word in YES) != (name in EXCLUSIONS))
    return verdicts
