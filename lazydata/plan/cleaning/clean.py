"""The stage that drops texts, and lines of them, by the rules of a preset."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.buffers import list_lengths, number_array, numpy_values
from lazydata.base.errors import LazyDataError
from lazydata.order.chunk import Chunk, Cursor
from lazydata.order.lane import Lane
from lazydata.order.stage import Edit, Settings, Stage
from lazydata.order.stages.read import sources_of
from lazydata.order.stages.transform import Made
from lazydata.plan.build import unshuffled
from lazydata.plan.cleaning.step import TextStep
from lazydata.text.cleaning.boilerplate import REMOVED_LINES
from lazydata.text.cleaning.rules import Rules

# A source is in another language if few of its first texts of prose read as the right one.
_PROSE_BYTES, _FEWEST_TEXTS, _FITTING_SHARE = 200, 10, 0.1
_SAMPLE_ROWS, _MOST_SAMPLE_ROWS = 200, 5000  # For each source, and in all.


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

    def edit(self) -> Edit | None:
        return self.rules.line_rules and Edit(self.text, [*self.rules.line_rules], moves_tokens=True)

    def prepare(self) -> None:
        self.rules.judge(pa.array(["a"], pa.large_string()))

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        if self.checks_language:
            lane.runtime.computed.load((id(self), lane.path), partial(self._check_language, lane))
        yield from super().read(lane, cursor)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        texts = self.texts(rows)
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

    def _check_language(self, lane: Lane) -> bool:
        """Refuse a source whose first texts are in another language. The rules would drop nearly all of it.

        Those are the first of the whole source, so that every rank and every resume comes to the same result.
        """
        whole = lane.runtime.sample_lane(lane.path).asking(columns=(self.text,), share=lane.demand.share)
        count = _SAMPLE_ROWS * len(sources_of(self))
        if (rows := unshuffled(self.input).open(whole, None).take(min(count, _MOST_SAMPLE_ROWS))) is None:
            return True
        with lane.runtime.blaming(rows, ".clean"):
            texts = self.texts(rows)
        is_long = list_lengths(texts) >= _PROSE_BYTES
        for source in np.unique(rows.sources).tolist():
            sample = texts.take(number_array(np.flatnonzero((rows.sources == source) & is_long)))
            prose, fitting = self.rules.count_in_language(pc.utf8_slice_codeunits(sample, 0, 1000))
            if prose >= _FEWEST_TEXTS and fitting < _FITTING_SHARE * prose:
                raise LazyDataError(
                    f"source '{lane.runtime.label(list(lane.runtime.sources)[source])}': only {fitting} of the first "
                    f"{prose} texts of prose have the stop words of the language {self.rules.language!r}, so .clean "
                    "would drop nearly all. Pass the language= that they are in, or check_language=False to drop them"
                )
        return True
