"""Two frameworks that would silently lose data, and that show themselves only in the call stack.

`torch.distributed.checkpoint` calls `state_dict()` with no argument and keeps one rank's result. accelerate wraps a
dataset without asking or telling it.
"""

import sys
import traceback

from lazydata.base.errors import LazyDataError
from lazydata.order.slots import Consumer


def inside_distributed_checkpoint() -> bool:
    return _called_from("torch.distributed.checkpoint.")


def refuse_pickled_checkpoint() -> None:
    """Stop `torch.distributed.checkpoint` from pickling one rank's loader, as it does with one inside a plain dict."""
    if _called_from("torch.distributed.checkpoint.default_planner"):
        raise LazyDataError(
            "torch.distributed.checkpoint asks only top-level values for their state, and would keep one rank's copy "
            "of this loader. Put it at the top, as in dcp.save({'loader': loader}, ...), or inside an object whose "
            "state_dict() calls the loader's"
        )


def refuse_second_split(rank: Consumer) -> None:
    """Stop accelerate, and so Trainer, from keeping only a slice of a stream that is already one rank's share."""
    if rank.total > 1 and _called_from("accelerate.data_loader", ("IterableDatasetShard.", "DataLoaderDispatcher.")):
        raise LazyDataError(
            f"this loader is one rank's share of {rank.total}, and accelerate would split it again and lose rows. "
            "Use lazydata.integrations.trainer.Trainer, or leave the loader out of accelerator.prepare, "
            "or hand accelerate the whole stream with .samples(rank=0, world_size=1)"
        )


def _called_from(module: str, names: tuple[str, ...] = ("",)) -> bool:
    return any(
        str(frame.f_globals.get("__name__")).startswith(module) and frame.f_code.co_qualname.startswith(names)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
