"""Warns a plain loop whose batches are packed for an encoder, if no model can have been prepared for them."""

import logging
import re
import sys
from collections.abc import Iterable
from functools import cache

from lazydata.tasks.layout import Layout

_MODEL_MODULE = re.compile(r"transformers\.models\.(?!auto\.)\w+\.modeling_")
_ACCEPTING = "lazydata.integrations.packed.accepting"  # `ld.accept_packed` and the trainers load it.


def notice_unprepared_model(layouts: Iterable[Layout | None]) -> None:
    """Warn if batches are packed for an encoder, a transformers model is in use, and none can have been prepared."""
    is_at_risk = any(layout and _packs_for_encoder(layout) for layout in layouts)
    if is_at_risk and _ACCEPTING not in sys.modules and any(map(_MODEL_MODULE.match, list(sys.modules))):
        _warn_once()


def _packs_for_encoder(layout: Layout) -> bool:
    is_masked = layout.masking is not None or layout.special_tokens_mask
    return (layout.isolate and is_masked) or any(other.column == "encoder_segment_ids" for other in layout.others)


@cache
def _warn_once() -> None:
    logging.getLogger("lazydata").warning(
        "lazydata: these batches pack several documents in a row, and a transformers encoder lets them see each other "
        "unless it is prepared; call ld.accept_packed(model) before training, or build without pack=True"
    )
