"""Finds added tokens in a word as the tokenizer does: the leftmost and longest, with the whitespace that it strips."""

from typing import NamedTuple

from lazydata.base.machine import Pointer, helper
from lazydata.text.fast.trie import child
from lazydata.text.fast.work import DELEGATE, NO_TOKEN, decode

# The tokenizer finds RAW tokens first, and NORMALIZED ones in what is left. HIDDEN ones show only after normalizing.
RAW, NORMALIZED, HIDDEN = 1, 2, 4
LSTRIP, RSTRIP, DELEGATED = 1, 2, 4
TRAIT_BITS = 3


class Added(NamedTuple):
    trie: Pointer
    raw: int  # The roots of the three tries, or 0. The first two spell bytes,
    normalized: int
    hidden: int  # and the last spells symbols.
    openings: Pointer  # In which of them a token may begin with a code, by its low bits.
    tokens: Pointer  # `id << TRAIT_BITS | traits`, by the numbers in the tries.


@helper
def is_blank(code: int) -> bool:
    """Return whether `code` has Unicode's property White_Space."""
    if code < 0x2000:
        return (code == 32) | (code >= 9) & (code <= 13) | (code == 0x85) | (code == 0xA0) | (code == 0x1680)
    return (code <= 0x200A) | (code >> 1 == 0x1014) | (code == 0x202F) | (code == 0x205F) | (code == 0x3000)


@helper
def find(added: Added, root: int, kind: int, codes: Pointer, at: int, stop: int) -> tuple[int, int, int]:
    """Return the start, end and number + 1 of the first token in `codes[at:stop]`; or `stop` twice, and 0."""
    while root != 0 and at < stop:
        if added.openings[codes[at] & 0xFF] & kind:
            node, end, number, index = root, at, 0, at
            while node != 0 and index < stop:
                node, here = child(added.trie, node, codes[index] + 0)
                index += 1
                if here:
                    end, number = index, here
            if number:
                return at, end, number
        at += 1
    return stop, stop, 0


@helper
def next_token(added: Added, root: int, kind: int, data: Pointer, at: int, stop: int) -> tuple[int, int, int]:
    """Return the first token's start and end, stripped whitespace included, and its id, NO_TOKEN or DELEGATE."""
    low, high, number = find(added, root, kind, data, at, stop)
    if not number:
        return low, high, NO_TOKEN
    traits = added.tokens[number - 1]
    for before in range(low - 1, at - 1 if traits & LSTRIP else low, -1):
        if data[before] & 0xC0 != 0x80:
            code, width = decode(data, before)
            if not is_blank(code) or before + width != low:
                break
            low = before
    while traits & RSTRIP and high < stop:
        code, width = decode(data, high)
        if not is_blank(code) or high + width > stop:
            break
        if added.openings[data[high]] & kind:  # The tokenizer would let another token overlap this one.
            traits |= DELEGATED
        high += width
    return low, high, DELEGATE if traits & DELEGATED else traits >> TRAIT_BITS
