"""The word table and the passes over a chunk's words: find their records, add those of new ones, copy out the tokens.

A record is a stretch of int32 in an append-only arena: a label (`bytes << 2 | flags`), the number of tokens, the word's
bytes and its ids. That of a PLACED word goes on with a start and end per token, and the number of characters.
Threads share the table without a lock: each reserves its room atomically and publishes a record only when it is
complete. A lost race costs a repeated word.

What the passes hand on about a word is its find: `tokens << 32 | where its ids are`.
"""

from typing import NamedTuple

import numpy as np

from lazydata.jit import kernel
from lazydata.machine import (
    SCATTER,
    Pointer,
    acquire,
    choose,
    differences,
    fetch_add,
    fold,
    helper,
    load8,
    load32,
    pointers,
    prefetch,
    release,
    store32,
    table_of_zeros,
)
from lazydata.text.fast.lexicon import Lexicon
from lazydata.text.fast.models import Work, warm_up
from lazydata.text.fast.spell import Rules, place, spell
from lazydata.text.fast.words import FIRST, PLACED

PADDING = 64  # Wide loads and stores run up to this many items past the end of the text, the arena, finds and ids.
FULL = -1
_HEADER = 2
_PROBES = 8
_BATCH = 64
_MANY_WORDS = 2000
_SLAB = 1024  # The most room that a thread reserves beyond the record at hand.
_RECORD = (1 << 32) - 1
_HEAD = 32  # So many bytes of a word are compared and copied at once.
_SALTS = 0x5851F42D4C957F2D, 0x14057B7EF767814F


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
    arena[:_HEADER] = 0  # An empty slot leads here, to a label that no word has.
    return Table(table_of_zeros(slots), slots - 1, arena, size // 4, np.full(1, _HEADER, np.int64))


@helper
def _word(words: Pointer, word: int) -> tuple[int, int]:
    """A word's start and label."""
    return words[word] >> 2, (words[word + 1] & ~3) - (words[word] & ~3) | words[word] & 3


@helper
def _hash_head(data: Pointer, start: int, label: int) -> int:
    """A short word's hash, from four stretches of eight bytes that overlap as needed to stay inside it."""
    size = label >> 2
    keep, last = choose(size < 8, (1 << (8 * size & 63)) - 1, -1), max(size, 8) - 8
    one, two = load8(data, start) & keep, load8(data, start + last) & keep
    three, four = load8(data, start + min(last, 8)) & keep, load8(data, start + min(last, 16)) & keep
    return fold(fold(one ^ _SALTS[0], two ^ _SALTS[1]) + three + label, four * 2 + SCATTER)


@helper
def _hash(data: Pointer, start: int, label: int) -> int:
    state, at, size = _hash_head(data, start, label), _HEAD - 8, label >> 2
    while at < size - 8:
        state = fold(state ^ load8(data, start + at), SCATTER)
        at += 8
    return state


@helper
def _differing(arena: Pointer, key: int, data: Pointer, start: int, size: int) -> int:
    """Nonzero if the first `size` bytes, or the first _HEAD of them, are not the same."""
    return differences(load32(arena, key), load32(data, start)) & (1 << min(size, _HEAD)) - 1


@helper
def _holds(arena: Pointer, record: int, data: Pointer, start: int, label: int) -> bool:
    difference, at, size = arena[record] ^ label, 0, label >> 2
    while at < size and difference == 0:
        difference = _differing(arena, record + _HEADER + (at >> 2), data, start + at, size - at)
        at += _HEAD
    return difference == 0


@helper
def _ids_of(record: int, label: int) -> int:
    return record + _HEADER + ((label >> 2) + 3 >> 2)


@helper
def _find_of(arena: Pointer, record: int, label: int) -> int:
    return arena[record + 1] + 0 << 32 | _ids_of(record, label)


@helper
def _copy_ids(target: Pointer, at: int, source: Pointer, start: int, count: int) -> None:
    """Copies eight at a time, and so up to eight too many."""
    store32(target, at, load32(source, start))
    done = 8
    while done < count:
        store32(target, at + done, load32(source, start + done))
        done += 8


@helper
def _size(label: int, count: int) -> int:
    return _ids_of(0, label) + (3 * count + 1 if label & PLACED else count)


@helper
def _write(table: Table, record: int, work: Work, data: Pointer, word: tuple[int, int, int, int], digest: int) -> None:
    """Write and publish the record of a word whose tokens are in `work`. It may spoil the eight items after it."""
    arena, (start, label, count, length) = table.arena, word
    arena[record], arena[record + 1] = label, count
    for block in range(0, label >> 2, _HEAD):
        store32(arena, record + _HEADER + (block >> 2), load32(data, start + block))
    ids = _ids_of(record, label)
    _copy_ids(arena, ids, work.ids, 0, count)
    if label & PLACED:
        places = ids + count
        for token in range(count):
            arena[places + 2 * token], arena[places + 2 * token + 1] = work.firsts[token], work.stops[token]
        arena[places + 2 * count] = length
    slot = digest & table.mask
    for _ in range(_PROBES - 1):
        if table.slots[slot] == 0:
            break
        slot = slot + 1 & table.mask
    release(table.slots, slot, digest & ~_RECORD | record)


@kernel
def add_word(table_: Table, work: Work, word: np.ndarray, label: int, count: int, length: int) -> int:
    """Record the tokens that the tokenizer gave for the padded bytes `word`. Returns its find, or FULL."""
    table, (data,), size = pointers(table_), pointers((word,)), _size(label, count) + 8
    record = fetch_add(table.used, 0, size)
    if record + size > table.capacity:
        return FULL
    _write(table, record, pointers(work), data, (0, label, count, length), _hash(data, 0, label))
    return _find_of(table.arena, record, label)


@kernel
def look_up(
    table_: Table, text: np.ndarray, words_: np.ndarray, finds_: np.ndarray, todo_: np.ndarray
) -> tuple[int, int, int]:
    """Set the find of each short word that is in its first slot, which most are, and list the others in `todo_`.

    Returns how many those are, the number of tokens in the rest, and the length of the longest listed.
    """
    table, (data, words, finds, todo) = pointers(table_), pointers((text, words_, finds_, todo_))
    slots, mask, arena = table.slots, table.mask, table.arena
    left = tokens = longest = 0
    for low in range(0, len(todo_), _BATCH):
        high = min(low + _BATCH, len(todo_))
        # Most of a lookup is waiting for memory, so a batch's slots and then its records are fetched together.
        for word in range(low, high):
            start, label = _word(words, word)
            slot = finds[word] = _hash_head(data, start, label) & mask
            prefetch(slots, slot)
        for word in range(low, high):
            record = finds[word] = acquire(slots, finds[word]) & _RECORD
            prefetch(arena, record)
            prefetch(arena, record + _HEADER + 7)
        for word in range(low, high):
            start, label = _word(words, word)
            record, size = finds[word], label >> 2
            missed = _differing(arena, record + _HEADER, data, start, size) | arena[record] ^ label | (size > _HEAD)
            find = finds[word] = _find_of(arena, record, label)
            todo[left] = word
            left, tokens = left + (missed != 0), tokens + choose(missed != 0, 0, find >> 32)
    for item in range(left):
        longest = max(longest, _word(words, todo[item])[1] >> 2)
    return left, tokens, longest


@helper
def _search(table: Table, data: Pointer, start: int, label: int, digest: int) -> int:
    """A word's record, or 0."""
    for probe in range(_PROBES):
        entry = acquire(table.slots, digest + probe & table.mask)
        if entry == 0:
            break
        if (entry ^ digest) & ~_RECORD == 0 and _holds(table.arena, entry & _RECORD, data, start, label):
            return entry & _RECORD
    return 0


@kernel
def resolve(
    shared: tuple[Rules, Lexicon, Table, Work],
    text: np.ndarray,
    wanted_: np.ndarray,
    words_: np.ndarray,
    todo_: np.ndarray,
    finds_: np.ndarray,
) -> tuple[int, int]:
    """Set the find of each word in `todo_`, spelling out new words. Those left over move to the front of `todo_`.

    Returns how many are left (or FULL), and the number of tokens in the others.
    """
    rules, lexicon, table, work = pointers(shared[0]), pointers(shared[1]), pointers(shared[2]), pointers(shared[3])
    data, wanted, words, todo, finds = pointers((text, wanted_, words_, todo_, finds_))
    left = tokens = free = room = 0
    if len(todo_) > _MANY_WORDS:
        warm_up(lexicon)
    for low in range(0, len(todo_), _BATCH):
        high = min(low + _BATCH, len(todo_))
        for item in range(low, high):
            start, label = _word(words, todo[item])
            digest = finds[todo[item]] = _hash(data, start, label)
            prefetch(table.slots, digest & table.mask)
        for item in range(low, high):
            entry = table.slots[finds[todo[item]] & table.mask]
            prefetch(table.arena, choose((entry ^ finds[todo[item]]) & ~_RECORD == 0, entry & _RECORD, 0))
        for item in range(low, high):
            word = todo[item]
            start, label = _word(words, word)
            record = _search(table, data, start, label, finds[word])
            if record == 0:
                count, length = spell(rules, lexicon, work, wanted, data, start, label >> 2, label & FIRST != 0)
                if count < 0:
                    todo[left] = word
                    left += 1
                    continue
                if label & PLACED:
                    place(rules, work, count, label & FIRST != 0)
                size = _size(label, count)
                if size + 8 > room:
                    room = size + 8 + min(_SLAB, 4 * (len(todo_) - item))
                    free = fetch_add(table.used, 0, room)
                    if free + room > table.capacity:
                        return FULL, 0
                record, free, room = free, free + size, room - size
                _write(table, record, work, data, (start, label, count, length), finds[word])
            finds[word] = _find_of(table.arena, record, label)
            tokens += finds[word] >> 32
    return left, tokens


@kernel
def gather(
    arena_: np.ndarray,
    text: np.ndarray,
    words_: np.ndarray,
    finds_: np.ndarray,
    rows: np.ndarray,
    marks_: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
    spans: bool,
) -> None:
    """Fill `out` with ids, starts and ends. `rows` turns from words into tokens, and `marks_` from bytes into tokens.

    The last of `marks_` must lie beyond the text.
    """
    arena, data, words, finds, marks = pointers((arena_, text, words_, finds_, marks_))
    ids, starts, ends = pointers(out)
    total = mark = word = 0
    for row in range(len(rows) - 1):
        rows[row], characters, stop = total, 0, rows[row + 1]
        while word < stop:
            prefetch(arena, finds[word + 24] & _RECORD)
            prefetch(arena, (finds[word + 24] & _RECORD) + 7)
            count, source = finds[word] >> 32, finds[word] & _RECORD
            _copy_ids(ids, total, arena, source, count)
            places = source + count
            if spans:
                for token in range(count):
                    starts[total + token] = characters + arena[places + 2 * token]
                    ends[total + token] = characters + arena[places + 2 * token + 1]
                characters += arena[places + 2 * count]
            at, character, token = words[word] >> 2, 0, 0
            while marks[mark] < words[word + 1] >> 2:
                while at < marks[mark]:
                    at += 1
                    character += data[at] & 0xC0 != 0x80
                while words[word] & PLACED and token < count and arena[places + 2 * token + 1] <= character:
                    token += 1
                marks[mark] = total + token
                mark += 1
            word, total = word + 1, total + count
    rows[len(rows) - 1] = total
    for rest in range(mark, len(marks_)):
        marks[rest] = total
