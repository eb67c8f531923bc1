"""JSON that is not one object to a line: arrays, an array under a key, and indented objects."""

import codecs
import re
from collections.abc import Iterator, Sequence

import numpy as np

from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.base.rows import Together
from lazydata.sources.base.files import Range, shown
from lazydata.sources.base.session import KB
from lazydata.sources.formats.columns import MissingColumn
from lazydata.sources.formats.damage import Damage, damaged, skip
from lazydata.sources.formats.json.by_line import rows_within
from lazydata.sources.formats.json.jsonl import JsonLinesFile
from lazydata.sources.formats.json.squad import SquadFile, is_squad
from lazydata.sources.formats.json.tables import is_named_by_line, may_be_table, table_lines, table_under
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES, TOO_LARGE
from lazydata.sources.formats.lines import Lines
from lazydata.sources.transport.handle import Handle

_HEAD_BYTES = 64 * KB
# Neither a line of JSON Lines that is a list, nor hidden by a stray first item.
_ARRAY = re.compile(rb'\s*\[(?!.*\]\s*\n\s*\{)\s*(?:(?:[\w.+-]+\s*,\s*)*\{|\]|"(?!.*\]\s*\n\[))')
_FLAT = rb'[^"{}]++|"(?:[^"\\]++|\\.)*+"'  # A string, or any JSON between strings and braces.
_MESSAGES = rb'\[\s*\{(?:%s|\{(?:%s)*+\})*?"(?:role|from)"\s*:' % (_FLAT, _FLAT)
_CONVERSATION, _CONVERSATIONS = re.compile(rb"\s*" + _MESSAGES), re.compile(rb"\s*\[\s*" + _MESSAGES)
_LIST_ON_EACH_LINE = re.compile(rb"\s*\[.*\]\s*\n\s*\[")
_LIST = re.compile(rb"\s*\[")
_ONE_LINE = re.compile(rb"\s*\[.*\s*\Z")
_ONLY_TEXTS = re.compile(rb'\s*"(?:[^"\\\n]++|\\.)*+"\s*(?:\n\s*"|\Z)')
_TEXT_LINE = re.compile(rb'^[ \t\r]*(".*)', re.MULTILINE)
_QUESTIONS = re.compile(rb'"(?:qas|paragraphs)"\s*:\s*\[')
_INDENTED = re.compile(rb'\s*\{[ \t]*[\r\n]\s*"')
_KEY_OF_ARRAY = re.compile(rb'"([\w -]+)"\s*:\s*\[\s*[{"]')
# The slots of the scanner's state, and the values of its phase.
_DEPTH, _IN_STRING, _ESCAPED, _MATCHED, _PHASE = range(5)
_BEFORE, _INSIDE, _AFTER, _TRAILING = range(4)


def open_json(
    handle: Handle, columns: Sequence[str] | None, *, field: str | None = None, json_columns: Sequence[str] = ()
) -> SquadFile | JsonLinesFile:
    """Open any kind of JSON file. The kinds share their extensions, so the first bytes tell them apart."""
    with handle.inflate() as stream:
        head = stream.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
    if field is None and is_squad(head):
        return SquadFile(handle, columns)
    lines = _lines_of(handle, head, columns, json_columns) if field is None else JsonItems(handle, 2, field)
    try:
        return (_ObjectsFile if field is None else JsonLinesFile)(handle, columns, lines, json_columns)
    except _NoList:
        if field is None or (lines := table_under(handle, field)) is None:
            raise
        return JsonLinesFile(handle, columns, lines, json_columns)
    except MissingColumn as error:
        if field is None and "question" in (columns or ()) and _QUESTIONS.search(head):
            return SquadFile(handle, columns)
        if field is not None or _ARRAY.match(head) or not (key := _KEY_OF_ARRAY.search(head)):
            raise
        raise MissingColumn(f"{error}. If its rows are in a list, pass field={key[1].decode()!r}") from None


def _lines_of(handle: Handle, head: bytes, columns: Sequence[str] | None, json_columns: Sequence[str]) -> Lines | None:
    """Return what gives the file's rows one to a line, or None if it is written that way."""
    if not handle.session.block_sizes.is_lenient:
        if _CONVERSATIONS.match(head):
            return JsonItems(handle, 1)
        # A single list of messages is a table of them, unless the file's name says that a line is a row.
        is_by_line = _LIST_ON_EACH_LINE.match(head) or (is_named_by_line(handle) and _ONE_LINE.match(head))
        if is_by_line and _CONVERSATION.match(head):
            return None
    if _ARRAY.match(head):
        return JsonItems(handle, 1)
    if _ONLY_TEXTS.match(head):
        return TextLines(handle)
    lines = table_lines(handle, head, columns, json_columns)
    return JsonItems(handle, 0) if lines is None and _INDENTED.match(head) else lines


class _NoList(LazyDataError):
    """The key that `field=` names is missing, or holds no list."""


class _ObjectsFile(JsonLinesFile):
    def decode_alike(self, contents: list[bytes]) -> Together | None:
        """Return the rows of files of JSON Lines, or of one indented object each."""
        # Whether a list is one row or many depends on the rest of its file.
        if any(
            is_squad(content) or may_be_table(content, len(content)) or _LIST.match(content) for content in contents
        ):
            return None
        return self.decode_lines([text.replace(b"\n", b"\r") if _INDENTED.match(text) else text for text in contents])


class TextLines(Lines):
    """A JSON string on each line, which becomes the column `text`."""

    def chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[bytes]:
        return map(_wrap_texts_in_objects, super().chunks(block, chunk_bytes, read_ahead=read_ahead))


def _wrap_texts_in_objects(lines: bytes) -> bytes:
    return _TEXT_LINE.sub(rb'{"text":\1}', lines)


class JsonItems(Lines):
    """The values at one depth of a JSON file, rewritten one to a line as they stream by. The file is one block."""

    def __init__(self, handle: Handle, depth: int, field: str = "") -> None:
        super().__init__(handle)
        self.block_count = 1
        self._depth = depth
        self._field = field

    def byte_ranges(self, block: int) -> list[Range]:
        return [(0, self._handle.file.size)]

    def locate(self, block: int, line: int) -> str:
        return f"item {line}"

    def chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[bytes]:
        """Yield chunks of items, one to a line. If the first is a string, each string becomes the column `text`."""
        are_texts = None
        for chunk in super().chunks(block, chunk_bytes, read_ahead=read_ahead):
            if are_texts is None and (start := chunk.lstrip()[:1]):
                are_texts = start == b'"'
            yield _wrap_texts_in_objects(chunk) if are_texts else chunk

    def _chunks(self, block: int, chunk_bytes: int, ranges: list[Range]) -> Iterator[bytes]:
        """Yield the file's items in chunks, one to a line, and report an item that is too large or a broken end."""
        state = np.zeros(_PHASE + 1, np.int64)
        state[_PHASE] = _BEFORE if self._depth else _INSIDE
        key = np.frombuffer(self._field.encode(), np.uint8)
        held: list[bytes] = []
        items = size = 0
        with self._handle.inflate(ranges) as stream:
            while state[_PHASE] != _TRAILING and (data := stream.read(chunk_bytes)):
                self._handle.session.check()
                data = _to_lines(np.frombuffer(data, np.uint8), self._depth, key, state).tobytes()
                if end := data.rfind(b"\n") + 1:
                    start = data.index(b"\n") if size > MAX_DOCUMENT_BYTES else 0
                    yield b"".join([*held, data[start:end]])
                    held, size = [], 0
                    items += data.count(b"\n")
                if size <= MAX_DOCUMENT_BYTES:
                    held.append(data[end:])
                    size += len(data) - end
                    if size > MAX_DOCUMENT_BYTES:
                        held.clear()
                        damaged(self._handle, self.locate(0, items), TOO_LARGE)
        if state[_PHASE] == _BEFORE:
            raise _NoList(
                f"{shown(self._handle.file.location)} has no list under the top-level key {self._field!r}, nor "
                "columns of equal length; check field="
            )
        if state[_PHASE] == _TRAILING:
            cause = "text follows the end of the JSON; put all rows in one list"
            skip(self._handle, Damage.at(self._handle, self.locate(0, items), cause), "blocks")
        elif state[_DEPTH] or state[_IN_STRING]:
            cause = "the JSON ends before a bracket or quote is closed; correct it, or replace it if it is cut short"
            damaged(self._handle, self.locate(0, items), cause, rows=rows_within(b"".join(held)))
        else:
            yield b"".join(held)


@kernel
def _to_lines(data: np.ndarray, item_depth: int, key: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Rewrite `data` with one item to a line, going on from `state` and updating it.

    This follows strings and brackets only; the parser of the lines checks the rest.
    """
    lines = np.empty(2 * len(data), np.uint8)
    size = 0
    depth, in_string, escaped, matched, phase = state[0], state[1], state[2], state[3], state[4]
    for byte in data:
        keep, ends_item = phase == _INSIDE, False
        if in_string:
            in_string = escaped or byte != 34
            escaped = byte == 92 and not escaped
            if phase == _BEFORE and in_string:
                matched = matched + 1 if 0 <= matched < len(key) and key[matched] == byte else -1
        elif phase == _AFTER and depth == 0 and byte > 32:
            phase = _TRAILING
            break
        elif byte == 34:
            in_string, matched = 1, 0
        elif byte in (91, 123):
            depth += 1
            if phase == _BEFORE and byte == 91 and depth == item_depth and matched == len(key):
                phase = _INSIDE
        elif byte in (93, 125):
            depth -= 1
            if phase == _INSIDE and item_depth and depth < item_depth:
                phase, keep, ends_item = _AFTER, False, True
            ends_item |= depth == item_depth == 0
        elif byte == 44 and depth == item_depth and keep:
            keep, ends_item = False, item_depth > 0
        if keep:
            # A raw line break is space between values, and stays an error inside a string.
            lines[size] = byte if byte != 10 else 13
            size += 1
        if ends_item:
            lines[size] = 10
            size += 1
    state[0], state[1], state[2], state[3], state[4] = depth, in_string, escaped, matched, phase
    return lines[:size]
