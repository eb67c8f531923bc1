import gzip
import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch

import lazydata as ld
from lazydata.compat.ernie_health import DataCollatorForErnieHealth, MedicalCorpus, create_dataloader
from lazydata.export import export_tokens
from lazydata.tasks.mlm import MLM
from toy import toy_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return toy_tokenizer()


def write_store(folder, name, rows):
    """As the original `preprocess.py` does."""
    np.save(folder / f"{name}_ids.npy", np.array([id for row in rows for id in row], np.uint16))
    np.savez(folder / f"{name}_idx.npz", lens=np.array([len(row) for row in rows], np.int32))


def test_items_follow_file_names_with_suffixes_resolved_and_wordpieces_intact(tokenizer, tmp_path):
    size, ids = len(tokenizer), tokenizer.convert_tokens_to_ids(["中", "文", "字", "ba", "##da"])
    write_store(tmp_path, "b", [[9], [10, 11]])
    write_store(tmp_path, "ab", [])
    write_store(tmp_path, "a", [[ids[0], size + ord("文") - 0x4E00, *ids[2:]]])
    corpus = pickle.loads(pickle.dumps(MedicalCorpus(tmp_path, tokenizer)))
    assert [item[0] for item in corpus] == [ids, [9], [10, 11]]
    assert (corpus[0][1].tolist(), corpus[0][1].dtype) == ([0, 1, 0, 0, 1], np.int64)
    assert (corpus[-1][0], corpus[-3][0], len(corpus), len(tokenizer)) == ([10, 11], ids, 3, size)
    with pytest.raises(IndexError):
        corpus[-4]


def test_missing_and_foreign_ids_are_refused(tokenizer, tmp_path):
    with pytest.raises(ValueError, match="holds no"):
        MedicalCorpus(tmp_path, tokenizer)
    write_store(tmp_path, "a", [[9], [60_000]])
    with pytest.raises(ld.LazyDataError, match=r"row 1 of .*a_ids\.npy.* 60000"):
        MedicalCorpus(tmp_path, tokenizer)[1]
    (tmp_path / "a_ids.npy").unlink()
    with pytest.raises(ValueError, match=r"a_ids\.npy"):
        MedicalCorpus(tmp_path, tokenizer)


def test_rows_keep_whole_words_and_always_have_something_to_predict(tokenizer):
    items = [([], []), ([10, 11, 12, 13, 14], [0, 1, 0, 1, 1]), ([1, 20], [0, 0]), ([30] * 6, [0] + [1] * 5), ([], [])]
    expected = [
        [2, 3, 0, 0, 0, 0],
        [2, 10, 11, 3, 0, 0],
        [2, 1, 20, 3, 0, 0],
        [2, 30, 30, 30, 30, 3],
        [2, 3, 0, 0, 0, 0],
    ]
    collator = DataCollatorForErnieHealth(tokenizer, 0.01, 6)
    masked, raw, labels = collator(items)
    assert masked.dtype == raw.dtype == labels.dtype == torch.int64
    assert raw.tolist() == expected * 2
    assert torch.equal(labels, torch.where(raw > 5, raw, -100))
    assert collator(items[:1])[1].tolist() == expected[:1] * 2


def test_views_mask_whole_words_independently_and_follow_the_seed_of_torch(tokenizer):
    items = [(list(range(10, 110)), np.arange(100) % 2)] * 200
    collator = DataCollatorForErnieHealth(tokenizer, 0.15, 102, return_dict=True)
    torch.manual_seed(0)
    batch, following = collator(items), collator(items)
    assert list(batch) == ["input_ids", "raw_input_ids", "generator_labels"]
    chosen = batch["generator_labels"] != -100
    assert torch.equal(chosen[:, 1:-1:2], chosen[:, 2:-1:2])
    assert chosen[:, 1:-1].float().mean() == pytest.approx(0.15, abs=0.01)
    assert chosen[200:][chosen[:200]].float().mean() == pytest.approx(0.15, abs=0.04)
    shown = batch["input_ids"][chosen]
    assert (shown == 4).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == batch["raw_input_ids"][chosen]).float().mean() == pytest.approx(0.1, abs=0.02)
    assert ((shown == 4) | (shown > 5)).all()
    assert not torch.equal(following["input_ids"], batch["input_ids"])
    torch.manual_seed(0)
    assert torch.equal(collator(items)["input_ids"], batch["input_ids"])


@pytest.mark.parametrize("items", [[], [([7, 8], [0])], [([70_000], [0])], [([-1], [0])]])
def test_the_collator_refuses_what_no_corpus_gives(tokenizer, items):
    with pytest.raises(ld.LazyDataError):
        DataCollatorForErnieHealth(tokenizer, 0.15, 8)(items)


def test_only_training_shuffles_and_only_gpu_training_shards(monkeypatch):
    def epoch(loader):
        return torch.cat(list(loader)).tolist()

    items = list(range(40))
    assert epoch(create_dataloader(items, "eval", 8)) == items
    shuffled = epoch(create_dataloader(items, batch_size=8))
    assert shuffled != items == sorted(shuffled)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    loaders = []
    for rank in range(2):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        loaders.append(create_dataloader(items, batch_size=8))
    first, second = ([*epoch(loaders[0]), *epoch(loaders[1])] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == items == sorted(epoch(create_dataloader(items, use_gpu=False)))


def test_medical_text_goes_through_a_store_into_electra(data, pretrained, tmp_path):
    from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

    jieba = pytest.importorskip("jieba")
    tokenizer = pretrained("google-bert/bert-base-chinese")
    with gzip.open(data / "zh" / "medical.jsonl.gz", "rt", encoding="utf-8") as file:
        lines = list(islice(file, 64))
    (tmp_path / "text.jsonl").write_text("".join(lines), encoding="utf-8")
    rows, folder = ld.source(tmp_path / "text.jsonl"), tmp_path / "store"
    export_tokens(rows, tokenizer, folder, words="jieba")

    corpus, texts = MedicalCorpus(folder, tokenizer), [json.loads(line)["text"] for line in lines]
    assert [ids for ids, _ in corpus] == tokenizer(texts, add_special_tokens=False)["input_ids"]
    reference = jieba.Tokenizer()
    reference.tmp_dir = tmp_path
    ids, is_suffix = corpus[0]
    words = np.split(tokenizer.convert_ids_to_tokens(ids), np.flatnonzero(is_suffix == 0)[1:])
    assert ["".join(word) for word in words] == [word for word in reference.cut(texts[0]) if word.strip()]

    from_text = rows.build(MLM(tokenizer, words="jieba")).batches(1, steps=1)
    from_store = ld.source(folder).build(MLM(tokenizer, text="input_ids")).batches(1, steps=1)
    for [batch] in (from_text, from_store):
        chosen = (batch["labels"][0, 1 : len(ids) + 1] != -100).numpy()
        assert chosen.any()
        assert not np.diff(chosen)[is_suffix[1:] == 1].any()

    collator = DataCollatorForErnieHealth(tokenizer, 0.15, 32, return_dict=True)
    batch = next(iter(create_dataloader(corpus, batch_size=2, data_collator=collator)))
    assert {tensor.shape for tensor in batch.values()} == {(4, 32)}
    sizes = {"embedding_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = ElectraConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    raw, labels = batch["raw_input_ids"], batch["generator_labels"]
    generated = ElectraForMaskedLM(config)(batch["input_ids"], raw != 0, labels=labels)
    guessed = torch.where(labels == -100, raw, generated.logits.argmax(-1))
    loss = generated.loss + ElectraForPreTraining(config)(guessed, raw != 0, labels=guessed != raw).loss
    loss.backward()
    assert loss.item() == pytest.approx(np.log(len(tokenizer)) + np.log(2), abs=0.3)
