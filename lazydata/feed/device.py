"""Moving batches to a GPU while it computes."""

from typing import Any

import torch

from lazydata.base.errors import LazyDataError


def checked_device(device: Any) -> Any:
    """Return `device` as a `torch.device`, or None for the CPU."""
    if device is None:
        return None
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise LazyDataError(f"device={device!r} is not a torch device; use one such as 'cuda:0'") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LazyDataError(f"device='{device}' does not exist: torch sees {torch.cuda.device_count()} CUDA devices")
    return None if device.type == "cpu" else device


class Transfer:
    """Copies on a background thread with `send`, and hands over on the training thread with `receive`.

    Only CUDA is known to allow the background copy, and MPS may crash if two threads use it. So for any other device,
    `receive` makes the copy.

    Create it on the training thread: a plain "cuda" means that thread's current device.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device is not None and device.type == "cuda" else None

    def send(self, batch: dict[str, Any]) -> Any:
        """Replace the batch's tensors by copies on a CUDA device. Returns what `receive` must wait for."""
        if self._stream is None:
            return None
        names = _tensor_names(batch)
        # Torch's pool of pinned memory does not hand a buffer out again before its copy has finished.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            batch.update({name: batch[name].pin_memory().to(self._stream.device, non_blocking=True) for name in names})
            return self._stream.record_event()

    def receive(self, batch: dict[str, Any], copied: Any) -> None:
        """Make the batch's tensors ready for use on the device."""
        if self._stream is None:
            if self._device is not None:
                batch.update({name: batch[name].to(self._device) for name in _tensor_names(batch)})
            return
        compute = torch.cuda.current_stream(self._stream.device)
        compute.wait_event(copied)
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                # The side stream would otherwise reuse the memory while queued work still reads it.
                value.record_stream(compute)


def _tensor_names(batch: dict[str, Any]) -> list[str]:
    return [name for name, value in batch.items() if isinstance(value, torch.Tensor)]
