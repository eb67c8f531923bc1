"""How well batches are mixed, how evenly lanes go through an epoch, and what that does to a small classifier."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import shuffle_corpora as corpora
from comparison.trials import FILES, LABELS, ROWS_PER_FILE, write_sorted_corpus
from contenders import CONTENDERS, ENVIRONMENT
from harness import Figures, Meter, command_line, measure, report
from sop import BATCH_SIZE, LAZYDATA_IMPORTS, SHUFFLE, WEIGHTS

BATCHES = 300
SEEDS = (0, 1, 2)
PARTS = ("quality", "large", "early", "evenness", "memory", "classifier")
COLUMNS = {
    "order 3": ("lazydata", ".3f"),
    "order 1": ("Order 1", ".3f"),
    "datasets": ("datasets", ".3f"),
    "grain": ("Grain", ".3f"),
    "full": ("Full shuffle", ".3f"),
    "first_batch_seconds": ("First batch, s", ".2f"),
    "resume_seconds": ("Resume, s", ".2f"),
    "peak_memory_mb": ("Memory, MB", ".0f"),
}


def score(batches: Iterator[Any], counts: list[int]) -> float:
    """The mean count of different labels in a batch, from 0 for sorted batches to 1 for a full permutation."""
    found = mean(len({str(label) for label in batch}) for batch in islice(batches, BATCHES))
    perfect = sum(1 - (1 - count / sum(counts)) ** BATCH_SIZE for count in counts)
    return (found - 1) / (perfect - 1)


def peer_quality(meter: Meter, name: str, folder: Path, counts: list[int]) -> Figures:
    return {"value": score(import_module(CONTENDERS[name].module).shuffled_labels(folder, SHUFFLE, BATCH_SIZE), counts)}


def quality(meter: Meter, order: int, path: Path, counts: list[int], ranks: int) -> Figures:
    """Also times the first batch, and a resume in the middle of the scored ones."""
    import lazydata as ld

    def loader() -> Any:
        return ld.source(path).shuffle(SHUFFLE).batches(BATCH_SIZE, order=order, rank=0, world_size=ranks)

    with loader() as first:
        value = score((batch["label"] for batch in first), counts)
    with loader() as second:
        second.load_state_dict(first.state_dict())
        next(iter(second))
    waits = [opened.stats()["first_batch_seconds"] for opened in (first, second)]
    return {"value": value, "first_batch_seconds": waits[0], "resume_seconds": waits[1]}


def files_seen(meter: Meter, order: int, folder: Path) -> Figures:
    import lazydata as ld

    with ld.source(folder).shuffle(SHUFFLE).batches(BATCH_SIZE, order=order) as loader:
        return {"value": len({label for batch in islice(loader, 100) for label in batch["label"].tolist()})}


def documents(meter: Meter, order: int, data: Path) -> Figures:
    """In each of the first 16 batches of the Bengali job."""
    import lazydata as ld

    rows = ld.mix({name: ld.source(data / "bn" / name) for name in WEIGHTS}, weights=WEIGHTS)
    stream = rows.build(ld.SOP(data / "tokenizers" / "sahajbert"), keep=["id"]).shuffle(SHUFFLE)
    with stream.batches(BATCH_SIZE, order=order) as loader:
        value = mean(len({str(id) for id in batch["id"]}) for batch in islice(loader, 16))
        return {"value": value, "first_batch_seconds": loader.stats()["first_batch_seconds"]}


def rows_seen(meter: Meter, order: int, folder: Path, rows: int) -> Figures:
    import lazydata as ld

    with ld.source(folder).shuffle(1000).batches(BATCH_SIZE, steps=rows // BATCH_SIZE, order=order) as loader:
        return {"value": len({id for batch in loader for id in batch["id"].tolist()}) / rows}


def instances_seen(meter: Meter, order: int, folder: Path) -> Figures:
    import lazydata as ld

    stream = ld.source(folder).build(ld.MLM("google-bert/bert-base-uncased", max_length=128, mask=0)).shuffle(SHUFFLE)

    def instances(**end: int) -> list[bytes]:
        with stream.batches(BATCH_SIZE, order=order, **end) as loader:
            return [ids.tobytes() for batch in loader for ids in batch["input_ids"].numpy()]

    epoch = instances(epochs=1)
    return {"value": len(set(instances(steps=len(epoch) // BATCH_SIZE))) / len(set(epoch))}


def process_gigabytes(meter: Meter, order: int, folder: Path) -> Figures:
    """The whole process, imports included, behind a consumer that is slow at first so that the queues fill."""
    import resource
    import time

    import lazydata as ld

    with ld.source(folder).shuffle(1000).batches(BATCH_SIZE, order=order) as loader:
        for step, _ in enumerate(islice(loader, 200)):
            time.sleep(0.2 * (step < 20))
    return {"value": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def accuracy(meter: Meter, order: int | None, folder: Path) -> Figures:
    """A linear model of word counts after one epoch, on the test file. Without `order`, NumPy permutes the rows."""
    import numpy as np
    import pyarrow.csv
    import torch

    import lazydata as ld

    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
    path = folder / "banking77-train.csv"
    train, test = (pyarrow.csv.read_csv(f, parse_options=parsing) for f in (path, folder / "banking77-test.csv"))
    labels = sorted(set(train["category"].to_pylist()))
    known = set(re.findall(r"\w+", " ".join(train["text"].to_pylist()).lower()))
    words = {word: number for number, word in enumerate(sorted(known))}

    def tensors(batch: dict[str, list[str]]) -> tuple[torch.Tensor, torch.Tensor]:
        counts = torch.zeros(len(batch["text"]), len(words))
        for row, text in enumerate(batch["text"]):
            counts[row, [words[word] for word in re.findall(r"\w+", text.lower()) if word in words]] = 1
        return counts, torch.tensor([labels.index(label) for label in batch["category"]])

    def trained(seed: int) -> float:
        steps = len(train) // BATCH_SIZE
        if order is None:
            picks = np.random.default_rng(seed).permutation(len(train))[: steps * BATCH_SIZE].reshape(steps, -1)
            batches: Any = (train.take(rows).to_pydict() for rows in picks)
        else:
            batches = ld.source(path).shuffle(SHUFFLE).batches(BATCH_SIZE, seed=seed, steps=steps, order=order)
        torch.manual_seed(seed)
        model = torch.nn.Linear(len(words), len(labels))
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        for inputs, targets in map(tensors, batches):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        inputs, targets = tensors(test.to_pydict())
        return float((model(inputs).argmax(1) == targets).float().mean())

    torch.set_num_threads(1)
    return {"value": mean(map(trained, SEEDS))}


class Table:
    def __init__(self, data: Path, scratch: Path, orders: list[int], with_peers: bool) -> None:
        self._data, self._folder, self._orders = data, scratch / "corpus", sorted(orders)
        self._peers = [name for name in ("datasets", "grain") if with_peers and find_spec(name)]
        self.rows: dict[str, Figures] = {}

    def quality(self) -> None:
        import pyarrow as pa
        import pyarrow.csv
        import pyarrow.parquet as pq

        path = self._data / "classify" / "banking77-train.csv"
        table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))
        self._new().mkdir()
        pq.write_table(pa.table({"label": table["category"]}), self._folder / "labels.parquet")
        self._quality("Quality: Banking77", list(Counter(table["category"].to_pylist()).values()))
        write_sorted_corpus(self._new())
        self._quality("Quality: 32 sorted files", [FILES * ROWS_PER_FILE // LABELS] * LABELS)

    def large(self) -> None:
        files = [50_000] * 40
        for title, ending, group_rows in [
            ("row groups of 1 MB", "parquet", 1000),
            ("one row group each", "parquet", None),
            ("JSON Lines", "jsonl", None),
        ]:
            corpora.write(self._new(), files, 1000, ending, group_rows)
            self._quality(f"Quality: 2 GB in 40 files, {title}", files, peers=ending == "parquet")
            self._add(f"Quality: 2 GB in 40 files, {title}, one rank of 8", quality, self._folder, files, 8)

    def early(self) -> None:
        self._add(
            "Files seen, of 18 gzip shards", files_seen, corpora.write(self._new(), [10_000] * 18, 1000, "jsonl.gz")
        )
        self._add("Documents in an early batch", documents, self._data)

    def evenness(self) -> None:
        for name in corpora.SHAPES:
            files = corpora.shape(name, 150_000)
            corpora.write(self._new(), files, 1000, "parquet", -(-files[0] // 11) if len(files) == 1 else None)
            self._add(f"Rows seen: {name}", rows_seen, self._folder, sum(files))
        self._add("Instances seen: English MLM", instances_seen, self._data / "en" / "wikipedia")

    def memory(self) -> None:
        for ending in "parquet", "jsonl":
            corpora.write(self._new(), [200] * 20, 500_000, ending, 50)
            self._add(f"GB for rows of 500 KB, {ending}", process_gigabytes, self._folder)

    def classifier(self) -> None:
        row = self._add("Accuracy on Banking77", accuracy, self._data / "classify")
        row["full"] = measure(accuracy, None, self._data / "classify")["value"]

    def _new(self) -> Path:
        shutil.rmtree(self._folder, ignore_errors=True)
        return self._folder

    def _quality(self, title: str, counts: list[int], *, peers: bool = True) -> None:
        row = self._add(title, quality, self._folder, counts, 1)
        for name in self._peers * peers:
            row[name] = measure(peer_quality, name, self._folder, counts, environment=ENVIRONMENT)["value"]

    def _add(self, title: str, work: Any, *arguments: Any) -> Figures:
        """Times and memory are those of the newest order."""
        row = self.rows[title] = {}
        for order in self._orders:
            row |= measure(work, order, *arguments, imports=LAZYDATA_IMPORTS)
            row[f"order {order}"] = row.pop("value")
        return row


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--orders", nargs="+", type=int, choices=(1, 2, 3), default=[1, 3])
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        table = Table(options.data, Path(scratch), options.orders, not options.no_peers)
        for part in options.parts:
            getattr(table, part)()
    report(table.rows, COLUMNS, as_json=options.json)


if __name__ == "__main__":
    main()
