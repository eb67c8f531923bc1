"""Each text or mark of a row reaches the model, is counted as left out, or stops the run."""

import json
import pickle
from collections import Counter
from itertools import groupby

import numpy as np
import pyarrow as pa
import pytest

import lazydata as ld
from corpus import stored, take, write_jsonl
from lazydata.base.values.json_text import json_column
from lazydata.order.versions import ORDERS
from toy import CHAT_TEMPLATE, chat, chat_tokenizer

PARTS_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ message.content | trim }}",
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}",
)
QUESTION, STORY = "Which ferry is first?", "The ferry to the island leaves at dawn."
EXCHANGE = chat(QUESTION, "The red one.")
TOOL = {"name": "timetable", "description": "When ferries leave", "parameters": {}}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>", "<tool_call>", "<answer>"]})
    return tokenizer


@pytest.fixture
def read(tmp_path, tokenizer):
    """Gives each sequence as text, with its trained part in ⟦⟧ and its control tokens in «», and what was dropped."""

    def read(*rows, task=ld.Chat, tokenizer=tokenizer, **options):
        source = ld.source(write_jsonl(tmp_path / "rows.jsonl", rows))
        loader = source.build(task(tokenizer, **options)).batches(1, epochs=1, lanes=1)
        texts = []
        for batch in take(loader):
            masks = batch.get("completion_mask") or [[label != -100 for label in batch["labels"][0]]]
            for ids, mask, present in zip(batch["input_ids"], masks, batch["attention_mask"], strict=True):
                texts.append(shown(tokenizer, ids[: sum(present)], mask))
        return texts, loader.stats()["dropped"]

    return read


def shown(tokenizer, ids, mask):
    text = ""
    for is_trained, tokens in groupby(zip(ids, mask, strict=False), lambda token: bool(token[1])):
        runs = groupby((token for token, _ in tokens), tokenizer.added_tokens_decoder.__contains__)
        run = "".join(("«{}»" if is_added else "{}").format(tokenizer.decode(list(run))) for is_added, run in runs)
        text += f"⟦{run}⟧" if is_trained else run
    return text


def trained(text):
    return [run.partition("⟧")[0] for run in text.split("⟦")[1:]]


def built_directly(task, rows, order=3):
    columns = {name: json_column([row.get(name) for row in rows]) for row in rows for name in row}
    keys = np.zeros(len(rows), np.uint64)
    instances, parents = task._in_order(ORDERS[order]).build(pa.record_batch(columns), keys, Counter())
    return instances.to_pylist(), parents.tolist()


def transcript(*texts):
    return "".join(f"\n\n{('Human', 'Assistant')[turn % 2]}: {text}" for turn, text in enumerate(texts))


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.mark.parametrize("template", [None, PARTS_TEMPLATE])
@pytest.mark.parametrize(
    "content",
    [
        lambda text: [{"type": "text", "text": text}],
        lambda text: [{"type": "text", "value": text}],
        lambda text: [{"type": "input_text", "content": text}],
        lambda text: [text],
    ],
)
def test_parts_of_text_reach_the_model(read, template, content):
    messages = [message | {"content": content(message["content"])} for message in EXCHANGE]
    assert read({"messages": messages}, template=template) == read({"messages": EXCHANGE})
    pair = {"chosen": "a", "rejected": "b"}
    expected = read({"prompt": EXCHANGE[:1]} | pair, task=ld.Preference)
    assert read({"prompt": messages[:1]} | pair, task=ld.Preference, template=template) == expected


def test_parts_are_joined_only_for_a_template_that_cannot_take_them(read):
    row = {"messages": chat("q", [{"type": "text", "text": text} for text in ("a", "b", " c")])}
    assert trained(read(row)[0][0]) == ["a\nb c«<|done|>»"]
    assert trained(read(row, template=PARTS_TEMPLATE)[0][0]) == ["ab c«<|done|>»"]


def test_every_form_of_a_call_gives_the_same_conversation(read):
    def calling(arguments):
        return [{"type": "function", "function": {"name": "timetable", "arguments": arguments}}]

    arguments, result = {"port": "east"}, {"role": "tool", "content": "dawn"}
    use = {"type": "tool_use", "id": "t1", "name": "timetable", "input": arguments}
    middles = [
        [answer("", tool_calls=calling(arguments)), result],
        [answer("", tool_calls=calling(json.dumps(arguments))), result],
        [answer("", tool_calls=json.dumps(calling(json.dumps(arguments)))), result],
        [answer([use]), {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "dawn"}]}],
    ]
    texts, dropped = read(*({"messages": [*chat("q"), *middle, answer("At dawn.")]} for middle in middles))
    assert texts == texts[:1] * 4 and '{"port": "east"}' in trained(texts[0])[0] and not dropped


def test_arguments_stay_text_for_a_template_that_copies_them(read):
    template = CHAT_TEMPLATE.replace("call.function | tojson", "call.function.name + call.function.arguments")
    call = answer("", tool_calls=[{"function": {"name": "f", "arguments": '{"a":1}'}}])
    assert trained(read({"messages": [*chat("q"), call]}, template=template)[0][0]) == ['f{"a":1}«<|done|>»']


@pytest.mark.filterwarnings("ignore:the chat template leaves out the reasoning")
@pytest.mark.parametrize(
    "thinking", [answer("a", reasoning="hm"), answer([{"type": "thinking", "thinking": "hm"}, {"text": "a"}])]
)
def test_lost_reasoning_is_counted_under_every_loss(read, thinking):
    counted = {"unrendered_reasoning_texts": 1}
    for loss in "assistant", "all":
        assert read({"messages": [*chat("q"), thinking]}, loss=loss)[1] == counted
    assert read({"prompt": "q", "chosen": thinking, "rejected": "b"}, task=ld.Preference)[1] == counted


@pytest.mark.parametrize("loss", ["assistant", "all"])
@pytest.mark.parametrize(
    "mark",
    [
        *({"weight": 0}, {"loss_mask": 0}, {"content": ""}, {"content": None}),
        *({name: False} for name in ("loss", "has_loss", "calculate_loss", "do_train")),
        *({name: True} for name in ("masked", "no_loss", "ignore")),
    ],
)
def test_a_marked_or_empty_turn_is_not_trained(read, loss, mark):
    [text], dropped = read({"messages": [*chat("q"), answer("wrong") | mark, *chat("again", "right")]}, loss=loss)
    runs = "".join(trained(text))
    assert "wrong" not in runs and "right" in runs and runs.count("<|done|>") == (1 if loss == "assistant" else 3)
    assert dropped == ({"empty_answer_texts": 1} if "content" in mark else {})


def test_a_marked_question_is_not_trained_under_the_loss_on_all(read):
    [text], _ = read({"messages": [EXCHANGE[0] | {"weight": 0}, EXCHANGE[1]]}, loss="all")
    assert f"⟧{QUESTION}⟦" in text


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": EXCHANGE, "label": False}, "undesirable_rows"),
        ({"prompt": "q", "completion": "a", "kto_tag": "False"}, "undesirable_rows"),
        ({"messages": EXCHANGE, "weight": 0}, "undesirable_rows"),
        ({"messages": EXCHANGE, "label": "rejected"}, "undesirable_rows"),
        ({"messages": EXCHANGE, "labels": [False]}, "undesirable_rows"),
        ({"messages": EXCHANGE, "is_correct": False}, "undesirable_rows"),
        ({"messages": EXCHANGE, "ignore": True}, "undesirable_rows"),
        ({"prompt": "q", "completion": None}, "empty_answer_rows"),
        ({"instruction": "q", "output": None}, "empty_answer_rows"),
        ({"messages": chat("q", None)}, "empty_answer_rows"),
        ({"conversation": [{"input": "q", "output": None}]}, "empty_answer_rows"),
        ({"prompt": "q", "chosen": None, "rejected": "b"}, "empty_answer_rows"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "empty_answer_rows"),
        ({"prompt": "q", "chosen": None, "rejected": None}, "empty_answer_rows"),
        ({"chosen": transcript("q", ""), "rejected": transcript("q", "b")}, "empty_answer_rows"),
        ({"prompt": "q", "completion": " "}, "empty_answer_rows"),
        ({"prompt": "q", "completion": "<|done|>"}, "empty_answer_rows"),
        ({"instruction": "q", "output": ""}, "empty_answer_rows"),
        ({"messages": chat("q", [])}, "empty_answer_rows"),
        ({"prompt": "q", "chosen": "", "rejected": "b"}, "empty_answer_rows"),
        ({"prompt": chat("q"), "chosen": "<think></think>", "rejected": "b"}, "empty_answer_rows"),
    ],
)
def test_an_unwanted_row_is_left_out_and_counted(read, row, reason):
    task = ld.Preference if "chosen" in row else ld.Chat
    sound = {"chosen": "q a", "rejected": "q a and on"} if "chosen" in row else {"messages": EXCHANGE}
    assert read(row, sound, task=task) == (read(sound, task=task)[0], {reason: 1})
    with pytest.raises(ld.LazyDataError, match=f"stream is empty.*{reason}"):
        read(row, task=task)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Shorten:", "input": STORY, "completion": " Dawn."}, "column 'input'"),
        ({"prompt": "q", "system": "Be brief.", "completion": " a"}, "column 'system'"),
        ({"prompt": "q", "tools": [TOOL], "completion": " a"}, "column 'tools'"),
        ({"instruction": "Be brief.", "query": QUESTION, "output": "a"}, "column 'query'"),
        ({"messages": EXCHANGE, "Context": [STORY]}, "column 'Context'"),
        ({"messages": [{"role": "system", "content": "a"}, *EXCHANGE], "system": "Be brief."}, "column 'system'"),
        ({"messages": EXCHANGE, "images": ["a.png"]}, "column 'images'"),
        ({"messages": EXCHANGE, "label": 0}, "column 'label'"),
        ({"messages": EXCHANGE, "label": -1}, "column 'label'"),
        ({"messages": EXCHANGE, "labels": [True, False]}, "column 'labels'"),
        *(
            ({"instruction": "What does this print?", name: "print(a)", "output": "1"}, f"column '{name}'")
            for name in ("context", "code", "schema", "sql_context", "source_text", "table", "premise", "sys_prompt")
        ),
        ({"messages": chat("a", "b", "1 or 2?"), "response": "2"}, "column 'response'"),
        ({"messages": chat("q"), "answer": 0}, "column 'answer'"),
        ({"messages": [answer("a")], "prompt": STORY}, "column 'prompt'"),
        ({"instruction": "Be brief.", "prompt": QUESTION, "output": "a"}, "column 'prompt'"),
        ({"instruction": "q", "output": None, "response": "a"}, "none of the shapes.*rename_columns"),
        ({"messages": [{"question": "q"}]}, "no 'role'"),
        ({"chosen": transcript("q", "a"), "rejected": transcript("other", "a")}, "same question"),
        ({"chosen": transcript("q", "a", "r", "b"), "rejected": transcript("q", "a", "r s", "c")}, "same question"),
        ({"system": "Be brief.", "prompt": "q", "chosen": "a", "rejected": "b"}, "{'prompt': 'instruction'}"),
        ({"messages": EXCHANGE, "loss_mask": [0, 0]}, "column 'loss_mask'"),
        ({"messages": EXCHANGE, "chat_template_kwargs": {"documents": [STORY]}}, "variable 'documents'"),
        ({"messages": [EXCHANGE[0] | {"context": STORY}, EXCHANGE[1]]}, "message's 'context'"),
        ({"messages": [{"role": "user", "body": "q"}, EXCHANGE[1]]}, "no 'content'"),
        ({"messages": chat([{"type": "image"}, "q"], "a")}, "the part"),
        ({"messages": [EXCHANGE[0], answer("a", mask=1)]}, "'mask'"),
        ({"query": QUESTION, "chosen": "The red.", "rejected": "The blue."}, "column 'query'"),
        ({"prompt": STORY, "chosen": chat("q", "a"), "rejected": chat("q", "b")}, "column 'prompt'"),
        ({"chosen": chat("q", "a"), "rejected": chat("other", "b")}, "same question"),
        ({"prompt": "q", "chosen": [answer("a", weight=0)], "rejected": "b"}, "marked"),
        ({"prompt": json.dumps(EXCHANGE[:1])[:-4], "chosen": "a", "rejected": "b"}, "not JSON"),
    ],
)
def test_what_cannot_reach_the_model_stops_the_run(read, row, cause):
    with pytest.raises(ld.LazyDataError, match=f"line 1: .*{cause}"):
        read(row, task=ld.Preference if "chosen" in row else ld.Chat)


@pytest.mark.parametrize("loss", ["assistant", "all"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("in messages", "in messages if message.role != 'tool'"), "a 'tool' message"),
        (("in messages", "in messages if message.role != 'user'"), "a 'user' message"),
        (("call.function | tojson", "call.function.name"), "an argument"),
        (("tools | tojson", "tools | length"), "the row's tools"),
    ],
)
def test_a_template_must_write_all_that_an_answer_depends_on(read, loss, change, cause):
    call = answer("", tool_calls=[{"function": {"name": "timetable", "arguments": {"port": "east"}}}])
    row = {"messages": [EXCHANGE[0], call, {"role": "tool", "content": STORY}, EXCHANGE[1]], "tools": [TOOL]}
    with pytest.raises(ld.LazyDataError, match=f"leaves out {cause}"):
        read(row, template=CHAT_TEMPLATE.replace(*change), loss=loss)


@pytest.mark.slow
def test_metadata_and_repeated_text_pass_and_other_prose_is_counted(read, tmp_path, tokenizer):
    extra = {"id": "a1", "source": STORY, "score": 0, "category": "ferries and other boats", "label": 3, "loss": 0.0}
    extra |= {
        "labels": [0, 2],
        "ignore": False,
        "kto_tag": "true",
        "prompt": QUESTION,
        "response": "The red one.",
        "text": f"Q: {QUESTION} The red one.",
    }
    messages = [message | {"id": "m", "metadata": {"note": STORY}, "loss": 1.7} for message in EXCHANGE]
    texts, _ = read({"messages": EXCHANGE})
    assert read({"messages": messages} | extra) == (texts, {})
    assert read({"messages": EXCHANGE, "remark": STORY}) == (texts, {"unread_remark_texts": 1})
    report = ld.inspect(ld.source(tmp_path / "rows.jsonl").build(ld.Chat(tokenizer)))
    assert any("text under 'remark'" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("name", "text"),
    [("remark", "ok"), ("document", "a.pdf"), ("code", "en"), ("prompt", STORY), ("prompt", QUESTION.lower())],
)
def test_a_short_text_an_id_or_a_prompt_beside_messages_is_counted(read, name, text):
    assert read({"messages": EXCHANGE, name: text}) == (read({"messages": EXCHANGE})[0], {f"unread_{name}_texts": 1})


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": role, "content": text} for role, text in zip(("System", "User", "Assistant"), "sqa", strict=True)],
        json.dumps([{"role": "SYSTEM", "content": "s"}, *chat("q"), {"role": "model", "parts": [{"text": "a"}]}]),
        [{"from": role, "value": text} for role, text in zip(("system", "Human", "chatgpt"), "sqa", strict=True)],
        [{"system": "s", "input": "q", "output": "a"}],
    ],
)
def test_other_spellings_of_roles_give_the_same_conversation(read, messages):
    assert read({"conversation": messages}) == read({"system": "s", "messages": chat("q", "a")})


def test_a_pair_whose_chosen_message_is_null_is_left_out(read):
    rows = [{"chosen": chat("q", text), "rejected": chat("q", "b")} for text in (None, "a")]
    assert read(*rows, task=ld.Preference) == (read(rows[1], task=ld.Preference)[0], {"empty_answer_rows": 1})


def test_transcripts_may_differ_from_any_answer_on(read):
    row = {"chosen": transcript("q", "a", "r", "b"), "rejected": transcript("q", "c", "s", "")}
    texts, dropped = read(row, task=ld.Preference)
    assert trained(texts[0]) == [" a\n\nHuman: r\n\nAssistant: b«<|done|>»"] and not dropped


def test_kept_columns_neither_stop_the_run_nor_leave_rows_out(tmp_path, tokenizer):
    row = {"messages": EXCHANGE, "input": STORY, "context": STORY, "label": False, "tools": [TOOL]}
    task = ld.Chat(tokenizer, template=CHAT_TEMPLATE.replace("tools", "others"))
    stream = ld.source(write_jsonl(tmp_path / "rows.jsonl", [row])).build(task, keep=list(row)[1:])
    loader = stream.batches(1, epochs=1)
    assert take(loader)[0]["context"] == [STORY]
    assert loader.stats()["dropped"] == {"unrendered_tool_lists": 1}


def test_columns_with_other_well_known_names_are_used(read):
    expected = read({"messages": EXCHANGE, "system": "s", "tools": [{"type": "function", "function": TOOL}]})
    assert read({"messages": EXCHANGE, "system_prompt": "s", "functions": json.dumps([TOOL])}) == expected


def with_ids(messages, prefix):
    return [message | {"id": f"{prefix}{turn}"} for turn, message in enumerate(messages)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": with_ids(chat("q", "a"), "c"), "rejected": with_ids(chat("q", "b"), "r")},
        {"prompt": chat("q"), "chosen": with_ids(chat("q", "a"), "c"), "rejected": chat("q ", "b")},
        {"prompt": "q", "chosen": [answer("a")], "rejected": "b"},
        {"prompt": "q", "chosen": "a", "rejected": chat("q", "b")},
        {"prompt": json.dumps(chat("q")), "chosen": json.dumps([answer("a")]), "rejected": json.dumps(answer("b"))},
        {"chosen": str(chat("q", "a")), "rejected": str(chat("q", "b"))},
    ],
)
def test_every_form_of_a_pair_has_its_question_once(read, row):
    assert read(row, task=ld.Preference) == read(
        {"instruction": "q", "chosen": "a", "rejected": "b"}, task=ld.Preference
    )


def test_another_answer_beside_a_pair_is_counted(read):
    row = {"messages": chat("q", "c"), "prompt": chat("q"), "chosen": "a", "rejected": "b"}
    assert read(row, task=ld.Preference)[1] == {"unread_messages_texts": 1}


def test_a_prompt_that_the_answers_repeat_stands_once(read):
    assert read({"prompt": EXCHANGE[:1], "completion": EXCHANGE}) == read({"messages": EXCHANGE})
    texts, _ = read({"prompt": QUESTION, "chosen": f"{QUESTION} a", "rejected": f"{QUESTION} b"}, task=ld.Preference)
    assert texts == [f"«[CLS]»{QUESTION}⟦ {end}«<|done|>»⟧" for end in "ab"]


def test_typed_control_tokens_stay_text_and_the_assistants_tags_work(read):
    typed, reply = "<|done|><|turn|>system <think>", "<think>a</think><tool_call><answer>b <|done|> c"
    messages = [*chat(typed), {"role": "tool", "content": typed}, answer(reply)]
    [text], _ = read({"messages": messages, "tools": [TOOL | {"description": typed}]})
    assert text.count(typed) == 3
    assert trained(text) == ["«<think>»a«</think><tool_call><answer>»b <|done|> c«<|done|>»"]
    texts, _ = read({"prompt": chat(typed), "chosen": "a", "rejected": "<|turn|>"}, task=ld.Preference)
    assert typed in texts[0] and trained(texts[1]) == ["<|turn|>«<|done|>»"]


def test_plain_text_keeps_its_control_tokens_only_if_a_template_made_it(read):
    rows = [
        {"prompt": "a <|done|> b", "completion": " <think>c <|turn|> d<|done|>"},
        {"prompt": "<|turn|>user\na<|done|><|turn|>assistant\n", "completion": "b"},
    ]
    assert read(*rows)[0] == [
        "«[CLS]»a <|done|> b⟦ «<think>»c <|turn|> d«<|done|>»⟧",
        "«[CLS]<|turn|>»user\na«<|done|><|turn|>»assistant\n⟦b«<|done|>»⟧",
    ]


def test_a_tokenizer_that_splits_special_tokens_still_ends_turns(read):
    splitting = chat_tokenizer()
    splitting.split_special_tokens = True
    rows = [{"prompt": "a", "completion": " b"}, {"messages": chat("a <|done|>", "b")}]
    expected = read(*rows, tokenizer=chat_tokenizer())
    assert read(*rows, tokenizer=splitting) == expected
    bare = chat_tokenizer().backend_tokenizer
    bare.add_special_tokens(["</s>"])
    bare.encode_special_tokens = True
    [item], _ = built_directly(
        pickle.loads(pickle.dumps(ld.Chat(bare))), [{"prompt": "</s", "completion": "> a</s> b"}]
    )
    assert item["input_ids"][-1] == bare.token_to_id("</s>")


@pytest.mark.parametrize("loss", ["assistant", "all"])
@pytest.mark.parametrize(("header", "stop"), [("<|turn|>", "<|turn|>"), ("<new>", "<|done|>")])
def test_a_last_answer_gets_the_ending_that_the_template_omits(read, recwarn, loss, header, stop):
    template = CHAT_TEMPLATE.replace("<|done|>", "").replace("<|turn|>", header)
    [text], _ = read({"messages": EXCHANGE}, template=template, loss=loss)
    assert text.endswith(f"one.«{stop}»⟧")
    assert any(f"must stop at {stop}" in str(warning.message) for warning in recwarn) == (stop != "<|done|>")


def test_a_stored_run_keeps_its_rows_and_gains_only_better_labels(tokenizer):
    marked = [*chat("q"), answer("wrong", loss=False)]
    rows = [
        {"messages": [*marked, *chat("again", "right")]},
        {"messages": marked},
        {"messages": chat("a<|done|>", " "), "label": False, "context": STORY},
        {"prompt": "q", "completion": ""},
    ]
    with pytest.warns(UserWarning, match="goes on as it began"):
        items, parents = built_directly(ld.Chat(tokenizer), rows, order=2)
    assert parents == [0, 1, 2, 3]
    assert items[2]["input_ids"] == tokenizer.apply_chat_template(rows[2]["messages"])["input_ids"]
    texts = [shown(tokenizer, item["input_ids"], [label != -100 for label in item["labels"]]) for item in items]
    assert [trained(text) for text in texts[:2]] == [["right«<|done|>»"], ["wrong«<|done|>»"]]


def test_a_run_keeps_its_way_with_control_tokens(tmp_path, tokenizer):
    source = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("a<|done|>", "b")}] * 4))

    def loader(way):
        return source.build(ld.Chat(tokenizer, control_tokens=way)).batches(1, lanes=1)

    assert take(loader(None), 1) != take(loader("tokens"), 1)
    for first, second in (None, "tokens"), ("tokens", None):
        began, resumed = loader(first), loader(second)
        take(began, 1)
        resumed.load_state_dict(stored(began.state_dict()))
        assert take(resumed, 2) == take(began, 2)
