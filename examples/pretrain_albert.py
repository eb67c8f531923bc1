"""Pretrain ALBERT on a recipe. Stop it at any moment and run it again, on any number of processes, to go on.

The defaults make a toy model that a laptop can train.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from transformers import AlbertConfig, AlbertForPreTraining, AutoTokenizer, logging

import lazydata as ld


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("recipe", type=Path, help="a recipe whose task is sop")
    parser.add_argument("out", type=Path, help="folder for the checkpoint, the loader's states and the model")
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps in all")
    parser.add_argument("--batch-size", type=int, default=4, help="pairs in a batch")
    parser.add_argument("--batches-per-step", type=int, default=2, help="over all processes together")
    parser.add_argument("--width", type=int, default=128, help="of a new model")
    parser.add_argument("--layers", type=int, default=2, help="of a new model")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    return parser.parse_args()


def tokenizer_of(recipe: Path) -> Any:
    name = yaml.safe_load(recipe.read_bytes())["task"]["tokenizer"]
    return AutoTokenizer.from_pretrained(recipe.parent / name if (recipe.parent / name).exists() else name)


def new_model(vocabulary_size: int, width: int, layers: int) -> AlbertForPreTraining:
    torch.manual_seed(0)
    config = AlbertConfig(
        vocab_size=vocabulary_size,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=max(1, width // 64),
        num_hidden_layers=layers,
        classifier_dropout_prob=0.0,  # With no dropout, the result does not depend on the number of processes.
    )
    return AlbertForPreTraining(config)


def save(out: Path, checkpoint: dict[str, Any], model: AlbertForPreTraining, tokenizer: Any) -> None:
    """Each file gets its name only once it is whole, and the checkpoint last, so a stop spoils nothing."""
    (out / "model").mkdir(parents=True, exist_ok=True)
    for part in model, tokenizer:
        part.save_pretrained(out / "partial")
    for file in list((out / "partial").iterdir()):
        file.replace(out / "model" / file.name)
    (out / "partial").rmdir()
    for name in f"state-{checkpoint['step']}.json", "lazydata_state.json":  # For `lazydata inspect --state`.
        (out / name).write_text(json.dumps(checkpoint["loader"]))
    torch.save(checkpoint, out / "checkpoint.partial")
    (out / "checkpoint.partial").replace(out / "checkpoint.pt")


def train(args: argparse.Namespace, device: str, rank: int, world_size: int) -> None:
    accumulation, spare = divmod(args.batches_per_step, world_size)
    if spare:
        sys.exit(f"--batches-per-step must be a multiple of the {world_size} processes")
    loader = ld.load(args.recipe).batches(args.batch_size, seed=0, device=device)
    tokenizer = tokenizer_of(args.recipe)

    saved = {"step": 0, "shape": [args.width, args.layers]}
    if (args.out / "checkpoint.pt").exists():
        saved = torch.load(args.out / "checkpoint.pt", map_location=device, weights_only=True)
    model = new_model(len(tokenizer), *saved["shape"]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    if saved["step"]:
        loader.load_state_dict(saved["loader"])
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    if rank == 0:
        print(f"{saved['step']} of {args.steps} steps are done. Processes: {world_size}.", flush=True)

    trained = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    batches, reported = iter(loader), 0.0
    for step in range(saved["step"] + 1, args.steps + 1):
        for _ in range(accumulation):
            loss = trained(**next(batches)).loss
            (loss / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_saved := step % args.save_every == 0 or step == args.steps:
            saved |= {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            saved["loader"] = loader.gather_state()
            if rank == 0:
                save(args.out, saved, model, tokenizer)
        if rank == 0 and (is_saved or time.monotonic() > reported + 10):
            reported, waited = time.monotonic(), loader.stats()["wait_share"]
            print(f"step {step}: loss {loss.item():.3f}, data wait {waited:.1%}{', saved' * is_saved}", flush=True)


def main() -> None:
    args = parse_arguments()
    logging.disable_progress_bar()
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        train(args, device, 0, 1)
        return
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    train(args, device, dist.get_rank(), dist.get_world_size())
    dist.barrier()  # gloo can deadlock if it is shut down just after a collective.
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except ld.LazyDataError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. Run it again to go on from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
