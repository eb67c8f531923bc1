"""What a file says about a column reaches the task: the names of classes, and the tokenizer of a token store."""

import json
from collections import Counter

import datasets
import numpy as np
import pytest
from tokenizers import normalizers

import lazydata as ld
from corpus import write_jsonl
from lazydata.base.values.column_facts import ClassNames, StoreTokenizer, number_of
from lazydata.export import export_rows, export_tokens
from lazydata.order.versions import ORDERS
from standin_hub import StandinHub
from toy import toy_documents, toy_tokenizer

TEXTS = {"no": "ka", "yes": "ka ka", "maybe": "ka ka ka"}


def named_dataset(names, rows=6, column="label"):
    """The length of each text tells its class."""
    numbers = [row % len(names) for row in range(rows)]
    features = datasets.Features({"text": datasets.Value("string"), column: datasets.ClassLabel(names=names)})
    texts = [TEXTS.get(names[number], "ka") for number in numbers]
    return datasets.Dataset.from_dict({"text": texts, column: numbers}, features=features)


def named_file(path, names, **options):
    named_dataset(names, **options).to_parquet(path)
    return ld.source(path)


def labels_of(rows, labels=("no", "yes"), **options):
    return [item["labels"] for item in rows.build(ld.Classify(toy_tokenizer(), labels=labels, **options))]


def assert_labels_fit_texts(rows, **options):
    items = list(rows.build(ld.Classify(toy_tokenizer(), labels=["no", "yes"], **options)))
    assert {(len(item["input_ids"]) - 3, item["labels"]) for item in items} == {(0, 0), (1, 1)}


@pytest.mark.parametrize("form", ["parquet", "saved", "object", "iterable", "exported"])
def test_class_names_are_honoured_and_rows_keep_their_numbers(tmp_path, form):
    dataset, rows = named_dataset(["yes", "no"]), named_file(tmp_path / "a.parquet", ["yes", "no"])
    if form == "saved":
        dataset.save_to_disk(tmp_path / "saved")
        rows = ld.source(tmp_path / "saved")
    elif form == "exported":
        rows = ld.source(export_rows(rows, tmp_path / "b.parquet").path)
    elif form != "parquet":
        rows = ld.source(dataset if form == "object" else dataset.to_iterable_dataset())
    assert labels_of(rows) == [1, 0] * 3
    assert list(rows) == dataset.to_list()


@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(1000),
        lambda rows: rows.filter(lambda row: row["label"] in (0, 1)).take(30),
        lambda rows: rows.map(lambda row: {"text": row["text"] + " "}).shuffle(1000),
        lambda rows: rows.map(dict),
        lambda rows: rows.map(lambda row: {"label": str(row["label"])}),
        lambda rows: rows.rename_columns({"label": "a"}).map(lambda row: {"label": float(row["a"])}),
        lambda rows: rows.rename_columns({"label": "a"}).map(lambda row: {"label": str(float(row["a"]))}),
        lambda rows: rows.rename_columns({"label": "a"}).map(lambda row: {"label": row["a"]}),
    ],
)
def test_each_row_of_a_mix_keeps_the_names_of_its_own_file(tmp_path, steps):
    named_file(tmp_path / "b.parquet", ["no", "yes"], column="kind")
    plain = [{"text": TEXTS[name], "label": number} for number, name in enumerate(["no", "yes"])]
    sources = {
        "a": named_file(tmp_path / "a.parquet", ["yes", "no"]),
        "b": ld.source(tmp_path / "b.parquet", columns={"text": "text", "kind": "label"}),
        "c": named_file(tmp_path / "c.parquet", ["yes", "no"], column="kind").rename_columns({"kind": "label"}),
        "d": ld.source(write_jsonl(tmp_path / "d.jsonl", plain)),
    }
    assert_labels_fit_texts(steps(ld.mix(sources)))


@pytest.mark.parametrize("files", [4, 256])
def test_the_files_of_one_source_may_number_their_classes_differently(tmp_path, files):
    contents = []
    for names in ["yes", "no"], ["no", "yes"]:
        named_file(tmp_path / "one.parquet", names, rows=2)
        contents.append((tmp_path / "one.parquet").read_bytes())
    (tmp_path / "all").mkdir()
    for file in range(files):
        (tmp_path / "all" / f"{file:03}.parquet").write_bytes(contents[file == 2])
    assert_labels_fit_texts(ld.source(tmp_path / "all").shuffle(1000))


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        (["pos", "neg"], ["Negative", "Positive"], [1, 0]),
        (["yes", "no"], [0, 1], [0, 1]),
        (["1", "2"], [0, 1], [0, 1]),
        (["1", "2"], [2, 1], [1, 0]),
        (["LABEL_0", "LABEL_1"], ["no", "yes"], [0, 1]),
    ],
)
def test_classes_may_be_spelled_otherwise_than_in_the_file(tmp_path, names, labels, expected):
    assert labels_of(named_file(tmp_path / "a.parquet", names, rows=2), labels) == expected


def test_names_that_match_no_class_are_refused(tmp_path):
    with pytest.raises(ld.LazyDataError, match="row 0: the file calls the label 0 'yes', which is not one of"):
        labels_of(named_file(tmp_path / "a.parquet", ["yes", "no"]), ["bad", "good"])


def test_numbers_that_a_map_makes_are_the_users(tmp_path):
    assert_labels_fit_texts(
        named_file(tmp_path / "a.parquet", ["yes", "no"]).map(lambda row: {"label": 1 - row["label"]})
    )
    three = named_file(tmp_path / "b.parquet", ["no", "maybe", "yes"], rows=3)
    assert labels_of(three.map(lambda row: {"label": row["label"] // 2})) == [0, 0, 1]
    three = named_file(tmp_path / "c.parquet", ["yes", "no", "maybe"])
    with pytest.raises(ld.LazyDataError, match="return the name of the class"):
        labels_of(three.map(lambda row: {"label": min(row["label"], 1)}))


@pytest.mark.parametrize("steps", [lambda rows: rows, lambda rows: rows.map(lambda row: {"text": "ka"})])
def test_the_only_class_that_is_left_is_not_guessed(tmp_path, steps):
    with pytest.raises(ld.LazyDataError, match="'negative', which is not one of"):
        labels_of(steps(named_file(tmp_path / "a.parquet", ["positive", "negative"])), ["positive", "neutral"])


def test_classes_may_be_merged_in_sorted_rows(tmp_path):
    named_dataset(["negative", "neutral", "positive"], rows=3000).sort("label").to_parquet(tmp_path / "a.parquet")
    rows = ld.source(tmp_path / "a.parquet").map(lambda row: {"label": int(row["label"] == 2)})
    assert labels_of(rows, ["other", "good"]) == [0] * 2000 + [1] * 1000


def card_folder(folder, names, files, content):
    """The card has the config `other` too, whose names are reversed."""
    features = "  features:\n  - {name: text, dtype: string}\n  - {name: label, dtype: {class_label: {names: %s}}}\n"
    numbered = "{'1': %s, '0': %s}" % (names[1], names[0])  # noqa: UP031
    infos = f"- config_name: other\n{features % names[::-1]}- config_name: default\n{features % numbered}"
    configs = "".join(f"- {{config_name: {name}, data_files: '*{files[0][-4:]}'}}\n" for name in ("other", "default"))
    folder.mkdir()
    (folder / "README.md").write_text(f"---\ndataset_info:\n{infos}configs:\n{configs}---\n")
    for name in files:
        (folder / name).write_text(content)
    return folder


CARD_ROWS = {"csv": "text,label\nka,0\nka,1\n", "jsonl": '{"text": "ka", "label": 0}\n{"text": "ka", "label": 1}\n'}


@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("ending", CARD_ROWS)
def test_the_class_names_of_a_card_are_honoured(tmp_path, ending, count):
    files = [f"{number}.{ending}" for number in range(count)]
    folder = card_folder(tmp_path / "a", ["yes", "no"], files, CARD_ROWS[ending])
    assert labels_of(ld.source(folder)) == [1, 0] * count
    assert labels_of(ld.source(folder, "other")) == [0, 1] * count
    assert labels_of(ld.source(folder, "default", data_files=files[0])) == [1, 0]
    second = card_folder(tmp_path / "b", ["no", "yes"], files, CARD_ROWS[ending])
    assert labels_of(ld.source([folder, second])) == [1, 0] * count + [0, 1] * count
    assert ld.source(folder)._plan.source.describe() == ld.source(folder / f"*.{ending}")._plan.source.describe()


def test_text_that_is_a_name_in_the_card_is_that_class(tmp_path):
    folder = card_folder(tmp_path / "a", ["1", "2"], ["a.csv"], "text,label\nka,1\nka,2\n")
    assert labels_of(ld.source(folder), [1, 2]) == [0, 1]


@pytest.mark.slow
def test_the_class_names_of_a_card_on_the_hub_are_honoured(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    script = """
        import sys, lazydata as ld
        task = ld.Classify(sys.argv[1], labels=["no", "yes"])
        print([[int(item["labels"]) for item in ld.source("org/a", name).build(task)] for name in (None, "other")])
    """
    with StandinHub() as hub:
        hub.add_repo("org/a", card_folder(tmp_path / "a", ["yes", "no"], ["a.csv"], CARD_ROWS["csv"]))
        assert json.loads(hub.run(script, tmp_path / "tokenizer")) == [[1, 0], [0, 1]]


def test_an_export_refuses_numbers_with_two_meanings(tmp_path):
    sources = {name: named_file(tmp_path / f"{name}.parquet", [name, "other"]) for name in ("no", "yes")}
    with pytest.raises(ld.LazyDataError, match="in some rows and for"):
        export_rows(ld.mix(sources), tmp_path / "both.parquet")


def test_stored_runs_get_corrected_labels_and_no_new_refusal():
    def seen(task, rows, fact):
        numbers = np.full(len(rows), number_of({task.columns[-1]: fact}), np.uint64)
        rows = task._with_facts(rows, numbers, ORDERS[2])
        return task._in_order(ORDERS[2]).build(rows, numbers, Counter())[0]

    [rows] = named_dataset(["yes", "no"], rows=2).data.to_batches()
    for labels, expected in (["no", "yes"], [1, 0]), (["bad", "good"], [0, 1]), (["0.5", "1.5"], [0, 1]):
        task = ld.Classify(toy_tokenizer(), labels=labels)
        assert seen(task, rows, ClassNames(("yes", "no")))["labels"].to_pylist() == expected
    [rows] = datasets.Dataset.from_dict({"text": [[9, 9]]}).data.to_batches()
    assert len(seen(ld.MLM(toy_tokenizer()), rows, StoreTokenizer("other", 10))) == 1


def store_of(folder, tokenizer, texts=None, *, without=(), **options):
    folder.mkdir()
    path = write_jsonl(folder / "rows.jsonl", [{"text": text} for text in texts or toy_documents(8)])
    ids = export_tokens(ld.source(path), tokenizer, folder, **options).path
    with np.load(folder / "tokens_idx.npz") as index:
        arrays = {name: index[name] for name in index if name not in without}
    np.savez(folder / "tokens_idx.npz", **arrays)
    return ld.source(ids)


def ids_from(rows, tokenizer, task=ld.MLM):
    options = {"mask": 0, "padding": "longest"} if task is ld.MLM else {}
    return [list(item["input_ids"]) for item in rows.build(task(tokenizer, text="input_ids", max_length=64, **options))]


def with_token(token):
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens([token], special_tokens=True)
    return tokenizer


RELEASED = ("tokenizer_base", "tokenizer_last_tokens")


@pytest.mark.parametrize("task", [ld.MLM, ld.Causal])
@pytest.mark.parametrize("without", [(), RELEASED])
def test_a_store_of_another_tokenizer_is_refused(tmp_path, task, without):
    lowering = toy_tokenizer("bpe")
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    right = store_of(tmp_path / "right", toy_tokenizer("bpe"), without=without)
    wrong = store_of(tmp_path / "wrong", toy_tokenizer("unigram"), without=without)
    assert ids_from(right, toy_tokenizer("bpe"), task)
    cut = wrong.map(lambda row: {"input_ids": row["input_ids"][:9]})
    for rows in wrong, cut, ld.mix({"a": right, "b": wrong}).shuffle(1000):
        with pytest.raises(ld.LazyDataError, match=r"wrong.tokens_ids.npy, row \d+: .* another tokenizer"):
            ids_from(rows, toy_tokenizer("bpe"), task)
    with pytest.raises(ld.LazyDataError, match="another tokenizer"):
        ids_from(right, lowering, task)


def test_a_map_may_translate_a_store(tmp_path):
    old, new = toy_tokenizer("unigram"), toy_tokenizer("bpe")
    rows = store_of(tmp_path / "a", old).map(lambda row: {"input_ids": new.encode(old.decode(row["input_ids"]))})
    assert ids_from(rows, new)


@pytest.mark.parametrize("without", [(), RELEASED])
def test_the_same_tokenizer_is_accepted_from_a_folder_or_with_a_token_added(tmp_path, without):
    store = store_of(tmp_path / "a", toy_tokenizer(), ["ka 中文字 ke"], without=without, words=lambda text: ["中文字"])
    toy_tokenizer().save_pretrained(tmp_path / "saved")
    expected = [toy_tokenizer().encode("ka 中文字 ke")]
    for tokenizer in tmp_path / "saved", tmp_path / "saved" / "tokenizer.json", with_token("<pad2>"):
        assert ids_from(store, tokenizer) == expected


def test_a_token_that_only_the_writer_had_is_refused_where_it_occurs(tmp_path):
    assert ids_from(store_of(tmp_path / "a", with_token("<x>"), ["ka"]), toy_tokenizer())
    with pytest.raises(ld.LazyDataError, match="whose tokenizer had '<x>' added"):
        ids_from(store_of(tmp_path / "b", with_token("<x>"), ["ka <x>"]), with_token("<y>"))
