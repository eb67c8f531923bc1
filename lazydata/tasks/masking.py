"""Choosing and corrupting the tokens that a masked language model must predict."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazydata.jit import kernel
from lazydata.rng import draw

# A byte per token, in the instances' column `token_flags`, says all that collation would otherwise ask a tokenizer.
FLAGS = "token_flags"
STARTS_WORD = 1
SPECIAL = 2  # Never masked.
TEMPLATE = 4  # Put around the text by the tokenizer, like [CLS]. Always SPECIAL too.
TYPE_SHIFT = 3  # The remaining bits are the token type id.

IGNORED = -100  # The label that torch's losses skip.


@dataclass(frozen=True, kw_only=True)
class Masking:
    """Every token that is not special is chosen with probability `rate`, with its word if `whole_word`.

    Of the chosen, 80% become `mask_id`, 10% a random id below `vocabulary_size` that is not among `special_ids`
    (ascending), and 10% stay.
    """

    rate: float
    whole_word: bool
    mask_id: int
    vocabulary_size: int
    special_ids: tuple[int, ...]


@kernel
def _below(bits: np.uint64, limit: int) -> np.int64:
    """A uniform number below `limit` from the high half of a draw."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))


@kernel
def mask_instance(
    ids: NDArray[np.int64],
    labels: NDArray[np.int64],
    flags: NDArray[np.uint8],
    key: np.uint64,
    settings: tuple[float, bool, int, int],
    special_ids: NDArray[np.int64],
    starts: NDArray[np.int64],
) -> None:
    """Mask the first `len(flags)` of `ids` in place and label them. `starts` is scratch space of that length."""
    rate, whole_word, mask_id, vocabulary_size = settings
    length = len(flags)
    forced = 0 if whole_word else STARTS_WORD
    words = min(length, 1)
    starts[:words] = 0
    for position in range(1, length):
        starts[words] = position
        words += (flags[position] | forced) & STARTS_WORD

    # A quota of words, rounded at random, gives each word the chance `rate` exactly. Filling a quota of tokens
    # would favour short words, and plain rounding would bias short instances.
    quota = min(words, int(rate * words + _below(draw(key, 0), 1 << 30) / (1 << 30)))
    for turn in range(quota):
        pick = turn + _below(draw(key, 1 + 3 * turn), words - turn)
        position = starts[pick]
        starts[pick] = starts[turn]
        while True:
            if not flags[position] & SPECIAL:
                labels[position] = ids[position]
                fate = _below(draw(key, 2 + 3 * position), 10)
                if fate < 8:
                    ids[position] = mask_id
                elif fate == 8:
                    substitute = _below(draw(key, 3 + 3 * position), vocabulary_size - len(special_ids))
                    for special in special_ids:
                        substitute += substitute >= special
                    ids[position] = substitute
            position += 1
            if position == length or (flags[position] | forced) & STARTS_WORD:
                break
