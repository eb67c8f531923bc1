"""Texts to token ids: the tokenizer's own, by the fastest route that can be proved to give them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import Offsets, utf8
from lazydata.errors import LazyDataError
from lazydata.text.tokenizer import Tokenizer


class Tokens(NamedTuple):
    """Text `i` has the tokens `bounds[i]:bounds[i + 1]`. What was not asked for is empty."""

    ids: NDArray[np.int32]
    bounds: Offsets
    marks: Offsets
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]


class Encoder:
    """Gives the ids that `tokenizer` gives with `add_special_tokens=False`, many times faster.

    Threads may share an encoder, and it survives forking and pickling. Its memory is bounded.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = Tokenizer(tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.tokenizer,)

    @property
    def path(self) -> str:
        """Which code does the work: "fast (model)" or "tokenizer (reason)"."""
        return "tokenizer (no kernels)"

    def prepare(self) -> None:
        """Build the tables and load the kernels now, and not at the first text. The word table stays empty."""

    def encode(self, texts: Sequence[str | None] | pa.Array | pa.ChunkedArray) -> pa.LargeListArray:
        """A list of int32 ids for each text, without special tokens. Nulls stay null."""
        strings = _strings(texts)
        tokens = self.tokenize(strings)
        nulls = strings.is_null() if strings.null_count else None
        return pa.LargeListArray.from_arrays(pa.array(tokens.bounds), pa.array(tokens.ids), mask=nulls)

    def tokenize(self, texts: pa.Array, *, marks: Offsets | None = None, spans: bool = False) -> Tokens:
        """The tokens of all `texts`, flat. A null is an empty text.

        `marks` are ascending byte positions in `utf8(texts)[0]`, each inside a text. Each comes back as the flat index
        of that text's first token that ends after it, or of the text's end. With `spans`, `starts` and `ends` are the
        tokenizer's `offsets`: characters, counted from the start of each text.
        """
        data, offsets = utf8(texts)
        marks = np.array(() if marks is None else marks, np.int64)
        return _through_tokenizer(self.tokenizer, data, offsets, marks, spans)


def _strings(texts: Any) -> pa.Array:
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


def _through_tokenizer(
    tokenizer: Tokenizer, data: NDArray[np.uint8], offsets: Offsets, marks: Offsets, spans: bool
) -> Tokens:
    if spans and tokenizer.backend is None:
        raise LazyDataError("a tokenizer written in Python gives no character offsets; use a fast tokenizer")
    ids, places = [np.empty(0, np.int32)], [np.empty((0, 2), np.int32)]
    bounds, found = np.zeros(len(offsets), np.int64), np.empty_like(marks)
    first_mark = np.searchsorted(marks, offsets)
    for row, (start, end) in enumerate(pairwise(offsets)):
        raw, own = data[start:end], slice(first_mark[row], first_mark[row + 1])
        cuts = marks[own] - start
        if tokenizer.backend is None:
            row_ids, found[own] = _in_python(tokenizer.wrapper, raw.tobytes(), cuts)
        else:
            # The batch methods would start a thread pool, which warns or hangs in a forked worker.
            encoding = tokenizer.backend.encode(raw.tobytes().decode(), add_special_tokens=False)
            row_ids = encoding.ids
            if spans or len(cuts):
                place = np.array(encoding.offsets, np.int32).reshape(-1, 2)
                characters = np.searchsorted(np.flatnonzero(raw & 0xC0 != 0x80), cuts, "right") - 1
                found[own] = np.searchsorted(np.maximum.accumulate(place[:, 1]), characters, "right")
                if spans:
                    places.append(place)
        ids.append(np.array(row_ids, np.int32))
        found[own] += bounds[row]
        bounds[row + 1] = bounds[row] + len(row_ids)
    starts, ends = np.concatenate(places).T.copy()
    return Tokens(np.concatenate(ids), bounds, found, starts, ends)


def _in_python(wrapper: Any, raw: bytes, cuts: Offsets) -> tuple[list[int], Offsets]:
    """Without offsets, a mark's place is the token count of the stretches before it, each tokenized alone."""

    def encode(stretch: bytes) -> list[int]:
        return wrapper.encode(stretch.decode(), add_special_tokens=False, verbose=False)

    ids = encode(raw)
    counts = [len(encode(raw[start:end])) for start, end in pairwise([0, *cuts])]
    return ids, np.minimum(np.cumsum(counts, dtype=np.int64), len(ids))
