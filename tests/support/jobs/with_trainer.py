"""Trains a tiny ALBERT on a recipe through lazydata's Trainer, from the last checkpoint if there is one."""

import sys
from pathlib import Path

import torch
from transformers import AlbertConfig, AlbertForPreTraining, TrainingArguments

import lazydata as ld
from lazydata.integrations.trainer import Trainer

recipe, out = sys.argv[1:]
torch.manual_seed(0)
config = AlbertConfig(vocab_size=600, hidden_size=16, intermediate_size=32, num_attention_heads=1, num_hidden_layers=1)
arguments = TrainingArguments(
    out,
    max_steps=8,
    save_steps=3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
)
trainer = Trainer(AlbertForPreTraining(config), arguments, train_dataset=ld.load(recipe))
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
if trainer.is_world_process_zero():
    torch.save({"model": trainer.model.state_dict()}, Path(out, "checkpoint.pt"))
