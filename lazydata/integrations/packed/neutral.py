"""Lends a model to the probe in the state in which a leak shows best, and gives it back exactly as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from lazydata.integrations.packed.hooks import uses_flash

_HALF = (torch.float16, torch.bfloat16)
# Up to this many weights are copied to float32. In a wider model, context moves the logits far more than rounding does.
_MOST_WIDENED = 2**28


@contextmanager
def lent_to_probe(called: Any, model: Any, device: torch.device) -> Iterator[torch.dtype]:
    """Yield the coarsest type in which the model then computes. `called` is `model` or a wrapper around it."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for module in called.modules():
            _replace(stack, vars(module), "training", False)
            if hasattr(type(module), "reshard"):  # FSDP leaves the root's weights gathered until a backward pass.
                stack.callback(module.reshard)
            if "_original_forward" in vars(module) and "forward" in vars(module):  # Accelerate's mixed precision.
                _replace(stack, vars(module), "forward", module._original_forward)
        is_sharded, is_flash = _is_sharded(called), uses_flash(model.config)
        if not is_sharded:
            _stand_in_for_tensors(stack, called, may_widen=not is_flash)
        types = {weight.dtype for weight in called.parameters()}
        half = next((dtype for dtype in reversed(_HALF) if dtype in types), None)
        # Flash attention has no float32, and weights of mixed types are meant to run under autocast.
        needs_autocast = torch.float32 in types and (is_flash or half is not None)
        stack.enter_context(torch.autocast(device.type, half or torch.bfloat16, enabled=needs_autocast))
        yield half or (torch.bfloat16 if needs_autocast else torch.float32)


def _is_sharded(model: Any) -> bool:
    """Tell whether FSDP, DeepSpeed, tensor parallelism or offloading manages the weights, which must then stay."""
    marks = "device_mesh", "ds_id", "_fsdp_flattened"
    return any(weight.is_meta or any(hasattr(weight, mark) for mark in marks) for weight in model.parameters())


def _stand_in_for_tensors(stack: ExitStack, model: Any, *, may_widen: bool) -> None:
    """Put copies in the place of all buffers, of weights that are all zero, and of a small model's 16-bit weights.

    A layer that starts at zero would hide its leak until training begins.
    """
    weights = list(model.parameters())
    plain = [weight for weight in weights if type(weight) is torch.nn.Parameter and weight.is_floating_point()]
    widens = may_widen and len(plain) == len(weights) and sum(map(torch.numel, weights)) <= _MOST_WIDENED
    generator, stand_ins = torch.Generator().manual_seed(0), {}

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if widens and tensor.dtype in _HALF else tensor

    for weight in plain:
        values = widened(weight)
        if weight.element_size() > 1 and not weight.any():
            values = torch.randn(weight.shape, generator=generator, device="cpu").mul_(0.05).to(values)
        if values is not weight:
            stand_ins[weight] = torch.nn.Parameter(values, requires_grad=False)
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight in stand_ins:
                _replace(stack, module._parameters, name, stand_ins[weight])
        for name, buffer in module._buffers.items():
            if buffer is not None:
                _replace(stack, module._buffers, name, widened(buffer).clone())


def _replace(stack: ExitStack, values: dict[str, Any], name: str, value: Any) -> None:
    stack.callback(values.__setitem__, name, values[name])
    values[name] = value
