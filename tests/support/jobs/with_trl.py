"""Runs TRL's trainers unbroken, and again from a checkpoint. Each rank writes its batches and losses as JSON."""

import json
import sys
from pathlib import Path

import torch
import trl

import lazydata as ld
from lazydata.integrations.trl import DPOTrainer, SFTTrainer
from toy import chat_tokenizer, tiny_llama

path, out = sys.argv[1:]
tokenizer, rows = chat_tokenizer(), ld.source(path)


def run(kind, resume=None):
    class Recording(DPOTrainer if kind == "dpo" else SFTTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            seen["train" if model.training else "eval"].append(inputs["input_ids"].tolist())
            return super().compute_loss(model, inputs, *arguments, **options)

    seen = {"train": [], "eval": []}
    task = ld.Preference(tokenizer) if kind == "dpo" else ld.Chat(tokenizer, pack=kind == "packed", max_length=128)
    settings = (trl.DPOConfig if kind == "dpo" else trl.SFTConfig)(
        f"{out}/{kind}{'-resumed' * bool(resume)}",
        max_steps=6,
        save_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=2,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo",
        report_to=[],
    )
    models = [tiny_llama(tokenizer) for _ in range(1 + (kind == "dpo"))]
    streams = {"train_dataset": rows.build(task).shuffle(10), "eval_dataset": rows.take(7).build(task)}
    trainer = Recording(*models, args=settings, processing_class=tokenizer, **streams)
    trainer.train(resume)
    history = trainer.state.log_history
    seen["losses"] = [entry.get("loss", entry.get("eval_loss")) for entry in history if "train_loss" not in entry]
    if kind == "dpo":
        with torch.no_grad():
            alone = (
                trainer.compute_loss(trainer.model.eval(), one) for one in streams["eval_dataset"].batches(1, **WHOLE)
            )
            seen["each example"] = [float(loss) for loss in alone]
    return seen


WHOLE = {"epochs": 1, "rank": 0, "world_size": 1}
found = {kind: [run(kind), run(kind, f"{out}/{kind}/checkpoint-2")] for kind in ("sft", "packed", "dpo")}
Path(out, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
torch.distributed.destroy_process_group()
