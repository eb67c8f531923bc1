"""Drives the passes over a chunk's words, and steps in when they meet a new character, a new word or a full table."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.text.fast.lexicon import vocabulary_text
from lazydata.text.fast.speller import PORTION_BYTES, Chunk, Entangled, Speller
from lazydata.text.fast.table import FULL, PADDING, Table, contents, gather, look_up, new_table, record, restore, search
from lazydata.text.fast.words import PLACED, TAIL_SLOTS, WANTED_SLOTS, Cutting, cut, flag_marked, room_for_words
from lazydata.text.tokenizer import Tokenizer, Tokens

TABLE_BYTES = 60 << 20
_MOST_SEEDS = 60_000
_SEEN_SLOTS = 1 << 14
_LEARNING_ROUNDS = 12
_MISSED_CUTS = 64  # A chunk is cut again if new characters stood in the way of more than one cut in this many.


class Engine:
    """The fast path for one pipeline. It takes no lock, so threads may share it and a fork may happen at any time."""

    def __init__(self, tokenizer: Tokenizer, *, is_seeded: bool = True) -> None:
        self._speller = Speller(tokenizer)
        pipeline, alphabet = self._speller.pipeline, self._speller.alphabet
        self.model = pipeline.model
        line_break = ord("\n" if pipeline.cuts_lines and alphabet.separates("\n") else " ")
        tails, solid = np.zeros(TAIL_SLOTS, np.int32), alphabet.solid_ascii()
        self._cutting = Cutting(alphabet.characters, tails, line_break, solid, pipeline.cuts_punctuation)
        self._table = new_table(TABLE_BYTES)
        if is_seeded and pipeline.model == "BPE" and (seeds := tokenizer.cached(Engine._seeds, TABLE_BYTES)):
            restore(self._table, seeds)

    @staticmethod
    def _seeds(tokenizer: Tokenizer) -> dict[str, np.ndarray]:
        """Return the contents of a table of the vocabulary's commonest words, or nothing if they cannot be kept."""
        if not tokenizer.is_cached:
            return {}
        engine = Engine(tokenizer, is_seeded=False)
        lines = vocabulary_text(engine._speller.pipeline, tokenizer.ids_by_piece()).split("\n")
        text = "".join([line for line in lines if line[:1] == " " and line[1:].isalpha()][:_MOST_SEEDS]).encode()
        with suppress(Entangled):
            engine.tokenize(np.frombuffer(text, np.uint8), np.array([0, len(text)]), np.empty(0, np.int64), False)
        return contents(engine._table)

    def load_kernels(self) -> None:
        """Run every kernel on no text, so that each is compiled or loaded now."""
        nothing, text = np.empty(0, np.int64), np.empty(0, np.uint8)
        search(self._table, text, nothing, nothing, (nothing, nothing, nothing), 0)
        work = self._speller.spell(Chunk(text, nothing, nothing), nothing, 0)
        record(self._table, work, text, nothing, nothing, nothing)
        self.tokenize(text, np.zeros(1, np.int64), nothing, False)

    def tokenize(self, data: NDArray[np.uint8], offsets: Offsets, marks: Offsets, spans: bool) -> Tokens:
        """Do what `Encoder.tokenize` does. Raise `Entangled` if some text must go to the tokenizer whole."""
        text = np.concatenate([data, np.zeros(PADDING, np.uint8)])
        wanted = np.zeros(WANTED_SLOTS, np.int64)
        words, rows = room_for_words(len(data), len(offsets)), np.empty(len(offsets), np.int64)
        for _ in range(_LEARNING_ROUNDS):
            count, missed = cut(self._cutting, text, offsets, PLACED if spans else 0, (words, rows, wanted))
            if missed * _MISSED_CUTS <= count or not self._speller.learn(wanted):
                break
        holders = np.full(len(marks) + 1, count)
        flag_marked(words, count, marks, holders)
        chunk, finds = Chunk(text, words, wanted), np.empty(count + PADDING, np.int64)
        table, size = self._table, TABLE_BYTES
        while (total := self._find_words(table, chunk, count, finds)) == FULL:
            # Calls in flight keep the old table alive. A chunk too big for an empty one gets one of its own.
            if size > TABLE_BYTES:
                table = new_table(size)
            elif table is self._table:
                table = self._table = new_table(size)
            else:
                table = self._table
            size *= 2
        ids, marked_tokens = np.empty(total + PADDING, np.int32), marks.copy()
        starts, ends = np.empty((2, total if spans else 0), np.int32)
        gather(table.arena, text, words, finds, rows, (marked_tokens, holders), (ids, starts, ends), spans)
        return Tokens(ids[:total], rows, marked_tokens, starts, ends)

    def _find_words(self, table: Table, chunk: Chunk, count: int, finds: Offsets) -> int:
        """Fill in every word's find. Returns the number of tokens, or FULL."""
        todo = np.empty(count, np.int64)
        left, total = look_up(table, chunk.text, chunk.words, finds, todo)
        todo, new = todo[:left], np.empty(left, np.int64)
        while len(todo):
            lists = todo, new, np.zeros(min(2 << len(todo).bit_length(), _SEEN_SLOTS), np.int64)
            start, count, size, known_tokens = search(table, chunk.text, chunk.words, finds, lists, PORTION_BYTES)
            if (added := self._add_words(table, chunk, new[:count], size, finds) if count else 0) == FULL:
                return FULL
            todo, total = todo[start:], total + known_tokens + added
        return total

    def _add_words(self, table: Table, chunk: Chunk, new: Offsets, size: int, finds: Offsets) -> int:
        """Record the words `new`, which have `size` bytes. Returns the number of their tokens, or FULL."""
        total = attempt = 0
        while len(new):
            may_spell = not attempt or (attempt < _LEARNING_ROUNDS and self._speller.learn(chunk.wanted))
            work = self._speller.spell(chunk, new, size) if may_spell else self._speller.delegate(chunk, new)
            left, tokens = record(table, work, chunk.text, chunk.words, new, finds)
            if left == FULL:
                return FULL
            new, total, attempt = new[:left], total + tokens, attempt + 1
        return total
