"""What the service costs a peer: bytes for each token, and CPU time before the first batch. All on loopback."""

import csv
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from harness import Figures, Meter, command_line, measure, report
from service import OFFLINE, served

BATCHES = 24
SIZES = (32, 512), (32, 128), (8, 128)  # Items in a batch, and the most tokens in an item.
STARTED = "SOP, sahajBERT", "Causal, GPT-2", "Chat, SmolLM2", "Spans, T5"
MULTILINGUAL, SMOL = "google-bert/bert-base-multilingual-cased", "HuggingFaceTB/SmolLM3-3B"
BERT, T5, CHAT = "google-bert/bert-base-uncased", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = {
    **{f"bytes_{size}x{length}": (f"Bytes a token, {size} x {length}", ".2f") for size, length in SIZES},
    "bytes_per_row": ("Bytes a row", ",.0f"),
    "cold_cpu_seconds": ("Start CPU s, cold", ".2f"),
    "warm_cpu_seconds": ("Warm", ".2f"),
}


def recipes(data: Path, length: int) -> dict[str, dict[str, Any]]:
    def recipe(path: str, name: str, tokenizer: object, **options: Any) -> dict[str, Any]:
        lengths = {"max_input": length} if name in ("spans", "seq2seq") else {"max_length": length}
        task = {"name": name, "tokenizer": str(tokenizer), **lengths, **options}
        return {"sources": {"rows": {"path": str(data / path)}}, "task": task, "shuffle": 2000}

    sahajbert, problems = data / "tokenizers" / "sahajbert", "chat/gsm8k_train.jsonl.gz"
    with (data / "classify" / "banking77-train.csv").open(newline="") as file:
        labels = sorted({row["category"] for row in csv.DictReader(file)})
    chat = recipe(problems, "chat", CHAT)
    chat["sources"]["rows"]["columns"] = {"question": "instruction", "answer": "output"}
    return {
        "SOP, sahajBERT": recipe("bn/wikipedia", "sop", sahajbert),
        "SOP, mBERT": recipe("bn/wikipedia", "sop", MULTILINGUAL),
        "MLM, sahajBERT": recipe("bn/prose", "mlm", sahajbert),
        "MLM, mBERT": recipe("bn/prose", "mlm", MULTILINGUAL),
        "Causal, GPT-2": recipe("en/wikipedia", "causal", "openai-community/gpt2", isolate=True),
        "Causal, SmolLM3": recipe("en/wikipedia", "causal", SMOL, isolate=True),
        "Spans, T5": recipe("en/wikipedia", "spans", T5),
        "Chat, SmolLM2": chat,
        "QA, BERT": recipe("squad/dev-v1.1.json", "qa", BERT, overlap=length // 4, max_question=32),
        "Seq2Seq, T5": recipe(problems, "seq2seq", T5, inputs="question", targets="answer"),
        "Classify, BERT": recipe("classify/banking77-train.csv", "classify", BERT, label="category", labels=labels),
        "Rows": {"sources": {"rows": {"path": str(data / problems)}}, "shuffle": 2000},
    }


def fetched(recipe: Path, batch_size: int) -> Iterator[tuple[Any, int]]:
    """The items of a lane's first batches as a server would send them, each with its number of tokens."""
    from contextlib import closing

    import lazydata as ld
    from lazydata.order.budget import Budget
    from lazydata.order.cutter import BatchCutter
    from lazydata.order.slots import ALONE
    from lazydata.plan.job import Job
    from lazydata.service.items import Items

    job = Job(ld.load(recipe)._plan, Budget(batch_size), 0, None, lanes=1)
    job.prepare()
    with closing(job.open(job.start(ALONE), active_lanes=1)) as runtime:
        for chunk in islice(BatchCutter(job.plan, runtime.lane(0), None, job.budget), BATCHES):
            names = {"input_ids", "labels"}.intersection(chunk.data.schema.names)
            if not any(padding.column == "labels" for padding in getattr(job.forms[0].layout, "others", ())):
                names.discard("labels")
            tokens = sum(len(chunk.data[name].flatten()) for name in names)
            yield Items(chunk.data, chunk.keys, chunk.sources), tokens


def wire_bytes(recipe: Path, batch_size: int) -> float:
    """The encoder's bytes for each token, or for each bare row, with one batch in a reply."""
    from lazydata.service.items import encode

    batches = list(fetched(recipe, batch_size))
    size = sum(buffer.size for items, _ in batches for buffer in encode([items]))
    return size / sum(tokens or len(items.data) for items, tokens in batches)


def run_peer(meter: Meter, address: str, batches: int) -> Figures:
    start = time.process_time()
    import lazydata as ld

    with ld.connect(address, 32) as loader:
        next(iter(loader))
        seconds = time.process_time() - start
        for _ in islice(loader, batches):
            pass
    return {"start_cpu_seconds": seconds}


def start_up(recipe: Path) -> Figures:
    """A new peer's CPU time from `import torch` to its first batch. The first peer goes on until it has compiled."""
    figures = {}
    with served(recipe, "--lanes=2") as (address, _), TemporaryDirectory() as cache:
        for name, batches in ("cold", 300), ("warm", 0):
            environment = OFFLINE | {"NUMBA_CACHE_DIR": cache}
            peer = measure(run_peer, address, batches, imports=["torch"], environment=environment)
            figures[f"{name}_cpu_seconds"] = peer["start_cpu_seconds"]
    return figures


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", choices=("bytes", "start"))
    options = parser.parse_args()
    results: dict[str, Figures] = {}
    with TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.yaml")
        for size, length in SIZES if options.only != "start" else ():
            for name, content in recipes(options.data, length).items():
                recipe.write_text(yaml.safe_dump(content))
                figure = f"bytes_{size}x{length}" if "task" in content else "bytes_per_row"
                if figure not in results.setdefault(name, {}):
                    results[name][figure] = wire_bytes(recipe, size)
        for name in STARTED if options.only != "bytes" else ():
            recipe.write_text(yaml.safe_dump(recipes(options.data, 512)[name]))
            results.setdefault(name, {}).update(start_up(recipe))
    columns = {key: column for key, column in COLUMNS.items() if any(key in row for row in results.values())}
    report(results, columns, as_json=options.json)


if __name__ == "__main__":
    main()
