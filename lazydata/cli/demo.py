"""`lazydata demo`: from raw text to a trained model, on the model-written sample beside this file."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from transformers import AlbertConfig, AlbertForPreTraining, PreTrainedTokenizerFast

import lazydata as ld
from lazydata.base.terminal import progress_bar
from lazydata.text.backend import trained_wordpiece

Batch = dict[str, torch.Tensor]

_SAMPLE = Path(__file__).with_name("sample.jsonl")
_SPECIALS = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
_LENGTH = 64
_BATCH_SIZE = 16
_LANES = 1  # The usual eight would each build two texts at a time, which is slow.


def run(*, steps: int) -> None:
    documents = [json.loads(line)["text"] for line in _SAMPLE.read_text(encoding="utf-8").splitlines()]
    backend = trained_wordpiece(documents, 1000, list(_SPECIALS.values()))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIALS)
    print(
        f"Trained a tokenizer of {len(tokenizer)} pieces on {len(documents)} model-written Bengali and English texts."
    )

    stream = ld.source(_SAMPLE).build(ld.SOP(tokenizer, max_length=_LENGTH)).shuffle(200)
    with stream.batches(1, lanes=_LANES) as loader:
        _show_pair(tokenizer, next(iter(loader)))

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    model = _tiny_albert(len(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    print(f"\nTraining an ALBERT of {model.num_parameters():,} parameters.")

    stop = steps // 2
    with stream.batches(_BATCH_SIZE, lanes=_LANES) as loader:
        batches = iter(loader)
        losses = _train(model, optimizer, batches, range(stop))
        checkpoint = json.dumps(loader.state_dict())
        uninterrupted = list(islice(batches, steps - stop))
    print(f"Stopped after step {stop}. A new loader resumes from {len(checkpoint):,} bytes of JSON.")

    with stream.batches(_BATCH_SIZE, lanes=_LANES) as loader:
        loader.load_state_dict(json.loads(checkpoint))
        losses += _train(model, optimizer, _verify_batches(loader, uninterrupted), range(stop, steps))
    print(f"\nThe resume was exact: all {steps - stop} batches equal those of a loader that never stopped.")
    print(f"The loss went from {losses[0]:.2f} to {mean(losses[-max(1, steps // 10) :]):.2f}.")


def _show_pair(tokenizer: Any, batch: Batch) -> None:
    real = batch["attention_mask"][0].bool()
    masked, labels = batch["input_ids"][0][real], batch["labels"][0][real]
    print(f"\nOne pair, {'swapped' if batch['sentence_order_label'][0] else 'in order'}:")
    print(f"  text    {tokenizer.decode(torch.where(labels == -100, masked, labels))}")
    print(f"  masked  {tokenizer.decode(masked)}")


def _tiny_albert(vocabulary: int) -> Any:
    return AlbertForPreTraining(
        AlbertConfig(
            vocab_size=vocabulary,
            embedding_size=32,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=_LENGTH,
            hidden_act="gelu",
            initializer_range=0.1,
        )
    )


def _train(model: Any, optimizer: Any, batches: Iterator[Batch], steps: range) -> list[float]:
    """Train on exactly one batch for each of `steps`, and return the loss of each step."""
    losses = []
    stride = max(1, len(steps) // 4)
    for start in range(0, len(steps), stride):
        stretch = steps[start : start + stride]
        with progress_bar() as progress:
            for _ in progress.track(stretch, description="Training"):
                loss = model(**next(batches)).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        print(f"  step {stretch.stop:4}  loss {mean(losses[start:]):.2f}")
    return losses


def _verify_batches(resumed: Iterable[Batch], expected: list[Batch]) -> Iterator[Batch]:
    """Yield the resumed batches, and raise if one differs from the expected batch."""
    for wanted, batch in zip(expected, resumed, strict=False):
        if not all(torch.equal(batch[key], wanted[key]) for key in wanted):
            raise ld.LazyDataError("the resumed loader gave a different batch; this is a bug, please report it")
        yield batch
