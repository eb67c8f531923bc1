"""Finding each question's answer among the tokens of its context."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.buffers import REFUSALS, Offsets, utf8
from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.text.encoder import Tokens
from lazydata.text.vocabulary import BLANK

# What became of an answer. From MISSING on, the question cannot be labelled.
UNANSWERABLE, FOUND, REPAIRED, MISSING, AMBIGUOUS, TOKENLESS = range(6)


def first_answers(rows: pa.RecordBatch, name: str) -> tuple[pa.Array, Offsets]:
    """Return each row's first answer without surrounding whitespace ("" for none), and its start (negative if none)."""
    column = rows.column(name)
    if column.null_count == len(column):
        return pa.repeat(pa.scalar("", pa.large_string()), len(column)), np.full(len(column), -1, np.int64)
    try:
        texts = _firsts(_field(column, "text"), pa.large_string()).fill_null("")
        starts = _firsts(_field(column, "answer_start"), pa.int64()).fill_null(-(1 << 62))
    except (*REFUSALS, TypeError) as error:
        raise LazyDataError(
            f"column {name!r} holds {column.type}, not answers; "
            'convert it with .map to {"text": [strings], "answer_start": [whole numbers]}'
        ) from error
    indents = pc.subtract(pc.utf8_length(texts), pc.utf8_length(pc.utf8_ltrim_whitespace(texts)))
    return pc.utf8_trim_whitespace(texts), starts.to_numpy() + indents.to_numpy()


def locate_answers(
    answers: pa.Array, starts: Offsets, contexts: pa.Array, context_of: Offsets, tokens: Tokens, traits: np.ndarray
) -> tuple[Offsets, Offsets, Offsets]:
    """Return each answer's outcome, and its first and last token counted from the start of the context, or -1.

    Answer `i` belongs to `contexts[context_of[i]]`; `tokens` and `traits` are those of `contexts`. An answer that is
    not at its start is repaired if the context holds its text exactly once.
    """
    outcomes, starts = _place(*utf8(answers), starts, *utf8(contexts), context_of)
    ends = starts + pc.utf8_length(answers).to_numpy()
    firsts, lasts = _cover(outcomes, starts, ends, context_of, tokens.bounds, tokens.starts, tokens.ends, traits)
    return outcomes, firsts, lasts


def _field(answers: pa.Array, name: str) -> pa.Array:
    """Return the field `name` as a list for each row, from an object of lists, a list of objects or one object."""
    if isinstance(answers, pa.ListArray | pa.LargeListArray):
        if answers.type.value_type == pa.null():
            return answers
        return type(answers).from_arrays(answers.offsets, pc.struct_field(answers.values, name))
    values = pc.struct_field(answers, name)
    if pa.types.is_nested(values.type):
        return values
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1), values)


def _firsts(lists: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return the first item of each list, or null where the list is empty or null."""
    lists = lists.cast(pa.large_list(kind))
    filled = pc.list_value_length(lists).fill_null(0).to_numpy() > 0
    return lists.values.take(pa.array(lists.offsets.to_numpy()[:-1], mask=~filled))


@kernel
def _place(
    answers: NDArray[np.uint8],
    answer_offsets: Offsets,
    claimed: Offsets,
    contexts: NDArray[np.uint8],
    context_offsets: Offsets,
    context_of: Offsets,
) -> tuple[Offsets, Offsets]:
    """Return each answer's outcome, and the character at which it really starts."""
    outcomes, starts = np.full(len(claimed), UNANSWERABLE, np.int64), np.zeros(len(claimed), np.int64)
    for row in range(len(claimed)):
        answer = answers[answer_offsets[row] : answer_offsets[row + 1]]
        if not len(answer):
            continue
        context = contexts[context_offsets[context_of[row]] : context_offsets[context_of[row] + 1]]
        place, character = -1, -1
        while character < claimed[row] and place + len(answer) < len(context):
            place += 1
            character += context[np.uint64(place)] & 0xC0 != 0x80
        same = 0
        while character == claimed[row] >= 0 and same < len(answer) and context[place + same] == answer[same]:
            same += 1
        outcomes[row], starts[row] = (FOUND, character) if same == len(answer) else _search(answer, context)
    return outcomes, starts


@kernel
def _search(answer: NDArray[np.uint8], context: NDArray[np.uint8]) -> tuple[int, int]:
    """Return the outcome for a misplaced answer, and the character at which it starts if that is REPAIRED.

    Knuth, Morris and Pratt's method: a plain search is quadratic when a long answer nearly matches everywhere.
    """
    borders = np.zeros(len(answer) + 1, np.int64)  # For each prefix, the longest shorter one that also ends it.
    character = same = 0
    for place in range(len(answer)):
        character -= answer[place] & 0xC0 != 0x80
        while same and answer[place] != answer[same]:
            same = borders[same]
        same += place > 0 and answer[place] == answer[same]
        borders[place + 1] = same
    outcome, start, same = MISSING, 0, 0
    for byte in context:
        character += byte & 0xC0 != 0x80  # Where an answer that ends here would start.
        while same and byte != answer[same]:
            same = borders[same]
        same += byte == answer[same]
        if same == len(answer):
            if outcome == REPAIRED:
                return AMBIGUOUS, 0
            outcome, start, same = REPAIRED, character, borders[same]
    return outcome, start


@kernel
def _cover(
    outcomes: Offsets,
    starts: Offsets,
    ends: Offsets,
    context_of: Offsets,
    bounds: Offsets,
    token_starts: NDArray[np.int32],
    token_ends: NDArray[np.int32],
    traits: NDArray[np.uint8],
) -> tuple[Offsets, Offsets]:
    """Return the first and last token that share a character with each answer. Mark those with none in `outcomes`."""
    firsts, lasts = np.full(len(starts), -1, np.int64), np.full(len(starts), -1, np.int64)
    for row in range(len(starts)):
        if outcomes[row] != FOUND and outcomes[row] != REPAIRED:
            continue
        low = bounds[context_of[row]]
        for token in range(low, bounds[context_of[row] + 1]):
            # SentencePiece gives a lone word marker the offsets of the character after it.
            if token_ends[token] > starts[row] and token_starts[token] < ends[row] and not traits[token] & BLANK:
                lasts[row] = token - low
                if firsts[row] < 0:
                    firsts[row] = token - low
        if firsts[row] < 0:
            outcomes[row] = TOKENLESS
    return firsts, lasts
