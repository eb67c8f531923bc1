import hashlib
import random
import threading
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import DataCollatorForLanguageModeling

import lazydata as ld
from lazydata.compat.sahajbert import WrappedIterableDataset, create_instances_from_document, tokenize_function
from toy import toy_documents, toy_tokenizer

SEQUENCES = {"input_ids", "token_type_ids", "attention_mask", "special_tokens_mask"}


@pytest.fixture(scope="module")
def tokenizer():
    return toy_tokenizer()


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    wiki = {"id": list(range(60)), "title": [f"Page {n}" for n in range(60)], "text": toy_documents(60, seed=1)}
    pq.write_table(pa.table(wiki), folder / "wiki.parquet")
    pq.write_table(pa.table({"id": list(range(90)), "text": toy_documents(90, seed=2)}), folder / "oscar.parquet")
    return {"wiki": str(folder / "wiki.parquet"), "oscar": ld.source(folder / "oscar.parquet")}


@pytest.mark.usefixtures("bnlp")
def test_tokenize_function_gives_the_output_of_the_original(data, pretrained):
    tokenizer = pretrained("google-bert/bert-base-multilingual-cased")
    texts = pq.read_table(min((data / "bn" / "wikipedia").iterdir()))["text"][:50].to_pylist()
    random.seed(0)
    columns = tokenize_function(tokenizer, {"text": ["", " \n", *texts]})
    assert set(columns) == SEQUENCES | {"sentence_order_label"}
    assert (len(columns["input_ids"]), sum(columns["sentence_order_label"])) == (170, 87)
    assert hashlib.sha256(np.array(columns["input_ids"], "<i4").tobytes()).hexdigest()[:16] == "b089b057e42418b1"


@pytest.mark.usefixtures("bnlp")
def test_instances_are_padded_pairs_and_a_lone_sentence_draws_nothing(tokenizer):
    before = random.getstate()
    assert create_instances_from_document(tokenizer, "কা গা।", 12) == []
    assert random.getstate() == before

    [instance] = create_instances_from_document(tokenizer, "কা গা। তা না।", 12)
    first, second = ["কা গা ।", "তা না ।"][:: -1 if instance["sentence_order_label"] else 1]
    assert tokenizer.decode(instance["input_ids"]) == f"[CLS] {first} [SEP] {second} [SEP] [PAD] [PAD] [PAD]"
    assert instance["token_type_ids"] == [0] * 5 + [1] * 4 + [0] * 3
    assert instance["special_tokens_mask"] == [1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 1]


def test_the_wrapper_repeats_and_leaves_no_thread():
    before = set(threading.enumerate())
    assert list(islice(WrappedIterableDataset([1, 2, 3], verbose=False), 7)) == [1, 2, 3, 1, 2, 3, 1]
    assert set(threading.enumerate()) <= before


class SplitsItself(IterableDataset):
    def __iter__(self):
        return ({"n": n} for n in range(get_worker_info().id, 12, get_worker_info().num_workers))


@pytest.mark.parametrize("kind", ["list", "shards", "one shard", "lazydata", "declared"])
def test_workers_give_each_sample_once_a_pass(kind):
    rows = datasets.Dataset.from_dict({"n": range(12)})
    wrapped = {
        "list": lambda: WrappedIterableDataset(rows.to_list()),
        "shards": lambda: WrappedIterableDataset(rows.to_iterable_dataset(num_shards=4)),
        "one shard": lambda: WrappedIterableDataset(rows.to_iterable_dataset()),
        "lazydata": lambda: WrappedIterableDataset(ld.source(rows).samples(epochs=1, lanes=2)),
        "declared": lambda: WrappedIterableDataset(SplitsItself(), splits_itself=True),
    }[kind]()
    seen = [int(sample["n"]) for sample in islice(DataLoader(wrapped, batch_size=None, num_workers=2), 24)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))


def test_the_wrapper_raises_rather_than_spins():
    with pytest.raises(ld.LazyDataError, match="empty"):
        next(iter(WrappedIterableDataset([])))
    samples = iter(WrappedIterableDataset(iter("ab")))
    assert list(islice(samples, 2)) == ["a", "b"]
    with pytest.raises(ld.LazyDataError, match="cannot start again"):
        next(samples)


def test_the_dataset_has_the_original_columns_and_suits_the_original_collator(tokenizer, corpora):
    with ld.make_lazy_wikioscar_dataset(tokenizer, (0.23, 0.77), 50, 0, 8, **corpora) as dataset:
        sample = next(iter(dataset))
        batch = next(iter(DataLoader(dataset, batch_size=4, collate_fn=DataCollatorForLanguageModeling(tokenizer))))
    assert set(sample) == SEQUENCES | {"sentence_order_label"}
    assert all(len(sample[name]) == 512 for name in SEQUENCES)
    assert torch.equal(sample["special_tokens_mask"].bool(), sample["input_ids"] <= tokenizer.mask_token_id)
    assert tokenizer.mask_token_id not in sample["input_ids"]
    assert batch["labels"].shape == (4, 512)
    assert batch["sentence_order_label"].shape == (4,)


def test_provenance_names_the_row_and_follows_the_weights(tokenizer, corpora):
    with ld.make_lazy_wikioscar_dataset(tokenizer, shuffle_seed=0, orig=True, **corpora) as dataset:
        samples = list(islice(dataset, 1000))
    texts = {f"wiki[Page {n}]": text for n, text in enumerate(toy_documents(60, seed=1))}
    texts |= {f"oscar[{n}]": text for n, text in enumerate(toy_documents(90, seed=2))}
    for sample in samples[:50]:
        ids = Counter(sample["input_ids"][sample["special_tokens_mask"] == 0].tolist())
        assert ids <= Counter(tokenizer(texts[sample["orig"]])["input_ids"])
    assert 170 < sum(sample["orig"].startswith("wiki") for sample in samples) < 290


def test_the_seed_decides_everything_and_none_draws_one(tokenizer, corpora):
    def first(seed):
        with ld.make_lazy_wikioscar_dataset(tokenizer, (1, 1), 50, seed, 8, **corpora) as dataset:
            return [sample["input_ids"].tolist() for sample in islice(dataset, 16)]

    assert first(1) == first(1) != first(2)
    assert first(None) != first(None)


def test_bad_arguments_are_refused(tokenizer, corpora):
    with pytest.raises(ld.LazyDataError, match="two weights"):
        ld.make_lazy_wikioscar_dataset(tokenizer, probs=(1,), **corpora)
    with pytest.raises(ld.LazyDataError, match="shuffle_buffer_size"):
        ld.make_lazy_wikioscar_dataset(tokenizer, shuffle_buffer_size=0, **corpora)
    nameless = ld.source(corpora["wiki"], columns=["text"])
    with pytest.raises(ld.LazyDataError, match="title or id"):
        next(iter(ld.make_lazy_wikioscar_dataset(tokenizer, wiki=nameless, oscar=nameless, orig=True)))
