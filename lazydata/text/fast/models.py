"""WordPiece and Unigram. Each turns pretokens into tokens, and marks the words that it cannot do."""

from typing import NamedTuple

import numpy as np

from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, choose, helper, pointers, prefetch
from lazydata.text.fast.trie import FIRST_NODE, IN_NO_PIECE, child
from lazydata.text.fast.work import DELEGATE, NO_TOKEN, Work, put_token, stretch

_SHORT = 16  # A loop of a fixed length costs no misprediction, and few pretokens are longer than this.
_MANY = 2000


class Pieces(NamedTuple):
    trie: Pointer
    pieces: int  # The roots of the tries: whole pieces,
    continuations: int  # and WordPiece's pieces for the rest of a word.
    scores: Pointer  # By id + 1, after a first one of minus infinity.
    unknown: int  # -1 where only the tokenizer knows what to do with an unknown piece.
    unknown_score: float
    max_characters: int


@kernel
def wordpiece(model_: Pieces, work_: Work, pretokens: int) -> None:
    model, work, count = pointers(model_), pointers(work_), 0
    for pretoken in range(pretokens):
        start, end, token, word = stretch(work.pretokens, pretoken)
        at, before = start, count
        while at < end and end - start <= model.max_characters and token == NO_TOKEN:
            node, stop, found = model.pieces if at == start else model.continuations, at, 0
            for symbol in range(at, end):
                node, here = child(model.trie, node, work.codes[symbol] + 0)
                stop, found = choose(here != 0, symbol + 1, stop), choose(here != 0, here, found)
                if not node:
                    break
            if found == 0:
                break
            at, count = stop, put_token(work, count, found - 1, at, stop)
        if at < end:
            count = put_token(work, before, model.unknown if token == NO_TOKEN else token, start, end)
            if work.ids[before] < 0:
                work.lengths[word] = DELEGATE
        work.ends[word] = count


def unigram(model: Pieces, work: Work, pretokens: int) -> None:
    _unigram(model, work, pretokens, np.empty(len(work.codes), np.float64), np.empty(len(work.codes), np.int64))


@helper
def _best_paths(model: Pieces, codes: Pointer, start: int, size: int, best: Pointer, links: Pointer) -> bool:
    """Viterbi with the tokenizer's order of sums and comparisons, on which ties depend. False for no path."""
    for block in range(0, size + 1, _SHORT):
        for at in range(_SHORT):
            best[block + at] = -np.inf
    best[0] = 0.0
    for at in range(size):
        so_far, link, stop = best[at], (at << 20) - 1, at + 1
        node, found = child(model.trie, model.pieces, codes[start + at] + 0)
        if not found:
            if model.unknown < 0:
                return False
            if model.unknown_score + so_far > best[stop]:
                best[stop], links[stop] = model.unknown_score + so_far, at << 20 | model.unknown
        while node | found:
            score, rival = model.scores[found] + so_far, best[stop]  # A branch on the better would be a coin toss.
            links[stop] = choose(score > rival, link + found, links[stop])
            best[stop] = choose(score > rival, score, rival)
            node, found = child(model.trie, node, codes[start + stop] + 0)
            stop += 1
    return True


@helper
def _follow(model: Pieces, work: Work, links: Pointer, start: int, size: int, count: int) -> int:
    """The path is found backwards: write it at the far end of its room, then move it up."""
    room = token = count + size
    while size > 0:
        piece = links[size] & 0xFFFFF
        if not (piece == model.unknown and token < room and work.ids[token] == piece):
            token -= 1
            work.ids[token], work.stops[token] = piece, start + size
        size = links[size] >> 20
    for source in range(token, room):
        stop = work.stops[source] + 0
        start, count = stop, put_token(work, count, work.ids[source] + 0, start, stop)
    return count


@kernel
def _unigram(model_: Pieces, work_: Work, pretokens: int, best_: np.ndarray, links_: np.ndarray) -> None:
    model, work, (best, links), count = pointers(model_), pointers(work_), pointers((best_, links_)), 0
    # The tables are read all over, and looking up a chunk's words has just pushed them out of the cache.
    for item in range(0, 1 << 15 if pretokens > _MANY else 0, 8):
        prefetch(model.scores, item)
        for third in range(3):
            prefetch(model.trie, FIRST_NODE + (third << 15) + item)
    for pretoken in range(pretokens):
        start, end, token, word = stretch(work.pretokens, pretoken)
        following, work.codes[end] = work.codes[end], IN_NO_PIECE
        if token != NO_TOKEN:
            count = put_token(work, count, token, start, end)
        elif _best_paths(model, work.codes, start, end - start, best, links):
            count = _follow(model, work, links, start, end - start, count)
        else:
            work.lengths[word] = DELEGATE
        work.codes[end], work.ends[word] = following, count
