"""Steps of a streaming `datasets` pipeline that `bench` and the benchmarks share. They use nothing of lazydata."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.parquet as pq

DOCUMENTS_PER_CALL = 256
FORMATS = ("parquet", "jsonl", "csv", "tsv")


def streamed_rows(format: str, files: list[str], columns: list[str] | None) -> Any:
    """Return a `datasets.IterableDataset` of files in one of `FORMATS`. Of Parquet, it reads only the `columns`."""
    from datasets import Features, IterableDataset

    if format == "parquet":
        features = None
        if columns and "://" not in files[0]:
            stored = Features.from_arrow_schema(pq.read_schema(files[0]))
            features = Features({name: stored[name] for name in columns})
        return IterableDataset.from_parquet(files, columns=columns, features=features)
    if format == "jsonl":
        rows = IterableDataset.from_json(files)
    else:
        rows = IterableDataset.from_csv(files, sep="\t" if format == "tsv" else ",")
    return rows.select_columns(columns) if columns else rows


def cut_documents(documents: Sequence[Any], length: int, end_id: int | None = None) -> list[Any]:
    """Return sequences of at most `length` ids. With an `end_id`, the documents are first ended by it and joined."""
    if end_id is not None:
        documents = [np.concatenate([np.asarray(part, np.int64) for ids in documents for part in (ids, [end_id])])]
    return [ids[at : at + length] for ids in documents for at in range(0, len(ids), length)]
