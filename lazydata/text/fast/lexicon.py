"""A model's vocabulary and the added tokens as flat tables."""

from typing import Any

import numpy as np

from lazydata.text.backend import Part
from lazydata.text.fast import added
from lazydata.text.fast.bpe import Bpe, Merges, merge_tables
from lazydata.text.fast.pipeline import BYTE_PIECES, MARKER, Pipeline, Unsupported
from lazydata.text.fast.trie import build_tries
from lazydata.text.fast.work import DELEGATE, NO_TOKEN, new_work
from lazydata.text.tokenizer import byte_symbols

Tables = dict[str, Any]
"""By the names of the fields of `Added`, `Pieces` and `Merges`."""
_Group = tuple[list[str], list[int]]


def build_lexicon(pipeline: Pipeline, model: Part) -> Tables:
    tables, groups = _of_bpe(pipeline, model) if pipeline.model == "BPE" else _of_pieces(model)
    openings, tokens = np.zeros(1 << 8, np.uint8), list[int]()
    for name, kind in ("raw", added.RAW), ("normalized", added.NORMALIZED):
        own = [token for token in pipeline.added if token["normalized"] == (kind == added.NORMALIZED)]
        spellings = [_in_bytes(token["content"]) for token in own]
        groups[name] = spellings, list(range(len(tokens), len(tokens) + len(own)))
        tokens += [token["id"] << added.TRAIT_BITS | _traits(token) for token in own]
    groups["hidden"] = [_in_bytes(own) if pipeline.pattern else own for own in pipeline.hidden], [0] * len(pipeline.hidden)
    for name, kind in ("raw", added.RAW), ("normalized", added.NORMALIZED), ("hidden", added.HIDDEN):
        openings[[ord(spelling[0]) & 0xFF for spelling in groups[name][0]]] |= kind
    trie, roots = build_tries(list(groups.values()))
    tables |= {"trie": trie, "openings": openings, "tokens": np.array(tokens, np.int64)}
    return tables | dict(zip(groups, roots, strict=True))


def vocabulary_text(pipeline: Pipeline, ids_by_piece: dict[str, int]) -> str:
    """The text of each piece on a line, in the order of the ids."""
    pieces = sorted(ids_by_piece, key=ids_by_piece.__getitem__)
    if not pipeline.pattern:
        return "\n".join(pieces).replace(MARKER, " ")
    return _as_bytes("Ċ".join(pieces)).encode("latin-1", "ignore").decode(errors="ignore")


def _in_bytes(text: str) -> str:
    return text.encode().decode("latin-1")


def _traits(token: Part) -> int:
    return added.LSTRIP * token["lstrip"] | added.RSTRIP * token["rstrip"] | added.HARD * token["is_hard"]


def _of_pieces(model: Part) -> tuple[Tables, dict[str, _Group]]:
    vocab, scores = model["vocab"], np.zeros(1)
    groups: dict[str, _Group] = {"continuations": ([], [])}
    if model["type"] == "Unigram":
        unknown = -1 if model["unk_id"] is None or model["byte_fallback"] else model["unk_id"]
        scores = np.array([-np.inf, *(score for _, score in vocab)], np.float64)
        groups["pieces"] = [piece for piece, _ in vocab], list(range(len(vocab)))
    else:
        unknown, prefix = vocab.get(model["unk_token"], -1), model["continuing_subword_prefix"]
        tails = [piece for piece in vocab if piece.startswith(prefix)]
        groups["pieces"] = list(vocab), list(vocab.values())
        groups["continuations"] = [piece[len(prefix) :] for piece in tails], [vocab[piece] for piece in tails]
    tables = {"scores": scores, "unknown": unknown, "unknown_score": float(scores[1:].min(initial=np.inf)) - 10}
    return tables | {"max_characters": min(model.get("max_input_chars_per_word", 0), 1 << 62)}, groups


def _of_bpe(pipeline: Pipeline, model: Part) -> tuple[Tables, dict[str, _Group]]:
    vocab = model["vocab"]
    symbols = byte_symbols() if pipeline.pattern else BYTE_PIECES
    symbol_ids = byte_ids = np.array([vocab.get(symbol, -1) for symbol in symbols], np.int32)
    if not pipeline.pattern:
        characters = {ord(piece): vocab[piece] for piece in vocab if len(piece) == 1} | {ord(" "): vocab[MARKER]}
        symbol_ids = np.full(max(characters) + 1, -1, np.int32)
        symbol_ids[list(characters)] = list(characters.values())
    flat = [vocab[piece] for left, right in model["merges"] for piece in (left, right, left + right)]
    if (tables := merge_tables(np.array(flat, np.int64).reshape(-1, 3), symbol_ids)) is None:
        raise Unsupported("over two million merges")
    merges = Merges(**tables, symbol_ids=symbol_ids, trie=np.zeros(1, np.int64), whole=0)
    whole = _unreachable(merges, vocab) if model["ignore_merges"] else ([], [])
    return tables | {"symbol_ids": symbol_ids, "byte_ids": byte_ids}, {"whole": whole}


def _as_bytes(text: str) -> str:
    """A character that stands for no byte does not pass for one."""
    spelled = {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}
    return text.translate(dict.fromkeys(range(256), 256) | spelled)


def _unreachable(merges: Merges, vocab: dict[str, int]) -> _Group:
    """The pieces that merging their own bytes does not give. Only for those does `ignore_merges` matter."""
    pieces = [piece for piece in vocab if piece]
    text, ids = _as_bytes("".join(pieces)), np.array([vocab[piece] for piece in pieces], np.int64)
    codes, sizes = np.frombuffer(text.encode("utf-32-le"), np.int32), np.array([*map(len, pieces)], np.int64)
    stops, work = np.cumsum(sizes), new_work(len(codes), len(pieces))
    work.codes[: len(codes)] = codes & 0xFF
    stretches = [stops - sizes, stops, np.full_like(ids, NO_TOKEN), np.arange(len(ids))]
    work.pretokens[: 4 * len(ids)] = np.column_stack(stretches).ravel()
    Bpe(merges)(work, len(ids))
    is_reached = (np.diff(work.ends, prepend=0) == 1) & (work.ids[work.ends - 1] == ids) & (work.lengths != DELEGATE)
    found = {text[stops[at] - sizes[at] : stops[at]]: int(ids[at]) for at in np.flatnonzero(~is_reached)}
    return list(found), list(found.values())
