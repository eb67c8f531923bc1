"""Writes what lazydata's Trainer predicts for a stream, in order and shuffled, as JSON."""

import json
import sys
from pathlib import Path

import torch
from transformers import TrainingArguments

import lazydata as ld
from lazydata.integrations.trainer import Trainer
from recorder import Echo
from toy import toy_tokenizer

folder, out = sys.argv[1:]
arguments = TrainingArguments(out, per_device_eval_batch_size=4, use_cpu=True, ddp_backend="gloo", report_to=[])
trainer, rows = Trainer(Echo(), arguments), ld.source(folder)
found = [trainer.predict(stream).predictions[:, 0].tolist() for stream in (rows, rows.shuffle(8))]
found.append(trainer.evaluate(rows.shuffle(8))["eval_loss"])
masked, arguments.remove_unused_columns = [], False
for batch in trainer.get_eval_dataloader(rows.build(ld.MLM(toy_tokenizer(), mask=0.01))):
    masked.append(bool((batch["labels"] != -100).any()))
found.append(masked)
Path(out, f"{arguments.process_index}.json").write_text(json.dumps(found))
torch.distributed.destroy_process_group()
