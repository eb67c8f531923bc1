"""Labelled windows of the SQuAD dev set, against the usual Hugging Face preparation."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, command_line, measure, median_run, report

LENGTH = 384
OVERLAP = 128
BATCH_SIZE = 32

IMPORTS = ("torch", "transformers.models.auto.tokenization_auto")
COLUMNS = {
    "questions_per_cpu_second": ("Questions per CPU s", ",.0f"),
    "ratio": ("Times datasets", ".1f"),
    "instances": ("Windows", ","),
    "cpu_seconds": ("CPU s", ".2f"),
    "prepare_seconds": ("Set-up s", ".2f"),
}


def run_lazydata(meter: Meter, file: Path, tokenizer: str) -> Figures:
    """One epoch, from the file to padded tensors."""
    import lazydata as ld
    from lazydata.tasks.qa import QA

    stream = ld.source(file).build(QA(tokenizer, max_length=LENGTH, overlap=OVERLAP, max_question=None))
    with stream.batches(BATCH_SIZE, epochs=1) as loader:
        figures = {"prepare_seconds": meter.seconds}
        meter.restart()
        for _ in loader:
            pass
        return {**loader.stats(), **figures}


def run_datasets(meter: Meter, file: Path, name: str) -> Figures:
    """`Dataset.map` alone: the rows are in memory beforehand, and no batches are made."""
    import datasets
    import pyarrow.parquet as pq
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer, rows = AutoTokenizer.from_pretrained(name), datasets.Dataset(pq.read_table(file))

    def prepare(examples: dict[str, list[Any]]) -> Any:
        windows = tokenizer(
            [question.lstrip() for question in examples["question"]],
            examples["context"],
            truncation="only_second",
            max_length=LENGTH,
            stride=OVERLAP,
            padding="max_length",
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        pairs = zip(windows.pop("overflow_to_sample_mapping"), windows.pop("offset_mapping"), strict=True)
        positions = [
            label(examples["answers"][parent], offsets, windows.sequence_ids(window))
            for window, (parent, offsets) in enumerate(pairs)
        ]
        windows["start_positions"], windows["end_positions"] = map(list, zip(*positions, strict=True))
        return windows

    figures = {"prepare_seconds": meter.seconds}
    meter.restart()
    windows = rows.map(prepare, batched=True, remove_columns=rows.column_names, new_fingerprint="windows")
    return {"rows": len(rows), "instances": len(windows), **figures}


def label(
    answers: dict[str, list[Any]], offsets: list[tuple[int, int]], sequences: list[int | None]
) -> tuple[int, int]:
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


def write_flat(nested: Path, target: Path) -> None:
    """The Hub's layout: Parquet, a row for each question, in groups of 1,000."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [
        {
            "question": asked["question"],
            "context": paragraph["context"],
            "answers": {key: [answer[key] for answer in asked["answers"]] for key in ("text", "answer_start")},
        }
        for article in json.loads(nested.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]
    pq.write_table(pa.Table.from_pylist(rows), target, row_group_size=1000)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of the two contenders; the median counts")
    parser.add_argument("--tokenizer", default="distilbert/distilbert-base-cased-distilled-squad")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    nested = options.data / "squad" / "dev-v1.1.json"
    if not nested.is_file():
        parser.error(f"{nested} is missing; docs/performance.md describes the data folder")

    contenders = {"datasets": run_datasets, "lazydata": run_lazydata}
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "dev.parquet")
        write_flat(nested, file)
        rounds = [
            {name: measure(work, file, options.tokenizer, imports=IMPORTS) for name, work in contenders.items()}
            for _ in range(options.repeats)
        ]
    results = {name: median_run([runs[name] for runs in rounds]) for name in contenders}
    for figures in results.values():
        figures["questions_per_cpu_second"] = figures["rows"] / figures["cpu_seconds"]
        figures["ratio"] = figures["questions_per_cpu_second"] / results["datasets"]["questions_per_cpu_second"]
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
