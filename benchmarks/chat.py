"""Conversations with loss on the assistant's turns, beside TRL's preparation of the same files."""

import gzip
import json
from itertools import cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from harness import Figures, Meter, command_line, measure, median_run, report

MODEL, LENGTH, BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 8
IMPORTS = ["torch", "trl.trainer.sft_trainer", "lazydata.feed.loader", "lazydata.tasks.chat.chat"]
COLUMNS = {
    "rate": ("Tokens per CPU s", ",.0f"),
    "lead": ("Times TRL", ".1f"),
    "lead_with_set_up": ("With set-up", ".1f"),
    "first_batch_seconds": ("First batch, s", ".2f"),
    "padding": ("Padding", ".2%"),
}


def corpora(data: Path) -> dict[str, list[str]]:
    """As lines of JSON."""

    def lines(name: str, texts: Any) -> list[str]:
        rows = map(json.loads, gzip.decompress((data / "chat" / name).read_bytes()).splitlines())
        turns = (zip(cycle(["user", "assistant"]), texts(row), strict=False) for row in rows)
        return [
            json.dumps({"messages": [{"role": role, "content": text} for role, text in turns_of_row]}) + "\n"
            for turns_of_row in turns
        ]

    return {
        "GSM8K": lines("gsm8k_train.jsonl.gz", lambda row: [row["question"], row["answer"]]),
        "MT-Bench-101": lines(
            "mtbench101.jsonl.gz", lambda row: [turn for exchange in row["history"] for turn in exchange.values()]
        ),
    }


def with_lazydata(
    meter: Meter, path: Path, model: str, pack: bool, batches: int | None = None, shuffles_rows: bool = False
) -> Figures:
    from transformers import AutoTokenizer

    import lazydata as ld

    tokenizer = AutoTokenizer.from_pretrained(model)
    meter.restart()
    rows, task = ld.source(path), ld.Chat(tokenizer, max_length=LENGTH, pack=pack)
    stream = rows.shuffle(10_000).build(task) if shuffles_rows else rows.build(task).shuffle(10_000)
    with stream.batches(BATCH_SIZE, epochs=1, lanes=None if batches else 1, threads=None if batches else 1) as loader:
        set_up, set_up_seconds = meter.cpu_seconds, meter.seconds
        meter.restart()
        positions = sum(batch["input_ids"].numel() for batch in islice(loader, batches))
        stats = loader.stats()
    first = {"first_batch_seconds": set_up_seconds + stats["first_batch_seconds"]}
    padding = {"padding": 1 - stats["tokens"] / positions} if pack and not batches else {}
    return {"tokens": stats["tokens"], "set_up": set_up} | first | padding


def with_trl(meter: Meter, path: Path, model: str, pack: bool) -> Figures:
    """Only its preparation is timed: not loading the file, and not collating."""
    import datasets
    import transformers
    import trl

    class Timed(trl.SFTTrainer):
        def _prepare_dataset(self, *arguments: Any) -> Any:
            meter.restart()
            prepared = super()._prepare_dataset(*arguments)
            clocks.update(cpu_seconds=meter.cpu_seconds, first_batch_seconds=meter.seconds)
            return prepared

    clocks: Figures = {}
    tokenizer, scratch = transformers.AutoTokenizer.from_pretrained(model), mkdtemp(dir=path.parent)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    tiny = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = trl.SFTConfig(
        scratch, assistant_only_loss=True, packing=pack, max_length=LENGTH, use_cpu=True, report_to=[]
    )
    rows = datasets.Dataset.from_json(str(path), cache_dir=scratch)
    prepared = Timed(tiny, settings, train_dataset=rows, processing_class=tokenizer).train_dataset
    return clocks | {"tokens": sum(map(len, prepared["input_ids"]))}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the file for the time to the first batch")
    options, results = parser.parse_args(), {}
    environment = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    with TemporaryDirectory() as scratch:
        path, texts = Path(scratch, "rows.jsonl"), corpora(options.data)
        for name, lines in texts.items():
            path.write_text("".join(lines), encoding="utf-8")
            for pack in False, True:
                runs: dict[Any, list[Figures]] = {with_lazydata: [], with_trl: []}
                for work in [*runs] * options.repeats:
                    runs[work].append(
                        measure(work, path, options.model, pack, imports=IMPORTS, environment=environment)
                    )
                ours, theirs = map(median_run, runs.values())
                if ours["tokens"] != theirs["tokens"]:
                    raise RuntimeError(f"the two gave {ours['tokens']} and {theirs['tokens']} tokens")
                ours["lead"] = theirs["cpu_seconds"] / ours["cpu_seconds"]
                ours["lead_with_set_up"] = theirs["cpu_seconds"] / (ours["cpu_seconds"] + ours["set_up"])
                for contender, run in ("lazydata", ours), ("TRL", theirs):
                    rate = run["tokens"] / run["cpu_seconds"]
                    results[f"{name}{', packed' * pack}: {contender}"] = run | {"rate": rate}
        with path.open("w", encoding="utf-8") as file:
            file.writelines(islice(cycle(texts["GSM8K"]), options.rows))
        for pack, shuffles_rows in product([False, True], [True, False]):
            found = measure(with_lazydata, path, options.model, pack, 1, shuffles_rows, imports=IMPORTS)
            results[f"{options.rows:,} rows{', packed' * pack}, shuffled {'first' if shuffles_rows else 'last'}"] = (
                found
            )
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
