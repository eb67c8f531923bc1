"""BPE on many pretokens at once. Each merges its pair of lowest rank, the leftmost among equals, until none is left.

Alone, a pretoken would wait for memory at every merge. So a batch of them takes one merge each in a round, in loops
without branches. No loop stores to a place that a slow load decides, since that can hold up all the loads after it.
"""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.jit import kernel
from lazydata.base.machine import SCATTER, Pointer, choose, fold, helper, least16, lowest_bit, pointers, prefetch
from lazydata.text.fast.pipeline import Unsupported
from lazydata.text.fast.trie import child
from lazydata.text.fast.work import DELEGATE, NO_TOKEN, Work, put_token, stretch

_RANK_BITS, _PLACE_BITS = 21, 10
NO_RANK = (1 << _RANK_BITS) - 1
_LONGEST = _PLACE = (1 << _PLACE_BITS) - 1  # Merging is quadratic here; the tokenizer has a heap for longer ones.
_NO_OFFER = NO_RANK << _PLACE_BITS
_NO_ID = (1 << 20) - 1
_BATCH, _BLOCK, _AHEAD = 64, 16, 6
_RECENT, _RECENT_TOKENS, _MOST_PRETOKENS = 1 << 14, 8, 256
_SLOTS = (_BATCH + 2) * _BLOCK + _LONGEST + 1


class Merges(NamedTuple):
    """A perfect hash table: the keys of a bucket share a multiplier, under which each has a slot to itself."""

    multipliers: Pointer
    entries: Pointer  # `(left << 20 | right) << _RANK_BITS | rank`, or -1.
    merged: Pointer  # The id that each rank gives.
    symbol_ids: Pointer  # By code, or -1.
    first_ranks: Pointer  # Of every two codes below 256.
    trie: Pointer
    whole: int  # The root for the pieces that `ignore_merges` takes whole and merging would not reach, or 0.


@helper
def _hash(key: int) -> int:
    return (key + 1) * SCATTER


@helper
def _bucket(key: int, mask: int) -> int:
    return _hash(key) >> 43 & mask >> 2


@helper
def _slot(key: int, multiplier: int, mask: int) -> int:
    return _hash(key) * multiplier >> 41 & mask


@helper
def _rank(entry: int, key: int) -> int:
    return choose(entry >> _RANK_BITS == key, entry & NO_RANK, NO_RANK)


def merge_tables(merges: NDArray[np.int64], symbol_ids: NDArray[np.int32]) -> Merges:
    """Build the hash table of `merges`, which has the left, right and merged id of each rank."""
    keys, places = np.unique((merges[:, 0] << 20 | merges[:, 1])[::-1], return_index=True)  # The last namesake wins.
    ranks, slots = len(merges) - 1 - places, 4 << (len(keys) * 3 // 10).bit_length()
    buckets = (keys + 1) * SCATTER >> 43 & slots // 4 - 1
    order = np.lexsort((buckets, -np.bincount(buckets)[buckets]))  # The largest go first, while there is room.
    bounds = np.flatnonzero(np.diff(buckets[order], prepend=-1, append=-1))
    multipliers, entries = np.ones(slots // 4, np.int32), np.full(slots, -1)
    if len(merges) >= NO_RANK or not _fill((keys << _RANK_BITS | ranks)[order], bounds, multipliers, entries):
        raise Unsupported("too many merges")
    low = symbol_ids[:256].astype(np.int64)
    pairs = (low[:, None] << 20 | low).ravel()
    hashes = (pairs + 1) * SCATTER
    pair_entries = entries[hashes * multipliers[hashes >> 43 & slots // 4 - 1] >> 41 & slots - 1]
    first_ranks = np.where(pair_entries >> _RANK_BITS == pairs, pair_entries & NO_RANK, NO_RANK).astype(np.int32)
    return Merges(
        multipliers, entries, merges[:, 2].astype(np.int32), symbol_ids, first_ranks, np.zeros(1, np.int64), 0
    )


def restricted(merges: Merges, is_allowed: NDArray[np.bool_]) -> Merges:
    """Return a copy of `merges` that has only the ranks for which `is_allowed` is true."""
    is_allowed = np.pad(is_allowed, (0, NO_RANK + 1 - len(is_allowed)))
    first_ranks = np.where(is_allowed[merges.first_ranks], merges.first_ranks, np.int32(NO_RANK))
    return merges._replace(
        entries=np.where(is_allowed[merges.entries & NO_RANK], merges.entries, -1), first_ranks=first_ranks
    )


@kernel
def _fill(items: np.ndarray, bounds: np.ndarray, multipliers: np.ndarray, entries: np.ndarray) -> bool:
    """Find each bucket a multiplier that puts its items into free slots. Return whether all buckets got one."""
    mask = len(entries) - 1
    for bucket in range(len(bounds) - 1):
        start = at = bounds[bucket]
        attempt, multiplier = 0, 1
        while at < bounds[bucket + 1]:
            slot = _slot(items[at] >> _RANK_BITS, multiplier, mask)
            if entries[slot] < 0:
                entries[slot], at = items[at], at + 1
                continue
            while at > start:
                at -= 1
                entries[_slot(items[at] >> _RANK_BITS, multiplier, mask)] = -1
            attempt += 1
            multiplier = fold(attempt, SCATTER) & 0x7FFFFFFF | 1
            if attempt >> 24:
                return False
        multipliers[_bucket(items[start] >> _RANK_BITS, mask)] = multiplier
    return True


class _Batch(NamedTuple):
    """A pretoken has whole blocks of slots, one for each symbol and at least one to spare. Merging unlinks slots."""

    ids: Pointer
    offers: Pointer  # `rank << _PLACE_BITS | place in its pretoken`, of the pair that starts at a slot.
    nexts: Pointer
    previous: Pointer
    active: Pointer  # `base << 16 | end` of those that may merge again.
    chosen: Pointer  # `rank << 16 | slot` of their next merges.
    keys: Pointer  # Of the pairs that those have made,
    places: Pointer  # which start at these slots
    homes: Pointer  # and are found at these entries.


class _Recent(NamedTuple):
    """Short pretokens beyond ASCII that a thread has merged. Some patterns cut Indic words into syllables."""

    keys: Pointer  # Two for each: its codes, which are below 256, and their number.
    tokens: Pointer  # `id << 4 | where it stops`.
    asked: Pointer  # For each pretoken of a batch: its two keys, their entry, and its first slot or 0 if it is found.


class Bpe(threading.local):
    """Merges the pretokens of a `Work` into tokens. Each thread has its own scratch space."""

    def __init__(self, merges: Merges) -> None:
        self._merges = merges
        self._batch = _Batch(*np.empty((4, _SLOTS), np.int32), *np.empty((5, 2 * _BATCH), np.int64))
        keys, asked = np.zeros(2 * _RECENT, np.int64), np.empty(4 * _MOST_PRETOKENS, np.int64)
        self._recent = _Recent(keys, np.empty(_RECENT * _RECENT_TOKENS, np.int32), asked)

    def __call__(self, work: Work, pretokens: int) -> None:
        _bpe(self._merges, work, pretokens, self._batch, self._recent)


@helper
def _ask(recent: _Recent, item: int, work: Work, pretoken: int) -> None:
    """Note a pretoken's keys and fetch their entry. The first key is 0 if it cannot be among the recent ones."""
    start, stop, token, _ = stretch(work.pretokens, pretoken)
    low = high = together = 0
    if token == NO_TOKEN and work.codes[stop - 1] >= 0x80 and stop - start < _BLOCK:
        low = stop - start
        for at in range(start, stop):
            code = work.codes[at] + 0
            low, high, together = low << 8 | code, high << 8 | low >> 56 & 0xFF, together | code
    entry = fold(low + high * SCATTER, SCATTER) & _RECENT - 1
    recent.asked[4 * item], recent.asked[4 * item + 1] = choose(together < 256, low, 0), high
    recent.asked[4 * item + 2] = entry
    prefetch(recent.keys, 2 * entry)
    prefetch(recent.tokens, entry * _RECENT_TOKENS)


@helper
def _is_recent(recent: _Recent, item: int) -> bool:
    low, high, entry = recent.asked[4 * item], recent.asked[4 * item + 1], recent.asked[4 * item + 2]
    return low != 0 and recent.keys[2 * entry] == low and recent.keys[2 * entry + 1] == high


@helper
def _remember(recent: _Recent, item: int, batch: _Batch, size: int) -> None:
    """Keep the tokens of a pretoken that was just merged among the recent ones, if they fit."""
    entry, base = recent.asked[4 * item + 2], recent.asked[4 * item + 3]
    slot, count = base, 0
    while slot < base + size and count < _RECENT_TOKENS:
        recent.tokens[entry * _RECENT_TOKENS + count] = batch.ids[slot] << 4 | batch.nexts[slot] - base
        slot, count = batch.nexts[slot] + 0, count + 1
    recent.keys[2 * entry] = choose(slot < base + size, 0, recent.asked[4 * item])
    recent.keys[2 * entry + 1] = recent.asked[4 * item + 1]


@helper
def _whole(merges: Merges, codes: Pointer, at: int, stop: int) -> int:
    """Return the id of the piece that `ignore_merges` takes whole for `codes[at:stop]`, or NO_TOKEN."""
    node, id_plus_one = merges.whole, 0
    while node != 0 and at < stop:
        node, id_plus_one = child(merges.trie, node, codes[at] + 0)
        at += 1
    return id_plus_one - 1 if at == stop else NO_TOKEN


@helper
def _lay_out(
    merges: Merges, mask: int, work: Work, batch: _Batch, asked: Pointer, low: int, high: int, end: int
) -> int:
    """Fill the slots of the pretokens `low:high`. Returns how many are active."""
    ids, offers, count = batch.ids, batch.offers, 0
    for slot in range(end):
        ids[slot], offers[slot], batch.nexts[slot], batch.previous[slot] = _NO_ID, _NO_OFFER, slot + 1, slot - 1
    for item in range(high - low):
        start, stop, token, word = stretch(work.pretokens, low + item)
        base = asked[4 * item + 3]
        if not base:
            continue
        if token == NO_TOKEN and merges.whole != 0:
            token = _whole(merges, work.codes, start, stop)
        if token == NO_TOKEN and stop - start <= _LONGEST:
            code = work.codes[start] + 0
            ids[base] = token = merges.symbol_ids[code] + 0
            offers[base + stop - start - 1] = _NO_OFFER | stop - start - 1
            for place in range(stop - start - 1):
                left, code = code, work.codes[start + place + 1] + 0
                ids[base + place + 1] = merges.symbol_ids[code]
                token |= merges.symbol_ids[code]
                if left | code < 256:
                    rank = merges.first_ranks[left << 8 | code] + 0
                else:
                    key = ids[base + place] + 0 << 20 | ids[base + place + 1]
                    rank = _rank(merges.entries[_slot(key, merges.multipliers[_bucket(key, mask)] + 0, mask)], key)
                offers[base + place] = rank << _PLACE_BITS | place
            batch.active[count], count = base << 16 | base + stop - start, count + 1
        else:
            ids[base], batch.nexts[base] = token, base + stop - start
        if token < 0:
            work.lengths[word], asked[4 * item] = DELEGATE, 0
    return count


@helper
def _merge_once(merges: Merges, mask: int, batch: _Batch, before: int) -> int:
    """Do one merge in each of the `before` active pretokens. Return how many merged, and so are still active."""
    ids, offers, nexts, previous = batch.ids, batch.offers, batch.nexts, batch.previous
    merging = count = 0
    for item in range(before):
        base, end = batch.active[item] >> 16, batch.active[item] & 0xFFFF
        offer, block = least16(offers, base), base + _BLOCK
        while block < end:
            offer, block = min(offer, least16(offers, block)), block + _BLOCK
        batch.chosen[item] = offer >> _PLACE_BITS << 16 | base + (offer & _PLACE)
        merging |= (offer < _NO_OFFER) + 0 << item
    while merging:
        item, merging = lowest_bit(merging), merging & merging - 1
        batch.active[count], batch.chosen[count] = batch.active[item], batch.chosen[item]
        count += 1
    for item in range(count):
        slot, merged = batch.chosen[item] & 0xFFFF, merges.merged[batch.chosen[item] >> 16] + 0
        left, gone = previous[slot] + 0, nexts[slot] + 0
        right = nexts[gone] + 0
        batch.keys[2 * item], batch.places[2 * item] = ids[left] + 0 << 20 | merged, left
        batch.keys[2 * item + 1], batch.places[2 * item + 1] = merged << 20 | ids[right], slot
        batch.chosen[item] = gone << 16 | right
    for item in range(count):
        slot, gone, right = batch.places[2 * item + 1], batch.chosen[item] >> 16, batch.chosen[item] & 0xFFFF
        ids[slot], nexts[slot], previous[right], offers[gone] = batch.keys[2 * item] & _NO_ID, right, slot, _NO_OFFER
    for pair in range(2 * count):
        key = batch.keys[pair]
        home = batch.homes[pair] = _slot(key, merges.multipliers[_bucket(key, mask)] + 0, mask)
        prefetch(merges.entries, home)
    for pair in range(2 * count):
        rank, slot = _rank(merges.entries[batch.homes[pair]], batch.keys[pair]), batch.places[pair]
        offers[slot] = rank << _PLACE_BITS | offers[slot] & _PLACE
    return count


@kernel
def _bpe(merges_: Merges, work_: Work, pretokens: int, batch_: _Batch, recent_: _Recent) -> None:
    """Turn the first `pretokens` pretokens of the work into tokens, batch by batch."""
    merges, work, batch, recent = pointers(merges_), pointers(work_), pointers(batch_), pointers(recent_)
    mask, asked, count, high = len(merges_.entries) - 1, recent.asked, 0, 0
    while high < pretokens:
        low, ahead, limit, end = high, high, min(pretokens, high + _MOST_PRETOKENS), _BLOCK
        while high < limit and end <= _BATCH * _BLOCK:
            while ahead < min(high + _AHEAD, limit):
                _ask(recent, ahead - low, work, ahead)
                ahead += 1
            start, stop, _, _ = stretch(work.pretokens, high)
            item, high = high - low, high + 1
            asked[4 * item + 3] = 0
            if not _is_recent(recent, item):
                asked[4 * item + 3], end = end, end + (min(stop - start, _LONGEST) + _BLOCK & -_BLOCK)
        active = _lay_out(merges, mask, work, batch, asked, low, high, end)
        while active:
            active = _merge_once(merges, mask, batch, active)
        for item in range(high - low):
            start, stop, _, word = stretch(work.pretokens, low + item)
            at, shift, place = start, asked[4 * item + 3] - start, asked[4 * item + 2] * _RECENT_TOKENS
            while at < stop:
                if asked[4 * item + 3]:
                    token, following = batch.ids[at + shift] + 0, batch.nexts[at + shift] - shift
                else:
                    token, following, place = recent.tokens[place] >> 4, start + (recent.tokens[place] & 15), place + 1
                at, count = following, put_token(work, count, token, at, following)
            work.ends[word] = count
        for item in range(high - low):
            if asked[4 * item] and asked[4 * item + 3]:
                start, stop, _, _ = stretch(work.pretokens, low + item)
                _remember(recent, item, batch, stop - start)
