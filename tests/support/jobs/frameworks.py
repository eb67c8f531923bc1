"""What reaches the model through plain Trainer, plain accelerate and lazydata's Trainer. Writes it as JSON."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

import lazydata as ld
from corpus import ids
from lazydata.integrations.trainer import Trainer
from recorder import Recorder

folder, out = sys.argv[1:]
stream, rank, found = ld.source(folder, columns=["id"]).shuffle(10), int(os.environ["RANK"]), {}


def attempt(name, action):
    try:
        found[name] = action()
    except ld.LazyDataError as error:
        found[name] = str(error)


def train(kind, dataset, dispatch=None):
    arguments = transformers.TrainingArguments(
        out,
        max_steps=8,
        per_device_train_batch_size=4,
        accelerator_config={"dispatch_batches": dispatch},
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
    )
    model = Recorder()
    kind(model, arguments, train_dataset=dataset).train()
    return model.seen


def with_accelerate():
    accelerator = Accelerator(cpu=True)
    loader = stream.batches(4, device=accelerator.device)
    seen = ids(islice(loader, 3))
    state = loader.gather_state()
    loader = stream.batches(4, device=accelerator.device)
    loader.load_state_dict(state)
    return seen + ids(islice(loader, 5))


for dispatch in True, False:
    whole = stream.samples(epochs=1, rank=0, world_size=1)
    attempt(f"whole {dispatch}", lambda: train(transformers.Trainer, whole, dispatch))  # noqa: B023
attempt("ours with samples", lambda: train(Trainer, stream.samples(epochs=1, rank=0, world_size=1)))
attempt("ours with batches", lambda: train(Trainer, stream.batches(4)))
attempt("accelerate", with_accelerate)
attempt("guessed", stream.samples)
attempt("split", lambda: train(transformers.Trainer, stream.samples(rank=rank, world_size=2), dispatch=False))
if rank == 0:  # The dispatcher reads on this rank alone; in a real job its error ends the other.
    prepared = Accelerator(cpu=True).prepare(DataLoader(stream.batches(4), batch_size=1))
    attempt("dispatched", lambda: ids(islice(prepared, 1)))
Path(out, f"{rank}.json").write_text(json.dumps(found))
torch.distributed.barrier()
