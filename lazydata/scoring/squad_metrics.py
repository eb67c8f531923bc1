"""Exact match and F1 as SQuAD's official scripts define them."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def _words(answer: str) -> list[str]:
    """Return the words of an answer in lower case, without punctuation or articles."""
    return _ARTICLES.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], gold: list[str], *, empty_matches: bool) -> float:
    if not predicted and not gold:
        return float(empty_matches)
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))


def squad_scores(predictions: Mapping[str, str], golds: Mapping[str, Sequence[str]], *, v2: bool) -> dict[str, float]:
    """Return `exact_match` and `f1` in percent, and the `total` of questions. An unpredicted question scores 0.

    With `v2`, a question with no gold answer is answered by "", and the figures also come apart under the prefixes
    `has_answer_` and `no_answer_`.
    """
    groups: dict[str, list[tuple[float, float]]] = {}
    for question, texts in golds.items():
        answers = [_words(text) for text in texts]
        if v2:
            answers = [words for words in answers if words] or [[]]
        score = 0.0, 0.0
        if question in predictions and answers:
            predicted = _words(predictions[question])
            score = float(predicted in answers), max(_f1(predicted, words, empty_matches=v2) for words in answers)
        groups.setdefault("", []).append(score)
        if v2:
            groups.setdefault("has_answer_" if texts else "no_answer_", []).append(score)
    scores: dict[str, float] = {}
    for prefix, group in groups.items():
        exact, f1 = zip(*group, strict=True)
        scores |= {f"{prefix}exact_match": 100 * fmean(exact), f"{prefix}f1": 100 * fmean(f1)}
        scores[f"{prefix}total"] = len(group)
    return scores
