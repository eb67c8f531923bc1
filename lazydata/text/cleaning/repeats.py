"""Repetition within one text: of whole lines or paragraphs, and of runs of words."""

import numpy as np

from lazydata.base.machine import SCATTER, Pointer, helper
from lazydata.text.cleaning.words import HASH, LENGTH, WORD_SIZE

LONGEST_TOP, LONGEST_RUN = 4, 10


@helper
def _cleared(slots: Pointer, count: int) -> int:
    """Empty a hash table for `count` entries, and return its number of bits. It takes up to 4 slots for each and 16."""
    bits = 4
    while 1 << bits < 2 * count:
        bits += 1
    for slot in range(1 << bits):
        slots[slot] = -1
    return bits


@helper
def _first_with(key: int, entry: int, keys: Pointer, slots: Pointer, bits: int) -> int:
    """Return the first entry of a table that had `key`, which may be this one."""
    keys[entry], slot = key, np.int64(np.uint64(key * SCATTER) >> np.uint64(64 - bits))
    while slots[slot] >= 0:
        if keys[slots[slot]] == key:
            return slots[slot]
        slot = slot + 1 & (1 << bits) - 1
    slots[slot] = entry
    return entry


@helper
def stretch_hash(text: Pointer, start: int, stop: int) -> np.int64:
    """Return a hash of some characters. It is a sum, so that it vectorizes."""
    total = np.uint64(stop - start)
    for place in range(stop - start):
        mixed = np.uint32((text[start + place] + np.uint32(place) * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B))
        total += np.uint64(np.uint32(mixed ^ mixed >> np.uint32(15))) * np.uint64(mixed)
    return np.int64(total)


@helper
def repeated_stretches(keys: Pointer, lengths: Pointer, count: int, slots: Pointer) -> tuple[int, int]:
    """Return how many of the stretches with these hashes have come before, and their characters."""
    bits, repeats, characters = _cleared(slots, count), 0, 0
    for entry in range(count):
        if _first_with(keys[entry], entry, keys, slots, bits) != entry:
            repeats, characters = repeats + 1, characters + lengths[entry]
    return repeats, characters


@helper
def _run_length(words: Pointer, first: int, size: int) -> int:
    length = 0
    for word in range(first, first + size):
        length += words[WORD_SIZE * word + LENGTH]
    return length


@helper
def repeated_runs(words: Pointer, count: int, scratch: tuple[Pointer, ...], characters: np.ndarray) -> None:
    """Write to `characters[n]` how many characters repeated runs of `n` words take, for `n` from 2 to 10.

    Up to 4 words, those are of the commonest run. For more, they are of every later copy of any run.
    A run can repeat only where both of the next shorter runs in it do, so each length looks at fewer places.
    """
    places, keys, firsts, copies, slots = scratch
    left = _likely_pairs(words, count, places, keys, slots)
    for size in range(2, LONGEST_RUN + 1):
        bits = _cleared(slots, left)
        for entry in range(left):
            key = keys[entry]
            key = (key ^ key >> 29) * SCATTER + words[WORD_SIZE * (places[entry] + size - 1) + HASH]
            first = firsts[entry] = _first_with(key, entry, keys, slots, bits)
            copies[entry] = 0
            copies[first] += 1
        if size <= LONGEST_TOP:
            characters[size] = _commonest(words, count, size, places, copies, left)
        else:
            characters[size] = _later_copies(words, size, places, firsts, left, slots)
        kept = 0
        for entry in range(left - 1):
            if min(copies[firsts[entry]], copies[firsts[entry + 1]]) > 1 and places[entry + 1] == places[entry] + 1:
                places[kept], keys[kept] = places[entry], keys[entry]
                kept += 1
        left = kept


@helper
def _likely_pairs(words: Pointer, count: int, places: Pointer, keys: Pointer, sieve: Pointer) -> int:
    """List the places of the pairs of words that may occur twice, and their first words. Return their number.

    A number in `sieve` has 16 bits that are cleared by one pair, and 16 that are cleared by a second. That takes no
    branch, where an exact table would mispredict one for nearly each word.
    """
    shift, left = np.uint64(60 - _cleared(sieve, count // 2)), 0
    for place in range(count - 1):
        pair = words[WORD_SIZE * place + HASH] * 3 + words[WORD_SIZE * (place + 1) + HASH]
        cell = keys[place] = np.int64(np.uint64(pair * SCATTER) >> shift)
        once = 1 << (cell & 15)
        sieve[cell >> 4] &= ~(once | (once & ~sieve[cell >> 4]) << 16)
    for place in range(count - 1):
        cell = keys[place]
        places[left], keys[left] = place, words[WORD_SIZE * place + HASH]
        left += ~sieve[cell >> 4] >> 16 + (cell & 15) & 1
    return left


@helper
def _commonest(words: Pointer, count: int, size: int, places: Pointer, copies: Pointer, left: int) -> int:
    """Return the characters, with spaces, in all copies of the commonest run. The first wins a tie."""
    most, place = 1, 0
    for entry in range(left):
        if copies[entry] > most:
            most, place = copies[entry], places[entry]
    return most * (_run_length(words, place, size) + size - 1) if count >= size else 0


@helper
def _later_copies(words: Pointer, size: int, places: Pointer, firsts: Pointer, left: int, is_seen: Pointer) -> int:
    """Return the characters of the runs that were seen before. The words of one are passed over, and not seen."""
    characters = free = 0
    for entry in range(left):
        is_seen[entry] = 0
        if places[entry] < free:
            continue
        if is_seen[firsts[entry]]:
            characters, free = characters + _run_length(words, places[entry], size), places[entry] + size
        is_seen[firsts[entry]] = 1
    return characters
