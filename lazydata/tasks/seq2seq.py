"""Pairs of an input and a target for encoder-decoder models, alone or several to a row."""

import copy
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, list_lengths, ragged
from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.base.rng import Keys
from lazydata.order.versions import Order
from lazydata.tasks.joining import Packed
from lazydata.tasks.layout import IDS, Layout, Padding, padded_length
from lazydata.tasks.masking import IGNORED
from lazydata.tasks.packing import PACK_GROUP, plan_rows
from lazydata.tasks.parts.token_columns import ids_of
from lazydata.tasks.tokenizing import TokenizingTask, column_name


class _Side(NamedTuple):
    """The names of the inputs or the targets in rows, instances and counts."""

    column: str
    key: str
    stack: str
    noun: str
    limit: int
    opening: tuple[int, ...] = ()
    """What the tokenizer puts before a text, such as BART's `<s>` or the code of a language."""
    closing: tuple[int, ...] = ()
    """What the tokenizer puts after the EOS."""


class Seq2Seq(TokenizingTask):
    """An input and a target, each cut on the right to its limit and ended by its only EOS.

    Whatever else the tokenizer puts around an input or a target, such as BART's `<s>`, is added too.

    Batches have `input_ids`, `attention_mask` and `labels`. The columns `inputs` and `targets` hold strings or lists of
    ids. A row is dropped if either is null or both are empty.

    With `pack=True` examples share rows, and `{encoder,decoder}_segment_ids` (from 1; 0 on padding) and
    `{encoder,decoder}_positions` (from 0 in each example) tell them apart. The model must be made to respect them:
    see `ld.accept_packed`.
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
        self._sides: tuple[_Side, ...] = (
            _Side(inputs, IDS, "encoder", "input", whole_number("max_input", max_input, 2)),
            _Side(targets, "labels", "decoder", "target", whole_number("max_target", max_target, 2)),
        )
        switch("pack", pack)
        super().__init__(tokenizer)
        vocabulary = self._vocabulary
        self._end = vocabulary.end_id()
        self._sides = (self._side_with_frame(self._sides[0]), self._side_with_frame(self._sides[1]))
        input_length, target_length = (padded_length(padding, side.limit) for side in self._sides)
        others = [Padding(column="labels", value=IGNORED, length=target_length)]
        if pack:
            self._joining = Packed(partial(_packed_examples, sides=self._sides), PACK_GROUP)
            for stack, length in (("encoder", input_length), ("decoder", target_length)):
                others += [Padding(column=f"{stack}_{name}", length=length) for name in ("segment_ids", "positions")]
        self.layout = Layout(pad_id=vocabulary.filler_id, length=input_length, others=tuple(others))
        self._options = {"pack": pack, "padding": padding, "eos": self._end}
        for side in self._sides:
            self._options |= {f"{side.noun}s": side.column, f"max_{side.noun}": side.limit}

    def _side_with_frame(self, side: _Side) -> _Side:
        """Return the side with the tokens that the tokenizer puts around it, besides EOS."""
        vocabulary, tokenizer = self._vocabulary, self._encoder.tokenizer
        before, after = vocabulary.single.ids
        if after[:1] != (self._end,) and (after or not vocabulary.adds_bos):
            return side
        has_language = {*before, *after} - {self._end, vocabulary.bos_id, vocabulary.cls_id}
        if has_language and side.noun == "target" and hasattr(tokenizer.wrapper, "tgt_lang"):
            if tokenizer.wrapper.tgt_lang is None:
                return side._replace(opening=(vocabulary.unknown_id,))  # Refused where a run would use it.
            frame = tuple(copy.deepcopy(tokenizer.wrapper)(text_target="")["input_ids"])
            before, after = frame[: frame.index(self._end)], frame[frame.index(self._end) :]
        return side._replace(opening=before, closing=after[1:])

    def _in_order(self, order: Order) -> "Seq2Seq":
        if order.accounts_for_rows:
            return self
        earlier = copy.copy(self)
        earlier._sides = tuple(side._replace(opening=(), closing=()) for side in self._sides)
        return earlier

    def prepare(self) -> None:
        super().prepare()
        if self._options["pack"]:
            plan_rows(np.ones(1, np.int64), np.ones(1, np.int64), 1, 1)

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        for side in self._sides:
            if len(rows) > rows.column(side.column).null_count:
                self._check_frame(side)
        names = self.columns[:2]  # A subclass may read more.
        tokens = [ids_of(rows, name, self._encoder, self._vocabulary.size) for name in names]
        null = np.any([rows.column(name).is_null().to_numpy(zero_copy_only=False) for name in names], axis=0)
        blank = ~null & np.all([np.diff(bounds) == 0 for _, bounds in tokens], axis=0)
        counts.update({"dropped.null_rows": int(null.sum()), "dropped.blank_rows": int(blank.sum())})
        kept = np.flatnonzero(~null & ~blank)
        columns = {
            side.key: self._side_column(side, ids, bounds, kept, counts)
            for side, (ids, bounds) in zip(self._sides, tokens, strict=True)
        }
        return pa.record_batch(columns), kept

    def _check_frame(self, side: _Side) -> None:
        """Refuse a side whose language is unknown, or whose limit leaves no room inside its frame."""
        if self._vocabulary.unknown_id in (*side.opening, *side.closing):
            raise LazyDataError(
                f"the tokenizer marks each {side.noun} with its language, but knows none for it; "
                "load it with src_lang= and tgt_lang=, and pass it as an object"
            )
        whole_number(f"max_{side.noun}", side.limit, 2 + len(side.opening) + len(side.closing))

    def _side_column(
        self, side: _Side, ids: NDArray[np.int32], bounds: Offsets, kept: NDArray[np.int64], counts: Counter[str]
    ) -> pa.Array:
        """Return the ids of the rows `kept`: cleared of every EOS, cut, given one EOS at the end, and framed."""
        if side.opening or side.closing:
            ids, bounds = _without_frame(ids, bounds, side)
        ends = np.flatnonzero(ids == self._end)
        owners = bounds.searchsorted(ends, "right") - 1
        is_extra = (ends + 1 != bounds[owners + 1]) & np.isin(owners, kept)
        # The spare last id is what the last row's EOS overwrites.
        ids = np.append(np.delete(ids, ends), np.int32(0)).astype(self._vocabulary.id_type)
        bounds = bounds - ends.searchsorted(bounds)
        whole = np.diff(bounds)[kept]
        lengths = np.minimum(whole + 1, max(1, side.limit - len(side.opening) - len(side.closing)))
        offsets = np.append(0, np.cumsum(lengths))
        ended = ids[np.arange(offsets[-1]) + np.repeat(bounds[kept] - offsets[:-1], lengths)]
        ended[offsets[1:] - 1] = self._end
        counts["tokens"] += int(whole.sum())
        counts["dropped.extra_eos_tokens"] += int(is_extra.sum())
        counts[f"dropped.long_{side.noun}_tokens"] += int((whole + 1 - lengths).sum())
        if added := (*side.closing, *side.opening):
            # Of tokens that are inserted at one place, a row's closing ones come before the next row's opening ones.
            places = np.append(np.repeat(offsets[1:], len(side.closing)), np.repeat(offsets[:-1], len(side.opening)))
            ended = np.insert(ended, places, side.closing * len(kept) + side.opening * len(kept))
            offsets = offsets + len(added) * np.arange(len(offsets))
        return list_array(ended, offsets)


def _packed_examples(instances: pa.RecordBatch, sides: tuple[_Side, ...]) -> tuple[pa.RecordBatch, Offsets, Offsets]:
    """Pack a group of examples as a `Packer` does, and add the segment ids and positions of both sides."""
    inputs, targets = (list_lengths(instances.column(side.key)) for side in sides)
    order, bounds = plan_rows(inputs, targets, *(side.limit for side in sides))
    segments = np.arange(1, len(order) + 1) - np.repeat(bounds[:-1], np.diff(bounds))
    columns: dict[str, pa.Array] = {}
    for side in sides:
        ids, offsets = ragged(instances.column(side.key).take(order))
        lengths, narrow = np.diff(offsets), np.min_scalar_type(side.limit)
        flat = {
            side.key: ids,
            f"{side.stack}_segment_ids": np.repeat(segments.astype(narrow), lengths),
            f"{side.stack}_positions": (np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)).astype(narrow),
        }
        columns |= {name: list_array(values, offsets[bounds]) for name, values in flat.items()}
    return pa.record_batch(columns), order, bounds


def _without_frame(ids: NDArray[np.int32], bounds: Offsets, side: _Side) -> tuple[NDArray[np.int32], Offsets]:
    """Remove the side's opening and closing tokens from the rows that came with them, so that none has them twice."""
    present = []
    for tokens, firsts in (side.opening, bounds[:-1]), (side.closing, bounds[1:] - len(side.closing)):
        places = firsts[np.diff(bounds) >= len(tokens), None] + np.arange(len(tokens))
        present.append(places[(ids[places] == tokens).all(axis=1)].ravel())
    removed = np.union1d(*present)
    return np.delete(ids, removed), bounds - removed.searchsorted(bounds)
