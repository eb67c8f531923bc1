"""Every task and step on text through each way in, beside streaming `datasets`; and how long the commands take."""

import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, command_line, measure, report
from interfaces.cases import CASES, DECODER, LENGTH, OPTIONS, T5
from interfaces.inputs import FILES, columns_of, write_inputs
from interfaces.ways import BATCH_SIZE, WAYS, drained

IMPORTS = ["torch", "transformers", "lazydata.stream", "lazydata.feed.loader"]
PEER_ROWS = 5000
COLUMNS = {
    "rows_per_cpu_second": ("Rows per CPU s", ",.0f"),
    "lead": ("Times datasets", ".1f"),
    "first_batch_seconds": ("First batch, s", ".2f"),
    "their_first_batch_seconds": ("Theirs", ".2f"),
    "memory_mb": ("MB", ".0f"),
    **{way: (way, ".0%") for way in WAYS if way != "loop"},
    "with_option": ("Of the rate without", ".0%"),
    "command_seconds": ("Command, s", ".2f"),
}


def tokenizer_of(name: str | None) -> Any:
    from transformers import AutoTokenizer

    tokenizer = name and AutoTokenizer.from_pretrained(name)
    if name == T5:
        tokenizer.add_tokens([f"<extra_id_{number}>" for number in reversed(range(100))], special_tokens=True)
    return tokenizer


def with_lazydata(meter: Meter, name: str, folder: Path, rows: int, ways: list[str]) -> Figures:
    """The first pass gives the cost, the first batch and the memory. Each way is then compared with a further pass."""
    import lazydata as ld

    warnings.simplefilter("ignore")
    case, tokenizer = CASES[name], tokenizer_of(CASES[name].tokenizer)
    meter.restart()
    stream = case.ours(ld, ld.source(folder / FILES[case.file]), tokenizer, folder).shuffle()
    loader = stream.batches(BATCH_SIZE, epochs=1)
    set_up, batches = meter.cpu_seconds, iter(loader)
    next(batches)
    found = {"first_batch_seconds": meter.seconds}
    for _ in batches:
        pass
    found |= {"rows_per_cpu_second": rows / (meter.cpu_seconds - set_up), "memory_mb": meter.peak_megabytes}
    return found | {way: WAYS["loop"](stream) / WAYS[way](stream) for way in ways}


def with_datasets(meter: Meter, name: str, folder: Path) -> Figures:
    """It gets the first rows only, as its rate does not change with more."""
    import datasets
    import transformers
    from torch.utils.data import DataLoader

    case, tokenizer = CASES[name], tokenizer_of(CASES[name].tokenizer)
    path, collator = folder / FILES[case.file], getattr(transformers, case.collator)
    collate = list if not tokenizer else collator() if "Default" in case.collator else collator(tokenizer)
    builder, columns, counted = path.name.split(".")[1].removesuffix("l"), columns_of(case.file), []
    meter.restart()
    rows = datasets.load_dataset(
        builder, data_files=str(path), split="train", streaming=True, cache_dir=folder / "cache"
    )
    function, set_up = case.theirs(tokenizer, folder), meter.cpu_seconds

    def counting(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        counted.append(len(batch[columns[0]]))
        return function(batch)

    mapped = rows.take(PEER_ROWS).map(counting, batched=True, remove_columns=columns).shuffle(buffer_size=1000)
    batches = iter(DataLoader(mapped, BATCH_SIZE, collate_fn=collate))
    next(batches)
    first = meter.seconds
    for _ in batches:
        pass
    return {"first_batch_seconds": first, "rows_per_cpu_second": sum(counted) / (meter.cpu_seconds - set_up)}


def with_option(meter: Meter, name: str, folder: Path) -> Figures:
    """Return the rate per CPU second with one of `OPTIONS`, as a share of that without it. Both follow a first pass."""
    import lazydata as ld

    warnings.simplefilter("ignore")
    task, of_task, of_batches = OPTIONS[name]
    rows, tokenizer, spent = ld.source(folder / FILES[CASES[task].file]), tokenizer_of(CASES[task].tokenizer), []
    for task_options, options in ({}, {"batch_size": BATCH_SIZE}), (of_task, {"batch_size": BATCH_SIZE} | of_batches):
        stream = rows.build(getattr(ld, task)(tokenizer, max_length=LENGTH, **task_options)).shuffle()
        for _ in range(2):
            meter.restart()
            drained(stream.batches(**options, epochs=1))
        spent.append(meter.cpu_seconds)
    return {"with_option": spent[0] / spent[1]}


def figures_of(case: str, folder: Path, rows: int, ways: list[str]) -> Figures:
    ours = measure(with_lazydata, case, folder, rows, ways, imports=IMPORTS)
    if CASES[case].theirs:
        theirs = measure(with_datasets, case, folder, imports=[*IMPORTS[:2], "datasets"])
        ours["lead"] = ours["rows_per_cpu_second"] / theirs["rows_per_cpu_second"]
        ours["their_first_batch_seconds"] = theirs["first_batch_seconds"]
    return ours


def medians(repeats: int, run: Callable[..., Figures], *arguments: Any) -> Figures:
    runs = [run(*arguments) for _ in range(repeats)]
    return {key: median(figures[key] for figures in runs) for key in runs[0]}


def commands(folder: Path) -> dict[str, Figures]:
    import lazydata as ld

    recipe = folder / "recipe.yaml"
    recipe.write_text(f"sources: {{a: {{path: {FILES['text']}}}}}\ntask: {{name: causal, tokenizer: {DECODER}}}")
    with ld.serve(ld.load(recipe), folder / "ledger", port=0) as server:
        lines = {f"import {module}": ["-c", f"import {module}"] for module in ("lazydata", "datasets")}
        for words in ["--help"], ["status", server.address], ["inspect", str(recipe)]:
            lines[f"lazydata {words[0]}"] = ["-m", "lazydata", *words]
        results = {}
        for name, words in lines.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *words], check=True, capture_output=True)
            results[name] = {"command_seconds": time.perf_counter() - start}
    return results


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[3000, 30_000, 300_000], help="the sizes of the input")
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES))
    parser.add_argument("--ways", nargs="*", default=list(WAYS)[1:], choices=list(WAYS)[1:])
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many runs")
    options, results = parser.parse_args(), {}
    for rows in options.rows:
        with TemporaryDirectory() as name:
            write_inputs(options.data, folder := Path(name), rows)
            for case in options.cases:
                if rows == options.rows[0]:  # Fills the caches of kernels and tokenizers.
                    measure(with_lazydata, case, folder, rows, [])
                results[f"{case}, {rows:,}"] = medians(options.repeats, figures_of, case, folder, rows, options.ways)
                print(f"timed {case} on {rows:,} rows", file=sys.stderr)
            if rows == options.rows[-1]:
                for option in (option for option, (task, *_) in OPTIONS.items() if task in options.cases):
                    results[option] = medians(options.repeats, measure, with_option, option, folder)
                results |= commands(folder)
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
