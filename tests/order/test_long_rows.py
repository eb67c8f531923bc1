"""Sources with so few and such long rows that lanes must share them."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, stored, take
from lazydata.order.stages.read import Read
from toy import toy_documents, toy_tokenizer

TOKENIZER = toy_tokenizer("bpe")
LENGTH = 32
TASKS = {
    "causal": ld.Causal(TOKENIZER, max_length=LENGTH),
    "best fit": ld.Causal(TOKENIZER, max_length=LENGTH, packing="best_fit"),
    "mlm": ld.MLM(TOKENIZER, max_length=LENGTH, mask=0),
    "sop": ld.SOP(TOKENIZER, max_length=LENGTH, mask=0),
}


def books(count, seed=0):
    """Texts of 1 to 12 kB in Latin letters."""
    chapters = iter(text for text in toy_documents(60 * count, seed) if text.isascii())
    return [" ".join(islice(chapters, length)) for length in np.random.default_rng(seed).integers(3, 24, count)]


def write(folder, texts, format="jsonl", files=1):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.array_split(np.array(texts, object), files)):
        path = folder / f"{number:03}.{format}"
        if format == "parquet":
            pq.write_table(pa.table({"text": part.tolist()}), path, row_group_size=5)
        elif format == "txt":
            path.write_text("\n".join(part))
        else:
            with pa.output_stream(path) as file:
                file.write("".join(json.dumps({"text": text}) + "\n" for text in part).encode())
    return ld.source(folder)


def sequences(batches):
    return [tuple(row) for batch in batches for row in batch["input_ids"]]


def tokens(batches):
    return Counter(
        token
        for batch in batches
        for row in batch["labels"]
        for token in row
        if token not in (-100, TOKENIZER.eos_token_id)
    )


def tokens_of(texts):
    return Counter(token for ids in TOKENIZER(texts, add_special_tokens=False)["input_ids"] for token in ids)


def repeated_share(found):
    """The share of the runs of 16 tokens that have come before, wherever the sequences were cut."""
    runs = [row[at : at + 16] for row in found for at in range(LENGTH - 16) if 0 not in row[at : at + 16]]
    return 1 - len(set(runs)) / len(runs)


def assert_nothing_comes_twice_in_most_of_an_epoch(stream, lanes, share=0.85):
    steps = int(share * len(take(stream.batches(1, epochs=1, lanes=1)))) // lanes
    found = sequences(take(stream.batches(1, lanes=lanes), steps * lanes))
    found = [
        row for row in found if row[:LENGTH].count(0) < LENGTH // 2
    ]  # The last words of two books may be the same.
    assert steps > 10
    assert len(set(found)) == len(found) > 100
    assert repeated_share(found) < 0.002 + 1 / steps  # A lane's last sequence of an epoch is filled up from the next.


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_nothing_comes_twice_with_fewer_books_than_lanes(tmp_path, task, shuffle):
    stream = write(tmp_path, books(48)).build(TASKS[task])
    assert_nothing_comes_twice_in_most_of_an_epoch(stream.shuffle() if shuffle else stream, 64)


@pytest.mark.parametrize(
    ("format", "count", "files", "lanes"),
    [("parquet", 48, 1, 64), ("jsonl.gz", 48, 6, 64), ("txt", 48, 48, 64), ("txt", 20, 1, 32), ("parquet", 30, 2, 8)],
)
def test_nor_in_other_files(tmp_path, format, count, files, lanes):
    assert_nothing_comes_twice_in_most_of_an_epoch(
        write(tmp_path, books(count), format, files).build(TASKS["causal"]), lanes
    )


@pytest.mark.parametrize(("task", "share"), [("causal", 0.85), ("mlm", 0.6)])
def test_nor_where_a_few_books_stand_among_many_short_rows(tmp_path, task, share):
    short = [text[:60] for text in toy_documents(2400, 1) if text.isascii()]
    texts = [*short[:600], *(" ".join(books(6, seed)) for seed in range(2, 5)), *short[600:]]
    assert_nothing_comes_twice_in_most_of_an_epoch(write(tmp_path, texts).build(TASKS[task]), 16, share)


class Chunks(ld.Task):
    columns = ("text",)

    def build(self, rows, keys, counts):
        texts = [text.encode() for text in rows["text"].to_pylist()]
        places = [(row, at) for row, text in enumerate(texts) for at in range(0, len(text), 512)]
        chunks = [list(texts[row][at : at + 512]) for row, at in places]
        return pa.record_batch({"input_ids": chunks}), np.array([row for row, _ in places])


def test_nor_under_a_task_of_your_own(tmp_path):
    stream = write(tmp_path, [" ".join(books(12, seed)) for seed in range(12)]).build(Chunks())
    assert_nothing_comes_twice_in_most_of_an_epoch(stream, 16)


def test_a_mix_reads_few_pieces_ahead_however_small_a_part_of_their_rows_they_are(tmp_path):
    seen = []
    rows = write(tmp_path, [" ".join(books(12))]).filter(lambda row: not seen.append(1))
    take(ld.mix({"only": rows}).build(TASKS["causal"]).batches(1, steps=1, rank=3, world_size=256), 1)
    assert 0 < len(seen) < 1000


def halves(rows):
    return {"text": [half for text in rows["text"] for half in (text[: len(text) // 2], text[len(text) // 2 :])]}


@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows.take(40),
        lambda rows: rows.filter(lambda row: True).map(lambda row: {"text": row["text"].lower()}),
        lambda rows: rows.map(lambda rows: {"text": rows["text"][::-1]}, batched=True),
        lambda rows: rows.shuffle(100),
        lambda rows: rows.holdout(0.2, key="text")[0],
        lambda rows: rows.filter(lambda row: len(row["text"]) % 3 > 0).shuffle(100),
        lambda rows: ld.mix({"only": rows.rename_columns({"text": "body"})}).map(
            lambda row: {"text": row["body"][:4000]}
        ),
    ],
)
def test_nor_after_other_steps(tmp_path, steps):
    assert_nothing_comes_twice_in_most_of_an_epoch(steps(write(tmp_path, books(48))).build(TASKS["causal"]), 64)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("lanes", [3, 64, 300])
def test_each_epoch_gives_and_counts_every_token_once(tmp_path, lanes, shuffle):
    texts = books(20)
    stream = write(tmp_path, [*texts, "", "ba"]).build(TASKS["causal"])
    loader = (stream.shuffle() if shuffle else stream).batches(16, epochs=2, lanes=lanes)
    expected = tokens_of([*texts, "ba"] * 2)
    batches = take(loader)
    assert tokens(batches) == expected
    assert sum(row.count(TOKENIZER.eos_token_id) for batch in batches for row in batch["labels"]) == 42
    stats = loader.stats()
    assert (stats["tokens"], stats["rows"], stats["dropped"]) == (expected.total() + 42, 44, {"blank_rows": 2})


def test_shared_rows_give_the_instances_that_whole_ones_give(tmp_path):
    stream = write(tmp_path, books(10)).build(TASKS["mlm"])
    one, many = (sorted(sequences(take(stream.batches(64, epochs=1, lanes=lanes)))) for lanes in (1, 64))
    assert one == many


def test_lanes_that_share_a_row_mask_it_differently(tmp_path):
    stream = write(tmp_path, ["ba " * 8000]).build(ld.MLM(TOKENIZER, max_length=LENGTH))
    assert len({tuple(batch["labels"][0]) for batch in take(stream.batches(1, lanes=16), 16)}) == 16


def test_a_map_that_divides_a_shared_row_gives_each_part_once(tmp_path):
    texts = books(10)
    stream = write(tmp_path, texts).map(halves, batched=True).build(TASKS["causal"])
    assert tokens(take(stream.batches(16, epochs=1, lanes=32))) == tokens_of(halves({"text": texts})["text"])


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_groups_of_lanes_share_a_source_that_is_too_large_for_each_to_hold(tmp_path, monkeypatch, format):
    monkeypatch.setattr("lazydata.order.long_rows.GROUP_BYTES", 150_000)
    texts = books(48)
    stream = write(tmp_path, texts, format, files=8).build(TASKS["causal"])
    assert tokens(take(stream.batches(16, epochs=2, lanes=64))) == tokens_of(texts * 2)
    assert_nothing_comes_twice_in_most_of_an_epoch(stream, 64, share=0.7)
    assert_resumes_everywhere(lambda: stream.batches(64, epochs=2, lanes=8), every=29)


@pytest.mark.parametrize("lanes", [1, 8, 64])
def test_the_weights_of_a_mix_count_whole_rows_on_any_lanes(tmp_path, lanes):
    sources = {
        "books": write(tmp_path / "books", ["ba " * 2000] * 6),
        "web": write(tmp_path / "web", ["ko " * 20] * 3000),
    }
    found = tokens(
        take(ld.mix(sources, weights={"books": 1, "web": 99}).build(TASKS["causal"]).batches(16, lanes=lanes), 512)
    )
    book, web = (found[TOKENIZER.convert_tokens_to_ids(token)] for token in ("Ġba", "Ġko"))
    assert book / web == pytest.approx(1999 / (99 * 19), rel=0.1)


@pytest.mark.parametrize("task", ["causal", "sop"])
def test_shared_rows_resume_exactly(tmp_path, task):
    rows = write(tmp_path, books(5)).filter(lambda row: True)
    assert_resumes_everywhere(lambda: rows.build(TASKS[task]).batches(16, lanes=8), 60, every=13)
    assert_resumes_everywhere(lambda: rows.build(TASKS[task]).shuffle(20).batches(16, lanes=8), 60, every=13)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("lanes", [16, 48])
def test_a_change_of_length_and_lanes_loses_no_token_of_shared_rows(tmp_path, lanes, shuffle):
    texts = books(6)
    rows = write(tmp_path, texts)

    def loader(length, lanes):
        stream = rows.build(ld.Causal(TOKENIZER, max_length=length))
        return (stream.shuffle(10) if shuffle else stream).batches(3, epochs=2, lanes=lanes)

    first, second = loader(LENGTH, 16), loader(200, lanes)
    before = take(first, 40)
    second.load_state_dict(stored(first.state_dict()), allow=["task", "lanes"])
    assert tokens(before + take(second)) == tokens_of(texts * 2)


def thinned(row):
    return {"text": " ".join(word for word in row["text"].split() if random.random() > 0.1)}


class FirstSight:
    def __init__(self):
        self.seen = set()

    def __call__(self, row):
        return not (row["text"] in self.seen or self.seen.add(row["text"]))


@pytest.mark.parametrize("step", [lambda rows: rows.map(thinned), lambda rows: rows.filter(FirstSight())])
def test_a_function_with_varying_results_is_refused_where_rows_are_shared(tmp_path, step):
    with pytest.raises(ld.LazyDataError, match="gave two results for the same rows"):
        take(step(write(tmp_path, books(48))).build(TASKS["causal"]).batches(1, lanes=64), 1)


def test_a_fault_of_one_machine_in_the_trial_of_a_function_stops_that_rank(tmp_path):
    faults = [TimeoutError(), TimeoutError()]

    def flaky(row):
        if faults:
            raise faults.pop()
        return row

    with pytest.raises(ld.LazyDataError, match="TimeoutError"):
        take(write(tmp_path, books(48)).map(flaky).build(TASKS["causal"]).batches(1, lanes=64, threads=1), 1)


def test_ordinary_rows_with_a_few_long_ones_come_once_under_a_random_map(tmp_path):
    lengths = np.minimum(np.random.default_rng(0).lognormal(5, 1.3, 2000).astype(int) + 5, 20_000)
    rows = write(tmp_path, ["ba " * length for length in lengths], "parquet")
    numbered = tmp_path / "000.parquet"
    pq.write_table(pq.read_table(numbered).append_column("id", [np.arange(2000)]), numbered)
    stream = rows.map(thinned).build(TASKS["mlm"], keep=["id"]).shuffle(1000)
    ranks = [take(stream.batches(64, epochs=1, tail="uneven", rank=rank, world_size=4)) for rank in range(4)]
    found = [{number for batch in batches for number in batch["id"]} for batches in ranks]
    assert sum(map(len, found)) == len(set().union(*found)) == 2000


def test_a_mix_of_ordinary_sources_reads_only_the_rows_that_are_due(tmp_path, monkeypatch):
    started, read = set(), Read.read

    def noted(self, lane, cursor):
        started.add(lane.path)
        yield from read(self, lane, cursor)

    monkeypatch.setattr(Read, "read", noted)
    rows = write(tmp_path, ["a short row"] * 5000)
    stream = ld.mix({"common": rows, "rare": rows}, weights={"common": 1, "rare": 1e-7}).build(TASKS["mlm"])
    assert len(take(stream.batches(4, lanes=2), 4)) == 4
    assert started == {"common"}
