"""Choosing and corrupting the tokens that a masked language model must predict."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError, switch
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, choose, helper
from lazydata.base.rng import draw
from lazydata.text.vocabulary import SPECIAL_TOKEN, WORD_START, Vocabulary

# A byte per token, in the instances' column `token_flags`, says all that collation would otherwise ask a tokenizer.
FLAGS = "token_flags"
# Its lowest bits are the vocabulary's WORD_START and SPECIAL_TOKEN; special tokens are never masked.
TEMPLATE = 4  # Put around the text by the tokenizer, like [CLS]. Always special too.
TYPE_SHIFT = 3  # The remaining bits are the token type id.

IGNORED = -100  # The label that torch's losses skip.


@dataclass(frozen=True, kw_only=True)
class Masking:
    """Every token that is not special is chosen with probability `rate`, with its word if `whole_word`.

    Of the chosen, 80% become `mask_id`, 10% a random id below `vocabulary_size` that is not among `special_ids`
    (ascending), and 10% stay. With `at_least_one`, an instance that would get no label has one word chosen anyway.
    """

    rate: float
    whole_word: bool
    mask_id: int
    vocabulary_size: int
    special_ids: tuple[int, ...]
    at_least_one: bool = False


def masking_for(vocabulary: Vocabulary, *, mask: float, whole_word: bool) -> Masking | None:
    """Return the masking that a task's options ask for, or None for `mask=0`."""
    if isinstance(mask, bool) or not isinstance(mask, Real) or not 0 <= mask <= 1:
        raise LazyDataError(f"mask={mask!r} is not usable; pass the share of tokens to mask, from 0 to 1, such as 0.15")
    switch("whole_word", whole_word)
    if not mask:
        return None
    if vocabulary.mask_id is None:
        raise LazyDataError(
            'the tokenizer has no mask token; add one, as in add_special_tokens({"mask_token": "[MASK]"}), '
            'or add_special_tokens(["[MASK]"]) for a tokenizers.Tokenizer; or pass mask=0'
        )
    return Masking(
        rate=float(mask),
        whole_word=whole_word,
        mask_id=vocabulary.mask_id,
        vocabulary_size=vocabulary.size,
        special_ids=vocabulary.special_ids,
    )


def token_flags(vocabulary: Vocabulary, ids: np.ndarray, bounds: Offsets) -> np.ndarray:
    """Return the flags of instances that a user's task has put together, special tokens and all."""
    if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary.size):
        raise LazyDataError(
            f"the task gave ids that are not below {vocabulary.size}; mask with the tokenizer that made them"
        )
    flags = vocabulary.word_traits(ids.astype(np.int32), bounds) & (WORD_START | SPECIAL_TOKEN)
    is_added = (flags & SPECIAL_TOKEN > 0) & (ids != vocabulary.unknown_id)
    flags[is_added] = TEMPLATE | SPECIAL_TOKEN
    flags[1:][is_added[:-1] & ~is_added[1:]] |= WORD_START
    return flags


@kernel
def below(bits: np.uint64, limit: int) -> int:
    """Return a uniform number below `limit`, made from the high half of a draw."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))  # type: ignore[return-value]


@helper
def mask_instance(
    arrays: tuple[Pointer, Pointer, Pointer, Pointer, Pointer],
    length: int,
    key: np.uint64,
    settings: tuple[float, bool, int, int, bool],
    special_count: int,
) -> bool:
    """Mask an instance in place and label it, and return whether it got a label.

    `arrays` are its ids, labels and flags, the special ids, and scratch.
    """
    ids, labels, flags, special_ids, starts = arrays
    rate, whole_word, mask_id, vocabulary_size, at_least_one = settings
    has_label = False
    forced = 0 if whole_word else WORD_START
    words = min(length, 1)
    starts[0] = 0
    for position in range(1, length):
        starts[words] = position
        words += (flags[position] | forced) & WORD_START

    # A quota of words, rounded at random, gives each word the chance `rate` exactly. Filling a quota of tokens
    # would favour short words, and plain rounding would bias short instances.
    quota = min(words, int(rate * words + below(draw(key, 0), 1 << 30) / (1 << 30)))
    for turn in range(words):
        if turn >= quota and (has_label or not at_least_one):
            break
        pick = turn + below(draw(key, 1 + 3 * turn), words - turn)
        position = starts[pick]
        starts[pick] = starts[turn]
        while True:
            if not flags[position] & SPECIAL_TOKEN:
                labels[position] = ids[position]
                has_label = True
                fate = below(draw(key, 2 + 3 * position), 10)
                ids[position] = choose(fate < 8, mask_id, ids[position])
                if fate == 8:
                    substitute = below(draw(key, 3 + 3 * position), vocabulary_size - special_count)
                    for special in range(special_count):
                        substitute += substitute >= special_ids[special]
                    ids[position] = substitute
            position += 1
            if position == length or (flags[position] | forced) & WORD_START:
                break
    return has_label
