"""What the peers share: the least work that turns rows into batches, as fast as their users write it.

They do not mix, shuffle, split sentences, pair or mask.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from contenders.works import GZIP, QA_OVERLAP, Work
from lazydata.benching.peer_steps import DOCUMENTS_PER_CALL, cut_documents

Columns = Mapping[str, Any]


def record_batches(work: Work) -> Iterator[pa.RecordBatch]:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=4 << 20)
    parsing = pyarrow.json.ParseOptions(pa.schema({"text": pa.string()}), unexpected_field_behavior="ignore")
    for file in work.files:
        if work.format == GZIP:
            yield from pyarrow.json.read_json(file, reading, parsing).to_batches()
        else:
            with pq.ParquetFile(file) as parquet:
                yield from parquet.iter_batches(DOCUMENTS_PER_CALL, columns=work.columns, use_threads=False)


def load_tokenizer(work: Work) -> Any:
    from tokenizers import Tokenizer

    backend = Tokenizer.from_file(str(work.folder / "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    if work.task == "qa":
        backend.enable_truncation(work.length, stride=QA_OVERLAP, strategy="only_second")
    return backend


def encode(backend: Any, texts: Sequence[str | None]) -> list[list[int]]:
    encodings = backend.encode_batch_fast([text or "" for text in texts], add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def instance_maker(work: Work) -> Callable[[Columns], Columns]:
    """A function from the columns of some rows to the columns of their instances."""
    backend = load_tokenizer(work)
    if work.task == "qa":
        return partial(_windows, backend)
    return lambda rows: {"input_ids": cut(work, encode(backend, rows["text"]))}


def cut(work: Work, documents: Sequence[Any]) -> list[Any]:
    """Sequences of at most `work.length` ids. For causal work the documents are joined first."""
    return cut_documents(documents, work.length, work.end_id if work.task == "causal" else None)


def collate(work: Work, instances: Columns) -> Any:
    """Makes an int64 array of every column, and returns the padded ids."""
    padded = np.zeros((len(instances["input_ids"]), work.length), np.int64)
    for row, ids in zip(padded, instances["input_ids"], strict=True):
        row[: len(ids)] = ids
    for name in instances.keys() - {"input_ids"}:
        np.asarray(instances[name], np.int64)
    return padded


def as_columns(rows: Sequence[Columns]) -> Columns:
    return {name: [row[name] for row in rows] for name in rows[0]}


def as_rows(columns: Columns) -> list[Columns]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _windows(backend: Any, rows: Columns) -> Columns:
    """The tokenizer's overflow method, then positions from its offsets. `row` is the place of a window's question."""
    pairs = [(question.lstrip(), context) for question, context in zip(rows["question"], rows["context"], strict=True)]
    windows = [
        (row, window.ids, *_label(rows["answers"][row], window.offsets, window.sequence_ids))
        for row, encoding in enumerate(backend.encode_batch(pairs))
        for window in (encoding, *encoding.overflowing)
    ]
    names = ("row", "input_ids", "start_positions", "end_positions")
    return dict(zip(names, map(list, zip(*windows, strict=True)), strict=True))


def _label(
    answers: dict[str, list[Any]], offsets: list[tuple[int, int]], sequences: list[int | None]
) -> tuple[int, int]:
    if len(answers["text"]) == 0:
        return 0, 0
    start = answers["answer_start"][0]
    end = start + len(answers["text"][0])
    first = sequences.index(1)
    last = first + sequences.count(1) - 1
    if offsets[first][0] > start or offsets[last][1] < end:
        return 0, 0
    while offsets[first][1] <= start:
        first += 1
    while offsets[last][0] >= end:
        last -= 1
    return first, last
