"""What each rule of `.clean` and `.exclude` drops from a sample, so that a user can tune it."""

import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.inspection.report import CleaningStep, Example, RuleFigures
from lazydata.order.chunk import Chunk, stacked
from lazydata.order.lane import Runtime
from lazydata.order.stage import Stage
from lazydata.plan.build import shuffled
from lazydata.plan.cleaning.clean import Clean
from lazydata.plan.cleaning.exclude import Exclude
from lazydata.plan.one_epoch import one_epoch
from lazydata.text.cleaning.overlap import text_from_word

_SAMPLE_ROWS, _SAMPLE_BYTES, _WINDOW = 20_000, 32 << 20, 160
_BINS, _EXAMPLE_CHARACTERS, _EXAMPLES = 10, 200, 4  # The bins on each side of a threshold.


def cleaning_steps(plan: Stage, seconds: float) -> list[CleaningStep]:
    """Return the figures of each step, on a sample of the rows that reach it. All samples together take `seconds`."""
    steps = [(path, stage) for path, stage in plan.walk() if isinstance(stage, Clean | Exclude)]
    return [found for path, stage in steps if (found := _figures(path, stage, seconds / len(steps)))]


def _figures(path: str, step: Clean | Exclude, seconds: float) -> CleaningStep | None:
    with one_epoch(shuffled(_unchecked(step.input), _WINDOW), (step.text,)) as (runtime, chunks):
        sample, rows, size, deadline = list[Chunk](), 0, 0, None
        for chunk in chunks:
            sample.append(replace(chunk, data=pa.record_batch({step.text: step.texts(chunk)})))
            rows, size, deadline = (
                rows + len(chunk),
                size + sample[-1].data.nbytes,
                deadline or time.monotonic() + seconds,
            )
            if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES or time.monotonic() > deadline:
                break
        if not sample:
            return None
        data, origins = stacked(sample)
        examples = _Examples(runtime, data[step.text].fill_null(""), origins)
        rules = _rules_of(step, examples) if isinstance(step, Clean) else [_overlap_of(step, examples)]
    title = f"{step.rules.preset}, {step.rules.language}" if isinstance(step, Clean) else "the test set"
    return CleaningStep(step.name, title + (f", on '{path}'" if path else ""), rows, rules)


def _unchecked(stage: Stage) -> Stage:
    """Return the plan without its checks of the language, whose faults the rest of the inspection reports."""
    stage = stage.with_inputs({name: _unchecked(below) for name, below in stage.inputs().items()})
    return replace(stage, checks_language=False) if isinstance(stage, Clean) else stage


class _Examples:
    def __init__(self, runtime: Runtime, texts: pa.Array, origins: NDArray[np.uint64]) -> None:
        self._runtime, self.texts, self._origins = runtime, texts, origins

    def at(self, row: int, value: float | None, text: str | None = None) -> Example:
        text = self.texts[row].as_py() if text is None else text
        shown = text[:_EXAMPLE_CHARACTERS] + "…" * (len(text) > _EXAMPLE_CHARACTERS)
        return Example(self._runtime.locate(self._origins[row]), value, shown)


def _rules_of(step: Clean, examples: _Examples) -> list[RuleFigures]:
    rules = step.rules
    _, faults, measures = rules.judge(examples.texts, in_full=True)
    failing = {name: rules.fails(name, measures) for name in rules.thresholds}
    failures, found = sum(failing.values()), []
    for number, (name, limit) in enumerate(rules.thresholds.items()):
        values, is_alone = measures[name[4:]], failing[name] & (failures == 1)
        # The rows that only this rule drops are those that its threshold decides about.
        rows = np.flatnonzero(is_alone if is_alone.any() else failing[name])
        rows = rows[np.argsort(np.abs(values[rows] - limit), kind="stable")]
        nearest_and_typical = rows[:: max(len(rows) // 2, 1)][:2].tolist()
        shown = [examples.at(row, values.item(row)) for row in nearest_and_typical]
        counts = int((faults == number).sum()), int(failing[name].sum()), int(is_alone.sum())
        found.append(RuleFigures(name, limit, *counts, *_histogram(name, values, limit), shown))
    return found


def _histogram(name: str, values: NDArray[np.float64], limit: float) -> tuple[float, list[int]]:
    """Return the width of a bin, and the rows in each bin around the threshold. The outer two take all beyond."""
    is_share = name.endswith(("_lines", "letter_words"))
    width = (min(limit, 1 - limit) if is_share and 0 < limit < 1 else limit) / _BINS or 1.0
    steps = (values - limit) / width
    places = np.floor(steps) if name.startswith("min_") else np.ceil(steps) - 1  # A value at the threshold passes.
    return width, np.bincount(places.clip(-_BINS, _BINS - 1).astype(int) + _BINS, minlength=2 * _BINS).tolist()


def _overlap_of(step: Exclude, examples: _Examples) -> RuleFigures:
    words = step.test_set.index.matches(examples.texts)
    rows = np.flatnonzero(words >= 0).tolist()
    shown = [
        examples.at(row, None, text_from_word(examples.texts[row].as_py(), words[row])) for row in rows[:_EXAMPLES]
    ]
    return RuleFigures("words", step.test_set.words, len(rows), len(rows), len(rows), 0, [], shown)
