"""Words in text that is written without spaces, as a segmenter finds them."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.text.tokenizer import Tokens

Words = Callable[[str], Iterable[str]]
WordFinder = Callable[[pa.Array, Tokens], NDArray[np.bool_]]

# Token stores spell "this character, continuing a word" as `len(tokenizer) + SUFFIX_CHARACTERS.index(codepoint)`.
SUFFIX_CHARACTERS = range(0x4E00, 0x9FA6)


def word_finder(words: str | Words) -> WordFinder:
    """Return a function that marks, given texts and their tokens with spans, each token that continues a word.

    `words` is "jieba" or a function from a text to its words, in order and spelled as in the text. It may leave out
    what lies between them.
    """
    if callable(words):
        return partial(_continuations, words)
    if words != "jieba":
        raise LazyDataError(f'words={words!r} is not known; pass "jieba" or a function from a text to its words')
    if find_spec("jieba") is None:
        raise LazyDataError('words="jieba" needs that package; run: pip install "lazydata[chinese]"')
    return partial(_continuations, _jieba_words)


@cache
def _jieba() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its source has invalid escapes and imports pkg_resources.
        import jieba

    # Left to initialize itself, it would log to stderr and unmarshal a file from the shared temporary folder.
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


def _jieba_words(text: str) -> Iterable[str]:
    return _jieba().cut(text)


def _continuations(words: Words, texts: pa.Array, tokens: Tokens) -> NDArray[np.bool_]:
    """Return, for each token, whether it continues a word that an earlier token began."""
    continues = np.zeros(len(tokens.ids), bool)
    for row in np.flatnonzero(np.diff(tokens.bounds) > 1).tolist():
        later = slice(tokens.bounds[row] + 1, tokens.bounds[row + 1])
        continues[later] = _continuing_characters(words, texts[row].as_py(), row)[tokens.starts[later]]
    return continues


def _continuing_characters(words: Words, text: str, row: int) -> NDArray[np.bool_]:
    """Return, for each character and for the text's end, whether it belongs to a word that began earlier."""
    try:
        text_words = words(text)
        if isinstance(text_words, str):
            raise TypeError("it returned one string")
        text_words = list(text_words)
        covers_text = "".join(text_words) == text
    except Exception as error:  # The user's function may raise anything.
        raise RowError(f"the function in words= failed ({error!r}); make it return a list of strings", row) from error
    lengths = np.fromiter(map(len, text_words), np.int64, len(text_words))
    ends = np.cumsum(lengths) if covers_text else _locate_ends(text_words, text, row)
    long = lengths > 1
    steps = np.zeros(len(text) + 1, np.int8)
    steps[(ends - lengths)[long] + 1] = 1
    steps[ends[long]] = -1
    return np.cumsum(steps) > 0


def _locate_ends(words: list[str], text: str, row: int) -> NDArray[np.int64]:
    """Return the character at which each of `words` ends in `text`."""
    ends, end = [], 0
    for word in words:
        if (start := text.find(word, end)) < 0:
            raise RowError(
                f"the function in words= gave {word[:40]!r}, which is not in the text after character {end}; "
                "make it give the words in order and unchanged",
                row,
            )
        ends.append(end := start + len(word))
    return np.array(ends, np.int64)
