"""From Arrow items to the dict that a training loop gets."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from lazydata.base.buffers import number_array, numpy_values
from lazydata.base.errors import LazyDataError
from lazydata.base.rng import Keys
from lazydata.base.values.json_text import JSON, typed, values_of
from lazydata.feed.device import Transfer
from lazydata.feed.packed_notice import notice_unprepared_model
from lazydata.order.chunk import KEPT
from lazydata.order.notes import RUNS_ON
from lazydata.plan.forms import Form
from lazydata.plan.shares import SOURCE_IDS, Shares
from lazydata.tasks.layout import IDS


class Batch(NamedTuple):
    values: dict[str, Any]
    sources: NDArray[np.intp]
    tokens: NDArray[np.int64]
    copied: Any
    """`Transfer.receive` waits for this event of the copy to the device."""
    nbytes: int
    item_cells: int
    """The cells of `input_ids` that each item has, padding included. Further views of an item do not count."""
    shares: Shares
    source_tokens: NDArray[np.int64]

    def tokens_by_source(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the tokens of each source in the items `start:stop`."""
        if stop - start == len(self.sources):
            return self.source_tokens
        return self.shares.totals(len(self.source_tokens), start, stop)


class Collator:
    """Collates on any thread, and starts the copy to the device. Create it on the training thread."""

    def __init__(self, forms: list[Form], device: Any = None, *, source_ids: bool = False) -> None:
        self._forms, self._gives_source_ids = forms, source_ids
        self._runs_on = np.array([form.runs_on for form in forms], np.uint8)
        self._has_runs_on = self._runs_on.any()
        self.transfer = Transfer(device)
        notice_unprepared_model(form.layout for form in forms)

    def collate(self, items: pa.RecordBatch, keys: Keys, sources: NDArray[np.intp]) -> Batch:
        form = self._forms[sources[0]]
        if self._has_runs_on and self._runs_on[sources].any():
            items = items.append_column(RUNS_ON, number_array(self._runs_on[sources]))
        values, tokens = _batch_values(items, keys, form), form.tokens(items)
        shares, layout = Shares.of(items, sources, tokens), form.layout if IDS in items.schema.names else None
        if self._gives_source_ids:
            ids = shares.source_ids(values, layout) if layout else sources.astype(np.int64)
            _add(values, SOURCE_IDS, torch.from_numpy(ids))
        sizes = [value.nbytes for value in values.values() if isinstance(value, torch.Tensor)]
        nbytes = sum(sizes) + (items.nbytes if len(sizes) < len(values) else 0)
        cells = values[IDS].shape[1] * (1 + layout.paired) if layout else 0
        totals = shares.totals(len(self._forms), 0, len(sources))
        return Batch(values, sources, tokens, self.transfer.send(values), nbytes, cells, shares, totals)


def _batch_values(items: pa.RecordBatch, keys: Keys, form: Form) -> dict[str, Any]:
    """Return a batch's values: instances by their layout, and rows' columns as tensors if all numbers, else lists."""
    names, layout = items.schema.names, form.layout
    if layout is None:
        return {name: _column_values(column) for name, column in zip(names, items.columns, strict=True)}
    kept = [name for name in names if name.startswith(KEPT)]
    arrays = layout.collate(items.drop_columns(kept) if kept else items, keys)
    batch = {name: _tensor_or_list(array) for name, array in arrays.items()}
    for name in kept:
        _add(batch, name.removeprefix(KEPT), _column_values(pa.concat_arrays([items[name]] * layout.rows)))
    if form.task:
        _add(batch, "task", form.task)
    return batch


def _add(batch: dict[str, Any], name: str, values: Any) -> None:
    if name in batch:
        raise LazyDataError(f"a batch would have two values under '{name}'; rename the column that you keep")
    batch[name] = values


def _tensor_or_list(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    return array.tolist() if array.dtype == object else torch.from_numpy(array)


def _column_values(column: pa.Array) -> Any:
    if column.type == JSON:
        values = values_of(column)
        if not all(type(value) in (int, float) for value in values):
            return values
        column = typed(column)
        if column.type == JSON:
            return values
    kind = column.type
    if column.null_count or kind == pa.uint64():
        return column.to_pylist()
    if pa.types.is_integer(kind):
        return torch.from_numpy(numpy_values(column).astype(np.int64))
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return torch.from_numpy(column.to_numpy(zero_copy_only=False, writable=True))
    return column.to_pylist()


def item_values(values: Any, index: int, size: int) -> Any:
    """Return one item's part of a batch's values: the task's name as it is, or one row for each of its views."""
    if isinstance(values, str):
        return values
    return values[index] if len(values) == size else values[index::size]
