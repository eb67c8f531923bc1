import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, take, write_rows
from lazydata.base.gather import Gatherer
from toy import toy_documents, toy_tokenizer


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [120, 80]))


def test_one_process_sees_file_order(rows):
    batches = list(rows.batches(64, epochs=1))
    assert ids(batches) == list(range(200))
    assert [len(batch["id"]) for batch in batches] == [64, 64, 64, 8]
    assert batches[0]["id"].dtype == torch.int64
    assert batches[0]["text"][:2] == ["row 0", "row 1"]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "jsonl.gz"])
@pytest.mark.parametrize("sizes", [[1], [2], [37], [95, 0, 3], [7] * 40])
@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_each_epoch_gives_every_row_once(tmp_path, format, sizes, lanes):
    stream = ld.source(write_rows(tmp_path, sizes, format=format))
    for each in stream, stream.shuffle(16):
        assert Counter(ids(each.batches(5, epochs=3, lanes=lanes))) == dict.fromkeys(range(sum(sizes)), 3)


def test_the_order_depends_on_the_seed_and_not_on_threads(rows):
    def order(seed, threads):
        return ids(take(rows.shuffle(50).batches(8, seed=seed, threads=threads), 60))

    assert order(0, 1) == order(0, 3) != order(1, 1)


def test_a_lanes_items_do_not_depend_on_the_batch_size(tmp_path):
    stream = ld.source(write_rows(tmp_path, [60], documents=True)).build(ld.SOP(toy_tokenizer(), max_length=48))

    def instances(size):
        return [row for batch in take(stream.shuffle(30).batches(size, epochs=1, lanes=1)) for row in batch["labels"]]

    assert instances(3) == instances(16)


def test_shuffling_mixes_a_sorted_corpus(tmp_path):
    order = ids(ld.source(write_rows(tmp_path, [1000] * 4, group=20)).shuffle(1000).batches(40, epochs=1))
    files_per_batch = [len({id // 1000 for id in order[start : start + 40]}) for start in range(0, 4000, 40)]
    assert sum(files_per_batch) / len(files_per_batch) > 3.5


def test_a_mix_keeps_its_weights_over_any_stretch(tmp_path):
    small = ld.source(write_rows(tmp_path / "small", [3], first=1000))
    large = ld.source(write_rows(tmp_path / "large", [50] * 4))
    loader = ld.mix({"small": small, "large": large}, weights={"small": 23, "large": 77}).batches(
        100, steps=16, lanes=8
    )
    batches = take(loader)
    assert all(21 <= sum(id >= 1000 for id in batch["id"]) <= 25 for batch in batches)
    counts = Counter(id for id in ids(batches) if id >= 1000)
    assert max(counts.values()) - min(counts.values()) <= 8
    assert loader.stats()["sources"]["small"]["instance_share"] == pytest.approx(0.23, abs=0.01)


def test_a_mix_gives_every_row_all_columns(tmp_path):
    pq.write_table(pa.table({"text": ["a"] * 5, "url": ["u"] * 5}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"text": ["b"] * 5, "score": [1.5] * 5}), tmp_path / "b.parquet")
    mixed = ld.mix({name: ld.source(tmp_path / f"{name}.parquet") for name in "ab"}, weights={"a": 1, "b": 500})
    found = take(mixed.batches(1, epochs=1))
    assert found.count({"text": ["a"], "url": ["u"], "score": [None]}) == 5
    assert found.count({"text": ["b"], "url": [None], "score": [1.5]}) == 5


@pytest.mark.parametrize(
    "weights",
    [{"a": 1}, {"a": 1, "c": 1}, {"a": -1, "b": 2}, {"a": 0, "b": 0}, {"a": float("nan"), "b": 1}, {"a": "1", "b": 1}],
)
def test_senseless_weights_are_refused(rows, weights):
    with pytest.raises(ld.LazyDataError, match="weight"):
        ld.mix({"a": rows, "b": rows}, weights=weights)


def test_filter_and_map_per_row_and_batched_agree(rows):
    per_row = rows.filter(lambda row: row["id"] % 3 == 0).map(lambda row: {"text": row["text"].upper(), "n": 1})
    batched = rows.filter(lambda batch: batch["id"].to_numpy() % 3 == 0, batched="arrow").map(
        lambda batch: {"text": pc.utf8_upper(batch["text"]), "n": [1] * len(batch)}, batched="arrow"
    )
    kept = list(range(0, 200, 3))
    for stream in per_row, batched:
        loader = stream.batches(200, epochs=1)
        assert take(loader) == [{"id": kept, "text": [f"ROW {id}" for id in kept], "n": [1] * len(kept)}]
        assert loader.stats()["dropped"] == {"filtered_rows": 200 - len(kept)}
        assert loader.stats()["rows"] == 200


def test_a_batched_map_may_change_the_number_of_rows(rows):
    doubled = rows.map(lambda batch: pa.concat_batches([batch, batch]), batched="arrow")
    assert Counter(ids(doubled.batches(7, epochs=2))) == dict.fromkeys(range(200), 4)
    assert_resumes_everywhere(lambda: doubled.batches(70, epochs=2))


def test_holdout_splits_by_key_alone(tmp_path):
    train, held = ld.source(write_rows(tmp_path / "a", [2000])).holdout(0.1, key="id")
    held_ids = ids(held.batches(50, epochs=1))
    assert 160 < len(held_ids) < 240
    assert sorted(held_ids + ids(train.shuffle(10).batches(50, epochs=1, seed=4))) == list(range(2000))
    _, again = ld.source(write_rows(tmp_path / "b", [500] * 4, format="jsonl")).holdout(0.1, key="id")
    assert ids(again.batches(50, epochs=1)) == held_ids


def test_keep_copies_columns_onto_instances(tmp_path):
    stream = ld.source(write_rows(tmp_path, [20], documents=True))
    batches = take(stream.build(ld.SOP(toy_tokenizer(), max_length=32), keep=["id"]).batches(8, epochs=1))
    assert set(ids(batches)) == set(range(20))
    assert len(ids(batches)) == sum(len(batch["input_ids"]) for batch in batches) > 20


@pytest.mark.slow
def test_resume_after_every_batch_of_a_full_pipeline(tmp_path):
    wiki = ld.source(write_rows(tmp_path / "wiki", [9, 14], group=4, documents=True))
    web = ld.source(write_rows(tmp_path / "web", [30], first=100, format="jsonl.gz", documents=True))
    mixed = ld.mix({"wiki": wiki, "web": web.filter(lambda row: row["id"] % 7)}, weights={"wiki": 1, "web": 3})
    built = mixed.build(ld.SOP(toy_tokenizer(), max_length=64), keep=["id"])
    assert_resumes_everywhere(lambda: built.shuffle(20).batches(9, lanes=2), 40)
    assert_resumes_everywhere(lambda: built.batches(9, epochs=1))
    assert_resumes_everywhere(lambda: built.shuffle(20).samples(4, lanes=3), 40)


def test_resume_through_growing_windows(tmp_path):
    stream = ld.source(write_rows(tmp_path, [1500, 1700], group=100)).shuffle(700)
    assert_resumes_everywhere(lambda: stream.batches(128, epochs=1, lanes=1))


def test_second_iter_goes_on_when_endless_and_restarts_when_finite(rows):
    endless, finite = rows.batches(5), rows.batches(5, steps=3)
    assert ids(take(endless, 2) + take(endless, 2)) == list(range(20))
    assert ids(finite) == ids(finite) == list(range(15))
    assert len(finite) == 3
    assert not hasattr(endless, "__len__")


def test_a_loaded_state_applies_once(rows):
    first, second = rows.batches(50, epochs=1), rows.batches(50, epochs=1)
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert ids(second) == list(range(150, 200))
    assert ids(second) == list(range(200))


def test_samples_are_batches_flattened(rows):
    stream = rows.shuffle(30)
    assert [int(sample["id"]) for sample in stream.samples(4, epochs=1)] == ids(stream.batches(4, epochs=1))


def test_peers_get_the_whole_stream_in_their_own_orders(rows):
    one, again, other = (ids(rows.batches(8, epochs=1, peer=name)) for name in ["one", "one", "other"])
    assert one == again != other
    assert sorted(one) == sorted(other) == list(range(200))


@pytest.mark.parametrize("epochs", [None, 1])
def test_a_source_with_nothing_left_is_an_error(tmp_path, rows, epochs):
    empty = ld.source(write_rows(tmp_path / "empty", [0]))
    for stream in empty, rows.filter(lambda row: False), rows.shuffle(500).filter(lambda row: False):
        with pytest.raises(ld.LazyDataError, match=r"no rows|nothing is left"):
            take(stream.batches(4, epochs=epochs), 1)


def test_one_surviving_row_is_not_mistaken_for_none(rows):
    assert set(ids(take(rows.shuffle(3000).filter(lambda row: row["id"] == 7).batches(4, lanes=2), 20))) == {7}


def test_a_missing_column_names_the_source_and_its_columns(rows):
    for stream in rows, rows.map(lambda row: row):
        with pytest.raises(ld.LazyDataError, match=r"(?s)(?=.*body)(?=.*rows)(?=.*id.*text)"):
            take(stream.build(ld.SOP(toy_tokenizer(), text="body")).batches(2), 1)


def test_building_a_stream_opens_nothing(tmp_path):
    loader = ld.source(tmp_path / "later.parquet").shuffle(10).batches(2)
    with pytest.raises(ld.LazyDataError, match=r"later\.parquet"):
        take(loader, 1)


def test_close_ends_the_threads_and_keeps_the_position(rows):
    before = threading.active_count()
    loader = rows.batches(5)
    iterator = iter(loader)
    next(iterator)
    assert threading.active_count() > before
    loader.close()
    assert threading.active_count() == before
    with pytest.raises(ld.LazyDataError, match="closed"):
        next(iterator)
    assert ids(take(loader, 1)) == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"epochs": 0},
        {"epochs": 1, "steps": 1},
        {"rank": 1},
        {"rank": 2, "world_size": 2},
        {"tail": "drop"},
        {"lanes": -1},
        {"device": "abacus"},
    ],
)
def test_bad_options_are_named(rows, options):
    with pytest.raises(ld.LazyDataError, match=next(iter(options))):
        rows.batches(**{"batch_size": 2, **options})


@pytest.mark.parametrize("seed", range(5))
def test_gathering_equals_arrows_take(seed):
    rng = np.random.default_rng(seed)

    def batch(size):
        lists = [rng.integers(0, 999, rng.integers(0, 4)).tolist() for _ in range(size + 2)]
        columns = {
            "ids": pa.array(lists, pa.large_list(pa.uint16())),
            "holes": pa.array([[None, *own] for own in lists], pa.large_list(pa.int32())),
            "text": pa.array(["ক" * len(own) for own in lists], pa.large_string()),
            "nulls": pa.array(["x" * len(own) or None for own in lists], pa.large_string()),
            "number": range(size + 2),
        }
        return pa.record_batch(columns).slice(1, size)

    batches = [batch(size) for size in (1, 0, 20, 7)]
    picks = rng.permutation(28)[: rng.integers(1, 29)]
    found = Gatherer(batches)(picks)
    found.validate(full=True)
    assert found == pa.concat_batches(batches).take(picks)


@pytest.fixture
def unlike(tmp_path):
    """Two sources that share no column of one type."""
    texts = toy_documents(20)
    pq.write_table(pa.table({"text": texts, "id": range(20)}), tmp_path / "a.parquet")
    other = {"content": texts, "id": [f"b{number}" for number in range(20)], "meta": [{"x": 1}] * 20}
    pq.write_table(pa.table(other), tmp_path / "b.parquet")
    return ld.source(tmp_path / "a.parquet"), ld.source(tmp_path / "b.parquet")


def test_a_mix_ignores_the_types_of_columns_that_no_task_reads(unlike):
    a, b = unlike
    task = ld.MLM(toy_tokenizer(), max_length=32)
    branches = {"a": a.filter(bool), "b": b.map(lambda row: {"text": row["content"]})}
    tokens = []
    for rows in a, ld.mix(branches):
        batches = rows.build(task).batches(8, epochs=1)
        tokens.append(sum(int(batch["attention_mask"].sum()) for batch in batches))
    assert tokens[1] == 2 * tokens[0] > 0


def test_a_mix_does_not_hide_a_column_that_the_task_misses(unlike):
    a, b = unlike[0], unlike[1].map(lambda row: {"id": 0})
    task = ld.MLM(toy_tokenizer(), max_length=32)
    mixed = ld.mix({"a": a, "b": b})
    for rows in mixed, mixed.filter(bool):
        with pytest.raises(ld.LazyDataError, match=r"source 'b'.*no column 'text'.*content"):
            list(rows.build(task).batches(8, epochs=1))
    loader = mixed.map(lambda row: {"text": row["text"] or row["content"]}).build(task).batches(8, epochs=1)
    assert list(loader) and not loader.stats()["dropped"]


@pytest.mark.parametrize("options", [{"epochs": 1}, {"steps": 5}])
def test_skip_after_a_whole_pass_applies_to_the_next(rows, options):
    loader = rows.batches(16, **options)
    whole = list(loader)
    loader.skip(2)
    assert ids(loader) == ids(whole[2:])


def test_an_empty_stream_is_an_error_on_ranks_that_repeat(rows):
    with pytest.raises(ld.LazyDataError, match="empty"):
        list(rows.filter(lambda row: False).batches(4, epochs=1, rank=1, world_size=2, tail="repeat"))


def test_unusable_results_of_user_code_are_explained(rows):
    for stream in rows.filter(lambda row: np.array([1, 2])), rows.map(lambda row: {1: 2}):
        with pytest.raises(ld.LazyDataError, match="row 0"):
            take(stream.batches(4), 1)
    mixed = ld.mix({"a": rows.map(lambda row: {"x": 2**60 + 1}), "b": rows.map(lambda row: {"x": 0.5})})
    with pytest.raises(ld.LazyDataError, match="column's type"):
        take(mixed.batches(4), 1)


def test_a_task_that_breaks_the_protocol_is_told_how(rows):
    class Tabled(ld.Task):
        def build(self, rows, keys, counts):
            return pa.table({"input_ids": [[1]] * len(rows)}), np.arange(len(rows))

    with pytest.raises(ld.LazyDataError, match="columns"):
        rows.build(Tabled())
    Tabled.columns = ("text",)
    with pytest.raises(ld.LazyDataError, match="RecordBatch"):
        take(rows.build(Tabled()).batches(4), 1)


def test_arguments_of_the_wrong_type_are_refused(rows):
    for call in (
        lambda: rows.build(ld.Causal(toy_tokenizer()), keep=None),
        lambda: rows.holdout(0.1, key=["id"]),
        lambda: rows.batches(1, group="data"),
        lambda: ld.weights_by_size([rows]),
        lambda: ld.load(None),
        lambda: ld.merge_states(None),
    ):
        with pytest.raises(ld.LazyDataError):
            call()
