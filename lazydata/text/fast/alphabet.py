"""What the normalizer and pre-tokenizer do to each character, learned by asking them when it first appears.

Python's Unicode tables differ from the tokenizer's, so they only choose which questions to ask.
"""

import unicodedata
from functools import lru_cache

import numpy as np

from lazydata.machine import SCATTER
from lazydata.text.fast.pipeline import MARKER, Pipeline

# A character's row holds these flags, with the number of its symbols above them, and then the symbols.
KNOWN = 1
HARD = 2  # A word with this character goes to the tokenizer.
SOLID = 4  # The text may be cut between this character and a following space.
LEANS = 8  # The left neighbour may change it: the table of pairs decides.
STACKS = 16  # It may reach past a left neighbour that is OPEN, so no pair can vouch for it there.
OPEN = 32
COUNT_SHIFT = 8
ROW = 4

# A symbol is a normalized character and how it splits: `code << 3 | kind`. A pretoken ends where the kind changes.
LETTER, DIGIT, SYMBOL, BLANK, ALONE, DROPPED, OPENER = range(1, 8)

# A pair's entry is `key << 22 | verdict`. A verdict is one of these, or REPLACED or FUSED + a code.
APART, TANGLED = 1, 2
REPLACED = 1 << 20  # The right character becomes the letter with this code.
FUSED = 2 << 20  # The two become the letter with this code, at the left one's offsets.
PAIR_SLOTS = 1 << 16

_LONG_S = "\u017f"  # GPT-4's pattern ignores the case of 's, and this is an s to it.


class Alphabet:
    """The tables of characters and pairs. Kernels may read them while other threads add to them."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # The same characters come up again in every pair.
        self._steps = [(lru_cache(4096)(step.normalizer.normalize_str), *step[1:]) for step in pipeline.steps]
        self._normalize_all = lru_cache(4096)(pipeline.backend.normalizer.normalize_str if pipeline.steps else str)
        self.characters = np.zeros((0x110000, ROW), np.int32)
        self.pairs = np.zeros(PAIR_SLOTS, np.int64)
        self._blank_kind = DROPPED if pipeline.byte_level or pipeline.unsplit else self._split_kind(" ")
        self._spaces_only_part = self._blank_kind == DROPPED and not (pipeline.metaspace or pipeline.byte_level)
        # A changed pair is kept only where one kind of step can be the cause, so that its offsets are known.
        contexts = [step.context for step in pipeline.steps]
        triggers = "".join(step.triggers for step in pipeline.steps)
        simple = triggers.isascii() and not pipeline.has("pair", "string", "graphemes")
        self._replaceable = triggers if simple else ""
        self._may_fuse = simple and contexts.count("marks") == 1

    def learn(self, keys: list[int]) -> None:
        """Each key is a code, or `(left + 1) << 21 | right` for a pair of known characters."""
        if codes := [key for key in keys if not key >> 21]:
            rows = np.array([[*self._row(chr(code)), 0, 0, 0][:ROW] for code in codes], np.int32)
            self.characters[codes, 1:] = rows[:, 1:]
            self.characters[codes, 0] = rows[:, 0]
        for key in keys:
            if key >> 21:
                self._learn_pair(key)

    def separates(self, character: str) -> bool:
        """Whether a pretoken always ends before `character`, and nothing that follows looks back past it."""
        flags, *symbols = self._row(character)
        kinds = [symbol & 7 for symbol in symbols]
        return not flags & HARD and kinds in ([BLANK], [DROPPED], [OPENER])

    def is_solid(self, character: str) -> bool:
        return bool(self._row(character)[0] & SOLID)

    def _row(self, character: str) -> list[int]:
        flags, text = self._normalize(character)
        # The kernels' buffers have room for one symbol per byte.
        if flags & HARD or len(text) > min(ROW - 1, len(character.encode())):
            return [KNOWN | HARD]
        if self._pipeline.most_digits and _LONG_S in text:
            return [KNOWN | HARD]
        if len(text) == 3 and text[0] == text[2] == " " != text[1] and self._spaces_only_part:
            # BERT's way with Chinese. The result is no word's end, as it ends in a space.
            kind = self._kind(text[1])
            return [KNOWN | flags | 1 << COUNT_SHIFT, ord(text[1]) << 3 | (DROPPED if kind == DROPPED else ALONE)]
        kinds = [self._kind(symbol) for symbol in text]
        blank = not text or character.isspace() or text[-1].isspace() or kinds[-1] in (BLANK, DROPPED, OPENER)
        if not blank and character not in self._pipeline.clinging:
            flags |= SOLID
        symbols = [ord(symbol) << 3 | kind for symbol, kind in zip(text, kinds, strict=True)]
        return [KNOWN | flags | len(text) << COUNT_SHIFT, *symbols]

    def _normalize(self, character: str) -> tuple[int, str]:
        flags, text, collapsed = 0, character, None
        for normalize, context, triggers, needle in self._steps:
            if context == "spaces":
                collapsed = text
            elif context in ("marks", "graphemes") and text:
                flags |= _mark_flags(text[0]) if context == "marks" else _grapheme_flags(text)
            elif triggers and any(trigger in text for trigger in triggers):
                flags |= HARD if context == "string" else LEANS
            before, text = text, normalize(text) if needle in text else text
            if context == "graphemes" and before and not text:
                flags |= HARD  # Precompiled charges a deletion to the offsets of its neighbours.
        # The kernel collapses spaces last, which is the same only if the later steps neither add nor expose any.
        if collapsed is not None and collapsed != text and (not text or " " in text or " " in collapsed):
            flags |= HARD
        return flags if text else flags | OPEN, text

    def _kind(self, symbol: str) -> int:
        if self._pipeline.unsplit:
            return OPENER if symbol in (" ", MARKER) else BLANK if symbol == "\n" else LETTER
        if self._pipeline.byte_level:
            if self._pipeline.digits and len(self._pipeline.digits.pre_tokenize_str(symbol * 2)) == 2:
                return ALONE
            split = self._pipeline.splitter.pre_tokenize_str
            peers = (("a", LETTER), ("1", DIGIT), ("!", SYMBOL))
            return next((kind for peer, kind in peers if len(split(peer + symbol)) == 1), BLANK)
        kind = self._blank_kind if symbol == " " else self._split_kind(symbol)
        return OPENER if self._pipeline.metaspace and kind != DROPPED and symbol in (" ", MARKER) else kind

    def _split_kind(self, symbol: str) -> int:
        pretokens = self._pipeline.splitter.pre_tokenize_str(f"a{symbol}{symbol}a")
        return (LETTER, DROPPED, SYMBOL, ALONE)[len(pretokens) - 1]

    def _learn_pair(self, key: int) -> None:
        left, right = chr((key >> 21) - 1), chr(key & 0x1FFFFF)
        first, second, both = map(self._normalize_all, (left, right, left + right))
        verdict = TANGLED
        if both == first + second:
            # A mark that is stripped in the end may first trade places, and so offsets, with one that stays.
            trades = not second and _mark_flags(first[-1]) & STACKS
            verdict = TANGLED if trades or self._meet_midway(left, right) else APART
        elif len(first) == len(second) == 1 and both and ord(both[-1]) < REPLACED and self._kind(both[-1]) == LETTER:
            if both[:-1] == first and right in self._replaceable:
                verdict = REPLACED + ord(both[-1])
            elif both == unicodedata.normalize("NFC", left + right) and len(both) == 1 and self._may_fuse:
                verdict = FUSED + ord(both)
        # Two slots per pair; an evicted pair is simply learned again.
        slot = key * SCATTER >> 40 & PAIR_SLOTS - 1
        self.pairs[slot ^ 1 if self.pairs[slot] else slot] = key << 22 | verdict

    def _meet_midway(self, left: str, right: str) -> bool:
        """Whether a step before the last joins the two. A later one may part them again, but not their offsets."""
        for normalize, _, _, needle in self._steps[:-1]:
            if needle not in left + right:
                continue
            left, right, both = normalize(left), normalize(right), normalize(left + right)
            if both != left + right:
                return True
        return False


def _mark_flags(character: str) -> int:
    """How Unicode normalization could compose or reorder `character` with what precedes it."""
    head = unicodedata.normalize("NFKD", character)[0]
    category = unicodedata.category(head)
    if unicodedata.combining(head) or category == "Cn":
        return LEANS | STACKS | OPEN
    if category == "Cf":
        return OPEN
    return LEANS if category[0] == "M" or "\u1160" <= head <= "\u11ff" or "\U00010000" <= head < "\U0001d000" else 0


def _grapheme_flags(text: str) -> int:
    """Precompiled replaces a grapheme of under six bytes as a whole, and any other one character by character."""
    flags = 0
    for character in text:
        code, category = ord(character), unicodedata.category(character)
        if (
            category == "Cn"
            or code == 0xD4E
            or 0x10000 <= code < 0x1D000
            or (category == "Cf" and 0x600 <= code < 0x900)
        ):
            return HARD  # It may be one of those that join the character after them.
        if _mark_flags(character) or character == "\n" or 0x1F3FB <= code <= 0x1F3FF:
            # Only two-byte marks fit three to a short grapheme.
            flags |= LEANS | STACKS | OPEN if 0x80 <= code < 0x800 else LEANS
    return flags
