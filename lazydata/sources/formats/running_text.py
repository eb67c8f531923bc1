"""Plain text as it runs, with all its line breaks, in pieces that a causal task lays end to end."""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa

from lazydata.base.rows import SEAM, Together
from lazydata.sources.base.session import KB
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.block_file import ByteBlockFile
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import damaged
from lazydata.sources.formats.lines import NOT_UTF8, Lines, ill_formed
from lazydata.sources.formats.plain_text import with_line_feeds
from lazydata.sources.transport.handle import Handle

# All of these are part of order 3.
PIECE_SIZES = tuple(size * KB for size in (16, 32, 64, 128))
_WANTED_PIECES, _BLOCK_PIECES = 64, 8
_REACH = 8 * KB
# A piece ends with the first match of the first pattern that has any. Tokenizers differ in how they divide several
# line breaks, and a space belongs to the token after it. The last two patterns are for text that has neither.
_PIECE_ENDS = tuple(
    re.compile(pattern)
    for pattern in (rb"\S\r?\n(?=\S)", rb"[\r\n](?=\S)", rb"\n", rb"\S(?= )", rb"[^\r](?=[^\x80-\xbf])", rb"(?s).")
)
_SEAM = SEAM.encode()


def piece_size_for(source_bytes: int) -> int:
    """Return the largest size of a piece that still leaves a source enough pieces for many lanes."""
    return next((size for size in PIECE_SIZES if size * _WANTED_PIECES >= source_bytes), PIECE_SIZES[-1])


class RunningTextFile(ByteBlockFile):
    """A file that is cut just after each multiple of `piece_bytes`. A `SEAM` stands on both sides of a cut.

    The place of a cut depends only on the `_REACH` bytes after that multiple, so each block finds its own. There is
    no cut unless the file has all those bytes.
    """

    def __init__(self, handle: Handle, columns: Sequence[str] | None, *, piece_bytes: int) -> None:
        require(columns, ["text"])
        self._piece_bytes = piece_bytes
        pieces_in_block = max(handle.session.block_sizes.stream_bytes // piece_bytes, _BLOCK_PIECES)
        self._lines = Lines(handle, pieces_in_block * piece_bytes)
        super().__init__(handle, self._lines)

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        pieces = self._pieces(block)
        while group := list(islice(pieces, max(self._handle.batch_bytes // self._piece_bytes, 1))):
            texts = _string_array([text for _, text in group])
            if not is_utf8(texts):
                texts = _string_array([self._drop_damaged_lines(*piece) for piece in group])
            yield pa.RecordBatch.from_arrays([texts], ["text"])

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        if max(map(len, contents)) >= self._piece_bytes:
            return None
        texts = _string_array([content for content in contents if content.strip()])
        counts = [int(bool(content.strip())) for content in contents]
        return Together(pa.RecordBatch.from_arrays([texts], ["text"]), counts) if len(texts) else None

    def locate(self, block: int, row: int) -> str:
        starts = (start for start, _ in islice(self._pieces(block), row, None))
        return next((f"the text from {self._lines.locate_byte(start)} on" for start in starts), "its end")

    def _pieces(self, block: int) -> Iterator[tuple[int, bytes]]:
        """Yield each piece of a block with the byte of the file at which it starts."""
        multiple = start = self._lines.start(block)
        with self._handle.inflate(self.byte_ranges(block)) as stream:
            if block:
                stream.seek(start)
            held = stream.read(_REACH)
            if block and len(held) < _REACH:
                return
            bom_bytes = len(codecs.BOM_UTF8) if held.startswith(codecs.BOM_UTF8) else 0
            skipped = _cut_in(held) if block else bom_bytes
            start += skipped
            held = held[skipped:]
            opening = _SEAM if block else b""
            while multiple < self._lines.stop(block):
                self._handle.session.check()
                more = stream.read(self._piece_bytes)
                held += more
                if len(more) < self._piece_bytes:
                    if opening or held.strip():
                        yield start, opening + held
                    return
                end = len(held) - _REACH + _cut_in(held[-_REACH:])
                yield start, opening + held[:end] + _SEAM
                multiple += self._piece_bytes
                start += end
                held = held[end:]
                opening = _SEAM

    def _drop_damaged_lines(self, start: int, piece: bytes) -> bytes:
        """Report the lines of a piece that are not UTF-8, and return the piece without them."""
        opening = _SEAM if piece.startswith(_SEAM) else b""
        closing = _SEAM if piece.endswith(_SEAM) else b""
        lines = piece.removeprefix(opening).removesuffix(closing).splitlines(keepends=True)
        bad_lines = set(ill_formed(_string_array(lines)))
        for number, line in enumerate(lines):
            if number in bad_lines:
                damaged(self._handle, self._lines.locate_byte(start), f"the line is {NOT_UTF8}")
            start += len(line)
        return opening + b"".join(line for number, line in enumerate(lines) if number not in bad_lines) + closing


def _cut_in(window: bytes) -> int:
    """Return the place in the `_REACH` bytes after a multiple at which one piece ends and the next begins."""
    return next(match.end() for pattern in _PIECE_ENDS if (match := pattern.search(window, 0, _REACH - 1)))


def _string_array(texts: list[bytes]) -> pa.Array:
    return pa.array(list(map(with_line_feeds, texts)), pa.large_binary()).view(pa.large_string())
