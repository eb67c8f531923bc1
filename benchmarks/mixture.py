"""Starting a mix of many sources, beside `datasets.interleave_datasets`."""

import os
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Figures, Meter, command_line, measure, report
from sop import BATCH_SIZE, DATASETS_IMPORTS, LAZYDATA_IMPORTS

COLUMNS = {
    "first_batch_seconds": ("First batch s", ".1f"),
    "seconds": ("All batches s", ".1f"),
    "peak_memory_mb": ("Peak MB", ",.0f"),
}


def timed(meter: Meter, batches: object, count: int) -> Figures:
    figures: Figures = {}
    for _ in islice(batches, count):
        figures.setdefault("first_batch_seconds", meter.seconds)
    return figures


def run_lazydata(meter: Meter, files: list[str], tokenizer: Path, count: int) -> Figures:
    """The clock includes loading the tokenizer and the kernels."""
    import lazydata as ld

    rows = ld.mix({Path(file).stem: ld.source(file) for file in files})
    return timed(meter, rows.build(ld.SOP(str(tokenizer))).shuffle(10_000).batches(BATCH_SIZE), count)


def run_datasets(meter: Meter, files: list[str], tokenizer: Path, count: int) -> Figures:
    """Rows only, with no tokenizing."""
    import datasets

    sources = [datasets.IterableDataset.from_parquet(file, columns=["text"]) for file in files]
    rows = datasets.interleave_datasets(sources, [1 / len(files)] * len(files), seed=0)
    return timed(meter, rows.iter(BATCH_SIZE), count)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--sources", type=int, default=300)
    parser.add_argument("--batches", type=int, default=1000)
    options = parser.parse_args()
    originals, tokenizer = sorted(options.data.glob("bn/*/*.parquet")), options.data / "tokenizers" / "sahajbert"
    with TemporaryDirectory() as scratch:
        files = [os.path.join(scratch, f"{number}.parquet") for number in range(options.sources)]
        for number, file in enumerate(files):
            os.symlink(originals[number % len(originals)], file)
        work, offline = (files, tokenizer, options.batches), {"HF_HUB_OFFLINE": "1"}
        measure(run_lazydata, files[:1], tokenizer, 1)  # Compiles the kernels, if that is still to do.
        results = {
            "datasets": measure(run_datasets, *work, imports=DATASETS_IMPORTS, environment=offline),
            "lazydata": measure(run_lazydata, *work, imports=LAZYDATA_IMPORTS, environment=offline),
        }
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
