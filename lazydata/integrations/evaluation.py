"""The batches with which the ranks of a Trainer evaluate each example once."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import default_convert
from transformers.trainer_pt_utils import nested_truncate

from lazydata.base.errors import LazyDataError
from lazydata.feed.loader import Loader
from lazydata.order.stage import Stage
from lazydata.plan.build import Build
from lazydata.tasks.isolation import BATCH_KEYS, POSITIONS, batch_values

_LOST_ROWS = ("null_rows", "blank_rows", "long_rows", "unlabelled_rows", "damaged_rows")


@dataclass(eq=False)
class EvaluationBatches:
    """Trainer gathers after each step, so every rank needs as many batches, and as many examples in each.

    All ranks therefore build the same whole batch and take equal slices of it. Each example that is left over is a step
    of its own, in which all ranks have it and it counts once. So no loss is ever averaged over a repeated example.
    """

    _loader: Loader
    _finish: Callable[[dict[str, Any]], Any]
    _trainer: Any
    is_for_rows: bool
    """Whether the user will match the results to rows by their places."""

    def __iter__(self) -> Iterator[Any]:
        trainer, gather = self._trainer, self._trainer.gather_function
        rank, ranks = trainer._data_ranks().consumer
        share = counted = 0
        trainer.gather_function = lambda outputs: nested_truncate(gather(nested_truncate(outputs, share)), counted)
        try:
            for batch in self._loader:
                columns = {name: values for name, values in batch.items() if name not in BATCH_KEYS}
                sides = 2 if "completion_mask" in columns else 1
                count = max(len(values) for values in columns.values() if not isinstance(values, str)) // sides
                for examples, total in _rank_steps(count, rank, ranks):
                    share, counted = len(examples), total
                    rows = [side * count + example for side in range(sides) for example in examples]
                    taken = {name: _select_rows(values, rows) for name, values in columns.items()}
                    if len(columns) < len(batch):
                        taken |= default_convert(batch_values(taken[POSITIONS].cpu().numpy()))
                    yield self._finish(taken)
            dropped = self._loader.stats()["dropped"]
            if self.is_for_rows and (lost := {name: dropped[name] for name in _LOST_ROWS if dropped.get(name)}):
                raise LazyDataError(
                    f"rows were left out ({lost}), so the results would not line up with the rows; fill those in with "
                    ".map, or take them out with .filter and match the results to the rows that are left"
                )
        finally:
            trainer.gather_function = gather
            self._loader.close()


def _rank_steps(count: int, rank: int, ranks: int) -> Iterator[tuple[range, int]]:
    """Yield this rank's examples at each step over a batch of `count`, with how many all ranks count at that step."""
    per_rank = count // ranks
    if per_rank:
        yield range(rank * per_rank, (rank + 1) * per_rank), per_rank * ranks
    for left_over in range(per_rank * ranks, count):
        yield range(left_over, left_over + 1), 1


def ensure_masked_tokens(plan: Stage) -> Stage:
    """Return the plan with a masked token in every instance, as the loss of a lone one without it is NaN."""
    if not isinstance(plan, Build):
        return plan.with_inputs({name: ensure_masked_tokens(stage) for name, stage in plan.inputs().items()})
    if (masking := plan.task.layout.masking) is None:
        return plan
    task = copy.copy(plan.task)
    task.layout = replace(task.layout, masking=replace(masking, at_least_one=True))
    return replace(plan, task=task)


def _select_rows(values: Any, rows: list[int]) -> Any:
    if isinstance(values, str):  # The name of the batch's task.
        return values
    return values[rows] if isinstance(values, torch.Tensor) else [values[row] for row in rows]
