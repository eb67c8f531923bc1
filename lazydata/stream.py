"""The chain of verbs that describes a pipeline. Nothing is opened or read here."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from lazydata.build import built, layouts_of, tasks_of
from lazydata.errors import LazyDataError, whole_number
from lazydata.order.mix import Mix
from lazydata.order.read import Read
from lazydata.order.rowwise import Filter, Holdout, Map
from lazydata.order.shuffle import Shuffle
from lazydata.order.stage import Stage
from lazydata.sources.source import make_source
from lazydata.tasks.task import Task

if TYPE_CHECKING:
    from lazydata.feed.loader import Loader


class Stream:
    """An immutable description of rows or of built instances. `ld.source`, `ld.mix` and `ld.load` make one."""

    def __init__(self, plan: Stage) -> None:
        self._plan = plan

    def filter(self, fn: Callable[[Any], Any], *, batched: bool = False) -> "Stream":
        """Keep the rows for which `fn` is true. `fn` must be pure: it runs on several threads, and again on resume.

        It gets a dict. With `batched=True` it gets an Arrow batch and returns one boolean per row.
        """
        return Stream(Filter(self._rows("filter"), _function("filter", fn), batched))

    def map(self, fn: Callable[[Any], Any], *, batched: bool = False) -> "Stream":
        """Update each row with the dict that the pure function `fn` returns for it.

        With `batched=True`, `fn` gets an Arrow batch. It returns a dict of columns, which updates the batch, or an
        Arrow batch of any length, which replaces it.
        """
        return Stream(Map(self._rows("map"), _function("map", fn), batched))

    def holdout(self, fraction: float, *, key: str) -> tuple["Stream", "Stream"]:
        """Split into `(train, held_out)` by a hash of the column `key`. No seed, order or release changes the split."""
        if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
            raise LazyDataError(f"fraction={fraction!r} is not usable; pass the share to hold out, between 0 and 1")
        rows = self._rows("holdout")
        return Stream(Holdout(rows, float(fraction), key, False)), Stream(Holdout(rows, float(fraction), key, True))

    def build(self, task: Task, *, keep: Sequence[str] = ()) -> "Stream":
        """Turn rows into the task's instances. The row columns in `keep` are copied onto each instance."""
        if not isinstance(task, Task):
            raise LazyDataError(f".build needs a task such as ld.SOP(tokenizer), not {task!r:.80}")
        kept = dict.fromkeys([*task.keep, *([keep] if isinstance(keep, str) else keep)])
        return Stream(built(self._rows("build"), task, tuple(kept)))

    def shuffle(self, n: int) -> "Stream":
        """Permute the files and blocks upstream, and windows of `n` items in each lane."""
        return Stream(Shuffle(self._plan, whole_number("n", n)))

    def batches(
        self,
        batch_size: int,
        *,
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
    ) -> "Loader":
        """The loader: a torch `IterableDataset` of dicts. Making it pins Hub revisions and loads the kernels.

        Args:
            batch_size: Items per batch on each rank.
            seed: Decides the shuffle, the mix and every random choice of the task.
            epochs: Give every row this many times and end. The default is an endless stream.
            steps: Give each rank this many batches, and the loader a `len`.
            lanes: Independent copies of the pipeline. The same count gives the same batches on any number of ranks.
            rank: This process's place among `world_size` data-parallel ones. Both default to `torch.distributed`'s.
            group: The data-parallel process group, where that is not the whole world.
            tail: How `epochs` end on several ranks: "uneven" gives every row once; with "repeat", ranks that finish
                early run on until all have.
            peer: A volunteer's name, which gives it the whole stream in an order of its own.
            threads: Background threads. They change the speed and nothing else.
            device: Where the tensors should arrive.
        """
        from lazydata.feed.job import Job
        from lazydata.feed.loader import Loader
        from lazydata.feed.ranks import Ranks

        job = Job.checked(self._plan, batch_size, seed, epochs, steps, lanes, tail, peer, threads, device)
        return Loader(job, Ranks(rank, world_size, group))

    def samples(self, batch_size: int = 1, **options: Any) -> "Loader":
        """`.batches`, with the same options, flattened for a `DataLoader` or Trainer that makes the batches itself."""
        return self.batches(batch_size, **options)._flattened()

    def _rows(self, verb: str) -> Stage:
        if tasks_of(self._plan):
            raise LazyDataError(f".{verb} works on rows, and this stream is already built; put it before .build")
        return self._plan


def source(
    what: Any,
    config: str | None = None,
    *,
    split: str = "train",
    columns: Sequence[str] | Mapping[str, str] | None = None,
    format: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Stream:
    """The rows of a Hub repo, path, glob, folder, URL, list of those, or `datasets` object.

    `columns` picks and renames: `["text"]` or `{"content": "text"}`. Further options are `token` and those of the
    file format.
    """
    described = make_source(what, config, split=split, columns=columns, format=format, revision=revision, **options)
    return Stream(Read(described))


def mix(streams: Mapping[str, Stream], *, weights: Mapping[str, float] | None = None) -> Stream:
    """Interleave named streams of rows, or of built instances, in proportion to `weights` (equal by default).

    A stream with weight 0 is left out. With finite `epochs`, a stream that ends drops out and the others go on.
    """
    if not isinstance(streams, Mapping) or not streams or not all(isinstance(s, Stream) for s in streams.values()):
        raise LazyDataError("ld.mix needs a dict of named streams, such as {'wiki': ld.source(...), 'web': ...}")
    for name in streams:
        if not isinstance(name, str) or not name:
            raise LazyDataError(f"{name!r} cannot name a stream in a mix; use a non-empty string")
    shares = _shares(dict.fromkeys(streams, 1.0) if weights is None else weights, sorted(streams))
    branches = {name: streams[name]._plan for name in shares}
    layouts = {layout for plan in branches.values() for layout in layouts_of(plan)}
    if len(layouts) > 1:
        raise LazyDataError("the streams of a mix must all be rows or all be built alike; call .build after ld.mix")
    return Stream(Mix(branches, tuple(shares.values()), of_rows=layouts == {None}))


def _shares(weights: Mapping[str, float], names: list[str]) -> dict[str, float]:
    """The positive weights, scaled to sum to 1 and rounded so that 23:77 and 0.23:0.77 are the same mix."""
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise LazyDataError(f"weights={weights!r} does not match the streams; give one weight for each of {names}")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise LazyDataError(f"the weight of '{name}' is {weight!r}; use a finite number that is not negative")
    total = math.fsum(weights.values())
    if not total:
        raise LazyDataError("all weights are 0; give at least one stream a positive weight")
    return {name: float(f"{weights[name] / total:.12g}") for name in names if weights[name] > 0}


def _function(verb: str, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not callable(fn):
        raise LazyDataError(f".{verb} needs a function, not {fn!r:.80}")
    return fn
