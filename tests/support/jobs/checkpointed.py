"""Takes batches and saves a distributed checkpoint, after loading an earlier one with new weights if one is named."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import lazydata as ld
from corpus import take

folder, name, *earlier = Path(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo")
model, loader = torch.nn.Linear(4, 4), ld.load(folder / f"{name}.yaml").batches(5)
if earlier:
    dcp.load({"model": model, "loader": loader.allowing("weights", "lanes")}, checkpoint_id=folder / earlier[0])
before = take(loader, 6)
dcp.save({"model": model, "loader": loader}, checkpoint_id=folder / name)
(folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps({"before": before, "after": take(loader, 1)}))
dist.barrier()
dist.destroy_process_group()
