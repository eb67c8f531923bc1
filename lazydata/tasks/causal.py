"""Next-token prediction on packed documents."""

import copy
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array, number_array
from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.base.jit import kernel
from lazydata.base.rng import Keys
from lazydata.order.notes import NEXT, NEXT_IN_DOCUMENT, ids_to_note
from lazydata.order.versions import Order
from lazydata.tasks.joining import EndToEnd, Packed
from lazydata.tasks.layout import IDS, Layout
from lazydata.tasks.packing import PACK_GROUP, packed_sequences
from lazydata.tasks.parts.document_end import end_of_text
from lazydata.tasks.parts.middles import Middles
from lazydata.tasks.parts.token_columns import count_rows, holds_ids, ids_of, ids_to_read
from lazydata.tasks.seams import without_seams
from lazydata.tasks.task import text_column
from lazydata.tasks.tokenizing import TokenizingTask, column_name


class Causal(TokenizingTask):
    """Documents, each ended by one EOS, in sequences of `max_length` with no token lost or repeated.

    Batches have `input_ids`, `position_ids` and `labels`. Positions run on through a sequence, as attention does,
    unless `isolate` restarts both at each document. Labels equal the ids, since transformers shifts them, and are -100
    on padding.

    Args:
        text: The column, which holds strings or lists of ids.
        bos: Whether each document begins with BOS. "auto" gives it one if the tokenizer itself would.
        eos: The token, or id, that ends a document. By default it is the tokenizer's end-of-text token.
        isolate: Whether `model(**batch)` keeps documents from attending to each other. This adds keys to a batch.
        packing: "cut" lays documents end to end and cuts anywhere. "best_fit" cuts only those that are too long, and
            pads what is left of each sequence.
        shift: Whether each label is the next token, for a loop that computes the loss itself.
        fim: The share of documents that are cut in three, and given as prefix, suffix and middle.
        fim_tokens: The tokens before those three parts, if the tokenizer spells them in an unusual way.
    """

    _name = "causal"

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int = 1024,
        text: str = "text",
        bos: bool | Literal["auto"] = "auto",
        eos: str | int | None = None,
        isolate: bool = False,
        packing: str = "cut",
        shift: bool = False,
        fim: float = 0.0,
        fim_tokens: list[str | int] | None = None,
    ) -> None:
        self.columns = (column_name("text", text),)
        self._length = self._cuts_rows_at = whole_number("max_length", max_length, 2)
        if packing not in ("cut", "best_fit"):
            raise LazyDataError(f"packing={packing!r} is not known; pass 'cut' or 'best_fit'")
        self._is_best_fit = packing == "best_fit"
        if self._is_best_fit:
            self._joining = Packed(partial(packed_sequences, length=self._length), PACK_GROUP)
        else:
            self._joining = EndToEnd(self._length, looks_ahead=switch("shift", shift))
        super().__init__(tokenizer)
        vocabulary = self._vocabulary
        end = vocabulary.end_id() if eos is None else vocabulary.id_of("eos", eos)
        text_end = end_of_text(self._encoder.tokenizer, end) if eos is None else end
        self._end, self._ends_turns = (end, True) if text_end is None else (text_end, False)
        self._read_running_text(self._end)
        wants_bos = vocabulary.adds_bos if bos == "auto" else switch("bos", bos)
        self._start = vocabulary.bos_id if wants_bos else None
        if bos is True and self._start is None:
            raise LazyDataError("the tokenizer has no BOS token; add one to it, or leave bos= out")
        self._middles = Middles.checked(fim, fim_tokens, self._encoder, vocabulary)
        self.layout = Layout(
            pad_id=vocabulary.filler_id,
            length=self._length,
            attention_mask=False,
            labels=True,
            isolate=switch("isolate", isolate),
            running_positions=not isolate,
            shifted=switch("shift", shift),
        )
        values_and_defaults = {
            "bos": (bos, "auto"),
            "eos": (eos, None),
            "isolate": (isolate, False),
            "packing": (packing, "cut"),
            "shift": (shift, False),
            "fim": (float(fim), 0),
            "fim_tokens": (fim_tokens and list(fim_tokens), None),
        }
        self._options = {"max_length": self._length, "text": text}
        self._options |= {name: value for name, (value, default) in values_and_defaults.items() if value != default}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"eos": self._end}

    def prepare(self) -> None:
        super().prepare()
        if self._middles:
            self._middles.prepare()

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        rows, begins, ends = without_seams(rows, self.columns[0])
        if self._middles:
            is_chosen = self._middles.chosen(keys)
            ids, bounds = self._with_middles(self._middles, rows, keys, is_chosen)
            begins, ends = begins | is_chosen, ends | is_chosen  # A piece of running text becomes a document.
        else:
            ids, bounds = ids_to_read(rows, self.columns[0], self._encoder, self._vocabulary.size)
        filled = count_rows(rows, self.columns[0], bounds, counts)
        documents = np.empty(len(ids) + 2 * len(filled), self._vocabulary.id_type)
        starts = np.where(begins, -1 if self._start is None else self._start, -1)
        bounds = _write_documents(ids, bounds, filled, starts, np.where(ends, self._end, -1), documents)
        if self._is_best_fit:
            return self._in_sequences(documents[: bounds[-1]], bounds, filled)
        return pa.record_batch({IDS: list_array(documents[: bounds[-1]], bounds)}), filled

    def _with_middles(
        self, middles: Middles, rows: pa.RecordBatch, keys: Keys, is_chosen: NDArray[np.bool_]
    ) -> tuple[np.ndarray, Offsets]:
        name, ends = self.columns[0], (self._start, self._end)
        if holds_ids(rows[name]):
            return middles.of_ids(*ids_of(rows, name, self._encoder, self._vocabulary.size), keys, is_chosen, *ends)
        return middles.of_texts(text_column(rows, name), keys, is_chosen, *ends)

    def _in_sequences(
        self, ids: np.ndarray, bounds: Offsets, parents: NDArray[np.int64]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        """Return documents as instances, of which one that is longer than a sequence becomes several."""
        pieces = -(-np.diff(bounds) // self._length)
        within = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        edges = np.append(np.repeat(bounds[:-1], pieces) + within * self._length, bounds[-1])
        columns = {IDS: list_array(ids, edges)}
        if self.layout.shifted:
            goes_on = edges[1:] < np.repeat(bounds[1:], pieces)
            columns[NEXT] = columns[NEXT_IN_DOCUMENT] = number_array(ids_to_note(ids, edges[1:], goes_on))
        return pa.record_batch(columns), np.repeat(parents, pieces)

    def _division(self) -> dict[str, Any]:
        division = super()._division()
        if not self._is_best_fit:  # Documents are built whole, and only cut as they are joined.
            division.pop("max_length", None)
        return division

    def _resumed(self, stored: Mapping[str, Any]) -> "Causal":
        """Keep the EOS that earlier releases took: the tokenizer's, or the token that spells the number `eos`."""
        given = self._options.get("eos")
        earlier = self._vocabulary.end_id() if given is None else self._encoder.tokenizer.id_of(str(given))
        if earlier in (None, self._end) or stored.get("eos") != earlier or isinstance(given, int):
            return self
        with_eos = copy.copy(self)
        with_eos._end = stored["eos"]
        return with_eos

    def _in_order(self, order: Order) -> "Causal":
        if self._ends_turns and order.refuses_doubts:
            eos = self._encoder.tokenizer.decode([self._end])
            raise LazyDataError(
                f"this tokenizer's EOS, {eos!r}, ends a chat turn, and no end-of-text token is known for it; "
                f"give ld.Causal the token that ends a document as eos=, which may be eos={eos!r}"
            )
        if order.adds_bos or self._start is None or "bos" in self._options:
            return self
        without = copy.copy(self)
        without._start = None
        return without


@kernel
def _write_documents(
    ids: np.ndarray, bounds: Offsets, rows: Offsets, starts: Offsets, ends: Offsets, documents: np.ndarray
) -> Offsets:
    """Write the ids of `rows` to `documents`, and return their bounds there.

    A row gets its token of `starts` and of `ends`, unless that is -1 or the row has it already.
    """
    written, size = np.zeros(len(rows) + 1, np.int64), 0
    for number, row in enumerate(rows):
        text = ids[bounds[row] : bounds[row + 1]]
        if starts[row] >= 0 and text[0] != starts[row]:
            documents[size] = starts[row]
            size += 1
        room = documents[size:]
        for at in range(len(text)):
            room[at] = text[at]
        size += len(text)
        if ends[row] >= 0 and text[-1] != ends[row]:
            documents[size] = ends[row]
            size += 1
        written[number + 1] = size
    return written
