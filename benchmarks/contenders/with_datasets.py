"""Streaming `datasets`, reading only the needed columns, with a batched map over the Rust tokenizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from contenders.common import DOCUMENTS_PER_CALL, collate, instance_maker
from contenders.works import GZIP, Work
from harness import Figures
from lazydata.benching.peer_steps import streamed_rows


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._work = work
        rows = streamed_rows("jsonl" if work.format == GZIP else "parquet", work.files, work.columns)
        self._instances = rows.map(
            instance_maker(work), batched=True, batch_size=DOCUMENTS_PER_CALL, remove_columns=work.columns
        )

    def batches(self, state: Any = None) -> Iterator[Any]:
        if state:
            self._instances.load_state_dict(state)
        for batch in self._instances.iter(self._work.batch_size):
            yield collate(self._work, batch)

    def state(self) -> Any:
        return self._instances.state_dict()

    def findings(self) -> Figures:
        return {}


def shuffled_labels(folder: Path, window: int, batch_size: int) -> Iterator[Any]:
    rows = datasets.IterableDataset.from_parquet(sorted(map(str, folder.iterdir())))
    for batch in rows.shuffle(seed=0, buffer_size=window).iter(batch_size):
        yield batch["label"]
