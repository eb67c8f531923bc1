import random
from collections import Counter
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from tokenizers import processors
from transformers import GPT2Config, GPT2LMHeadModel

import lazydata as ld
from corpus import assert_resumes_everywhere, stored, take, write_jsonl, write_rows
from lazydata.export import export_instances
from lazydata.integrations.trainer import Trainer
from toy import chat_tokenizer, toy_documents, toy_tokenizer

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
    batches, ids = take(loader), []
    for text in filter(None, texts):
        ids += [*tokenizer.encode(text.removesuffix("</s>"), add_special_tokens=False), EOS]
    assert batches[0].keys() == {"input_ids", "position_ids", "labels"}
    assert real(batches, "input_ids") == real(batches, "labels") == ids
    assert all(row == list(range(length)) for batch in batches for row in batch["position_ids"])
    assert sum(len(batch["labels"]) for batch in batches) == -(-len(ids) // length)
    assert loader.stats()["dropped"] == {"null_rows": 1, "blank_rows": 1}


def test_no_token_is_lost_across_lanes(tmp_path):
    stream = ld.source(write_rows(tmp_path, [50], documents=True)).build(ld.Causal(toy_tokenizer(), max_length=64))
    assert Counter(real(take(stream.shuffle(10).batches(4, epochs=1)), "labels")) == Counter(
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


def tiny_model(kind, attention, tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 512}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 16, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "packing"), [("llama", "cut"), ("gpt2", "cut"), ("qwen2", "best_fit")])
def test_an_isolated_document_has_the_logits_that_it_has_alone(tmp_path, kind, attention, packing):
    tokenizer = toy_tokenizer()
    model, rows = tiny_model(kind, attention, tokenizer), ld.source(write_rows(tmp_path, [6], documents=True))

    def batch(isolate):
        task = ld.Causal(tokenizer, max_length=512, isolate=isolate, packing=packing)
        return next(iter(rows.build(task).batches(8, epochs=1)))

    isolated, plain = batch(True), batch(False)
    ids, bounds = isolated["input_ids"].flatten(), isolated["cu_seq_lens_q"].tolist()
    assert len(bounds) > len(isolated["input_ids"]) + 2
    with torch.no_grad():
        alone = torch.cat([model(ids[None, start:stop]).logits[0] for start, stop in pairwise(bounds)])
        assert torch.allclose(model(**isolated).logits.flatten(0, 1), alone, atol=1e-3)
        assert not torch.allclose(model(**plain).logits.flatten(0, 1), alone, atol=0.1)
        changed = isolated | {"input_ids": isolated["input_ids"].clone()}
        changed["input_ids"][0, : bounds[1]] = 7
        logits, before = (model(**each).logits.flatten(0, 1) for each in (changed, isolated))
    assert torch.equal(logits[bounds[1] :], before[bounds[1] :])


def test_an_isolated_batch_has_the_keys_of_flash_attention(tmp_path):
    pq.write_table(pa.table({"text": [[10, 11], [12, 13, 14, 15], [16]]}), tmp_path / "a.parquet")
    stream = ld.source(tmp_path).build(ld.Causal(toy_tokenizer(), max_length=6, isolate=True))
    (batch,) = stream.batches(2, epochs=1)
    assert batch["cu_seq_lens_q"].dtype == batch["cu_seq_lens_k"].dtype == torch.int32
    assert type(batch["max_length_q"]) is int
    assert take([batch])[0] == {
        "input_ids": [[10, 11, EOS, 12, 13, 14], [15, EOS, 16, EOS, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 0, 1]],
        "labels": [[-100, 11, EOS, -100, 13, 14], [-100, EOS, -100, EOS, -100, -100]],
        "cu_seq_lens_q": [0, 3, 6, 8, 10, 12],
        "cu_seq_lens_k": [0, 3, 6, 8, 10, 12],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    with pytest.raises(ld.LazyDataError, match=r"use \.batches"):
        stream.samples()
    exported = pq.read_table(export_instances(stream, tmp_path / "out").path)
    assert exported.to_pydict() == {name: batch[name].tolist() for name in ("input_ids", "labels", "position_ids")}


def test_trainer_passes_on_what_isolates(tmp_path):
    tokenizer, calls = toy_tokenizer(), []
    task = ld.Causal(tokenizer, max_length=64, isolate=True)
    stream, model = (
        ld.source(write_rows(tmp_path, [5], documents=True)).build(task),
        tiny_model("llama", "sdpa", tokenizer),
    )
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    arguments = transformers.TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=stream, eval_dataset=stream)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    steps = [given for given in calls if "labels" in given]  # The other calls are the probe of accept_packed.
    assert len(steps) > 2
    for given in steps:
        assert given["use_cache"] is False
        assert given["cu_seq_lens_q"][:-1].tolist() == (given["position_ids"].flatten() == 0).nonzero().ravel().tolist()


def with_bos(template):
    tokenizer = toy_tokenizer("bpe")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    special = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return tokenizer


@pytest.mark.parametrize(
    ("template", "bos", "order", "added"),
    [
        ("<s> $A", "auto", 2, True),
        ("<s> $A", "auto", 1, False),
        ("<s> $A", False, 2, False),
        ("$A", "auto", 2, False),
        ("$A", True, 1, True),
    ],
)
@pytest.mark.parametrize("bare", [False, True])
def test_documents_begin_with_one_bos_where_it_is_due(tmp_path, template, bos, order, added, bare):
    tokenizer = with_bos(template)
    (tmp_path / "a.txt").write_text("ba\n<s>ko")
    task = ld.Causal(tokenizer.backend_tokenizer if bare else tokenizer, bos=bos)
    found = real(take(ld.source(tmp_path).build(task).batches(1, epochs=1, order=order)), "input_ids")
    assert tokenizer.decode(found) == "<s>" * added + "ba</s><s>ko</s>"


@pytest.mark.parametrize(
    ("name", "start"), [("openai-community/gpt2", ""), ("FacebookAI/roberta-base", "<s>"), ("google-t5/t5-small", "")]
)
def test_real_tokenizers_get_the_bos_that_they_add(tmp_path, pretrained, name, start):
    tokenizer = pretrained(name)
    (tmp_path / "a.txt").write_text("river")
    found = real(take(ld.source(tmp_path).build(ld.Causal(tokenizer)).batches(1, epochs=1)), "input_ids")
    assert tokenizer.decode(found) == f"{start}river{tokenizer.eos_token}"


def test_a_state_of_order_1_goes_on_without_bos(tmp_path):
    stream = ld.source(write_rows(tmp_path, [9], documents=True)).build(ld.Causal(with_bos("<s> $A"), max_length=32))
    old, resumed = stream.batches(2, order=1), stream.batches(2)
    take(old, 3)
    resumed.load_state_dict(stored(old.state_dict()))
    assert take(resumed, 40) == take(old, 40)


def text_of(tmp_path, tokenizer, order=3, **options):
    """What `Causal` makes of one short document."""
    stream = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"text": "ba"}])).build(ld.Causal(tokenizer, **options))
    return tokenizer.decode(real(take(stream.batches(1, epochs=1, order=order)), "input_ids"))


@pytest.mark.parametrize("turn_end", ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>", "<|over|>"])
def test_a_document_does_not_end_as_a_chat_turn_does(tmp_path, turn_end):
    tokenizer = toy_tokenizer("bpe")
    tokenizer.add_special_tokens({"eos_token": turn_end})
    if turn_end == "<|over|>":  # Its name tells nothing, so it ends a turn only once a template says so.
        assert text_of(tmp_path, tokenizer) == "ba<|over|>"
        tokenizer.chat_template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    assert text_of(tmp_path, tokenizer) == "ba</s>"
    for eos in turn_end, tokenizer.eos_token_id:
        assert text_of(tmp_path, tokenizer, eos=eos) == f"ba{turn_end}"


def test_a_real_instruct_tokenizer_ends_documents_as_its_base_model_does(tmp_path, pretrained):
    assert text_of(tmp_path, pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")) == "ba<|endoftext|>"


def test_with_no_end_of_text_token_a_new_run_asks_for_one(tmp_path):
    with pytest.raises(ld.LazyDataError, match=r"'<\|done\|>', ends a chat turn.*eos="):
        text_of(tmp_path, chat_tokenizer())
    assert text_of(tmp_path, chat_tokenizer(), eos="</s>") == "[CLS]ba</s>"
    assert text_of(tmp_path, chat_tokenizer(), order=2) == "[CLS]ba<|done|>"


@pytest.mark.parametrize("packing", ["cut", "best_fit"])
def test_a_batch_means_the_same_with_and_without_a_cache(tmp_path, packing):
    """Trainer turns the cache off, and transformers then isolates documents wherever positions restart."""
    tokenizer, rows = toy_tokenizer(), ld.source(write_rows(tmp_path, [6], documents=True))
    model = tiny_model("llama", "sdpa", tokenizer)
    batch = next(iter(rows.build(ld.Causal(tokenizer, max_length=512, packing=packing)).batches(8, epochs=1)))
    assert (batch["input_ids"][:, :-9] == EOS).any()
    with torch.no_grad():
        plain = model(batch["input_ids"]).logits
        for use_cache in True, False:
            assert torch.allclose(model(**batch, use_cache=use_cache).logits, plain, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"eos": "<none>"}, {"eos": 10**6}, {"eos": True}, {"bos": "yes"}, {"isolate": 1}, {"packing": "best"}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ld.LazyDataError, match=f"{next(iter(options))}="):
        ld.Causal(toy_tokenizer(), **options)


def test_best_fit_cuts_only_what_is_too_long_and_wastes_no_more_than_the_textbook(tmp_path):
    rng = random.Random(0)
    documents = [[rng.randrange(6, 200) for _ in range(int(rng.lognormvariate(3, 1)) + 1)] for _ in range(700)]
    pq.write_table(pa.table({"text": documents}), tmp_path / "a.parquet")
    stream = ld.source(tmp_path).build(ld.Causal(toy_tokenizer(), max_length=100, packing="best_fit"))
    batches = take(stream.batches(7, epochs=1))
    ids, positions = real(batches, "input_ids"), real(batches, "position_ids")
    starts = [n for n, at in enumerate(positions) if not at or ids[n - 1] == EOS]
    pieces = [[*own, EOS][start : start + 100] for own in documents for start in range(0, len(own) + 1, 100)]
    assert sorted(ids[start:stop] for start, stop in pairwise([*starts, len(ids)])) == sorted(pieces)
    rooms = []
    for length in sorted(map(len, pieces), reverse=True):
        if (room := min((room for room in rooms if room >= length), default=100)) < 100:
            rooms.remove(room)
        rooms.append(room - length)
    assert sum(len(batch["labels"]) for batch in batches) == len(rooms)
    assert_resumes_everywhere(lambda: stream.shuffle(20).batches(16, lanes=2), 30, every=7)
