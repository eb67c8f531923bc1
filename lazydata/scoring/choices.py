"""Rank classification: of the rows that spell out an example's choices, the model picks the likeliest target."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lazydata.base.errors import LazyDataError
from lazydata.feed.ranks import Ranks
from lazydata.tasks.masking import IGNORED

_MODEL_INPUTS = ("input_ids", "attention_mask", "labels")


class _Choice(NamedTuple):
    score: float
    is_correct: bool
    weight: float
    checksum: int  # Of the tokens. It tells a row that came twice from another row with the same `idx`.


class RankScorer:
    """Scores one `*_score_eval` task. Rows may come in any order, more than once, and on any rank.

        scorer = ld.RankScorer()
        stream = rows.build(ld.Seq2Seq(tokenizer), keep=("idx", "is_correct", "weight"))
        for batch in stream.batches(32, epochs=1, tail="uneven"):
            scorer.add(batch, model(**scorer.inputs(batch)).logits)
        print(scorer.gather().scores())

    Args:
        per_token: Whether to rank by the mean log-likelihood of a target's tokens instead of their sum.
        idx: The column of (example, choice) pairs. Choices count from 0.
        is_correct: The column that marks the right choices.
        weight: The column of weights. With None, every example weighs 1.
    """

    def __init__(
        self,
        *,
        per_token: bool = False,
        idx: str = "idx",
        is_correct: str = "is_correct",
        weight: str | None = "weight",
    ) -> None:
        self._per_token = per_token
        self._columns = (idx, is_correct) if weight is None else (idx, is_correct, weight)
        self._examples: dict[int, dict[int, _Choice]] = {}

    @staticmethod
    def inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the part of a batch that the model takes."""
        return {name: batch[name] for name in _MODEL_INPUTS if name in batch}

    def add(self, batch: Mapping[str, Any], logits: Any) -> None:
        """Record a batch, given logits of shape (rows, target length, vocabulary)."""
        if "decoder_segment_ids" in batch:
            raise LazyDataError("a packed row keeps only its first example's columns; score with pack=False")
        if missing := [name for name in (*_MODEL_INPUTS, *self._columns) if name not in batch]:
            raise LazyDataError(f"the batch has no {missing}; use .build(ld.Seq2Seq(...), keep={self._columns})")
        ids, attended, labels = (torch.as_tensor(batch[name]).cpu() for name in _MODEL_INPUTS)
        scores = self._target_log_likelihoods(torch.as_tensor(logits).detach(), labels)
        pairs, marks, *weights = (_as_list(batch[name]) for name in self._columns)
        for row, (pair, mark) in enumerate(zip(pairs, marks, strict=True)):
            weight = weights[0][row] if weights else 1.0
            if not (isinstance(pair, list | tuple) and [type(number) for number in pair] == [int, int]):
                raise LazyDataError(f"{self._columns[0]}={pair!r} is not usable; give each row [example, choice]")
            if mark not in (0, 1) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise LazyDataError(
                    f"row {pair} is marked {mark!r} and weighs {weight!r}; "
                    "give it true or false, and a weight of at least 0"
                )
            tokens = torch.cat([ids[row][attended[row] != 0], labels[row][labels[row] != IGNORED]])
            checksum = zlib.crc32(tokens.numpy().tobytes())
            self._absorb(pair[0], pair[1], _Choice(scores[row], bool(mark), float(weight), checksum))

    def gather(self, group: Any = None) -> "RankScorer":
        """Take in what all ranks (of `group`) have recorded. Every rank must call this; alone, it does nothing."""
        recorded = [(example, *entry) for example, choices in self._examples.items() for entry in choices.items()]
        for text in Ranks(group=group).gather(json.dumps(recorded)):
            for example, choice, fields in json.loads(text):
                self._absorb(example, choice, _Choice(*fields))
        return self

    def log_likelihoods(self) -> dict[int, list[float]]:
        """Return, for each example, the score of each choice."""
        scores = {}
        for example, choices in sorted(self._examples.items()):
            if sorted(choices) != list(range(len(choices))):
                raise LazyDataError(
                    f"example {example} has only the choices {sorted(choices)}; "
                    "add every batch of an epoch, and call gather on every rank"
                )
            scores[example] = [choices[choice].score for choice in range(len(choices))]
        return scores

    def predictions(self) -> dict[int, int]:
        """Return the likeliest choice of each example; the first of those that tie."""
        return {example: scores.index(max(scores)) for example, scores in self.log_likelihoods().items()}

    def scores(self) -> dict[str, float]:
        """Return the `accuracy` in percent, with each pick counted by its weight, and the `total` of examples."""
        picks = [self._examples[example][choice] for example, choice in self.predictions().items()]
        if not (weight := sum(pick.weight for pick in picks)):
            raise LazyDataError("there is nothing to score; call add for each batch first, with weights above 0")
        return {"accuracy": 100 * sum(pick.weight for pick in picks if pick.is_correct) / weight, "total": len(picks)}

    def _target_log_likelihoods(self, logits: torch.Tensor, labels: torch.Tensor) -> list[float]:
        if logits.shape[:-1] != labels.shape or labels.max() >= logits.shape[-1]:
            raise LazyDataError(
                f"logits of shape {tuple(logits.shape)} do not fit labels of shape {tuple(labels.shape)} "
                f"with ids up to {int(labels.max())}; pass the model's logits for this batch"
            )
        real = labels != IGNORED
        losses = torch.zeros(labels.shape, dtype=torch.float64)
        losses[real] = (
            torch.nn.functional.cross_entropy(logits[real].float(), labels[real].to(logits.device), reduction="none")
            .cpu()
            .double()
        )
        if losses.isnan().any():
            raise LazyDataError("the logits hold NaN, so no choice can be ranked; check the model")
        return (-losses.sum(1) / (real.sum(1) if self._per_token else 1)).tolist()

    def _absorb(self, example: int, choice: int, new: _Choice) -> None:
        """Record one choice of an example, which may have been recorded before."""
        choices = self._examples.setdefault(example, {})
        known = choices.setdefault(choice, new)
        if known[1:] != new[1:]:
            raise LazyDataError(
                f"two different rows have {self._columns[0]}={[example, choice]}; use one scorer for each task"
            )
        choices[choice] = max(known, new)  # Rounding may differ between batches, and all ranks must agree.


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)
