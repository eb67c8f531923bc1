"""Copying stretches of tokens into a tokenizer's template, such as `[CLS] first [SEP] second [SEP]`."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from lazydata.base.buffers import Offsets, list_array
from lazydata.base.jit import kernel
from lazydata.tasks.layout import IDS
from lazydata.tasks.masking import FLAGS, TEMPLATE, TYPE_SHIFT
from lazydata.text.vocabulary import SPECIAL_TOKEN, WORD_START, Template, Vocabulary


def pair_template(vocabulary: Vocabulary) -> Template:
    """Return the tokenizer's template for a pair, or BERT's if it has those tokens but none, as after training."""
    cls_id, sep_id = vocabulary.cls_id, vocabulary.sep_id
    if vocabulary.pair.size or cls_id is None or sep_id is None:
        return vocabulary.pair
    return Template(((cls_id,), (sep_id,), (sep_id,)), ((0,), (0,), (1,)), (0, 1))


def takes_types(settings: dict[str, Any] | None, template: Template) -> bool:
    """Tell whether the model takes `token_type_ids`, by the tokenizer's settings or else by its template."""
    return "token_type_ids" in settings["model_input_names"] if settings else any(template.text_types)


def frame(
    template: Template, ids: NDArray[np.int32], traits: NDArray[np.uint8], spans: Offsets, id_type: DTypeLike
) -> dict[str, pa.Array]:
    """Return the columns `input_ids` and `token_flags`. A row of `spans` has a start and a stop for each text."""
    offsets = np.zeros(len(spans) + 1, np.int64)
    np.cumsum((spans[:, 1::2] - spans[:, ::2]).sum(axis=1) + template.size, out=offsets[1:])
    framed, flags = np.empty(offsets[-1], id_type), np.empty(offsets[-1], np.uint8)
    _copy(
        ids,
        traits,
        spans.flatten(),
        np.array(sum(template.ids, ()), np.int64),
        np.array(sum(template.types, ()), np.int64),
        np.cumsum([0, *map(len, template.ids)]),
        np.array(template.text_types, np.int64),
        framed,
        flags,
    )
    return {IDS: list_array(framed, offsets), FLAGS: list_array(flags, offsets)}


@kernel
def _copy(
    ids: NDArray[np.int32],
    traits: NDArray[np.uint8],
    spans: Offsets,
    added_ids: NDArray[np.int64],
    added_types: NDArray[np.int64],
    added_bounds: Offsets,
    text_types: NDArray[np.int64],
    framed: np.ndarray,
    flags: NDArray[np.uint8],
) -> None:
    """Write each instance's texts, and the template's tokens around them, to `framed` and `flags`."""
    size = span = 0
    while span < len(spans):
        for part in range(len(text_types) + 1):
            for added in range(added_bounds[part], added_bounds[part + 1]):
                framed[size] = added_ids[added]
                flags[size] = added_types[added] << TYPE_SHIFT | TEMPLATE | SPECIAL_TOKEN
                size += 1
            if part == len(text_types):
                break
            text_ids, text_traits = ids[spans[span] : spans[span + 1]], traits[spans[span] : spans[span + 1]]
            new_ids, new_flags = framed[size:], flags[size:]
            type_bits = text_types[part] << TYPE_SHIFT
            for position in range(len(text_ids)):
                new_ids[position] = text_ids[position]
                new_flags[position] = text_traits[position] & (WORD_START | SPECIAL_TOKEN) | type_bits
            if len(text_ids):
                new_flags[0] |= WORD_START
            size += len(text_ids)
            span += 2
