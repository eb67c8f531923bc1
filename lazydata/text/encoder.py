"""Texts to token ids: the tokenizer's own, by the fastest route that can be proved to give them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.errors import LazyDataError, RowError
from lazydata.text.fast.engine import Engine
from lazydata.text.fast.pipeline import Unsupported
from lazydata.text.fast.speller import Entangled
from lazydata.text.tokenizer import Tokenizer, Tokens

_SLICE_BYTES = 4 << 20  # Bounds the scratch memory of a call, and keeps its passes in the processor's cache.


class Encoder:
    """Gives the ids that `tokenizer` gives with `add_special_tokens=False`, many times faster.

    Threads may share an encoder, and it survives forking and pickling. Its memory is bounded.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = Tokenizer(tokenizer)
        self._route: Engine | str | None = None  # The fast path, or the reason why there is none.

    def __repr__(self) -> str:
        return f"Encoder({self.tokenizer!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.tokenizer,)

    @property
    def path(self) -> str:
        """Which code does the work: "fast (model)" or "tokenizer (reason)"."""
        route = self._find_route()
        return f"fast ({route.model})" if isinstance(route, Engine) else f"tokenizer ({route})"

    def prepare(self) -> None:
        """Build the tables and load the kernels now, and not at the first text."""
        _ = self.tokenizer.fingerprint
        if isinstance(route := self._find_route(), Engine):
            route.load_kernels()

    def encode(self, texts: Sequence[str | None] | pa.Array | pa.ChunkedArray) -> pa.LargeListArray:
        """Return a list of int32 ids for each text, without special tokens. Nulls stay null."""
        strings = _string_array(texts)
        tokens = self.tokenize(strings)
        nulls = strings.is_null() if strings.null_count else None
        return pa.LargeListArray.from_arrays(pa.array(tokens.bounds), pa.array(tokens.ids), mask=nulls)

    def tokenize(self, texts: pa.Array, *, marks: Offsets | None = None, spans: bool = False) -> Tokens:
        """Return the tokens of all `texts`, flat. A null is an empty text.

        `marks` are ascending byte positions in `utf8(texts)[0]`, each inside a text. Each comes back as the flat index
        of that text's first token that ends after it, or of the text's end. With `spans`, `starts` and `ends` are the
        tokenizer's `offsets`: characters, counted from the start of each text.
        """
        data, offsets = utf8(texts)
        marks = np.array(() if marks is None else marks, np.int64)
        slice_starts = np.flatnonzero(np.diff(offsets[:-1] // _SLICE_BYTES)) + 1
        return self._tokenize_in_slices(data, offsets, marks, spans, [0, *slice_starts.tolist(), len(texts)])

    def _find_route(self) -> Engine | str:
        """Return the fast path's engine, or the reason why this tokenizer has none."""
        # Threads that race here each build one and the last stays, which is safer across a fork than a lock.
        if self._route is None:
            try:
                self._route = Engine(self.tokenizer)
            except Unsupported as reason:
                self._route = str(reason)
        return self._route

    def _tokenize_in_slices(
        self, data: NDArray[np.uint8], offsets: Offsets, marks: Offsets, spans: bool, rows: list[int]
    ) -> Tokens:
        """Tokenize the texts between each two of `rows` on their own, and join the results."""
        if len(rows) == 2:
            return self._tokenize_slice(data, offsets, marks, spans)
        parts, total = [], 0
        first_marks = [0, *np.searchsorted(marks, offsets[rows[1:-1]]), len(marks)]
        for (low, high), mark_range in zip(pairwise(rows), pairwise(first_marks), strict=True):
            start, end = offsets[low], offsets[high]
            slice_offsets = offsets[low : high + 1] - start
            slice_marks = marks[slice(*mark_range)] - start
            try:
                part = self._tokenize_slice(data[start:end], slice_offsets, slice_marks, spans)
            except RowError as error:
                error.index += low
                raise
            parts.append(part._replace(bounds=part.bounds[1 if low else 0 :] + total, marks=part.marks + total))
            total += len(part.ids)
        return Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def _tokenize_slice(self, data: NDArray[np.uint8], offsets: Offsets, marks: Offsets, spans: bool) -> Tokens:
        if isinstance(route := self._find_route(), Engine):
            try:
                return route.tokenize(data, offsets, marks, spans)
            except Entangled:
                # Halving narrows the trouble down to one text, for the tokenizer to do or to name in an error.
                if (rows := len(offsets) - 1) > 1:
                    return self._tokenize_in_slices(data, offsets, marks, spans, [0, rows // 2, rows])
        return _ask_tokenizer(self.tokenizer, data, offsets, marks, spans)


def _string_array(texts: Any) -> pa.Array:
    try:
        if isinstance(texts, str | bytes):
            raise TypeError("got one text")
        if not isinstance(texts, pa.Array | pa.ChunkedArray):
            texts = pa.array(texts, pa.large_string())
        kind = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
        if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            raise TypeError(f"got {texts.type}")
    except (TypeError, ValueError) as error:
        raise LazyDataError(f"cannot encode these texts ({error}); pass a list or Arrow array of strings") from error
    texts = texts.cast(pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _ask_tokenizer(
    tokenizer: Tokenizer, data: NDArray[np.uint8], offsets: Offsets, marks: Offsets, spans: bool
) -> Tokens:
    """Tokenize the texts one by one with the tokenizer itself, off the fast path."""
    if spans and tokenizer.backend is None:
        raise LazyDataError("a tokenizer written in Python gives no character offsets; use a fast tokenizer")
    ids, places = [np.empty(0, np.int32)], [np.empty((0, 2), np.int32)]
    bounds, marked_tokens = np.zeros(len(offsets), np.int64), np.empty_like(marks)
    first_mark = [*np.searchsorted(marks, offsets[:-1]), len(marks)]
    for row, (start, end) in enumerate(pairwise(offsets)):
        raw, row_marks = data[start:end], slice(first_mark[row], first_mark[row + 1])
        cuts = marks[row_marks] - start
        try:
            text = raw.tobytes().decode()
        except UnicodeDecodeError as error:
            raise RowError(f"a text is not valid UTF-8 ({error}); repair or filter out the row", row) from error
        if tokenizer.backend is None:
            row_ids, marked_tokens[row_marks] = _ask_python_tokenizer(tokenizer.wrapper, raw.tobytes(), cuts)
        else:
            try:
                encoding = tokenizer.backend.encode(text)
            except Exception as error:  # tokenizers raises nothing narrower.
                raise RowError(f"the tokenizer refused a text ({error}); give it an unknown token", row) from error
            row_ids = encoding.ids
            if spans or len(cuts):
                place = np.array(encoding.offsets, np.int32).reshape(-1, 2)
                characters = np.searchsorted(np.flatnonzero(raw & 0xC0 != 0x80), cuts, "right") - 1
                marked_tokens[row_marks] = np.searchsorted(np.maximum.accumulate(place[:, 1]), characters, "right")
                if spans:
                    places.append(place)
        ids.append(np.array(row_ids, np.int32))
        marked_tokens[row_marks] += bounds[row]
        bounds[row + 1] = bounds[row] + len(row_ids)
    starts, ends = np.concatenate(places).T.copy()
    return Tokens(np.concatenate(ids), bounds, marked_tokens, starts, ends)


def _ask_python_tokenizer(wrapper: Any, raw: bytes, cuts: Offsets) -> tuple[list[int], Offsets]:
    """Return the ids of a text and the token at each of `cuts`, from a tokenizer that gives no offsets.

    A cut's place is the token count of the stretches before it, each tokenized alone.
    """

    def encode(stretch: bytes) -> list[int]:
        return wrapper.encode(stretch.decode(), add_special_tokens=False, verbose=False)

    ids = encode(raw)
    counts = [len(encode(raw[start:end])) for start, end in pairwise([0, *cuts])]
    return ids, np.minimum(np.cumsum(counts, dtype=np.int64), len(ids))
