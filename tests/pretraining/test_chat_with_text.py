"""Packed chat and plain text of one length share batches."""

import pytest
import torch

import lazydata as ld
from corpus import assert_resumes_everywhere, stored, take, write_jsonl, write_rows
from servers import in_process
from toy import chat, chat_tokenizer, tiny_llama, toy_documents

TOKENIZER = chat_tokenizer()


@pytest.fixture
def build(tmp_path):
    texts = [text[: 5 + number * 7 % 40] for number, text in enumerate(toy_documents(200))]
    chats = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat(*texts[n : n + 2])} for n in range(0, 200, 2)])
    web = write_rows(tmp_path / "web", [30], documents=True)

    def build(length=128, shift=False, **options):
        return {
            "chat": ld.source(chats).build(ld.Chat(TOKENIZER, max_length=128, pack=True, shift=shift)),
            "web": ld.source(web).build(ld.Causal(TOKENIZER, max_length=length, shift=shift, eos=5, **options)),
        }

    return build


def rows_of(batches):
    return [row for b in batches for row in zip(b["input_ids"], b["labels"], b["position_ids"], strict=True)]


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("options", [{}, {"isolate": True}, {"packing": "best_fit"}], ids=str)
def test_a_model_learns_from_each_row_what_it_would_from_its_stream_alone(build, shift, options):
    streams, model = build(shift=shift, **options), ld.accept_packed(tiny_llama(TOKENIZER).eval())

    @torch.no_grad()
    def losses(stream):
        found = []
        for batch in stream.batches(8, epochs=1, lanes=1):
            labels = batch["labels"] if shift else torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
            logits = model(**batch).logits.transpose(1, 2)
            found += torch.nn.functional.cross_entropy(logits, labels, reduction="none").sum(1).tolist()
        return sorted(found)

    assert losses(ld.mix(streams)) == pytest.approx(sorted(losses(streams["chat"]) + losses(streams["web"])), rel=1e-5)


def test_every_batch_has_both_and_the_run_resumes(build):
    stream = ld.mix(build(shift=True), by="tokens").shuffle(20)
    for batch in take(stream.batches(8, lanes=2, source_ids=True), 10):
        assert {row[0] for row in batch["source_ids"]} == {0, 1} and "task" not in batch
    assert_resumes_everywhere(lambda: stream.batches(8, lanes=2), 10)


def test_other_lengths_take_turns(build):
    assert {batch["task"] for batch in take(ld.mix(build(length=64)).batches(4), 6)} == {"chat", "web"}


def test_chat_joins_a_run_of_text_at_a_checkpoint(build):
    streams = build(isolate=True)
    first = ld.mix({"web": streams["web"]}).shuffle(20).batches(4, epochs=1, lanes=1)
    before = take(first, 5)
    second = ld.mix(streams).shuffle(20).batches(4, epochs=1)
    second.load_state_dict(stored(first.state_dict()), allow=["sources"])

    def tokens(batches):
        return sorted(token for ids, _, _ in rows_of(batches) for token in ids if token != TOKENIZER.pad_token_id)

    assert tokens(before + take(second)) == tokens(
        [b for own in streams.values() for b in take(own.batches(4, epochs=1))]
    )


@pytest.mark.parametrize("has_other_task", [False, True])
def test_a_run_of_an_earlier_order_goes_on_taking_turns(build, has_other_task):
    streams = (
        build()
        | {"books": build()["web"]}
        | ({"other": build(length=64, isolate=True)["web"]} if has_other_task else {})
    )
    stream = ld.mix(streams).shuffle(20)
    old = stream.batches(4, lanes=1, order=2)
    assert {batch["task"] for batch in take(old, 12)} == {"books+web", "chat", *["other"] * has_other_task}
    resumed = stream.batches(4)
    resumed.load_state_dict(stored(old.state_dict()))
    before = old.stats()["sources"]
    assert take(resumed, 6) == take(old, 6)
    for name, own in old.stats()["sources"].items():
        assert resumed.stats()["sources"][name]["tokens"] == own["tokens"] - before[name]["tokens"]


def test_a_peer_gets_the_same_batches(build, tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    task = "tokenizer: ./tokenizer, max_length: 128, shift: true"
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"sources:\n  chat: {{path: chat.jsonl, task: {{name: chat, pack: true, {task}}}}}\n"
        f"  web: {{path: web, task: {{name: causal, eos: 5, {task}}}}}"
    )
    with in_process(recipe, lanes=1) as address, ld.connect(address, 4) as peer:
        assert take(peer, 5) == take(ld.mix(build(shift=True)).batches(4), 5)
