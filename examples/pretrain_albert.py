"""Pretrain ALBERT on a recipe. Stop it at any moment and run it again, on any number of processes, to go on.

python examples/pretrain_albert.py examples/bengali.yaml google-bert/bert-base-multilingual-cased runs/albert
torchrun --nproc-per-node 4 examples/pretrain_albert.py ...
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AlbertConfig, AlbertForPreTraining, AutoTokenizer

import lazydata as ld

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("recipe", help="a recipe whose task is sop")
parser.add_argument("tokenizer", help="the recipe's tokenizer, for the size of the vocabulary")
parser.add_argument("out", type=Path, help="folder for the checkpoint and the model")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--batches-per-step", type=int, default=4, help="over all processes together")
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--save-every", type=int, default=100)
args = parser.parse_args()

device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
if distributed := "RANK" in os.environ:
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
accumulation, spare = divmod(args.batches_per_step, world_size)
if spare:
    parser.error(f"--batches-per-step must be a multiple of the {world_size} processes")

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
config = AlbertConfig(
    vocab_size=len(tokenizer),
    hidden_size=args.width,
    intermediate_size=4 * args.width,
    num_attention_heads=max(1, args.width // 64),
    num_hidden_layers=args.layers,
    classifier_dropout_prob=0.0,  # With no dropout, the result does not depend on the number of processes.
)
model = AlbertForPreTraining(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
loader = ld.load(args.recipe).batches(args.batch_size, seed=0, device=device)

checkpoint, done = args.out / "checkpoint.pt", 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location=device, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loader.load_state_dict(saved["loader"])
    done = saved["step"]

trained = torch.nn.parallel.DistributedDataParallel(model) if distributed else model
batches = iter(loader)
for step in range(done + 1, args.steps + 1):
    for _ in range(accumulation):
        loss = trained(**next(batches)).loss
        (loss / accumulation).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % args.save_every == 0 or step == args.steps:
        position = loader.gather_state()
        if rank == 0:
            args.out.mkdir(parents=True, exist_ok=True)
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": position, "step": step}
            torch.save(saved, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            (args.out / f"state-{step}.json").write_text(json.dumps(position))  # For `lazydata inspect --state`.
            model.save_pretrained(args.out / "model")
            tokenizer.save_pretrained(args.out / "model")
            print(
                f"step {step}: loss {loss.item():.3f}, waited for data {loader.stats()['wait_share']:.1%} of the time"
            )

if distributed:
    dist.barrier()  # gloo can deadlock if it is shut down just after a collective.
    dist.destroy_process_group()
