"""A long run from a stand-in Hub on which 5% of requests fail, beside `datasets`."""

import logging
import statistics
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from harness import Figures, Meter, command_line, measure, report
from network import open_rows, serving, write_copies

FILES, FILE_BYTES = 24, 20e6  # More than the caches of fetched bytes hold.
CORE_SHARE = 0.1  # For each of the two contenders.
SAMPLES = 120
COLUMNS = {
    "batches": ("Batches", ",d"),
    "requests": ("Requests", ",d"),
    "failed": ("Failed", ",d"),
    "outcome": ("Output", "s"),
    "memory_mb": ("MB", "s"),
    "threads": ("Threads", "s"),
    "open_files": ("Open files", "s"),
}


def digest(batch: dict[str, Any], before: int) -> int:
    return zlib.crc32("\0".join([*(str(int(id)) for id in batch["id"]), *batch["text"]]).encode(), before)


def sample(samples: list[Figures], seconds: float, done: threading.Event) -> None:
    process = psutil.Process()
    while not done.wait(seconds / SAMPLES):
        memory = round(process.memory_info().rss / 1e6)
        samples.append({"memory_mb": memory, "threads": process.num_threads(), "open_files": process.num_fds()})


def run_faulty(meter: Meter, library: str, server: Any, seconds: float) -> Figures:
    """The faults begin once the repo is resolved."""
    logging.disable(logging.WARNING)
    batches = open_rows(library, "bench/soak", ["id", "text"])
    server.traffic()
    server.fail(0.05)
    samples: list[Figures] = []
    done = threading.Event()
    threading.Thread(target=sample, args=(samples, seconds, done), daemon=True).start()
    meter.restart()
    figures: Figures = {"batches": 0, "digest": 0}
    try:
        for batch in batches:
            figures |= {"batches": figures["batches"] + 1, "digest": digest(batch, figures["digest"])}
            time.sleep(max(0, min(meter.cpu_seconds / CORE_SHARE, seconds) - meter.seconds))
            if meter.seconds >= seconds:
                break
    except Exception as error:
        figures |= {"outcome": f"stopped: {type(error).__name__}", "error": str(error)}
    done.set()
    traffic = server.traffic()
    return {**figures, **traffic, "gigabytes": traffic["bytes"] / 1e9, "samples": samples}


def run_clean(meter: Meter, library: str, folder: Path, count: int) -> Figures:
    total = 0
    for batch in islice(open_rows(library, str(folder), ["id", "text"]), count):
        total = digest(batch, total)
    return {"digest": total}


def by_quarter(values: list[int]) -> str:
    """The median of each quarter of the run."""
    quarters = [values[len(values) * i // 4 : len(values) * (i + 1) // 4] for i in range(4)]
    return " ".join(str(statistics.median_low(quarter)) for quarter in quarters if quarter)


def soak(library: str, root: Path, seconds: float) -> Figures:
    with serving(root) as server:
        environment = server.environment()
        figures = measure(run_faulty, library, server, seconds, environment=environment)
        clean = measure(run_clean, library, root / "soak", figures["batches"], environment=environment)
    figures.setdefault("outcome", "identical" if clean["digest"] == figures["digest"] else "DIFFERENT")
    for name in "memory_mb", "threads", "open_files":
        figures[name] = by_quarter([sample[name] for sample in figures["samples"]])
    return figures | {"minutes": figures["seconds"] / 60}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        root = Path(scratch)
        for number in range(FILES):
            path = root / "soak" / f"train-{number:02}.parquet"
            write_copies(options.data, path, FILE_BYTES, group=100, first=number * 1_000_000)
        runs = {name: pool.submit(soak, name, root, options.minutes * 60) for name in ("datasets", "lazydata")}
        results = {name: run.result() for name, run in runs.items()}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
