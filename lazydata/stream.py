"""The chain of verbs that describes a plan. Only those that look at the data open or read anything."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from numbers import Real
from typing import TYPE_CHECKING, Any

from lazydata.base.errors import LazyDataError, switch, whole_number
from lazydata.feed.items import count_items, plain_items
from lazydata.order.budget import Budget
from lazydata.order.stage import Stage
from lazydata.order.stages.filter import Filter
from lazydata.order.stages.holdout import Holdout
from lazydata.order.stages.lengths import Lengths
from lazydata.order.stages.map import Map
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read, sources_of
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import USUAL_WINDOW, Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.user_code import Batched
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.build import built, shuffled, tasks_of, within_lengths
from lazydata.plan.cleaning.clean import Clean
from lazydata.plan.cleaning.exclude import Exclude, TestSet
from lazydata.plan.cleaning.normalize import Normalize
from lazydata.plan.job import Job
from lazydata.plan.mixing import Weights, mixed, tempered
from lazydata.plan.reprs import expression, html_view
from lazydata.plan.sourcing import sourced
from lazydata.sources.catalog.splits import DEFAULT_SPLIT
from lazydata.sources.formats.columns import Columns
from lazydata.tasks.task import Task
from lazydata.tasks.tokenizing import column_name
from lazydata.text.cleaning.forms import FORMS
from lazydata.text.cleaning.overlap import FEWEST_WORDS, USUAL_WORDS
from lazydata.text.cleaning.rules import Rules

if TYPE_CHECKING:
    from lazydata.feed.loader import Loader

_ROWS_FOR_NAMES = 100


class Stream:
    """An immutable description of rows or of built instances. `ld.source`, `ld.mix` and `ld.load` make one."""

    def __init__(self, plan: Stage, batching: Mapping[str, int] | None = None) -> None:
        self._plan = plan
        self._batching = dict(batching or {})
        """The `max_tokens`, `pad_to_multiple_of` and `source_ids` that the stream's recipe gives."""
        self._test_sets: dict[int, TestSet] = {}  # All that exclude these rows share an index.

    def __repr__(self) -> str:
        return f"<Stream {expression(self._plan)}>"

    def _repr_html_(self) -> str:
        return html_view(expression(self._plan), self.head())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield one epoch of rows, or of instances as a model gets them, as plain dicts. Every rank gets all items."""
        return plain_items(self._plan)

    def head(self, n: int = 5) -> list[dict[str, Any]]:
        """Return the first `n` items of `iter(stream)`."""
        with closing(plain_items(self._plan)) as items:
            return list(islice(items, whole_number("n", n, 0)))

    def count(self) -> int:
        """Return the exact number of items of `iter(stream)`. Where metadata does not tell, read, and show progress."""
        return count_items(self._plan)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns that the first items have."""
        return list({name: None for item in self.head(_ROWS_FOR_NAMES) for name in item})

    def take(self, n: int) -> "Stream":
        """Keep the items of `head(n)`: the same ones in every epoch, for any seed and on any number of ranks."""
        if isinstance(self._plan, Turns):
            raise LazyDataError(".take does not work on tasks that take turns; call it on each stream of the mix")
        return Stream(Take(self._plan, whole_number("n", n)), self._batching)

    def rename_columns(self, names: Mapping[str, str]) -> "Stream":
        """Give columns new names, as in `{"content": "text"}`. The others stay."""
        if not (isinstance(names, Mapping) and all(isinstance(name, str) for pair in names.items() for name in pair)):
            raise LazyDataError(f"{names!r:.80} is not usable; pass old and new names, as in {{'content': 'text'}}")
        return Stream(Rename(self._rows("rename_columns"), dict(names)))

    def remove_columns(self, names: str | Sequence[str]) -> "Stream":
        """Leave columns out."""
        return Stream(Rename(self._rows("remove_columns"), dict.fromkeys(Columns.parse(names).stored or ())))

    def filter(self, fn: Callable[..., Any], *, batched: Batched = False, with_key: bool = False) -> "Stream":
        """Keep the rows for which `fn` is true. `fn` must be pure: it runs on several threads, and again on resume.

        It gets a dict. With `batched=True` it gets a dict of lists, and with `batched="arrow"` an Arrow batch, and
        returns one boolean per row. With `with_key` it also gets a random key for each row, as in `map`.
        """
        fn = _checked_function("filter", fn, batched)
        return Stream(Filter(self._rows("filter"), fn, batched, switch("with_key", with_key)))

    def map(self, fn: Callable[..., Any], *, batched: Batched = False, with_key: bool = False) -> "Stream":
        """Update each row with the dict that the pure function `fn` returns for it.

        With `batched=True`, `fn` gets a dict of lists, and with `batched="arrow"` an Arrow batch. It returns a dict of
        columns, which updates the batch, or an Arrow batch of any length, which replaces it.

        With `with_key`, `fn` gets a second argument: a random number below 2**63 for each row, to seed its choices.
        It is new in each epoch, and the same after a resume.
        """
        fn = _checked_function("map", fn, batched)
        return Stream(Map(self._rows("map"), fn, batched, switch("with_key", with_key)))

    def normalize(self, form: str = "NFC", *, text: str = "text") -> "Stream":
        """Put the column `text` into one of Unicode's normal forms: "NFC", "NFD", "NFKC" or "NFKD"."""
        if form not in FORMS:
            raise LazyDataError(f"the form {form!r:.80} is not known; use one of {list(FORMS)}")
        return Stream(Normalize(self._rows("normalize"), column_name("text", text), form))

    def clean(
        self, preset: str, *, language: str = "en", text: str = "text", check_language: bool = True, **thresholds: Any
    ) -> "Stream":
        """Drop the rows that fail the rules of "fineweb", "gopher" or "c4", and any lines that those remove.

        Args:
            language: Chooses the thresholds, and how words are found. It is a code such as "bn" or "ben_Beng".
            check_language: Whether to stop at a source whose first texts are in another language.
            thresholds: Replace single ones, as in `min_words=20`. None turns a rule off.
        """
        rows, rules = self._rows("clean"), Rules.checked(preset, language, thresholds)
        return Stream(Clean(rows, column_name("text", text), rules, switch("check_language", check_language)))

    def exclude(self, rows: "Stream", *, words: int = USUAL_WORDS, text: str = "text") -> "Stream":
        """Drop the rows whose `text` shares a run of `words` words with a text of `rows`, or has a shorter one whole.

        Case and punctuation do not count. `rows` are read once, when a loader is made.
        """
        if not isinstance(rows, Stream):
            raise LazyDataError(f".exclude needs a stream, such as ld.source('test.jsonl'), not {rows!r:.80}")
        length = whole_number("words", words, FEWEST_WORDS)
        test_set = rows._test_sets.setdefault(length, TestSet(rows._rows("exclude"), length))
        return Stream(Exclude(self._rows("exclude"), column_name("text", text), test_set))

    def holdout(self, fraction: float, *, key: str, seed: int | None = None) -> tuple["Stream", "Stream"]:
        """Split into `(train, held_out)` by a hash of the column `key`. No loader's seed or release changes the split.

        Each `seed` gives a split that is independent of the others, and of the one without. So is a further split of
        either side.
        """
        if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
            raise LazyDataError(f"fraction={fraction!r} is not usable; pass the share to hold out, between 0 and 1")
        if not isinstance(key, str):
            raise LazyDataError(f"key={key!r} is not usable; pass the name of one column")
        rows = self._rows("holdout")
        seed = None if seed is None else whole_number("seed", seed, -(2**63))
        train, held_out = (Stream(Holdout(rows, float(fraction), key, side, seed)) for side in (False, True))
        return train, held_out

    def build(self, task: Task, *, keep: Sequence[str] = ()) -> "Stream":
        """Turn rows into the task's instances. The row columns in `keep` are copied onto each instance."""
        if not isinstance(task, Task):
            raise LazyDataError(f".build needs a task such as ld.SOP(tokenizer), not {task!r:.80}")
        if isinstance(getattr(task, "columns", ""), str):
            raise LazyDataError(f"{type(task).__name__} must name the columns that it reads, as in columns = ('text',)")
        if not isinstance(keep, Iterable):
            raise LazyDataError(f"keep={keep!r} is not usable; pass a list of column names")
        kept = dict.fromkeys([*task.keep, *([keep] if isinstance(keep, str) else keep)])
        return Stream(built(self._rows("build"), task, tuple(kept)))

    def filter_length(self, *, min_tokens: int = 0, max_tokens: int | None = None) -> "Stream":
        """Keep the instances with this many `input_ids`, special tokens included, before any packing or padding."""
        if not self._plan.is_built:
            raise LazyDataError(".filter_length counts tokens, which rows lack; put it after .build")
        least = whole_number("min_tokens", min_tokens, 0)
        most = None if max_tokens is None else whole_number("max_tokens", max_tokens, max(least, 1))
        return Stream(within_lengths(self._plan, least, most), self._batching)

    def shuffle(self, n: int = USUAL_WINDOW, *, max_bytes: int | None = None) -> "Stream":
        """Mix the rows of the sources upstream, and then permute windows of `n` items in each lane.

        A window ends sooner if its items reach `max_bytes`, by default 24 MB. An `n` that is no round number, such
        as 42, is taken for a seed, and the windows have at least the default size.
        """
        max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes)
        return Stream(shuffled(self._plan, whole_number("n", n), max_bytes), self._batching)

    def batches(
        self,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        epochs: int | None = None,
        steps: int | None = None,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        tail: str | None = None,
        peer: str | None = None,
        threads: int | None = None,
        device: Any = None,
        drop_last: bool = False,
        source_ids: bool | None = None,
        order: int = NEWEST_ORDER,
    ) -> "Loader":
        """Return the loader: a torch `IterableDataset` of dicts. Making it pins Hub revisions and loads the kernels.

        Args:
            batch_size: Items per batch on each rank. With `max_tokens`, the most items, if there is to be a limit.
            max_tokens: Put instances of like length together, as many as keep rows x longest row within this.
                0 turns off a recipe's budget.
            pad_to_multiple_of: Round the width of each batch up to a multiple of this.
            seed: Decides the shuffle, the mix and every random choice of the task.
            epochs: Give every row this many times and end. The default is an endless stream.
            steps: Give each rank this many batches, and the loader a `len`.
            lanes: Independent copies of the stream. The same count gives the same batches on any number of ranks.
            rank: This process's place among `world_size` data-parallel ones. Both default to `torch.distributed`'s.
            group: The data-parallel process group, where that is not the whole world.
            tail: How `epochs` end on several ranks: "uneven" gives every row once; with "repeat", ranks that finish
                early run on until all have.
            peer: A volunteer's name, which gives it the whole stream in an order of its own.
            threads: Background threads. They change the speed and nothing else.
            device: Where the tensors should arrive.
            drop_last: With `epochs`, leave out each lane's last batch if it is short, and count its items as dropped.
            source_ids: Add `source_ids`, with each token's place in `loader.source_names`, and -1 on padding.
            order: The order version of a new run; by default the newest. A loaded state brings its own.
        """
        from lazydata.feed.device import checked_device
        from lazydata.feed.loader import Loader
        from lazydata.feed.ranks import Ranks

        counts = {"epochs": epochs, "steps": steps, "lanes": lanes, "threads": threads, "order": order}
        options = {"seed": seed, "tail": tail, "peer": peer, "device": checked_device(device), "drop_last": drop_last}
        options["source_ids"] = self._has_source_ids if source_ids is None else source_ids
        job = Job.checked(self._plan, self._budget(batch_size, max_tokens, pad_to_multiple_of), **options, **counts)
        return Loader(job, Ranks(rank, world_size, group))

    def samples(self, batch_size: int = 1, **options: Any) -> "Loader":
        """Return `.batches`, with the same options, flattened for a `DataLoader` or Trainer that batches by itself."""
        if isinstance(self._plan, Turns) and batch_size != 1:
            raise LazyDataError("samples of different tasks cannot be batched again; use .batches, or batch_size=1")
        if any(task.layout.isolate for task in tasks_of(self._plan)):
            raise LazyDataError("documents are isolated by keys of a whole batch, which samples lack; use .batches")
        if options.get("max_tokens"):
            raise LazyDataError("max_tokens makes whole batches, which samples would break up; use .batches")
        options = {"source_ids": self._has_source_ids} | options
        return Stream(self._plan).batches(batch_size, **options)._flattened()

    def replay(self, receipt: Mapping[str, Any], *, device: Any = None) -> dict[str, Any]:
        """Return the batch for which a peer of a server with this stream gave `receipt`. No server is needed."""
        from lazydata.feed.replay import replayed_batch

        return replayed_batch(self._plan, receipt, device)

    @property
    def _has_source_ids(self) -> bool:
        return bool(self._batching.get("source_ids"))

    def _budget(
        self,
        batch_size: int | None,
        max_tokens: int | None,
        pad_to_multiple_of: int | None,
        *,
        usual: int | None = None,
    ) -> Budget:
        """Return the budget for a user's options, or else the recipe's. With neither, the batch size is `usual`."""
        tokens = self._batching.get("max_tokens") if max_tokens is None else max_tokens
        tokens = None if tokens == 0 else tokens
        multiple = self._batching.get("pad_to_multiple_of") if pad_to_multiple_of is None else pad_to_multiple_of
        return Budget.checked(usual if batch_size is None and tokens is None else batch_size, tokens, multiple)

    def _rows(self, verb: str) -> Stage:
        """Return the plan, or refuse `verb` if the stream gives instances and not rows."""
        if tasks_of(self._plan):
            raise LazyDataError(f".{verb} works on rows, and this stream is already built; put it before .build")
        return self._plan


def source(
    what: Any,
    config: str | None = None,
    *,
    split: str = DEFAULT_SPLIT,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    format: str | None = None,
    revision: str | None = None,
    where: Sequence[Any] | None = None,
    **options: Any,
) -> Stream:
    """Return a stream of the rows of a Hub repo, path, glob, folder, URL, list of those, or `datasets` object.

    `columns` picks and renames: `["text"]` or `{"content": "text"}`. `where` keeps the rows that meet conditions such
    as `[["score", ">", 0.5]]`. Further options are `token`, `data_files`, `data_dir` and those of the file format.
    """
    options |= {"config": config, "split": split, "format": format, "revision": revision}
    return Stream(sourced(what, columns=columns, where=where, **options))


def mix(
    streams: Mapping[str, Stream],
    *,
    weights: Weights | None = None,
    by: str = "items",
    schedule: Mapping[int, Weights] | None = None,
    until: str = "all",
) -> Stream:
    """Interleave named streams of rows, or of built instances, in proportion to `weights` (equal by default).

    Built streams of one kind of task share batches, and so do packed chat and plain text of one length. Other tasks
    take turns, and each batch has its stream's name under "task".
    `by="tokens"` weighs built streams by their `input_ids`. `schedule` maps an amount (items or tokens,
    of all ranks together) to the weights from then on. A stream gives nothing while its weight is 0. With finite
    `epochs`, a stream that ends drops out and the others go on, or with `until="first"` the mix ends there.
    """
    if (
        not isinstance(streams, Mapping)
        or not streams
        or not all(isinstance(value, Stream) for value in streams.values())
    ):
        raise LazyDataError("ld.mix needs a dict of named streams, such as {'wiki': ld.source(...), 'web': ...}")
    for name in streams:
        if not isinstance(name, str) or not name:
            raise LazyDataError(f"{name!r} cannot name a stream in a mix; use a non-empty string")
    plan = mixed({name: stream._plan for name, stream in streams.items()}, weights, by, schedule, until)
    if len(sources_of(plan)) < sum(isinstance(stage, Read) for _, stage in plan.walk()):
        raise LazyDataError("two sources of this mix get the same name once nested names are joined; rename one")
    batchings = [stream._batching for stream in streams.values() if stream._batching]
    if any(batching != batchings[0] for batching in batchings):
        raise LazyDataError("the recipes of this mix differ in max_tokens, pad_to_multiple_of or source_ids")
    return Stream(plan, *batchings[:1])


def weights_by_size(
    sizes: Mapping[str, Stream | float],
    *,
    temperature: float = 1.0,
    cap: int | None = None,
    datasets: Mapping[str, str] | None = None,
) -> dict[str, float]:
    """Return weights for `mix`, in proportion to `size ** (1 / temperature)`.

    A size is a number, or a stream whose rows are counted now: from metadata, or by reading if a filter leaves some
    out. With T0's `cap` (500,000 there), a larger size counts as `cap // templates`, where `datasets` maps each stream
    to the dataset that it is a template of.
    """
    if not isinstance(sizes, Mapping):
        raise LazyDataError("ld.weights_by_size needs a dict of named streams or sizes, such as {'wiki': wiki}")
    counted = {name: _row_count(name, size._plan) if isinstance(size, Stream) else size for name, size in sizes.items()}
    return tempered(counted, temperature, cap, datasets or {})


def _row_count(name: str, stage: Stage) -> float:
    """Return how many rows reach `stage`. A step that leaves out instances leaves out the same share of the rows."""
    if isinstance(stage, Read):
        if (rows := stage.source.count()) is None:
            raise LazyDataError(
                f"the rows of '{name}' cannot be counted without reading them; give its size as a number, such as "
                ".count()"
            )
        return rows
    if isinstance(stage, Take | Lengths) and stage.is_built:
        return _row_count(name, stage.input) * count_items(stage) / (count_items(stage.input) or 1)
    is_known = isinstance(stage, Rename | Shuffle | Mix | Holdout | Normalize) or (
        isinstance(stage, Map) and not stage.batched
    )
    if not (is_known or stage.is_built):
        return count_items(stage)
    share = stage.share if isinstance(stage, Holdout) else 1  # Its fraction spares reading the source.
    return share * sum(_row_count(name, below) for below in stage.inputs().values())


def _checked_function(verb: str, fn: Callable[..., Any], batched: object) -> Callable[..., Any]:
    if not callable(fn):
        raise LazyDataError(f".{verb} needs a function, not {fn!r:.80}")
    if isinstance(batched, str) and batched not in ("dict", "arrow"):
        raise LazyDataError(f"batched={batched!r} is not known; pass True for a dict of lists, or 'arrow' for Arrow")
    return fn
