"""What tasks need to know of a tokenizer besides its ids: special tokens, templates and where words start."""

import codecs
import re
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.text.tokenizer import Tokenizer, byte_symbols
from lazydata.text.unspaced import SIGN, SPACED, Heads, character_kinds, first_character, heads_of, may_be_unspaced

# The bits of `Vocabulary.traits`.
WORD_START = 1
SPECIAL_TOKEN = 2
WORD_END = 4  # Whatever follows starts a word.
BLANK = 8  # Nothing but whitespace.
CLOSING = 16  # Ends with a sentence terminator, a closing quote or a closing bracket.
MAYBE_UNSPACED = 32  # A character of a script without spaces may begin in it.

_SPELLINGS = {
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>"),
    "unk": ("[UNK]", "<unk>"),
}
_CLOSERS = ".!?…।॥؟۔。｡！？\"')]’”»）」』"
_DANDA_STAND_INS = "৷|"
_LONGEST_UNSPACED_WORD = 4  # After this many tokens, such a word ends even before a vowel sign or inside a letter.
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\x{3001}-\x{303F}\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF1F}]"
_TO_BYTES = {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}


class Template(NamedTuple):
    """How a tokenizer frames one text or two: `ids[0]`, a text, `ids[1]` and so on.

    `types` has the token type of each of `ids`, and `text_types` that of each text.
    """

    ids: tuple[tuple[int, ...], ...]
    types: tuple[tuple[int, ...], ...]
    text_types: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of tokens added."""
        return sum(map(len, self.ids))


class Vocabulary:
    """Facts about a tokenizer's ids. A special token that it lacks has the id None.

    Without `knows_more_scripts`, words and sentences end where orders 1 and 2 had them end.
    """

    def __init__(self, tokenizer: Tokenizer, *, knows_more_scripts: bool = True) -> None:
        self._tokenizer, self._knows_more_scripts = tokenizer, knows_more_scripts
        self._closers = _CLOSERS + _DANDA_STAND_INS * knows_more_scripts
        added = tokenizer.added_tokens()
        self._added = [token_id for token_id in added if not added[token_id].special]
        self.size = tokenizer.size
        self.id_type = np.uint16 if self.size <= 1 << 16 else np.int32

        named = {role: self._special_id(role) for role in _SPELLINGS if role != "bos"}
        self.pad_id, self.mask_id, self.eos_id = named["pad"], named["mask"], named["eos"]
        self.cls_id, self.sep_id = named["cls"], named["sep"]
        # -1 matches no id. GPT-2 calls its EOS unknown, though it knows every byte.
        self.unknown_id = -1 if named["unk"] in (None, self.eos_id, self.pad_id) else named["unk"]
        self._probe = self._find_probe()
        self.single, self.pair = self._template(1), self._template(2)
        self.bos_id, opening = self._special_id("bos"), self.single.ids[0][:1]
        if self.bos_id is None and opening and opening[0] != self.cls_id:
            self.bos_id = opening[0]
        self.adds_bos = opening == (self.bos_id,)
        """Whether the tokenizer itself begins a text with BOS."""
        special = {*named.values(), *added.keys() - self._added, *(tokenizer.settings or {}).get("all_special_ids", ())}
        special.update(*self.single.ids, *self.pair.ids)
        self.special_ids = tuple(sorted(token_id for token_id in special if token_id is not None))

    @property
    def filler_id(self) -> int:
        """What to pad with. Any id will do where there is no pad token, since padding is masked or unlabelled."""
        return (self.eos_id or 0) if self.pad_id is None else self.pad_id

    def end_id(self) -> int:
        """Return the id that ends a text: EOS, or else SEP."""
        if (end := self.sep_id if self.eos_id is None else self.eos_id) is None:
            raise LazyDataError(
                'the tokenizer has no EOS token; add one, as in add_special_tokens({"eos_token": "</s>"}), or '
                'add_special_tokens(["</s>"]) for a tokenizers.Tokenizer. ld.Causal also takes any token as eos='
            )
        return end

    def id_of(self, option: str, token: object) -> int:
        """Return the id for an option that names a token or an id."""
        token_id = token
        if isinstance(token, str):  # A recipe gives an id as text. No one means the token that spells that number.
            token_id = int(token) if token.isdecimal() else self._tokenizer.id_of(token)
        if type(token_id) is not int or not 0 <= token_id < self.size:
            raise LazyDataError(f"{option}={token!r} is not in the tokenizer; pass one of its tokens, or its id")
        return token_id

    @cached_property
    def of_earlier_orders(self) -> "Vocabulary":
        """This vocabulary with the ends of words and sentences that orders 1 and 2 had."""
        return Vocabulary(self._tokenizer, knows_more_scripts=False)

    @cached_property
    def _spelled(self) -> dict[str, NDArray[np.uint8]]:
        return self._tokenizer.cached(_spelled_traits)

    @cached_property
    def traits(self) -> NDArray[np.uint8]:
        """The trait bits of each id."""
        traits = self._spelled["traits"] | self._spelled["later_traits"] * np.uint8(self._knows_more_scripts)
        traits[self._added] = WORD_START | WORD_END
        special = list(self.special_ids)
        traits[special] = traits[special] & WORD_START | SPECIAL_TOKEN
        return traits

    @cached_property
    def split_closers(self) -> NDArray[np.int32]:
        """The closing marks that byte-level tokens spell in parts: a row of three ids each, -1 before a short one."""
        spellings = [self._encode(self._probe + closer)[len(self._encode(self._probe)) :] for closer in self._closers]
        split = [
            ids for ids in spellings if len(ids) in (2, 3) and not self.traits[ids[-1]] & (CLOSING | SPECIAL_TOKEN)
        ]
        return np.array([[-1, *ids][-3:] for ids in split], np.int32).reshape(-1, 3)

    @cached_property
    def keeps_spacing(self) -> bool:
        """Whether a word's ids tell if a space, a line break or nothing came before it."""
        return len({tuple(self._encode(before + self._probe)) for before in ("", " ", "\n")}) > 1

    @cached_property
    def runs_words_together(self) -> bool:
        """Whether words that are tokenized one by one need a space before them, as under byte-level BPE."""
        alone, spaced = self._encode(self._probe), self._encode(f" {self._probe}")
        return alone != spaced and self._encode(f"{self._probe} {self._probe}") == alone + spaced

    def token_traits(self, ids: NDArray[np.int32]) -> NDArray[np.uint8]:
        """Return the traits of a stretch of tokens, with `WORD_START` also on each that follows a `WORD_END`."""
        return _look_up(ids, self.traits)

    def word_traits(self, ids: NDArray[np.int32], bounds: Offsets) -> NDArray[np.uint8]:
        """Return the `token_traits` of texts, with word starts in scripts without spaces too.

        Text `i` is `ids[bounds[i]:bounds[i + 1]]`.
        """
        traits = self.token_traits(ids)
        _start_unspaced_words(ids, np.array(bounds, np.int64), traits, self._spelled["heads"], character_kinds())
        return traits

    def _special_id(self, role: str) -> int | None:
        """Return the id of the special token for `role`, such as "pad", or None if there is none."""
        id_of, named = self._tokenizer.id_of, (self._tokenizer.settings or {}).get("special_tokens_map", {})
        if role + "_token" in named:
            return id_of(named[role + "_token"])
        return next((token_id for token_id in map(id_of, _SPELLINGS[role]) if token_id is not None), None)

    def _encode(self, text: str) -> list[int]:
        backend = self._tokenizer.backend
        if backend is None:
            return self._tokenizer.wrapper.encode(text, add_special_tokens=False)
        return backend.encode(text).ids

    def _find_probe(self) -> str:
        """Return a text that gives tokens even where the tokenizer has no unknown token."""
        probe = "a"
        if self._tokenizer.id_of(probe) is None:
            letters = (token for token in self._tokenizer.ids_by_piece() if token.isalnum())
            probe = min(letters, key=lambda token: (len(token), token), default=probe)
        if not self.size or not self._encode(probe):
            raise LazyDataError(f"the tokenizer gives no tokens for {probe!r}; pass a trained tokenizer")
        return probe

    def _template(self, count: int) -> Template:
        """Work out how the tokenizer frames `count` texts, by encoding the probe."""
        texts, backend = [self._probe] * count, self._tokenizer.backend
        if backend is None:
            framed = self._tokenizer.wrapper(*texts, return_token_type_ids=True, return_special_tokens_mask=True)
            ids, types, added = framed["input_ids"], framed["token_type_ids"], framed["special_tokens_mask"]
        else:
            encoding = backend.encode(self._probe, self._probe if count == 2 else None, framed=True)
            ids, types, added = encoding.ids, encoding.type_ids, encoding.special_tokens_mask
        places = [place for place in range(len(ids)) if not added[place]]
        length = len(places) // count
        firsts = places[::length]
        gaps = list(map(slice, [0, *(first + length for first in firsts)], [*firsts, len(ids)]))
        return Template(
            tuple(tuple(ids[gap]) for gap in gaps),
            tuple(tuple(types[gap]) for gap in gaps),
            tuple(types[first] for first in firsts),
        )


def _spelled_traits(tokenizer: Tokenizer) -> dict[str, NDArray[np.uint8]]:
    """Return the traits that follow from each token's spelling, and the first bytes of each token."""
    spellings = [""] * tokenizer.size
    for spelling, token_id in tokenizer.ids_by_piece().items():
        spellings[token_id] = spelling
    tokens = pa.array(spellings, pa.string())
    marker = max(("##", "▁", "Ġ", "</w>"), key=lambda marker: _matches(tokens, marker).sum())
    token_bytes = None
    prefix = tokenizer.backend and tokenizer.backend.option("continuing_subword_prefix")
    if prefix or (marker == "##" and _matches(tokens, "^##[^#]").any()):
        starts = ~pc.starts_with(tokens, prefix or marker).to_numpy(zero_copy_only=False)
        texts = pc.if_else(starts, tokens, pc.utf8_slice_codeunits(tokens, len(prefix or marker)))
    elif not _matches(tokens, "^[▁Ġ]|</w>$").any():
        starts, texts = np.ones(tokenizer.size, bool), tokens
    else:
        if marker == "Ġ":
            token_bytes = [spelling.translate(_TO_BYTES).encode("latin-1", "replace") for spelling in spellings]
            texts = pa.array(map(_decode, token_bytes), pa.string())
        else:
            texts = pc.replace_substring(tokens, marker, "\n" if marker == "</w>" else " ")
            texts = pc.replace_substring(texts, "<0x0A>", "\n")
        starts = _matches(texts, r"^\s")

    traits = (
        WORD_START * (starts | _matches(texts, f"^{_UNSPACED}"))
        # A lone space is the first token of the word after it, but a line break is not.
        + WORD_END * _matches(texts, rf"([\t\n\r]|{_UNSPACED}|\S )$")
        + BLANK * _matches(texts, r"^\s+$")
        + CLOSING * _matches(texts, "[" + _CLOSERS.replace("]", r"\]") + r"]\s*$")
    ).astype(np.uint8)
    heads = heads_of(token_bytes or list(map(_bytes_of, texts.to_pylist())))
    stand_ins = _matches(texts, rf"[{_DANDA_STAND_INS}]\s*$|^<0x7C>$")
    later_traits = MAYBE_UNSPACED * may_be_unspaced(heads) + CLOSING * stand_ins
    return {"traits": traits, "later_traits": later_traits.astype(np.uint8), "heads": heads}


def _bytes_of(text: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := _FALLBACK_BYTE.fullmatch(text)) else text.encode()


def _matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _decode(raw: bytes) -> str:
    """Return the text of a byte-level token. A character cut off at its end is completed, so that its script shows."""
    text, used = codecs.utf_8_decode(raw, "replace", False)
    if used == len(raw):
        return text
    return text + (raw[used:] + b"\xa1\xa1\xa1").decode(errors="replace")[0] + "\ufffd"


@kernel
def _look_up(ids: NDArray[np.int32], table: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the traits of `ids` in `table`, with `WORD_START` added after each `WORD_END`."""
    traits = np.empty(len(ids), np.uint8)
    previous = np.uint8(0)
    for position in range(len(ids)):
        current = table[np.uint32(ids[position])]
        traits[position] = current | (previous & WORD_END != 0)
        previous = current
    return traits


@kernel
def _start_unspaced_words(
    ids: NDArray[np.int32], bounds: Offsets, traits: NDArray[np.uint8], heads: Heads, kinds: NDArray[np.uint8]
) -> None:
    """Give `WORD_START` to each token that begins a letter of a script without spaces, for want of a dictionary."""
    for row in range(len(bounds) - 1):
        text_ids, text_traits = ids[bounds[row] : bounds[row + 1]], traits[bounds[row] : bounds[row + 1]]
        all_traits = np.uint8(0)
        for position in range(len(text_traits)):  # This loop is vectorized, and most texts need no other.
            all_traits |= text_traits[position]
        for position in range(1, len(text_ids) if all_traits & MAYBE_UNSPACED else 0):
            if text_traits[np.uint64(position)] & (MAYBE_UNSPACED | WORD_START) != MAYBE_UNSPACED:
                continue
            code = first_character(text_ids, position, heads)
            if code >= len(kinds) or kinds[code] == SPACED or text_traits[position - 1] & BLANK:
                continue
            length = 1
            while length < min(position, _LONGEST_UNSPACED_WORD) and not text_traits[position - length] & WORD_START:
                length += 1
            begins_letter = kinds[code] != SIGN and heads[text_ids[position], 0] >= 0xC0
            if begins_letter or length == _LONGEST_UNSPACED_WORD:
                text_traits[position] |= WORD_START
