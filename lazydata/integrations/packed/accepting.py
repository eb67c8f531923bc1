"""`accept_packed`: add the hooks that a model needs, and keep them only if the probe passes."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from lazydata.base.errors import LazyDataError
from lazydata.integrations.packed.hooks import (
    Hook,
    bloom_alibi,
    delta_rule_layers,
    document_hooks,
    drop_bounds,
    split_rows,
)
from lazydata.integrations.packed.probe import prove_isolation
from lazydata.integrations.packed.seq2seq import example_hooks

_Model = TypeVar("_Model", bound=torch.nn.Module)
_PROVED = "_lazydata_isolates"  # The attribute that names the kind of attention with which a model passed.


def accept_packed(model: _Model) -> _Model:
    """Make `model(**batch)` give each packed document the logits that it would get alone. Returns the same model.

    It adds hooks to a transformers model, and tests them with a few short forward passes. If the documents are not
    kept apart, or the test cannot tell, it raises `LazyDataError` and leaves the model as it was.

    Call it after adding PEFT adapters and before compiling, and again after loading a model: the hooks are not saved.
    For a sharded model, every rank must call it. Batches that are not packed, and `generate`, work as before.
    """
    called = unwrapped(model)
    models = transformers_models(called)
    if len(models) != 1:
        raise LazyDataError(
            f"{type(model).__name__} holds {len(models)} transformers models; pass each by itself"
            if models
            else f"{type(model).__name__} is not a T5, BERT, Llama or other transformers model; pass one"
        )
    inner = without_adapter(models[0])
    if obstacle := obstacle_to_probe(inner):
        raise LazyDataError(f"{type(inner).__name__} cannot be tested on packed documents yet: {obstacle}")
    with ExitStack() as undo:
        for module, hook in _hooks(model, models[0]):
            if hook not in module._forward_pre_hooks.values():
                undo.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)
        for layer in delta_rule_layers(inner):
            if split_rows not in layer._forward_hooks.values():
                undo.callback(layer.register_forward_hook(split_rows, with_kwargs=True).remove)
        if inner.config.model_type == "bloom" and "build_alibi_tensor" not in vars(inner.base_model):
            inner.base_model.build_alibi_tensor = bloom_alibi
            undo.callback(delattr, inner.base_model, "build_alibi_tensor")
        prove_isolation(called, inner)
        undo.pop_all()
    vars(models[0])[_PROVED] = inner.config._attn_implementation
    return model


def is_accepted(model: Any) -> bool:
    """Tell whether one of `transformers_models` has passed the probe with the attention that it has now."""
    return _PROVED in vars(model) and vars(model)[_PROVED] == without_adapter(model).config._attn_implementation


def transformers_models(module: Any) -> list[Any]:
    """Return the outermost transformers models that read tokens in a module, each inside its PEFT adapter if any."""
    if isinstance(without_adapter(module), PreTrainedModel):
        return [module] if without_adapter(module).main_input_name == "input_ids" else []
    children = module.children() if isinstance(module, torch.nn.Module) else ()
    return list(dict.fromkeys(model for child in children for model in transformers_models(child)))


def without_adapter(module: Any) -> Any:
    if any(kind.__module__.startswith("peft.") for kind in type(module).__mro__):
        return next((inner for inner in module.modules() if isinstance(inner, PreTrainedModel)), module)
    return module


def unwrapped(model: Any) -> Any:
    """Return a model without the wrappers that only replicate or compile it."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = getattr(model, "_modules", {}).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def obstacle_to_probe(model: Any) -> str | None:
    """Return why a transformers model cannot run where it is now, with the remedy, or None if it can."""
    is_offloaded = hasattr(model, "hf_device_map") or hasattr(model, "_hf_hook")
    if not is_offloaded and any(weight.is_meta for weight in model.parameters()):
        return "it has weights on the meta device; call ld.accept_packed once they are loaded or initialised"
    return None


def _hooks(given: Any, model: Any) -> Iterator[tuple[Any, Hook]]:
    inner = without_adapter(model)
    family_hooks = example_hooks if inner.config.is_encoder_decoder else document_hooks
    yield from family_hooks(inner, [model, inner])
    yield from ((module, drop_bounds) for module in given.modules() if isinstance(module, torch.nn.DataParallel))
