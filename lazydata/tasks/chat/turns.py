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
    spans: dict[int, Span]
    """The characters of each assistant's message, by its index."""
    unrendered: list[str]
    """The role of each other message whose text the template leaves out."""


class _Text(NamedTuple):
    message: int
    kind: str
    may_vanish: bool


class _Outline(NamedTuple):
    """A marked text in parts, with a marker between each two. A place is a part and an offset in it."""

    parts: list[str]
    markers: list[int]
    places: dict[int, tuple[Span, Span]]
    unrendered: list[str]

    def filled(self, fillings: list[str] | None, text: str) -> Turns | None:
        """None unless `text` results when each marker is replaced by its filling, or by nothing."""
        pieces = [""] * (2 * len(self.parts) - 1)
        pieces[::2] = self.parts
        if fillings is not None:
            pieces[1::2] = [fillings[marker] for marker in self.markers]
        if "".join(pieces) != text:
            return None
        starts = [0, *accumulate(map(len, pieces))][::2]
        spans = {turn: (starts[a] + into, starts[b] + upto) for turn, ((a, into), (b, upto)) in self.places.items()}
        return Turns(spans, self.unrendered)


class TurnFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._of_shape = lru_cache(_SHAPES_KEPT)(self._outline_of_shape)
        self.tag_before = lru_cache(self._find_tag_before)

    def __reduce__(self) -> tuple[Any, ...]:
        return TurnFinder, (self._template,)

    def find(self, messages: list[Message], variables: dict[str, Any], text: str) -> Turns:
        """`text` is what the template makes of the two."""
        # Most templates only copy the texts, so conversations that differ in nothing else share an outline.
        fillings: list[str] = []
        shape, texts = _marked(messages, partial(_replaced, fillings))
        outline = self._of_shape(json.dumps([shape, variables], default=str), tuple(texts))
        if outline and (turns := outline.filled(fillings, text)):
            return turns
        if turns := self._outline(*_marked(messages, _inserted), variables).filled(None, text):
            return turns
        raise LazyDataError(f"the template changes this row's text so that its turns cannot be told apart{_UNPROVED}")

    def unrendered(self, messages: list[Message], variables: dict[str, Any], text: str) -> list[str]:
        """Return `Turns.unrendered` where no spans are wanted. The template must still write every answer."""
        if all(len(message) == 2 and str(message.get("content")).strip() in text for message in messages):
            return []
        marked, texts = _marked(messages, _inserted)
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
        # All that came before would make the cost grow with the square of the turns.
        asked = [own.message for own in texts if own.message < turn and messages[own.message]["role"] == "user"]
        opening = next((index for index, own in enumerate(messages) if own["role"] == "user"), 0)
        before = messages[:opening] + messages[asked[-1] : turn] if asked else messages[:turn]
        if before:
            start = self._start(render, before, whole, turn)
        else:  # No template can prompt for a first message, so its header is found after a question of ours.
            start = _matched(self._header, whole.text, max(whole.text.find(self._header), 0))
            if not self._header.strip() or self._header not in whole.text[:start]:
                raise LazyDataError(f"the template does not show where a first message by the assistant is{_UNPROVED}")
        ending, at = _Marked(render([*before, messages[turn]])).after_last_of(whole)
        end = max(start, _matched(ending.removesuffix(self._unasked_prompt), whole.text, at))
        # The tag that ends a turn may be another at the end of a conversation, or be the one that opens the next turn.
        tag, written = _CLOSING.match(whole.text, end), whole.text[start:end].rstrip()
        if tag and self._closing in (None, tag[1]) and not written.endswith(tag[1]):
            end = tag.end()
        return start, end

    def _start(self, render: Callable[..., str], before: list[Message], whole: "_Marked", turn: int) -> int:
        prompt, at = _Marked(render(before, prompts=True)).after_last_of(whole)
        start = _matched(prompt, whole.text, at)
        if whole.text[at:start].rstrip() != prompt.rstrip():
            # A prompt may open a thought that this turn lacks. It must at least have come to the assistant's header.
            closed = _matched(_Marked(render(before)).after_last_of(whole)[0], whole.text, at)
            header = whole.text[closed:start].strip()
            if start <= closed or not (header and self._is_header(header, whole.text, start)):
                raise LazyDataError(f"the template's prompt for message {turn + 1} is not in its text{_UNPROVED}")
        return _matched(self._unprompted_header, whole.text, start)

    def _is_header(self, header: str, text: str, end: int) -> bool:
        """A tag that opens any turn, with no name after it, is not yet the assistant's."""
        return not (_TAG.fullmatch(header) and self._probe.text.count(header) > 2 and text[end : end + 1].isalpha())

    @cached_property
    def _probe(self) -> "_Marked":
        return _Marked(self._template.render(_PROBE, {}))

    @cached_property
    def _header(self) -> str:
        render = partial(self._template.render, _PROBE[:1], {})
        prompt = render(prompts=True)
        return prompt[_matched(render(), prompt, 0) :]

    @cached_property
    def _ending(self) -> str:
        """What follows the last answer."""
        return _Marked(self._template.render(_PROBE[:2], {})).after_last_of(self._probe)[0]

    @cached_property
    def _unprompted_header(self) -> str:
        """What comes before every answer, in a template that cannot prompt for one."""
        try:
            if self._header.strip() or 1 not in self._probe.ends:
                return ""
            question, at = _Marked(self._template.render(_PROBE[:1], {}, prompts=True)).after_last_of(self._probe)
        except LazyDataError:
            return ""
        return self._probe.text[_matched(question, self._probe.text, at) : self._probe.text.index(_marker(1))].rstrip(
            " "
        )

    @cached_property
    def _unasked_prompt(self) -> str:
        """Some templates end every conversation with the header of one more answer."""
        rest = self._ending[tag.end() :] if (tag := _CLOSING.search(self._ending)) else ""
        is_prompt = self._template.render(_PROBE[:1], {}, prompts=True).endswith(rest)
        return rest if is_prompt and not self._probe.text.startswith(self._ending, self._probe.ends.get(1, 0)) else ""

    @cached_property
    def _closing(self) -> str | None:
        """What first follows an answer when the conversation goes on. None if the template has no end for a turn."""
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
        """What follows the last marker that both have, and where `other` has that marker."""
        if not (shared := self.ends.keys() & other.ends.keys()):
            return self.text, 0
        last = max(shared, key=self.ends.__getitem__)
        return self.text[self.ends[last] :], other.ends[last]

    def place(self, offset: int) -> Span:
        ends = [0, *(match.end() for match in self._found if match.end() <= offset)]
        return len(ends) - 1, offset - ends[-1]


def _matched(expected: str, text: str, start: int) -> int:
    """How far `text` agrees with `expected` from `start` on, in whole tags and words."""
    if text.startswith(expected, start):
        return start + len(expected)
    for ours, theirs in zip(_ATOM.finditer(expected), _ATOM.finditer(text, start), strict=False):
        if ours[0] != theirs[0]:
            break
        start = theirs.end()
    return start


def _marker(number: int) -> str:
    return f"QZXJ{number}JXZQ"


def _replaced(fillings: list[str], text: str, number: int) -> str:
    """The whitespace at its ends stays, since a template may trim it."""
    fillings.append(core := text.strip())
    return _marker(number) if len(core) == len(text) else text.replace(core, _marker(number), 1)


def _inserted(text: str, number: int) -> str:
    """Not at the very end, where a template may look for a tag."""
    at = match.end() if (match := _UP_TO_A_WORD.match(text)) else len(text.rstrip())
    return text[:at] + _marker(number) + text[at:]


def _marked(messages: list[Message], mark: Callable[[str, int], str]) -> tuple[list[Message], list[_Text]]:
    """A copy in which `mark` has been applied to each text that is not blank, and what those texts are."""
    texts: list[_Text] = []

    def marked(value: Any, index: int, kind: str) -> Any:
        if not isinstance(value, str) or not value or value.isspace():
            return value
        texts.append(_Text(index, kind, kind == "reasoning" or value.rstrip().endswith("</think>")))
        return mark(value, len(texts) - 1)

    def inner(values: list[Any], index: int, key: str, kind: str) -> Iterator[Any]:
        for value in values:
            if isinstance(value, dict) and isinstance(value.get("function"), dict):
                yield value | {"function": next(inner([value["function"]], index, key, kind))}
            else:
                yield (
                    value | {key: marked(value[key], index, kind)}
                    if isinstance(value, dict) and key in value
                    else value
                )

    copies = [dict(message) for message in messages]
    for index, own in enumerate(copies):
        if isinstance(content := own.get("content"), list):
            own["content"] = list(inner(content, index, "text", "content"))
        elif content is not None:
            own["content"] = marked(content, index, "content")
        if reasoning := own.get("reasoning_content"):
            names = [name for name in REASONING if own.get(name) == reasoning]
            own |= dict.fromkeys(names, marked(reasoning, index, "reasoning"))
        if isinstance(calls := own.get("tool_calls"), list):
            own["tool_calls"] = list(inner(calls, index, "name", "tool call"))
        if "function_call" in own:
            own["function_call"] = next(inner([own["function_call"]], index, "name", "function_call"))
    return copies, texts


_PROBE = [{"role": role, "content": _marker(turn)} for turn, role in enumerate(["user", "assistant"] * 2)]
