"""Looking at a stream, and the verbs that choose its rows and columns, against plain Python."""

import datetime
import random
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_jsonl, write_rows
from lazydata.cli.main import app
from lazydata.order.stages import take as take_stage
from lazydata.sources.formats.parquet import ParquetFile
from standin_hub import StandinHub
from toy import toy_tokenizer

ROWS = [{"id": id, "text": f"row {id}"} for id in range(300)]


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [100, 200]))


@pytest.fixture
def documents(tmp_path):
    return ld.source(write_rows(tmp_path / "documents", [60], documents=True))


def ids_of(stream):
    return [row["id"] for row in stream]


def test_iteration_head_and_names(rows, documents):
    assert list(rows) == ROWS and rows.head(3) == ROWS[:3] and rows.head(0) == []
    assert rows.column_names == ["id", "text"] and rows.filter(lambda row: False).head() == []
    stream = documents.build(ld.SOP(toy_tokenizer(), max_length=32), keep=["id"]).shuffle(50)
    batches = take(stream.batches(1, epochs=1, lanes=1))
    assert list(stream) == [{name: values[0] for name, values in batch.items()} for batch in batches]
    assert stream.count() == len(batches)


def test_a_notebook_shows_text_as_text():
    page = ld.source(datasets.Dataset.from_dict({"<b>": ["<script>$x$" + "y" * 999]}))._repr_html_()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page and len(page) < 1000


def test_count_reads_only_where_metadata_does_not_tell(tmp_path, rows, monkeypatch):
    lines = ld.source(write_rows(tmp_path / "lines", [7, 5], format="jsonl"))
    assert (lines.count(), rows.filter(lambda row: row["id"] % 3).count(), lines.take(99).count()) == (12, 200, 12)
    monkeypatch.setattr(ParquetFile, "decode", None)
    assert ld.mix({"a": rows.shuffle(10).remove_columns("id"), "b": rows.take(5), "c": lines}).count() == 317


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.filterwarnings("ignore:.take")
@pytest.mark.slow
def test_take_gives_the_same_rows_in_every_epoch_on_any_lanes(rows, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr(take_stage, "memory_for", lambda lane: 0)
    for before in rows, rows.filter(lambda row: row["id"] % 2), rows.shuffle(50):
        first = ids_of(before.head(25))
        assert ids_of(before.take(25)) == first
        for stream in before.take(25), before.take(25).shuffle(10):
            for lanes in 1, 3, 40:
                assert sorted(ids(stream.batches(4, epochs=2, lanes=lanes, seed=lanes))) == sorted(2 * first)
            assert_resumes_everywhere(lambda stream=stream: stream.batches(4, lanes=2), 16, 3)


def test_renaming_and_removing_keep_the_other_columns(rows, documents):
    assert rows.rename_columns({"text": "id", "id": "n"}).head(1) == [{"n": 0, "id": "row 0"}]
    assert rows.remove_columns(["id"]).head(1) == [{"text": "row 0"}]
    task = ld.MLM(toy_tokenizer(), text="body", mask=0)
    renamed = documents.rename_columns({"text": "body"}).build(task, keep=["id"])
    assert renamed.head(9) == documents.build(ld.MLM(toy_tokenizer(), mask=0), keep=["id"]).head(9)
    with pytest.warns(UserWarning, match=r"no column \['label'\]"):
        rows.remove_columns("label").head()
    with pytest.raises(ld.LazyDataError, match=r"no column \['cleaned'\].*would pass for it"):
        rows.rename_columns({"cleaned": "text"}).head()
    with pytest.raises(ld.LazyDataError, match="the same name"):
        rows.rename_columns({"text": "id"}).head()
    with pytest.raises(ld.LazyDataError, match="'body' is needed"):
        documents.remove_columns("body").build(task).head()


def test_instances_are_filtered_by_length_before_packing(documents):
    tokenizer = toy_tokenizer()
    lengths = [len(tokenizer(row["text"], add_special_tokens=False)["input_ids"]) + 1 for row in documents]
    least, most = sorted(lengths)[15], sorted(lengths)[45]
    stream = documents.build(ld.Causal(tokenizer, max_length=16)).shuffle(10)
    loader = stream.filter_length(min_tokens=least, max_tokens=most).batches(4, epochs=1)
    kept = [length for length in lengths if least <= length <= most]
    assert take(loader) and loader.stats()["tokens"] == sum(kept)
    assert loader.stats()["dropped"] == {"filtered_instances": 60 - len(kept)}


def test_where_agrees_with_arrow(tmp_path):
    rng, day = random.Random(0), datetime.date(2024, 1, 1)
    pools = {"n": range(12), "x": [n / 4 for n in range(12)], "s": list("abcdéfghijkl")}
    pools["day"] = [day + datetime.timedelta(n) for n in range(12)]
    columns = {
        name: [None if rng.random() < 0.2 else pool[min(11, row // 10 + rng.randrange(2))] for row in range(120)]
        for name, pool in pools.items()
    }
    pq.write_table(table := pa.table({"id": range(120), **columns}), path := tmp_path / "a.parquet", row_group_size=3)

    def condition():
        name, test = rng.choice(list(pools)), rng.choice(["=", "==", "!=", "<", "<=", ">", ">=", "in", "not in"])
        return name, test, rng.sample(pools[name], 3) if "in" in test else rng.choice(pools[name])

    for _ in range(60):
        where = [[condition() for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(1, 2))]
        expected = table.filter(pq.filters_to_expression(where))
        assert list(ld.source(path, where=where)) == expected.to_pylist(), where
        narrow = ld.source(path, columns={"id": "id", "s": "text"}, where=where).shuffle(20)
        assert sorted(ids_of(narrow)) == expected["id"].to_pylist()
    assert narrow.column_names == ["id", "text"]


def test_where_fetches_only_the_row_groups_that_may_match(tmp_path):
    texts = [random.Random(n).randbytes(2000).hex() for n in range(2000)]
    pq.write_table(pa.table({"id": range(2000), "text": texts}), path := tmp_path / "a.parquet", row_group_size=100)
    with StandinHub() as hub:
        stream = ld.source(hub.add_file(path), where=[["id", ">=", 1850]])
        assert sorted(ids(stream.shuffle(100).batches(8, epochs=1))) == list(range(1850, 2000))
        assert hub.data_bytes_sent < path.stat().st_size / 5
    with pytest.raises(ld.LazyDataError, match="row 1999"):
        list(ld.source(path, where=[["id", "==", 1999]]).map(lambda row: 1 / 0))


def test_where_in_a_recipe_and_on_text(tmp_path):
    (tmp_path / "a.csv").write_text("id,score,lang\n007,10,no\n8,9.5,en\n9,,no\n10,0.5,no\n")
    for where, expected in {
        '[[score, ">", 2]]': ["007", "8"],
        '[[score, ">", "2"]]': ["8"],
        "[[lang, in, [no]], [score, <=, 0.5]]": ["10"],
        "[[[id, ==, 007]], [[id, ==, 9]]]": ["007", "9"],
    }.items():
        (recipe := tmp_path / "r.yaml").write_text(f"sources: {{a: {{path: a.csv, columns: [id], where: {where}}}}}")
        assert list(ld.load(recipe)) == [{"id": id} for id in expected]
    for where, message in [
        ([["lang", ">", 1]], "line 2: where= cannot test"),
        ([["scroe", ">", 1]], "no column 'scroe'"),
        (["score", ">", 1], "not usable"),
        ([["score", "like", 1]], "unknown operator"),
        ([["lang", "in", "no"]], "needs a list"),
    ]:
        with pytest.raises(ld.LazyDataError, match=message):
            list(ld.source(tmp_path / "a.csv", where=where))


def upper(batch):
    batch["text"] = [text.upper() for text in batch["text"]]
    return batch


@pytest.mark.parametrize("batched", [True, "dict"])
def test_a_batched_function_gets_lists_as_in_datasets(rows, batched):
    for wrap in list, np.array, pa.array:
        kept = rows.filter(lambda b, wrap=wrap: wrap([t != "row 299" for t in b["text"]]), batched=batched)
        assert list(kept) == ROWS[:-1]
    assert rows.map(upper, batched=batched).head(1) == [{"id": 0, "text": "ROW 0"}]
    calls = []
    assert list(rows.map(lambda batch: calls.append(batch) or {}, batched=batched)) == ROWS
    assert {type(batch) for batch in calls} == {dict}
    assert [id for batch in calls for id in batch["id"]] == list(range(300))


@pytest.mark.parametrize(
    ("verb", "function", "expected"),
    [
        ("filter", lambda batch: [n < 5 for n in batch["id"].to_pylist()], ROWS[:5]),
        ("filter", lambda batch: [True] * len(batch), ROWS),
        ("map", lambda batch: {"n": [7] * len(batch)}, [row | {"n": 7} for row in ROWS]),
    ],
)
def test_a_function_for_arrow_batches_is_told_how_to_get_them(rows, verb, function, expected):
    assert list(getattr(rows, verb)(function, batched="arrow")) == expected
    with pytest.raises(ld.LazyDataError, match="batched='arrow'"):
        list(getattr(rows, verb)(function, batched=True))


def test_a_holdout_is_halved_with_a_seed(rows):
    held_out = rows.holdout(0.5, key="id")[1]
    halves = [[set(ids_of(side)) for side in held_out.holdout(0.5, key="id", seed=seed)] for seed in (0, 1)]
    assert all(a | b == set(ids_of(held_out)) and 50 < len(a) < 100 for a, b in halves) and halves[0] != halves[1]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("side", [0, 1])
def test_each_further_holdout_takes_its_share(tmp_path, seed, side):
    rows = ld.source(write_rows(tmp_path / "many", [8000], group=1000))
    for key in "id", "n", "m":
        whole = {row["text"] for row in rows}
        sides = rows.holdout(0.4, key=key, seed=seed)
        train, held_out = ({row["text"] for row in stream} for stream in sides)
        assert train | held_out == whole and not train & held_out
        assert len(held_out) / len(whole) == pytest.approx(0.4, abs=0.04)
        rows = sides[side].rename_columns({key: "n" if key == "id" else "m"}).shuffle(10)


def test_in_a_mix_each_source_is_split_by_its_own_history(tmp_path):
    split = ld.source(write_rows(tmp_path / "a", [2000], first=5000)).holdout(0.3, key="id")[0]
    whole = ld.source(write_rows(tmp_path / "b", [2000]))
    held_out = ld.mix({"a": split, "b": whole}).holdout(0.3, key="id")[1]
    sides = [id for rows in (whole, split) for id in ids_of(rows.holdout(0.3, key="id")[1])]
    assert sorted(ids_of(held_out)) == sides and sum(id >= 5000 for id in sides) > 350


@pytest.mark.parametrize("seed", [1, 7, 42, 1234, 2024])
def test_a_seed_in_place_of_a_window_mixes_well_and_in_its_own_way(tmp_path, seed):
    books = [{"id": id, "text": [10] * 4000} for id in range(16)]
    task = ld.Causal(toy_tokenizer(), max_length=8)
    sequences = ld.source(write_jsonl(tmp_path / "books.jsonl", books)).build(task, keep=["id"])

    def first_batches(n):
        return [batch["id"] for batch in take(sequences.shuffle(n).batches(32, lanes=1), 20)]

    assert np.mean([len(set(ids)) for ids in first_batches(seed)]) > 13  # A full shuffle gives 14.
    assert np.mean([len(set(ids)) for ids in first_batches(40)]) < 2
    assert first_batches(seed) != first_batches(seed + 1)


def test_sizes_and_shares_are_of_the_rows_that_are_left(tmp_path, rows):
    few = rows.filter(lambda row: row["id"] < 30)
    tenth = rows.map(lambda batch: batch.filter(pc.less(batch["id"], 30)), batched="arrow")
    for fewer in few, tenth, rows.holdout(0.1, key="id")[1], rows.holdout(0.9, key="id")[0]:
        assert ld.weights_by_size({"a": fewer, "b": rows}) == pytest.approx({"a": 1 / 11, "b": 10 / 11})
    short = rows.build(ld.MLM(toy_tokenizer())).filter_length(max_tokens=6)
    assert 0 < short.count() < 300
    built = {"a": few.build(task := ld.Causal(toy_tokenizer())), "b": rows.build(task)}
    assert ld.weights_by_size(built) == pytest.approx({"a": 1 / 11, "b": 10 / 11})
    assert ld.weights_by_size({"a": short, "b": rows}) == ld.weights_by_size({"a": short.count(), "b": 300})
    chosen = ld.source(tmp_path / "rows", where=[["id", "<", 100]])
    assert ld.weights_by_size({"a": chosen, "b": rows}) == {"a": 0.25, "b": 0.75}
    mixed = ld.mix({"a": few, "b": rows})
    for stream in mixed, mixed.build(ld.MLM(toy_tokenizer())):
        take(loader := stream.batches(8), 20)
        assert loader.stats()["sources"]["a"]["row_share"] == pytest.approx(0.5, abs=0.02)


class Own(ld.Task):
    columns = ("text",)

    def __init__(self, tokenizer):
        self._encode = tokenizer.encode

    def build(self, rows, keys, counts):
        return pa.record_batch({"input_ids": list(map(self._encode, rows["text"].to_pylist()))}), np.arange(len(rows))


def test_a_tokenizer_is_found_in_a_dict_too(documents):
    def described(kind):
        task = Own(toy_tokenizer())
        task.by_language = {"bn": toy_tokenizer(kind)}
        return documents.build(task).batches(4).state_dict()["recipe"]

    assert described("unigram") == described("unigram") != described("wordpiece")


def test_the_state_of_a_users_task_knows_its_tokenizer(documents):
    def loader(kind):
        return documents.build(Own(toy_tokenizer(kind))).batches(4, order=1)

    state = stored(loader("wordpiece").state_dict())
    loader("wordpiece").load_state_dict(state)
    with pytest.raises(ld.LazyDataError, match="tokenizer in _encode"):
        loader("unigram").load_state_dict(state)
    del state["recipe"]["plan"]["settings"]["tokenizer in _encode"]  # As the first release wrote it.
    loader("wordpiece").load_state_dict(state)


@pytest.mark.parametrize("kind", ["rows", "tokens", "turns"])
def test_a_mix_can_end_with_its_first_source(tmp_path, documents, kind):
    other, tokenizer = ld.source(write_rows(tmp_path / "other", [900], first=100, documents=True)), toy_tokenizer()
    streams = {"a": documents, "b": other}
    if kind != "rows":
        tasks = ld.MLM(tokenizer, max_length=32), (ld.SOP if kind == "turns" else ld.MLM)(tokenizer, max_length=32)
        streams = {name: own.build(task, keep=["id"]) for (name, own), task in zip(streams.items(), tasks, strict=True)}
    options = {"weights": {"a": 1, "b": 2}, "by": "tokens" if kind == "tokens" else "items"}
    whole, short = (ld.mix(streams, until=until, **options) for until in ("all", "first"))
    found, count = ids_of(short), streams["a"].count()
    assert found == ids_of(whole)[: len(found)] and len(found) == short.count()
    assert Counter(id < 100 for id in found) == {True: count, False: pytest.approx(2 * count, rel=0.1)}
    assert_resumes_everywhere(lambda: short.batches(16, epochs=1, lanes=2), every=9)


def test_short_batches_can_be_dropped(rows):
    loader = rows.batches(32, epochs=1, lanes=3, drop_last=True)
    assert [len(batch["id"]) for batch in loader] == [32] * 9
    assert loader.stats()["dropped"] == {"short_batch_items": 12}
    ranks = [rows.batches(32, epochs=1, drop_last=True, tail="repeat", rank=n, world_size=2) for n in range(2)]
    assert [len(take(rank)) for rank in ranks] == [4, 4]


def test_a_recipe_holds_out_rows_of_every_source(tmp_path, rows):
    write_rows(tmp_path / "more", [100], first=300)
    (recipe := tmp_path / "r.yaml").write_text("sources: {a: {path: rows, weight: 9}, b: {path: more, weight: 1}}\n")
    with pytest.raises(ld.LazyDataError, match="holds nothing out"):
        ld.load(recipe, held_out=True)
    recipe.write_text(recipe.read_text() + "holdout: {fraction: 0.2, key: id}")
    sides = ld.source([tmp_path / "rows", tmp_path / "more"]).holdout(0.2, key="id")
    assert [sorted(ids_of(ld.load(recipe, held_out=side))) for side in (False, True)] == [
        sorted(ids_of(side)) for side in sides
    ]
    command = ["export", str(recipe), str(tmp_path / "out.jsonl"), "--to", "rows", "--held-out"]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert sorted(ids_of(ld.source(tmp_path / "out.jsonl"))) == sorted(ids_of(sides[1]))


def test_inspect_takes_a_bare_path(tmp_path, rows):
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path / "rows")]).output
    assert all(part in shown for part in ("text: row 0", "int64", "string", "300"))


def test_inspect_counts_the_steps_of_a_pass_and_traces_any_stream(rows, documents):
    mixed = ld.mix({"a": rows.filter(lambda row: row["id"] < 70), "b": rows}, weights={"a": 0.7, "b": 0.3})
    found = ld.inspect(mixed, 10, world_size=2)
    assert [own.steps_for_a_pass for own in found.report.figures.sources] == pytest.approx([5, 50], abs=1)
    assert "different paces" in repr(found)
    in_memory = ld.source(datasets.Dataset.from_list(list(documents)))
    for stream in documents.map(dict).build(Own(toy_tokenizer())), in_memory.take(20).build(ld.MLM(toy_tokenizer())):
        assert "srcdoc" in ld.inspect(stream)._repr_html_()
    take(loader := (stream := documents.build(Own(toy_tokenizer()))).batches(4), 3)
    places = [own.places for own in ld.inspect(stream, state=loader.state_dict()).report.instances]
    assert [place.rpartition(", ")[2] for (place,) in places] == [f"row {n}" for n in range(12, 16)]
