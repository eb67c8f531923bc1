"""Hooks that turn the restarting positions of a packed batch into what each family of models needs.

They run inside the model's own call, so that wrappers such as DDP see an ordinary forward pass. A hook that does not
suit a model does no harm: the probe then fails, and the hook is removed.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lazydata.base.errors import LazyDataError
from lazydata.tasks.isolation import BATCH_KEYS, POSITIONS, batch_values

Call = tuple[tuple[Any, ...], dict[str, Any]]
Hook = Callable[[Any, tuple[Any, ...], dict[str, Any]], Call | None]

BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
_ALIBI = ("bloom", "mpt")
_DEBERTA = ("deberta", "deberta-v2")
# Their heads hand on the mask, but not the keys of a packed batch.
_DROPS_KEYS = (*_ALIBI, *_DEBERTA, "megatron-bert", "mpnet", "rembert")
_DELTA_RULE = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_RECURRENT = ("bamba", "falcon_h1", *_DELTA_RULE)  # Only their GPU kernels can restart a state within a row.
_DROPS_BOUNDS = ("FalconAttention", "StableLmAttention")  # Their layers hand on the positions, but not the bounds.


def document_hooks(model: Any, entries: list[Any]) -> Iterator[tuple[Any, Hook]]:
    """Yield each module of an encoder or decoder that needs a hook, with the hook.

    `entries` are the modules that a user calls: the model, and any adapter around it.
    """
    family, backbone = model.config.model_type, model.base_model
    # A short probe would switch BigBird to full attention for good.
    if getattr(model.config, "attention_type", None) == "block_sparse":
        raise LazyDataError('block-sparse attention cannot take packed rows; load with attention_type="original_full"')
    yield backbone, _separate_documents  # Some adapters and fused losses bypass the hooks of the model itself.
    if family in _DROPS_KEYS:
        yield from ((entry, _separate_documents) for entry in entries)
    yield from ((layer, join_rows) for layer in delta_rule_layers(model))
    if family in _DEBERTA:
        yield backbone.embeddings, _drop_square_mask
    yield from ((module, _restore_bounds) for module in model.modules() if type(module).__name__ in _DROPS_BOUNDS)


def is_encoder(config: Any) -> bool:
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)


def needs_gpu(config: Any) -> bool:
    return uses_flash(config) or config.get_text_config().model_type in _RECURRENT


def delta_rule_layers(model: Any) -> list[Any]:
    """Return the layers whose kernel takes only one row, and which so need `join_rows` and `split_rows`."""
    if model.config.get_text_config().model_type not in _DELTA_RULE:
        return []
    return [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]


def join_rows(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if kwargs.get("seq_idx") is None or "hidden_states" not in kwargs:
        return None
    joined = {name: kwargs[name].flatten(0, 1)[None] for name in ("hidden_states", "seq_idx")}
    return args, kwargs | joined | {"joined_rows": len(kwargs["hidden_states"])}


def split_rows(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
    return output[0].unflatten(0, (kwargs["joined_rows"], -1)) if "joined_rows" in kwargs else output


def uses_flash(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def additive_mask(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)


def without_bounds(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch that DataParallel can split by rows. The hook of each replica finds its own bounds."""
    return {name: value for name, value in batch.items() if name not in BOUNDS}


def drop_bounds(parallel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return args, without_bounds(kwargs)


def bloom_alibi(mask: torch.Tensor, num_heads: int, dtype: torch.dtype) -> torch.Tensor:
    """Stand in for BLOOM's `build_alibi_tensor`, which cannot take a mask of documents."""
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    if mask.ndim == 2:
        return build_alibi_tensor(mask, num_heads, dtype)
    slopes = build_alibi_tensor(mask.new_ones(1, 2, dtype=torch.long), num_heads, torch.float32)[:, :, 1]
    positions = (mask == 0).sum(-1) - 1
    return (slopes * positions).reshape(-1, 1, mask.shape[-1]).to(dtype)


def _separate_documents(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if not _is_packed(kwargs):
        return None
    config, positions = model.config, kwargs[POSITIONS]
    # Padding is a document of its own, and any 2-D mask or cache would make transformers ignore the positions.
    changes: dict[str, Any] = {"attention_mask": None, "use_cache": False}
    if needs_gpu(config) and any(kwargs.get(name) is None for name in BOUNDS):
        changes |= _flash_keys(positions)
    elif needs_gpu(config) and getattr(model, "_is_replica", False):
        raise LazyDataError("DataParallel has cut up the bounds of the documents; call ld.accept_packed on it")
    if config.get_text_config().model_type in _RECURRENT:
        changes["seq_idx"] = (positions == 0).flatten().cumsum(0).view(positions.shape).int() - 1
    if not uses_flash(config) and (is_encoder(config) or config.model_type in _ALIBI):
        changes["attention_mask"] = _document_mask(model, positions)
    if first := _first_position(model):
        changes[POSITIONS] = positions + first
    return args, kwargs | changes


def _is_packed(kwargs: dict[str, Any]) -> bool:
    """Tell whether a call holds packed documents for which no mask has been made yet."""
    positions, mask = kwargs.get(POSITIONS), kwargs.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", None) != 2:
        return False
    if kwargs.get("max_length_q") is not None and positions is not None:
        return positions.ndim == 2
    has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    if positions is None or positions.ndim != 2 or has_cache:
        return False
    restarts = (positions[:, 1:] == 0) & (positions[:, :-1] > 0)
    if mask is None:
        return bool(restarts.any())
    if mask.shape == positions.shape and (restarts & mask[:, 1:].bool() & mask[:, :-1].bool()).any():
        raise LazyDataError(
            f"position_ids restart within a row but the batch lacks {list(BATCH_KEYS)}; "
            "pass all of a packed batch, as in model(**batch)"
        )
    return False


def _document_mask(model: Any, positions: torch.Tensor) -> Any:
    """Return the `attention_mask` by which a token sees only its own document, in the form that the model takes."""
    config, documents = model.config, (positions == 0).cumsum(-1)
    visible = documents[:, None, :, None] == documents[:, None, None, :]
    if config.model_type in _DEBERTA:
        return visible[:, 0]

    def finish(visible: torch.Tensor) -> torch.Tensor:
        if config._attn_implementation == "sdpa":
            return visible
        return additive_mask(visible, model.get_input_embeddings().weight.dtype)

    if config.model_type in _ALIBI:
        return finish(visible.tril())
    if config.model_type == "modernbert":
        nearby = visible.tril(config.sliding_window).triu_(-config.sliding_window)
        return {"full_attention": finish(visible), "sliding_attention": finish(nearby)}
    return finish(visible)


def _first_position(model: Any) -> int:
    """Return the position of a document's first token, which for RoBERTa and its kin follows the padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _flash_keys(positions: torch.Tensor) -> dict[str, Any]:
    values = batch_values(positions.cpu().numpy())
    return values | {name: torch.from_numpy(values[name]).to(positions.device) for name in BOUNDS}


def _restore_bounds(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if (
        not uses_flash(attention.config)
        or kwargs.get("attention_mask") is not None
        or kwargs.get(BOUNDS[0]) is not None
    ):
        return None
    positions = kwargs.get(POSITIONS)
    # For a single row, transformers finds the bounds by itself.
    if positions is None or len(positions) == 1 or not (positions[:, 1:] == 0).any():
        return None
    return args, kwargs | _flash_keys(positions)


def _drop_square_mask(embeddings: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """DeBERTa multiplies its embeddings by the mask, which only clears the padding."""
    return (args, kwargs | {"mask": None}) if getattr(kwargs.get("mask"), "ndim", None) == 3 else None
