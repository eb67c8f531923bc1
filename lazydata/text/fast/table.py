"""The word table and the three passes over a chunk: cut it into words, find their records, copy out their tokens.

A record is a run of int32 in an append-only arena: a label (`bytes << 1 | first in its text`), the numbers of tokens
and characters, the word's bytes, its ids, and a start and end per token. Threads share the table without a lock: each
reserves its room atomically and publishes a record only when it is complete. A lost race costs a repeated word.
"""

from typing import NamedTuple

import numpy as np

from lazydata.jit import kernel
from lazydata.text.fast.alphabet import SOLID
from lazydata.text.fast.machine import (
    SCATTER,
    Pointer,
    acquire,
    fetch_add,
    find64,
    helper,
    load8,
    lowest_bit,
    pointers,
    prefetch,
    release,
    store8,
    table_of_zeros,
)
from lazydata.text.fast.models import Work
from lazydata.text.fast.spell import Rules, decode, flags_of, spell
from lazydata.text.fast.vocabulary import Vocabulary

PADDING = 64  # Wide loads and stores run up to this many items past the end of the text, the arena and the ids.
FULL = -1
_HEADER = 3
_PROBES = 8
_BATCH = 64
_RECORD = (1 << 40) - 1
# Row n keeps the first n of 32 bytes, so that short words are hashed and compared without a branch.
_KEEP = (np.tri(33, 32, -1, np.uint8) * np.uint8(255)).view(np.int64).ravel()


class Table(NamedTuple):
    slots: Pointer  # `hash & ~_RECORD | record`, or 0.
    mask: int
    arena: Pointer
    capacity: int
    used: Pointer


def new_table(size: int) -> Table:
    """An empty table with `size` bytes for records. Its pages cost memory only once they are written."""
    slots = 1 << (size // 64).bit_length()
    arena = np.empty(size // 4 + PADDING, np.int32)
    return Table(table_of_zeros(slots), slots - 1, arena, size // 4, np.ones(1, np.int64))


@kernel
def cut(
    rules: Rules, text: np.ndarray, offsets: np.ndarray, wanted_: np.ndarray, words_: np.ndarray, rows: np.ndarray
) -> tuple[int, int]:
    """Fill `words_` with each word's `start << 1 | first` and an end, and `rows` with each text's first word.

    Returns the number of words and the length of the longest.
    """
    data, characters, wanted, words = pointers((text, rules.characters, wanted_, words_))
    count = longest = 0
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        rows[row] = count
        if start == end:
            continue
        words[count], previous = start << 1 | 1, start
        count += 1
        for block in range(start + 1, end, 64):
            gaps = find64(data, block, 32) | find64(data, block, rules.line_break)
            if end - block < 64:
                gaps &= (1 << end - block) - 1
            while gaps:
                at = block + lowest_bit(gaps)
                gaps &= gaps - 1
                left = at - 1
                while data[left] & 0xC0 == 0x80 and left > start:
                    left -= 1
                if flags_of(characters, wanted, decode(data, left)[0]) & SOLID:
                    words[count], longest, previous = at << 1, max(longest, at - previous), at
                    count += 1
        longest = max(longest, end - previous)
    words[count], rows[len(offsets) - 1] = offsets[len(offsets) - 1] << 1, count
    return count, longest


@helper
def _word(words: Pointer, word: int) -> tuple[int, int]:
    """A word's start and label."""
    start = words[word] >> 1
    return start, (words[word + 1] >> 1) - start << 1 | words[word] & 1


@helper
def _hash(data: Pointer, start: int, label: int) -> int:
    size, state = label >> 1, label
    keep = 4 * min(size, 32)
    for part in range(4):
        state = (state ^ state >> 29 ^ load8(data, start + 8 * part) & _KEEP[keep + part]) * SCATTER
    at = 32
    while at < size:
        state = (state ^ state >> 29 ^ load8(data, start + min(at, size - 8))) * SCATTER
        at += 8
    return (state ^ state >> 32) * SCATTER


@helper
def _holds(arena: Pointer, record: int, data: Pointer, start: int, label: int) -> bool:
    if arena[record] != label:
        return False
    size, key, difference = label >> 1, record + _HEADER, 0
    keep = 4 * min(size, 32)
    for part in range(4):
        difference |= (load8(data, start + 8 * part) ^ load8(arena, key + 2 * part)) & _KEEP[keep + part]
    at = 32
    while at < size:
        difference |= (load8(data, start + at) ^ load8(arena, key + (at >> 2))) & _KEEP[4 * min(size - at, 8)]
        at += 8
    return difference == 0


@helper
def _ids_of(record: int, label: int) -> int:
    return record + _HEADER + ((label >> 1) + 3 >> 2)


@helper
def _add(table: Table, work: Work, data: Pointer, start: int, label: int, count: int, length: int) -> int:
    """Append and publish the record of a word whose tokens are in `work`."""
    arena, size = table.arena, _ids_of(0, label) + 3 * count + 1
    record = fetch_add(table.used, 0, size)
    if record + size > table.capacity:
        return FULL
    arena[record], arena[record + 1], arena[record + 2] = label, count, length
    for at in range(0, label >> 1, 8):
        store8(arena, record + _HEADER + (at >> 2), load8(data, start + at))
    ids = _ids_of(record, label)
    for token in range(count):
        arena[ids + token] = work.ids[token]
        arena[ids + count + 2 * token], arena[ids + count + 2 * token + 1] = work.firsts[token], work.stops[token]
    digest = _hash(data, start, label)
    slot = digest >> 20 & table.mask
    for _ in range(_PROBES - 1):
        if table.slots[slot] == 0:
            break
        slot = slot + 1 & table.mask
    release(table.slots, slot, digest & ~_RECORD | record)
    return record


@kernel
def add_word(table: Table, work: Work, word: np.ndarray, label: int, count: int, length: int) -> int:
    """Record the tokens that the tokenizer gave for the padded bytes `word`. Returns the record, or FULL."""
    return _add(pointers(table), pointers(work), pointers((word,))[0], 0, label, count, length)


@kernel
def resolve(
    shared: tuple[Rules, Vocabulary, Table, Work],
    text: np.ndarray,
    wanted_: np.ndarray,
    words_: np.ndarray,
    todo_: np.ndarray,
    records_: np.ndarray,
) -> tuple[int, int]:
    """Set the record of each word in `todo_`, spelling out new words. Those left over move to the front of `todo_`.

    Returns how many are left (or FULL), and the number of tokens in the others.
    """
    rules, vocabulary, table, work = pointers(shared[0]), pointers(shared[1]), pointers(shared[2]), pointers(shared[3])
    data, wanted, words, todo, records = pointers((text, wanted_, words_, todo_, records_))
    slots, mask, arena = table.slots, table.mask, table.arena
    left = tokens = 0
    for low in range(0, len(todo_), _BATCH):
        high = min(low + _BATCH, len(todo_))
        # Most of a lookup is waiting for memory, so a batch's slots and then its records are fetched together.
        for item in range(low, high):
            start, label = _word(words, todo[item])
            digest = records[todo[item]] = _hash(data, start, label)
            prefetch(slots, digest >> 20 & mask)
        for item in range(low, high):
            record = slots[records[todo[item]] >> 20 & mask] & _RECORD
            prefetch(arena, record)
            prefetch(arena, record + 12)
        for item in range(low, high):
            word = todo[item]
            start, label = _word(words, word)
            digest, record = records[word], 0
            for probe in range(_PROBES):
                entry = acquire(slots, (digest >> 20) + probe & mask)
                if entry == 0:
                    break
                if (entry ^ digest) & ~_RECORD == 0 and _holds(arena, entry & _RECORD, data, start, label):
                    record = entry & _RECORD
                    break
            if record == 0:
                count, length = spell(rules, vocabulary, work, wanted, data, start, label >> 1, label & 1 == 1)
                if count < 0:
                    todo[left] = word
                    left += 1
                    continue
                record = _add(table, work, data, start, label, count, length)
                if record == FULL:
                    return FULL, 0
            records[word] = record
            tokens += arena[record + 1]
    return left, tokens


@kernel
def gather(
    arena_: np.ndarray,
    text: np.ndarray,
    words_: np.ndarray,
    records_: np.ndarray,
    rows: np.ndarray,
    marks: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
    spans: bool,
) -> None:
    """Fill `out` with ids, starts and ends. `rows` turns from words into tokens, and `marks` from bytes into tokens."""
    arena, data, words, records = pointers((arena_, text, words_, records_))
    ids, starts, ends = pointers(out)
    total = mark = word = 0
    for row in range(len(rows) - 1):
        rows[row], characters, stop = total, 0, rows[row + 1]
        while word < stop:
            record = records[word]
            count, source = arena[record + 1], _ids_of(record, arena[record])
            for part in range(4):
                store8(ids, total + 2 * part, load8(arena, source + 2 * part))
            token = 8
            while token < count:
                store8(ids, total + token, load8(arena, source + token))
                token += 2
            places = source + count
            if spans:
                for token in range(count):
                    starts[total + token] = characters + arena[places + 2 * token]
                    ends[total + token] = characters + arena[places + 2 * token + 1]
                characters += arena[record + 2]
            at, character, token = words[word] >> 1, 0, 0
            word += 1
            while mark < len(marks) and marks[mark] < words[word] >> 1:
                while at < marks[mark]:
                    at += 1
                    character += data[at] & 0xC0 != 0x80
                while token < count and arena[places + 2 * token + 1] <= character:
                    token += 1
                marks[mark] = total + token
                mark += 1
            total += count
    rows[len(rows) - 1] = total
    for rest in range(mark, len(marks)):
        marks[rest] = total
