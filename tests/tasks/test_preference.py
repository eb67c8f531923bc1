import gzip
import json

import datasets
import pytest
import trl

import lazydata as ld
from corpus import plain, take, write_jsonl
from toy import chat, chat_tokenizer, tiny_llama

SHAPES = {
    "strings": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
    "strings without a prompt": lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}"},
    "messages": lambda q, a, b: {"prompt": chat(q), "chosen": chat(q, a)[1:], "rejected": chat(q, b)[1:]},
    "messages without a prompt": lambda q, a, b: {"chosen": chat("a", "b", q, a), "rejected": chat("a", "b", q, b)},
}
TEXTS = [("ka?", "ke", "lo ko"), ("ka " * 60, "a", "b"), ("কি", "mi " * 60, "no"), ("su", "ta ta", "ta ti")]


def batch_of_trl(tmp_path, tokenizer, rows, max_length):
    settings = trl.DPOConfig(tmp_path, max_length=max_length, pad_to_multiple_of=None, use_cpu=True, report_to=[])
    models = tiny_llama(tokenizer), tiny_llama(tokenizer)
    trainer = trl.DPOTrainer(*models, settings, None, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    return plain(trainer.data_collator(list(trainer.train_dataset)))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_batch_is_that_of_trl(tmp_path, shape):
    tokenizer, rows = chat_tokenizer(), [SHAPES[shape](*texts) for texts in TEXTS]
    source = ld.source(write_jsonl(tmp_path / "rows.jsonl", rows))
    loader = source.build(ld.Preference(tokenizer, max_length=56)).batches(4, epochs=1)
    assert take(loader) == [batch_of_trl(tmp_path, tokenizer, rows, 56)]
    assert {name: loader.stats()["dropped"][name] for name in ("unlabelled_rows", "end_of_long_rows")} == {
        "unlabelled_rows": 1,
        "end_of_long_rows": 1,
    }


def test_other_shapes_give_the_same_pair(tmp_path):
    rows = [
        SHAPES["messages"]("q", "a", "b"),
        {"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "b"), "messages": chat("q", "a")},
        {"prompt": "q", "chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]},
        {"instruction": "q", "input": "", "chosen": "a", "rejected": "b"},
        {"question": "q", "system": "", "chosen": "a", "rejected": "b"},
        {"input": "q", "chosen": "a", "rejected": "b"},
    ]
    task = ld.Preference(chat_tokenizer())
    items = [ld.source(write_jsonl(tmp_path / f"{n}.jsonl", [row])).build(task).head(1) for n, row in enumerate(rows)]
    assert items == items[:1] * len(rows)


@pytest.mark.parametrize(
    ("row", "template", "reason"),
    [
        ({"query": "q", "chosen": "a", "rejected": "b"}, None, "no 'prompt'"),
        ({"prompt": chat("p"), "chosen": chat("q", "a"), "rejected": chat("q", "b")}, None, "does not begin with"),
        ({"messages": chat("q", "a"), "chosen": "a", "rejected": "b"}, None, "an answer already"),
        ({"prompt": chat("q"), "chosen": "x", "rejected": "y"}, "{{ messages[0].content }}", "leaves out the content"),
    ],
)
def test_a_pair_that_would_lose_its_prompt_or_answers_is_refused(tmp_path, row, template, reason):
    task = ld.Preference(chat_tokenizer(), template=template)
    with pytest.raises(ld.LazyDataError, match=f"line 1: .*{reason}"):
        ld.source(write_jsonl(tmp_path / "rows.jsonl", [row])).build(task).head(1)


def test_real_data_in_sharegpts_shape(tmp_path, data, pretrained):
    def messages(turns):
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]

    path, tokenizer = data / "chat" / "dpo_en_demo.json.gz", pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [
        {"prompt": messages(row["conversations"])} | {name: messages([row[name]]) for name in ("chosen", "rejected")}
        for row in json.loads(gzip.decompress(path.read_bytes()))
    ]
    loader = ld.source(path).build(ld.Preference(tokenizer, max_length=512)).batches(len(rows), epochs=1)
    assert take(loader) == [batch_of_trl(tmp_path, tokenizer, rows, 512)]
