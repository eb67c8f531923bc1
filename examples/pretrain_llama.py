"""Pretrain a small Llama in a plain torchrun loop, with the loss by source and a distributed checkpoint.

The recipe's task must be `causal` with `shift: true`. Run it again, on any number of processes, to go on.
"""

import argparse
import os
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import lazydata as ld


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("out", type=Path, help="folder for the checkpoints")
    parser.add_argument("--vocabulary", type=int, default=50_257, help="tokens in the recipe's tokenizer")
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps in all, earlier runs included")
    parser.add_argument("--every", type=int, default=50, help="steps between two reports and checkpoints")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences in a batch of each process")
    parser.add_argument("--width", type=int, default=128, help="of the model, a multiple of 32")
    parser.add_argument("--allow", nargs="*", default=[], help="what may differ from the checkpoint's data")
    return parser.parse_args()


def small_llama(vocabulary: int, width: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 32}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes))


def train_step(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Any], sums: torch.Tensor) -> None:
    """Make a step, and add each source's loss to `sums[0]` and its number of labels to `sums[1]`."""
    if "shift_labels" not in batch:
        sys.exit("this loop needs labels that are the next tokens; give the recipe's task 'shift: true'")
    labels, sources = batch.pop("labels"), batch.pop("source_ids")
    del batch["shift_labels"]
    losses = cross_entropy(model(**batch).logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    is_trained = labels != -100
    count = is_trained.sum()
    dist.all_reduce(count)  # Each label weighs the same, although ranks may have different numbers of them.
    (losses.sum() * dist.get_world_size() / count.clamp(min=1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    trained = losses.detach()[is_trained]
    sums.index_add_(1, sources[is_trained], torch.stack([trained, torch.ones_like(trained)]))


def report(step: int, loader: ld.Loader, sums: torch.Tensor) -> None:
    dist.all_reduce(sums)
    progress = loader.progress()["sources"]  # Every rank must ask.
    for name, loss in zip(loader.source_names, (sums[0] / sums[1]).tolist(), strict=True):
        if dist.get_rank() == 0:
            own = progress[name]
            print(f"step {step} {name}: loss {loss:.3f}, {own['tokens']} tokens, {own['epochs']:.2f} epochs")
    sums.zero_()


def main() -> None:
    args = parse_arguments()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo")
    loader = ld.load(args.recipe).batches(args.batch_size, source_ids=True, device=device)
    model = DistributedDataParallel(ld.accept_packed(small_llama(args.vocabulary, args.width).to(device)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def checkpoint() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader.allowing(*args.allow)}

    # torch writes .metadata last, so a folder without it is of a save that was cut short.
    done = max((int(path.parent.name.removeprefix("step-")) for path in args.out.glob("step-*/.metadata")), default=0)
    if done:
        dcp.load(saved := checkpoint(), checkpoint_id=args.out / f"step-{done}")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    sums = torch.zeros(2, len(loader.source_names), device=device)
    for step, batch in enumerate(islice(loader, max(args.steps - done, 0)), done + 1):
        train_step(model, optimizer, batch, sums)
        if step % args.every == 0 or step == args.steps:
            report(step, loader, sums)
            dcp.save(checkpoint(), checkpoint_id=args.out / f"step-{step}")
    dist.barrier()  # No rank may close its connections while another still uses them.
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except ld.LazyDataError as error:
        sys.exit(str(error))
