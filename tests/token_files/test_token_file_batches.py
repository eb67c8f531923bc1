"""Token files through tasks, mixes, lanes and resumes."""

import json
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import lazydata as ld
from lazydata.order import in_memory
from lazydata.text.chinese import SUFFIX_CHARACTERS
from reading import write
from token_writers import (
    EOS,
    flat,
    random_documents,
    write_datatrove,
    write_llm_c,
    write_megatron,
    write_megatron_index,
    write_raw,
)
from toy import chat_tokenizer, sentinel_tokenizer, toy_documents, toy_tokenizer

DOCUMENTS = random_documents(200)
BOS = 2


@pytest.fixture(scope="module")
def tokenizer():
    return toy_tokenizer("bpe")


@pytest.fixture
def read_by_blocks(monkeypatch):
    """Has small files shuffled as large ones are."""
    monkeypatch.setattr(in_memory, "_load", lambda *_: None)


def sequences(stream, lanes=1, **options):
    """Return the ids of each sequence of one epoch, without its padding."""
    batches = stream.batches(4, epochs=1, lanes=lanes, **options)
    pairs = (pair for batch in batches for pair in zip(batch["input_ids"], batch["labels"], strict=True))
    return [ids[: int((labels != -100).nonzero().max()) + 1].tolist() for ids, labels in pairs]


def split_after_eos(ids):
    return [part.tolist() for part in np.split(ids, np.flatnonzero(np.array(ids) == EOS) + 1)[:-1]]


@pytest.mark.parametrize("write_tokens", [write_megatron, write_datatrove, write_llm_c])
def test_causal_needs_no_option_and_doubles_no_eos(tmp_path, tokenizer, write_tokens):
    rows = ld.source(write_tokens(tmp_path, DOCUMENTS))
    for options in {}, {"text": "input_ids"}:
        assert flat(sequences(rows.build(ld.Causal(tokenizer, max_length=64, **options)))) == flat(DOCUMENTS)


def test_only_an_indexed_document_gets_the_marks_that_it_lacks(tmp_path):
    task = ld.Causal(chat_tokenizer(), eos=EOS, max_length=512)
    stored = random_documents(3, longest=200_000, end=())
    framed = [[BOS, *document, EOS] for document in stored]
    assert flat(sequences(ld.source(write_megatron(tmp_path, stored)).build(task))) == flat(framed)
    running = ld.source(write_raw(tmp_path / "train.bin", stored), dtype="uint16")
    assert flat(sequences(running.build(task))) == flat(stored)
    stepped = running.map(lambda row: {"ids": row["input_ids"]}).rename_columns({"ids": "text"})
    assert flat(sequences(stepped.build(task))) == flat(stored)
    assert Counter(flat(sequences(running.build(task).shuffle(100), lanes=8))) == Counter(flat(stored))


@pytest.mark.parametrize("mark", ["eos", "bos"])
def test_documents_without_an_index_stay_whole_and_apart(tmp_path, read_by_blocks, mark):
    stored = random_documents(1500, end=(EOS,) * (mark == "eos"))
    stored = [[BOS] * (mark == "bos") + document for document in stored]
    task = ld.Causal(chat_tokenizer(), eos=EOS, max_length=512, isolate=True, packing="best_fit")
    found = []
    for batch in ld.source(write_llm_c(tmp_path, stored)).build(task).shuffle(100).batches(8, epochs=1, lanes=3):
        ids, positions = batch["input_ids"].flatten().numpy(), batch["position_ids"].flatten().numpy()
        parts = np.split(ids, np.flatnonzero(positions == 0)[1:])
        found += [part.tolist() for part in parts if part[0] != task.layout.pad_id]
    assert sorted(found) == sorted(stored)


def test_spans_keeps_the_stored_eos(tmp_path):
    task = ld.Spans(sentinel_tokenizer(), max_input=64, document_eos=True)
    (folder := tmp_path / "indexed").mkdir()
    stored = [[token % 100 + 6 for token in document[:-1]] + [EOS] for document in DOCUMENTS]

    def eos_count(path):
        items = ld.source(path).build(task).head(40)
        return sum(item[key].count(EOS) for item in items for key in ("input_ids", "labels"))

    assert eos_count(write_llm_c(tmp_path, stored)) == eos_count(write_megatron(folder, stored)) > 2 * 40


@pytest.mark.parametrize(
    "wrong", [0, SUFFIX_CHARACTERS.index(ord("中")), -(10**6)]
)  # The second is a token store's suffix id.
def test_an_id_outside_the_vocabulary_is_named_with_its_document(tmp_path, wrong):
    tokenizer = toy_tokenizer("wordpiece")
    wrong = len(tokenizer) + wrong
    path = write_megatron(tmp_path, [[6, 7], [8, wrong]], "int32")
    write(tmp_path / "a.jsonl", [{"text": "ba"}] * 9)
    for rows in ld.source(path), ld.mix({"text": ld.source(tmp_path / "a.jsonl"), "ids": ld.source(path)}):
        with pytest.raises(ld.LazyDataError, match=f"a.bin, document 1: .* id {wrong}, but the vocabulary"):
            sequences(rows.build(ld.Causal(tokenizer)))


def mixed(folder, tokenizer, by, **options):
    """Return a mix of raw text and three kinds of token file, and all their documents."""
    texts, stored = toy_documents(60), [random_documents(500, seed=seed) for seed in range(3)]
    if not (folder / "a.jsonl").exists():
        write(folder / "a.jsonl", [{"text": text} for text in texts])
        write_megatron(folder, stored[0], "int32")
        write_datatrove(folder, stored[1])
        write_llm_c(folder, stored[2], name="b")
    left_out = options.pop("without", None)
    sources = {name: ld.source(folder / name) for name in ("a.jsonl", "a.bin", "a.ds", "b.bin") if name != left_out}
    task = ld.Causal(tokenizer, max_length=128)
    if by == "rows":
        stream = ld.mix(sources, **options).build(task)
    else:
        stream = ld.mix({name: rows.build(task) for name, rows in sources.items()}, by="tokens", **options)
    return stream, [[*tokenizer.encode(text, add_special_tokens=False), EOS] for text in texts] + flat(stored)


def test_rows_of_text_and_of_ids_mix_before_the_task(tmp_path, tokenizer):
    stream, documents = mixed(tmp_path, tokenizer, "rows")
    assert sorted(split_after_eos(flat(sequences(stream)))) == sorted(documents)


def test_a_map_over_text_and_ids_cannot_lose_the_ids(tmp_path, tokenizer):
    text, ids = write(tmp_path / "a.jsonl", [{"text": "ba"}] * 9), write_megatron(tmp_path, DOCUMENTS)
    rows = ld.mix({"text": ld.source(text), "ids": ld.source(ids)}).map(lambda row: {"seen": True})
    with pytest.raises(ld.LazyDataError, match="has stored ids, but nothing in column 'text'"):
        sequences(rows.build(ld.Causal(tokenizer)))


@pytest.mark.parametrize("by", ["rows", "tokens"])
@pytest.mark.parametrize("lanes", [1, 5])
def test_a_shuffled_mix_gives_each_token_once_and_resumes_exactly(tmp_path, tokenizer, read_by_blocks, by, lanes):
    stream, documents = mixed(tmp_path, tokenizer, by)
    stream = stream.shuffle(100)
    assert Counter(flat(sequences(stream, lanes))) == Counter(flat(documents))
    loader, resumed = (stream.batches(16, lanes=lanes) for _ in range(2))
    batches = iter(loader)
    list(islice(batches, 37))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    for ours, theirs in islice(zip(batches, resumed, strict=False), 20):
        assert ours["input_ids"].equal(theirs["input_ids"])


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_a_run_may_lose_a_source_without_an_index(tmp_path, tokenizer, by):
    loader = mixed(tmp_path, tokenizer, by)[0].shuffle(100).batches(4, lanes=2)
    list(islice(loader, 9))
    changed = mixed(tmp_path, tokenizer, by, without="b.bin")[0].shuffle(100).batches(4, lanes=2)
    changed.load_state_dict(json.loads(json.dumps(loader.state_dict())), allow=["sources", "weights"])
    assert len(list(islice(changed, 9))) == 9


def test_a_resume_is_refused_once_the_index_is_gone(tmp_path, tokenizer):
    def loader():
        return ld.source(tmp_path / "a.bin", dtype="uint16").build(ld.Causal(tokenizer, max_length=64)).batches(2)

    write_megatron(tmp_path, DOCUMENTS)
    next(iter(first := loader()))
    (tmp_path / "a.idx").unlink()
    with pytest.raises(ld.LazyDataError, match="companions"):
        (second := loader()).load_state_dict(first.state_dict())
        next(iter(second))


def test_a_recipe_takes_the_options(tmp_path, tokenizer):
    write_raw(tmp_path / "train.bin", DOCUMENTS)
    tokenizer.save_pretrained(tmp_path / "toy")
    (tmp_path / "recipe.yaml").write_text(
        "sources: {web: {path: train.bin, dtype: uint16, eos_id: 5, ignore_loss_mask: false}}\n"
        "task: {name: causal, tokenizer: toy, max_length: 64}\n"
    )
    assert flat(sequences(ld.load(tmp_path / "recipe.yaml"))) == flat(DOCUMENTS)


@pytest.mark.parametrize("has_index", [False, True])
def test_a_terabyte_is_not_read_or_held(tmp_path, tokenizer, has_index):
    with open(tmp_path / "a.bin", "wb") as file:
        try:
            file.truncate(1 << 40)
        except OSError:
            pytest.skip("this file system has no sparse files")
    if has_index:
        write_megatron_index(tmp_path / "a.idx", np.full(1 << 21, 1 << 18), np.arange((1 << 21) + 1))
    stream = ld.source(tmp_path / "a.bin", dtype="uint16").build(ld.Causal(tokenizer)).shuffle(1000)
    tracemalloc.start()
    try:
        assert next(iter(stream.batches(8, lanes=1)))["input_ids"].shape == (8, 1024)
        assert tracemalloc.get_traced_memory()[1] < 300 << 20
    finally:
        tracemalloc.stop()
        (tmp_path / "a.bin").unlink()
