import json
import pickle
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.rng import draws
from lazydata.tasks.sop import SOP
from lazydata.tasks.task import Task
from toy import KINDS, toy_documents, toy_tokenizer


def build(task, texts, first=0):
    counts, keys = Counter(), draws(7, np.arange(first, first + len(texts)))
    instances, rows = task.build(pa.record_batch({"text": pa.array(texts, pa.string())}), keys, counts)
    return instances, rows, counts


def segments(task, texts):
    """Each document's segments, put back in order by their labels, and the counts."""
    instances, rows, counts = build(task, texts)
    batch = task.layout.collate(instances, np.zeros(len(rows), np.uint64))
    found = [[] for _ in texts]
    for index, row in enumerate(rows):
        ids, types, added = (batch[key][index] for key in ("input_ids", "token_type_ids", "special_tokens_mask"))
        pair = [ids[(types == side) & (added == 0)].tolist() for side in (0, 1)]
        assert all(pair)
        found[row] += pair[::-1] if batch["sentence_order_label"][index] else pair
    return found, counts


def dropped_tokens(counts):
    return sum(count for name, count in counts.items() if name.endswith("_tokens"))


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_pairs_are_whole_sentences_that_add_up_to_the_document(kind):
    tokenizer, texts = toy_tokenizer(kind), toy_documents(200)
    found, counts = segments(SOP(tokenizer, max_length=96, mask=0), texts)
    stops = set(tokenizer.convert_tokens_to_ids([".", "?", "।"]))
    for text, own in zip(texts, found, strict=True):
        assert [token for segment in own for token in segment] == tokenizer.encode(text, add_special_tokens=False)
        assert all(segment[-1] in stops for segment in own)
    assert counts == {"tokens": sum(len(segment) for own in found for segment in own)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_length", [5, 6, 9, 16, 40])
def test_every_token_of_ragged_text_is_kept_in_order_or_counted(kind, max_length):
    rng, tokenizer = random.Random(max_length), toy_tokenizer(kind)
    pieces = ["কা", "গি ", "ba ", "da", " ", "। ", "।", "?", "\n", "\n\n", '"', "中", "€", "[SEP]", "তু" * 30]
    texts = ["".join(rng.choices(pieces, k=rng.choice([0, 1, 2, 5, 60]))) for _ in range(300)]
    found, counts = segments(SOP(tokenizer, max_length=max_length, mask=0), texts)
    assert sum(len(segment) for own in found for segment in own) + dropped_tokens(counts) == counts["tokens"]
    if kind != "bpe":
        originals = tokenizer(texts, add_special_tokens=False)["input_ids"]
        assert counts["tokens"] == sum(map(len, originals))
        for original, own in zip(originals, found, strict=True):
            rest = iter(original)
            assert all(token in rest for segment in own for token in segment)


def test_an_over_long_sentence_is_cut_at_words():
    tokenizer = toy_tokenizer()
    found, counts = segments(SOP(tokenizer, max_length=32, mask=0), ["badaka lo mire " * 40] * 20)
    assert not dropped_tokens(counts)
    assert not any(tokenizer.convert_ids_to_tokens(segment[0]).startswith("##") for own in found for segment in own)


def test_a_last_lone_sentence_takes_a_partner_from_the_pair_before():
    found, counts = segments(SOP(toy_tokenizer(), max_length=15, mask=0), ["কা গি তু। " * 4] * 20)
    assert [[len(segment) for segment in own] for own in found] == [[4, 4, 4, 4]] * 20
    assert not dropped_tokens(counts)


def test_what_is_left_out_is_counted_by_reason():
    _, rows, counts = build(SOP(toy_tokenizer()), [None, "", " \n", "কা গি।", "কা গি। তু নে"])
    assert rows.tolist() == [4]
    assert counts == {
        "tokens": 8,
        "dropped.null_rows": 1,
        "dropped.blank_rows": 2,
        "dropped.unpaired_tokens": 3,
        "dropped.final_punctuation_tokens": 1,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_instances_do_not_depend_on_chunking_or_pickling(kind):
    task, texts = SOP(toy_tokenizer(kind), max_length=48), [*toy_documents(20), None, "", *toy_documents(20, 1)]
    task.prepare()
    copy = pickle.loads(pickle.dumps(task))
    instances, _, counts = build(task, texts)
    alone = [build(copy, [text], index) for index, text in enumerate(texts)]
    assert pa.concat_batches([part[0] for part in alone]).equals(instances)
    assert sum((part[2] for part in alone), Counter()) == counts
    assert json.loads(json.dumps(task.describe())) == copy.describe()
    assert instances.schema.field("input_ids").type.value_type == pa.uint16()


def test_a_pair_is_framed_as_the_tokenizer_frames_it():
    tokenizer, sentences = toy_tokenizer(), ["কা গিতু।", "নে বা মি।"]
    task = SOP(tokenizer, max_length=16, mask=0)
    batch = task.layout.collate(build(task, [" ".join(sentences)] * 20)[0], np.zeros(20, np.uint64))
    labels = batch.pop("sentence_order_label")
    assert set(labels) == {0, 1}
    options = {"return_token_type_ids": True, "return_special_tokens_mask": True, "padding": "max_length"}
    for index, swapped in enumerate(labels):
        expected = tokenizer(*(sentences[::-1] if swapped else sentences), max_length=16, **options)
        assert {name: array[index].tolist() for name, array in batch.items()} == dict(expected)


def test_a_tokenizer_without_a_template_gets_berts():
    framed, bare = toy_tokenizer(), toy_tokenizer().backend_tokenizer
    bare.post_processor = None
    assert build(SOP(bare), toy_documents(5))[0].equals(build(SOP(framed), toy_documents(5))[0])


def test_options_choose_column_splitter_and_padding():
    task = SOP(toy_tokenizer(), text="body", sentences=lambda text: text.split(" "), padding="longest")
    task.prepare()
    keys = np.zeros(1, np.uint64)
    instances, _ = task.build(pa.record_batch({"body": ["ba da"]}), keys, Counter())
    assert task.layout.collate(instances, keys)["input_ids"].shape == (1, 5)
    assert (task.columns, task.describe()["sentences"]) == (("body",), "callable")


def test_a_batch_trains_albert():
    import torch
    from transformers import AlbertConfig, AlbertForPreTraining

    tokenizer = toy_tokenizer("unigram")
    task = SOP(tokenizer, max_length=64)
    instances = build(task, toy_documents(4))[0]
    batch = task.layout.collate(instances, draws(0, np.arange(len(instances))))
    sizes = {"embedding_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = AlbertForPreTraining(AlbertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    loss = model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss
    loss.backward()
    assert loss.item() == pytest.approx(np.log(len(tokenizer)) + np.log(2), abs=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 4},
        {"mask": 15},
        {"mask": float("nan")},
        {"mask": "0.15"},
        {"whole_word": "no"},
        {"sentences": "nltk"},
        {"padding": True},
        {"text": None},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(LazyDataError, match=f"{next(iter(options))}="):
        SOP(toy_tokenizer(), **options)


def test_masking_needs_a_mask_token():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    with pytest.raises(LazyDataError, match="no mask token"):
        SOP(tokenizer)
    assert SOP(tokenizer, mask=0).layout.masking is None


def test_bad_rows_are_refused():
    with pytest.raises(LazyDataError, match="'text' holds int64"):
        SOP(toy_tokenizer()).build(pa.record_batch({"text": [1]}), np.zeros(1, np.uint64), Counter())
    with pytest.raises(RowError) as caught:
        build(SOP(toy_tokenizer(), sentences=lambda text: ["ba"]), ["ba", "da"])
    assert caught.value.index == 1


def test_a_task_needs_only_columns_and_build():
    class Bytes(Task):
        columns = ("text",)

        def __init__(self, limit):
            self.limit = limit

        def build(self, rows, keys, counts):
            ids = [list(text.encode())[: self.limit] for text in rows["text"].to_pylist()]
            return pa.record_batch({"input_ids": ids}), np.arange(len(ids))

    task = Bytes(2)
    task.prepare()
    batch = task.layout.collate(build(task, ["abc", "d"])[0], np.zeros(2, np.uint64))
    assert batch["input_ids"].tolist() == [[97, 98], [100, 0]]
    assert task.describe() == {"task": "Bytes", "limit": 2}
