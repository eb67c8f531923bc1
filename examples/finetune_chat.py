"""Fine-tunes a chat model with TRL on the assistant's turns of any chat data. It goes on from its last checkpoint.

python examples/finetune_chat.py conversations.jsonl runs/chat
torchrun --nproc-per-node 2 examples/finetune_chat.py questions.jsonl runs/chat --question question --answer answer
"""

import argparse
from pathlib import Path

import torch
import trl
from transformers import AutoTokenizer

import lazydata as ld
from lazydata.integrations.trl import SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, folder or Hub dataset")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--question", help="with --answer, the columns of data that is not a chat already")
    parser.add_argument("--answer")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--held-out", type=int, default=16, help="how many of the first rows are for evaluation")
    options = parser.parse_args()

    columns = {options.question: "instruction", options.answer: "output"} if options.question else None
    rows, tokenizer = ld.source(options.data, columns=columns), AutoTokenizer.from_pretrained(options.model)
    held_out = rows.head(options.held_out)
    task = ld.Chat(tokenizer, max_length=options.max_length, pack=True)
    settings = trl.SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to=[],
    )
    trainer = SFTTrainer(
        options.model,
        settings,
        train_dataset=rows.filter(lambda row: row not in held_out).shuffle(1000).build(task),
        eval_dataset=rows.take(options.held_out).build(task),
        processing_class=tokenizer,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*")))
    print(f"evaluation loss: {before:.3f} before training, {trainer.evaluate()['eval_loss']:.3f} after")


if __name__ == "__main__":
    main()
