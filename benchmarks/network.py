"""Reading from a stand-in Hub with 100 ms added to each request, beside `datasets`."""

import random
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, command_line, measure, report

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from standin_hub import Fault, StandinHub

BATCH_SIZE = 32
COLUMNS = {
    "tokenized_share": ("Rate, tokenized", ".0%"),
    "tokenized_remote_rate": ("Remote items/s", ",.0f"),
    "rows_share": ("Rate, rows only", ".0%"),
    "rows_remote_rate": ("Remote rows/s", ",.0f"),
    "bytes_ratio": ("Bytes / needed", ".3f"),
    "requests": ("Requests", ",d"),
    "first_batch_share": ("File before first batch", ".1%"),
}
# Each with its weight. The two slow ones outlast lazydata's timeout.
FAULTS = [
    *((Fault(status=status), 10) for status in (500, 502, 503, 504)),
    (Fault(status=429, headers={"RateLimit": '"resolvers";r=0;t=1'}), 5),
    (Fault(cut=True), 25),
    (Fault(drop=True), 25),
    (None, 4),  # Every signed URL expires.
    (Fault(delay=35), 0.5),
    (Fault(trickle=0.5), 0.5),
]


class Server:
    """The stand-in Hub, as another process controls it. Each folder in `root` is the repo `bench/<name>`."""

    def __init__(self, root: Path, delay: float) -> None:
        self._hub = StandinHub(delay=delay)
        self._failed = 0
        for folder in root.iterdir():
            self._hub.add_repo(f"bench/{folder.name}", folder)

    def environment(self) -> dict[str, str]:
        return self._hub.environment() | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

    def traffic(self) -> Figures:
        """What was asked for since the last call."""
        found = {"bytes": self._hub.data_bytes_sent, "requests": len(self._hub.requests("resolve", "signed"))}
        self._hub.log.clear()
        found["failed"], self._failed = self._failed, 0
        return found

    def fail(self, share: float) -> None:
        rng = random.Random(0)

        def spoil(request: object) -> Fault | None:
            if rng.random() >= share:
                return None
            self._failed += 1
            [fault] = rng.choices(*zip(*FAULTS, strict=True))
            return fault or self._hub.expire_signed_urls()

        self._hub.hook = spoil

    def close(self) -> None:
        self._hub.close()


class Manager(BaseManager):
    pass


Manager.register("Server", Server)


@contextmanager
def serving(root: Path, delay: float = 0.0, kind: str = "Server") -> Iterator[Any]:
    """A `Server` in a process of its own, so that it shares no interpreter lock with a contender."""
    with Manager(ctx=get_context("spawn")) as manager:
        server = getattr(manager, kind)(root, delay)
        try:
            yield server
        finally:
            server.close()


@cache
def _texts(data: Path) -> Any:
    import pyarrow.parquet as pq

    return pq.read_table(sorted(data.glob("bn/*/*.parquet")), columns=["text"])["text"].combine_chunks()


def write_copies(data: Path, path: Path, size: float, *, group: int, first: int = 0, spare: bool = False) -> None:
    """Fill a file of `size` bytes with draws from the Bengali corpora. `spare` adds a column that nobody reads."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts, rng = _texts(data), np.random.default_rng(first)

    def rows(start: int) -> pa.Table:
        chosen = texts.take(rng.choice(len(texts), group, replace=False))
        return pa.table({"id": np.arange(start, start + group), "text": chosen, **({"raw": chosen} if spare else {})})

    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, rows(0).schema, use_dictionary=False, write_statistics=False) as writer:
        while path.stat().st_size < size:
            writer.write_table(rows(first))
            first += group


def open_rows(library: str, what: str, columns: list[str], *, epochs: int | None = None) -> Any:
    """Batches of rows from a repo or folder, resolved but not started. Only lazydata shuffles them."""
    if library == "lazydata":
        import lazydata as ld

        return ld.source(what, columns=columns).shuffle(1000).batches(BATCH_SIZE, epochs=epochs)
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # The dataset viewer ignores HF_ENDPOINT.
    rows = datasets.load_dataset(what, split="train", streaming=True, columns=columns)
    return (rows if epochs else rows.repeat(None)).iter(BATCH_SIZE)


def open_tokenized(library: str, what: str, *, tokenizer: Path) -> Any:
    if library == "lazydata":
        import lazydata as ld

        return ld.source(what).build(ld.SOP(str(tokenizer))).shuffle(10_000).batches(BATCH_SIZE)
    from tokenizers import Tokenizer

    encode = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).encode_batch_fast
    return (encode(batch["text"]) for batch in open_rows(library, what, ["text"]))


def rate(batches: Iterable[Any], server: Any, seconds: float) -> tuple[float, int]:
    """Items a second, after a start of a sixth of `seconds`; and the bytes sent before the first batch."""
    server.traffic()
    batches = iter(batches)
    next(batches)
    before_first = server.traffic()["bytes"]
    for _ in range(8):  # One from each lane.
        next(batches)
    for duration in seconds / 6, seconds:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration:
            next(batches)
            count += BATCH_SIZE
    batches.close()
    return count / elapsed, before_first


def run(meter: Meter, library: str, server: Any, root: Path, tokenizer: Path, seconds: float) -> Figures:
    import pyarrow.parquet as pq

    figures: Figures = {}
    size = (root / "large" / "train.parquet").stat().st_size
    kinds = {
        "tokenized": (partial(open_tokenized, tokenizer=tokenizer), seconds),
        "rows": (partial(open_rows, columns=["text"]), seconds / 2),
    }
    for kind, (opener, duration) in kinds.items():
        local, _ = rate(opener(library, str(root / "large")), server, duration)
        remote, before_first = rate(opener(library, "bench/large"), server, duration)
        figures |= {f"{kind}_local_rate": local, f"{kind}_remote_rate": remote, f"{kind}_share": remote / local}
        figures.setdefault("first_batch_share", before_first / size)
    footer = pq.read_metadata(root / "wide" / "train.parquet")
    needed = sum(footer.row_group(group).column(1).total_compressed_size for group in range(footer.num_row_groups))
    batches = open_rows(library, "bench/wide", ["text"], epochs=1)
    time.sleep(1)  # The last loader's requests are still being answered.
    server.traffic()
    rows = sum(len(batch["text"]) for batch in batches)
    if rows != footer.num_rows:
        raise RuntimeError(f"{library} gave {rows} of {footer.num_rows} rows")
    traffic = server.traffic()
    return figures | {"bytes_ratio": traffic["bytes"] / needed, "requests": traffic["requests"], "file_bytes": size}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seconds", type=float, default=24, help="how long a rate is measured")
    parser.add_argument("--delay", type=float, default=0.1, help="seconds added to each request")
    parser.add_argument("--only", choices=["lazydata", "datasets"])
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        root, results = Path(scratch), {}
        write_copies(options.data, root / "large" / "train.parquet", 1e9, group=1000)
        write_copies(options.data, root / "wide" / "train.parquet", 1e8, group=500, spare=True)
        with serving(root, options.delay) as server:
            for library in [options.only] if options.only else ["datasets", "lazydata"]:
                work = library, server, root, options.data / "tokenizers" / "sahajbert", options.seconds
                results[library] = measure(run, *work, environment=server.environment())
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
