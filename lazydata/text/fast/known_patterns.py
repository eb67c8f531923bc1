"""The split patterns of byte-level BPE that the kernel can follow, and the classes of characters that they name."""

from typing import NamedTuple

from lazydata.text.backend import Part

# The kinds of symbol. A set of them is a mask of `1 << kind`.
LETTER, LOWER, UPPER, MARK, DIGIT, SYMBOL, OTHER, BLANK, BREAK = range(1, 10)
NUMERAL, HAN = 16, 32  # Added to a kind, for the characters that an earlier split isolates.
CLASSES = {
    LETTER: r"[\p{Lm}\p{Lo}]",
    LOWER: r"\p{Ll}",
    UPPER: r"[\p{Lu}\p{Lt}]",
    MARK: r"\p{M}",
    DIGIT: r"\p{N}",
    SYMBOL: r"[\p{P}\p{S}]",
    BREAK: r"[\r\n]",
    BLANK: r"\s",
}
"""A character has the first kind that it matches, or else OTHER."""
HAN_CLASS = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]"
_LETTERS, _MARKS = 1 << LETTER | 1 << LOWER | 1 << UPPER, 1 << MARK
_SYMBOLS = _MARKS | 1 << SYMBOL | 1 << OTHER


class Pattern(NamedTuple):
    """A split pattern in the terms of the kernel. The defaults are GPT-2's."""

    letters: int = _LETTERS
    symbols: int = _SYMBOLS
    leaders: int = 0  # What may stand before letters, besides a space.
    most_digits: int = 0  # In a pretoken. With 0 there is no limit, and a space may lead them.
    most_numerals: int = 0  # In a piece of an earlier split. 0 if there is none.
    has_contractions: bool = True  # Such as 's and 'll.
    ignores_case: bool = False  # In those.
    by_case: bool = False  # A word ends where lower case turns to upper, and keeps its contraction.
    by_lines: bool = False  # Line breaks end a stretch of whitespace, and join the symbols before them,
    takes_slashes: bool = False  # as slashes then do too.
    joins_punctuation: bool = False  # One mark of ASCII punctuation joins the ASCII letters after it.


_CONTRACTION, _LEADER = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_HIGH, _LOW = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4 = Pattern(leaders=_SYMBOLS | 1 << BLANK, ignores_case=True, by_lines=True)
_QWEN35 = _GPT4._replace(letters=_LETTERS | _MARKS, symbols=_SYMBOLS & ~_MARKS)
_O200K = _GPT4._replace(letters=_LETTERS | _MARKS, by_case=True, takes_slashes=True)
# Each has what comes before its digits, and what comes between those and its whitespace.
_FAMILIES = [
    (_GPT4, rf"{_CONTRACTION}|{_LEADER}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"),
    (_QWEN35, rf"{_CONTRACTION}|{_LEADER}[\p{{L}}\p{{M}}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    *(
        (
            _O200K._replace(has_contractions=bool(ending)),
            f"{_LEADER}{_HIGH}*{_LOW}+{ending}|{_LEADER}{_HIGH}+{_LOW}*{ending}",
            r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        )
        for ending in (f"{_CONTRACTION}?", "")
    ),
]
_DIGIT_RUNS = (r"\p{N}{1,3}", 3), (r"\p{N}{1,2}", 2), (r"\p{N}", 1)
# This is how tiktoken writes GPT-4's pattern. Its possessive quantifiers change no match.
_TIKTOKEN_WORDS = rf"'(?i:[sdmt]|ll|ve|re)|{_LEADER}+\p{{L}}+"
_TIKTOKEN_REST = r" ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_SINGLE = {
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": Pattern(),
    **{
        f"{words}|{digits}|{symbols}|{_BLANKS}": pattern._replace(most_digits=most)
        for pattern, words, symbols in _FAMILIES
        for digits, most in _DIGIT_RUNS
    },
    **{
        f"{_TIKTOKEN_WORDS}|{digits}|{_TIKTOKEN_REST}": _GPT4._replace(most_digits=most) for digits, most in _DIGIT_RUNS
    },
}
_DEEPSEEK_SPLITS = [
    r"\p{N}{1,3}",
    f"{HAN_CLASS}+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
]
_DEEPSEEK = Pattern(
    letters=_LETTERS | _MARKS,
    symbols=1 << SYMBOL,
    leaders=1 << OTHER | 1 << BLANK,
    most_digits=3,
    most_numerals=3,
    has_contractions=False,
    by_lines=True,
    joins_punctuation=True,
)


def pattern_of(splits: list[Part]) -> Pattern | None:
    """Return the pattern of the Split steps before a ByteLevel that has none itself, or None if it is unknown."""
    regexes = [part["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n") for part in splits]
    manners = {(part["behavior"], part["invert"]) for part in splits}
    if regexes == _DEEPSEEK_SPLITS and manners == {("Isolated", False)}:
        return _DEEPSEEK
    # These match all of a text, so keeping only their matches is the same as isolating them.
    keeps_matches = manners <= {("Isolated", False), ("Removed", True)}
    return _SINGLE.get(regexes[0]) if len(splits) == 1 and keeps_matches else None
