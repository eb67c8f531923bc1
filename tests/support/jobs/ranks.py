"""Uses loaders under a real process group in several ways, and writes what this rank saw as JSON."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import lazydata as ld
from corpus import ids, take

torch.multiprocessing.set_start_method("fork")  # Any other would run this script again in each worker.
folder = Path(sys.argv[1])
rows, five, lopsided = (ld.source(folder / name) for name in ["rows", "five", "lopsided"])
early = rows.shuffle(20).batches(5)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


def in_lockstep(loader):
    batches = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        batches.append(batch["id"].tolist())
    return batches


found = {"early": take(early, 4), "gathered": early.gather_state()}
if world == 2:
    for workers in 0, 1, 3:
        loader = rows.batches(7, epochs=1, tail="uneven", lanes=6)
        found[f"once {workers}"] = ids(DataLoader(loader, batch_size=None, num_workers=workers))
    for name, stream in ("five", five), ("lopsided", lopsided):
        found[f"repeat {name}"] = in_lockstep(stream.batches(2, epochs=1, tail="repeat"))
        found[f"steps {name}"] = in_lockstep(stream.batches(2, steps=9))
    loader = five.batches(2, epochs=1, tail="repeat", lanes=4)
    found["repeat workers"] = in_lockstep(DataLoader(loader, batch_size=None, num_workers=2))
else:
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    loader = rows.shuffle(20).batches(5, group=groups[rank % 2])
    found["group"], found["group state"] = take(loader, 4), loader.gather_state()

loaders = {"plain": rows.batches(5), "shuffled": rows.shuffle(20).batches(5)}
if world == 2:
    for loader in loaders.values():
        take(loader, 3)
    dcp.save(loaders, checkpoint_id=folder / "checkpoint")
else:
    dcp.load(loaders, checkpoint_id=folder / "checkpoint")
    found["restored"] = {name: take(loader, 2) for name, loader in loaders.items()}
(folder / f"{world}.{rank}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
