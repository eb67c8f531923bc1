"""Packed GPT-2 batches from English text, against a tuned `datasets` pipeline."""

from pathlib import Path

from harness import Figures, Meter, command_line, measure, median_run, report
from sop import DATASETS_IMPORTS, LAZYDATA_IMPORTS

TOKENIZER, LENGTH, BATCH_SIZE = "openai-community/gpt2", 1024, 16
COLUMNS = {
    "tokens_per_cpu_second": ("Tokens per CPU s", ",.0f"),
    "ratio": ("Times datasets", ".1f"),
    "cpu_seconds": ("CPU s", ".2f"),
    "peak_memory_mb": ("Peak MB", ",.0f"),
}


def run_lazydata(meter: Meter, corpus: Path) -> Figures:
    import lazydata as ld

    stream = ld.source(corpus).build(ld.Causal(TOKENIZER, max_length=LENGTH)).shuffle(10_000)
    loader = stream.batches(BATCH_SIZE, epochs=1)
    meter.restart()
    for _ in loader:
        pass
    return {"tokens": loader.stats()["tokens"]}


def run_datasets(meter: Meter, corpus: Path) -> Figures:
    """Tokenizes, joins with EOS and cuts. It does not shuffle or make positions and labels."""
    import datasets
    import numpy as np
    import tokenizers
    import torch

    backend = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    end, tokens = backend.token_to_id("<|endoftext|>"), 0

    def pack(rows: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
        nonlocal tokens
        encodings = backend.encode_batch_fast(rows["text"], add_special_tokens=False)
        ids = np.concatenate([[*encoding.ids, end] for encoding in encodings])
        tokens += len(ids)
        return {"input_ids": list(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    files, features = sorted(map(str, corpus.glob("*.parquet"))), datasets.Features({"text": datasets.Value("string")})
    rows = datasets.IterableDataset.from_parquet(files, columns=["text"], features=features)
    sequences = rows.map(pack, batched=True, batch_size=256, remove_columns=["text"])
    meter.restart()
    for batch in sequences.iter(BATCH_SIZE):
        torch.from_numpy(np.stack(batch["input_ids"]))
    return {"tokens": tokens}


def main() -> None:
    options = command_line(__doc__).parse_args()
    corpus = options.data / "en" / "wikipedia"
    contenders = {"datasets": (run_datasets, DATASETS_IMPORTS), "lazydata": (run_lazydata, LAZYDATA_IMPORTS)}
    results = {
        name: median_run([measure(work, corpus, imports=imports) for _ in range(3)])
        for name, (work, imports) in contenders.items()
    }
    for figures in results.values():
        figures["tokens_per_cpu_second"] = figures["tokens"] / figures["cpu_seconds"]
        figures["ratio"] = figures["tokens_per_cpu_second"] / results["datasets"]["tokens_per_cpu_second"]
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
