"""Zephon's own tokenize, pack and batch operators on its thread runner, given the Rust tokenizer's fastest call."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import zephon
from zephon.io import Dataset
from zephon.observability.config import ExecutionTrackingMode
from zephon.ops.accumulators import CountingAccumulator
from zephon.ops.children import spawn_child
from zephon.types import SampleRecord
from zephon.work import StaticMixtureWorkSource

from contenders.common import DOCUMENTS_PER_CALL, as_columns, as_rows, collate, encode, instance_maker, load_tokenizer
from contenders.works import GZIP, Work
from harness import Figures


class _Tokenizer:
    """A transformers tokenizer would also work out offsets and masks, which nothing here needs."""

    pad_token_id = 0

    def __init__(self, work: Work) -> None:
        self._backend, self.eos_token_id = load_tokenizer(work), work.end_id

    def __call__(self, texts: list[str], **options: Any) -> dict[str, Any]:
        return {"input_ids": encode(self._backend, texts)}

    def __deepcopy__(self, memo: Any) -> "_Tokenizer":
        return self  # Zephon copies an operator for each thread.


class Pipeline:
    def __init__(self, work: Work) -> None:
        self._work = work
        # One chunk of pointers, so that the epoch ends on a whole chunk.
        pipeline = _rows(
            work.folder / "flat",
            "jsonl" if work.format == GZIP else "parquet",
            chunk_size=work.rows,
            shuffle_shards=False,
        )
        if work.task == "qa":
            pipeline = pipeline.add_op(
                "windows",
                process_many=partial(_windows, instance_maker(work)),
                accumulator=lambda: CountingAccumulator(max_batch=DOCUMENTS_PER_CALL),
                preserves_cursor_order=True,
            )
        else:
            tokenize = partial(
                pipeline.tokenize, _Tokenizer(work), field="text", add_attention_mask=False, parallelism=1
            )
            if work.task == "causal":
                pipeline = tokenize(special_tokens="eos").pack_flat(work.length, algorithm="wrap", emit_positions=False)
            else:
                pipeline = tokenize(special_tokens="none", max_length=work.length, split_long_samples=True)
        self._pipeline = pipeline.batch(work.batch_size, drop_last=False)

    def batches(self, state: Any = None) -> Iterator[Any]:
        if state:
            self._pipeline.restore(state)
        for batch in self._pipeline:
            yield collate(self._work, as_columns([record.payload for record in batch.records]))

    def state(self) -> Any:
        return self._pipeline.checkpoint()

    def findings(self) -> Figures:
        return {}


def _rows(folder: Path, format: str, **order: Any) -> Any:
    dataset = Dataset.from_path("rows", str(folder), fmt=format)
    source = StaticMixtureWorkSource([dataset], {"rows": 1.0}, stop_after_passes=1, **order)
    return zephon.Pipeline(source).options(
        runner="threads", auto_validation="off", execution_tracking=ExecutionTrackingMode.OFF
    )


def _windows(make: Any, records: list[Any]) -> list[Any]:
    windows = as_rows(make(as_columns([record.payload for record in records])))
    children, index = [], 0
    for window, after in zip(windows, [*windows[1:], None], strict=True):
        last = after is None or after["row"] != window["row"]
        children.append(SampleRecord(spawn_child(records[window["row"]].meta, index, is_last_child=last), window))
        index = 0 if last else index + 1
    return children


def shuffled_labels(folder: Path, window: int, batch_size: int) -> Iterator[Any]:
    rows = _rows(folder, "parquet", shuffle_within_shard=True, shuffle_block_size="auto")
    for batch in rows.shuffle(window).batch(batch_size):
        yield [record.payload["label"] for record in batch.records]
