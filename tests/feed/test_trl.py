import json
from itertools import islice
from statistics import mean

import datasets
import pytest
import trl

import lazydata as ld
from corpus import write_jsonl
from launch import EXAMPLES, run
from lazydata.integrations.trl import DPOTrainer, SFTTrainer
from toy import chat, chat_tokenizer, tiny_llama

pytestmark = pytest.mark.slow

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "max_steps": 1, "save_strategy": "no"}


@pytest.fixture
def path(tmp_path):
    rows = [
        {
            "messages": chat(f"q{n}", "ka " * (1 + n % 5)),
            "prompt": chat(f"q{n}"),
            "chosen": "ke " * (n + 1),
            "rejected": "ko",
        }
        for n in range(23)
    ]
    return write_jsonl(tmp_path / "rows.jsonl", rows)


def test_two_ranks_resume_with_the_same_batches_and_losses_and_evaluate_each_example_once(tmp_path, path):
    run("with_trl.py", path, tmp_path, ranks=2, timeout=280)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for kind in first:
        assert first[kind][0]["train"] != second[kind][0]["train"]
        for unbroken, resumed in first[kind], second[kind]:
            assert len(unbroken["train"]) == 12 and resumed["train"] == unbroken["train"][4:]
            assert len(unbroken["losses"]) == 7 and resumed["losses"] == pytest.approx(unbroken["losses"], rel=1e-5)
    dpo = first["dpo"][0]
    assert len(dpo["each example"]) == 7 and dpo["losses"][-1] == pytest.approx(mean(dpo["each example"]), rel=1e-4)


def test_the_loss_is_that_of_trl_on_its_own_dataset(tmp_path, pretrained):
    tokenizer = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"messages": chat("One?", "Yes. " * n, "Two?", "No.")} for n in range(1, 5)]
    stream = ld.source(write_jsonl(tmp_path / "rows.jsonl", rows)).build(ld.Chat(tokenizer))

    def loss(kind, data, **options):
        settings = trl.SFTConfig(tmp_path, per_device_train_batch_size=4, **SETTINGS, **options)
        return kind(tiny_llama(tokenizer), settings, None, data, processing_class=tokenizer).train().training_loss

    theirs = loss(trl.SFTTrainer, datasets.Dataset.from_list(rows), assistant_only_loss=True)
    assert loss(SFTTrainer, stream) == pytest.approx(theirs, rel=1e-6)


def test_what_would_be_ignored_is_refused_or_warned_of(tmp_path, path):
    tokenizer, rows = chat_tokenizer(), ld.source(path)
    chats, model = rows.build(ld.Chat(tokenizer)), tiny_llama(tokenizer)
    with pytest.raises(ld.LazyDataError, match="pack=True"):
        SFTTrainer(model, trl.SFTConfig(tmp_path, packing=True, **SETTINGS), train_dataset=chats)
    for other in rows, rows.build(ld.Classify(tokenizer, labels=["a"])):
        with pytest.raises(ld.LazyDataError, match=r"ld\.Chat"):
            SFTTrainer(model, train_dataset=other)
    for name, value in {"max_length": 99, "completion_only_loss": False}.items():
        with pytest.raises(ld.LazyDataError, match=f"{name} has no effect"):
            SFTTrainer(model, trl.SFTConfig(tmp_path, **{name: value}, **SETTINGS), train_dataset=chats)
    settings = trl.SFTConfig(tmp_path, assistant_only_loss=True, max_length=2048, pad_to_multiple_of=8, **SETTINGS)
    with pytest.warns(UserWarning, match="pad_to_multiple_of has no effect"):
        SFTTrainer(model, settings, train_dataset=chats.batches(3), processing_class=tokenizer)
    batches = SFTTrainer(model, settings, train_dataset=chats, processing_class=tokenizer).get_train_dataloader()
    assert {batch["input_ids"].shape[1] % 8 for batch in islice(batches, 6)} == {0}
    with pytest.raises(ld.LazyDataError, match=r"ld\.Preference"):
        DPOTrainer(model, train_dataset=chats)


def test_the_example(tmp_path, path):
    tokenizer = chat_tokenizer()
    for part in tokenizer, tiny_llama(tokenizer):
        part.save_pretrained(tmp_path / "model")
    flags = "--model", tmp_path / "model", "--steps", 2, "--held-out", 4
    assert "evaluation loss" in run(EXAMPLES / "finetune_chat.py", path, tmp_path / "out", *flags).stdout
    assert (tmp_path / "out" / "checkpoint-2" / "lazydata_state.json").exists()
