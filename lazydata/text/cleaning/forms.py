"""Unicode's normal forms for many texts at once.

A kernel finds the few short stretches that may change, and Python's own `unicodedata` normalizes each distinct one.
"""

import unicodedata
from functools import cache
from itertools import compress
from operator import ne
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, numpy_values, utf8
from lazydata.base.gather import Gatherer
from lazydata.base.jit import kernel
from lazydata.base.machine import pointers
from lazydata.text.cleaning.characters import code_at

FORMS = "NFC", "NFD", "NFKC", "NFKD"

_TABLE_SIZE = 0x30001  # No later character decomposes or combines.
# A character CHANGES by itself, FOLLOWS if it may combine or swap with the one before, and TAKES such a follower.
_CHANGES, _FOLLOWS, _TAKES = 1, 2, 4
_HANGUL_LEADS, _HANGUL_FOLLOWERS = range(0x1100, 0x1113), range(0x1161, 0x11C3)


@cache
def _traits(form: Any) -> NDArray[np.uint8]:
    characters = list(map(chr, range(1, _TABLE_SIZE)))
    traits = np.zeros(_TABLE_SIZE, np.uint8)
    traits[1:] = _FOLLOWS * (np.fromiter(map(unicodedata.combining, characters), np.uint8) > 0)
    all_parts = unicodedata.normalize(form.replace("C", "D"), "\0".join(characters)).split("\0")
    decomposed = {code: all_parts[code - 1] for code in compress(range(1, _TABLE_SIZE), map(ne, all_parts, characters))}
    traits[list(decomposed)] |= _TAKES
    traits[[code for code in decomposed if not unicodedata.is_normalized(form, chr(code))]] |= _CHANGES
    if "C" in form:
        traits[_HANGUL_LEADS] |= _TAKES
        traits[_HANGUL_FOLLOWERS] |= _FOLLOWS
        for code in decomposed:
            pair = unicodedata.decomposition(chr(code)).split()
            if len(pair) == 2 and not pair[0].startswith("<") and not traits[code] & _CHANGES:
                traits[int(pair[0], 16)] |= _TAKES
                traits[int(pair[1], 16)] |= _FOLLOWS
    traits[list(decomposed)] |= traits[[ord(parts[0]) for parts in decomposed.values()]] & _FOLLOWS
    return traits


def normalized(texts: pa.Array, form: Any) -> pa.Array:
    """Return the texts in a normal form. Nulls stay null."""
    data, offsets = utf8(texts)
    edges = _doubtful_stretches(data, offsets, _traits(form), np.empty(2 * len(data), np.int64))
    if not len(edges):
        return texts
    cuts = np.sort(np.append(edges, offsets), kind="stable")  # It merges the two, where `union1d` would hash them.
    cuts = cuts[np.append(True, cuts[1:] > cuts[:-1])]
    pieces = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
    places = cuts.searchsorted(edges[::2])
    doubtful = pc.dictionary_encode(pieces.take(places))
    before = doubtful.dictionary.to_pylist()
    after = [unicodedata.normalize(form, stretch) for stretch in before]
    if after == before:
        return texts
    picks = np.arange(len(pieces))
    picks[places] = len(pieces) + numpy_values(doubtful.indices)
    parts = [pa.record_batch({"text": part}) for part in (pieces, pa.array(after, pa.large_string()))]
    joined, ends = utf8(Gatherer(parts)(picks)["text"])
    bounds = ends[cuts.searchsorted(offsets)]
    result = pa.LargeStringArray.from_buffers(len(texts), pa.py_buffer(bounds), pa.py_buffer(joined))
    return pc.if_else(texts.is_valid(), result, texts) if texts.null_count else result


@kernel
def _doubtful_stretches(data: NDArray[np.uint8], offsets: Offsets, table: NDArray[np.uint8], edges: Offsets) -> Offsets:
    """Return the start and stop, in turn, of each character with its followers that may not be in the form."""
    source, traits, out = pointers((data, table, edges))
    count = 0
    for row in range(len(offsets) - 1):
        at, stop = offsets[row], offsets[row + 1]
        start, before, is_doubtful = at, 0, False
        while at < stop:
            code, after = code_at(source, at, stop)
            trait = traits[min(code, _TABLE_SIZE - 1)]
            if is_doubtful and not trait & _FOLLOWS:
                out[count], out[count + 1], count, is_doubtful = start, at, count + 2, False
            start = start if trait & _FOLLOWS else at
            is_doubtful |= (trait & _CHANGES != 0) | ((trait & _FOLLOWS != 0) & (before & (_FOLLOWS | _TAKES) != 0))
            at, before = after, trait
        if is_doubtful:
            out[count], out[count + 1], count = start, stop, count + 2
    return edges[:count].copy()
