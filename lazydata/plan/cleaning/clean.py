"""The stage that drops texts, and lines of them, by the rules of a preset."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.buffers import list_lengths, number_array, numpy_values
from lazydata.base.errors import RowError
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage
from lazydata.order.stages.transform import Made
from lazydata.plan.cleaning.step import TextStep
from lazydata.text.cleaning.boilerplate import REMOVED_LINES
from lazydata.text.cleaning.rules import Rules

# A source is in another language if few of its first texts of prose read as the right one.
_PROSE_BYTES, _FEWEST_TEXTS, _ENOUGH_TEXTS, _FITTING_SHARE = 400, 10, 200, 0.1


@dataclass(frozen=True)
class Clean(TextStep):
    rules: Rules
    checks_language: bool = True

    name = "clean"

    def describe(self) -> Settings:
        return {"text": self.text, "preset": self.rules.preset, "language": self.rules.language, **self.rules.settings}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage:
        own = dict(settings)
        text, preset, language = (own.pop(name) for name in ("text", "preset", "language"))
        return cls(inputs[""], text, Rules(preset, language, own), checks_language=False)

    def edits(self) -> Any:
        return self.rules.line_rules and [self.text, *self.rules.line_rules]

    def prepare(self) -> None:
        self.rules.judge(pa.array(["a"], pa.large_string()))

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        texts = self.texts(rows)
        if self.checks_language:
            self._check_language(texts, rows, lane)
        edited, faults, measures = self.rules.judge(texts)
        if texts.null_count:
            lane.counts["dropped.null_rows"] += texts.null_count
            faults[numpy_values(texts.is_null().cast(pa.uint8())) > 0] = len(self.rules.thresholds)
        for name, count in zip(self.rules.thresholds, np.bincount(faults + 1)[1:].tolist(), strict=False):
            lane.counts[f"dropped.{name}_rows"] += count
        parents, data = np.flatnonzero(faults < 0), rows.data
        if self.rules.line_rules:
            lane.counts["dropped.boilerplate_lines"] += int(measures[REMOVED_LINES][parents].sum())
            data = self.with_texts(data, edited)
        return Made(data if len(parents) == len(rows) else data.take(number_array(parents)), parents)

    def _check_language(self, texts: pa.Array, rows: Chunk, lane: Lane) -> None:
        """Refuse a source whose first texts are in another language. The rules would drop nearly all of it."""
        seen: Counter[tuple[str, int]] = lane.runtime.computed.load((id(self), lane.path), Counter)
        sources, is_long = rows.sources, list_lengths(texts) >= _PROSE_BYTES
        for source in np.unique(sources).tolist():
            if seen["prose", source] >= _ENOUGH_TEXTS:
                continue
            places = np.flatnonzero((sources == source) & is_long)
            sample = texts.take(number_array(places[:: len(places) // _ENOUGH_TEXTS + 1]))
            prose, fitting = self.rules.count_in_language(pc.utf8_slice_codeunits(sample, 0, 1000))
            seen.update({("prose", source): prose, ("fitting", source): fitting})
            prose, fitting = seen["prose", source], seen["fitting", source]
            if prose >= _FEWEST_TEXTS and fitting < _FITTING_SHARE * prose:
                raise RowError(
                    f"only {fitting} of the first {prose} texts of prose have the stop words of the language "
                    f"{self.rules.language!r}, so .clean would drop nearly all. Pass the language= that they are in, "
                    "or check_language=False if you mean to drop them",
                    int(np.argmax(sources == source)),
                )
