"""From Arrow items to the dict that a training loop gets."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.base.rng import Keys
from lazydata.base.values.json_text import JSON, typed, values_of
from lazydata.feed.device import Transfer
from lazydata.order.chunk import KEPT
from lazydata.plan.forms import Form


class Batch(NamedTuple):
    values: dict[str, Any]
    sources: NDArray[np.intp]
    tokens: NDArray[np.int64]
    copied: Any
    """What `Transfer.receive` waits for."""
    nbytes: int


class Collator:
    """Collates on any thread, and starts the copy to the device. Create it on the training thread."""

    def __init__(self, forms: list[Form], device: Any = None) -> None:
        self._forms = forms
        self.transfer = Transfer(device)

    def collate(self, items: pa.RecordBatch, keys: Keys, sources: NDArray[np.intp]) -> Batch:
        form = self._forms[sources[0]]
        values = _values(items, keys, form)
        sizes = [value.nbytes for value in values.values() if isinstance(value, torch.Tensor)]
        nbytes = sum(sizes) + (items.nbytes if len(sizes) < len(values) else 0)
        return Batch(values, sources, form.tokens(items), self.transfer.send(values), nbytes)


def _values(items: pa.RecordBatch, keys: Keys, form: Form) -> dict[str, Any]:
    """Instances follow their layout. Row columns become tensors where they are numbers with no nulls, else lists."""
    names, layout = items.schema.names, form.layout
    if layout is None:
        return {name: _plain(column) for name, column in zip(names, items.columns, strict=True)}
    kept = [name for name in names if name.startswith(KEPT)]
    arrays = layout.collate(items.drop_columns(kept) if kept else items, keys)
    batch = {name: _converted(array) for name, array in arrays.items()}
    added = {name.removeprefix(KEPT): _plain(pa.concat_arrays([items[name]] * layout.rows)) for name in kept}
    for name, values in [*added.items(), *([("task", form.task)] if form.task else [])]:
        if name in batch:
            raise LazyDataError(f"a batch would have two values under '{name}'; rename the column that you keep")
        batch[name] = values
    return batch


def _converted(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    return array.tolist() if array.dtype == object else torch.from_numpy(array)


def _plain(column: pa.Array) -> Any:
    if column.type == JSON:
        values = values_of(column)
        if not all(type(value) in (int, float) for value in values) or (column := typed(column)).type == JSON:
            return values
    kind = column.type
    if column.null_count or kind == pa.uint64():
        return column.to_pylist()
    if pa.types.is_integer(kind):
        return torch.from_numpy(column.to_numpy().astype(np.int64))
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return torch.from_numpy(column.to_numpy(zero_copy_only=False, writable=True))
    return column.to_pylist()


def of_item(values: Any, index: int, size: int) -> Any:
    """A task's name is the whole batch's, and an instance with several views has a row for each."""
    if isinstance(values, str):
        return values
    return values[index] if len(values) == size else values[index::size]
