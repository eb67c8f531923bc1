"""Mixtures of built streams, and the core's promises for every task."""

import copy
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_questions, write_rows
from launch import EXAMPLES, run
from toy import toy_documents, toy_tokenizer

TOKENIZER = toy_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    write_rows(folder / "a", [20, 20], documents=True)
    write_rows(folder / "b", [30], first=1000, documents=True)
    write_questions(folder / "squad.json")
    pairs = {
        "inputs": [text[:40] for text in toy_documents(300)],
        "targets": [text[:9] for text in toy_documents(300, 1)],
    }
    pq.write_table(pa.table(pairs), folder / "pairs.parquet", row_group_size=50)
    TOKENIZER.save_pretrained(folder / "tokenizer")
    return folder


def streams(folder):
    a, b, squad, pairs = (ld.source(folder / name) for name in ["a", "b", "squad.json", "pairs.parquet"])
    built = {
        "sop": a.build(ld.SOP(TOKENIZER, max_length=48)),
        "qa": squad.build(ld.QA(TOKENIZER, max_length=64, step=32, max_question=8)),
        "mlm": a.build(ld.MLM(TOKENIZER, max_length=48), keep=["id"]),
        "short mlm": b.build(ld.MLM(TOKENIZER, max_length=16), keep=["id"]),
        "views": b.build(ld.MLM(TOKENIZER, max_length=48, views=2), keep=["id"]),
        "causal": a.build(ld.Causal(TOKENIZER, max_length=48), keep=["id"]),
        "seq2seq": pairs.build(ld.Seq2Seq(TOKENIZER, max_input=32, max_target=8)),
        "packed": pairs.build(ld.Seq2Seq(TOKENIZER, max_input=64, max_target=24, pack=True)),
    }
    alike = {name: built[name] for name in ["mlm", "short mlm"]}
    return built | {
        "by tokens": ld.mix(alike, weights={"mlm": 1, "short mlm": 2}, by="tokens"),
        "scheduled": ld.mix(alike, schedule={30: {"mlm": 0, "short mlm": 1}, 70: {"mlm": 5, "short mlm": 1}}),
        "turns": ld.mix({"both": ld.mix({name: built[name] for name in ["sop", "qa"]}), **alike}, by="tokens"),
    }


@pytest.mark.parametrize(
    "name", ["sop", "qa", "mlm", "views", "causal", "seq2seq", "packed", "by tokens", "scheduled", "turns"]
)
def test_every_task_resumes_and_is_the_same_on_any_ranks(folder, name):
    stream = streams(folder)[name]
    assert_resumes_everywhere(lambda: stream.batches(11, epochs=1), every=3)
    stream = stream.shuffle(10)
    unbroken = take(stream.batches(3, lanes=4), 34)
    ranks = [stream.batches(3, lanes=4, rank=rank, world_size=2) for rank in range(2)]
    assert [take(loader, 11) for loader in ranks] == [unbroken[0:22:2], unbroken[1:22:2]]
    state = stored(ld.merge_states(loader.state_dict() for loader in ranks))
    for rank in range(4):
        resumed = stream.batches(3, rank=rank, world_size=4)
        resumed.load_state_dict(state)
        assert take(resumed, 3) == unbroken[22 + (rank - 22) % 4 :: 4]


def test_alike_tasks_share_batches_and_can_be_weighed_by_tokens(folder):
    batches, tokens = take(streams(folder)["by tokens"].batches(16), 40), Counter()
    for batch in batches:
        assert "task" not in batch
        assert np.shape(batch["input_ids"]) == (16, 48)
        assert {id < 1000 for id in batch["id"]} == {True, False}
        for id, mask in zip(batch["id"], batch["attention_mask"], strict=True):
            tokens[id < 1000] += sum(mask)
    assert abs(2 * tokens[True] - tokens[False]) < 150


def test_different_tasks_take_turns_and_say_which(folder):
    built = streams(folder)
    mixed = ld.mix({name: built[name] for name in ["sop", "qa"]}, weights={"sop": 3, "qa": 1}).shuffle(20)
    batches = take(mixed.batches(4), 160)
    assert Counter(batch["task"] for batch in batches) == pytest.approx({"sop": 120, "qa": 40}, abs=8)
    assert all(("start_positions" in batch) == (batch["task"] == "qa") != ("labels" in batch) for batch in batches)
    once = [row for batch in take(mixed.batches(4, epochs=1)) if batch["task"] == "qa" for row in batch["input_ids"]]
    assert sorted(once) == sorted(row for batch in take(built["qa"].batches(4, epochs=1)) for row in batch["input_ids"])
    assert {batch["task"] for batch in take(built["turns"].batches(4), 30)} == {"both/sop", "both/qa", "mlm+short mlm"}


@pytest.mark.parametrize("lanes", [1, 4])
def test_weights_follow_a_schedule(folder, lanes):
    sources = {name: ld.source(folder / name) for name in "ab"}
    mixed = ld.mix(sources, weights={"a": 1, "b": 0}, schedule={400: {"a": 1, "b": 3}, 800: {"a": 0, "b": 1}})
    from_b = np.array(ids(take(mixed.batches(10, lanes=lanes), 120))) >= 1000
    assert from_b.reshape(3, 400).sum(axis=1).tolist() == [0, 300, 400]


@pytest.mark.parametrize(("written", "amount"), [("1e9", 10**9), ("2.5E+12", 25 * 10**11), ("40.0", 40)])
def test_a_schedule_takes_whole_numbers_written_as_floats(folder, tmp_path, written, amount):
    sources, later = {name: ld.source(folder / name) for name in "ab"}, {"a": 1, "b": 3}
    text = (
        f"sources: {{a: {{path: '{folder}/a'}}, b: {{path: '{folder}/b'}}}}\nmix: {{schedule: {{{written}: {later}}}}}"
    )
    (tmp_path / "recipe.yaml").write_text(text)
    expected = ld.mix(sources, schedule={amount: later}).batches(4).state_dict()["recipe"]
    for stream in ld.mix(sources, schedule={float(written): later}), ld.load(tmp_path / "recipe.yaml"):
        assert stream.batches(4).state_dict()["recipe"] == expected


@pytest.mark.parametrize("written", ["1.5", "1e-3", "0e0", "-1e3", "1e999", "nan"])
def test_a_schedule_refuses_other_floats(folder, tmp_path, written):
    (tmp_path / "recipe.yaml").write_text(f"sources: {{a: {{path: a}}}}\nmix: {{schedule: {{{written}: {{a: 1}}}}}}")
    with pytest.raises(ld.LazyDataError, match="schedule"):
        ld.load(tmp_path / "recipe.yaml")
    with pytest.raises(ld.LazyDataError, match="whole number"):
        ld.mix({"a": ld.source(folder / "a")}, schedule={float(written): {"a": 1}})


def test_rows_and_instances_do_not_mix(folder):
    rows = ld.source(folder / "a")
    with pytest.raises(ld.LazyDataError, match=r"\.build"):
        ld.mix({"rows": rows, "built": streams(folder)["sop"]})
    with pytest.raises(ld.LazyDataError, match="no tokens"):
        ld.mix({"rows": rows}, by="tokens")


def test_weights_by_size_temperature_and_cap(folder, tmp_path):
    assert ld.weights_by_size({name: ld.source(folder / name) for name in "ab"}) == pytest.approx(
        {"a": 4 / 7, "b": 3 / 7}
    )
    assert ld.weights_by_size({"a": 900, "b": 100}, temperature=2) == pytest.approx({"a": 0.75, "b": 0.25})
    sizes = {"big 1": 600_000, "big 2": 600_000, "small 1": 400_000, "small 2": 400_000}
    capped = ld.weights_by_size(sizes, cap=500_000, datasets={name: name.split()[0] for name in sizes})
    assert [weight * 1_300_000 for weight in capped.values()] == pytest.approx([250_000, 250_000, 400_000, 400_000])
    with pytest.raises(ld.LazyDataError, match="give its size"):
        ld.weights_by_size({"lines": ld.source(write_rows(tmp_path, [3], format="jsonl.gz"))})


def test_a_recipe_expresses_a_mixture_of_tasks(folder):
    (folder / "recipe.yaml").write_text("""
sources:
  sop: {path: a}
  qa: {path: squad.json, weight: 10, task: {name: qa, tokenizer: tokenizer, max_length: 64, step: 32, max_question: 8}}
task: {name: sop, tokenizer: tokenizer, max_length: 48}
mix: {by: tokens, weights: size, temperature: 2, schedule: {2000: {sop: 1, qa: 9}}}
""")
    built = {name: streams(folder)[name] for name in ["sop", "qa"]}
    code = ld.mix(built, weights={"sop": 2, "qa": 1}, by="tokens", schedule={2000: {"sop": 1, "qa": 9}})
    assert take(ld.load(folder / "recipe.yaml").batches(4), 30) == take(code.batches(4), 30)


def test_the_task_in_the_manual(folder):
    manual = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text(encoding="utf-8")
    code = re.search(r"## Writing a task.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    names = {"ld": ld, "rows": ld.source(folder)}
    exec(code, names)
    assert len(code.splitlines()) < 30
    stream = ld.source(folder / "b").build(names["Bytes"]())
    [batch] = take(stream.batches(30, epochs=1))
    texts = [
        bytes(row[: sum(mask)]).decode() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    assert texts == toy_documents(30, 1000)
    assert_resumes_everywhere(lambda: stream.shuffle(10).batches(4, epochs=1, lanes=2))


@pytest.mark.slow
def test_the_example_trains_one_encoder_on_two_tasks(folder):
    arguments = [
        folder / "a",
        folder / "squad.json",
        folder / "tokenizer",
        "--steps=80",
        "--max-length=96",
        "--width=32",
    ]
    losses = json.loads(run(EXAMPLES / "multitask.py", *arguments, "--learning-rate=1e-2").stdout.splitlines()[-1])
    assert losses.keys() == {"sop", "qa"}
    assert all(last < first - 0.5 for first, last in losses.values())


def test_ids_of_different_tokenizers_never_share_a_batch(folder):
    other = copy.deepcopy(TOKENIZER)
    other.add_tokens(["unheard"])
    rows = ld.source(folder / "a")
    built = {name: rows.build(ld.Causal(each, max_length=48)) for name, each in [("x", TOKENIZER), ("y", other)]}
    assert {batch["task"] for batch in take(ld.mix(built).batches(4), 6)} == {"x", "y"}
