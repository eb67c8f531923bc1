"""The findings of an inspection, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from lazydata.inspection.decoding import Instance


@dataclass
class SourceFigures:
    name: str
    columns: dict[str, str]
    """The type of each column that is read."""
    files: int
    stored_bytes: int
    row_share: float
    instance_share: float
    token_share: float
    unknown_share: float
    rows_counted: bool
    epoch_rows: int
    epoch_instances: int | None
    """This is None, like `epoch_tokens`, for a source that the sample did not reach."""
    epoch_tokens: int | None
    passes: float
    """How often the source is read during the run or, without the run's length, while the slowest is read once."""
    steps_for_a_pass: int | None
    """The batches on each rank in which the source is read once, under the weights."""


@dataclass
class Dropped:
    reason: str
    count: int
    share: float | None
    """The share of the rows or tokens that were read."""


@dataclass
class Figures:
    """The figures of a stream.

    Shares and lengths are those of the first `sampled_batches`. With `counted`, the rest is of one whole epoch.
    """

    sampled_batches: int
    counted: bool
    passes_are_of_run: bool
    items_per_batch: float
    rows_per_batch: float
    files_per_batch: float
    sources: list[SourceFigures]
    lengths: dict[int, int]
    padding_share: float
    dropped: list[Dropped]
    repaired: dict[str, int]

    @property
    def span_of_passes(self) -> str:
        return "during the run" if self.passes_are_of_run else "while the slowest source is read once"


@dataclass
class SourceShares:
    name: str
    by_step: list[float]
    mean: float
    spread: float
    """The standard deviation of the source's share between steps."""
    independent_spread: float
    """The spread that the same items would give if each step drew them independently."""


@dataclass
class Shares:
    """The sources' shares of either the items or the tokens. The spreads are root mean squares over the sources."""

    totals: list[int]
    """The items or tokens in each step."""
    sources: list[SourceShares]
    spread: float
    independent_spread: float


@dataclass
class StepShares:
    """The sources' shares of consecutive steps, each of which is one batch on every rank."""

    first_step: int
    """The number of the first step, counted from the state if there is one."""
    first_batch: int
    takes_turns: bool
    """Whether each batch is of one task, so that independent draws are of whole batches."""
    items: Shares
    tokens: Shares | None


@dataclass
class Example:
    place: str
    value: float | None
    text: str


@dataclass
class RuleFigures:
    name: str
    threshold: float
    dropped: int
    """The rows that fail this rule before any other, as `stats()` counts them."""
    failing: int
    alone: int
    """The rows that fail no other rule, and would come back without this one."""
    bin_width: float
    histogram: list[int]
    """The rows in bins of their values, with the threshold in the middle. The outer bins take all beyond."""
    examples: list[Example]


@dataclass
class CleaningStep:
    verb: str
    title: str
    sampled_rows: int
    rules: list[RuleFigures]

    @property
    def kept_rows(self) -> int:
        return self.sampled_rows - sum(rule.dropped for rule in self.rules)


@dataclass
class Report:
    stream: str
    tokenizer: str | None
    batch_size: int | None
    max_tokens: int | None
    lanes: int
    ranks: int
    instances: list[Instance]
    figures: Figures | None = None
    warnings: list[str] = field(default_factory=list)
    changes: list[dict[str, Any]] = field(default_factory=list)
    """The changes of the run that a state records."""
    steps: StepShares | None = None
    cleaning: list[CleaningStep] = field(default_factory=list)
