"""A model's vocabulary and the added tokens as flat tables."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazydata.text.backend import Part
from lazydata.text.fast import added
from lazydata.text.fast.bpe import Bpe, Merges, merge_tables, restricted
from lazydata.text.fast.pipeline import BYTE_PIECES, MARKER, Pipeline, affixes, falls_back_to_bytes, unknown_id
from lazydata.text.fast.trie import build_tries
from lazydata.text.fast.work import DELEGATE, NO_TOKEN, new_work
from lazydata.text.tokenizer import byte_symbols

Tables = dict[str, Any]
"""Arrays and numbers, by the names of the fields of `Added`, `Pieces`, `Characters` and `Merges`."""
# A character that stands for no byte must not pass for one.
_BYTES = dict.fromkeys(range(256), 256) | {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}
_NO_LIMIT = 1 << 62
_Group = tuple[list[str], list[int]]


def build_lexicon(pipeline: Pipeline, model: Part) -> Tables:
    """Return the tables of the model's vocabulary and of the added tokens, with one array for all their tries."""
    tables, groups = _bpe_tables(pipeline, model) if pipeline.model == "BPE" else _piece_tables(model)
    openings, tokens = np.zeros(1 << 8, np.uint8), list[int]()
    for name, kind in ("raw", added.RAW), ("normalized", added.NORMALIZED):
        of_kind = [token for token in pipeline.added if token["normalized"] == (kind == added.NORMALIZED)]
        spellings = [_utf8_spelling(token["content"]) for token in of_kind]
        groups[name] = spellings, list(range(len(tokens), len(tokens) + len(of_kind)))
        tokens += [token["id"] << added.TRAIT_BITS | _traits(token) for token in of_kind]
    groups["hidden"] = (
        [_utf8_spelling(text) if pipeline.pattern else text for text in pipeline.hidden],
        [0] * len(pipeline.hidden),
    )
    for name, kind in ("raw", added.RAW), ("normalized", added.NORMALIZED), ("hidden", added.HIDDEN):
        openings[[ord(spelling[0]) & 0xFF for spelling in groups[name][0]]] |= kind
    trie, roots = build_tries(list(groups.values()))
    tables |= {"trie": trie, "openings": openings, "tokens": np.array(tokens, np.int64)}
    return tables | dict(zip(groups, roots, strict=True))


def vocabulary_text(pipeline: Pipeline, ids_by_piece: dict[str, int]) -> str:
    """Return the text of each piece on a line, in the order of the ids."""
    pieces = sorted(ids_by_piece, key=ids_by_piece.__getitem__)
    if not pipeline.pattern:
        return "\n".join(pieces).replace(MARKER, " ")
    return _byte_level_spelling("Ċ".join(pieces)).encode("latin-1", "ignore").decode(errors="ignore")


def _utf8_spelling(text: str) -> str:
    """Return a string with one character for each UTF-8 byte of `text`."""
    return text.encode().decode("latin-1")


def _traits(token: Part) -> int:
    return added.LSTRIP * token["lstrip"] | added.RSTRIP * token["rstrip"] | added.DELEGATED * token["is_delegated"]


def _piece_tables(model: Part) -> tuple[Tables, dict[str, _Group]]:
    """Return the tables of a WordPiece, WordLevel or Unigram model, and the groups of pieces that need a trie."""
    vocab, scores = model["vocab"], np.zeros(1)
    groups: dict[str, _Group] = {"continuations": ([], [])}
    if model["type"] == "Unigram":
        unknown = -1 if model["unk_id"] is None or model["byte_fallback"] else model["unk_id"]
        scores = np.array([-np.inf, *(score for _, score in vocab)], np.float64)
        groups["pieces"] = [piece for piece, _ in vocab], list(range(len(vocab)))
    else:
        unknown = vocab.get(model["unk_token"], -1)
        groups["pieces"] = list(vocab), list(vocab.values())
    if model["type"] == "WordPiece":  # WordLevel is the same with no piece that continues a word.
        prefix = model["continuing_subword_prefix"]
        tails = [piece for piece in vocab if piece.startswith(prefix)]
        groups["continuations"] = [piece[len(prefix) :] for piece in tails], [vocab[piece] for piece in tails]
    tables = {"scores": scores, "unknown": unknown, "unknown_score": float(scores[1:].min(initial=np.inf)) - 10}
    return tables | {"max_characters": min(model.get("max_input_chars_per_word", _NO_LIMIT), _NO_LIMIT)}, groups


def _bpe_tables(pipeline: Pipeline, model: Part) -> tuple[Tables, dict[str, _Group]]:
    """Return the tables of a BPE model, and the groups of pieces that need a trie."""
    vocab = model["vocab"]
    symbols = {"symbol_ids": _ids_of(byte_symbols(), vocab)} if pipeline.pattern else _character_tables(pipeline, model)
    symbol_ids, prefix_length = symbols["symbol_ids"], len(affixes(model)[0])
    flat = [
        piece_id
        for left, right in model["merges"]
        for piece_id in (vocab[left], vocab[right], vocab[left + right[prefix_length:]])
    ]
    merges = np.array(flat, np.int64).reshape(-1, 3)
    texts = list(map(_byte_level_spelling if pipeline.pattern else str, vocab))
    if len(merges) > len(vocab) and not any(affixes(model)):
        sizes = [len(left) + len(right) for left, right in model["merges"]]
        merges = merges[_possible_merges(merges, sizes, symbol_ids, texts)]
    tables, whole = merge_tables(merges, symbol_ids), {}
    if model["ignore_merges"]:  # That matters only for the pieces that merging their own bytes does not give.
        is_reached = _merged_ids(tables, texts, 1)[:, 0] == list(vocab.values())
        whole = {
            text: id for text, id, known in zip(texts, vocab.values(), is_reached, strict=True) if text and not known
        }
    return tables._asdict() | symbols, {"whole": (list(whole), list(whole.values()))}


def _ids_of(pieces: list[str], vocab: dict[str, int]) -> NDArray[np.int32]:
    """Return the id of each piece, or -1 for one that `vocab` lacks."""
    return np.array([vocab.get(piece, -1) for piece in pieces], np.int32)


def _character_tables(pipeline: Pipeline, model: Part) -> Tables:
    """Return the fields of `Characters` for a BPE model that is not byte-level."""
    vocab, (prefix, suffix) = model["vocab"], affixes(model)
    ids_by_form = [
        _character_ids(vocab, before, after)
        for after in dict.fromkeys(["", suffix])
        for before in dict.fromkeys(["", prefix])
    ]
    if pipeline.unsplit:
        ids_by_form[0][ord(" ")] = vocab[MARKER]
    # `Merges` has a table for the codes below 256, so those must all be plain characters.
    code_limit = max(255, *(max(ids, default=0) for ids in ids_by_form)) + 1
    symbol_ids = np.full((len(ids_by_form), code_limit), -1, np.int32)
    for row, ids in zip(symbol_ids, ids_by_form, strict=True):
        row[list(ids)] = list(ids.values())
    continuing = code_limit if prefix else 0
    return {
        "symbol_ids": symbol_ids.ravel(),
        "code_limit": code_limit,
        "continuing": continuing,
        "ending": continuing + code_limit if suffix else 0,
        "has_fallback": falls_back_to_bytes(model),
        "byte_ids": _ids_of(BYTE_PIECES, vocab),
        "unknown": unknown_id(model),
        "fuses_unknown": model["fuse_unk"],
    }


def _character_ids(vocab: dict[str, int], prefix: str, suffix: str) -> dict[int, int]:
    """Return, by the character's code, the id of each piece that is one character between `prefix` and `suffix`."""
    length = len(prefix) + 1 + len(suffix)
    return {
        ord(piece[len(prefix)]): piece_id
        for piece, piece_id in vocab.items()
        if len(piece) == length and piece.startswith(prefix) and piece.endswith(suffix)
    }


def _possible_merges(
    merges: NDArray[np.int64], sizes: list[int], symbol_ids: NDArray[np.int32], texts: list[str]
) -> np.ndarray:
    """Return, for each merge, whether it can ever happen.

    Converted vocabularies list every way to split a piece, but BPE only ever forms it from one pair.
    That is the pair which its own symbols become when only shorter pieces may be formed.
    """
    tables, lengths, pairs = merge_tables(merges, symbol_ids), np.array(sizes), []
    for size, same_size in groupby(sorted(texts, key=len), len):
        pairs.append(_merged_ids(restricted(tables, lengths < size), list(same_size), 2))
    return np.isin(merges[:, :2] @ [1 << 20, 1], np.concatenate(pairs) @ [1 << 20, 1])


def _merged_ids(merges: Merges, texts: list[str], count: int) -> NDArray[np.int64]:
    """Return a row with the ids of each text, or with -1 if it does not come to `count` tokens."""
    codes, sizes = np.frombuffer("".join(texts).encode("utf-32-le"), np.int32), np.array([*map(len, texts)], np.int64)
    stops, work = np.cumsum(sizes), new_work(len(codes) + len(texts), len(texts))
    is_foreign = codes >= len(merges.symbol_ids)
    work.codes[: len(codes)] = np.where(is_foreign, 0, codes)
    work.lengths[stops.searchsorted(np.flatnonzero(is_foreign), "right")] = DELEGATE
    stretches = np.column_stack([stops - sizes, stops, np.full_like(stops, NO_TOKEN), np.arange(len(texts))])[sizes > 0]
    work.pretokens[: stretches.size] = stretches.ravel()
    Bpe(merges)(work, len(stretches))
    ends = np.maximum.accumulate(work.ends)
    fits = (np.diff(ends, prepend=0) == count) & (work.lengths != DELEGATE)
    return np.where(fits[:, None], work.ids[ends[:, None] - np.arange(count, 0, -1)], np.int64(-1))


def _byte_level_spelling(text: str) -> str:
    """Return a string with one character for each byte that the byte-level piece `text` stands for."""
    return text.translate(_BYTES)
