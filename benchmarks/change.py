"""What changing a run costs in time and in the size of its state, beside a plain resume."""

import json
import shutil
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, command_line, measure, report

COPIES, WINDOW, BATCH_SIZE, STEPS = 12, 2000, 8, 1000
CORPORA = {"en": "en/wikipedia", "bn": "bn/wikipedia", "prose": "bn/prose"}
FIRST: dict[str, Any] = {"weights": {"en": 9, "bn": 1}, "length": 1024, "lanes": 8}
CHANGES: dict[str, dict[str, Any]] = {
    "None": {},
    "Weights": {"weights": {"en": 1, "bn": 1}},
    "All four": {"weights": {"en": 1, "bn": 1, "prose": 1}, "length": 2048, "lanes": 24},
}
COLUMNS = {
    "load_seconds": ("Load s", ".1f"),
    "resume_seconds": ("Then a batch of each lane s", ".1f"),
    "first_kb": ("State kB", ".1f"),
    "later_kb": ("Two windows later", ".1f"),
    "peak_memory_mb": ("Peak MB", ".0f"),
}


def loader(folder: Path, weights: dict[str, int], length: int, lanes: int) -> Any:
    import lazydata as ld

    rows = ld.mix({name: ld.source(folder / name, columns=["text"]) for name in weights}, weights=weights)
    task = ld.Causal("openai-community/gpt2", max_length=length)
    return rows.build(task).shuffle(WINDOW).batches(BATCH_SIZE, lanes=lanes)


def saved(meter: Meter, folder: Path) -> Figures:
    with loader(folder, **FIRST) as batches:
        for _ in islice(batches, STEPS):
            pass
        return {"state": batches.state_dict()}


def changed(meter: Meter, folder: Path, state: dict[str, Any], settings: dict[str, Any]) -> Figures:
    with loader(folder, **settings) as batches:
        started = time.perf_counter()
        batches.load_state_dict(state, allow=["weights", "sources", "task", "lanes"])
        loaded, first = time.perf_counter(), batches.state_dict()
        batches.skip(settings["lanes"])
        figures = {"load_seconds": loaded - started, "resume_seconds": time.perf_counter() - loaded}
        batches.skip(2 * WINDOW * settings["lanes"] // BATCH_SIZE * FIRST["length"] // settings["length"])
        sizes = {"first_kb": first, "later_kb": batches.state_dict()}
        return figures | {name: len(json.dumps(state)) / 1000 for name, state in sizes.items()}


def main() -> None:
    options = command_line(__doc__).parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        for source, place in CORPORA.items():
            (folder / source).mkdir()
            for file in (options.data / place).glob("*.parquet"):
                for copy in range(COPIES):
                    shutil.copy(file, folder / source / f"{copy:02}-{file.name}")
        state = measure(saved, folder)["state"]
        results = {name: measure(changed, folder, state, FIRST | change) for name, change in CHANGES.items()}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
