"""A batch on its way from a DataLoader worker to the training process."""

from typing import Any, NamedTuple

import numpy as np
import torch


class _Packed(NamedTuple):
    """Whole numbers as their excess over `least`, in as few bytes as that takes. One row may stand for all."""

    data: bytes
    kind: str
    least: int
    shape: tuple[int, ...]
    type: str

    def tensor(self) -> torch.Tensor:
        values, excess = np.empty(self.shape, self.type), np.frombuffer(self.data, self.kind)
        values[...] = excess.reshape(-1, *self.shape[1:])
        if self.least:
            values += self.least
        return torch.from_numpy(values)


class Parcel(dict[str, Any]):
    """A dict that arrives as a plain one, with its tensors of whole numbers inside its own pickle.

    torch would give each tensor a new piece of shared memory, and pass that through a socket of its own. That costs
    several times as much as making the batch.
    """

    def __copy__(self) -> "Parcel":
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        sent: list[bytes] = []
        return _opened, ({name: _packed(value, sent) for name, value in self.items()},)


def _packed(value: Any, sent: list[bytes]) -> Any:
    """Return a value as it travels. Bytes that equal some in `sent` become those, which pickle then writes once."""
    if type(value) is not torch.Tensor or value.dtype not in (torch.int64, torch.int32):
        return value
    if not (value.is_cpu and value.ndim and value.numel()):
        return value
    values = value.numpy()
    if values[0].tobytes() == values[-1].tobytes() and (values == values[0]).all():
        values = values[:1]
    least = min(int(values.min()), 0)
    kind = np.min_scalar_type(int(values.max()) - least)
    excess = values.astype(kind)
    if least:
        excess -= np.int64(least).astype(kind)
    data = excess.tobytes()
    sent.append(data := next((other for other in sent if other == data), data))
    return _Packed(data, kind.str, least, tuple(value.shape), values.dtype.str)


def _opened(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.tensor() if isinstance(value, _Packed) else value for name, value in values.items()}
