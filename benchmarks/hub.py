"""Corpora of the real Hub's shapes, on a stand-in with its quotas and signed URLs, beside `datasets`."""

import json
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from harness import Figures, Meter, command_line, measure, report
from network import BATCH_SIZE, Manager, Server, serving, write_copies

FINEWEB, WIKIPEDIA, FINEWEB_2 = "HuggingFaceFW/fineweb", "wikimedia/wikipedia", "HuggingFaceFW/fineweb-2"
PARTS = ("fineweb", "ranks", "row-group", "zstd")
RANKS = 8
COLUMNS = {
    "first_batch_seconds": ("First batch, s", ".1f"),
    "first_batch_mb": ("MB by then", ",.0f"),
    "api": ("API calls", ",d"),
    "resolves": ("Resolves", ",d"),
    "requests": ("Requests", ",d"),
    "refused": ("403 or 429", "d"),
    "bytes_ratio": ("Bytes / used", ".2f"),
    "process_gb": ("Process, GB", ".2f"),
}


def row_groups(folder: Path, row_bytes: int, others: int) -> list[Any]:
    """Four of 1,000 rows, cut from a corpus, with `others` short columns beside the text."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    text = "\n".join(pq.read_table(folder, columns=["text"])["text"].to_pylist())
    random, length = np.random.default_rng(0), row_bytes * len(text) // len(text.encode())
    groups = []
    for _ in range(4):
        spans = zip(random.integers(len(text), size=1000), random.exponential(length, 1000).astype(int), strict=True)
        short = {f"other_{n}": [random.bytes(16).hex() for _ in range(1000)] for n in range(others)}
        groups.append(pa.table({"text": [text[start : start + size + 50] for start, size in spans], **short}))
    return groups


class ShapedServer(Server):
    def add_corpora(self, data: Path) -> float:
        """Returns the stored bytes of a FineWeb row's text."""
        from huge_parquet import Repeated

        english = Repeated(row_groups(data / "en" / "wikipedia", 3300, 8), 1049)
        paths = (f"data/dump-{number % 96:02}/{number:05}.parquet" for number in range(25_000))
        self._hub.add_configs(FINEWEB, {"default": ("data/*/*", dict.fromkeys(paths, english))})
        for repo, config, folder, row_bytes, others, groups, files in [
            (WIKIPEDIA, "20231101.bn", "wikipedia", 7000, 3, 72, 2),
            (FINEWEB_2, "ben_Beng", "prose", 5000, 10, 3000, 5),
        ]:
            file = Repeated(row_groups(data / "bn" / folder, row_bytes, others), groups)
            self._hub.add_configs(
                repo, {config: (f"{config}/*", {f"{config}/{n}.parquet": file for n in range(files)})}
            )
        return english.column_bytes["text"] / english.rows

    def calls(self) -> Figures:
        """Since the last call."""
        log = list(self._hub.log)
        kinds = Counter(request.kind for request in log)
        refused = sum(request.status in (403, 429) for request in log)
        return {"api": kinds["api"], "resolves": kinds["resolve"], "refused": refused} | self.traffic()


Manager.register("ShapedServer", ShapedServer)


def process_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def read_rows(meter: Meter, library: str, server: Any, repo: str, rows: int, row_bytes: float) -> Figures:
    """The clock starts at naming the repo, with nothing listed yet. Both shuffle 10,000 rows."""
    server.calls()
    meter.restart()
    if library == "lazydata":
        import lazydata as ld

        batches = iter(ld.source(repo, columns=["text"]).shuffle(10_000).batches(BATCH_SIZE, epochs=1))
    else:
        import datasets

        datasets.config.USE_PARQUET_EXPORT = False  # The dataset viewer ignores HF_ENDPOINT.
        stream = datasets.load_dataset(repo, split="train", streaming=True, columns=["text"])
        batches = stream.shuffle(0, buffer_size=10_000).iter(BATCH_SIZE)
    used = len(next(batches)["text"])
    seconds, first = meter.seconds, server.calls()
    used += sum(len(batch["text"]) for batch in islice(batches, rows // BATCH_SIZE))
    total = Counter(first)
    total.update(server.calls())
    ratio = total["bytes"] / (used * row_bytes)
    early = {"first_batch_seconds": seconds, "first_batch_mb": first["bytes"] / 1e6}
    return {**total, **early, "bytes_ratio": ratio, "process_gb": process_gb()}


def rank_run(meter: Meter, corpus: str, tokenizer: str, rank: int, steps: int, saved: dict | None) -> Figures:
    """Gives the state after `steps` batches, and the batch after that."""
    import lazydata as ld

    if corpus == FINEWEB:
        stream = ld.source(FINEWEB).build(ld.Causal(tokenizer)).shuffle(10_000)
    else:
        sources = {"wiki": ld.source(WIKIPEDIA, "20231101.bn"), "web": ld.source(FINEWEB_2, "ben_Beng")}
        stream = ld.mix(sources, weights={"wiki": 0.23, "web": 0.77}).build(ld.SOP(tokenizer)).shuffle(10_000)
    with stream.batches(BATCH_SIZE, rank=rank, world_size=RANKS) as loader:
        if saved:
            loader.load_state_dict(saved)
        batches = iter(loader)
        for _ in islice(batches, steps):
            pass
        state = json.loads(json.dumps(loader.state_dict()))
        return {"state": state, "next": next(batches)["input_ids"].tolist(), "process_gb": process_gb()}


def ranks(server: Any, corpus: str, tokenizer: str, steps: int) -> Figures:
    """All ranks start together, stop, and resume in new processes."""
    import lazydata as ld

    environment = fresh_environment(server)

    def run(steps: int, saved: dict | None) -> list[Figures]:
        def one(rank: int) -> Figures:
            return measure(rank_run, corpus, tokenizer, rank, steps, saved, environment=environment)

        with ThreadPoolExecutor(RANKS) as pool:
            return list(pool.map(one, range(RANKS)))

    server.calls()
    first = run(steps, None)
    second = run(0, ld.merge_states(rank["state"] for rank in first))
    if [rank["next"] for rank in first] != [rank["next"] for rank in second]:
        raise RuntimeError("the resumed ranks gave other batches")
    return server.calls() | {"process_gb": max(rank["process_gb"] for rank in first + second)}


def zstd_mix(meter: Meter, folder: Path) -> Figures:
    import lazydata as ld

    stream = ld.mix({path.name: ld.source(path) for path in folder.iterdir()}).shuffle(1000)
    with stream.batches(BATCH_SIZE, steps=6000) as loader:
        for _ in loader:
            pass
        return {"first_batch_seconds": loader.stats()["first_batch_seconds"], "process_gb": process_gb()}


def write_zstd_sources(data: Path, folder: Path) -> Path:
    """100 of about 27 MB of text each, with the window of 2 MB that zstd has by default."""
    import pyarrow as pa

    texts = [text for group in row_groups(data / "en" / "wikipedia", 3300, 0) for text in group["text"].to_pylist()]
    folder.mkdir()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in 2 * texts).encode()
    (folder / "0.jsonl.zst").write_bytes(pa.Codec("zstd", 3).compress(lines, asbytes=True))
    for number in range(1, 100):
        (folder / f"{number}.jsonl.zst").hardlink_to(folder / "0.jsonl.zst")
    return folder


def fresh_environment(server: Any) -> dict[str, str]:
    environment = server.environment()
    return environment | {"HF_HOME": mkdtemp(dir=environment["HF_HOME"])}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", choices=["lazydata", "datasets"])
    parser.add_argument("--rows", type=int, default=2_000_000, help="the length of the run on FineWeb's shape")
    parser.add_argument("--steps", type=int, default=400, help="before the ranks stop")
    options = parser.parse_args()
    libraries, data, results = [options.only] if options.only else ["lazydata", "datasets"], options.data, {}
    with TemporaryDirectory() as scratch:
        (root := Path(scratch, "repos")).mkdir()
        corpora = {"fineweb": ["FineWeb's shape", FINEWEB, options.rows]}
        if "row-group" in options.parts:
            import pyarrow.parquet as pq

            write_copies(data, path := root / "group" / "train.parquet", 3e8, group=1000)
            pq.write_table(table := pq.read_table(path), path, row_group_size=len(table), write_batch_size=64)
            corpora["row-group"] = [
                "One row group of 300 MB",
                "bench/group",
                len(table),
                path.stat().st_size / len(table),
            ]
            del table
        with serving(root, kind="ShapedServer") as server:
            corpora["fineweb"].append(server.add_corpora(data))
            for title, *corpus in (corpora[part] for part in options.parts if part in corpora):
                for library in libraries:
                    environment, imports = fresh_environment(server), ["torch", "datasets", "lazydata.feed.loader"]
                    row = measure(read_rows, library, server, *corpus, imports=imports, environment=environment)
                    results[f"{title}, {library}"] = row
                    time.sleep(1)  # Its last requests are still being answered.
            if "ranks" in options.parts:
                tokenizer = str(data / "tokenizers" / "sahajbert")
                results["README's example, 8 ranks, resumed"] = ranks(server, WIKIPEDIA, tokenizer, options.steps)
                from huggingface_hub import hf_hub_download

                gpt2 = hf_hub_download("openai-community/gpt2", "tokenizer.json")
                results["FineWeb's shape, 8 ranks, resumed"] = ranks(server, FINEWEB, gpt2, options.steps)
        if "zstd" in options.parts:
            results["100 zstd sources"] = measure(zstd_mix, write_zstd_sources(data, Path(scratch, "zstd")))
    report(results, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
