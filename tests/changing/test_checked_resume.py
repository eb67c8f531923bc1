"""A resume that would lose or repeat items is refused, and a filter can be added without either."""

import json
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import ids, stored, take, without_checks, write_jsonl, write_rows
from counted import Corpus, counting_tokenizer, tokens_in
from lazydata.legacy.flat_keys import fingerprint_from
from lazydata.order import in_memory
from lazydata.plan.state import _checksums
from toy import toy_tokenizer

REFUSAL = r"not those that the state was saved with.*restore it"


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [400, 400], first=1000))


def loader(stream, window=None, **options):
    return (stream.shuffle(window) if window else stream).batches(8, **{"epochs": 1, "lanes": 2} | options)


def stop(first, count=3):
    with first:
        return take(first, count), stored(first.state_dict())


def rest(second, state, allow=()):
    second.load_state_dict(state, allow=allow)
    return take(second)


def reversed_rows(batch):
    return {name: values[::-1] for name, values in batch.items()}


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(
    ("verb", "old", "new"),
    [
        ("filter", lambda batch: [id % 3 > 0 for id in batch["id"]], lambda batch: [id % 4 > 0 for id in batch["id"]]),
        ("map", lambda batch: batch, reversed_rows),
        ("map", lambda batch: {}, lambda batch: {"text": [text.upper() for text in batch["text"]]}),
    ],
    ids=["filter", "reordered", "rewritten"],
)
def test_edited_code_is_refused(rows, verb, old, new, window, order):
    _, state = stop(loader(getattr(rows, verb)(old, batched=True), window, order=order))
    for allow in (), ["filters"]:
        with pytest.raises(ld.LazyDataError, match=REFUSAL):
            rest(loader(getattr(rows, verb)(new, batched=True), window), state, allow)


@pytest.mark.parametrize("window", [None, 50])
def test_the_same_filter_in_other_words_resumes(rows, window):
    old, new = (
        rows.filter(lambda row: row["id"] % 3),
        rows.filter(lambda b: [n % 3 != 0 for n in b["id"]], batched=True),
    )
    before, state = stop(loader(old, window))
    assert before + rest(loader(new, window), state) == take(loader(old, window))


def test_a_refused_resume_keeps_its_state_and_repeats_is_a_way_on(rows):
    before, state = stop(loader(rows.filter(lambda row: row["id"] % 3), 50))
    edited = loader(rows.filter(lambda row: row["id"] % 3 and row["id"] % 5), 50)
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(edited, state)
    assert edited.state_dict() == state
    with pytest.warns(UserWarning, match="2 lanes give rows of their open window again"):
        after = ids(rest(edited, state, ["repeats"]))
    assert sorted(after) == [id for id in range(1000, 1800) if id % 3 and id % 5]
    # Where nothing was edited, the word changes nothing.
    same = loader(rows.filter(lambda row: row["id"] % 3), 50)
    assert len(ids(before + rest(same, state, ["repeats"]))) == 534 and "history" not in same.state_dict()


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize("task", [None, ld.MLM, ld.Causal])
def test_data_that_was_edited_in_place_is_refused(tmp_path, monkeypatch, task, is_held):
    if not is_held:
        monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba ko ma de"}] * 400)

    def stream():
        return ld.source(path).build(task(toy_tokenizer(), max_length=16)) if task else ld.source(path)

    _, state = stop(loader(stream(), 50))
    write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba ko mi de"}] * 400)
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(loader(stream(), 50), state)


def test_a_held_source_whose_rows_changed_size_is_refused_between_two_windows_too(tmp_path):
    texts = [{"text": "a" * (1 + id % 7)} for id in range(400)]
    _, state = stop(loader(ld.source(path := write_jsonl(tmp_path / "rows.jsonl", texts)), 16), 4)
    assert [cursor[1:] for *_, cursor in state["lanes"]] == [[1, 0]] * 2
    write_jsonl(tmp_path / "rows.jsonl", texts[::-1])
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(loader(ld.source(path), 16), state)


@pytest.mark.parametrize("allow", [[], ["lanes"]])
@pytest.mark.parametrize("window", [None, 16])
def test_a_streamed_file_whose_rows_were_reordered_is_refused_with_nothing_open(tmp_path, monkeypatch, window, allow):
    monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    texts = [{"text": "a" * (1 + id)} for id in range(400)]
    _, state = stop(loader(ld.source(path := write_jsonl(tmp_path / "rows.jsonl", texts)), window), 4)
    options = {"lanes": 4} if allow else {}
    assert len(rest(loader(ld.source(path), window, **options), state, allow)) >= 46
    write_jsonl(tmp_path / "rows.jsonl", texts[::-1])
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(loader(ld.source(path), window, **options), state, allow)


@pytest.mark.parametrize("task", [ld.MLM, ld.Causal])
def test_an_unshuffled_document_that_is_half_used_is_checked(tmp_path, task):
    def unshuffled(lengths):
        path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba " * length} for length in lengths])
        return loader(ld.source(path).build(task(toy_tokenizer(), max_length=8)), lanes=1)

    _, state = stop(unshuffled([300, 400]))
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(unshuffled([400, 300]), state)


def test_a_check_is_the_same_however_neighbours_widen_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    values = {"a": [1, 2, None], "b": [0.5, 7.0], "c": ["x", "é"], "d": [[1], {"k": "v"}, True]}
    values |= {"e": [[1, None], []], "f": [[["{"], None]], "g": [[{"k": 1}]]}
    for name, kinds in values.items():
        lines = [{"id": id, "other": kinds[id % len(kinds)], name: id} for id in range(150)]
        write_jsonl(tmp_path / f"{name}.jsonl", lines)
    stream = ld.source(tmp_path)
    first, states, batches = loader(stream, 20), [], []
    for batch in first:
        states.append(stored(first.state_dict()))
        batches.append(ids([batch]))
    for done in range(0, len(states), 3):
        assert ids(rest(loader(stream, 20), states[done])) == sum(batches[done + 1 :], [])  # noqa: RUF017


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("place", ["alone", "before", "after"])
def test_an_added_filter_leaves_out_its_rows_from_then_on_and_nothing_else(rows, place, window, order):
    def usual(stream):
        return stream if place == "alone" else stream.filter(lambda row: row["id"] % 3)

    def sound(stream):
        return stream.filter(lambda row: row["id"] % 5)

    new = usual(sound(rows)) if place == "before" else sound(usual(rows))
    before, state = stop(loader(usual(rows), window, order=order))
    with pytest.raises(ld.LazyDataError, match=r"new filter step \(filters\).*allow=\['filters'\]"):
        rest(loader(new, window), state)
    second = loader(new, window)
    second.load_state_dict(state, allow=["filters"])
    between, state = stop(second)
    after = ids(between + rest(loader(new, window), state))
    assert sorted(after) == sorted(id for id in set(ids(loader(usual(rows)))) - set(ids(before)) if id % 5)
    with pytest.raises(ld.LazyDataError, match=r"no longer has its filter step \(no word"):
        rest(loader(usual(rows), window), state, ["filters"])


@pytest.mark.parametrize("is_held", [True, False])
def test_an_added_filter_moves_no_sentence_pair_though_it_reads_more_columns(tmp_path, monkeypatch, is_held):
    if not is_held:
        monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    documents = ld.source(write_rows(tmp_path / "a", [60, 60], documents=True))
    task = ld.SOP(toy_tokenizer(), max_length=24, mask=0)

    def pairs(batches):
        return Counter((id, json.dumps(row)) for b in batches for id, row in zip(b["id"], b["input_ids"], strict=True))

    whole = pairs(take(loader(documents.build(task, keep=["id"]), 50)))
    before, state = stop(loader(documents.build(task, keep=["id"]), 50), 9)
    filtered = documents.filter(lambda row: row["id"] % 4).build(task, keep=["id"])
    expected = Counter({pair: count for pair, count in (whole - pairs(before)).items() if pair[0] % 4})
    assert pairs(rest(loader(filtered, 50), state, ["filters"])) == expected


def test_a_new_limit_of_length_judges_the_whole_of_a_half_used_document(tmp_path):
    corpus = Corpus(tmp_path)
    rows = corpus.add("a", [[21, 40] * 30])
    stream = ld.source(corpus.path("a")).build(ld.Causal(counting_tokenizer(), max_length=5))
    with loader(stream, 100) as first:
        seen = tokens_in(islice(first, 4))
    second = loader(stream.filter_length(max_tokens=30), 100)
    second.load_state_dict(first.state_dict(), allow=["filters"])
    assert tokens_in(second) == Counter(token for row in rows[::2] for token in row if token not in seen)


def test_a_state_without_checks_cannot_tell_which_filter_is_new(rows):

    old = rows.filter(lambda row: row["id"] % 3)
    _, state = stop(loader(old, 50))
    state["lanes"] = without_checks(state["lanes"])
    del state["checks"]
    with pytest.raises(ld.LazyDataError, match="cannot tell which of the filters is new"):
        rest(loader(old.filter(lambda row: row["id"] % 5), 50), state | _checksums(state), ["filters"])


@pytest.mark.parametrize("is_held", [True, False])
def test_conditions_can_be_added_although_they_rule_out_whole_row_groups(rows, tmp_path, monkeypatch, is_held):
    if not is_held:
        monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    before, state = stop(loader(rows, 50))
    chosen = ld.source(tmp_path / "rows", where=[["id", ">", 1255]])
    second = loader(chosen, 50)
    second.load_state_dict(state, allow=["filters"])
    between, state = stop(second)
    after = ids(between + rest(loader(chosen, 50), state))
    assert sorted(after) == sorted(set(range(1256, 1800)) - set(ids(before)))


def test_a_filter_that_would_skip_more_damaged_rows_is_refused(tmp_path):
    lines = [{"id": id, "text": "ba", "label": [] if id == 3 else "a"} for id in range(400)]
    source, task = ld.source(write_jsonl(tmp_path / "rows.jsonl", lines), on_error="skip"), ld.MLM(toy_tokenizer())
    _, state = stop(loader(source.build(task), 50))
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(loader(source.filter(lambda row: row["id"] % 5).build(task), 50), state, ["filters"])


def test_a_filter_that_would_move_rows_is_refused_with_nothing_open(tmp_path):
    lines = [{"id": id, "text": "ba " * id, "label": [] if id == 3 else "a"} for id in range(1, 100)]
    source, task = ld.source(write_jsonl(tmp_path / "rows.jsonl", lines), on_error="skip"), ld.MLM(toy_tokenizer())
    _, state = stop(loader(source.build(task), lanes=1))
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(loader(source.filter(lambda row: row["id"] % 5).build(task), lanes=1), state, ["filters"])


@pytest.mark.parametrize("window", [None, 50])
def test_a_map_that_reorders_lists_of_one_length_is_refused(tmp_path, window):
    source = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [1, id, 2]} for id in range(400)]))
    _, state = stop(loader(source.map(dict, batched=True), window))
    with pytest.raises(ld.LazyDataError, match=REFUSAL):
        rest(loader(source.map(reversed_rows, batched=True), window), state)


def test_a_column_of_text_in_one_source_and_bytes_in_another_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    for name, kind, first in ("a", pa.string(), 0), ("b", pa.binary(), 300):
        table = pa.table({"id": range(first, first + 300), "tag": pa.array(map(str, range(300)), kind)})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=7)
    stream = ld.mix({name: ld.source(tmp_path / f"{name}.parquet") for name in "ab"}, weights={"a": 9, "b": 1})
    for count in range(1, 30, 3):
        before, state = stop(loader(stream, 20), count)
        assert sorted(ids(before + rest(loader(stream, 20), state))) == list(range(600))


@pytest.mark.filterwarnings("ignore:at this change")
@pytest.mark.parametrize(("window", "is_held"), [(None, False), (50, False), (50, True)])
def test_repeats_loses_no_row_of_a_file_whose_rows_have_moved(tmp_path, monkeypatch, window, is_held):
    if not is_held:
        monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    lines = [{"id": id, "text": "a" * id} for id in range(400)]
    before, state = stop(loader(ld.source(path := write_jsonl(tmp_path / "rows.jsonl", lines)), window), 25)
    write_jsonl(tmp_path / "rows.jsonl", lines[::-1])
    assert len(ids(before)) == 200
    assert sorted(ids(rest(loader(ld.source(path), window), state, ["repeats"]))) == list(range(400))


def filtered(stream, divisors):
    for divisor in divisors:
        stream = stream.filter(lambda row, divisor=divisor: row["id"] % divisor)
    return stream


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([[3, 7], [], []], [[3, 5, 7], [], []]),
        ([[3], [], []], [[5, 3, 7], [], []]),
        ([[3], [3], []], [[5, 3], [3, 5], []]),
        ([[], [], [3]], [[5], [], [3]]),
        ([[3], [], [7]], [[3, 11], [], [5, 7]]),
    ],
)
def test_filters_can_be_added_anywhere_among_the_old_ones(tmp_path, old, new):
    """Each case has the divisors of the filters on the first source, on the second, and on their mix."""
    paths = write_rows(tmp_path / "a", [400]), write_rows(tmp_path / "b", [400], first=400)

    def run(divisors):
        sources = {name: filtered(ld.source(path), of) for name, path, of in zip("ab", paths, divisors, strict=False)}
        return loader(filtered(ld.mix(sources), divisors[2]), 50)

    before, state = stop(run(old))
    second = run(new)
    second.load_state_dict(state, allow=["filters"])
    between, state = stop(second)
    wanted = [id for id in range(800) if all(id % divisor for divisor in new[id // 400] + new[2])]
    assert sorted(ids(between + rest(run(new), state))) == sorted(set(wanted) - set(ids(before)))


def test_flat_keys_tell_a_branch_from_the_stage_that_it_is_named_after():
    flat = {"seed": 0, "epochs": None, "peer": None, "stages": "mix", "mix.weights": {"mix.v2": 1.0}}
    plan = fingerprint_from(flat | {"mix.v2 stages": "data", "mix.v2 data.files": 1})["plan"]
    assert plan["settings"] == {"weights": {"mix.v2": 1.0}}
    assert plan["inputs"]["mix.v2"]["settings"] == {"files": 1}
