"""What states and changes cost one rank of many: a rank's state, gathering all, loading them, and changing weights."""

import argparse
import json
import random
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, measure, report

RANKS = 8, 64, 512
SOURCES, FILES, ROWS, WINDOW, BATCH_SIZE, STEPS = 20, 4, 2500, 200, 128, 3
COLUMNS = {
    "rank_kb": ("Rank's state kB", ".1f"),
    "gathered_mb": ("Gathered MB", ".2f"),
    "gather_seconds": ("Gather CPU s", ".2f"),
    "merged_kb": ("Merged kB", ".0f"),
    "load_seconds": ("Load CPU s", ".2f"),
    "change_seconds": ("Change CPU s", ".2f"),
    "changed_rank_kb": ("Rank's state then", ".1f"),
}


def write_sources(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    dice = random.Random(0)
    for source in range(SOURCES):
        (folder / f"s{source}").mkdir()
        for file in range(FILES):
            texts = ["word " * dice.randrange(1, 40) for _ in range(ROWS)]
            pq.write_table(pa.table({"text": texts}), folder / f"s{source}" / f"{file}.parquet")


def loader(folder: Path, lanes: int, first_weight: int = 1, **ranks: int) -> Any:
    import lazydata as ld

    sources = {f"s{source}": ld.source(folder / f"s{source}") for source in range(SOURCES)}
    rows = ld.mix(sources, weights=dict.fromkeys(sources, 1) | {"s0": first_weight})
    return rows.shuffle(WINDOW).batches(BATCH_SIZE, lanes=lanes, **ranks)


def loaded(folder: Path, state: dict[str, Any], rank: int, first_weight: int = 1) -> tuple[float, dict[str, Any]]:
    """Return the CPU time in which one rank loads a merged state, and the rank's own state then."""
    ranks = len(state["lanes"])
    with loader(folder, ranks, first_weight, rank=rank, world_size=ranks) as batches:
        batches.state_dict()  # That lists the files.
        started = time.process_time()
        batches.load_state_dict(state, allow=["weights"])
        return time.process_time() - started, batches.state_dict()


def gathering(states: list[dict[str, Any]]) -> Figures:
    """Return what one rank receives and computes in `gather_state`, with a list in place of the network."""
    from lazydata import LazyDataError
    from lazydata.plan.state import gathered

    texts: list[str] = []

    def send(text: str) -> list[str]:
        texts.append(text)
        return [text]

    for state in states:
        with suppress(LazyDataError):  # The other ranks' states are missing.
            gathered(state, send)
    started = time.process_time()
    gathered(states[0], lambda text: texts)
    return {"gather_seconds": time.process_time() - started, "gathered_mb": sum(map(len, texts)) / 1e6}


def one_rank(meter: Meter, folder: Path, ranks: int) -> Figures:
    with loader(folder, ranks) as whole:
        whole.skip(STEPS * ranks)
        merged = whole.state_dict()
    change_seconds, changed = loaded(folder, merged, 0, first_weight=5)
    seconds, states = zip(*(loaded(folder, merged, rank) for rank in range(ranks)), strict=True)
    figures = {"load_seconds": median(seconds), "change_seconds": change_seconds, **gathering(list(states))}
    sizes = {"rank_kb": states[0], "merged_kb": merged, "changed_rank_kb": changed}
    return figures | {name: len(json.dumps(state)) / 1000 for name, state in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=RANKS)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        write_sources(Path(name))
        results = {f"{ranks} ranks": measure(one_rank, Path(name), ranks) for ranks in options.ranks}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
