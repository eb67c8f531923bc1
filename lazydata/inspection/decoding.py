"""One row of a batch as text, in stretches that each have one role."""

from dataclasses import dataclass
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any, Literal

import numpy as np

from lazydata.tasks.causal import Causal
from lazydata.tasks.chat.chat import Chat
from lazydata.tasks.classify import Classify
from lazydata.tasks.isolation import BATCH_KEYS
from lazydata.tasks.layout import IDS
from lazydata.tasks.masking import IGNORED
from lazydata.tasks.seq2seq import Seq2Seq
from lazydata.tasks.spans import Spans
from lazydata.tasks.tag import Tag
from lazydata.tasks.tokenizing import TokenizingTask

Role = Literal["first", "second", "special", "unknown", "masked", "label", "answer", "trained"]
_CELL_CHARACTERS = 400


@dataclass
class Stretch:
    """Some text with one role.

    `first` and `second` are plain text of alternating segments. A `masked` stretch is followed by its `label`.
    """

    role: Role
    text: str


@dataclass
class Instance:
    """An item of a batch as people are shown it: where its rows are, facts about it, and its text."""

    title: str
    places: list[str]
    facts: list[str]
    lines: dict[str, list[Stretch]]


def decode_row(values: dict[str, Any], index: int) -> dict[str, list[Stretch]]:
    """Return the columns of a row, or of an instance that a user's own task has built, as text."""
    cells = {name: str(_cell(column, index)) for name, column in values.items() if not isinstance(column, str)}
    return {
        name: [Stretch("first", cell[:_CELL_CHARACTERS] + "…" * (len(cell) > _CELL_CHARACTERS))]
        for name, cell in cells.items()
    }


def _cell(column: Any, index: int) -> Any:
    return column[index] if isinstance(column, list) else column[index].tolist()


def decode_instance(
    task: TokenizingTask, values: dict[str, Any], index: int, length: int, kept: list[str]
) -> tuple[list[str], dict[str, list[Stretch]]]:
    """Return facts about row `index` of a batch, which has `length` tokens before its padding, and its text."""
    if task.layout.paired:
        return _decode_pair(task, values, index, kept)
    row = {name: column[index].numpy() for name, column in values.items() if name not in (*kept, *BATCH_KEYS, "task")}
    seen = row[IDS][:length]
    facts = [f"{length} tokens", f"{len(row[IDS]) - length} of padding"]
    segments = _documents(seen, task._end) if isinstance(task, Causal) else _segments(row, "encoder")
    roles = _roles(task, seen, segments)
    ids = seen
    if task.layout.masking:
        labels = row["labels"][:length]
        ids = np.where(labels == IGNORED, seen, labels)
        roles[labels != IGNORED] = "label"
        facts.append(f"{np.count_nonzero(labels != IGNORED)} to predict")
    if "sentence_order_label" in row:
        facts.append("label 1 (swapped)" if row["sentence_order_label"] else "label 0 (in order)")
    if "start_positions" in row:
        start, end = int(row["start_positions"]), int(row["end_positions"])
        # Without an answer both point at the class token or, if there is none, at the start of the question.
        if roles[start] != "special" and (start or task._options["order"] == "xlnet"):
            roles[start : end + 1] = "answer"
            facts.append(f"answer at tokens {start} to {end}")
        else:
            facts.append(f"no answer in this window (label {start})")
    if task.layout.labels:
        labels_are = "labels are the next tokens" if task.layout.shifted else "labels equal the ids"
        facts.append(labels_are + ", but for each document's first" * task.layout.isolate)
    if isinstance(task, Chat):
        roles[is_trained := np.roll(row["labels"][:length], task.layout.shifted) != IGNORED] = "trained"
        facts.append(f"{np.count_nonzero(is_trained)} trained")
    if isinstance(task, Classify) and "labels" in row:
        facts.append(f"label {row['labels']} ({task._options['labels'][row['labels']]})")
    facts += _kept_facts(values, index, kept)
    lines = {"input": _stretches(task, ids, seen, roles)}
    if isinstance(task, Tag):
        lines["tags"] = _tagged_words(task, seen, row["labels"][:length])
    if isinstance(task, Seq2Seq | Spans):
        target = row["labels"][row["labels"] != IGNORED]
        lines["target"] = _stretches(task, target, target, _roles(task, target, _segments(row, "decoder")))
    return facts, lines


def _decode_pair(
    task: TokenizingTask, values: dict[str, Any], index: int, kept: list[str]
) -> tuple[list[str], dict[str, list[Stretch]]]:
    facts, lines = [], {}
    for name, row in ("chosen", index), ("rejected", index + len(values[IDS]) // 2):
        ids = values[IDS][row, : values["attention_mask"][row].sum()].numpy()
        roles = _roles(task, ids, np.zeros_like(ids))
        roles[values["completion_mask"][row, : len(ids)].numpy() > 0] = "trained"
        facts.append(f"{len(ids)} tokens {name}")
        lines[name] = _stretches(task, ids, ids, roles)
    return facts + _kept_facts(values, index, kept), lines


def _tagged_words(task: Tag, ids: np.ndarray, labels: np.ndarray) -> list[Stretch]:
    """Return the text from each labelled token up to the next, followed by its tag."""
    starts = np.flatnonzero(labels != IGNORED).tolist()
    stretches: list[Stretch] = []
    for start, stop in pairwise([*starts, len(ids) - len(task._template.ids[1])]):
        word = " " * bool(stretches) + task._encoder.tokenizer.decode(ids[start:stop].tolist()).strip()
        stretches += [Stretch("first", word), Stretch("trained", task._classes.names[labels[start]])]
    return stretches


def _kept_facts(values: dict[str, Any], index: int, kept: list[str]) -> list[str]:
    return [f"{name} {_cell(values[name], index)!r:.60}" for name in kept]


def _documents(ids: np.ndarray, end_id: int) -> np.ndarray:
    """Return the number of the document that each token belongs to."""
    return np.append(0, np.cumsum(ids[:-1] == end_id))


def _segments(row: dict[str, np.ndarray], stack: str) -> np.ndarray:
    """Return a number for each position, which is even and odd in turn from one segment to the next."""
    if f"{stack}_segment_ids" in row:
        return row[f"{stack}_segment_ids"] - 1
    if "position_ids" in row:
        return np.cumsum(row["position_ids"] == 0) - 1
    return row.get("token_type_ids", np.zeros_like(row[IDS if stack == "encoder" else "labels"]))


def _roles(task: TokenizingTask, ids: np.ndarray, segments: np.ndarray) -> np.ndarray:
    roles = np.where(segments[: len(ids)] % 2, "second", "first").astype(object)
    roles[np.isin(ids, task._vocabulary.special_ids)] = "special"
    roles[ids == task._vocabulary.unknown_id] = "unknown"
    return roles


def _stretches(task: TokenizingTask, ids: np.ndarray, seen: np.ndarray, roles: np.ndarray) -> list[Stretch]:
    """Return the text of `ids` in stretches of one role. `seen` has the ids as the model sees them, with masks.

    A token's text depends on its neighbours, so each stretch is cut out of the text of the whole.
    """
    decode = task._encoder.tokenizer.decode
    whole, stretches, start, done = decode(ids.tolist()), [], 0, 0
    for role, members in groupby(roles):
        stop = start + len(list(members))
        shared = commonprefix([whole, decode(ids[:stop].tolist())])  # noqa: RUF071 - By characters, as wanted.
        end = max(done, len(shared))
        text = whole[done:end]
        if role not in ("first", "second") and text.strip(" ") and text[0] == " ":
            stretches.append(Stretch("first", " "))
            text = text[1:]
        if role == "label":
            stretches.append(Stretch("masked", "".join(decode([token]).strip() for token in seen[start:stop].tolist())))
        stretches.append(Stretch(role, text))
        start, done = stop, end
    return stretches
