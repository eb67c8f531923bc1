"""`shift=True`: each label is the token that follows."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers

import lazydata as ld
from corpus import assert_resumes_everywhere, stored, take, write_jsonl, write_rows
from lazydata.integrations.trainer import Trainer
from toy import chat, chat_tokenizer, tiny_llama, toy_documents, toy_tokenizer

EOS = 5
TOKENIZER = toy_tokenizer("bpe")


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path, [12], group=3, documents=True))


def documents():
    return [[*ids, EOS] for ids in TOKENIZER(toy_documents(12), add_special_tokens=False)["input_ids"]]


def labelled_pairs(batches):
    rows = (pair for batch in batches for pair in zip(batch["input_ids"], batch["labels"], strict=True))
    return [pair for ids, labels in rows for pair in zip(ids, labels, strict=True) if pair[1] != -100]


@pytest.mark.parametrize("length", [2, 37, len(documents()[0]), sum(map(len, documents())), 9000])
def test_every_token_but_the_first_is_the_label_of_the_one_before(rows, length):
    batches = take(rows.build(ld.Causal(TOKENIZER, max_length=length, shift=True)).batches(5, epochs=1))
    ids = [token for document in documents() for token in document]
    assert labelled_pairs(batches) == list(pairwise(ids))
    plain = take(rows.build(ld.Causal(TOKENIZER, max_length=length)).batches(5, epochs=1))
    assert [batch["input_ids"] for batch in batches] == [batch["input_ids"] for batch in plain]


@pytest.mark.parametrize("packing", ["cut", "best_fit"])
@pytest.mark.parametrize("length", [2, 37, len(documents()[0]), 600])
def test_an_isolated_document_predicts_all_of_itself_and_nothing_else(rows, packing, length):
    task = ld.Causal(TOKENIZER, max_length=length, shift=True, isolate=True, packing=packing)
    wanted = [pair for ids in documents() for pair in pairwise(ids)]
    assert sorted(labelled_pairs(take(rows.build(task).batches(5, epochs=1)))) == sorted(wanted)


def test_an_endless_stream_has_a_label_in_every_cell_and_resumes(rows):
    stream = rows.build(ld.Causal(TOKENIZER, max_length=300, shift=True)).shuffle(10)
    assert all(min(map(min, batch["labels"])) >= 0 for batch in take(stream.batches(3, lanes=2), 30))
    assert_resumes_everywhere(lambda: stream.batches(3, lanes=2), 12)


def test_a_run_can_begin_to_shift_at_a_checkpoint(rows):
    def loader(shift):
        return rows.build(ld.Causal(TOKENIZER, max_length=50, shift=shift)).batches(2, epochs=1)

    first, second = loader(False), loader(True)
    take(first, 3)
    second.load_state_dict(stored(first.state_dict()), allow=["task"])
    ids = [token for document in documents() for token in document][300:]
    assert labelled_pairs(take(second)) == list(pairwise(ids))


@pytest.mark.parametrize("isolate", [False, True])
def test_the_rest_of_a_shuffle_window_keeps_its_labels_through_a_change(rows, isolate):
    def loader(lanes):
        task = ld.Causal(TOKENIZER, max_length=20, shift=True, isolate=isolate)
        return rows.build(task).shuffle(1000).batches(4, epochs=1, lanes=lanes)

    first, second = loader(1), loader(2)
    before = take(first, 20)
    second.load_state_dict(stored(first.state_dict()), allow=["lanes"])
    found = Counter(pair for pair in labelled_pairs(before + take(second)) if pair[0] != EOS)
    wanted = Counter(pair for ids in documents() for pair in pairwise(ids))
    assert found == wanted


def test_a_model_of_transformers_does_not_shift_the_labels_again(rows):
    batch = next(iter(rows.build(ld.Causal(TOKENIZER, max_length=32, shift=True)).batches(3)))
    result = tiny_llama(TOKENIZER)(**batch)
    own = torch.nn.functional.cross_entropy(result.logits.flatten(0, 1), batch["labels"].flatten())
    torch.testing.assert_close(result.loss, own)


def test_trainer_refuses_shifted_labels(rows, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True, report_to=[])
    trainer = Trainer(tiny_llama(TOKENIZER), arguments, train_dataset=rows.build(ld.Causal(TOKENIZER, shift=True)))
    with pytest.raises(ld.LazyDataError, match="without shift=True"):
        trainer.train()


@pytest.mark.parametrize("pack", [False, True])
def test_the_labels_of_chat_move_one_place(tmp_path, pack):
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("ka", "ke " * n + "ki")} for n in range(9)]))
    plain, shifted = (
        take(rows.build(ld.Chat(chat_tokenizer(), max_length=80, pack=pack, shift=shift)).batches(4, epochs=1))
        for shift in (False, True)
    )
    assert [batch["labels"] for batch in shifted] == [[[*row[1:], -100] for row in batch["labels"]] for batch in plain]


def test_a_mix_in_which_only_some_labels_are_shifted_is_refused(rows):
    tokenizer = chat_tokenizer()
    streams = {"text": rows.build(ld.Causal(tokenizer, shift=True)), "chat": rows.build(ld.Chat(tokenizer))}
    with pytest.raises(ld.LazyDataError, match="'text' are shifted and those of 'chat' are not"):
        ld.mix(streams, weights={"text": 0, "chat": 1})
