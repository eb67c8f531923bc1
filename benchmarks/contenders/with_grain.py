"""Grain's Parquet reader, with documents batched for the Rust tokenizer and no worker processes to copy through."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grain import experimental

from contenders.common import DOCUMENTS_PER_CALL, as_columns, as_rows, collate, instance_maker
from contenders.works import Work
from harness import Figures


class _Instances(experimental.FlatMapTransform):
    def __init__(self, work: Work) -> None:
        self._columns, self._make = work.columns, instance_maker(work)

    def flat_map(self, rows: list[Any]) -> list[Any]:
        return as_rows(self._make({name: [row[name] for row in rows] for name in self._columns}))


class Pipeline:
    def __init__(self, work: Work) -> None:
        documents = experimental.ParquetIterDataset(work.files).batch(DOCUMENTS_PER_CALL, batch_fn=list)
        instances = experimental.FlatMapIterDataset(documents, _Instances(work))
        self._dataset = instances.batch(work.batch_size, batch_fn=lambda rows: collate(work, as_columns(rows)))

    def batches(self, state: Any = None) -> Iterator[Any]:
        self._iterator = iter(self._dataset)
        if state:
            self._iterator.set_state(state)
        yield from self._iterator

    def state(self) -> Any:
        return self._iterator.get_state()

    def findings(self) -> Figures:
        return {}


def shuffled_labels(folder: Path, window: int, batch_size: int) -> Iterator[Any]:
    files = sorted(map(str, folder.iterdir()))
    random.Random(0).shuffle(files)
    rows = experimental.WindowShuffleIterDataset(experimental.ParquetIterDataset(files), window_size=window, seed=0)
    yield from rows.map(lambda row: row["label"]).batch(batch_size, batch_fn=list)
