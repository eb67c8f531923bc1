"""Stream raw text into PyTorch training batches.

What docs/api.md lists is public. Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lazydata.base.errors import LazyDataError, RowError

if TYPE_CHECKING:
    from lazydata.benching.bench import bench as bench
    from lazydata.compat.sahajbert import make_lazy_wikioscar_dataset as make_lazy_wikioscar_dataset
    from lazydata.feed.loader import Loader as Loader
    from lazydata.inspection.inspector import inspect as inspect
    from lazydata.integrations.packed.accepting import accept_packed as accept_packed
    from lazydata.plan.state import merge_states as merge_states
    from lazydata.recipe import load as load
    from lazydata.scoring.choices import RankScorer as RankScorer
    from lazydata.scoring.qa import QAScorer as QAScorer
    from lazydata.service.peer.client import connect as connect
    from lazydata.service.server import serve as serve
    from lazydata.stream import Stream as Stream
    from lazydata.stream import mix as mix
    from lazydata.stream import source as source
    from lazydata.stream import weights_by_size as weights_by_size
    from lazydata.tasks.causal import Causal as Causal
    from lazydata.tasks.chat.chat import Chat as Chat
    from lazydata.tasks.chat.preference import Preference as Preference
    from lazydata.tasks.classify import Classify as Classify
    from lazydata.tasks.layout import Layout as Layout
    from lazydata.tasks.mlm import MLM as MLM
    from lazydata.tasks.qa import QA as QA
    from lazydata.tasks.seq2seq import Seq2Seq as Seq2Seq
    from lazydata.tasks.sop import SOP as SOP
    from lazydata.tasks.spans import Spans as Spans
    from lazydata.tasks.tag import Tag as Tag
    from lazydata.tasks.task import Task as Task
    from lazydata.text.encoder import Encoder as Encoder

# Names load on first use, so that `import lazydata` does not pay for torch, Arrow or Numba.
_HOMES = {
    "Causal": "tasks.causal",
    "Chat": "tasks.chat.chat",
    "Classify": "tasks.classify",
    "Encoder": "text.encoder",
    "Layout": "tasks.layout",
    "Loader": "feed.loader",
    "MLM": "tasks.mlm",
    "Preference": "tasks.chat.preference",
    "QA": "tasks.qa",
    "QAScorer": "scoring.qa",
    "RankScorer": "scoring.choices",
    "SOP": "tasks.sop",
    "Seq2Seq": "tasks.seq2seq",
    "Spans": "tasks.spans",
    "Stream": "stream",
    "Tag": "tasks.tag",
    "Task": "tasks.task",
    "accept_packed": "integrations.packed.accepting",
    "bench": "benching.bench",
    "connect": "service.peer.client",
    "inspect": "inspection.inspector",
    "load": "recipe",
    "make_lazy_wikioscar_dataset": "compat.sahajbert",
    "merge_states": "plan.state",
    "mix": "stream",
    "serve": "service.server",
    "source": "stream",
    "weights_by_size": "stream",
}
__all__ = ["LazyDataError", "RowError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("lazydata")
    if name not in _HOMES:
        raise AttributeError(f"module 'lazydata' has no attribute {name!r}")
    return getattr(import_module(f"lazydata.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
