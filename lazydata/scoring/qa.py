"""Collects a model's logits over the windows of `ld.QA(..., evaluation=True)`, and decodes and scores the answers."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.feed.ranks import Ranks
from lazydata.scoring.spans import best_spans
from lazydata.scoring.squad_metrics import squad_scores

_MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_WINDOW_KEYS = ("offset_starts", "offset_ends", "max_context", "class_index")


@dataclass
class _Question:
    golds: list[str] | None
    """The right answers, or None if the batches have none, as for a test set."""
    null_score: float = math.inf
    texts: dict[str, float] = field(default_factory=dict)


class QAScorer:
    """Decodes and scores answers. Windows may come in any order, more than once, and on any rank.

        scorer = ld.QAScorer()
        for batch in stream.build(ld.QA(tokenizer, evaluation=True)).batches(32, epochs=1, tail="uneven"):
            output = model(**scorer.inputs(batch))
            scorer.add(batch, output.start_logits, output.end_logits)
        print(scorer.gather().scores())

    Args:
        n_best: Starts and ends tried in each window, and answers kept for each question.
        max_answer: The longest answer, in tokens.
        max_context: Whether an answer must start in the window that gives its first token the most context.
        id: With `context` and `answers`, the column names that the task was given.
    """

    def __init__(
        self,
        *,
        n_best: int = 20,
        max_answer: int = 30,
        max_context: bool = True,
        id: str = "id",
        context: str = "context",
        answers: str = "answers",
    ) -> None:
        self._n_best, self._max_answer = whole_number("n_best", n_best), whole_number("max_answer", max_answer)
        self._max_context = max_context
        self._columns = id, context, answers
        self._questions: dict[str, _Question] = {}

    @staticmethod
    def inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the part of a batch that the model takes."""
        return {name: batch[name] for name in _MODEL_INPUTS if name in batch}

    def add(self, batch: Mapping[str, Any], start_logits: Any, end_logits: Any, *, null_scores: Any = None) -> None:
        """Record a batch. `null_scores`, one for each window, replaces the summed logits of its class token."""
        id, context, answers = self._columns
        if missing := [name for name in (id, context, *_WINDOW_KEYS) if name not in batch]:
            raise LazyDataError(f"the batch has no {missing}; build it with ld.QA(..., evaluation=True)")
        begins, stops, is_max, classes = (_array(batch[name], torch.int64) for name in _WINDOW_KEYS)
        starts, ends = _array(start_logits, torch.float64), _array(end_logits, torch.float64)
        if not starts.shape == ends.shape == begins.shape:
            raise LazyDataError(f"the logits have shapes {starts.shape} and {ends.shape}, not {begins.shape}")
        if np.isnan(starts).any() or np.isnan(ends).any():
            raise LazyDataError("the logits hold NaN, so no answer can be ranked; check the model")
        rows = np.arange(len(starts))
        nulls = (starts + ends)[rows, classes] if null_scores is None else _array(null_scores, torch.float64)
        ids = batch[id].tolist() if isinstance(batch[id], torch.Tensor) else batch[id]
        for row in rows:
            may_start = (is_max[row] != 0) | (not self._max_context)
            texts: dict[str, float] = {}
            for score, first, last in best_spans(
                starts[row], ends[row], begins[row] >= 0, may_start, n_best=self._n_best, max_tokens=self._max_answer
            ):
                if text := batch[context][row][begins[row, first] : stops[row, last]].strip():
                    texts.setdefault(text, score)
            golds = list(_answer_texts(batch[answers][row]) or ()) if answers in batch else None
            self._absorb(str(ids[row]), _Question(golds, float(nulls[row]), texts))

    def gather(self, group: Any = None) -> "QAScorer":
        """Take in what all ranks (of `group`) have recorded. Every rank must call this; alone, it does nothing."""
        recorded = json.dumps({id: asdict(question) for id, question in self._questions.items()})
        for text in Ranks(group=group).gather(recorded):
            for id, fields in json.loads(text).items():
                self._absorb(id, _Question(**fields))
        return self

    def n_best(self) -> dict[str, list[dict[str, Any]]]:
        """Return each question's distinct answers, best first: `text`, `score` and `probability` among them."""
        ranked = {}
        for id, question in self._questions.items():
            scores = torch.tensor(list(question.texts.values()), dtype=torch.float64)
            rows = zip(question.texts, scores.tolist(), scores.softmax(0).tolist(), strict=True)
            ranked[id] = [{"text": text, "score": score, "probability": share} for text, score, share in rows]
        return ranked

    def predictions(self, *, null_threshold: float | None = None) -> dict[str, str]:
        """Return the best answer to each question. It is "" if the null score beats it by more than `null_threshold`.

        The default threshold is 0 if any question is known to have no answer. Otherwise every question is answered.
        """
        answers, null_threshold = {}, self._threshold(null_threshold)
        for id, question in self._questions.items():
            text, score = next(iter(question.texts.items()), ("", -math.inf))
            abstains = null_threshold is not None and question.null_score - score > null_threshold
            answers[id] = "" if abstains else text
        return answers

    def scores(self, *, null_threshold: float | None = None) -> dict[str, float]:
        """Return the official `exact_match` and `f1`, in percent, and the `total` of questions.

        They are those of `predictions` with the same threshold. The rules are those of v2.0 if a threshold is given or
        any question has no answer, and otherwise those of v1.1.
        """
        if not self._questions:
            raise LazyDataError("there is nothing to score; call add for each batch first")
        golds = {id: question.golds for id, question in self._questions.items() if question.golds is not None}
        if len(golds) < len(self._questions):
            raise LazyDataError(
                f"the batches have no {self._columns[2]!r} to score against; give the scorer the task's answers=, "
                "or call predictions()"
            )
        null_threshold = self._threshold(null_threshold)
        return squad_scores(self.predictions(null_threshold=null_threshold), golds, v2=null_threshold is not None)

    def _threshold(self, null_threshold: float | None) -> float | None:
        has_unanswerable = any(question.golds == [] for question in self._questions.values())
        return 0.0 if null_threshold is None and has_unanswerable else null_threshold

    def _absorb(self, id: str, part: _Question) -> None:
        """Merge what one window or rank found for a question into the best answers so far."""
        question = self._questions.setdefault(id, _Question(part.golds))
        if question.golds != part.golds:
            raise LazyDataError(f"two questions with different answers have the id {id!r}; give each its own")
        question.null_score = min(question.null_score, part.null_score)
        texts: dict[str, float] = {}
        for text, score in sorted([*question.texts.items(), *part.texts.items()], key=lambda pair: (-pair[1], pair[0])):
            if len(texts) < self._n_best:
                texts.setdefault(text, score)
        question.texts = texts


def _array(values: Any, dtype: Any) -> np.ndarray:
    return torch.as_tensor(values).detach().cpu().to(dtype).numpy()


def _answer_texts(answers: Any) -> list[str] | None:
    """Return the texts of `answers`, which is an object of lists, a list of objects or a single object."""
    if isinstance(answers, list):
        return [answer["text"] for answer in answers]
    texts = (answers or {}).get("text")
    return [texts] if isinstance(texts, str) else texts
