"""Padding and whole-word masking of tokenized English text, against the collator of transformers."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from harness import Figures, Meter, command_line, measure, median_run, report

LENGTH = 512
BATCH_SIZE = 32
BATCHES = 20
PASSES = 200  # For lazydata, whose single pass is too short to time.

IMPORTS = ("torch", "transformers.models.auto.tokenization_auto")
COLUMNS = {
    "tokens_per_cpu_second": ("Tokens per CPU s", ",.0f"),
    "ratio": ("Lead of lazydata", ".0f"),
    "masked_share": ("Masked", ".1%"),
    "cpu_seconds": ("CPU s", ".2f"),
}


def read_texts(folder: Path) -> list[str]:
    """Stretches of 2,000 characters, each of which nearly fills an instance."""
    import pyarrow.parquet as pq

    articles = pq.read_table(folder, columns=["text"])["text"].to_pylist()
    texts = [article[start : start + 2000] for article in articles for start in range(0, len(article) - 2000, 2000)]
    return texts[: BATCHES * BATCH_SIZE]


def timed(meter: Meter, collate: Any, batches: list[Any], passes: int) -> Figures:
    collated = [collate(batch) for batch in batches]
    tokens = sum(int(batch["attention_mask"].sum()) for batch in collated)
    masked = sum(int((batch["labels"] != -100).sum()) for batch in collated)
    del collated
    meter.restart()
    for batch in batches * passes:
        collate(batch)
    return {"tokens": tokens * passes, "masked_share": masked / tokens}


def run_lazydata(meter: Meter, texts: list[str], tokenizer: str) -> Figures:
    import numpy as np
    import pyarrow as pa
    import torch

    from lazydata.base.rng import draws
    from lazydata.tasks.mlm import MLM

    task, keys = MLM(tokenizer, max_length=LENGTH), draws(0, np.arange(len(texts)))
    instances, parents = task.build(pa.record_batch({"text": texts}), keys, Counter())
    firsts = instances.take(np.unique(parents, return_index=True)[1])  # The peer truncates.
    batches = [(firsts[at : at + BATCH_SIZE], keys[at : at + BATCH_SIZE]) for at in range(0, len(texts), BATCH_SIZE)]

    def collate(batch: Any) -> dict[str, Any]:
        return {name: torch.from_numpy(array) for name, array in task.layout.collate(*batch).items()}

    return timed(meter, collate, batches, PASSES)


def run_transformers(meter: Meter, texts: list[str], name: str, arrays: bool) -> Figures:
    """Examples are padded beforehand, since the collator cannot pad offsets.

    They are lists, as a tokenizer or a `datasets.Dataset` gives them, or with `arrays` already NumPy arrays.
    """
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    warnings.simplefilter("ignore")  # It says that it makes no random replacements when masking whole words.
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoded = tokenizer(
        texts,
        max_length=LENGTH,
        truncation=True,
        padding="max_length",
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        return_token_type_ids=False,
        return_tensors="np" if arrays else None,
    )
    examples = [{key: column[row] for key, column in encoded.items()} for row in range(len(texts))]
    batches = [examples[at : at + BATCH_SIZE] for at in range(0, len(texts), BATCH_SIZE)]
    return timed(meter, DataCollatorForLanguageModeling(tokenizer, whole_word_mask=True), batches, 1)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender; the median counts")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    folder = options.data / "en" / "wikipedia"
    if not folder.is_dir():
        parser.error(f"{folder} is missing; docs/performance.md describes the data folder")

    given = (read_texts(folder), options.tokenizer)
    contenders = {
        "transformers, lists": (run_transformers, *given, False),
        "transformers, arrays": (run_transformers, *given, True),
        "lazydata": (run_lazydata, *given),
    }
    one_thread = {"OMP_NUM_THREADS": "1"}  # Idle torch threads spin, which would count against the peer.
    rounds = [
        {name: measure(*work, imports=IMPORTS, environment=one_thread) for name, work in contenders.items()}
        for _ in range(options.repeats)
    ]
    results = {name: median_run([runs[name] for runs in rounds]) for name in contenders}
    for figures in results.values():
        figures["tokens_per_cpu_second"] = figures["tokens"] / figures["cpu_seconds"]
    for figures in results.values():
        figures["ratio"] = results["lazydata"]["tokens_per_cpu_second"] / figures["tokens_per_cpu_second"]
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
