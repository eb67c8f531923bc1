import json
import os
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lazydata as ld
from corpus import assert_resumes_everywhere, write_rows
from lazydata.base.errors import RowError
from lazydata.tasks.causal import Causal
from lazydata.tasks.layout import Layout
from lazydata.tasks.mlm import MLM, cut_at_words
from toy import KINDS, toy_documents, toy_tokenizer

SPECIAL_IDS = range(6)


@pytest.fixture(scope="module")
def tokenizer():
    return toy_tokenizer()


def build(task, values, counts=None):
    rows = pa.record_batch({"text": pa.array(values)})
    return task.build(rows, np.zeros(len(values), np.uint64), Counter() if counts is None else counts)


def collate(task, instances):
    return task.layout.collate(instances, np.arange(len(instances), dtype=np.uint64))


def masked_together(task, value):
    """The lengths of the runs of tokens that 300 maskings of one short document never told apart."""
    chosen = collate(task, build(task, [value] * 300)[0])["labels"][:, 1:-1] != -100
    return np.diff([0, *np.flatnonzero((chosen[:, 1:] != chosen[:, :-1]).any(axis=0)) + 1, chosen.shape[1]]).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_documents_are_cut_and_masked_at_words_with_nothing_lost(kind):
    tokenizer = toy_tokenizer(kind)
    texts = [" ".join(text.replace(".", "").replace("?", "").replace("।", "").split()) for text in toy_documents(30)]
    task = MLM(tokenizer, max_length=48)
    instances, parents = build(task, texts)
    batch = collate(task, instances)
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    for row, text in enumerate(texts):
        own = parents == row
        inside = batch["attention_mask"][own].astype(bool)
        originals = np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])[own]
        inside &= (originals != tokenizer.cls_token_id) & (originals != tokenizer.sep_token_id)
        expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert originals[inside].tolist() == expected["input_ids"]
        words = np.array([text.count(" ", 0, end) for _, end in expected["offset_mapping"]])
        same_word = np.diff(words) == 0
        assert not np.diff(np.nonzero(inside)[0])[same_word].any()
        assert not np.diff(batch["labels"][own][inside] != -100)[same_word].any()
    chosen = batch["labels"] != -100
    assert chosen.sum() / (batch["attention_mask"].sum() - 2 * len(instances)) == pytest.approx(0.15, abs=0.02)
    assert not np.isin(batch["labels"], SPECIAL_IDS).any()
    assert not np.isin(batch["input_ids"][chosen], [0, 1, 2, 3, 5]).any()


def test_cuts_cover_every_text_and_split_only_words_that_cannot_fit():
    rng = np.random.default_rng(0)
    for _ in range(300):
        bounds, room = np.cumsum([0, *rng.integers(0, 30, 4)]), int(rng.integers(1, 9))
        starts = (rng.random(bounds[-1]) < rng.random()).astype(np.uint8)
        spans = cut_at_words(starts, bounds, room)
        assert [place for span in spans for place in range(*span)] == list(range(bounds[-1]))
        assert set(bounds) <= {0, *spans[:, 1]}
        for start, stop in spans:
            assert 0 < stop - start <= room
            assert stop in bounds or starts[stop] or (stop - start == room and not starts[start + 1 : stop].any())


def test_ids_give_the_instances_of_their_text_and_empty_rows_are_counted(tokenizer):
    task, counts, texts = MLM(tokenizer, max_length=32), Counter(), [None, "", *toy_documents(3)]
    ids = [None, *tokenizer(texts[1:], add_special_tokens=False)["input_ids"]]
    instances, parents = build(task, ids, counts)
    assert instances.equals(build(task, texts)[0])
    assert set(parents) == {2, 3, 4}
    assert counts == {"tokens": sum(map(len, ids[1:])), "dropped.null_rows": 1, "dropped.blank_rows": 1}


def test_views_stack_independent_maskings_of_the_same_instances(tokenizer):
    task = MLM(tokenizer, max_length=64, views=3)
    instances, _ = build(task, toy_documents(40))
    batch = {name: array.reshape(3, len(instances), 64) for name, array in collate(task, instances).items()}
    assert (batch["labels"][0] == collate(MLM(tokenizer, max_length=64), instances)["labels"]).all()
    chosen = batch["labels"] != -100
    originals = np.where(chosen, batch["labels"], batch["input_ids"])
    for first, second in [(0, 1), (0, 2), (1, 2)]:
        assert (originals[first] == originals[second]).all()
        assert chosen[second][chosen[first]].mean() == pytest.approx(0.15, abs=0.06)
    assert Layout.from_json(json.loads(json.dumps(task.layout.to_json()))) == task.layout


def test_a_function_decides_chinese_words(tokenizer):
    def task(**options):
        return MLM(tokenizer, padding="longest", **options)

    text = "中文字 bada。中文"
    assert masked_together(task(), text) == [1, 1, 1, 2, 1, 1, 1]
    assert masked_together(task(words=lambda _: ["中", "文字", " ", "bada", "。", "中文"]), text) == [1, 2, 2, 1, 2]
    assert masked_together(task(words=lambda _: iter(["中文字", "中文"])), text) == [3, 2, 1, 2]
    assert masked_together(task(words=str.split, whole_word=False), text) == [1] * 8


@pytest.mark.parametrize(
    ("found", "message"), [(["文", "中"], "not in the text"), (None, "failed"), ("中文", "string")]
)
def test_a_faulty_word_function_is_reported_with_its_row(tokenizer, found, message):
    with pytest.raises(RowError, match=message) as raised:
        build(MLM(tokenizer, words=lambda _: found), [None, "中文"])
    assert raised.value.index == 1


def test_jieba_is_quiet_and_keeps_out_of_the_temporary_folder(tmp_path):
    pytest.importorskip("jieba")
    script = "from lazydata.text.chinese import _jieba_words as cut; assert [*cut('我们喜欢')] == ['我们', '喜欢']"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, env={**os.environ, "TMPDIR": tmp_path})
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_suffix_ids_are_characters_that_continue_a_word(tokenizer):
    plain = tokenizer.convert_tokens_to_ids(list("中文字中"))
    stored = [plain[0], *(len(tokenizer) + ord(character) - 0x4E00 for character in "文字"), plain[3]]
    task = MLM(tokenizer, padding="longest")
    assert build(task, [stored])[0]["input_ids"].to_pylist() == [[2, *plain, 3]]
    assert masked_together(task, stored) == [3, 1]
    assert build(Causal(tokenizer), [stored])[0]["input_ids"].to_pylist() == [[*plain, 5]]
    for wrong in (-1, None, len(tokenizer), len(tokenizer) + 20_902, 2**32 + 7):
        with pytest.raises(RowError, match="tokenizer that made them") as raised:
            build(task, [stored, [7, wrong]])
        assert raised.value.index == 1


@pytest.mark.parametrize(
    "option", [{"views": 0}, {"words": "lac"}, {"max_length": 2}, {"mask": 2}, {"text": 1}, {"padding": "left"}]
)
def test_bad_options_are_named(tokenizer, option):
    with pytest.raises(ld.LazyDataError, match=next(iter(option))):
        MLM(tokenizer, **option)


def test_words_cannot_be_found_in_ids(tokenizer):
    with pytest.raises(ld.LazyDataError, match="needs text"):
        build(MLM(tokenizer, words=str.split), [[7, 8]])


def test_masks_are_new_each_epoch(tokenizer, tmp_path):
    pq.write_table(pa.table({"text": [" ".join(["bada"] * 60)]}), tmp_path / "one.parquet")
    task = pickle.loads(pickle.dumps(MLM(tokenizer, max_length=128)))
    epochs = [batch["labels"] for batch in ld.source(tmp_path / "one.parquet").build(task).batches(1, epochs=3)]
    assert len(torch.cat(epochs).unique(dim=0)) == 3


def test_a_shuffled_stream_with_two_views_resumes(tokenizer, tmp_path):
    rows = ld.source(write_rows(tmp_path, [12, 9], documents=True))
    stream = rows.build(MLM(tokenizer, max_length=32, views=2)).shuffle(16)
    assert_resumes_everywhere(lambda: stream.batches(4, lanes=2), 9, every=3)


def test_a_batch_trains_bert(tokenizer, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **sizes))
    rows = ld.source(write_rows(tmp_path, [8], documents=True))
    [batch] = rows.build(MLM(tokenizer, max_length=32, views=2)).batches(4, steps=1)
    assert batch["input_ids"].shape == (8, 32)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("mask", [0.15, 0])
def test_packed_sequences_hold_the_instances_whole_and_are_full(tmp_path, tokenizer, mask):
    rows = ld.source(write_rows(tmp_path, [1500], group=500, documents=True))
    alone = rows.build(MLM(tokenizer, max_length=2048, mask=0, padding="longest"))
    loader = rows.build(MLM(tokenizer, max_length=2048, mask=mask, pack=True)).shuffle().batches(8, epochs=1)
    found, labelled = Counter(), 0
    for batch in loader:
        labels = batch.get("labels", torch.full_like(batch["input_ids"], -100))
        labelled += int((labels != -100).sum())
        assert not torch.isin(labels, torch.tensor(SPECIAL_IDS)).any()
        ids, is_real = torch.where(labels == -100, batch["input_ids"], labels), batch["attention_mask"].bool()
        starts = (batch["position_ids"][is_real] == 0).nonzero().flatten().tolist()
        found.update(tuple(part.tolist()) for part in ids[is_real].tensor_split(starts[1:]))

    assert found == Counter(tuple(instance["input_ids"]) for instance in alone)
    assert loader.stats()["padding_share"] < 0.01
    assert labelled / loader.stats()["tokens"] == pytest.approx(mask, abs=0.01)


class OwnPairs(ld.Task):
    columns = ("text",)

    def __init__(self, tokenizer):
        self.tokenizer, self.layout = tokenizer, ld.Layout.masked(tokenizer, mask=0.3)

    def build(self, rows, keys, counts):
        ids = [self.tokenizer(text, text[:40])["input_ids"] for text in rows["text"].to_pylist()]
        return pa.record_batch({"input_ids": ids}), np.arange(len(ids))


def test_a_users_task_is_masked_by_whole_words_and_never_at_special_tokens(tmp_path, tokenizer):
    stream = ld.source(write_rows(tmp_path, [200], documents=True)).build(
        pickle.loads(pickle.dumps(OwnPairs(tokenizer)))
    )
    [batch] = stream.batches(200, epochs=1)
    is_chosen = batch["labels"] != -100
    ids = torch.where(is_chosen, batch["labels"], batch["input_ids"])
    continues = torch.tensor(
        [piece.startswith("##") for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    )

    assert [row[: int(length)].tolist() for row, length in zip(ids, batch["attention_mask"].sum(1), strict=True)] == [
        tokenizer(text, text[:40])["input_ids"] for text in toy_documents(200)
    ]
    assert not is_chosen[ids < len(SPECIAL_IDS)].any()
    assert (is_chosen[:, 1:] == is_chosen[:, :-1])[continues[ids[:, 1:]]].all()
    assert is_chosen.sum() / batch["attention_mask"].sum() == pytest.approx(0.3, abs=0.02)
    assert (batch["input_ids"][is_chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
