"""Fill in the middle: some documents are cut in three, and the middle part moves to the end."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, numpy_values, ragged, utf8
from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.gather import Gatherer
from lazydata.base.jit import kernel
from lazydata.base.rng import Keys, draw, fractions
from lazydata.text.encoder import Encoder
from lazydata.text.vocabulary import Vocabulary

# The tokens before the prefix, the suffix and the middle, as the usual code models spell them.
_SPELLINGS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)
# A row is divided into these parts. The first and the last hold a BOS and an EOS that its text spells.
_PARTS = 5
_OPENING, _PREFIX, _MIDDLE, _SUFFIX, _CLOSING = range(_PARTS)
_NEW_ORDER = _OPENING, -3, _PREFIX, -2, _SUFFIX, -1, _MIDDLE, _CLOSING  # The negative numbers are the markers.
_LEAD = "\ue000"  # A private character, with which no text forms a token.
_IS_CHOSEN, _FIRST_CUT, _SECOND_CUT = range(3)  # The draws from a row's key.


@dataclass(frozen=True)
class Middles:
    """Rearranges the share `rate` of the documents. `markers` are the ids before the prefix, suffix and middle."""

    rate: float
    markers: tuple[int, ...]
    encoder: Encoder

    @classmethod
    def checked(cls, rate: object, tokens: object, encoder: Encoder, vocabulary: Vocabulary) -> "Middles | None":
        """Return what the options `fim` and `fim_tokens` ask for, or None if no document is to change."""
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
            raise LazyDataError(f"fim={rate!r} is not usable; pass the share of documents, from 0 to 1")
        if not rate:
            return None
        if tokens is None:
            tokens = next((names for names in _SPELLINGS if None not in map(encoder.tokenizer.id_of, names)), None)
        if not isinstance(tokens, list | tuple) or len(tokens) != 3 or len(set(tokens)) != 3:
            raise LazyDataError(
                "fim needs three tokens, to stand before the prefix, the suffix and the middle. Add "
                f"{list(_SPELLINGS[0])} to the tokenizer, or name three of its own in that order with fim_tokens="
            )
        return cls(float(rate), tuple(vocabulary.id_of("fim_tokens", token) for token in tokens), encoder)

    def prepare(self) -> None:
        self.of_texts(pa.array(["a"], pa.large_string()), np.zeros(1, np.uint64), np.ones(1, np.bool_), None, 0)

    def chosen(self, keys: Keys) -> NDArray[np.bool_]:
        return fractions(keys, _IS_CHOSEN) < self.rate

    def of_texts(
        self, texts: pa.Array, keys: Keys, is_chosen: NDArray[np.bool_], start: int | None, end: int
    ) -> tuple[NDArray[np.int32], Offsets]:
        """Return the flat ids of `texts` with the chosen ones rearranged, and their bounds.

        `start` and `end` are the ids of BOS and EOS, which stay at the ends of a text that has them.
        """
        data, offsets = utf8(texts)
        openings = offsets[:-1] + self._spelled_bytes(texts, start, pc.starts_with)
        closings = np.maximum(offsets[1:] - self._spelled_bytes(texts, end, pc.ends_with), openings)
        cuts = _cuts_between_characters(data, openings, closings, np.array(keys), is_chosen, self._drops_last_spaces)
        edges = np.append(np.column_stack([offsets[:-1], openings, cuts, closings]), offsets[-1])
        # The other rows are tokenized whole, as their last part.
        is_whole = np.append(np.repeat(~is_chosen, _PARTS), False)
        edges[is_whole] = np.repeat(offsets[:-1][~is_chosen], _PARTS)
        parts = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(data))
        try:
            ids, starts, stops = self._tokenize(parts, edges)
        except RowError as error:
            error.index //= _PARTS
            raise
        has_text = (stops - starts).reshape(-1, _PARTS)[:, _PREFIX:_CLOSING].sum(1) > 0
        return self._rearranged(ids, starts, stops, has_text)

    def of_ids(
        self, ids: np.ndarray, bounds: Offsets, keys: Keys, is_chosen: NDArray[np.bool_], start: int | None, end: int
    ) -> tuple[np.ndarray, Offsets]:
        """Do as `of_texts` for documents that are stored as ids. Only the chosen ones go through their text."""
        rows = np.flatnonzero(is_chosen)
        texts = [self.encoder.tokenizer.decode(_inner(ids[bounds[row] : bounds[row + 1]], start, end)) for row in rows]
        moved, moved_bounds = self.of_texts(pa.array(texts, pa.large_string()), keys[rows], is_chosen[rows], None, end)
        picks = np.arange(len(keys))
        picks[rows] = len(keys) + np.arange(len(rows))
        return _gathered([list_array(ids, bounds), list_array(moved.astype(ids.dtype), moved_bounds)], picks)

    def _tokenize(self, parts: pa.Array, edges: Offsets) -> tuple[NDArray[np.int32], Offsets, Offsets]:
        """Return flat ids, and where those of each part start and stop. A part that continues a text begins no word."""
        if not self._lead_tokens:
            tokens = self.encoder.tokenize(parts)
            return tokens.ids, tokens.bounds[:-1], tokens.bounds[1:]
        starts = edges[:-1].reshape(-1, _PARTS)
        continues = ((starts > starts[:, [_PREFIX]]) & (np.arange(_PARTS) < _CLOSING)).ravel()
        leads, nothing = pc.if_else(continues, _LEAD, "").cast(parts.type), pa.scalar("", parts.type)
        tokens = self.encoder.tokenize(pc.binary_join_element_wise(leads, parts, nothing))
        return tokens.ids, tokens.bounds[:-1] + self._lead_tokens * continues, tokens.bounds[1:]

    def _ids(self, text: str) -> list[int]:
        return self.encoder.tokenize(pa.array([text], pa.large_string())).ids.tolist()

    @cached_property
    def _lead_tokens(self) -> int:
        """The number of tokens of `_LEAD`, if the tokenizer puts a space before each text and that can take it."""
        decode, letter, lead = self.encoder.tokenizer.decode, self._ids("a"), self._ids(_LEAD)
        is_needed = decode(letter + letter) != decode(self._ids("aa"))
        works = all(
            decode(letter + self._ids(_LEAD + rest)[len(lead) :]) == decode(self._ids("a" + rest))
            for rest in ("a", " a")
        )
        return len(lead) * (is_needed and works)

    @cached_property
    def _drops_last_spaces(self) -> bool:
        return self._ids("a ") == self._ids("a")

    def _spelled_bytes(self, texts: pa.Array, token: int | None, has: pc.Function) -> Offsets:
        """Return the size of the token's spelling for each text that `has` it, and 0 for the others."""
        spelling = "" if token is None else self.encoder.tokenizer.decode([token])
        return numpy_values(has(texts, spelling).fill_null(False).cast(pa.int64())) * len(spelling.encode())

    def _rearranged(
        self, ids: NDArray[np.int32], starts: Offsets, stops: Offsets, is_marked: NDArray[np.bool_]
    ) -> tuple[NDArray[np.int32], Offsets]:
        """Return the ids and bounds of documents, given their parts. Those that are marked get the markers."""
        parts = list_array(ids, np.append(0, np.column_stack([starts, stops])))  # Every second list is a part.
        order, firsts = np.array(_NEW_ORDER), _PARTS * np.arange(len(is_marked))[:, None]
        markers = list_array(np.array(self.markers, np.int32), np.array([0, 0, 1, 2, 3]))  # The first is empty.
        marker_picks = len(parts) + (order + len(markers)) * is_marked[:, None]
        picks = np.where(order < 0, marker_picks, 2 * (firsts + order) + 1)
        ids, bounds = _gathered([parts, markers], picks.ravel())
        return ids, bounds[:: len(order)].copy()


def _inner(ids: np.ndarray, start: int | None, end: int) -> list[int]:
    """Return a document's ids without its BOS and EOS."""
    listed = ids.tolist()
    return listed[listed[:1] == [start] : len(listed) - (listed[-1:] == [end])]


def _gathered(lists: list[pa.Array], picks: Offsets) -> tuple[np.ndarray, Offsets]:
    """Return a copy of the values of some of the lists, numbered through all the arrays, and their bounds."""
    values, bounds = ragged(Gatherer([pa.record_batch({"ids": part}) for part in lists])(picks)["ids"])
    return values.copy(), bounds


@kernel
def _cuts_between_characters(
    data: NDArray[np.uint8],
    starts: Offsets,
    stops: Offsets,
    keys: Keys,
    is_chosen: NDArray[np.bool_],
    before_spaces: bool,
) -> Offsets:
    """Return two ascending places in each chosen text, drawn evenly from those before and after its characters.

    With `before_spaces`, a cut moves back over any whitespace, which the tokenizer would drop at the end of a part.
    """
    cuts = np.zeros((len(keys), 2), np.int64)
    for row in np.flatnonzero(is_chosen):
        text, count = data[starts[row] : stops[row]], 0
        for at in range(len(text)):
            count += text[at] & 0xC0 != 0x80
        first = np.int64(draw(keys[row], _FIRST_CUT) % np.uint64(count + 1))
        second = np.int64(draw(keys[row], _SECOND_CUT) % np.uint64(count + 1))
        at = passed = 0
        for side, wanted in enumerate((min(first, second), max(first, second))):
            while at < len(text) and (passed < wanted or text[at] & 0xC0 == 0x80):
                passed += text[at] & 0xC0 != 0x80
                at += 1
            cut = at
            while before_spaces and cut and text[cut - 1] <= 32:
                cut -= 1
            cuts[row, side] = starts[row] + cut
    return cuts
