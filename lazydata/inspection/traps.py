"""Warnings about what spoils runs without any error."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from lazydata.inspection.report import Figures
from lazydata.order.budget import Budget
from lazydata.order.lane import counts_under
from lazydata.order.slots import repeated_work
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read
from lazydata.plan.job import Job
from lazydata.sources.survey import Survey
from lazydata.tasks.chat.templated import CONTROL_ROWS
from lazydata.tasks.task import Task
from lazydata.tasks.tokenizing import TokenizingTask
from lazydata.text.tokenizer import Tokenizer

UNKNOWN_SHARE = 0.01
PASSES = 4
INSTANCES_PER_ROW = 4
PADDING_SHARE = 0.5
DROPPED_SHARE = 0.05
WEIGHT_FACTOR = 2
_MOST_NAMED_SOURCES = 3
_STRIPPED_SHARE = 0.05
_SMALL_BYTES, _LARGE_BYTES = 1 << 20, 24 << 20
_FILES_PER_LANE = 32
_SAMPLE_CHARACTERS = 50_000
_INDIC_WORD = re.compile("[\u0900-\u0fff]+")  # Devanagari to Tibetan: here a combining mark is a letter, not an accent.


def figure_warnings(figures: Figures, budget: Budget) -> Iterator[str]:
    """Yield warnings about unknown tokens, repeated sources, narrow batches, padding and dropped data."""
    for source in figures.sources:
        if source.unknown_share > UNKNOWN_SHARE:
            yield (
                f"{source.unknown_share:.1%} of the tokens of '{source.name}' are unknown to the tokenizer. "
                "Use one that covers this text's language and script."
            )
        if source.passes > PASSES:
            remedy = "Lower its weight, or find more such data" if len(figures.sources) > 1 else "Find more data"
            yield (
                f"'{source.name}' is small ({source.epoch_rows:,} rows) and is repeated about "
                f"{source.passes:,.0f} times {figures.span_of_passes}, so the model may learn it by heart. {remedy}."
            )
    if figures.rows_per_batch < figures.items_per_batch / INSTANCES_PER_ROW:
        yield (
            f"A batch of {figures.items_per_batch:.0f} draws on only {figures.rows_per_batch:.1f} rows. Set a large "
            "`shuffle`. If that is done, the documents are long for this length: raise it, or split them."
        )
    if figures.padding_share > PADDING_SHARE:
        remedy = (
            "Set `max_tokens`, which puts like lengths together, or for masked text, seq2seq and chat `pack: true`."
        )
        if budget.tokens:
            remedy = "Each lane has too few instances to sort for this budget. Lower `max_tokens`, or use fewer lanes."
        yield f"{figures.padding_share:.0%} of all positions are padding. {remedy}"
    for dropped in figures.dropped:
        is_meant = dropped.reason.startswith(("filtered_rows", "other_split_rows", "excluded_rows", "min_", "max_"))
        if (dropped.share or 0) > DROPPED_SHARE and not is_meant:
            yield f"{dropped.share:.0%} is dropped as {dropped.reason}. Check the data and the task's options."


def weight_warnings(figures: Figures, plan: Stage) -> Iterator[str]:
    """Yield a warning if weights count rows or instances, and the sources' lengths make their tokens far from those."""
    misleading = []
    for source, (weight, unit) in zip(figures.sources, _weights(plan), strict=True):
        if unit is None or not source.token_share:
            continue
        # The sample's share of items is the weight, but for chance, a schedule or a later filter.
        shares = weight, source.row_share if unit == "rows" else source.instance_share
        if not min(shares) / WEIGHT_FACTOR <= source.token_share <= max(shares) * WEIGHT_FACTOR:
            factor = max(weight / source.token_share, source.token_share / weight)
            clause = f"'{source.name}' has a weight of {weight:.3g} but {source.token_share:.1%} of the tokens"
            misleading.append((factor, clause, unit))
    if misleading:
        worst = sorted(misleading, reverse=True)[:_MOST_NAMED_SOURCES]
        yield (
            f"{'; '.join(clause for _, clause, _ in worst)}. Weights count {worst[0][2]}, whose lengths differ. To "
            'weigh tokens, build each stream and mix them with by="tokens" (in a recipe, `mix: {by: tokens}`).'
        )


def _weights(stage: Stage, weight: float = 1, unit: str | None = None) -> Iterator[tuple[float, str | None]]:
    """Yield each source's first weight in the whole stream, and whether that counts "rows" or "instances".

    The unit is None for a source that is weighed by tokens alone, or not at all.
    """
    if isinstance(stage, Read):
        yield weight, unit if weight else None
    elif isinstance(stage, Mix) and len(stage.branches) > 1:
        shares = stage.schedule[0]
        unit = unit if stage.by_tokens else "rows" if stage.of_rows else "instances"
        for branch, share in zip(stage.branches.values(), shares, strict=True):
            yield from _weights(branch, weight * share / (sum(shares) or 1), unit)
    else:
        for below in stage.inputs().values():
            yield from _weights(below, weight, unit)


def chat_warnings(counts: Counter[str]) -> Iterator[str]:
    """Yield warnings about control tokens in conversations, and about texts that do not reach the model."""
    if rows := counts[CONTROL_ROWS]:
        yield (
            f"{rows:,} of the rows that were read spell a control token, which stays text. If it is meant as the "
            "token, set `control_tokens: tokens`."
        )
    for reason, count in counts_under("dropped.unrendered_", +counts).items():
        yield f"The chat template leaves out {count:,} {reason.replace('_', ' ')}, which the model will not see."
    for reason, count in counts_under("dropped.unread_", +counts).items():
        yield (
            f"The model will not see the text under '{reason.removesuffix('_texts')}', which was found {count:,} "
            "times. If it should, join it to a message."
        )


def tokenizer_warnings(surveys: dict[str, Survey], tasks: list[Task | None]) -> Iterator[str]:
    """Yield warnings about tokenizers that take the slow path, or strip the marks of a script."""
    for (name, survey), task in zip(surveys.items(), tasks, strict=True):
        if not isinstance(task, TokenizingTask) or survey.head is None or not (text := _text_of(survey.head)):
            continue
        if not task._encoder.path.startswith("fast"):
            yield f"The slow path is in use, at the tokenizer's own speed: {task._encoder.path}."
        if loss := _stripped_marks(task._encoder.tokenizer, text):
            yield f"In '{name}', {loss}. Use a tokenizer that keeps them, such as a cased one or strip_accents=False."


def lane_warnings(surveys: dict[str, Survey], job: Job, lanes: int, consumers: int) -> Iterator[str]:
    """Yield warnings about work that several processes would repeat."""
    if message := repeated_work(lanes, consumers):
        yield f"{message}."
    enough = lanes * (_FILES_PER_LANE if job.is_shuffled else 1)
    for name, survey in surveys.items():
        is_undivided = survey.files < enough and survey.blocks == 1
        if is_undivided and consumers > 1 and survey.stored_bytes > (_LARGE_BYTES if job.is_shuffled else _SMALL_BYTES):
            yield (
                f"The {lanes} lanes repeat work on '{name}': its files have one block each (small, compressed or "
                "of one row group), so several processes decode the same ones. Split it into "
                f"{enough} files or more, or store it as Parquet with small row groups."
            )


def _text_of(rows: pa.RecordBatch) -> str:
    columns = (column[:200].drop_null().to_pylist() for column in rows.columns if column.type == pa.large_string())
    return " ".join(text[:1000] for column in columns for text in column)[:_SAMPLE_CHARACTERS]


def _stripped_marks(tokenizer: Tokenizer, text: str) -> str | None:
    """Return a clause that says how many of the text's vowel signs the normalizer removes, or None if few go."""
    if tokenizer.backend is None:
        return None
    words = {word: tokenizer.backend.normalize(word) for word in _INDIC_WORD.findall(text)}
    marks = _marks("".join(words))
    lost = marks - _marks("".join(words.values()))
    if lost.total() <= _STRIPPED_SHARE * marks.total():
        return None
    script = unicodedata.name(lost.most_common(1)[0][0]).split()[0].title()
    example = max(list(words)[:200], key=lambda word: (_marks(word) - _marks(words[word])).total())
    return (
        f"the tokenizer strips {lost.total() / marks.total():.0%} of the {script} vowel signs and other marks: "
        f"{example} becomes {words[example]}"
    )


def _marks(text: str) -> Counter[str]:
    return Counter(mark for mark in unicodedata.normalize("NFD", text) if unicodedata.category(mark)[0] == "M")
