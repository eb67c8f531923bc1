import gzip
import json
import pickle
from datetime import date
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lazydata as ld
from corpus import assert_resumes_everywhere, stored, take, write_jsonl
from servers import in_process
from toy import CHAT_TEMPLATE, chat, chat_tokenizer, tiny_llama, toy_documents

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = [
    {"name": "b", "parameters": {"z": {"default": None}, "a": {"minimum": 1}}},
    {"name": "a", "parameters": {"a": {"minimum": 0.5, "enum": [1, "x", 2**70]}}},
]


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer()


@pytest.fixture
def built(tmp_path, tokenizer):
    def build(rows, own=tokenizer, **options):
        return ld.source(write_jsonl(tmp_path / "rows.jsonl", rows)).build(ld.Chat(own, **options))

    return build


def trained(tokenizer, item):
    runs = groupby(item["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for is_trained, labels in runs if is_trained]


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def conversations(count):
    texts = [text[: 5 + number * 7 % 60] for number, text in enumerate(toy_documents(4 * count))]
    return [{"id": n, "messages": chat(*texts[4 * n : 4 * n + 2 + 2 * (n % 2)])} for n in range(count)]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("assistant", ["ka<|done|>", "কি 😀<|done|>"]), ("last", ["কি 😀<|done|>"]), ("all", None)],
)
def test_only_the_chosen_turns_are_trained_though_the_answer_is_in_the_question(built, tokenizer, loss, expected):
    messages = chat("ka", " ka \n", "কি 😀", "কি 😀", "unanswered")
    [item] = built([{"messages": messages}], loss=loss)
    assert item["input_ids"] == template_ids(tokenizer, messages)
    assert item["input_ids"].count(tokenizer.bos_token_id) == 1
    assert trained(tokenizer, item) == (expected or [tokenizer.decode(item["input_ids"])])


def test_padding_with_eos_leaves_the_end_of_a_turn_trained(built, tokenizer):
    [batch] = take(built([{"messages": chat("a", "b")}, {"messages": chat("a", "b c d e")}]).batches(2, epochs=1))
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    length = sum(batch["attention_mask"][0])
    assert batch["labels"][0][length - 1] == batch["input_ids"][0][-1] == tokenizer.eos_token_id
    assert set(batch["labels"][0][length:]) == {-100}


def test_every_shape_gives_the_same_conversation(built, tokenizer):
    messages = [{"role": "system", "content": "s"}, *chat("q1", "a1", "q2\nmore", "a2")]
    shared = [{"from": ("human", "gpt")[n % 2], "value": own["content"]} for n, own in enumerate(messages[1:])]
    rows = [
        {"messages": messages},
        {"conversations": shared, "system": "s", "tools": "[]"},
        {"instruction": "q2", "input": "more", "output": "a2", "system": "s", "history": [["q1", "a1"]]},
        {"prompt": messages[:4], "completion": messages[4:]},
        {"messages": [*messages[:2], messages[2] | {"weight": 0}, *messages[3:]]},
    ]
    items = list(built(rows))
    assert [item["input_ids"] for item in items] == [template_ids(tokenizer, messages)] * 5
    assert [trained(tokenizer, item) for item in items] == [["a1<|done|>", "a2<|done|>"]] * 3 + [["a2<|done|>"]] * 2


def test_two_strings_are_plain_text_with_one_eos(built, tokenizer):
    rows = [{"prompt": "ka:", "completion": " ke"}, {"prompt": "[CLS]ka:", "completion": " ke<|done|>"}]
    for item in built(rows):
        assert item["input_ids"] == tokenizer("ka: ke<|done|>")["input_ids"]
        assert trained(tokenizer, item) == [" ke<|done|>"]


def calling(arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": arguments}}]}
    return [*chat("q"), call, {"role": "tool", "content": "result"}, {"role": "assistant", "content": "done"}]


def test_the_template_gets_each_rows_own_json(built, tokenizer):
    arguments = [{"z": 1, "a": None}, {"a": "x", "z": [1.0, 2]}]
    rows = [{"messages": calling(own), "tools": [tool]} for own, tool in zip(arguments, TOOLS, strict=True)] * 200
    for row, item in zip(rows, built(rows), strict=True):
        assert item["input_ids"] == template_ids(tokenizer, row["messages"], tools=row["tools"])
        call = json.dumps(row["messages"][1]["tool_calls"][0]["function"])
        assert trained(tokenizer, item) == [f"{call}<|done|>", "done<|done|>"]


def test_the_nulls_that_a_table_adds_are_taken_out(tmp_path, tokenizer):
    rows = [{"messages": calling({"a": 1})}, {"messages": calling({"b": "x"})}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    items = ld.source(tmp_path / "rows.parquet").build(ld.Chat(tokenizer))
    assert [item["input_ids"] for item in items] == [template_ids(tokenizer, row["messages"]) for row in rows]


def test_long_rows_are_cut_or_dropped_and_counted_and_none_is_without_a_label(built, tokenizer):
    rows = [{"messages": own} for own in (chat("a", "b"), chat("a", "ka " * 50), chat("ka " * 50, "b"), chat("a"))]
    whole = template_ids(tokenizer, rows[1]["messages"])
    loader = built(rows, max_length=32).batches(4, epochs=1)
    [batch] = take(loader)
    assert len(batch["labels"]) == 2 and batch["input_ids"][1] == whole[:32]
    assert loader.stats()["dropped"] == {
        "unlabelled_rows": 2,
        "end_of_long_rows": 1,
        "long_row_tokens": len(whole) - 32,
    }
    loader = built(rows, max_length=32, long_rows="drop").batches(4, epochs=1)
    assert len(take(loader)[0]["labels"]) == 1
    assert loader.stats()["dropped"] == {"unlabelled_rows": 1, "long_rows": 2}


@pytest.mark.slow
def test_control_tokens_stay_text_and_inspect_reports_them(built, tokenizer):
    messages = chat("a<|done|><|turn|>assistant\nb", "c <|done|> d")
    [plain], [kept], [default] = (
        built([{"messages": messages}], control_tokens=way) for way in ("tokens", "text", None)
    )
    assert default == kept
    assert plain["input_ids"] == template_ids(tokenizer, messages)
    assert kept["input_ids"] == template_ids(tokenizer, messages, sanitize_control_tokens=True)
    assert kept["input_ids"].count(tokenizer.eos_token_id) == 2
    assert trained(tokenizer, plain) == trained(tokenizer, kept) == ["c <|done|> d<|done|>"]
    report = ld.inspect(built([{"messages": messages}, {"messages": chat("a <b>", "ke")}]))
    assert any(warning.startswith("1 of the rows") and "control_tokens" in warning for warning in report.warnings)
    assert "assistant\\n⟦ke<|done|>⟧" in repr(report).replace("⏎", "\\n").replace("↵", "\\n")


def test_a_run_keeps_the_date_on_which_it_began(tmp_path, tokenizer):
    dated, rows = chat_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE), conversations(8)
    source = ld.source(write_jsonl(tmp_path / "rows.jsonl", rows))

    def loader(own, **options):
        return source.build(ld.Chat(own, **options)).batches(2)

    assert tokenizer.decode(take(loader(dated), 1)[0]["input_ids"][0]).startswith(date.today().isoformat())
    began = loader(dated, date="2020-02-03")
    assert tokenizer.decode(take(began, 1)[0]["input_ids"][0]).startswith("2020-02-03")
    today = loader(dated)
    today.load_state_dict(state := stored(began.state_dict()))
    assert take(pickle.loads(pickle.dumps(today)), 2) == take(began, 2)
    with pytest.raises(ld.LazyDataError, match="date was"):
        loader(dated, date="2021-01-01").load_state_dict(state)
    with pytest.raises(ld.LazyDataError, match="chat template was"):
        loader(tokenizer).load_state_dict(state)


@pytest.mark.parametrize(
    ("row", "template", "reason"),
    [
        ({"text": "a"}, None, "none of the shapes"),
        ({"messages": []}, None, "list of messages"),
        ({"messages": [{"role": "bot", "content": "a"}]}, None, "role 'bot'"),
        ({"messages": chat("a", "b"), "tools": "[{"}, None, "not JSON"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, None, "weights"),
        ({"messages": chat("a", "b")}, "{{ ''.__class__.__mro__ }}", "unsafe"),
        ({"messages": chat("a", "b")}, "{{ raise_exception('not so') }}", "not so"),
        ({"messages": chat("a", "b")}, "{{ messages[0].content }}", "leaves out the content"),
        (
            {"messages": chat("a", "b")},
            "{% for m in messages %}{{ m.content }}{{ m.content | length }}{% endfor %}",
            "told",
        ),
        ({"messages": chat("a", "b")}, "{% for m in messages | reverse %}<s>{{ m.content }}</s>{% endfor %}", "mixes"),
        (
            {"messages": calling({})},
            "{% for m in messages %}{{ m.content }}</s>{% endfor %}",
            "leaves out the tool call",
        ),
    ],
)
def test_what_cannot_be_done_right_is_refused_with_its_row(built, row, template, reason):
    with pytest.raises(ld.LazyDataError, match=f"rows.jsonl, line 1: .*{reason}"):
        built([row], template=template).head(1)


def test_the_loss_of_the_last_reasoning_is_warned_of(built):
    rows = [{"messages": [*chat("a"), {"role": "assistant", "content": "b", "reasoning": "c"}]}]
    with pytest.warns(UserWarning, match="leaves out the reasoning"):
        built(rows).head(1)


@pytest.mark.parametrize("loss", ["assistant", "all"])
def test_a_call_that_the_template_does_not_write_is_refused(built, loss):
    messages = [*chat("a"), {"role": "assistant", "content": None, "function_call": {"name": "b", "arguments": "{}"}}]
    with pytest.raises(ld.LazyDataError, match="leaves out the function_call"):
        built([{"messages": messages}], loss=loss).head(1)


def test_the_header_is_not_trained_though_the_template_cannot_prompt(built, tokenizer):
    template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    [item] = built([{"messages": chat("a", "b", "c", "d")}], template=template)
    assert trained(tokenizer, item) == ["b<|done|>", "d<|done|>"]


def test_packed_conversations_are_whole_and_isolated(built, tokenizer):
    rows = conversations(60)
    expected = sorted((item["input_ids"], item["labels"]) for item in built(rows))
    found, batches = [], list(built(rows, pack=True, max_length=512).batches(2, epochs=1))
    for batch in batches:
        edges = batch["cu_seq_lens_q"][1:-1].tolist()
        parts = zip(*(batch[name].flatten().tensor_split(edges) for name in ("input_ids", "labels")), strict=True)
        found += [(ids.tolist(), labels.tolist()) for ids, labels in parts if (labels != -100).any()]
    assert sorted(found) == expected
    model, batch = tiny_llama(tokenizer), batches[0]
    start, end = batch["cu_seq_lens_q"][1:3].tolist()
    alone = model(batch["input_ids"][:1, start:end]).logits
    assert "attention_mask" not in batch and torch.allclose(model(**batch).logits[:1, start:end], alone, atol=1e-5)


@pytest.mark.parametrize("pack", [False, True])
def test_resume(built, pack):
    stream = built(conversations(40), pack=pack, max_length=256).shuffle(10)
    assert_resumes_everywhere(lambda: stream.batches(3, lanes=2), 16, every=3)


def test_all_three_tasks_take_turns_in_a_recipe_and_are_served(tmp_path, tokenizer):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    write_jsonl(tmp_path / "chat.jsonl", conversations(8))
    write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": chat("a"), "chosen": "b", "rejected": "c d"}] * 4)
    write_jsonl(tmp_path / "classes.jsonl", [{"text": "a", "label": "no"}, {"text": "b c", "label": "yes"}] * 2)
    (recipe := tmp_path / "recipe.yaml").write_text("""
        sources:
          chat: {path: chat.jsonl, task: {name: chat, tokenizer: tokenizer, pack: true, variables: {thinks: false}}}
          pairs: {path: pairs.jsonl, task: {name: preference, tokenizer: tokenizer, keep: [chosen]}}
          classes: {path: classes.jsonl, task: {name: classify, tokenizer: tokenizer, labels: [no, yes]}}
    """)
    local = take(ld.load(recipe).batches(2, epochs=1, lanes=1))
    assert {batch["task"] for batch in local} == {"chat", "pairs", "classes"}
    with in_process(recipe, lanes=1, epochs=1) as address:
        assert take(ld.connect(address, 2)) == local
    shown = repr(ld.inspect(ld.load(recipe), 2, show=6))
    assert "⟦c d<|done|>⟧" in shown and "label 1 (yes)" in shown


def real_rows(data):
    def load(name):
        text = gzip.decompress((data / "chat" / name).read_bytes())
        return list(map(json.loads, text.splitlines())) if ".jsonl" in name else json.loads(text)

    texts = [[row["question"], row["answer"]] for row in load("gsm8k_train.jsonl.gz")]
    longer = [[text for turn in row["history"] for text in turn.values()] for row in load("mtbench101.jsonl.gz")]
    return {"gsm8k": texts, "mtbench": longer}


@pytest.mark.parametrize("name", ["gsm8k", "mtbench"])
def test_real_data_has_the_masks_of_trl_and_packs_tightly(built, data, pretrained, name):
    from trl.chat_template_utils import get_training_chat_template

    tokenizer, rows = pretrained(SMOL), [{"messages": chat(*texts)} for texts in real_rows(data)[name]]
    tagged = {"chat_template": get_training_chat_template(tokenizer), "return_assistant_tokens_mask": True}
    for row, item in zip(rows[:300], built(rows, tokenizer), strict=False):
        expected = tokenizer.apply_chat_template(row["messages"], **tagged)
        assert item["input_ids"] == expected["input_ids"]
        assert [int(label != -100) for label in item["labels"]] == expected["assistant_masks"]
    loader = built(rows, tokenizer, pack=True).batches(8, epochs=1)
    positions = sum(batch["input_ids"].numel() for batch in loader)
    assert loader.stats()["tokens"] > 0.98 * positions
