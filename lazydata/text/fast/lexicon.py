"""A model's vocabulary as flat tables: tries of pieces, and a hash table of BPE merges."""

from typing import NamedTuple

import numpy as np

from lazydata.jit import kernel
from lazydata.machine import SCATTER, Pointer, helper, table_of_zeros
from lazydata.text.fast.pipeline import BYTE_PIECES, Pipeline
from lazydata.text.fast.trie import build_tries
from lazydata.text.tokenizer import byte_symbols

WORDPIECE, UNIGRAM, BYTE_BPE, CHARACTER_BPE = range(4)
NO_MERGE = 1 << 62


class Lexicon(NamedTuple):
    model: int
    trie: Pointer
    pieces: int  # The roots of the tries: whole pieces,
    continuations: int  # WordPiece's pieces for the rest of a word,
    added: int  # and added tokens.
    added_starts: Pointer  # Whether an added token may begin with a code, by its low bits.
    scores: Pointer  # By id + 1, after a first one of minus infinity.
    unknown: int  # -1 where only the tokenizer knows what to do with an unknown piece.
    unknown_score: float
    max_characters: int
    byte_ids: Pointer
    merges: Pointer  # Pairs of `left << 20 | right` and `rank << 20 | merged`.
    merge_mask: int
    byte_merges: Pointer  # The `rank << 20 | merged` of every two bytes.
    ignores_merges: bool  # A piece that is in the vocabulary is taken whole.


def build_lexicon(pipeline: Pipeline) -> Lexicon:
    model = pipeline.model
    vocab = model["vocab"]
    pieces: tuple[list[str], list[int]] = [], []
    continuations: tuple[list[str], list[int]] = [], []
    scores, byte_ids, merges = np.zeros(1), np.zeros(0, np.int64), np.zeros((0, 3), np.int64)
    if model["type"] == "Unigram":
        kind, unknown = UNIGRAM, -1 if model["unk_id"] is None or model["byte_fallback"] else model["unk_id"]
        scores = np.array([-np.inf, *(score for _, score in vocab)], np.float64)
        pieces = [piece for piece, _ in vocab], list(range(len(vocab)))
    elif model["type"] == "WordPiece":
        kind, unknown, prefix = WORDPIECE, vocab.get(model["unk_token"], -1), model["continuing_subword_prefix"]
        tails = [piece for piece in vocab if piece.startswith(prefix)]
        pieces = list(vocab), list(vocab.values())
        continuations = [piece[len(prefix) :] for piece in tails], [vocab[piece] for piece in tails]
    else:
        kind, unknown = BYTE_BPE if pipeline.byte_level else CHARACTER_BPE, -1
        symbols = byte_symbols() if pipeline.byte_level else BYTE_PIECES
        byte_ids = np.array([vocab.get(symbol, -1) for symbol in symbols], np.int64)
        if not pipeline.byte_level:
            characters = [piece for piece in vocab if len(piece) == 1]
            pieces = characters, [vocab[piece] for piece in characters]
        elif model["ignore_merges"]:
            # A character that stands for no byte must not pass for one.
            as_bytes = dict.fromkeys(range(256), 256) | {ord(symbol): byte for byte, symbol in enumerate(symbols)}
            pieces = [piece.translate(as_bytes) for piece in vocab], list(vocab.values())
        flat = [vocab[piece] for left, right in model["merges"] for piece in (left, right, left + right)]
        merges = np.array(flat, np.int64).reshape(-1, 3)
    trie, roots = build_tries([pieces, continuations, (pipeline.added, [0] * len(pipeline.added))])
    merge_slots = 1 << (2 * len(merges)).bit_length()
    merge_table = table_of_zeros(2 * merge_slots)
    merge_table.fill(NO_MERGE)
    byte_merges = np.empty(len(byte_ids) ** 2, np.int64)
    _fill_merges(merge_table, merges, byte_ids, byte_merges)
    added_starts = np.zeros(1 << 8, np.uint8)
    added_starts[[ord(token[0]) & 0xFF for token in pipeline.added]] = 1
    return Lexicon(
        model=kind,
        trie=trie,
        pieces=roots[0],
        continuations=roots[1],
        added=roots[2],
        added_starts=added_starts,
        scores=scores,
        unknown=unknown,
        unknown_score=float(scores[1:].min(initial=np.inf)) - 10,
        max_characters=min(model.get("max_input_chars_per_word", 0), 1 << 62),
        byte_ids=byte_ids,
        merges=merge_table,
        merge_mask=merge_slots - 1,
        byte_merges=byte_merges,
        ignores_merges=bool(model.get("ignore_merges")),
    )


@helper
def merge_slot(merges: Pointer, mask: int, left: int, right: int) -> int:
    key = left << 20 | right
    slot = key * SCATTER >> 40 & mask
    while merges[2 * slot] != key and merges[2 * slot] != NO_MERGE:
        slot = slot + 1 & mask
    return 2 * slot


@kernel
def _fill_merges(table: np.ndarray, merges: np.ndarray, byte_ids: np.ndarray, byte_merges: np.ndarray) -> None:
    for rank in range(len(merges)):
        slot = merge_slot(table, len(table) // 2 - 1, merges[rank, 0], merges[rank, 1])
        table[slot] = merges[rank, 0] << 20 | merges[rank, 1]
        table[slot + 1] = rank << 20 | merges[rank, 2]
    for pair in range(len(byte_merges)):
        slot = merge_slot(table, len(table) // 2 - 1, byte_ids[pair >> 8], byte_ids[pair & 0xFF])
        byte_merges[pair] = table[slot + 1]
