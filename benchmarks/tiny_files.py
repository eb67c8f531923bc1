"""One epoch over thousands of tiny local files, listing included, beside streaming `datasets`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Figures, Meter, command_line, measure, median_run, report

BATCH_SIZE, ROWS_PER_FILE = 32, 4
BUILDERS = {"jsonl": "json", "txt": "text", "csv": "csv", "parquet": "parquet"}
COLUMNS = {
    "cpu_seconds": ("CPU s", ".2f"),
    "seconds": ("Wall s", ".2f"),
    "first_batch_seconds": ("First batch, s", ".2f"),
    "lead": ("Times datasets", ".1f"),
}


def write_files(data: Path, folder: Path, ending: str, count: int) -> Path:
    """Each has a few paragraphs of English Wikipedia."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    articles = pq.read_table(data / "en" / "wikipedia", columns=["text"])["text"].to_pylist()
    lines = [line for article in articles for line in article.splitlines() if len(line.strip()) > 80]
    folder.mkdir()
    for number in range(count):
        texts = [lines[(number * ROWS_PER_FILE + row) % len(lines)] for row in range(ROWS_PER_FILE)]
        path = folder / f"{number:05}.{ending}"
        if ending in ("parquet", "csv"):
            (pq.write_table if ending == "parquet" else pyarrow.csv.write_csv)(pa.table({"text": texts}), path)
        else:
            rows = [json.dumps({"text": text}) for text in texts] if ending == "jsonl" else texts
            path.write_text("\n".join(rows) + "\n", encoding="utf-8")
    return folder


def epoch(meter: Meter, library: str, folder: Path, ending: str, shuffle: int) -> Figures:
    """An untimed epoch over one file comes first, so that neither loads code on the clock."""

    def batches(files: Path):
        if library == "lazydata":
            import lazydata as ld

            rows = ld.source(files, columns=["text"])
            return (rows.shuffle(shuffle) if shuffle else rows).batches(BATCH_SIZE, epochs=1, threads=1)
        import datasets

        rows = datasets.load_dataset(BUILDERS[ending], data_files=str(files), split="train", streaming=True)
        return (rows.shuffle(0, buffer_size=shuffle) if shuffle else rows).iter(BATCH_SIZE)

    list(batches(folder / f"00000.{ending}"))
    meter.restart()
    coming = iter(batches(folder / f"*.{ending}"))
    rows, first = len(next(coming)["text"]), meter.seconds
    return {"rows": rows + sum(len(batch["text"]) for batch in coming), "first_batch_seconds": first}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--formats", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--shuffle", type=int, default=0, help="the window of both")
    parser.add_argument("--repeats", type=int, default=3)
    options, results = parser.parse_args(), {}
    with TemporaryDirectory() as scratch:
        environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": scratch, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        for ending in options.formats:
            folder = write_files(options.data, Path(scratch, ending), ending, options.files)
            runs: dict[str, list[Figures]] = {"lazydata": [], "datasets": []}
            for library in [*runs] * options.repeats:
                runs[library].append(measure(epoch, library, folder, ending, options.shuffle, environment=environment))
            ours, theirs = map(median_run, runs.values())
            assert ours["rows"] == theirs["rows"], "the two read different rows"
            ours["lead"] = theirs["cpu_seconds"] / ours["cpu_seconds"]
            results |= {f"{ending}, lazydata": ours, f"{ending}, datasets": theirs}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
