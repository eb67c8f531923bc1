"""Masked sentence-order batches from two Bengali corpora, against a `datasets` pipeline that only tokenizes."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Figures, Meter, command_line, measure, median_run, report

WEIGHTS = {"wikipedia": 0.23, "prose": 0.77}
LENGTH = 512
BATCH_SIZE = 32
SHUFFLE = 10_000

LAZYDATA_IMPORTS = ("lazydata.recipe", "lazydata.feed.loader", "transformers.models.auto.tokenization_auto")
DATASETS_IMPORTS = ("datasets", "tokenizers", "torch")
COLUMNS = {
    "tokens_per_cpu_second": ("Tokens per CPU s", ",.0f"),
    "ratio": ("Times datasets", ".1f"),
    "cpu_seconds": ("CPU s", ".2f"),
    "prepare_seconds": ("Set-up s", ".2f"),
    "first_batch_seconds": ("First batch s", ".2f"),
    "peak_memory_mb": ("Peak MB", ",.0f"),
}


def run_lazydata(meter: Meter, corpora: Path, tokenizer: Path) -> Figures:
    """One epoch."""
    import lazydata as ld

    rows = ld.mix({name: ld.source(corpora / name) for name in WEIGHTS}, weights=WEIGHTS)
    stream = rows.build(ld.SOP(str(tokenizer), max_length=LENGTH)).shuffle(SHUFFLE)
    with stream.batches(BATCH_SIZE, epochs=1) as loader:
        figures = {"prepare_seconds": meter.seconds, "prepare_cpu_seconds": meter.cpu_seconds}
        meter.restart()
        for _ in loader:
            figures.setdefault("first_batch_seconds", meter.seconds)
        return {**loader.stats(), **figures}


def run_datasets(meter: Meter, corpora: Path, tokenizer: Path) -> Figures:
    """The least work that yields batches: no mix, shuffle, sentences, special tokens or masks."""
    import datasets
    import numpy as np
    import tokenizers
    import torch

    backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    tokens = 0

    def cut(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        documents = (encoding.ids for encoding in backend.encode_batch_fast(rows["text"], add_special_tokens=False))
        return {"input_ids": [ids[at : at + LENGTH] for ids in documents for at in range(0, len(ids), LENGTH)]}

    files = [str(file) for name in WEIGHTS for file in sorted((corpora / name).glob("*.parquet"))]
    features = datasets.Features({"text": datasets.Value("string")})
    rows = datasets.IterableDataset.from_parquet(files, columns=["text"], features=features)
    pieces = rows.map(cut, batched=True, batch_size=256, remove_columns=["text"])
    figures = {"prepare_seconds": meter.seconds, "prepare_cpu_seconds": meter.cpu_seconds}
    meter.restart()
    for batch in pieces.iter(BATCH_SIZE):
        padded = np.zeros((len(batch["input_ids"]), LENGTH), np.int64)
        for row, ids in zip(padded, batch["input_ids"], strict=True):
            row[: len(ids)] = ids
            tokens += len(ids)
        torch.from_numpy(padded)
        figures.setdefault("first_batch_seconds", meter.seconds)
    return {"tokens": tokens, **figures}


def copy_corpora(corpora: Path, target: Path, copies: int) -> Path:
    for name in WEIGHTS:
        (target / name).mkdir(parents=True)
        for file in (corpora / name).glob("*.parquet"):
            for copy in range(copies):
                shutil.copyfile(file, target / name / f"train-{copy}-{file.name}")
    return target


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of the two contenders; the median counts")
    parser.add_argument("--copies", type=int, default=10, help="the size of the larger data, in copies of the corpora")
    options = parser.parse_args()
    if min(options.repeats, options.copies) < 1:
        parser.error("--repeats and --copies must be at least 1")
    corpora, tokenizer = options.data / "bn", options.data / "tokenizers" / "sahajbert"
    for needed in (*(corpora / name for name in WEIGHTS), tokenizer / "tokenizer.json"):
        if not needed.exists():
            parser.error(f"{needed} is missing; docs/performance.md describes the data folder")

    with TemporaryDirectory() as scratch:
        # The first run finds this cache empty and fills it for the rest.
        environment = {"NUMBA_CACHE_DIR": str(Path(scratch, "kernels")), "HF_HUB_OFFLINE": "1"}

        def ours(folder: Path) -> Figures:
            return measure(run_lazydata, folder, tokenizer, imports=LAZYDATA_IMPORTS, environment=environment)

        def theirs() -> Figures:
            return measure(run_datasets, corpora, tokenizer, imports=DATASETS_IMPORTS, environment=environment)

        first_ever = ours(corpora)
        rounds = [(theirs(), ours(corpora)) for _ in range(options.repeats)]
        results = {
            "datasets": median_run([run for run, _ in rounds]),
            "lazydata": median_run([run for _, run in rounds]),
            "lazydata, first ever": first_ever,
            f"lazydata, {options.copies}x data": ours(copy_corpora(corpora, Path(scratch, "more"), options.copies)),
        }

    for figures in results.values():
        # The baseline adds no special tokens, so lazydata gets no credit for [CLS] and two [SEP].
        figures["text_tokens"] = figures["tokens"] - 3 * figures.get("instances", 0)
        figures["tokens_per_cpu_second"] = figures["text_tokens"] / figures["cpu_seconds"]
        figures["ratio"] = figures["tokens_per_cpu_second"] / results["datasets"]["tokens_per_cpu_second"]
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
