"""Counter-based random numbers (SplitMix64): a value depends on a key and a counter, so there is no state to save."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

from lazydata.base.jit import kernel

Keys = NDArray[np.uint64]
_encode = json.JSONEncoder(sort_keys=True).encode


def derive(*parts: object) -> int:
    """Return a 64-bit key from JSON values, the same in every process."""
    return int.from_bytes(hashlib.blake2b(_encode(parts).encode(), digest_size=8).digest(), "little")


@kernel
def draw(key: np.uint64, counter: int) -> np.uint64:
    """Return value number `counter` of the sequence `key`. This form is for use inside kernels."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def draws(keys: int | Keys, counters: int | NDArray[np.integer]) -> Keys:
    """Return `draw` of each key and counter. The two arrays broadcast."""
    return draw.py_func(np.atleast_1d(np.uint64(keys)), np.atleast_1d(counters))  # type: ignore[attr-defined]


def fractions(keys: int | Keys, counters: int | NDArray[np.integer]) -> NDArray[np.float64]:
    """Return `draws` as numbers in [0, 1). They have 20 bits, so that adding one to a count loses none."""
    return (draws(keys, counters) >> np.uint64(44)) / 2**20


def permutation(key: int, size: int) -> NDArray[np.intp]:
    """Return a uniform permutation of `range(size)`.

    The draws of one key are all distinct, so any sort gives the same.
    """
    return np.argsort(draws(key, np.arange(size)))
