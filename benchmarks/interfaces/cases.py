"""Each task and step on text, as lazydata does it and as a user of streaming `datasets` would."""

import random
import re
import unicodedata
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from interfaces.inputs import TAGS

LENGTH = 512
ENCODER, DECODER = "google-bert/bert-base-multilingual-cased", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "FacebookAI/xlm-roberta-base"  # T5's own tokenizer knows no Hindi.
Batch = dict[str, list[Any]]


class Case(NamedTuple):
    file: str
    tokenizer: str | None
    ours: Callable[[Any, Any, Any, Path], Any]
    """Makes the stream, of `lazydata`, the rows, the tokenizer and the folder."""
    theirs: Callable[[Any, Path], Callable[[Batch], Batch]] | None
    """Makes the function for a batched `map`, of the tokenizer and the folder. None where `datasets` has no way."""
    collator: str = "DataCollatorForSeq2Seq"


def _blocks(tokenizer: Any, batch: Batch, length: int) -> list[list[int]]:
    documents = tokenizer(batch["text"], add_special_tokens=False, verbose=False)["input_ids"]
    ids = list(chain.from_iterable([*document, tokenizer.eos_token_id] for document in documents))
    return [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]


def causal(tokenizer: Any, batch: Batch) -> Batch:
    blocks = _blocks(tokenizer, batch, LENGTH)
    return {"input_ids": blocks, "labels": blocks}


def spans(tokenizer: Any, batch: Batch) -> Batch:
    import numpy as np

    rng, inputs, labels = np.random.default_rng(), [], []
    for block in map(np.array, _blocks(tokenizer, batch, 568)):
        kept, noise = (np.diff([0, *np.sort(rng.choice(n - 1, 27, replace=False)) + 1, n]) for n in (483, 85))
        parts = np.split(block, np.cumsum(np.column_stack([kept, noise]))[:-1])
        marks = len(tokenizer) - 1 - np.arange(28)[:, None]
        inputs.append(np.concatenate([*chain(*zip(parts[::2], marks, strict=True)), [tokenizer.eos_token_id]]))
        labels.append(np.concatenate([*chain(*zip(marks, parts[1::2], strict=True)), [tokenizer.eos_token_id]]))
    return {"input_ids": inputs, "labels": labels}


def masked(tokenizer: Any, batch: Batch) -> Batch:
    found = tokenizer(batch["text"], truncation=True, max_length=LENGTH, return_overflowing_tokens=True)
    return {"input_ids": found["input_ids"]}


def sentence_order(tokenizer: Any, batch: Batch) -> Batch:
    firsts, seconds, labels = [], [], []
    for sentences in (re.split(r"(?<=[.!?।])\s+", text) for text in batch["text"]):
        cut, is_swapped = random.randint(1, max(len(sentences) - 1, 1)), random.random() < 0.5
        first, second = (" ".join(sentences[:cut]), " ".join(sentences[cut:]))[:: -1 if is_swapped else 1]
        firsts.append(first), seconds.append(second), labels.append(int(is_swapped))
    return {**tokenizer(firsts, seconds, truncation=True, max_length=LENGTH), "sentence_order_label": labels}


def answers(tokenizer: Any, batch: Batch) -> Batch:
    options = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
    found, starts, ends = tokenizer(batch["question"], batch["context"], **options), [], []
    for window, row in enumerate(found.pop("overflow_to_sample_mapping")):
        [start], [text] = batch["answers"][row]["answer_start"], batch["answers"][row]["text"]
        first, last = (found.char_to_token(window, at, 1) for at in (start, start + len(text) - 1))
        starts.append(first if first and last else 0), ends.append(last if first and last else 0)
    return {**found, "start_positions": starts, "end_positions": ends}


def pairs(tokenizer: Any, batch: Batch) -> Batch:
    return dict(tokenizer(batch["inputs"], text_target=batch["targets"], truncation=True, max_length=LENGTH))


def _templated(tokenizer: Any, conversations: list[Any], **options: Any) -> list[list[int]]:
    return tokenizer.apply_chat_template(conversations, truncation=True, max_length=2048, **options)["input_ids"]


def chat(tokenizer: Any, batch: Batch) -> Batch:
    """The prompt is tokenized by itself to find the labels, as TRL does for a template without tags."""
    whole = _templated(tokenizer, batch["messages"])
    prompts = _templated(tokenizer, [messages[:-1] for messages in batch["messages"]], add_generation_prompt=True)
    labels = [[-100] * len(prompt) + ids[len(prompt) :] for ids, prompt in zip(whole, prompts, strict=True)]
    return {"input_ids": whole, "labels": labels}


def preference(tokenizer: Any, batch: Batch) -> Batch:
    sides = zip(batch["prompt"] * 2, batch["chosen"] + batch["rejected"], strict=True)
    whole = _templated(tokenizer, [prompt + answer for prompt, answer in sides])
    prompts = _templated(tokenizer, batch["prompt"], add_generation_prompt=True) * 2
    labels = [[-100] * len(prompt) + ids[len(prompt) :] for ids, prompt in zip(whole, prompts, strict=True)]
    return {"input_ids": whole, "labels": labels}


def classes(tokenizer: Any, batch: Batch) -> Batch:
    return {**tokenizer(batch["text"], truncation=True, max_length=LENGTH), "labels": batch["label"]}


def tags(tokenizer: Any, batch: Batch) -> Batch:
    found, labels = tokenizer(batch["tokens"], is_split_into_words=True, truncation=True, max_length=LENGTH), []
    for row, names in enumerate(batch["tags"]):
        words = found.word_ids(row)
        neighbours = zip(words, [None, *words], strict=False)
        labels.append([-100 if word in (None, before) else TAGS.index(names[word]) for word, before in neighbours])
    return {**found, "labels": labels}


def normal_form(tokenizer: None, batch: Batch) -> Batch:
    return {"text": [unicodedata.normalize("NFC", text) for text in batch["text"]]}


def _runs_of(text: str) -> Any:
    words = re.findall(r"[\w\u0900-\u0963]+", text.lower())
    return zip(*(words[start:] for start in range(12)), strict=False)


def overlap(tokenizer: None, folder: Path) -> Callable[[Batch], Batch]:
    import json

    tests = (json.loads(line)["text"] for line in (folder / "test.jsonl").read_text().splitlines())
    runs = set(chain.from_iterable(map(_runs_of, tests)))
    return lambda batch: {"text": [text for text in batch["text"] if runs.isdisjoint(_runs_of(text))]}


def _plain(function: Callable[[Any, Batch], Batch]) -> Callable[[Any, Path], Callable[[Batch], Batch]]:
    return lambda tokenizer, folder: lambda batch: function(tokenizer, batch)


def _task(name: str, **options: Any) -> Callable[[Any, Any, Any, Path], Any]:
    return lambda ld, rows, tokenizer, folder: rows.build(getattr(ld, name)(tokenizer, **options))


_MASKING, _PADDING = "DataCollatorForLanguageModeling", "DataCollatorWithPadding"
CASES = {
    "Causal": Case("text", DECODER, _task("Causal", max_length=LENGTH), _plain(causal), "DefaultDataCollator"),
    "MLM": Case("text", ENCODER, _task("MLM", padding="longest"), _plain(masked), _MASKING),
    "SOP": Case("text", ENCODER, _task("SOP", padding="longest"), _plain(sentence_order), _MASKING),
    "Spans": Case("text", T5, _task("Spans"), _plain(spans), "DefaultDataCollator"),
    "QA": Case("qa", ENCODER, _task("QA", max_length=384, overlap=128, padding="longest"), _plain(answers), _PADDING),
    "Seq2Seq": Case("pairs", T5, _task("Seq2Seq", max_input=LENGTH, padding="longest"), _plain(pairs)),
    "Chat": Case("chat", DECODER, _task("Chat"), _plain(chat)),
    "Preference": Case("preference", DECODER, _task("Preference"), _plain(preference)),
    "Classify": Case("labelled", ENCODER, _task("Classify", labels=[0, 1, 2, 3]), _plain(classes), _PADDING),
    "Tag": Case("tagged", ENCODER, _task("Tag", labels=TAGS), _plain(tags), "DataCollatorForTokenClassification"),
    "normalize": Case("text", None, lambda ld, rows, *_: rows.normalize(), _plain(normal_form)),
    "clean": Case("text", None, lambda ld, rows, *_: rows.clean("gopher", language="de"), None),
    "exclude": Case("text", None, lambda ld, rows, _, folder: rows.exclude(ld.source(folder / "test.jsonl")), overlap),
}
OPTIONS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "Causal, shift": ("Causal", {"shift": True}, {}),
    "Causal, source_ids": ("Causal", {}, {"source_ids": True}),
    "MLM, max_tokens": ("MLM", {}, {"batch_size": None, "max_tokens": 32 * LENGTH}),
    "Chat, max_tokens": ("Chat", {}, {"batch_size": None, "max_tokens": 32 * LENGTH}),
    "Chat, pack": ("Chat", {"pack": True}, {}),
}
"""A task, with options for it and for `.batches` that should cost little."""
