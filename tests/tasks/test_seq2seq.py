import copy
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import processors

import lazydata as ld
from corpus import assert_resumes_everywhere, take, write_jsonl
from lazydata.integrations.t5 import accept_packed
from lazydata.tasks import seq2seq
from lazydata.tasks.packing import plan_rows
from lazydata.tasks.seq2seq import Seq2Seq
from toy import toy_documents, toy_tokenizer

EOS = 5
TOKENIZER = toy_tokenizer()


def rows_of(folder, **columns):
    pq.write_table(pa.table(columns), folder / "rows.parquet", row_group_size=16)
    return ld.source(folder / "rows.parquet")


def random_pairs(count):
    rng = random.Random(0)
    return {
        name: [rng.choices(range(6, 60), k=rng.randint(1, longest)) for _ in range(count)]
        for name, longest in (("inputs", 20), ("targets", 7))
    }


def packed(rows):
    return rows.build(Seq2Seq(TOKENIZER, max_input=48, max_target=20, pack=True))


def members(batch):
    """Each packed example's row, and its places on the two sides."""
    for row, (inputs, targets) in enumerate(
        zip(batch["encoder_segment_ids"], batch["decoder_segment_ids"], strict=True)
    ):
        assert inputs.max() == targets.max()
        for segment in range(1, int(inputs.max()) + 1):
            yield row, inputs == segment, targets == segment


def tiny_t5(attention="sdpa", family="t5"):
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
    ids = {"vocab_size": 64, "eos_token_id": EOS, "decoder_start_token_id": 2}
    config = AutoConfig.for_model(family, dropout_rate=0.0, **sizes, **ids)
    return AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention)


def test_text_gets_the_tokenizers_ids_and_one_eos(tmp_path):
    texts = toy_documents(20)
    answers = [text[:length] for length, text in enumerate(texts)]
    task = Seq2Seq(TOKENIZER, max_input=100, max_target=6, inputs="text", targets="answer")
    loader = rows_of(tmp_path, text=texts, answer=answers).build(task).batches(20, epochs=1)
    [batch] = take(loader)
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    for key, noun, column, limit, pad in (
        ("input_ids", "input", texts, 100, 0),
        ("labels", "target", answers, 6, -100),
    ):
        whole = TOKENIZER(column, add_special_tokens=False)["input_ids"]
        assert batch[key] == [[*ids[: limit - 1], EOS, *[pad] * limit][:limit] for ids in whole]
        assert loader.stats()["dropped"][f"long_{noun}_tokens"] == sum(len(ids[limit - 1 :]) for ids in whole) > 0
    assert batch["attention_mask"] == [[int(id != 0) for id in ids] for ids in batch["input_ids"]]


def test_ids_end_with_exactly_one_eos_and_losses_are_counted(tmp_path):
    inputs = [[7], [7, EOS], [7, 8, 9, EOS], [7, 8, 9, 10, EOS], [7, EOS, 8, EOS, EOS], None, [], [7], []]
    targets = [[EOS], [], [9, EOS], [9], [9], [9], [], None, [9]]
    task = Seq2Seq(TOKENIZER, max_input=4, padding="longest")
    loader = rows_of(tmp_path, inputs=inputs, targets=targets).build(task).batches(9, epochs=1)
    [batch] = take(loader)
    assert batch["input_ids"] == [[7, EOS, 0, 0]] * 2 + [[7, 8, 9, EOS]] * 2 + [[7, 8, EOS, 0], [EOS, 0, 0, 0]]
    assert batch["labels"] == [[EOS, -100]] * 2 + [[9, EOS]] * 4
    dropped = {name: count for name, count in loader.stats()["dropped"].items() if count}
    assert dropped == {"null_rows": 2, "blank_rows": 1, "long_input_tokens": 1, "extra_eos_tokens": 2}


@pytest.mark.parametrize("option", [{"max_input": 1}, {"max_target": 0}, {"pack": 1}, {"inputs": 3}, {"padding": "x"}])
def test_bad_options_are_named(option):
    with pytest.raises(ld.LazyDataError, match=next(iter(option))):
        Seq2Seq(TOKENIZER, **option)


def test_plans_place_each_example_once_within_both_limits():
    rng = np.random.default_rng(0)
    for _ in range(200):
        limits, count = rng.integers(1, 100, 2).tolist(), rng.integers(1, 150)
        sides = [rng.integers(1, rng.integers(1, limit + 1) + 1, count) for limit in limits]
        order, bounds = plan_rows(*sides, *limits)
        assert sorted(order) == list(range(count))
        assert order[bounds[:-1]].tolist() == [order[start:].min() for start in bounds[:-1]]
        for lengths, limit in zip(sides, limits, strict=True):
            assert np.add.reduceat(lengths[order], bounds[:-1]).max() <= limit


def test_plans_fill_whichever_side_is_longer():
    rng = np.random.default_rng(0)
    long, short = rng.integers(100, 400, 1024), rng.integers(1, 20, 1024)
    for plan in (plan_rows(long, short, 1024, 256), plan_rows(short, long, 256, 1024)):
        assert long.sum() / (1024 * (len(plan[1]) - 1)) > 0.95


def test_packing_keeps_every_example_whole(tmp_path):
    pairs, found = random_pairs(1100), []
    for batch in packed(rows_of(tmp_path, **pairs)).batches(64, epochs=1):
        assert torch.equal(batch["attention_mask"] == 1, batch["encoder_segment_ids"] > 0)
        assert torch.equal(batch["labels"] != -100, batch["decoder_segment_ids"] > 0)
        for row, inputs, targets in members(batch):
            found.append((batch["input_ids"][row, inputs].tolist(), batch["labels"][row, targets].tolist()))
            assert batch["encoder_positions"][row, inputs].tolist() == list(range(inputs.sum()))
            assert batch["decoder_positions"][row, targets].tolist() == list(range(targets.sum()))
    assert sorted(found) == sorted(([*a, EOS], [*b, EOS]) for a, b in zip(*pairs.values(), strict=True))


def test_packed_streams_resume_and_split_over_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(seq2seq, "PACK_GROUP", 16)
    stream = packed(rows_of(tmp_path, **random_pairs(70))).shuffle(10)
    assert_resumes_everywhere(lambda: stream.batches(3, lanes=2), 12)
    ranks = [take(stream.batches(3, lanes=2, rank=rank, world_size=2), 6) for rank in range(2)]
    assert [batch for step in zip(*ranks, strict=True) for batch in step] == take(stream.batches(3, lanes=2), 12)


@pytest.mark.parametrize(("attention", "family"), [("sdpa", "t5"), ("eager", "t5"), ("eager", "mt5")])
def test_a_packed_example_gets_the_logits_loss_and_gradients_that_it_gets_alone(tmp_path, attention, family):
    [batch] = packed(rows_of(tmp_path, **random_pairs(12))).batches(12, epochs=1)
    plain = tiny_t5(attention, family).double()
    model = accept_packed(copy.deepcopy(plain))
    together, loss = model(**batch), 0
    for row, inputs, targets in members(batch):
        alone = plain(input_ids=batch["input_ids"][row, inputs][None], labels=batch["labels"][row, targets][None])
        torch.testing.assert_close(together.logits[row, targets], alone.logits[0], atol=1e-4, rtol=1e-4)
        loss += alone.loss * targets.sum() / (batch["labels"] != -100).sum()
    assert together.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    (together.loss + loss).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)
    mingled = plain(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"])
    assert not torch.allclose(mingled.logits[0, 0], together.logits[0, 0], atol=1e-2)


def test_packed_batches_that_would_leak_are_refused(tmp_path):
    [batch] = packed(rows_of(tmp_path, **random_pairs(12))).batches(12, epochs=1)
    model = accept_packed(tiny_t5())
    with pytest.raises(ld.LazyDataError, match="remove_unused_columns"):
        model(input_ids=batch["input_ids"], labels=batch["labels"])
    with pytest.raises(ld.LazyDataError, match="decoder_positions"):
        model(**batch | {"decoder_positions": None})
    with pytest.raises(ld.LazyDataError, match="not a T5"):
        accept_packed(torch.nn.Linear(1, 1))


def test_a_default_batch_trains_t5_and_the_hooks_leave_it_alone(tmp_path):
    task = Seq2Seq(TOKENIZER, max_input=24, max_target=8)
    [batch] = rows_of(tmp_path, **random_pairs(4)).build(task).batches(4, epochs=1)
    model, losses = tiny_t5(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    hooked = accept_packed(copy.deepcopy(model))
    assert torch.equal(hooked(**batch).logits, model(**batch).logits)
    assert torch.equal(*(each.generate(batch["input_ids"], max_new_tokens=3) for each in (hooked, model)))


def test_trainer_takes_packed_batches_and_keeps_their_keys(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import TrainingArguments

    from lazydata.integrations.trainer import Trainer

    stream = packed(rows_of(tmp_path, **random_pairs(40)))

    def train(**options):
        options |= {"max_steps": 1, "per_device_train_batch_size": 2, "save_strategy": "no", "seed": 0}
        arguments = TrainingArguments(str(tmp_path / "run"), use_cpu=True, report_to=[], **options)
        return Trainer(accept_packed(tiny_t5()), arguments, train_dataset=stream).train().training_loss

    with stream.shuffle().batches(2) as loader:
        expected = accept_packed(tiny_t5())(**next(iter(loader))).loss.item()
    assert train(remove_unused_columns=False, gradient_checkpointing=True) == pytest.approx(expected, rel=1e-4)
    assert train() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("frame", ["[CLS] $A </s>", "$A </s> [CLS]"])
def test_each_side_gets_the_tokenizers_own_frame_once(tmp_path, frame):
    tokenizer = toy_tokenizer()
    specials = [("[CLS]", 2), ("</s>", 5)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=specials)
    texts = ["ka ke", "", "ka ke ki ko ku la le"]
    expected = tokenizer(texts, truncation=True, max_length=6)["input_ids"]
    rows = [{"inputs": text, "targets": tokenizer.encode(text)} for text in texts]
    task = ld.Seq2Seq(tokenizer, max_input=6, max_target=6, padding="longest")
    batches = take(ld.source(write_jsonl(tmp_path / "a.jsonl", rows)).build(task).batches(1, epochs=1, lanes=1))
    assert [batch["input_ids"][0] for batch in batches] == [batch["labels"][0] for batch in batches] == expected


def test_a_target_is_marked_with_its_own_language(tmp_path):
    from transformers import NllbTokenizer

    pieces = {piece: number for number, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"])}
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"inputs": "a", "targets": "b"}]))
    tokenizer = NllbTokenizer(vocab=pieces, merges=[], src_lang="eng_Latn", tgt_lang="ben_Beng")
    [batch] = take(rows.build(ld.Seq2Seq(tokenizer, padding="longest")).batches(1, epochs=1))
    assert batch == dict(tokenizer(["a"], text_target=["b"]))
    assert batch["input_ids"][0][0] != batch["labels"][0][0]
    tokenizer.tgt_lang = None
    with pytest.raises(ld.LazyDataError, match="tgt_lang="):
        list(rows.build(ld.Seq2Seq(tokenizer)))
