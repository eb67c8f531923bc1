"""Seeded random runs that change again and again, against a model that only counts tokens."""

import os
import random
from collections import Counter
from functools import cache
from itertools import islice

import pytest

import lazydata as ld
from corpus import seeds, stored
from counted import Corpus, counting_tokenizer, tokens_in
from lazydata.order import in_memory
from lazydata.order.deal import by_size

SEEDS = range(*map(int, os.environ.get("LAZYDATA_TEST_SEEDS", "0,40").split(",")))
ALL = ["weights", "sources", "task", "filters", "lanes"]

# With a mix, a shuffle, a filter, `where=`, `.filter_length` and the tasks, these are all stages that can be changed.
ROW_STEPS = [
    lambda rows: rows.map(lambda row: {"id": row["id"]}),
    lambda rows: rows.map(lambda batch: batch, batched="arrow"),
    lambda rows: rows.rename_columns({"id": "n"}).rename_columns({"n": "id"}),
    lambda rows: rows.holdout(1e-9, key="id")[0],
]


@cache
def task(kind, **options):
    return kind(counting_tokenizer(), **options)


class Run:
    def __init__(self, folder, rng):
        self.rng, self.corpus = rng, Corpus(folder)
        self.formats = {name: rng.choice(["parquet", "jsonl", "jsonl.gz"]) for name in "abcd"}
        for name in self.formats:
            self.write(name, rng.choice([1, 2, 5, 20]))
        self.weights = {name: rng.choice([1, 2, 9]) for name in "abc"[: rng.randint(1, 3)]}
        self.is_bare = len(self.weights) == 1 and rng.random() < 0.7
        self.kind = rng.choice(["rows", "cut", "cut", "best_fit", "mlm", "turns"])
        self.shuffles = rng.choice([(), ("rows",), ("each",), ("last",), ("last",), ("rows", "last"), ("each", "last")])
        self.builds_each = self.kind == "turns" or (self.kind != "rows" and rng.random() < 0.4)
        self.by = rng.choice(["items", "tokens"]) if self.builds_each else "items"
        self.filters, self.window, self.length, self.mask = rng.random() < 0.3, rng.choice([5, 30, 200]), 12, 0.15
        self.lanes, self.batch_size = rng.choice([1, 2, 3]), rng.choice([1, 4])
        self.options = {"epochs": rng.choice([1, 1, 3]), "order": rng.choice([1, 2, 3, 3]), "seed": rng.randrange(99)}
        self.late = []  # Rows that came after the run had begun.
        self.steps = [step for step in ROW_STEPS if rng.random() < 0.2]
        self.has_lengths = self.kind != "rows" and rng.random() < 0.2
        self.has_where = rng.random() < 0.2
        self.banned = []  # For each filter that a change has added, the remainder by 11 of the ids that it leaves out.

    def write(self, name, files):
        rng = self.rng
        lengths = [[rng.choice([1, 3, 8, 40]) for _ in range(rng.randint(1, 100 // files))] for _ in range(files)]
        return self.corpus.add(name, lengths, self.formats[name], prefix=rng.choice(["a", "m", "z"]))

    def task(self, name):
        if self.kind == "mlm" or (self.kind == "turns" and name in "ac"):
            return task(ld.MLM, max_length=12, mask=self.mask)
        packing = "best_fit" if self.kind == "best_fit" else "cut"
        return task(ld.Causal, max_length=self.length, packing=packing)

    def stream(self):
        def shuffled(stream, place):
            return stream.shuffle(self.window, max_bytes=10**6) if place in self.shuffles else stream

        where = [["id", ">", 0]] if self.has_where else None
        streams = {name: shuffled(ld.source(self.corpus.path(name), where=where), "rows") for name in self.weights}
        if self.builds_each:
            streams = {name: self.filtered(rows).build(self.task(name)) for name, rows in streams.items()}
        streams = {name: shuffled(stream, "each") for name, stream in streams.items()}
        stream = next(iter(streams.values())) if self.is_bare else ld.mix(streams, weights=self.weights, by=self.by)
        if not self.builds_each:
            stream = self.filtered(stream)
            stream = stream if self.kind == "rows" else stream.build(self.task(""))
        return shuffled(stream.filter_length(min_tokens=1) if self.has_lengths else stream, "last")

    def filtered(self, rows):
        rows = rows.filter(lambda row: row["id"] % 3) if self.filters else rows
        for step in self.steps:
            rows = step(rows)
        for remainder in self.banned:
            rows = rows.filter(lambda row, remainder=remainder: row["id"] % 11 != remainder)
        return rows

    def loaders(self, stream, state, allow=()):
        ranks = self.rng.choice([n for n in (1, 2, 3) if self.lanes % n == 0])
        options = {"lanes": self.lanes, "world_size": ranks, "tail": "uneven", **self.options}
        loaders = [stream.batches(self.batch_size, rank=rank, **options) for rank in range(ranks)]
        for loader in loaders * bool(state):
            loader.load_state_dict(stored(state), allow=allow)
        if allow and ranks > 1:  # Each has changed only its own lanes.
            alone = stream.batches(self.batch_size, lanes=self.lanes, **self.options)
            alone.load_state_dict(stored(state), allow=allow)
            assert ld.merge_states(loader.state_dict() for loader in loaders) == alone.state_dict()
        return loaders

    def change(self):
        rng, name = self.rng, self.rng.choice("abcd")
        match rng.choice(["weights", "add", "remove", "idle", "append", "task", "lanes", "lanes", "filter", "lengths"]):
            case "weights":
                self.weights = {name: rng.choice([1, 2, 9]) for name in self.weights}
            case "add":
                self.weights[name], self.is_bare = rng.choice([1, 5]), False
            case "remove" if any(weight for other, weight in self.weights.items() if other != name):
                # Otherwise its code would be gone, or its state would not say where it is.
                if not ((self.filters or self.steps or self.banned) and self.builds_each) and self.kind != "turns":
                    self.weights.pop(name, None)
            case "idle" if any(weight for other, weight in self.weights.items() if other != name) and not self.is_bare:
                self.weights[name] = 0
            case "append" if self.weights.get(name) and name not in self.appended:
                self.appended.add(name)
                self.late.append(self.write(name, rng.choice([1, 3])))
            case "task":
                self.batch_size, self.mask, self.window = (
                    rng.choice([1, 4, 7]),
                    rng.choice([0.1, 0.4]),
                    rng.choice([5, 30]),
                )
                self.length = self.length if self.kind == "best_fit" else rng.choice([5, 12, 32])
            case "filter":
                self.banned.append(rng.randrange(11))
            case "lengths" if self.kind != "rows":
                self.has_lengths = not self.has_lengths
            case "lanes" if self.lanes < 12:
                self.lanes = rng.choice([self.lanes * 2, self.lanes * 3, self.lanes + 1])


# Seed 225 has two half-used rows with one key, in a source's old and new files.
@pytest.mark.filterwarnings("ignore:.*no multiple of", "ignore:.*cannot be shuffled well")
@pytest.mark.parametrize("seed", seeds(sorted({*SEEDS, 225})))
def test_no_token_is_lost_or_repeated(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    if rng.random() < 0.7:  # As if the sources were large.
        monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
        monkeypatch.setattr(by_size, "POOL_FILES", rng.choice([2, 32]))
        monkeypatch.setattr(by_size, "ROUND_BLOCKS", rng.choice([2, 48]))
    run, seen, seen_at_ban = Run(tmp_path, rng), Counter(), []
    state, loaders = None, run.loaders(run.stream(), None)
    for _ in range(rng.randint(1, 5)):
        steps = rng.choice([0, 1, 2, 5, 15])
        for loader in loaders:
            with loader:
                seen += tokens_in(islice(loader, steps))
        state, run.appended = ld.merge_states(loader.state_dict() for loader in loaders), set()
        banned = len(run.banned)
        for _ in range(rng.randint(1, 3)):
            run.change()
        # A filter that is added now leaves out just the tokens of its rows that have not been given yet.
        seen_at_ban += [(remainder, seen.copy()) for remainder in run.banned[banned:]]
        loaders = run.loaders(run.stream(), state, ALL)
    # Every source that may have been left out comes back, to be read to its end.
    state = ld.merge_states(loader.state_dict() for loader in loaders)
    run.weights, run.is_bare = (
        dict.fromkeys("abcd", 1) | {name: weight or 1 for name, weight in run.weights.items()},
        False,
    )
    stream = run.stream()
    loaders = run.loaders(stream, state, ALL)
    for loader in loaders:
        seen += tokens_in(islice(loader, 2))
    state = ld.merge_states(loader.state_dict() for loader in loaders)
    rest = [list(loader) for loader in run.loaders(stream, state)]
    seen += tokens_in(batch for batches in rest for batch in batches)

    def kept(rows):
        return [token for row in rows if not run.filters or row[0] % 3 for token in row]

    expected = Counter(kept(row for rows in run.corpus.rows.values() for row in rows) * run.options["epochs"])
    late = ([row for row in rows if row[0] % 11 not in run.banned] for rows in run.late)
    for tokens in filter(None, map(kept, late)):  # They join in some epoch, all in the same.
        assert 1 <= seen[tokens[0]] <= run.options["epochs"]
        dict.update(expected, dict.fromkeys(tokens, seen[tokens[0]]))
    for remainder, given in reversed(seen_at_ban):
        for row in (row for rows in run.corpus.rows.values() for row in rows if row[0] % 11 == remainder):
            dict.update(expected, {token: given[token] for token in row})
    assert (sorted(expected - seen), sorted(seen - expected)) == ([], [])
