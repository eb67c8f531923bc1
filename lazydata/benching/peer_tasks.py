"""What a user of `datasets` writes in place of a built-in task: a batched map over the tokenizer, and a collator."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from lazydata.benching.peer_steps import cut_documents
from lazydata.tasks.causal import Causal
from lazydata.tasks.chat.chat import Chat
from lazydata.tasks.classify import Classify
from lazydata.tasks.mlm import MLM
from lazydata.tasks.seq2seq import Seq2Seq
from lazydata.tasks.task import Task

Columns = dict[str, Any]


class NoEquivalent(Exception):
    """Says why a stream cannot be compared with `datasets`."""


class PeerTask(NamedTuple):
    columns: list[str]
    instances: Callable[[Columns], Columns]
    collate: Callable[[list[Columns]], Any]
    omits: str = ""
    """The work that lazydata does and this does not."""


def peer_task(task: Task) -> PeerTask:
    """Return the usual equivalent of `task`, or raise `NoEquivalent`."""
    if type(task) not in _WRITERS:
        known = ", ".join(kind.__name__ for kind in _WRITERS)
        raise NoEquivalent(f"bench has no datasets pipeline for {type(task).__name__}, only for {known}")
    built_in: Any = task
    if built_in._options.get("pack") or built_in._options.get("packing"):
        raise NoEquivalent("datasets does not pack whole instances; compare without packing")
    if (tokenizer := built_in._encoder.tokenizer.wrapper) is None:
        raise NoEquivalent("the usual collators need a transformers tokenizer, and this is a bare tokenizer.json")
    tokenizer = copy.deepcopy(tokenizer)  # Calls change its settings.
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = task.layout.pad_id
    return _WRITERS[type(task)](task, tokenizer)


def _texts(rows: Columns, column: str) -> list[str]:
    return [text or "" for text in rows[column]]


def _causal(task: Causal, tokenizer: Any) -> PeerTask:
    def instances(rows: Columns) -> Columns:
        texts = _texts(rows, task.columns[0])
        documents = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        return {"input_ids": [ids for ids in cut_documents(documents, length, task._end) if len(ids) == length]}

    def collate(batch: list[Columns]) -> Columns:
        ids = torch.from_numpy(np.array([instance["input_ids"] for instance in batch]))
        return {"input_ids": ids, "labels": ids.clone()}

    length = task._options["max_length"]
    return PeerTask(list(task.columns), instances, collate, "positions, and the last tokens of each call of map")


def _masked(task: MLM, tokenizer: Any) -> PeerTask:
    def instances(rows: Columns) -> Columns:
        cutting = {"truncation": True, "max_length": options["max_length"], "return_overflowing_tokens": True}
        encoded = tokenizer(_texts(rows, task.columns[0]), return_special_tokens_mask=True, **cutting)
        return {name: encoded[name] for name in ("input_ids", "special_tokens_mask")}

    options = task._options
    collator = transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm=bool(options["mask"]), mlm_probability=options["mask"], pad_to_multiple_of=task.layout.length
    )
    return PeerTask(list(task.columns), instances, collator, "cutting and masking by whole words")


def _classify(task: Classify, tokenizer: Any) -> PeerTask:
    def instances(rows: Columns) -> Columns:
        texts = (_texts(rows, column) for column in task._texts)
        encoded = dict(tokenizer(*texts, truncation=True, max_length=options["max_length"]))
        if options["label"] is not None:
            encoded["labels"] = [numbers.get(label, label) for label in rows[options["label"]]]
        return encoded

    options = task._options
    numbers = {label: number for number, label in enumerate(options["labels"])}
    collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=task.layout.length)
    return PeerTask(list(task.columns), instances, collator)


def _seq2seq(task: Seq2Seq, tokenizer: Any) -> PeerTask:
    def instances(rows: Columns) -> Columns:
        inputs, targets = (_texts(rows, column) for column in task.columns)
        encoded = tokenizer(inputs, truncation=True, max_length=task._options["max_input"])
        labels = tokenizer(text_target=targets, truncation=True, max_length=task._options["max_target"])
        return {**encoded, "labels": labels["input_ids"]}

    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return PeerTask(list(task.columns), instances, collator, "padding to a fixed length" if task.layout.length else "")


def _chat(task: Chat, tokenizer: Any) -> PeerTask:
    def instances(rows: Columns) -> Columns:
        options = {"chat_template": task._given.get("template"), **(task._given.get("variables") or {})}
        cutting = {"truncation": True, "max_length": task._options["max_length"]}
        return dict(tokenizer.apply_chat_template(rows["messages"], return_dict=True, **cutting, **options))

    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=task.layout.length)
    return PeerTask(["messages"], instances, collator, "finding the assistant's turns")


_WRITERS: dict[type[Task], Callable[[Any, Any], PeerTask]] = {
    Causal: _causal,
    MLM: _masked,
    Classify: _classify,
    Seq2Seq: _seq2seq,
    Chat: _chat,
}
