"""Fine-tune a model on SQuAD, and score it. With no --train it only scores.

python examples/squad.py distilbert/distilbert-base-cased-distilled-squad dev-v1.1.json
python examples/squad.py google-bert/bert-base-uncased dev-v2.0.json --train train-v2.0.json
"""

import argparse
import json

import torch
from rich.progress import track
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, get_linear_schedule_with_warmup

import lazydata as ld

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a Hub name or a folder")
parser.add_argument("dev", help="a SQuAD file or URL, or a Hub dataset such as rajpurkar/squad")
parser.add_argument("--train", help="the same, for training")
parser.add_argument("--steps", type=int, default=15_000, help="default: %(default)s, about two epochs of SQuAD")
parser.add_argument("--batch-size", type=int, default=12, help="default: %(default)s")
parser.add_argument("--learning-rate", type=float, default=3e-5, help="default: %(default)s")
parser.add_argument("--out", help="a folder to save the fine-tuned model in")
args = parser.parse_args()

try:  # A wrong name should show now, and not after the training.
    dev = ld.source(args.dev, split="validation")
    for rows in filter(None, [dev, args.train and ld.source(args.train)]):
        next(iter(rows.batches(1, epochs=1)))
except ld.LazyDataError as error:
    parser.exit(1, f"{error}\n")

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForQuestionAnswering.from_pretrained(args.model).to(device)

if args.train:
    windows = ld.source(args.train).build(ld.QA(tokenizer, overlap=128, padding="longest")).shuffle(10_000)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.learning_rate)
    schedule = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    for batch in track(windows.batches(args.batch_size, steps=args.steps, device=device), "Training"):
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if args.out:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)

task = ld.QA(tokenizer, overlap=128, padding="longest", evaluation=True)
scorer = ld.QAScorer()
loader = dev.build(task).batches(args.batch_size, epochs=1, device=device)
with torch.inference_mode():
    for batch in track(loader, "Scoring"):
        output = model.eval()(**scorer.inputs(batch))
        scorer.add(batch, output.start_logits, output.end_logits)
print(json.dumps(scorer.scores()))
