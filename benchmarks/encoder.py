"""The encoder alone beside gigatoken and tokenizers 1.0, in megabytes of text per CPU second on one thread."""

import hashlib
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from contenders import CONTENDERS, TOKENIZER_CACHE
from harness import Figures, Meter, command_line, measure, report

TOKENIZERS = {"GPT-2": "openai-community/gpt2", "Llama 3": "HuggingFaceTB/SmolLM3-3B"}
WORKS = ("en", "GPT-2"), ("en", "Llama 3"), ("bn", "Llama 3")
RIVALS = "gigatoken", "tokenizers-1"
CALL_BYTES = 1 << 20
COLUMNS = {
    "megabytes": ("MB", ".0f"),
    "first": ("New text", ".0f"),
    "ratio": ("Times the faster rival", ".2f"),
    "late": ("Its last quarter", ".0f"),
    "second": ("Second pass", ".0f"),
    "prepare_seconds": ("Set-up s", ".2f"),
    "first_use_seconds": ("At first use", ".1f"),
    "same_ids": ("Same ids", ""),
}


class Lazydata:
    """With the methods of a rival engine."""

    def __init__(self, file: Path) -> None:
        import lazydata as ld

        encoder = ld.Encoder(file)
        encoder.prepare()
        self.encode = encoder.encode

    def given(self, texts: Any) -> Any:
        return texts

    def documents(self, encoded: Any) -> list[Any]:
        return [ids.values for ids in encoded]


def save(meter: Meter, name: str, file: Path) -> Figures:
    import lazydata as ld

    file.write_text(ld.Encoder(name).tokenizer.serialized(), encoding="utf-8")
    Lazydata(file)  # Fills the caches of kernels and tokenizers.
    return {}


def first_use(meter: Meter, file: Path) -> Figures:
    Lazydata(file)
    return {}


def passes(meter: Meter, name: str, file: Path, corpus: Path) -> Figures:
    """Only the calls are timed, each on about `CALL_BYTES` of text that is already in the form it takes."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from contenders import engines

    tables = [pq.read_table(path, columns=["text"]) for path in sorted(corpus.glob("*/*.parquet"))]
    texts = pa.concat_tables(tables)["text"].to_pylist()
    ends = np.cumsum([len(text.encode()) for text in texts])
    cuts = [0, *np.flatnonzero(np.diff(ends // CALL_BYTES)) + 1, len(texts)]
    meter.restart()
    engine = (Lazydata if name == "lazydata" else getattr(engines, CONTENDERS[name].options["engine"]))(file)
    figures = {"prepare_seconds": meter.cpu_seconds, "megabytes": ends[-1] / 1e6}
    calls = [engine.given(pa.array(texts[low:high], pa.large_string())) for low, high in pairwise(cuts)]
    seconds, sizes, digest = [], np.diff(ends[np.array(cuts[1:]) - 1], prepend=0) / 1e6, hashlib.sha256()
    meter.restart()
    for call in calls * 2:
        started = time.thread_time()
        engine.encode(call)
        seconds.append(time.thread_time() - started)
    for call in calls:
        for ids in engine.documents(engine.encode(call)):
            digest.update(np.asarray(ids).astype(np.int32).tobytes())
    first, second, late = seconds[: len(calls)], seconds[len(calls) :], len(calls) * 3 // 4
    figures |= {"first": sum(sizes) / sum(first), "late": sum(sizes[late:]) / sum(first[late:])}
    return figures | {"second": sum(sizes) / sum(second), "digest": digest.hexdigest()}


def compared(names: list[str], file: Path, corpus: Path, repeats: int) -> dict[str, Figures]:
    """The contenders take turns, and each figure is a median."""
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for name in names * repeats:
        contender = CONTENDERS[name]
        figures = measure(passes, name, file, corpus, imports=contender.imports, environment=contender.environment)
        runs[name].append(figures)
    medians = {
        name: {key: median(run[key] for run in contender_runs) for key in contender_runs[0] if key != "digest"}
        | {"same_ids": all(run["digest"] == runs["lazydata"][0]["digest"] for run in contender_runs)}
        for name, contender_runs in runs.items()
    }
    if rivals := [medians[name]["first"] for name in names[1:]]:
        medians["lazydata"]["ratio"] = medians["lazydata"]["first"] / max(rivals)
    return medians


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    results = {f"{name} is skipped: {lack}": {} for name in RIVALS if (lack := CONTENDERS[name].lacks())}
    names = ["lazydata", *(name for name in RIVALS if not CONTENDERS[name].lacks())]
    with TemporaryDirectory() as scratch:
        for language, tokenizer in WORKS:
            measure(save, TOKENIZERS[tokenizer], file := Path(scratch, "tokenizer.json"))
            found = compared(names, file, options.data / language, options.repeats)
            empty = {TOKENIZER_CACHE: mkdtemp(dir=scratch)}
            cold = measure(first_use, file, imports=CONTENDERS["lazydata"].imports, environment=empty)
            found["lazydata"]["first_use_seconds"] = cold["cpu_seconds"]
            results |= {f"{language}, {tokenizer}: {name}": figures for name, figures in found.items()}
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
