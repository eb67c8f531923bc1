"""WordPiece, Unigram and BPE on one piece of a word.

Each model reads `work.codes[start:end]`, appends tokens after the first `count`, and returns the new count or DELEGATE.
"""

from typing import NamedTuple

import numpy as np

from lazydata.machine import Pointer, choose, helper, prefetch
from lazydata.text.fast.lexicon import CHARACTER_BPE, NO_MERGE, UNIGRAM, Lexicon, merge_slot
from lazydata.text.fast.trie import FIRST_NODE, IN_NO_PIECE, child

DELEGATE = -1
_SHORT = 16  # A loop of a fixed length costs no misprediction, and few pieces are longer than this.
_LONGEST_BPE_PIECE = 512  # Merging is quadratic here; the tokenizer has a heap for longer pieces.


class Work(NamedTuple):
    """One call's scratch space. Each array has an item per symbol or per token of a word."""

    codes: Pointer
    kinds: Pointer
    sources: Pointer  # Which of the word's characters each symbol came from.
    ids: Pointer
    firsts: Pointer  # Each token's first symbol,
    stops: Pointer  # and the one after its last.
    best: Pointer
    links: Pointer


def new_work(longest_word: int) -> Work:
    size = longest_word + _SHORT + 8
    codes, kinds, sources, ids, firsts, stops = np.zeros((6, size), np.int32)
    return Work(codes, kinds, sources, ids, firsts, stops, np.empty(size, np.float64), np.empty(size, np.int64))


@helper
def warm_up(lexicon: Lexicon) -> None:
    """Unigram reads its tables all over, and looking up a chunk's words has just pushed them out of the cache."""
    if lexicon.model == UNIGRAM:
        for item in range(0, 1 << 15, 8):
            prefetch(lexicon.scores, item)
        for item in range(0, 3 << 15, 8):
            prefetch(lexicon.trie, FIRST_NODE + item)


@helper
def wordpiece(lexicon: Lexicon, work: Work, start: int, end: int, count: int) -> int:
    trie, at, before = lexicon.trie, start, count
    while at < end and end - start <= lexicon.max_characters:
        node, stop, found = lexicon.pieces if at == start else lexicon.continuations, at, 0
        for symbol in range(at, end):
            node, here = child(trie, node, work.codes[symbol])
            stop, found = choose(here != 0, symbol + 1, stop), choose(here != 0, here, found)
            if not node:
                break
        if found == 0:
            break
        work.ids[count], work.firsts[count], work.stops[count] = found - 1, at, stop
        count, at = count + 1, stop
    if at == end:
        return count
    work.ids[before], work.firsts[before], work.stops[before] = lexicon.unknown, start, end
    return DELEGATE if lexicon.unknown < 0 else before + 1


@helper
def _offer(lexicon: Lexicon, work: Work, stop: int, so_far: float, link: int, found: int) -> None:
    """Let a piece end the best path to `stop`, if it is better. A branch on that would be a coin toss."""
    score, rival = lexicon.scores[found] + so_far, work.best[stop]
    work.links[stop] = choose(score > rival, link + found, work.links[stop])
    work.best[stop] = choose(score > rival, score, rival)


@helper
def unigram(lexicon: Lexicon, work: Work, start: int, end: int, count: int) -> int:
    """Viterbi with the tokenizer's order of sums and comparisons, on which ties depend."""
    trie, codes, best, links = lexicon.trie, work.codes, work.best, work.links
    following, codes[end] = codes[end], IN_NO_PIECE
    for block in range(start, end + 1, _SHORT):
        for at in range(_SHORT):
            best[block + at] = -np.inf
    best[start] = 0.0
    for at in range(start, end):
        so_far, link, stop = best[at], (at << 20) - 1, at + 1
        node, found = child(trie, lexicon.pieces, codes[at])
        if not found:
            if lexicon.unknown < 0:
                return DELEGATE
            if lexicon.unknown_score + so_far > best[stop]:
                best[stop], links[stop] = lexicon.unknown_score + so_far, at << 20 | lexicon.unknown
        while node | found:
            _offer(lexicon, work, stop, so_far, link, found)
            node, found = child(trie, node, codes[stop])
            stop += 1
    codes[end] = following
    # The path is found backwards: write it at the far end of its room, then move it up.
    room = token = count + end - start
    at = end
    while at > start:
        piece = links[at] & 0xFFFFF
        if not (piece == lexicon.unknown and token < room and work.ids[token] == piece):
            token -= 1
            work.ids[token], work.stops[token] = piece, at
        at = links[at] >> 20
    for source in range(token, room):
        work.ids[count], work.firsts[count], work.stops[count] = work.ids[source], at, work.stops[source]
        count, at = count + 1, work.stops[count]
    return count


@helper
def whole_piece(lexicon: Lexicon, codes: Pointer, start: int, end: int) -> int:
    """The id of the piece `codes[start:end]`, or -1."""
    node, found = lexicon.pieces, 0
    for at in range(start, end):
        if not node:
            return -1
        node, found = child(lexicon.trie, node, codes[at])
    return found - 1


@helper
def bpe(lexicon: Lexicon, work: Work, start: int, end: int, count: int) -> int:
    """Merges the pair of lowest rank, the leftmost among equals, until none is left. The codes are bytes or ids."""
    if end - start > _LONGEST_BPE_PIECE:
        return DELEGATE
    ids, stops, offers, merges, mask = work.ids, work.stops, work.links, lexicon.merges, lexicon.merge_mask
    last = count - 1
    for at in range(start, end):
        last += 1
        if lexicon.model == CHARACTER_BPE:
            ids[last], stops[last] = work.codes[at], at + 1
            if last > count:
                offers[last - 1] = merges[merge_slot(merges, mask, ids[last - 1], ids[last]) + 1]
            continue
        ids[last], stops[last] = lexicon.byte_ids[work.codes[at]], at + 1
        if ids[last] < 0:
            return DELEGATE
        if last > count:
            offers[last - 1] = lexicon.byte_merges[work.codes[at - 1] << 8 | work.codes[at]]
    while True:
        offer, left = NO_MERGE, count
        for token in range(count, last):
            if offers[token] < offer:
                offer, left = offers[token], token
        if offer == NO_MERGE:
            break
        ids[left], stops[left] = offer & 0xFFFFF, stops[left + 1]
        for token in range(left + 1, last):
            ids[token], stops[token], offers[token] = ids[token + 1], stops[token + 1], offers[token + 1]
        last -= 1
        for token in range(max(left - 1, count), min(left + 1, last)):
            offers[token] = merges[merge_slot(merges, mask, ids[token], ids[token + 1]) + 1]
    for token in range(count, last + 1):
        work.firsts[token] = start if token == count else stops[token - 1]
    return last + 1
