import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import lazydata as ld
from corpus import write_jsonl
from lazydata.base.errors import LazyDataError
from lazydata.base.rng import draws
from lazydata.tasks.layout import Layout, Padding
from lazydata.tasks.masking import Masking
from lazydata.text.vocabulary import SPECIAL_TOKEN, WORD_START
from toy import toy_tokenizer

MASKING = Masking(rate=0.15, whole_word=True, mask_id=4, vocabulary_size=40, special_ids=(0, 2, 4, 17, 39))


def copies(word_lengths, count):
    """`count` instances of the same words between two special tokens. Every ordinary token is 30."""
    flags = [flag for length in word_lengths for flag in [WORD_START] + [0] * (length - 1)]
    ids = [2] + [30] * len(flags) + [17]
    instance = pa.record_batch({"input_ids": [ids], "token_flags": [[SPECIAL_TOKEN, *flags, SPECIAL_TOKEN]]})
    return instance.take(np.zeros(count, int))


def collate(instances, **masking):
    return Layout(masking=replace(MASKING, **masking)).collate(instances, draws(5, np.arange(len(instances))))


@pytest.mark.parametrize("whole_word", [True, False])
@pytest.mark.parametrize("word_lengths", [[1], [3], [1, 6, 2], [1, 2, 9, 1, 1, 4] * 4])
def test_every_token_is_chosen_at_the_rate_and_no_special_one(word_lengths, whole_word):
    rates = (collate(copies(word_lengths, 40_000), whole_word=whole_word)["labels"] != -100).mean(axis=0)
    assert rates[0] == rates[-1] == 0
    assert np.abs(rates[1:-1] - 0.15).max() < 0.008


@pytest.mark.parametrize("whole_word", [True, False])
def test_words_are_chosen_whole_only_if_asked(whole_word):
    chosen = collate(copies([3] * 20, 50), whole_word=whole_word)["labels"][:, 1:-1].reshape(-1, 3) != -100
    assert chosen.any()
    assert (chosen.any(axis=1) == chosen.all(axis=1)).all() == whole_word


def test_chosen_tokens_are_masked_replaced_or_kept_80_10_10():
    batch = collate(copies([2] * 100, 5000))
    ids, chosen = batch["input_ids"][:, 1:-1], batch["labels"][:, 1:-1] != -100
    assert (ids[~chosen] == 30).all() and (batch["labels"][:, 1:-1][chosen] == 30).all()
    shares = np.bincount(ids[chosen], minlength=40) / chosen.sum()
    expected = np.full(40, 0.1 / 35)
    expected[[0, 2, 17, 39]], expected[4], expected[30] = 0, 0.8, 0.1 + 0.1 / 35
    np.testing.assert_allclose(shares, expected, rtol=0.2)
    np.testing.assert_allclose(shares, expected, atol=0.004)


def test_a_mask_depends_on_the_instances_own_key_alone():
    instances, keys = copies([1, 2] * 30, 8), draws(0, np.arange(8))
    together = Layout(masking=MASKING).collate(instances, keys)
    alone = Layout(masking=MASKING, length=100).collate(instances.slice(5, 1), keys[5:6])
    assert len(np.unique(together["labels"], axis=0)) == 8
    for name in together:
        assert alone[name][0, :92].tolist() == together[name][5].tolist()


def test_other_columns_are_padded_and_widened():
    instances = pa.record_batch(
        {
            "input_ids": pa.array([[5, 6], [7]], pa.list_(pa.uint16())),
            "labels": [[1, 2], [3]],
            "targets": [[1], []],
            "kind": pa.array([1, 0], pa.int8()),
            "score": [0.5, 1.5],
        }
    )
    layout = Layout(pad_id=9, length=3, others=(Padding(column="targets", value=-1, length=2),))
    batch = layout.collate(instances, np.zeros(2, np.uint64))
    assert {name: array.tolist() for name, array in batch.items()} == {
        "input_ids": [[5, 6, 9], [7, 9, 9]],
        "attention_mask": [[1, 1, 0], [1, 0, 0]],
        "labels": [[1, 2, -100], [3, -100, -100]],
        "targets": [[1, -1], [-1, -1]],
        "kind": [1, 0],
        "score": [0.5, 1.5],
    }
    assert [name for name in batch if batch[name].dtype != np.int64] == ["score"]
    assert layout.tokens(instances).tolist() == [2, 1]


def test_a_layout_survives_json():
    for layout in (Layout(), Layout(length=8, masking=MASKING, others=(Padding(column="a", value=1),))):
        copy = Layout.from_json(json.loads(json.dumps(layout.to_json())))
        assert copy == layout and hash(copy) == hash(layout)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[1, 2, 3]]}, "pads to 2"),
        ({"input_ids": [1]}, "not a list"),
        ({"input_ids": [["a"]]}, "not whole numbers"),
        ({"input_ids": [[1, None]]}, "not whole numbers"),
        ({"input_ids": [[1, 2]], "token_flags": [[1]]}, "one flag for each"),
    ],
)
def test_malformed_instances_are_refused(columns, message):
    with pytest.raises(LazyDataError, match=message):
        Layout(length=2).collate(pa.record_batch(columns), np.zeros(1, np.uint64))


@pytest.mark.parametrize("task", [ld.MLM, ld.SOP])
@pytest.mark.parametrize("order", [1, 3])
def test_every_masked_batch_has_a_label(tmp_path, task, order):
    texts = ["Ba. Ko.", "Ma de. Ri.", "😀 😀. 😀"] + ["😀"] * (task is ld.MLM)
    rows = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts] * 50))
    tokenizer = toy_tokenizer()
    for size in 1, 2:
        for batch in rows.build(task(tokenizer, max_length=16)).batches(size, steps=300, order=order):
            labels = batch["labels"][batch["labels"] != -100].tolist()
            assert labels and not {tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id} & {*labels}


def test_short_texts_are_still_masked_at_the_rate(tmp_path):
    rows = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba ko"}] * 9600))
    labels = [batch["labels"] for batch in rows.build(ld.MLM(toy_tokenizer(), max_length=4)).batches(32, epochs=1)]
    assert sum(int((rows != -100).sum()) for rows in labels) / (2 * 9600) == pytest.approx(0.15, abs=0.01)
