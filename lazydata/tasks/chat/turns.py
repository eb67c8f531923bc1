"""Finds what the assistant wrote in the text of any chat template, by asking the template itself.

Each text of a conversation gets a marker, which shows where the template puts it. A turn begins where the template's
own prompt for it ends, and ends where the template would end a conversation that stopped there. Both are measured from
the nearest marker, so it does not matter that a template may write earlier turns in another way once more follow.
Without its markers the text must equal the real one.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.tasks.chat.shapes import REASONING, Message
from lazydata.tasks.chat.template import ChatTemplate

_MARKER = re.compile(r"QZXJ(\d+)JXZQ")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_CLOSING = re.compile(rf"({_TAG.pattern})(?:\s+(?={_TAG.pattern}))?")
_UP_TO_A_WORD = re.compile(r".*\w(?![^<>\s]*>)", re.DOTALL)  # The last that is not inside a tag.
_SHAPES_KEPT = 256
_UNPROVED = "; pass loss='all', or another template="

Span = tuple[int, int]


class Turns(NamedTuple):
    """Where a template has put the messages of one conversation."""

    spans: dict[int, Span]
    """The characters of each assistant's message, by its index."""
    unrendered: list[str]
    """The role of each other message whose text the template leaves out."""


class _Text(NamedTuple):
    """A text that has a marker: the index of its message, its kind, and whether a template may leave it out."""

    message: int
    kind: str
    may_vanish: bool


class _Outline(NamedTuple):
    """A marked text in parts, with a marker between each two. A place is a part and an offset in it."""

    parts: list[str]
    markers: list[int]
    places: dict[int, tuple[Span, Span]]
    unrendered: list[str]

    def fill(self, fillings: list[str] | None, text: str) -> Turns | None:
        """Return the turns, or None unless `text` results when each marker is replaced by its filling or removed."""
        pieces = [""] * (2 * len(self.parts) - 1)
        pieces[::2] = self.parts
        if fillings is not None:
            pieces[1::2] = [fillings[marker] for marker in self.markers]
        if "".join(pieces) != text:
            return None
        starts = [0, *accumulate(map(len, pieces))][::2]
        spans = {
            turn: (starts[first_part] + start, starts[last_part] + end)
            for turn, ((first_part, start), (last_part, end)) in self.places.items()
        }
        return Turns(spans, self.unrendered)


class TurnFinder:
    """Finds the assistant's turns in the texts of one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._of_shape = lru_cache(_SHAPES_KEPT)(self._outline_of_shape)
        self.tag_before = lru_cache(self._find_tag_before)

    def __reduce__(self) -> tuple[Any, ...]:
        return TurnFinder, (self._template,)

    def find(self, messages: list[Message], variables: dict[str, Any], text: str) -> Turns:
        """Return the turns in `text`, which is what the template makes of the messages and the variables."""
        # Most templates only copy the texts, so conversations that differ in nothing else share an outline.
        fillings: list[str] = []
        shape, texts = _mark_texts(messages, partial(_replace_with_marker, fillings))
        outline = self._of_shape(json.dumps([shape, variables], default=str), tuple(texts))
        if outline and (turns := outline.fill(fillings, text)):
            return turns
        if turns := self._outline(*_mark_texts(messages, _insert_marker), variables).fill(None, text):
            return turns
        raise LazyDataError(f"the template changes this row's text so that its turns cannot be told apart{_UNPROVED}")

    def unrendered(self, messages: list[Message], variables: dict[str, Any], text: str) -> list[str]:
        """Return `Turns.unrendered` where no spans are wanted. The template must still write every answer."""
        if all(len(message) == 2 and str(message.get("content")).strip() in text for message in messages):
            return []
        marked, texts = _mark_texts(messages, _insert_marker)
        return _unwritten_roles(marked, texts, _Marked(self._template.render(marked, variables)))

    @cached_property
    def last_ending(self) -> str | None:
        """What the template writes after a conversation's last answer. None if it needs a row's variables to tell."""
        try:
            return self._ending.strip()
        except LazyDataError:
            return None

    def _find_tag_before(self, role: str) -> str | None:
        """Return the tag that follows an answer when a message of this role comes next."""
        try:
            probe = _Marked(self._template.render([*_PROBE[:2], _PROBE[2] | {"role": role}], {}))
        except LazyDataError:
            return None
        tag = _TAG.match(probe.text[probe.ends.get(1, 0) :].lstrip())
        return tag[0] if tag else None

    def _outline_of_shape(self, shape: str, texts: tuple[_Text, ...]) -> _Outline | None:
        messages, variables = json.loads(shape)
        try:
            return self._outline(messages, list(texts), variables)
        except LazyDataError:  # The real texts may fare better.
            return None

    def _outline(self, messages: list[Message], texts: list[_Text], variables: dict[str, Any]) -> _Outline:
        """Return where the template puts each answer among marked messages, or refuse if that cannot be proved."""
        render = partial(self._template.render, variables=variables)
        whole = _Marked(render(messages))
        if any(marker >= len(texts) for marker in whole.ends):
            raise LazyDataError(f"the row holds text that is used to find its turns, such as QZXJ0JXZQ{_UNPROVED}")
        roles = _unwritten_roles(messages, texts, whole)
        places, done = {}, 0
        for turn in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            start, end = self._span(render, messages, texts, whole, turn)
            inside = {marker for marker, at in whole.ends.items() if start < at <= end}
            if start < done or inside != {marker for marker in whole.ends if texts[marker].message == turn}:
                raise LazyDataError(f"the template mixes message {turn + 1} with the text of others{_UNPROVED}")
            places[turn], done = (whole.place(start), whole.place(end)), end
        parts = _MARKER.split(whole.text)
        return _Outline(parts[::2], list(map(int, parts[1::2])), places, roles)

    def _span(
        self, render: Callable[..., str], messages: list[Message], texts: list[_Text], whole: "_Marked", turn: int
    ) -> Span:
        """Return the characters of the assistant's message `turn` in the `whole` marked text."""
        # All that came before would make the cost grow with the square of the turns.
        asked = [text.message for text in texts if text.message < turn and messages[text.message]["role"] == "user"]
        opening = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        before = messages[:opening] + messages[asked[-1] : turn] if asked else messages[:turn]
        if before:
            start = self._start(render, before, whole, turn)
        else:  # No template can prompt for a first message, so its header is found after a question of ours.
            start = _end_of_match(self._header, whole.text, max(whole.text.find(self._header), 0))
            if not self._header.strip() or self._header not in whole.text[:start]:
                raise LazyDataError(f"the template does not show where a first message by the assistant is{_UNPROVED}")
        ending, at = _Marked(render([*before, messages[turn]])).after_last_of(whole)
        end = max(start, _end_of_match(ending.removesuffix(self._unasked_prompt), whole.text, at))
        # The tag that ends a turn may be another at the end of a conversation, or be the one that opens the next turn.
        tag, written = _CLOSING.match(whole.text, end), whole.text[start:end].rstrip()
        if tag and self._closing in (None, tag[1]) and not written.endswith(tag[1]):
            end = tag.end()
        return start, end

    def _start(self, render: Callable[..., str], before: list[Message], whole: "_Marked", turn: int) -> int:
        """Return where the template's prompt for the message `turn` ends in the `whole` marked text."""
        prompt, at = _Marked(render(before, prompts=True)).after_last_of(whole)
        start = _end_of_match(prompt, whole.text, at)
        if whole.text[at:start].rstrip() != prompt.rstrip():
            # A prompt may open a thought that this turn lacks. It must at least have come to the assistant's header.
            closed = _end_of_match(_Marked(render(before)).after_last_of(whole)[0], whole.text, at)
            header = whole.text[closed:start].strip()
            if start <= closed or not (header and self._is_header(header, whole.text, start)):
                raise LazyDataError(f"the template's prompt for message {turn + 1} is not in its text{_UNPROVED}")
        return _end_of_match(self._unprompted_header, whole.text, start)

    def _is_header(self, header: str, text: str, end: int) -> bool:
        """Tell whether `header` opens the assistant's turn. A tag that opens any turn does not until a name follows."""
        return not (_TAG.fullmatch(header) and self._probe.text.count(header) > 2 and text[end : end + 1].isalpha())

    @cached_property
    def _probe(self) -> "_Marked":
        """The template's text for a sample conversation of two questions and two answers."""
        return _Marked(self._template.render(_PROBE, {}))

    @cached_property
    def _header(self) -> str:
        """The text that the template adds to prompt for an answer."""
        render = partial(self._template.render, _PROBE[:1], {})
        prompt = render(prompts=True)
        return prompt[_end_of_match(render(), prompt, 0) :]

    @cached_property
    def _ending(self) -> str:
        """The text that the template writes after the last answer."""
        return _Marked(self._template.render(_PROBE[:2], {})).after_last_of(self._probe)[0]

    @cached_property
    def _unprompted_header(self) -> str:
        """The text that comes before every answer, in a template that cannot prompt for one."""
        try:
            if self._header.strip() or 1 not in self._probe.ends:
                return ""
            question, at = _Marked(self._template.render(_PROBE[:1], {}, prompts=True)).after_last_of(self._probe)
        except LazyDataError:
            return ""
        probe = self._probe.text
        return probe[_end_of_match(question, probe, at) : probe.index(_marker(1))].rstrip(" ")

    @cached_property
    def _unasked_prompt(self) -> str:
        """The header of one more answer, with which some templates end every conversation. Otherwise it is empty."""
        rest = self._ending[tag.end() :] if (tag := _CLOSING.search(self._ending)) else ""
        is_prompt = self._template.render(_PROBE[:1], {}, prompts=True).endswith(rest)
        return rest if is_prompt and not self._probe.text.startswith(self._ending, self._probe.ends.get(1, 0)) else ""

    @cached_property
    def _closing(self) -> str | None:
        """The tag or word that follows an answer when the conversation goes on. None if turns have no end."""
        if self.last_ending == "":
            return None
        following = _ATOM.match(self._probe.text[self._probe.ends.get(1, 0) :].lstrip())
        return following[0] if following else ""


def _unwritten_roles(messages: list[Message], texts: list[_Text], whole: "_Marked") -> list[str]:
    """Return the role of each text that the template leaves out, and refuse to lose an answer."""
    missing = [text for marker, text in enumerate(texts) if marker not in whole.ends]
    for text in missing:
        if messages[text.message]["role"] == "assistant" and not text.may_vanish:
            raise LazyDataError(
                f"the template leaves out the {text.kind} of message {text.message + 1}, which the model should "
                "learn; use a template that writes it, or change the row's shape with .map"
            )
    return [role for text in missing if (role := messages[text.message]["role"]) != "assistant"]


class _Marked:
    """A template's text with markers in it."""

    def __init__(self, text: str) -> None:
        self.text, self._found = text, list(_MARKER.finditer(text))
        # A tool's name may come again in its result.
        self.ends = {int(match[1]): match.end() for match in reversed(self._found)}

    def after_last_of(self, other: "_Marked") -> tuple[str, int]:
        """Return the text after the last marker that `other` has too, and where that marker ends in `other`."""
        if not (shared := self.ends.keys() & other.ends.keys()):
            return self.text, 0
        last = max(shared, key=self.ends.__getitem__)
        return self.text[self.ends[last] :], other.ends[last]

    def place(self, offset: int) -> Span:
        """Return the part between markers that holds `offset`, and the offset within that part."""
        ends = [0, *(match.end() for match in self._found if match.end() <= offset)]
        return len(ends) - 1, offset - ends[-1]


def _end_of_match(expected: str, text: str, start: int) -> int:
    """Return how far `text` agrees with `expected` from `start` on, in whole tags and words."""
    if text.startswith(expected, start):
        return start + len(expected)
    for ours, theirs in zip(_ATOM.finditer(expected), _ATOM.finditer(text, start), strict=False):
        if ours[0] != theirs[0]:
            break
        start = theirs.end()
    return start


def _marker(number: int) -> str:
    return f"QZXJ{number}JXZQ"


def _replace_with_marker(fillings: list[str], text: str, number: int) -> str:
    """Replace a text by its marker, and add it to `fillings`. Its outer whitespace stays, for a template to trim."""
    fillings.append(core := text.strip())
    return _marker(number) if len(core) == len(text) else text.replace(core, _marker(number), 1)


def _insert_marker(text: str, number: int) -> str:
    """Return a text with its marker after the last word. At the very end a template may look for a tag."""
    at = match.end() if (match := _UP_TO_A_WORD.match(text)) else len(text.rstrip())
    return text[:at] + _marker(number) + text[at:]


def _mark_texts(messages: list[Message], mark: Callable[[str, int], str]) -> tuple[list[Message], list[_Text]]:
    """Return a copy of the messages with `mark` applied to each text that is not blank, and what those texts are."""
    texts: list[_Text] = []

    def mark_text(value: Any, index: int, kind: str) -> Any:
        if not isinstance(value, str) or not value or value.isspace():
            return value
        texts.append(_Text(index, kind, kind == "reasoning" or value.rstrip().endswith("</think>")))
        return mark(value, len(texts) - 1)

    def mark_field(values: list[Any], index: int, key: str, kind: str) -> Iterator[Any]:
        for value in values:
            if isinstance(value, dict) and isinstance(value.get("function"), dict):
                yield value | {"function": next(mark_field([value["function"]], index, key, kind))}
            elif isinstance(value, dict) and key in value:
                yield value | {key: mark_text(value[key], index, kind)}
            else:
                yield value

    copies = [dict(message) for message in messages]
    for index, message in enumerate(copies):
        if isinstance(content := message.get("content"), list):
            message["content"] = list(mark_field(content, index, "text", "content"))
        elif content is not None:
            message["content"] = mark_text(content, index, "content")
        if reasoning := message.get("reasoning_content"):
            names = [name for name in REASONING if message.get(name) == reasoning]
            message |= dict.fromkeys(names, mark_text(reasoning, index, "reasoning"))
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = list(mark_field(calls, index, "name", "tool call"))
        if "function_call" in message:
            message["function_call"] = next(mark_field([message["function_call"]], index, "name", "function_call"))
    return copies, texts


_PROBE = [{"role": role, "content": _marker(turn)} for turn, role in enumerate(["user", "assistant"] * 2)]
