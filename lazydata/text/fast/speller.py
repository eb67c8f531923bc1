"""Tokenizes words that the table lacks: by the kernels that a pipeline needs, or else by the tokenizer itself."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.machine import table_of_zeros
from lazydata.text.fast.added import Added
from lazydata.text.fast.alphabet import Alphabet
from lazydata.text.fast.bpe import Bpe, Merges
from lazydata.text.fast.lexicon import Tables, build_lexicon, vocabulary_text
from lazydata.text.fast.models import Pieces, unigram, wordpiece
from lazydata.text.fast.normalize import PLAIN_SLOTS, Rules, normalize
from lazydata.text.fast.patterns import split_by_pattern
from lazydata.text.fast.pipeline import Pipeline, Unsupported, read_pipeline
from lazydata.text.fast.places import place
from lazydata.text.fast.pretokens import Characters, split_at_fallbacks, split_by_kind, split_by_kind_and_at_fallbacks
from lazydata.text.fast.trie import with_margins
from lazydata.text.fast.words import FIRST
from lazydata.text.fast.work import Scratch, Work, new_work
from lazydata.text.tokenizer import Tokenizer

PORTION_BYTES = 1 << 16  # Of new words that are spelled together.
_ANCHOR = "a"  # Goes before a word that is sent to the tokenizer, lest it be taken for the start of a text.


class Entangled(Exception):
    """A word cannot be done alone: it is broken, or it changes the tokens or offsets of the words around it."""


class Chunk(NamedTuple):
    text: NDArray[np.uint8]  # Padded.
    words: Offsets
    wanted: Offsets


def _tables(tokenizer: Tokenizer) -> Tables:
    """Work out all that a speller needs of `tokenizer`, in a form that the disk cache can keep."""
    if tokenizer.backend is None or (serialized := tokenizer.serialized()) is None:
        raise Unsupported("written in Python")
    # The live object's text, read by Python's parser, has the exact scores. The file may not.
    description = json.loads(serialized)
    pipeline = read_pipeline(description, tokenizer.backend)
    alphabet = Alphabet(pipeline)
    if not alphabet.separates(" ") or not alphabet.is_solid(_ANCHOR):
        raise Unsupported("a normalizer, merge or added token that joins words")
    alphabet.learn(list(range(0x80)))
    if tokenizer.is_cached:
        alphabet.learn_common(vocabulary_text(pipeline, tokenizer.ids_by_piece()))
    return {"pipeline": asdict(pipeline)} | alphabet.learned() | build_lexicon(pipeline, description["model"])


class Speller:
    """Turns new words into tokens, with the kernels and tables of one tokenizer."""

    _split: Callable[[Work, int], int]
    _model: Callable[[Work, int], None]

    def __init__(self, tokenizer: Tokenizer) -> None:
        tables = tokenizer.cached(_tables)
        assert tokenizer.backend
        self._backend = tokenizer.backend
        self.pipeline = pipeline = Pipeline(**tables["pipeline"])
        self.alphabet = Alphabet(pipeline)
        self.alphabet.recall(tables)
        try:
            self._anchor_ids = self._backend.encode(_ANCHOR).ids
        except Exception as error:  # The bare Exception of a model that has no unknown token.
            raise Unsupported("no unknown token") from error
        is_bpe, by_kind = pipeline.model == "BPE", pipeline.splits_by_kind
        self._rules = Rules(
            characters=self.alphabet.characters,
            pairs=self.alphabet.pairs,
            simple=self.alphabet.simple_ascii(),
            plain=np.zeros(PLAIN_SLOTS, np.int64),
            left_mask=-any(step.context != "none" for step in pipeline.steps),
            collapses=pipeline.has("spaces"),
            strips_ends=pipeline.strips_ends,
            byte_level=bool(pipeline.pattern),
            delegates_first=by_kind and pipeline.prefix == "first",  # Metaspace goes by the normalizer's offsets.
            prefixes_first=not by_kind and pipeline.prefix != "never",
            prefixes_again=not by_kind and pipeline.prefix == "always",
            prefixes_spaces=pipeline.prefixes_spaces,
        )
        # A byte of text becomes at most one symbol, a normalized one at most four bytes, and a segment has one more.
        self._growth = 5 if pipeline.steps and (pipeline.pattern or tables.get("has_fallback")) else 2
        self._scratch = Scratch(2 * PORTION_BYTES * self._growth)
        tables["trie"] = with_margins(tables["trie"])
        self._added = _fields_from_tables(Added, tables)
        if is_bpe:
            entries, tables["entries"] = tables["entries"], table_of_zeros(len(tables["entries"]))
            tables["entries"][:] = entries
            self._model = Bpe(_fields_from_tables(Merges, tables))
        else:
            self._model = partial(
                unigram if pipeline.model == "Unigram" else wordpiece, _fields_from_tables(Pieces, tables)
            )
        if pipeline.pattern:
            self._split = partial(split_by_pattern, pipeline.pattern)
        elif pipeline.unsplit:
            self._split = partial(split_at_fallbacks, _fields_from_tables(Characters, tables))
        elif is_bpe:
            characters = _fields_from_tables(Characters, tables)
            self._split = partial(split_by_kind_and_at_fallbacks, pipeline.prefix == "always", characters)
        else:
            self._split = partial(split_by_kind, pipeline.prefix == "always")

    def spell(self, chunk: Chunk, new: Offsets, size: int) -> Work:
        """Return the tokens of the words `new`, which have at most `size` bytes, as far as the tables settle them."""
        work = self._scratch.work(size * self._growth, len(new))
        segments = normalize(self._rules, self._added, work, chunk.text, chunk.wanted, chunk.words, new)
        self._model(work, self._split(work, segments))
        place(work, chunk.words, new, self.pipeline.trims, self.pipeline.keeps_first_space)
        return work

    def learn(self, wanted: Offsets) -> bool:
        """Learn the characters and pairs that the kernels asked for in `wanted`. Return whether there were any."""
        keys = (wanted[wanted != 0] - 1).tolist()
        wanted.fill(0)
        self.alphabet.learn(keys)
        return bool(keys)

    def delegate(self, chunk: Chunk, new: Offsets) -> Work:
        """Return the tokens of the words `new` as `spell` does, but by asking the tokenizer about each word."""
        edges = zip(chunk.words[new].tolist(), chunk.words[new + 1].tolist(), strict=True)
        answers = [self._ask(chunk.text[start >> 2 : end >> 2].tobytes(), start & 3) for start, end in edges]
        tokens = np.array([token for word_tokens, _ in answers for token in word_tokens], np.int32).reshape(-1, 3)
        work = new_work(len(tokens), len(new))
        work.ids[: len(tokens)], work.firsts[: len(tokens)], work.stops[: len(tokens)] = tokens.T
        work.lengths[:] = [length for _, length in answers]
        work.ends[:] = np.cumsum([len(word_tokens) for word_tokens, _ in answers])
        return work

    def _ask(self, raw: bytes, flags: int) -> tuple[list[tuple[int, int, int]], int]:
        """Return the id, start and end of each token of a word, and its number of characters."""
        first = flags & FIRST
        lead, skip = ("", 0) if first else (_ANCHOR, len(self._anchor_ids))
        try:
            word = raw.decode()
            encoding = self._backend.encode(lead + word)
        except Exception as error:  # It comes up again with the whole text, where its row is known.
            raise Entangled from error
        ids, shift = encoding.ids, len(lead)
        if ids[:skip] != self._anchor_ids[:skip]:
            raise Entangled
        # The first token of a text keeps its space, and a word with no tokens passes that on to the next.
        if self.pipeline.keeps_first_space and not (ids if first else skip):
            raise Entangled
        if self.pipeline.has("graphemes") and self.alphabet.is_solid(word[-1]):
            self._check_following_word(lead + word, ids)
        tokens = [
            (token, start - shift, end - shift) for token, (start, end) in zip(ids, encoding.offsets, strict=True)
        ]
        if not flags and len(tokens) > skip and tokens[skip][2] <= 0:  # A mark before the word would come after it.
            raise Entangled
        return tokens[skip:], len(word)

    def _check_following_word(self, text: str, ids: list[int]) -> None:
        """Raise `Entangled` if `text` would change the tokens or offsets of a word after it.

        Precompiled can swallow the end of a word, and a deletion at its start shifts every later offset.
        """
        followed, alone = self._backend.encode(f"{text} {_ANCHOR}"), self._backend.encode(f"{_ANCHOR} {_ANCHOR}")
        last_end = followed.offsets[-1][1] if followed.ids else 0  # BPE with no unknown token may drop everything.
        if followed.ids != ids + alone.ids[len(self._anchor_ids) :] or last_end != len(text) + 2:
            raise Entangled


def _fields_from_tables(kind: Any, tables: Tables) -> Any:
    """Return the named tuple `kind`, with each field taken from `tables`."""
    return kind(*(tables[name] for name in kind._fields))
