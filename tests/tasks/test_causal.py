from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lazydata as ld
from corpus import take, write_rows
from toy import toy_documents, toy_tokenizer

EOS = 5


def real(batches, key):
    return [
        value
        for batch in batches
        for values, labels in zip(batch[key], batch["labels"], strict=True)
        for value, label in zip(values, labels, strict=True)
        if label != -100
    ]


@pytest.mark.parametrize("length", [2, 37, 2000])
def test_sequences_are_the_documents_end_to_end(tmp_path, length):
    tokenizer, texts = toy_tokenizer("bpe"), [*toy_documents(30), None, "", "ends itself</s>"]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=2)
    loader = ld.source(tmp_path).build(ld.Causal(tokenizer, max_length=length)).batches(7, epochs=1)
    batches, ids, positions = take(loader), [], []
    for text in filter(None, texts):
        for index, id in enumerate([*tokenizer.encode(text.removesuffix("</s>"), add_special_tokens=False), EOS]):
            positions.append(positions[-1] + 1 if index and len(ids) % length else 0)
            ids.append(id)
    assert batches[0].keys() == {"input_ids", "position_ids", "labels"}
    assert real(batches, "input_ids") == real(batches, "labels") == ids
    assert real(batches, "position_ids") == positions
    assert sum(len(batch["labels"]) for batch in batches) == -(-len(ids) // length)
    assert loader.stats()["dropped"] == {"null_rows": 1, "blank_rows": 1}


def test_no_token_is_lost_across_lanes(tmp_path):
    stream = ld.source(write_rows(tmp_path, [50], documents=True)).build(ld.Causal(toy_tokenizer(), max_length=64))
    assert Counter(real(take(stream.shuffle(9).batches(4, epochs=1)), "labels")) == Counter(
        real(take(stream.batches(4, epochs=1)), "labels")
    )


def test_ids_give_the_same_as_their_text_and_are_checked(tmp_path):
    tokenizer, texts = toy_tokenizer(), toy_documents(10)
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    pq.write_table(pa.table({"text": texts, "ids": ids, "bad": [*ids[:9], [10**6]]}), tmp_path / "a.parquet")

    def batches(column):
        return take(ld.source(tmp_path).build(ld.Causal(tokenizer, max_length=32, text=column)).batches(4, epochs=1))

    assert batches("ids") == batches("text")
    with pytest.raises(ld.LazyDataError, match=r"row 9.*1000000"):
        batches("bad")


def test_a_long_run_of_tiny_chunks_keeps_a_shallow_cursor(tmp_path):
    stream = ld.source(write_rows(tmp_path, [1])).build(ld.Causal(toy_tokenizer(), max_length=1001))
    loader, resumed = stream.batches(1), stream.batches(1)
    take(loader, 5)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, 1) == take(loader, 1)


def test_a_batch_trains_gpt2(tmp_path):
    tokenizer = toy_tokenizer("bpe")
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=16, n_layer=1, n_head=1))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    stream = ld.source(write_rows(tmp_path, [50], documents=True)).build(ld.Causal(tokenizer, max_length=64))
    for batch in stream.batches(4, steps=30):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 1
