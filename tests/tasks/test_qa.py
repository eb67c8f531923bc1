import json
import pickle
import random
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, take
from lazydata.order.versions import ORDERS
from lazydata.tasks.parts.windows import max_context_windows, window_spans
from lazydata.tasks.qa import QA
from toy import KINDS, toy_documents, toy_tokenizer

CLS, SEP = 2, 3
SMALL = {"max_length": 64, "max_question": 24}


def row(context, answer=None, start=None, question="ba ko?", id="q"):
    answers = {"text": [], "answer_start": []}
    if answer is not None:
        answers = {"text": [answer], "answer_start": [context.index(answer) if start is None else start]}
    return {"id": id, "question": question, "context": context, "answers": answers}


def toy_rows(contexts):
    rng, rows = random.Random(0), []
    for context in toy_documents(contexts):
        words = list(re.finditer(r"[^\s.?।]+", context))
        for _ in range(3):
            first = rng.randrange(len(words))
            start, end = words[first].start(), words[min(first + rng.randint(0, 4), len(words) - 1)].end()
            answer = context[start:end] if rng.random() < 0.8 else None
            rows.append(row(context, answer, start, " " + "ba " * rng.randint(1, 9) + "ko?", f"q{len(rows)}"))
    return rows


def squad_rows(path):
    return [
        {
            "id": asked["id"],
            "question": asked["question"],
            "context": paragraph["context"],
            "answers": {key: [answer[key] for answer in asked["answers"]] for key in ("text", "answer_start")},
        }
        for article in json.loads(path.read_text())["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]


def built(task, rows):
    """The windows of `rows` as one padded batch, the row of each, and the counts."""
    counts = Counter()
    instances, parents = task.build(pa.RecordBatch.from_pylist(rows), np.zeros(len(rows), np.uint64), counts)
    return task.layout.collate(instances, np.zeros(len(instances), np.uint64)), parents, counts


def source(folder, rows):
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=7)
    return ld.source(folder / "rows.parquet")


def overflow_windows(tokenizer, rows, max_length, overlap):
    """The tokenizer's own windows, and positions from its `char_to_token`."""
    encoded = tokenizer(
        [row["question"].lstrip() for row in rows],
        [row["context"] for row in rows],
        truncation="only_second",
        max_length=max_length,
        stride=overlap,
        padding="max_length",
        return_overflowing_tokens=True,
        return_token_type_ids=True,
    )
    positions = []
    for window, parent in enumerate(encoded["overflow_to_sample_mapping"]):
        answers, ends = rows[parent]["answers"], [None]
        if answers["text"]:
            start = answers["answer_start"][0]
            ends = [encoded.char_to_token(window, at, 1) for at in (start, start + len(answers["text"][0]) - 1)]
        positions.append([0, 0] if None in ends else ends)
    return encoded, np.array(positions)


def assert_equals_overflow(tokenizer, rows, max_length, overlap, *, positions=True, types=True):
    task = QA(tokenizer, max_length=max_length, overlap=overlap, max_question=None, token_type_ids=types)
    batch, parents, _ = built(task, rows)
    expected, expected_positions = overflow_windows(tokenizer, rows, max_length, overlap)
    assert parents.tolist() == expected["overflow_to_sample_mapping"]
    for key in batch.keys() - {"start_positions", "end_positions"}:
        assert np.array_equal(batch[key], expected[key]), key
    if positions:
        assert np.array_equal(np.stack([batch["start_positions"], batch["end_positions"]], 1), expected_positions)
    return len(parents)


def labelled_spans(tokenizer, rows, **options):
    """For each window that holds an answer: its row, and the characters that its positions cover."""
    batch, parents, counts = built(QA(tokenizer, **options), rows)
    assert not [name for name in counts if name.endswith("_rows")]
    places, _, _ = built(QA(tokenizer, evaluation=True, **options), rows)
    starts, ends = batch["start_positions"], batch["end_positions"]
    return [
        (parents[at], places["offset_starts"][at, starts[at]], places["offset_ends"][at, ends[at]])
        for at in np.flatnonzero(starts)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_windows_equal_the_tokenizers_overflow(kind):
    rows = toy_rows(20)
    assert assert_equals_overflow(toy_tokenizer(kind), rows, 64, 16, positions=kind == "wordpiece") > 2 * len(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_positions_cover_exactly_the_answer(kind):
    rows = toy_rows(20)
    spans = labelled_spans(toy_tokenizer(kind), rows, max_length=96, max_question=24, step=16)
    assert {parent for parent, _, _ in spans} == {at for at, row in enumerate(rows) if row["answers"]["text"]}
    for parent, start, end in spans:
        assert rows[parent]["context"][start:end].strip() == rows[parent]["answers"]["text"][0]


@pytest.mark.slow
def test_squad_dev_equals_the_tokenizers_overflow(data, pretrained):
    tokenizer = pretrained("distilbert/distilbert-base-cased-distilled-squad")
    rows = squad_rows(data / "squad" / "dev-v1.1.json")
    parts = (rows[at : at + 1000] for at in range(0, len(rows), 1000))
    assert sum(assert_equals_overflow(tokenizer, part, 384, 128) for part in parts) == 10_822


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("FacebookAI/roberta-base", "dev-v2.0-half.json"),
        ("FacebookAI/roberta-base", "xquad/xquad.zh.json"),
        ("albert/albert-base-v2", "dev-v2.0-half.json"),
        ("FacebookAI/xlm-roberta-base", "xquad/xquad.hi.json"),
        ("google-bert/bert-base-chinese", "xquad/xquad.zh.json"),
        ("sahajbert", "tydiqa-goldp-dev-bengali.json"),
    ],
)
@pytest.mark.slow
def test_real_answers_are_covered_in_every_script(data, pretrained, name, file):
    tokenizer, rows = pretrained(name), squad_rows(data / "squad" / file)[:300]
    assert_equals_overflow(tokenizer, rows, 384, 128, positions=False, types=None)
    spans = labelled_spans(tokenizer, rows)
    assert {parent for parent, _, _ in spans} == {at for at, row in enumerate(rows) if row["answers"]["text"]}
    for parent, start, end in spans:
        answer = rows[parent]["answers"]["text"][0].strip()
        assert answer in rows[parent]["context"][start:end] and end - start <= len(answer) + 12


@pytest.mark.parametrize("question", ["ko?", "ko " * 500], ids=["short", "very long"])
def test_every_token_is_in_a_window_and_a_split_answer_gets_its_own(question):
    tokenizer, size = toy_tokenizer(), min(len(question.split("?")[0].split()) + 1, 64)
    capacity = 128 - 3 - size
    words = ["ba"] * 157
    words[capacity - 1 : capacity + 1] = "di", "lu"
    rows = [row(" ".join(words), "di lu", question=question)]

    batch, _, counts = built(QA(tokenizer, max_length=128), rows)
    seen = [
        ids[size + 2 : length - 1]
        for ids, length in zip(batch["input_ids"], batch["attention_mask"].sum(1), strict=True)
    ]
    assert np.concatenate(seen[:-1]).tolist() == tokenizer.convert_tokens_to_ids(words)
    assert not batch["start_positions"][:-1].any() and not batch["end_positions"][:-1].any()
    answer = batch["input_ids"][-1][batch["start_positions"][-1] : batch["end_positions"][-1] + 1]
    assert tokenizer.decode(answer) == "di lu"
    assert len(built(QA(tokenizer, max_length=128)._in_order(ORDERS[2]), rows)[0]["input_ids"]) == len(seen) - 1
    assert counts["dropped.long_question_tokens"] == (0 if size == 2 else 436)

    batch, _, _ = built(QA(tokenizer, max_length=128, overlap=8), rows)
    assert batch["start_positions"][:2].tolist() == [0, size + 2 + 7]
    assert batch["end_positions"][:2].tolist() == [0, size + 2 + 8]


@pytest.mark.parametrize("kind", KINDS)
def test_answers_after_double_spaces_or_with_a_wrong_start_are_covered(kind):
    context = "কা  ba   ko  di lu  ba mi"
    rows = [row(context, "di lu"), row(context, " di lu "), *(row(context, "di lu", at) for at in (9, -1, 999))]
    spans = labelled_spans(toy_tokenizer(kind), rows)
    assert [context[start:end].strip() for _, start, end in spans] == ["di lu"] * 5
    assert built(QA(toy_tokenizer(kind)), rows)[2]["repaired.answers"] == 3


def test_rows_that_cannot_be_labelled_are_counted_in_training_and_kept_in_evaluation(tmp_path):
    rows = [
        row("ba ko ba", "ba", 6),
        row("ba ko ba", "ba", 5),
        row("ba ko ba", "mi", 0),
        row("ba \u200b ko", "\u200b"),
        row(" "),
        row(None),
        row("ba", "ba", question=None),
        {**row("ba"), "answers": None},
    ]
    rows = source(tmp_path, [{**row, "id": f"q{at}"} for at, row in enumerate(rows)])
    loader = rows.build(QA(toy_tokenizer()), keep=["id"]).batches(8, epochs=1)
    [batch] = take(loader)
    assert (batch["id"], batch["start_positions"]) == (["q0", "q7"], [7, 0])
    assert loader.stats()["dropped"] == {
        "ambiguous_answer_rows": 1,
        "missing_answer_rows": 1,
        "tokenless_answer_rows": 1,
        "blank_context_rows": 2,
        "blank_question_rows": 1,
    }
    [batch] = take(rows.build(QA(toy_tokenizer(), evaluation=True)).batches(8, epochs=1))
    assert batch["id"] == [f"q{at}" for at in range(8)]
    assert batch["answers"][2] == {"text": ["mi"], "answer_start": [0]} and batch["context"][4] == " "
    assert set(batch["offset_starts"][4]) == {-1} and "start_positions" not in batch


def test_the_two_orders():
    tokenizer = toy_tokenizer()
    ba, di, ko, mi = tokenizer.convert_tokens_to_ids(["ba", "di", "ko", "mi"])
    rows = [row("ba di ko", "di ko", question="mi"), row("ba", question="mi")]
    options = {"max_length": 8, "max_question": 1, "features": True, "token_type_ids": True}
    assert {key: value.tolist() for key, value in built(QA(tokenizer, **options), rows)[0].items()} == {
        "input_ids": [[CLS, mi, SEP, ba, di, ko, SEP, 0], [CLS, mi, SEP, ba, SEP, 0, 0, 0]],
        "token_type_ids": [[0, 0, 0, 1, 1, 1, 1, 0], [0, 0, 0, 1, 1, 0, 0, 0]],
        "attention_mask": [[1] * 7 + [0], [1] * 5 + [0] * 3],
        "paragraph_mask": [[1, 0, 0, 1, 1, 1, 0, 0], [1, 0, 0, 1, 0, 0, 0, 0]],
        "start_positions": [4, 0],
        "end_positions": [5, 0],
        "class_index": [0, 0],
        "is_impossible": [0, 1],
    }
    assert {key: value.tolist() for key, value in built(QA(tokenizer, order="xlnet", **options), rows)[0].items()} == {
        "input_ids": [[ba, di, ko, SEP, mi, SEP, CLS, 0], [ba, SEP, mi, SEP, CLS, 0, 0, 0]],
        "token_type_ids": [[0, 0, 0, 0, 1, 1, 2, 3], [0, 0, 1, 1, 2, 3, 3, 3]],
        "attention_mask": [[1] * 7 + [0], [1] * 5 + [0] * 3],
        "paragraph_mask": [[1, 1, 1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 1, 0, 0, 0]],
        "start_positions": [1, 4],
        "end_positions": [2, 4],
        "class_index": [6, 4],
        "is_impossible": [0, 1],
    }


@pytest.mark.parametrize("order", ["bert", "xlnet"])
@pytest.mark.parametrize("padding", ["max_length", "longest"])
def test_evaluation_windows_carry_offsets_and_max_context_flags(order, padding):
    tokenizer, rows = toy_tokenizer(), toy_rows(8)
    batch, parents, _ = built(QA(tokenizer, evaluation=True, step=20, order=order, padding=padding, **SMALL), rows)
    assert (batch["input_ids"][np.arange(len(parents)), batch["class_index"]] == CLS).all()
    assert np.array_equal(batch["offset_starts"] < 0, batch["offset_ends"] < 0)
    assert not batch["max_context"][batch["offset_starts"] < 0].any()
    for parent, own in enumerate(rows):
        whole = tokenizer(own["context"], add_special_tokens=False, return_offsets_mapping=True)
        length = len(whole["input_ids"])
        spans = window_spans(length, 61 - len(tokenizer.tokenize(own["question"])), 20)
        best = max_context_windows(spans, length)
        for number, (window, span) in enumerate(zip(np.flatnonzero(parents == parent), spans, strict=True)):
            inside, tokens = (window, batch["offset_starts"][window] >= 0), slice(*span)
            assert batch["input_ids"][inside].tolist() == whole["input_ids"][tokens]
            offsets = zip(batch["offset_starts"][inside], batch["offset_ends"][inside], strict=True)
            assert list(offsets) == whole["offset_mapping"][tokens]
            assert np.array_equal(batch["max_context"][inside], best[tokens] == number)


def test_columns_may_have_other_names_and_a_test_set_needs_no_answers(tmp_path):
    rows = source(tmp_path, [{"n": 7, "q": "ko?", "c": "ba di", "a": {"text": ["di"], "answer_start": [3]}}])
    names = {"id": "n", "question": "q", "context": "c"}
    [batch] = take(rows.build(QA(toy_tokenizer(), answers="a", **names)).batches(1, epochs=1))
    assert batch["start_positions"] == [5]
    [batch] = take(rows.build(QA(toy_tokenizer(), answers=None, evaluation=True, **names)).batches(1, epochs=1))
    assert (batch["n"], batch["c"]) == ([7], ["ba di"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overlap": 317}, "no room.*lower overlap"),
        ({"max_length": 67}, "no room.*lower max_question"),
        ({"overlap": 380, "max_question": None}, "no room"),
        ({"overlap": 8, "step": 128}, "only one"),
        ({"step": 0}, "step=0"),
        ({"order": "gpt"}, "order='gpt'"),
        ({"answers": None}, "answers=None"),
    ],
)
def test_bad_settings_are_refused_up_front(options, message):
    with pytest.raises(ld.LazyDataError, match=message):
        QA(toy_tokenizer(), **options)


def test_a_question_that_may_not_be_cut_and_leaves_no_room_names_its_row(tmp_path):
    rows = source(tmp_path, [row("ba"), row("ba " * 50, question="ko " * 70)])
    with pytest.raises(ld.LazyDataError, match=r"row 1.*question of 70 tokens"):
        take(rows.build(QA(toy_tokenizer(), max_length=64, max_question=None)).batches(2, epochs=1))


@pytest.mark.parametrize(
    "answers", ["ba", {"text": ["ba"]}, {"text": ["ba"], "answer_start": ["x"]}, [row("ba", "ba")["answers"]]]
)
def test_answers_of_another_shape_are_refused(answers):
    with pytest.raises(ld.LazyDataError, match="not answers"):
        built(QA(toy_tokenizer()), [{**row("ba"), "answers": answers}])


def test_a_rows_windows_do_not_depend_on_its_neighbours_or_the_process():
    task, rows = QA(toy_tokenizer("bpe"), features=True, **SMALL), toy_rows(5)
    random.Random(0).shuffle(rows)
    together, parents, _ = built(task, rows)
    copy = pickle.loads(pickle.dumps(task))
    for parent, own in enumerate(rows):
        for key, values in built(copy, [own])[0].items():
            assert np.array_equal(values, together[key][parents == parent])


@pytest.mark.parametrize("evaluation", [False, True])
def test_resume_is_exact_between_the_windows_of_a_question(tmp_path, evaluation):
    stream = source(tmp_path, toy_rows(4)).build(QA(toy_tokenizer(), evaluation=evaluation, **SMALL)).shuffle(16)
    assert_resumes_everywhere(lambda: stream.batches(5, seed=1, epochs=1, lanes=2))


def test_two_ranks_share_the_windows_of_one(tmp_path):
    stream = source(tmp_path, toy_rows(10)).build(QA(toy_tokenizer(), evaluation=True, **SMALL))

    def windows(**options):
        batches = take(stream.batches(4, epochs=1, **options))
        return [pair for batch in batches for pair in zip(batch["id"], batch["input_ids"], strict=True)]

    first, second = (windows(rank=rank, world_size=2, tail="uneven") for rank in range(2))
    assert first and second and sorted(first + second) == sorted(windows())


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_a_batch_gives_a_loss(tmp_path, family):
    import transformers

    tokenizer = toy_tokenizer()
    config = getattr(transformers, family + "Config")(
        vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = getattr(transformers, family + "ForQuestionAnswering")(config)
    task = QA(tokenizer.backend_tokenizer, **SMALL)
    [batch] = source(tmp_path, toy_rows(2)).build(task).batches(4, steps=1)
    assert "token_type_ids" in batch and 0 < model(**batch).loss.item() < 10


def test_an_answer_may_fill_a_window_and_a_longer_one_is_dropped():
    context = " ".join(["ka"] * 8 + ["ke"] * 13 + ["ka"] * 8)
    rows = [row(context, " ".join(["ke"] * size), question="ki") for size in (12, 13)]
    batch, _, counts = built(QA(toy_tokenizer(), max_length=16, overlap=0, max_question=1), rows)
    assert (batch["start_positions"].tolist(), batch["end_positions"].tolist()) == ([0, 0, 0, 3], [0, 0, 0, 14])
    assert counts["dropped.long_answer_rows"] == 1
