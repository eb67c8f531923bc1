"""The word table and the passes over a chunk's words: find their records, add those of new ones, copy out the tokens.

A record is a stretch of int32 in an append-only arena: a label (`bytes << 2 | flags`), the number of tokens, the word's
bytes and its ids. That of a PLACED word goes on with a start and end per token, and the number of characters.
Threads share the table without a lock: each reserves its room atomically and publishes a record only when it is
complete. A lost race costs a repeated word.

What the passes hand on about a word is its find: `tokens << 32 | where its ids are`.
"""

from typing import NamedTuple

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import (
    SCATTER,
    Pointer,
    acquire,
    choose,
    differences,
    digest32,
    fetch_add,
    fold,
    helper,
    load32,
    lowest_bit,
    pointers,
    prefetch,
    release,
    store32,
    table_of_zeros,
)
from lazydata.text.fast.words import PLACED, word_at
from lazydata.text.fast.work import DELEGATE, Work

PADDING = 64  # Wide loads and stores run up to this many items past the end of the text, the arena, finds and ids.
FULL = -1
_HEADER = 2
_PROBES = 8
_BATCH = 64
_RECORD = (1 << 32) - 1
_HEAD = 32  # So many bytes of a word are hashed, compared and copied at once.


class Table(NamedTuple):
    slots: Pointer  # A record's place, with bits of its hash above that; or 0.
    mask: int
    places: int  # The bits of a slot that hold the place.
    arena: Pointer
    capacity: int
    used: Pointer


def new_table(size: int) -> Table:
    """Return an empty table with `size` bytes for records. Its pages cost memory only once they are written."""
    slots = 1 << (size // 64).bit_length()
    arena = np.empty(size // 4 + PADDING, np.int32)
    arena[:_HEADER] = 0  # An empty slot leads here, to a label that no word has.
    places, used = (1 << (size // 4).bit_length()) - 1, np.full(1, _HEADER, np.int64)
    return Table(table_of_zeros(slots // 2).view(np.uint32), slots - 1, places, arena, size // 4, used)


def contents(table: Table) -> dict[str, np.ndarray]:
    """Return what `table` holds, as arrays that `restore` takes."""
    taken = np.flatnonzero(table.slots).astype(np.uint32)
    return {"taken": taken, "slots": table.slots[taken], "records": table.arena[: table.used[0]]}


def restore(table: Table, contents: dict[str, np.ndarray]) -> None:
    """Put the `contents` of a table into an empty table of the same size."""
    table.used[0] = len(contents["records"])
    table.slots[contents["taken"]], table.arena[: table.used[0]] = contents["slots"], contents["records"]


@helper
def _hash(data: Pointer, start: int, size: int) -> int:
    state, at = digest32(load32(data, start), min(size, _HEAD)), _HEAD
    while at < size:
        state, at = fold(state, SCATTER) + digest32(load32(data, start + at), min(size - at, _HEAD)), at + _HEAD
    return state


@helper
def _home(table: Table, digest: int) -> int:
    """Return a word's first slot. The middle bits of a product are the well mixed ones."""
    return digest >> 24 & table.mask


@helper
def _tag(table: Table, digest: int) -> int:
    return digest >> 22 & _RECORD & ~table.places


@helper
def _shared(arena: Pointer, key: int, data: Pointer, start: int) -> int:
    """Return how many leading bytes of a stored word and a word of the text are the same, up to _HEAD."""
    return lowest_bit(differences(load32(arena, key), load32(data, start)) | 1 << _HEAD)


@helper
def _holds(arena: Pointer, record: int, data: Pointer, start: int, label: int) -> bool:
    """Return whether `record` is that of the word which starts at `start` and has `label`."""
    is_same, at, size = arena[record] == label, 0, label >> 2
    while at < size and is_same:
        is_same = _shared(arena, record + _HEADER + (at >> 2), data, start + at) >= min(size - at, _HEAD)
        at += _HEAD
    return is_same


@helper
def _ids_of(record: int, label: int) -> int:
    return record + _HEADER + ((label >> 2) + 3 >> 2)


@helper
def _find_of(arena: Pointer, record: int, label: int) -> int:
    return arena[record + 1] + 0 << 32 | _ids_of(record, label)


@helper
def _copy_ids(target: Pointer, at: int, source: Pointer, start: int, count: int) -> None:
    """Copy `count` ids, eight at a time, and so up to eight too many."""
    store32(target, at, load32(source, start))
    done = 8
    while done < count:
        store32(target, at + done, load32(source, start + done))
        done += 8


@helper
def _size(label: int, count: int) -> int:
    """Return how many items of the arena the record of a word with `count` tokens takes."""
    return _ids_of(0, label) + (3 * count + 1 if label & PLACED else count)


@helper
def _write(arena: Pointer, record: int, work: Work, data: Pointer, word: tuple[int, int, int, int, int]) -> None:
    """Write the record of a word whose tokens are in `work`. It may spoil the eight items after it."""
    start, label, first, count, length = word
    arena[record], arena[record + 1] = label, count
    for block in range(0, label >> 2, _HEAD):
        store32(arena, record + _HEADER + (block >> 2), load32(data, start + block))
    ids = _ids_of(record, label)
    _copy_ids(arena, ids, work.ids, first, count)
    if label & PLACED:
        places = ids + count
        for token in range(count):
            arena[places + 2 * token] = work.firsts[first + token]
            arena[places + 2 * token + 1] = work.stops[first + token]
        arena[places + 2 * count] = length


@kernel
def record(
    table_: Table, work_: Work, text: np.ndarray, words_: np.ndarray, new: np.ndarray, finds_: np.ndarray
) -> tuple[int, int]:
    """Add the words `new`, whose finds hold their hashes. Those that `work` lacks move to the front of `new`.

    Returns how many those are (or FULL), and the number of tokens in the others.
    """
    table, work, (data, words, finds) = pointers(table_), pointers(work_), pointers((text, words_, finds_))
    room, stop = 8, 0
    for item in range(len(new)):
        first, stop = stop, max(stop, work.ends[item] + 0)
        room += choose(work.lengths[item] == DELEGATE, 0, _size(word_at(words, new[item])[1], stop - first))
    free = fetch_add(table.used, 0, room)
    if free + room > table.capacity:
        return FULL, 0
    left = tokens = stop = 0
    for item in range(len(new)):
        prefetch(table.slots, _home(table, finds[new[min(item + 8, len(new) - 1)]]))
        word, first, stop = new[item], stop, max(stop, work.ends[item] + 0)
        if work.lengths[item] == DELEGATE:
            new[left], left = word, left + 1
            continue
        start, label = word_at(words, word)
        _write(table.arena, free, work, data, (start, label, first, stop - first, work.lengths[item] + 0))
        slot = _home(table, finds[word])
        for _ in range(_PROBES - 1):
            if table.slots[slot] == 0:
                break
            slot = slot + 1 & table.mask
        release(table.slots, slot, _tag(table, finds[word]) | free)
        finds[word] = _find_of(table.arena, free, label)
        free, tokens = free + _size(label, stop - first), tokens + stop - first
    return left, tokens


@kernel
def look_up(
    table_: Table, text: np.ndarray, words_: np.ndarray, finds_: np.ndarray, todo_: np.ndarray
) -> tuple[int, int]:
    """Set the find of each short word that is in its first slot, which most are, and list the others in `todo_`.

    Returns how many those are, and the number of tokens in the rest.
    """
    table, (data, words, finds, todo) = pointers(table_), pointers((text, words_, finds_, todo_))
    arena, left, tokens = table.arena, 0, 0
    for low in range(0, len(todo_), _BATCH):
        high, end = min(low + _BATCH, len(todo_)), words[low] >> 2
        # A batch's slots and then its records are fetched together, so that no lookup waits for memory.
        for word in range(low, high):
            start, end = end, words[word + 1] >> 2
            slot = finds[word] = _home(table, digest32(load32(data, start), end - start))
            prefetch(table.slots, slot)
        for word in range(low, high):
            stored = finds[word] = acquire(table.slots, finds[word]) & table.places
            prefetch(arena, stored)
            prefetch(arena, stored + _HEADER + 7)
        end = words[low] >> 2
        for word in range(low, high):
            stored, start, end = finds[word], end, words[word + 1] >> 2
            label = 4 * (end - start) + (words[word] & 3)
            if arena[stored] == label and _shared(arena, stored + _HEADER, data, start) >= end - start:
                finds[word], tokens = _find_of(arena, stored, label), tokens + arena[stored + 1]
            else:
                todo[left], left = word, left + 1
    return left, tokens


@helper
def _candidate(table: Table, entry: int, digest: int) -> int:
    """Return a slot's record, if its hash may be `digest`; or 0."""
    return choose(entry & ~table.places == _tag(table, digest), entry & table.places, 0)


@helper
def _search(table: Table, data: Pointer, start: int, label: int, digest: int) -> int:
    """Return a word's record, or 0."""
    for probe in range(_PROBES):
        entry = acquire(table.slots, _home(table, digest) + probe & table.mask)
        if entry == 0:
            break
        stored = _candidate(table, entry, digest)
        if stored and _holds(table.arena, stored, data, start, label):
            return stored
    return 0


@kernel
def search(
    table_: Table, text: np.ndarray, words_: np.ndarray, finds_: np.ndarray, lists: tuple[np.ndarray, ...], most: int
) -> tuple[int, int, int, int]:
    """Set the finds of words in `todo`, until those that the table lacks have `most` bytes. These get their hashes.

    `lists` are `todo`, room for the new words, and zeros for a hash set, by which a new word's repeats stay in `todo`.
    Returns where what is left of `todo` starts, the numbers of new words and of their bytes, and that of tokens found.
    """
    table, (data, words, finds), (todo, new, seen) = pointers(table_), pointers((text, words_, finds_)), pointers(lists)
    high = waiting = count = size = tokens = 0
    while high < len(lists[0]) and size < most:
        low, high = high, min(high + _BATCH, len(lists[0]))
        for item in range(low, high):
            start, label = word_at(words, todo[item])
            digest = finds[todo[item]] = _hash(data, start, label >> 2)
            prefetch(table.slots, _home(table, digest))
        for item in range(low, high):
            digest = finds[todo[item]]
            stored = _candidate(table, acquire(table.slots, _home(table, digest)), digest)
            stored |= _candidate(table, acquire(table.slots, _home(table, digest) + 1 & table.mask), digest)
            prefetch(table.arena, stored)
            prefetch(table.arena, stored + 15)
            prefetch(seen, digest >> 24 & len(lists[2]) - 1)
        for item in range(low, high):
            word = todo[item]
            (start, label), digest = word_at(words, word), finds[word]
            stored = _search(table, data, start, label, digest)
            if stored:
                finds[word] = _find_of(table.arena, stored, label)
                tokens += finds[word] >> 32
                continue
            slot = digest >> 24 & len(lists[2]) - 1
            if seen[slot] == digest + label | 1:
                todo[waiting], waiting = word, waiting + 1
            else:
                seen[slot], new[count], count, size = digest + label | 1, word, count + 1, size + (label >> 2)
    for item in range(waiting):
        todo[high - 1 - item] = todo[waiting - 1 - item]
    return high - waiting, count, size, tokens


@kernel
def gather(
    arena_: np.ndarray,
    text: np.ndarray,
    words_: np.ndarray,
    finds_: np.ndarray,
    rows: np.ndarray,
    marks_: tuple[np.ndarray, np.ndarray],
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
    spans: bool,
) -> None:
    """Fill `out` with ids, starts and ends. `rows` turns from words into tokens, and the marks from bytes into tokens.

    `marks_` also has the word that holds each, and then a number beyond all words.
    """
    arena, data, words, finds = pointers((arena_, text, words_, finds_))
    (marks, holders), (ids, starts, ends) = pointers(marks_), pointers(out)
    total = mark = word = 0
    for row in range(len(rows) - 1):
        rows[row], characters, stop = total, 0, rows[row + 1]
        while word < stop:
            until = word if spans else min(stop - 1, holders[mark])
            while True:
                prefetch(arena, finds[word + 24] & _RECORD)
                count, source = finds[word] >> 32, finds[word] & _RECORD
                _copy_ids(ids, total, arena, source, count)
                if word == until:
                    break
                word, total = word + 1, total + count
            places = source + count
            if spans:
                for token in range(count):
                    starts[total + token] = characters + arena[places + 2 * token]
                    ends[total + token] = characters + arena[places + 2 * token + 1]
                characters += arena[places + 2 * count]
            at, character, token = words[word] >> 2, 0, 0
            while holders[mark] == word:
                while at < marks[mark]:
                    at += 1
                    character += data[at] & 0xC0 != 0x80
                while words[word] & PLACED and token < count and arena[places + 2 * token + 1] <= character:
                    token += 1
                marks[mark] = total + token
                mark += 1
            word, total = word + 1, total + count
    rows[len(rows) - 1] = total
    for rest in range(mark, len(marks_[0])):
        marks[rest] = total
