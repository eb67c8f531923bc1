"""Values arrive as the file has them, and ordinary files are read or refused for their true cause."""

import json
import random
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import take
from lazydata.base.rows import BlockSizes
from lazydata.base.values.json_text import dicts_of, values_of
from lazydata.base.values.sizes import item_bytes
from lazydata.export import export_rows
from lazydata.order import in_memory
from lazydata.sources.base.session import Session
from lazydata.sources.formats.json.members import GIVE_UP, KEEP, SKIP, MemberScanner
from lazydata.sources.source import make_source
from toy import toy_tokenizer


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def exact(rows):
    """Tells 1 from 1.0 and from True, and one order of keys from another."""
    return sorted(map(json.dumps, rows))


COLUMNS = {
    "huge": [2**64 - 59, 2**64 - 58, 2**53 + 1, -(2**70)],
    "huge beside a float": [2**53 + 1, 0.5],
    "huge in a list": [[2**64], [1]],
    "mixed list": [[[0, 1, "Place"]], [], [1, 2.5], [True, 1], ["a"]],
    "lists that differ": [["a"], [1]],
    "own keys": [{"b": 1, "a": 2}, {"a": 2.5}, {}, {"a": None, "c": {"d": [1, "x"]}}],
    "messages": [[], [{"content": "hi"}, {"content": [{"type": "text"}], "name": "é"}]],
    "dates": ["2024-01-02", None],
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("repeats", [1, 400], ids=["at once", "late"])
def test_json_comes_back_as_json_loads_gives_it(tmp_path, monkeypatch, name, repeats):
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    monkeypatch.setattr(in_memory, "_LEAST_BYTES", 0)
    rows = [{"pad": "x" * 1500, "value": value} for value in COLUMNS[name][::-1] for _ in range(repeats)]
    stream = ld.source(jsonl(tmp_path / "a.jsonl", rows))
    assert exact(stream) == exact(stream.shuffle(900)) == exact(stream.map(dict).filter(bool)) == exact(rows)
    assert exact(value for batch in take(stream.batches(1, epochs=1)) for value in batch["value"]) == exact(
        row["value"] for row in rows
    )
    for out in "b.parquet", "b.jsonl.gz":
        assert exact(ld.source(export_rows(stream, tmp_path / out).path)) == exact(rows)


def test_huge_ids_are_held_out_as_their_text_is(tmp_path):
    ids = [2**64 + n for n in range(100)] + list(range(100))
    rows = ld.source(jsonl(tmp_path / "a.jsonl", ({"id": id, "name": str(id)} for id in ids)))
    by_number, by_text = (list(rows.holdout(0.5, key=key)[1]) for key in ("id", "name"))
    assert by_number == by_text and 70 < len(by_text) < 130


def test_arrow_functions_still_get_structs(tmp_path):
    rows = ld.source(jsonl(tmp_path / "a.jsonl", [{"meta": {"a": 1}}, {"meta": {"b": "x"}}]))
    kept = rows.filter(lambda batch: batch["meta"].field("a").is_valid(), batched="arrow")
    assert list(kept) == [{"meta": {"a": 1}}]
    assert list(rows.map(lambda batch: batch.select(["meta"]), batched="arrow")) == list(rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", f'{first}\n{{"text": "a"}}\n') for first in ('["oops"]', "[]", '[{"text": "b"}]', '"oops"', "null")]
    + [("a.json", f'[{first}, {{"text": "a"}}]') for first in ("null", "7")],
)
def test_a_first_row_that_is_no_object_is_the_one_blamed(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert list(ld.source(tmp_path / name, on_error="skip")) == [{"text": "a"}]
    with pytest.raises(ld.LazyDataError, match=r"line 1|item 0"):
        list(ld.source(tmp_path / name))


def test_other_tables_of_pandas_are_read(tmp_path):
    frame, path = pd.DataFrame({"text": ["a", "b"], "label": [1, 0]}, index=[0.5, 1.5]), tmp_path / "a.json"
    frame.to_json(path)
    assert list(ld.source(path)) == frame.to_dict("records")
    frame["text"].to_json(path)
    assert list(ld.source(path)) == [{"text": "a"}, {"text": "b"}]
    for text in frame.set_axis(["x", "y"]).to_json(), json.dumps(frame.to_dict("list")):
        path.write_text(text)
        assert list(ld.source(path)) == frame.to_dict("records")


@pytest.mark.parametrize("odd", [2024, ["a"], {"a": 1}, True])
def test_the_odd_row_is_blamed_even_if_it_is_the_first(tmp_path, odd):
    rows = [{"text": text} for text in (odd, "a", "b")]
    path = jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(ld.LazyDataError, match=r"line 1: column 'text'.*json_columns=\['text'\]"):
        list(ld.source(path))
    assert list(ld.source(path, on_error="skip")) == rows[1:]
    assert exact(ld.source(path, json_columns=["text"])) == exact(rows)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('["a", "b\\n"]', {}),
        ('[\n  "a",\n  "b\\n"\n]', {}),
        ('"a"\n"b\\n"\n', {}),
        ('{"x": ["a", "b\\n"]}', {"field": "x"}),
    ],
)
def test_a_list_of_strings(tmp_path, text, options):
    (path := tmp_path / "a.json").write_text(text)
    assert list(ld.source(path, **options)) == [{"text": "a"}, {"text": "b\n"}]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [None, 2])
def test_the_layouts_of_pandas(tmp_path, orient, indent):
    frame = pd.DataFrame({"text": [f"é {n}" for n in range(9000)], "label": range(9000)})[3:]
    frame.to_json(path := tmp_path / "a.json", orient=orient, indent=indent)
    assert list(ld.source(path, columns=["text", "label"])) == frame.to_dict("records")


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_shard_without_values_has_no_type(tmp_path, shuffled):
    pq.write_table(pa.table({"text": pa.nulls(2, pa.float64())}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"text": ["ka"]}), tmp_path / "b.parquet")
    rows = ld.source(tmp_path).shuffle(10) if shuffled else ld.source(tmp_path)
    loader = rows.build(ld.MLM(toy_tokenizer())).batches(4, epochs=1, lanes=1)
    assert len(take(loader)[0]["input_ids"]) == 1 and loader.stats()["dropped"] == {"null_rows": 2}
    assert set(take(rows.batches(4, epochs=1, lanes=1))[0]["text"]) == {None, "ka"}


def test_other_spellings_of_squad(tmp_path):
    answer, question = {"text": "ki", "answer_start": 3}, {"id": "1", "question": "ka"}
    paragraph = {"context": "ke ki ko", "qas": [question | {"answers": [answer]}]}
    article, flat = {"paragraphs": [paragraph]}, question | {"context": "ke ki ko"}
    spellings = [{"data": [article]}, [article], article, [paragraph], {"data": [paragraph]}, paragraph]
    spellings += [flat | {"answers": [answer]}, flat | {"answers": answer}]
    task = ld.QA(toy_tokenizer())
    first, *others = (list(ld.source(jsonl(tmp_path / "a.json", [each])).build(task)) for each in spellings)
    assert len(first) == 1 and first[0]["start_positions"] > 0 and others == [first] * len(others)
    assert list(ld.source(jsonl(tmp_path / "a.jsonl", [paragraph] * 2)).build(task)) == first * 2


def test_a_table_without_a_header_is_offered_one(tmp_path):
    (path := tmp_path / "a.tsv").write_text("ham\tSee you\nspam\tWin now\n")
    with pytest.raises(ld.LazyDataError, match="its 2 columns with header="):
        ld.source(path).build(ld.MLM(toy_tokenizer())).head()


@pytest.mark.parametrize("separator", ["<|endoftext|>", "--", "\n\n", "\n=\n"])
def test_separators_split_as_python_does_wherever_blocks_end(tmp_path, separator):
    rng = random.Random(0)
    for case in range(60):
        text = "".join(rng.choices([separator, "\n", "\n", " ", "-", "é", "a b", "long " * 9], k=rng.randrange(40)))
        (path := tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n" if case % 3 else "\n").encode())
        lines = [piece.split("\n") for piece in text.split(separator) if piece.strip()]
        filled = [[number for number, line in enumerate(own) if line.strip()] for own in lines]
        expected = ["\n".join(own[ends[0] : ends[-1] + 1]) for own, ends in zip(lines, filled, strict=True)]
        session = Session(block_sizes=BlockSizes(stream_bytes=rng.choice([7, 30, 1000])))
        session.batch_bytes = rng.choice([5, 1000])
        reader = make_source(path, separator=separator).open(session, None)
        batches = (batch for block in range(len(reader.blocks(0))) for batch in reader.read(0, block, slice(None)))
        assert [text for batch in batches for text in batch["text"].to_pylist()] == expected, text


def nested_value(rng, depth=0):
    plain = [None, True, -1.5e-7, 3, 2**70, "", 'a":,{[\\', "é\n", "বাংলা", "😀"]
    if depth and (depth > 3 or rng.random() < 0.5):
        return rng.choice(plain)
    values = [nested_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return dict(zip("abc", values, strict=False)) if depth % 2 == 0 else values


def size_of(value):
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value.encode()) if isinstance(value, str) else 8 * (value is not None)


ODD_LINES = [
    None,
    '{"meta": {"a": "long", "a": 1}}',
    '{"meta": {"a": "long", "\\u0061": 1}}',
    '{"meta": {"a": 1}, "meta": {"b": 2}}',
    '{"meta": {"a": Infinity}}',
    '{"meta": {}, "late": 1}',
]


@pytest.mark.parametrize("odd", ODD_LINES)
def test_nested_values_and_their_sizes_are_pythons_however_they_are_spelled(tmp_path, odd):
    rng = random.Random(0)
    rows = [{"meta": nested_value(rng), "n": n} if n % 7 else rng.choice([{}, {"meta": None}]) for n in range(1, 4000)]
    separators = [(",", ":"), (" ,\t", " :  ")]
    lines = [json.dumps(row, ensure_ascii=rng.random() < 0.5, separators=rng.choice(separators)) for row in rows]
    lines += [odd] if odd else []
    (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    with closing(Session()) as session:
        batches = list(make_source(tmp_path / "a.jsonl").open(session, None).read(0, 0, slice(0, None)))
    expected = list(map(json.loads, lines))
    for name in "meta", "n", "late":
        assert [row.get(name) for batch in batches for row in dicts_of(batch)] == [row.get(name) for row in expected]
    sizes = [size for batch in batches for size in item_bytes(batch, ["meta"]).tolist()]
    assert sizes == [48 + size_of(row.get("meta")) for row in expected]


@pytest.mark.parametrize(
    "value",
    [b"[1]", b'{"a": Inf}', b'{"a": "\\udc00"}', b'{"a": "\\ud800"}', b'{"a": "\xff"}', b"{1}", b"none", b'{"a": nul}'],
)
def test_a_bad_nested_value_is_named_by_its_line(tmp_path, value):
    (tmp_path / "a.jsonl").write_bytes(b'{"meta": {"a": 1}}\n' * 9000 + b'{"meta": ' + value + b"}\n")
    with pytest.raises(ld.LazyDataError, match="line 9001"):
        list(ld.source(tmp_path / "a.jsonl", columns=["meta"]))


def test_a_changed_line_is_kept_as_text_only_if_python_reads_the_same():
    rng, kept = random.Random(1), 0
    scanner = MemberScanner({"meta": KEEP["objects"]}, others=SKIP)
    strict_scanner = MemberScanner({"meta": KEEP["objects"], "n": SKIP}, others=GIVE_UP)
    for case in range(20_000):
        line = list(json.dumps({"meta": nested_value(rng), "n": rng.choice([0, -10, 1.25, False])}))
        for _ in range(case % 3):
            at = rng.randrange(len(line))
            line[at : at + rng.randrange(2)] = rng.choice(["", *'{}[]",:\\ \n\x01u0e.-+nl', "null", "{}"])
        found = scanner.read("".join(line).encode(), line.count("\n"))
        assert found or case % 3
        if found:
            row, kept = json.loads("".join(line).strip("\n").replace("\n", "\0")), kept + 1
            assert values_of(found["meta"].chunk(0)) == [row.get("meta")]
            assert bool(strict_scanner.read("".join(line).encode(), line.count("\n"))) == (set(row) <= {"meta", "n"})
    assert 7000 < kept < 15_000
