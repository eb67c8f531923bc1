"""JSON whose rows are not plain objects of one kind: conversations, tables by columns, and uneven metadata."""

import json

import pytest

import lazydata as ld
from lazydata.base.errors import LazyDataError
from lazydata.base.rows import BlockSizes
from lazydata.order import in_memory
from test_sources_damage import read
from test_sources_formats import saved

LENIENT = BlockSizes(is_lenient=True)
TALK = [{"content": 'a {"b": [1]}', "role": "user"}, {"content": "c", "role": "assistant"}]
SHARED_TALK = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
ROWS = [{"text": "a b", "label": 0}, {"text": "c d", "label": 1}]
COLUMNS = {"text": ["a b", "c d"], "label": [0, 1]}


def lines(values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


@pytest.mark.parametrize("talk", [TALK, SHARED_TALK])
@pytest.mark.parametrize("count", [1, 2, 2000])
@pytest.mark.parametrize("form", ["lines", "array", "indented", "field"])
def test_a_bare_list_of_messages_is_a_row(tmp_path, form, count, talk):
    talks = [talk] * count
    name, content = {
        "lines": ("a.jsonl", lines(talks)),
        "array": ("a.json", json.dumps(talks)),
        "indented": ("a.json", json.dumps(talks, indent=2)),
        "field": ("a.json", json.dumps({"data": talks})),
    }[form]
    options = {"field": "data"} if form == "field" else {}
    assert list(ld.source(saved(tmp_path, name, content), **options)) == [{"messages": talk}] * count


def test_bare_lists_may_stand_among_objects_but_not_in_an_earlier_order(tmp_path):
    path = saved(tmp_path, "a.jsonl", lines([{"messages": TALK}] * 900 + [TALK]))
    assert list(ld.source(path, columns=["messages"])) == [{"messages": TALK}] * 901
    assert len(read(path, sizes=LENIENT, on_error="skip")[0]) == 900


def test_one_array_of_messages_is_still_a_table_of_them(tmp_path):
    assert list(ld.source(saved(tmp_path, "a.json", json.dumps(TALK)))) == TALK


@pytest.mark.parametrize(("usual", "odd"), [(1, "3b"), ("a", 2), ({"a": 1}, "none"), (["a"], "a"), (0.5, False)])
@pytest.mark.parametrize("count", [2, 3000])
def test_metadata_of_several_kinds_stops_nothing(tmp_path, count, usual, odd):
    rows = [{"id": value, "text": "a few words"} for value in [usual] * count + [odd]]
    path = saved(tmp_path, "a.jsonl", lines(rows))
    assert list(ld.source(path)) == rows
    assert read(path, sizes=LENIENT, on_error="skip")[1] == {"damaged_rows": 1}
    with pytest.raises(LazyDataError, match="json_columns"):
        read(path, columns=["id"])


@pytest.mark.parametrize("memory_bytes", [0, 1 << 20])
def test_metadata_may_differ_between_the_files_of_a_shuffled_source(tmp_path, monkeypatch, memory_bytes):
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", memory_bytes)
    monkeypatch.setattr(in_memory, "_LEAST_BYTES", 0)
    saved(tmp_path, "a.jsonl", lines([{"id": 1, "text": "a"}] * 20))
    saved(tmp_path, "b.jsonl", lines([{"id": "2b", "text": "b"}] * 20))
    assert {(row["id"], row["text"]) for row in ld.source(tmp_path).shuffle(40)} == {(1, "a"), ("2b", "b")}


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        {name: dict(zip("xy", column, strict=True)) for name, column in COLUMNS.items()},
        dict(zip("xy", ROWS, strict=True)),
        {"columns": ["text", "label"], "data": [["a b", 0], ["c d", 1]]},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_table_in_one_object_gives_its_rows(tmp_path, table, indent):
    path = saved(tmp_path, "a.json", json.dumps(table, indent=indent))
    assert list(ld.source(path)) == ROWS
    path = saved(tmp_path, "a.json", json.dumps({"version": 1, "rows": table}, indent=indent))
    assert list(ld.source(path, field="rows")) == ROWS


def test_columns_of_unequal_length_are_refused(tmp_path):
    with pytest.raises(LazyDataError, match="nor columns of equal length"):
        read(saved(tmp_path, "a.json", json.dumps({"data": COLUMNS | {"label": [0]}})), field="data")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TALK},
        {"prompt": TALK, "completion": TALK},
        {"chosen": TALK[1], "rejected": TALK[1]},
        {"tokens": ["a", "b"], "labels": ["O", "O"]},
    ],
)
def test_an_object_that_is_one_example_stays_one_row(tmp_path, row):
    assert list(ld.source(saved(tmp_path, "a.json", json.dumps(row)))) == [row]


def test_an_object_that_may_be_a_row_or_a_table_is_refused(tmp_path):
    path = saved(tmp_path, "a.json", json.dumps(row := {"en": ["a", "b"], "bn": ["c", "d"]}))
    with pytest.raises(LazyDataError, match=r"field=.*field='\.'.*json_columns=\['en'\]"):
        read(path, on_error="skip")
    assert list(ld.source(path, json_columns=["en"])) == read(path, sizes=LENIENT)[0] == [row]
    assert list(ld.source(path, field=".")) == [{"en": "a", "bn": "c"}, {"en": "b", "bn": "d"}]


@pytest.mark.parametrize(("texts", "label"), [(["a b", "c d"], "y"), (["a", "c"], "label")])
def test_the_needed_columns_show_that_an_object_is_a_table(tmp_path, texts, label):
    path = saved(tmp_path, "a.json", json.dumps({"sentence": texts, label: [0, 1]}))
    rows = ld.source(path, columns={"sentence": "text", label: "label"})
    assert list(rows) == [{"text": text, "label": number} for number, text in enumerate(texts)]
