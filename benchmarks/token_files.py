"""Causal batches from token files beside plain `numpy.memmap` loops, and the first batch of a sparse terabyte."""

import argparse
import struct
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Figures, Meter, measure, median_run, report

BATCH_SIZE, LENGTH, VOCABULARY, EOS = 32, 1024, 50_257, 0
IMPORTS = ["torch", "lazydata.stream", "lazydata.feed.loader", "lazydata.tasks.causal"]
COLUMNS = {
    "nanoseconds": ("CPU ns a token", ".2f"),
    "over_nanogpt": ("Times nanoGPT's loop", ".2f"),
    "over_gather": ("Times one gather", ".2f"),
    "first_batch_seconds": ("First batch, s", ".2f"),
    "peak_memory_mb": ("Memory, MB", ".0f"),
}


def write_indexes(stem: Path, lengths) -> None:
    """Write Megatron's and datatrove's index for documents of uint16 ids."""
    import numpy as np

    ends = np.cumsum(lengths, dtype=np.int64)
    ends.tofile(stem.with_suffix(".ds.index"))
    with open(stem.with_suffix(".idx"), "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1))
        for array in lengths.astype(np.int32), 2 * (ends - lengths), np.arange(len(lengths) + 1):
            array.tofile(index)


def write_files(meter: Meter, folder: Path, tokens: int, terabyte_documents: int) -> Figures:
    """Documents are random ids, with lengths that are log-normal around 1,000, as on the web."""
    import numpy as np
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {"<|endoftext|>": EOS} | {f"w{number}": number for number in range(1, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6.4, 1, tokens // 1000).astype(np.int64) + 2
    ids = rng.integers(1, VOCABULARY, lengths.sum(), np.uint16)
    ids[np.cumsum(lengths) - 1] = EOS
    ids.tofile(folder / "small.bin")
    write_indexes(folder / "small", lengths)
    lengths = np.full(terabyte_documents, 2**39 // terabyte_documents)
    with open(folder / "huge.bin", "wb") as sparse:
        sparse.truncate(2 * int(lengths.sum()))
    write_indexes(folder / "huge", lengths)
    for stem in "small", "huge":
        for name in f"{stem}.ds", f"{stem}_bare.bin":
            (folder / name).hardlink_to(folder / f"{stem}.bin")
    return {}


def memmap_loop(meter: Meter, folder: Path, count: int, is_nanogpt: bool) -> Figures:
    """Inputs and labels at random places: row by row as in nanoGPT's `get_batch`, or else in one gather."""
    import numpy as np
    import torch

    ids, rng = np.memmap(folder / "small.bin", np.uint16, "r"), np.random.default_rng(0)
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(ids), LENGTH + 1)
    meter.restart()
    for _ in range(count):
        starts = rng.integers(len(ids) - LENGTH, size=BATCH_SIZE)
        if is_nanogpt:
            for shift in 0, 1:
                torch.stack([torch.from_numpy(ids[at : at + LENGTH].astype(np.int64)) for at in starts + shift])
        else:
            rows = windows[starts]
            torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))
    return {}


def lazydata_loop(meter: Meter, folder: Path, name: str, shuffle: int, count: int) -> Figures:
    """An untimed batch of another file comes first, so that no code is loaded on the clock."""
    import lazydata as ld

    task = ld.Causal(str(folder / "tokenizer.json"), max_length=LENGTH)

    def batches(name: str, shuffle: int):
        stream = ld.source(folder / name, dtype="uint16").build(task)
        return iter((stream.shuffle(shuffle) if shuffle else stream).batches(BATCH_SIZE, threads=1))

    next(batches("small.ds", 0))
    meter.restart()
    next(coming := batches(name, shuffle))
    first = meter.seconds
    for _ in islice(coming, count - 1):
        pass
    return {"first_batch_seconds": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=500_000_000)
    parser.add_argument("--terabyte-documents", type=int, default=1 << 25)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = parser.parse_args()
    count = options.tokens // (BATCH_SIZE * LENGTH)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        measure(write_files, folder, options.tokens, options.terabyte_documents)
        works = {
            "nanoGPT's loop": (memmap_loop, folder, count, True),
            "one gather": (memmap_loop, folder, count, False),
        }
        for stem, size, batch_count in ("small", "", count), ("huge", "1 TB, ", 64):
            for kind, ending in ("Megatron", ".bin"), ("datatrove", ".ds"), ("no index", "_bare.bin"):
                for order, shuffle in ("in order", 0), ("shuffled", 10_000):
                    works[f"{size}{kind}, {order}"] = lazydata_loop, folder, stem + ending, shuffle, batch_count
        runs: dict[str, list[Figures]] = {name: [] for name in works}
        for name in [*works] * options.repeats:
            runs[name].append(measure(*works[name], imports=IMPORTS, environment={"OMP_NUM_THREADS": "1"}))
    results = {name: median_run(found) for name, found in runs.items()}
    for name, figures in results.items():
        if not name.startswith("1 TB"):
            figures["nanoseconds"] = 1e9 * figures["cpu_seconds"] / (count * BATCH_SIZE * LENGTH)
            figures["over_nanogpt"] = figures["cpu_seconds"] / results["nanoGPT's loop"]["cpu_seconds"]
            figures["over_gather"] = figures["cpu_seconds"] / results["one gather"]["cpu_seconds"]
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
