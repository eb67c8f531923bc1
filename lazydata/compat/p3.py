"""The two functions of P3's loading script, without TensorFlow."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.catalog.listing import files_in
from lazydata.sources.catalog.seqio import cached_tasks
from lazydata.sources.source import location_of, make_source, read_in_order

__all__ = ["find_task_splits_and_features", "load_cached_task"]


def find_task_splits_and_features(path: str | os.PathLike[str]) -> dict[str, dict[str, list[str]]]:
    """Return `{task: {"splits": [...], "features": [...]}}` for the finished caches in a folder, at any depth.

    A task is named by its path inside the folder. Empty splits, and tasks that have no others, are left out. A missing
    shard is an error, and so are splits with different features.
    """
    folder = location_of(path)
    tasks = {}
    for inside, task in cached_tasks(folder, files_in(folder)).items():
        if not task.is_complete or not (splits := task.splits()):
            continue
        features = {name: list(split.features) for name, split in splits.items()}
        first = next(iter(splits))
        for name in splits:
            if different := sorted({*features[name]} ^ {*features[first]}):
                raise LazyDataError(
                    f"the splits {first!r} and {name!r} of {shown(task.folder)} differ in the features {different}; "
                    "move the task out of the folder, and read each split with load_cached_task or ld.source"
                )
            task.shards(name)
        tasks[inside or os.path.basename(folder.rstrip("/"))] = {"splits": list(splits), "features": features[first]}
    return tasks


def load_cached_task(cache_dir: str | os.PathLike[str], split: str) -> "CachedExamples":
    """Return the examples of one split of a task, shard after shard."""
    return CachedExamples(location_of(cache_dir), split)  # Absolute, so that a typo is not looked up on the Hub.


class CachedExamples:
    """Gives dicts of plain Python values, from the first example each time it is iterated over."""

    def __init__(self, folder: str, split: str) -> None:
        self._source = make_source(folder, split=split)
        if (count := self._source.count()) is None:
            raise LazyDataError(f"{shown(folder)} is not a seqio cache; pass the folder with info.{split}.json in it")
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in read_in_order(self._source):
            yield from batch.to_pylist()

    def as_numpy_iterator(self) -> Iterator[dict[str, Any]]:
        """Yield examples as `tf.data` does: NumPy arrays and scalars, and text as bytes.

        Rows of unequal length are an object array.
        """
        for batch in read_in_order(self._source):
            names = batch.schema.names
            for values in zip(*map(_numpy_rows, batch.columns), strict=True):
                yield dict(zip(names, values, strict=True))


def _numpy_rows(column: pa.Array) -> np.ndarray:
    """Return `column` as a NumPy array with one item for each row."""
    if not pa.types.is_list(column.type):
        is_text = column.type in (pa.string(), pa.large_string())
        return (column.cast(pa.large_binary()) if is_text else column).to_numpy(zero_copy_only=False)
    offsets = column.offsets.to_numpy()
    rows = np.split(_numpy_rows(column.flatten()), offsets[1:-1] - offsets[0])
    if pa.types.is_list(column.type.value_type):
        rows = [np.stack(list(row)) if len({item.shape for item in row}) == 1 else row for row in rows]
    return np.fromiter(rows, object, len(column))
