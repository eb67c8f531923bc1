"""Shuffled streams are mixed, and lanes go through an epoch evenly."""

import json
import random
import warnings
from collections import Counter
from itertools import islice, pairwise

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import ids, seeds, stored, take, without_checks, write_rows
from lazydata.base.cache import Cache
from lazydata.base.rows import BlockSizes, Extents
from lazydata.base.values.sizes import item_bytes
from lazydata.order import in_memory, rounds
from lazydata.order.deal import by_size
from lazydata.order.deal.dividing import divide, even_hands
from lazydata.order.deal.parts import DealOptions
from lazydata.order.slots import SlotBatcher
from lazydata.order.versions import ORDERS
from lazydata.sources.base.session import Session
from toy import toy_documents, toy_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*work is repeated")


@pytest.fixture
def streamed(monkeypatch):
    """No source fits in memory, and files of lines have many blocks."""
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    monkeypatch.setattr(in_memory, "_LEAST_BYTES", 0)
    monkeypatch.setitem(ORDERS, 3, ORDERS[3]._replace(shuffled_block_sizes=BlockSizes(stream_bytes=700)))


@pytest.fixture(params=["held", "streamed"])
def either(request):
    if request.param == "streamed":
        request.getfixturevalue("streamed")


def write_large(folder, sizes, group):
    """Files whose `label` is their number. Over 100 MB in all by their footers, through a column that is not read."""
    folder.mkdir()
    filler, first = "x" * (110_000_000 // sum(sizes)), 0
    for label, size in enumerate(sizes):
        table = pa.table({"id": range(first, first + size), "label": [label] * size, "filler": pa.repeat(filler, size)})
        pq.write_table(table, folder / f"{label:03}.parquet", row_group_size=group, use_dictionary=False)
        first += size
    return ld.source(folder, columns=["id", "label"])


def quality(batches, labels):
    """Different labels in a batch, from 0 for one to 1 for as many as in NumPy's permutation of `labels`."""
    found = np.mean([len(set(batch)) for batch in batches])
    permuted = np.random.default_rng(0).permutation(labels)[: len(labels) // 32 * 32].reshape(-1, 32)
    return (found - 1) / (np.mean([len(set(batch)) for batch in permuted]) - 1)


def column(loader, name, count):
    return [batch[name] for batch in take(loader, count)]


def test_a_sorted_file_that_fits_is_permuted_fully_whatever_the_window(tmp_path):
    labels = np.arange(10_000) // 130
    (tmp_path / "a.csv").write_text("label\n" + "\n".join(map(str, labels)))
    stream = ld.source(tmp_path).shuffle(2, max_bytes=10**6)
    assert quality(column(stream.batches(32), "label", 300), labels) > 0.98
    assert quality(column(stream.batches(32, order=1), "label", 300), labels) < 0.1


def test_every_row_is_as_likely_in_every_place(tmp_path):
    stream = ld.source(write_rows(tmp_path, [6])).shuffle(1, max_bytes=10**6)
    places = Counter(
        pair for seed in range(240) for pair in enumerate(ids(stream.batches(1, lanes=2, epochs=1, seed=seed)))
    )
    assert len(places) == 36
    assert sum((count - 40) ** 2 / 40 for count in places.values()) < 63  # Chi-squared, at one in a thousand.


@pytest.mark.parametrize("group", [100, None], ids=["many row groups", "one row group"])
@pytest.mark.parametrize("world_size", [1, 8])
def test_sorted_files_that_do_not_fit_are_mixed_from_the_first_batch(tmp_path, group, world_size):
    stream = write_large(tmp_path / "a", [2500] * 40, group).shuffle(100)
    with warnings.catch_warnings(action="error", category=UserWarning):
        batches = column(stream.batches(32, rank=0, world_size=world_size), "label", 100)
    assert quality(batches[:8], np.arange(100_000) // 2500) > 0.85
    assert quality(batches, np.arange(100_000) // 2500) > 0.85


def test_many_small_files_do_not_part_the_large_ones(tmp_path, streamed):
    write_rows(tmp_path, [4000] * 8 + [2] * 256, group=200)
    batches = take(ld.source(tmp_path).shuffle(100).batches(32), 40)
    assert np.mean([len({id // 4000 for id in batch["id"]} - {8}) for batch in batches]) > 7.5


def test_lanes_that_share_short_blocks_get_equally_many_rows(tmp_path, streamed, monkeypatch):
    monkeypatch.setattr(by_size, "OPEN_BYTES", 50_000)
    stream = ld.source(write_rows(tmp_path, [2400], group=12)).shuffle(10)
    assert len(set(ids(stream.batches(4, lanes=8, steps=600)))) >= 0.98 * 2400


@pytest.mark.parametrize(("files", "megabytes", "lanes", "poor"), [(64, 1000, 8, True), (1024, 300, 8, False)])
def test_huge_shards_mix_poorly_although_they_are_many(files, megabytes, lanes, poor):
    class Shards:
        file_sizes = [megabytes << 20] * files

        def blocks(self, file):
            return [None]

        def is_small(self, file):
            return False

        def extents(self, file):
            return Extents(*np.array([[megabytes], [4 * megabytes], [2]]) << 20)

    deal = by_size.SizeDeal(Shards(), DealOptions(0, lanes, 0, 1, 1.0, Cache()))
    pool = deal.pools()[0]
    assert deal.mixes_poorly(pool, deal.rounds(pool)) == poor


def test_every_gzip_shard_is_read_from_the_start(tmp_path, streamed):
    stream = ld.source(write_rows(tmp_path, [1000] * 18, format="jsonl.gz")).shuffle(100)
    assert {id // 1000 for id in ids(take(stream.batches(32, rank=0, world_size=8), 3))} == set(range(18))


SHAPES = {
    "equal files": ([300] * 37, None),
    "lognormal sizes": (np.ceil(np.random.default_rng(0).lognormal(5, 1, 40)).astype(int).tolist(), 100),
    "11 row groups": ([11_000], 1000),
    "one big file": ([4100] + [100] * 41, None),
    "many files": (np.ceil(np.random.default_rng(0).lognormal(3, 0.5, 700)).astype(int).tolist(), None),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("how", ["held", "streamed", "unshuffled"])
def test_the_steps_of_one_epoch_see_nearly_every_row(tmp_path, request, shape, how):
    sizes, group = SHAPES[shape]
    stream = ld.source(write_rows(tmp_path, sizes, group=group))
    if how == "streamed":
        request.getfixturevalue("streamed")
    stream = stream if how == "unshuffled" else stream.shuffle(10_000)
    assert len(set(ids(stream.batches(8, lanes=8, steps=sum(sizes) // 8)))) >= 0.98 * sum(sizes)


def test_lanes_get_about_as_many_instances_of_documents_that_differ_in_length(tmp_path):
    lengths = np.random.default_rng(0).lognormal(5, 1, 800).astype(int) + 1
    pq.write_table(pa.table({"text": ["ba " * length for length in lengths], "id": range(800)}), tmp_path / "a.parquet")
    stream = ld.source(tmp_path).build(ld.MLM(toy_tokenizer(), max_length=32), keep=["id"]).shuffle(10_000)
    epoch = Counter(ids(stream.batches(8, epochs=1)))
    assert (epoch & Counter(ids(stream.batches(8, steps=epoch.total() // 8)))).total() >= 0.98 * epoch.total()


def test_a_window_gives_each_source_its_epochs_in_turn(tmp_path, either):
    small, large = write_rows(tmp_path / "a", [7]), write_rows(tmp_path / "b", [100], first=100)
    found = ids(take(ld.mix({"a": ld.source(small), "b": ld.source(large)}).shuffle(500).batches(10, lanes=1), 70))
    for own, rows in ([id for id in found if id < 100], range(7)), ([id for id in found if id >= 100], range(100, 200)):
        epochs = [own[start : start + len(rows)] for start in range(0, 3 * len(rows), len(rows))]
        assert [sorted(epoch) for epoch in epochs] == [list(rows)] * 3
        assert epochs[0] != epochs[1]


@pytest.mark.parametrize("seed", seeds(range(24)))
def test_any_shape_is_read_once_and_resumes_anywhere(tmp_path, monkeypatch, request, seed):
    rng = random.Random(seed)
    if seed % 4:
        request.getfixturevalue("streamed")
    monkeypatch.setattr(by_size, "POOL_FILES", rng.choice([2, 32]))
    monkeypatch.setattr(by_size, "ROUND_BLOCKS", rng.choice([3, 48]))
    monkeypatch.setattr(by_size, "EXTRA_STORED_BYTES", rng.choice([0, 1 << 40]))
    sizes = [rng.choice([1, 3, 40, 150]) for _ in range(rng.choice([1, 3, 30]))]
    format, lanes = rng.choice(["parquet", "jsonl", "jsonl.gz", "dataset"]), rng.choice([1, 2, 6, 12])
    if format == "dataset":
        stream = ld.source(datasets.Dataset.from_dict({"id": range(sum(sizes))}))
    else:
        stream = ld.source(write_rows(tmp_path, sizes, group=rng.choice([7, 1000]), format=format))
    if seed % 6:
        stream = stream.shuffle(rng.choice([1, 30]), max_bytes=rng.choice([None, 500]))

    def loader(**options):
        return stream.batches(5, seed=seed, lanes=lanes, **options)

    assert sorted(ids(loader(epochs=2))) == sorted([*range(sum(sizes))] * 2)
    unbroken, steps = loader(), 2 * (sum(sizes) // 5 + 4)
    before = take(unbroken, rng.randrange(steps))
    state, after = stored(unbroken.state_dict()), take(unbroken, 24)
    assert len(json.dumps(without_checks(state["lanes"]))) < 60 * lanes

    # Other ranks read in other amounts.
    start = Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda self, **o: start(self, **o) or setattr(self, "batch_bytes", 90))
    monkeypatch.setattr(rounds, "_STEP_BYTES", 900)
    assert take(loader(threads=1), len(before)) == before
    for rank in range(2):
        resumed = loader(rank=rank, world_size=2)
        resumed.load_state_dict(state)
        assert take(resumed, 12) == after[(rank - len(before)) % 2 :: 2]


def test_a_lane_gets_every_row_once_in_as_many_epochs_as_there_are_lanes(tmp_path, either):
    stream = ld.source(write_rows(tmp_path, [30, 5, 1, 60], format="jsonl")).shuffle(4, max_bytes=10**6)
    assert sorted(ids(stream.batches(3, epochs=3, rank=1, world_size=3, lanes=3, tail="uneven"))) == list(range(96))


def test_kept_columns_do_not_change_the_order(tmp_path, either):
    rows = [{"text": text, "id": id, "more": "x" * (id % 7 * 100)} for id, text in enumerate(toy_documents(60))]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = ld.MLM(toy_tokenizer(), max_length=32)
    streams = (
        ld.source(tmp_path).shuffle(9, max_bytes=3000).build(task, keep=keep).shuffle(50, max_bytes=3000)
        for keep in ([], ["id", "more"])
    )
    plain, kept = (column(stream.batches(4, lanes=2), "input_ids", 60) for stream in streams)
    assert plain == kept


def test_a_window_and_a_group_of_large_rows_end_early(tmp_path):
    texts = [f"{row:03}" * 100_000 for row in range(400)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=4, use_dictionary=False)
    groups = []

    def rows_read(stream):
        with stream.batches(1, lanes=1, steps=1) as loader:
            next(iter(loader))
            return loader.stats()["rows"]

    assert rows_read(ld.source(tmp_path).shuffle(1000)) < 250
    assert rows_read(ld.source(tmp_path).shuffle(1000, max_bytes=1 << 20)) < 120
    assert (
        rows_read(ld.source(tmp_path).filter(lambda b: groups.append(len(b)) or [True] * len(b), batched="arrow")) < 150
    )
    assert set(groups) == {28}  # The first to reach 8 MB.


def test_files_that_cannot_be_mixed_give_one_warning_with_the_remedy(tmp_path):
    rows = write_large(tmp_path / "a", [20_000, 20_000], None)
    with pytest.warns(UserWarning, match="cannot be shuffled well.*32 or more files") as caught:
        take(rows.shuffle(100).batches(32), 100)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error", category=UserWarning):
        take(rows.batches(32), 10)
        take(ld.source(write_rows(tmp_path / "small", [5000], format="jsonl.gz")).shuffle(100).batches(32), 10)


def test_an_iterable_gives_the_warning_once_it_outgrows_the_window():
    rows = ld.source(datasets.Dataset.from_dict({"id": range(400)}).to_iterable_dataset())
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(ids(rows.shuffle(100).batches(32, epochs=1))) == 400
    with pytest.warns(UserWarning, match="cannot be shuffled well"):
        take(rows.shuffle(10).batches(32, epochs=1))
    large = datasets.Dataset.from_dict({"text": ["x" * 500_000] * 70}).to_iterable_dataset()
    with pytest.warns(UserWarning, match="cannot be shuffled well"):
        take(ld.source(large).shuffle(1000).batches(32, epochs=1, lanes=1))


def test_a_source_that_is_larger_than_its_files_say_is_not_held(tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    pq.write_table(pa.table({"id": range(1000), "text": ["x" * 20_000] * 1000}), tmp_path / "a.parquet")
    found = ids(ld.source(tmp_path).shuffle(1, max_bytes=10**6).batches(10, lanes=1, epochs=1))
    assert found == list(range(1000))  # One block, and a window of one.


def test_a_state_goes_on_in_its_own_order(tmp_path):
    stream = ld.source(write_rows(tmp_path, [50] * 3)).shuffle(20)
    for order, other in (1, 2), (2, 1), (3, 1):
        first, second = stream.batches(4, order=order), stream.batches(4, order=other)
        assert take(first, 5) != take(second, 5)
        second.load_state_dict(stored(first.state_dict()))
        assert take(first, 50) == take(second, 50)
        assert second.state_dict()["order"] == order
    assert stream.batches(4).state_dict()["order"] == 3
    with pytest.raises(ld.LazyDataError, match=r"order=4 is not known; pass one of \[1, 2, 3\]"):
        stream.batches(4, order=4)


@pytest.mark.parametrize("seed", range(40))
def test_a_division_is_whole_and_even(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(4, rng.choice([0, 1, 3]), rng.choice([1, 5, 200])).astype(np.int64) * (seed != 0)
    shares = rng.integers(1, 3, rng.choice([2, 7])).tolist()
    division = divide(sizes, shares, seed or None, may_cut=True)
    hands = [division.of(taker) for taker in range(len(shares))]
    for thing in range(len(sizes)):
        fractions = sorted(fraction for hand in hands for own, fraction in hand if own == thing)
        assert all(a[1] == b[0] for a, b in pairwise([(0, 0), *fractions, (1, 1)]))
    for hand, share in zip(hands, shares, strict=True):
        amount = sum(sizes[thing] * (stop - start) for thing, (start, stop) in hand)
        assert amount == pytest.approx(sizes.sum() * share / sum(shares), rel=0.03)
    assert np.ptp(np.bincount(even_hands(sizes, len(shares), seed), minlength=len(shares))) <= 1


def test_sizes_count_values_whatever_their_types():
    def size(value):
        parts = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list):
            return sum(map(size, parts))
        return 0 if value is None else len(value.encode()) if isinstance(value, str) else 8

    rows = [
        {"text": "নদী", "ids": [1, 2, 3], "turns": [{"role": "a", "n": 1}, None, {"role": None, "n": 2}], "x": 1.5},
        {"text": None, "ids": None, "turns": [], "x": None},
        {"text": "", "ids": [None, 4], "turns": [{"role": "bcd", "n": None}], "x": 2},
    ]
    batch = pa.RecordBatch.from_pylist(rows)
    narrow = batch.set_column(1, "ids", batch["ids"].cast(pa.large_list(pa.int8())))
    narrow = narrow.set_column(0, "text", batch["text"].dictionary_encode())
    for own in batch, narrow:
        for start in range(3):
            expected = [48 + size(row) for row in islice(rows, start, None)]
            assert item_bytes(own[start:], own.schema.names).tolist() == expected


def test_starting_lanes_together_changes_no_batch(tmp_path, monkeypatch):
    def batches():
        with ld.source(folder).shuffle(3000).batches(16, threads=1) as loader:
            return take(loader, 200), loader.state_dict()

    folder, started = write_rows(tmp_path, [20_000], group=100), []
    monkeypatch.setattr("lazydata.order.in_memory._FILE_BYTES", 1 << 40)
    expected, start = batches(), SlotBatcher.start
    monkeypatch.setattr("lazydata.order.rounds._SHARED_BYTES", 0)
    monkeypatch.setattr(SlotBatcher, "start", lambda self: started.append(start(self)))
    assert batches() == expected and len(started) == 7
