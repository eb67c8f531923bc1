import csv
from copy import deepcopy

import pytest

import lazydata as ld
from corpus import take, write_jsonl
from toy import KINDS, toy_documents, toy_tokenizer


def labels_of(path, labels):
    return [item["labels"] for item in ld.source(path).build(ld.Classify(toy_tokenizer(), labels=labels))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", [None, "other"])
@pytest.mark.parametrize(("max_length", "side"), [(20, "right"), (21, "right"), (21, "left")])
def test_batches_are_the_tokenizers(tmp_path, kind, pair, max_length, side):
    texts = [text[: 1 + number * 7 % 45] for number, text in enumerate(toy_documents(200))]
    firsts, seconds, tokenizer = texts[:100], [*texts[100:190], *texts[90:100]], deepcopy(toy_tokenizer(kind))
    tokenizer.truncation_side = side
    rows = [{"text": first, "other": second, "label": "b"} for first, second in zip(firsts, seconds, strict=True)]
    task = ld.Classify(tokenizer, labels=["a", "b"], pair=pair, max_length=max_length, token_type_ids=True)
    [batch] = take(ld.source(write_jsonl(tmp_path / "rows.jsonl", rows)).build(task).batches(100, epochs=1))
    options = {"truncation": True, "padding": True, "max_length": max_length, "return_token_type_ids": True}
    assert batch == {**tokenizer(firsts, seconds if pair else None, **options), "labels": [1] * 100}


@pytest.mark.parametrize(
    ("values", "labels", "expected"),
    [(["yes", "no"], ["no", "yes"], [1, 0]), ([1, 0], ["no", "yes"], [1, 0]), ([5, 1, 1.0], [1, 5], [1, 0, 0])],
)
def test_labels_may_be_words_places_or_numbers(tmp_path, values, labels, expected):
    assert (
        labels_of(write_jsonl(tmp_path / "a.jsonl", [{"text": "ka", "label": own} for own in values]), labels)
        == expected
    )
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"ka,{own}\n" for own in values[:2]))
    assert labels_of(tmp_path / "a.csv", labels) == expected[:2]


@pytest.mark.parametrize(("good", "bad", "labels"), [("a", "c", "ab"), (0, -1, "ab"), (1, 0, [1, 2]), (0, None, "ab")])
def test_an_unknown_label_names_its_row(tmp_path, good, bad, labels):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "ka", "label": own} for own in (good, good, bad)])
    with pytest.raises(ld.LazyDataError, match=f"a.jsonl, line 3: the label {bad!r} is not one of"):
        labels_of(path, list(labels))


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_banking77(data, pretrained, name):
    with open(path := data / "classify" / "banking77-test.csv", encoding="utf-8", newline="") as file:
        texts, categories = zip(*list(csv.reader(file))[1:], strict=True)
    labels, tokenizer = sorted(set(categories)), pretrained(name)
    task = ld.Classify(tokenizer, labels=labels, label="category")
    [batch] = take(ld.source(path).build(task).batches(len(texts), epochs=1))
    assert batch == {**tokenizer(list(texts), padding=True), "labels": list(map(labels.index, categories))}


@pytest.mark.parametrize(
    ("values", "labels", "expected"),
    [
        ([1, 2], ["0.5", "1.0", "1.5", "2.0"], [1, 3]),
        (["1.50", "01", ".5"], [0.5, 1, 1.5], [2, 1, 0]),
        ([" Yes", "NO ", "not_sure"], ["no", "yes", "Not sure"], [1, 0, 2]),
        (["a", "A"], ["A", "a"], [1, 0]),
        ([True, False], ["true", "false"], [0, 1]),
    ],
)
def test_a_label_may_be_spelled_in_another_way(tmp_path, values, labels, expected):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "ka", "label": value} for value in values])
    assert labels_of(path, labels) == expected


def test_a_number_is_no_index_among_fractions(tmp_path):
    with pytest.raises(ld.LazyDataError, match="the label 1 is not one of"):
        labels_of(write_jsonl(tmp_path / "a.jsonl", [{"text": "ka", "label": 1}]), ["0.5", "1.5"])


def test_a_csv_file_may_have_capitals_and_spaces(tmp_path):
    (tmp_path / "a.csv").write_text("Text, Label\nka ke, yes\nki ko, no\n")
    assert labels_of(tmp_path / "a.csv", ["no", "yes"]) == [1, 0]


def test_a_missing_label_column_is_not_mistaken_for_the_text(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,category\nthe river,a\n")
    with pytest.raises(ld.LazyDataError, match="no column 'label'") as refusal:
        ld.source(path).build(ld.Classify(toy_tokenizer(), labels=["a"])).head(1)
    assert "{'text': 'label'}" not in str(refusal.value)
