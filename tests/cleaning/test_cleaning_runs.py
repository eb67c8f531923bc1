"""The steps on text in whole runs: resumes, changes, recipes, the service and `inspect`."""

import json

import pytest
from torch.utils.data import DataLoader

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_jsonl
from lazydata.inspection.page import page as html_page
from prose import page
from servers import in_process
from toy import toy_tokenizer

LINES = [2 + id % 9 for id in range(400)]
TEXTS = [page("en", id, lines) for id, lines in enumerate(LINES)]


@pytest.fixture
def rows(tmp_path):
    for name, step in ("first", 5), ("second", 7):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": text.split("\n")[1]} for text in TEXTS[::step]])
    return ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"id": id, "text": text} for id, text in enumerate(TEXTS)]))


def test_a_cleaned_stream_resumes_exactly_and_is_the_same_in_spawned_workers(rows, tmp_path):
    cleaned = rows.normalize().clean("fineweb").exclude(ld.source(tmp_path / "first.jsonl"))
    stream = cleaned.build(ld.Causal(toy_tokenizer(), max_length=200)).shuffle(20)
    assert_resumes_everywhere(lambda: stream.batches(4, lanes=2), 12, every=3)
    workers = DataLoader(stream.batches(4, lanes=2), batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert take(workers, 4) == take(stream.batches(4, lanes=2), 4)


@pytest.mark.parametrize("is_built", [False, True])
def test_the_steps_are_added_changed_and_removed_at_checkpoints(rows, tmp_path, is_built):
    first, second = (ld.source(tmp_path / f"{name}.jsonl") for name in ("first", "second"))
    streams = [
        rows,
        rows.clean("gopher", min_words=60),
        rows.normalize().clean("gopher", min_words=80).exclude(first),
        rows.clean("gopher", min_words=80).exclude(second),
        rows.exclude(second).clean("gopher", min_words=100),
    ]
    seen, state = [], None
    for stream in streams:
        passing = {row["id"] for row in stream}
        built = stream.build(ld.MLM(toy_tokenizer(), max_length=2000), keep=["id"]) if is_built else stream
        loader = built.shuffle(50).batches(5, epochs=1, lanes=2)
        if state:
            with pytest.raises(ld.LazyDataError, match=r"allow=\['filters'\]"):
                loader.load_state_dict(state)
            loader.load_state_dict(state, allow=["filters"])
        found = ids(take(loader, None if stream is streams[-1] else 5))
        assert set(found) <= passing
        seen, state = seen + found, stored(loader.state_dict())
    # Rows that an earlier step had already dropped from an open window do not come back.
    assert len(seen) == len(set(seen)) and set(seen) >= {id for id in passing if id % 5}


def test_cleaning_never_moves_a_row_across_a_holdout(rows, tmp_path):
    take(first := rows.holdout(0.3, key="text")[0].batches(5), 2)
    with pytest.raises(ld.LazyDataError, match=r"after \.holdout"):
        rows.clean("c4").holdout(0.3, key="text")[0].batches(5).load_state_dict(first.state_dict(), allow=["filters"])
    write_jsonl(tmp_path / "marked.jsonl", [{"id": id, "text": f"Home\n{text}"} for id, text in enumerate(TEXTS)])
    sides = []
    for clean in "", "clean: {preset: c4, min_sentences: 0}":
        (tmp_path / "a.yaml").write_text(
            f"sources: {{a: {{path: marked.jsonl}}}}\nholdout: {{fraction: 0.3, key: text}}\n{clean}"
        )
        sides.append([row["id"] for row in ld.load(tmp_path / "a.yaml", held_out=True)])
    assert sides[0] == sides[1] != []


def test_an_edited_test_set_is_refused_with_a_remedy(rows, tmp_path):
    def loader():
        return rows.exclude(ld.source(tmp_path / "first.jsonl")).shuffle(50).batches(5, epochs=1, lanes=1)

    take(first := loader(), 3)
    state = stored(first.state_dict())
    (tmp_path / "second.jsonl").replace(tmp_path / "first.jsonl")
    with pytest.raises(ld.LazyDataError, match=r"test set.*'repeats'"):
        loader().load_state_dict(state, allow=["filters"])
    with pytest.warns(UserWarning, match="again"):
        loader().load_state_dict(state, allow=["filters", "repeats"])


def test_a_recipe_has_the_steps_for_all_sources_or_for_one(rows, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(
        "sources:\n"
        "  a: {path: rows.jsonl}\n"
        "  b: {path: rows.jsonl, clean: c4, normalize: null, exclude: [{path: second.jsonl, words: 10}]}\n"
        "normalize: NFKC\n"
        "clean: {preset: gopher, language: en, min_words: 70, max_hashes: null, stop_words: [the, to, 'and']}\n"
        "exclude: first.jsonl\n"
    )
    first, second = (ld.source(tmp_path / f"{name}.jsonl") for name in ("first", "second"))
    own = {"min_words": 70, "max_hashes": None, "stop_words": ["the", "to", "and"]}
    a, b = rows.normalize("NFKC").clean("gopher", **own), rows.clean("c4")
    stream = ld.mix({"a": a.exclude(first), "b": b.exclude(first).exclude(second, words=10)})
    wanted = take(stream.batches(8, epochs=1))
    assert take(loader := ld.load(recipe).batches(8, epochs=1)) == wanted
    assert loader.state_dict()["recipe"] == stream.batches(8, epochs=1).state_dict()["recipe"]
    with in_process(recipe, lanes=1, epochs=1) as address, ld.connect(address, 8) as peer:
        assert ids(peer) == ids(wanted)
    recipe.write_text("sources: {a: {path: rows.jsonl}}\nclean: {preset: gopher, min_word: 3}")
    with pytest.raises(ld.LazyDataError, match="did you mean min_words"):
        ld.load(recipe)


def test_inspect_shows_what_each_rule_drops(rows, tmp_path):
    found = ld.inspect(rows.clean("gopher", min_words=80).exclude(ld.source(tmp_path / "first.jsonl")))
    clean, exclude = found.report.cleaning
    rule, lengths = next(rule for rule in clean.rules if rule.name == "min_words"), [len(t.split()) for t in TEXTS]
    assert rule.failing == sum(length < 80 for length in lengths) == sum(rule.histogram[:10])
    assert rule.histogram[9] == sum(72 <= length < 80 for length in lengths) and sum(rule.histogram) == 400
    assert rule.examples[0].value == max(length for length in lengths if length < 80)
    assert (
        exclude.sampled_rows == clean.kept_rows
        and exclude.kept_rows == rows.clean("gopher", min_words=80).exclude(ld.source(tmp_path / "first.jsonl")).count()
    )
    assert json.dumps(exclude.rules[0].examples[0].text[:40])[1:-1] in (tmp_path / "rows.jsonl").read_text()
    assert all("min_words" in shown and "rows.jsonl" in shown for shown in (repr(found), html_page(found.report, "a")))
    emptied = ld.inspect(rows.clean("gopher", min_words=9000))
    assert "keeps none" in emptied.warnings[0] and "min_words" in repr(emptied)
