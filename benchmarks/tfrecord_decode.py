"""Decoding TFRecord files to columns, against the `tfrecord` package."""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Figures, Meter, command_line, measure, median_run, report

SAMPLES = {"BERT features": "bert_squad_eval.tf_record", "T5 text and ids": "generated/squad_t5.tfrecord"}
COLUMNS = {
    "records_per_cpu_second": ("Records per CPU s", ",.0f"),
    "megabytes_per_cpu_second": ("MB per CPU s", ",.0f"),
    "ratio": ("Times tfrecord", ".1f"),
    "peak_memory_mb": ("Peak MB", ",.0f"),
}


def run_lazydata(meter: Meter, warm_up: Path, path: Path) -> Figures:
    """Every feature of every record as Arrow lists, with both checksums verified."""
    from lazydata.sources.base.session import Session
    from lazydata.sources.source import make_source

    def count(path: Path) -> int:
        session = Session()
        reader = make_source(str(path)).open(session, None)
        blocks = range(len(reader.blocks(0)))
        records = sum(len(batch) for block in blocks for batch in reader.read(0, block, slice(0, None)))
        session.close()
        return records

    count(warm_up)  # Loads the kernels.
    meter.restart()
    return {"records": count(path)}


def run_tfrecord(meter: Meter, path: Path) -> Figures:
    """Every feature of every record as NumPy arrays. The package verifies no checksum."""
    from tfrecord.reader import tfrecord_loader

    meter.restart()
    return {"records": sum(1 for _ in tfrecord_loader(str(path), None))}


def write_copies(sample: Path, path: Path, megabytes: int) -> int:
    records = sample.read_bytes()
    return path.write_bytes(records * (megabytes * 10**6 // len(records)))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of the two contenders; the median counts")
    parser.add_argument("--megabytes", type=int, default=64, help="the size to which each sample is repeated")
    options = parser.parse_args()
    if min(options.repeats, options.megabytes) < 1:
        parser.error("--repeats and --megabytes must be at least 1")

    results = {}
    for name, file in SAMPLES.items():
        sample = options.data / "tfrecord" / file
        if not sample.exists():
            parser.error(f"{sample} is missing; docs/performance.md describes the data folder")
        with TemporaryDirectory() as scratch:
            path, warm_up = Path(scratch, "copies.tfrecord"), Path(scratch, "two-blocks.tfrecord")
            size = write_copies(sample, path, options.megabytes)
            write_copies(sample, warm_up, 5)
            rounds = [
                (
                    measure(run_tfrecord, path, imports=["tfrecord"]),
                    measure(run_lazydata, warm_up, path, imports=["lazydata.sources.source"]),
                )
                for _ in range(options.repeats)
            ]
        theirs, ours = (median_run(runs) for runs in zip(*rounds, strict=True))
        if theirs["records"] != ours["records"]:
            raise SystemExit(f"the contenders read {theirs['records']} and {ours['records']} records of {sample}")
        for contender, figures in ("tfrecord", theirs), ("lazydata", ours):
            figures["records_per_cpu_second"] = figures["records"] / figures["cpu_seconds"]
            figures["megabytes_per_cpu_second"] = size / 10**6 / figures["cpu_seconds"]
            figures["ratio"] = theirs["cpu_seconds"] / figures["cpu_seconds"]
            results[f"{name}, {contender}"] = figures
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
