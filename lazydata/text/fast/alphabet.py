"""What the normalizer and pre-tokenizer do to each character, learned by asking them when it first appears.

Python's Unicode tables differ from the tokenizer's, so they only choose which questions to ask.
"""

import unicodedata
from functools import lru_cache

import numpy as np

from lazydata.base.machine import SCATTER
from lazydata.text.backend import normalizer, pretoken_counter
from lazydata.text.fast.known_patterns import (
    BLANK,
    BREAK,
    CLASSES,
    DIGIT,
    HAN,
    HAN_CLASS,
    LETTER,
    NUMERAL,
    OTHER,
    SYMBOL,
)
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

# A symbol is a normalized character and how it splits: `code << KIND_BITS | kind`. Byte-level patterns have kinds of
# their own. Elsewhere a pretoken ends where the kind changes, and these come beside LETTER, SYMBOL, DIGIT and OTHER.
ALONE, DROPPED, OPENER = range(BREAK + 1, BREAK + 4)
KIND_BITS = 6
KIND = (1 << KIND_BITS) - 1
_BLANK_KINDS = BLANK, BREAK, DROPPED, OPENER

# A pair's entry is `key << 22 | verdict`. A verdict is one of these, or REPLACED or FUSED + a code.
APART, TANGLED = 1, 2
REPLACED = 1 << 20  # The right character becomes the one with this code.
FUSED = 2 << 20  # The two become the one with this code, at the left one's offsets.
PAIR_SLOTS = 1 << 16

_LONG_S = "\u017f"  # GPT-4's pattern ignores the case of 's, and this is an s to it.
_PLAIN_SYMBOL = "©"  # No pre-tokenizer takes this for a letter, a numeral or punctuation.
_ALPHABETS = range(0x3100)  # Most scripts and symbols.
_HAN = range(0x4E00, 0xA000)  # A byte-level vocabulary can spell these without holding any.


class Alphabet:
    """The tables of characters and pairs. Kernels may read them while other threads add to them."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._clinging = pipeline, frozenset(pipeline.clinging)
        # The same characters come up again in every pair.
        self._steps = [(lru_cache(4096)(normalizer(step.part)), *step[1:]) for step in pipeline.steps]
        for number, step in enumerate(pipeline.steps):
            if step.context in ("pair", "behind") and self._may_leave_blank(step.part["content"], number + 1):
                self._steps[number] = self._steps[number][0], "string", step.triggers, step.needle
        # The tokenizer's own normalizer would also strip ends, so the steps are joined without that one.
        joined_steps = normalizer({"type": "Sequence", "normalizers": [step.part for step in pipeline.steps]})
        self._normalize_all = lru_cache(4096)(joined_steps)
        self._count_pretokens = pretoken_counter(pipeline.splitters)
        classes = CLASSES | {HAN: HAN_CLASS} if pipeline.pattern else {}
        self._removers = {
            kind: normalizer({"type": "Replace", "pattern": {"Regex": regex}, "content": ""})
            for kind, regex in classes.items()
        }
        self._pattern_kinds: dict[str, int] = {}
        self.characters = np.zeros((0x110000, ROW), np.int32)
        self.pairs = np.zeros(PAIR_SLOTS, np.int64)
        self._blank_kind = DROPPED if pipeline.pattern or pipeline.unsplit else self._split_kind(" ")
        self._spaces_only_part = self._blank_kind == DROPPED and not (pipeline.metaspace or pipeline.pattern)
        # A changed pair is kept only where one kind of step can be the cause, so that its offsets are known.
        contexts = [step.context for step in pipeline.steps]
        triggers = "".join(step.triggers for step in pipeline.steps)
        simple = triggers.isascii() and not pipeline.has("pair", "string", "graphemes")
        self._replaceable = triggers if simple else ""
        self._may_fuse = simple and contexts.count("marks") == 1

    def _may_leave_blank(self, replacement: str, next_step: int) -> bool:
        """Return whether a word may end in whitespace once it has `replacement`, so that no cut is safe behind it."""
        for normalize, *_ in self._steps[next_step:]:
            replacement = normalize(replacement)
        return not replacement or replacement[-1].isspace() or replacement[-1] == MARKER

    def learn(self, keys: list[int]) -> None:
        """Fill in the tables for `keys`. Each is a code, or `(left + 1) << 21 | right` for two known characters."""
        if codes := [key for key in keys if not key >> 21]:
            if self._pipeline.pattern:
                self._classify("".join(map(chr, codes)))
            rows = np.array([[*self._row(chr(code)), 0, 0, 0][:ROW] for code in codes], np.int32)
            self.characters[codes, 1:] = rows[:, 1:]
            self.characters[codes, 0] = rows[:, 0]
        for key in keys:
            if key >> 21:
                self._learn_pair(key)

    def learn_common(self, text: str) -> None:
        """Learn the usual scripts, and the characters of `text` with the pairs of them that need a verdict."""
        codes = np.frombuffer(text.encode("utf-32-le"), np.int32).astype(np.int64)
        self.learn(np.union1d(codes, [*_ALPHABETS, *(_HAN if self._pipeline.pattern else ())]).tolist())
        flags = self.characters[codes, 0]
        is_asked = (flags[1:] & LEANS != 0) & (flags[:-1] >> COUNT_SHIFT != 0) & (codes[:-1] + 1 < 1 << 20)
        self.learn(np.unique((codes[:-1] + 1 << 21 | codes[1:])[is_asked])[: PAIR_SLOTS // 4].tolist())

    def learned(self) -> dict[str, np.ndarray]:
        """Return what has been learned so far, as arrays that `recall` takes."""
        codes = np.flatnonzero(self.characters[:, 0])
        return {"codes": codes, "rows": self.characters[codes], "pairs": self.pairs}

    def recall(self, learned: dict[str, np.ndarray]) -> None:
        """Fill the tables with what `learned` returned."""
        self.characters[learned["codes"]], self.pairs[:] = learned["rows"], learned["pairs"]

    def solid_ascii(self) -> int:
        """Return a code from which all up to `~` are SOLID."""
        return int(np.flatnonzero(self.characters[:0x7F, 0] & SOLID == 0)[-1]) + 1

    def simple_ascii(self) -> np.ndarray:
        """Return, by byte, the symbol of each character that becomes one whatever stands before it; or 0."""
        flags, symbols = self.characters[:0x80, :2].T
        may_collapse = (symbols >> KIND_BITS == ord(" ")) & self._pipeline.has("spaces")
        return np.pad(symbols * ((flags >> COUNT_SHIFT == 1) & (flags & LEANS == 0) & ~may_collapse), (0, 0x80))

    def separates(self, character: str) -> bool:
        """Return whether a pretoken always ends before `character`, and nothing that follows looks back past it."""
        flags, *symbols = self._row(character)
        kinds = [symbol & KIND for symbol in symbols]
        return not flags & HARD and len(kinds) == 1 and kinds[0] in _BLANK_KINDS

    def is_solid(self, character: str) -> bool:
        return bool(self._row(character)[0] & SOLID)

    def _row(self, character: str) -> list[int]:
        """Return a character's row of the table: its flags, and then its symbols."""
        flags, text = self._normalize(character)
        # The kernels' buffers have room for one symbol per byte.
        if flags & HARD or len(text) > min(ROW - 1, len(character.encode())):
            return [KNOWN | HARD]
        if _LONG_S in text and self._pipeline.pattern and self._pipeline.pattern.ignores_case:
            return [KNOWN | HARD]
        if len(text) == 3 and text[0] == text[2] == " " != text[1] and self._spaces_only_part:
            # BERT's way with Chinese. The result is no word's end, as it ends in a space.
            kind = self._kind(text[1])
            return [
                KNOWN | flags | 1 << COUNT_SHIFT,
                ord(text[1]) << KIND_BITS | (DROPPED if kind == DROPPED else ALONE),
            ]
        kinds = [self._kind(symbol) for symbol in text]
        blank = not text or character.isspace() or text[-1].isspace() or kinds[-1] in _BLANK_KINDS
        if not blank and character not in self._clinging and text[-1] not in self._clinging:
            flags |= SOLID
        symbols = [ord(symbol) << KIND_BITS | kind for symbol, kind in zip(text, kinds, strict=True)]
        return [KNOWN | flags | len(text) << COUNT_SHIFT, *symbols]

    def _normalize(self, character: str) -> tuple[int, str]:
        """Pass one character through the normalizers, and return its flags and the text that it becomes."""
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
        if self._pipeline.pattern:
            if symbol not in self._pattern_kinds:
                self._classify(symbol)
            return self._pattern_kinds[symbol]
        kind = self._blank_kind if symbol == " " else self._split_kind(symbol)
        return OPENER if self._pipeline.metaspace and kind != DROPPED and symbol in (" ", MARKER) else kind

    def _split_kind(self, symbol: str) -> int:
        """Return a symbol's kind, as told by how the pre-tokenizers cut two of it between letters."""
        kind = (LETTER, DROPPED, SYMBOL, ALONE)[self._count_pretokens(f"a{symbol}{symbol}a") - 1]
        if kind != SYMBOL or self._count_pretokens(symbol + _PLAIN_SYMBOL) == 1:
            return kind
        # Digits keeps a run of numerals together, but Whitespace parts those such as ½ from the ordinary ones.
        return DIGIT if self._count_pretokens(symbol + "1") == 1 else OTHER

    def _classify(self, symbols: str) -> None:
        """Learn the kinds of many symbols at once, by asking the tokenizer's regular expressions."""
        pattern = self._pipeline.pattern
        members = {kind: set(symbols).difference(remove(symbols)) for kind, remove in self._removers.items()}
        kinds = dict.fromkeys(symbols, OTHER) | {symbol: kind for kind in reversed(CLASSES) for symbol in members[kind]}
        if self._pipeline.splitters:  # Digits has Unicode tables of its own.
            kinds |= {symbol: kinds[symbol] | NUMERAL for symbol in symbols if self._count_pretokens(symbol * 2) == 2}
        elif pattern and pattern.most_numerals:
            kinds |= {symbol: kinds[symbol] | HAN for symbol in members[HAN]} | dict.fromkeys(
                members[DIGIT], DIGIT | NUMERAL
            )
        self._pattern_kinds.update(kinds)

    def _learn_pair(self, key: int) -> None:
        """Store the verdict on whether the two characters in `key` change each other when normalized."""
        left, right = chr((key >> 21) - 1), chr(key & 0x1FFFFF)
        first, second, both = map(self._normalize_all, (left, right, left + right))
        verdict = TANGLED
        if both == first + second:
            # A mark that is stripped in the end may first trade places, and so offsets, with one that stays.
            trades = not second and _mark_flags(first[-1]) & STACKS
            verdict = TANGLED if trades or self._are_joined_midway(left, right) else APART
        elif len(first) == len(second) == 1 and both and self._stands_for_itself(ord(both[-1])):
            if both[:-1] == first and right in self._replaceable:
                verdict = REPLACED + ord(both[-1])
            elif both == unicodedata.normalize("NFC", left + right) and len(both) == 1 and self._may_fuse:
                verdict = FUSED + ord(both)
        # Two slots per pair; an evicted pair is simply learned again.
        slot = key * SCATTER >> 40 & PAIR_SLOTS - 1
        self.pairs[slot ^ 1 if self.pairs[slot] else slot] = key << 22 | verdict

    def _stands_for_itself(self, code: int) -> bool:
        """Return whether a pair's verdict can name this code, whose row then gives its kind."""
        self.learn([code])
        flags, symbol = self.characters[code, :2].tolist()
        is_plain = flags >> COUNT_SHIFT == 1 and symbol >> KIND_BITS == code
        return is_plain and code < REPLACED and symbol & KIND not in (*_BLANK_KINDS, ALONE)

    def _are_joined_midway(self, left: str, right: str) -> bool:
        """Return whether a step before the last joins the two characters.

        A later step may part them again, but not their offsets.
        """
        for normalize, _, _, needle in self._steps[:-1]:
            if needle not in left + right:
                continue
            left, right, both = normalize(left), normalize(right), normalize(left + right)
            if both != left + right:
                return True
        return False


def _mark_flags(character: str) -> int:
    """Return how Unicode normalization could compose or reorder `character` with what precedes it."""
    head = unicodedata.normalize("NFKD", character)[0]
    category = unicodedata.category(head)
    if unicodedata.combining(head) or category == "Cn":
        return LEANS | STACKS | OPEN
    if category == "Cf":
        return OPEN
    return LEANS if category[0] == "M" or "\u1160" <= head <= "\u11ff" or "\U00010000" <= head < "\U0001d000" else 0


def _grapheme_flags(text: str) -> int:
    """Return the flags of `text` under the Precompiled normalizer.

    That normalizer replaces a grapheme of under six bytes as a whole, and any other one character by character.
    """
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
