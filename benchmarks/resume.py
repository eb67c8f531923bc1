"""What stopping and resuming costs, beside `datasets` with torchdata's `StatefulDataLoader`."""

import time
from collections import Counter
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import Figures, Meter, command_line, measure, report
from sop import BATCH_SIZE, LENGTH, WEIGHTS, copy_corpora

COLUMNS = {
    "lost": ("Rows lost", "d"),
    "repeated": ("Repeated", "d"),
    "early_seconds": ("Resume at 10% s", ".2f"),
    "late_seconds": ("At 90% s", ".2f"),
    "late_to_early": ("Ratio", ".2f"),
    "state_share": ("state_dict() share", ".1%"),
    "wait_share": ("Waiting at half rate", ".2%"),
    "steady_wait_share": ("After each lane's first batch", ".2%"),
}
LANES = 8


def files_in(corpora: Path) -> list[str]:
    return [str(file) for name in WEIGHTS for file in sorted((corpora / name).glob("*.parquet"))]


def lazydata_loader(corpora: Path, tokenizer: Path | None, shuffle: int) -> Any:
    import lazydata as ld

    stream = ld.source(files_in(corpora), columns=["text"])
    stream = stream.build(ld.SOP(str(tokenizer), max_length=LENGTH)) if tokenizer else stream
    return stream.shuffle(shuffle).batches(BATCH_SIZE, epochs=1)


def datasets_loader(corpora: Path, _: None, shuffle: int) -> Any:
    """Rows only: tokenizing would not change what a resume loses."""
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    features = datasets.Features({"text": datasets.Value("string")})
    rows = datasets.IterableDataset.from_parquet(files_in(corpora), columns=["text"], features=features)
    return StatefulDataLoader(rows.shuffle(seed=0, buffer_size=shuffle), BATCH_SIZE)


def rows_lost(meter: Meter, make: Any, corpora: Path, shuffle: int) -> Figures:
    """One epoch that stops halfway, against an unbroken one."""
    unbroken = Counter(text for batch in make(corpora, None, shuffle) for text in batch["text"])
    first, second = make(corpora, None, shuffle), make(corpora, None, shuffle)
    seen = Counter(text for batch in islice(first, unbroken.total() // BATCH_SIZE // 2) for text in batch["text"])
    second.load_state_dict(first.state_dict())
    seen.update(text for batch in second for text in batch["text"])
    return {"lost": (unbroken - seen).total(), "repeated": (seen - unbroken).total()}


def every_state(meter: Meter, make: Any, *arguments: Any) -> Figures:
    """One epoch with a state at each batch. The share is that of the process's CPU time."""
    loader, states, spent = make(*arguments), [], 0.0
    meter.restart()
    for number, _ in enumerate(loader):
        started = time.thread_time()
        state = loader.state_dict()
        spent += time.thread_time() - started
        if number % 20 == 0:
            states.append(state)
    return {"state_share": spent / meter.cpu_seconds, "states": [states[len(states) * n // 10] for n in (1, 9)]}


def resume(meter: Meter, make: Any, state: Any, *arguments: Any) -> Figures:
    loader = make(*arguments)
    meter.restart()
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return {"seconds": meter.seconds}


def consume(meter: Meter, pause: float, *arguments: Any) -> Figures:
    """Times every call of `next` after the first, from outside the loader."""
    batches, waits, times = iter(lazydata_loader(*arguments)), [], []
    batch = next(batches)
    meter.restart()
    while batch is not None:
        batch = None
        if pause:
            time.sleep(pause)
        asked = time.perf_counter()
        batch = next(batches, None)
        times.append(time.perf_counter())
        waits.append(times[-1] - asked)
    steady = sum(waits[LANES:]) / (times[-1] - times[LANES - 1])
    return {"batches": len(waits), "wait_share": sum(waits) / meter.seconds, "steady_wait_share": steady}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--shuffle", type=int, default=1000, help="the window, and the buffer of datasets")
    parser.add_argument("--copies", type=int, default=10, help="the timed runs read this many copies of the corpora")
    options = parser.parse_args()
    corpora, tokenizer = options.data / "bn", options.data / "tokenizers" / "sahajbert"
    results, offline = {}, {"HF_HUB_OFFLINE": "1", "DATASETS_VERBOSITY": "error"}
    with TemporaryDirectory() as scratch:
        more = copy_corpora(corpora, Path(scratch), options.copies)
        for name, make, task in ("datasets", datasets_loader, None), ("lazydata", lazydata_loader, tokenizer):
            job = more, task, options.shuffle
            lost = measure(rows_lost, make, corpora, options.shuffle, environment=offline)
            saving = measure(every_state, make, *job, environment=offline)
            early, late = (
                sorted(measure(resume, make, state, *job, environment=offline)["seconds"] for _ in range(3))[1]
                for state in saving["states"]
            )
            results[name] = {"lost": lost["lost"], "repeated": lost["repeated"], "state_share": saving["state_share"]}
            results[name] |= {"early_seconds": early, "late_seconds": late, "late_to_early": late / early}
        top = measure(consume, 0, *job)
        paced = measure(consume, 2 * top["seconds"] / top["batches"], *job)
        results["lazydata"] |= {name: paced[name] for name in ("wait_share", "steady_wait_share")}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
