"""A pretrained model's loss on each task's default batch is its loss on the same text prepared by plain transformers.

The texts are model-written.
"""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
import transformers

import lazydata as ld
from corpus import write_jsonl
from toy import chat

pytestmark = pytest.mark.slow

TEXTS = [
    "The river rises in the hills and flows south to the sea. Farmers along its banks grow rice and jute.",
    "A lighthouse warns ships of rocks at night. Its lamp can be seen from many miles away.",
    "Bread is made from flour, water, salt and yeast. After the dough has risen, it is baked in a hot oven.",
    "The library opens at nine in the morning. Members may borrow five books for two weeks.",
    "Bees collect nectar from flowers in the summer. They turn it into honey and store it for the winter.",
    "The train left the station ten minutes late. It still reached the capital on time.",
]
QUESTIONS = [
    ("What do the farmers grow?", "rice and jute"),
    ("What does a lighthouse warn ships of?", "rocks"),
    ("Where is the dough baked?", "a hot oven"),
    ("How many books may members borrow?", "five"),
]
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def load(pretrained):
    def tokenizer_and_model(name, kind):
        tokenizer = pretrained(name)
        try:
            return tokenizer, getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
        except OSError:
            pytest.skip(f"the model {name} is not available")

    return tokenizer_and_model


@pytest.fixture
def batch_of(tmp_path):
    def whole_epoch(task, rows):
        [batch] = ld.source(write_jsonl(tmp_path / "rows.jsonl", rows)).build(task).batches(64, epochs=1)
        return batch

    return whole_epoch


def assert_same_loss(ours, theirs, *, below):
    """`below` is far under the loss of a model that can make nothing of the text."""
    assert float(ours) == pytest.approx(float(theirs), rel=1e-4, abs=1e-5)
    assert ours < below


def masked_like(batch, plain):
    """The plain inputs, with the batch's choice of tokens to predict and of what stands in their places."""
    chosen = batch["labels"] != -100
    inputs = torch.where(chosen, batch["input_ids"], plain["input_ids"])
    return {**plain, "input_ids": inputs, "labels": torch.where(chosen, plain["input_ids"], -100)}


@pytest.mark.parametrize(
    ("name", "tokenizer_name"),
    [("distilbert/distilgpt2", "openai-community/gpt2"), (SMOL, SMOL), (SMOL, f"{SMOL}-Instruct")],
)
def test_causal(load, pretrained, batch_of, name, tokenizer_name):
    tokenizer, model = load(name, "AutoModelForCausalLM")
    batch = batch_of(ld.Causal(pretrained(tokenizer_name), max_length=160), [{"text": text} for text in TEXTS])
    plain = tokenizer("".join(text + tokenizer.eos_token for text in TEXTS), return_tensors="pt")
    expected = model(**plain, labels=plain["input_ids"]).loss
    for use_cache in True, False:  # Trainer turns it off.
        assert_same_loss(model(**batch, use_cache=use_cache).loss, expected, below=4.5)


def test_causal_on_a_text_file(load, tmp_path):
    tokenizer, model = load(SMOL, "AutoModelForCausalLM")
    text = "\n\n".join(text.replace(". ", ".\n") for text in TEXTS) + "\n"
    (tmp_path / "book.txt").write_bytes(text.encode())
    [batch] = ld.source(tmp_path).build(ld.Causal(tokenizer, max_length=200)).batches(1, epochs=1)
    plain = tokenizer(text + tokenizer.eos_token, return_tensors="pt")
    assert_same_loss(model(**batch).loss, model(**plain, labels=plain["input_ids"]).loss, below=4)


def test_mlm(load, batch_of):
    tokenizer, model = load("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM")
    batch = batch_of(ld.MLM(tokenizer, max_length=40), [{"text": text} for text in TEXTS])
    plain = tokenizer(TEXTS, padding="max_length", max_length=40, return_token_type_ids=False, return_tensors="pt")
    assert_same_loss(model(**batch).loss, model(**masked_like(batch, plain)).loss, below=4)


def test_sop(load, batch_of):
    tokenizer, model = load("albert/albert-base-v2", "AlbertForPreTraining")
    batch = batch_of(ld.SOP(tokenizer, max_length=40), [{"text": text} for text in TEXTS])
    swapped = batch["sentence_order_label"]
    assert set(swapped.tolist()) == {0, 1}
    sentences = [text.replace(". ", ".\n").splitlines() for text in TEXTS]
    pairs = [pair[::-1] if is_swapped else pair for pair, is_swapped in zip(sentences, swapped, strict=True)]
    plain = tokenizer(pairs, padding="max_length", max_length=40, return_token_type_ids=True, return_tensors="pt")
    expected = model(**masked_like(batch, plain), sentence_order_label=swapped).loss
    assert_same_loss(model(**batch).loss, expected, below=6)


def test_qa(load, batch_of):
    tokenizer, model = load("distilbert/distilbert-base-cased-distilled-squad", "AutoModelForQuestionAnswering")
    rows, losses = [], []
    for context, (question, answer) in zip(TEXTS, QUESTIONS, strict=False):
        start = context.index(answer)
        answers = {"text": [answer], "answer_start": [start]}
        rows.append({"id": question, "question": question, "context": context, "answers": answers})
        plain = tokenizer(question, context, padding="max_length", max_length=384, return_tensors="pt")
        first, last = (torch.tensor([plain.char_to_token(0, at, 1)]) for at in (start, start + len(answer) - 1))
        losses.append(model(**plain, start_positions=first, end_positions=last).loss)
    assert_same_loss(model(**batch_of(ld.QA(tokenizer), rows)).loss, sum(losses) / len(losses), below=1)


def test_seq2seq(load, batch_of):
    tokenizer, model = load("google-t5/t5-small", "AutoModelForSeq2SeqLM")
    rows = [
        {"inputs": f"question: {question} context: {context}", "targets": answer}
        for context, (question, answer) in zip(TEXTS, QUESTIONS, strict=False)
    ]
    features = [tokenizer(row["inputs"], text_target=row["targets"]) for row in rows]
    plain = transformers.DataCollatorForSeq2Seq(tokenizer)(features)
    assert_same_loss(model(**batch_of(ld.Seq2Seq(tokenizer), rows)).loss, model(**plain).loss, below=1)


def test_classify(load, batch_of):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = load(name, "AutoModelForSequenceClassification")
    reviews = {"A warm and funny film.": "POSITIVE", "Dull, slow and far too long.": "NEGATIVE", "Superb!": "POSITIVE"}
    task = ld.Classify(tokenizer, labels=["NEGATIVE", "POSITIVE"])
    batch = batch_of(task, [{"text": text, "label": label} for text, label in reviews.items()])
    labels = torch.tensor([model.config.label2id[label] for label in reviews.values()])
    expected = model(**tokenizer(list(reviews), padding=True, return_tensors="pt"), labels=labels).loss
    assert_same_loss(model(**batch).loss, expected, below=0.1)


def answer_losses(tokenizer, model, question, answer):
    """The loss of each token that follows the prompt for an answer."""
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(tokenizer.apply_chat_template(chat(question, answer))["input_ids"])
    return F.cross_entropy(model(ids[None]).logits[0, len(prompt) - 1 : -1], ids[len(prompt) :], reduction="none")


def test_chat(load, batch_of):
    tokenizer, model = load(f"{SMOL}-Instruct", "AutoModelForCausalLM")
    pairs = [(question, context) for context, (question, _) in zip(TEXTS, QUESTIONS, strict=False)]
    batch = batch_of(ld.Chat(tokenizer), [{"messages": chat(*pair)} for pair in pairs])
    expected = torch.cat([answer_losses(tokenizer, model, *pair) for pair in pairs]).mean()
    assert_same_loss(model(**batch).loss, expected, below=4)


def test_preference(load, batch_of):
    tokenizer, model = load(f"{SMOL}-Instruct", "AutoModelForCausalLM")
    rows = [
        {"prompt": chat(question), "chosen": chat("", context)[1:], "rejected": chat("", "No idea.")[1:]}
        for context, (question, _) in zip(TEXTS, QUESTIONS[:2], strict=False)
    ]
    batch = batch_of(ld.Preference(tokenizer), rows)
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = F.cross_entropy(logits[:, :-1].mT, batch["input_ids"][:, 1:], reduction="none")
    for ours, mask, (side, row) in zip(
        losses, batch["completion_mask"][:, 1:], product(("chosen", "rejected"), rows), strict=True
    ):
        expected = answer_losses(tokenizer, model, row["prompt"][0]["content"], row[side][0]["content"])
        assert_same_loss(ours[mask > 0].mean(), expected.mean(), below=7)
