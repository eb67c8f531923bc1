"""Pairs of an input and a target for encoder-decoder models, alone or several to a row."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import Offsets, list_array, list_lengths, ragged
from lazydata.errors import switch, whole_number
from lazydata.rng import Keys
from lazydata.tasks.layout import IDS, Layout, Padding, padded_length
from lazydata.tasks.masking import IGNORED
from lazydata.tasks.packing import PACK_GROUP, plan_rows
from lazydata.tasks.token_columns import ids_of
from lazydata.tasks.tokenizing import TokenizingTask, column_name


class _Side(NamedTuple):
    """The names of the inputs or the targets in rows, instances and counts."""

    column: str
    key: str
    stack: str
    noun: str
    limit: int


class Seq2Seq(TokenizingTask):
    """An input and a target, each cut on the right to its limit and ended by its only EOS.

    Batches have `input_ids`, `attention_mask` and `labels`. The columns `inputs` and `targets` hold strings or lists of
    ids. A row is dropped if either is null or both are empty.

    With `pack=True` examples share rows, and `{encoder,decoder}_segment_ids` (from 1; 0 on padding) and
    `{encoder,decoder}_positions` (from 0 in each example) tell them apart. The model must be made to respect them:
    see `lazydata.integrations.t5.accept_packed`.
    """

    _name = "seq2seq"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_input: int = 1024,
        max_target: int = 256,
        pack: bool = False,
        inputs: str = "inputs",
        targets: str = "targets",
        padding: str = "max_length",
    ) -> None:
        self.columns = (column_name("inputs", inputs), column_name("targets", targets))
        self._sides = (
            _Side(inputs, IDS, "encoder", "input", whole_number("max_input", max_input, 2)),
            _Side(targets, "labels", "decoder", "target", whole_number("max_target", max_target, 2)),
        )
        self._pack_group = PACK_GROUP if switch("pack", pack) else None
        super().__init__(tokenizer)
        vocabulary = self._vocabulary
        self._end = vocabulary.end_id()
        input_length, target_length = (padded_length(padding, side.limit) for side in self._sides)
        others = [Padding(column="labels", value=IGNORED, length=target_length)]
        if pack:
            for stack, length in (("encoder", input_length), ("decoder", target_length)):
                others += [Padding(column=f"{stack}_{name}", length=length) for name in ("segment_ids", "positions")]
        self.layout = Layout(pad_id=vocabulary.filler_id, length=input_length, others=tuple(others))
        self._options = {"pack": pack, "padding": padding, "eos": self._end}
        for side in self._sides:
            self._options |= {f"{side.noun}s": side.column, f"max_{side.noun}": side.limit}

    def prepare(self) -> None:
        super().prepare()
        if self._pack_group:
            plan_rows(np.ones(1, np.int64), np.ones(1, np.int64), 1, 1)

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        tokens = [ids_of(rows, name, self._encoder, self._vocabulary.size) for name in self.columns]
        null = np.any([rows.column(name).is_null().to_numpy(zero_copy_only=False) for name in self.columns], axis=0)
        blank = ~null & np.all([np.diff(bounds) == 0 for _, bounds in tokens], axis=0)
        counts.update({"dropped.null_rows": int(null.sum()), "dropped.blank_rows": int(blank.sum())})
        kept = np.flatnonzero(~null & ~blank)
        columns = {
            side.key: self._ended(side, ids, bounds, kept, counts)
            for side, (ids, bounds) in zip(self._sides, tokens, strict=True)
        }
        return pa.record_batch(columns), kept

    def _ended(
        self, side: _Side, ids: NDArray[np.int32], bounds: Offsets, kept: NDArray[np.int64], counts: Counter[str]
    ) -> pa.Array:
        """The rows `kept`, cleared of every EOS, cut, and given one at the end."""
        ends = np.flatnonzero(ids == self._end)
        owners = bounds.searchsorted(ends, "right") - 1
        is_extra = (ends + 1 != bounds[owners + 1]) & np.isin(owners, kept)
        # The spare last id is what the last row's EOS overwrites.
        ids = np.append(np.delete(ids, ends), np.int32(0)).astype(self._vocabulary.id_type)
        bounds = bounds - ends.searchsorted(bounds)
        whole = np.diff(bounds)[kept]
        lengths = np.minimum(whole + 1, side.limit)
        offsets = np.append(0, np.cumsum(lengths))
        ended = ids[np.arange(offsets[-1]) + np.repeat(bounds[kept] - offsets[:-1], lengths)]
        ended[offsets[1:] - 1] = self._end
        counts["tokens"] += int(whole.sum())
        counts["dropped.extra_eos_tokens"] += int(is_extra.sum())
        counts[f"dropped.long_{side.noun}_tokens"] += int((whole + 1 - lengths).sum())
        return list_array(ended, offsets)

    def _pack(self, instances: pa.RecordBatch) -> tuple[pa.RecordBatch, Offsets, Offsets]:
        inputs, targets = (list_lengths(instances.column(side.key)) for side in self._sides)
        order, bounds = plan_rows(inputs, targets, *(side.limit for side in self._sides))
        segments = np.arange(1, len(order) + 1) - np.repeat(bounds[:-1], np.diff(bounds))
        columns: dict[str, pa.Array] = {}
        for side in self._sides:
            ids, offsets = ragged(instances.column(side.key).take(order))
            lengths, narrow = np.diff(offsets), np.min_scalar_type(side.limit)
            flat = {
                side.key: ids,
                f"{side.stack}_segment_ids": np.repeat(segments.astype(narrow), lengths),
                f"{side.stack}_positions": (np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)).astype(narrow),
            }
            columns |= {name: list_array(values, offsets[bounds]) for name, values in flat.items()}
        return pa.record_batch(columns), order, bounds
