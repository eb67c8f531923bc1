"""Feeds the batches of `ld.Seq2Seq(..., pack=True)` to a transformers T5 so that no example sees another.

T5 takes one `attention_mask` for both the encoder and cross-attention, which need different masks once rows are
packed. Hooks supply the two, inside the model's own call, so that wrappers such as DDP see an ordinary forward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lazydata.base.errors import LazyDataError
from lazydata.integrations.packed.hooks import Call, Hook, additive_mask
from lazydata.tasks.masking import IGNORED

SEGMENT_KEYS = ("encoder_segment_ids", "encoder_positions", "decoder_segment_ids", "decoder_positions")


class _DecoderMasks(NamedTuple):
    """Both masks travel as `decoder_attention_mask`, which the model hands to its decoder untouched."""

    self_attention: torch.Tensor
    cross_attention: torch.Tensor


def example_hooks(model: Any, entries: list[Any]) -> Iterator[tuple[Any, Hook]]:
    """Yield each module of an encoder-decoder that needs a hook, with the hook. A user calls the `entries`."""
    # Relative positions are the same wherever in a row an example lies. Absolute ones would not be.
    if model.config.model_type not in ("t5", "mt5") or not hasattr(model, "decoder"):
        raise LazyDataError(
            f"{type(model).__name__} is not a T5 or mT5 with a decoder, and no other encoder-decoder can keep packed "
            "examples apart; build with pack=False"
        )
    yield from ((entry, _separate_examples) for entry in entries)
    yield model.encoder, _refuse_bypassed
    yield model.decoder, _hand_out_masks


def _separate_examples(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if isinstance(kwargs.get("decoder_attention_mask"), _DecoderMasks):  # An adapter's hook has run already.
        return None
    if not any(name in kwargs for name in SEGMENT_KEYS):
        _refuse_stripped(model, kwargs.get("labels"))
        return None
    if missing := [name for name in (*SEGMENT_KEYS, "labels") if kwargs.get(name) is None]:
        raise LazyDataError(f"the packed batch has no {missing}; pass all of it, as in model(**batch)")
    if (attention := model.config._attn_implementation) not in ("eager", "sdpa"):
        raise LazyDataError(f'{attention} cannot take packed rows; load the model with attn_implementation="sdpa"')
    inputs, targets, labels = kwargs["encoder_segment_ids"], kwargs["decoder_segment_ids"], kwargs["labels"]
    previous = labels.masked_fill(labels == IGNORED, model.config.pad_token_id).roll(1, -1)
    starts = kwargs["decoder_positions"] == 0
    return args, {name: value for name, value in kwargs.items() if name not in SEGMENT_KEYS} | {
        "attention_mask": additive_mask(_visibility(inputs, inputs), model.dtype),
        "decoder_input_ids": previous.masked_fill(starts, model.config.decoder_start_token_id),
        "decoder_attention_mask": _DecoderMasks(
            additive_mask(_visibility(targets, targets).tril(), model.dtype),
            additive_mask(_visibility(targets, inputs), model.dtype),
        ),
        "use_cache": False,
    }


def _refuse_stripped(model: Any, labels: torch.Tensor | None) -> None:
    """Trainer removes the keys that a model's signature does not name, and the examples would mingle unnoticed."""
    if model.training and labels is not None and ((labels == model.config.eos_token_id).sum(-1) > 1).any():
        raise LazyDataError(
            "a row's labels hold several EOS tokens but the batch has no segment ids; "
            "pass all of a packed batch, and give Trainer remove_unused_columns=False"
        )


def _refuse_bypassed(encoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Some versions of PEFT call a model's `forward` directly, which leaves out its hooks."""
    if any(name in kwargs for name in SEGMENT_KEYS):
        raise LazyDataError("a wrapper has bypassed the model's hooks; call ld.accept_packed on the wrapped model")


def _hand_out_masks(decoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    masks = kwargs.get("attention_mask")
    if not isinstance(masks, _DecoderMasks):
        return None
    return args, kwargs | {"attention_mask": masks.self_attention, "encoder_attention_mask": masks.cross_attention}


def _visibility(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Return a mask of shape (rows, 1, queries, keys) from segment ids. Padding sees all, to avoid NaN."""
    asking = queries[:, None, :, None]
    return (asking == keys[:, None, None, :]) | (asking == 0)
