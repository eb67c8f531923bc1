"""From ragged, narrow instances to a padded, masked int64 batch."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from lazydata.base.buffers import Offsets, fill_rows, list_array, list_lengths, numpy_values, ragged
from lazydata.base.deferring import deferred
from lazydata.base.errors import LazyDataError, whole_number
from lazydata.base.jit import kernel
from lazydata.base.machine import Pointer, helper, pointers
from lazydata.base.rng import Keys, draws
from lazydata.order.chunk import DOCUMENTS
from lazydata.order.notes import NEXT, NEXT_IN_DOCUMENT, NOTE, RUNS_ON
from lazydata.tasks.corruption import Corruption
from lazydata.tasks.isolation import POSITIONS, isolate, restarting_positions
from lazydata.tasks.masking import (
    FLAGS,
    IGNORED,
    TEMPLATE,
    TYPE_SHIFT,
    Masking,
    mask_instance,
    masking_for,
    token_flags,
)
from lazydata.tasks.next_tokens import overlay_labels, shift_labels
from lazydata.text.tokenizer import Tokenizer
from lazydata.text.vocabulary import SPECIAL_TOKEN, WORD_START, Vocabulary

IDS = "input_ids"
PAIR_LENGTHS = ("prompt_length", "chosen_length")
_LISTS = pa.LargeListArray, pa.ListArray, pa.FixedSizeListArray


@dataclass(frozen=True, kw_only=True)
class Padding:
    """A list column is filled on the right with `value`, up to `length` or else to the longest in the batch."""

    column: str
    value: int = 0
    length: int | None = None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a task's instances become a batch. Plain data, so collating needs no tokenizer.

    `input_ids` is padded with `pad_id` to `length` (None: the longest in the batch). `attention_mask`,
    `token_type_ids`, `special_tokens_mask` and, with `masking`, `labels` are derived from it and from `token_flags`.
    Without that column every token is an ordinary one-token word of type 0. Padding has the type `pad_type`.
    With `labels`, those are the ids themselves, unless an instance has its own. With `shifted`, each label moves to the
    token before it. With `views`, a batch of B instances has that many rows for each:
    rows `i`, `i + B` and so on, masked independently. With `isolate`, for instances that have `position_ids` or list
    their documents, a batch gets the keys that keep those apart in a model. With `paired`, `input_ids` holds two
    sequences end to end, which become rows `i` and `i + B`. With `running_positions`, `position_ids` count from 0
    through each row. The width is rounded up to a `multiple`. With `corruption`, an instance's `input_ids` are the raw
    tokens, from which a batch gets its `input_ids` and `labels`.

    Other list columns follow their entry in `others`. By default they are padded with 0 (`labels` with -100), and
    as far as `input_ids` if each is as long as its instance's `input_ids`. Integers and booleans become int64.
    """

    pad_id: int = 0
    pad_type: int = 0
    length: int | None = None
    attention_mask: bool = True
    token_type_ids: bool = False
    special_tokens_mask: bool = False
    labels: bool = False
    masking: Masking | None = None
    views: int = 1
    others: tuple[Padding, ...] = ()
    isolate: bool = False
    paired: bool = False
    running_positions: bool = False
    multiple: int = 1
    corruption: Corruption | None = None
    shifted: bool = False
    _vocabulary: Vocabulary | None = field(default=None, compare=False, repr=False)
    _defers: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def masked(
        cls, tokenizer: Any, *, mask: float = 0.15, whole_word: bool = True, length: int | None = None
    ) -> "Layout":
        """Return the layout that masks `input_ids` as `ld.MLM` does, and adds `labels`. Special tokens are spared."""
        vocabulary = Vocabulary(Tokenizer(tokenizer))
        masking = masking_for(vocabulary, mask=mask, whole_word=whole_word)
        return cls(pad_id=vocabulary.filler_id, length=length, masking=masking, _vocabulary=vocabulary)

    def __post_init__(self) -> None:
        whole_number("pad_id", self.pad_id, -(2**63))
        if self.length is not None:
            whole_number("length", self.length)

    @property
    def rows(self) -> int:
        """The number of rows that a batch has for each instance."""
        return 2 if self.paired else self.views

    def with_flags(self, instances: pa.RecordBatch) -> pa.RecordBatch:
        """Return a task's instances with the marks of words and special tokens that `masked` has promised."""
        if self._vocabulary is None or self.masking is None or FLAGS in instances.schema.names:
            return instances
        if IDS not in instances.schema.names:
            raise LazyDataError(f"Layout.masked masks the column {IDS}, and the task gave {instances.schema.names}")
        ids, offsets = _values_and_offsets(IDS, instances[IDS])
        return instances.append_column(FLAGS, list_array(token_flags(self._vocabulary, ids, offsets), offsets))

    def to_longest(self) -> "Layout":
        """Return the layout that pads each column only as far as the longest in its batch."""
        return replace(self, length=None, others=tuple(replace(other, length=None) for other in self.others))

    def deferring(self) -> "Layout":
        """Return the layout that needs no `prepare`: it runs its kernels as Python until they are worth compiling."""
        return replace(self, _defers=True)

    def widths(self, instances: pa.RecordBatch) -> Offsets:
        """Return the length of each instance's longest row in a batch, before padding."""
        names = instances.schema.names
        if IDS not in names:
            raise LazyDataError(f"max_tokens counts {IDS}, and the task makes none; pass only a batch size")
        if self.corruption:
            return np.maximum(*self.corruption.lengths(list_lengths(_list_column(IDS, instances[IDS]))))
        lengths = self.tokens(instances).astype(np.int64)
        if self.paired:
            firsts = instances[PAIR_LENGTHS[1]].to_numpy()
            return np.maximum(firsts, lengths - firsts)
        for name in (other.column for other in self.others if other.column in names):
            lengths = np.maximum(lengths, list_lengths(_list_column(name, instances[name])))
        return lengths

    def collate(self, instances: pa.RecordBatch, keys: Keys) -> dict[str, Any]:
        """Return the batch: one array for each key, with a row for each instance and view.

        An instance's masks depend on itself and its key alone, unless the whole batch would be left with no label.
        """
        if self.paired:
            return self._collate_pairs(instances, keys)
        if self.corruption:
            sides = self.corruption.apply(*_values_and_offsets(IDS, instances[IDS]), keys, defers=self._defers)
            instances = pa.RecordBatch.from_arrays(list(sides), [IDS, "labels"])
        if self.views > 1:
            instances = pa.concat_batches([instances] * self.views)
            # Masking counts its draws up from 0, so negative counters give keys that it never meets.
            keys = np.concatenate([keys, *(draws(keys, -1 - view) for view in range(1, self.views))])
        columns = dict(zip(instances.schema.names, instances.columns, strict=True))
        notes = {name: columns.pop(name) for name in list(columns) if name.startswith(NOTE)}
        runs_on = numpy_values(notes[RUNS_ON]) > 0 if RUNS_ON in notes else np.full(len(keys), not self.isolate)
        batch: dict[str, Any] = {}
        id_offsets = None
        if IDS in columns:
            ids, id_offsets = _values_and_offsets(IDS, columns.pop(IDS))
            batch = self._collate_ids(ids, id_offsets, columns.pop(FLAGS, None), keys)
            documents = columns.pop(DOCUMENTS, None)
            if self.running_positions:
                columns.pop(POSITIONS, None)
            elif documents is not None:
                lengths, bounds = _values_and_offsets(DOCUMENTS, documents)
                batch[POSITIONS] = np.empty_like(batch[IDS])
                count_positions = deferred(restarting_positions) if self._defers else restarting_positions
                count_positions(lengths.astype(np.int64), bounds, batch[POSITIONS])
                if RUNS_ON in notes:
                    batch[POSITIONS][runs_on] = np.arange(batch[IDS].shape[1])
            if self.labels and "labels" in columns and _is_list(columns["labels"]):
                overlay_labels(batch["labels"], columns.pop("labels"))
        for name, column in columns.items():
            if not _is_list(column):
                batch[name] = _widen(numpy_values(column))
                continue
            values, offsets = _values_and_offsets(name, column)
            padding = next((other for other in self.others if other.column == name), None)
            aligned = id_offsets is not None and offsets.tobytes() == id_offsets.tobytes()
            multiple = self.multiple if padding or aligned else 1  # Any other list may be a vector.
            if padding is None:
                padding = Padding(
                    column=name, value=IGNORED if name == "labels" else 0, length=self.length if aligned else None
                )
            batch[name] = _pad(values, offsets, padding, multiple)
        if self.isolate:
            is_causal = not (self.masking or self.special_tokens_mask)
            is_unusable = is_causal and (self.attention_mask or "labels" not in batch)
            if id_offsets is None or POSITIONS not in batch or is_unusable:
                raise LazyDataError(f"isolate needs {IDS}, {POSITIONS} and labels, and attention_mask=False")
            isolate(batch, np.diff(id_offsets), is_causal=is_causal)
        if self.shifted:
            if id_offsets is None or "labels" not in batch:
                raise LazyDataError(f"shifted needs {IDS} and labels")
            shift_labels(batch, np.diff(id_offsets), notes.get(NEXT), notes.get(NEXT_IN_DOCUMENT), runs_on)
        return batch

    def tokens(self, instances: pa.RecordBatch) -> NDArray[np.int64]:
        """Return the length of each instance's `input_ids` before padding, or zeros for a task without that column."""
        if IDS not in instances.schema.names:
            return np.zeros(instances.num_rows, np.int64)
        lengths = list_lengths(_list_column(IDS, instances.column(IDS)))
        return self.corruption.lengths(lengths)[0] if self.corruption else lengths

    def prepare(self, id_type: DTypeLike = np.int32) -> None:
        """Load the kernels for ids of this type."""
        ids = list_array(np.zeros(1, id_type), np.arange(2))
        columns = dict.fromkeys([IDS, DOCUMENTS] if self.isolate else [IDS], ids)
        replace(self, isolate=False, paired=False, shifted=False).collate(
            pa.record_batch(columns), np.zeros(1, np.uint64)
        )

    def to_json(self) -> dict[str, Any]:
        """Return all fields as a dict for `json.dumps`."""
        fields = asdict(replace(self, _vocabulary=None))
        return {name: value for name, value in fields.items() if not name.startswith("_")}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        """Return the layout whose `to_json` gave these fields."""
        masking, corruption = fields["masking"], fields.get("corruption")
        nested = {
            "masking": masking and Masking(**{**masking, "special_ids": tuple(masking["special_ids"])}),
            "corruption": corruption and Corruption(**{**corruption, "sentinels": tuple(corruption["sentinels"])}),
            "others": tuple(Padding(**other) for other in fields["others"]),
        }
        return cls(**{**fields, **nested})

    def _collate_pairs(self, instances: pa.RecordBatch, keys: Keys) -> dict[str, Any]:
        """Return a batch with the first sequence of every instance, and then the second of every instance."""
        if not {IDS, *PAIR_LENGTHS}.issubset(instances.schema.names):
            raise LazyDataError(f"paired needs the columns {[IDS, *PAIR_LENGTHS]}")
        ids, offsets = _values_and_offsets(IDS, instances[IDS])
        prompts, firsts = (instances[name].to_numpy().astype(np.int64) for name in PAIR_LENGTHS)
        middles = np.clip(offsets[:-1] + firsts, offsets[:-1], offsets[1:])
        starts, stops = np.append(offsets[:-1], middles), np.append(middles, offsets[1:])
        in_order = np.concatenate([ids[:0], *(ids[start:stop] for start, stop in zip(starts, stops, strict=True))])
        batch = self._collate_ids(in_order, np.append(0, np.cumsum(stops - starts)), None, np.append(keys, keys))
        completions = batch["completion_mask"] = np.zeros_like(batch[IDS])
        for row, prompt, length in zip(completions, prompts.tolist() * 2, (stops - starts).tolist(), strict=True):
            row[max(prompt, 0) : length] = 1
        return batch

    def _collate_ids(
        self, ids: np.ndarray, offsets: Offsets, flag_lists: pa.Array | None, keys: Keys
    ) -> dict[str, np.ndarray]:
        """Return the arrays that are derived from `input_ids`. Under masking, the batch gets a label if it can."""
        count = len(offsets) - 1
        if len(ids) and ids.dtype.kind not in "iu":
            raise LazyDataError(f"{IDS} holds values that are not whole numbers; make the task give token ids")
        if flag_lists is None:
            are_read = self.masking or self.token_type_ids or self.special_tokens_mask
            flags = np.full(len(ids) if are_read else 0, WORD_START, np.uint8)
        else:
            flags, flag_offsets = _values_and_offsets(FLAGS, flag_lists)
            flags = flags.astype(np.uint8, copy=False)
            if flag_offsets.tobytes() != offsets.tobytes():
                raise LazyDataError(f"{FLAGS} and {IDS} differ in length; make the task give one flag for each id")
        if len(keys) != count:
            raise LazyDataError(f"{len(keys)} keys came with {count} instances; pass one key for each")
        width = _width(IDS, offsets, self.length, self.multiple)
        batch, has_label = self._arrays_from_ids(ids, flags, offsets, keys, width)
        if has_label or self.masking is None:
            return batch
        # A model's loss on a batch with no label is NaN.
        insistent = replace(self, masking=replace(self.masking, at_least_one=True))
        if (flags & SPECIAL_TOKEN).all():  # The text is nothing but unknown tokens, say.
            flags = np.where(flags & TEMPLATE, flags, flags & ~np.uint8(SPECIAL_TOKEN) | WORD_START)
        return insistent._arrays_from_ids(ids, flags, offsets, keys, width)[0]

    def _arrays_from_ids(
        self, ids: np.ndarray, flags: np.ndarray, offsets: Offsets, keys: Keys, width: int
    ) -> tuple[dict[str, np.ndarray], bool]:
        """Return the arrays that are derived from `input_ids`, and whether any token was masked."""
        count, (wanted, settings) = len(keys), self._kernel_settings
        outputs = [np.empty((count * is_wanted, width), np.int64) for is_wanted in wanted.values()]
        ids = _read_only_view(ids, np.uint16 if ids.dtype == np.uint16 else np.int32)
        scratch = np.empty(width + 1, np.int64)
        flags, keys = _read_only_view(flags, np.uint8), _read_only_view(keys, np.uint64)
        fill = deferred(_fill) if self._defers else _fill
        has_label = fill(ids, flags, offsets, keys, scratch, *settings, *outputs)
        return {name: output for name, output in zip(wanted, outputs, strict=True) if wanted[name]}, has_label

    @cached_property
    def _kernel_settings(self) -> tuple[dict[str, bool], tuple[Any, ...]]:
        """The outputs that `_fill` writes, and those of its arguments that are the same for every batch."""
        masking = self.masking
        wanted = {
            IDS: True,
            "token_type_ids": self.token_type_ids,
            "attention_mask": self.attention_mask,
            "special_tokens_mask": self.special_tokens_mask,
            "labels": self.labels or masking is not None,
            POSITIONS: self.running_positions,
        }
        mask_settings = (0.0, False, 0, 0, False)
        if masking:
            rate, size = float(masking.rate), masking.vocabulary_size
            mask_settings = (rate, masking.whole_word, masking.mask_id, size, masking.at_least_one)
        special_ids = np.array(masking.special_ids if masking else (), np.int64)
        return wanted, ((int(self.pad_id), self.pad_type), self.labels, mask_settings, special_ids)


def padded_length(padding: str, max_length: int) -> int | None:
    """Return the `Layout.length` for a task's option `padding`."""
    if padding not in ("max_length", "longest"):
        raise LazyDataError(f'padding={padding!r} is not known; pass "max_length" or "longest"')
    return max_length if padding == "max_length" else None


def _is_list(column: pa.Array) -> bool:
    return isinstance(column, _LISTS)


def _values_and_offsets(name: str, column: pa.Array) -> tuple[np.ndarray, Offsets]:
    return ragged(_list_column(name, column))


def _list_column(name: str, column: pa.Array) -> pa.Array:
    if not _is_list(column) or column.null_count:
        raise LazyDataError(f"{name} ({column.type}) is not a list in every instance; make the task give one for each")
    if isinstance(column, pa.FixedSizeListArray):
        column = column.cast(pa.large_list(column.type.value_type))
    return column


def _read_only_view(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a contiguous read-only view, so that the kernel is compiled for one kind of array only."""
    view = np.ascontiguousarray(values, dtype)
    if not view.flags.writeable:
        return view
    view = view.view()
    view.flags.writeable = False
    return view


def _widen(values: np.ndarray) -> np.ndarray:
    """Return a copy that the caller may write to, with integers and booleans as int64."""
    return values.astype(_wide_type(values))


def _wide_type(values: np.ndarray) -> DTypeLike:
    return np.int64 if values.dtype.kind in "biu" else values.dtype


def _width(name: str, offsets: Offsets, length: int | None, multiple: int) -> int:
    """Return the length to which a column is padded, or refuse an instance that is longer than `length`."""
    longest = max((offsets[1:] - offsets[:-1]).tolist(), default=0)
    if length is not None and longest > length:
        raise LazyDataError(
            f"an instance has {longest} {name} but the layout pads to {length}; cut it in the task or raise the length"
        )
    return -(-(longest if length is None else length) // multiple) * multiple


def _pad(values: np.ndarray, offsets: Offsets, padding: Padding, multiple: int) -> np.ndarray:
    shape = len(offsets) - 1, _width(padding.column, offsets, padding.length, multiple)
    if len(values) == shape[0] * shape[1]:
        return _widen(values).reshape(shape)
    padded = np.full(shape, padding.value, _wide_type(values))
    fill_rows(padded, values, offsets)
    return padded


@kernel
def _fill(
    ids: np.ndarray,
    flags: NDArray[np.uint8],
    offsets: Offsets,
    keys: Keys,
    scratch: NDArray[np.int64],
    pad: tuple[int, int],
    copies_labels: bool,
    settings: tuple[float, bool, int, int, bool],
    special_ids: NDArray[np.int64],
    input_ids: NDArray[np.int64],
    token_type_ids: NDArray[np.int64],
    attention_mask: NDArray[np.int64],
    special_tokens_mask: NDArray[np.int64],
    labels: NDArray[np.int64],
    position_ids: NDArray[np.int64],
) -> bool:
    """Write each instance's row of every output that has rows, and return whether any token was masked.

    The loops are separate so that each vectorizes.
    """
    width, has_label = input_ids.shape[1], False
    for row in range(len(keys)):
        start, length = offsets[row], offsets[row + 1] - offsets[row]
        row_ids, row_flags, specials, starts = pointers((ids[start:], flags[start:], special_ids, scratch))
        (out,) = pointers((input_ids[row],))
        for position in range(length):
            out[position] = row_ids[position]
        _repeat(out, length, width, pad[0])
        if len(token_type_ids):
            (types,) = pointers((token_type_ids[row],))
            for position in range(length):
                types[position] = row_flags[position] >> TYPE_SHIFT
            _repeat(types, length, width, pad[1])
        if len(attention_mask):
            (attended,) = pointers((attention_mask[row],))
            _repeat(attended, 0, length, 1)
            _repeat(attended, length, width, 0)
        if len(special_tokens_mask):
            (added,) = pointers((special_tokens_mask[row],))
            for position in range(length):
                added[position] = row_flags[position] & TEMPLATE != 0
            _repeat(added, length, width, 1)
        if len(position_ids):
            (positions,) = pointers((position_ids[row],))
            for position in range(width):
                positions[position] = position
        if len(labels):
            (row_labels,) = pointers((labels[row],))
            _repeat(row_labels, length if copies_labels else 0, width, IGNORED)
            if copies_labels:
                for position in range(length):
                    row_labels[position] = out[position]
            else:
                arrays = out, row_labels, row_flags, specials, starts
                has_label |= mask_instance(arrays, length, keys[row], settings, len(special_ids))
    return has_label


@helper
def _repeat(target: Pointer, start: int, stop: int, value: int) -> None:
    for position in range(start, stop):
        target[position] = value
