"""Each token's source. Here a source's texts use only its own letter, so the ids themselves tell."""

import random

import pytest

import lazydata as ld
from corpus import take, write_jsonl
from servers import in_process
from toy import chat_tokenizer, sentinel_tokenizer, toy_tokenizer

TOKENIZER = toy_tokenizer()
LETTERS = {"books": "x", "code": "y", "web": "z"}
NAMES = {TOKENIZER.convert_tokens_to_ids(letter): name for name, letter in LETTERS.items()}


@pytest.fixture
def sources(tmp_path):
    rng = random.Random(0)
    for name, letter in LETTERS.items():
        texts = [" ".join(letter * rng.randint(1, 30)) for _ in range(60)]
        rows = [dict.fromkeys(["text", "inputs", "targets", "prompt", "chosen"], text) for text in texts]
        write_jsonl(tmp_path / f"{name}.jsonl", [row | {"rejected": letter} for row in rows])
    return {name: ld.source(tmp_path / f"{name}.jsonl") for name in LETTERS}


def assert_tells_sources(names, batches):
    """Also returns the number of cells of each source."""
    cells = dict.fromkeys(names, 0)
    for batch in batches:
        for row, sources in zip(batch["input_ids"], batch["source_ids"], strict=True):
            assert [source == -1 for source in sources] == [token == TOKENIZER.pad_token_id for token in row]
            assert all(names[s] == NAMES[token] for token, s in zip(row, sources, strict=True) if token in NAMES)
            for source in filter((-1).__ne__, sources):
                cells[names[source]] += 1
    assert all(cells.values())
    return cells


TASKS = {
    "cut": lambda: ld.Causal(TOKENIZER, max_length=50, shift=True),
    "best fit": lambda: ld.Causal(TOKENIZER, max_length=50, packing="best_fit"),
    "masked": lambda: ld.MLM(TOKENIZER, max_length=50, mask=0),
    "packed masked": lambda: ld.MLM(TOKENIZER, max_length=50, mask=0, pack=True),
    "packed seq2seq": lambda: ld.Seq2Seq(TOKENIZER, max_input=50, max_target=50, pack=True),
}


@pytest.mark.parametrize("shape", ["rows", "built", "nested", "turns"])
@pytest.mark.parametrize("name", TASKS)
def test_each_token_has_its_source_and_stats_agree(sources, name, shape):
    task = TASKS[name]()
    built = {name: rows.build(task) for name, rows in sources.items()}
    stream = {
        "rows": ld.mix(sources).build(task),
        "built": ld.mix(built),
        "nested": ld.mix(
            {"web": built["web"], "rest": ld.mix({key: sources[key] for key in ("books", "code")}).build(task)}
        ),
        "turns": ld.mix(built | {"code": sources["code"].build(ld.Seq2Seq(TOKENIZER))}),
    }[shape].shuffle(16)
    loader = stream.batches(6, epochs=1, lanes=2, source_ids=True)
    batches = take(loader)
    assert [name.removeprefix("rest/") for name in sorted(loader.source_names)] == list(LETTERS)
    names = loader.source_names
    cells = assert_tells_sources([name.removeprefix("rest/") for name in names], batches)
    for report in loader.stats(), loader.progress():
        assert [report["sources"][name]["tokens"] for name in names] == list(cells.values())
    for batch in batches:
        del batch["source_ids"]
    assert batches == take(stream.batches(6, epochs=1, lanes=2))


def test_views_pairs_and_rows_have_them_too(sources):
    mixed = ld.mix(sources)
    [batch] = take(mixed.build(ld.MLM(TOKENIZER, views=2)).batches(6, source_ids=True), 1)
    assert batch["source_ids"][:6] == batch["source_ids"][6:] and len({row[0] for row in batch["source_ids"]}) == 3
    pairs = mixed.remove_columns(["text", "inputs", "targets"]).build(ld.Preference(tokenizer := chat_tokenizer()))
    [batch] = take(pairs.batches(6, source_ids=True), 1)
    for row, mask, cells in zip(batch["input_ids"], batch["attention_mask"], batch["source_ids"], strict=True):
        [source] = (number for number, letter in enumerate("xyz") if letter in tokenizer.decode(row))
        assert cells == [source if is_token else -1 for is_token in mask]
    [batch] = take(mixed.batches(6, source_ids=True), 1)
    assert batch["source_ids"] == ["xyz".index(text[0]) for text in batch["text"]]


def test_corrupted_spans_of_mixed_rows_are_counted_but_not_traced(sources):
    stream = ld.mix(sources).build(ld.Spans(sentinel_tokenizer(), max_input=64))
    with pytest.raises(ld.LazyDataError, match="build each source"):
        stream.batches(2, source_ids=True)
    loader = stream.batches(2, epochs=1)
    assert sum(int(batch["attention_mask"].sum()) for batch in loader) == loader.progress()["tokens"]


def test_a_recipe_gives_them_to_loaders_peers_and_receipts(sources, tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    listed = ", ".join(f"{name}: {{path: {name}.jsonl}}" for name in LETTERS)
    task = "{name: causal, tokenizer: ./tokenizer, max_length: 40, shift: true}"
    (recipe := tmp_path / "recipe.yaml").write_text(f"sources: {{{listed}}}\ntask: {task}\nsource_ids: true")
    local = take(ld.load(recipe).batches(4, lanes=1), 3)
    with in_process(recipe, lanes=1) as address, ld.connect(address, 4) as peer:
        assert peer.source_names == list(LETTERS)
        assert take(peer, 3) == local
        assert take([ld.load(recipe).replay(peer.receipt())]) == local[-1:]
        assert_tells_sources(peer.source_names, local)
    assert "source_ids" not in take(ld.load(recipe).batches(4, source_ids=False), 1)[0]
