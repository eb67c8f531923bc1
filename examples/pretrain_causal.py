"""Pretrain a small Llama on a recipe, and go on from the last checkpoint with another recipe or on more processes.

The defaults make a toy model that a laptop can train.
"""

import argparse
import sys
from pathlib import Path

import torch
import yaml
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments

import lazydata as ld
from lazydata.integrations.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("recipe", type=Path, help="a recipe whose task is causal")
    parser.add_argument("out", type=Path, help="folder for the checkpoints")
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps in all, earlier runs included")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences in a batch of each process")
    parser.add_argument("--width", type=int, default=128, help="of the model, a multiple of 32")
    parser.add_argument("--allow", nargs="*", default=[], help="what may differ from the checkpoint's data")
    args = parser.parse_args()

    name = yaml.safe_load(args.recipe.read_bytes())["task"]["tokenizer"]
    beside = args.recipe.parent / name
    torch.manual_seed(0)
    config = LlamaConfig(  # Its positions are not learned, so the context can grow.
        vocab_size=len(AutoTokenizer.from_pretrained(beside if beside.exists() else name)),
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_attention_heads=args.width // 32,
        num_hidden_layers=2,
    )
    settings = TrainingArguments(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=10,
        save_steps=50,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    trainer = Trainer(LlamaForCausalLM(config), settings, train_dataset=ld.load(args.recipe), allow=args.allow)
    trainer.train(resume_from_checkpoint=any(args.out.glob("checkpoint-*")))
    if trainer.is_world_process_zero() and trainer.train_loader:
        stats = trainer.train_loader.stats()
        for change in stats.get("changes", []):
            print(f"Changed at batch {change['slot']}: {'; '.join(change['differences'])}")
        print("Tokens:", ", ".join(f"{name} {own['token_share']:.0%}" for name, own in stats["sources"].items()))


if __name__ == "__main__":
    try:
        main()
    except ld.LazyDataError as error:
        sys.exit(str(error))
