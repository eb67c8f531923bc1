"""Plain text, with a row for each line, paragraph or file, or for each text between separators."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from lazydata.base.jit import kernel
from lazydata.base.rows import Together
from lazydata.sources.base.session import KB
from lazydata.sources.formats.block_file import HEAD_BYTES, ByteBlockFile, locate_among
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import Damage, damaged
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES, TOO_LARGE
from lazydata.sources.formats.lines import NOT_UTF8, Lines, ill_formed, line_count
from lazydata.sources.transport.handle import Handle

UNITS = ("line", "paragraph", "file")
_BLANK_LINE = re.compile(rb"^[ \t\v\f]*+\n", re.MULTILINE)
_TO_LAST_BLANK_LINE = re.compile(rb"(?:.*\n)?[ \t\v\f]*+\n", re.DOTALL)
_MAX_GAP = {"line": -1, "paragraph": 0, "file": 1 << 62}


class TextFile(ByteBlockFile):
    """A block holds the paragraphs that follow its blank lines, or the texts that follow its separators."""

    def __init__(
        self, handle: Handle, columns: Sequence[str] | None, *, unit: str = "line", separator: str | None = None
    ) -> None:
        require(columns, ["text"])
        self._unit = unit if separator is None else "text"
        self._separator = with_line_feeds((separator or "").encode())
        # Such a file is one block, and small ranges of bytes would only mean more requests for it.
        self._is_whole = self._unit == "file" or b"\n" in self._separator
        self._lines = Lines(handle, HEAD_BYTES if self._is_whole else None)
        super().__init__(handle, self._lines)
        self.blocks = self.blocks[:1] if self._is_whole else self.blocks

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return (pa.RecordBatch.from_arrays([texts], ["text"]) for texts, _ in self._texts(block))

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        if self._separator:
            return None
        texts = list(map(with_line_feeds, contents))
        edges = [_spans(np.frombuffer(text, np.uint8), _MAX_GAP[self._unit])[0] for text in texts]
        counts = [len(file_edges) // 2 for file_edges in edges]
        starts = np.cumsum([0, *map(len, texts[:-1])])
        if not any(counts):
            return None
        rows = _texts_between(np.concatenate(edges) + np.repeat(starts, 2 * np.array(counts)), b"".join(texts))
        return Together(pa.RecordBatch.from_arrays([rows], ["text"]), counts)

    def locate(self, block: int, row: int) -> str:
        return locate_among(row, (numbers for _, numbers in self._texts(block)), partial(self._lines.locate, block))

    def _texts(self, block: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Yield rows, and the line of the block on which each begins."""
        for texts, numbers in self._texts_by_separator(block) if self._separator else self._texts_by_unit(block):
            if bad := ill_formed(texts):
                for row in bad:
                    place = self._lines.locate(block, int(numbers[row]))
                    damaged(self._handle, place, f"the {self._unit} is {NOT_UTF8}")
                texts, numbers = texts.take(np.delete(np.arange(len(texts)), bad)), np.delete(numbers, bad)
            yield texts, numbers

    def _texts_by_unit(self, block: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
        for first, chunk in self._whole_units(block):
            edges, numbers = _spans(np.frombuffer(chunk, np.uint8), _MAX_GAP[self._unit])
            if len(numbers):
                yield _texts_between(edges, chunk), first + numbers

    def _texts_by_separator(self, block: int) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Yield the texts between separators that are not blank, and the line of the block on which each begins."""
        line, is_foreign = 0, block > 0
        for pieces in self._pieces(block):
            texts, numbers = [], []
            for piece in pieces:
                if not is_foreign and (end := len(piece.rstrip())):
                    start = piece.rfind(b"\n", 0, len(piece) - len(piece.lstrip())) + 1
                    texts.append(piece[start:end] + piece[end:].partition(b"\n")[0])
                    numbers.append(line + piece.count(b"\n", 0, start))
                line += piece.count(b"\n") + self._separator.count(b"\n")
                is_foreign = False
            if texts:
                yield pa.array(texts, pa.large_binary()).view(pa.large_string()), np.array(numbers)

    def _pieces(self, block: int) -> Iterator[list[bytes]]:
        """Yield what lies between separators, from the block's first line to the first separator after its last."""
        held = bytearray()
        separator = self._separator
        has_row = block == 0
        for later in range(block, self._lines.block_count):
            is_this_block = later == block or self._is_whole
            if not (is_this_block or has_row):
                return
            for chunk in self._chunks(
                later, self._handle.batch_bytes if is_this_block else 16 * KB, read_ahead=is_this_block
            ):
                held += chunk
                if held.find(separator, max(0, len(held) - len(chunk) - len(separator))) >= 0:
                    *ended, rest = bytes(held).split(separator)
                    yield ended if is_this_block else ended[:1]
                    if not is_this_block:
                        return
                    held, has_row = bytearray(rest), True
                elif len(held) > MAX_DOCUMENT_BYTES:
                    held.clear()
                    raise Damage.at(self._handle, None, f"{TOO_LARGE} and separator=")
        if has_row:
            yield [bytes(held)]

    def _whole_units(self, block: int) -> Iterator[tuple[int, bytes]]:
        """Yield chunks of whole rows, each with the number of lines of the block before it."""
        held: list[bytes] = []
        first = lines = size = 0
        for chunk in self._block_lines(block):
            end = len(chunk) if self._unit == "line" else 0
            if self._unit == "paragraph" and (whole := _TO_LAST_BLANK_LINE.match(chunk)):
                end = whole.end()
            if end:
                if size > MAX_DOCUMENT_BYTES:
                    yield lines, _blank_up_to_gap(chunk[:end])
                else:
                    yield first, b"".join([*held, chunk[:end]])
                held, size = [], 0
                first = lines = lines + line_count(chunk[:end])
            rest = chunk[end:]
            lines += line_count(rest)
            if size <= MAX_DOCUMENT_BYTES:
                held.append(rest)
                size += len(rest)
                if size > MAX_DOCUMENT_BYTES:
                    held.clear()
                    damaged(self._handle, self._lines.locate(block, first), TOO_LARGE)
        yield first, b"".join(held)

    def _block_lines(self, block: int) -> Iterator[bytes]:
        """Yield the lines of the block's rows. Those that end a paragraph of the block before come blank."""
        foreign = self._unit == "paragraph" and block > 0
        for chunk in self._chunks(block, self._handle.batch_bytes, read_ahead=True):
            if foreign:
                foreign = not _BLANK_LINE.search(chunk)
                chunk = _blank_up_to_gap(chunk)
            yield chunk
        if foreign or self._unit == "line":
            return
        for later in range(block + 1, self._lines.block_count):
            for chunk in self._chunks(later, 64 * KB, read_ahead=False):
                if self._unit == "paragraph" and (gap := _BLANK_LINE.search(chunk)):
                    yield chunk[: gap.start()]
                    return
                yield chunk

    def _chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool) -> Iterator[bytes]:
        for chunk in self._lines.chunks(block, chunk_bytes, read_ahead=read_ahead):
            yield with_line_feeds(chunk)


def _texts_between(edges: np.ndarray, text: bytes) -> pa.Array:
    """Return the parts of `text` between `edges`, which holds the start and stop of each in turn."""
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers).take(np.arange(0, len(edges), 2))


def with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _blank_up_to_gap(chunk: bytes) -> bytes:
    """Return `chunk` with the lines before its first blank one emptied."""
    end = gap.start() if (gap := _BLANK_LINE.search(chunk)) else len(chunk)
    return b"\n" * chunk.count(b"\n", 0, end) + chunk[end:]


@kernel
def _spans(data: np.ndarray, max_gap: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop of each row in turn, and its first line.

    Up to `max_gap` blank lines may lie inside a row.
    """
    most = 1
    for byte in data:
        most += byte == 10
    edges, numbers = np.empty(2 * most, np.int64), np.empty(most, np.int64)
    count = index = last_filled = 0
    for line in range(most):
        start = index
        while index < len(data) and data[index] in (32, 9, 11, 12):
            index += 1
        if index < len(data) and data[index] != 10:
            while index < len(data) and data[index] != 10:
                index += 1
            if not count or line - last_filled - 1 > max_gap:
                edges[2 * count], numbers[count] = start, line
                count += 1
            edges[2 * count - 1], last_filled = index, line
        index += 1
    return edges[: 2 * count], numbers[:count]
