"""Drives the kernels, and steps in when they meet a new character, a word they cannot prove or a full table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.buffers import Offsets
from lazydata.text.fast.alphabet import Alphabet
from lazydata.text.fast.lexicon import build_lexicon
from lazydata.text.fast.models import new_work
from lazydata.text.fast.pipeline import Pipeline, Unsupported
from lazydata.text.fast.spell import PLAIN_SLOTS, WANTED_SLOTS, Rules
from lazydata.text.fast.table import FULL, PADDING, Table, add_word, gather, look_up, new_table, resolve
from lazydata.text.fast.words import FIRST, PLACED, cut, flag_marked, room_for_words
from lazydata.text.tokenizer import Tokens

TABLE_BYTES = 60 << 20
_LEARNING_ROUNDS = 12
_MISSED_CUTS = 64  # A chunk is cut again if new characters stood in the way of more than one cut in this many.
_ANCHOR = "a"  # Goes before a word that is sent to the tokenizer, lest it be taken for the start of a text.


class Entangled(Exception):
    """A word cannot be done alone: it is broken, or it changes the tokens or offsets of the words around it."""


class _Chunk(NamedTuple):
    text: NDArray[np.uint8]  # Padded.
    words: Offsets
    size: int  # In words.
    wanted: Offsets


class Engine:
    """The fast path for one pipeline. It takes no lock, so threads may share it and a fork may happen at any time."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.model: str = pipeline.model["type"]
        self._backend = pipeline.backend
        self._alphabet = alphabet = Alphabet(pipeline)
        self._lexicon = build_lexicon(pipeline)
        pipeline.model = {}  # The tables replace it, at a fraction of the memory.
        cuts_lines = pipeline.cuts_lines and alphabet.separates("\n")
        self._rules = Rules(
            characters=alphabet.characters,
            pairs=alphabet.pairs,
            plain=np.zeros(PLAIN_SLOTS, np.int64),
            left_mask=-any(step.context != "none" for step in pipeline.steps),
            line_break=ord("\n" if cuts_lines else " "),
            collapses=pipeline.has("spaces"),
            prefixes_all=pipeline.prefix == "always",
            prefixes_first=pipeline.prefix == "first",
            prefixes_spaces=pipeline.prefixes_spaces,
            most_digits=pipeline.most_digits,
            trims=pipeline.trims,
            keeps_first_space=pipeline.keeps_first_space,
        )
        if not alphabet.separates(" ") or not alphabet.is_solid(_ANCHOR):
            raise Unsupported("a normalizer that changes spaces or plain letters")
        try:
            self._anchor_ids = self._backend.encode(_ANCHOR, add_special_tokens=False).ids
        except Exception as error:  # The bare Exception of a model that has no unknown token.
            raise Unsupported("no unknown token") from error
        self._checks_wake = pipeline.has("graphemes")
        # A byte of text becomes at most one symbol, and a normalized symbol at most four bytes.
        self._growth = 4 if pipeline.byte_level and pipeline.steps else 1
        self._table = new_table(TABLE_BYTES)

    def load_kernels(self) -> None:
        add_word(new_table(1 << 10), new_work(0), np.zeros(PADDING, np.uint8), 0, 0, 0)
        nothing = np.empty(0, np.int64)
        shared = self._rules, self._lexicon, self._table, new_work(0)
        resolve(shared, np.empty(0, np.uint8), nothing, nothing, nothing, nothing)
        self.tokenize(np.empty(0, np.uint8), np.zeros(1, np.int64), np.empty(0, np.int64), False)

    def tokenize(self, data: NDArray[np.uint8], offsets: Offsets, marks: Offsets, spans: bool) -> Tokens:
        """As `Encoder.tokenize`. Raises `Entangled` if some text must go to the tokenizer whole."""
        text = np.concatenate([data, np.zeros(PADDING, np.uint8)])
        wanted = np.zeros(WANTED_SLOTS, np.int64)
        words, rows = room_for_words(len(data), len(offsets)), np.empty(len(offsets), np.int64)
        for _ in range(_LEARNING_ROUNDS):
            count, missed = cut(self._rules, text, offsets, PLACED if spans else 0, (words, rows, wanted))
            if missed * _MISSED_CUTS <= count or not self._learn(wanted):
                break
        flag_marked(words, count, marks)
        chunk, finds = _Chunk(text, words, count, wanted), np.empty(count + PADDING, np.int64)
        table, size = self._table, TABLE_BYTES
        while (total := self._find_words(table, chunk, finds)) == FULL:
            # Calls in flight keep the old table alive. A chunk too big for an empty one gets one of its own.
            if size > TABLE_BYTES:
                table = new_table(size)
            elif table is self._table:
                table = self._table = new_table(size)
            else:
                table = self._table
            size *= 2
        ids, found = np.empty(total + PADDING, np.int32), np.append(marks, len(text))
        starts, ends = np.empty((2, total if spans else 0), np.int32)
        gather(table.arena, text, words, finds, rows, found, (ids, starts, ends), spans)
        return Tokens(ids[:total], rows, found[:-1], starts, ends)

    def _learn(self, wanted: Offsets) -> bool:
        keys = (wanted[wanted != 0] - 1).tolist()
        wanted.fill(0)
        self._alphabet.learn(keys)
        return bool(keys)

    def _find_words(self, table: Table, chunk: _Chunk, finds: Offsets) -> int:
        """Fill in every word's find. Returns the number of tokens, or FULL."""
        todo = np.empty(chunk.size, np.int64)
        left, total, longest = look_up(table, chunk.text, chunk.words, finds, todo)
        shared = (self._rules, self._lexicon, table, new_work(longest * self._growth))
        for attempt in range(_LEARNING_ROUNDS):
            if not left or (attempt and not self._learn(chunk.wanted)):
                break
            left, tokens = resolve(shared, chunk.text, chunk.wanted, chunk.words, todo[:left], finds)
            if left == FULL:
                return FULL
            total += tokens
        seen: dict[tuple[bytes, int], int] = {}
        for word in todo[:left].tolist():
            start, end = chunk.words[word : word + 2].tolist()
            key = chunk.text[start >> 2 : end >> 2].tobytes(), start & 3
            if key not in seen:
                seen[key] = self._delegate(table, *key)
            if seen[key] == FULL:
                return FULL
            finds[word] = seen[key]
            total += seen[key] >> 32
        return total

    def _delegate(self, table: Table, raw: bytes, flags: int) -> int:
        """Have the tokenizer do one word, and record the result."""
        first = flags & FIRST
        lead, skip = ("", 0) if first else (_ANCHOR, len(self._anchor_ids))
        try:
            word = raw.decode()
            encoding = self._backend.encode(lead + word, add_special_tokens=False)
        except Exception as error:  # It comes up again with the whole text, where its row is known.
            raise Entangled from error
        ids, places = encoding.ids, encoding.offsets
        if ids[:skip] != self._anchor_ids[:skip]:
            raise Entangled
        # The first token of a text keeps its space, and a word with no tokens passes that on to the next.
        if self._rules.keeps_first_space and not (ids if first else skip):
            raise Entangled
        if self._checks_wake and self._alphabet.is_solid(word[-1]):
            self._check_wake(lead + word, ids)
        starts, ends = np.array(places[skip:], np.int32).reshape(-1, 2).T - len(lead)
        if not flags and len(ends) and ends[0] <= 0:  # A mark before the word would come after this token.
            raise Entangled
        work = new_work(len(ends))
        work.ids[: len(ends)], work.firsts[: len(ends)], work.stops[: len(ends)] = ids[skip:], starts, ends
        padded = np.frombuffer(bytearray(raw + bytes(PADDING)), np.uint8)
        return add_word(table, work, padded, len(raw) << 2 | flags, len(starts), len(word))

    def _check_wake(self, text: str, ids: list[int]) -> None:
        """Precompiled can swallow the end of a word, and a deletion at its start shifts every later offset."""
        followed = self._backend.encode(f"{text} {_ANCHOR}", add_special_tokens=False)
        alone = self._backend.encode(f"{_ANCHOR} {_ANCHOR}", add_special_tokens=False)
        if followed.ids != ids + alone.ids[len(self._anchor_ids) :] or followed.offsets[-1][1] != len(text) + 2:
            raise Entangled
