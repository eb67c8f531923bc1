"""CoNLL and CoNLL-U: a word on each line with its tags in columns, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, number_array, utf8
from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import KB
from lazydata.sources.formats.block_file import locate_among
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.plain_text import TextFile
from lazydata.sources.transport.handle import Handle

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_HEAD_LINES = 200
_WORD_NUMBER = re.compile(rb"\d+([-.]\d+)?")
_DOCUMENT_START = b"-DOCSTART-"
_DOCUMENT_START_BYTES = tuple(_DOCUMENT_START)
_TAB, _NEWLINE, _SPACE, _HASH, _HYPHEN, _DOT, _EQUALS, _LETTER_I, _LETTER_D = b"\t\n #-.=id"


class _Shape(NamedTuple):
    """What the first lines of a file tell about all of them."""

    width: int
    is_numbered: bool
    """Whether the first column numbers the words of each sentence, as in CoNLL-U."""


def is_column(value: object) -> bool:
    """Tell whether `value` can name a column. A recipe gives a number as text."""
    return type(value) in (int, str) and (value in CONLLU_COLUMNS or bool(re.fullmatch(r"-?[0-9]{1,9}", str(value))))


class ConllFile(TextFile):
    """A sentence is a paragraph of plain text, so blocks divide as they do there."""

    _expansion = 2

    def __init__(
        self,
        handle: Handle,
        columns: Sequence[str] | None,
        *,
        word_column: int | str | None = None,
        tag_column: int | str | None = None,
    ) -> None:
        super().__init__(handle, None, unit="paragraph")
        head = list(islice(self._word_lines(), _HEAD_LINES))
        self._shape = _shape_of(head)
        if word_column is None and _begins_with_names(head, self._shape):
            raise self._refusal(
                "repeats a name in its first column, as CoNLL-2012 does; set word_column and tag_column"
            )
        word = self._column("word_column", int(self._shape.is_numbered) if word_column is None else word_column)
        self._places = {"tokens": word}
        require(columns, ["tokens", "tags"] if self._shape.width > 1 else ["tokens"])
        if self._shape.width > 1 and (columns is None or "tags" in columns):
            self._places["tags"] = self._column("tag_column", self._usual_tags() if tag_column is None else tag_column)
            if self._places["tags"] == word:
                raise self._refusal(f"would give column {word} as both words and tags; set word_column and tag_column")

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return (rows for rows, _ in self._sentences(block))

    def decode_alike(self, contents: list[bytes]) -> None:
        """Decline, since each file has its own columns."""

    def locate(self, block: int, row: int) -> str:
        return locate_among(row, (lines for _, lines in self._sentences(block)), partial(self._lines.locate, block))

    def _word_lines(self) -> Iterator[bytes]:
        """Yield the file's lines that surely hold a word."""
        for block in range(self._lines.block_count):
            for chunk in self._chunks(block, 16 * KB, read_ahead=False):
                lines = (line.rstrip() for line in chunk.split(b"\n"))
                yield from (line for line in lines if line and not line.startswith((b"#", _DOCUMENT_START)))

    def _usual_tags(self) -> int | str:
        """Return the column that has the tags if the user names none."""
        width, is_numbered = self._shape
        if is_numbered and width == len(CONLLU_COLUMNS):
            return "upos"
        if is_numbered and width > 3:
            raise self._refusal(
                f"has {width - 2} columns after its numbers and words; choose the tags with tag_column=, from 2 to "
                f"{width - 1}"
            )
        return -1

    def _column(self, option: str, choice: int | str) -> int:
        """Return the place of the column that `choice` names."""
        width = self._shape.width
        if choice in CONLLU_COLUMNS:
            if self._shape != (len(CONLLU_COLUMNS), True):
                raise self._refusal(f"is not CoNLL-U, so it has no column {choice!r}; give {option}= a number, from 0")
            return CONLLU_COLUMNS.index(choice)
        if not -width <= int(choice) < width:
            raise self._refusal(f"has {width} columns, so {option}={choice} is none of them; count from 0")
        return int(choice) % width

    def _refusal(self, clause: str) -> LazyDataError:
        return LazyDataError(f"{shown(self._handle.file.location)} {clause}")

    def _sentences(self, block: int) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield rows, and the line of the block on which each begins."""
        places = np.array(list(self._places.values()), np.int64)
        for paragraphs, lines in self._texts(block):
            data, offsets = utf8(paragraphs)
            texts, edges, sizes, faults = _scan(data, offsets, places, *self._shape)
            for paragraph in np.flatnonzero(faults[:, 1]).tolist():
                line, width = faults[paragraph].tolist()
                damaged(
                    self._handle,
                    self._lines.locate(block, int(lines[paragraph]) + line),
                    f"the line has {width} column{'s' * (width != 1)}, and the file's first lines have "
                    f"{self._shape.width}; repair it. If words hold spaces, put tabs between the columns",
                )
            if len(filled := np.flatnonzero(sizes)):
                bounds = number_array(np.append(0, np.cumsum(sizes[filled])))
                columns = [_text_lists(text, ends, bounds) for text, ends in zip(texts, edges, strict=True)]
                yield pa.RecordBatch.from_arrays(columns, list(self._places)), lines[filled]


def _shape_of(lines: list[bytes]) -> _Shape:
    """Return the shape that most of a file's first `lines` have."""
    rows = [re.split(rb"\t[\t ]*", line) if b"\t" in line else re.findall(rb"[^ ]+", line) for line in lines]
    if not rows:
        return _Shape(2, False)
    [(width, _)] = Counter(map(len, rows)).most_common(1)
    numbers = [row[0] for row in rows if _WORD_NUMBER.fullmatch(row[0].strip())]
    return _Shape(width, width > 2 and len(numbers) > 0.9 * len(rows) and b"1" in map(bytes.strip, numbers))


def _begins_with_names(lines: list[bytes], shape: _Shape) -> bool:
    """Tell whether nearly every line begins as the one before, as with the name of a document."""
    firsts = [line.split()[:1] for line in lines]
    return shape.width > 4 and sum(first == second for first, second in pairwise(firsts)) > 0.6 * len(lines)


def _text_lists(text: NDArray[np.uint8], edges: Offsets, bounds: pa.Array) -> pa.Array:
    """Return lists of the texts between `edges`. The copies let go of the scanner's spare room."""
    buffers = [None, pa.py_buffer(edges.copy()), pa.py_buffer(text[: edges[-1]].copy())]
    return pa.LargeListArray.from_arrays(bounds, pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers))


@kernel
def _scan(
    data: NDArray[np.uint8], offsets: Offsets, places: Offsets, width: int, is_numbered: bool
) -> tuple[np.ndarray, np.ndarray, Offsets, np.ndarray]:
    """Read the columns at `places` from the paragraphs between `offsets`.

    Return the bytes of each column, the edges of its texts, and the number of words in each paragraph. A paragraph with
    a line of another width gives no words. The last array has that line's number and width, or zeros.
    """
    paragraphs = len(offsets) - 1
    most = paragraphs
    for byte in data:
        most += byte == _NEWLINE
    texts, edges = np.empty((len(places), len(data)), np.uint8), np.zeros((len(places), most + 1), np.int64)
    sizes, faults = np.zeros(paragraphs, np.int64), np.zeros((paragraphs, 2), np.int64)
    fields = np.zeros((max(width, 3), 2), np.int64)
    words = 0
    for paragraph in range(paragraphs):
        start, first, line = offsets[paragraph], words, 0
        while start < offsets[paragraph + 1]:
            stop = start
            while stop < offsets[paragraph + 1] and data[stop] != _NEWLINE:
                stop += 1
            count = _split(data, start, stop, fields)
            if _holds_word(data, fields, count, width, is_numbered, words == first):
                if count != width:
                    faults[paragraph, 0], faults[paragraph, 1], words = line, count, first
                    break
                for column in range(len(places)):
                    size = edges[column, words]
                    for at in range(fields[places[column], 0], fields[places[column], 1]):
                        texts[column, size] = data[at]
                        size += 1
                    edges[column, words + 1] = size
                words += 1
            start, line = stop + 1, line + 1
        sizes[paragraph] = words - first
    return texts, edges[:, : words + 1], sizes, faults


@kernel
def _split(data: NDArray[np.uint8], start: int, stop: int, fields: np.ndarray) -> int:
    """Return the number of a line's columns, and write the start and stop of the first ones to `fields`.

    Tabs divide a line that has any, so that a word may hold spaces, or be one. Spaces divide any other line.
    """
    while stop > start and (data[stop - 1] == _SPACE or data[stop - 1] == _TAB):
        stop -= 1
    separator = _SPACE
    for at in range(start, stop):
        if data[at] == _TAB:
            separator = _TAB
            break
    count = 0
    while start < stop:
        while data[start] == _SPACE or (count and data[start] == _TAB):
            start += 1
        end = start
        while end < stop and data[end] != separator:
            end += 1
        if count < len(fields):
            last = end
            while last > start and data[last - 1] == _SPACE:
                last -= 1
            fields[count, 0], fields[count, 1] = start, last
        count, start = count + 1, end
    return count


@kernel
def _holds_word(
    data: NDArray[np.uint8], fields: np.ndarray, count: int, width: int, is_numbered: bool, opens_sentence: bool
) -> bool:
    """Tell a word's line from a comment, the start of a document, a multiword range and an empty node."""
    start, size = fields[0, 0], fields[0, 1] - fields[0, 0]
    if not count:
        return False
    if size >= len(_DOCUMENT_START_BYTES) and data[start] == _HYPHEN:
        same = 0
        for at in range(len(_DOCUMENT_START_BYTES)):
            same += data[start + at] == _DOCUMENT_START_BYTES[at]
        if same == len(_DOCUMENT_START_BYTES):
            return False
    if is_numbered:
        is_word = data[start] != _HASH
        for at in range(start + 1, start + size if count == width else 0):
            is_word &= data[at] != _HYPHEN and data[at] != _DOT
        return is_word
    if not (opens_sentence and size and data[start] == _HASH):
        return True
    # The word "#" and a hashtag have all the columns. So may "# id 7 en" and "# key = value", which are comments.
    if size > 1:
        return bool(data[start + 1] != _SPACE)
    if count != width or count < 3:
        return count == width
    second, third = fields[1, 0], fields[2, 0]
    is_id = fields[1, 1] - second == 2 and data[second] == _LETTER_I and data[second + 1] == _LETTER_D
    return not (is_id or (fields[2, 1] - third == 1 and data[third] == _EQUALS))
