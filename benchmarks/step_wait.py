"""How long a real ALBERT training step waits for its batch, from lazydata and from tuned `datasets`."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from harness import Figures, Meter, command_line, measure, report
from sop import LENGTH, SHUFFLE, WEIGHTS

WARM_UP_STEPS = 3
COLUMNS = {
    "device": ("Device", ""),
    "step_ms": ("Step, ms", ".1f"),
    "wait_ms": ("Wait, ms", ".2f"),
    "wait_share": ("Waiting", ".2%"),
}


def from_lazydata(data: Path, batch_size: int, device: str) -> Iterator[dict[str, Any]]:
    import lazydata as ld

    rows = ld.mix({name: ld.source(data / "bn" / name) for name in WEIGHTS}, weights=WEIGHTS)
    stream = rows.build(ld.SOP(data / "tokenizers" / "sahajbert", max_length=LENGTH)).shuffle(SHUFFLE)
    return iter(stream.batches(batch_size, threads=1, device=device))


def from_datasets(data: Path, batch_size: int, device: str) -> Iterator[dict[str, Any]]:
    """One worker tokenizes and cuts, as lazydata has one thread. It does not shuffle, pair or mask."""
    import datasets
    import torch
    from tokenizers import Tokenizer

    backend = Tokenizer.from_file(str(data / "tokenizers" / "sahajbert" / "tokenizer.json"))

    def instances(texts: list[str]) -> dict[str, list[list[int]]]:
        ids = [number for text in backend.encode_batch_fast(texts, add_special_tokens=False) for number in text.ids]
        return {"input_ids": [ids[at : at + LENGTH] for at in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    files = [str(file) for file in sorted(data.glob("bn/*/*.parquet"))]
    rows = datasets.IterableDataset.from_parquet(files, columns=["text"]).repeat(None)
    rows = rows.map(instances, batched=True, batch_size=32, input_columns="text", remove_columns="text")
    options = {
        "num_workers": 1,
        "prefetch_factor": 64,
        "pin_memory": device != "cpu",
        "multiprocessing_context": "fork",
    }
    for batch in torch.utils.data.DataLoader(rows.with_format("numpy"), batch_size, **options):
        ids = batch["input_ids"].to(device, non_blocking=True)
        yield {"input_ids": ids, "labels": ids, "sentence_order_label": ids[:, 0] % 2}


def train(meter: Meter, batches_of: Any, data: Path, batch_size: int, steps: int) -> Figures:
    import torch
    from transformers import AlbertConfig, AlbertForPreTraining

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = AlbertConfig(vocab_size=32_000, hidden_size=768, num_attention_heads=12, intermediate_size=3072)
    model = AlbertForPreTraining(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batches, waits, totals = batches_of(data, batch_size, device), [], []
    ended = time.perf_counter()
    for batch in islice(batches, WARM_UP_STEPS + steps):
        waits.append(time.perf_counter() - ended)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the device, so that the next wait is for data alone.
        began, ended = ended, time.perf_counter()
        totals.append(ended - began)
    batches.close()
    waited, total = sum(waits[WARM_UP_STEPS:]), sum(totals[WARM_UP_STEPS:])
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return {
        "device": name,
        "step_ms": 1e3 * total / steps,
        "wait_ms": 1e3 * waited / steps,
        "wait_share": waited / total,
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    contenders = {"lazydata": from_lazydata, "datasets": from_datasets}
    results = {
        name: measure(train, batches_of, options.data, options.batch_size, options.steps)
        for name, batches_of in contenders.items()
    }
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
