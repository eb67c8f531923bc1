import codecs
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from lazydata.sources.formats.json import squad
from standin_hub import StandinHub

ANSWERS = pa.struct({"text": pa.list_(pa.string()), "answer_start": pa.list_(pa.int32())})


def document(articles=3, paragraphs=4):
    """Model-written. Paragraph `p` has `p` questions, and question `q` has `q` answers."""

    def question(a, p, q):
        answers = [{"answer_start": 4 + n, "text": f"নদী {n}"} for n in range(q)]
        return {"id": f"{a}-{p}-{q}", "question": f"Where {q}?", "answers": answers, "is_impossible": not q}

    def paragraph(a, p):
        return {"context": f' The "নদী" {a}\n{p} 😀 ', "qas": [question(a, p, q) for q in range(p)]}

    data = [{"title": f"t{a}", "paragraphs": [paragraph(a, p) for p in range(paragraphs)]} for a in range(articles)]
    return {"version": "v2.0", "data": data}


def flat(nested):
    return [
        {
            "id": qa["id"],
            "title": article["title"],
            "context": paragraph["context"],
            "question": qa["question"],
            "answers": {key: [answer[key] for answer in qa["answers"]] for key in ("text", "answer_start")},
        }
        for article in nested["data"]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def write(folder, content, name="squad.json"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder / name


def read(what, lanes=None, **options):
    batches = ld.source(what, **options).batches(100, epochs=1, lanes=lanes)
    return [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]


def reordered(value, rng):
    if isinstance(value, dict):
        return {key: reordered(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [reordered(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(16))
def test_any_spelling_of_the_file_gives_the_flat_rows(tmp_path, seed):
    nested = reordered(document(), random.Random(seed))
    text = json.dumps(nested, indent=2 if seed & 1 else None, ensure_ascii=bool(seed & 2)).encode()
    text = codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n") if seed & 4 else text
    path = write(tmp_path, gzip.compress(text), "a.json.gz") if seed & 8 else write(tmp_path, text)
    assert read(path) == flat(nested)


@pytest.mark.parametrize(
    "name", ["dev-v1.1.json", "dev-v2.0-half.json", "tydiqa-goldp-dev-bengali.json", "xquad/xquad.hi.json"]
)
def test_published_files(data, name):
    assert read(data / "squad" / name) == flat(json.loads((data / "squad" / name).read_bytes()))


def test_columns_have_the_hubs_order_and_types(tmp_path):
    seen = []
    rows = ld.source(write(tmp_path, document())).map(lambda batch: seen.append(batch.schema) or batch, batched="arrow")
    list(rows.batches(100, epochs=1))
    assert seen[0].names == ["id", "title", "context", "question", "answers"]
    assert seen[0].field("answers").type == ANSWERS


def test_columns_are_picked_and_renamed(tmp_path):
    path = write(tmp_path, document())
    assert read(path, columns={"context": "text"}) == [{"text": row["context"]} for row in flat(document())]
    with pytest.raises(ld.LazyDataError, match=r"no column 'text'.*'context'"):
        read(path, columns=["text"])


def test_optional_keys_and_numeric_ids(tmp_path):
    qas = [
        {"id": 7, "question": "a"},
        {"id": "8", "question": "b", "is_impossible": True, "answers": [{"text": "c", "answer_start": 0}]},
    ]
    rows = read(write(tmp_path, {"data": [{"paragraphs": [{"context": "c", "qas": qas, "extra": [1, "x"]}]}]}))
    empty = {"title": "", "context": "c", "answers": {"text": [], "answer_start": []}}
    assert rows == [{"id": "7", "question": "a", **empty}, {"id": "8", "question": "b", **empty}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": json.dumps(document())}],
        [{"data": [{"paragraphs": ["a"]}]}],
        [{"data": [{"paragraphs": [{"context": "a"}]}]}] * 2,
        flat(document()),
    ],
)
def test_json_lines_that_resemble_squad_stay_json_lines(tmp_path, rows):
    assert read(write(tmp_path, "".join(json.dumps(row) + "\n" for row in rows).encode())) == rows


def test_format_names_a_file_that_its_head_does_not_give_away(tmp_path):
    path = write(tmp_path, {"licence": "x" * 100_000, **document()}, "questions.bin")
    assert read(path, format="squad") == flat(document())


def test_lanes_share_one_parse_and_resume(tmp_path, monkeypatch):
    nested, parses, parse = document(300, 5), [], squad._parse
    monkeypatch.setattr(squad, "_parse", lambda *arguments: parses.append(1) or parse(*arguments))
    path = write(tmp_path, nested)
    assert sorted(row["id"] for row in read(path, lanes=8)) == sorted(row["id"] for row in flat(nested))
    assert len(parses) == 1

    stream = ld.source(path).shuffle(50)
    first, second = stream.batches(64), stream.batches(64)
    first.skip(30)
    second.load_state_dict(first.state_dict())
    assert next(iter(first)) == next(iter(second))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": None}, "question should be Unicode text but is missing"),
        ({"question": "\ud800"}, "question should be Unicode text"),
        ({"answers": "here"}, "answers should be a list but is 'here'"),
        ({"answers": [{"text": "a"}]}, r"answers\[0\].answer_start should be a 32-bit integer but is missing"),
        ({"answers": [{"text": "a", "answer_start": 1.5}]}, r"answers\[0\].answer_start should be"),
        ({"answers": [{"text": "a", "answer_start": 2**40}]}, r"answers\[0\].answer_start should be"),
        ({"answers": [None]}, r"answers\[0\] should be an object"),
        ({"is_impossible": "no"}, "is_impossible should be true or false"),
    ],
)
def test_a_misfit_is_named_by_its_path(tmp_path, change, message):
    nested = document()
    nested["data"][2]["paragraphs"][3]["qas"][1] |= change
    with pytest.raises(ld.LazyDataError, match=r"squad.json: data\[2\].paragraphs\[3\].qas\[1\]." + message):
        read(write(tmp_path, nested))


def test_broken_text_is_named_by_its_place(tmp_path):
    text = json.dumps(document(), indent=1).encode()
    line = text[:-100].count(b"\n") + 1
    with pytest.raises(ld.LazyDataError, match=rf"squad.json, line {line}, column \d+: not valid JSON"):
        read(write(tmp_path, text[:-100]))
    with pytest.raises(ld.LazyDataError, match=f"byte {3 + text.index(b'Where')}: not valid UTF-8"):
        read(write(tmp_path, codecs.BOM_UTF8 + text.replace(b"Where", b"\xff")))


def test_a_later_stage_names_the_question(tmp_path):
    rows = ld.source(write(tmp_path, document(100))).filter(lambda row: 1 / (row["id"] != "99-3-1"))
    with pytest.raises(ld.LazyDataError, match=r"data\[99\].paragraphs\[3\].qas\[1\]"):
        list(rows.batches(100, epochs=1))


def test_the_size_limit_counts_inflated_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(squad, "MAX_BYTES", 1 << 20)
    text = json.dumps(document()).encode() + b" " * (1 << 20)
    for path in write(tmp_path, text), write(tmp_path, gzip.compress(text), "a.json.gz"):
        with pytest.raises(ld.LazyDataError, match=r"over 1 MB.*split it"):
            read(path)


@pytest.mark.slow
def test_a_url_and_the_hubs_flat_layout_give_the_same_rows(tmp_path):
    rows = flat(document())
    schema = pa.schema({**dict.fromkeys(["id", "title", "context", "question"], pa.string()), "answers": ANSWERS})
    (tmp_path / "repo").mkdir()
    for split, part in ("train", rows[:2]), ("validation", rows):
        pq.write_table(pa.Table.from_pylist(part, schema), tmp_path / "repo" / f"{split}-00000-of-00001.parquet")
    with StandinHub() as hub:
        assert read(hub.add_file(write(tmp_path, document()), redirect=True)) == rows
        hub.add_repo("rajpurkar/squad", {"plain_text": tmp_path / "repo"})
        printed = hub.run("""
            import json, lazydata as ld
            [batch] = ld.source("rajpurkar/squad", split="validation").batches(100, epochs=1)
            print(json.dumps(batch))
        """)
    assert json.loads(printed) == {name: [row[name] for row in rows] for name in schema.names}
