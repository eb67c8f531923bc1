"""What one rank's reading costs as the ranks, files, sources and data grow. It prints a table in Markdown.

The corpora are links to a few files of English Wikipedia. The bytes that were read are counted by Linux.
"""

import json
import os
import random
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from harness import Figures, Meter, command_line, measure, report
from sop import LAZYDATA_IMPORTS

MB = 1 << 20
FILE_BYTES, USED_BYTES = 16 * MB, 40 * MB  # At size 1, before compression.
MOST_READ = 2  # A run also ends once it has read this many times the bytes that it was to use.
MOST_FILES = 30_000  # In all sources together. Listing more would take most of the time.
BATCH_SIZE, WINDOW = 64, 1000
FORMATS = ("jsonl", "jsonl.zst", "jsonl.gz", "parquet")
COLUMNS = {
    "first_read_mb": ("Read at the start, MB", ",.0f"),
    "read_over_used": ("Then read over used", ".1f"),
    "peak_memory_mb": ("Memory, MB", ",.0f"),
    "first_batch_seconds": ("First batch, s", ".1f"),
    "resume_seconds": ("Resume, s", ".1f"),
    "state_kb": ("State, kB", ",.1f"),
}


class Shape(NamedTuple):
    format: str
    files: int
    """The files in each source."""
    sources: int
    ranks: int


def write_file(path: Path, data: Path, size: int) -> int:
    """Write rows of five random paragraphs each, about `size` times `FILE_BYTES` in all, and return their number."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    articles = pq.read_table(data / "en" / "wikipedia", columns=["text"])["text"].to_pylist()
    paragraphs = [paragraph for article in articles for paragraph in article.splitlines() if paragraph]
    count, choices = size * FILE_BYTES * len(paragraphs) // (5 * sum(map(len, paragraphs))), random.Random(0).choices
    texts = ["\n".join(choices(paragraphs, k=5)) for _ in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=500)
        return count
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    codec = {".zst": "zstd", ".gz": "gzip"}.get(path.suffix)
    path.write_bytes(pa.Codec(codec, 3).compress(lines) if codec else lines)  # Level 3 is the zstd command's default.
    return count


def folder_of_links(original: Path, files: int) -> Path:
    """Return a folder beside `original` that has `files` links to it."""
    if not (folder := original.with_name(str(files))).exists():
        folder.mkdir()
        for number in range(files):
            os.link(original, folder / f"{number:05}-{original.name}")
    return folder


def read_and_resume(meter: Meter, shape: Shape, folder: Path, rows: int, row_bytes: float, window: int) -> Figures:
    """Take `rows` rows, which are stored in `row_bytes` bytes each, on the middle rank. Then resume from there."""
    import psutil

    import lazydata as ld

    def loader() -> Any:
        mix = ld.mix({f"source{number}": ld.source(folder, columns=["text"]) for number in range(shape.sources)})
        stream = mix.shuffle(window) if window else mix
        return stream.batches(BATCH_SIZE, rank=shape.ranks // 2, world_size=shape.ranks)

    def bytes_read() -> int:
        return psutil.Process().io_counters().read_chars

    next(iter(ld.source(next(folder.iterdir())).batches(1, steps=1)))  # Loads the kernels.
    meter.restart()
    before = bytes_read()
    with loader() as first:
        batches = iter(first)
        next(batches)
        figures, start, used = {"first_batch_seconds": meter.seconds}, bytes_read(), 0
        figures["first_read_mb"] = (start - before) / MB
        while used < rows and bytes_read() - start < MOST_READ * rows * row_bytes:
            used += len(next(batches)["text"])
        figures |= {"read_over_used": (bytes_read() - start) / (used * row_bytes), "rows": used}
        figures["peak_memory_mb"], state = meter.peak_megabytes, first.state_dict()
    meter.restart()
    with loader() as second:
        second.load_state_dict(state)
        next(iter(second))
        return figures | {"resume_seconds": meter.seconds, "state_kb": len(json.dumps(second.state_dict())) / 1000}


def print_markdown(results: dict[Shape, list[Figures]]) -> None:
    """Print a row for each shape. A cell has a figure for each size."""
    headings = ["Format", "Files in a source", "Sources", "Ranks", *(heading for heading, _ in COLUMNS.values())]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for shape, runs in results.items():
        cells = [" / ".join(format(run[name], spec) for run in runs) for name, (_, spec) in COLUMNS.items()]
        print(f"| {' | '.join([f'`{shape.format}`', *(f'{count:,}' for count in shape[1:]), *cells])} |")


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:2])
    parser.add_argument("--files", nargs="+", type=int, default=[30, 2000], help="in each source")
    parser.add_argument("--sources", nargs="+", type=int, default=[1, 100])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 256, 1024])
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10], help="multiply the files' size and the run")
    parser.add_argument("--shuffle", type=int, default=WINDOW, help="the window, or 0 for no shuffle")
    options = parser.parse_args()
    results: dict[Shape, list[Figures]] = {}
    for ending, size in product(options.formats, options.sizes):
        with TemporaryDirectory() as scratch:
            original = Path(scratch, f"part.{ending}")
            file_rows = write_file(original, options.data, size)
            work = file_rows * USED_BYTES // FILE_BYTES, original.stat().st_size / file_rows, options.shuffle
            for files, sources, ranks in product(options.files, options.sources, options.ranks):
                shape = Shape(ending, min(files, MOST_FILES // sources), sources, ranks)
                folder = folder_of_links(original, shape.files)
                figures = measure(read_and_resume, shape, folder, *work, imports=LAZYDATA_IMPORTS)
                shown = ", ".join(f"{name} {figures[name]:{spec}}" for name, (_, spec) in COLUMNS.items())
                print(f"{shape} at size {size}: {shown}", file=sys.stderr)
                results.setdefault(shape, []).append({**figures, "size": size})
    if options.json:
        named = {f"{shape} at size {run['size']}": run for shape, runs in results.items() for run in runs}
        report(named, COLUMNS, as_json=True)
    else:
        print_markdown(results)


if __name__ == "__main__":
    main()
