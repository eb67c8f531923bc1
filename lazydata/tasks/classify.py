"""Classification of a text, or of a pair of texts."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, number_array
from lazydata.base.errors import RowError, switch, whole_number
from lazydata.base.rng import Keys
from lazydata.base.values.column_facts import ClassNames, FactNumbers, rows_by_facts
from lazydata.order.versions import Order
from lazydata.tasks.layout import Layout, padded_length
from lazydata.tasks.parts.framing import frame, pair_template, takes_types
from lazydata.tasks.parts.labels import Classes, name_of
from lazydata.tasks.task import text_column
from lazydata.tasks.tokenizing import TokenizingTask, column_name


class Classify(TokenizingTask):
    """One instance for each row, with the ids of `tokenizer(text, pair, truncation=True)`.

    Batches have `input_ids`, `attention_mask`, `token_type_ids` if the tokenizer gives them to its model, and `labels`.

    Args:
        labels: The classes. A row's label becomes its place in this list. A number that the row's file has a name for,
            as `datasets` writes them, stands for that name. Where no class is a number, any other is that place.
        text, pair, label: The columns. With `label=None`, as for predicting, batches have no `labels`.
        padding: "longest" or "max_length".
    """

    _name = "classify"

    def __init__(
        self,
        tokenizer: Any,
        *,
        labels: Sequence[str | int],
        text: str = "text",
        pair: str | None = None,
        label: str | None = "label",
        max_length: int = 512,
        padding: str = "longest",
        token_type_ids: bool | None = None,
    ) -> None:
        self._classes = Classes(labels)
        self._texts = (column_name("text", text), *(() if pair is None else [column_name("pair", pair)]))
        self.columns = (*self._texts, *(() if label is None else [column_name("label", label)]))
        super().__init__(tokenizer)
        self._template = self._vocabulary.single if pair is None else pair_template(self._vocabulary)
        max_length = whole_number("max_length", max_length, self._template.size + len(self._texts))
        if token_type_ids is None:
            token_type_ids = takes_types(self._encoder.tokenizer.settings, pair_template(self._vocabulary))
        self.layout = Layout(
            pad_id=self._vocabulary.filler_id,
            length=padded_length(padding, max_length),
            token_type_ids=switch("token_type_ids", token_type_ids),
        )
        self._options = {
            "labels": self._classes.names,
            "text": text,
            "pair": pair,
            "label": label,
            "max_length": max_length,
        }
        self._options["cuts_start"] = (self._encoder.tokenizer.settings or {}).get("truncation_side") == "left"

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        texts = [text_column(rows, name) for name in self._texts]
        tokens = [self._encoder.tokenize(column) for column in texts]
        lengths = np.array([np.diff(text_tokens.bounds) for text_tokens in tokens])
        is_null = np.any([column.is_null().to_numpy(zero_copy_only=False) for column in texts], axis=0)
        parents = np.flatnonzero(~is_null & (lengths.sum(axis=0) + self._template.size > 0))
        taken = _kept_lengths(lengths[:, parents], self._options["max_length"] - self._template.size)
        counts.update({"tokens": int(lengths.sum()), "dropped.null_rows": int(is_null.sum())})
        counts["dropped.blank_rows"] += len(rows) - len(parents) - int(is_null.sum())
        counts["dropped.long_row_tokens"] += int((lengths[:, parents] - taken).sum())
        counts["dropped.end_of_long_rows"] += int((lengths[:, parents] > taken).any(axis=0).sum())
        starts = np.array([text_tokens.bounds[parents] for text_tokens in tokens])
        starts[1:] += len(tokens[0].ids)
        starts += (lengths[:, parents] - taken) * self._options["cuts_start"]
        spans = np.stack([starts, starts + taken]).T.reshape(len(parents), 2 * len(tokens))
        ids = np.concatenate([text_tokens.ids for text_tokens in tokens])
        columns = frame(self._template, ids, np.zeros(len(ids), np.uint8), spans, self._vocabulary.id_type)
        if (label := self._options["label"]) is not None:
            columns["labels"] = number_array(self._places(rows[label], parents))
        return pa.record_batch(columns), parents

    def _has_equal_epochs(self) -> bool:
        return True

    def _in_order(self, order: Order) -> "Classify":
        if order.accounts_for_rows:
            return self
        earlier = copy.copy(self)
        earlier._classes = self._classes.of_earlier_orders()
        return earlier

    def _with_facts(self, rows: pa.RecordBatch, facts: FactNumbers, order: Order) -> pa.RecordBatch:
        """Put the name of its class in place of each label that is a number with a name in its file."""
        label, classes = self._options["label"], self._in_order(order)._classes
        named = [
            (stored, indices.tolist())
            for by_column, indices in rows_by_facts(facts)
            if isinstance(stored := by_column.get(label), ClassNames)
        ]
        if not named:
            return rows
        values = rows[label].to_pylist()
        for stored, indices in named:
            for row in indices:
                values[row] = classes.name_for(values[row], stored, row)
        spelled = pa.array([None if value is None else name_of(value) for value in values], pa.large_string())
        return rows.set_column(rows.schema.get_field_index(label), label, spelled)

    def _places(self, labels: pa.Array, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the place of the label of each of `rows`. Each distinct label is looked up once."""
        values, places = labels.to_pylist(), {}
        spellings = values if set(map(type, values)) <= {int, str} else list(map(repr, values))  # A list is no key.
        for row in rows.tolist():
            if spellings[row] not in places:
                places[spellings[row]] = self._place(values[row], row)
        return np.array([places[spellings[row]] for row in rows.tolist()], np.int64)

    def _place(self, value: Any, row: int) -> int:
        """Return the place of a row's label among the classes, or refuse the row."""
        if value is None or (place := self._classes.place_of(value)) is None:
            raise RowError(
                f"the label {value!r:.80} is not one of {self._options['labels']!r:.300}; add it to labels=, or "
                "filter the row out",
                row,
            )
        return place


def _kept_lengths(lengths: Offsets, room: int) -> Offsets:
    """Return how many tokens of each text are kept.

    Of a pair the longer text is cut first, and it gets the odd token if both are cut.
    """
    if len(lengths) == 1:
        return np.minimum(lengths, room)
    shorter = np.minimum(lengths.min(axis=0), room // 2)
    longer = np.minimum(lengths.max(axis=0), room - shorter)
    return np.where(lengths[0] > lengths[1], [longer, shorter], [shorter, longer])
