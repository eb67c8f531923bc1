"""Fill in the middle, and the random keys that a user's functions may ask for."""

import random
from collections import Counter
from itertools import combinations_with_replacement

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_jsonl, write_rows
from toy import SPECIALS, toy_documents, toy_tokenizer

EOS, BOS = 5, 2
MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TOKENIZER = toy_tokenizer("bpe")
TOKENIZER.add_tokens(MARKERS, special_tokens=True)
PREFIX, SUFFIX, MIDDLE = TOKENIZER.convert_tokens_to_ids(MARKERS)


def encoded(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def documents_of(rows, epochs=1, **options):
    loader = rows.build(ld.Causal(TOKENIZER, max_length=100, **options)).batches(50, epochs=epochs)
    found = [[]]
    for label in (label for batch in take(loader) for row in batch["labels"] for label in row if label != -100):
        found.append([]) if label == EOS else found[-1].append(label)
    assert not found.pop()
    return found


def parts_of(document):
    """The prefix, middle and suffix as text. Each must have the ids that it has alone."""
    if document[0] != PREFIX:
        return TOKENIZER.decode(document), "", ""
    suffix, middle = document.index(SUFFIX), document.index(MIDDLE)
    parts = document[1:suffix], document[middle + 1 :], document[suffix + 1 : middle]
    texts = tuple(map(TOKENIZER.decode, parts))
    assert tuple(map(encoded, texts)) == parts
    return texts


def test_the_share_of_documents_is_rearranged_anew_in_each_epoch(tmp_path):
    texts = [text[:80] for text in toy_documents(400)]
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in [*texts, "", None]]))
    found = documents_of(rows, epochs=2, fim=0.3)
    assert ["".join(parts_of(document)) for document in found] == texts * 2
    assert all(
        document == encoded(text) for document, text in zip(found, texts, strict=False) if PREFIX not in document
    )
    first, second = ({n for n in range(400) if found[start + n][0] == PREFIX} for start in (0, 400))
    assert 90 < len(first) < 150 and 90 < len(second) < 150 and 15 < len(first & second) < 60


def test_cuts_fall_evenly_between_characters(tmp_path):
    text = "aক😀"
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"text": text}] * 3200))
    counts = Counter(parts_of(list(document)) for document in map(tuple, documents_of(rows, fim=1)))
    for low, high in combinations_with_replacement(range(4), 2):
        assert counts.pop((text[:low], text[low:high], text[high:])) == pytest.approx(400 - 200 * (low == high), abs=60)
    assert not counts


def test_stored_ids_and_spelled_ends_give_the_same_as_plain_text(tmp_path):
    texts = toy_documents(40)
    columns = {"text": texts, "spelled": [f"[CLS]{text}</s>" for text in texts]}
    pq.write_table(pa.table(columns | {"ids": [[BOS, *encoded(text), EOS] for text in texts]}), tmp_path / "a.parquet")
    tokenizer = toy_tokenizer("bpe")
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.bos_token = "[CLS]"
    plain, spelled, of_ids = (
        take(ld.source(tmp_path).build(ld.Causal(tokenizer, text=name, bos=True, fim=0.5)).batches(4, epochs=1))
        for name in ("text", "spelled", "ids")
    )
    assert plain == spelled == of_ids and PREFIX in plain[0]["input_ids"][0] + plain[0]["input_ids"][1]


@pytest.mark.parametrize("kind", ["unigram", "llama"])
def test_no_space_is_gained_or_lost_at_a_cut(tmp_path, kind):
    tokenizer, text = toy_tokenizer("unigram"), "ka keki(ko): mu"
    if kind == "llama":
        pieces = {piece: id for id, piece in enumerate(dict.fromkeys([*SPECIALS.values(), "▁", "\n", *text]))}
        backend = Tokenizer(models.BPE(pieces, [], unk_token="[UNK]"))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
        tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIALS), "ka keki(ko):\n    mu "
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"text": text}] * 200))
    task = ld.Causal(tokenizer, max_length=9000, fim=1, fim_tokens=["[CLS]", "[SEP]", "[MASK]"])
    [item] = rows.build(task)
    labels = [label for label in item["labels"] if label >= 0]
    for _ in range(200):
        suffix, middle, end = map(labels.index, (3, 4, EOS))
        assert tokenizer.decode(labels[1:suffix] + labels[middle + 1 : end] + labels[suffix + 1 : middle]) == text
        del labels[: end + 1]


def test_each_piece_of_running_text_becomes_a_document(tmp_path):
    text = "\n".join(toy_documents(150))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    found = documents_of(ld.source(tmp_path), fim=1)
    assert len(found) > 3 and "".join("".join(parts_of(document)) for document in found) == text


@pytest.mark.parametrize("packing", ["cut", "best_fit"])
def test_a_resume_is_exact(tmp_path, packing):
    rows = ld.source(write_rows(tmp_path, [20], documents=True))
    stream = rows.build(ld.Causal(TOKENIZER, max_length=200, fim=0.5, shift=True, packing=packing)).shuffle(10)
    assert_resumes_everywhere(lambda: stream.batches(4, lanes=2), 16, every=3)


def test_markers_are_found_named_or_asked_for(tmp_path):
    with pytest.raises(ld.LazyDataError, match="fim_tokens="):
        ld.Causal(toy_tokenizer(), fim=0.5)
    with pytest.raises(ld.LazyDataError, match="from 0 to 1"):
        ld.Causal(TOKENIZER, fim=50)
    toy_tokenizer("bpe").save_pretrained(tmp_path / "tokenizer")
    write_rows(tmp_path / "rows", [3], documents=True)
    task = "{name: causal, tokenizer: ./tokenizer, fim: 1, shift: true, fim_tokens: ['[MASK]', 3, '[CLS]']}"
    (tmp_path / "recipe.yaml").write_text(f"sources: {{a: {{path: rows}}}}\ntask: {task}")
    [item] = ld.load(tmp_path / "recipe.yaml").head(1)
    assert [token for token in item["input_ids"] if token < 6][:4] == [4, 3, 2, EOS]
    assert item["labels"][:99] == item["input_ids"][1:100]


def test_a_function_gets_the_same_keys_in_each_of_its_forms(tmp_path):
    rows = ld.source(write_rows(tmp_path, [300]))
    streams = [
        rows.map(lambda row, key: {"key": key}, with_key=True),
        rows.map(lambda batch, keys: {"key": keys}, batched=True, with_key=True),
        rows.map(lambda batch, keys: {"key": keys}, batched="arrow", with_key=True),
    ]
    first, *others = ([key for b in take(stream.batches(64, epochs=2)) for key in b["key"]] for stream in streams)
    assert others == [first, first] and len(set(first)) == 600 and min(first) >= 0
    assert_resumes_everywhere(lambda: streams[0].shuffle(20).batches(50), 8)


def test_random_filters_are_independent_even_if_a_change_adds_them(tmp_path):
    def coin(row, key):
        return random.Random(key).random() < 0.5

    rows = ld.source(write_rows(tmp_path, [4000], group=500))
    begun = rows.batches(8, epochs=1)
    take(begun, 1)
    thrice = rows.filter(coin, with_key=True).filter(coin, with_key=True).filter(coin, with_key=True)
    changed = thrice.batches(8, epochs=1)
    changed.load_state_dict(stored(begun.state_dict()), allow=["filters"])
    assert 420 < len(ids(changed)) < 580 and 420 < thrice.count() < 580
