"""Batches under `max_tokens` are full, have little padding, and keep every promise."""

import csv
import random
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_jsonl
from lazydata.order import piles
from toy import chat, chat_tokenizer, toy_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*work is repeated", "ignore:.*cells are padding")
tokenizer = cache(toy_tokenizer)


def words(folder, count=600, first=0, typical=8):
    """Rows whose lengths have a long tail. Each word is one token."""
    rng = random.Random(first)
    lengths = [min(int(rng.lognormvariate(0, 0.5) * typical) + 1, 60) for _ in range(count)]
    rows = [{"id": first + number, "text": " ".join(["ba"] * length)} for number, length in enumerate(lengths)]
    return ld.source(write_jsonl(folder / f"{first}.jsonl", rows))


def masked(rows, **options):
    return rows.build(ld.MLM(tokenizer(), **{"max_length": 64} | options), keep=["id"])


def classified(rows):
    return rows.build(ld.Classify(tokenizer(), labels=["a"], label=None), keep=["id"])


def cells(batch):
    return len(batch["input_ids"]) * len(batch["input_ids"][0])


def real(batch):
    return sum(map(sum, batch["attention_mask"]))


@pytest.fixture
def small_piles(monkeypatch):
    monkeypatch.setattr(piles, "PILE_BATCHES", 5)
    monkeypatch.setattr(piles, "_FEWEST_BATCHES", 3)


def test_batches_are_full_within_the_budget_and_hold_each_instance_once(tmp_path):
    stream = masked(words(tmp_path, 5000)).shuffle()
    batches = take(loader := stream.batches(max_tokens=512, epochs=1))
    tokens = sum(map(real, batches))

    assert sorted(ids(batches)) == list(range(5000))
    assert max(map(cells, batches)) <= 512
    assert tokens >= 0.95 * sum(map(cells, batches)) and tokens >= 0.85 * 512 * len(batches)
    assert loader.stats()["padding_share"] == pytest.approx(1 - tokens / sum(map(cells, batches)))


def test_an_instance_is_what_it_would_be_in_a_batch_of_fixed_size(tmp_path):
    def by_id(batches):
        found = {}
        for batch in batches:
            for id, *row, mask in zip(*map(batch.get, ("id", "input_ids", "labels", "attention_mask")), strict=True):
                found[id] = [values[: sum(mask)] for values in row]
        return found

    stream = masked(words(tmp_path))
    assert by_id(take(stream.batches(max_tokens=512, epochs=1))) == by_id(take(stream.batches(64, epochs=1)))


def test_padding_is_reported_for_fixed_batches_too(tmp_path):
    batches = take(loader := masked(words(tmp_path), views=2).batches(16, epochs=1))
    assert loader.stats()["padding_share"] == pytest.approx(1 - sum(map(real, batches)) / sum(map(cells, batches)))


@pytest.mark.parametrize("task", ["views", "seq2seq", "preference", "chat", "causal"])
def test_every_array_of_a_batch_is_within_the_budget(tmp_path, task):
    def row(number):
        short, long = "ba " * (1 + number % 7), "ke " * (1 + number * 7 % 31)
        return {
            "preference": {"prompt": chat(short), "chosen": short, "rejected": long},
            "chat": {"messages": chat(short, long)},
        }.get(task, {"text": long, "inputs": short, "targets": long}) | {"id": number}

    made = {
        "views": lambda: ld.MLM(tokenizer(), views=2),
        "seq2seq": lambda: ld.Seq2Seq(tokenizer()),
        "preference": lambda: ld.Preference(chat_tokenizer()),
        "chat": lambda: ld.Chat(chat_tokenizer()),
        "causal": lambda: ld.Causal(tokenizer(), max_length=48),
    }[task]()
    stream = ld.source(write_jsonl(tmp_path / "rows.jsonl", map(row, range(300)))).build(made)
    loader = stream.batches(max_tokens=400, pad_to_multiple_of=8, epochs=1)
    shapes = [[value.shape for value in batch.values()] for batch in loader]
    largest = [max(rows * width for rows, width in batch) for batch in shapes]

    assert max(largest) <= 400 and np.mean(largest) > 320
    assert not any(width % 8 for batch in shapes for _, width in batch)
    assert loader.stats()["instances"] == stream.count()


def test_a_multiple_leaves_one_shape_for_each_width_and_a_batch_size_caps_the_rows(tmp_path):
    stream = masked(words(tmp_path, 3000)).shuffle()
    shapes = Counter(b["input_ids"].shape for b in stream.batches(40, max_tokens=512, pad_to_multiple_of=8, epochs=1))
    assert sum(count for (rows, width), count in shapes.items() if rows != min(512 // width, 40)) <= 1
    assert (40, 8) in shapes
    assert {
        b["input_ids"].shape[1] % 8 for b in classified(words(tmp_path)).batches(9, pad_to_multiple_of=8, steps=9)
    } == {0}


def streams(tmp_path):
    short, long = words(tmp_path, 90, typical=4), words(tmp_path, 150, first=1000, typical=16)
    return {
        "plain": masked(long),
        "shuffled": masked(long, max_length=16).shuffle(40),
        "mix": masked(ld.mix({"a": short, "b": long}, schedule={100: {"a": 1, "b": 3}})).shuffle(30),
        "turns": ld.mix({"a": classified(short), "b": masked(long)}, schedule={100: {"a": 1, "b": 3}}).shuffle(30),
        "packed": masked(long, pack=True).shuffle(10),
    }


@pytest.mark.parametrize("name", ["plain", "shuffled", "mix", "turns", "packed"])
def test_a_run_resumes_exactly_after_any_batch(tmp_path, small_piles, name):
    stream = streams(tmp_path)[name]
    assert_resumes_everywhere(lambda: stream.batches(max_tokens=160, lanes=2), 48, every=1 if name == "turns" else 3)


@pytest.mark.parametrize("name", ["shuffled", "turns"])
def test_batches_are_the_same_on_any_ranks_and_after_rescaling(tmp_path, small_piles, name):
    def ranks(count):
        return [stream.batches(max_tokens=160, lanes=6, rank=rank, world_size=count) for rank in range(count)]

    def interleaved(loaders, steps):
        return [batch for step in zip(*(take(loader, steps) for loader in loaders), strict=True) for batch in step]

    stream = streams(tmp_path)[name]
    before, after = ranks(2), ranks(4)
    found = interleaved(before, 10)
    state = stored(ld.merge_states([loader.state_dict() for loader in before]))
    for loader in after:
        loader.load_state_dict(state)
    assert found + interleaved(after, 10) == take(ranks(1)[0], 60)


def test_all_ranks_get_equally_many_steps(tmp_path):
    stream = masked(words(tmp_path)).shuffle()
    found = [take(stream.batches(max_tokens=160, epochs=1, tail="repeat", rank=r, world_size=5)) for r in range(5)]
    assert len(set(map(len, found))) == 1
    assert {id for batches in found for id in ids(batches)} == set(range(600))


@pytest.mark.parametrize("name", ["plain", "mix", "turns"])
@pytest.mark.parametrize("seed", range(3))
def test_the_budget_may_change_or_go_at_each_resume(tmp_path, name, seed):
    rng, stream, found, state = random.Random(seed), streams(tmp_path)[name], [], None
    budgets = [
        {"max_tokens": 64},
        {"max_tokens": 200},
        {"max_tokens": 128, "pad_to_multiple_of": 16},
        {"batch_size": 5},
    ]
    while not (state and state["ended"]):
        loader = stream.batches(**(budget := rng.choice(budgets)), epochs=1, lanes=2)
        if state:
            loader.load_state_dict(state)
        batches = take(loader, rng.randint(1, 5))
        assert all(cells(batch) <= budget.get("max_tokens", 5 * 64) for batch in batches)
        found, state = found + ids(batches), stored(loader.state_dict())
    assert sorted(found) == sorted(ids(take(stream.batches(50, epochs=1))))


@pytest.mark.parametrize("tasks", [(masked, masked), (classified, masked)])
@pytest.mark.parametrize("lanes", [2, 4])
def test_a_change_of_weights_and_lanes_gives_just_what_was_left(tmp_path, tasks, lanes):
    def loader(weight, lanes):
        branches = {"a": tasks[0](words(tmp_path, 300)), "b": tasks[1](words(tmp_path, 300, first=1000))}
        stream = ld.mix(branches, weights={"a": 1, "b": weight}).shuffle(50)
        return stream.batches(max_tokens=128, epochs=1, lanes=lanes)

    first, second = loader(1, 2), loader(3, lanes)
    found = take(first, 15)
    second.load_state_dict(stored(first.state_dict()), allow=["weights", "lanes"])
    assert sorted(ids(found + take(second))) == [*range(300), *range(1000, 1300)]


def test_a_resume_in_a_pile_whose_items_have_changed_is_refused(tmp_path):
    def loader(word):
        return masked(words(tmp_path).map(lambda row: {"text": f"{word} {row['text']}"})).batches(max_tokens=128)

    first, second = loader("ke"), loader("ko")
    take(first, 3)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ld.LazyDataError, match="not those that the state was saved with"):
        take(second, 1)


class Own(ld.Task):
    columns = ("text",)

    def build(self, rows, keys, counts):
        return pa.record_batch({"input_ids": [[1] * len(text) for text in rows["text"].to_pylist()]}), np.arange(
            len(rows)
        )


def test_so_is_one_whose_task_now_takes_other_room(tmp_path):
    doubled = Own()
    doubled.layout = ld.Layout(views=2)
    first, second = (words(tmp_path).build(task).batches(max_tokens=512) for task in (Own(), doubled))
    take(first, 3)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ld.LazyDataError, match="not those that the state was saved with"):
        take(second, 1)


def test_too_many_lanes_for_a_budget_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="each of the 16 lanes has only about"):
        take(masked(words(tmp_path)).batches(max_tokens=512, lanes=16, epochs=1))


def test_nothing_comes_again_before_its_epoch_ends(tmp_path):
    found = ids(take(masked(words(tmp_path, 200)).shuffle().batches(max_tokens=256), 60))
    assert [sorted(found[start : start + 200]) for start in (0, 200, 400)] == [list(range(200))] * 3


def test_a_tiny_source_does_not_leave_a_mix_with_empty_batches(tmp_path):
    rows = ld.mix({"few": words(tmp_path, 3), "many": words(tmp_path, 5000, first=10)}, weights={"few": 1, "many": 9})
    batches = take(masked(rows).shuffle().batches(max_tokens=512), 64)
    assert sum(map(real, batches)) > 0.75 * 512 * 64


def test_no_batch_has_items_from_both_sides_of_a_change_of_weights(tmp_path):
    for first_task in masked, classified:
        branches = {"a": first_task(words(tmp_path, 900)), "b": masked(words(tmp_path, 900, first=1000))}
        stream = ld.mix(branches, weights={"a": 1, "b": 0}, schedule={320: {"a": 0, "b": 1}})
        found = ids(take(stream.batches(max_tokens=256), 40))
        assert max(found[:320]) < 1000 <= min(found[320:])


@pytest.mark.parametrize(("lanes", "step"), [(1, 16), (8, 16), (32, 32)])
def test_each_step_has_sources_of_unlike_lengths_near_their_weights(tmp_path, lanes, step):
    rows = ld.mix({"short": words(tmp_path, 9000, typical=4), "long": words(tmp_path, 9000, first=10_000, typical=24)})
    batches = take(masked(rows).shuffle().batches(max_tokens=256, lanes=lanes), 20 * step)
    counts = np.array([(sum(id < 10_000 for id in batch["id"]), len(batch["id"])) for batch in batches])

    def spread(order):
        by_step = counts[order].reshape(-1, step, 2).sum(1)
        return (by_step[:, 0] / by_step[:, 1]).std()

    independent = np.mean([spread(np.random.default_rng(seed).permutation(len(counts))) for seed in range(20)])
    assert counts[:, 0].sum() / counts[:, 1].sum() == pytest.approx(0.5, abs=0.03)
    assert spread(np.arange(len(counts))) < 0.7 * independent


def test_an_instance_over_the_budget_is_named(tmp_path):
    rows = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"id": 0, "text": "ba"}, {"id": 1, "text": "ba " * 40}]))
    with pytest.raises(
        ld.LazyDataError, match=r"rows.jsonl, line 2: an instance takes 42 tokens, and max_tokens is 32"
    ):
        take(masked(rows).batches(max_tokens=32, epochs=1))


def test_options_that_cannot_work_are_refused(tmp_path):
    rows = words(tmp_path)
    for call, message in [
        (lambda: masked(rows).batches(), "pass batch_size, or max_tokens"),
        (lambda: rows.batches(max_tokens=64), "call .build"),
        (lambda: rows.batches(4, pad_to_multiple_of=8), "call .build"),
        (lambda: masked(rows).batches(max_tokens=-1), "max_tokens"),
        (lambda: masked(rows).batches(max_tokens=10**9), "one batch on one rank"),
        (lambda: masked(rows).batches(max_tokens=64, epochs=1, drop_last=True), "drop_last"),
        (lambda: masked(rows).samples(max_tokens=64), "use .batches"),
    ]:
        with pytest.raises(ld.LazyDataError, match=message):
            call()


def test_a_recipe_gives_its_budget_to_the_loader_and_to_inspect(tmp_path):
    words(tmp_path)
    tokenizer().save_pretrained(tmp_path / "toy")
    recipe = tmp_path / "recipe.yaml"
    task = "task: {name: mlm, tokenizer: toy, keep: [id]}"
    recipe.write_text(f"sources: {{a: {{path: 0.jsonl}}}}\n{task}\nshuffle: 100\nmax_tokens: 256")
    batches = take(loader := ld.load(recipe).batches(epochs=1))
    report = ld.inspect(ld.load(recipe), batches=len(batches)).report

    assert batches == take(masked(words(tmp_path), max_length=512).shuffle(100).batches(max_tokens=256, epochs=1))
    assert report.max_tokens == 256
    assert report.figures.padding_share == pytest.approx(loader.stats()["padding_share"])
    assert max(map(cells, take(ld.load(recipe).batches(max_tokens=100, epochs=1)))) <= 100

    assert take(ld.mix({"a": ld.load(recipe)}).batches(epochs=1)) == batches
    assert len(take(ld.load(recipe).batches(100, max_tokens=0), 1)[0]["id"]) == 100

    list(islice(loader := ld.load(recipe).batches(max_tokens=100), 4))
    shown = ld.inspect(ld.load(recipe), state=loader.state_dict()).report.instances
    assert [instance.facts[-1] for instance in shown] == [f"id {id}" for id in ids(take(loader, 1))]


@pytest.mark.parametrize("task", ["sop", "classify", "chat"])
def test_real_corpora_fill_the_cells_and_the_budget(data, pretrained, task):
    if task == "sop":
        stream = ld.source(data / "bn" / "wikipedia").build(ld.SOP(pretrained("sahajbert")))
    elif task == "classify":
        with (path := data / "classify" / "banking77-train.csv").open(encoding="utf-8") as file:
            labels = sorted({row["category"] for row in csv.DictReader(file)})
        stream = ld.source(path).build(
            ld.Classify(pretrained("google-bert/bert-base-uncased"), labels=labels, label="category")
        )
    else:
        rows = (
            ld.source(data / "chat" / "gsm8k_train.jsonl.gz")
            .map(lambda row: {"messages": chat(*row.values())})
            .remove_columns(["question", "answer"])
        )
        stream = rows.build(ld.Chat(pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")))
    masks = [batch["attention_mask"] for batch in stream.shuffle().batches(max_tokens=8192, epochs=1)]
    tokens = sum(int(mask.sum()) for mask in masks)
    assert tokens >= 0.95 * sum(mask.numel() for mask in masks) and tokens >= 0.85 * 8192 * len(masks)
