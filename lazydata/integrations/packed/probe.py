"""Tests on a model itself that packed documents neither see each other nor differ from the same documents alone.

Two controls set the scale. Jittering the embeddings by a rounding error shows what difference means nothing. Changing
a token's own context shows what a leak would look like, and must stand out from that, or the probe would be blind.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lazydata.base.errors import LazyDataError
from lazydata.integrations.packed.hooks import is_encoder, needs_gpu
from lazydata.integrations.packed.neutral import lent_to_probe
from lazydata.tasks.isolation import POSITIONS, isolate
from lazydata.tasks.masking import IGNORED

_Rows = list[list[np.ndarray]]
"""The token ids of each document in each row."""

_MARGIN = 3  # A difference counts if it is this many times that of the jitter.
_LONGEST_WINDOW = 512  # A document that outgrows a longer sliding window would take too much memory.
_COMPARED_OUTPUTS = 1024
_UNPACKED = "build without pack=True or isolate=True, and save padding with .batches(max_tokens=...)"


def prove_isolation(called: Any, model: Any) -> None:
    """Raise unless `called`, which is the transformers `model` or a wrapper around it, keeps documents apart."""
    device, name = model.get_input_embeddings().weight.device, type(model).__name__
    if device.type == "meta":  # Offloaded: its own hooks move the inputs.
        device = torch.device("cpu")
    elif device.type == "cpu" and hasattr(called, "compute_device"):
        device = called.compute_device
    attention = model.config._attn_implementation
    with lent_to_probe(called, model, device) as dtype:
        try:
            fault = _Probe(called, model, device, dtype).find_fault()
        except _Untestable as error:
            raise LazyDataError(str(error)) from None
        except Exception as error:
            remedy = "move it to its GPU first, or " if needs_gpu(model.config) and device.type == "cpu" else ""
            if called is not model:
                remedy += "call ld.accept_packed on the transformers model before it is wrapped or sharded, or "
            raise LazyDataError(
                f"{name} failed on a test batch ({type(error).__name__}: {error}); {remedy}{_UNPACKED}"
            ) from error
    if fault:
        remedy = "" if attention in ("eager", "sdpa") else 'load it with attn_implementation="sdpa", or '
        raise LazyDataError(
            f"{name} with {attention} attention does not keep packed documents apart: {fault}; {remedy}{_UNPACKED}"
        )


class _Untestable(Exception):
    """The model runs, but its results cannot show whether it leaks."""


@dataclass
class _Probe:
    called: Any
    model: Any
    device: torch.device
    dtype: torch.dtype

    def __post_init__(self) -> None:
        config = self.model.config
        self.config = config if config.is_encoder_decoder else config.get_text_config()
        self.random = np.random.default_rng(0)
        settings = self.model.config.to_dict() | self.config.to_dict()
        special = [np.ravel(ids) for name, ids in settings.items() if name.endswith("_token_id") and ids is not None]
        self.tokens = np.setdiff1d(np.arange(3, min(self.config.vocab_size, 2000)), np.concatenate([[0], *special]))

    def find_fault(self) -> str | None:
        """Return what is wrong with the model's results for packed documents, or None if nothing is."""
        longest = self._longest_document()
        rows = [[self._draw(length) for length in row] for row in ((3, 5, longest), (4, 2, 3))]
        documents = [document for row in rows for document in row]
        alone = list(map(self._alone, documents))
        tolerance = self._tolerance(documents, alone)

        packed = self._packed(rows)
        first, middle, last = rows[0]
        changed = self._packed([[first, self._other_than(middle), last], rows[1]])
        moved = [_distance(before, after) for before, after in zip(packed, changed, strict=True)]
        leak, in_other_row = max(moved[0], moved[2]), max(moved[3:])
        # 16-bit rounding could hide a weak leak. But the same sums round the same way, unless experts regroup them.
        has_experts = any("expert" in name for name, _ in self.model.named_parameters())
        is_exact = self.dtype != torch.float32 and not in_other_row and not has_experts
        if max(leak, in_other_row) > (0 if is_exact else tolerance):
            return f"changing one moves the logits of another by {max(leak, in_other_row):.2g}"

        # A batch in which no position restarts may take another path through the model.
        unshared = self._packed([[first], [documents[-1]]])
        gap = max(map(_distance, [*packed, *unshared], [*alone, alone[0], alone[-1]]))
        if gap > tolerance:
            return f"a document's logits differ by {gap:.2g} from those that it gets alone (at most {tolerance:.2g})"
        return None

    def _tolerance(self, documents: list[np.ndarray], alone: list[torch.Tensor]) -> float:
        """Return the largest difference that rounding explains, or raise if the effect of context is no larger."""
        generator = torch.Generator().manual_seed(0)
        # In float32 the order of the sums matters more than one rounding does.
        step = torch.finfo(self.dtype).eps * (16 if self.dtype == torch.float32 else 1)

        def jitter(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            signs = torch.randint(2, embedded.shape, generator=generator, device="cpu") * 2 - 1
            return embedded * (1 + step * signs).to(embedded)

        reader = self.model.encoder if self.config.is_encoder_decoder else self.model
        with reader.get_input_embeddings().register_forward_hook(jitter):
            noise = max(map(_distance, map(self._alone, documents), alone))
        tolerance = max(_MARGIN * noise, step * max(_distance(logits, 0 * logits) for logits in alone))
        others = [self._alone(np.append(self._other_than(ids[:-1]), ids[-1])) for ids in documents[3:]]
        effect = max(_distance(other[-1], logits[-1]) for other, logits in zip(others, alone[3:], strict=True))
        if not effect > tolerance:
            raise _Untestable(
                f"{type(self.model).__name__} cannot be tested on packed documents: a token's context moves its "
                f"logits by {effect:.2g}, and rounding by up to {tolerance:.2g}, so a leak would not show; call "
                f"ld.accept_packed once its weights are initialised, and before it is sharded, or {_UNPACKED}"
            )
        return tolerance

    def _longest_document(self) -> int:
        """Return a length that outgrows the model's sliding windows, where its positions allow that."""
        names = "sliding_window", "window_size", "attention_chunk_size"
        windows = [getattr(self.config, name, None) for name in names]
        window = max((size for size in windows if isinstance(size, int) and size <= _LONGEST_WINDOW), default=0)
        limits = [getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
        # The row also holds 8 other tokens, and RoBERTa does not use its first 2 positions.
        room = [max(limit - 10, 2) for limit in limits if isinstance(limit, int) and limit > 0]
        return min([window + max(window // 2, 16), *room])

    def _draw(self, length: int) -> np.ndarray:
        return self.random.choice(self.tokens, length)

    def _other_than(self, ids: np.ndarray) -> np.ndarray:
        steps = self.random.integers(1, len(self.tokens), len(ids))
        return self.tokens[(np.searchsorted(self.tokens, ids) + steps) % len(self.tokens)]

    def _alone(self, ids: np.ndarray) -> torch.Tensor:
        targets = {"labels": ids[None]} if self.config.is_encoder_decoder else {}
        return self._logits({"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None], **targets})[0]

    def _packed(self, rows: _Rows) -> list[torch.Tensor]:
        """Return the logits of each document, from one batch that is laid out as the tasks do it."""
        lengths = np.array([sum(map(len, row)) for row in rows])
        ids, positions, segments = np.zeros((3, len(rows), lengths.max()), np.int64)
        ids[:] = getattr(self.config, "pad_token_id", None) or 0
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            ids[index, :length] = np.concatenate(row)
            positions[index, :length] = np.concatenate([np.arange(len(document)) for document in row])
            segments[index, :length] = np.cumsum(positions[index, :length] == 0)
        batch: dict[str, Any] = {"input_ids": ids.clip(0)}
        if self.config.is_encoder_decoder or is_encoder(self.config):
            batch["attention_mask"] = (segments > 0).astype(np.int64)
        if self.config.is_encoder_decoder:
            batch["labels"] = np.where(segments > 0, ids, IGNORED)
            for stack in "encoder", "decoder":
                batch |= {f"{stack}_segment_ids": segments, f"{stack}_positions": positions}
        else:
            batch[POSITIONS] = positions
            isolate(batch, lengths, is_causal=False)
        logits = self._logits(batch)
        return [
            part
            for index, row in enumerate(rows)
            for part in logits[index, : lengths[index]].split(list(map(len, row)))
        ]

    def _logits(self, batch: dict[str, Any]) -> torch.Tensor:
        """Return the first logits of each token, as (rows, tokens, logits). Without a head they are hidden states."""
        inputs = {
            name: torch.tensor(value, device=self.device) if isinstance(value, np.ndarray) else value
            for name, value in batch.items()
        }
        result = self.called(**inputs)
        values = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result]
        logits = next(value for value in values if isinstance(value, torch.Tensor) and value.ndim)
        name, shape = type(self.model).__name__, batch["input_ids"].shape
        if logits.shape[:2] != shape:
            raise _Untestable(f"{name} does not give one result for each token, as packing needs; {_UNPACKED}")
        logits = logits.reshape(*shape, -1)[..., :_COMPARED_OUTPUTS].cpu().double()
        if not logits.isfinite().all():
            raise _Untestable(f"{name} gives logits that are not finite; call ld.accept_packed once it is initialised")
        return logits


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return the root mean square of the differences."""
    return float((first - second).square().mean().sqrt())
