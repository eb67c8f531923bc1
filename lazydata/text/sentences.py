"""Sentence splitters, which all answer in byte positions so that a document is tokenized only once."""

import random
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
import pyarrow as pa

from lazydata.base.buffers import Offsets, utf8
from lazydata.base.errors import LazyDataError, RowError
from lazydata.text.punctuation import sentence_ends

Sentences = Callable[[str], Iterable[str]]
Splitter = Callable[[pa.Array], Offsets]


def splitter(sentences: str | Sentences, *, stand_ins: bool = True) -> Splitter:
    """Return the splitter for `"auto"`, `"bnlp"` or a function from a text to its sentences.

    It pickles and is thread-safe.

    The splitter returns ascending positions in `buffers.utf8(texts)[0]`. Each is just after a sentence's terminator
    and closing quotes, before any whitespace, and has more of the same text on both sides. See `sentence_ends`
    for `stand_ins`, which only `"auto"` heeds.
    """
    if callable(sentences):
        return partial(_located_ends, sentences)
    if sentences == "auto":
        return partial(_auto_ends, stand_ins)
    if sentences == "bnlp":
        return partial(_located_ends, _bnlp_verbatim)
    raise LazyDataError(
        f'sentences={sentences!r} is not known; pass "auto", "bnlp" or a function from a text to its sentences'
    )


def bnlp_sentences(text: str) -> list[str]:
    """Return the sentences of `text` according to bnlp_toolkit, which is imported on the first call."""
    try:
        return _bnlp()(text)
    except LookupError as error:
        raise LazyDataError(
            "bnlp_toolkit needs NLTK's Punkt data; run `python -m nltk.downloader punkt_tab` or set NLTK_DATA"
        ) from error


@cache
def _bnlp() -> Callable[[str], list[str]]:
    seeded = random.getstate()  # Importing it draws from the global generator, which the user may just have seeded.
    try:
        from bnlp import NLTKTokenizer
    except ImportError as error:
        raise LazyDataError(
            "bnlp_toolkit is not installed, since its dependency gensim has no wheel for Python 3.14 or later; use "
            'sentences="auto", which scores the same on Bengali, or an earlier Python, or pip install "bnlp_toolkit"'
        ) from error
    random.setstate(seeded)
    return NLTKTokenizer().sentence_tokenize


def _bnlp_verbatim(text: str) -> list[str]:
    """Return bnlp's sentences as unchanged pieces of `text`."""
    # bnlp stands in XTEMPDOT for periods, so it would turn that word into one; a lower-case end protects it.
    shielded = text.replace("XTEMPDOT", "XTEMPDOt")
    sentences, start = [], 0
    for sentence in bnlp_sentences(shielded):
        end = shielded.index(sentence, start) + len(sentence)
        sentences.append(text[start:end])
        start = end
    return sentences


def _auto_ends(stand_ins: bool, texts: pa.Array) -> Offsets:
    return sentence_ends(*utf8(texts), stand_ins)


def _located_ends(sentences: Sentences, texts: pa.Array) -> Offsets:
    """Return the byte positions of the sentence ends that the function `sentences` finds in `texts`."""
    data, offsets = utf8(texts)
    ends: list[int] = []
    for row in range(len(texts)):
        text = data[offsets[row] : offsets[row + 1]].tobytes().decode().rstrip()
        if text:
            ends += [offsets[row] + end for end in _locate_sentences(text, _call_splitter(sentences, text, row), row)]
    return np.array(ends, np.int64)


def _call_splitter(sentences: Sentences, text: str, row: int) -> list[str]:
    """Call the user's function on `text`, and check that it returns strings."""
    try:
        returned = sentences(text)
        returned = list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str) else returned
    except LazyDataError:
        raise
    except Exception as error:
        raise RowError(f"the function given as sentences= raised {error!r}", row) from error
    if not isinstance(returned, list) or not all(isinstance(sentence, str) for sentence in returned):
        raise RowError(f"the function given as sentences= returned {returned!r:.80}; return a list of strings", row)
    return returned


def _locate_sentences(text: str, sentences: list[str], row: int) -> list[int]:
    """Return where each sentence but the last ends, in bytes.

    Text that the function left out joins the next sentence.
    """
    ends: list[int] = []
    position = size = 0
    for sentence in filter(None, map(str.strip, sentences)):
        start = text.find(sentence, position)
        if start < 0:
            raise RowError(
                f"the function given as sentences= returned {sentence[:60]!r}, which is not in the rest of the text; "
                "return unchanged pieces of the text in order, and do any cleaning in .map()",
                row,
            )
        size += len(text[position : start + len(sentence)].encode())
        position = start + len(sentence)
        ends.append(size)
    return ends[:-1]
