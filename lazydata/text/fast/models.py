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
    """Turn each pretoken into tokens by taking the longest piece that matches, again and again."""
    model, work, count = pointers(model_), pointers(work_), 0
    for pretoken in range(pretokens):
        start, end, token, word = stretch(work.pretokens, pretoken)
        at, before = start, count
        while at < end and end - start <= model.max_characters and token == NO_TOKEN:
            node, stop, id_plus_one = model.pieces if at == start else model.continuations, at, 0
            for symbol in range(at, end):
                node, here = child(model.trie, node, work.codes[symbol] + 0)
                stop, id_plus_one = choose(here != 0, symbol + 1, stop), choose(here != 0, here, id_plus_one)
                if not node:
                    break
            if id_plus_one == 0:
                break
            at, count = stop, put_token(work, count, id_plus_one - 1, at, stop)
        if at < end:
            count = put_token(work, before, model.unknown if token == NO_TOKEN else token, start, end)
            if work.ids[before] < 0:
                work.lengths[word] = DELEGATE
        work.ends[word] = count


def unigram(model: Pieces, work: Work, pretokens: int) -> None:
    """Turn each pretoken into the tokens whose scores have the highest sum."""
    _unigram(model, work, pretokens, np.empty(len(work.codes), np.float64), np.empty(len(work.codes), np.int64))


@helper
def _best_paths(model: Pieces, codes: Pointer, start: int, size: int, best: Pointer, links: Pointer) -> bool:
    """Run Viterbi on a pretoken, and return whether there is a path.

    Sums and comparisons are in the tokenizer's order, on which ties depend.
    """
    for block in range(0, size + 1, _SHORT):
        for at in range(_SHORT):
            best[block + at] = -np.inf
    best[0] = 0.0
    for at in range(size):
        so_far, link, stop = best[at], (at << 20) - 1, at + 1
        node, id_plus_one = child(model.trie, model.pieces, codes[start + at] + 0)
        if not id_plus_one:
            if model.unknown < 0:
                return False
            if model.unknown_score + so_far > best[stop]:
                best[stop], links[stop] = model.unknown_score + so_far, at << 20 | model.unknown
        while node | id_plus_one:
            score, rival = (
                model.scores[id_plus_one] + so_far,
                best[stop],
            )  # A branch on the better would be a coin toss.
            links[stop] = choose(score > rival, link + id_plus_one, links[stop])
            best[stop] = choose(score > rival, score, rival)
            node, id_plus_one = child(model.trie, node, codes[start + stop] + 0)
            stop += 1
    return True


@helper
def _follow(model: Pieces, work: Work, links: Pointer, start: int, size: int, count: int) -> int:
    """Append the tokens of the best path, and return the new count of tokens.

    The path is found backwards, so it is written at the far end of its room and then moved up.
    """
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
